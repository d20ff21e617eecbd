"""One test's database, its outbox table and its replication slot."""

import contextlib
import uuid
from dataclasses import dataclass

import psycopg
from psycopg.rows import namedtuple_row
from psycopg.sql import SQL, Identifier

from dev.processes import HOST, wait_until

OUTBOX_COLUMNS = """
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregatetype text, aggregateid text, type text, payload text, headers jsonb,
    seq bigint GENERATED ALWAYS AS IDENTITY
"""


@dataclass
class Database:
    """`name` is unique, and is also the slot's name and the default aggregate type."""

    postgres: object
    name: str

    @property
    def slot(self):
        return self.name

    @property
    def topic(self):
        """Where the default route sends the events of `emit`."""
        return f"outbox.event.{self.name}"

    @property
    def dsn(self):
        return self.postgres.dsn(self.name)

    def dsn_through(self, proxy):
        hosts = ",".join(f"{HOST}:{port}" for port in proxy.ports)
        return f"postgresql://postgres@{hosts}/{self.name}"

    def create(self, options=""):
        self.postgres.sql(f"CREATE DATABASE {self.name} {options}")
        return self

    def drop_slots(self, pattern="%"):
        """Drop this database's slots, throwing out whoever holds them."""

        def gone():
            chosen = "FROM pg_replication_slots WHERE database = %s AND slot_name LIKE %s"
            drop = (
                f"SELECT pg_terminate_backend(active_pid, 5000), pg_drop_replication_slot(slot_name) {chosen}"
            )
            with contextlib.suppress(psycopg.errors.ObjectInUse, psycopg.errors.UndefinedObject):
                self.postgres.sql(drop, [self.name, pattern])
                return True

        wait_until(gone, "the slots to be dropped")

    def recreate_slot(self):
        self.drop_slots()
        self.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.slot])

    def advance_slot(self):
        wait_until(lambda: not self.slot_state().active, "the slot to be free")
        self.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [self.slot])

    @property
    def cursor_topic(self):
        return self.value(
            "SELECT 'relayd.cursor.' || slot || '.' || coalesce(cursor_id, relay_id) FROM relayd.slots"
        )

    def bookmark_slot(self):
        """Returns a function that puts the slot back where it is now, as a crash of Postgres can."""
        copy = "SELECT pg_copy_logical_replication_slot(%s, %s)"
        self.sql(copy, [self.slot, f"{self.slot}_bookmark"])

        def rewind():
            self.drop_slots(self.slot)
            self.sql(copy, [f"{self.slot}_bookmark", self.slot])

        return rewind

    def drop(self):
        self.drop_slots()
        self.postgres.sql(f"DROP DATABASE {self.name} WITH (FORCE)")

    def connect(self, **options):
        """In autocommit mode, unless told otherwise."""
        return self.postgres.connect(self.name, **options)

    def sql(self, query, params=None):
        return self.postgres.sql(query, params, self.name)

    def value(self, query, params=None):
        ((value,),) = self.sql(query, params)
        return value

    def create_outbox(self, table="outbox"):
        """The default columns, with a payload of type text so that its bytes are kept."""
        self.sql(f"CREATE TABLE {table} ({OUTBOX_COLUMNS})")

    def emit(self, key="key", payload="{}", *, table="outbox", connection=None, **columns):
        """Insert one event and return its id."""
        row = {
            "id": str(uuid.uuid4()),
            "aggregatetype": self.name,
            "aggregateid": key,
            "type": "Happened",
            "payload": payload,
        } | columns
        insert = SQL("INSERT INTO {} ({}) VALUES ({})").format(
            SQL(table), SQL(", ").join(map(Identifier, row)), SQL(", ").join([SQL("%s")] * len(row))
        )
        (connection.execute if connection else self.sql)(insert, list(row.values()))
        return row["id"]

    def emit_many(self, count, *, size=20, keys=10):
        """Insert events in one transaction. Each payload is its number, from 1, padded with spaces."""
        self.sql(
            "INSERT INTO outbox (aggregatetype, aggregateid, type, payload) "
            "SELECT %s, 'key-' || n %% %s, 'Happened', rpad(n::text, %s) FROM generate_series(1, %s) n",
            [self.name, keys, size, count],
        )

    def wal_position(self):
        """The end of the flushed WAL, which lies past every commit so far."""
        return int(self.value("SELECT pg_current_wal_flush_lsn() - '0/0'"))

    def slot_state(self):
        """The slot's row of pg_replication_slots, or None."""
        with self.connect(row_factory=namedtuple_row) as connection:
            query = "SELECT *, confirmed_flush_lsn - '0/0' AS confirmed FROM pg_replication_slots"
            return connection.execute(f"{query} WHERE slot_name = %s", [self.slot]).fetchone()

    def confirmed(self):
        return int(self.slot_state().confirmed)

    def wait_confirmed(self, position=None, timeout=90):
        """Wait until the slot has passed `position`; by default, everything committed so far."""
        position = position or self.wal_position()
        wait_until(lambda: self.confirmed() >= position, "the slot to be confirmed", timeout, 0.1)
