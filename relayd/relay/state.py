"""What outlives a session, and is shared between the process's threads. Each attribute has one writer."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Self

import structlog

from relayd.core.checkpoint import Checkpoint
from relayd.core.dispatch import CannotStore
from relayd.errors import NeedsOperator
from relayd.kafka.admin import LARGEST_REQUEST
from relayd.mapping.router import Router
from relayd.postgres.connection import Connection, connect
from relayd.postgres.mapping_versions import fingerprint
from relayd.relay.tasks import Wakeup
from relayd.settings.model import DeadLetterSettings, Settings
from relayd.settings.outboxes import OutboxSettings
from relayd.telemetry.metrics import Metrics
from relayd.telemetry.tracing import configured_tracer

log = structlog.get_logger()


class Routes(NamedTuple):
    """The part of the config that SIGHUP replaces."""

    outboxes: dict[str, OutboxSettings]
    routers: dict[str, Router]
    fingerprint: str
    dead_letters: DeadLetterSettings

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.outboxes,
            settings.routers(),
            fingerprint(settings.outboxes),
            settings.dead_letters,
        )


class RelayState:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.routes = Routes.of(settings)
        self.metrics = Metrics()
        self.tracer = configured_tracer()
        self.wakeup = Wakeup()
        self.stopping = threading.Event()
        self.renew = False  # the session should drain, and a new one start
        self.role = "starting"  # then streaming, standing by, or reconnecting
        self.fault: NeedsOperator | None = None  # for which it is halted
        self.was_ready = False  # from then on, a fault halts the relay and does not end it
        self.turned_at: float | None = None  # when the loop last turned, while there is a session
        self.relay_id: str | None = None  # of the database that this process serves
        self.epoch: int | None = None  # of this process's last checkpoint
        self.confirmed_lsn = 0  # by the session that is streaming now; the slot's own could be anyone's doing
        self.checkpoints: dict[
            str, tuple[Checkpoint, int]
        ] = {}  # by generation: the last session's mark and letter
        self.silence_limit = settings.postgres.sender_timeout
        self.smallest_limit = LARGEST_REQUEST  # of any topic met so far
        self.refresh_secrets: Callable[[], None] = lambda: None

    def connect(self, answer_timeout: float) -> Connection:
        """With the newest secrets, if the ones in hand are refused."""
        tried = self.settings.postgres
        try:
            return connect(tried, answer_timeout=answer_timeout)
        except NeedsOperator:
            self.refresh_secrets()
            if self.settings.postgres == tried:
                raise
        return connect(self.settings.postgres, answer_timeout=answer_timeout)

    def become(self, role: str) -> None:
        if role != self.role and role != "reconnecting":
            log.info(role, slot=self.settings.postgres.slot)
        self.role = role
        self.was_ready |= role != "reconnecting"

    def halt(self, fault: NeedsOperator | None) -> None:
        """With None, the cause has cleared."""
        reason = fault.reason if fault else None
        if fault and reason != self.metrics.halted:
            self.metrics.errors["halt"] += 1
        # The stream can get past one event, and stop at the next for the same reason.
        moved_on = isinstance(fault, CannotStore) and str(fault) != str(self.fault)
        if fault and (reason != self.metrics.halted or moved_on):
            log.error("halted", reason=reason, detail=str(fault), fix=fault.reason.fix)
        elif self.metrics.halted and not fault:
            log.info("resumed", reason=self.metrics.halted)
        self.fault, self.metrics.halted = fault, reason
