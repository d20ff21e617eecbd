"""Runs SQL on whichever kind of connection the application has, in the application's transaction.

An operation is a generator that yields statements and is sent their rows, so that it is written once for
sync and async callers. SQLAlchemy and Django are never imported first: whoever holds one of their
connections has loaded them already.
"""

import re
import sys
from collections.abc import Callable, Generator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, proxy

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from relayd._client.errors import NotInTransaction, UsageError

T = TypeVar("T")


@dataclass(slots=True)
class Statement:
    """SQL with %(name)s placeholders. Values are all text, the one type that every driver passes alike."""

    sql: str
    values: Mapping[str, str | None]
    returns_rows: bool = False


Rows: TypeAlias = Sequence[Sequence[Any]]
Steps: TypeAlias = Generator[Statement, Rows, T]
# What operations have learnt from the catalog, kept for as long as the connection lives.
Memo: TypeAlias = MutableMapping[Any, Any]
Operation: TypeAlias = Callable[[Memo], Steps[T]]

_memos: WeakKeyDictionary[Any, Memo] = WeakKeyDictionary()


def is_a(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def is_django(conn: object) -> bool:
    return is_a(conn, "django.db.backends.base.base", "BaseDatabaseWrapper") or is_a(
        conn, "django.utils.connection", "ConnectionProxy"
    )


def run(conn: Any, operation: Operation[T], *, in_transaction: bool = True) -> T:
    execute: Callable[[Statement], Rows]
    if isinstance(conn, psycopg.Connection):
        if _pipeline_hides_status(conn):
            with conn.pipeline():
                pass
        alone, memo = _commits_alone(conn), _memo_of(conn)
        execute = partial(_on_psycopg, conn, memo)
        fix = "`with conn.transaction():`"
    elif is_a(conn, "sqlalchemy.orm", "Session", "scoped_session"):
        return run(conn.connection(), operation, in_transaction=in_transaction)
    elif is_a(conn, "sqlalchemy.engine", "Connection"):
        _need_postgres(conn.dialect.name)
        alone, execute = conn.connection.dbapi_connection.autocommit, partial(_on_sqlalchemy, conn)
        memo = conn.info.setdefault("relayd", {})
        fix = "a transaction, on a connection whose isolation level is not AUTOCOMMIT"
    elif is_django(conn):
        _need_postgres(conn.vendor)
        alone, memo, execute = conn.get_autocommit(), _memo_of(conn.connection), partial(_on_django, conn)
        fix = f"`with transaction.atomic(using={conn.alias!r}):`"
    else:
        raise UsageError(
            f"Got {_kind(conn)}; needed a psycopg Connection, a SQLAlchemy Session or Connection, or a"
            " Django connection. For an async connection, await the function whose name ends in _async."
        )
    if alone and in_transaction:
        raise _not_in_transaction(fix)
    steps = operation(memo)
    try:
        statement = next(steps)
        while True:
            statement = steps.send(execute(statement))
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    except Exception:
        memo.clear()  # A migration may be the cause.
        raise


async def run_async(conn: Any, operation: Operation[T], *, in_transaction: bool = True) -> T:
    if is_a(conn, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        conn = conn()
    if is_a(conn, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection"):
        result: T = await conn.run_sync(run, operation, in_transaction=in_transaction)
        return result
    if not isinstance(conn, psycopg.AsyncConnection):
        raise UsageError(
            f"Got {_kind(conn)}; needed a psycopg AsyncConnection, or a SQLAlchemy AsyncSession or"
            " AsyncConnection. Otherwise call the function without _async; Django has no async transactions,"
            " so there put the whole atomic block in sync_to_async."
        )
    if _pipeline_hides_status(conn):
        async with conn.pipeline():
            pass
    if in_transaction and _commits_alone(conn):
        raise _not_in_transaction("`async with conn.transaction():`")
    memo = _memo_of(conn)
    steps = operation(memo)
    try:
        statement = next(steps)
        while True:
            async with _cursor(conn, psycopg.AsyncRawCursor, psycopg.AsyncCursor) as cursor:
                await cursor.execute(statement.sql, statement.values)
                rows = await cursor.fetchall() if statement.returns_rows else ()
            statement = steps.send(rows)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    except Exception:
        memo.clear()
        raise


def _memo_of(conn: object) -> Memo:
    try:
        return _memos.setdefault(conn, {})
    except TypeError:  # Django on psycopg2, whose connections cannot be weakly referenced.
        return {}


def _pipeline_hides_status(conn: psycopg.BaseConnection[Any]) -> bool:
    """libpq's transaction status is stale until the pipeline syncs. Entering it again forces a sync."""
    return conn.autocommit and bool(conn.pgconn.pipeline_status)


def _commits_alone(conn: psycopg.BaseConnection[Any]) -> bool:
    return conn.autocommit and conn.pgconn.transaction_status == TransactionStatus.IDLE


def _cursor(conn: Any, raw: type[Any], ordinary: type[Any]) -> Any:
    """The application's kind of cursor, which may be instrumented, unless that takes only $1 placeholders."""
    factory = ordinary if issubclass(conn.cursor_factory, raw) else conn.cursor_factory
    return factory(conn, row_factory=tuple_row)


def _on_psycopg(conn: psycopg.Connection[Any], memo: Memo, statement: Statement) -> Rows:
    if statement.returns_rows or conn.pgconn.pipeline_status:
        return _on_cursor(_cursor(conn, psycopg.RawCursor, psycopg.Cursor), statement)
    # A reused cursor keeps its adapters, which saves about as much time as emit's checks take. It gets a
    # proxy so that the memo does not keep the connection alive.
    if (cursor := memo.get(psycopg.Cursor)) is None:
        cursor = memo[psycopg.Cursor] = _cursor(proxy(conn), psycopg.RawCursor, psycopg.Cursor)
    cursor.execute(statement.sql, statement.values)
    return ()


def _on_django(conn: Any, statement: Statement) -> Rows:
    return _on_cursor(conn.cursor(), statement)


def _on_cursor(cursor: Any, statement: Statement) -> Rows:
    with cursor:
        cursor.execute(statement.sql, statement.values)
        return cursor.fetchall() if statement.returns_rows else ()


def _on_sqlalchemy(conn: Any, statement: Statement) -> Rows:
    with conn.execute(_sqlalchemy_text(statement.sql), statement.values) as result:
        return result.all() if statement.returns_rows else ()


@lru_cache(maxsize=256)
def _sqlalchemy_text(sql: str) -> Any:
    from sqlalchemy import text

    return text(re.sub(r"%%|%\((\w+)\)s", lambda m: f":{m[1]}" if m[1] else "%", sql.replace(":", r"\:")))


def _need_postgres(vendor: str) -> None:
    if vendor != "postgresql":
        raise UsageError(f"The connection is to {vendor}; relayd needs PostgreSQL.")


def _not_in_transaction(fix: str) -> NotInTransaction:
    return NotInTransaction(
        "The connection is in autocommit with no transaction open, so this write would not be atomic with"
        f" your change. Put both inside {fix}."
    )


def _kind(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
