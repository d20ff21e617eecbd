"""Waiting without blocking the loop.

A task is a generator that the session steps once on each turn, and that yields whenever it has to wait.
Whatever blocks runs on a worker's thread, which rings the bell to wake the loop.
"""

import os
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol, TypeAlias, TypeVar

T = TypeVar("T")
Task: TypeAlias = Generator[None, None, T]


class Job(Protocol):
    """Work that sends records beside the stream."""

    @property
    def busy(self) -> bool:
        """While true, `run` is stepped on every turn, and turns come every few milliseconds."""

    @property
    def pauses_stream(self) -> bool: ...

    def run(self) -> Task[None]:
        """Never ends."""


class Wakeup:
    """Wakes the loop from any thread."""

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
    """One thread, so its calls run in order."""

    def __init__(self, name: str, wakeup: Wakeup) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._wakeup = wakeup

    def run(self, call: Callable[[], T]) -> Task[T]:
        future = self._executor.submit(call)
        future.add_done_callback(lambda _: self._wakeup.set())
        while not future.done():
            yield
        return future.result()

    def close(self, last_call: Callable[[], object] = lambda: None) -> None:
        self._executor.submit(last_call)
        self._executor.shutdown(wait=False)


def sleep(seconds: float) -> Task[None]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield
