import dataclasses
import enum
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from opentelemetry import trace
from pydantic import BaseModel

from relayd import outbox
from relayd._client.contract import LOCKS_PER_CALL, LOCKS_PER_TRANSACTION
from relayd.admin import emit_function
from relayd.errors import ConfigError
from relayd.outbox import TOMBSTONE, Event, InvalidEvent, NotInTransaction, UsageError, emit, emit_many
from tests.client.support import Abort, create_outbox, wait_until_blocked


class Line(BaseModel):
    price: Decimal
    weight: float = 1.5


@dataclasses.dataclass
class Stamp:
    at: datetime


class Kind(str, enum.Enum):  # noqa: UP042
    PAID = "OrderPaid"


def install_function(database, table="outbox"):
    query = "SELECT attname, atttypid FROM pg_attribute WHERE attrelid = %s::regclass"
    for statement in emit_function.for_table(
        "slot", "public", table, dict(database.sql(query, [table]))
    ).values():
        database.sql(statement)


def held_locks(conn):
    query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    return conn.execute(query).fetchone()[0]


def test_every_connection_writes_in_the_callers_transaction(database, connect):
    table = '"Odd :name %s"'
    create_outbox(database, table=table)
    client = connect()
    with client.transaction():
        ids = [client.call(outbox, "emit", "Order", 7, Kind.PAID, {"é": "%s :x"}, {"a": "'"}, table=table)]
        ids += client.call(outbox, "emit_many", (Event("Order", n, "T", [n]) for n in (9, 8)), table=table)
        client.call(outbox, "emit", "Order", 1, "T", {}, messages="p")
        client.call(outbox, "emit_many", [Event("Order", 1, "T", b"x")] * 2, messages="p")
        assert database.value(f"SELECT count(*) FROM {table}") == 0
    with suppress(Abort), client.transaction():
        client.call(outbox, "emit", "Order", 7, "Undone", {}, table=table)
        raise Abort
    assert database.sql(f"SELECT id, aggregateid, type, payload, headers FROM {table} ORDER BY seq") == [
        (ids[0], "7", "OrderPaid", {"é": "%s :x"}, {"a": "'"}),
        (ids[1], "9", "T", [9], None),
        (ids[2], "8", "T", [8], None),
    ]


def test_every_connection_is_refused_outside_a_transaction(database, connect):
    create_outbox(database)
    with pytest.raises(NotInTransaction):
        connect(autocommit=True).call(outbox, "emit", "Order", 1, "T", {})
    assert database.value("SELECT count(*) FROM outbox") == 0


def test_a_pipeline_is_not_mistaken_for_a_transaction(database):
    create_outbox(database)
    with database.connect() as conn, conn.pipeline():
        conn.execute("SELECT 1")
        with pytest.raises(NotInTransaction):
            emit(conn, "Order", 1, "Alone", {})
        with conn.transaction():
            emit(conn, "Order", 1, "Inside", {})
    assert database.sql("SELECT type FROM outbox") == [("Inside",)]


def test_a_dropped_connection_is_not_kept_alive_with_its_locks(database):
    create_outbox(database)
    conn = database.connect(autocommit=False)
    emit(conn, "Order", 1, "T", {})
    with pytest.warns(ResourceWarning):
        del conn
    with database.connect(autocommit=False, options="-c lock_timeout=30s") as other:
        kept = emit(other, "Order", 1, "T", {})
    assert database.sql("SELECT id FROM outbox") == [(kept,)]


def test_bad_input_is_refused_and_leaves_the_transaction_usable(database, conn):
    create_outbox(database)
    circular, deep = [], []
    circular.append(circular)
    for _ in range(100_000):
        deep = [deep]
    good = Event("Order", 1, "T", {})
    refusals = [
        ({"aggregate_type": None}, "aggregate_type is None"),
        ({"aggregate_id": None}, "aggregate_id is None"),
        ({"aggregate_id": True}, "of type bool"),
        ({"aggregate_id": ""}, "is empty"),
        ({"aggregate_id": "x" * 255 + " "}, "holds 255 characters; the event has 256"),
        ({"type": "a\0"}, "NUL"),
        ({"type": "\ud800"}, "surrogate"),
        ({"payload": None}, "TOMBSTONE"),
        ({"payload": {"secret": object()}}, "of type object"),
        ({"payload": {"secret": b"x"}}, "of type bytes"),
        ({"payload": {("secret",): 1}}, "key"),
        ({"payload": [float("nan")]}, "NaN"),
        ({"payload": Line(price=1, weight=float("inf"))}, "infinity"),
        ({"payload": circular}, "itself"),
        ({"payload": deep}, "too deeply"),
        ({"payload": "secret\ud800"}, "surrogate"),
        ({"payload": "secret\0"}, "cannot hold a NUL"),
        ({"payload": b'"secret\\u0000"'}, "cannot hold a NUL"),
        ({"payload": b"secret\xff"}, "not JSON"),
        ({"payload": b"NaN"}, "not JSON"),
        ({"payload": b'"\\ud800"'}, "not JSON"),
        ({"payload": "é" * 500_000}, "limit is 990,000"),
        ({"headers": {"h": "x" * 990_000}}, "limit is 990,000"),
        ({"headers": {"h": 1}}, "of type int"),
        ({"headers": [("h", "v")]}, "mapping"),
        ({"headers": {"relayd-position": "0"}}, "relay's own"),
    ]
    for change, complaint in refusals:
        with pytest.raises(InvalidEvent, match=complaint) as caught:
            emit_many(conn, [good, good._replace(**change)])
        assert "secret" not in str(caught.value)
    for options, complaint in [
        ({"table": "nowhere"}, "no table 'nowhere'"),
        ({"table": "pg_class"}, "no column id"),
        ({"tabel": "outbox"}, "Unknown option"),
        ({"lock": None}, "bool"),
        ({"table": "outbox", "messages": "p"}, "one of them"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            emit(conn, *good, **options)
    with pytest.raises(UsageError, match="needed a psycopg Connection"):
        emit(conn.cursor(), *good)
    kept = emit(conn, "Order", 1, "T", "\\u0000" + "x" * 990_000, max_bytes=2_000_000)
    conn.commit()
    assert database.sql("SELECT id FROM outbox") == [(kept,)]


@pytest.mark.core
@pytest.mark.parametrize("column", ["jsonb", "json", "text", "bytea"])
def test_payloads_are_stored_as_given_in_debeziums_table(database, conn, column):
    create_outbox(database, column, debezium=True)
    cases = [
        ({"a": [1, None, "é\\"]}, '{"a": [1, null, "é\\\\"]}'.encode()),
        ("text", b'"text"'),
        (False, b"false"),
        (Line(price="1.10"), b'{"price": "1.10", "weight": 1.5}'),
        ([Stamp(datetime(2030, 1, 2, tzinfo=UTC))], b'[{"at": "2030-01-02T00:00:00+00:00"}]'),
        (b'{"n": 1.10}', b'{"n": 1.10}'),
        (TOMBSTONE, None),
    ]
    if column == "bytea":
        cases += [(bytes(range(256)), bytes(range(256))), (b"", b"")]
    else:
        with pytest.raises(InvalidEvent, match="cannot hold"):
            emit(conn, "Order", 1, "T", b"\xff")
    events = [Event("Order", UUID(int=1), "T", payload) for payload, _ in cases]
    ids = [emit(conn, *event) for event in events] + emit_many(conn, events)
    as_bytes = "payload" if column == "bytea" else "convert_to(payload::text, 'UTF8')"
    stored = dict(conn.execute(f"SELECT id, {as_bytes} FROM outbox").fetchall())
    assert [stored[id] for id in ids] == [expected for _, expected in cases] * 2


def test_headers_need_a_column_and_one_added_later_is_found(database, conn, spans):
    create_outbox(database, debezium=True)
    with trace.get_tracer("test").start_as_current_span("request") as span:
        emit(conn, "Order", 1, "Before", {})
        with pytest.raises(InvalidEvent, match="ADD headers jsonb"):
            emit(conn, "Order", 1, "T", {}, {"a": "b"})
        conn.execute("ALTER TABLE outbox ADD headers jsonb")
        emit(conn, "Order", 1, "After", {}, {"a": "b"})
    stored = dict(conn.execute("SELECT type, headers FROM outbox").fetchall())
    context = span.get_span_context()
    assert stored["After"].pop("traceparent").startswith(f"00-{context.trace_id:032x}-{context.span_id:016x}")
    assert stored == {"Before": None, "After": {"a": "b"}}


def test_a_bulk_call_keeps_its_order_across_statements(database, conn):
    create_outbox(database)
    ids = emit_many(conn, [Event("Order", n % 3, "T", "x" * 100_000) for n in range(100)])
    assert [id for (id,) in conn.execute("SELECT id FROM outbox ORDER BY seq")] == ids


def others(count):
    return [Event("Order", f"other-{n}", "T", {}) for n in range(count)]


WRITERS = {
    "one": lambda conn: emit(conn, "Order", 1, "T", {}),
    "message": lambda conn: emit(conn, "Order", 1, "T", {}, messages="p"),
    "few": lambda conn: emit_many(conn, [*others(3), Event("Order", 1, "T", {})]),
    "many": lambda conn: emit_many(conn, [*others(LOCKS_PER_CALL), Event("Order", 1, "T", {})]),
    "function": lambda conn: conn.execute("SELECT outbox_emit('Order', '1', 'T', '{}')"),
}


@pytest.mark.core
def test_every_way_of_emitting_waits_for_every_other_on_one_aggregate(database, conn):
    create_outbox(database)
    install_function(database)
    with database.connect(autocommit=False) as second, ThreadPoolExecutor(1) as pool:
        for first_way in WRITERS.values():
            for second_way in WRITERS.values():
                first_way(conn)
                waiting = pool.submit(second_way, second)
                try:
                    wait_until_blocked(database)
                    last = conn.execute("SELECT last_value FROM outbox_seq_seq").fetchone()
                    assert conn.execute("SELECT max(seq) FROM outbox").fetchone() == last
                finally:
                    conn.commit()
                waiting.result()
                second.commit()


def test_other_aggregates_and_unlocked_emits_do_not_wait(database, conn):
    create_outbox(database)
    emit(conn, "Order", 1, "T", {})
    with database.connect(autocommit=False, options="-c lock_timeout=10s") as second:
        emit(second, "Invoice", 1, "T", {})
        emit_many(second, others(LOCKS_PER_CALL))
        emit(second, "Order", 1, "T", {}, lock=False)
        emit_many(second, [Event("Order", 1, "T", {})] * 2, lock=False)
    assert database.value("SELECT count(*) FROM outbox") == LOCKS_PER_CALL + 4


def test_bulk_calls_in_opposite_orders_do_not_deadlock(database, conn):
    create_outbox(database)
    events = others(20)

    def write(events):
        with database.connect(autocommit=False) as own:
            emit_many(own, events)

    # Unsorted, each call would stop at the middle with one half locked, and then need the other's half.
    emit(conn, *events[10])
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(write, events), pool.submit(write, events[::-1])]
        try:
            wait_until_blocked(database, 2)
        finally:
            conn.rollback()
        for call in calls:
            call.result()
    assert database.value("SELECT count(*) FROM outbox") == 40


def test_locks_are_bounded(database, conn):
    create_outbox(database)
    install_function(database)
    emit_many(conn, [Event(f"Type{n}", n, "T", {}) for n in range(5000)])
    assert held_locks(conn) <= 64
    conn.commit()
    for _ in range(2):
        conn.execute("SELECT outbox_emit('Order', n::text, 'T', '{}') FROM generate_series(1, 3000) n")
        assert held_locks(conn) == LOCKS_PER_TRANSACTION + 2
        conn.commit()


@pytest.mark.core
def test_the_sql_function_checks_its_input_and_grants_nothing(database, name):
    create_outbox(database)
    create_outbox(database, "bytea", table="bare", debezium=True)
    install_function(database)
    install_function(database, "bare")
    for call, complaint in [
        ("outbox_emit(NULL, '1', 'T', '{}')", "must not be NULL"),
        ("outbox_emit('Order', '', 'T', '{}')", "must not be NULL or empty"),
        ("outbox_emit('Order', '1', 'T', NULL)", "needs a payload"),
        ("outbox_emit('Order', '1', 'T', '{}', lock => NULL)", "must not be NULL"),
        ("outbox_emit('Order', '1', 'T', '{}', '[]')", "JSON object"),
        ("""outbox_emit('Order', '1', 'T', '{}', '{"a": 1}')""", "string value"),
        ("outbox_emit('Order', '1', 'T', to_jsonb(repeat('x', 990000)))", "limit is 990000"),
        ("""bare_emit('Order', '1', 'T', 'x', '{"a": "b"}')""", "no headers column"),
    ]:
        with pytest.raises(psycopg.Error, match=complaint):
            database.sql(f"SELECT {call}")
    with database.connect(autocommit=False) as conn:
        conn.execute(f"CREATE ROLE {name}; SET ROLE {name}")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            conn.execute("SELECT outbox_emit('Order', '1', 'T', '{}')")
        conn.rollback()
    id = database.value("SELECT outbox_emit('Order', '1', 'T', NULL, tombstone => true)")
    assert database.sql("SELECT id, payload FROM outbox") == [(id, None)]
    with pytest.raises(ConfigError, match="no column aggregatetype"):
        emit_function.for_table("slot", "public", "t", {"id": 0})
    for statement in emit_function.for_messages("slot", "$emit$'\\%").values():
        database.sql(statement)
    assert database.value("""SELECT "$emit$'\\%_emit_bytes"('Order', '1', 'T', 'x')""")


def test_importing_the_libraries_loads_no_daemon_and_no_optional_package():
    program = "import sys, relayd.outbox, relayd.inbox; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {module.split(".")[1] for module in loaded if module.startswith("relayd.")}
    assert ours == {"_client", "inbox", "outbox"}
    assert not {"aiokafka", "confluent_kafka", "django", "opentelemetry", "pydantic", "sqlalchemy"} & {
        *loaded
    }
