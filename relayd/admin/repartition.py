"""Switching a topic's keys over to all of its partitions, without letting a consumer meet them out of order."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import structlog
from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition

from relayd.core.partition_queues import TopicInfo
from relayd.errors import CommandError, ConfigError, NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import TIMEOUT, Cluster
from relayd.kafka.consumer import PartitionId
from relayd.kafka.inspection import reach
from relayd.postgres import partition_counts
from relayd.postgres.catalog import read_server
from relayd.postgres.connection import Connection, connect
from relayd.postgres.partition_counts import Count
from relayd.postgres.schema import require_set_up
from relayd.relay.resume import StoredCheckpoints
from relayd.retention.sweep import paused_by
from relayd.settings.model import Settings
from relayd.telemetry.throttle import Throttle
from relayd.text import suggestion

log = structlog.get_logger()


class Change(NamedTuple):
    topic: str
    old_partitions: int
    new_partitions: int
    switched: bool = False


def repartition(
    settings: Settings, topic: str, groups: Sequence[str], timeout: float, agree: Callable[[Change], bool]
) -> Change:
    cluster, slot = reach(settings.kafka), settings.postgres.slot
    with connect(settings.postgres) as conn:
        slot_state, counts = require_set_up(conn, slot), partition_counts.read_counts(conn, slot)
        info = cluster.describe([topic])[topic]
        if not isinstance(info, TopicInfo):
            hint = ""
            if counts and topic not in counts:
                hint = f" Of the topics that relayd has sent to, {suggestion(topic, counts)}"
            raise CommandError(f"Cannot repartition: {info.detail.partition(';')[0]}.{hint}")
        change = Change(topic, partition_counts.in_use(counts, topic, info), info.partitions)
        if change.old_partitions == change.new_partitions:
            return change
        if info.compacted:
            raise CommandError(
                f"Topic {topic} is compacted. A key that moved would keep its old value in the old partition. "
                "Route the events to a new topic, and fill it with `relayd replay`."
            )
        StoredCheckpoints(cluster, slot_state).require_no_other_relay(conn.instance)
        if pending := paused_by(slot_state):
            raise CommandError(f"Cannot repartition while {pending}. Try again afterwards.")
        consumers = _Consumers(cluster, change, groups)
        if not agree(change):
            return change
        deadline = time.monotonic() + timeout
        # First with the topic flowing, so that it is paused only for the last few records.
        ends = consumers.ends()
        _wait(lambda: consumers.obstacle(ends), deadline)
        _switch(conn, slot, consumers, Count(info.id, info.partitions), topic, deadline)
    return change._replace(switched=True)


def _switch(
    conn: Connection, slot: str, consumers: "_Consumers", count: Count, topic: str, deadline: float
) -> None:
    request = secrets.token_hex(8)
    expired = CommandError("The pause ran out while this command was held up. Run it again.")
    if not partition_counts.request_pause(conn, slot, request, topic):
        raise CommandError("Another `relayd repartition` is running. Try again once it has ended.")

    def while_paused(obstacle: Callable[[], str | None]) -> str | None:
        if not partition_counts.extend(conn, slot, request):
            raise expired
        return obstacle()

    def still_sending() -> str | None:
        """A relay that becomes leader from now on sees the request before it sends anything."""
        found = require_set_up(conn, slot).repartition
        drained = (found and found.drained) or read_server(conn, slot).leader_pid is None
        return None if drained else "the relay is still sending to the topic"

    try:
        _wait(lambda: while_paused(still_sending), deadline)
        ends = consumers.ends()
        _wait(lambda: while_paused(lambda: consumers.obstacle(ends)), deadline)
        with conn.transaction():
            if not partition_counts.withdraw(conn, slot, request):
                raise expired
            partition_counts.save_counts(conn, slot, {topic: count})
    finally:
        if not conn.closed:
            partition_counts.withdraw(conn, slot, request)


def _wait(obstacle: Callable[[], str | None], deadline: float) -> None:
    progress = Throttle()
    while found := obstacle():
        if time.monotonic() > deadline:
            raise CommandError(
                f"Gave up waiting, because {found}. Nothing was changed. Run it again, or raise --timeout."
            )
        if progress.due():
            log.info("waiting", because=found)
        time.sleep(0.2)


class _Consumers:
    def __init__(self, cluster: Cluster, change: Change, groups: Sequence[str]) -> None:
        self._cluster, self._change, self._groups = cluster, change, groups
        for group in groups:
            if not (self._committed(group) or self._assigned(group)):
                raise ConfigError(
                    f"--wait-for: group {group!r} does not read topic {change.topic}. Check its name."
                )

    def ends(self) -> dict[PartitionId, int]:
        return consumer.offsets(self._cluster, {self._change.topic: self._change.old_partitions}, end=True)

    def obstacle(self, ends: dict[PartitionId, int]) -> str | None:
        for group in self._groups:
            # A member that learns of a partition only after its first records may start at its end.
            if 0 < len(self._assigned(group)) < self._change.new_partitions:
                return f"group {group} has not been assigned the new partitions"
            committed = self._committed(group)
            unread = {place: range(committed.get(place[1], 0), end) for place, end in ends.items()}
            # Offsets alone do not tell: the last ones may be transaction markers, or aborted or deleted records.
            with closing(consumer.read(self._cluster, unread)) as pages:
                if page := next(pages, None):
                    return f"group {group} has not read offset {page[0].offset()} of partition {page[0].partition()}"
        return None

    def _committed(self, group: str) -> dict[int, int]:
        partitions = [TopicPartition(self._change.topic, at) for at in range(self._change.old_partitions)]
        answers = self._cluster.admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group, partitions)], request_timeout=TIMEOUT
        )
        try:
            found = answers[group].result().topic_partitions
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.GROUP_AUTHORIZATION_FAILED:
                raise
            acl = self._cluster.settings.acl_command(f"--group {group}", "Describe")
            raise NeedsOperator(
                Reason.KAFKA_REFUSED, f"relayd may not see the offsets of group {group}. Run: {acl}"
            ) from None
        return {each.partition: each.offset for each in found if each.offset >= 0}

    def _assigned(self, group: str) -> set[int]:
        answer = self._cluster.admin.describe_consumer_groups([group], request_timeout=TIMEOUT)[group]
        return {
            each.partition
            for member in answer.result().members
            for each in member.assignment.topic_partitions
            if each.topic == self._change.topic
        }
