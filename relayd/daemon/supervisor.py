"""Contending for the slot, and the one way back from any fault."""

import gc
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

import structlog

from relayd.core.checkpoint import Forked
from relayd.daemon.wiring import open_session
from relayd.errors import STREAM_ONLY, ConfigError, Fault, NeedsOperator, Reason, Transient
from relayd.kafka import cursor_topic
from relayd.kafka.admin import Cluster
from relayd.kafka.cursor_topic import CursorAddress
from relayd.postgres import migrations
from relayd.postgres.connection import Connection, connect
from relayd.postgres.drift import require_mappable, with_publication_gap
from relayd.postgres.mapping_versions import note_publication_gaps
from relayd.postgres.provision import provision
from relayd.postgres.schema import VERSION, SlotState, open_gap
from relayd.postgres.slot_lock import SlotLock
from relayd.relay.library_errors import fault_of
from relayd.relay.monitor import KafkaMonitor, Monitor, Observation
from relayd.relay.resume import address_of, cursor_lost
from relayd.relay.state import RelayState

log = structlog.get_logger()

FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 2.0
REPEAT_WARNING = 30.0
PROBE_WHILE_HALTED = 15.0


class Supervisor:
    def __init__(self, state: RelayState, monitor: Monitor, kafka: KafkaMonitor) -> None:
        self._state = state
        self._monitor = monitor
        self._kafka = kafka
        self._backoff = FIRST_BACKOFF
        self._warned = ("", 0.0)
        self._redriven_at = 0.0
        self._fork: Forked | None = None  # found, and not yet recorded

    def run(self) -> None:
        """Returns once told to stop. Raises a fault that needs an operator only if found at start."""
        state = self._state
        while not state.stopping.is_set():
            started = time.monotonic()
            fault = self._attempt(self._contend)
            if fault is None:
                continue
            if time.monotonic() - started > 5 * LONGEST_BACKOFF:
                self._backoff = FIRST_BACKOFF
            self._report(fault)
            state.stopping.wait(self._backoff * random.uniform(0.5, 1))
            self._backoff = min(self._backoff * 2, LONGEST_BACKOFF)
            state.refresh_secrets()

    def _attempt(self, step: Callable[[], None]) -> Fault | ConfigError | None:
        try:
            step()
        except Exception as error:
            fault = fault_of(error)
            if not isinstance(fault, Fault | ConfigError):
                raise
            fault.__context__ = None
            return fault.with_traceback(None)
        finally:
            self._state.metrics.active, self._state.confirmed_lsn = False, 0
            if self._state.turned_at:
                self._state.turned_at = None
                self._state.become("reconnecting")
        return None

    def _report(self, fault: Fault | ConfigError) -> None:
        state = self._state
        gc.collect()  # the last producer's threads end with its last reference
        if isinstance(fault, Transient):
            state.metrics.errors[fault.reason] += 1
            if (
                fault.reason in (Reason.KAFKA, Reason.KAFKA_STALLED, Reason.KAFKA_FENCED)
                and state.metrics.oldest_unacked_at is None
            ):
                # The slot goes unread, so an event could be this old.
                state.metrics.oldest_unacked_at = time.time()
            if state.role == "standing by":
                state.become("reconnecting")
            if fault.reason is Reason.POSTGRES_STALLED:  # it may only have been decoding something very large
                state.silence_limit = min(state.silence_limit * 1.5, 600)
            if str(fault) != self._warned[0] or time.monotonic() - self._warned[1] > REPEAT_WARNING:
                self._warned = str(fault), time.monotonic()
                log.warning("will try again", kind=fault.reason, detail=str(fault), fix=fault.reason.fix)
            return
        if isinstance(fault, Forked):
            self._fork = fault
            self._attempt(self._record_fork)
        if not state.was_ready:
            raise fault
        state.halt(fault if isinstance(fault, NeedsOperator) else NeedsOperator(Reason.CONFIG, str(fault)))
        if state.metrics.halted in STREAM_ONLY:
            self._attempt(self._serve_redrives)

    def _connect(self) -> AbstractContextManager[Connection]:
        settings = self._state.settings.postgres
        return closing(connect(settings, answer_timeout=settings.sender_timeout))

    def _record_fork(self) -> None:
        assert self._fork is not None
        with self._connect() as conn:
            open_gap(conn, self._state.settings.postgres.slot, "forked", self._fork.found)
        self._fork = None
        self._state.checkpoints.clear()

    def _contend(self) -> None:
        state = self._state
        if self._fork:
            self._record_fork()
        cluster = self._kafka.require_reachable()  # first, so that a wrong address leaves no slot behind
        observation = self._validate(self._monitor.next(now=True))
        if not state.was_ready:
            require_mappable(state.settings, observation.catalog)
            self._require_rights(cluster, observation.slot_state)
        while observation.catalog.server.leader_pid is not None:
            if state.stopping.is_set():
                return
            if observation.slot_state and observation.slot_state.ready and not state.metrics.halted:
                state.become("standing by")
            elif observation.catalog.slot and observation.catalog.slot.active_pid:
                state.halt(None)  # another relay streams, so what stopped this one is not the slot's fault
            state.metrics.pending, state.metrics.oldest_unacked_at = 0, None
            observation = self._validate(self._monitor.next(now=False))
        self._hold(streaming=True)

    def _require_rights(self, cluster: Cluster, slot_state: SlotState | None) -> None:
        """Before this relay makes a slot, or is ready and lets a rollout stop the one that works."""
        settings = self._state.settings
        if slot_state is None:
            address = CursorAddress.of(settings.kafka, settings.postgres.slot, "ID")
            if not cursor_topic.find_topic(cluster, address):
                cursor_topic.create_topic(cluster, address, validate_only=True)
            return
        address = address_of(settings.kafka, slot_state)
        if not slot_state.has_checkpoint:
            cursor_topic.ensure_topic(cluster, address)  # only a topic that exists shows its ACLs
        elif not cursor_topic.find_topic(cluster, address):
            raise cursor_lost(address, slot_state)
        if slot_state.format < VERSION:
            with self._connect() as conn:
                migrations.require_allowed(conn)

    def _validate(self, observation: Observation) -> Observation:
        self._require_same_database(observation.slot_state)
        # Only a relay whose config has been seen to fit: another could be looking at the wrong table.
        if (
            self._state.was_ready
            and (slot_state := observation.slot_state)
            and (names := with_publication_gap(slot_state, observation.catalog))
        ):
            with self._connect() as conn:
                note_publication_gaps(conn, slot_state.slot, names)
        if observation.fault:
            raise observation.fault
        return observation

    def _require_same_database(self, slot_state: SlotState | None) -> None:
        state = self._state
        if state.relay_id is None:
            state.relay_id = slot_state.relay_id if slot_state and slot_state.ready else None
        elif slot_state is None or slot_state.relay_id != state.relay_id:
            raise NeedsOperator(
                Reason.DIFFERENT_CLUSTER,
                f"postgres.dsn now leads to a database that does not have the record of slot "
                f"{state.settings.postgres.slot} that this relay was serving: it is another database, or the slot was "
                "torn down. Point postgres.dsn back, or restart relayd if it should serve this one.",
            )

    def _serve_redrives(self) -> None:
        observation = self._monitor.next(now=False)
        waiting = (
            self._state.metrics.dead_letters and time.monotonic() - self._redriven_at > PROBE_WHILE_HALTED
        )
        recorded = (
            {outbox.name for outbox in observation.slot_state.outboxes} if observation.slot_state else {""}
        )
        if not recorded <= self._state.settings.outboxes.keys():
            return  # this config has no routes for some of the letters
        if (observation.letters_due or waiting) and observation.catalog.server.leader_pid is None:
            self._redriven_at = time.monotonic()
            self._hold(streaming=False)

    def _hold(self, *, streaming: bool) -> None:
        state = self._state
        settings, cluster = state.settings, self._kafka.require_reachable()
        with closing(SlotLock(settings.postgres)) as slot_lock:
            if not slot_lock.acquire():
                return
            with closing(connect(settings.postgres, answer_timeout=60)) as conn:
                if streaming:
                    self._require_same_database(provision(conn, slot_lock, settings))
                with open_session(
                    state, self._monitor, cluster, conn, slot_lock, streaming=streaming
                ) as session:
                    session.run()
