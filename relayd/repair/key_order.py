"""Checks one key on one topic against the table, and finds what to send to fix it.

A table does not store commit order. So events that are on the topic are ordered by their position headers, and
only the absent ones are placed by `order_by`. For example, with rows A B C D in that order:

    on the topic   verdict                                a repair sends
    A B D          C is missing                           C D
    A C B D        B is misordered, by its position       B C D
    A B B C D      all delivered: a repeat is allowed     nothing

A repair sends the first damaged event and all after it, so that the key ends in the right order.
A key can have more events than fit in memory, so this uses only sorts and scans.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile, islice, pairwise, starmap
from operator import attrgetter, le
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import msgspec

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Location: TypeAlias = tuple[int, int]  # of a record: partition and offset

REPLAY_HEADER = "relayd-replay"

# What is known of a row before the topic is read.
CHOSEN = 1  # the operator asked about it
SKIPPED = 2  # by existing_rows
DECIDED = 4  # as a dead letter, it was discarded or edited
REROUTED = 8  # an earlier mapping gives it another topic, key or id
RESHAPED = 16  # an earlier mapping gives it another value or headers
UNCONFIRMED = 32  # it may never have been in the slot: the slot was lost, or the row bypassed the WAL
AFTER_ALL = 64  # if it was missed, it was committed after all that was relayed
TOMBSTONE = 128
UNORDERED = 256  # its outbox has no order_by
PRUNED = 512  # its outbox deletes the oldest rows first
BARRED = 1024  # a payload schema or a due time would make it a dead letter today
UNDATED = 2048  # the slot was lost with its cluster, so it is unknown whether the row was relayed

DELIVERED, REPEATED = "delivered", "repeated"
MISSING, ALTERED, MISORDERED = DAMAGE = ("missing", "altered", "misordered")
IN_FLIGHT, HELD = WAITING = ("in_flight", "held")

_GENERATION = slice(16)  # of a position


class Run(Protocol[T_co]):
    """Like a list, but it may yield copies: a change to an entry lasts only if the entry is stored again."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T_co]: ...
    def __reversed__(self) -> Iterator[T_co]: ...


class Keep(Protocol):
    def __call__(self, entries: Iterable[T], key: Callable[[T], Any] | None = None) -> Run[T]:
        """In the order of the key, if there is one, and otherwise as given."""


class Expected(msgspec.Struct, array_like=True, gc=False):
    """The record that a row should have become on one topic."""

    identity: int  # a hash of topic, key and id
    value: int  # hashes too
    headers: int
    topic: str  # empty if the row cannot be routed
    key: bytes | None
    event_id: bytes | None
    rank: int  # its number in the order of order_by
    flags: int
    partition: int  # -1: by key
    size: int
    outbox: str
    place: bytes  # in the table: see requests.place_of


class Copy(msgspec.Struct, array_like=True, gc=False):
    """A record on a topic."""

    identity: int
    value: int
    headers: int
    topic: str
    key: bytes | None
    partition: int
    offset: int
    position: bytes | None
    replayed: bool


class Surroundings(NamedTuple):
    """What the check of one key needs to know about its topic."""

    home: int  # the partition that the key goes to today
    compacted: bool  # the topic is compacted and has gaps in its offsets
    truncated: bool  # retention has deleted the start of the partition
    expired: Callable[[Expected], bool]  # whether retention can have deleted this row's record


class KeyEvent(msgspec.Struct, array_like=True, gc=False):
    """A row, and a summary of its records on the topic. Either may be absent."""

    key_group: int
    row: Expected | None
    verdict: str
    first: Location | None = None
    last: Location | None = None
    sent: Location | None = None  # the first record that is not a replay
    sendings: int = 0  # how many records are not replays
    position: bytes | None = None
    replayed: bool = False  # the last record is a replay
    recent: bool = False  # it has no row, but perhaps only because it is newer than the snapshot
    follows: int = 0  # if it has no record: how many events with one come before it

    @property
    def repeats(self) -> bool:
        return self.sendings > 1


def is_due(event: KeyEvent) -> bool:
    """Whether the topic should have it."""
    return bool(event.last) or event.verdict == MISSING


def excuse(flags: int) -> str | None:
    """Why a row is rightly absent, whatever the topic holds."""
    if flags & SKIPPED:
        return "skipped"
    if flags & DECIDED:
        return "discarded"
    return "rerouted" if flags & REROUTED and not flags & UNCONFIRMED else None


class KeyHistory:
    """`events` has the key's events in their right order, with verdicts. `waiting` has those not yet sent."""

    def __init__(self, events: Run[KeyEvent], around: Surroundings, keep: Keep) -> None:
        """An event without a copy comes as `MISSING`, or with the reason for which it has not been sent."""
        self.around, self._keep, home = around, keep, around.home
        # Once partitions are added, a key's older records are on another.
        by_last_copy = keep(filter(_last, events), lambda e: e.last and (e.last[0] == home, e.last))
        self.ends_with_replay = bool(by_last_copy) and _end(by_last_copy).replayed
        # Sort by where each was first sent, replays aside; then sort those with a position by that.
        present = self._reorder(by_last_copy, lambda e: e.sent and (e.sent[0] == home, e.sent))
        generations: dict[bytes, int] = {}  # ordered by first appearance
        present = self._reorder(
            present,
            lambda e: (p := e.position) and (generations.setdefault(p[_GENERATION], len(generations)), p),
        )
        if present is not by_last_copy and len({e.last[0] for e in present if e.last}) == 1:
            present = keep(reversed(keep(self._judge_order(present, _end(by_last_copy)))))
        self.events: Run[KeyEvent] = present
        self.waiting: Run[KeyEvent] = []
        if len(present) < len(events):
            self.waiting = keep((event for event in events if event.verdict in WAITING), _rank)
            absent = (event for event in events if not event.last and event.verdict not in WAITING)
            self.events = keep(_merge(present, keep(self._place(keep(absent, _rank), events), _follows)))

    def _reorder(self, events: Run[KeyEvent], key: Callable[[KeyEvent], Any]) -> Run[KeyEvent]:
        """Sort the events that have a sort key, and leave the others where they are."""
        if all(starmap(le, pairwise(filter(None, map(key, events))))):
            return events
        ordered = iter(self._keep(filter(key, events), key))
        return self._keep(next(ordered) if key(event) else event for event in events)

    def _judge_order(self, present: Run[KeyEvent], last_record: KeyEvent) -> Iterator[KeyEvent]:
        """Mark misordered events, newest first. Events that were later sent again in order are not marked."""
        # A late repeat is allowed, unless it is the key's last record after a replay or on a compacted topic.
        stale = last_record.last != _end(present).last and (self.ends_with_replay or self.around.compacted)
        firsts, lasts = None, None  # the earliest, among the events that should come later
        for event in reversed(present):
            assert event.first
            misordered = stale and event.last == last_record.last
            if event.position and event.last:
                first, last = (event.first[0] == self.around.home, event.first), event.last
                firsts, lasts = min(first, firsts or first), min(last, lasts or last)
                misordered |= first > firsts and last > lasts
            if misordered and event.verdict != ALTERED:
                event.verdict = MISORDERED
            yield event

    def _place(self, absent: Run[KeyEvent], every: Run[KeyEvent]) -> Iterator[KeyEvent]:
        """Put each absent event after the rows that rank below it and, in doubt, before records with no row."""
        if not absent:
            return
        present, around = self.events, self.around
        remains = _Remains(present, every)
        whole = not (around.compacted or around.truncated)
        ahead = iter(present)
        following = next(ahead, None)
        passed = after_row = place = 0
        for event in absent:
            row = event.row
            assert row is not None
            while following and not (following.row and following.row.rank > row.rank):
                passed += 1
                after_row = passed if following.row else after_row
                following = next(ahead, None)
            flags, below = row.flags, passed
            if event.verdict == MISSING:
                event.verdict = remains.removal(row, around) or MISSING
            missing = event.verdict == MISSING
            if missing and flags & AFTER_ALL and not flags & REROUTED and whole:
                below = len(present)
            elif not (missing and flags & (PRUNED | UNCONFIRMED | UNDATED)):
                below = after_row
            if remains.first_recent is not None:
                below = min(below, remains.first_recent)
            if missing:
                below = place = max(place, below)
            event.follows = below
            yield event

    def onwards_from(
        self, wanted: Callable[[KeyEvent], object], only: Callable[[KeyEvent], object] | None = None
    ) -> Run[KeyEvent]:
        """The first event that is wanted, and all after it."""
        return self._keep(filter(only, dropwhile(lambda event: not wanted(event), self.events)))


class _Remains:
    """What the topic still has of a key."""

    def __init__(self, present: Run[KeyEvent], every: Run[KeyEvent]) -> None:
        self.first_recent: int | None = None
        self._lowest, self._highest, self._has_strays = float("inf"), float("-inf"), False
        for at, event in enumerate(present):
            if row := event.row:
                self._lowest, self._highest = min(self._lowest, row.rank), max(self._highest, row.rank)
            else:
                self._has_strays = True
                if event.recent and self.first_recent is None:
                    self.first_recent = at
        newest = max((event.row for event in every if event.row), key=attrgetter("rank"))
        self._ends_with_tombstone = bool(newest.flags & TOMBSTONE)

    def removal(self, row: Expected, around: Surroundings) -> str | None:
        unordered = row.flags & UNORDERED
        if row.flags & UNCONFIRMED or not row.topic:
            return None
        overtaken = self._highest >= self._lowest if unordered else self._highest > row.rank
        older_survives = row.key is not None and self._lowest < row.rank
        if self._has_strays:  # a pruned row is older than every row that is left
            replaced = self.first_recent is not None or not row.flags & PRUNED
        else:
            replaced = self._ends_with_tombstone and not older_survives
        if around.compacted and (overtaken or (replaced and not row.flags & UNDATED)):
            return "compacted"
        return "expired" if (unordered or not older_survives) and around.expired(row) else None


_last, _rank, _follows = attrgetter("last"), attrgetter("row.rank"), attrgetter("follows")


def _end(events: Run[KeyEvent]) -> KeyEvent:
    return next(reversed(events))


def _merge(present: Run[KeyEvent], absent: Run[KeyEvent]) -> Iterator[KeyEvent]:
    rest, passed = iter(present), 0
    for event in absent:
        yield from islice(rest, event.follows - passed)
        passed = event.follows
        yield event
    yield from rest
