"""The real stream reader, sender, committer and redrive job, in seeded interleavings with crashes."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from relayd.core.checkpoint import CheckpointRecord, resume_from
from relayd.core.dead_letter import Rejection
from relayd.core.dispatch import Lookup
from relayd.core.partition_queues import Topic, TopicInfo
from relayd.deadletters.job import RedriveJob
from relayd.errors import Reason
from relayd.relay import committer
from relayd.relay.job import Traffic
from relayd.relay.sender import Sender
from relayd.settings.model import DeadLetterSettings
from relayd.telemetry.metrics import Metrics
from tests.core import frames
from tests.relay import model

SEEDS_PER_TEST = 250
ROUTES = SimpleNamespace(routers=frames.ROUTERS, fingerprint="the same", dead_letters=DeadLetterSettings())


class Event(NamedTuple):
    number: int
    key: bytes
    topic: bytes
    kind: bytes  # `bad` matches no route, until it is edited to `plain`
    commit_lsn: int

    @property
    def topics(self):
        return {b"drop": [], b"both": ["a", "b"]}.get(self.kind, [self.topic.decode()])


def make_log(rng):
    """Transactions as (commit LSN, end LSN, events). One may end exactly where the next commits."""
    log, lsn, number = [], 10, 0
    for _ in range(rng.randint(1, 12)):
        lsn += rng.choice([0, 0, 5])
        events = []
        for _ in range(rng.choice([0, 1, 1, 2, 6])):
            number += 1
            kind = rng.choices([b"plain", b"both", b"drop", b"bad"], [12, 3, 1, 1])[0]
            events.append(Event(number, rng.choice([b"k", b"l", b"m"]), rng.choice([b"a", b"b"]), kind, lsn))
        log.append((lsn, lsn + 3, events))
        lsn += 3
    return log


class World:
    def __init__(self, seed, transactional):
        self.rng, self.transactional = random.Random(seed), transactional
        self.log = make_log(self.rng)
        self.end = self.log[-1][1] + 4
        self.events = [event for _, _, events in self.log for event in events]
        self.slot = [1]  # every position it has had
        self.kafka, self.store = model.Kafka(self.rng, transactional), model.Store(self.rng)
        self.replicated = 0  # the standby has the store's writes up to this one
        self.missing = {"b"} if self.rng.random() < 0.3 else set()
        self.now, self.recoveries = 1.0, 0
        self.restart()

    # The committer's clock.

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds

    def restart(self, remembered=None):
        stored = self.kafka.checkpoint
        known = [
            stored and stored.checkpoint,
            *[self.store.checkpoint, remembered] * (not self.transactional),
        ]
        checkpoint = max(filter(None, known), key=lambda each: each.order, default=None)
        if self.rng.random() < 0.3:  # Postgres crashed as well
            del self.slot[self.rng.randrange(len(self.slot)) + 1 :]
        resume = resume_from(checkpoint, frames.ONE_TIMELINE, self.slot[-1], self.end)
        blocked = self.store.reconcile(stored if self.transactional else None)
        first = CheckpointRecord(generation="", checkpoint=resume, last_letter=self.store.last_letter)
        self.kafka.connect()
        self.kafka.checkpoint = first
        self.reader, self.dispatcher, self.tracker = frames.wire(
            self.kafka.produce,
            confirmed=self.slot[-1],
            resume=resume,
            blocked=blocked,
            last_letter=first.last_letter,
            store_lsn=len(self.store.history) - 1 if blocked.count else 0,
        )
        self.stream = deque(self.frames_from(self.slot[-1]))
        self.wire(first)

    def wire(self, first):
        database, state, jobs = (
            model.Database(self.rng),
            SimpleNamespace(metrics=Metrics(None), tracer=None),
            [],
        )
        kind = committer.TransactionalCommitter if self.transactional else committer.Committer
        commits = kind(state, self.tracker, self.kafka, database, self.store, first)
        self.sender = Sender(self.dispatcher, self.tracker, commits, database, ROUTES, jobs)
        self.sender.add_lookup(Lookup.TOPICS, self.look_up)
        self.redrive = RedriveJob(
            self.sender, database, self.store, commits, self, state.metrics, ROUTES.fingerprint
        )
        jobs.append(self.redrive)
        committing = commits.run(in_backlog=lambda: self.rng.random() < 0.5)
        self.tasks = {"read": self.read(), "commit": committing, "redrive": self.redrive.run()}

    def frames_from(self, start):
        yield frames.relation()
        for commit_lsn, end_lsn, events in self.log:
            if self.rng.random() < 0.3:
                yield frames.keepalive(self.rng.choice([0, commit_lsn]))
            if commit_lsn >= start:
                yield frames.begin(commit_lsn, xid=commit_lsn)
                for e in events:
                    yield frames.insert(b"%d" % e.number, e.topic, e.key, e.kind, b"{}")
                    if self.rng.random() < 0.1:
                        yield frames.keepalive(commit_lsn)
                yield frames.commit(commit_lsn, end_lsn)
        yield frames.keepalive(self.end)

    def look_up(self, names):
        yield from model.delay(self.rng)
        for name in names:
            if name in self.missing:
                self.dispatcher.set_topic(name, Rejection(Reason.MISSING_TOPIC, ""))
            elif (name,) not in self.dispatcher.topics:
                self.dispatcher.set_topic(name, Topic(name, TopicInfo(2, 1000)))

    def read(self):
        while True:
            self.reader.feed(
                [self.stream.popleft() for _ in range(min(self.rng.randint(1, 8), len(self.stream)))]
            )
            yield from self.sender.submit(Traffic.STREAM, self.reader.read)
            yield

    def acknowledge(self, reliable=False):
        if reliable or self.rng.random() < 0.7:
            self.dispatcher.queues.hand_over()
        self.kafka.acknowledge(reliable)
        self.tracker.collect()
        if self.tracker.failures:
            self.confirm()
            self.restart(self.tracker.checkpoint)

    def confirm(self):
        self.replicated = self.rng.randint(self.replicated, len(self.store.history) - 1)
        self.slot.append(self.tracker.confirm(self.rng.randint(0, self.end * 2), self.replicated))
        assert self.slot[-1] <= self.kafka.checkpoint.checkpoint.lsn, "the slot passed the checkpoint"
        sent = {
            (topic, record[0]) for (topic, _), records in self.kafka.records.items() for record in records
        }
        for event in self.events:
            if event.commit_lsn < self.slot[-1] and event.number not in self.store.history[self.replicated]:
                assert all((topic, event.number) in sent for topic in event.topics), (
                    f"{event} was passed over"
                )

    def operate(self, share=0.5):
        """Perhaps create the missing topic, and ask for some dead letters to be retried."""
        if self.rng.random() < share:
            self.missing.clear()
        self.store.request_retries(share)
        self.redrive.observe(SimpleNamespace(redrive_due=True))

    def step(self, name):
        self.now += 0.1
        next(self.tasks[name])

    def run(self):
        steps = [self.acknowledge, self.confirm, self.operate, self.restart]
        steps += [lambda name=name: self.step(name) for name in ("read", "commit", "redrive")]
        for step in self.rng.choices(steps, [12, 3, 1, 1, 8, 12, 8], k=self.rng.randint(0, 250)):
            step()
        for _ in range(3000):
            if self.store.letters:
                self.operate(share=1)
            elif (
                self.tracker.kafka_checkpoint.lsn == self.tracker.delivered_lsn == self.end
                and not self.redrive.busy
            ):
                return
            for name in self.tasks:
                self.step(name)
            self.acknowledge(reliable=True)
        pytest.fail("it never caught up")


@pytest.mark.parametrize("transactional", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 2000, SEEDS_PER_TEST))
def test_every_event_arrives_and_first_copies_are_in_order(first_seed, transactional, monkeypatch):
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        world = World(seed, transactional)
        monkeypatch.setattr(committer, "time", world)
        world.run()

        expected, arrived, positions = defaultdict(list), defaultdict(list), defaultdict(set)
        for event in world.events:
            for topic in event.topics:
                expected[topic, event.key].append(event.number)
        for (topic, _), records in world.kafka.records.items():
            for number, key, position in records:
                positions[number].add(position)
                if transactional or number not in arrived[topic, key]:
                    arrived[topic, key].append(number)
        assert arrived == expected, f"seed {seed}"
        in_order = [position for _, (position,) in sorted(positions.items())]
        assert in_order == sorted(set(in_order)), f"seed {seed}"
        assert world.tracker.confirm(world.end, len(world.store.history)) == world.end, f"seed {seed}"
        assert (world.tracker.bytes, world.dispatcher.blocked.count, world.dispatcher.blocked.keys) == (
            0,
            0,
            {},
        )
