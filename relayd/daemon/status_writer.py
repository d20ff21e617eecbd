"""Recording why the relay has halted, so that `relayd status` can show it from Postgres alone."""

from relayd.postgres.schema import note_halt
from relayd.relay.monitor import Follower, Observation

INTERVAL = 0.25


class StatusWriter(Follower):
    _written: str | None = None  # the message of the halt that this relay recorded

    def step(self) -> float:
        state, seen, fault = self._state, self._monitor.latest, self._state.fault
        if not (
            isinstance(seen, Observation) and seen.slot_state and seen.slot_state.relay_id == state.relay_id
        ):
            return INTERVAL
        if fault is None:
            due = state.active and seen.slot_state.halt is not None
        elif seen.fault:  # `status` sees that one by itself
            due = False
        else:  # a standby's own trouble is not recorded while another relay leads
            responsible = state.active or seen.catalog.server.leader_pid is None
            due = responsible and (seen.slot_state.halt is None or str(fault) != self._written)
        if due:
            with state.connect() as conn:
                note_halt(conn, seen.slot_state.slot, fault)
            self._written = str(fault) if fault else None
        return INTERVAL
