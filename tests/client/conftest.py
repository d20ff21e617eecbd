"""Every kind of connection that the libraries take, behind one synchronous interface."""

import asyncio
from contextlib import ExitStack, contextmanager

import django
import psycopg
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connections, transaction
from django.db.utils import ConnectionHandler
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.client.support import sqlalchemy_url


class Client:
    """`call(outbox, "emit", ...)` uses the sync or the async form, whichever suits the connection."""

    def __init__(self, conn, begin, runner=None):
        self.conn, self._begin, self._runner = conn, begin, runner

    def call(self, owner, function, *arguments, **options):
        if self._runner:
            return self._runner.run(getattr(owner, f"{function}_async")(self.conn, *arguments, **options))
        return getattr(owner, function)(self.conn, *arguments, **options)

    @contextmanager
    def transaction(self):
        with ExitStack() as stack:
            block = self._begin()
            if self._runner:
                self._runner.run(block.__aenter__())
                stack.push(lambda *error: self._runner.run(block.__aexit__(*error)))
            else:
                stack.enter_context(block)
            yield


@pytest.fixture
def django_connection(database):
    if not settings.configured:
        settings.configure()
        django.setup()
    options = conninfo_to_dict(database.dsn)
    described = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    connections["default"] = ConnectionHandler({"default": described})["default"]
    yield django.db.connection
    connections["default"].close()
    del connections["default"]


@pytest.fixture(
    params=["psycopg", "psycopg-async", "session", "sqlalchemy-core", "session-async", "asyncpg", "django"]
)
def connect(request, database):
    """`connect(autocommit=False)` gives a Client of each kind in turn."""
    kind = request.param
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())

        def make(autocommit=False):
            level = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
            if kind == "psycopg":
                # The application's choice of rows and cursors must not matter.
                conn = database.connect(row_factory=dict_row, cursor_factory=psycopg.RawCursor)
                return Client(stack.enter_context(conn), conn.transaction)
            if kind == "psycopg-async":
                conn = runner.run(psycopg.AsyncConnection.connect(database.dsn, autocommit=autocommit))
                stack.callback(lambda: runner.run(conn.close()))
                return Client(conn, conn.transaction, runner)
            if kind == "django":
                return Client(request.getfixturevalue("django_connection"), transaction.atomic)
            if kind in ("session", "sqlalchemy-core"):
                engine = sqlalchemy.create_engine(sqlalchemy_url(database), **level)
                stack.callback(engine.dispose)
                conn = stack.enter_context(Session(engine) if kind == "session" else engine.connect())
                return Client(conn, conn.begin)
            driver = "asyncpg" if kind == "asyncpg" else "psycopg"
            engine = create_async_engine(sqlalchemy_url(database, driver), **level)
            conn = AsyncSession(engine)
            stack.callback(lambda: (runner.run(conn.close()), runner.run(engine.dispose())))
            return Client(conn, conn.begin, runner)

        yield make


@pytest.fixture
def conn(database):
    with database.connect(autocommit=False) as conn:
        yield conn
        conn.rollback()


@pytest.fixture
def spans(monkeypatch):
    """Makes tracing real for one test, and gives the exporter."""
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter
