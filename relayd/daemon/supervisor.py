"""Leader election, and the one way back from any fault: end the session, back off, and contend again."""

import gc
import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import structlog

from relayd.core.checkpoint import Forked
from relayd.daemon.wiring import Mode, run_session
from relayd.errors import REDRIVE_ALLOWED, ConfigError, Fault, NeedsOperator, Reason, Transient
from relayd.kafka import cursor_topic
from relayd.kafka.admin import Cluster
from relayd.postgres import migrations
from relayd.postgres.drift import require_mappable, with_publication_gap
from relayd.postgres.mapping_versions import note_publication_gaps
from relayd.postgres.provision import provision
from relayd.postgres.schema import VERSION, SlotState, open_gap
from relayd.postgres.slot_lock import SlotLock
from relayd.relay.library_errors import SERVER_ERRORS, fault_of
from relayd.relay.monitor import KafkaMonitor, Monitor, Observation
from relayd.relay.resume import address_of, cursor_lost
from relayd.relay.state import RelayState
from relayd.relay.tasks import Backoff
from relayd.telemetry.throttle import Throttle

log = structlog.get_logger()

STABLE = 10.0  # seconds after which a session's failure starts the back-off afresh
REPEAT_WARNING = 30.0
REDRIVE_WHILE_HALTED = 15.0  # seconds between passes, to find topics that are back


@dataclass
class Supervisor:
    _state: RelayState
    _monitor: Monitor
    _kafka: KafkaMonitor

    def __post_init__(self) -> None:
        self._warned = ("", 0.0)
        self._redrives = Throttle(REDRIVE_WHILE_HALTED, at_once=True)
        self._fork: Forked | None = None  # found, and not yet recorded

    def run(self) -> None:
        """Returns once told to stop. Raises a fault that needs an operator only if found at start."""
        state, backoff = self._state, Backoff(0.1, 2)
        while not state.stopping.is_set():
            started = time.monotonic()
            if fault := self._attempt(self._contend):
                if time.monotonic() - started > STABLE:
                    backoff.reset()
                self._handle(fault)
                state.stopping.wait(backoff.next() * random.uniform(0.5, 1))
                state.refresh_secrets()

    def _attempt(self, step: Callable[[], None]) -> Fault | ConfigError | None:
        fault: Fault | ConfigError | None = None
        try:
            step()
        except ConfigError as error:
            fault = error
        except SERVER_ERRORS as error:
            fault = fault_of(error)
        finally:
            self._state.end_session()
        # A producer's threads end only with its last reference, which a traceback or a cycle may hold.
        if fault:
            fault.__context__ = fault.__traceback__ = None
        gc.collect()
        return fault

    def _handle(self, fault: Fault | ConfigError) -> None:
        state = self._state
        if isinstance(fault, Transient):
            self._note_retry(fault)
            return
        if isinstance(fault, Forked):
            self._fork = fault
            self._attempt(self._record_fork)
        if not state.was_ready:
            raise fault
        state.halt(fault if isinstance(fault, NeedsOperator) else NeedsOperator(Reason.CONFIG, str(fault)))
        if state.halted in REDRIVE_ALLOWED:
            self._attempt(self._redrive_while_halted)

    def _note_retry(self, fault: Transient) -> None:
        state = self._state
        state.metrics.errors[fault.reason] += 1
        if fault.reason in (Reason.KAFKA, Reason.KAFKA_STALLED, Reason.KAFKA_FENCED):
            # The slot goes unread, so an event could be this old.
            state.note_progress(0, state.pending, state.oldest_unacked_at or time.time())
        if state.role == "standing by":
            state.become("reconnecting")
        if fault.reason is Reason.POSTGRES_STALLED:  # it may only have been decoding something very large
            state.silence_limit = min(state.silence_limit * 1.5, 600)
        if str(fault) != self._warned[0] or time.monotonic() - self._warned[1] > REPEAT_WARNING:
            self._warned = str(fault), time.monotonic()
            log.warning("will try again", kind=fault.reason, detail=str(fault), fix=fault.reason.fix)

    def _record_fork(self) -> None:
        """A fork may not show again once the server's log has grown."""
        if self._fork:
            with self._state.connect() as conn:
                open_gap(conn, self._state.settings.postgres.slot, "forked", self._fork.found)
            self._fork = None
            self._state.checkpoints.clear()

    def _contend(self) -> None:
        state = self._state
        self._record_fork()
        cluster = self._kafka.require_reachable()  # first, so that a wrong address leaves no slot behind
        observation = self._validate(self._monitor.next(now=True))
        if not state.was_ready:
            require_mappable(state.settings, observation.catalog)
            self._require_rights(cluster, observation.slot_state)
        while observation.catalog.server.leader_pid is not None:
            if state.stopping.is_set():
                return
            if observation.slot_state and observation.slot_state.ready and not state.halted:
                state.become("standing by")
            elif observation.catalog.slot and observation.catalog.slot.active_pid:
                state.halt(None)  # another relay streams, so what halted this one is gone
            state.note_progress(0, 0, None)
            observation = self._validate(self._monitor.next(now=False))
        self._lead(Mode.STREAM)

    def _require_rights(self, cluster: Cluster, slot_state: SlotState | None) -> None:
        """Before this relay makes a slot, or is ready and lets a rollout stop the one that works."""
        settings = self._state.settings
        if slot_state is None:
            address = cursor_topic.CursorAddress.of(settings.kafka, settings.postgres.slot, "ID")
            if not cursor_topic.find_topic(cluster, address):
                cursor_topic.create_topic(cluster, address, validate_only=True)
            return
        address = address_of(settings.kafka, slot_state)
        if not slot_state.has_checkpoint:
            cursor_topic.ensure_topic(cluster, address)  # only a topic that exists shows its ACLs
        elif not cursor_topic.find_topic(cluster, address):
            raise cursor_lost(address, slot_state)
        if slot_state.format < VERSION:
            with self._state.connect() as conn:
                migrations.require_allowed(conn)

    def _validate(self, observation: Observation) -> Observation:
        slot_state = observation.slot_state
        self._require_same_database(slot_state)
        # Only a relay that has been ready records a gap. One that is starting could have the wrong table in its config.
        if (
            self._state.was_ready
            and slot_state
            and (names := with_publication_gap(slot_state, observation.catalog))
        ):
            with self._state.connect() as conn:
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
                f"postgres.dsn no longer leads to the slot {state.settings.postgres.slot} that this relay was serving: "
                "it is another database, or the slot was torn down. Point postgres.dsn back, or restart relayd if it "
                "should serve this one.",
            )

    def _redrive_while_halted(self) -> None:
        observation, state = self._monitor.next(now=False), self._state
        slot_state = observation.slot_state
        # A config that lacks an outbox has no routes for its dead letters.
        routable = slot_state and slot_state.outbox_names <= state.settings.outboxes.keys()
        free = observation.catalog.server.leader_pid is None
        if (
            routable
            and free
            and (observation.redrive_due or (state.has_dead_letters and self._redrives.due()))
        ):
            self._lead(Mode.REDRIVE)

    def _lead(self, mode: Mode) -> None:
        state = self._state
        settings, cluster = state.settings, self._kafka.require_reachable()
        with closing(SlotLock(settings.postgres)) as slot_lock:
            if slot_lock.acquire():
                with state.connect(60) as conn:
                    if mode is Mode.STREAM:
                        self._require_same_database(provision(conn, slot_lock, settings))
                    run_session(state, self._monitor, cluster, conn, slot_lock, mode)
