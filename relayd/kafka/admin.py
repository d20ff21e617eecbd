"""Asking the cluster about itself and its topics, and creating those that are missing. These calls block."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeAlias

import structlog
from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from relayd.core.dead_letter import Rejection
from relayd.core.partition_queues import TopicInfo
from relayd.errors import Reason, Transient
from relayd.kafka.clients import Diagnostics, classify, client_settings
from relayd.settings.model import KafkaSettings

log = structlog.get_logger()

TopicStatus: TypeAlias = TopicInfo | Rejection

CURSOR_TOPIC_PREFIX = "relayd.cursor."
REPLICAS = 3
LARGEST_REQUEST = 100_000_000  # just under what a broker reads by default
TIMEOUT = 10.0
_FRAMING = 128  # a batch's header and one record's, with room to spare
_TIMESTAMP_MARGIN = 120_000  # ms: metadata ages, and a record waits, before the broker checks it


class Cluster:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.diagnostics = Diagnostics()
        config = client_settings(settings, self.diagnostics) | {"allow.auto.create.topics": False}
        try:
            self.admin = AdminClient(config)
        except KafkaException as error:
            raise classify(error.args[0]) from None
        self._largest = int(config.get("message.max.bytes", LARGEST_REQUEST))

    def require_reachable(self, timeout: float = 3) -> None:
        self.diagnostics.refusal = None
        answer = self.admin.describe_cluster(request_timeout=timeout)
        while True:
            done = wait([answer], 0.05).done
            self.admin.poll(0)
            if done and not answer.exception():
                self.diagnostics.last_error = None
                return
            if self.diagnostics.refusal:
                raise self.diagnostics.refusal
            if done:
                raise Transient(
                    Reason.KAFKA,
                    f"Cannot reach Kafka at {self.settings.bootstrap_servers}.{self.diagnostics.explanation()}",
                )

    def describe(self, names: Collection[str]) -> dict[str, TopicStatus]:
        """Each topic's limits, or its rejection. An outage raises, and is never a rejection."""
        if not names:
            return {}
        topics, configs = self.describe_topics(names), self._describe_configs(ResourceType.TOPIC, names)
        return {name: self._status(name, topics[name], config) for name, config in configs.items()}

    def describe_topics(self, names: Collection[str]) -> dict[str, Future[Any]]:
        topics = TopicCollection(list(names))
        return self.admin.describe_topics(topics, include_authorized_operations=True, request_timeout=TIMEOUT)

    def _describe_configs(self, kind: ResourceType, names: Collection[str]) -> dict[str, Future[Any]]:
        resources = [ConfigResource(kind, name) for name in names]
        answers = self.admin.describe_configs(resources, request_timeout=TIMEOUT)
        return {resource.name: answer for resource, answer in answers.items()}

    def _status(self, name: str, described: Future[Any], configured: Future[Any]) -> TopicStatus:
        try:
            topic = described.result()
            allowed = topic.authorized_operations
            if allowed and not {AclOperation.WRITE, AclOperation.ALL} & set(allowed):
                return _not_authorized(name)
            config = {key: entry.value for key, entry in configured.result().items()}
        except KafkaException as error:
            return self._rejection(name, error.args[0])
        if not topic.partitions:
            return _missing(name)
        now = int(time.time() * 1000)
        before, after = (
            int(config.get(f"message.timestamp.{side}.max.ms") or 2**63) for side in ("before", "after")
        )
        timestamps = range(now - before + min(_TIMESTAMP_MARGIN, before // 2), now + after)
        return TopicInfo(
            len(topic.partitions),
            min(int(config.get("max.message.bytes") or 1_048_588), self._largest) - _FRAMING,
            "compact" in (config.get("cleanup.policy") or ""),
            range(2**63) if config.get("message.timestamp.type") == "LogAppendTime" else timestamps,
            "delete" in (config.get("cleanup.policy") or "delete"),
            str(topic.topic_id),
        )

    def _rejection(self, name: str, error: KafkaError) -> Rejection:
        match error.code():
            case KafkaError.UNKNOWN_TOPIC_OR_PART | KafkaError._UNKNOWN_TOPIC:
                return _missing(name)
            case KafkaError.TOPIC_AUTHORIZATION_FAILED:
                return _not_authorized(name)
            case KafkaError.TOPIC_EXCEPTION:
                return Rejection(
                    Reason.ILLEGAL_TOPIC, f"Kafka does not allow a topic named {name}: {error.str()}"
                )
        raise classify(error)

    def configs(self, kind: ResourceType, names: Collection[str]) -> dict[str, dict[str, str]]:
        return {
            name: {key: entry.value for key, entry in answer.result().items() if entry.value is not None}
            for name, answer in self._describe_configs(kind, names).items()
        }

    def broker_config(self) -> dict[str, str]:
        """One broker's config. Empty if this principal may not see it."""
        broker = str(self.admin.describe_cluster(request_timeout=TIMEOUT).result().nodes[0].id)
        try:
            return self.configs(ResourceType.BROKER, [broker])[broker]
        except KafkaException as failure:
            if failure.args[0].code() < 0:  # a client-side error: no broker answered
                raise
            return {}

    def look_up(self, names: Collection[str]) -> dict[str, TopicStatus]:
        """Like `describe` for topics that events go to, creating the missing ones where that is allowed."""
        reserved = Rejection(
            Reason.ILLEGAL_TOPIC, f"topics that start with {CURSOR_TOPIC_PREFIX} are relayd's own"
        )
        statuses: dict[str, TopicStatus] = {n: reserved for n in names if n.startswith(CURSOR_TOPIC_PREFIX)}
        statuses |= self.describe([name for name in names if name not in statuses])
        missing = missing_among(statuses)
        if not (missing and self.creates_topics()):
            return statuses
        errors = self.create(missing)
        for name, error in errors.items():
            detail = f"topic {name} does not exist, and relayd could not create it: {error.str()}"
            statuses[name] = Rejection(Reason.MISSING_TOPIC, detail)
        return statuses | self.await_topics([name for name in missing if name not in errors])

    def creates_topics(self) -> bool:
        """If the broker would auto-create them, relayd does it instead, since Kafka's default is one replica."""
        wanted = self.settings.create_topics
        return bool(wanted) or self.broker_config().get("auto.create.topics.enable") != "false"

    def create(
        self,
        names: Collection[str],
        partitions: int | None = None,
        config: Mapping[str, str] = {},
        *,
        validate_only: bool = False,
    ) -> dict[str, KafkaError]:
        """Returns the broker's reason for each topic that it would not create.

        The replication factor is lowered only when the cluster refuses it. A count of the brokers would leave out
        any that are down just now.
        """
        wanted, broker = self.settings.create_topics, self.broker_config()
        partitions = partitions or (wanted.partitions if wanted else -1)
        replicas, in_sync = (wanted.replication, wanted.min_insync_replicas) if wanted else (None, None)
        most = max(REPLICAS, int(broker.get("default.replication.factor", 1)), in_sync or 1)
        usual_in_sync = max(2, int(broker.get("min.insync.replicas", 1)))

        def attempt(topics: Collection[str], factor: int, extra: dict[str, str]) -> dict[str, KafkaError]:
            new = [NewTopic(name, partitions, factor, config={**config, **extra}) for name in topics]
            return self._create(new, validate_only) if new else {}

        errors: dict[str, KafkaError] = {}
        for factor in [replicas] if replicas else range(most, (in_sync or 1) - 1, -1):
            least = in_sync or max(min(usual_in_sync, factor - 1), 1)
            failed = attempt(names, factor, {"min.insync.replicas": str(least)})
            if not in_sync:  # some managed services fix that setting themselves, and refuse to be given it
                again = _refused_for(failed, KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG)
                failed = {name: failed[name] for name in failed.keys() - again} | attempt(again, factor, {})
            errors = {name: errors[name] for name in errors.keys() - set(names)} | failed
            names = _refused_for(failed, KafkaError.INVALID_REPLICATION_FACTOR)
        return errors

    def _create(self, topics: list[NewTopic], validate_only: bool) -> dict[str, KafkaError]:
        answers = self.admin.create_topics(topics, validate_only=validate_only, request_timeout=TIMEOUT)
        errors = {}
        for topic in topics:
            try:
                answers[topic.topic].result()
                if not validate_only:
                    log.info("topic created", topic=topic.topic, replicas=topic.replication_factor)
            except KafkaException as failure:
                error = failure.args[0]
                if error.code() < 0:  # a client-side error: no broker answered
                    raise classify(error) from None
                if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    errors[topic.topic] = error
        return errors

    def await_topics(self, names: Collection[str]) -> dict[str, TopicStatus]:
        deadline = time.monotonic() + TIMEOUT
        statuses = self.describe(names)
        while (missing := missing_among(statuses)) and time.monotonic() < deadline:
            time.sleep(0.02)
            statuses |= self.describe(missing)
        return statuses


def for_delivery(name: str, status: TopicStatus, delivery: str) -> TopicStatus:
    """Compacted topics need exactly-once: only a transaction fences a paused relay, whose late repeat would stay."""
    if isinstance(status, TopicInfo) and status.compacted and delivery != "exactly_once":
        return Rejection(
            Reason.COMPACTED_TOPIC,
            f"topic {name} is compacted, so a repeat that arrives late would stay as its key's last value; "
            "set `delivery: exactly_once`",
        )
    return status


def _refused_for(errors: Mapping[str, KafkaError], *codes: int) -> list[str]:
    return [name for name, error in errors.items() if error.code() in codes]


def _missing(name: str) -> Rejection:
    return Rejection(
        Reason.MISSING_TOPIC, f"topic {name} does not exist; create it, or set kafka.create_topics"
    )


def _not_authorized(name: str) -> Rejection:
    return Rejection(
        Reason.NOT_AUTHORIZED, f"relayd needs the ACLs Write and DescribeConfigs on topic {name}"
    )


def missing_among(statuses: Mapping[str, TopicStatus]) -> list[str]:
    return [
        name for name, v in statuses.items() if isinstance(v, Rejection) and v.cause == Reason.MISSING_TOPIC
    ]
