"""Looking at what is still in the slot, without disturbing the slot's holder."""

import secrets
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager

from relayd.core import pgoutput
from relayd.core.lsn import format_lsn, parse_lsn
from relayd.mapping.row import Row, TableSchema, renamed
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.rows import connect_for_reading, literal, pages
from relayd.postgres.schema import SlotState
from relayd.settings.model import Settings

_HEADER = bytes(pgoutput.KIND)  # the SQL functions give messages without the stream's framing


def past_every_commit(conn: Connection, slot: str) -> int:
    """A flushed position past every commit so far. One made with synchronous_commit off may need flushing first."""
    now = (
        "SELECT (lsn - '0/0')::bigint, lsn < pg_current_wal_insert_lsn() FROM pg_current_wal_flush_lsn() lsn"
    )
    if conn.one(now)[1]:
        with conn.transaction():
            conn.execute("SET LOCAL synchronous_commit = local")
            conn.execute("UPDATE relayd.slots SET epoch = epoch WHERE slot = %s", [slot])
    return int(conn.one(now)[0])


@contextmanager
def unconfirmed_rows(
    settings: Settings,
    slot_state: SlotState,
    tables: Mapping[str, Table],
    until_lsn: int,
    *,
    moved_too: bool = False,
) -> Iterator[Iterator[tuple[str, Row]]]:
    """The outbox and row, in today's layout, of each insert that the slot has now and that commits before `until_lsn`.

    Rows that `new_rows` shows to have been moved by an UPDATE are left out, unless `moved_too`.
    The log is decoded only if they are asked for, and is held until the block ends.
    """
    copy = f"relayd_peek_{secrets.token_hex(8)}"
    with closing(connect_for_reading(settings.postgres)) as conn:
        conn.execute("SELECT pg_copy_logical_replication_slot(%s, %s, true)", [slot_state.slot, copy])
        with closing(_peek(conn, copy, settings, slot_state, tables, until_lsn)) as rows:
            routers = settings.routers()
            is_new = {name: routers[name].plan(table.columns).is_new for name, table in tables.items()}
            yield (each for each in rows if moved_too or is_new[each[0]](each[1]))
        if not conn.closed:
            # Now, and not when the backend has left.
            conn.execute("SELECT pg_drop_replication_slot(%s)", [copy])


def _peek(
    conn: Connection,
    copy: str,
    settings: Settings,
    slot_state: SlotState,
    tables: Mapping[str, Table],
    until_lsn: int,
) -> Generator[tuple[str, Row], None, None]:
    outboxes = {
        oid: outbox
        for outbox in slot_state.outboxes
        if outbox.name in tables
        for oid in (outbox.table_oid, *outbox.partitions)
    }
    query = f"""SELECT data FROM pg_logical_slot_peek_binary_changes('{copy}', '{format_lsn(until_lsn)}', NULL,
                'proto_version', '1', 'publication_names', quote_ident({literal(slot_state.publication)}))"""
    readers, commit_lsn = {}, 0
    for page in pages(conn, query, binary=True):
        for (message,) in page:
            frame = _HEADER + (message or b"")
            kind = frame[pgoutput.KIND]
            if kind == pgoutput.BEGIN:
                commit_lsn = pgoutput.unpack_begin(frame)[0]
            elif kind == pgoutput.RELATION and (outbox := outboxes.get(pgoutput.table_of(frame))):
                columns = pgoutput.parse_columns(frame)
                readers[pgoutput.insert_head(pgoutput.table_of(frame), len(columns))] = (
                    outbox.name,
                    parse_lsn(outbox.start_lsn),
                    column_places(
                        columns, tables[outbox.name], settings.outboxes[outbox.name].renamed_columns
                    ),
                )
            elif reader := readers.get(frame[pgoutput.INSERT_HEAD]):
                name, start_lsn, places = reader
                if start_lsn <= commit_lsn < until_lsn:
                    row = pgoutput.parse_row(frame)
                    yield name, [None if place is None else row[place] for place in places]


def column_places(written: TableSchema, table: Table, renames: Mapping[str, str]) -> list[int | None]:
    """Where each of the table's columns is in a row that was written before the table last changed."""
    places = {column.name: place for place, column in enumerate(renamed(written, renames.items()))}
    return [places.get(column.name) for column in table.columns]
