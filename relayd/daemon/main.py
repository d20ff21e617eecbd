"""The process around the relay: signals, threads, the HTTP port, memory tuning and the exit status."""

import ctypes
import gc
import os
import platform
import signal
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import structlog

from relayd.daemon.relay import Relay
from relayd.errors import ConfigError, NeedsOperator
from relayd.relay.state import RelayState
from relayd.settings.loading import load_settings
from relayd.settings.model import Settings
from relayd.telemetry.http import HttpServer
from relayd.telemetry.metrics import VERSION
from relayd.telemetry.tracing import configured_tracer

log = structlog.get_logger()

# For a process that allocates and frees the same few megabytes over and over.
_MALLOPT = (
    (1, 0),  # M_MXFAST: without fast bins freed neighbours merge, so the next records again lie side by side
    (-1, 32 << 20),  # M_TRIM_THRESHOLD: memory that goes back to the kernel returns one page fault at a time
    (-3, 2 << 20),  # M_MMAP_THRESHOLD: likewise, for a large record or a request to Kafka
)


class Daemon:
    """The main thread only waits for signals, so nothing that the relay blocks on can delay an exit."""

    def __init__(self, settings: Settings, path: Path | None) -> None:
        self._state = RelayState(settings, partial(load_settings, path), configured_tracer())
        self._relay = Relay(self._state)
        self._news = SimpleQueue[int | Exception | None]()  # a signal, a crash, or a thread's end

    def run(self) -> int:
        """The exit status. Threads may still be blocked in a library, so leave with `os._exit`."""
        self._forward_signals()
        try:
            self._start()
            while (news := self._news.get()) == signal.SIGHUP:
                self._relay.reload()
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
        self._relay.stop()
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
        settings, relay = self._state.settings, self._relay
        http = HttpServer(settings.http.listen, self._state.metrics, relay.health, relay.readiness)
        address = "{}:{}".format(*http.server_address)
        log.info("starting", version=VERSION, delivery=settings.delivery, http=address)
        threads = relay.threads()
        _tune_memory()
        for name, run in threads.items():
            self._spawn(name, run)

    def _spawn(self, name: str, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
                self._news.put(None)
            except Exception as error:
                self._news.put(error)

        threading.Thread(target=run, name=name, daemon=True).start()


def _tune_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOPT:
            ctypes.CDLL(None).mallopt(parameter, value)
    gc.freeze()  # spares every later collection the imported modules
    gc.set_threshold(20_000)  # the loop makes no cycles
