"""Compares one snapshot of the outboxes with their topics, and plans what to send again."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice, repeat
from typing import NamedTuple

from relayd.deadletters import queries
from relayd.kafka.admin import Cluster
from relayd.postgres import slot_peek
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection, connect
from relayd.postgres.mapping_versions import mapping_of
from relayd.postgres.partition_counts import read_counts
from relayd.postgres.schema import SlotState
from relayd.repair import key_order, requests
from relayd.repair.compare import Comparison
from relayd.repair.expected import Expectation, Loss
from relayd.repair.external_sort import Spill, parts
from relayd.repair.key_order import Expected, KeyEvent, KeyHistory
from relayd.repair.requests import Item
from relayd.repair.row_filter import RowFilter
from relayd.repair.undelivered import Undelivered
from relayd.settings.model import Settings
from relayd.text import decoded

_PAGE = 20_000


class Discrepancy(NamedTuple):
    verdict: str
    outbox: str
    event_id: str | None
    topic: str | None
    key: str | None
    partition: int | None = None
    offset: int | None = None


class Discrepancies:
    """Counts of everything, and the first few of each verdict."""

    def __init__(self, limit: int | None) -> None:
        self.counts = Counter[str]()
        self._limit = limit
        self._too_late: dict[str, int] = {}  # by verdict, the rank from which none will be listed
        self._kept: dict[str, list[tuple[int, Discrepancy]]] = {}

    def add(self, verdict: str, row: Expected, event: KeyEvent | None = None) -> None:
        self.counts[verdict] += 1
        if row.rank > self._too_late.get(verdict, row.rank):
            return
        kept = self._kept.setdefault(verdict, [])
        where = event.last if event and event.last else ()
        found = Discrepancy(
            verdict, row.outbox, decoded(row.event_id), row.topic or None, decoded(row.key), *where
        )
        kept.append((row.rank, found))
        if self._limit is not None and len(kept) > 2 * self._limit + 1000:
            kept.sort(key=lambda pair: pair[0])
            self._too_late[verdict] = kept[self._limit][0]
            del kept[self._limit :]

    def listed(self) -> list[Discrepancy]:
        ordered = (sorted(kept, key=lambda pair: pair[0])[: self._limit] for kept in self._kept.values())
        return [finding for kept in ordered for _, finding in kept]


class Reconciliation(ExitStack):
    def __init__(
        self,
        conn: Connection,
        settings: Settings,
        slot_state: SlotState,
        tables: Mapping[str, Table | None],
        *,
        ordered: bool,
    ) -> None:
        """`conn` is in the transaction whose snapshot is to be read."""
        super().__init__()
        self.expectations = {
            outbox.name: Expectation(conn, settings, outbox, table, ordered=ordered)
            for outbox in slot_state.outboxes
            if (table := tables.get(outbox.name))
        }
        self.planned = Counter[str]()  # records, by topic
        self._conn, self._settings, self._slot_state = conn, settings, slot_state
        self._tables = {name: each.table for name, each in self.expectations.items()}
        # Close ranks share a bucket, so that rows are fetched in about their physical order.
        self._items = Spill(Item, lambda item: item.rank >> 14)
        self._unread: dict[str, dict[int, int]] = {}
        gc.disable()  # nothing here makes cycles, and collecting would take a third of the time
        self.callback(gc.enable)

    def compare(
        self,
        row_filter: RowFilter,
        scope: str,
        *,
        slot: tuple[int, int] | None = None,
        losses: Mapping[str, Loss] | None = None,
    ) -> Comparison:
        """`slot` is the slot's LSN before the snapshot and the WAL's LSN after it, or None with no usable slot.

        An event moves from the slot to the dead letters to its topic, so they are looked at in that order.
        """
        settings, slot_state, expectations = self._settings, self._slot_state, self.expectations
        cluster = Cluster(settings.kafka)
        cluster.require_reachable()
        losses = losses or {}
        strict = any(loss.delivered_xid is None for loss in losses.values())
        undelivered = self.enter_context(Undelivered())
        self._comparison = comparison = Comparison(
            cluster,
            slot_state.generation,
            slot[0] if slot else None,
            undelivered,
            read_counts(self._conn, slot_state.slot),
            replaying=scope == "keys",
            strict=strict,
        )
        if slot:
            rows = undelivered.enter_context(
                slot_peek.unconfirmed_rows(settings, slot_state, self._tables, slot[1])
            )
            undelivered.in_flight(
                identity for name, row in rows for _, identity in expectations[name].identities(row)
            )
        with connect(settings.postgres) as conn:
            undelivered.held(
                identity
                for name, done, row in queries.dead_letter_rows(conn, settings, self._tables)
                for topic, identity in expectations[name].identities(row)
                if topic not in done
            )
            decided = queries.decided_events(conn, slot_state.slot)
        rank = 0
        for name, each in expectations.items():
            each.decided = decided.get(name, {})
            comparison.decided.update(event_id.encode() for event_id in each.decided if event_id)
            comparison.expect(name, each.id_header, each.read(row_filter, scope, rank, losses.get(name)))
            rank = each.last_rank
        comparison.read_topics()
        return comparison

    def obstacle(self, events: Iterable[KeyEvent]) -> str | None:
        """Why these events, the end of a key's history, cannot all be sent again."""
        for event in events:
            if (row := event.row) is None:
                if not event.recent:
                    return "gone"
            elif event.last and row.flags & key_order.DECIDED:
                return "mended"
            elif not event.last and row.flags & key_order.BARRED:
                return "unroutable"
            elif (info := self._comparison.info.get(row.topic)) and row.size > info.limit:
                return "too_large"
        return None

    def plan(self, events: Iterable[KeyEvent], newest: Iterable[bool] = repeat(False)) -> None:
        """Plan one key's events, in this order. The leader finds those that are newer than the snapshot."""

        def items() -> Iterator[Item]:
            rank, unread = 0, {}
            for event, is_newest in zip(events, newest, strict=False):
                if row := event.row:
                    rank, unread = max(rank, row.rank), self._unread_of(row.topic)
                    yield Item(row.outbox, row.place, rank, row.topic, row.key, is_newest)
                elif event.recent and event.first:
                    partition, offset = event.first
                    unread[partition] = min(unread[partition], offset)

        self.plan_items(items())

    def _unread_of(self, topic: str) -> dict[int, int]:
        if topic not in self._unread:
            partitions = self._comparison.partitions.items()
            self._unread[topic] = {number: p.span.stop for (name, number), p in partitions if name == topic}
        return self._unread[topic]

    def plan_items(self, items: Iterable[Item]) -> None:
        def counted(item: Item) -> Item:
            self.planned[item.topic] += 1
            return item

        self._items.add(map(counted, items))

    def submit(self, kind: str) -> int:
        """The request takes effect when the transaction commits."""
        unread = {topic: offsets for topic, offsets in self._unread.items() if topic}
        mappings = {name: mapping_of(each.config) for name, each in self.expectations.items()}
        return requests.create(
            self._conn, self._slot_state.slot, kind, self._tables, mappings, self._pages(), unread
        )

    def _pages(self) -> Iterator[list[Item]]:
        items = chain.from_iterable(part for _, (part,) in parts(self._items))
        while page := list(islice(items, _PAGE)):
            yield page


def chosen_events(history: KeyHistory) -> Iterator[tuple[KeyEvent, Expected]]:
    for event in chain(history.events, history.waiting):
        if event.row and event.row.flags & key_order.CHOSEN:
            yield event, event.row
