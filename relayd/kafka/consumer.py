"""Reading topics back, as a `read_committed` consumer sees them, up to where they ended at the start."""

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import groupby
from typing import Any, TypeAlias

from confluent_kafka import Consumer, IsolationLevel, KafkaError, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec

from relayd.errors import NeedsOperator, Reason, Transient
from relayd.kafka.admin import TIMEOUT, Cluster
from relayd.kafka.clients import Diagnostics, consumer_settings

PartitionId: TypeAlias = tuple[str, int]  # topic and partition

OPEN_TRANSACTION = 70.0  # seconds; a broker aborts a dead producer's after 60
_LARGE = 16 << 10


def offsets(
    cluster: Cluster, partitions: Mapping[str, int], *, end: bool, committed: bool = False
) -> dict[PartitionId, int]:
    """Unless `committed`, the end counts open transactions: another producer's may hide records of relayd's."""
    spec = OffsetSpec.latest() if end else OffsetSpec.earliest()  # type: ignore[no-untyped-call]
    wanted = {TopicPartition(topic, at): spec for topic, count in partitions.items() for at in range(count)}
    if not wanted:
        return {}
    level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
    answers = cluster.admin.list_offsets(wanted, isolation_level=level, request_timeout=TIMEOUT)
    found = {(place.topic, place.partition): answer.result().offset for place, answer in answers.items()}
    for (topic, partition), offset in found.items():
        if offset < 0:  # unknown, which must not be taken for empty
            raise Transient(
                Reason.KAFKA, f"Partition {partition} of topic {topic} is changing leader. Try again."
            )
    return found


def read(
    cluster: Cluster, spans: Mapping[PartitionId, range], page_size: int = 2048
) -> Generator[list[Any], None, None]:
    """Pages of the messages at these offsets. Each page is of one partition, and they are in order for each."""
    ends = {place: span.stop for place, span in spans.items() if span}
    if not ends:
        return
    diagnostics = Diagnostics()
    config = consumer_settings(cluster.settings, diagnostics, "relayd.reader") | {
        "enable.auto.offset.store": False,
        "allow.auto.create.topics": False,
        "isolation.level": "read_committed",
        "auto.offset.reset": "earliest",
        "fetch.queue.backoff.ms": 5,
        "queued.max.messages.kbytes": 16 << 10,
        "queued.min.messages": 30_000,
    }
    answer_timeout = cluster.settings.stall_timeout + OPEN_TRANSACTION
    with closing(Consumer(config)) as consumer:
        consumer.assign([TopicPartition(*place, spans[place].start) for place in ends])
        heard_at, count = time.monotonic(), 16
        while ends:
            if messages := consumer.consume(count, 0.02):
                count = 16 if sum(map(len, messages)) > _LARGE * len(messages) else min(count * 4, page_size)
                for place, page in _by_place(messages):
                    end, ended = ends.get(place, -1), False
                    if any(map(Message.error, page)) or page[-1].offset() >= end:
                        page, ended = _records(page, place, end)
                    if ended and place in ends:
                        consumer.pause([TopicPartition(*place)])
                        del ends[place]
                    if page:
                        yield page
                        heard_at = time.monotonic()
            if ends and time.monotonic() - heard_at > answer_timeout:
                topic, partition = next(iter(ends))
                raise Transient(
                    Reason.KAFKA,
                    f"Partition {partition} of topic {topic} gave nothing for {answer_timeout:g} s. A producer may "
                    f"have left a transaction open on it.{diagnostics.explanation()}",
                )


def _by_place(messages: list[Message]) -> Iterator[tuple[Any, list[Any]]]:
    for topic, of_topic in groupby(messages, Message.topic):
        for partition, page in groupby(of_topic, Message.partition):
            yield (topic, partition), list(page)


def _records(messages: list[Any], place: PartitionId, end: int) -> tuple[list[Any], bool]:
    """The records before `end`, and whether `end` was reached."""
    records: list[Any] = []
    for message in messages:
        error = message.error()
        if error and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise NeedsOperator(Reason.KAFKA_REFUSED, f"relayd needs the ACL Read on topic {place[0]}.")
        if error and error.code() != KafkaError._PARTITION_EOF:
            continue
        if (message.offset() or 0) >= end:
            return records, True
        if not error:
            records.append(message)
    return records, False
