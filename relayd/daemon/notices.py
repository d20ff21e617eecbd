"""Writing down, on a thread of its own, what only a running relay can see: a halt, and a partition still empty."""

import time
from contextlib import closing, suppress

import psycopg
import structlog

from relayd.core.faults import NeedsOperator, Transient
from relayd.daemon.monitor import Monitor, Observation
from relayd.daemon.state import State
from relayd.postgres import attachments
from relayd.postgres.catalog import Table
from relayd.postgres.schema import SlotRecord, note_halt

log = structlog.get_logger()

TICK = 0.25
REVIEW_INTERVAL = (
    30.0  # a partition that is detached and attached again changes nothing that the monitor sees
)
AFTER_FAILURE = 2.0


class Notices:
    """Nothing waits for it. A note that is late or missing only keeps a partition from being pruned."""

    def __init__(self, state: State, monitor: Monitor) -> None:
        self._state = state
        self._monitor = monitor
        self._noted: str | None = None  # the message with which this relay is on record as halted
        self._reviewed: dict[str, tuple[set[int], float]] = {}  # by outbox: its partitions then, and when
        self._warned: set[str] = set()

    def run(self) -> None:
        while True:
            time.sleep(TICK)
            seen = self._monitor.latest
            if isinstance(seen, Observation) and seen.record and seen.record.relay_id == self._state.relay_id:
                with suppress(psycopg.Error, NeedsOperator, Transient):  # the monitor reports those
                    self._note(seen, seen.record)
                    continue
                time.sleep(AFTER_FAILURE)

    def _note(self, seen: Observation, record: SlotRecord) -> None:
        self._note_halt(seen, record)
        for outbox in record.outboxes if self._state.metrics.active else ():
            table = seen.catalog.tables.get(outbox.name)
            if table and table.kind == "p" and table.oid == outbox.table_oid:
                self._review(record.slot, outbox.name, table)

    def _note_halt(self, seen: Observation, record: SlotRecord) -> None:
        """The record speaks for the slot, so a standby's troubles stay out of it while another relay serves."""
        state = self._state
        fault, active = state.fault, state.metrics.active
        if fault is None:
            due = active and record.halt is not None
        elif seen.fault:  # anyone who asks Postgres sees that one, and sees it clear
            due = False
        else:
            responsible = active or seen.catalog.server.holder_pid is None
            due = responsible and (record.halt is None or str(fault) != self._noted)
        if due:
            with closing(state.connect(state.settings.postgres.sender_timeout)) as conn:
                note_halt(conn, record.slot, fault)
            self._noted = str(fault) if fault else None

    def _review(self, slot: str, name: str, table: Table) -> None:
        state, partitions = self._state, set(table.descendants)
        before, at = self._reviewed.get(name, (None, 0))
        if partitions == before and time.monotonic() - at < REVIEW_INTERVAL:
            return
        with closing(state.connect(state.settings.postgres.sender_timeout)) as conn:
            conn.configure({"lock_timeout": "200ms", "jit": "off"})
            doubted = attachments.review(conn, slot, name, table)
        self._reviewed[name] = partitions, time.monotonic()
        if doubted and state.settings.outboxes[name].retention:
            state.metrics.errors["prune"] += 1
        for each in doubted:
            if each.identity not in self._warned:
                self._warned.add(each.identity)
                log.warning("partition attached with rows", detail=f"{each.warning()} {each.fix()}")
