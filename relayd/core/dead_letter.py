"""Dead letters, and the keys that they block."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from relayd.errors import Effect, Reason
from relayd.mapping.row import Row, TableSchema

EVERY_TOPIC = ""  # stands for the topic of an event whose topic could not be worked out


class Rejection(NamedTuple):
    """Why one event cannot go to one topic. `detail` holds no payload."""

    cause: Reason
    detail: str
    due_ms: int | None = None  # when it will clear, if that is known

    @property
    def may_have_cleared(self) -> bool:
        return self.cause is Reason.HELD or self.cause.effect is Effect.HOLD_TOPIC or self.due_ms is not None


BLOCKED = Rejection(Reason.HELD, "it waits behind an earlier dead letter with the same key")


@dataclass(slots=True)
class DeadLetter:
    """An event that still has somewhere to go. Ids rise in the order of the log."""

    id: int
    outbox: str
    event_id: str | None
    position: bytes | None
    in_order: bool  # no later event can have overtaken it, so it may carry its position
    columns: TableSchema
    row: Row
    key: bytes | None
    waits: dict[str, Rejection]  # by topic
    done: list[str]  # topics that have the event, or for which it was discarded
    attempts: int
    committed_at: float

    @property
    def size(self) -> int:
        """Of each stored copy; there is one for each topic that waits."""
        return sum(map(len, filter(None, self.row)))


class Action(NamedTuple):
    """An operator's request about one letter and topic."""

    id: int
    verb: str  # retry or discard
    topic: str
    changes: dict[str, str | None]  # by column


@dataclass(slots=True)
class Changes:
    """What the store must be told once Kafka has acknowledged everything that came before."""

    added: list[DeadLetter] = field(default_factory=list)
    rewritten: dict[int, DeadLetter | None] = field(default_factory=dict)  # None: nothing is left to send
    outcomes: dict[int, str] = field(default_factory=dict)  # by action
    redriven: dict[str, list[int]] = field(default_factory=dict)  # letters sent, by topic

    def extend(self, later: "Changes") -> None:
        self.added += later.added
        self.rewritten |= later.rewritten
        self.outcomes |= later.outcomes
        for topic, ids in later.redriven.items():
            self.redriven.setdefault(topic, []).extend(ids)


class BlockedKeys:
    """A tally of the store: which keys wait on which topics, and how full it is. No event is kept here."""

    def __init__(self) -> None:
        self.keys: dict[bytes, dict[str, int]] = {}
        self.topics: Counter[str] = Counter()
        self.count = 0
        self.bytes = 0

    def blocks(self, key: bytes | None, topic: str) -> bool:
        waiting = self.keys.get(key) if key is not None else None
        return waiting is not None and (topic in waiting or EVERY_TOPIC in waiting)

    def adjust(self, key: bytes | None, topic: str, count: int, size: int) -> None:
        self.count += count
        self.bytes += size
        _adjust(self.topics, topic, count)
        if key is not None:
            waiting = self.keys.setdefault(key, {})
            _adjust(waiting, topic, count)
            if not waiting:
                del self.keys[key]

    def tally(self, letter: DeadLetter, sign: int) -> None:
        size = letter.size
        for topic in letter.waits:
            self.adjust(letter.key, topic, sign, sign * size)


def _adjust(counts: dict[str, int], topic: str, by: int) -> None:
    counts[topic] = counts.get(topic, 0) + by
    if not counts[topic]:
        del counts[topic]
