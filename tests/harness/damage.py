"""Harming topics, and reading the commands' reports."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from confluent_kafka import Producer, TopicPartition, murmur2
from confluent_kafka.admin import NewPartitions, NewTopic

from dev.processes import wait_until
from tests.harness.topics import log_end


def ordered(**outbox):
    return {"outboxes": {"default": {"order_by": "seq"} | outbox}}


def report(relay, *arguments, expect=0):
    """What the command printed as JSON, without the counts that are 0."""
    printed = json.loads(relay.cli(*arguments, "--json", expect=expect).stdout)
    return printed | {"counts": {name: count for name, count in printed["counts"].items() if count}}


def values(records, key=None):
    return [r.value and r.value.decode().strip() for r in records if key is None or r.key == key.encode()]


def create_topic(kafka, topic, partitions=1, **config):
    admin = kafka.admin()
    config = {name.replace("_", "."): str(value) for name, value in config.items()}
    admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result()
    wait_until(lambda: topic in admin.list_topics(timeout=30).topics, "the topic")


def add_partitions(kafka, topic, total):
    admin = kafka.admin()
    admin.create_partitions([NewPartitions(topic, total)])[topic].result()
    wait_until(lambda: len(kafka.topics()[topic].partitions) == total, "the partitions")


def key_that_goes(**homes):
    """`key_that_goes(of_2=1)` is on partition 1 of a topic that has two."""
    keys = (f"key-{number}" for number in itertools.count())
    return next(k for k in keys if all(murmur2(k.encode(), int(n[3:])) == at for n, at in homes.items()))


def delete_topic(kafka, topic):
    admin = kafka.admin()
    admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in admin.list_topics(timeout=30).topics, "the topic to go")


def expire(kafka, topic, before):
    """As retention does, on the first partition."""
    assert before <= log_end(kafka, topic)
    admin = kafka.admin()
    for answer in admin.delete_records([TopicPartition(topic, 0, before)]).values():
        answer.result()


def produce(kafka, records):
    producer = Producer({"bootstrap.servers": kafka.bootstrap_servers, "enable.idempotence": True})
    for record in records:
        producer.produce(record.topic, record.value, record.key, 0, headers=list(record.headers.items()))
    assert producer.flush(60) == 0


def rewrite(kafka, topic, records, **config):
    """Make the topic again, with one partition and just these records."""
    delete_topic(kafka, topic)
    create_topic(kafka, topic, **config)
    produce(kafka, records)


@contextmanager
def numbered_events(database, first=1):
    """Keep committing events like those of `emit_many`, one at a time. Gives the numbers written so far."""
    written, stop = [], threading.Event()

    def write():
        with database.connect() as connection:
            while not stop.wait(0.003):
                number = first + len(written)
                database.emit(f"key-{number % 10}", str(number), connection=connection)
                written.append(number)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            wait_until(lambda: written or writing.done(), "the first event")
            yield written
        finally:
            stop.set()
        writing.result()
