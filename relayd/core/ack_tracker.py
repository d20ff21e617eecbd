"""What may be confirmed to Postgres.

The rule: a position may be confirmed only when

1. each event before it is in Kafka (every record acknowledged with an offset, and with exactly-once committed), or
   is in the dead-letter store, also on every standby that could inherit the slot;
2. the catalog has been validated since that position was written, so the publication hid no event; and
3. Kafka has a checkpoint at or past it, so a slot that is found beyond the checkpoint was moved by something else.

Batches enter in the order of the log and leave only from the front, since acknowledgements come in any order. Idle
progress is a batch without records. After one failed record no batch leaves again: the session ends, and the next
one starts from the checkpoint.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from relayd.core.checkpoint import Checkpoint
from relayd.core.dead_letter import Changes
from relayd.mapping.record import Headers

RECORD_OVERHEAD = 512  # about what the client library spends on a queued record besides its bytes

Trace: TypeAlias = tuple[str, Headers, float]  # a record's topic, trace headers and commit time
FailedRecord: TypeAlias = tuple[str | None, object]  # its topic, and the error or None for "no offset"


class DeliveryReport(Protocol):
    def offset(self) -> int | None: ...
    def topic(self) -> str | None: ...


@dataclass(slots=True)
class Batch:
    """A run of events that is accounted for as one."""

    failures: list[FailedRecord]  # shared by the whole session
    topics: list[str] = field(default_factory=list)  # one for each record
    commit_times: list[float] = field(default_factory=list)  # one for each record from the stream
    traces: list[Trace] = field(default_factory=list)  # only if spans are made
    bytes: int = 0
    acked: int = 0
    batches: int = 1  # more once it has absorbed others
    dropped: int = 0
    ignored_messages: int = 0  # with an outbox's prefix, but not transactional
    changes: Changes | None = None
    lsn: int = 0  # how far the stream had been read at its end: a commit's end, or an idle position
    checkpoint: Checkpoint | None = None

    def on_delivery(self, error: object, report: DeliveryReport) -> bool:
        """True if no record of the session has failed."""
        # librdkafka reports success without an offset when it infers one batch's fate from the next one's.
        # A broker that had no state for this producer makes that inference wrong.
        if error is None and report.offset() is not None:
            self.acked += 1
        else:
            self.failures.append((report.topic(), error))
        return not self.failures

    def change(self) -> Changes:
        self.changes = self.changes or Changes()
        return self.changes

    def absorb(self, later: "Batch") -> None:
        self.topics += later.topics
        self.commit_times += later.commit_times
        self.traces += later.traces
        self.bytes += later.bytes
        self.dropped += later.dropped
        self.ignored_messages += later.ignored_messages
        self.batches += later.batches
        self.lsn = max(self.lsn, later.lsn)
        self.checkpoint = later.checkpoint or self.checkpoint
        if later.changes:
            self.change().extend(later.changes)


class AckTracker:
    """Batches go from sent, to acknowledged, to committed. Their positions may then be confirmed."""

    def __init__(self, confirmed_lsn: int, checkpoint: Checkpoint, store_lsn: int = 0) -> None:
        """Kafka has `checkpoint`. The dead letters of earlier sessions are in the log before `store_lsn`."""
        self.failures: list[FailedRecord] = []
        self.sent: deque[Batch] = deque()
        self.acked: Batch | None = None  # all acknowledged batches, as one
        self.committing: Batch | None = None
        self.checkpoint = checkpoint  # of what is committed
        self.kafka_checkpoint = checkpoint  # the newest that Kafka has
        self.added_lsn = self.delivered_lsn = self.confirmed_lsn = confirmed_lsn
        self.bytes = 0  # of memory that the batches hold
        self.added = self.committed = 0  # counts of batches
        # For each write of dead letters: the most that may be confirmed until the standbys have it, and its LSN.
        self._unreplicated = deque([(confirmed_lsn, store_lsn)])

    def new_batch(self) -> Batch:
        return Batch(self.failures)

    def add(self, batch: Batch) -> None:
        """Call once nothing more will be put into the batch. One that has nothing new is left out."""
        moved = batch.lsn > self.added_lsn or (batch.checkpoint and batch.checkpoint.progress)
        if moved or batch.topics or batch.changes or batch.dropped or batch.ignored_messages:
            batch.bytes += RECORD_OVERHEAD * len(batch.topics)
            self.bytes += batch.bytes
            self.sent.append(batch)
            self.added += 1
            self.added_lsn = max(self.added_lsn, batch.lsn)

    def collect(self) -> None:
        """Move on the batches at the front that Kafka has acknowledged in full."""
        sent = self.sent
        while sent and sent[0].acked == len(sent[0].topics) and not self.failures:
            batch = sent.popleft()
            if not batch.changes:  # dead letters stay in memory until they are stored
                self.bytes -= batch.bytes
                batch.bytes = 0
            if self.acked is None:
                self.acked = batch
            else:
                self.acked.absorb(batch)

    def start_commit(self) -> Batch:
        """Of all that is acknowledged, which may be nothing."""
        assert self.committing is None
        self.committing, self.acked = self.acked or Batch(self.failures, batches=0), None
        return self.committing

    def finish_commit(self, store_lsn: int = 0) -> None:
        """The batch's dead letters, if it has any, are in the log before `store_lsn`."""
        batch, self.committing = self.committing, None
        assert batch is not None
        if store_lsn:
            self._unreplicated.append((self.delivered_lsn, store_lsn))
        self.delivered_lsn = max(self.delivered_lsn, batch.lsn)
        self.checkpoint = batch.checkpoint or self.checkpoint
        self.committed += batch.batches
        self.bytes -= batch.bytes

    def note_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Kafka has it."""
        self.kafka_checkpoint = checkpoint

    def confirm(self, validated_lsn: int, standby_lsn: int) -> int:
        """The position to confirm, given how far the catalog is validated and the standbys have the log."""
        waiting = self._unreplicated
        while waiting and waiting[0][1] <= standby_lsn:
            waiting.popleft()
        safe = waiting[0][0] if waiting else self.delivered_lsn
        self.confirmed_lsn = max(self.confirmed_lsn, min(safe, validated_lsn, self.kafka_checkpoint.lsn))
        return self.confirmed_lsn

    def uncommitted(self) -> list[Batch]:
        """Oldest first."""
        return [batch for batch in (self.committing, self.acked, *self.sent) if batch is not None]
