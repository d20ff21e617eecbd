"""The loop: one holder, one producer, one stream, until the first doubt."""

import select
import time
from dataclasses import dataclass
from functools import partial

import structlog

from relayd.core.ack_tracker import AckTracker
from relayd.core.dispatch import Dispatcher
from relayd.core.read_pacer import ReadPacer
from relayd.deadletters.job import RedriveJob
from relayd.errors import Reason, Transient
from relayd.kafka.producer import KafkaProducer, failure_of
from relayd.postgres.schema import SlotState
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.monitor import Failure, Monitor
from relayd.relay.state import RelayState
from relayd.relay.tasks import Job, Task, sleep
from relayd.relay.topic_cache import TopicCache
from relayd.relay.wal_consumer import WalConsumer

log = structlog.get_logger()

MAX_PENDING = 10 << 20  # bytes on their way to Kafka or the store; beyond that the stream is left unread
TICK = 0.05
LAST_CHECKPOINT = 3.0  # seconds that a clean stop waits for it


@dataclass
class Session:
    """Without an intake it only serves releases, and ends when there are none."""

    state: RelayState
    monitor: Monitor
    slot_state: SlotState
    leader_pid: int
    producer: KafkaProducer
    tracker: AckTracker
    dispatcher: Dispatcher
    pacer: ReadPacer
    topics: TopicCache
    database: Database
    committer: Committer
    redrive: RedriveJob
    consumer: WalConsumer | None
    jobs: list[Job]  # the releaser is one
    oneshot: bool

    def run(self) -> None:
        """Returns after a clean stop, with everything confirmed; raises at the first doubt."""
        self._started_at = self._observed_at = self._progress_at = time.monotonic()
        self.monitor.poke()
        self._progress = (0, 0)
        self._draining = self.state.renew = False
        self._wakeup, self._wakeup_or_stream = select.poll(), select.poll()
        for poller in (self._wakeup, self._wakeup_or_stream):
            poller.register(self.state.wakeup.fd, select.POLLIN)
        if self.consumer:
            self._wakeup_or_stream.register(self.consumer.stream.socket, select.POLLIN)
        tracer = self.committer.tracer = self.state.tracer
        self.dispatcher.tracing = tracer is not None
        self._tasks = [
            self.topics.upkeep(),
            self.topics.pause_on_request(),
            *(job.run() for job in self.jobs),
        ]
        self._committing = self.committer.run()
        self._loop(self._lifetime())
        if self.consumer:
            self.consumer.finish()
        if tracer:
            tracer.flush()

    def _loop(self, lifetime: Task[None]) -> None:
        consumer, tracker = self.consumer, self.tracker
        tick_at, woken = 0.0, True
        while True:
            now = time.monotonic()
            if woken or now >= tick_at:
                tick_at = now + TICK
                self._tick(now)
                if next(lifetime, "ended"):
                    return
            if consumer and self._may_read():
                consumer.take()
            elif consumer:
                consumer.heard_at = now  # silence counts only while listening
            self.producer.poll()
            self._collect()
            woken = self._wait() or self._busy()
            if tracker.failures:
                raise failure_of(*tracker.failures[0])

    def _busy(self) -> bool:
        return self._draining or any(job.busy for job in self.jobs)

    def _may_read(self) -> bool:
        return (
            self.consumer is not None
            and self.consumer.obstacle is None
            and self.tracker.bytes < MAX_PENDING
            and self.producer.open
            and not (self._draining or self.database.fault)
            and not any(job.pauses_stream for job in self.jobs)
        )

    def _collect(self) -> None:
        self.tracker.collect()
        next(self._committing)

    def _wait(self) -> bool:
        """Wait for whatever comes next. True if the bell rang."""
        reading = self._may_read()
        if reading and self.consumer and self.consumer.has_frames:
            return False
        if reading and self.pacer.behind:
            time.sleep(self.pacer.pause(time.monotonic()))
            return False
        if self.tracker.sent:
            # The producer has nothing to wait on together with the socket. So wait on it alone, briefly: it
            # returns as soon as all is acknowledged, and a longer wait is only for a broker that is away.
            self.producer.flush(min(max((time.monotonic() - self._progress_at - 2 * TICK) / 10, 0.001), TICK))
            self._collect()
            timeout = 0.0
        else:
            timeout = 2 if self._busy() else 250
            if self.committer.committing_since:
                timeout = min(timeout, self.producer.longest_wait)
        ready = (self._wakeup_or_stream if reading else self._wakeup).poll(timeout)
        if any(fd == self.state.wakeup.fd for fd, _ in ready):
            self.state.wakeup.clear()
            return True
        return False

    def _tick(self, now: float) -> None:
        state, consumer = self.state, self.consumer
        timeout = state.settings.postgres.sender_timeout
        if state.turned_at and now - state.turned_at > timeout:
            raise Transient(
                Reason.PAUSED,
                f"relayd did not run for {now - state.turned_at:.0f} s, so the slot may be another's.",
            )
        state.turned_at = now
        self._observe()
        self._watch_kafka(now)
        for task in self._tasks:
            next(task)
        if consumer:
            consumer.clear_obstacle()
            consumer.report(now)
            state.confirmed_lsn = self.tracker.confirmed_lsn
            fault = self.database.fault or consumer.fault
            if fault or now - self._started_at > 1:  # what halted the last session may be just ahead
                state.halt(fault)
            self._export(consumer)

    def _observe(self) -> None:
        latest = self.monitor.latest
        if latest.started_at <= self._observed_at:
            return
        self._observed_at = latest.started_at
        if isinstance(latest, Failure):
            raise latest.fault  # leaving at once is also what lets Postgres shut down
        # A stand-in reads no stream, and may be there to send those very rows.
        if (
            self.consumer
            and latest.fault
            and not (self.oneshot and latest.fault.reason == Reason.UNSTREAMED_ROWS)
        ):
            raise latest.fault
        slot_state = latest.slot_state
        if (
            latest.catalog.server.leader_pid != self.leader_pid
            or not slot_state
            or slot_state.epoch != self.slot_state.epoch
        ):
            raise Transient(Reason.DEPOSED, "This relay no longer holds the slot on the primary.")
        self.redrive.wanted |= latest.letters_due and not self.redrive.busy
        self.committer.observed(slot_state.revision)
        self.topics.follow(slot_state.open_repartition)
        if self.consumer:
            if not latest.partitions_changed:
                self.consumer.validate(latest)
            self.state.metrics.active = True
            self.state.become("streaming")
            publication = latest.catalog.publication
            # It has a new owner. The next session records that, so that it hides no later change.
            self.state.renew |= publication is not None and publication.xmin != slot_state.publication_xmin

    def _watch_kafka(self, now: float) -> None:
        sent, limit = self.tracker.sent, self.state.settings.kafka.stall_timeout
        progress = (self.tracker.added - len(sent), sent[0].acked if sent else -1)
        if not sent or progress != self._progress:
            self._progress, self._progress_at = progress, now
        if now - min(self.committer.committing_since or now, self._progress_at) > limit:
            why = self.producer.diagnostics.explanation()
            raise Transient(Reason.KAFKA_STALLED, f"Kafka has acknowledged nothing for {limit:g} s.{why}")

    def _export(self, consumer: WalConsumer) -> None:
        metrics, batches = self.state.metrics, self.tracker.uncommitted()
        metrics.pending = sum(len(batch.topics) for batch in batches)
        oldest = (batch.commit_times[0] for batch in batches if batch.commit_times)
        metrics.oldest_unacked_at = next(oldest, consumer.waiting_since)
        metrics.ignored_messages += consumer.reader.ignored_messages
        consumer.reader.ignored_messages = 0

    def _lifetime(self) -> Task[None]:
        while not (self.state.stopping.is_set() or self.state.renew):
            if not self.consumer and not (self.redrive.busy or self.redrive.wanted):
                return
            yield
        self._draining = True
        self._tasks.clear()
        yield from self.committer.committed()
        if not self.consumer:
            return
        # The slot counts whole transactions. With the mark, stopping inside one repeats nothing either.
        yield from self.database.call(
            partial(self.database.store.save_checkpoint, checkpoint=self.tracker.checkpoint)
        )
        saved_at = time.monotonic()
        self.monitor.poke()
        while self._observed_at < saved_at:
            yield
        for _ in zip(self.committer.checkpointed(), sleep(LAST_CHECKPOINT), strict=False):
            yield
