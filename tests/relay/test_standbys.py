"""Several relays share a config, and none of them gets in Postgres's way."""

import threading

import pytest

from dev.processes import free_port, wait_until
from dev.proxy import KafkaProxy, Proxy
from tests.faults.tripwires import freeze_at_events

COPY_IN_RESPONSE = b"G\0\0\0"


def test_a_standby_takes_over_without_waiting_for_any_timeout(outbox, relayd, read, delivery):
    config = {"postgres": {"sender_timeout": 3600}}
    holder = relayd(outbox, config).start()
    standbys = [relayd(outbox, config).spawn().wait_ready() for _ in range(2)]
    ids = [outbox.emit()]
    outbox.wait_confirmed()
    assert [relay.active for relay in [holder, *standbys]] == [True, False, False]
    assert holder.metric("relayd_errors_total") == 0

    holder.kill()
    ids.append(outbox.emit())

    outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic, 2)] == ids
    assert sorted(relay.active for relay in standbys) == [False, True]
    assert [relay.get("/readyz")[0] for relay in standbys] == [200, 200]


@pytest.mark.core
def test_a_standby_takes_over_from_a_host_that_vanished(private_outbox, relayd, read, own, delivery):
    database = private_outbox
    proxy = own(Proxy(database.postgres.port))
    vanishing = relayd(
        database, {"postgres": {"dsn": database.dsn_through(proxy), "sender_timeout": 2}}
    ).start()
    standby = relayd(database).spawn().wait_ready()

    proxy.black_hole()
    event_id = database.emit()

    standby.wait_active()
    database.wait_confirmed()
    assert [record.id for record in read(database.topic, 1)] == [event_id]
    vanishing.wait_for(lambda: not vanishing.active and vanishing.get("/readyz")[0] == 503, "it knew")
    assert vanishing.get("/healthz")[0] == 200


def test_a_host_that_vanishes_while_storing_a_dead_letter_does_not_block_its_standby(
    private_outbox, relayd, own, delivery
):
    """A session that waits for COPY data holds its locks, and no timeout for idle sessions applies to it."""
    database = private_outbox
    proxy, copying = own(Proxy(database.postgres.port)), threading.Event()

    def freeze_once_copying(link, is_request, chunk):
        if not is_request and chunk.startswith(COPY_IN_RESPONSE):
            link.let(requests=False, replies=False)
            copying.set()
        return chunk

    relayd(database, {"postgres": {"dsn": database.dsn_through(proxy), "sender_timeout": 2}}).start()
    relayd(database).spawn().wait_ready()
    proxy.tamper = freeze_once_copying
    database.emit(key=None)
    wait_until(copying.is_set, "the dead letter to be on its way")

    proxy.black_hole()

    database.wait_confirmed(timeout=30)
    assert database.value("SELECT count(*) FROM relayd.dead_letters") == 1


def test_a_standby_reports_the_lag_and_is_not_ready_without_kafka(outbox, kafka, relayd, own):
    proxy = own(KafkaProxy(kafka))
    config = {"kafka": {"stall_timeout": 2}}
    relayd(outbox, config, kafka=proxy).start()
    standby = relayd(outbox, config, kafka=proxy).spawn().wait_ready()

    proxy.refuse()
    outbox.emit_many(2000, size=1000)

    standby.wait_for(lambda: standby.metric("relayd_slot_lag_bytes") > 2_000_000, "it showed the lag")
    standby.wait_for(lambda: standby.get("/readyz")[0] == 503, "it was unready")
    proxy.heal()
    outbox.wait_confirmed()
    standby.wait_ready()


@pytest.mark.core
def test_a_dsn_with_several_hosts_finds_the_primary(private_outbox, relayd, read, own):
    database, primary = private_outbox, private_outbox.postgres
    standby = own(primary.standby(hold_back_slots=False))
    hosts = ",".join(f"127.0.0.1:{port}" for port in [free_port(), standby.port, primary.port])
    relayd(database, {"postgres": {"dsn": f"postgresql://postgres@{hosts}/{database.name}"}}).start()
    event_id = database.emit()
    database.wait_confirmed()
    assert [record.id for record in read(database.topic, 1)] == [event_id]


@pytest.mark.core
@pytest.mark.parametrize("backlog", [0, 10, 40_000], ids=["idle", "unacknowledged", "not reading"])
def test_postgres_can_shut_down(private_outbox, kafka, relayd, read, own, delivery, backlog):
    """With the timeouts out of reach, only the relay's own courtesy lets the walsender go."""
    database, proxy = private_outbox, own(KafkaProxy(kafka))
    patient = {"postgres": {"sender_timeout": 3600}, "kafka": {"stall_timeout": 3600}}
    relay = relayd(database, patient, kafka=proxy).start()
    database.emit()
    database.wait_confirmed()
    if backlog:
        freeze_at_events(proxy, database.topic)
        database.emit_many(backlog, size=1000)
        relay.wait_for(lambda: relay.metric("relayd_events_pending"), "events were pending")
        proxy.black_hole()

    database.postgres.stop(timeout=40)

    database.postgres.start()
    proxy.reset()
    proxy.heal()
    database.wait_confirmed()
    assert len({record.id for record in read(database.topic, backlog + 1)}) == backlog + 1


def test_positions_survive_a_failover_and_keep_rising(private_outbox, kafka, relayd, read, own):
    database, primary = private_outbox, private_outbox.postgres
    if primary.version < 17:
        pytest.skip("slots survive a failover from Postgres 17")
    kafka_proxy = own(KafkaProxy(kafka))
    relay = relayd(database, kafka=kafka_proxy).start()
    replica = own(primary.standby())
    replica.wait_until_synced(database.slot, primary)
    ids = [database.emit()]
    database.wait_confirmed()
    kafka_proxy.withhold_replies()
    ids.append(database.emit())
    read(database.topic, 2)
    relay.kill()

    primary.crash()
    replica.promote()
    database.postgres = replica
    relayd(database).start()
    ids.append(database.emit())

    database.wait_confirmed()
    sent = [(record.headers["relayd-position"], record.id) for record in read(database.topic, 4)]
    assert [event_id for _, event_id in sent].count(ids[1]) == 2
    assert [event_id for _, event_id in sorted(set(sent))] == ids


def test_a_replica_that_is_down_holds_events_back_and_is_named(private_outbox, relayd, read, own):
    database, primary = private_outbox, private_outbox.postgres
    if primary.version < 17:
        pytest.skip("synchronized_standby_slots came with Postgres 17")
    relay = relayd(database).start()
    replica = own(primary.standby())
    replica.stop()

    event_id = database.emit()

    relay.wait_log(replica.settings["primary_slot_name"])
    assert read(database.topic) == []
    assert "relayd recover" not in relay.log
    replica.start()
    assert [record.id for record in read(database.topic, 1)] == [event_id]


def counted_as_synchronous(database):
    return database.sql("SELECT application_name FROM pg_stat_replication WHERE sync_state <> 'async'")


@pytest.mark.core
@pytest.mark.parametrize("names", ["*", 'ANY 1 (replica, "RELAYD:{slot}")'], ids=["wildcard", "by name"])
def test_it_is_never_a_synchronous_standby(private_outbox, relayd, read, names):
    database, postgres = private_outbox, private_outbox.postgres
    postgres.configure(synchronous_commit="local")
    relay = relayd(database).start()

    postgres.configure(synchronous_standby_names=names.format(slot=database.slot))

    relay.wait_halted()
    wait_until(lambda: not counted_as_synchronous(database), "the relay to leave the quorum")
    assert "synchronous_standby_names" in relayd(database).refuse_to_start()

    postgres.configure(synchronous_standby_names=None)
    event_id = database.emit()
    assert [record.id for record in read(database.topic, 1)] == [event_id]
    relay.wait_ready()
    assert not relay.halted()
    assert not counted_as_synchronous(database)
