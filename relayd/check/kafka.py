"""Whether Kafka will take the events, and keep them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from relayd.check.findings import Findings
from relayd.check.sample import Sample
from relayd.core.partition_queues import TopicInfo
from relayd.errors import Reason
from relayd.kafka import cursor_topic, inspection
from relayd.kafka.admin import TIMEOUT, Cluster, for_delivery
from relayd.kafka.clients import classify
from relayd.kafka.cursor_topic import CursorAddress
from relayd.kafka.inspection import Health
from relayd.kafka.producer import PARTITIONERS
from relayd.postgres.partition_counts import Count, in_use
from relayd.postgres.schema import SlotState
from relayd.relay.resume import address_of, cursor_lost
from relayd.settings.model import Settings
from relayd.text import format_bytes

MOST_TOPICS = 500
SMALL_LIMIT = 500_000  # bytes; about half of what a broker takes by default


@dataclass
class KafkaCheck:
    _cluster: Cluster
    _settings: Settings
    _slot_state: SlotState | None
    _counts: Mapping[str, Count]
    _sample: Sample
    _findings: Findings

    def __post_init__(self) -> None:
        kafka = self._settings.kafka
        self._metadata = self._cluster.admin.list_topics(timeout=TIMEOUT)
        self._broker = self._cluster.broker_config()
        self._server, self._acl = kafka.server_option, kafka.acl_command
        placeholder = CursorAddress.of(kafka, self._settings.postgres.slot, "ID")
        self._address = address_of(kafka, self._slot_state) if self._slot_state else placeholder

    def run(self) -> None:
        kafka, findings = self._settings.kafka, self._findings
        protocol = kafka.properties.get("security.protocol")
        security = protocol.get_secret_value().upper() if protocol else "PLAINTEXT"
        findings.ok(
            "connection",
            f"Kafka at {kafka.bootstrap_servers}, brokers: {len(self._metadata.brokers)}, {security}.",
        )
        if not security.startswith("SASL") and (kafka.username or kafka.password):
            findings.warn(
                "credentials",
                f"kafka.username and kafka.password are not used with {security}. In kafka.properties, set "
                "security.protocol to SASL_SSL, and sasl.mechanism.",
            )
        if self._settings.delivery != "exactly_once":
            self._topics(self._cursor_topic())
            return
        with ThreadPoolExecutor() as pool:
            attempt = pool.submit(inspection.transaction_error, kafka, f"{self._address.id}.check")
            self._topics(self._cursor_topic())
            if error := attempt.result():
                prefix = f"relayd.{self._settings.postgres.slot}."
                fix = self._acl(f"--transactional-id {prefix} --resource-pattern-type prefixed", "Write")
                findings.fail(
                    "transactions",
                    f"No transaction could be started. {classify(error)}",
                    fix if "AUTHORIZ" in error.name() else None,
                )
        wanted = int(self._broker.get("transaction.state.log.replication.factor", 1))
        if wanted > len(self._metadata.brokers) and "__transaction_state" not in self._metadata.topics:
            findings.fail(
                "transactions",
                f"Kafka wants {wanted} replicas of its transaction log and has too few brokers, so no transaction "
                "can start. Add brokers, or lower transaction.state.log.replication.factor and "
                "transaction.state.log.min.isr on them.",
            )

    def _alter(self, names: Sequence[str], setting: str) -> str:
        return "\n".join(
            f"kafka-configs.sh {self._server} --alter --topic {name} --add-config {setting}"
            for name in names[:5]
        )

    def _topics(self, own: list[str]) -> None:
        findings, largest = self._findings, self._sample.largest
        sent_to = sorted(self._counts.keys() & self._metadata.topics.keys())
        names = list(
            dict.fromkeys([*sorted(largest), *self._sample.matching(self._metadata.topics), *sent_to])
        )
        if len(names) > MOST_TOPICS:
            findings.warn("topics", f"Only {MOST_TOPICS} of {len(names)} topics were examined.")
        usable: dict[str, TopicInfo] = {}
        for name, found in self._cluster.describe(names[:MOST_TOPICS]).items():
            status = for_delivery(name, found, self._settings.delivery)
            if isinstance(status, TopicInfo):
                usable[name] = status
            elif status.cause == Reason.MISSING_TOPIC:
                self._missing(name)
            else:
                fix = self._acl(f"--topic {name}", "Write", "DescribeConfigs")
                (findings.fail if name in largest else findings.warn)(
                    status.cause,
                    f"Events for {name} would wait as dead letters: {status.detail}.",
                    fix if status.cause == Reason.NOT_AUTHORIZED else None,
                )
        if not names:
            findings.ok("topics", "No topic is known yet: the routes take the names from rows.")
            auto_create = self._broker.get("auto.create.topics.enable") != "false"
            if not (self._settings.kafka.create_topics or auto_create):
                findings.warn(
                    Reason.MISSING_TOPIC,
                    "No topic matches the routes, and Kafka creates none by itself, so events would wait as dead "
                    "letters. Create the topics, or set kafka.create_topics.",
                )
        if usable:
            limit = format_bytes(min(info.limit for info in usable.values()))
            findings.ok("topics", f"relayd may write records of up to {limit} to {_some(list(usable))}.")
        health = inspection.health(self._cluster, [*usable, *own])
        self._sizes(usable)
        self._durability(health)
        self._order(usable, health)

    def _missing(self, name: str) -> None:
        findings, absent = self._findings, f"Topic {name} does not exist"
        fix = f"kafka-topics.sh {self._server} --create --topic {name} --partitions 6"
        if not self._cluster.creates_topics():
            message = "so its events would wait as dead letters. Set kafka.create_topics, or run:"
            findings.fail(Reason.MISSING_TOPIC, f"{absent}, {message}", fix)
        elif error := self._cluster.create([name], validate_only=True).get(name):
            why = error.str()
            findings.fail(
                Reason.MISSING_TOPIC, f"{absent}, and relayd could not create it: {why.rstrip('.')}.", fix
            )
        else:
            findings.ok(Reason.MISSING_TOPIC, f"{absent} yet; relayd will create it.")

    def _sizes(self, usable: dict[str, TopicInfo]) -> None:
        for name, info in usable.items():
            largest = self._sample.largest.get(name, 0)
            if info.limit < max(largest, SMALL_LIMIT):
                found = f", and a sampled row makes one of {format_bytes(largest)}" * (largest > info.limit)
                self._findings.warn(
                    "size_limit",
                    f"Topic {name} takes records of up to {format_bytes(info.limit)}{found}. Larger ones become "
                    "dead letters. Unless message.max.bytes in kafka.properties sets that limit, raise it with:",
                    self._alter([name], f"max.message.bytes={max(2 * largest, 1_048_588)}"),
                )

    def _durability(self, health: dict[str, Health]) -> None:
        def having(flaw: Callable[[Health], bool]) -> list[str]:
            return [name for name, topic in health.items() if flaw(topic)]

        findings, lost = self._findings, "can lose events that relayd has confirmed"
        if names := having(lambda t: t.in_sync < min(t.min_in_sync, t.replicas)):
            findings.fail(
                "in_sync",
                f"Too few replicas of {_some(names)} are in sync to take writes. Bring the brokers back:",
                f"kafka-topics.sh {self._server} --describe --under-min-isr-partitions",
            )
        if names := having(lambda t: t.replicas < 3):
            findings.warn(
                "replication",
                f"With fewer than 3 replicas of {_some(names)}, losing a broker stops writes or {lost}. "
                "Add replicas with kafka-reassign-partitions.sh.",
            )
        if names := having(lambda t: t.replicas >= 3 and t.min_in_sync < 2):
            message = f"One replica alone may acknowledge writes to {_some(names)}, which {lost}."
            findings.warn("in_sync", message, self._alter(names, "min.insync.replicas=2"))
        if names := having(lambda t: t.min_in_sync > t.replicas):
            message = f"min.insync.replicas exceeds the replicas of {_some(names)}; some brokers then refuse writes."
            least = max(min(health[name].replicas for name in names) - 1, 1)
            findings.warn("in_sync", message, self._alter(names, f"min.insync.replicas={least}"))
        if names := having(lambda t: t.unclean_election):
            message = f"A replica that is behind may become leader of {_some(names)}, which {lost}."
            findings.warn(
                "unclean_election", message, self._alter(names, "unclean.leader.election.enable=false")
            )

    def _order(self, usable: dict[str, TopicInfo], health: dict[str, Health]) -> None:
        kafka = self._settings.kafka
        counts = {name: in_use(self._counts, name, info) for name, info in usable.items()}
        for name, info in usable.items():
            if counts[name] < info.partitions and not info.compacted:
                self._findings.warn(
                    "unused_partitions",
                    f"Topic {name} has {info.partitions} partitions. relayd keeps hashing keys over {counts[name]}, "
                    "so that none moves. To use them all once the consumers have caught up, run:",
                    f"relayd repartition {name} --wait-for GROUP",
                )
        counts = {name: count for name, count in counts.items() if count > 1 and health[name].readable}
        if not (counts and self._sample.by_key):
            return
        partitioner = PARTITIONERS[kafka.partitioner]
        keys = inspection.oldest_keys(kafka, counts)
        if moved := sorted({name for name, place, key in keys if partitioner(key, counts[name]) != place}):
            self._findings.warn(
                "keys_moved",
                f"Old records of {_some(moved)} are not in the partition where their keys go now, so a consumer can "
                "meet a key's events out of order until it has read past those. Either it was repartitioned, or the "
                f"earlier producer did not use {kafka.partitioner}: then set kafka.partitioner to match it.",
            )

    def _cursor_topic(self) -> list[str]:
        """A list with the cursor topic's name, or an empty one if it does not exist."""
        with self._findings.noting_faults():
            if cursor_topic.find_topic(self._cluster, self._address):
                return [self._address.topic]
            if self._slot_state and self._slot_state.has_checkpoint:
                raise cursor_lost(self._address, self._slot_state)
            cursor_topic.create_topic(self._cluster, self._address, validate_only=True)
            self._findings.ok("cursor_topic", "relayd will create a topic for its checkpoint.")
        return []


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
