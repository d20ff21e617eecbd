"""Seeing a request through. If no relay holds the slot, this process does, for just that."""

import threading
import time
from concurrent.futures import Future
from contextlib import closing

import structlog

from relayd.daemon.wiring import open_session
from relayd.errors import CommandError, Reason, Transient
from relayd.kafka.admin import Cluster
from relayd.postgres.catalog import read_server
from relayd.postgres.connection import connect
from relayd.postgres.slot_lock import SlotLock
from relayd.relay.library_errors import fault_of
from relayd.relay.monitor import Monitor
from relayd.relay.state import RelayState
from relayd.repair.requests import Request, read_request
from relayd.settings.model import Settings

log = structlog.get_logger()

NO_PROGRESS = 120.0
LOG_INTERVAL = 5.0
KEPT = "The request is kept, and the next active relay carries it out before it streams."


def see_through(settings: Settings, number: int) -> Request:
    """Wait until the request has an outcome."""
    oneshot: _OneShot | None = None
    moved_at = logged_at = time.monotonic()
    done = 0
    with closing(connect(settings.postgres)) as conn:
        try:
            while (request := read_request(conn, number)).outcome is None:
                now = time.monotonic()
                if request.done != done:
                    done, moved_at = request.done, now
                if now - logged_at > LOG_INTERVAL:
                    logged_at = now
                    log.info("sending", done=done, records=request.records)
                if now - moved_at > NO_PROGRESS + request.records / 50_000:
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
        self._state = RelayState(settings)
        self._monitor = Monitor(self._state)
        self._ended = Future[None]()
        threading.Thread(target=self._monitor.run, name="monitor", daemon=True).start()
        self._thread = threading.Thread(target=self._run, name="stand-in", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._state.stopping.is_set():
            try:
                self._hold()
            except Exception as error:
                if not isinstance(fault := fault_of(error), Transient):
                    self._ended.set_exception(fault)
                    return
                log.warning("will try again", detail=str(fault))
                self._state.stopping.wait(1)
            self._state.turned_at = None

    def _hold(self) -> None:
        settings = self._state.settings
        observation = self._monitor.next(now=True)
        if observation.fault and observation.fault.reason != Reason.UNSTREAMED_ROWS:
            raise observation.fault
        with closing(SlotLock(settings.postgres)) as slot_lock:
            if not slot_lock.acquire():
                self._state.stopping.wait(0.5)
                return
            with (
                closing(connect(settings.postgres, answer_timeout=60)) as conn,
                open_session(
                    self._state,
                    self._monitor,
                    Cluster(settings.kafka),
                    conn,
                    slot_lock,
                    streaming=True,
                    oneshot=True,
                ) as session,
            ):
                session.run()

    def check(self) -> None:
        if self._ended.done():
            self._ended.result()
        if reason := self._state.metrics.halted:
            raise CommandError(f"Sending has halted: {reason}. {KEPT}")

    def stop(self) -> None:
        self._state.stopping.set()
        self._state.wakeup.set()
        self._thread.join(self._state.settings.shutdown_timeout)
