"""Counting the dead letters whenever they have changed. That can take long, so the monitor does not do it."""

import time

from relayd.deadletters.queries import summarize
from relayd.relay.monitor import Follower, Observation

INTERVAL = 0.25
COUNTING_SHARE = 0.05  # of the time, at most


class DeadLetterCounter(Follower):
    _counted_revision: int | None = None

    def step(self) -> float:
        seen, metrics = self._monitor.latest, self._state.metrics
        slot_state = seen.slot_state if isinstance(seen, Observation) else None
        if not slot_state or not slot_state.last_letter or slot_state.revision == self._counted_revision:
            return INTERVAL
        with self._state.connect(600) as conn:
            conn.configure({"lock_timeout": "1s", "jit": "off"})
            started, found = time.monotonic(), summarize(conn, slot_state.slot)
        metrics.dead_letters, metrics.dead_letter_bytes, metrics.held_keys, metrics.oldest_dead_letter_at = (
            found
        )
        self._state.has_dead_letters, self._counted_revision = bool(found.by_cause), slot_state.revision
        return max((time.monotonic() - started) / COUNTING_SHARE, INTERVAL)
