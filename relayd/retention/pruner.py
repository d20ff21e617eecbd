"""When to prune: on a thread of its own, and only while this relay streams and is not halted."""

import time
from functools import partial

import psycopg
import structlog

from relayd.errors import Fault, NeedsOperator, Reason, Transient
from relayd.postgres.connection import Connection
from relayd.postgres.drift import retention_problems
from relayd.postgres.schema import SlotState, read_slot_state
from relayd.relay.library_errors import fault_of
from relayd.relay.monitor import Follower, Monitor, Observation
from relayd.relay.state import RelayState
from relayd.retention.sweep import Interrupted, Sweep, paused_by

log = structlog.get_logger()

TICK = 0.5
LONGEST_PAUSE = 10.0  # between sweeps, unless searching is slow
SEARCH_SHARE = 0.05  # of the time, at most
AFTER_FAILURE = 30.0
LONGEST_WAIT = 3600.0  # for one statement; a search may read the whole table


class Pruner(Follower):
    def __init__(self, state: RelayState, monitor: Monitor) -> None:
        super().__init__(state, monitor)
        self._due: dict[str, float] = {}

    def step(self) -> float:
        for name in self._state.settings.outboxes:
            if time.monotonic() >= self._due.get(name, 0):
                pause = self._attempt(name)
                self._due[name] = time.monotonic() + pause
        return TICK

    def _attempt(self, name: str) -> float:
        """Returns the time until the next. A failure leaves rows behind and loses nothing, so it halts nothing."""
        try:
            return self._sweep(name)
        except (Interrupted, psycopg.errors.LockNotAvailable):
            return TICK
        except (psycopg.Error, Fault) as error:
            fault = fault_of(error)
            self._state.metrics.errors[Reason.PRUNE] += 1
            log.warning("could not prune; will try again", outbox=name, detail=str(fault))
            return LONGEST_PAUSE if isinstance(fault, Transient) else AFTER_FAILURE

    def _sweep(self, name: str) -> float:
        settings, seen = self._state.settings, self._monitor.latest
        retention = settings.outboxes[name].retention
        if not (retention and isinstance(seen, Observation) and self._streaming()):
            return 0
        slot_state, table = seen.slot_state, seen.catalog.tables[name]
        if not (slot_state and table) or paused_by(slot_state):
            return 0
        for problem in retention_problems(settings, name, table):
            raise NeedsOperator(Reason.CONFIG, problem)
        with self._state.connect(LONGEST_WAIT) as conn:
            allowed = partial(self._allowed, slot_state, name, retention)
            sweep = Sweep(
                conn, settings, name, table, self._state.metrics, allowed, lambda: self._state.confirmed_lsn
            )
            sweep.run()
        if sweep.unfinished:
            return 0
        return max(
            min(retention.keep.total_seconds() / 10, LONGEST_PAUSE), sweep.search_seconds / SEARCH_SHARE
        )

    def _streaming(self) -> bool:
        state = self._state
        return state.active and not (state.halted or state.stopping.is_set())

    def _allowed(self, began: SlotState, name: str, retention: object, conn: Connection) -> bool:
        """Whether the session and the setting under which a sweep began are still in force."""
        now = read_slot_state(conn, began.slot)
        return (
            now is not None
            and (now.generation, now.epoch) == (began.generation, began.epoch)
            and not paused_by(now)
            and self._streaming()
            and self._state.settings.outboxes[name].retention == retention
        )
