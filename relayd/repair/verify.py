"""Verifying, repairing and replaying, beside whichever relay is running."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from relayd.errors import CommandError, ConfigError, NeedsOperator, Reason
from relayd.mapping.topic_names import topic_fault
from relayd.postgres import drift
from relayd.postgres.catalog import read_catalog
from relayd.postgres.connection import connect
from relayd.postgres.rows import read_snapshot
from relayd.postgres.schema import require_set_up
from relayd.postgres.slot_peek import past_every_commit
from relayd.repair import key_order, requests
from relayd.repair.key_order import KeyEvent, KeyHistory, Run
from relayd.repair.reconciliation import Discrepancies, Discrepancy, Reconciliation, chosen_events
from relayd.repair.requests import Item
from relayd.repair.row_filter import RowFilter
from relayd.settings.model import Settings

OBSTACLES = {
    "gone": "a later event of the key is on the topic, and no longer in the table",
    "mended": "a later event of the key was edited as a dead letter, so the table does not have what was sent",
    "too_large": "an event of the key is larger than its topic now takes",
    "unroutable": "today's routes refuse it, or a later event of the key; `relayd preview` says why",
}


@dataclass
class Report:
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # of events on topics, by verdict
    findings: list[Discrepancy] = field(default_factory=list)
    planned: Counter[str] = field(default_factory=Counter)  # records to send, by topic
    obstacles: list[Discrepancy] = field(default_factory=list)  # first events of keys that cannot be sent
    obstructed_keys: int = 0
    notes: list[str] = field(default_factory=list)
    request: int | None = None

    @property
    def damage(self) -> int:
        return sum(self.counts[verdict] for verdict in key_order.DAMAGE)


Agree = Callable[[Report], bool]  # shown the plan, says whether to send it


@dataclass
class _Look:
    reconciliation: Reconciliation
    slot: tuple[int, int] | None
    report: Report
    submit: Callable[[str, Agree], None]
    unstreamed: bool  # the relay is halted on rows that the stream lacks


@contextmanager
def _look(settings: Settings, row_filter: RowFilter, *, sending: bool) -> Iterator[_Look]:
    row_filter.check(settings)
    slot, report = settings.postgres.slot, Report()
    with connect(settings.postgres) as side:
        require_set_up(side, slot)
        last_request = requests.last_request(side, slot)
        slot_state, catalog = require_set_up(side, slot), read_catalog(side, settings)
        drift.require_mappable(settings, catalog)
        if slot_state.resend:
            raise requests.busy(slot)
        if backfilling := slot_state.backfilling:
            raise CommandError(
                f"Outbox {backfilling[0].name} has not finished its backfill. Let `relayd run` do that first."
            )
        if unjoined := settings.outboxes.keys() - slot_state.outbox_names:
            raise NeedsOperator(
                Reason.NOT_SET_UP,
                f"No relay has run with an outbox called {min(unjoined)} yet. Use the relay's config.",
            )
        fault = next(drift.faults(settings, slot_state, catalog), None)
        if unstreamed := bool(fault and fault.reason == Reason.UNSTREAMED_ROWS):  # the slot is sound
            report.notes.append(f"The relay is halted. {fault}")
            fault = None
        if fault and (sending or None in catalog.tables.values()):
            raise fault
        if fault:
            report.notes.append(f"The relay is halted, so undelivered events count as missing. {fault}")
        report.notes += [
            f"Outbox {name} is not checked: logical messages leave no rows."
            for name, outbox in settings.outboxes.items()
            if outbox.messages and not row_filter.outbox
        ]

        def submit(kind: str, agree: Agree) -> None:
            report.planned = reconciliation.planned
            if reconciliation.planned and agree(report):
                report.request = reconciliation.submit(kind)
                # The plan does not account for what another request has sent meanwhile.
                if requests.last_request(side, slot) != last_request:
                    raise requests.busy(slot)

        with read_snapshot(settings.postgres) as conn:
            lsns = None
            if catalog.slot and not fault:
                lsns = catalog.slot.confirmed_lsn, past_every_commit(side, slot)
            with Reconciliation(
                conn, settings, slot_state, catalog.tables, ordered=sending
            ) as reconciliation:
                _check_routes(reconciliation, report, sending=sending)
                yield _Look(reconciliation, lsns, report, submit, unstreamed)


def _check_routes(reconciliation: Reconciliation, report: Report, *, sending: bool) -> None:
    for name, expectation in reconciliation.expectations.items():
        if not expectation.routes_in_use:
            found = f"This config maps outbox {name} differently from the relay that last ran"
            if sending:
                raise CommandError(f"{found}. Use its config, or have it load this one first.")
            report.notes.append(f"{found}; events that the two would send differently are not checked.")


def _sum_up(look: _Look, row_filter: RowFilter, obstacles: Discrepancies) -> None:
    row_filter.require_ids_found()
    report, expectations = look.report, look.reconciliation.expectations.values()
    report.rows = sum(each.rows for each in expectations)
    report.counts["dropped"] = sum(each.dropped for each in expectations)
    report.obstacles, report.obstructed_keys = obstacles.listed(), obstacles.counts.total()


def _is_damaged(event: KeyEvent) -> bool:
    return event.verdict in key_order.DAMAGE and bool(event.row and event.row.flags & key_order.CHOSEN)


def _would_overtake(history: KeyHistory) -> bool:
    in_flight = (e.row.rank for e in history.waiting if e.row and e.verdict == key_order.IN_FLIGHT)
    oldest = min(in_flight, default=math.inf)
    return any(e.row and e.row.rank > oldest for e in history.events if e.verdict == key_order.MISSING)


def _plan_key(reconciliation: Reconciliation, events: Run[KeyEvent], obstacles: Discrepancies) -> None:
    first = next(iter(events)).row
    assert first is not None
    if obstacle := reconciliation.obstacle(events) if first.topic else "unroutable":
        obstacles.add(obstacle, first)
    else:
        reconciliation.plan(events)


def verify(settings: Settings, row_filter: RowFilter, limit: int | None, repair: Agree | None) -> Report:
    with _look(settings, row_filter, sending=repair is not None) as look:
        reconciliation, report = look.reconciliation, look.report
        findings, obstacles = Discrepancies(limit), Discrepancies(limit)
        comparison = reconciliation.compare(row_filter, "all" if repair else "chosen", slot=look.slot)
        for history in comparison.histories():
            for event, row in chosen_events(history):
                report.counts[event.verdict] += 1
                if event.verdict in key_order.DAMAGE:
                    findings.add(event.verdict, row, event)
                if event.repeats:
                    findings.add(key_order.REPEATED, row, event)
            if repair and look.unstreamed and _would_overtake(history):
                raise CommandError(
                    "A missing event would overtake an older one of its key that is still in the slot. "
                    "Nothing was sent. Run `relayd recover`, which sends both in order."
                )
            if repair and (events := history.onwards_from(_is_damaged, key_order.is_due)):
                _plan_key(reconciliation, events, obstacles)
        _sum_up(look, row_filter, obstacles)
        report.counts += comparison.counts
        report.counts[key_order.REPEATED] = findings.counts[key_order.REPEATED]
        report.findings = findings.listed()
        if repair:
            look.submit("repair", repair)
    return report


def replay(settings: Settings, row_filter: RowFilter, to_topic: str | None, agree: Agree) -> Report:
    reserved = frozenset([settings.kafka.cursor_topic or ""])
    if to_topic is not None and (fault := topic_fault(to_topic, reserved)):
        raise ConfigError(f"--to-topic: {to_topic!r} {fault}.")
    with _look(settings, row_filter, sending=True) as look:
        report, obstacles = look.report, Discrepancies(20)
        if to_topic is None:
            _plan_on_own_topics(look, row_filter, obstacles)
        else:
            _plan_elsewhere(look.reconciliation, row_filter, to_topic, obstacles)
        _sum_up(look, row_filter, obstacles)
        if not report.rows:
            raise CommandError("No row matches. Nothing was sent.")
        if not report.obstructed_keys:
            look.submit("replay", agree)
    return report


def _to_replay(history: KeyHistory) -> Run[KeyEvent]:
    def kept(event: KeyEvent) -> bool:
        return event.verdict != "discarded"

    return history.onwards_from(lambda e: e.row and e.row.flags & key_order.CHOSEN and kept(e), kept)


def _is_at_home(history: KeyHistory) -> bool:
    """Whether all that is to be replayed was first sent to the key's partition of today."""
    return all(event.sent and event.sent[0] == history.around.home for event in _to_replay(history))


def _plan_on_own_topics(look: _Look, row_filter: RowFilter, obstacles: Discrepancies) -> None:
    reconciliation = look.reconciliation
    comparison = reconciliation.compare(row_filter, "keys", slot=look.slot)
    if comparison.unread and not all(map(_is_at_home, comparison.histories())):
        comparison.read_the_rest()
    for history in comparison.histories():
        look.report.counts.update(
            e.verdict for e, _ in chosen_events(history) if e.verdict in (*key_order.WAITING, "discarded")
        )
        if events := _to_replay(history):
            _plan_key(reconciliation, events, obstacles)


def _plan_elsewhere(
    reconciliation: Reconciliation, row_filter: RowFilter, topic: str, obstacles: Discrepancies
) -> None:
    rank = 0
    for expectation in reconciliation.expectations.values():
        for page in expectation.read(row_filter, "chosen", rank):
            rows = [row for row in page if row.flags & key_order.CHOSEN]
            if any(row.topic == topic for row in rows):
                raise ConfigError(f"--to-topic: {topic} is these events' own topic. Leave the option out.")
            for row in rows:
                if not row.topic or row.flags & key_order.BARRED:
                    obstacles.add("unroutable", row)
            once = {row.rank: Item(row.outbox, row.place, row.rank, topic, row.key, False) for row in rows}
            reconciliation.plan_items(once.values())
        rank = expectation.last_rank
