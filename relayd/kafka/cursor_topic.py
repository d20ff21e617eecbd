"""The cursor topic, which has the checkpoints: its name, its ACLs, and reading it back.

Without a transaction nothing fences a deposed relay, so its last checkpoint can arrive after its successor's. Each
therefore carries its writer's epoch, and the highest epoch wins. The epoch is in the key too, or compaction would
keep the late checkpoint and remove the current one.
"""

import time
from contextlib import closing
from typing import NamedTuple, Self

import msgspec
from confluent_kafka import Consumer, KafkaError, TopicPartition

from relayd.core.checkpoint import CHECKPOINT_VERSION, CheckpointRecord
from relayd.core.dead_letter import Rejection
from relayd.core.partition_queues import TopicInfo
from relayd.errors import RECOVER_ADVICE, NeedsOperator, Reason, Transient
from relayd.kafka.admin import CURSOR_TOPIC_PREFIX, Cluster
from relayd.kafka.clients import Diagnostics, consumer_settings
from relayd.kafka.consumer import offsets
from relayd.kafka.inspection import health
from relayd.settings.model import KafkaSettings

_CONFIG = {"cleanup.policy": "compact"}  # and no more, since managed services refuse most settings


class CursorAddress(NamedTuple):
    topic: str
    id: str  # the transactional id, and the start of each key

    @classmethod
    def of(cls, settings: KafkaSettings, slot: str, cursor_id: str) -> Self:
        # A topic of its own by default: in a shared one, another relay's open transaction delays a takeover.
        topic = settings.cursor_topic or f"{CURSOR_TOPIC_PREFIX}{slot}.{cursor_id}"
        return cls(topic, f"relayd.{slot}.{cursor_id}")

    def key(self, epoch: int) -> bytes:
        return (f"{self.id}/{epoch}" if epoch else self.id).encode()


def find_topic(cluster: Cluster, address: CursorAddress) -> TopicInfo | None:
    """None if it does not exist. Raises if it is unusable."""
    name = address.topic
    status = cluster.describe([name])[name]
    if isinstance(status, Rejection) and status.cause == Reason.MISSING_TOPIC:
        return None
    if isinstance(status, Rejection) or not health(cluster, [name])[name].readable:
        raise _not_authorized(cluster.settings, address, "may not use it")
    if status.expires:
        raise NeedsOperator(
            Reason.CURSOR_TOPIC,
            f"relayd keeps its checkpoint in topic {name}, whose cleanup.policy deletes old records. Run: "
            f"kafka-configs.sh {cluster.settings.server_option} --alter --topic {name} "
            "--add-config cleanup.policy=compact",
        )
    return status


def create_topic(cluster: Cluster, address: CursorAddress, *, validate_only: bool = False) -> None:
    name = address.topic
    error = cluster.create([name], 1, _CONFIG, validate_only=validate_only).get(name)
    if error and "AUTHORIZATION" in error.name():
        raise _not_authorized(cluster.settings, address, "may not create it")
    if error:
        raise NeedsOperator(
            Reason.CURSOR_TOPIC,
            f"relayd keeps its checkpoint in topic {name}, and could not create it: {error.str().rstrip('.')}. "
            "Make a topic with one partition and cleanup.policy=compact, and name it in kafka.cursor_topic.",
        )
    if not validate_only:
        cluster.await_topics([name])


def ensure_topic(cluster: Cluster, address: CursorAddress) -> TopicInfo:
    if (info := find_topic(cluster, address)) is None:
        create_topic(cluster, address)
    if (info := info or find_topic(cluster, address)) is None:
        raise Transient(Reason.KAFKA, f"Topic {address.topic} was created, and has not yet appeared.")
    return info


def _not_authorized(settings: KafkaSettings, address: CursorAddress, found: str) -> NeedsOperator:
    prefixed = f"--resource-pattern-type prefixed --topic {address.topic.rpartition('.')[0]}."
    resource = f"--topic {address.topic}" if settings.cursor_topic else prefixed
    return NeedsOperator(
        Reason.CURSOR_TOPIC,
        f"relayd keeps its checkpoint in topic {address.topic}, and {found}. Run this, with relayd's principal for "
        f"NAME: {settings.acl_command(resource, 'Read', 'Write', 'DescribeConfigs', 'Create')}",
    )


def read_cursor(
    cluster: Cluster, address: CursorAddress, epoch: int, *, committed_within: float | None = None
) -> CheckpointRecord | None:
    """The newest checkpoint of the highest epoch. The search goes back until it has one of `epoch` or later.

    With `committed_within`, it waits that many seconds for open transactions, and leaves out aborted ones.
    """
    (end,) = offsets(cluster, {address.topic: 1}, end=True).values()
    if not end:
        return None
    config = consumer_settings(cluster.settings, Diagnostics(), address.id) | {
        "isolation.level": "read_committed" if committed_within else "read_uncommitted",
        "auto.offset.reset": "earliest",
    }
    window, best = 256, None
    with closing(Consumer(config)) as consumer:
        while end > 0 and (best is None or best.epoch < epoch):  # the newest segment is never compacted
            start = max(end - window, 0)
            values = _last_values(
                consumer, address, start, end, committed_within or cluster.settings.stall_timeout
            )
            best = max((_decode(value, address) for value in values), key=lambda c: c.epoch, default=None)
            end, window = start, window * 8
    return best


def _last_values(
    consumer: Consumer, address: CursorAddress, start: int, end: int, timeout: float
) -> list[bytes]:
    """The last value of each of the relay's keys. It must reach `end`, since an open transaction hides what follows.

    It then reads on to the end of the partition, in case a new partition leader reported a stale `end`.
    """
    consumer.assign([TopicPartition(address.topic, 0, start)])
    values, deadline, stable = dict[bytes, bytes](), time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        if (message := consumer.poll(0.1)) is None:
            continue
        error = message.error()
        if error and error.code() != KafkaError._PARTITION_EOF:
            continue
        if error and (message.offset() or 0) >= end:
            return list(values.values())
        stable = message.offset() if error else None
        key, value = message.key() or b"", message.value()
        if not error and value is not None and key.partition(b"/")[0] == address.id.encode():
            values[key] = value
    if stable is not None:
        raise NeedsOperator(
            Reason.HANGING_TRANSACTION,
            f"A Kafka transaction has been open at offset {stable} of topic {address.topic} for over {timeout:g} s, "
            "and hides the checkpoint. Find it with `kafka-transactions.sh find-hanging`, and end it with "
            "`kafka-transactions.sh abort`, there and on the event topics.",
        )
    raise Transient(
        Reason.KAFKA, f"Could not read the checkpoint from topic {address.topic} in {timeout:g} s."
    )


class _Versioned(msgspec.Struct):
    version: int


def _decode(value: bytes, address: CursorAddress) -> CheckpointRecord:
    try:
        if (version := msgspec.json.decode(value, type=_Versioned).version) <= CHECKPOINT_VERSION:
            return msgspec.json.decode(value, type=CheckpointRecord)
    except msgspec.DecodeError:
        raise NeedsOperator(
            Reason.CURSOR_LOST,
            f"The checkpoint in topic {address.topic} is not one that relayd wrote.",
            RECOVER_ADVICE,
        ) from None
    raise NeedsOperator(
        Reason.SCHEMA_VERSION,
        f"The checkpoint in topic {address.topic} has format {version}, and this relayd reads up to format "
        f"{CHECKPOINT_VERSION}. Upgrade relayd.",
    )
