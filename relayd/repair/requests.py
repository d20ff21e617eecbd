"""Requests to send rows again: an operator's command writes one, and the leader carries it out."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import psycopg

from relayd.errors import CommandError, NeedsOperator, Reason
from relayd.mapping.row import Row, TableSchema
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.rows import connect_for_reading, pages, quoted
from relayd.settings.model import PostgresSettings


class Item(NamedTuple):
    """One row for one topic. Items are sent by rank, and in the order given where ranks tie."""

    outbox: str
    place: bytes
    rank: int
    topic: str
    key: bytes | None
    newest: bool


class Request(msgspec.Struct, frozen=True):
    id: int
    kind: str
    records: int
    layouts: dict[str, TableSchema]
    mappings: dict[str, str]
    unread: dict[str, dict[int, int]]  # by topic and partition; only topics whose keys must end in order
    done: int
    requested_at: str
    refusal: str | None
    outcome: str | None


def place_of(table: Table) -> str:
    """SQL for a row's physical location, which is valid for as long as the snapshot is."""
    return f"{table.name}.tableoid || ' ' || {table.name}.ctid" if table.kind == "p" else f"{table.name}.ctid"


def last_request(conn: Connection, slot: str) -> int:
    return int(conn.scalar("SELECT coalesce(max(id), 0) FROM relayd.resends WHERE slot = %s", [slot]))


def busy(slot: str) -> CommandError:
    return CommandError(
        f"Another replay, repair or recovery is sending for slot {slot}. Try again once it has ended. If no relay "
        "is running, start one, or finish it with `relayd recover`."
    )


def create(
    conn: Connection,
    slot: str,
    kind: str,
    tables: Mapping[str, Table],
    mappings: Mapping[str, str],
    items: Iterable[Sequence[Item]],
    unread: Mapping[str, Mapping[int, int]],
) -> int:
    """Call in the transaction whose snapshot the items' places are from. Returns the request's id."""
    layouts = {name: table.columns for name, table in tables.items()}
    try:
        request: int = conn.scalar(
            """INSERT INTO relayd.resends (slot, kind, records, layouts, mappings, unread)
               VALUES (%s, %s, 0, %s, %s, %s) RETURNING id""",
            [slot, kind, *(msgspec.json.encode(part).decode() for part in (layouts, mappings, unread))],
        )
    except psycopg.errors.UniqueViolation:
        raise busy(slot) from None
    conn.execute(
        "SET LOCAL enable_nestloop = on; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off"
    )
    count = 0
    for page in items:
        for name, table in tables.items():
            if mine := [(number, item) for number, item in enumerate(page, count) if item.outbox == name]:
                _copy_rows(conn, slot, request, name, table, mine)
        count += len(page)
    conn.execute("UPDATE relayd.resends SET records = %s WHERE id = %s", [count, request])
    return request


def _copy_rows(
    conn: Connection, slot: str, request: int, name: str, table: Table, items: list[tuple[int, Item]]
) -> None:
    encoding = "SQL_ASCII" if conn.is_sql_ascii else "UTF8"
    # Unlike a cast, concat uses the type's output function, as the stream does.
    fields = ", ".join(
        f"CASE WHEN num_nonnulls({column}) = 1 THEN convert_to(concat({column}), '{encoding}') END"
        for column in (f"t.{quoted(column.name)}" for column in table.columns)
    )
    found = "t.ctid = i.place::tid"
    if table.kind == "p":
        found = "t.ctid = split_part(i.place, ' ', 2)::tid AND t.tableoid = split_part(i.place, ' ', 1)::oid"
    columns = zip(*((number, item.place.decode(), *item[2:]) for number, item in items), strict=True)
    copied = conn.execute(
        f"""INSERT INTO relayd.resend_rows
            SELECT %s, %s, i.rank, i.number, %s, i.topic, i.key, i.newest, ARRAY[{fields.replace("%", "%%")}]
            FROM unnest(%b::bigint[], %b::text[], %b::bigint[], %b::text[], %b::bytea[], %b::boolean[])
                 AS i(number, place, rank, topic, key, newest)
            JOIN {table.name.replace("%", "%%")} t ON {found}""",
        [slot, request, name, *map(list, columns)],
    )
    assert copied.rowcount == len(items)


def read_request(conn: Connection, request: int) -> Request:
    row = conn.execute("SELECT to_jsonb(r)::text FROM relayd.resends r WHERE id = %s", [request]).fetchone()
    if row is None:
        raise NeedsOperator(
            Reason.NOT_SET_UP, f"Request {request} is gone from relayd.resends: the slot was torn down."
        )
    return msgspec.json.decode(row[0], type=Request)


def stored_rows(settings: PostgresSettings, request: Request, done: int) -> Generator[list[Row], None, None]:
    """Pages of rows for `unpack`."""
    width = max(map(len, request.layouts.values()))
    query = f"""SELECT outbox, topic, key, newest, {", ".join(f"fields[{at + 1}]" for at in range(width))}
                FROM relayd.resend_rows WHERE resend = {request.id} ORDER BY rank, number OFFSET {done}"""
    with connect_for_reading(settings) as conn:
        yield from pages(conn, query, binary=True)


def unpack(stored: Row) -> tuple[str, str, bool, Row]:
    """The outbox, the topic, whether the event is newer than all that was relayed for its key, and its row."""
    outbox, topic, _, newest, *row = stored
    return (outbox or b"").decode(), (topic or b"").decode(), newest == b"\1", row


def keys_to_finish(conn: Connection, request: int, keys: Iterable[bytes]) -> set[tuple[str, bytes]]:
    """The topics and keys, among these keys, for which the request has no event newer than what was relayed."""
    rows = conn.execute(
        """SELECT topic, key FROM relayd.resend_rows WHERE resend = %s AND key IN (SELECT unnest(%b::bytea[]))
           GROUP BY 1, 2 HAVING NOT bool_or(newest)""",
        [request, list(keys)],
        binary=True,
    )
    return set(rows)


def report(conn: Connection, request: int, done: int, outcome: str | None, refusal: str | None) -> None:
    conn.execute(
        "UPDATE relayd.resends SET done = %s, outcome = %s, refusal = %s WHERE id = %s AND outcome IS NULL",
        [done, outcome, refusal, request],
    )


def abandon(conn: Connection, slot: str) -> None:
    conn.execute(
        "UPDATE relayd.resends SET outcome = 'abandoned' WHERE slot = %s AND outcome IS NULL", [slot]
    )


def remove_sent_rows(conn: Connection, slot: str) -> None:
    conn.execute(
        """DELETE FROM relayd.resend_rows
           WHERE resend = ANY (ARRAY(SELECT id FROM relayd.resends WHERE slot = %s AND outcome IS NOT NULL))""",
        [slot],
    )
