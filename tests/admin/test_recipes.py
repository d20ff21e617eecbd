"""The recipes and examples in config/, through the real daemon."""

import json
from datetime import UTC, datetime
from pathlib import Path

import confluent_kafka
import pytest
import yaml
from cloudevents.core.bindings.kafka import KafkaMessage, from_binary_event
from psycopg.sql import SQL, Identifier, Literal

from relayd.admin.recipes import RECIPES
from tests.admin.shapes import EXACT, SHAPES, TOPIC, TRACE

CONFIG = Path(__file__).parents[2] / "config"


def insert(connection, table, row):
    names, values = SQL(", ").join(map(Identifier, row)), SQL(", ").join(map(Literal, row.values()))
    connection.execute(SQL("INSERT INTO {} ({}) VALUES ({})").format(SQL(table), names, values))


def test_every_recipe_is_recognised_and_tested():
    shipped = {path.stem for path in (CONFIG / "recipes").glob("*.yaml")}
    assert shipped == {recipe.name for recipe in RECIPES} == set(SHAPES)


@pytest.mark.parametrize("recipe", SHAPES)
def test_init_finds_the_table_and_its_recipe_relays_it(recipe, database, relayd, read, name):
    shape = SHAPES[recipe]

    def own(value):
        if isinstance(value, dict):
            return {key: own(member) for key, member in value.items()}
        return value.replace(TOPIC, name) if isinstance(value, str) else value

    def raw(value):
        return own(value).encode() if isinstance(value, str) else value

    database.sql(f"CREATE SCHEMA IF NOT EXISTS {shape.table.partition('.')[0]}")
    database.sql(f"CREATE TABLE {shape.table} ({shape.columns}); CREATE TABLE orders (id int, data jsonb)")
    relay = relayd(database)
    printed = yaml.safe_load(relay.cli("init").stdout)
    shipped = yaml.safe_load((CONFIG / "recipes" / f"{recipe}.yaml").read_text())
    ((outbox_name, outbox),) = shipped["outboxes"].items()
    assert database.value("SELECT %s::regclass = %s::regclass", [outbox["table"], shape.table])
    assert printed["outboxes"] == {outbox_name: outbox | {"table": shape.table}}
    assert printed["kafka"].get("partitioner") == shipped.get("kafka", {}).get("partitioner")

    relay.configure(printed)
    relay.start()
    with database.connect() as connection, connection.transaction():
        for row in shape.rows:
            insert(connection, shape.table, own(row))
        connection.execute(f"DELETE FROM {shape.table}")
    database.wait_confirmed()

    records = [record for topic in {own(sent.topic) for sent in shape.sent} for record in read(topic)]
    records.sort(key=lambda record: record.headers.pop("relayd-position"))
    assert all(record.headers.pop("relayd-commit-time") for record in records)
    assert [(r.topic, r.key, r.value, r.headers) for r in records] == [
        (own(s.topic), raw(s.key), raw(s.value), {n: raw(v) for n, v in s.headers.items()})
        for s in shape.sent
    ]
    partitioner = confluent_kafka.consistent if recipe == "cap" else confluent_kafka.murmur2
    assert all(record.partition == partitioner(record.key, 3) for record in records if record.key)
    assert [cause for (cause,) in database.sql("SELECT cause FROM relayd.dead_letters")] == [
        *shape.dead_letters
    ]


def test_cloudevents_are_read_by_the_official_sdk(database, relayd, read):
    relay = relayd(database, yaml.safe_load((CONFIG / "cloudevents.yaml").read_text()))
    relay.cli("setup", "--create-table")
    relay.start()
    headers = json.dumps({"traceparent": TRACE, "ce_id": "forged", "ce_tenant": "acme"})
    event_id = database.emit(
        "42", '{"n": 1}', type="Placed", headers=headers, created_at="2024-01-02 04:04:05.5+01"
    )

    (record,) = read(database.topic, 1)
    event = from_binary_event(KafkaMessage(record.headers, record.key, record.value))
    assert event.get_attributes() == {
        "specversion": "1.0",
        "id": event_id,
        "source": f"/shop/{database.name}",
        "type": "com.example.Placed",
        "subject": "42",
        "time": datetime(2024, 1, 2, 3, 4, 5, 500_000, UTC),
        "datacontenttype": "application/json",
        "tenant": "acme",
        "partitionkey": "42",
    }
    assert (event.get_data(), record.headers["traceparent"]) == ({"n": 1}, TRACE.encode())


def test_messages_take_the_same_routes(database, relayd, read):
    relayd(database, yaml.safe_load((CONFIG / "messages.yaml").read_text())).start()
    content = f'{{"id": 7, "aggregatetype": "{database.name}", "aggregateid": 42, "payload": {EXACT}}}'
    database.sql("SELECT pg_logical_emit_message(true, 'outbox', %s::text)", [content])
    assert [(r.id, r.key, r.value) for r in read(database.topic, 1)] == [("7", b"42", EXACT.encode())]


def test_a_timestamp_a_partition_and_a_trace_column(database, relayd, read):
    database.create_outbox()
    database.sql("ALTER TABLE outbox ADD at timestamptz, ADD shard smallint, ADD traceparent text")
    outbox = {"timestamp": "at", "partition": "shard", "headers": {"traceparent": "{traceparent}"}}
    relayd(database, {"outboxes": {"default": outbox}}).start()
    now = datetime.now(UTC).replace(microsecond=0)
    for shard in range(3):
        database.emit(at=now, shard=shard, traceparent=TRACE)
    assert [(r.partition, r.timestamp, r.headers["traceparent"]) for r in read(database.topic, 3)] == [
        (shard, now.timestamp() * 1000, TRACE.encode()) for shard in range(3)
    ]
