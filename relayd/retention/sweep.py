"""Removing outbox rows that are both old enough and delivered.

The rule: a row may be deleted only if it was seen committed, the WAL position was read after that, and this relay
has since confirmed that position. Its event is then in Kafka, or stored as a dead letter. Age proves nothing, since
a row may commit long after its timestamp. Nor does the slot's own position, which anyone can advance.
Rows that bypassed the WAL are safe too, because the relay confirms nothing past them: see postgres/partitions.py.

All three steps use one connection, so no position is carried over a crash or a failover. A slot that moves back
afterwards does no harm: it sends again from the WAL, and not from the table.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psycopg
import structlog
from psycopg import sql

from relayd.mapping import type_oids
from relayd.postgres.catalog import Table, read_leaves
from relayd.postgres.connection import Connection, connect
from relayd.postgres.schema import SlotState
from relayd.settings.model import Settings
from relayd.telemetry.metrics import Metrics

log = structlog.get_logger()

BATCH = 2000  # rows in one DELETE
MOST_ROWS = 2_000_000  # in one sweep; Postgres holds their ctids meanwhile
LONGEST_FREEZE = 5.0  # seconds for which an old partition may be locked against writers

# A date is old only once its whole day is.
_CUTOFFS = {
    type_oids.TIMESTAMPTZ: ("timestamptz", "{moment}"),
    type_oids.TIMESTAMP: ("timestamp", "{moment} AT TIME ZONE {zone}"),
    type_oids.DATE: ("date", "{moment} AT TIME ZONE {zone}"),
}

_PARTITIONS = r"""
SELECT format('%%s.%%I', c.relnamespace::regnamespace, c.relname), c.oid, bound,
       ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid))
FROM pg_partitioned_table p
JOIN pg_attribute a ON (a.attrelid, a.attnum) = (p.partrelid, p.partattrs[0])
JOIN pg_inherits i ON i.inhparent = p.partrelid AND NOT i.inhdetachpending
JOIN pg_class c ON c.oid = i.inhrelid,
     substring(pg_get_expr(c.relpartbound, 0) FROM $$ TO \('(\d[^']*)'\)\Z$$) AS bound
WHERE p.partrelid = %s AND p.partstrat = 'r' AND p.partnatts = 1 AND a.attname = %s
  AND bound IS NOT NULL AND pg_has_role(c.relowner, 'USAGE')
ORDER BY bound
"""


class Partition(NamedTuple):
    name: str
    oid: int
    upper_bound: str
    members: list[int]  # itself, and its own partitions


class Interrupted(Exception):
    """Pruning is no longer allowed. The next sweep starts from nothing."""


def droppable_partitions(conn: Connection, table: Table, column: str) -> list[Partition]:
    """Those that cover a bounded range of `column`, and that this role may drop. Their rows go all at once."""
    return list(map(Partition._make, conn.execute(_PARTITIONS, [table.oid, column])))


def paused_by(slot_state: SlotState) -> str | None:
    """Why the table may hold events that the slot has passed and Kafka lacks."""
    if slot_state.gap:
        return "a gap is open"
    if slot_state.resend:
        return "a replay, repair or recovery is being sent"
    return "a backfill is pending" if slot_state.backfilling else None


class Sweep:
    """One pass over one outbox. `allowed` is asked before every step that removes something."""

    def __init__(
        self,
        conn: Connection,
        settings: Settings,
        name: str,
        table: Table,
        metrics: Metrics,
        allowed: Callable[[Connection], bool],
        confirmed_lsn: Callable[[], int],
    ) -> None:
        outbox = settings.outboxes[name]
        assert outbox.retention is not None
        self.search_seconds = 0.0
        self.unfinished = False
        self._conn, self._postgres, self._table = conn, settings.postgres, table
        self._metrics, self._allowed, self._confirmed_lsn = metrics, allowed, confirmed_lsn
        self._column = outbox.retention.column
        self._type, cutoff = _CUTOFFS[table.types[self._column]]
        cutoff = cutoff.format(moment="(now() - make_interval(secs => %(keep)s))", zone="%(zone)s")
        self._cutoff = conn.scalar(
            f"SELECT ({cutoff})::{self._type}::text",
            {"keep": outbox.retention.keep.total_seconds(), "zone": outbox.time_zone},
        )
        self._is_old = sql.SQL("{} < {}").format(sql.Identifier(self._column), self._cutoff).as_string()
        conn.configure({"lock_timeout": "200ms", "jit": "off", "max_parallel_workers_per_gather": "0"})

    def run(self) -> None:
        partitions = droppable_partitions(self._conn, self._table, self._column)
        whole = {oid for partition in partitions for oid in partition.members}
        self._delete_rows({self._table.oid, *self._table.leaves} - whole)
        is_old = f"SELECT %s::{self._type} <= %s::{self._type}"
        for partition in partitions:
            old = self._conn.scalar(is_old, [partition.upper_bound, self._cutoff])
            if old:
                self._drop(partition)

    def _require_same_leaves(self) -> None:
        """Call with the table locked. A partition may have been attached again or rewritten, with other rows."""
        now, before = read_leaves(self._conn, self._table.oid), self._table.leaves
        if any(now[oid] != before[oid] for oid in now.keys() & before.keys()):
            raise Interrupted

    def _delete_rows(self, tables: set[int]) -> None:
        conn, table = self._conn, self._table.name
        eligible = f"{self._is_old} AND tableoid = ANY ({sql.quote(list(tables))}::oid[])"
        started, seen = time.monotonic(), 0
        # A held cursor is filled at once, so no snapshot or lock outlasts the search.
        with conn.cursor("old_rows", withhold=True) as batches:
            batches.execute(
                f"""SELECT count(*), array_agg(ctid)::text, array_agg(xmin)::text
                    FROM (SELECT ctid, xmin, (row_number() OVER () - 1) / {BATCH} AS batch FROM {table}
                          WHERE {eligible} LIMIT {MOST_ROWS}) found
                    GROUP BY batch ORDER BY batch"""
            )
            self.search_seconds = time.monotonic() - started
            while batch := batches.fetchone():
                if not seen:
                    self._await_slot(conn)
                count, places, writers = batch
                seen += count
                started = time.monotonic()
                with suppress(psycopg.errors.LockNotAvailable):  # they are found again next time
                    self._metrics.rows_pruned += self._delete(places, writers, eligible)
                time.sleep(time.monotonic() - started)
        self.unfinished = seen == MOST_ROWS

    def _delete(self, places: str, writers: str, eligible: str) -> int:
        """A ctid can be reused, but only by a row with another xmin."""
        self._require_allowed(self._conn)
        with self._conn.transaction():
            # This and IS TRUE force a TID scan.
            self._conn.execute("SET LOCAL enable_seqscan = off")
            deleted = self._conn.execute(
                f"""DELETE FROM {self._table.name} WHERE ctid = ANY ({sql.quote(places)}::tid[])
                    AND xmin = ANY ({sql.quote(writers)}::xid[]) AND ({eligible}) IS TRUE""",
                prepare=False,
            )
            self._require_same_leaves()
            return deleted.rowcount

    def _drop(self, partition: Partition) -> None:
        """The SHARE lock does the job of a snapshot: once it is granted, all the partition's rows are committed."""
        conn = self._conn
        with connect(self._postgres, answer_timeout=self._postgres.sender_timeout) as watcher:
            # Wait without the lock first, so that a lagging relay blocks no writer.
            self._await_slot(watcher)
            with suppress(psycopg.errors.LockNotAvailable), conn.transaction():
                conn.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{2 * LONGEST_FREEZE:g}s'")
                conn.execute(f"LOCK TABLE {partition.name} IN SHARE MODE")
                self._await_slot(watcher, LONGEST_FREEZE)
                if partition not in droppable_partitions(conn, self._table, self._column):
                    return  # it was detached, or swapped for another
                conn.execute(f"DROP TABLE {partition.name}")
                self._metrics.partitions_pruned += 1
                log.info("partition dropped", partition=partition.name)

    def _await_slot(self, conn: Connection, answer_timeout: float = float("inf")) -> None:
        """Wait until the relay has confirmed every commit that can be seen now."""
        # The insert position, since an asynchronous commit is seen before it is flushed. Taking a transaction id
        # writes a commit beyond that position, without which an idle server's stream might never get there.
        position, _ = conn.one("SELECT pg_current_wal_insert_lsn() - '0/0', pg_current_xact_id()::text")
        deadline = time.monotonic() + answer_timeout
        while True:
            done = self._confirmed_lsn() >= position
            self._require_allowed(conn)
            if done:
                return
            if time.monotonic() > deadline:
                raise Interrupted
            time.sleep(0.1)

    def _require_allowed(self, conn: Connection) -> None:
        if not self._allowed(conn):
            raise Interrupted
