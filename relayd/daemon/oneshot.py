"""Waiting for a resend request to be carried out. If no relay leads, the command does, for just that request."""

import threading
import time
from concurrent.futures import Future
from contextlib import closing

import structlog

from relayd.daemon.wiring import Mode, run_session
from relayd.deadletters.queries import any_due
from relayd.errors import CommandError, Transient
from relayd.kafka.admin import Cluster
from relayd.postgres.catalog import read_server
from relayd.postgres.connection import connect
from relayd.postgres.slot_lock import SlotLock
from relayd.relay.library_errors import SERVER_ERRORS, fault_of
from relayd.relay.monitor import Monitor
from relayd.relay.state import RelayState
from relayd.relay.tasks import Backoff
from relayd.repair.requests import Request, read_request
from relayd.settings.model import Settings
from relayd.telemetry.throttle import Throttle

log = structlog.get_logger()

NO_PROGRESS = 120.0
KEPT = "The request is kept, and the next active relay carries it out before it streams."


def see_through(settings: Settings, number: int) -> Request:
    """Wait until the request has an outcome."""
    oneshot: _OneShot | None = None
    done, moved_at, logging = 0, time.monotonic(), Throttle()
    with connect(settings.postgres) as conn:
        try:
            while (request := read_request(conn, number)).outcome is None:
                if request.done != done:
                    done, moved_at = request.done, time.monotonic()
                if logging.due():
                    log.info("sending", done=done, records=request.records)
                if time.monotonic() - moved_at > NO_PROGRESS + request.records / 50_000:
                    raise CommandError(f"Sending is stuck at record {done + 1}; see `relayd status`. {KEPT}")
                if oneshot:
                    oneshot.check()
                elif read_server(conn, settings.postgres.slot).leader_pid is None:
                    oneshot = _OneShot(settings)
                time.sleep(0.03)
        finally:
            if oneshot:
                oneshot.stop()
    return request


class _OneShot:
    def __init__(self, settings: Settings) -> None:
        self._state = RelayState(settings, lambda: settings)
        self._monitor = Monitor(self._state, any_due)
        self._ended = Future[None]()
        threading.Thread(target=self._monitor.run, name="monitor", daemon=True).start()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        backoff = Backoff(0.5, 1)
        while not self._state.stopping.is_set():
            try:
                self._lead()
            except Exception as error:
                fault = fault_of(error) if isinstance(error, SERVER_ERRORS) else error
                if not isinstance(fault, Transient):
                    self._ended.set_exception(fault)
                    return
                log.warning("will try again", detail=str(fault))
            self._state.end_session()
            self._state.stopping.wait(backoff.next())

    def _lead(self) -> None:
        state, settings = self._state, self._state.settings
        if fault := self._monitor.next(now=True).fault_for(oneshot=True):
            raise fault
        with closing(SlotLock(settings.postgres)) as slot_lock:
            if slot_lock.acquire():
                with state.connect(60) as conn:
                    run_session(state, self._monitor, Cluster(settings.kafka), conn, slot_lock, Mode.ONESHOT)

    def check(self) -> None:
        if self._ended.done():
            self._ended.result()
        if reason := self._state.halted:
            raise CommandError(f"Sending has halted: {reason}. {KEPT}")

    def stop(self) -> None:
        self._state.stopping.set()
        self._state.wakeup.set()
        self._thread.join(self._state.settings.shutdown_timeout)
