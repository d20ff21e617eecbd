"""From acknowledged to committed: the checkpoint in Kafka and the writes to the dead-letter store, in a safe order."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Protocol

import structlog
from msgspec.structs import replace

from relayd.core.ack_tracker import AckTracker, Batch
from relayd.core.checkpoint import Checkpoint, CheckpointRecord
from relayd.core.dead_letter import BLOCKED, Changes, DeadLetter
from relayd.kafka.producer import KafkaProducer
from relayd.postgres.connection import Connection
from relayd.relay.database import Database
from relayd.relay.resume import HEARTBEAT
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task
from relayd.telemetry.throttle import Throttle

log = structlog.get_logger()

CHECKPOINT_INTERVAL = 0.25  # the fewest seconds between two, with at-least-once
LONGEST_TRANSACTION = 1.0  # seconds, during a backlog; otherwise each commits at once
# A transaction that starts before the broker has written the last one's markers is refused, and the client
# then waits 20 ms. It is quicker to give the broker this many seconds.
MARKER_DELAY = 0.003


class DeadLetterWriter(Protocol):
    def stage(self, conn: Connection, letters: list[DeadLetter]) -> None: ...
    def commit(
        self, conn: Connection, changes: Changes, checkpoint: Checkpoint | None, *, staged: bool
    ) -> int: ...


class Committer:
    """At least once. A batch is committed when Kafka has acknowledged it and its dead letters are stored.

    Checkpoints follow behind, and no event waits for one.
    """

    def __init__(
        self,
        state: RelayState,
        tracker: AckTracker,
        producer: KafkaProducer,
        database: Database,
        store: DeadLetterWriter,
        first: CheckpointRecord,
    ) -> None:
        """Kafka already has `first`, the session's first checkpoint."""
        self.accepting = True  # whether records may be produced now
        self.last_letter = first.last_letter  # the id of the newest dead letter that is committed
        self.checkpointing_since: float | None = None  # while a checkpoint is on its way
        self._state = state
        self._tracker = tracker
        self._producer = producer
        self._database = database
        self._store = store
        self._template = first
        self._awaited = 0  # a task is waiting for this many batches to be committed
        self._checkpoint_wanted = False
        self._logging = Throttle(at_once=True)

    def committed(self) -> Task[None]:
        """Wait until every batch that the tracker has now is committed."""
        count = self._awaited = self._tracker.added
        while self._tracker.committed < count:
            yield

    def await_checkpoint(self) -> Task[None]:
        """Wait for a checkpoint that is made after this call."""
        self._checkpoint_wanted = True
        while self._checkpoint_wanted or self.checkpointing_since:
            yield

    def observed(self, revision: int, horizon: int) -> None:
        """Postgres has just answered. These go into the next checkpoint."""
        horizon = horizon or self._template.horizon
        self._template = replace(self._template, revision=revision, horizon=horizon, observed_at=time.time())

    def run(self, in_backlog: Callable[[], bool]) -> Task[None]:
        for _ in zip(self._commit_batches(), self._write_checkpoints(), strict=True):
            yield

    def _commit_batches(self) -> Task[None]:
        while True:
            if self._tracker.acked is None:
                yield
            else:
                yield from self._finish(self._tracker.start_commit(), staged=False)

    def _write_checkpoints(self) -> Task[None]:
        tracker, written_at = self._tracker, time.monotonic()
        while True:
            interval = HEARTBEAT if tracker.kafka_checkpoint == tracker.checkpoint else CHECKPOINT_INTERVAL
            if self._checkpoint_wanted or time.monotonic() - written_at > interval:
                yield from self._write(tracker.checkpoint, self.last_letter, {})
                written_at = time.monotonic()
            yield

    def _write(self, checkpoint: Checkpoint, last_letter: int, redriven: dict[str, list[int]]) -> Task[None]:
        self._checkpoint_wanted, self.checkpointing_since = False, time.monotonic()
        record = replace(self._template, checkpoint=checkpoint, last_letter=last_letter, redriven=redriven)
        yield from self._producer.commit(record)
        self._tracker.note_checkpoint(checkpoint)
        self.checkpointing_since = None

    def _finish(self, batch: Batch, *, staged: bool) -> Task[None]:
        self._state.metrics.count_batch(batch)
        if self._state.tracer:
            self._state.tracer.delivered(batch.traces)
        store_lsn = 0
        if changes := batch.changes:
            commit = partial(self._store.commit, changes=changes, checkpoint=batch.checkpoint, staged=staged)
            store_lsn = yield from self._database.call(commit)
            if changes.added:
                self.last_letter = changes.added[-1].id
                self._log(changes.added)
        self._tracker.finish_commit(store_lsn)

    def _log(self, added: list[DeadLetter]) -> None:
        new = [(letter, why) for letter in added for why in letter.waits.values() if why != BLOCKED]
        if new and self._logging.due():
            (letter, why), causes = new[0], dict(Counter(why.cause for _, why in new))
            log.warning(
                "new dead letters", causes=causes, first=(letter.event_id or "")[:200], detail=why.detail
            )


class TransactionalCommitter(Committer):
    """Exactly once. The checkpoint is in the Kafka transaction, which decides; the store is made to agree with it.

    New dead letters are stored before the commit, as provisional, because it moves the checkpoint past their events.
    Redriven ones are named in the checkpoint, and leave the store after the commit.
    """

    def run(self, in_backlog: Callable[[], bool]) -> Task[None]:
        tracker = self._tracker
        while True:
            yield from self._until_due(in_backlog)
            self.accepting = False
            while tracker.sent:
                yield
            batch = tracker.start_commit()
            changes = batch.changes or Changes()
            if changes.added:
                yield from self._database.call(partial(self._store.stage, letters=changes.added))
            last_letter = changes.added[-1].id if changes.added else self.last_letter
            yield from self._write(batch.checkpoint or tracker.checkpoint, last_letter, changes.redriven)
            self.accepting = True
            if not in_backlog():
                time.sleep(MARKER_DELAY)
            yield from self._finish(batch, staged=True)

    def _until_due(self, in_backlog: Callable[[], bool]) -> Task[None]:
        tracker, began = self._tracker, time.monotonic()
        while True:
            waited, awaited = time.monotonic() - began, tracker.committed < self._awaited
            if any(batch.topics or batch.changes for batch in tracker.uncommitted()):
                if awaited or waited > LONGEST_TRANSACTION or not in_backlog():
                    return
            elif awaited or self._checkpoint_wanted or waited > HEARTBEAT:
                return
            yield
