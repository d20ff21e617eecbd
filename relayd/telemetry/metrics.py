"""Every metric. The daemon writes plain attributes, by batch; they become samples only when scraped."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Protocol

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from relayd.core.ack_tracker import Batch
from relayd.errors import Effect, Reason

VERSION = version("relayd")

HELP = {
    "active": "1 while this relay holds the slot.",
    "halted": "1 while the relay waits for an operator.",
    "postgres_up": "1 if Postgres answered the last poll.",
    "kafka_up": "1 if Kafka answered the last probe.",
    "errors": "Faults that relayd met.",
    "events_published": "Records delivered to Kafka.",
    "events_dropped": "Events that a route dropped.",
    "messages_ignored": "Logical messages ignored because they were not transactional.",
    "events_pending": "Records read from the slot and not yet delivered.",
    "delivery_latency_seconds": "From commit to Kafka's acknowledgement.",
    "oldest_unacked_age_seconds": "Time since the commit of the oldest undelivered event.",
    "slot_lag_bytes": "WAL written since the slot's confirmed position.",
    "slot_retained_bytes": "WAL that Postgres keeps for the slot.",
    "slot_safe_bytes": "WAL that can still be written before the slot is invalidated.",
    "slot_headroom_seconds": "Time until the slot is invalidated, if it stops and WAL grows as it does now.",
    "unused_partitions": "Partitions that were added to a topic, and that keys are not yet hashed over.",
    "rows_pruned": "Outbox rows deleted because they were delivered and old enough.",
    "partitions_pruned": "Outbox partitions dropped because they were delivered and old enough.",
    "dead_letters": "Stored events, counted once for each topic that they wait for.",
    "dead_letter_bytes": "Size of the stored events.",
    "oldest_dead_letter_age_seconds": "Time since the commit of the oldest dead letter.",
    "held_keys": "Keys that have a dead letter.",
    "dead_letter_retries": "Attempts to send a dead letter.",
    "build_info": "Always 1.",
}

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600)
MAX_TOPIC_LABELS = 1000
OTHER_TOPICS = "(other)"  # no topic can have this name

# Present from the start, so that `increase` sees the first error of each kind.
ERROR_KINDS = ("halt", *(reason for reason in Reason if reason.effect is Effect.RETRY))


class RelayStatus(Protocol):
    """What the gauges show of the relay's state. Nothing reads a metric to decide anything."""

    @property
    def active(self) -> bool: ...
    @property
    def halted(self) -> Reason | None: ...

    postgres_up: bool
    kafka_up: bool
    pending: int
    oldest_unacked_at: float | None


class Metrics(Collector):
    def __init__(self, relay: RelayStatus) -> None:
        self._relay = relay
        self.published: Counter[str] = Counter()
        self.dropped = 0
        self.ignored_messages = 0
        self.errors = Counter(dict.fromkeys(ERROR_KINDS, 0))
        self.slot_lag: int | None = None
        self.slot_retained: int | None = None
        self.slot_safe_bytes: int | None = None
        self.slot_headroom: float | None = None
        self.unused_partitions: Mapping[str, int] = {}
        self.rows_pruned = 0
        self.partitions_pruned = 0
        self.dead_letters: Mapping[str, int] = {}
        self.dead_letter_bytes = 0
        self.oldest_dead_letter_at: float | None = None
        self.held_keys = 0
        self.retries = 0
        self._latency_counts = [0] * (len(LATENCY_BUCKETS) + 1)
        self._latency_sum = 0.0

    def count_batch(self, batch: Batch) -> None:
        self.dropped += batch.dropped
        self.ignored_messages += batch.ignored_messages
        published, topics, commit_times = self.published, batch.topics, batch.commit_times
        only_one = topics and topics.count(topics[0]) == len(topics)  # far quicker than counting each
        for topic, count in [(topics[0], len(topics))] if only_one else Counter(topics).items():
            label = topic if topic in published or len(published) < MAX_TOPIC_LABELS else OTHER_TOPICS
            published[label] += count
        if not commit_times:
            return
        now = time.time()
        commit_times.sort()
        self._latency_sum += max(now * len(commit_times) - sum(commit_times), 0)
        end = len(commit_times)
        for index in range(bisect_left(LATENCY_BUCKETS, now - commit_times[-1]), len(LATENCY_BUCKETS)):
            start = bisect_left(commit_times, now - LATENCY_BUCKETS[index], 0, end)
            self._latency_counts[index] += end - start
            if not (end := start):
                return
        self._latency_counts[-1] += end

    def collect(self) -> Iterator[Metric]:
        now, relay = time.time(), self._relay

        def age(since: float | None) -> float:
            return 0 if since is None else max(now - since, 0)

        gauges = {
            "active": relay.active,
            "postgres_up": relay.postgres_up,
            "kafka_up": relay.kafka_up,
            "events_pending": relay.pending,
            "oldest_unacked_age_seconds": age(relay.oldest_unacked_at),
            "slot_lag_bytes": self.slot_lag,
            "slot_retained_bytes": self.slot_retained,
            "slot_safe_bytes": self.slot_safe_bytes,
            "slot_headroom_seconds": self.slot_headroom,
            "dead_letter_bytes": self.dead_letter_bytes,
            "oldest_dead_letter_age_seconds": age(self.oldest_dead_letter_at),
            "held_keys": self.held_keys,
        }
        counters = {
            "events_dropped": self.dropped,
            "messages_ignored": self.ignored_messages,
            "dead_letter_retries": self.retries,
            "rows_pruned": self.rows_pruned,
            "partitions_pruned": self.partitions_pruned,
        }
        for kind, plain in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, value in plain.items():
                if value is not None:
                    yield kind(f"relayd_{name}", HELP[name], float(value))

        most_unused = Counter(self.unused_partitions).most_common(MAX_TOPIC_LABELS)
        for kind, name, label, values in (
            (GaugeMetricFamily, "build_info", "version", {VERSION: 1}),
            (GaugeMetricFamily, "halted", "reason", {halted: 1} if (halted := relay.halted) else {"none": 0}),
            (GaugeMetricFamily, "dead_letters", "cause", {"held": 0, **self.dead_letters}),
            (GaugeMetricFamily, "unused_partitions", "topic", dict(most_unused)),
            (CounterMetricFamily, "events_published", "topic", dict(self.published)),
            (CounterMetricFamily, "errors", "kind", dict(self.errors)),
        ):
            family = kind(f"relayd_{name}", HELP[name], labels=[label])
            for label_value, value in values.items():
                family.add_metric([label_value], value)
            yield family

        total, buckets = 0, []
        for bound, count in zip((*map(float, LATENCY_BUCKETS), "+Inf"), self._latency_counts, strict=True):
            total += count
            buckets.append((str(bound), total))
        yield HistogramMetricFamily(
            "relayd_delivery_latency_seconds",
            HELP["delivery_latency_seconds"],
            buckets,
            self._latency_sum,
        )
