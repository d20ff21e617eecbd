"""What is particular to `delivery: exactly_once`. The fault suite covers its crashes."""

import pytest
from confluent_kafka import Producer

from dev.postgres import Postgres
from dev.processes import wait_until
from dev.proxy import KafkaProxy, Proxy
from tests.faults.tripwires import END_TRANSACTION, CutAfter, FreezeAt
from tests.faults.workload import Workload
from tests.harness.database import Database

EXACTLY_ONCE = {"delivery": "exactly_once"}


@pytest.mark.core
def test_a_source_transaction_is_committed_in_parts_and_resumed_in_the_middle(
    private_outbox, relayd, read, own
):
    """So none is too large for Kafka's transaction timeout."""
    database, proxy = private_outbox, own(Proxy(private_outbox.postgres.port))
    relay = relayd(database, EXACTLY_ONCE | {"postgres": {"dsn": database.dsn_through(proxy)}}).start()
    proxy.tamper = CutAfter(2_000_000)
    database.emit_many(20_000, size=200, keys=1)

    assert len(read(database.topic, 1000)) < 20_000
    relay.kill()
    proxy.reset()
    relay.start()

    database.wait_confirmed()
    assert [int(record.value) for record in read(database.topic, 20_000)] == list(range(1, 20_001))


@pytest.mark.core
def test_switching_modes_under_load_loses_nothing(outbox, kafka, relayd):
    relay = relayd(outbox)
    relay.cli("setup")
    with Workload(outbox, rate=1000) as workload:
        for end in [relay.stop, relay.kill]:
            for delivery in ["exactly_once", "at_least_once"]:
                relay.configure({"delivery": delivery})
                relay.start()
                relay.wait_for(lambda: relay.metric("relayd_events_published_total") > 300, "events flowed")
                end()
        relay.configure(EXACTLY_ONCE)
        relay.start()
    outbox.wait_confirmed()
    relay.stop()
    assert workload.verdict(kafka).breaches("at_least_once") == {}


def test_leaving_the_mode_settles_the_transaction_that_a_dead_relay_left_open(
    outbox, kafka, relayd, read, own
):
    """Otherwise `read_committed` consumers see nothing more until it times out."""
    kafka.create_topic(outbox.topic, partitions=1)
    proxy = own(KafkaProxy(kafka))
    dying = relayd(outbox, EXACTLY_ONCE, kafka=proxy).start()
    ids = [outbox.emit()]
    outbox.wait_confirmed()
    with outbox.connect(autocommit=False) as connection:
        ids.append(outbox.emit(connection=connection))
        proxy.tamper = commit = FreezeAt(END_TRANSACTION, delivered=False)
    wait_until(commit.tripped.is_set)
    dying.kill()
    proxy.refuse()

    relayd(outbox).start()
    outbox.wait_confirmed()

    assert [record.id for record in read(outbox.topic, 2, timeout=15)] == ids


def test_two_services_that_both_call_their_slot_relayd_do_not_collide(
    private_outbox, own, name, relayd, read
):
    databases = [private_outbox, Database(own(Postgres()), f"{name}_other").create()]
    databases[1].create_outbox()
    relays = [relayd(each, EXACTLY_ONCE | {"postgres": {"slot": "relayd"}}).start() for each in databases]
    for count in [1, 2]:
        for database in databases:
            database.emit(payload=str(count))
            assert len(read(database.topic, count)) == count
        assert [relay.metric("relayd_errors_total") for relay in relays] == [0, 0]
        for relay in relays:
            relay.kill()
            relay.start()


def test_a_transaction_that_hangs_on_the_cursor_topic_halts_it_until_it_ends(
    outbox, kafka, relayd, read, name
):
    """Behind it no cursor can be read. Kafka can leave one after a crash; here another producer does."""
    cursors = f"{name}.cursors"
    relay = relayd(outbox, EXACTLY_ONCE | {"kafka": {"cursor_topic": cursors, "stall_timeout": 2}}).start()
    settings = {"transactional.id": name, "transaction.timeout.ms": 600_000}
    stranger = Producer({"bootstrap.servers": kafka.bootstrap_servers} | settings)
    stranger.init_transactions(60)
    stranger.begin_transaction()
    stranger.produce(cursors, b"", b"stranger")
    stranger.flush(60)
    ids = [outbox.emit()]
    outbox.wait_confirmed()

    outbox.sql("SELECT pg_terminate_backend(%s)", [outbox.slot_state().active_pid])

    relay.wait_halted()
    assert "kafka-transactions" in relay.log
    ids.append(outbox.emit())
    stranger.abort_transaction(60)
    outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic, 2)] == ids
