"""Watching both ends from beside the loop, whether this relay streams, stands by or is halted."""

import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple

import psycopg

from relayd.deadletters.queries import any_due, summarize
from relayd.errors import ConfigError, Fault, NeedsOperator, Reason, Transient
from relayd.kafka.admin import Cluster
from relayd.postgres import drift, partitions
from relayd.postgres.catalog import Catalog, read_catalog
from relayd.postgres.connection import Connection, ServerFull, classify
from relayd.postgres.headroom import Headroom
from relayd.postgres.schema import SlotState, read_slot_state
from relayd.relay.state import RelayState

INTERVAL = 0.5
KAFKA_INTERVAL = 2.0
# A smart shutdown waits for every ordinary connection, and shows itself only by refusing new ones.
CONNECTION_LIFE = 10.0


class Observation(NamedTuple):
    started_at: float
    slot_state: SlotState | None
    catalog: Catalog
    fault: NeedsOperator | None
    letters_due: bool
    partitions_changed: bool  # since they were last reviewed


class Failure(NamedTuple):
    started_at: float
    fault: Fault | ConfigError


class Monitor:
    """Polls Postgres on its own thread. Nothing is confirmed that one of its observations does not cover."""

    def __init__(self, state: RelayState) -> None:
        self.latest: Observation | Failure = Failure(0, Transient(Reason.POSTGRES, "Not yet connected."))
        self._state = state
        self._conn: Connection | None = None
        self._connected_at = 0.0
        self._counter = LetterCounter(state)
        self._headroom = Headroom()
        self._poked = threading.Event()
        self._news = threading.Condition()

    def poke(self) -> None:
        self._poked.set()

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

    def run(self) -> None:
        while True:
            self._poked.clear()
            established = self._conn is not None
            latest = self._attempt()
            # Once more, unless the server is silent: the connection alone may have been ended, or the
            # catalog read half-way through the holder's change to it.
            if (
                latest.fault
                and established
                and getattr(latest.fault, "reason", None) is not Reason.POSTGRES_STALLED
            ):
                latest = self._attempt()
            self._export(latest)
            with self._news:
                self.latest = latest
                self._news.notify_all()
            self._state.wakeup.set()
            self._poked.wait(INTERVAL)

    def _attempt(self) -> Observation | Failure:
        started_at, settings = time.monotonic(), self._state.settings
        try:
            conn = self._connection()
            slot_state, catalog = read_slot_state(conn, settings.postgres.slot), read_catalog(conn, settings)
            fault = next(drift.faults(settings, slot_state, catalog), None)
            self._state.metrics.slot_headroom = self._headroom.measure(conn, catalog)
            due, changed = (
                self._watch_letters(conn, slot_state),
                bool(partitions.to_review(slot_state, catalog)),
            )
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
                fresh = self._state.connect(self._state.settings.postgres.sender_timeout)
            except Fault as refusal:
                # A full server, or a password that has just been rotated, is no reason to give up a good one.
                if self._conn is None or not isinstance(refusal, NeedsOperator | ServerFull):
                    raise
            else:
                fresh.configure({"lock_timeout": "1s", "jit": "off", "plan_cache_mode": "force_generic_plan"})
                fresh.prepare_threshold = 0  # planning is more than half of what a poll costs the server
                if self._conn:
                    self._conn.close()
                self._conn = fresh
        return self._conn

    def _watch_letters(self, conn: Connection, slot_state: SlotState | None) -> bool:
        if slot_state is None or not slot_state.last_letter:
            return False
        self._counter.notice(slot_state)
        # A store that is locked or forbidden is for its writer to report.
        with suppress(
            psycopg.ProgrammingError, psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled
        ):
            return any_due(conn, slot_state.slot)
        return False

    def _export(self, latest: Observation | Failure) -> None:
        metrics = self._state.metrics
        metrics.postgres_up = isinstance(latest, Observation)
        if isinstance(latest, Failure):
            return
        catalog = latest.catalog
        metrics.slot_lag, metrics.slot_retained = catalog.lag_bytes, catalog.retained_bytes
        metrics.slot_safe_bytes = catalog.slot and catalog.slot.safe_wal_size


class LetterCounter:
    """Counts the dead letters whenever they have changed. That can take long, so no observation waits for it."""

    def __init__(self, state: RelayState) -> None:
        self._state = state
        self._counted: int | None = None  # the store's revision
        self._due = 0.0

    def notice(self, slot_state: SlotState) -> None:
        if slot_state.revision != self._counted and time.monotonic() >= self._due:
            self._due = float("inf")
            threading.Thread(
                target=self._count, args=[slot_state], name="letter counter", daemon=True
            ).start()

    def _count(self, slot_state: SlotState) -> None:
        metrics, spent = self._state.metrics, 0.1
        with suppress(psycopg.Error, Fault), closing(self._state.connect(600)) as conn:
            conn.configure({"lock_timeout": "1s", "jit": "off"})
            started = time.monotonic()
            (
                metrics.dead_letters,
                metrics.dead_letter_bytes,
                metrics.held_keys,
                metrics.oldest_dead_letter_at,
            ) = summarize(conn, slot_state.slot)
            self._counted, spent = slot_state.revision, time.monotonic() - started
        self._due = time.monotonic() + 20 * spent


class KafkaMonitor:
    """Keeps one admin client for the current credentials, and probes the cluster with it."""

    def __init__(self, state: RelayState) -> None:
        self._state = state
        self._failed = False
        self._probing = threading.Lock()
        self.cluster = Cluster(state.settings.kafka)

    def require_reachable(self) -> Cluster:
        with self._probing:
            try:
                self._probe()
            except Fault:
                self._state.metrics.kafka_up, self._failed = False, True
                raise
            self._state.metrics.kafka_up, self._failed = True, False
            return self.cluster

    def _probe(self) -> None:
        if not self._failed and self.cluster.settings == self._state.settings.kafka:
            with suppress(NeedsOperator):  # perhaps the credentials were rotated
                return self.cluster.require_reachable()
        # A client stays on a dead socket for a minute, and reads its certificate files only once.
        self._state.refresh_secrets()
        last_error = self.cluster.diagnostics.last_error
        self.cluster = Cluster(self._state.settings.kafka)
        self.cluster.diagnostics.last_error = last_error  # or it would be logged anew each time
        return self.cluster.require_reachable()

    def run(self) -> None:
        while True:
            time.sleep(KAFKA_INTERVAL)
            with suppress(Fault):
                self.require_reachable()
