"""Reading topics back, as a `read_committed` consumer does."""

import time
from contextlib import closing, suppress
from typing import NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicPartition,
)
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec

from dev.processes import wait_until


class Record(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: dict[str, bytes | None]
    timestamp: int

    @property
    def id(self):
        return self.headers["id"].decode()


def messages(kafka, topic, *, isolation="read_committed", timeout=120):
    """Every message that is visible now, in offset order for each partition. A missing topic has none."""
    settings = {
        "bootstrap.servers": kafka.bootstrap_servers,
        "group.id": "tests",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "isolation.level": isolation,
        "fetch.wait.max.ms": 10,
        "fetch.queue.backoff.ms": 10,
        "log_level": 0,
    }
    with closing(Consumer(settings)) as consumer:
        unfinished = set(consumer.list_topics(topic, timeout=timeout).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unfinished])
        deadline = time.monotonic() + timeout
        while unfinished:
            if time.monotonic() > deadline:
                raise TimeoutError(f"partitions {unfinished} of {topic} gave nothing for {timeout} s")
            for message in consumer.consume(10_000, 0.02):
                deadline = time.monotonic() + timeout
                if not (error := message.error()):
                    yield message
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(error)


def read_topic(kafka, topic, at_least=0, *, isolation="read_committed", timeout=90):
    """All of a topic's records, by partition and offset, once it has `at_least` that many."""
    records = []

    def enough():
        records[:] = [
            Record(
                topic,
                m.partition(),
                m.offset(),
                m.key(),
                m.value(),
                dict(m.headers() or ()),
                m.timestamp()[1],
            )
            for m in messages(kafka, topic, isolation=isolation)
        ]
        return len(records) >= at_least

    try:
        wait_until(enough, f"{at_least} records on {topic}", timeout, 0.2)
    except TimeoutError as error:
        error.add_note(f"It has {len(records)}.")
        raise
    return sorted(records, key=lambda record: (record.partition, record.offset))


def log_end(kafka, topic, isolation=IsolationLevel.READ_UNCOMMITTED):
    """The sum of the partitions' end offsets."""
    admin = kafka.admin()

    def ends():
        partitions = admin.list_topics(timeout=60).topics[topic].partitions
        wanted = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in partitions}
        answers = admin.list_offsets(wanted, isolation_level=isolation, request_timeout=60)
        with suppress(KafkaException):  # a leader is moving
            return [answer.result().offset for answer in answers.values()]

    return sum(wait_until(ends, f"the end offsets of {topic}"))


def is_settled(kafka, topic):
    """Whether no open transaction hides part of the topic from `read_committed` consumers."""
    return log_end(kafka, topic, IsolationLevel.READ_COMMITTED) == log_end(kafka, topic)


def set_limit(kafka, topic, limit):
    entry = ConfigEntry("max.message.bytes", str(limit), incremental_operation=AlterConfigOpType.SET)
    admin = kafka.admin()
    (done,) = admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=[entry])]
    ).values()
    done.result()

    def known():
        (config,) = admin.describe_configs([ConfigResource("topic", topic)]).values()
        return config.result()["max.message.bytes"].value == str(limit)

    wait_until(known, "the new limit")
