"""The core, driven through seeded interleavings of frames, acknowledgements, releases and crashes.

The model broker has the habits of the real one: it acknowledges partitions in any order, fails records, and
loses a new producer's first record, reporting success, if a second is already on its way.
"""

import copy
import random
from collections import defaultdict, deque
from typing import NamedTuple

import pytest

from relayd.core.checkpoint import resume_from
from relayd.core.dead_letter import Action, BlockedKeys, Rejection
from relayd.core.dispatch import UnknownTopics
from relayd.core.partition_queues import Topic, TopicInfo
from relayd.deadletters.redrive import Page, Redrive
from relayd.errors import Reason
from tests.core import frames

SEEDS_PER_TEST = 250


class Report(NamedTuple):
    name: str
    at: int | None

    def topic(self):
        return self.name

    def offset(self):
        return self.at


class Event(NamedTuple):
    number: int
    key: bytes
    topic: bytes
    kind: bytes  # `bad` matches no route, until it is mended to `plain`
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
        self.kafka = defaultdict(list)  # by topic and partition: (event number, key, position)
        self.store, self.stored_checkpoint, self.last_letter = {}, None, 0
        self.missing = {"b"} if self.rng.random() < 0.3 else set()
        self.tracker, self.ever_stored = None, set()
        self.restart(remember=False)

    def restart(self, remember):
        known = filter(
            None, [self.stored_checkpoint, remember and not self.transactional and self.tracker.checkpoint]
        )
        checkpoint = max(known, key=lambda checkpoint: checkpoint.order, default=None)
        if self.rng.random() < 0.3:  # Postgres crashed as well
            del self.slot[self.rng.randrange(len(self.slot)) + 1 :]
        self.queues, self.known_to_broker, self.uncommitted = defaultdict(deque), set(), []
        blocked = BlockedKeys()
        for letter in self.store.values():
            blocked.tally(letter, +1)
        self.reader, self.dispatcher, self.tracker = frames.wire(
            self.produce,
            confirmed=self.slot[-1],
            resume=resume_from(checkpoint, frames.ONE_TIMELINE, self.slot[-1], self.end),
            blocked=blocked,
            last_letter=self.last_letter,
        )
        self.stream = deque(self.frames_from(self.slot[-1]))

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

    def produce(self, topic, value, key, partition, callback, _, timestamp, headers):
        headers = dict(headers)
        self.queues[topic, partition].append(
            ((int(headers["id"]), key, headers.get("relayd-position")), callback)
        )

    def learn(self, names):
        for name in names:
            if name in self.missing:
                self.dispatcher.rejected[name] = Rejection(Reason.MISSING_TOPIC, "")
            elif (name,) not in self.dispatcher.topics:
                self.dispatcher.rejected.pop(name, None)
                self.dispatcher.topics[name,] = Topic(name, TopicInfo(2, 1000))

    def read(self):
        for _ in range(min(self.rng.randint(1, 8), len(self.stream))):
            self.reader.frames.append(self.stream.popleft())
        batch = self.tracker.new_batch()
        try:
            self.reader.read(batch)
        except UnknownTopics as unknown:
            self.learn(unknown.names)
        self.tracker.add(batch)

    def acknowledge(self, unreliable=True):
        if not unreliable or self.rng.random() < 0.7:
            self.dispatcher.queues.hand_over()
        if not (busy := [lane for lane, queue in self.queues.items() if queue]):
            return
        lane = self.rng.choice(busy)
        queue = self.queues[lane]
        if unreliable and self.rng.random() < 0.02:
            while queue:
                queue.popleft()[1]("failed", Report(lane[0], None))
            self.tracker.collect()
            self.confirm()
            self.restart(remember=True)
            return
        record, callback = queue.popleft()
        if lane not in self.known_to_broker and queue and self.rng.random() < 0.5:
            callback(None, Report(lane[0], None))
            return
        self.known_to_broker.add(lane)
        if self.transactional:
            self.uncommitted.append((lane, record))
        else:
            self.kafka[lane].append(record)
        callback(None, Report(lane[0], 0))

    def settle(self):
        self.tracker.collect()
        if self.tracker.acked is None or (self.transactional and self.tracker.sent):
            return
        batch = self.tracker.start_commit()
        for lane, record in self.uncommitted:
            self.kafka[lane].append(record)
        self.uncommitted.clear()
        if changes := copy.deepcopy(batch.changes):
            for letter in changes.added:
                assert letter.event_id not in self.ever_stored, "a letter was doubled, or came back"
                self.ever_stored.add(letter.event_id)
            self.store |= {letter.id: letter for letter in changes.added} | changes.rewritten
            self.store = {number: letter for number, letter in self.store.items() if letter}
            self.last_letter = changes.added[-1].id if changes.added else self.last_letter
        if self.transactional or (changes and changes.added):
            self.stored_checkpoint = batch.checkpoint or self.tracker.checkpoint
        self.tracker.settle()
        self.tracker.checkpointed = self.tracker.checkpoint

    def confirm(self):
        self.slot.append(self.tracker.confirm(self.rng.randint(0, self.end * 2), self.end))
        if self.transactional:
            assert self.slot[-1] <= (self.stored_checkpoint.lsn if self.stored_checkpoint else 1), (
                "the slot passed the cursor"
            )
        safe = {(topic, number) for (topic, _), records in self.kafka.items() for number, _, _ in records}
        stored = {int(letter.event_id) for letter in self.store.values()}
        for event in self.events:
            if event.commit_lsn < self.slot[-1] and event.number not in stored:
                assert all((topic, event.number) in safe for topic in event.topics), (
                    f"{event} was passed over"
                )

    def release(self, everything=False):
        """Any of the stored letters may be on the page; some are mended."""
        if any(batch.changes and batch.changes.rewritten for batch in self.tracker.uncommitted()):
            return
        if everything or self.rng.random() < 0.3:
            self.missing.clear()
        chosen = [
            copy.deepcopy(v) for _, v in sorted(self.store.items()) if everything or self.rng.random() < 0.7
        ]
        actions = {
            letter.id: [Action(letter.id, "retry", "", {"type": "plain"})]
            for letter in chosen
            if "" in letter.waits and (everything or self.rng.random() < 0.5)
        }
        first_waiting = {}
        for number in sorted(self.store.keys() - {letter.id for letter in chosen}):
            for topic in self.store[number].waits:
                first_waiting.setdefault((self.store[number].key, topic), number)
        release, batch = (
            Redrive(Page(chosen, actions, first_waiting), frames.ROUTERS),
            self.tracker.new_batch(),
        )
        self.learn(release.topics)
        release.apply(self.dispatcher, batch)
        self.tracker.add(batch)

    def run(self):
        steps = [
            self.read,
            self.acknowledge,
            self.settle,
            self.confirm,
            self.release,
            lambda: self.restart(False),
        ]
        for step in self.rng.choices(steps, [8, 12, 6, 3, 1, 1], k=self.rng.randint(0, 150)):
            step()
        for _ in range(1000):
            if self.stream or self.reader.frames:
                self.read()
            elif self.store and not self.tracker.uncommitted():
                self.release(everything=True)
            elif not self.tracker.uncommitted():
                return
            self.acknowledge(unreliable=False)
            self.settle()
        pytest.fail("it never caught up")


@pytest.mark.parametrize("transactional", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 2000, SEEDS_PER_TEST))
def test_every_event_arrives_and_first_copies_are_in_order(first_seed, transactional):
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        world = World(seed, transactional)
        world.run()

        expected, arrived, positions = defaultdict(list), defaultdict(list), defaultdict(set)
        for event in world.events:
            for topic in event.topics:
                expected[topic, event.key].append(event.number)
        for (topic, _), records in world.kafka.items():
            for number, key, position in records:
                positions[number].add(position)
                if transactional or number not in arrived[topic, key]:
                    arrived[topic, key].append(number)
        assert arrived == expected, f"seed {seed}"
        in_order = [position for _, (position,) in sorted(positions.items())]
        assert in_order == sorted(set(in_order)), f"seed {seed}"
        assert world.tracker.confirm(world.end, world.end) == world.end, f"seed {seed}"
        assert (world.tracker.bytes, world.dispatcher.blocked.count, world.dispatcher.blocked.keys) == (
            0,
            0,
            {},
        )
