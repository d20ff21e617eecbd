"""The checkpoint in Kafka shows, in both modes, what Postgres alone cannot: that the slot or the server is another."""

import json

import pytest
from confluent_kafka import Producer

from dev.processes import wait_until
from dev.proxy import KafkaProxy
from tests.harness.damage import create_topic, delete_topic, ordered
from tests.harness.database import Database
from tests.harness.topics import messages


def relay_one(database, relay):
    relay.start()
    event_id = database.emit()
    database.wait_confirmed()
    return event_id


def reasons(relay):
    findings = json.loads(relay.cli("check", "--json", expect=1).stdout)["findings"]
    return [finding["check"] for finding in findings if finding["level"] == "error"]


def checkpoints(kafka, topic):
    return [message for message in messages(kafka, topic) if message.value()]


def produce(kafka, topic, records):
    producer = Producer({"bootstrap.servers": kafka.bootstrap_servers, "enable.idempotence": True})
    for record in records:
        producer.produce(topic, record.value(), record.key())
    assert producer.flush(60) == 0


@pytest.mark.core
@pytest.mark.parametrize("meddle", [Database.advance_slot, Database.recreate_slot])
def test_a_slot_that_someone_moved_is_refused_and_recovered(outbox, relayd, read, meddle, delivery):
    relay = relayd(outbox, ordered())
    delivered = relay_one(outbox, relay)
    relay.stop()
    skipped = outbox.emit()
    meddle(outbox)
    later = outbox.emit()

    for _ in range(2):
        assert "slot_moved" in relay.refuse_to_start()
    assert reasons(relay) == ["slot_moved"]
    assert [record.id for record in read(outbox.topic)] == [delivered]

    relay.cli("recover", "--yes")
    assert [record.id for record in read(outbox.topic, 3)] == [delivered, skipped, later]


@pytest.mark.core
def test_a_slot_that_is_made_again_before_any_relay_has_run(outbox, relayd):
    relay = relayd(outbox)
    relay.cli("setup")
    outbox.emit()
    outbox.recreate_slot()
    assert "slot_moved" in relay.refuse_to_start()


@pytest.mark.core
def test_a_slot_that_moves_back_repeats_nothing(outbox, relayd, read, delivery):
    relay = relayd(outbox)
    relay.cli("setup")
    rewind = outbox.bookmark_slot()
    ids = [relay_one(outbox, relay)]
    relay.kill()

    rewind()
    ids.append(relay_one(outbox, relay))

    assert [record.id for record in read(outbox.topic, 2)] == ids


@pytest.mark.parametrize(
    ("rows_since", "end"),
    [(1, "kill"), (20_000, "kill"), (20_000, "stop")],
    ids=["WAL short of the checkpoint", "WAL past the checkpoint", "after a clean stop"],
)
def test_a_restored_disk_snapshot_is_refused(private_outbox, relayd, read, rows_since, end, delivery):
    database, postgres = private_outbox, private_outbox.postgres
    relay = relayd(database)
    relay_one(database, relay)
    relay.stop()
    restore = postgres.snapshot()
    relay.start()
    database.emit_many(1000)
    database.wait_confirmed()
    getattr(relay, end)()

    restore()
    confirmed = database.confirmed()
    database.emit_many(rows_since)

    for _ in range(2):
        assert "forked" in relay.refuse_to_start()
    assert database.confirmed() == confirmed
    assert len(read(database.topic)) == 1001


@pytest.mark.parametrize("mirrored", [False, True], ids=["deleted", "copied to a new topic"])
def test_a_lost_checkpoint_is_not_taken_for_a_first_start(outbox, kafka, relayd, read, delivery, mirrored):
    """A mirror's event topics can lag behind its copy of the checkpoint."""
    relay = relayd(outbox)
    relay_one(outbox, relay)
    relay.stop()
    topic = outbox.cursor_topic
    kept = checkpoints(kafka, topic)
    delete_topic(kafka, topic)
    if mirrored:
        create_topic(kafka, topic, cleanup_policy="compact")
        produce(kafka, topic, kept)
    outbox.emit()

    for _ in range(2):
        assert "cursor_lost" in relay.refuse_to_start()
    assert reasons(relay) == ["cursor_lost"]
    assert (topic in kafka.topics()) == mirrored
    assert len(read(outbox.topic)) == 1


def test_a_deposed_relays_late_checkpoints_cause_no_halt(outbox, kafka, relayd, read):
    relay = relayd(outbox)
    ids = [relay_one(outbox, relay)]
    relay.kill()
    late = checkpoints(kafka, outbox.cursor_topic)[-1]
    ids.append(relay_one(outbox, relay))
    relay.kill()
    current = checkpoints(kafka, outbox.cursor_topic)[-1]
    assert current.key() != late.key()  # so compaction keeps both
    produce(kafka, outbox.cursor_topic, [late] * 3000)

    ids.append(relay_one(outbox, relay))

    assert [record.id for record in read(outbox.topic, 3)] == ids


def test_the_slot_waits_for_the_checkpoint_and_events_do_not(outbox, kafka, relayd, read, own):
    proxy = own(KafkaProxy(kafka))
    relay = relayd(outbox, kafka=proxy)
    relay_one(outbox, relay)
    # The broker takes the topic for another, which it does not have, so the client keeps trying.
    name = outbox.cursor_topic.encode()
    proxy.tamper = lambda _, is_request, frame: (
        frame.replace(name, name.upper()) if is_request and frame[4:6] == bytes(2) else frame
    )
    for count in (2, 3):
        outbox.emit()
        read(outbox.topic, count)
    relay.stop()

    newest = json.loads(checkpoints(kafka, outbox.cursor_topic)[-1].value())
    assert outbox.confirmed() <= newest["mark"]["lsn"] < outbox.wal_position()
    proxy.tamper = None
    relay.start()


def test_a_quiet_relay_writes_checkpoints_and_nothing_in_postgres(outbox, kafka, relayd, delivery):
    relayd(outbox).start()
    versions = "SELECT array_agg(xmin::text) FROM relayd.slots"
    before, written = outbox.value(versions), len(checkpoints(kafka, outbox.cursor_topic))
    wait_until(
        lambda: len(checkpoints(kafka, outbox.cursor_topic)) > written + 4, "more checkpoints", interval=0.5
    )
    assert outbox.value(versions) == before
