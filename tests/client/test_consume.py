import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import psycopg
import pytest
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions
from opentelemetry import trace
from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

from dev.processes import wait_until
from relayd._client.transactions import Database
from relayd.inbox import Inbox, OffsetsLost, Retry, UsageError, consume, consume_async, create_tables
from tests.client.support import Abort, sqlalchemy_url
from tests.harness.topics import is_settled

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
INSERT = "INSERT INTO handled (id) VALUES (%s)"


class Scene:
    """A topic of two partitions, and a table of the events that were handled."""

    def __init__(self, database, kafka):
        self.database, self.kafka, self.name = database, kafka, database.name
        self.inbox = Inbox(self.name, retention=timedelta(days=1))
        kafka.create_topic(self.name, 2)
        database.sql("CREATE TABLE handled (seq serial, id text)")
        with database.connect() as conn:
            create_tables(conn)

    def send(self, partition, *ids):
        producer = Producer({"bootstrap.servers": self.kafka.bootstrap_servers, "enable.idempotence": True})
        for id in ids:
            headers = {"id": id, "traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}
            producer.produce(self.name, b"secret", partition=partition, headers=headers)
        assert producer.flush(60) == 0

    def handled(self):
        return [id for (id,) in self.database.sql("SELECT id FROM handled ORDER BY seq")]

    def committed(self):
        settings = {"bootstrap.servers": self.kafka.bootstrap_servers, "group.id": self.name}
        with closing(Consumer(settings)) as consumer:
            partitions = consumer.committed([TopicPartition(self.name, n) for n in (0, 1)], 60)
        return [max(partition.offset, 0) for partition in partitions]

    def read_until(self, client, count, **options):
        """Runs the loop until `count` events have been handled in all."""
        with self.running(client, lambda record: None, **options) as wait:
            wait(lambda: len(self.handled()) >= count)

    def delete_before(self, offset, partition=0):
        admin = self.kafka.admin()
        (deletion,) = admin.delete_records([TopicPartition(self.name, partition, offset)]).values()
        assert deletion.result(60).low_watermark == offset

    def forget_group(self):
        """As the broker does when the group has been idle for offsets.retention.minutes."""
        admin = self.kafka.admin()
        admin.delete_consumer_groups([self.name])[self.name].result(60)

    def move_group(self, offset):
        settings = {"bootstrap.servers": self.kafka.bootstrap_servers, "group.id": self.name}
        with closing(Consumer(settings)) as consumer:
            consumer.commit(offsets=[TopicPartition(self.name, 0, offset)], asynchronous=False)

    def run(self, client, after_insert, stop, settings=None, **options):
        options = {"topics": self.name, "database": self.database.dsn, "stop": stop} | options
        settings = {"bootstrap.servers": self.kafka.bootstrap_servers} | (settings or {})

        def handle(conn, record):
            conn.execute(INSERT, [record.header("id")])
            after_insert(record)

        async def handle_async(conn, record):
            await conn.execute(INSERT, [record.header("id")])
            after_insert(record)

        if client == "confluent":
            consume(self.inbox, handle, kafka=settings, **options)
        else:
            keywords = {name.replace(".", "_"): value for name, value in settings.items()}
            asyncio.run(consume_async(self.inbox, handle_async, kafka=keywords, **options))

    @contextmanager
    def running(self, client, after_insert, **options):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            loop = pool.submit(self.run, client, after_insert, stop, **options)
            try:
                yield lambda condition: wait_until(lambda: loop.done() or condition(), "the consumer", 60)
            finally:
                stop.set()
                loop.result()


@pytest.fixture
def scene(database, kafka):
    return Scene(database, kafka)


@pytest.fixture(params=["confluent", "aiokafka"])
def client(request):
    return request.param


def test_a_failing_record_holds_its_partition_until_it_succeeds(scene, client, spans, caplog):
    scene.send(0, "a1", "a1", "a2", "a3")
    scene.database.sql(
        "INSERT INTO relayd_inbox_receipts VALUES (gen_random_uuid(), '2000-01-01', %s, 't', 'old')",
        [scene.name],
    )
    mended, traces = threading.Event(), set()

    def after_insert(record):
        traces.add(f"{trace.get_current_span().get_span_context().trace_id:032x}")
        if record.header("id") == "a2" and not mended.is_set():
            raise ValueError(record.value)

    with scene.running(client, after_insert, retry=Retry(0.01, 0.1)) as wait:
        wait(lambda: f"Attempt 3 at {scene.name}[0] offset 2 failed with ValueError" in caplog.text)
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        assert scene.database.sql(f"SELECT pg_terminate_backend(pid) {others}")
        scene.send(1, "b1")
        wait(lambda: scene.committed() == [2, 1])
        assert scene.handled() == ["a1", "b1"]
        mended.set()
        wait(lambda: len(scene.handled()) == 4)
    assert scene.handled() == ["a1", "b1", "a2", "a3"]
    assert scene.committed() == [4, 1]
    assert traces == {TRACE_ID}
    assert scene.database.sql("SELECT 1 FROM relayd_inbox_receipts WHERE event = 'old'") == []
    assert "secret" not in caplog.text + "".join(span.to_json() for span in spans.get_finished_spans())


def test_giving_up_raises_and_leaves_the_offset_behind_the_record(scene, client):
    scene.send(0, "a1", "a2", "a3")
    attempts = []

    def after_insert(record):
        if record.header("id") == "a2":
            raise Abort

    retry = Retry(0.01, max_attempts=2, on_failure=lambda record, error, attempt: attempts.append(attempt))
    with pytest.raises(Abort), scene.running(client, after_insert, retry=retry) as wait:
        wait(lambda: False)
    assert attempts == [1, 2]
    assert scene.handled() == ["a1"]
    assert scene.committed() == [1, 0]


@pytest.mark.parametrize("forgotten", [False, True], ids=["committed", "forgotten"])
def test_deleted_records_stop_the_loop_until_the_group_is_moved(scene, client, forgotten):
    scene.send(0, *"012")
    scene.read_until(client, 3)
    scene.send(0, *"345678")
    scene.delete_before(8)
    if forgotten:
        scene.forget_group()
    for _ in range(2):
        with pytest.raises(OffsetsLost, match=rf"{scene.name}\[0\].* offsets 3 to 7 .*--to-earliest") as lost:
            scene.read_until(client, 4)
    assert (lost.value.partition, lost.value.offset, lost.value.first, lost.value.end) == (0, 3, 8, 9)
    assert scene.handled() == [*"012"]
    scene.move_group(8)
    scene.read_until(client, 4)
    assert scene.handled() == [*"0128"]


def test_records_deleted_while_their_partition_is_retried_stop_the_loop(scene, client):
    scene.send(0, *"0123")

    def after_insert(record):
        if record.offset == 0:
            scene.delete_before(3)
            raise Abort

    with pytest.raises(OffsetsLost, match="offsets 0 to 2 "), scene.running(client, after_insert) as wait:
        wait(scene.handled)
    # The group has handled nothing, but it is no longer new.
    with pytest.raises(OffsetsLost, match="offsets 0 to 2 "):
        scene.read_until(client, 1)
    assert scene.handled() == []


def test_a_topic_that_was_created_again_is_not_read_from_the_middle(scene, client):
    scene.send(0, *"012")
    scene.read_until(client, 3)
    admin = scene.kafka.admin()
    admin.delete_topics([scene.name])[scene.name].result(60)
    wait_until(lambda: scene.name not in scene.kafka.topics(), "the topic to go")
    scene.kafka.create_topic(scene.name, 2)
    scene.send(0, "a")
    with pytest.raises(OffsetsLost, match=r"needs offset 3 .* ends at 1\."):
        scene.read_until(client, 4)
    scene.send(0, *"bcd")
    scene.read_until(client, 7, settings={"auto.offset.reset": "latest"})
    assert scene.handled() == [*"012abcd"]


def test_records_deleted_while_another_consumer_had_them_stop_the_loop(scene, client):
    scene.send(0, *"012")
    scene.send(1, *"abc")
    settings = {"bootstrap.servers": scene.kafka.bootstrap_servers, "group.id": scene.name}
    rival = Consumer(settings | {"enable.auto.commit": False, "heartbeat.interval.ms": 100})
    quick = {"heartbeat.interval.ms": 100}
    if client == "aiokafka":
        quick["partition.assignment.strategy"] = [RangePartitionAssignor]

    def lend_a_partition(wait):
        with closing(rival):
            wait(lambda: scene.committed() == [3, 3])
            rival.subscribe([scene.name])
            wait(lambda: rival.poll(0.05) or rival.assignment())
            (taken,) = rival.assignment()
            scene.send(taken.partition, *"xyz")
            scene.delete_before(5, taken.partition)
        wait(lambda: len(scene.handled()) > 6)

    with (
        pytest.raises(OffsetsLost, match="offsets 3 to 4 "),
        scene.running(client, lambda record: None, settings=quick) as wait,
    ):
        lend_a_partition(wait)
    assert len(scene.handled()) == 6


def test_an_offset_beyond_the_end_stops_the_loop(scene, client):
    scene.send(0, "a")
    scene.move_group(5)
    with pytest.raises(OffsetsLost, match=r"needs offset 5 .* ends at 1\."):
        scene.read_until(client, 1)


def test_transaction_markers_and_aborted_records_are_no_loss(scene, client):
    producer = Producer({"bootstrap.servers": scene.kafka.bootstrap_servers, "transactional.id": scene.name})
    producer.init_transactions(60)
    for id, finish in zip("axb", ["commit", "abort", "commit"], strict=True):
        producer.begin_transaction()
        producer.produce(scene.name, partition=0, headers={"id": id})
        assert producer.flush(60) == 0
        getattr(producer, f"{finish}_transaction")(60)
    wait_until(lambda: is_settled(scene.kafka, scene.name), "the last marker")
    stop = threading.Event()
    scene.run(client, lambda record: record.header("id") == "b" and stop.set(), stop)
    assert scene.committed() == [6, 0]
    scene.delete_before(6)
    scene.send(0, "c")
    scene.forget_group()
    scene.read_until(client, 3)
    assert scene.handled() == [*"abc"]


def test_stopping_commits_nothing_that_was_only_fetched(scene, client):
    scene.send(0, *map(str, range(150)))
    stop = threading.Event()
    scene.run(client, lambda record: stop.set(), stop)
    assert 150 > scene.committed()[0] == len(scene.handled())


@pytest.mark.parametrize(
    ("client", "settings"),
    [
        ("aiokafka", {}),
        ("confluent", {}),
        ("confluent", {"partition.assignment.strategy": "cooperative-sticky"}),
    ],
)
def test_a_new_group_and_an_added_partition_start_at_the_earliest_offset(scene, client, settings):
    scene.send(0, *"012")
    scene.delete_before(2)
    refresh = "metadata.max.age.ms" if client == "aiokafka" else "topic.metadata.refresh.interval.ms"
    with scene.running(client, lambda record: None, settings=settings | {refresh: 200}) as wait:
        wait(scene.handled)
        admin = scene.kafka.admin()
        admin.create_partitions([NewPartitions(scene.name, 3)])[scene.name].result(60)
        wait(lambda: len(scene.kafka.topics()[scene.name].partitions) == 3)
        scene.send(2, "added")
        wait(lambda: len(scene.handled()) == 2)
    assert scene.handled() == ["2", "added"]


def test_latest_applies_only_to_a_groups_first_start(scene, client):
    scene.send(0, "old")
    latest = {"auto.offset.reset": "latest"}
    with scene.running(client, lambda record: None, settings=latest) as wait:
        wait(lambda: scene.committed() == [1, 0])
    scene.send(0, "new")
    scene.read_until(client, 1, settings=latest)
    assert scene.handled() == ["new"]


def test_a_new_group_waits_for_its_database(scene, client, caplog):
    scene.send(0, "a")
    scene.database.sql("ALTER TABLE relayd_inbox_marks RENAME TO away")
    with scene.running(client, lambda record: None) as wait:
        wait(lambda: "Finding where to start failed with UndefinedTable" in caplog.text)
        scene.database.sql("ALTER TABLE away RENAME TO relayd_inbox_marks")
        wait(scene.handled)
    assert scene.handled() == ["a"]


def test_a_loop_that_could_lose_events_is_refused(scene):
    async def never_awaited(conn, record):
        raise AssertionError

    scene.send(0, "a1")
    settings = {"bootstrap.servers": scene.kafka.bootstrap_servers}
    options = {"topics": [scene.name], "database": scene.database.dsn}
    with pytest.raises(UsageError, match=r"Remove enable\.auto\.offset\.store"):
        consume(scene.inbox, print, kafka=settings | {"enable.auto.offset.store": True}, **options)
    with pytest.raises(UsageError, match="never ran"):
        consume(scene.inbox, never_awaited, kafka=settings, **options)
    assert scene.committed() == [0, 0]


def test_a_mistake_that_no_retry_would_cure_is_raised(scene):
    scene.send(0, "a1")
    options = {"topics": scene.name, "database": scene.database.dsn, "retry": Retry(max_attempts=2)}
    with pytest.raises(UsageError, match=r"handler\(conn, record\)"):
        consume(scene.inbox, lambda record: None, kafka={}, **options)
    with pytest.raises(UsageError, match="not a DSN") as refusal:
        consume(scene.inbox, print, kafka={}, **options | {"database": "postgresql+psycopg://a:secret@b/c"})
    assert "secret" not in str(refusal.value)
    settings = {"bootstrap_servers": scene.kafka.bootstrap_servers}
    with pytest.raises(UsageError, match="not async"):
        asyncio.run(consume_async(scene.inbox, lambda conn, record: None, kafka=settings, **options))
    assert scene.database.sql("TABLE relayd_inbox_receipts") == []


@pytest.mark.parametrize("kind", ["dsn", "function", "sessionmaker", "engine", "django"])
def test_the_loops_transaction_ends_normally_only_if_it_committed(database, request, own, kind):
    database.sql("CREATE TABLE handled (id text)")
    engine = create_engine(sqlalchemy_url(database))
    request.addfinalizer(engine.dispose)
    sources = {
        "dsn": database.dsn,
        "function": database.connect,
        "sessionmaker": sessionmaker(engine),
        "engine": engine.connect,
    }
    db = own(closing(Database(sources.get(kind) or request.getfixturevalue("django_connection"))))

    def handle(statement, then=lambda conn: None):
        with db.transaction() as conn:
            with suppress(Exception):
                if kind in ("sessionmaker", "engine"):
                    conn.execute(text(statement))
                else:
                    conn.cursor().execute(statement)
            then(conn)

    def roll_back(conn):
        if kind == "django":
            conn.set_rollback(True)
        elif kind in ("dsn", "function"):
            raise psycopg.Rollback
        else:
            conn.rollback()

    with pytest.raises(Exception, match="transaction is aborted"):
        handle("SELECT 1 / 0")
    with pytest.raises(Exception, match="transaction"):
        handle("INSERT INTO handled VALUES ('undone')", roll_back)
    with pytest.raises(Exception, match=r"closed|rolled back|lost"):
        handle("SELECT pg_terminate_backend(pg_backend_pid())")
    handle("INSERT INTO handled VALUES ('kept')")
    assert database.sql("SELECT id FROM handled") == [("kept",)]
    with pytest.raises(UsageError, match="already in a transaction"), Database(engine.begin).transaction():
        pass
