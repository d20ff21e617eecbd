"""Looking at dead letters again: sending those that can go, in order, and re-filing the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from relayd.core.ack_tracker import Batch
from relayd.core.dead_letter import EVERY_TOPIC, HELD, Action, Letter, Refusal
from relayd.core.dispatch import Dispatcher, waits_of
from relayd.mapping.position_headers import stamps
from relayd.mapping.router import Plan, Routed, Router, Unroutable
from relayd.mapping.row import Layout


class Page(NamedTuple):
    letters: list[Letter]  # in order
    actions: dict[int, list[Action]]  # by letter, in order
    first_waiting: dict[tuple[bytes | None, str], int]  # by key and topic: the first letter outside this page


class _Case(NamedTuple):
    stored: Letter
    letter: Letter  # with the operator's changes
    due: set[str]  # the topics, of those it waited for, that may be tried now
    routed: Routed | Unroutable | None


class Release:
    """One page's worth of work. Look up `topics`, then `apply`."""

    def __init__(self, page: Page, routers: Mapping[str, Router]) -> None:
        self._page = page
        self._routers = routers
        self._plans: dict[tuple[str, Layout], Plan] = {}
        self._cases = [self._prepare(letter) for letter in page.letters]
        self.topics = {
            name
            for case in self._cases
            if case.due and isinstance(case.routed, tuple)
            for name in case.routed[0]
            if name not in case.letter.done
        }
        self.look_again = False  # a letter changed its key, so it is not yet known what it waits behind
        self.attempts = 0

    def _prepare(self, stored: Letter) -> _Case:
        row, done, retried = list(stored.row), list(stored.done), set()
        for action in self._page.actions.get(stored.id, ()):
            if action.verb == "discard":
                done += [action.topic] if action.topic in stored.waits else []
                continue
            retried.add(action.topic)
            for index, column in enumerate(stored.layout):
                if column.name in action.changes:
                    value = action.changes[column.name]
                    row[index] = None if value is None else value.encode()
        waits = {topic: refusal for topic, refusal in stored.waits.items() if topic not in done}
        due = {topic for topic, refusal in waits.items() if topic in retried or refusal.may_have_cleared}
        letter = replace(stored, row=row, done=done, waits=waits)
        if not waits:
            return _Case(stored, letter, due, None)

        plan = self._plans.get((letter.outbox, letter.layout))
        if plan is None:
            plan = self._plans[letter.outbox, letter.layout] = self._routers[letter.outbox].plan(
                letter.layout
            )
        letter.event_id = plan.event_id(row)
        routed = _route(plan, letter)
        if routed is not None:
            key, names = _destination(routed)
            if key is None and isinstance(routed, Unroutable):
                key = stored.key  # today's routes cannot read it, which is no reason to let go
            was_held = EVERY_TOPIC in waits or {*waits, *done}.issuperset(names)
            if letter.in_order and not (key == stored.key and was_held):
                # Later events were not held where it now goes. With its old position, a consumer that keeps
                # a high-water mark would take it for a repeat.
                letter.in_order = False
                routed = _route(plan, letter)
            letter.key = key
        return _Case(stored, letter, due, routed)

    def apply(self, dispatcher: Dispatcher, batch: Batch) -> None:
        changes = batch.change()
        first_waiting = dict(self._page.first_waiting)
        for case in self._cases:
            stored, letter = case.stored, case.letter
            dispatcher.holds.tally(stored, -1)
            before = len(letter.done)
            waits = self._try(case, first_waiting, dispatcher, batch)
            if waits or case.due:  # new routes alone do not settle what waits for an operator
                letter.waits = waits
            sent = letter.done[before:]
            dispatcher.holds.tally(letter, +1)
            for topic in sent:
                changes.released.setdefault(topic, []).append(letter.id)
            for topic in letter.waits:
                first_waiting[letter.key, topic] = min(
                    letter.id, first_waiting.get((letter.key, topic), letter.id)
                )
            if sent or any(letter.waits.get(topic) != HELD for topic in case.due):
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
    ) -> dict[str, Refusal]:
        """Send what can be sent, and return what still waits."""
        stored, letter, due, routed = case
        if routed is None:  # discarded, or dropped by today's routes
            batch.dropped += bool(due)
            return {topic: refusal for topic, refusal in letter.waits.items() if topic not in due}
        if isinstance(routed, Unroutable):
            return {topic: refusal for topic, refusal in waits_of(routed).items() if topic not in letter.done}
        key, waits = letter.key, {}
        for name in routed[0]:
            if name in letter.done:
                continue
            refusal: Refusal | None
            if name not in due and (name in letter.waits or not due):
                refusal = letter.waits.get(name) or next(iter(letter.waits.values()))
            elif key != stored.key and dispatcher.holds.blocks(key, name):
                refusal, self.look_again = HELD, True
            elif key is not None and any(
                first_waiting.get((key, topic), letter.id) < letter.id for topic in (name, EVERY_TOPIC)
            ):
                refusal = HELD
            else:
                refusal = dispatcher.refusal(name, routed)
            if refusal:
                waits[name] = refusal
            else:
                dispatcher.lanes.send(batch, dispatcher.topics[name,], routed)
                letter.done.append(name)
        return waits


def _route(plan: Plan, letter: Letter) -> Routed | Unroutable | None:
    try:
        return plan.route(
            letter.row, stamps(letter.position, letter.committed_at) if letter.in_order else None
        )
    except Unroutable as fault:
        return fault


def _destination(routed: Routed | Unroutable) -> tuple[bytes | None, tuple[str, ...]]:
    if isinstance(routed, Unroutable):
        return routed.key, routed.topics or ()
    return routed[1], routed[0]


def _outcome(action: Action, case: _Case) -> str:
    """`discarded`, `dropped`, `sent`, or the cause for which the event still waits."""
    waits = case.letter.waits
    if action.verb == "discard":
        return "discarded" if action.topic in case.stored.waits else "gone"
    if action.topic in waits:
        return waits[action.topic].cause
    for topic, refusal in waits.items():
        if topic not in case.stored.waits:
            return refusal.cause
    return "dropped" if case.routed is None and case.due else "sent"
