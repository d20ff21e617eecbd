"""Connections to Postgres, and what their errors mean."""

import os
import re
from collections.abc import Generator
from functools import cached_property
from typing import Any

import psycopg
from psycopg import generators, pq, sql
from psycopg.abc import RV, PQGen
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import TupleRow

from relayd.errors import Fault, NeedsOperator, Reason, Transient
from relayd.mapping import type_oids
from relayd.settings.model import PostgresSettings

# Each applies unless the DSN or libpq's own variable says otherwise.
_DEFAULTS = {
    "connect_timeout": ("PGCONNECT_TIMEOUT", "3"),
    "target_session_attrs": ("PGTARGETSESSIONATTRS", "read-write"),
    "keepalives_idle": ("", "10"),
    "keepalives_interval": ("", "5"),
    "keepalives_count": ("", "3"),
}

# Set after connecting, since a pooler may refuse start-up options. Role and database defaults must not change
# the bytes of a value, hide a row or a warning, or make a write less durable.
_SESSION = {
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "client_min_messages": "warning",
    "row_security": "off",
    "synchronous_commit": "on",
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    "idle_session_timeout": "0",
}

# libpq gives no SQLSTATE for a refused connection. Translated messages do not match, and are retried.
_REFUSALS = {
    r"authentication failed|no password supplied": "Check the user in postgres.dsn, and postgres.password.",
    r"pg_hba\.conf": "Let this host, user and database in through pg_hba.conf.",
    r"certificate": "Check sslmode, sslrootcert and the host name in postgres.dsn.",
    r"does not support SSL": "Turn on ssl in Postgres, or lower sslmode in postgres.dsn.",
    r"(role|database) \S+ does not exist": "Check the user and the database in postgres.dsn.",
    r"to start (WAL ?sender|walsender)": "Have a DBA run `ALTER ROLE {role} REPLICATION;` "
    "(on RDS: `GRANT rds_replication TO {role};`).",
    r"permission denied for database": "Have a DBA run `GRANT CONNECT ON DATABASE {database} TO {role};`.",
}
_FULL = r"too many|slots are reserved"
_CHUNK_ROWS = 64


class ServerFull(Transient):
    """Postgres is up, and has no room for another connection."""


class Connection(psycopg.Connection[TupleRow]):
    """Gives up on a server that is connected but silent, which TCP alone does not notice behind a proxy."""

    answer_timeout: float | None = None

    def __exit__(self, *_: object) -> None:
        """Only closes. psycopg would first commit or roll back, which can wait on the server."""
        self.close()

    def wait(self, gen: PQGen[RV], interval: float = 0.1, timeout: float | None = None) -> RV:
        try:
            return super().wait(gen, interval, timeout or self.answer_timeout)
        except psycopg.errors._WaitTimeout:
            self.close()
            raise Transient(
                Reason.POSTGRES_STALLED, f"Postgres gave no answer in {self.answer_timeout:g} s."
            ) from None

    def one(self, query: Any, params: Any = None) -> TupleRow:
        """The row of a query that always has one."""
        row = self.execute(query, params).fetchone()
        assert row is not None
        return row

    def scalar(self, query: Any, params: Any = None) -> Any:
        return self.one(query, params)[0]

    def raw_chunks(self, query: str, *, binary: bool) -> Generator[list[TupleRow], None, None]:
        """Run one statement, and yield its rows undecoded as they arrive. Stopping early closes the connection."""
        pgconn, loader, error = self.pgconn, Transformer(), None
        try:
            pgconn.send_query_params(query.encode(), None, result_format=pq.Format(binary))
            pgconn.set_chunked_rows_mode(_CHUNK_ROWS)
            self.wait(generators.send(pgconn))
            while (result := self.wait(generators.fetch(pgconn))) is not None:
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    error = error or error_of(result)
                elif result.ntuples:
                    loader.set_pgresult(result, set_loaders=False)
                    # The binary bytea loader copies a value's bytes unchanged.
                    loader.set_loader_types([type_oids.BYTEA] * result.nfields, pq.Format.BINARY)
                    yield loader.load_rows(0, result.ntuples, tuple)
        except BaseException:
            self.close()
            raise
        if error:
            raise error

    @property
    def is_sql_ascii(self) -> bool:
        """Whether the database accepts text that is not valid UTF-8."""
        return self.info.parameter_status("server_encoding") == "SQL_ASCII"

    @cached_property
    def system_id(self) -> str | None:
        """The cluster's system identifier, unless a hosted service withholds it."""
        try:
            with self.transaction():
                return str(self.scalar("SELECT system_identifier::text FROM pg_control_system()"))
        except (psycopg.ProgrammingError, psycopg.NotSupportedError):
            return None

    @cached_property
    def instance(self) -> str:
        """Identifies this database on this running server. A copy or a restart has another value."""
        query = """SELECT extract(epoch FROM pg_postmaster_start_time()) || '/' || oid
                   FROM pg_database WHERE datname = current_database()"""
        return str(self.scalar(query))

    def configure(self, settings: dict[str, str]) -> None:
        self.execute(
            "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS s(name, value)",
            [list(settings), list(settings.values())],
        )


def connect(
    settings: PostgresSettings, *, replication: bool = False, answer_timeout: float | None = None
) -> Connection:
    """An autocommit connection to the primary. `answer_timeout` limits the wait for each statement."""
    params: dict[str, Any] = conninfo_to_dict(settings.dsn.get_secret_value())
    for name, (variable, value) in _DEFAULTS.items():
        if variable not in os.environ:
            params.setdefault(name, value)
    if settings.password is not None:
        params["password"] = settings.password.get_secret_value()
    params |= {"client_encoding": "UTF8", "application_name": "relayd"}
    if replication:  # such a connection speaks only the simple query protocol
        params |= {"replication": "database", "application_name": stream_name(settings.slot)}
        params |= {"cursor_factory": psycopg.ClientCursor, "prepare_threshold": None}
    try:
        conn = Connection.connect(autocommit=True, **params)
    except psycopg.Error as error:
        found = " ".join(str(error).split())
        for pattern, fix in _REFUSALS.items():
            if re.search(pattern, found):
                fix = fix.format(role=_quoted(params, "user"), database=_quoted(params, "dbname"))
                raise NeedsOperator(
                    Reason.POSTGRES_REFUSED, f"Postgres refused relayd: {found}. {fix}"
                ) from None
        fault = ServerFull if re.search(_FULL, found) else Transient
        raise fault(Reason.POSTGRES, f"Cannot reach Postgres at postgres.dsn: {found}") from None
    conn.answer_timeout = settings.sender_timeout
    conn.configure(_SESSION)
    conn.answer_timeout = answer_timeout
    return conn


def _quoted(params: dict[str, Any], keyword: str) -> str:
    name = params.get(keyword, "NAME")
    return name if re.fullmatch(r"[a-z_][a-z0-9_]*|NAME", name) else sql.Identifier(name).as_string()


def stream_name(slot: str) -> str:
    """The replication connection's application_name, which Postgres cuts at 63 bytes."""
    return f"relayd:{slot}"[:63]


def error_of(result: pq.abc.PGresult) -> psycopg.Error:
    return psycopg.errors.error_from_result(result, "utf-8")


def describe(error: psycopg.Error) -> str:
    """The error's first line only: its detail and context can quote a row."""
    return error.diag.message_primary or " ".join(str(error).split())


def classify(error: psycopg.Error) -> Fault:
    """Connection errors, shutdowns, conflicts and busy objects are transient. The rest need an operator."""
    state = error.sqlstate
    if state is None or state.startswith(("08", "25", "40", "57", "53300", "55006", "55P03")):
        return Transient(Reason.POSTGRES, f"Postgres: {describe(error)}")
    hint = f" {error.diag.message_hint}" if error.diag.message_hint else " Run `relayd check` to see the fix."
    return NeedsOperator(Reason.POSTGRES_ERROR, f"Postgres reported {state}: {describe(error)}.{hint}")
