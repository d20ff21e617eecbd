"""From acknowledged to settled: the checkpoint in Kafka and the writes to the store, in the order that is safe."""

import time
from collections import Counter
from functools import partial

import structlog
from msgspec.structs import replace

from relayd.core.ack_tracker import AckTracker, Batch
from relayd.core.checkpoint import Checkpoint, CheckpointRecord
from relayd.core.dead_letter import BLOCKED, Changes
from relayd.core.read_pacer import ReadPacer
from relayd.kafka.producer import KafkaProducer
from relayd.relay.database import Database
from relayd.relay.resume import HEARTBEAT
from relayd.relay.tasks import Task
from relayd.telemetry.metrics import Metrics
from relayd.telemetry.tracing import Tracer

log = structlog.get_logger()

LONGEST_TRANSACTION = 1.0  # seconds, while behind; once caught up each commits at once
# A transaction that starts before the broker has written the last one's markers is refused, and the client
# then waits 20 ms. It is quicker to give the broker these seconds.
MARKERS = 0.003
CHECKPOINT_INTERVAL = 0.25  # seconds, at least, between checkpoints that are in no transaction
LOG_INTERVAL = 5.0


class Committer:
    """At least once: a dead letter is stored after all before it is in Kafka, so its mark covers both.

    Checkpoints follow what is settled, and no event waits for one.
    """

    def __init__(
        self,
        tracker: AckTracker,
        database: Database,
        metrics: Metrics,
        producer: KafkaProducer,
        first_record: CheckpointRecord,
        pacer: ReadPacer,
    ) -> None:
        """`checkpoint` is the session's first, which Kafka already has."""
        self.last_letter = first_record.last_letter  # the newest that is settled
        self.committing_since: float | None = None
        self.tracer: Tracer | None = None
        self._tracker = tracker
        self._database = database
        self._metrics = metrics
        self._kafka_producer = producer
        self._pacer = pacer
        self._template = first_record
        self._checkpoint_wanted = False
        self._logged_at = 0.0
        self._awaited = 0  # someone waits for this many batches to be settled

    @property
    def hurry(self) -> bool:
        return self._tracker.committed < self._awaited

    def committed(self) -> Task[None]:
        """Wait until everything handed to the cursor so far is settled."""
        count = self._awaited = self._tracker.added
        while self._tracker.committed < count:
            yield

    def checkpointed(self) -> Task[None]:
        """Wait for a checkpoint that is made after this call."""
        self._checkpoint_wanted = True
        while self._checkpoint_wanted or self.committing_since:
            yield

    def observed(self, revision: int) -> None:
        """Postgres has just answered, and has this revision of the slot's record."""
        self._template = replace(self._template, revision=revision, observed_at=time.time())

    def run(self) -> Task[None]:
        for _ in zip(self._commit_batches(), self._write_checkpoints(), strict=True):
            yield

    def _write_checkpoints(self) -> Task[None]:
        tracker = self._tracker
        while True:
            began = time.monotonic()
            while not self._checkpoint_wanted and time.monotonic() - began < (
                HEARTBEAT if tracker.checkpointed == tracker.checkpoint else CHECKPOINT_INTERVAL
            ):
                yield
            yield from self._commit(tracker.checkpoint, self.last_letter, {})

    def _commit(self, checkpoint: Checkpoint, last_letter: int, released: dict[str, list[int]]) -> Task[None]:
        self._checkpoint_wanted, self.committing_since = False, time.monotonic()
        record = replace(self._template, checkpoint=checkpoint, last_letter=last_letter, released=released)
        yield from self._kafka_producer.commit(record)
        self._tracker.checkpointed, self.committing_since = checkpoint, None

    def _commit_batches(self) -> Task[None]:
        tracker = self._tracker
        while True:
            if tracker.acked is None:
                yield
            else:
                yield from self._finish(tracker.start_commit(), staged=False)

    def _finish(self, batch: Batch, *, staged: bool) -> Task[None]:
        self._metrics.count_published(batch.topics, batch.commit_times)
        self._metrics.dropped += batch.dropped
        if self.tracer:
            self.tracer.delivered(batch.traces)
        store_lsn = 0
        if changes := batch.changes:
            store = self._database.store
            store_lsn = yield from self._database.call(
                lambda c: store.settle(c, changes, batch.checkpoint, staged=staged)
            )
            self._note(changes)
        self._tracker.settle(store_lsn)

    def _note(self, changes: Changes) -> None:
        if not changes.added:
            return
        self.last_letter = changes.added[-1].id
        new = [(letter, why) for letter in changes.added for why in letter.waits.values() if why != BLOCKED]
        if new and time.monotonic() - self._logged_at > LOG_INTERVAL:
            self._logged_at = time.monotonic()
            letter, why = new[0]
            causes = dict(Counter(why.cause for _, why in new))
            log.warning(
                "new dead letters", causes=causes, first=(letter.event_id or "")[:200], detail=why.detail
            )


class TransactionalCommitter(Committer):
    """Exactly once: the checkpoint is the truth, and the store is brought into line with it.

    New letters are written first, as provisional, because the commit passes over their events. Released
    letters are named in the checkpoint, and leave the store afterwards.
    """

    def run(self) -> Task[None]:
        tracker, producer = self._tracker, self._kafka_producer
        while True:
            yield from self._until_due()
            producer.open = False
            while tracker.sent:
                yield
            batch = tracker.start_commit()
            changes = batch.changes or Changes()
            if changes.added:
                yield from self._database.call(partial(self._database.store.stage, letters=changes.added))
            last_letter = changes.added[-1].id if changes.added else self.last_letter
            yield from self._commit(batch.checkpoint or tracker.checkpoint, last_letter, changes.released)
            producer.open = True
            if not self._pacer.behind:
                time.sleep(MARKERS)
            yield from self._finish(batch, staged=True)

    def _until_due(self) -> Task[None]:
        tracker, began = self._tracker, time.monotonic()
        while True:
            waited = time.monotonic() - began
            batches = [tracker.acked, *tracker.sent] if tracker.acked else tracker.sent
            if any(batch.topics or batch.changes for batch in batches):
                if self.hurry or not self._pacer.behind or waited > LONGEST_TRANSACTION:
                    return
            elif self.hurry or self._checkpoint_wanted or waited > HEARTBEAT:
                tracker.add(tracker.new_batch())  # there may be none, and a commit needs one
                tracker.collect()
                return
            yield
