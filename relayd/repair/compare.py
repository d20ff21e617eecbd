"""Comparing what is expected with what the topics hold, in bounded memory and linear time.

Both sides are reduced to hashes and joined by event, a bucket at a time. That accounts for nearly every event.
Only suspect keys, those with anything unusual, are then gathered and have their order checked.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

import structlog

from relayd.core.partition_queues import TopicInfo
from relayd.errors import NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import Cluster
from relayd.kafka.consumer import PartitionId
from relayd.kafka.producer import PARTITIONERS
from relayd.mapping.position_headers import POSITION_HEADER
from relayd.postgres.partition_counts import Count, in_use
from relayd.repair.external_sort import BUCKETS, IN_MEMORY, PAGE, Spill, keep, parts
from relayd.repair.key_order import (
    CHOSEN,
    DELIVERED,
    MISSING,
    REPLAY_HEADER,
    UNORDERED,
    Copy,
    Expected,
    KeyEvent,
    KeyHistory,
    Run,
    Surroundings,
    T,
    excuse,
)
from relayd.repair.pairing import Pairing, key_group
from relayd.repair.undelivered import Reasons, Undelivered
from relayd.telemetry.throttle import Throttle

log = structlog.get_logger()

_SUSPECT_MASK = 2**24 - 1
_FEW_KEYS = 100
_IDENTITY, _KEY_GROUP = attrgetter("identity"), attrgetter("key_group")
_COMMIT_LSN = slice(26, 42)  # of a position
_SKEW = 1000  # records at a partition's start, among which commit order may differ from order_by


@dataclass
class _Partition:
    span: range
    read: int = 0
    highest: bytes = b""  # position
    early_until: int = 0  # offset
    absent: "array[int]" = field(default_factory=lambda: array("q"))  # the ranks of the rows that it lacks
    early: dict[str, int] = field(default_factory=dict)  # by outbox, the highest rank at the start
    lowest: dict[str, int] = field(default_factory=dict)  # by outbox, the lowest rank anywhere
    last_removable: float = float("inf")  # the highest rank that retention can have deleted


@dataclass
class Comparison:
    """Call `expect` and `read_topics`, and then go through `histories`."""

    _cluster: Cluster
    generation: str
    confirmed_lsn: int | None  # the slot's position before the snapshot, if there is a slot
    _undelivered: Undelivered
    _partition_counts: Mapping[str, Count]
    replaying: bool  # every chosen row's key is checked
    strict: bool  # a row counts as expired only when that is certain

    def __post_init__(self) -> None:
        self.counts = Counter[str]()  # chosen events by verdict, except those in `histories`
        self.strays = Counter[str]()  # by topic: records of this slot that no row accounts for
        self.decided = set[bytes]()  # ids of events that an operator may have sent to another topic or key
        self._edited: set[int] = set()  # the identities of their records
        self.info: dict[str, TopicInfo] = {}
        self._hashed_over: dict[str, int] = {}  # by topic, a number of partitions
        self.partitions: dict[PartitionId, _Partition] = {}
        self.unread: set[PartitionId] = set()
        self.outboxes: dict[str, set[str]] = {}  # by topic
        self._generation = self.generation[:8].encode()  # see position_generation
        self._confirmed = None if self.confirmed_lsn is None else b"%016X" % self.confirmed_lsn
        self._rows, self._copies = Spill(Expected, _IDENTITY), Spill(Copy, _IDENTITY)
        self._partitioner = PARTITIONERS[self._cluster.settings.partitioner]
        self._replayed = set[tuple[str, bytes | None, int]]()  # topic, key and partition; only the first few
        self._id_headers: set[str] = set()
        self._suspects = bytearray(_SUSPECT_MASK + 1)  # by key; a collision costs only time
        self._logging = Throttle()

    def _progress(self, stage: str, **counts: int) -> None:
        self._undelivered.tend()
        if self._logging.due():
            log.info(stage, **counts)

    def expect(self, outbox: str, id_header: str | None, pages: Iterable[list[Expected]]) -> None:
        topics, count = set(), 0
        for page in pages:
            self._rows.add(page)
            topics.update([row.topic for row in page if row.flags & CHOSEN])
            if self.replaying:
                self._suspect(row for row in page if row.flags & CHOSEN)
                if len(self._replayed) <= _FEW_KEYS:
                    self._replayed.update((r.topic, r.key, r.partition) for r in page if r.flags & CHOSEN)
            count += len(page)
            self._progress(f"reading outbox {outbox}", events=count)
        for topic in topics - {""}:
            self.outboxes.setdefault(topic, set()).add(outbox)
        if id_header:
            self._id_headers.add(id_header)

    def _suspect(self, entries: Iterable[Expected | Copy]) -> None:
        for each in map(key_group, entries):
            self._suspects[each & _SUSPECT_MASK] = 1

    def read_topics(self) -> None:
        """A replay of a few keys skips the partitions that have none of their recent events: see `unread`."""
        for name, verdict in self._cluster.describe(self.outboxes).items():
            if isinstance(verdict, TopicInfo):
                self.info[name] = verdict
                self._hashed_over[name] = in_use(self._partition_counts, name, verdict)
            elif verdict.cause != Reason.MISSING_TOPIC:
                raise NeedsOperator(
                    Reason.KAFKA_REFUSED, f"Cannot read topic {name}: {verdict.detail}, and Read."
                )
        starts, ends = self._offsets(end=False), self._offsets(end=True)
        self.partitions = {place: _Partition(range(starts[place], end)) for place, end in ends.items()}
        wanted = set(self.partitions)
        if self.replaying and len(self._replayed) <= _FEW_KEYS:
            wanted &= {(key[0], number) for key in self._replayed for number in self._recent_homes(*key)}
        self.unread = self.partitions.keys() - wanted
        self._read(wanted)

    def _offsets(self, *, end: bool) -> dict[PartitionId, int]:
        return consumer.offsets(self._cluster, {name: i.partitions for name, i in self.info.items()}, end=end)

    def read_the_rest(self) -> None:
        self._read(self.unread)
        self.unread = set()

    def _recent_homes(self, topic: str, key: bytes | None, partition: int) -> Iterable[int]:
        """Each partition that the key can have had since it first hashed to its current one, as the topic grew."""
        count = self._hashed_over.get(topic, 0)
        if key is None or partition >= 0 or not count:
            return range(self.info[topic].partitions if count else 0)
        homes = [self._partitioner(key, earlier) for earlier in range(1, count + 1)]
        return homes[homes.index(homes[-1]) :]

    def _read(self, places: set[PartitionId]) -> None:
        spans = {place: self.partitions[place].span for place in places}
        done, total = 0, sum(map(len, spans.values()))
        for page in consumer.read(self._cluster, spans, PAGE):
            self._take(page)
            done += len(page)
            self._progress("reading topics", records=done, of=total)
        # Retention may have deleted records meanwhile.
        for place, start in self._offsets(end=False).items():
            self.partitions[place].span = range(start, self.partitions[place].span.stop)

    def _take(self, messages: list[Any]) -> None:
        """Hash and store a page of records from one partition."""
        topic, number = messages[0].topic(), messages[0].partition()
        partition = self.partitions[topic, number]
        if partition.read < _SKEW:
            partition.early_until = messages[: _SKEW - partition.read][-1].offset()
        partition.read += len(messages)
        if self.replaying:
            suspects = self._suspects
            messages = [
                m
                for m in messages
                if (key := m.key()) is None or suspects[hash((topic, key)) & _SUSPECT_MASK]
            ]
        id_headers, decided, highest = self._id_headers, self.decided, partition.highest
        copies, unusual = [], []
        for message in messages:
            headers, key, value = message.headers() or [], message.key(), hash(message.value())
            position, last = None, headers[-1][0] if headers else None
            if last == POSITION_HEADER:
                position = headers[-1][1] or b""
                del headers[-2:]  # with the commit time
            if headers and headers[0][0] in id_headers:
                event_id = headers[0][1]
            else:
                event_id = next((found for name, found in headers if name in id_headers), None)
            identity, replayed = hash((topic, key, event_id or value)), last == REPLAY_HEADER
            copy = Copy(
                identity, value, hash(tuple(headers)), topic, key, number, message.offset(), position, replayed
            )  # fmt: skip
            copies.append(copy)
            if position is None:
                if replayed:
                    unusual.append(copy)
            elif position > highest:
                highest = position
            else:
                unusual.append(copy)
                if position[:16] != highest[:16]:
                    highest = position
            if decided and event_id in decided:
                self._edited.add(identity)
        partition.highest = highest
        self._copies.add(copies)
        if not self.replaying:
            self._suspect(unusual)

    def histories(self) -> Iterator[KeyHistory]:
        """Every suspect key's history. `counts` is complete once this is exhausted."""
        self.counts.clear()
        self.strays.clear()
        truncated = any(partition.span.start for partition in self.partitions.values())
        for number, (rows, copies) in parts(self._rows, self._copies):
            self._join(rows, keep(copies), self._undelivered.reasons(number), truncated)
            self._progress("comparing", percent=100 * number // BUCKETS)
        self._undelivered.close()
        if 1 not in self._suspects:
            return
        for partition in self.partitions.values():
            _limit_removals(partition)
        self.counts.clear()
        groups, pairing = Spill(KeyEvent, _KEY_GROUP), Pairing(self._home)
        for number, (rows, copies) in parts(self._rows, self._copies):
            events = pairing.events(keep(rows), keep(copies))
            groups.add(self._gather(events, self._undelivered.reasons(number)))
            self._progress("gathering keys", percent=100 * number // BUCKETS)
        for number, (events,) in parts(groups):
            for _, group in groupby(keep(events, _KEY_GROUP), _KEY_GROUP):
                of_key = keep(group)
                if row := next((event.row for event in of_key if event.row), None):
                    keeper = keep if len(of_key) < IN_MEMORY else self._keep
                    yield KeyHistory(of_key, self._surroundings(row), keeper)
            self._progress("judging keys", percent=100 * number // BUCKETS)

    def _keep(self, entries: Iterable[T], key: Callable[[T], Any] | None = None) -> Run[T]:
        self._progress("judging a key with many events")
        return keep(entries, key)

    def _join(self, rows: Iterable[Expected], copies: Run[Copy], waiting: Reasons, truncated: bool) -> None:
        found = {copy.identity: copy for copy in copies}
        if len(found) < len(copies) and not self.replaying:
            self._suspect(copy for copy in copies if found[copy.identity] is not copy)
        delivered, unusual = 0, set()
        for row in rows:
            copy = found.pop(row.identity, None)
            if copy is not None:
                delivered += row.flags & CHOSEN
                if copy.value != row.value or (copy.headers != row.headers and copy.position is not None):
                    unusual.add(key_group(row))
                if truncated:
                    self._note_survivor(row, copy)
            elif verdict := waiting(row.identity) or excuse(row.flags):
                self.counts[verdict] += row.flags & CHOSEN
            else:
                if row.flags & CHOSEN:
                    unusual.add(key_group(row))
                if truncated:
                    partition = self.partitions.get((row.topic, self._home(row)))
                    if partition and partition.span.start:
                        partition.absent.append(row.rank)
        self.counts[DELIVERED] += delivered
        for copy in found.values():
            if (copy.position or b"").startswith(self._generation) and copy.identity not in self._edited:
                self.strays[copy.topic] += 1
        for each in () if self.replaying else unusual:
            self._suspects[each & _SUSPECT_MASK] = 1

    def _note_survivor(self, row: Expected, copy: Copy) -> None:
        partition, rank, outbox = self.partitions[copy.topic, copy.partition], row.rank, row.outbox
        if rank < partition.lowest.get(outbox, rank + 1):
            partition.lowest[outbox] = rank
        if copy.offset <= partition.early_until and rank > partition.early.get(outbox, 0):
            partition.early[outbox] = rank

    def _gather(self, events: Iterable[KeyEvent], waiting: Reasons) -> Iterator[KeyEvent]:
        """Yield the suspect keys' events, and only count the others."""
        suspects, counts = self._suspects, self.counts
        for event in events:
            row = event.row
            if row is None:
                event.recent = bool(event.position and self._is_recent(event.position))
            elif not event.last:
                event.verdict = waiting(row.identity) or excuse(row.flags) or MISSING
            if suspects[event.key_group & _SUSPECT_MASK]:
                yield event
            elif row and row.flags & CHOSEN:
                counts[event.verdict] += 1

    def _home(self, entry: Expected | Copy) -> int:
        """The partition that it would go to today, or -1."""
        if isinstance(entry, Expected) and entry.partition >= 0:
            return entry.partition
        count = self._hashed_over.get(entry.topic)
        return self._partitioner(entry.key, count) if count and entry.key is not None else -1

    def _surroundings(self, row: Expected) -> Surroundings:
        number, info = self._home(row), self.info.get(row.topic)
        home = self.partitions.get((row.topic, number))

        def every() -> list[_Partition]:
            return [self.partitions[row.topic, at] for at in range(info.partitions if info else 0)]

        places = [home] if home else every()

        def expired(absent: Expected) -> bool:
            # A row older than all of its untruncated partition may date from before partitions were added.
            moved = home and not home.span.start and absent.rank < home.lowest.get(absent.outbox, 0)
            return any(self._expired(absent, partition) for partition in (every() if moved else places))

        compacted = bool(info and info.compacted) and any(p.read < p.span.stop for p in places)
        return Surroundings(number, compacted, any(p.span.start for p in places), expired)

    def _is_recent(self, position: bytes) -> bool:
        confirmed = self._confirmed
        return (
            confirmed is not None
            and position.startswith(self._generation)
            and position[_COMMIT_LSN] >= confirmed
        )

    def _expired(self, row: Expected, partition: _Partition) -> bool:
        """Retention deletes oldest first, and cannot have deleted more rows than there are offsets gone."""
        if not partition.span.start or row.rank > partition.last_removable:
            return False
        lowest = partition.lowest.get(row.outbox)
        if self.strict:
            return lowest is not None and row.rank < lowest
        return (
            bool(row.flags & UNORDERED)
            or lowest is None
            or row.rank < partition.early.get(row.outbox, lowest)
        )


def _limit_removals(partition: _Partition) -> None:
    ranks, gone = partition.absent, partition.span.start
    partition.last_removable = float("inf")
    if len(ranks) > gone:  # find the `gone`-th lowest rank without sorting
        candidates = range(max(ranks) + 1)
        partition.last_removable = bisect_left(candidates, gone, key=lambda at: sum(map(at.__ge__, ranks)))
    del ranks[:]
