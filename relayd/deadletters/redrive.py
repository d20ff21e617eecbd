"""Routing dead letters again: those that can go are sent, in order, and the others get today's topics and keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from relayd.core.ack_tracker import Batch
from relayd.core.dead_letter import BLOCKED, EVERY_TOPIC, Action, DeadLetter, Rejection
from relayd.core.dispatch import Dispatcher, waits_of
from relayd.mapping.position_headers import position_headers
from relayd.mapping.record import Record, Unroutable
from relayd.mapping.router import Plan, Router
from relayd.mapping.row import TableSchema


class Page(NamedTuple):
    letters: list[DeadLetter]  # in order
    actions: dict[int, list[Action]]  # by dead letter, in order
    first_waiting: dict[tuple[bytes | None, str], int]  # by key and topic: the first id outside this page


class _Case(NamedTuple):
    stored: DeadLetter
    letter: DeadLetter  # with the operator's changes
    due: set[str]  # the topics, of those it waited for, that may be tried now
    record: Record | Unroutable | None


class Redrive:
    """One page's worth of work. Look up `topics`, then `apply`."""

    def __init__(self, page: Page, routers: Mapping[str, Router]) -> None:
        self._page = page
        self._routers = routers
        self._plans: dict[tuple[str, TableSchema], Plan] = {}
        self._cases = [self._prepare(letter) for letter in page.letters]
        self.topics = {
            name
            for case in self._cases
            if case.due and isinstance(case.record, Record)
            for name in case.record.topics
            if name not in case.letter.done
        }
        self.look_again = False  # one has a new key, and it is not yet known what it waits behind
        self.attempts = 0

    def _prepare(self, stored: DeadLetter) -> _Case:
        row, done, retried = list(stored.row), list(stored.done), set()
        for action in self._page.actions.get(stored.id, ()):
            if action.verb == "discard":
                done += [action.topic] if action.topic in stored.waits else []
                continue
            retried.add(action.topic)
            for index, column in enumerate(stored.columns):
                if column.name in action.changes:
                    value = action.changes[column.name]
                    row[index] = None if value is None else value.encode()
        waits = {topic: rejection for topic, rejection in stored.waits.items() if topic not in done}
        due = {topic for topic, rejection in waits.items() if topic in retried or rejection.may_have_cleared}
        letter = replace(stored, row=row, done=done, waits=waits)
        if not waits:
            return _Case(stored, letter, due, None)

        plan = self._plans.get((letter.outbox, letter.columns))
        if plan is None:
            plan = self._plans[letter.outbox, letter.columns] = self._routers[letter.outbox].plan(
                letter.columns
            )
        letter.event_id = plan.event_id(row)
        record = _route(plan, letter)
        if record is not None:
            key, names = record.key, record.topics or ()
            if key is None and isinstance(record, Unroutable):
                key = stored.key  # today's routes cannot read it, so keep the old key blocked
            was_blocked = EVERY_TOPIC in waits or {*waits, *done}.issuperset(names)
            if letter.in_order and not (key == stored.key and was_blocked):
                # Later events were not blocked where it now goes. With its old position, a consumer that keeps
                # a high-water mark would take it for a repeat.
                letter.in_order = False
                record = _route(plan, letter)
            letter.key = key
        return _Case(stored, letter, due, record)

    def apply(self, dispatcher: Dispatcher, batch: Batch) -> None:
        dispatcher.require_known(self.topics)
        changes = batch.change()
        first_waiting = dict(self._page.first_waiting)
        for case in self._cases:
            stored, letter = case.stored, case.letter
            dispatcher.blocked.tally(stored, -1)
            before = len(letter.done)
            waits = self._try(case, first_waiting, dispatcher, batch)
            if waits or case.due:  # new routes alone do not clear what waits for an operator
                letter.waits = waits
            sent = letter.done[before:]
            dispatcher.blocked.tally(letter, +1)
            for topic in sent:
                changes.redriven.setdefault(topic, []).append(letter.id)
            for topic in letter.waits:
                first_waiting[letter.key, topic] = min(
                    letter.id, first_waiting.get((letter.key, topic), letter.id)
                )
            if sent or any(letter.waits.get(topic) != BLOCKED for topic in case.due):
                letter.attempts += 1
                self.attempts += 1
            if letter != stored:
                changes.rewritten[letter.id] = letter if letter.waits else None
            for action in self._page.actions.get(letter.id, ()):
                changes.outcomes[action.id] = _outcome(action, case)

    def _try(
        self,
        case: _Case,
        first_waiting: Mapping[tuple[bytes | None, str], int],
        dispatcher: Dispatcher,
        batch: Batch,
    ) -> dict[str, Rejection]:
        """Send what can be sent, and return what still waits."""
        stored, letter, due, record = case
        if record is None:  # discarded, or dropped by today's routes
            batch.dropped += bool(due)
            return {topic: rejection for topic, rejection in letter.waits.items() if topic not in due}
        if isinstance(record, Unroutable):
            return {
                topic: rejection for topic, rejection in waits_of(record).items() if topic not in letter.done
            }
        key, waits = letter.key, {}
        for name in record.topics:
            if name in letter.done:
                continue
            rejection: Rejection | None
            if name not in due and (name in letter.waits or not due):
                rejection = letter.waits.get(name) or next(iter(letter.waits.values()))
            elif key != stored.key and dispatcher.blocked.blocks(key, name):
                rejection, self.look_again = BLOCKED, True
            elif key is not None and any(
                first_waiting.get((key, topic), letter.id) < letter.id for topic in (name, EVERY_TOPIC)
            ):
                rejection = BLOCKED
            else:
                rejection = dispatcher.rejection(name, record)
            if rejection:
                waits[name] = rejection
            else:
                dispatcher.send(batch, name, record)
                letter.done.append(name)
        return waits


def _route(plan: Plan, letter: DeadLetter) -> Record | Unroutable | None:
    try:
        return plan.route(
            letter.row, position_headers(letter.position, letter.committed_at) if letter.in_order else None
        )
    except Unroutable as fault:
        return fault


def _outcome(action: Action, case: _Case) -> str:
    """`discarded`, `dropped`, `sent`, or the cause for which the event still waits."""
    waits = case.letter.waits
    if action.verb == "discard":
        return "discarded" if action.topic in case.stored.waits else "gone"
    if action.topic in waits:
        return waits[action.topic].cause
    for topic, rejection in waits.items():
        if topic not in case.stored.waits:
            return rejection.cause
    return "dropped" if case.record is None and case.due else "sent"
