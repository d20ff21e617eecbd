"""The loop: one holder, one producer, one stream, until the first doubt."""

import select
import time
from dataclasses import dataclass
from functools import partial

import structlog

from relayd.core.ack_tracker import Cursor
from relayd.core.dispatch import Dispatcher
from relayd.core.read_pacer import Pacer
from relayd.deadletters.job import Releaser
from relayd.errors import Reason, Transient
from relayd.kafka.producer import Publisher, failure_of
from relayd.postgres.schema import SlotRecord
from relayd.relay.committer import Settler
from relayd.relay.database import StoreAccess
from relayd.relay.monitor import Failure, Monitor
from relayd.relay.state import State
from relayd.relay.tasks import Job, Task, sleep
from relayd.relay.topic_cache import TopicWatch
from relayd.relay.wal_consumer import Intake

log = structlog.get_logger()

MAX_PENDING = 10 << 20  # bytes on their way to Kafka or the store; beyond that the stream is left unread
TICK = 0.05
LAST_CHECKPOINT = 3.0  # seconds that a clean stop waits for it


@dataclass
class Session:
    """Without an intake it only serves releases, and ends when there are none."""

    state: State
    monitor: Monitor
    record: SlotRecord
    holder_pid: int
    publisher: Publisher
    cursor: Cursor
    dispatcher: Dispatcher
    pacer: Pacer
    topics: TopicWatch
    access: StoreAccess
    settler: Settler
    releaser: Releaser
    intake: Intake | None
    jobs: list[Job]  # the releaser is one
    stand_in: bool

    def run(self) -> None:
        """Returns after a clean stop, with everything confirmed; raises at the first doubt."""
        self._started_at = self._observed_at = self._progress_at = time.monotonic()
        self.monitor.poke()
        self._progress = (0, 0)
        self._draining = self.state.renew = False
        self._bell, self._bell_or_stream = select.poll(), select.poll()
        for poller in (self._bell, self._bell_or_stream):
            poller.register(self.state.bell.fd, select.POLLIN)
        if self.intake:
            self._bell_or_stream.register(self.intake.stream.socket, select.POLLIN)
        tracer = self.settler.tracer = self.state.tracer
        self.dispatcher.tracing = tracer is not None
        self._tasks = [
            self.topics.upkeep(),
            self.topics.pause_on_request(),
            *(job.run() for job in self.jobs),
        ]
        self._settling = self.settler.run()
        self._loop(self._lifetime())
        if self.intake:
            self.intake.finish()
        if tracer:
            tracer.flush()

    def _loop(self, lifetime: Task[None]) -> None:
        intake, cursor = self.intake, self.cursor
        tick_at, woken = 0.0, True
        while True:
            now = time.monotonic()
            if woken or now >= tick_at:
                tick_at = now + TICK
                self._tick(now)
                if next(lifetime, "ended"):
                    return
            if intake and self._may_read():
                intake.take()
            elif intake:
                intake.heard_at = now  # silence counts only while listening
            self.publisher.poll()
            self._collect()
            woken = self._wait() or self._busy()
            if cursor.failures:
                raise failure_of(*cursor.failures[0])

    def _busy(self) -> bool:
        return self._draining or any(job.busy for job in self.jobs)

    def _may_read(self) -> bool:
        return (
            self.intake is not None
            and self.intake.obstacle is None
            and self.cursor.bytes < MAX_PENDING
            and self.publisher.open
            and not (self._draining or self.access.fault)
            and not any(job.pauses_stream for job in self.jobs)
        )

    def _collect(self) -> None:
        self.cursor.collect()
        next(self._settling)

    def _wait(self) -> bool:
        """Wait for whatever comes next. True if the bell rang."""
        reading = self._may_read()
        if reading and self.intake and self.intake.has_frames:
            return False
        if reading and self.pacer.behind:
            time.sleep(self.pacer.pause(time.monotonic()))
            return False
        if self.cursor.sent:
            # The producer has nothing to wait on together with the socket. So wait on it alone, briefly: it
            # returns as soon as all is acknowledged, and a longer wait is only for a broker that is away.
            self.publisher.flush(
                min(max((time.monotonic() - self._progress_at - 2 * TICK) / 10, 0.001), TICK)
            )
            self._collect()
            timeout = 0.0
        else:
            timeout = 2 if self._busy() else 250
            if self.settler.committing_since:
                timeout = min(timeout, self.publisher.longest_wait)
        ready = (self._bell_or_stream if reading else self._bell).poll(timeout)
        if any(fd == self.state.bell.fd for fd, _ in ready):
            self.state.bell.silence()
            return True
        return False

    def _tick(self, now: float) -> None:
        state, intake = self.state, self.intake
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
        if intake:
            intake.clear_obstacle()
            intake.report(now)
            state.confirmed_lsn = self.cursor.confirmed_lsn
            fault = self.access.fault or intake.fault
            if fault or now - self._started_at > 1:  # what halted the last session may be just ahead
                state.halt(fault)
            self._export(intake)

    def _observe(self) -> None:
        latest = self.monitor.latest
        if latest.started_at <= self._observed_at:
            return
        self._observed_at = latest.started_at
        if isinstance(latest, Failure):
            raise latest.fault  # leaving at once is also what lets Postgres shut down
        # A stand-in reads no stream, and may be there to send those very rows.
        if (
            self.intake
            and latest.fault
            and not (self.stand_in and latest.fault.reason == Reason.UNSTREAMED_ROWS)
        ):
            raise latest.fault
        record = latest.record
        if (
            latest.catalog.server.holder_pid != self.holder_pid
            or not record
            or record.epoch != self.record.epoch
        ):
            raise Transient(Reason.DEPOSED, "This relay no longer holds the slot on the primary.")
        self.releaser.wanted |= latest.letters_due and not self.releaser.busy
        self.settler.observed(record.revision)
        self.topics.follow(record.open_repartition)
        if self.intake:
            if not latest.partitions_changed:
                self.intake.vet(latest)
            self.state.metrics.active = True
            self.state.become("streaming")
            publication = latest.catalog.publication
            # It has a new owner. The next session records that, so that it hides no later change.
            self.state.renew |= publication is not None and publication.xmin != record.publication_xmin

    def _watch_kafka(self, now: float) -> None:
        sent, limit = self.cursor.sent, self.state.settings.kafka.stall_timeout
        progress = (self.cursor.added - len(sent), sent[0].acked if sent else -1)
        if not sent or progress != self._progress:
            self._progress, self._progress_at = progress, now
        if now - min(self.settler.committing_since or now, self._progress_at) > limit:
            why = self.publisher.diagnostics.explanation()
            raise Transient(Reason.KAFKA_STALLED, f"Kafka has acknowledged nothing for {limit:g} s.{why}")

    def _export(self, intake: Intake) -> None:
        metrics, batches = self.state.metrics, self.cursor.unsettled()
        metrics.pending = sum(len(batch.topics) for batch in batches)
        oldest = (batch.commit_times[0] for batch in batches if batch.commit_times)
        metrics.oldest_unacked_at = next(oldest, intake.waiting_since)
        metrics.ignored_messages += intake.reader.ignored_messages
        intake.reader.ignored_messages = 0

    def _lifetime(self) -> Task[None]:
        while not (self.state.stopping.is_set() or self.state.renew):
            if not self.intake and not (self.releaser.busy or self.releaser.wanted):
                return
            yield
        self._draining = True
        self._tasks.clear()
        yield from self.settler.settled()
        if not self.intake:
            return
        # The slot counts whole transactions. With the mark, stopping inside one repeats nothing either.
        yield from self.access.call(partial(self.access.store.save_mark, mark=self.cursor.mark))
        saved_at = time.monotonic()
        self.monitor.poke()
        while self._observed_at < saved_at:
            yield
        for _ in zip(self.settler.checkpointed(), sleep(LAST_CHECKPOINT), strict=False):
            yield
