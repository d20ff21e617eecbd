"""The records that an outbox's rows should have become."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from relayd.mapping.record import Record, Unroutable
from relayd.mapping.router import Plan
from relayd.mapping.row import Row
from relayd.postgres import partitions
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.mapping_versions import NEXT_XID, mapping_of, route_versions, router_of
from relayd.postgres.rows import Ordered, lock, pages
from relayd.postgres.schema import OutboxState
from relayd.postgres.skipped_rows import skipped_rows
from relayd.repair import key_order
from relayd.repair.external_sort import PAGE
from relayd.repair.key_order import Expected
from relayd.repair.requests import place_of
from relayd.repair.row_filter import RowFilter, among, key_column
from relayd.settings.model import Settings

_NEVER = 2**63


class Loss(NamedTuple):
    """What is known of a slot that is gone."""

    delivered_xid: int | None  # None if the rows' transaction ids are from another cluster
    missed_last: bool  # any missed row with a recent transaction id is newer than all that was relayed


class _Earlier(NamedTuple):
    until_xid: int
    plan: Plan | None  # None if this version of relayd cannot read the mapping


class Expectation:
    def __init__(
        self, conn: Connection, settings: Settings, outbox: OutboxState, table: Table, *, ordered: bool
    ) -> None:
        """`conn` is in the transaction whose snapshot is to be read. If `ordered`, `order_by` is required."""
        self.name, self.table = outbox.name, table
        self.config = config = settings.outboxes[outbox.name]
        mapping = mapping_of(config)
        self.router = router_of(outbox.name, mapping)  # without payload schemas, which may postdate a row
        self.plan = self.router.plan(table.columns)
        gated = ordered and (config.due or any(route.payload_schema for route in config.routes))
        self._gate = config.router(outbox.name).plan(table.columns) if gated else None
        self.id_header = self.router.mapping.id_header if self.router.mapping.id else None
        self.rows = self.dropped = 0  # of those chosen
        self.last_rank = 0
        self.decided: dict[str | None, set[str]] = {}  # by event id: topics, or "" for all
        self._conn, self._slot, self._outbox = conn, settings.postgres.slot, outbox
        self._ordered = Ordered.of(conn, outbox.name, config, table, needed=ordered)
        lock(conn, table)
        until: dict[str, int] = {}
        self.routes_in_use = True
        for version in route_versions(conn, self._slot):
            if version.outbox == outbox.name and version.mapping != mapping:
                until[version.mapping] = version.until_xid or _NEVER
                self.routes_in_use &= version.until_xid is not None
        self._earlier = [_Earlier(xid, self._plan_of(text)) for text, xid in until.items()]

    def _plan_of(self, mapping: str) -> Plan | None:
        with suppress(ValidationError):
            return router_of(self.name, mapping).plan(self.table.columns)
        return None

    def identities(self, row: Row) -> list[tuple[str, int]]:
        """Each topic and identity of a row from the slot or the dead letters."""
        record = self._route(row)
        if record is None:
            return []
        event_id = record.headers[0][1] if self.id_header or not record.topics[0] else None
        return [(topic, hash((topic, record.key, event_id or hash(record.value)))) for topic in record.topics]

    def _route(self, row: Row) -> Record | None:
        """A row that cannot be routed is expected on the topic with the empty name."""
        try:
            return self.plan.route(row, None)
        except Unroutable as fault:
            event_id = (self.plan.event_id(row) or "").encode()
            value = None if event_id else b"\0".join(filter(None, row[: len(self.table.columns)]))
            return Record(("",), fault.key, value, [("", event_id)], -1, 0, 0)

    def read(
        self, row_filter: RowFilter, scope: str, first_rank: int, loss: Loss | None = None
    ) -> Iterator[list[Expected]]:
        """`scope` is "chosen" for the filter's rows, "keys" for all rows with their keys, or "all"."""
        conn, table = self._conn, self.table
        chosen = row_filter.sql(conn, self.name, self.config, self.router, table)
        where = [chosen] if scope == "chosen" else []
        if scope == "keys" and chosen not in ("true", "false") and (column := key_column(self.router, table)):
            keys = f"({column} IS NULL OR {column} IN (SELECT {column} FROM {table.name} WHERE {chosen}))"
            where = [among(column, row_filter.keys) if row_filter.keys else keys]
        skipped = skipped_rows(conn, self._slot, self._outbox, table)
        base = key_order.UNORDERED * (self._ordered.column is None)
        if self.config.retention and not (scope == "chosen" and row_filter.narrows):
            base |= key_order.PRUNED
        test, earlier = row_filter.test(self.plan), self._earlier
        if loss and loss.delivered_xid is None:
            earlier, base = [], base | key_order.UNDATED
        known = f"{base} + (({chosen}) IS TRUE)::int * {key_order.CHOSEN}"
        known += f" + ({skipped.condition})::int * {key_order.SKIPPED}"
        # Rows that may have bypassed the WAL must not be taken for expired, however old they are.
        if doubted := partitions.doubted(self._outbox, table):
            known += f" + ({table.name}.tableoid IN ({', '.join(map(str, doubted))}))::int * {key_order.UNCONFIRMED}"
        needs_xid = bool(test or earlier or loss or self.decided or self._gate)
        extras = [f"{table.name}.xmin"] * needs_xid + [known, place_of(table)]
        next_xid = conn.scalar(f"SELECT {NEXT_XID}")

        route, outbox, has_id, rank = self.plan.route, self.name, self.id_header, first_rank
        self.last_rank = rank
        row: Any
        query = self._ordered.select(*extras, join=skipped.join, where=where)
        for rows in pages(conn, query, page_rows=PAGE):
            page = []
            for row in rows:
                rank += 1
                flags = int(row[-2])
                try:
                    record = route(row, None)
                except Unroutable:
                    record = self._route(row)
                if test and flags & key_order.CHOSEN and not test(row, record and record.key):
                    flags ^= key_order.CHOSEN
                self.rows += flags & key_order.CHOSEN
                if record is None:
                    self.dropped += flags & key_order.CHOSEN
                    continue
                topics, key, value, headers, partition, _, size = record
                if value is None:
                    flags |= key_order.TOMBSTONE
                digest, others = hash(value), hash(tuple(headers))
                event_id = headers[0][1] if has_id or not topics[0] else None
                for topic in topics:
                    mine = flags
                    if needs_xid:
                        xid = next_xid - (next_xid - int(row[-3])) % 2**32
                        mine |= self._past(row, record, topic, xid, earlier, loss)
                    identity = hash((topic, key, event_id or digest))
                    page.append(
                        Expected(
                            identity, digest, others, topic, key, event_id, rank, mine, partition, size, outbox, row[-1]
                        )
                    )  # fmt: skip
            self.last_rank = rank
            yield page

    def _past(
        self, row: Row, record: Record, topic: str, xid: int, earlier: list[_Earlier], loss: Loss | None
    ) -> int:
        """The flags that come from what has happened since the row was written."""
        flags = 0
        if self.decided and (topics := self.decided.get(self.plan.event_id(row))):
            flags |= key_order.DECIDED * (topic in topics or "" in topics or not topic)
        if loss and (self._outbox.backfill or (loss.delivered_xid is not None and xid >= loss.delivered_xid)):
            flags |= key_order.UNCONFIRMED
            flags |= key_order.AFTER_ALL * (loss.missed_last and not self._outbox.backfill)
        if self._gate:
            try:
                self._gate.route(row, None)
            except Unroutable:
                flags |= key_order.BARRED
        for version in earlier:
            if xid < version.until_xid:
                flags |= self._difference(version.plan, row, record, topic)
        return flags

    def _difference(self, plan: Plan | None, row: Row, record: Record, topic: str) -> int:
        try:
            before = plan.route(row, None) if plan else None
        except Unroutable:  # it was a dead letter, so only later routes can have sent it
            return 0
        if before is None or topic not in before.topics or before.key != record.key:
            return key_order.REROUTED
        if (before.value, before.headers) == (record.value, record.headers):
            return 0
        same_id = before.headers[:1] == record.headers[:1] if self.id_header else before.value == record.value
        return key_order.RESHAPED if same_id else key_order.REROUTED
