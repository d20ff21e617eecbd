"""Reading what is still in the slot, without advancing it."""

import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager

from relayd.core import pgoutput
from relayd.core.lsn import format_lsn, parse_lsn
from relayd.mapping.row import Row, TableSchema, renamed
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.rows import connect_for_reading, literal, pages
from relayd.postgres.schema import SlotState
from relayd.settings.model import Settings
from relayd.settings.outboxes import OutboxSettings

_HEADER = bytes(pgoutput.KIND)  # the SQL functions give messages without the stream's framing

# An Insert message starts with its table's OID. A logical message has a flag, an LSN and then its prefix.
_COUNT_EVENTS = """
SELECT count(*), count(*) FILTER (WHERE substr(data, 1, 5) = ANY (%s::bytea[])
    OR substr(data, 1, 2) = '\\x4d01'
    AND EXISTS (SELECT FROM unnest(%s::bytea[]) p WHERE substr(data, 11, length(p)) = p)) FROM
"""


def _changes(slot: str, publication: str, *, until_lsn: int | None = None, limit: int | None = None) -> str:
    """SQL for the slot's pgoutput messages, which stay in the slot. Logical messages come only with a `limit`."""
    until = None if until_lsn is None else format_lsn(until_lsn)
    return f"""pg_logical_slot_peek_binary_changes({literal(slot)}, {literal(until)}, {literal(limit)},
        'proto_version', '1', 'publication_names', quote_ident({literal(publication)}), 'messages', '{bool(limit)}')"""


def has_events(conn: Connection, slot_state: SlotState) -> bool:
    """Whether the slot has an event of any outbox. This reads the slot itself, so no relay may be streaming."""
    inserts = [b"I" + oid.to_bytes(4) for oid in slot_state.outboxes_by_oid]
    prefixes = [prefix + b"\0" for prefix in slot_state.outboxes_by_prefix]
    limit = 100  # small at first, since Postgres builds the whole result before it returns any
    while True:
        changes = _changes(slot_state.slot, slot_state.publication, limit=limit).replace("%", "%%")
        messages, events = conn.one(_COUNT_EVENTS + changes, [inserts, prefixes])
        if events or messages < limit:
            return bool(events)
        limit = min(messages * 10, 2**31 - 1)


def past_every_commit(conn: Connection, slot: str) -> int:
    """A flushed LSN past every commit so far. Asynchronous commits may have to be flushed first."""
    now = "SELECT (l - '0/0')::bigint, l < pg_current_wal_insert_lsn() FROM pg_current_wal_flush_lsn() l"
    if conn.one(now)[1]:
        with conn.transaction():
            conn.execute("SET LOCAL synchronous_commit = local")
            conn.execute("UPDATE relayd.slots SET epoch = epoch WHERE slot = %s", [slot])
    return int(conn.scalar(now))


@contextmanager
def unconfirmed_rows(
    settings: Settings,
    slot_state: SlotState,
    tables: Mapping[str, Table],
    until_lsn: int,
    *,
    moved_too: bool = False,
) -> Iterator[Iterator[tuple[str, Row]]]:
    """The outbox and row, with today's columns, of each insert in the slot that commits before `until_lsn`.

    Rows that `new_rows` shows to have been moved by an UPDATE are left out, unless `moved_too`.
    This reads a copy of the slot, which retains WAL until the block ends. Nothing is decoded until iterated.
    """
    copy = f"relayd_peek_{secrets.token_hex(8)}"
    with connect_for_reading(settings.postgres) as conn:
        conn.execute("SELECT pg_copy_logical_replication_slot(%s, %s, true)", [slot_state.slot, copy])
        with closing(_peek(conn, copy, settings, slot_state, tables, until_lsn)) as rows:
            routers = settings.routers()
            is_new = {name: routers[name].plan(table.columns).is_new for name, table in tables.items()}
            yield (each for each in rows if moved_too or is_new[each[0]](each[1]))
        if not conn.closed:
            # Drop it now: the backend exits some time after the connection closes.
            conn.execute("SELECT pg_drop_replication_slot(%s)", [copy])


def _peek(
    conn: Connection,
    copy: str,
    settings: Settings,
    slot_state: SlotState,
    tables: Mapping[str, Table],
    until_lsn: int,
) -> Generator[tuple[str, Row], None, None]:
    outboxes = {oid: outbox for oid, outbox in slot_state.outboxes_by_oid.items() if outbox.name in tables}
    query = f"SELECT data FROM {_changes(copy, slot_state.publication, until_lsn=until_lsn)}"
    readers, commit_lsn = {}, 0
    for page in pages(conn, query, binary=True):
        for (message,) in page:
            frame = _HEADER + (message or b"")
            kind = frame[pgoutput.KIND]
            if kind == pgoutput.BEGIN:
                commit_lsn = pgoutput.unpack_begin(frame)[0]
            elif kind == pgoutput.RELATION and (outbox := outboxes.get(pgoutput.table_of(frame))):
                columns = pgoutput.parse_columns(frame)
                convert = row_converter(columns, tables[outbox.name], settings.outboxes[outbox.name])
                head = pgoutput.insert_head(pgoutput.table_of(frame), len(columns))
                readers[head] = outbox.name, parse_lsn(outbox.start_lsn), convert
            elif reader := readers.get(frame[pgoutput.INSERT_HEAD]):
                name, start_lsn, convert = reader
                if start_lsn <= commit_lsn < until_lsn:
                    yield name, convert(pgoutput.parse_row(frame))


def row_converter(written: TableSchema, table: Table, outbox: OutboxSettings) -> Callable[[Row], Row]:
    """Converts a row that was written under an earlier table schema to the table's current columns."""
    old = {column.name: at for at, column in enumerate(renamed(written, outbox.renamed_columns.items()))}
    indexes = [old.get(column.name) for column in table.columns]
    return lambda row: [None if at is None else row[at] for at in indexes]
