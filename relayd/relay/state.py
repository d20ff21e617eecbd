"""The state of one relay: what outlives a session, and what its threads share."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple, Self, TypeAlias

import structlog

from relayd.core.checkpoint import Checkpoint
from relayd.core.dispatch import CannotStore
from relayd.errors import ConfigError, NeedsOperator, Reason
from relayd.kafka.admin import LARGEST_REQUEST
from relayd.mapping.router import Router
from relayd.postgres.connection import Connection, connect
from relayd.postgres.mapping_versions import fingerprint
from relayd.relay.tasks import Wakeup
from relayd.settings.model import DeadLetterSettings, Settings
from relayd.settings.outboxes import OutboxSettings
from relayd.telemetry.metrics import Metrics
from relayd.telemetry.tracing import Tracer

log = structlog.get_logger()

Role: TypeAlias = Literal["starting", "streaming", "standing by", "reconnecting"]

_SECRETS = {"postgres": ("dsn", "password"), "kafka": ("username", "password", "properties")}


class Routes(NamedTuple):
    """The part of the config that SIGHUP replaces."""

    outboxes: dict[str, OutboxSettings]
    routers: dict[str, Router]
    fingerprint: str
    dead_letters: DeadLetterSettings

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.outboxes, settings.routers(), fingerprint(settings.outboxes), settings.dead_letters
        )


class RelayState:
    """Any thread may read it. Values are replaced whole, so readers need no lock."""

    def __init__(
        self, settings: Settings, load: Callable[[], Settings], tracer: Tracer | None = None
    ) -> None:
        """`load` reads the config again."""
        self.load = load
        self.tracer = tracer
        self.metrics = Metrics(self)
        self.wakeup = Wakeup()
        self.stopping = threading.Event()

        # Written by any thread, through `adopt`.
        self.settings = settings
        self.routes = Routes.of(settings)
        self._adopting = threading.Lock()

        # Written by the two monitors, and by the dead-letter counter.
        self.postgres_up = self.kafka_up = self.has_dead_letters = False

        # Written by the relay thread.
        self.role: Role = "starting"
        self.fault: NeedsOperator | None = None  # for which it is halted
        self.was_ready = False  # from then on, a fault halts the relay and does not end it
        self.turned_at: float | None = None  # when the loop last turned, while there is a session
        self.confirmed_lsn = 0  # by the session that is streaming now; anyone can move the slot's own
        self.pending = 0  # records
        self.oldest_unacked_at: float | None = None

        # What one session leaves for the next. Also written by the relay thread.
        self.relay_id: str | None = None  # of the database that this relay serves
        self.epoch: int | None = None  # of its last checkpoint
        self.checkpoints: dict[str, tuple[Checkpoint, int]] = {}  # by generation, with the last dead letter
        self.silence_limit = settings.postgres.sender_timeout
        self.smallest_limit = LARGEST_REQUEST  # on a record's size, of any topic met so far

    @property
    def active(self) -> bool:
        return self.role == "streaming"

    @property
    def halted(self) -> Reason | None:
        return fault.reason if (fault := self.fault) else None

    def become(self, role: Role) -> None:
        if role != self.role and role != "reconnecting":
            log.info(role, slot=self.settings.postgres.slot)
        self.role = role
        self.was_ready |= role != "reconnecting"

    def halt(self, fault: NeedsOperator | None) -> None:
        """With None, the cause has cleared."""
        if fault and fault.reason != self.halted:
            self.metrics.errors["halt"] += 1
        # The stream can get past one event, and stop at the next for the same reason.
        moved_on = isinstance(fault, CannotStore) and str(fault) != str(self.fault)
        if fault and (fault.reason != self.halted or moved_on):
            log.error("halted", reason=fault.reason, detail=str(fault), fix=fault.reason.fix)
        elif self.fault and not fault:
            log.info("resumed", reason=self.halted)
        self.fault = fault

    def note_turn(self, now: float) -> float:
        """Returns the seconds since the loop last turned."""
        before, self.turned_at = self.turned_at or now, now
        return now - before

    def note_progress(self, confirmed_lsn: int, pending: int, oldest_unacked_at: float | None) -> None:
        self.confirmed_lsn, self.pending, self.oldest_unacked_at = confirmed_lsn, pending, oldest_unacked_at

    def end_session(self) -> None:
        if self.turned_at:
            self.become("reconnecting")
        self.turned_at, self.confirmed_lsn = None, 0

    def adopt(self, new: Settings, *, routes: bool = False) -> None:
        """Take the secrets from `new`, and perhaps the routes. Anything else takes a restart."""
        with self._adopting:
            changes = {name: getattr(new, name) for name in ("outboxes", "dead_letters") if routes}
            for section, secrets in _SECRETS.items():
                values = {secret: getattr(getattr(new, section), secret) for secret in secrets}
                changes[section] = getattr(self.settings, section).model_copy(update=values)
            self.settings = self.settings.model_copy(update=changes)
            if routes:
                self.routes = Routes.of(self.settings)
                self.wakeup.set()

    def refresh_secrets(self) -> None:
        """Before each reconnection, so that a rotated secret needs no restart."""
        with suppress(ConfigError):  # the file may be half-way through an edit
            self.adopt(self.load())

    def connect(self, answer_timeout: float | None = None) -> Connection:
        """With the newest secrets, if the ones in hand are refused. The timeout defaults to `sender_timeout`."""
        tried = self.settings.postgres
        answer_timeout = answer_timeout or tried.sender_timeout
        try:
            return connect(tried, answer_timeout=answer_timeout)
        except NeedsOperator:
            self.refresh_secrets()
            if self.settings.postgres == tried:
                raise
        return connect(self.settings.postgres, answer_timeout=answer_timeout)
