"""Keeping the dispatcher's knowledge of topics true."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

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
from relayd.postgres.schema import Repartition
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task, Worker, sleep

log = structlog.get_logger()

FIRST_PROBE, LONGEST_PROBE = 0.5, 15.0
SHORTEST_REFRESH, LONGEST_REFRESH = 2.0, 30.0  # a tenth of a second for each topic, within these
SEQUENCE_LIFETIME = 300.0  # far below producer.id.expiration.ms


class TopicCache:
    def __init__(
        self,
        state: RelayState,
        cluster: Cluster,
        dispatcher: Dispatcher,
        batch_size: int,
        database: Database,
        committer: Committer,
        counts: dict[str, Count],
    ) -> None:
        self.recovered = False  # a refused topic takes records again; cleared by whoever acts on it
        self._state = state
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._batch_size = batch_size
        self._database = database
        self._committer = committer
        self._counts = counts
        self._request: Repartition | None = None
        self._paused: str | None = None  # the topic that is being repartitioned
        self._urgent, self._background = Worker("topics", state.wakeup), Worker("probes", state.wakeup)
        self._topics: dict[str, Topic] = {}  # never forgotten: one may still have records waiting
        self._probes: dict[str, tuple[float, float]] = {}  # by refused topic: when next, and the last delay

    def learn(self, names: Collection[str]) -> Task[None]:
        """Look these up afresh. If the producer cannot serve one of them, this never ends; the session does."""
        if names:
            yield from self._apply((yield from self._urgent.run(lambda: self._cluster.look_up(names))))
        while self._state.renew:
            yield

    def upkeep(self) -> Task[None]:
        refreshed = reset_at = time.monotonic()
        while True:
            yield from sleep(FIRST_PROBE / 2)
            now = time.monotonic()
            if now - reset_at > SEQUENCE_LIFETIME:
                reset_at = now
                for topic in self._topics.values():
                    topic.reset_sequences()
            # An outage is for the records to notice.
            with suppress(Fault, KafkaException):
                yield from self._probe(now)
                if now - refreshed > min(max(len(self._counts) / 10, SHORTEST_REFRESH), LONGEST_REFRESH):
                    refreshed = now
                    yield from self._refresh()

    def _probe(self, now: float) -> Task[None]:
        due = []
        for name in [name for name, (when, _) in self._probes.items() if when <= now]:
            if name in self._dispatcher.blocked.topics:
                delay = min(self._probes[name][1] * 2, LONGEST_PROBE)
                self._probes[name] = now + delay, delay
                due.append(name)
            else:  # no letter waits for it, so the next event may as well ask
                del self._probes[name], self._dispatcher.rejected[name]
        if due:
            yield from self._apply((yield from self._background.run(lambda: self._cluster.look_up(due))))

    def _refresh(self) -> Task[None]:
        counts = dict(self._counts)
        verdicts = yield from self._background.run(lambda: self._cluster.describe(counts))
        if counts != self._counts:
            return  # a look-up has overtaken this one
        self._state.metrics.unused_partitions = {
            name: info.partitions - partition_counts.in_use(counts, name, info)
            for name, info in verdicts.items()
            if isinstance(info, TopicInfo)
        }
        yield from self._apply({name: verdicts[name] for (name,) in self._dispatcher.topics})

    def follow(self, request: Repartition | None) -> None:
        """`request` is the one that is open now."""
        self._request = request

    def pause_on_request(self) -> Task[None]:
        """While a topic is repartitioned, its events wait as dead letters, and other topics flow."""
        store, call, slot = self._database.store, self._database.call, self._state.settings.postgres.slot
        while True:
            if request := self._request:
                self._paused = request.topic
                self._reject(request.topic, _repartitioning(request.topic))
                yield from self._committer.committed()
                drained = partial(partition_counts.report_drained, request_id=request.id)
                yield from call(partial(store.write, change=drained))
                while self._request and self._request.id == request.id:
                    yield
                self._counts |= yield from call(partial(partition_counts.read_counts, slot=slot))
                self._paused = None
                yield from self.learn([request.topic])
            yield

    def _apply(self, found: Mapping[str, TopicStatus]) -> Task[None]:
        delivery = self._state.settings.delivery
        verdicts = {name: for_delivery(name, verdict, delivery) for name, verdict in found.items()}
        usable = {name: info for name, info in verdicts.items() if isinstance(info, TopicInfo)}
        for name, info in usable.items():
            self._state.smallest_limit = min(self._state.smallest_limit, info.limit)
            known = self._topics[name].info if name in self._topics else info
            if (info.id, info.partitions) != (known.id, known.partitions) or info.limit < self._batch_size:
                self._state.renew = True  # the producer has the old metadata, or too large a batch size
                return
        yield from self._store_counts(usable)
        for name, verdict in verdicts.items():
            if name == self._paused:
                self._reject(name, _repartitioning(name))
            elif isinstance(verdict, TopicInfo):
                self._accept(name, verdict)
            else:
                self._reject(name, verdict)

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
            change = partial(partition_counts.save_counts, counts=new)
            yield from self._database.call(partial(self._database.store.write, change=change))
            self._counts |= new

    def _reject(self, name: str, rejection: Rejection) -> None:
        if name not in self._dispatcher.rejected:
            log.warning("topic takes no events", topic=name, cause=rejection.cause, detail=rejection.detail)
            self._probes[name] = time.monotonic() + FIRST_PROBE, FIRST_PROBE
        self._dispatcher.rejected[name] = rejection
        self._dispatcher.topics.pop((name,), None)

    def _accept(self, name: str, info: TopicInfo) -> None:
        topic = self._topics.get(name) or self._topics.setdefault(name, Topic(name, info))
        topic.learn(info)
        topic.partitions = self._counts[name].partitions
        self._dispatcher.topics[name,] = topic
        if self._dispatcher.rejected.pop(name, None):
            log.info("topic takes events again", topic=name)
            del self._probes[name]
            topic.reset_sequences()
            self.recovered = True

    def close(self) -> None:
        self._state.metrics.unused_partitions = {}
        self._urgent.close()
        self._background.close()


def _repartitioning(name: str) -> Rejection:
    return Rejection(
        Reason.REPARTITIONING, f"`relayd repartition` has paused topic {name} while its consumers catch up"
    )
