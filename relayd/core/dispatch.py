"""The decision on each event: send it, or store it as a dead letter and block its key."""

from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from relayd.core.ack_tracker import RECORD_OVERHEAD, Batch
from relayd.core.dead_letter import BLOCKED, EVERY_TOPIC, BlockedKeys, DeadLetter, Rejection
from relayd.core.partition_queues import PartitionQueues, Topic
from relayd.errors import NeedsOperator, Reason
from relayd.mapping.position_headers import position_headers
from relayd.mapping.record import Record, Unroutable
from relayd.mapping.router import Plan
from relayd.mapping.row import Row, TableSchema

# A change to the topic's settings can clear these, so the topic is looked up again while they halt the relay.
_TOPIC_LIMITS = (Reason.TOO_LARGE, Reason.NO_PARTITION, Reason.BAD_TIMESTAMP)
_TRACE_CONTEXT = ("traceparent", "tracestate")


class Source(NamedTuple):
    """Rows of one outbox that have the same columns."""

    outbox: str
    columns: TableSchema
    plan: Plan


class Lookup(Enum):
    TOPICS = auto()  # their partitions and limits
    CATALOG = auto()  # that the publication and the tables have not drifted


class NeedsLookup(Exception):
    """Nothing was done with the event. The sender looks these up, and has it offered again."""

    def __init__(self, kind: Lookup, names: Iterable[str] = ()) -> None:
        self.kind, self.names = kind, set(names)


class CannotStore(NeedsOperator):
    """Nothing was done: the event can be neither sent nor stored. A change to one of `topics` could clear that."""

    def __init__(self, reason: Reason, message: str, topics: Collection[str] = (), cause: str = "") -> None:
        super().__init__(reason, message)
        self.topics, self.cause = topics, cause


class Dispatcher:
    def __init__(
        self, queues: PartitionQueues, blocked: BlockedKeys, last_letter: int, *, tracing: bool = False
    ) -> None:
        self.queues = queues
        self.blocked = blocked
        self.last_letter = last_letter
        self.tracing = tracing
        self.topics: dict[tuple[str, ...], Topic] = {}  # keyed by (name,), to be found by Record.topics
        self.rejected: dict[str, Rejection] = {}  # the topics that take nothing
        self._max_count = self._max_bytes = 0

    def limit_store(self, max_count: int, max_bytes: int) -> None:
        """With a `max_count` of 0 there is no store."""
        self._max_count, self._max_bytes = max_count, max_bytes

    def set_topic(self, name: str, status: Topic | Rejection | None) -> None:
        """With None, it is looked up again when an event needs it."""
        self.topics.pop((name,), None)
        self.rejected.pop(name, None)
        if isinstance(status, Topic):
            self.topics[name,] = status
        elif status:
            self.rejected[name] = status

    def unknown(self, names: Collection[str]) -> list[str]:
        return [name for name in names if (name,) not in self.topics and name not in self.rejected]

    def require_known(self, names: Collection[str]) -> None:
        if unknown := self.unknown(names):
            raise NeedsLookup(Lookup.TOPICS, unknown)

    def rejection(self, name: str, record: Record) -> Rejection | None:
        """Why a topic would not take a record, blocked keys aside. The hot loop repeats the usual case of this."""
        if name in self.rejected:
            return self.rejected[name]
        topic = self.topics[name,]
        if record.size > topic.limit:
            return Rejection(
                Reason.TOO_LARGE,
                f"the record has {record.size} bytes and topic {name} takes {topic.limit}; "
                "raise the topic's max.message.bytes, or shrink the event",
            )
        if record.partition >= topic.info.partitions:
            return Rejection(
                Reason.NO_PARTITION,
                f"it names partition {record.partition}, and topic {name} has 0 to {topic.info.partitions - 1}",
            )
        if record.timestamp and record.timestamp not in topic.info.timestamps:
            return Rejection(
                Reason.BAD_TIMESTAMP,
                f"its timestamp is further from now than topic {name} allows; "
                "see the topic's message.timestamp.before.max.ms and message.timestamp.after.max.ms",
            )
        if record.key is None and topic.info.compacted:
            return Rejection(Reason.NULL_KEY, f"it has no key, which the compacted topic {name} needs")
        return None

    def send(self, batch: Batch, name: str, record: Record, committed_at: float | None = None) -> None:
        """To one topic, which has no rejection for it. Only events from the stream have a commit time."""
        if committed_at is not None:
            batch.commit_times.append(committed_at)
            if self.tracing and (context := [h for h in record.headers if h[0] in _TRACE_CONTEXT]):
                batch.traces.append((name, context, committed_at))
        self.queues.send(batch, self.topics[name,], record)

    def offer(self, batch: Batch, record: Record, committed_at: float | None) -> dict[str, Rejection]:
        """Send to all its topics, or else to none. Returns those that cannot have it."""
        self.require_known(record.topics)
        waits = {}
        for name in record.topics:
            if (
                rejection := BLOCKED
                if self.blocked.blocks(record.key, name)
                else self.rejection(name, record)
            ):
                waits[name] = rejection
        for name in () if waits else record.topics:
            self.send(batch, name, record, committed_at)
        return waits

    def dispatch(
        self,
        batch: Batch,
        source: Source,
        row: Row,
        position: bytes | None,
        committed_at: float,
        narrow: Callable[[Record], Record] | None = None,
    ) -> None:
        """Send or store a whole row, or raise having done nothing. Rows that are read from a table have no position.

        `narrow` may take topics off the record, which then count as having the event already.
        """
        streamed_at = committed_at if position else None
        record, topics = None, tuple[str, ...]()
        try:
            record = source.plan.route(row, position_headers(position, committed_at))
        except Unroutable as fault:
            if fault.key is None and source.plan.problems:
                raise CannotStore(
                    Reason.COLUMN_MISSING,
                    f"Events of outbox {source.outbox} lack a column that their key may need, so their keys cannot "
                    f"be blocked: {source.plan.problems[0]} If it was renamed, name the new column in the mapping "
                    "and the old one in renamed_columns, and send SIGHUP.",
                ) from None
            key, waits = fault.key, waits_of(fault)
        else:
            if record is None:
                batch.dropped += 1
                return
            topics, record = record.topics, narrow(record) if narrow else record
            key, waits = record.key, self.offer(batch, record, streamed_at)
            if not waits:
                return
        letter = DeadLetter(
            id=self.last_letter + 1,
            outbox=source.outbox,
            event_id=source.plan.event_id(row),
            position=position,
            in_order=key is not None or record is not None,
            columns=source.columns,
            row=row,
            key=key,
            waits=waits,
            done=[name for name in topics if name not in waits],
            attempts=1,
            committed_at=committed_at,
        )
        self._store(batch, letter)
        if record:
            for name in filter(letter.done.__contains__, record.topics):
                self.send(batch, name, record, streamed_at)

    def _store(self, batch: Batch, letter: DeadLetter) -> None:
        blocked, size = self.blocked, letter.size * len(letter.waits)
        if blocked.count + len(letter.waits) > self._max_count or blocked.bytes + size > self._max_bytes:
            raise self._cannot_store(letter)
        self.last_letter = letter.id
        blocked.tally(letter, +1)
        batch.change().added.append(letter)
        batch.bytes += size + RECORD_OVERHEAD

    def _cannot_store(self, letter: DeadLetter) -> CannotStore:
        cause, detail, _ = next(iter(letter.waits.values()))
        event = f"Event {(letter.event_id or '')[:200]!r} of outbox {letter.outbox} cannot be sent ({cause}): {detail}."
        topics = [name for name, why in letter.waits.items() if why.cause in _TOPIC_LIMITS]
        if not self._max_count:
            return CannotStore(
                Reason.UNSENDABLE_EVENT,
                f"{event} Fix the topic, or fix the routes and send SIGHUP; or set dead_letters.policy to store, "
                "which holds back only this event's key.",
                topics,
                cause,
            )
        return CannotStore(
            Reason.DEAD_LETTERS_FULL,
            f"{event} The dead-letter store has no room for it: it holds {self.blocked.count} events of "
            f"{self.blocked.bytes} bytes, and may hold {self._max_count} of {self._max_bytes}. Retry or discard some "
            "with `relayd dead-letters`, or raise dead_letters.max_count or max_bytes and send SIGHUP.",
            topics,
            cause,
        )


def waits_of(fault: Unroutable) -> dict[str, Rejection]:
    return dict.fromkeys(fault.topics or (EVERY_TOPIC,), Rejection(fault.cause, fault.detail, fault.due_ms))
