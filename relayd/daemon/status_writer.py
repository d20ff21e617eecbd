"""Writing down, on a thread of its own, what only a running relay can see: a halt."""

import time
from contextlib import closing, suppress

import psycopg

from relayd.errors import Fault
from relayd.postgres.schema import SlotState, note_halt
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.state import RelayState

TICK = 0.25
AFTER_FAILURE = 2.0


class StatusWriter:
    def __init__(self, state: RelayState, monitor: Monitor) -> None:
        self._state = state
        self._monitor = monitor
        self._noted: str | None = None  # the message with which this relay is on record as halted

    def run(self) -> None:
        while True:
            time.sleep(TICK)
            seen = self._monitor.latest
            if (
                isinstance(seen, Observation)
                and seen.slot_state
                and seen.slot_state.relay_id == self._state.relay_id
            ):
                with suppress(psycopg.Error, Fault):  # the monitor reports those
                    self._note_halt(seen, seen.slot_state)
                    continue
                time.sleep(AFTER_FAILURE)

    def _note_halt(self, seen: Observation, slot_state: SlotState) -> None:
        """The record speaks for the slot, so a standby's troubles stay out of it while another relay serves."""
        state = self._state
        fault, active = state.fault, state.metrics.active
        if fault is None:
            due = active and slot_state.halt is not None
        elif seen.fault:  # anyone who asks Postgres sees that one, and sees it clear
            due = False
        else:
            responsible = active or seen.catalog.server.leader_pid is None
            due = responsible and (slot_state.halt is None or str(fault) != self._noted)
        if due:
            with closing(state.connect(state.settings.postgres.sender_timeout)) as conn:
                note_halt(conn, slot_state.slot, fault)
            self._noted = str(fault) if fault else None
