"""Transactions for the consume loops, which must know that a commit really happened.

Leaving one of these blocks without an exception means that its work is committed.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from relayd._client.connections import Memo, Statement, Steps, is_a, is_django, run, run_async
from relayd._client.errors import UsageError


class Unusable(UsageError):
    """What the loop was given can never work, so it is not retried."""


class Database:
    """A DSN, a connection or session, or a function that returns a context manager yielding one."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, str):
            try:
                conninfo_to_dict(source)
            except psycopg.ProgrammingError:  # its text would quote the password
                raise Unusable(
                    "database is not a DSN such as postgresql://user@host/name. For a SQLAlchemy URL, pass"
                    " engine.connect or a sessionmaker."
                ) from None
        self._source = source
        self._own: Any = None

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        finished = False
        with ExitStack() as stack:
            if isinstance(self._source, str):
                if self._own is None or self._own.closed:
                    self._own = psycopg.connect(self._source)
                conn = self._own
            else:
                conn = stack.enter_context(self._source()) if callable(self._source) else self._source
            with _begin(conn, asynchronous=False):
                yield conn
                run(conn, _check_not_aborted)
                finished = True
        _need(finished)

    @asynccontextmanager
    async def transaction_async(self) -> AsyncIterator[Any]:
        finished = False
        async with AsyncExitStack() as stack:
            if isinstance(self._source, str):
                if self._own is None or self._own.closed:
                    self._own = await psycopg.AsyncConnection.connect(self._source)
                conn = self._own
            else:
                source = self._source
                conn = await stack.enter_async_context(source()) if callable(source) else source
            async with _begin(conn, asynchronous=True):
                yield conn
                await run_async(conn, _check_not_aborted)
                finished = True
        _need(finished)

    def close(self) -> None:
        if self._own is not None:
            self._own.pgconn.finish()


def _check_not_aborted(memo: Memo) -> Steps[None]:
    """Fails if the handler swallowed a database error, after which COMMIT would quietly roll back."""
    yield Statement("SELECT 1", {})


def _need(finished: bool) -> None:
    if not finished:
        raise UsageError("The handler rolled the transaction back. To pass over a record, return instead.")


def _begin(conn: Any, *, asynchronous: bool) -> Any:
    sqlalchemy = (
        is_a(conn, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection")
        if asynchronous
        else is_a(conn, "sqlalchemy.orm", "Session") or is_a(conn, "sqlalchemy.engine", "Connection")
    )
    if sqlalchemy:
        already_open, begin = conn.in_transaction(), conn.begin
    elif isinstance(conn, psycopg.AsyncConnection if asynchronous else psycopg.Connection):
        if conn.closed:
            raise Unusable("The connection is closed. Give the loop a DSN or a pool, and it will reconnect.")
        already_open, begin = conn.pgconn.transaction_status != TransactionStatus.IDLE, conn.transaction
    elif is_django(conn) and not asynchronous:
        from django.db import transaction  # type: ignore[import-untyped]

        if conn.errors_occurred and not conn.in_atomic_block:
            conn.close_if_unusable_or_obsolete()
        already_open, begin = not conn.get_autocommit(), lambda: transaction.atomic(conn.alias)
    else:
        raise Unusable(
            f"database gave {type(conn).__name__}; needed a DSN, {'an async' if asynchronous else 'a sync'}"
            " connection or session, or a function such as pool.connection, engine.connect or a sessionmaker."
        )
    if already_open:
        raise Unusable(
            "The connection is already in a transaction, so the loop could not commit each record. Commit"
            " first; with SQLAlchemy pass engine.connect or the sessionmaker itself, not their begin."
        )
    return begin()
