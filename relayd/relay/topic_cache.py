"""Keeping the dispatcher's knowledge of topics true."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

import structlog
from confluent_kafka import KafkaException

from relayd.core.dead_letter import Refusal
from relayd.core.dispatch import Dispatcher
from relayd.core.partition_queues import Topic, TopicFacts
from relayd.errors import Fault, Reason
from relayd.kafka.admin import Cluster, Verdict, for_delivery
from relayd.kafka.consumer import offsets
from relayd.postgres import partition_counts
from relayd.postgres.partition_counts import Count
from relayd.postgres.schema import Repartition
from relayd.relay.committer import Settler
from relayd.relay.database import StoreAccess
from relayd.relay.state import State
from relayd.relay.tasks import Task, Worker, sleep

log = structlog.get_logger()

FIRST_PROBE, LONGEST_PROBE = 0.5, 15.0
SHORTEST_REFRESH, LONGEST_REFRESH = 2.0, 30.0  # a tenth of a second for each topic, within these
COOL = 300.0  # far below producer.id.expiration.ms


class TopicWatch:
    def __init__(
        self,
        state: State,
        cluster: Cluster,
        dispatcher: Dispatcher,
        batch_size: int,
        access: StoreAccess,
        settler: Settler,
        counts: dict[str, Count],
    ) -> None:
        self.recovered = False  # a refused topic takes records again; cleared by whoever acts on it
        self._state = state
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._batch_size = batch_size
        self._access = access
        self._settler = settler
        self._counts = counts
        self._request: Repartition | None = None
        self._paused: str | None = None  # the topic that is being repartitioned
        self._urgent, self._background = Worker("topics", state.bell), Worker("probes", state.bell)
        self._topics: dict[str, Topic] = {}  # never forgotten: one may still have records waiting
        self._probes: dict[str, tuple[float, float]] = {}  # by refused topic: when next, and the last delay

    def learn(self, names: Collection[str]) -> Task[None]:
        """Look these up afresh. If the producer cannot serve one of them, this never ends; the session does."""
        if names:
            yield from self._apply((yield from self._urgent.run(lambda: self._cluster.look_up(names))))
        while self._state.renew:
            yield

    def upkeep(self) -> Task[None]:
        refreshed = cooled = time.monotonic()
        while True:
            yield from sleep(FIRST_PROBE / 2)
            now = time.monotonic()
            if now - cooled > COOL:
                cooled = now
                for topic in self._topics.values():
                    topic.cool()
            # An outage is for the records to notice.
            with suppress(Fault, KafkaException):
                yield from self._probe(now)
                if now - refreshed > min(max(len(self._counts) / 10, SHORTEST_REFRESH), LONGEST_REFRESH):
                    refreshed = now
                    yield from self._refresh()

    def _probe(self, now: float) -> Task[None]:
        due = []
        for name in [name for name, (when, _) in self._probes.items() if when <= now]:
            if name in self._dispatcher.holds.topics:
                delay = min(self._probes[name][1] * 2, LONGEST_PROBE)
                self._probes[name] = now + delay, delay
                due.append(name)
            else:  # no letter waits for it, so the next event may as well ask
                del self._probes[name], self._dispatcher.refused[name]
        if due:
            yield from self._apply((yield from self._background.run(lambda: self._cluster.look_up(due))))

    def _refresh(self) -> Task[None]:
        counts = dict(self._counts)
        verdicts = yield from self._background.run(lambda: self._cluster.describe(counts))
        if counts != self._counts:
            return  # a look-up has overtaken this one
        self._state.metrics.unused_partitions = {
            name: facts.partitions - partition_counts.in_use(counts, name, facts)
            for name, facts in verdicts.items()
            if isinstance(facts, TopicFacts)
        }
        yield from self._apply({name: verdicts[name] for (name,) in self._dispatcher.topics})

    def follow(self, request: Repartition | None) -> None:
        """`request` is the one that is open now."""
        self._request = request

    def pause_on_request(self) -> Task[None]:
        """While a topic is repartitioned, its events wait as dead letters, and other topics flow."""
        store, call, slot = self._access.store, self._access.call, self._state.settings.postgres.slot
        while True:
            if request := self._request:
                self._paused = request.topic
                self._refuse(request.topic, _repartitioning(request.topic))
                yield from self._settler.settled()
                drained = partial(partition_counts.report_drained, request_id=request.id)
                yield from call(partial(store.write, change=drained))
                while self._request and self._request.id == request.id:
                    yield
                self._counts |= yield from call(partial(partition_counts.read_counts, slot=slot))
                self._paused = None
                yield from self.learn([request.topic])
            yield

    def _apply(self, found: Mapping[str, Verdict]) -> Task[None]:
        delivery = self._state.settings.delivery
        verdicts = {name: for_delivery(name, verdict, delivery) for name, verdict in found.items()}
        usable = {name: facts for name, facts in verdicts.items() if isinstance(facts, TopicFacts)}
        for name, facts in usable.items():
            self._state.smallest_limit = min(self._state.smallest_limit, facts.limit)
            known = self._topics[name].facts if name in self._topics else facts
            if (facts.id, facts.partitions) != (known.id, known.partitions) or facts.limit < self._batch_size:
                self._state.renew = True  # the producer has the old metadata, or too large a batch size
                return
        yield from self._store_counts(usable)
        for name, verdict in verdicts.items():
            if name == self._paused:
                self._refuse(name, _repartitioning(name))
            elif isinstance(verdict, TopicFacts):
                self._accept(name, verdict)
            else:
                self._refuse(name, verdict)

    def _store_counts(self, topics: Mapping[str, TopicFacts]) -> Task[None]:
        """Before a topic's first record, so that every later relay hashes its keys the same way."""
        new = {}
        for name, facts in topics.items():
            old = self._counts.get(name)
            if old and old.applies_to(facts):
                continue
            new[name] = Count(facts.id, facts.partitions)
            # It was made again. A relay that was running may have written to it by the old count before it noticed.
            if old and old.partitions < facts.partitions:
                ends = yield from self._urgent.run(
                    partial(offsets, self._cluster, {name: old.partitions}, end=True)
                )
                if any(ends.values()):
                    new[name] = Count(facts.id, old.partitions)
        if new:
            change = partial(partition_counts.save_counts, counts=new)
            yield from self._access.call(partial(self._access.store.write, change=change))
            self._counts |= new

    def _refuse(self, name: str, refusal: Refusal) -> None:
        if name not in self._dispatcher.refused:
            log.warning("topic takes no events", topic=name, cause=refusal.cause, detail=refusal.detail)
            self._probes[name] = time.monotonic() + FIRST_PROBE, FIRST_PROBE
        self._dispatcher.refused[name] = refusal
        self._dispatcher.topics.pop((name,), None)

    def _accept(self, name: str, facts: TopicFacts) -> None:
        topic = self._topics.get(name) or self._topics.setdefault(name, Topic(name, facts))
        topic.learn(facts)
        topic.partitions = self._counts[name].partitions
        self._dispatcher.topics[name,] = topic
        if self._dispatcher.refused.pop(name, None):
            log.info("topic takes events again", topic=name)
            del self._probes[name]
            topic.cool()
            self.recovered = True

    def close(self) -> None:
        self._state.metrics.unused_partitions = {}
        self._urgent.close()
        self._background.close()


def _repartitioning(name: str) -> Refusal:
    return Refusal(
        Reason.REPARTITIONING, f"`relayd repartition` has paused topic {name} while its consumers catch up"
    )
