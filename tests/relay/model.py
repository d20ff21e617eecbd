"""Stand-ins for Kafka and Postgres, for the seeded interleavings. Each call takes a random number of steps.

The broker has the habits of the real one: it acknowledges partitions in any order, fails records, and loses a new
producer's first record, reporting success, if a second is already on its way.
"""

import copy
from collections import defaultdict, deque

from relayd.core.dead_letter import Action, BlockedKeys
from relayd.deadletters.redrive import Page
from tests.core.frames import Report


def delay(rng):
    for _ in range(rng.choice([0, 0, 1, 3])):
        yield


class Kafka:
    def __init__(self, rng, transactional):
        self.rng, self.transactional = rng, transactional
        self.records = defaultdict(list)  # by topic and partition: (event number, key, position)
        self.checkpoint = None

    def connect(self):
        """A new producer. The last one's open transaction is aborted."""
        self.queues, self.known, self.uncommitted = defaultdict(deque), set(), []
        self.committing = False

    def produce(self, topic, value, key, partition, callback, _, timestamp, headers):
        assert not self.committing, "librdkafka refuses a record during a commit"
        headers = dict(headers)
        record = int(headers["id"]), key, headers.get("relayd-position")
        self.queues[topic, partition].append((record, callback))

    def acknowledge(self, reliable):
        if not (busy := [place for place, queue in self.queues.items() if queue]):
            return
        place = self.rng.choice(busy)
        queue = self.queues[place]
        if not reliable and self.rng.random() < 0.02:
            while queue:
                queue.popleft()[1]("failed", Report(place[0], None))
            return
        record, callback = queue.popleft()
        if place not in self.known and queue and self.rng.random() < 0.5:
            callback(None, Report(place[0], None))
            return
        self.known.add(place)
        if self.transactional:
            self.uncommitted.append((place, record))
        else:
            self.records[place].append(record)
        callback(None, Report(place[0], 0))

    def commit(self, checkpoint):
        self.committing = self.transactional
        yield from delay(self.rng)
        for place, record in self.uncommitted:
            self.records[place].append(record)
        self.uncommitted, self.checkpoint = [], copy.deepcopy(checkpoint)
        yield from delay(self.rng)
        self.committing = False


class Store:
    """The dead-letter store. A write's position in the log is its number."""

    def __init__(self, rng):
        self.rng = rng
        self.letters, self.actions, self.ever_stored = {}, {}, set()
        self.last_letter, self.checkpoint = 0, None
        self.history = [set()]  # after each write, the events that it holds

    def _write(self, letters):
        self.letters = {n: letter for n, letter in (self.letters | copy.deepcopy(letters)).items() if letter}
        self.history.append({int(letter.event_id) for letter in self.letters.values()})
        return len(self.history) - 1

    def stage(self, conn, letters):
        self._write({letter.id: letter for letter in letters})

    def commit(self, conn, changes, checkpoint, *, staged):
        for letter in changes.added:
            assert letter.event_id not in self.ever_stored, "a dead letter was doubled, or came back"
            self.ever_stored.add(letter.event_id)
            self.last_letter, self.checkpoint = letter.id, checkpoint or self.checkpoint
        self.actions = {n: action for n, action in self.actions.items() if action.id not in changes.outcomes}
        return self._write({letter.id: letter for letter in changes.added if not staged} | changes.rewritten)

    def reconcile(self, committed):
        self.last_letter = max(self.last_letter, committed.last_letter if committed else 0)
        self._write({number: None for number in self.letters if number > self.last_letter})
        for topic, numbers in committed.redriven.items() if committed else ():
            for letter in filter(None, map(self.letters.get, numbers)):
                letter.done += [topic] * (topic not in letter.done)
        blocked = BlockedKeys()
        for letter in self.letters.values():
            blocked.tally(letter, +1)
        return blocked

    def page(self, conn, after, last, rejected, *, everything):
        due = [number for number in sorted(self.letters) if after < number <= last]
        chosen = due[: self.rng.randint(1, 6)]
        first_waiting = {}
        for number in sorted(self.letters.keys() - chosen):
            for topic in self.letters[number].waits:
                first_waiting.setdefault((self.letters[number].key, topic), number)
        actions = {number: [self.actions[number]] for number in chosen if number in self.actions}
        return Page(copy.deepcopy([self.letters[n] for n in chosen]), actions, first_waiting), chosen != due

    def end_pass(self, conn, routes):
        pass

    def request_retries(self, share):
        """An operator edits some of the events that match no route."""
        for number, letter in self.letters.items():
            if "" in letter.waits and number <= self.last_letter and self.rng.random() < share:
                self.actions[number] = Action(number, "retry", "", {"type": "plain"})


class Database:
    fault = None

    def __init__(self, rng):
        self.rng = rng

    def call(self, use):
        yield from delay(self.rng)
        result = use(None)
        yield from delay(self.rng)
        return result
