"""The loop: one leader, one producer and one stream, until the first error.

The relay thread runs it, and only that thread touches the producer, the stream, the sender, the jobs and anything in
core/. Delivery callbacks run on it too, inside `poll` and `flush`. It must never block for long, or Postgres drops the
stream: a task that needs a blocking call hands it to a `Worker`. Other threads reach the loop only through
`RelayState` and the monitor's observations. This is the only place where tasks are stepped.
"""

import select
import time
from dataclasses import dataclass
from threading import Event

from relayd.core.ack_tracker import AckTracker
from relayd.errors import Reason, Transient
from relayd.kafka.producer import KafkaProducer, failure_of
from relayd.relay.committer import Committer
from relayd.relay.job import Job
from relayd.relay.monitor import Failure, Monitor
from relayd.relay.sender import Sender
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task, sleep
from relayd.relay.wal_consumer import WalConsumer

TICK = 0.05
IDLE_WAIT = 250  # milliseconds
LAST_CHECKPOINT = 3.0  # seconds that a clean stop waits for it


@dataclass
class Session:
    state: RelayState
    monitor: Monitor
    leader: tuple[int, int]  # the process id of the slot lock's connection, and the epoch
    producer: KafkaProducer
    tracker: AckTracker
    committer: Committer
    sender: Sender
    jobs: list[Job]
    consumer: WalConsumer | None  # without one, the session ends as soon as no job is busy
    restart: Event  # set to have the session drain and end, so that a new one starts
    oneshot: bool

    def run(self) -> None:
        """Returns after a clean stop, with everything confirmed. Raises at the first error."""
        self._started_at = self._observed_at = self._progress_at = time.monotonic()
        self._progress, self._draining = (0, 0), False
        self._wakeup, self._wakeup_or_stream = select.poll(), select.poll()
        for poller in (self._wakeup, self._wakeup_or_stream):
            poller.register(self.state.wakeup.fd, select.POLLIN)
        if self.consumer:
            self._wakeup_or_stream.register(self.consumer.socket, select.POLLIN)
        self.monitor.poke()
        self._loop()
        if self.consumer:
            self.consumer.finish()
        if self.state.tracer:
            self.state.tracer.flush()

    def _loop(self) -> None:
        consuming, committing = self.consumer and self.consumer.run(), self.committer.run(self._in_backlog)
        jobs, lifetime, tracker = [job.run() for job in self.jobs], self._lifetime(), self.tracker
        tick_at, woken = 0.0, True
        while True:
            now = time.monotonic()
            if woken or now >= tick_at:
                tick_at = now + TICK
                self._check(now)
                for job in () if self._draining else jobs:
                    next(job)
                self._report(now)
                if next(lifetime, "ended"):
                    return
            if consuming and not self._draining:
                next(consuming)
            self.producer.poll()
            tracker.collect()
            next(committing)
            woken = self._wait(committing) or self._busy()
            if tracker.failures:
                raise failure_of(*tracker.failures[0])

    def _busy(self) -> bool:
        submitting = bool(self.consumer and self.consumer.submitting and not self.sender.fault)
        return self._draining or submitting or any(job.busy for job in self.jobs)

    def _in_backlog(self) -> bool:
        return bool(self.consumer and self.consumer.pacer.behind) or any(job.busy for job in self.jobs)

    def _wait(self, committing: Task[None]) -> bool:
        """Wait for whatever comes next. True if another thread woke the loop."""
        consumer = self.consumer if self.consumer and self.consumer.listening and not self._draining else None
        if consumer and consumer.in_burst:
            return False
        if consumer and consumer.pacer.behind:
            time.sleep(consumer.pacer.pause(time.monotonic()))
            return False
        if self.tracker.sent:
            # The producer has no file descriptor to poll beside the socket, so wait on it alone, for 1 ms. It
            # returns as soon as all is acknowledged. The wait grows only while the broker is silent.
            self.producer.flush(min(max((time.monotonic() - self._progress_at - 2 * TICK) / 10, 0.001), TICK))
            self.tracker.collect()
            next(committing)
            milliseconds = 0
        else:
            milliseconds = 2 if self._busy() else IDLE_WAIT
            if self.committer.checkpointing_since:
                milliseconds = min(milliseconds, self.producer.longest_wait)
        ready = (self._wakeup_or_stream if consumer else self._wakeup).poll(milliseconds)
        if woken := any(fd == self.state.wakeup.fd for fd, _ in ready):
            self.state.wakeup.clear()
        return woken

    def _check(self, now: float) -> None:
        """Raises unless this is still the leader, and both servers are answering."""
        paused = self.state.note_turn(now)
        if paused > self.state.settings.postgres.sender_timeout:
            raise Transient(
                Reason.PAUSED, f"relayd did not run for {paused:.0f} s, so the slot may be another's."
            )
        if self.monitor.latest.started_at > self._observed_at:
            self._observe()
        sent, limit = self.tracker.sent, self.state.settings.kafka.stall_timeout
        progress = (self.tracker.added - len(sent), sent[0].acked if sent else -1)
        if not sent or progress != self._progress:
            self._progress, self._progress_at = progress, now
        if now - min(self.committer.checkpointing_since or now, self._progress_at) > limit:
            why = self.producer.diagnostics.explanation()
            raise Transient(Reason.KAFKA_STALLED, f"Kafka has acknowledged nothing for {limit:g} s.{why}")

    def _observe(self) -> None:
        latest = self.monitor.latest
        self._observed_at = latest.started_at
        if isinstance(latest, Failure):
            raise latest.fault  # leaving at once is also what lets Postgres shut down
        if self.consumer and (fault := latest.fault_for(oneshot=self.oneshot)):
            raise fault
        slot_state, catalog = latest.slot_state, latest.catalog
        if not slot_state or (catalog.server.leader_pid, slot_state.epoch) != self.leader:
            raise Transient(Reason.DEPOSED, "This relay no longer holds the slot on the primary.")
        self.committer.observed(slot_state.revision, 0 if latest.partitions_changed else catalog.horizon)
        for job in self.jobs:
            job.observe(latest)
        if self.consumer:
            if not latest.partitions_changed:
                self.consumer.validate(catalog)
            self.state.become("streaming")
            # The publication has a new owner. The next session records that, so that it hides no later change.
            if catalog.publication and catalog.publication.xmin != slot_state.publication_xmin:
                self.restart.set()

    def _report(self, now: float) -> None:
        if not self.consumer:
            return
        self.consumer.report(now)
        fault, batches = self.sender.fault, self.tracker.uncommitted()
        # The last session's halt stays for a second, in case the same event halts this one.
        if fault or now - self._started_at > 1:
            self.state.halt(fault)
        oldest = (batch.commit_times[0] for batch in batches if batch.commit_times)
        pending = sum(len(batch.topics) for batch in batches)
        self.state.note_progress(
            self.tracker.confirmed_lsn, pending, next(oldest, self.consumer.open_commit_time)
        )

    def _lifetime(self) -> Task[None]:
        while not (self.state.stopping.is_set() or self.restart.is_set()):
            if not (self.consumer or self._busy()):
                return
            yield
        self._draining = True
        if not self.consumer:
            yield from self.sender.flush()
            return
        yield from self.sender.save_checkpoint()
        saved_at = time.monotonic()
        self.monitor.poke()
        while self._observed_at < saved_at:  # so that everything can be confirmed
            yield
        for _ in zip(self.committer.await_checkpoint(), sleep(LAST_CHECKPOINT), strict=False):
            yield
