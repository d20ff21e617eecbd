"""A key keeps its partition when partitions are added, until `relayd repartition` moves it."""

import itertools
import json
import re
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition, murmur2

from tests.harness.damage import add_partitions, create_topic, delete_topic, numbered_events, ordered, report
from tests.harness.topics import read_topic

KEYS = 40


def send_each_key(database):
    database.emit_many(KEYS, keys=KEYS)
    database.wait_confirmed()


def hashed_over(records, count):
    return all(record.partition == murmur2(record.key, count) for record in records)


def unused(relay, topic):
    return relay.metric("relayd_unused_partitions", topic=topic)


@pytest.fixture
def grown(outbox, kafka, relayd):
    """A running relay, whose topic has gone from 4 partitions to 8."""
    kafka.create_topic(outbox.topic, 4)
    relay = relayd(outbox, ordered()).start()
    send_each_key(outbox)
    add_partitions(kafka, outbox.topic, 8)
    relay.wait_for(lambda: unused(relay, outbox.topic) == 4, "it showed the unused partitions")
    return relay


def group_member(kafka, group):
    settings = {"group.id": group, "auto.offset.reset": "earliest", "auto.commit.interval.ms": 200}
    return closing(
        Consumer({"bootstrap.servers": kafka.bootstrap_servers, "fetch.wait.max.ms": 10} | settings)
    )


def test_keys_stay_across_restarts_and_move_when_asked(grown, outbox, read):
    relay = grown
    send_each_key(outbox)
    relay.kill()
    relay.start()
    relay.wait_for(lambda: unused(relay, outbox.topic) == 4, "it showed them without any event")
    assert "would be" in relay.cli("repartition", outbox.topic, "--dry-run").stdout
    assert "--yes" in relay.cli("repartition", outbox.topic, expect=2).stderr
    send_each_key(outbox)
    old = read(outbox.topic, 3 * KEYS)
    assert hashed_over(old, 4)
    assert report(relay, "verify")["counts"] == {"delivered": 3 * KEYS}
    previewed = json.loads(relay.cli("preview", "--json").stdout)
    assert max(map(int, re.findall(r'"partition": (\d+)', json.dumps(previewed)))) < 4

    relay.cli("repartition", outbox.topic, "--yes")
    send_each_key(outbox)

    assert hashed_over([record for record in read(outbox.topic, 4 * KEYS) if record not in old], 8)
    relay.wait_for(lambda: not unused(relay, outbox.topic), "none was unused")
    assert "already" in relay.cli("repartition", outbox.topic).stdout


@pytest.mark.slow_in("exactly_once")
def test_a_slow_consumer_meets_each_key_in_order_across_the_switch(grown, outbox, kafka, name, delivery):
    relay, seen, offsets = grown, defaultdict(list), set()
    assert "does not read" in relay.cli("repartition", outbox.topic, "--wait-for", name, expect=2).stderr
    with group_member(kafka, name) as consumer, ThreadPoolExecutor(1) as pool:
        consumer.subscribe([outbox.topic])

        def consume():
            for message in consumer.consume(1000, 0.05):
                # librdkafka can fetch an offset again after a resume.
                place = message.partition(), message.offset()
                if (number := int(message.value())) > KEYS and place not in offsets:
                    offsets.add(place)
                    seen[message.key()].append(number)

        relay.wait_for(lambda: consume() or consumer.assignment(), "the consumer joined")
        with numbered_events(outbox, first=KEYS + 1) as written:
            switch = pool.submit(relay.cli, "repartition", outbox.topic, "--wait-for", name)
            # It reads the added partitions at once and the old ones only now and then, as a busy consumer might.
            old = [each for each in consumer.assignment() if each.partition < 4]
            for turn in itertools.count():
                (consumer.resume if turn % 20 > 9 else consumer.pause)(old)
                consume()
                if switch.done() and turn % 20 == 9:
                    break
            switch.result()
        consumer.resume(old)
        relay.wait_for(lambda: consume() or sum(map(len, seen.values())) >= len(written), "all was read")

    assert seen == {b"key-%d" % key: [n for n in written if n % 10 == key] for key in range(10)}
    assert any(record.partition >= 4 for record in read_topic(kafka, outbox.topic))


def test_a_group_that_does_not_catch_up_changes_nothing(grown, outbox, kafka, name, read):
    relay = grown
    with group_member(kafka, name) as consumer:
        consumer.commit(offsets=[TopicPartition(outbox.topic, 0, 1)], asynchronous=False)
    done = relay.cli("repartition", outbox.topic, "--wait-for", name, "--timeout", "1", expect=1)
    assert f"group {name} has not read" in done.stderr
    send_each_key(outbox)
    assert hashed_over(read(outbox.topic, 2 * KEYS), 4)


def test_a_pause_lapses_if_the_command_dies(grown, outbox, read):
    request = "jsonb_build_object('id', 'dead', 'topic', %s::text, 'until', now() + interval '1 h')"
    outbox.sql(f"UPDATE relayd.slots SET repartition = {request}", [outbox.topic])
    grown.wait_for(lambda: outbox.value("SELECT repartition ? 'drained' FROM relayd.slots"), "it paused")
    outbox.emit("waits")
    outbox.emit(aggregatetype=f"{outbox.name}.other")
    read(f"{outbox.topic}.other", 1)
    grown.wait_for(
        lambda: outbox.sql("SELECT 1 FROM relayd.dead_letters WHERE cause = 'repartitioning'"), "it waited"
    )
    outbox.sql("UPDATE relayd.slots SET repartition = repartition || jsonb_build_object('until', now())")
    assert hashed_over(read(outbox.topic, KEYS + 1), 4)


@pytest.mark.parametrize("running", [False, True])
def test_a_topic_that_is_made_again_starts_afresh(outbox, kafka, relayd, read, running):
    kafka.create_topic(outbox.topic, 4)
    relay = relayd(outbox).start()
    send_each_key(outbox)
    if not running:
        relay.stop()
    delete_topic(kafka, outbox.topic)
    create_topic(kafka, outbox.topic, 8)
    if running:
        relay.wait_for(lambda: outbox.value("SELECT epoch > 1 FROM relayd.slots"), "it noticed")
    else:
        relay.start()
    send_each_key(outbox)
    assert hashed_over(read(outbox.topic, KEYS), 8)


def test_keys_stay_in_a_topic_that_is_made_again_before_the_relay_notices(outbox, kafka, relayd, read):
    kafka.create_topic(outbox.topic, 4)
    relay = relayd(outbox).start()
    send_each_key(outbox)
    relay.send(signal.SIGSTOP)
    delete_topic(kafka, outbox.topic)
    kafka.create_topic(outbox.topic, 8)
    outbox.emit_many(KEYS, keys=KEYS)
    relay.send(signal.SIGCONT)
    relay.wait_for(lambda: outbox.value("SELECT epoch > 1 FROM relayd.slots"), "it noticed")
    send_each_key(outbox)
    records = read(outbox.topic, 2 * KEYS)
    assert hashed_over(records, 4) or hashed_over(records, 8)


def test_keys_do_not_move_back_when_the_database_is_restored(private_outbox, kafka, relayd, read):
    database = private_outbox
    kafka.create_topic(database.topic, 2)
    relay = relayd(database, ordered()).start()
    send_each_key(database)
    relay.stop()
    restore = database.postgres.snapshot()
    relay.start()
    add_partitions(kafka, database.topic, 6)
    relay.cli("repartition", database.topic, "--yes")
    send_each_key(database)
    relay.stop()
    add_partitions(kafka, database.topic, 8)
    restore()

    relay.cli("recover", "--yes", "--accept-unknown")
    relay.start()
    old = read(database.topic, 2 * KEYS)
    send_each_key(database)

    assert hashed_over([record for record in read(database.topic, len(old) + KEYS) if record not in old], 6)


def test_a_compacted_topic_is_not_repartitioned(outbox, kafka, relayd):
    kafka.create_topic(outbox.topic, 2, {"cleanup.policy": "compact"})
    relay = relayd(outbox, {"delivery": "exactly_once"}).start()
    send_each_key(outbox)
    add_partitions(kafka, outbox.topic, 4)
    assert "is compacted" in relay.cli("repartition", outbox.topic, "--yes", expect=1).stderr


def test_a_pause_without_a_dead_letter_store_is_no_halt(outbox, kafka, relayd, read):
    kafka.create_topic(outbox.topic, 2)
    relay = relayd(outbox, {"dead_letters": {"policy": "halt"}}).start()
    request = "jsonb_build_object('id', 'a', 'topic', %s::text, 'until', now() + interval '4 s')"
    outbox.sql(f"UPDATE relayd.slots SET repartition = {request}", [outbox.topic])
    relay.wait_for(lambda: outbox.value("SELECT repartition ? 'drained' FROM relayd.slots"), "it paused")
    event = outbox.emit()
    assert [record.id for record in read(outbox.topic, 1)] == [event]
    assert relay.metric("relayd_errors_total") == 0
