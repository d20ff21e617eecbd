"""Keeping what the dispatcher knows of each topic up to date."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from threading import Event

import structlog
from confluent_kafka import KafkaException

from relayd.core.dead_letter import Rejection
from relayd.core.dispatch import Dispatcher
from relayd.core.partition_queues import Topic, TopicInfo
from relayd.errors import Fault, Reason
from relayd.kafka.admin import Cluster, TopicStatus, for_delivery
from relayd.kafka.consumer import offsets
from relayd.postgres import partition_counts
from relayd.postgres.partition_counts import Count
from relayd.relay.database import Database
from relayd.relay.job import Job
from relayd.relay.state import RelayState
from relayd.relay.tasks import Backoff, Task, Worker, sleep
from relayd.telemetry.throttle import Throttle

log = structlog.get_logger()

FIRST_PROBE, LONGEST_PROBE = 0.5, 15.0  # of a topic that takes nothing
SHORTEST_REFRESH, LONGEST_REFRESH = 2.0, 30.0  # a tenth of a second for each topic, within these
SEQUENCE_LIFETIME = 300.0  # far below producer.id.expiration.ms


class TopicCache(Job):
    def __init__(
        self,
        state: RelayState,
        cluster: Cluster,
        dispatcher: Dispatcher,
        database: Database,
        counts: dict[str, Count],
        batch_size: int,
        restart: Event,
    ) -> None:
        self.recoveries = 0  # how often a topic has begun to take records again
        self._state = state
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._database = database
        self._counts = counts
        self._batch_size = batch_size
        self._restart = restart
        self._urgent, self._background = Worker("topics", state.wakeup), Worker("probes", state.wakeup)
        self._topics: dict[str, Topic] = {}  # never forgotten: one may still have records waiting
        self._probes: dict[str, tuple[float, Backoff]] = {}  # by rejected topic, when to look again
        self._paused: str | None = None  # the topic that is being repartitioned

    def look_up(self, names: Collection[str]) -> Task[None]:
        """Afresh. If one of them needs a new producer, this never returns, and the session restarts."""
        if names:
            yield from self._apply((yield from self._urgent.run(lambda: self._cluster.look_up(names))))
        while self._restart.is_set():
            yield

    def pause(self, name: str) -> None:
        self._paused = name
        detail = f"`relayd repartition` has paused topic {name} while its consumers catch up"
        self._reject(name, Rejection(Reason.REPARTITIONING, detail))

    def resume(self, name: str) -> Task[None]:
        """With the partition count that is stored now."""
        slot = self._state.settings.postgres.slot
        self._counts |= yield from self._database.call(partial(partition_counts.read_counts, slot=slot))
        self._paused = None
        yield from self.look_up([name])

    def run(self) -> Task[None]:
        refreshed_at, expiry = time.monotonic(), Throttle(SEQUENCE_LIFETIME)
        while True:
            yield from sleep(FIRST_PROBE / 2)
            for topic in self._topics.values() if expiry.due() else ():
                topic.reset_sequences()
            with suppress(Fault, KafkaException):  # an outage shows when records are not acknowledged
                yield from self._probe(now := time.monotonic())
                if now - refreshed_at > min(max(len(self._counts) / 10, SHORTEST_REFRESH), LONGEST_REFRESH):
                    refreshed_at = now
                    yield from self._refresh()

    def _probe(self, now: float) -> Task[None]:
        due = []
        for name, (when, backoff) in list(self._probes.items()):
            if when <= now and name in self._dispatcher.blocked.topics:
                self._probes[name] = now + backoff.next(), backoff
                due.append(name)
            elif when <= now:  # no dead letter waits for it, so leave it until an event needs it
                del self._probes[name]
                self._dispatcher.set_topic(name, None)
        if due:
            yield from self._apply((yield from self._background.run(lambda: self._cluster.look_up(due))))

    def _refresh(self) -> Task[None]:
        counts = dict(self._counts)
        found = yield from self._background.run(lambda: self._cluster.describe(counts))
        if counts != self._counts:
            return  # a look-up finished meanwhile, and knows better
        self._state.metrics.unused_partitions = {
            name: info.partitions - partition_counts.in_use(counts, name, info)
            for name, info in found.items()
            if isinstance(info, TopicInfo) and not info.compacted  # which cannot be repartitioned
        }
        yield from self._apply({name: found[name] for (name,) in self._dispatcher.topics})

    def _apply(self, found: Mapping[str, TopicStatus]) -> Task[None]:
        found = {
            name: for_delivery(name, each, self._state.settings.delivery) for name, each in found.items()
        }
        usable = {name: info for name, info in found.items() if isinstance(info, TopicInfo)}
        for name, info in usable.items():
            self._state.smallest_limit = min(self._state.smallest_limit, info.limit)
            known = self._topics[name].info if name in self._topics else info
            if (info.id, info.partitions) != (known.id, known.partitions) or info.limit < self._batch_size:
                self._restart.set()  # the producer has the old metadata, or too large a batch size
                return
        yield from self._store_counts(usable)
        for name, status in found.items():
            if name == self._paused:
                self.pause(name)
            elif isinstance(status, TopicInfo):
                self._accept(name, status)
            else:
                self._reject(name, status)

    def _store_counts(self, topics: Mapping[str, TopicInfo]) -> Task[None]:
        """Before a topic's first record, so that every later relay hashes its keys the same way."""
        new = {}
        for name, info in topics.items():
            old = self._counts.get(name)
            if old and old.applies_to(info):
                continue
            new[name] = Count(info.id, info.partitions)
            # It was made again. A relay that was running may have written to it by the old count before it noticed.
            if old and old.partitions < info.partitions:
                ends = yield from self._urgent.run(
                    partial(offsets, self._cluster, {name: old.partitions}, end=True)
                )
                if any(ends.values()):
                    new[name] = Count(info.id, old.partitions)
        if new:
            yield from self._database.write(partial(partition_counts.save_counts, counts=new))
            self._counts |= new

    def _reject(self, name: str, rejection: Rejection) -> None:
        if name not in self._probes:
            log.warning("topic takes no events", topic=name, cause=rejection.cause, detail=rejection.detail)
            backoff = Backoff(FIRST_PROBE, LONGEST_PROBE)
            self._probes[name] = time.monotonic() + backoff.next(), backoff
        self._dispatcher.set_topic(name, rejection)

    def _accept(self, name: str, info: TopicInfo) -> None:
        topic = self._topics.get(name) or self._topics.setdefault(name, Topic(name, info))
        topic.update(info, self._counts[name].partitions)
        self._dispatcher.set_topic(name, topic)
        if self._probes.pop(name, None):
            log.info("topic takes events again", topic=name)
            topic.reset_sequences()
            self.recoveries += 1

    def close(self) -> None:
        self._state.metrics.unused_partitions = {}
        self._urgent.close()
        self._background.close()
