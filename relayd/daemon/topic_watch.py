"""Keeping the dispatcher's knowledge of topics true."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress

import structlog
from confluent_kafka import KafkaException

from relayd.core.dispatch import Dispatcher
from relayd.core.faults import NeedsOperator, Transient
from relayd.core.lanes import Topic, TopicFacts
from relayd.daemon.state import State
from relayd.daemon.tasks import Task, Worker, sleep
from relayd.kafka.topics import Cluster, Verdict

log = structlog.get_logger()

FIRST_PROBE, LONGEST_PROBE = 0.5, 15.0
REFRESH = 30.0
COOL = 300.0  # far below producer.id.expiration.ms


class TopicWatch:
    def __init__(self, state: State, cluster: Cluster, dispatcher: Dispatcher, batch_size: int) -> None:
        self.recovered = False  # a refused topic takes records again; cleared by whoever acts on it
        self._state = state
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._batch_size = batch_size
        self._urgent, self._background = Worker("topics", state.bell), Worker("probes", state.bell)
        self._topics: dict[str, Topic] = {}  # never forgotten: one may still have records waiting
        self._probes: dict[str, tuple[float, float]] = {}  # by refused topic: when next, and the last delay

    def learn(self, names: Collection[str]) -> Task[None]:
        """Look these up afresh. If the producer cannot serve one of them, this never ends; the session does."""
        if names:
            self._apply((yield from self._urgent.run(lambda: self._cluster.look_up(names))))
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
            with suppress(Transient, NeedsOperator, KafkaException):
                yield from self._probe(now)
                if now - refreshed > REFRESH:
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
            self._apply((yield from self._background.run(lambda: self._cluster.look_up(due, patient=False))))

    def _refresh(self) -> Task[None]:
        names = [name for (name,) in self._dispatcher.topics]
        self._apply((yield from self._background.run(lambda: self._cluster.describe(names))))

    def _apply(self, verdicts: Mapping[str, Verdict]) -> None:
        dispatcher = self._dispatcher
        for name, verdict in verdicts.items():
            if isinstance(verdict, TopicFacts):
                self._accept(name, verdict)
                continue
            if name not in dispatcher.refused:
                log.warning("topic takes no events", topic=name, cause=verdict.cause, detail=verdict.detail)
                self._probes[name] = time.monotonic() + FIRST_PROBE, FIRST_PROBE
            dispatcher.refused[name] = verdict
            dispatcher.topics.pop((name,), None)

    def _accept(self, name: str, facts: TopicFacts) -> None:
        topic = self._topics.get(name) or self._topics.setdefault(name, Topic(name, facts))
        self._state.smallest_limit = min(self._state.smallest_limit, facts.limit)
        if facts.partitions != topic.partitions:
            log.warning("partition count changed, which moves keys", topic=name, partitions=facts.partitions)
        if facts.partitions != topic.partitions or facts.limit < self._batch_size:
            self._state.renew = True
            return
        topic.learn(facts)
        self._dispatcher.topics[name,] = topic
        if self._dispatcher.refused.pop(name, None):
            log.info("topic takes events again", topic=name)
            del self._probes[name]
            topic.cool()
            self.recovered = True

    def close(self) -> None:
        self._urgent.close()
        self._background.close()
