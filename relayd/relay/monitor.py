"""Watching both servers, whether this relay streams, stands by or is halted."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psycopg

from relayd.errors import ConfigError, Fault, NeedsOperator, Reason, Transient
from relayd.kafka.admin import Cluster
from relayd.postgres import drift, partitions
from relayd.postgres.catalog import Catalog, read_catalog
from relayd.postgres.connection import Connection, ServerFull, classify
from relayd.postgres.headroom import Headroom
from relayd.postgres.schema import SlotState, read_slot_state
from relayd.relay.state import RelayState
from relayd.relay.tasks import Periodic

INTERVAL = 0.5
KAFKA_INTERVAL = 2.0
# A smart shutdown waits for every ordinary connection, and shows itself only by refusing new ones.
CONNECTION_LIFE = 10.0


class Observation(NamedTuple):
    started_at: float
    slot_state: SlotState | None
    catalog: Catalog
    fault: NeedsOperator | None
    redrive_due: bool
    partitions_changed: bool  # since they were last reviewed

    def fault_for(self, *, oneshot: bool) -> NeedsOperator | None:
        """A one-shot relay reads no stream, and may be there to send the rows that bypassed it."""
        return None if oneshot and self.fault and self.fault.reason is Reason.UNSTREAMED_ROWS else self.fault


class Failure(NamedTuple):
    started_at: float
    fault: Fault | ConfigError


class Monitor(Periodic):
    """Polls Postgres. Nothing is confirmed beyond the end of the log at its last observation without a fault."""

    def __init__(self, state: RelayState, redrive_due: Callable[[Connection, str], bool]) -> None:
        super().__init__()
        self.latest: Observation | Failure = Failure(0, Transient(Reason.POSTGRES, "Not yet connected."))
        self._state = state
        self._redrive_due = redrive_due
        self._conn: Connection | None = None
        self._connected_at = 0.0
        self._headroom = Headroom()
        self._news = threading.Condition()

    def next(self, *, now: bool) -> Observation:
        """Wait for an observation that starts after this call, and raise if it fails."""
        asked_at = time.monotonic()
        if now:
            self.poke()
        with self._news:
            self._news.wait_for(lambda: self.latest.started_at >= asked_at)
        if isinstance(latest := self.latest, Failure):
            raise latest.fault.with_traceback(None)
        return latest

    def step(self) -> float:
        established = self._conn is not None
        latest = self._attempt()
        # Try once more, unless the server is silent. Perhaps only this connection was ended, or the catalog was read
        # half-way through the leader's change to it.
        if (
            latest.fault
            and established
            and getattr(latest.fault, "reason", None) is not Reason.POSTGRES_STALLED
        ):
            latest = self._attempt()
        self._state.postgres_up = isinstance(latest, Observation)
        with self._news:
            self.latest = latest
            self._news.notify_all()
        self._state.wakeup.set()
        return INTERVAL

    def _attempt(self) -> Observation | Failure:
        started_at, settings, metrics = time.monotonic(), self._state.settings, self._state.metrics
        try:
            conn, slot = self._connection(), settings.postgres.slot
            slot_state, catalog = read_slot_state(conn, slot), read_catalog(conn, settings)
            metrics.slot_lag, metrics.slot_retained = catalog.lag_bytes, catalog.retained_bytes
            metrics.slot_safe_bytes = catalog.slot and catalog.slot.safe_wal_size
            metrics.slot_headroom = self._headroom.measure(conn, catalog)
            fault, due = next(drift.faults(settings, slot_state, catalog), None), False
            # If the store is locked or forbidden, its writer reports that.
            with suppress(
                psycopg.ProgrammingError, psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled
            ):
                due = bool(slot_state and slot_state.last_letter) and self._redrive_due(conn, slot)
            changed = bool(partitions.to_review(slot_state, catalog))
            return Observation(started_at, slot_state, catalog, fault, due, changed)
        except (psycopg.Error, Fault, ConfigError) as error:
            if self._conn:
                self._conn.close()
            self._conn = None
            return Failure(started_at, classify(error) if isinstance(error, psycopg.Error) else error)

    def _connection(self) -> Connection:
        if self._conn is None or time.monotonic() - self._connected_at > CONNECTION_LIFE:
            self._connected_at = time.monotonic()
            try:
                fresh = self._state.connect()
            except Fault as refusal:
                # A full server, or a password that has just been rotated, is no reason to give up a good connection.
                if self._conn is None or not isinstance(refusal, NeedsOperator | ServerFull):
                    raise
            else:
                fresh.configure({"lock_timeout": "1s", "jit": "off", "plan_cache_mode": "force_generic_plan"})
                fresh.prepare_threshold = 0  # planning is more than half of what a poll costs the server
                if self._conn:
                    self._conn.close()
                self._conn = fresh
        return self._conn


class Follower(Periodic):
    """Acts on what the monitor has seen."""

    def __init__(self, state: RelayState, monitor: Monitor) -> None:
        super().__init__()
        self._state = state
        self._monitor = monitor


class KafkaMonitor(Periodic):
    """Keeps one admin client for the current credentials, and probes the cluster with it."""

    def __init__(self, state: RelayState) -> None:
        super().__init__()
        self._state = state
        self._failed = False
        self._probing = threading.Lock()
        self._cluster = Cluster(state.settings.kafka)

    def step(self) -> float:
        self.require_reachable()
        return KAFKA_INTERVAL

    def require_reachable(self) -> Cluster:
        with self._probing:
            try:
                self._probe()
            except Fault:
                self._state.kafka_up, self._failed = False, True
                raise
            self._state.kafka_up, self._failed = True, False
            return self._cluster

    def _probe(self) -> None:
        if not self._failed and self._cluster.settings == self._state.settings.kafka:
            with suppress(NeedsOperator):  # perhaps the credentials were rotated
                return self._cluster.require_reachable()
        # Make a new client: one stays on a dead socket for a minute, and reads its certificate files only once.
        self._state.refresh_secrets()
        last_error = self._cluster.diagnostics.last_error
        self._cluster = Cluster(self._state.settings.kafka)
        self._cluster.diagnostics.last_error = last_error  # or it would be logged anew each time
        return self._cluster.require_reachable()
