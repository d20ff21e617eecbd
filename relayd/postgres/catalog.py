"""What Postgres says about the server, the slot, the publication and the outbox tables. Changes nothing."""

import hashlib
from typing import NamedTuple

import msgspec
import psycopg

from relayd.core.lsn import END_OF_LOG
from relayd.errors import ConfigError
from relayd.mapping.row import Column, TableSchema
from relayd.postgres.connection import Connection, describe
from relayd.settings.model import Settings


class Slot(NamedTuple):
    plugin: str | None
    here: bool  # it belongs to this database
    two_phase: bool
    failover: bool
    invalid: str | None  # why
    active_pid: int | None
    confirmed_lsn: int
    restart_lsn: int
    safe_wal_size: int | None
    idle_seconds_left: float | None  # before idle_replication_slot_timeout, while nobody streams


class Publication(NamedTuple):
    oid: int
    xmin: str
    owner: int
    inserts: bool
    via_root: bool


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True):
    """A table that stores an outbox's rows. While this stays the same, rows can enter it only through the WAL."""

    name: str  # qualified and quoted
    attachment: str  # "OID:XMIN " of each pg_inherits row from the root down, so new each time it is attached
    filenode: int  # new after each rewrite
    toast: int
    doubted: bool = False  # only in the slot state: it may hold rows that were never streamed
    detached: bool = False  # and those were written while it was being detached
    detaching_since: int = 0  # a transaction id, while DETACH CONCURRENTLY waits


class Table(NamedTuple):
    oid: int
    name: str  # qualified and quoted, so it may go into SQL
    kind: str
    is_partition: bool
    unlogged: bool  # it, or one of its partitions
    descendants: list[int]
    membership: int | None  # None if it is not in the publication
    filtered: bool  # by a row filter or a column list
    columns: TableSchema  # the columns that the stream carries
    generated: list[str]  # those that it does not
    leaves: dict[int, Leaf]  # by OID; empty for a plain table that is published by name, and so stays logged
    partitioned_by: list[str]  # columns of range and list partition keys at any level, bar identity columns
    running_xids: list[int]  # just before `leaves` was read: the next transaction id, then those running

    @property
    def types(self) -> dict[str, int]:
        """The type of each of `columns`, by name."""
        return {column.name: column.type_oid for column in self.columns}


class Server(NamedTuple):
    flushed_lsn: int
    standby_lsn: int  # every standby that could inherit the slot has the log up to here
    leader_pid: int | None  # of the session with the slot's advisory lock
    synchronous_standby_names: str
    wal_level: str
    system_id: str | None  # None if the role may not ask


class Catalog(NamedTuple):
    """Read after `server.flushed_lsn` was, so it is valid for the WAL up to there."""

    server: Server
    slot: Slot | None
    publication: Publication | None
    tables: dict[str, Table | None]  # by outbox; none for an outbox of messages

    @property
    def horizon(self) -> int:
        """Earlier transactions had ended before any partition was read. 0 if there are none."""
        return min((xid for table in self.tables.values() if table for xid in table.running_xids), default=0)

    @property
    def lag_bytes(self) -> int | None:
        """The WAL that is not yet confirmed."""
        return None if self.slot is None else max(self.server.flushed_lsn - self.slot.confirmed_lsn, 0)

    @property
    def retained_bytes(self) -> int | None:
        """The WAL that Postgres keeps for the slot: none once it has removed what the slot needs."""
        if self.slot is None:
            return None
        return self.slot.restart_lsn and max(self.server.flushed_lsn - self.slot.restart_lsn, 0)


def lock_key(slot: str) -> tuple[int, int]:
    """The advisory lock of the slot's leader, which alone may stream from it and change its state."""
    return 0x72656C79, int.from_bytes(hashlib.sha256(slot.encode()).digest()[:4]) >> 1


def read_catalog(conn: Connection, settings: Settings) -> Catalog:
    server = read_server(conn, settings.postgres.slot)
    publication = settings.postgres.publication
    return Catalog(
        server,
        read_slot(conn, settings.postgres.slot),
        read_publication(conn, publication),
        {
            name: read_table(conn, outbox.table, publication, f"outboxes.{name}.table")
            for name, outbox in settings.outboxes.items()
            if outbox.table is not None
        },
    )


def read_server(conn: Connection, slot: str) -> Server:
    # A standby can be given a copy of a logical slot only if it sends feedback, which shows as an xmin.
    flushed, standby, leader, names, level = conn.one(
        """SELECT pg_current_wal_flush_lsn() - '0/0',
                  (SELECT min(restart_lsn - '0/0') FROM pg_replication_slots
                   WHERE slot_type = 'physical' AND (xmin IS NOT NULL OR catalog_xmin IS NOT NULL)),
                  (SELECT min(pid) FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                   AND classid = %s AND objid = %s),
                  current_setting('synchronous_standby_names'), current_setting('wal_level')""",
        lock_key(slot),
    )
    return Server(
        int(flushed), END_OF_LOG if standby is None else int(standby), leader, names, level, conn.system_id
    )


def read_slot(conn: Connection, slot: str) -> Slot | None:
    # Through JSON, because the view gains columns with each major version.
    row = conn.execute(
        """SELECT plugin, coalesce(database = current_database(), false), two_phase,
                  coalesce((to_jsonb(s) ->> 'failover')::boolean, false),
                  coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE wal_status WHEN 'lost' THEN 'wal_removed' END),
                  active_pid, coalesce(confirmed_flush_lsn - '0/0', 0)::bigint,
                  coalesce(restart_lsn - '0/0', 0)::bigint, safe_wal_size,
                  extract(epoch FROM (to_jsonb(s) ->> 'inactive_since')::timestamptz - now()
                      + nullif(current_setting('idle_replication_slot_timeout', true), '0')::interval)::float8
           FROM pg_replication_slots s WHERE slot_name = %s""",
        [slot],
    ).fetchone()
    return Slot(*row) if row else None


def read_publication(conn: Connection, name: str) -> Publication | None:
    row = conn.execute(
        "SELECT oid, xmin::text, pubowner, pubinsert, pubviaroot FROM pg_publication WHERE pubname = %s",
        [name],
    ).fetchone()
    return Publication(*row) if row else None


_TABLE = """
WITH RECURSIVE tree AS (
    SELECT to_regclass(%(table)s)::oid AS oid
    UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
)
SELECT c.oid, format('%%s.%%I', c.relnamespace::regnamespace, c.relname), c.relkind::text, c.relispartition,
       (SELECT bool_or(relpersistence <> 'p' OR relkind = 'f') FROM pg_class WHERE oid = ANY (ARRAY(TABLE tree))),
       ARRAY(SELECT oid FROM tree WHERE oid <> c.oid),
       CASE WHEN p.puballtables THEN 0::oid ELSE r.oid END,
       coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL
FROM pg_class c
LEFT JOIN pg_publication p ON p.pubname = %(publication)s
LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid
WHERE c.oid = to_regclass(%(table)s)
"""

_COLUMNS = """
WITH RECURSIVE typed AS (
    SELECT attnum, atttypid AS type, atttypmod AS modifier, 0 AS depth
    FROM pg_attribute WHERE attrelid = %(oid)s AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT attnum, typbasetype, greatest(modifier, typtypmod), depth + 1
    FROM typed JOIN pg_type t ON t.oid = type AND typtype = 'd'
)
SELECT DISTINCT ON (attnum) attgenerated <> '', attname::text, type, modifier, attnotnull,
       (SELECT pg_get_expr(adbin, 0) FROM pg_attrdef WHERE adrelid = attrelid AND adnum = attnum AND attgenerated = '')
FROM typed JOIN pg_attribute USING (attnum) WHERE attrelid = %(oid)s ORDER BY attnum, depth DESC
"""


_LEAVES = """
WITH RECURSIVE tree AS (
    SELECT %(oid)s::oid AS oid, '' AS attachment
    UNION ALL SELECT inhrelid, attachment || inhrelid || ':' || i.xmin || ' '
    FROM tree JOIN pg_inherits i ON inhparent = tree.oid AND NOT inhdetachpending
)
SELECT oid, format('%%s.%%I', relnamespace::regnamespace, relname), attachment, relfilenode, reltoastrelid
FROM tree JOIN pg_class USING (oid) WHERE relkind = 'r'
"""

_RUNNING = """
SELECT pg_snapshot_xmax(s)::text::bigint || ARRAY(
    SELECT x::text::bigint FROM pg_snapshot_xip(s) x
    WHERE NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid = x::xid AND datname <> current_database())
) FROM pg_current_snapshot() s
"""

# Each column that a partition key uses, also in an expression, has an internal dependency on its own table.
_PARTITION_COLUMNS = """
SELECT attname::text FROM pg_partitioned_table
JOIN pg_depend ON (classid, objid, refclassid, refobjid, deptype)
                = ('pg_class'::regclass, partrelid, 'pg_class'::regclass, partrelid, 'i')
JOIN pg_attribute ON (attrelid, attnum) = (partrelid, objsubid)
WHERE partrelid = ANY (%s::oid[]) AND partstrat <> 'h' GROUP BY 1 HAVING bool_and(attidentity = '') ORDER BY 1
"""


def read_leaves(conn: Connection, table_oid: int) -> dict[int, Leaf]:
    return {oid: Leaf(*leaf) for oid, *leaf in conn.execute(_LEAVES, {"oid": table_oid})}


def read_table(conn: Connection, table: str, publication: str = "", where: str = "table") -> Table | None:
    """`table` is written as in SQL. It is not locked, so a migration cannot block this."""
    try:
        row = conn.execute(_TABLE, {"table": table, "publication": publication}).fetchone()
    except (
        psycopg.errors.SyntaxError,
        psycopg.errors.InvalidName,
        psycopg.errors.FeatureNotSupported,
    ) as error:
        raise ConfigError(
            f"{where}: {table!r} is not a table name ({describe(error)}). Write it as in SQL."
        ) from None
    if row is None:
        return None
    found_columns = conn.execute(_COLUMNS, {"oid": row[0]}).fetchall()
    columns = tuple(Column(*column) for generated, *column in found_columns if not generated)
    found = Table._make((*row, columns, [column[1] for column in found_columns if column[0]], {}, [], []))
    if found.kind == "p" or found.membership == 0:
        found = found._replace(running_xids=conn.scalar(_RUNNING), leaves=read_leaves(conn, found.oid))
    if found.kind == "p":
        keys = conn.execute(_PARTITION_COLUMNS, [[found.oid, *found.descendants]])
        found.partitioned_by.extend(name for (name,) in keys)
    return found
