"""Topics that are missing or forbidden, and events that cannot be sent when there is no dead-letter store."""

import random

import pytest
from confluent_kafka.admin import ConfigResource

from dev.kafka import Kafka
from dev.processes import wait_until
from dev.proxy import KafkaProxy
from tests.harness.topics import messages, read_topic

HALT = {"dead_letters": {"policy": "halt"}}
SECRET = "do-not-log-this-payload"


def test_relayd_creates_a_missing_topic_when_told_how(outbox, strict_kafka, relayd, delivery):
    config = {"kafka": {"create_topics": {"partitions": 5, "replication": 1}}}
    relayd(outbox, config, kafka=strict_kafka).start()
    event_id = outbox.emit()
    assert [record.id for record in read_topic(strict_kafka, outbox.topic, 1)] == [event_id]
    assert len(strict_kafka.topics()[outbox.topic].partitions) == 5


def test_a_missing_topic_is_created_if_the_broker_would_create_it(outbox, kafka, relayd, delivery):
    relayd(outbox, HALT).start()
    event_id = outbox.emit()
    outbox.wait_confirmed()
    assert len(kafka.topics()[outbox.topic].partitions) == 3
    assert [record.id for record in read_topic(kafka, outbox.topic, 1)] == [event_id]


def durability(kafka, topic):
    admin = kafka.admin()
    (config,) = admin.describe_configs([ConfigResource("topic", topic)]).values()
    own = {name: each.value for name, each in config.result().items() if each.source == 1}  # set on the topic
    return {len(partition.replicas) for partition in kafka.topics()[topic].partitions.values()}, own


def test_created_topics_are_durable_although_kafkas_defaults_are_not(outbox, relayd, own):
    kafka = own(Kafka(3, properties={"default.replication.factor": 1, "min.insync.replicas": 1}))
    kafka.brokers[2].stop()  # one that is down counts too
    relay = relayd(outbox, kafka=kafka).start()
    outbox.emit()
    outbox.wait_confirmed()
    in_sync = {"min.insync.replicas": "2"}
    assert durability(kafka, outbox.topic) == ({3}, in_sync)
    assert durability(kafka, outbox.cursor_topic) == ({3}, in_sync | {"cleanup.policy": "compact"})

    relay.stop()
    relay.configure({"kafka": {"create_topics": {"partitions": 1, "replication": 2}}})
    relay.start()
    outbox.emit(aggregatetype="chosen")
    outbox.wait_confirmed()
    assert durability(kafka, "outbox.event.chosen") == ({2}, {"min.insync.replicas": "1"})


def test_a_setting_that_the_service_refuses_is_left_to_it(outbox, kafka, relayd, own, read):
    proxy = own(KafkaProxy(kafka))
    proxy.tamper = lambda _, is_request, frame: (
        frame.replace(b"min.insync.replicas", b"min.insync.REFUSED!") if is_request else frame
    )
    relayd(outbox, kafka=proxy).start()
    outbox.emit()
    read(outbox.topic, 1)
    assert durability(kafka, outbox.cursor_topic) == ({1}, {"cleanup.policy": "compact"})


def test_a_compacted_topic_waits_for_exactly_once(outbox, kafka, relayd, read):
    kafka.create_topic(outbox.topic, config={"cleanup.policy": "compact,delete"})
    relay = relayd(outbox).start()
    ids = [outbox.emit(), outbox.emit()]
    outbox.wait_confirmed()
    assert outbox.sql("SELECT cause FROM relayd.dead_letters ORDER BY id") == [
        ("compacted_topic",),
        ("held",),
    ]
    assert read(outbox.topic) == []

    relay.stop()
    relay.configure({"delivery": "exactly_once"})
    relay.start()
    assert [record.id for record in read(outbox.topic, 2)] == ids


def test_a_missing_topic_halts_it_until_the_topic_exists(outbox, strict_kafka, relayd, delivery):
    relay = relayd(outbox, HALT, kafka=strict_kafka).start()
    ids = [outbox.emit()]
    past_event = outbox.wal_position()
    ids.append(outbox.emit())

    relay.wait_halted()
    assert outbox.topic in relay.log
    assert outbox.topic not in strict_kafka.topics()
    assert outbox.confirmed() < past_event

    strict_kafka.create_topic(outbox.topic)
    outbox.wait_confirmed()
    assert [record.id for record in read_topic(strict_kafka, outbox.topic, 2)] == ids
    relay.wait_ready()
    assert not relay.halted()


@pytest.mark.parametrize(
    "bad",
    [
        pytest.param({"payload": SECRET + random.Random(1).randbytes(1_500_000).hex()}, id="too large"),
        pytest.param({"key": None}, id="null key"),
        pytest.param({"aggregatetype": "not a topic!"}, id="illegal topic"),
    ],
)
def test_an_unsendable_event_halts_it_and_is_named(outbox, relayd, read, bad):
    relay = relayd(outbox, HALT).start()
    earlier = outbox.emit()
    outbox.wait_confirmed()
    unsendable = outbox.emit(**{"payload": SECRET} | bad)
    past_event = outbox.wal_position()
    outbox.emit()

    relay.wait_halted()
    assert unsendable in relay.log
    assert (relay.get("/healthz")[0], relay.get("/readyz")[0]) == (200, 503)
    outbox.sql("CREATE TABLE filler AS SELECT generate_series(1, 50000)")
    relay.wait_for(lambda: relay.metric("relayd_slot_lag_bytes") > 2_000_000, "the lag showed")

    relay.stop()
    relay.spawn()
    wait_until(lambda: not relay.running or relay.halted(), "the restarted relay to stop too")
    assert outbox.confirmed() < past_event
    assert [record.id for record in read(outbox.topic)] == [earlier]
    assert SECRET not in relay.log


@pytest.mark.parametrize(
    "topic", ["__consumer_offsets", "__transaction_state", "relayd.cursor.billing.0123456789abcdef"]
)
def test_a_row_cannot_address_an_internal_topic(outbox, kafka, relayd, topic):
    relay = relayd(
        outbox, HALT | {"outboxes": {"default": {"routes": [{"topic": "{aggregatetype}"}]}}}
    ).start()
    event_id = outbox.emit(outbox.name, aggregatetype=topic)
    past_event = outbox.wal_position()

    relay.wait_halted()

    assert event_id in relay.log
    assert outbox.confirmed() < past_event
    if topic in kafka.topics():
        assert outbox.name.encode() not in {
            m.key() for m in messages(kafka, topic, isolation="read_uncommitted")
        }
