"""How far the relay has got, in a form that can be checked against the log it is next given.

The slot alone cannot say this: it counts whole transactions, and it moves backwards when Postgres crashes.
"""

import msgspec

from relayd.core.lsn import TimelineHistory, format_lsn
from relayd.errors import COPY_ADVICE, NeedsOperator, Reason

CHECKPOINT_VERSION = 2


class Checkpoint(msgspec.Struct, frozen=True, gc=False):
    """Every event before `lsn` is dealt with, and so are the first `events` of the last transaction.

    The last transaction is the newest one that held an event. Its `commit_lsn` is 0 if none is known.
    """

    timeline: int
    lsn: int
    commit_lsn: int = 0
    commit_time: int = 0
    xid: int = 0
    events: int = 0
    progress: str = ""  # how far the rows being sent from a table have got; see core/progress.py

    @property
    def order(self) -> tuple[int, int, int]:
        return self.commit_lsn, self.events, self.lsn


class Forked(NeedsOperator):
    """The server's log is not the one that was relayed. Only the relay remembers that, so it is recorded."""

    def __init__(self, found: str) -> None:
        super().__init__(
            Reason.FORKED,
            f"Postgres does not have the history that was relayed: {found}. It was restored or copied, or failed "
            f"over to a standby that was behind, so Kafka may hold events that it never had.",
            COPY_ADVICE,
        )


def follow(checkpoint: Checkpoint, history: TimelineHistory, flushed_lsn: int) -> Checkpoint:
    """The checkpoint on this server's timeline. Raises if its log, up to `flushed_lsn`, cannot be the same."""
    fork = history.end_of(checkpoint.timeline)
    if fork is None:
        raise Forked(f"its timeline {history.timeline} does not descend from timeline {checkpoint.timeline}")
    if checkpoint.commit_lsn >= min(fork, flushed_lsn):
        raise Forked(
            f"the commit at {format_lsn(checkpoint.commit_lsn)} on timeline {checkpoint.timeline} was relayed, but "
            f"this server has that timeline only up to {format_lsn(min(fork, flushed_lsn))}"
        )
    # Only stretches without events can have been lost to the fork.
    lsn = min(checkpoint.lsn, fork)
    if lsn > flushed_lsn:
        raise Forked(f"its log ends at {format_lsn(flushed_lsn)}, and was already read to {format_lsn(lsn)}")
    return msgspec.structs.replace(checkpoint, timeline=history.timeline, lsn=lsn)


def resume_from(
    checkpoint: Checkpoint | None, history: TimelineHistory, confirmed_lsn: int, flushed_lsn: int
) -> Checkpoint:
    """The checkpoint to carry on from on this server, whose slot relayd has confirmed up to `confirmed_lsn`."""
    checkpoint = checkpoint and follow(checkpoint, history, flushed_lsn)
    # A checkpoint without a commit cannot say which events lie before it, should the slot have moved back.
    if (
        checkpoint is None
        or not checkpoint.commit_lsn
        or confirmed_lsn > max(checkpoint.lsn, checkpoint.commit_lsn)
    ):
        return Checkpoint(history.timeline, confirmed_lsn)
    return msgspec.structs.replace(checkpoint, lsn=max(checkpoint.lsn, confirmed_lsn))


def position_generation(generation: str, route_changes: int) -> str:
    """The first part of `relayd-position`. Its first eight digits stay the same for as long as the slot does."""
    return f"{generation[:8]}{(int(generation[8:], 16) + route_changes) % 2**32:08X}"


class CheckpointRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint, as JSON in the cursor topic. Format 1 lacks the fields from `epoch` on."""

    version: int = CHECKPOINT_VERSION
    generation: str
    checkpoint: Checkpoint = msgspec.field(name="mark")
    last_letter: int = 0  # with exactly-once, dead letters after this one come from an aborted transaction
    redriven: dict[str, list[int]] = msgspec.field(name="released", default={})  # dead letters, by topic
    epoch: int = 0  # of the relay that wrote it; one from a lower epoch is late, wherever it stands
    instance: str = ""  # of the Postgres server that was read
    revision: int = 0  # of the slot state there; a lower one means that the database was restored
    horizon: int = (
        0  # earlier transactions had ended before any change to a partition that is not yet reviewed
    )
    observed_at: float = 0  # when the relay last heard from that server
