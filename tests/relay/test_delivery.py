"""What commits arrives, as it was written, where a Java producer would have put it."""

import json
import random
import re
import time

import psycopg
import pytest

from dev.processes import wait_until
from dev.proxy import KafkaProxy
from tests.faults.tripwires import freeze_at_events
from tests.faults.workload import Workload
from tests.harness.database import Database

pytestmark = pytest.mark.core

POSITION = re.compile(rb"[0-9a-fA-F]+(-[0-9a-fA-F]+){3}")


def murmur2(data):
    """The Java client's hash, written apart from relayd's."""
    multiplier, mask = 0x5BD1E995, 0xFFFFFFFF
    state = 0x9747B28C ^ len(data)
    whole = len(data) - len(data) % 4
    for at in range(0, whole, 4):
        word = int.from_bytes(data[at : at + 4], "little") * multiplier & mask
        state = (state * multiplier ^ (word ^ word >> 24) * multiplier) & mask
    if data[whole:]:
        state = (state ^ int.from_bytes(data[whole:], "little")) * multiplier & mask
    state = (state ^ state >> 13) * multiplier & mask
    return state ^ state >> 15


def test_the_reference_hash_gives_the_java_clients_values():
    signed = {
        b"21": -973932308,
        b"foobar": -790332482,
        b"abc": 479470107,
        b"a-little-bit-long-string": -985981536,
    }
    assert {key: murmur2(key) for key in signed} == {key: value % 2**32 for key, value in signed.items()}


def test_eight_writers(outbox, kafka, relayd, read, delivery):
    kafka.create_topic(outbox.topic, partitions=7)
    relay = relayd(outbox).start()
    with Workload(outbox, writers=8, rate=1500) as workload:
        wait_until(lambda: workload.total > 5000)
    outbox.wait_confirmed()
    records = read(outbox.topic, outbox.value("SELECT count(*) FROM outbox"))

    assert workload.verdict(kafka).counts == {}
    assert {(r.key, r.partition) for r in records} == {
        (r.key, (murmur2(r.key) & 0x7FFFFFFF) % 7) for r in records
    }
    for kind in ["copied", "in a savepoint"]:
        assert any(kind.encode() in record.value for record in records)
    assert any(len(record.value) > 20_000 for record in records)
    assert len({record.headers["relayd-position"] for record in records}) == len(records)
    for partition in range(7):
        positions = [record.headers["relayd-position"] for record in records if record.partition == partition]
        assert positions == sorted(positions)
    assert len(relay.log_entries()) < 50


def test_kill_under_load_then_restart(outbox, kafka, relayd, delivery):
    relay = relayd(outbox).start()
    with Workload(outbox, rate=2000) as workload:
        for _ in range(2):
            relay.wait_for(lambda: relay.metric("relayd_events_published_total") > 1000, "events flowed")
            relay.kill()
            relay.start()
    outbox.wait_confirmed()
    relay.stop()
    assert workload.verdict(kafka).breaches(delivery) == {}


def test_a_record_on_the_wire(outbox, relayd, read):
    relayd(outbox).start()
    payload = '{ "b":1,\r\n\t"a": "\\u00e9 é 🧾" }  '
    before = time.time()
    event_id = outbox.emit("ключ", payload, type="OrderPlaced", headers=json.dumps({"tenant": "acme"}))

    (record,) = read(outbox.topic, 1)
    assert (record.key, record.value) == ("ключ".encode(), payload.encode())
    assert POSITION.fullmatch(record.headers.pop("relayd-position"))
    assert before <= int(record.headers.pop("relayd-commit-time")) / 1e6 <= (record.timestamp + 1) / 1000
    assert record.headers == {"id": event_id.encode(), "type": b"OrderPlaced", "tenant": b"acme"}
    assert before - 1 <= record.timestamp / 1000 <= time.time()


def test_bytea_is_raw_and_null_is_a_tombstone(outbox, relayd, read):
    outbox.sql("ALTER TABLE outbox ALTER payload TYPE bytea USING payload::bytea")
    outbox.sql(f"ALTER DATABASE {outbox.name} SET bytea_output = escape")
    relayd(outbox).start()
    payloads = [bytes(range(256)), b"", None, random.Random(1).randbytes(600_000)]
    for payload in payloads:
        outbox.emit(payload=payload)
    assert [record.value for record in read(outbox.topic, 4)] == payloads


def test_the_databases_own_settings_do_not_change_the_bytes(postgres, name, relayd, read, request):
    database = Database(postgres, name)
    postgres.sql(f"CREATE DATABASE {name} ENCODING LATIN1 TEMPLATE template0")
    request.addfinalizer(database.drop)
    for setting in ["TimeZone = 'Asia/Tokyo'", "DateStyle = 'German'"]:
        postgres.sql(f"ALTER DATABASE {name} SET {setting}")
    database.create_outbox()
    database.sql("ALTER TABLE outbox ALTER aggregateid TYPE timestamptz USING NULL")
    relayd(database).start()

    database.emit("2024-03-01 12:00:00+00", "crème brûlée")

    (record,) = read(database.topic, 1)
    assert (record.key, record.value) == (b"2024-03-01 12:00:00+00", "crème brûlée".encode())


def test_order_is_that_of_commit_not_of_insert(outbox, relayd, read):
    relayd(outbox).start()
    with outbox.connect(autocommit=False) as slow:
        inserted_first = outbox.emit(connection=slow)
        committed_first = outbox.emit()
        outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic, 2)] == [committed_first, inserted_first]


def test_only_committed_inserts_are_events(outbox, relayd, read):
    relay = relayd(outbox).start()
    with outbox.connect() as connection:
        ids = [outbox.emit(connection=connection)]
        with connection.transaction():
            outbox.emit(connection=connection)
            raise psycopg.Rollback
        with connection.transaction():
            ids.append(outbox.emit(connection=connection))
            connection.execute("DELETE FROM outbox WHERE id = %s", ids[-1:])
        connection.execute("UPDATE outbox SET payload = 'changed'")
        connection.execute("TRUNCATE outbox")
        connection.execute("SELECT pg_logical_emit_message(true, 'someone else', 'hello')")
        ids.append(outbox.emit(connection=connection))
    outbox.wait_confirmed()
    assert [(record.id, record.value) for record in read(outbox.topic, 3)] == [(each, b"{}") for each in ids]
    assert not relay.halted()


def test_columns_may_be_added_and_reordered_while_it_runs(outbox, relayd, read):
    relayd(outbox).start()
    outbox.emit(payload="1")
    outbox.sql("ALTER TABLE outbox ADD note text DEFAULT 'new'")
    outbox.emit(payload="2")
    outbox.sql("ALTER TABLE outbox DROP aggregateid, DROP payload, ADD payload text, ADD aggregateid text")
    outbox.emit(payload="3")
    assert [(r.key, r.value) for r in read(outbox.topic, 3)] == [
        (b"key", b"1"),
        (b"key", b"2"),
        (b"key", b"3"),
    ]


def test_a_partitioned_table_whose_partitions_come_and_go(database, relayd, read):
    columns = "id uuid, aggregatetype text, aggregateid text, type text, payload text, day int"
    database.sql(f"CREATE TABLE outbox ({columns}) PARTITION BY LIST (day)")
    database.sql("CREATE TABLE first PARTITION OF outbox FOR VALUES IN (1)")
    relay = relayd(database).start()

    database.emit(payload="1", day=1)
    database.sql(f"CREATE TABLE second ({', '.join(reversed(columns.split(', ')))})")
    database.sql("ALTER TABLE outbox ATTACH PARTITION second FOR VALUES IN (2)")
    database.emit(payload="2", day=2)
    database.sql("DROP TABLE first")
    database.emit(payload="3", day=2, table="second")

    database.wait_confirmed()
    assert [record.value for record in read(database.topic, 3)] == [b"1", b"2", b"3"]
    assert not relay.halted()


@pytest.mark.parametrize(("encoding", "value"), [("SQL_ASCII", b"caf\xe9"), ("LATIN1", "café".encode())])
def test_a_database_that_is_not_in_utf8(postgres, name, request, relayd, read, encoding, value):
    """SQL_ASCII promises nothing of its bytes, so they pass as they are. Any other encoding is converted."""
    database = Database(postgres, name).create(f"ENCODING '{encoding}' TEMPLATE template0")
    request.addfinalizer(database.drop)
    database.create_outbox()
    insert = (
        rf"INSERT INTO outbox (aggregatetype, aggregateid, payload) VALUES ('{name}', E'caf\xe9', E'caf\xe9')"
    )
    database.sql(insert)
    config = {"existing_rows": "publish", "order_by": "seq", "routes": [{"topic": "{aggregatetype}"}]}
    relay = relayd(database, {"outboxes": {"default": config}}).start()

    database.sql(insert)
    database.sql(insert.replace(name, r"no' || E'\xe9"))
    database.wait_confirmed()
    assert "illegal_topic" in relay.cli("dead-letters", "list").stdout
    relay.cli("dead-letters", "retry", "--all", "--set", f"aggregatetype={name}", "--yes")

    assert [(record.key, record.value) for record in read(name, 3)] == [(value, value)] * 3
    assert relay.metric("relayd_errors_total") == 0


def test_two_tables_with_their_own_names_fan_out_and_drop(outbox, relayd, read, name):
    outbox.sql(
        'CREATE SCHEMA "Shop"; CREATE TABLE "Shop"."Out Box" ("Id" int, "Who" int, "Body" text, "Kind" text)'
    )
    shop = {
        "table": '"Shop"."Out Box"',
        "id": "Id",
        "key": "Who",
        "value": "Body",
        "routes": [{"when": {"Kind": "debug"}, "drop": True}, {"topic": [name + ".{Kind}", name + ".audit"]}],
    }
    relay = relayd(outbox, {"outboxes": {"default": {}, "shop": shop}}).start()

    outbox.sql("""INSERT INTO "Shop"."Out Box" VALUES (1, 7, 'noise', 'debug'), (2, 7, 'sold', 'sale')""")
    event_id = outbox.emit()

    outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic)] == [event_id]
    for topic in [f"{name}.sale", f"{name}.audit"]:
        assert [(record.id, record.key, record.value) for record in read(topic)] == [("2", b"7", b"sold")]
    relay.wait_for(lambda: relay.metric("relayd_events_dropped_total") == 1, "the drop was counted")


def test_a_redelivered_event_has_the_same_position(outbox, kafka, relayd, read, own):
    kafka.create_topic(outbox.topic)
    proxy = own(KafkaProxy(kafka))
    dying = relayd(outbox, kafka=proxy).start()
    outbox.emit("key-0")
    outbox.wait_confirmed()
    freeze_at_events(proxy, outbox.topic, delivered=True)
    outbox.emit_many(5, keys=1)
    read(outbox.topic, 6)
    dying.kill()

    relayd(outbox).start()

    sent = [record.headers for record in read(outbox.topic, 11)[1:]]
    assert len({headers["relayd-position"] for headers in sent}) == 5
    assert sent[:5] == sent[5:]
