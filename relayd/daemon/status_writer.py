"""Writing down, on a thread of its own, what only a running relay can see: a halt."""

import time
from contextlib import closing, suppress

import psycopg

from relayd.errors import Fault
from relayd.postgres.schema import SlotRecord, note_halt
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.state import State

TICK = 0.25
AFTER_FAILURE = 2.0


class Notices:
    def __init__(self, state: State, monitor: Monitor) -> None:
        self._state = state
        self._monitor = monitor
        self._noted: str | None = None  # the message with which this relay is on record as halted

    def run(self) -> None:
        while True:
            time.sleep(TICK)
            seen = self._monitor.latest
            if isinstance(seen, Observation) and seen.record and seen.record.relay_id == self._state.relay_id:
                with suppress(psycopg.Error, Fault):  # the monitor reports those
                    self._note_halt(seen, seen.record)
                    continue
                time.sleep(AFTER_FAILURE)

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
