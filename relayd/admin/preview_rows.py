"""The rows that `preview` shows: read from the outbox, or made from a JSON file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import psycopg

from relayd.errors import ConfigError
from relayd.mapping import type_oids
from relayd.mapping.functions import NOT_JSON, Members, member_json, member_text
from relayd.mapping.record import Unroutable
from relayd.mapping.row import Column, Row, TableSchema
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection, describe
from relayd.postgres.rows import Ordered, literal, pages, quoted
from relayd.settings.yaml_file import read_bytes
from relayd.text import suggestion

MAX_FILE_BYTES = 64 * 2**20


class Rows(NamedTuple):
    columns: TableSchema
    rows: list[Row]


def read_objects(path: Path) -> list[bytes]:
    """One JSON object, an array of them, or one on each line. `-` is standard input."""
    data = read_bytes(path, MAX_FILE_BYTES, "; preview a sample of it", stdin=str(path) == "-")
    try:
        values = msgspec.json.Decoder(msgspec.Raw).decode_lines(data.decode("utf-8-sig"))
        if len(values) == 1 and bytes(values[0]).startswith(b"["):
            values = msgspec.json.decode(values[0], type=list[msgspec.Raw])
        for value in values:
            _members(bytes(value))
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except NOT_JSON as error:
        needed = "It needs an object for each row, keyed by column: alone, in an array, or one on each line"
        raise ConfigError(f"{path}: {error}. {needed}.") from None
    return list(map(bytes, values))


def _members(row: bytes) -> Members:
    return msgspec.json.decode(row, type=Members)


def as_written(objects: Sequence[bytes], path: Path) -> Rows:
    """With no table to consult, each column's type is inferred from its values in the file."""
    documents = list(map(_members, objects))
    starts: dict[str, set[bytes]] = {}
    for document in documents:
        for name, value in document.items():
            starts.setdefault(name, set()).add(bytes(value)[:1])
    columns = tuple(Column(name, _type_of(found - {b"n"})) for name, found in starts.items() if name)

    def cell(column: Column, value: msgspec.Raw | None) -> bytes | None:
        if value is None or column.type_oid == type_oids.JSON:
            return None if value is None else member_json(value)
        text = member_text(value, column.name)
        return text and text[:1] if column.type_oid == type_oids.BOOL else text

    try:
        return Rows(
            columns, [[cell(column, row.get(column.name)) for column in columns] for row in documents]
        )
    except Unroutable as error:
        raise ConfigError(f"{path}: {error.detail}") from None


def _type_of(starts: set[bytes]) -> int:
    if not starts or b'"' in starts:
        return type_oids.TEXT
    if starts <= {b"t", b"f"}:
        return type_oids.BOOL
    return type_oids.JSON if starts & {b"{", b"[", b"t", b"f"} else type_oids.NUMERIC


def as_stored(conn: Connection, table: Table, objects: Sequence[bytes], path: Path) -> Rows:
    """Postgres converts each member to its column's type, so the bytes are those of an inserted row."""
    known = [*table.types, *table.generated]
    names = dict.fromkeys(name for row in objects for name in _members(row))
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(
            *(f"{path}: {table.name} has no column {name!r}; {suggestion(name, known)}" for name in unknown)
        )
    rows = literal(f"[{b','.join(objects).decode()}]")
    return _select(conn, table, f"json_populate_recordset(NULL::{table.name}, {rows})", str(path))


def from_table(conn: Connection, ordered: Ordered, where: str | None, limit: int) -> Rows:
    """The newest rows, oldest first. Without an order column, any rows."""
    table, order_by = ordered
    order = f"ORDER BY {order_by} DESC" if order_by else ""
    source = f"{table.name} WHERE ({where or 'true'}\n) {order} LIMIT {limit}"
    columns, rows = _select(conn, table, source, "--where" if where else table.name)
    return Rows(columns, rows[::-1] if order_by else rows)


def _select(conn: Connection, table: Table, source: str, origin: str) -> Rows:
    query = f"SELECT {', '.join(map(quoted, table.types))} FROM {source}"
    conn.read_only = True
    try:
        with conn.transaction():  # `pages` runs a single statement, so --where cannot end this transaction
            return Rows(table.columns, [row for page in pages(conn, query) for row in page])
    except psycopg.errors.InsufficientPrivilege:
        raise
    except (psycopg.DataError, psycopg.ProgrammingError, psycopg.IntegrityError, psycopg.InternalError) as e:
        raise ConfigError(f"{origin}: {describe(e)}") from None
