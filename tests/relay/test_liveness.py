"""Waiting, back-pressure, stalls and stopping."""

import os
import signal
import sys

import psutil
import pytest

from dev.processes import wait_until
from dev.proxy import KafkaProxy, Proxy
from tests.faults.tripwires import freeze_at_events
from tests.faults.workload import Workload
from tests.harness.topics import log_end, messages


@pytest.fixture
def kafka_proxy(kafka, own):
    return own(KafkaProxy(kafka))


def walsender_replies(database):
    """When the server last heard from the relay, and through which process."""
    query = (
        "SELECT pid, reply_time FROM pg_stat_replication WHERE application_name = %s AND state <> 'startup'"
    )
    return database.sql(query, [f"relayd:{database.slot}"])


def outlast(database, seconds):
    """Wait until the relay's present connection has kept answering for this long."""
    ((pid, since),) = wait_until(lambda: [row for row in walsender_replies(database) if row[1]])

    def answered():
        replies = dict(walsender_replies(database))
        assert pid in replies, "the replication connection was lost"
        return (replies[pid] - since).total_seconds() > seconds

    wait_until(answered, "status messages", interval=0.2)


@pytest.mark.core
def test_nothing_is_confirmed_before_kafka_acknowledges_it(outbox, kafka_proxy, relayd, read, delivery):
    relay = relayd(outbox, {"postgres": {"sender_timeout": 4}}, kafka=kafka_proxy).start()
    ids = [outbox.emit()]
    outbox.wait_confirmed()

    freeze_at_events(kafka_proxy, outbox.topic, delivered=True)
    ids.append(outbox.emit())
    past_commit = outbox.wal_position()
    outbox.sql("CREATE TABLE unrelated AS SELECT generate_series(1, 10000)")
    outlast(outbox, 3)

    assert outbox.confirmed() < past_commit
    assert relay.metric("relayd_events_pending") == 1
    assert relay.metric("relayd_oldest_unacked_age_seconds") > 1
    kafka_proxy.heal()
    outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic, 2)] == ids


def test_it_does_not_wait_for_kafka_between_transactions(outbox, kafka, kafka_proxy, relayd):
    kafka.create_topic(outbox.topic)
    relay = relayd(outbox, kafka=kafka_proxy).start()
    outbox.emit()
    outbox.wait_confirmed()
    kafka_proxy.withhold_replies()
    for _ in range(20):
        outbox.emit()
    relay.wait_for(lambda: relay.metric("relayd_events_pending") == 20, "all were pending")
    wait_until(lambda: log_end(kafka, outbox.topic) > 2, "several unanswered events to reach the broker")


@pytest.mark.core
def test_a_quiet_outbox_on_a_busy_server_holds_no_wal(private_outbox, relayd, delivery):
    database = private_outbox
    database.postgres.configure(autovacuum="off")
    relayd(database).start()
    database.postgres.sql("CREATE TABLE elsewhere AS SELECT generate_series(1, 200000)")
    database.sql("CREATE TABLE here AS SELECT generate_series(1, 1000)")
    busy_until = database.wal_position()

    def released():
        database.sql("CHECKPOINT")
        restart = "SELECT restart_lsn - '0/0' FROM pg_replication_slots WHERE slot_name = %s"
        return database.value(restart, [database.slot]) >= busy_until

    wait_until(released, "the slot to let go of the WAL", interval=0.5)

    next_transaction = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text"
    before = database.value(next_transaction)
    database.postgres.sql("SELECT pg_logical_emit_message(false, 'noise', repeat('x', 100000))")
    database.postgres.sql("SELECT pg_switch_wal()")
    database.wait_confirmed()
    outlast(database, 2)
    assert database.value(next_transaction) == before, "something wrote a heartbeat"


def test_it_stops_reading_while_kafka_is_slow_and_keeps_its_connection(
    private_outbox, kafka, kafka_proxy, relayd, delivery
):
    database = private_outbox
    events = 30_000
    config = {"postgres": {"sender_timeout": 4}, "kafka": {"stall_timeout": 3600}}
    relay = relayd(database, config, kafka=kafka_proxy).start()
    database.emit_many(10)
    database.wait_confirmed()

    freeze_at_events(kafka_proxy, database.topic)
    database.emit_many(events, size=10_000)  # 300 MB in one transaction
    relay.wait_for(lambda: relay.metric("relayd_events_pending"), "events were pending")
    outlast(database, 6)

    assert relay.metric("relayd_events_pending") < events
    assert psutil.Process(relay.process.pid).memory_info().rss < 200e6
    assert relay.get("/healthz")[0] == 200
    kafka_proxy.heal()
    database.wait_confirmed()
    assert sum(1 for _ in messages(kafka, database.topic)) >= events + 10


def test_it_waits_for_both_servers_at_start(outbox, kafka_proxy, relayd, read, own):
    postgres_proxy = own(Proxy(outbox.postgres.port))
    postgres_proxy.refuse()
    kafka_proxy.refuse()
    config = {"postgres": {"dsn": outbox.dsn_through(postgres_proxy)}, "kafka": {"stall_timeout": 2}}
    relay = relayd(outbox, config, kafka=kafka_proxy).spawn()

    for proxy in [kafka_proxy, postgres_proxy]:
        errors = relay.metric("relayd_errors_total")
        relay.wait_for(
            lambda errors=errors: relay.metric("relayd_errors_total") > errors + 1, "it tried again"
        )
        assert (relay.get("/healthz")[0], relay.get("/readyz")[0]) == (200, 503)
        assert relay.metric("relayd_oldest_unacked_age_seconds") > 0
        proxy.heal()

    relay.wait_active()
    relay.wait_for(lambda: relay.metric("relayd_oldest_unacked_age_seconds") == 0, "nothing waited")
    event_id = outbox.emit()
    assert [record.id for record in read(outbox.topic, 1)] == [event_id]


@pytest.mark.parametrize("silent", ["postgres", "kafka"])
def test_a_silent_connection_is_reported_and_replaced(
    private_outbox, kafka_proxy, relayd, read, own, delivery, silent
):
    database = private_outbox
    postgres_proxy = own(Proxy(database.postgres.port))
    config = {
        "postgres": {"dsn": database.dsn_through(postgres_proxy), "sender_timeout": 3},
        "kafka": {"stall_timeout": 3},
    }
    relay = relayd(database, config, kafka=kafka_proxy).start()
    ids = [database.emit()]
    database.wait_confirmed()
    errors, logged = relay.metric("relayd_errors_total"), len(relay.log_entries())

    {"postgres": postgres_proxy, "kafka": kafka_proxy}[silent].strand()
    ids.append(database.emit())

    database.wait_confirmed(timeout=45)
    assert [record.id for record in read(database.topic, 2)] == ids
    assert relay.metric("relayd_errors_total") > errors
    assert {"warning", "error"} & {entry["level"] for entry in relay.log_entries()[logged:]}


@pytest.mark.core
@pytest.mark.slow_in("exactly_once")
def test_a_normal_restart_under_load_repeats_nothing(outbox, kafka, relayd, delivery):
    relay = relayd(outbox).start()
    with Workload(outbox, rate=3000) as workload:
        for number in [signal.SIGTERM, signal.SIGINT, signal.SIGTERM]:
            relay.wait_for(lambda: relay.metric("relayd_events_published_total") > 500, "events flowed")
            relay.send(number)
            assert relay.wait_exit() == 0
            relay.start()
    outbox.wait_confirmed()
    relay.stop()
    assert workload.verdict(kafka).counts == {}


@pytest.mark.slow_in("at_least_once")
def test_a_normal_restart_within_a_large_transaction_repeats_nothing(private_outbox, kafka, relayd, delivery):
    database = private_outbox
    kafka.create_topic(database.topic)
    relay = relayd(database).start()
    database.emit_many(150_000)
    wait_until(lambda: log_end(kafka, database.topic), interval=0)
    relay.stop()
    relay.start()
    database.wait_confirmed()
    relay.stop()
    assert sum(1 for _ in messages(kafka, database.topic)) == 150_000


def test_sigterm_without_kafka_ends_it_and_confirms_nothing(outbox, kafka_proxy, relayd, read, delivery):
    config = {"shutdown_timeout": 2, "kafka": {"stall_timeout": 3600}}
    relay = relayd(outbox, config, kafka=kafka_proxy).start()
    ids = [outbox.emit()]
    outbox.wait_confirmed()
    freeze = freeze_at_events(kafka_proxy, outbox.topic)
    ids.append(outbox.emit())
    wait_until(freeze.tripped.is_set)
    kafka_proxy.black_hole()

    relay.send(signal.SIGTERM)

    assert relay.wait_exit(timeout=25) == 0
    kafka_proxy.refuse()
    relayd(outbox).start()
    outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic, 2)] == ids


@pytest.mark.skipif(sys.platform != "linux", reason="it signals threads by their Linux ids")
def test_a_signal_is_handled_whichever_thread_receives_it(outbox, relayd):
    relay = relayd(outbox).start()
    # Linux offers a signal that is sent to a thread's id to that thread first.
    threads = [thread.id for thread in psutil.Process(relay.process.pid).threads()][1:5]
    for count, thread in enumerate(threads, 1):
        os.kill(thread, signal.SIGHUP)
        relay.wait_for(lambda count=count: relay.log.count("routes reloaded") == count, "it reloaded", 20)


def test_reconnecting_leaves_no_threads_behind(outbox, relayd, delivery):
    relay = relayd(outbox).start()
    process, threads = psutil.Process(relay.process.pid), []
    for _ in range(4):
        outbox.emit()
        outbox.wait_confirmed()
        threads.append(process.num_threads())
        outbox.sql("SELECT pg_terminate_backend(%s)", [outbox.slot_state().active_pid])
    assert (
        threads[-1] <= threads[0] + 3
    )  # workers start when first needed; a leaked producer has at least three
