"""The three ways to wait.

- A `Task` is a generator that the session's loop steps, and that yields whenever it has to wait. It never blocks.
- A `Worker` runs a blocking call for a task, on a thread of its own.
- A `Periodic` runs beside the sessions, on a thread of its own, for as long as the relay does.
"""

import os
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeAlias, TypeVar

from relayd.relay.library_errors import SERVER_ERRORS

T = TypeVar("T")
Task: TypeAlias = Generator[None, None, T]


def sleep(seconds: float) -> Task[None]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield


class Wakeup:
    """A pipe that the loop polls, so that any thread can wake it."""

    def __init__(self) -> None:
        self.fd, self._write = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._write, False)

    def set(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._write, b".")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 65536)


class Worker:
    """One thread, so its calls run in order. It starts with the first."""

    def __init__(self, name: str, wakeup: Wakeup) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._wakeup = wakeup

    def run(self, call: Callable[[], T]) -> Task[T]:
        future = self._executor.submit(call)
        future.add_done_callback(lambda _: self._wakeup.set())
        while not future.done():
            yield
        return future.result()

    def close(self, last_call: Callable[[], object] | None = None) -> None:
        if last_call:
            self._executor.submit(last_call)
        self._executor.shutdown(wait=False)


class Periodic:
    """A server's error only delays the next step, since the monitors report those."""

    AFTER_FAILURE = 2.0

    def __init__(self) -> None:
        self._poked = threading.Event()

    def step(self) -> float:
        """Returns the seconds until the next."""
        raise NotImplementedError

    def poke(self) -> None:
        """Take the next step at once."""
        self._poked.set()

    def run(self) -> None:
        while True:
            self._poked.clear()
            try:
                pause = self.step()
            except SERVER_ERRORS:
                pause = self.AFTER_FAILURE
            self._poked.wait(pause)


class Backoff:
    def __init__(self, first: float, longest: float) -> None:
        self._first = self._delay = first
        self._longest = longest

    def next(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._longest)
        return delay

    def reset(self) -> None:
        self._delay = self._first
