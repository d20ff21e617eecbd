"""Reading an outbox table so that each row has exactly the bytes that the stream would carry."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import NamedTuple, Self

import psycopg
from psycopg import sql

from relayd.errors import ConfigError, Reason, Transient
from relayd.mapping.row import Row
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection, connect, describe
from relayd.settings.model import PostgresSettings
from relayd.settings.outboxes import OutboxSettings
from relayd.text import suggestion

# The comment on `seq` in the table that set-up makes. Unlike slot state, it is there if a DBA ran the SQL.
ORDER_COMMENT = "relayd: the order of insertion"

_PAGE_BYTES = 4 << 20


def connect_for_reading(settings: PostgresSettings) -> Connection:
    """A connection that may keep a snapshot for as long as a large table takes."""
    conn = connect(settings)
    limits = {"idle_in_transaction_session_timeout": "0", "synchronize_seqscans": "off", "jit": "off"}
    conn.configure(limits | ({"transaction_timeout": "0"} if conn.info.server_version >= 170000 else {}))
    return conn


@contextmanager
def read_snapshot(settings: PostgresSettings) -> Iterator[Connection]:
    """A new connection, in a REPEATABLE READ transaction whose snapshot is already taken."""
    with connect_for_reading(settings) as conn, conn.transaction():
        conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT")
        yield conn


def pages(
    conn: Connection, query: str, *, binary: bool = False, page_rows: int = 2048
) -> Iterator[list[Row]]:
    """The result's undecoded rows, a few megabytes at a time. Stopping early closes the connection."""
    if conn.is_sql_ascii:  # as for the stream: its bytes need not be valid UTF-8
        conn.execute("SET client_encoding = 'SQL_ASCII'")
    page: list[Row] = []
    size = 0
    with closing(conn.raw_chunks(query, binary=binary)) as chunks:
        for rows in chunks:
            page += rows
            size += sum(map(len, filter(None, chain.from_iterable(rows))))
            if len(page) >= page_rows or size >= _PAGE_BYTES:
                yield page
                page, size = [], 0
    if conn.is_sql_ascii:
        conn.execute("SET client_encoding = 'UTF8'")
    if page:
        yield page


def lock(conn: Connection, table: Table) -> None:
    """Lock out rewrites, and raise if there was one since the snapshot: the table would look empty."""
    conn.execute(f"LOCK TABLE {table.name} IN ACCESS SHARE MODE")
    query = "SELECT FROM pg_class WHERE oid = ANY (%s::oid[]) AND relfilenode <> pg_relation_filenode(oid)"
    if conn.execute(query, [[table.oid, *table.descendants]]).rowcount:
        raise Transient(Reason.POSTGRES, f"Table {table.name} was rewritten just now. Try again.")


def quoted(name: str) -> str:
    return sql.Identifier(name).as_string()


def literal(value: object) -> str:
    return sql.Literal(value).as_string()


def condition(conn: Connection, table: Table, text: str, origin: str) -> str:
    """Validate an operator's SQL as one condition on this table, and return it in parentheses."""
    wrapped = f"({text.strip().rstrip(';')}\n)"
    try:
        with conn.transaction():
            list(pages(conn, f"SELECT {wrapped} IS TRUE FROM {table.name} WHERE {wrapped} LIMIT 0"))
    except psycopg.errors.InsufficientPrivilege:
        raise
    except (psycopg.ProgrammingError, psycopg.DataError) as error:
        raise ConfigError(
            f"{origin}: {describe(error)}. It needs an SQL condition on the columns of {table.name}."
        ) from None
    return wrapped


def require_column(table: Table, name: str, origin: str) -> str:
    known = [*table.types, *table.generated]
    if name not in known:
        raise ConfigError(f"{origin}: {table.name} has no column {name!r}; {suggestion(name, known)}")
    return quoted(name)


class Ordered(NamedTuple):
    """An outbox table, and the column that approximates commit order, which no table stores."""

    table: Table
    column: str | None  # quoted

    @classmethod
    def of(cls, conn: Connection, name: str, outbox: OutboxSettings, table: Table, *, needed: bool) -> Self:
        where = f"outboxes.{name}.order_by"
        if outbox.order_by is not None:
            return cls(table, require_column(table, outbox.order_by, where))
        commented = conn.execute(
            "SELECT attname::text FROM pg_attribute WHERE attrelid = %s AND col_description(attrelid, attnum) = %s",
            [table.oid, ORDER_COMMENT],
        ).fetchone()
        if needed and not commented:
            raise ConfigError(
                f"{where}: is needed to send rows from {table.name}, since a table does not record the order "
                "of its commits. Name a column that rises with each event of a key, such as a sequence number."
            )
        return cls(table, quoted(commented[0]) if commented else None)

    def select(self, *extras: str, join: str = "", where: Sequence[str] = ()) -> str:
        """The stream's columns and then `extras`. Rows that tie keep their physical order."""
        name = self.table.name
        columns = [*map(quoted, self.table.types), *extras]
        query = f"SELECT {', '.join(columns)} FROM {name} {join} WHERE {' AND '.join(where) or 'true'}"
        return f"{query} ORDER BY {name}.{self.column}, {name}.ctid" if self.column else query


def identity_columns(conn: Connection, table: Table, outbox: OutboxSettings) -> list[str]:
    """What tells one row from another: the primary key or a unique index, or else the whole row."""
    return unique_columns(conn, table, outbox) or [
        name for name in table.types if name not in _updated(outbox)
    ]


def _updated(outbox: OutboxSettings) -> Collection[str]:
    return outbox.new_rows if isinstance(outbox.new_rows, dict) else ()


def unique_columns(conn: Connection, table: Table, outbox: OutboxSettings) -> list[str]:
    """Those of the primary key or a unique index, without the columns of `new_rows`, which are updated."""
    carried = set(table.types)
    for (names,) in conn.execute(
        """SELECT array_agg(attname::text ORDER BY attnum) FROM pg_index
           JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
           WHERE indrelid = %s AND indisunique AND indpred IS NULL AND indexprs IS NULL
           GROUP BY indexrelid, indisprimary HAVING bool_and(attnotnull) ORDER BY indisprimary DESC, indexrelid""",
        [table.oid],
    ):
        if (kept := [name for name in names if name not in _updated(outbox)]) and set(kept) <= carried:
            return kept
    return []
