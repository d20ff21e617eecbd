"""The process around the relay: its threads, signals, probes and exit."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import structlog

from relayd.daemon.allocator import tune_allocator
from relayd.daemon.status_writer import StatusWriter
from relayd.daemon.supervisor import Supervisor
from relayd.errors import ConfigError, NeedsOperator, Reason
from relayd.postgres.drift import require_mappable
from relayd.relay.monitor import KafkaMonitor, Monitor, Observation
from relayd.relay.state import RelayState, Routes
from relayd.retention.pruner import Pruner
from relayd.settings.loading import load_settings
from relayd.settings.model import Settings
from relayd.telemetry.http import HttpServer
from relayd.telemetry.metrics import VERSION

log = structlog.get_logger()

STUCK = 60.0  # seconds without a turn of the loop


class Daemon:
    """The main thread only waits for signals, so nothing that the relay blocks on can delay an exit."""

    def __init__(self, settings: Settings, path: Path | None) -> None:
        self._state = RelayState(settings)
        self._path = path
        self._state.refresh_secrets = self._refresh_secrets
        self._monitor = Monitor(self._state)
        self._swapping = threading.Lock()
        self._news = SimpleQueue[int | Exception | None]()  # a signal, a crash, or a thread's end

    def run(self) -> int:
        """The exit status. Threads may still be blocked in a library, so leave with `os._exit`."""
        self._forward_signals()
        try:
            self._start()
            while (news := self._news.get()) == signal.SIGHUP:
                self._reload()
            if isinstance(news, Exception):
                raise news
        except ConfigError as fault:
            log.error("bad configuration", problems=fault.problems)
            return 2
        except NeedsOperator as fault:
            log.error("cannot start", reason=fault.reason, detail=str(fault))
            return 1
        except Exception:
            log.exception("stopping without confirming, on an error that relayd did not expect")
            return 1
        self._stop()
        return 0

    def _forward_signals(self) -> None:
        """Through a pipe: a signal that the kernel gives to another thread does not wake the main one."""
        receiving, sending = os.pipe()
        os.set_blocking(sending, False)
        signal.set_wakeup_fd(sending)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

        def forward() -> None:
            while True:
                self._news.put(os.read(receiving, 1)[0])

        self._spawn("signals", forward)

    def _start(self) -> None:
        state = self._state
        http = HttpServer(state.settings.http.listen, state.metrics, self._health, self._readiness)
        log.info(
            "starting",
            version=VERSION,
            delivery=state.settings.delivery,
            http="{}:{}".format(*http.server_address),
        )
        kafka = KafkaMonitor(state)
        tune_allocator()
        gc.freeze()  # spares every later collection the imported modules
        gc.set_threshold(20_000)  # the loop makes no cycles
        self._spawn("monitor", self._monitor.run)
        self._spawn("kafka monitor", kafka.run)
        self._spawn("notices", StatusWriter(state, self._monitor).run)
        self._spawn("pruner", Pruner(state, self._monitor).run)
        self._spawn("relay", Supervisor(state, self._monitor, kafka).run)

    def _spawn(self, name: str, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
                self._news.put(None)
            except Exception as error:
                self._news.put(error)

        threading.Thread(target=run, name=name, daemon=True).start()

    def _stop(self) -> None:
        state = self._state
        state.stopping.set()
        state.wakeup.set()
        deadline = time.monotonic() + state.settings.shutdown_timeout
        # Outside a session nothing is in flight, and set-up is safe to stop anywhere.
        while state.turned_at and time.monotonic() < deadline:
            with suppress(Empty):
                self._news.get(timeout=0.01)
        if state.turned_at or state.metrics.pending:
            log.warning("stopped before everything was delivered; the next start sends the rest")
        else:
            log.info("stopped")

    def _health(self) -> str | None:
        turned_at = self._state.turned_at
        return "the loop is stuck" if turned_at and time.monotonic() - turned_at > STUCK else None

    def _readiness(self) -> str | None:
        state, metrics = self._state, self._state.metrics
        problems = {
            "stopping": state.stopping.is_set(),
            f"halted: {metrics.halted}": metrics.halted,
            "Kafka is not reachable": not metrics.kafka_up,
            "Postgres is not reachable": not metrics.postgres_up,
            state.role: state.role not in ("streaming", "standing by"),
        }
        return next((problem for problem, found in problems.items() if found), None)

    def _reload(self) -> None:
        state = self._state
        try:
            new = load_settings(self._path)
            if _sources(new) != _sources(state.settings):
                raise ConfigError(
                    ["outboxes: adding, removing or renaming an outbox or its source takes a restart."]
                )
            if isinstance(observation := self._monitor.latest, Observation):
                require_mappable(new, observation.catalog)
        except ConfigError as fault:
            state.metrics.errors[Reason.RELOAD] += 1
            log.error("reload refused; the old routes stay", problems=fault.problems)
            return
        self._adopt(new, "outboxes", "dead_letters")
        state.routes = Routes.of(state.settings)
        state.wakeup.set()
        unapplied = [name for name, value in new if value != getattr(state.settings, name)]
        log.info("routes reloaded", **({"needs_restart": unapplied} if unapplied else {}))

    def _refresh_secrets(self) -> None:
        """Before each reconnection, so that a rotated secret needs no restart."""
        with suppress(ConfigError):  # the file may be half-way through an edit
            self._adopt(load_settings(self._path))

    def _adopt(self, new: Settings, *sections: str) -> None:
        with self._swapping:
            old = self._state.settings
            changes = {name: getattr(new, name) for name in sections}
            for name, secrets in (
                ("postgres", ("dsn", "password")),
                ("kafka", ("username", "password", "properties")),
            ):
                values = {secret: getattr(getattr(new, name), secret) for secret in secrets}
                changes[name] = getattr(old, name).model_copy(update=values)
            self._state.settings = old.model_copy(update=changes)


def _sources(settings: Settings) -> dict[str, tuple[str | None, str | None]]:
    return {name: (outbox.table, outbox.messages) for name, outbox in settings.outboxes.items()}
