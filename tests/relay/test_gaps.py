"""Whatever could hide events from the relay halts it, and a restart does not make that go away."""

import signal
import subprocess

import pytest

from dev.postgres import Postgres
from dev.processes import free_port, wait_until
from dev.proxy import Proxy
from tests.faults.workload import Workload
from tests.harness.database import OUTBOX_COLUMNS, Database

UNSEEN = "INSERT INTO outbox (aggregatetype, aggregateid, payload) VALUES ('{name}', 'key', 'unseen')"
CREATE = f"CREATE TABLE outbox ({OUTBOX_COLUMNS})"
PUBLISH = "CREATE PUBLICATION {name} FOR TABLE outbox WITH (publish = 'insert', publish_via_partition_root)"
ADD, REMOVE = "ALTER PUBLICATION {name} ADD TABLE outbox", "ALTER PUBLICATION {name} DROP TABLE outbox"

MISHAPS = {
    "publication dropped": ["DROP PUBLICATION {name}", UNSEEN],
    "publication made again": ["DROP PUBLICATION {name}", UNSEEN, PUBLISH],
    "table left for a moment": [REMOVE, UNSEEN, ADD],
    "table made again": ["DROP TABLE outbox", CREATE, UNSEEN],
    "table swapped and published": ["ALTER TABLE outbox RENAME TO old", CREATE, UNSEEN, ADD],
    "inserts unpublished for a moment": [
        "ALTER PUBLICATION {name} SET (publish = '')",
        UNSEEN,
        "ALTER PUBLICATION {name} SET (publish = 'insert')",
    ],
}


def relay_one(database, relay):
    relay.start()
    event_id = database.emit()
    database.wait_confirmed()
    return event_id


def assert_halts(relay):
    assert relay.wait_halted()
    assert (relay.get("/healthz")[0], relay.get("/readyz")[0]) == (200, 503)


@pytest.mark.core
@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_slot_never_passes_an_event_that_the_publication_hid(outbox, relayd, read, mishap):
    relay = relayd(outbox)
    delivered = relay_one(outbox, relay)

    with outbox.connect() as connection:
        for statement in MISHAPS[mishap]:
            connection.execute(statement.format(name=outbox.name))
            if statement is UNSEEN:
                past_unseen = outbox.wal_position()
    outbox.emit(payload="would overtake it")

    assert_halts(relay)
    relay.stop()
    relay.refuse_to_start()
    assert outbox.confirmed() < past_unseen
    assert read(outbox.topic)[0].id == delivered


def test_a_row_filter_is_noticed(outbox, relayd):
    if outbox.postgres.version < 15:
        pytest.skip("publications have row filters from Postgres 15")
    relay = relayd(outbox).start()
    outbox.sql(f"ALTER PUBLICATION {outbox.name} SET TABLE outbox WHERE (type = 'Other')")
    outbox.emit()
    past_unseen = outbox.wal_position()
    assert_halts(relay)
    assert outbox.confirmed() < past_unseen


@pytest.mark.core
def test_a_table_made_again_while_no_relay_ran_does_not_rejoin(outbox, relayd):
    relay = relayd(outbox)
    relay.cli("setup")
    outbox.sql(f"DROP TABLE outbox; {CREATE}")
    assert "outbox" in relay.refuse_to_start()
    relay.cli("setup", expect=1)
    assert outbox.sql("SELECT * FROM pg_publication_tables") == []


@pytest.mark.core
def test_a_dropped_slot_is_not_made_again(outbox, relayd):
    relay = relayd(outbox).start()
    outbox.drop_slots()

    assert_halts(relay)
    relay.stop()
    assert outbox.slot in relay.refuse_to_start()
    relay.cli("setup", expect=1)
    assert outbox.slot_state() is None


@pytest.mark.core
def test_an_invalidated_slot_halts_it(private_outbox, kafka, relayd, delivery):
    database = private_outbox
    relay = relayd(database).start()
    with Workload(database) as workload:
        relay.wait_for(lambda: relay.metric("relayd_events_published_total") > 100, "events flowed")
        relay.send(signal.SIGSTOP)
        database.postgres.configure(max_slot_wal_keep_size="1MB")

        def lost():
            database.sql("SELECT pg_switch_wal()")
            database.sql("CHECKPOINT")
            return database.slot_state().wal_status == "lost"

        wait_until(lost)
        relay.send(signal.SIGCONT)
        assert_halts(relay)

    relay.stop()
    assert database.slot in relay.refuse_to_start()
    assert database.slot_state().wal_status == "lost"
    assert set(workload.verdict(kafka).breaches(delivery)) == {"lost"}


def test_a_different_cluster_with_the_same_names_is_refused(private_outbox, own, relayd, read, delivery):
    """As after a dump and restore, where someone has made the slot by hand."""
    original = private_outbox
    copy = Database(own(Postgres()), original.name).create()
    proxy = own(Proxy(original.postgres.port, copy.postgres.port))
    relay = relayd(original, {"postgres": {"dsn": original.dsn_through(proxy)}})
    relay_one(original, relay)
    dump = original.postgres.tool("pg_dump", original.dsn)
    subprocess.run([copy.postgres.bin / "psql", "-qX", copy.dsn], input=dump, text=True, check=True)
    copy.recreate_slot()
    copy.emit()

    original.postgres.crash()

    assert_halts(relay)
    relay.stop()
    relay.refuse_to_start()
    assert len(read(original.topic)) == 1


def test_a_standby_promoted_without_events_that_kafka_has(private_outbox, own, relayd, read, delivery):
    primary = private_outbox.postgres
    if primary.version < 17:
        pytest.skip("slots survive a failover from Postgres 17")
    database = private_outbox
    standby_port = free_port()
    proxy = own(Proxy(primary.port, standby_port))
    relay = relayd(database, {"postgres": {"dsn": database.dsn_through(proxy)}})
    relay_one(database, relay)
    standby = own(primary.standby(port=standby_port, hold_back_slots=False))
    standby.wait_until_synced(database.slot, primary)
    standby.stop()
    database.emit_many(1000)
    database.wait_confirmed()

    primary.crash()
    standby.start().promote()
    database.postgres = standby
    database.emit(payload="on the new timeline")

    assert_halts(relay)
    assert len(read(database.topic)) == 1001


@pytest.mark.parametrize(
    ("change", "undo"),
    [
        (
            "ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL)",
            "DROP TABLE outbox; ALTER TABLE old RENAME TO outbox",
        ),
        ("CREATE TABLE child () INHERITS (outbox)", "DROP TABLE child"),
    ],
    ids=["swap", "child"],
)
def test_undoing_a_change_that_hid_rows_does_not_hide_the_gap(outbox, relayd, change, undo):
    relay = relayd(outbox).start()
    outbox.sql(change)
    relay.wait_halted()
    relay.wait_for(lambda: outbox.value("SELECT membership IS NULL FROM relayd.outboxes"), "it was recorded")
    relay.stop()
    outbox.sql(undo)

    assert relay.spawn().wait_exit() == 1
    assert "could not reach the stream" in relay.log
