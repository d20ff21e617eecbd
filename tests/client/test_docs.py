"""The examples of docs/outbox.md and docs/inbox.md, run as they stand."""

import random
import re
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
from confluent_kafka import KafkaException, Producer, TopicPartition

from tests.client.support import REUSED_ID, history_with_restores, position, redelivered

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_outbox_page(database, relayd, django_connection):
    database.sql("CREATE TABLE orders (id int PRIMARY KEY, state text)")
    relayd(database).cli("setup", "--create-table", "--emit-function")
    names = {"DSN": database.dsn, "__name__": __name__}
    for example in examples("outbox.md", "python"):
        exec(example, names)
    for example in examples("outbox.md", "sql"):
        database.sql(example)
    types = [type.removeprefix("Order") for (type,) in database.sql("SELECT type FROM outbox ORDER BY seq")]
    assert types == ["Placed", "Shipped", "Shipped", "Delivered", "Refunded", "Closed", "Archived"]


def test_the_inbox_pages_python(database, kafka, name):
    database.sql("CREATE TABLE balances AS SELECT 'ada' AS customer, 0 AS cents")
    kafka.create_topic(name, 1)
    producer = Producer({"bootstrap.servers": kafka.bootstrap_servers})
    loop, own_loop, eviction = (
        text.replace('"billing', f'"{name}') for text in examples("inbox.md", "python")
    )
    names = {"DSN": database.dsn, "KAFKA": kafka.bootstrap_servers, "TOPIC": name}

    def balance():
        return database.value("SELECT cents FROM balances")

    for example, amounts, total in [(loop, [1, 1, 10], 11), (own_loop, [10, 100], 111)]:
        for cents in amounts:
            producer.produce(name, f'{{"cents": {cents}}}', "ada", headers={"id": str(cents)})
        assert producer.flush(60) == 0
        names["stop"] = SimpleNamespace(is_set=lambda total=total: balance() >= total)
        exec(example, names)
        assert balance() == total
    database.sql("UPDATE relayd_inbox_receipts SET received_at = '2000-01-01' WHERE event LIKE '1 %'")
    exec(eviction, names)
    assert database.value("SELECT count(*) FROM relayd_inbox_receipts") == 2

    for id in ("deleted", "kept"):
        producer.produce(name, '{"cents": 1000}', "ada", headers={"id": id})
    assert producer.flush(60) == 0
    admin = kafka.admin()
    (deletion,) = admin.delete_records([TopicPartition(name, 0, 6)]).values()
    deletion.result(60)
    names["stop"] = SimpleNamespace(is_set=lambda: balance() > 111)
    for example in (own_loop, own_loop.replace("-batches", "-forgotten")):
        with pytest.raises(KafkaException, match="Offset out of range"):
            exec(example, names)
        names["consumer"].close()
    assert balance() == 111


def test_the_inbox_pages_sql(database):
    receipts, receive, numbered, receive_numbered, marks, mark = examples("inbox.md", "sql")
    with database.connect(cursor_factory=psycopg.RawCursor) as conn:
        conn.execute(receipts + numbered + marks)
        assert [conn.execute(receive, ["c", "t", id]).rowcount for id in "aab"] == [1, 0, 1]
        for id, history in enumerate(REUSED_ID):
            arguments = [["c", "t", str(id), value, time] for value, time, _ in history]
            assert [conn.execute(receive_numbered, each).rowcount for each in arguments] == [
                is_new for *_, is_new in history
            ]

        def is_new(lsn, ordinal, time, **source):
            return conn.execute(mark, ["c", "t", 0, b"k", position(lsn, ordinal, **source), time]).rowcount

        chance = random.Random(8)
        events = history_with_restores(chance, 300)
        assert [event for event in redelivered(chance, events) if is_new(*event)] == events
        assert is_new(*events[0], generation=1)
