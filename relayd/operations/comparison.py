"""Comparing what is expected with what the topics hold, in bounded memory and linear time.

Both sides are reduced to hashes and joined by event, a bucket at a time. That settles nearly every event. Only
keys with anything unusual are then gathered and judged whole.
"""

import time
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import structlog

from relayd.core.faults import NeedsOperator
from relayd.core.key_history import (
    CHOSEN,
    DELIVERED,
    REPLAY_HEADER,
    UNORDERED,
    Copy,
    Expected,
    History,
    Surroundings,
    excuse,
)
from relayd.core.lanes import TopicFacts
from relayd.core.letters import MISSING_TOPIC
from relayd.core.stamps import POSITION_HEADER
from relayd.kafka import reading
from relayd.kafka.publisher import PARTITIONERS
from relayd.kafka.reading import Place
from relayd.kafka.topics import Cluster
from relayd.operations.spill import BUCKETS, MASK, Spill

log = structlog.get_logger()

LOG_INTERVAL = 5.0
_SUSPECT_MASK = 2**24 - 1
_COMMIT_LSN = slice(26, 42)  # of a position
_SKEW = 1000  # records at a partition's start, among which commit order may differ from order_by


@dataclass
class _Partition:
    span: range
    read: int = 0
    highest: bytes = b""  # position
    early_until: int = 0  # offset
    absent: "array[int]" = field(default_factory=lambda: array("q"))  # ranks
    early: dict[str, int] = field(default_factory=dict)  # by outbox, the highest rank at the start
    lowest: dict[str, int] = field(default_factory=dict)  # by outbox, the lowest rank anywhere
    last_removable: float = float("inf")  # rank


def _lane(entry: Any) -> int:
    """Of an `Expected` or a `Copy`. Events without a key have no order, so each is on its own."""
    return int(entry[0]) if entry[4] is None else hash(entry[3:5])


class Comparison(ExitStack):
    """Call `expect`, `await_`, `read_topics`, and then go through `histories`."""

    def __init__(
        self,
        cluster: Cluster,
        generation: str,
        confirmed_lsn: int | None,
        *,
        replaying: bool = False,
        wary: bool = False,
    ) -> None:
        """`confirmed_lsn` is the slot's from before the snapshot, if it has one.

        When `replaying`, every chosen row's key is judged. If `wary`, expiry must be beyond doubt.
        """
        super().__init__()
        self.counts = Counter[str]()  # of chosen rows and topics, by verdict; without those in `histories`
        self.strays = Counter[str]()  # by topic: records of this slot that no row accounts for
        self.decided: set[bytes] = (
            set()
        )  # ids of events that an operator may have sent to another topic or key
        self._mended: set[int] = set()  # their copies
        self.facts: dict[str, TopicFacts] = {}
        self.partitions: dict[Place, _Partition] = {}
        self.outboxes: dict[str, set[str]] = {}  # by topic
        self._cluster, self._generation = cluster, generation.encode()
        self._confirmed = None if confirmed_lsn is None else b"%016X" % confirmed_lsn
        self._replaying, self._wary = replaying, wary
        self._rows, self._copies, self._waiting, self._lanes = (self.enter_context(Spill()) for _ in range(4))
        self._id_headers: set[str] = set()
        self._suspects = bytearray(_SUSPECT_MASK + 1)  # by key; a collision costs only time
        self._logged_at = time.monotonic()

    def _progress(self, stage: str, **counts: int) -> None:
        if time.monotonic() - self._logged_at > LOG_INTERVAL:
            self._logged_at = time.monotonic()
            log.info(stage, **counts)

    def expect(self, outbox: str, id_header: str | None, pages: Iterable[list[Any]]) -> None:
        buckets, topics, count = self._rows.buckets, set(), 0
        for page in pages:
            for row in page:
                buckets[row[0] & MASK].append(row)
            self._rows.added(len(page))
            chosen = [row for row in page if row[7] & CHOSEN]
            topics.update([row[3] for row in chosen])
            if self._replaying:
                self._suspect(chosen)
            count += len(page)
            self._progress(f"reading outbox {outbox}", events=count)
        for topic in topics - {""}:
            self.outboxes.setdefault(topic, set()).add(outbox)
        if id_header:
            self._id_headers.add(id_header)

    def await_(self, identity: int, reason: str) -> None:
        """An event that has yet to be sent."""
        self._waiting.buckets[identity & MASK].append((identity, reason))
        self._waiting.added(1)

    def _suspect(self, entries: Iterable[Any]) -> None:
        for entry in entries:
            self._suspects[_lane(entry) & _SUSPECT_MASK] = 1

    def read_topics(self) -> None:
        for name, verdict in self._cluster.describe(self.outboxes).items():
            if isinstance(verdict, TopicFacts):
                self.facts[name] = verdict
            elif verdict.cause != MISSING_TOPIC:
                raise NeedsOperator("kafka_refused", f"Cannot read topic {name}: {verdict.detail}, and Read.")
        counts = {name: facts.partitions for name, facts in self.facts.items()}
        starts = reading.offsets(self._cluster, counts, end=False)
        ends = reading.offsets(self._cluster, counts, end=True)
        self.partitions = {place: _Partition(range(starts[place], end)) for place, end in ends.items()}
        done, total = 0, sum(len(partition.span) for partition in self.partitions.values())
        for page in reading.read(self._cluster, {place: p.span for place, p in self.partitions.items()}):
            self._take(page)
            done += len(page)
            self._progress("reading topics", records=done, of=total)
        # Retention may have caught up meanwhile.
        for place, start in reading.offsets(self._cluster, counts, end=False).items():
            self.partitions[place].span = range(start, ends[place])

    def _take(self, messages: list[Any]) -> None:
        buckets, id_headers, suspects = self._copies.buckets, self._id_headers, self._suspects
        decided = self.decided
        replaying, names = self._replaying, {name: name for name in self.facts}
        topic, number, partition = "", -1, _Partition(range(0))
        for message in messages:
            if message.partition() != number or message.topic() != topic:
                topic, number = names[message.topic()], message.partition()
                partition = self.partitions[topic, number]
            key, offset = message.key(), message.offset()
            partition.read += 1
            if partition.read <= _SKEW:
                partition.early_until = offset
            if replaying and key is not None and not suspects[hash((topic, key)) & _SUSPECT_MASK]:
                continue
            headers, value = message.headers() or [], hash(message.value())
            position, last = None, headers[-1][0] if headers else None
            unusual = replayed = last == REPLAY_HEADER
            if last == POSITION_HEADER:
                position = headers[-1][1] or b""
                del headers[-2:]  # with the commit time
                unusual = position <= partition.highest
                if not unusual or position[:16] != partition.highest[:16]:
                    partition.highest = position
            if headers and headers[0][0] in id_headers:
                event_id = headers[0][1]
            else:
                event_id = next((found for name, found in headers if name in id_headers), None)
            identity = hash((topic, key, event_id or value))
            copy = (identity, value, hash(tuple(headers)), topic, key, number, offset, position, replayed)
            buckets[identity & MASK].append(copy)
            if decided and event_id in decided:
                self._mended.add(identity)
            if unusual and not replaying:
                self._suspect([copy])
        self._copies.added(len(messages))

    def histories(self) -> Iterator[History]:
        """Every key that the join could not settle. `counts` is complete once this is exhausted."""
        for number in range(BUCKETS):
            self._join(self._rows.load(number), self._copies.load(number), dict(self._waiting.load(number)))
            self._progress("comparing", percent=100 * number // BUCKETS)
        if 1 not in self._suspects:
            return
        for partition in self.partitions.values():
            _limit_removals(partition)
        self.counts.clear()
        for number in range(BUCKETS):
            self._gather(number)
            self._progress("gathering keys", percent=100 * number // BUCKETS)
        for number in range(BUCKETS):
            lanes: dict[int, tuple[list[tuple[Expected, str | None]], list[Copy]]] = {}
            for lane, is_row, entry, waiting in self._lanes.load(number):
                rows, copies = lanes.get(lane) or lanes.setdefault(lane, ([], []))
                if is_row:
                    rows.append((Expected._make(entry), waiting))
                else:
                    copies.append(Copy._make(entry))
            for rows, copies in lanes.values():
                if rows:
                    yield History(rows, copies, self._surroundings(rows[0][0]))
            self._progress("judging keys", percent=100 * number // BUCKETS)

    def _join(self, rows: list[Any], copies: list[Any], waiting: dict[int, str]) -> None:
        found = {copy[0]: copy for copy in copies}
        unusual = [copy for copy in copies if found[copy[0]] is not copy] if len(found) < len(copies) else []
        truncated = any(partition.span.start for partition in self.partitions.values())
        delivered = 0
        for row in rows:
            copy = found.pop(row[0], None)
            if copy is not None:
                delivered += row[7] & CHOSEN
                if copy[1] != row[1] or (copy[2] != row[2] and copy[7] is not None):
                    unusual.append(row)
                if truncated:
                    self._note_survivor(row, copy)
            elif verdict := waiting.get(row[0]) or excuse(row[7]):
                self.counts[verdict] += row[7] & CHOSEN
            else:
                if row[7] & CHOSEN:
                    unusual.append(row)
                if truncated and (partition := self._home(row)[1]) and partition.span.start:
                    partition.absent.append(row[6])
        self.counts[DELIVERED] += delivered
        self.strays.update(
            copy[3]
            for copy in found.values()
            if (copy[7] or b"").startswith(self._generation) and copy[0] not in self._mended
        )
        if not self._replaying:
            self._suspect(unusual)

    def _note_survivor(self, row: Any, copy: Any) -> None:
        partition, rank, outbox = self.partitions[copy[3], copy[5]], row[6], row[10]
        if rank < partition.lowest.get(outbox, rank + 1):
            partition.lowest[outbox] = rank
        if copy[6] <= partition.early_until and rank > partition.early.get(outbox, 0):
            partition.early[outbox] = rank

    def _gather(self, number: int) -> None:
        """Move the suspect keys' entries on, and count the others again."""
        suspects, lanes, waiting = self._suspects, self._lanes, dict(self._waiting.load(number))
        present, moved = set(), 0
        for is_row, spill in enumerate((self._copies, self._rows)):
            for entry in spill.load(number):
                lane = _lane(entry)
                if suspects[lane & _SUSPECT_MASK]:
                    lanes.buckets[lane & MASK].append((lane, is_row, entry, waiting.get(entry[0])))
                    moved += 1
                elif not is_row:
                    present.add(entry[0])
                elif entry[7] & CHOSEN:
                    verdict = DELIVERED if entry[0] in present else waiting.get(entry[0]) or excuse(entry[7])
                    self.counts[verdict or DELIVERED] += 1
        lanes.added(moved)

    def _home(self, row: Any) -> tuple[int, _Partition | None]:
        topic, key, number = row[3], row[4], row[8]
        if number < 0 and key is not None and topic in self.facts:
            number = PARTITIONERS[self._cluster.settings.partitioner](key, self.facts[topic].partitions)
        return number, self.partitions.get((topic, number))

    def _surroundings(self, row: Expected) -> Surroundings:
        number, home = self._home(row)
        facts = self.facts.get(row.topic)
        every = [self.partitions[row.topic, at] for at in range(facts.partitions if facts else 0)]
        places = [home] if home else every

        def expired(absent: Expected) -> bool:
            # Older than all that its partition has ever had, it may be from before partitions were added.
            moved = home and not home.span.start and absent.rank < home.lowest.get(absent.outbox, 0)
            return any(self._expired(absent, partition) for partition in (every if moved else places))

        compacted = bool(facts and facts.compacted) and any(p.read < p.span.stop for p in places)
        return Surroundings(number, compacted, any(p.span.start for p in places), expired, self._is_recent)

    def _is_recent(self, position: bytes) -> bool:
        confirmed = self._confirmed
        return (
            confirmed is not None
            and position.startswith(self._generation)
            and position[_COMMIT_LSN] >= confirmed
        )

    def _expired(self, row: Expected, partition: _Partition) -> bool:
        """No more rows can have expired than offsets are gone, and none that is newer than what is left."""
        if not partition.span.start or row.rank > partition.last_removable:
            return False
        lowest = partition.lowest.get(row.outbox)
        if self._wary:
            return lowest is not None and row.rank < lowest
        return (
            bool(row.flags & UNORDERED)
            or lowest is None
            or row.rank < partition.early.get(row.outbox, lowest)
        )


def _limit_removals(partition: _Partition) -> None:
    ranks, gone = partition.absent, partition.span.start
    if len(ranks) > gone:  # the rank of the last that can be gone, without sorting them
        candidates = range(max(ranks) + 1)
        partition.last_removable = bisect_left(candidates, gone, key=lambda at: sum(map(at.__ge__, ranks)))
    del ranks[:]
