"""Both libraries, with the real relay between them."""

import random
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from confluent_kafka import Consumer, TopicPartition

from dev.demo import balances, orders
from dev.processes import Server, wait_until
from relayd.inbox import create_tables
from relayd.outbox import TOMBSTONE, Event, emit, emit_many
from tests.client.support import create_outbox
from tests.harness.database import Database

MODES = ["ids", "high_water"]


@pytest.mark.core
def test_a_payload_has_the_same_bytes_by_table_message_and_function(database, conn, relayd, read):
    create_outbox(database, "bytea")
    relay = relayd(database, {"outboxes": {"rows": {"table": "public.outbox"}, "wal": {"messages": "shop"}}})
    relay.start().cli("setup", "--emit-function")
    cases = [
        ({"a": [1.5, None], "é": '"'}, '{"a": [1.5, null], "é": "\\""}'.encode()),
        ("text", b'"text"'),
        (0, b"0"),
        (bytes(range(256)), bytes(range(256))),
        (b"", b""),
        (TOMBSTONE, None),
    ]
    events = [Event(database.name, "ké", "T", payload, {"h": "v"}) for payload, _ in cases]
    emit(conn, *events[0], messages="shop")
    conn.rollback()
    expected = []
    for options in ({}, {"messages": "shop"}):
        ids = [emit(conn, *event, **options) for event in events] + emit_many(conn, events, **options)
        expected += zip(ids, [value for _, value in cases] * 2, strict=True)
        conn.commit()
    for payload, value in cases:
        is_json = not isinstance(payload, bytes) and value is not None
        call = f"""SELECT shop_emit_{"message" if is_json else "bytes"}
            (%s, 'ké', 'T', %s, '{{"h": "v"}}', tombstone => %s)"""
        id = database.value(call, [database.name, value.decode() if is_json else value, value is None])
        expected.append((id, value))
    database.wait_confirmed()
    records = read(database.topic, len(expected))
    assert [(record.id, record.value) for record in records] == [(str(id), value) for id, value in expected]
    assert {(r.key.decode(), r.headers["type"], r.headers["h"]) for r in records} == {("ké", b"T", b"v")}
    comments = "SELECT obj_description(oid, 'pg_proc') FROM pg_proc WHERE proname ~ '^(shop|outbox)_emit'"
    assert database.sql(comments) == [(f"Made by relayd for slot {database.slot}",)] * 3


def test_the_printed_function_serves_a_role_that_has_only_insert(database, conn, relayd, name):
    database.sql('CREATE SCHEMA "Sales"; CREATE TABLE other (id uuid, aggregateid text, payload text)')
    other = {"other": {"table": "other", "routes": [{"topic": "other"}]}}
    refused = relayd(database, {"outboxes": other}).cli("setup", "--emit-function", expect=2)
    assert "no column aggregatetype" in refused.stderr
    assert database.slot_state() is None
    relay = relayd(database, {"outboxes": other | {"sales": {"table": '"Sales".Events'}}})
    printed = relay.cli("setup", "--create-table", "--emit-function", "--print-sql")
    assert "no column aggregatetype" in printed.stderr
    conn.execute(printed.stdout)
    conn.execute(f"""
        CREATE ROLE {name}; GRANT USAGE ON SCHEMA "Sales" TO {name}; GRANT INSERT ON "Sales".events TO {name};
        SET ROLE {name}; SELECT "Sales".events_emit('Order', '1', 'T', '[1]'); RESET ROLE""")
    assert conn.execute('SELECT payload FROM "Sales".events').fetchall() == [([1],)]
    assert conn.execute("SELECT has_schema_privilege(%s, 'relayd', 'USAGE')", [name]).fetchone() == (False,)


class Service:
    """One of the demo's programs, which can be killed and started again."""

    def __init__(self, log, module, *arguments):
        self.command, self.log = [sys.executable, "-m", module.__name__, *arguments], log
        self.spawn()

    def spawn(self):
        self.process = Server(self.command, self.log)

    def kill(self):
        self.process.stop()

    close = kill

    def works(self):
        assert self.process.running, self.process.output()[-3000:]
        return self.process.output().count("\n") >= 5


def has_read_everything(kafka, group, topic):
    with closing(Consumer({"bootstrap.servers": kafka.bootstrap_servers, "group.id": group})) as consumer:
        committed = consumer.committed([TopicPartition(topic, n) for n in range(3)], 60)
        return all(max(p.offset, 0) == consumer.get_watermark_offsets(p, 60)[1] for p in committed)


def test_balances_are_exact_though_all_three_are_killed_under_load(
    database, kafka, relayd, read, own, request, tmp_path
):
    create_outbox(database)
    database.sql(orders.TABLES)
    kafka.create_topic(database.topic, 3)
    relay = relayd(database).start()
    relay.works = lambda: relay.metric("relayd_events_published_total") > 0

    def start(label, *command):
        return own(closing(Service(tmp_path / f"{label}.log", *command)))

    ledgers, consumers = [], []
    for mode in MODES:
        ledgers.append(ledger := Database(database.postgres, f"{database.name}_{mode}").create())
        request.addfinalizer(ledger.drop)
        ledger.sql(balances.TABLES)
        with ledger.connect() as conn:
            create_tables(conn)
        options = [f"--topic={database.topic}", f"--name={ledger.name}", f"--mode={mode}"]
        consumers.append(start(mode, balances, ledger.dsn, kafka.bootstrap_servers, *options))
    options = [f"--aggregate-type={database.name}", "--pause=0.01"]
    writers = [start(f"orders{n}", orders, database.dsn, *options) for n in range(2)]

    services = [relay, *consumers, *writers]
    chance = random.Random(8)
    for victim in chance.sample(services * 2 + [relay], 11):
        wait_until(victim.works, "the next victim to be at work")
        victim.kill()
        victim.spawn()
    for writer in writers:
        wait_until(writer.works, "the order service to be at work")
        writer.kill()
    sessions = "FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL"
    wait_until(lambda: not database.value(f"SELECT count(*) {sessions}"), "the last orders to end")

    database.wait_confirmed()
    ordered = database.sql(orders.TOTALS)
    assert len(ordered) == len(orders.CUSTOMERS)
    assert {r.id for r in read(database.topic)} == {
        str(id) for (id,) in database.sql("SELECT id FROM outbox")
    }
    for ledger in ledgers:
        wait_until(lambda name=ledger.name: has_read_everything(kafka, name, database.topic), "the consumer")
        assert ledger.sql(balances.TOTALS) == ordered


def test_the_demo_runs_and_leaves_no_process_behind():
    demo = psutil.Popen([sys.executable, "-m", "dev.demo"], stdout=subprocess.PIPE, text=True)
    output, started = "", set()
    with demo:
        for line in demo.stdout:
            output += line
            started.update(demo.children())
    assert demo.returncode == 0, output
    for shown in ("OrderPlaced #1", "rolled back", "relayd_events_published_total{", "balances agree"):
        assert shown in output
    assert len(started) >= 5
    assert not [process for process in started if process.is_running()]
