"""The verdict on each event: send it, or store it and hold its key."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from relayd.core.ack_tracker import RECORD_OVERHEAD, Batch
from relayd.core.dead_letter import BLOCKED, EVERY_TOPIC, BlockedKeys, DeadLetter, Rejection
from relayd.core.partition_queues import PartitionQueues, Topic
from relayd.errors import NeedsOperator, Reason
from relayd.mapping.position_headers import position_headers
from relayd.mapping.record import Record, Unroutable
from relayd.mapping.router import Plan
from relayd.mapping.row import Row, TableSchema

# Those that a change to the topic can clear, and that no probe looks for.
_TOPIC_CAUSES = (Reason.TOO_LARGE, Reason.NO_PARTITION, Reason.BAD_TIMESTAMP)
_TRACE_CONTEXT = ("traceparent", "tracestate")


class Source(NamedTuple):
    """Rows of one outbox, in one layout."""

    outbox: str
    columns: TableSchema
    plan: Plan


class UnknownTopics(Exception):
    """Nothing was done. Tell the dispatcher about these topics, then offer the event again."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)


class CannotStore(NeedsOperator):
    """Nothing was done: the event can be neither sent nor stored. Offer it again when something has changed."""

    def __init__(self, reason: Reason, message: str, letter: DeadLetter | None = None) -> None:
        super().__init__(reason, message)
        waits = letter.waits if letter else {}
        self.topics = [name for name, why in waits.items() if why.cause in _TOPIC_CAUSES]


class Dispatcher:
    def __init__(self, queues: PartitionQueues, blocked: BlockedKeys, last_letter: int) -> None:
        self.queues = queues
        self.blocked = blocked
        self.last_letter = last_letter
        self.tracing = False
        self.max_count = self.max_bytes = 0  # of the store; 0 if there is none
        self.topics: dict[tuple[str, ...], Topic] = {}  # keyed as a route without fan-out names its topic
        self.rejected: dict[str, Rejection] = {}

    def unknown(self, names: Collection[str]) -> list[str]:
        return [name for name in names if (name,) not in self.topics and name not in self.rejected]

    def rejection(self, name: str, record: Record) -> Rejection | None:
        """What a topic has against a record, holds aside."""
        if name in self.rejected:
            return self.rejected[name]
        topic, partition, size = self.topics[name,], record.partition, record.size
        if size > topic.limit:
            return Rejection(
                Reason.TOO_LARGE,
                f"the record has {size} bytes and topic {name} takes {topic.limit}; "
                "raise the topic's max.message.bytes, or shrink the event",
            )
        if partition >= topic.info.partitions:
            return Rejection(
                Reason.NO_PARTITION,
                f"it names partition {partition}, and topic {name} has 0 to {topic.info.partitions - 1}",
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

    def offer(self, batch: Batch, record: Record, committed_at: float | None) -> dict[str, Rejection]:
        """Send to every topic, or to none and say which ones cannot have it."""
        names, key = record.topics, record.key
        if unknown := self.unknown(names):
            raise UnknownTopics(unknown)
        waits = {}
        for name in names:
            if rejection := BLOCKED if self.blocked.blocks(key, name) else self.rejection(name, record):
                waits[name] = rejection
        if not waits:
            self._send(batch, names, record, committed_at)
        return waits

    def dispatch(
        self, batch: Batch, source: Source, row: Row, position: bytes | None, committed_at: float
    ) -> None:
        """Deal with a whole row, or raise having done nothing. Rows read from a table have no position."""
        timed = committed_at if position else None
        record = None
        try:
            record = source.plan.route(row, position_headers(position, committed_at))
        except Unroutable as fault:
            if fault.key is None and source.plan.problems:
                raise CannotStore(
                    Reason.COLUMN_MISSING,
                    f"Events of outbox {source.outbox} lack a column that their key may need, so not even their "
                    f"keys can be held: {source.plan.problems[0]} If it was renamed, name the new column in the "
                    "mapping and the old one in renamed_columns, and send SIGHUP.",
                ) from None
            key, waits = fault.key, waits_of(fault)
        else:
            if record is None:
                batch.dropped += 1
                return
            key, waits = record.key, self.offer(batch, record, timed)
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
            done=[name for name in record.topics if name not in waits] if record else [],
            attempts=1,
            committed_at=committed_at,
        )
        size = letter.size * len(waits)
        if self.blocked.count + len(waits) > self.max_count or self.blocked.bytes + size > self.max_bytes:
            raise self._cannot_store(letter)
        self.last_letter = letter.id
        self.blocked.tally(letter, +1)
        batch.change().added.append(letter)
        batch.bytes += size + RECORD_OVERHEAD
        if record:
            self._send(batch, letter.done, record, timed)

    def _send(self, batch: Batch, names: Iterable[str], record: Record, committed_at: float | None) -> None:
        for name in names:
            if committed_at is not None:
                batch.commit_times.append(committed_at)
                if self.tracing and (
                    context := [header for header in record.headers if header[0] in _TRACE_CONTEXT]
                ):
                    batch.traces.append((name, context, committed_at))
            self.queues.send(batch, self.topics[name,], record)

    def _cannot_store(self, letter: DeadLetter) -> CannotStore:
        cause, detail, _ = next(iter(letter.waits.values()))
        event = f"Event {(letter.event_id or '')[:200]!r} of outbox {letter.outbox} cannot be sent ({cause}): {detail}."
        if not self.max_count:
            return CannotStore(
                Reason.UNSENDABLE_EVENT,
                f"{event} Mend the topic, or the routes and send SIGHUP; or set dead_letters.policy to store, "
                "which holds back only this event's key.",
                letter,
            )
        return CannotStore(
            Reason.DEAD_LETTERS_FULL,
            f"{event} The dead-letter store has no room for it: it holds {self.blocked.count} events of "
            f"{self.blocked.bytes} bytes, and may hold {self.max_count} of {self.max_bytes}. Retry or discard some "
            "with `relayd dead-letters`, or raise dead_letters.max_count or max_bytes and send SIGHUP.",
            letter,
        )


def waits_of(fault: Unroutable) -> dict[str, Rejection]:
    return dict.fromkeys(fault.topics or (EVERY_TOPIC,), Rejection(fault.cause, fault.detail, fault.due_ms))
