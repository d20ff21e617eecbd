"""What `check` asks of the cluster beyond what the relay does. No topic or record is written."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AclOperation, ResourceType

from relayd.errors import Transient
from relayd.kafka.admin import TIMEOUT, Cluster
from relayd.kafka.clients import Diagnostics, client_settings, consumer_settings
from relayd.kafka.consumer import offsets
from relayd.settings.model import KafkaSettings

LONGEST_WAIT = 5.0


class Health(NamedTuple):
    replicas: int  # of its worst partition
    in_sync: int
    readable: bool
    min_in_sync: int
    unclean_election: bool


def reach(settings: KafkaSettings) -> Cluster:
    """Connect. Gives up early if every broker has refused, and waits longer if they are only slow."""
    cluster = Cluster(settings)
    try:
        cluster.require_reachable(0.3)
    except Transient:
        if cluster.diagnostics.all_down:
            raise
        cluster.require_reachable(5)
    return cluster


def health(cluster: Cluster, names: Collection[str]) -> dict[str, Health]:
    """Of topics that `Cluster.describe` found usable."""
    if not names:
        return {}
    topics = cluster.describe_topics(names)
    found = {}
    for name, config in cluster.configs(ResourceType.TOPIC, names).items():
        topic = topics[name].result()
        allowed = set(topic.authorized_operations or [AclOperation.ALL])
        found[name] = Health(
            min(len(partition.replicas) for partition in topic.partitions),
            min(len(partition.isr) if partition.leader else 0 for partition in topic.partitions),
            bool(allowed & {AclOperation.READ, AclOperation.ALL}),
            int(config.get("min.insync.replicas", 1)),
            config.get("unclean.leader.election.enable") == "true",
        )
    return found


def has_no_open_transaction(cluster: Cluster, topic: str) -> bool:
    """Whether the first partition has no open transaction, for which a committed reader would wait."""
    return offsets(cluster, {topic: 1}, end=True, committed=True) == offsets(cluster, {topic: 1}, end=True)


def transaction_error(settings: KafkaSettings, transactional_id: str) -> KafkaError | None:
    """Try to start a transactional producer. The id must not be a relay's, or that relay is fenced."""
    producer = Producer(
        client_settings(settings, Diagnostics())
        | {"transactional.id": transactional_id, "enable.sparse.connections": False}
    )
    try:
        producer.list_topics(timeout=TIMEOUT)  # with no connection yet, it would wait half a second
        producer.init_transactions(LONGEST_WAIT)
    except KafkaException as failure:
        error: KafkaError = failure.args[0]
        return error
    return None


def oldest_keys(settings: KafkaSettings, partitions: Mapping[str, int]) -> Iterator[tuple[str, int, bytes]]:
    """Topic, partition and key of some of the oldest records of each partition."""
    unseen = {(topic, partition) for topic, count in partitions.items() for partition in range(count)}
    config = consumer_settings(settings, Diagnostics(), "relayd.check") | {
        "max.partition.fetch.bytes": 16384,
        "queued.max.messages.kbytes": 4096,
    }
    with closing(Consumer(config)) as consumer:
        consumer.list_topics(timeout=TIMEOUT)  # with no connection yet, it would wait half a second
        consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in unseen])
        deadline = time.monotonic() + LONGEST_WAIT
        while unseen and time.monotonic() < deadline:
            for message in consumer.consume(1000, 0.01):
                place = message.topic() or "", message.partition() or 0
                unseen.discard(place)
                if not message.error() and (key := message.key()) is not None:
                    yield *place, key
