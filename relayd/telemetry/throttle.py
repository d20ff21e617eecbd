"""Keeping a log line that could come very often to one every few seconds."""

import time


class Throttle:
    def __init__(self, seconds: float = 5.0, *, at_once: bool = False) -> None:
        self._seconds = seconds
        self._next = 0 if at_once else time.monotonic() + seconds

    def due(self) -> bool:
        if due := time.monotonic() >= self._next:
            self._next = time.monotonic() + self._seconds
        return due
