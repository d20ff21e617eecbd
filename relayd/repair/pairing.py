"""Which records are copies of which rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from relayd.repair import key_order
from relayd.repair.external_sort import keep
from relayd.repair.key_order import ALTERED, DELIVERED, MISSING, Copy, Expected, KeyEvent, Location, Run

_MAY_DIFFER = key_order.DECIDED | key_order.RESHAPED | key_order.REROUTED | key_order.SKIPPED
_IDENTITY, _CONTENT = attrgetter("identity"), attrgetter("identity", "value")


def key_group(entry: Expected | Copy) -> int:
    """Equal for all events of one key on one topic. An event without a key has no order, and its own group."""
    return entry.identity if entry.key is None else hash((entry.topic, entry.key))


@dataclass
class Pairing:
    _home: Callable[[Expected | Copy], int]  # the partition that a record would go to today

    def events(self, rows: Run[Expected], copies: Run[Copy]) -> Iterator[KeyEvent]:
        """An event for each row, and for each identity with only records. `copies` is in offset order."""
        events = {row.identity: KeyEvent(key_group(row), row, MISSING) for row in rows}
        shared: set[int] = set()
        if len(events) < len(rows):
            shared = {identity for identity, count in Counter(map(_IDENTITY, rows)).items() if count > 1}
            for identity in shared:
                del events[identity]
            yield from self._twins(
                (row for row in rows if row.identity in shared),
                (copy for copy in copies if copy.identity in shared),
            )
        for copy in copies:
            if event := events.get(copy.identity):
                self._add(event, copy)
            elif copy.identity not in shared:
                events[copy.identity] = self._add(KeyEvent(key_group(copy), None, DELIVERED), copy)
        yield from events.values()

    def _add(self, event: KeyEvent, copy: Copy) -> KeyEvent:
        at, row = (copy.partition, copy.offset), event.row
        if event.first is None or self._precedes(event, copy, event.first):
            event.first = at
        if not copy.replayed:
            event.sendings += 1
            if event.sent is None or self._precedes(event, copy, event.sent):
                event.sent, event.position = at, copy.position or event.position
            else:
                event.position = event.position or copy.position
        if event.last is None or not self._precedes(event, copy, event.last):
            event.last, event.replayed, event.verdict = at, copy.replayed, DELIVERED
            # Headers count only on what relayd streamed: the program before it may have had others.
            if (
                row
                and (copy.value != row.value or (copy.headers != row.headers and copy.position is not None))
                and not row.flags & _MAY_DIFFER
            ):
                event.verdict = ALTERED
        return event

    def _precedes(self, event: KeyEvent, copy: Copy, seen: Location) -> bool:
        """Whether `copy` is older than `seen`. After a repartition, a key's older records are on another partition."""
        if copy.partition == seen[0]:
            return False
        home = self._home(event.row or copy)
        return (copy.partition == home, copy.partition) < (seen[0] == home, seen[0])

    def _twins(self, rows: Iterable[Expected], copies: Iterable[Copy]) -> Iterator[KeyEvent]:
        """Rows with the same identity share out the records with their value. Other records go to rows with none."""
        home = self._home
        twins = keep(rows, attrgetter("identity", "value", "rank"))
        arrived = keep(copies, lambda c: (*_CONTENT(c), c.partition == home(c), c.partition, c.offset))
        for same_id, with_id in _matched(twins, arrived, _IDENTITY):
            rows_here, copies_here = keep(same_id), keep(with_id)
            bare = keep(KeyEvent(key_group(row), row, MISSING) for row in _unmatched(rows_here, copies_here))
            yield from self._deal(bare, _unmatched(copies_here, rows_here))
            for alike, found in _matched(rows_here, copies_here, _CONTENT):
                if mine := keep(found):
                    yield from self._deal(keep(KeyEvent(key_group(row), row, MISSING) for row in alike), mine)

    def _deal(self, events: Run[KeyEvent], copies: Iterable[Copy]) -> Run[KeyEvent]:
        """Assign the copies to the events round-robin. With no events, they make one event without a row."""
        rest = iter(copies)
        while first := next(rest, None):
            events = keep(self._round(events or [KeyEvent(key_group(first), None, DELIVERED)], first, rest))
        return events

    def _round(
        self, events: Iterable[KeyEvent], copy: Copy | None, rest: Iterator[Copy]
    ) -> Iterator[KeyEvent]:
        for at, event in enumerate(events):
            copy = next(rest, None) if at else copy
            yield self._add(event, copy) if copy else event


def _unmatched(left: Iterable[Any], right: Iterable[Any]) -> Iterator[Any]:
    """The entries of `left` whose identity and value no entry of `right` has."""
    for group, found in _matched(left, right, _CONTENT):
        if next(found, None) is None:
            yield from group


def _matched(
    left: Iterable[Any], right: Iterable[Any], key: Callable[[Any], Any]
) -> Iterator[tuple[Iterator[Any], Iterator[Any]]]:
    """Each group of `left`, with the group of `right` that has its key. Both are sorted by it."""
    groups = groupby(right, key)
    other = next(groups, None)
    for value, group in groupby(left, key):
        while other and other[0] < value:
            other = next(groups, None)
        yield group, other[1] if other and other[0] == value else iter(())
