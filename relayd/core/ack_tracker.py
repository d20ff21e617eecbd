"""What may be confirmed to Postgres.

The rule: a position may be confirmed only when, for every event before it,

1. Kafka has acknowledged each of its records with an offset, and with exactly-once has committed them, or
2. it is in the dead-letter store, on every standby that could inherit the slot too,

and the catalog has been seen intact since that position was written, so that no event was left out unseen,
and Kafka has a checkpoint at or past it, so that a slot found beyond the checkpoint was moved by something else.

Work enters as batches, in the order of the log, and leaves only from the front: acknowledgements come in any
order. Idle progress is a batch without records, and takes its turn like any other. After one failed record
nothing more leaves, ever: the session ends and the next one starts again from the slot.
"""

from collections import deque
from typing import Protocol, TypeAlias

from relayd.core.checkpoint import Checkpoint
from relayd.core.dead_letter import Changes

RECORD_OVERHEAD = 512  # about what the client library spends on a queued record besides its bytes

Trace: TypeAlias = tuple[
    str, list[tuple[str, bytes | None]], float
]  # a record's topic, headers and commit time


class DeliveryReport(Protocol):
    def offset(self) -> int | None: ...
    def topic(self) -> str | None: ...


class Batch:
    """A run of events that is accounted for as one."""

    def __init__(self, failures: list[tuple[str | None, object]]) -> None:
        self.topics: list[str] = []  # one for each record
        self.commit_times: list[float] = []  # one for each record that came from the stream
        self.traces: list[Trace] = []  # only if spans are made
        self.bytes = 0
        self.acked = 0
        self.batches = 1  # more once it has absorbed others
        self.dropped = 0
        self.changes: Changes | None = None
        self.lsn = 0  # the newest commit end or idle position that this connection had sent by its end
        self.checkpoint: Checkpoint | None = None
        self.failures = failures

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
        if self.changes is None:
            self.changes = Changes()
        return self.changes

    def absorb(self, later: "Batch") -> None:
        self.topics += later.topics
        self.commit_times += later.commit_times
        self.traces += later.traces
        self.bytes += later.bytes
        self.dropped += later.dropped
        self.batches += later.batches
        self.lsn = max(self.lsn, later.lsn)
        self.checkpoint = later.checkpoint or self.checkpoint
        if later.changes:
            self.change().extend(later.changes)


class AckTracker:
    """Batches go from sent, to acknowledged, to settled; settled positions may then be confirmed."""

    def __init__(self, confirmed_lsn: int, checkpoint: Checkpoint, store_lsn: int = 0) -> None:
        """Kafka has a checkpoint at `mark`. Earlier dead letters are in the log before `store_lsn`."""
        self.failures: list[tuple[str | None, object]] = []  # topic and error; None for "no offset"
        self.sent: deque[Batch] = deque()
        self.acked: Batch | None = None
        self.committing: Batch | None = None
        self.checkpoint = checkpoint  # of what is settled
        self.added_lsn = self.delivered_lsn = self.confirmed_lsn = confirmed_lsn
        self.bytes = 0  # of memory that the batches hold
        self.added = self.committed = 0  # counts of batches
        self.checkpointed = checkpoint  # of the newest checkpoint that Kafka has
        # For each write of dead letters: the most that may be confirmed until the standbys have it, and where it is.
        self._unreplicated = deque([(confirmed_lsn, store_lsn)])

    def new_batch(self) -> Batch:
        return Batch(self.failures)

    def add(self, batch: Batch) -> None:
        """Call once nothing more will be put into the batch."""
        batch.bytes += RECORD_OVERHEAD * len(batch.topics)
        self.bytes += batch.bytes
        self.sent.append(batch)
        self.added += 1
        self.added_lsn = max(self.added_lsn, batch.lsn)

    def collect(self) -> bool:
        """Move on the batches at the front that Kafka has acknowledged in full. True if there were any."""
        sent, before = self.sent, len(self.sent)
        while sent and sent[0].acked == len(sent[0].topics) and not self.failures:
            batch = sent.popleft()
            if not batch.changes:  # dead letters stay in memory until they are stored
                self.bytes -= batch.bytes
                batch.bytes = 0
            if self.acked is None:
                self.acked = batch
            else:
                self.acked.absorb(batch)
        return len(sent) < before

    def start_commit(self) -> Batch:
        assert self.acked is not None
        assert self.committing is None
        self.committing, self.acked = self.acked, None
        return self.committing

    def settle(self, store_lsn: int = 0) -> None:
        """The settling batch is committed, and its dead letters are in the log before `store_lsn`."""
        batch, self.committing = self.committing, None
        assert batch is not None
        if store_lsn:
            self._unreplicated.append((self.delivered_lsn, store_lsn))
        self.delivered_lsn = max(self.delivered_lsn, batch.lsn)
        self.checkpoint = batch.checkpoint or self.checkpoint
        self.committed += batch.batches
        self.bytes -= batch.bytes

    def confirm(self, validated_lsn: int, standby_lsn: int) -> int:
        """The position to confirm, given how far the catalog was seen intact and the standbys have the log."""
        waiting = self._unreplicated
        while waiting and waiting[0][1] <= standby_lsn:
            waiting.popleft()
        safe = waiting[0][0] if waiting else self.delivered_lsn
        self.confirmed_lsn = max(self.confirmed_lsn, min(safe, validated_lsn, self.checkpointed.lsn))
        return self.confirmed_lsn

    def uncommitted(self) -> list[Batch]:
        """Oldest first."""
        return [batch for batch in (self.committing, self.acked, *self.sent) if batch is not None]
