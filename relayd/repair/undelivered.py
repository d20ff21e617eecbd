"""Which events had yet to be sent when a comparison began."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TypeAlias

from relayd.repair.external_sort import Spill
from relayd.repair.key_order import HELD, IN_FLIGHT

Reasons: TypeAlias = Callable[[int], str | None]  # by identity

_LONGEST_WAIT = 3.0  # seconds for which an unread copy of the slot may retain WAL


class Undelivered(ExitStack):
    """Reads the slot lazily: decoding WAL can take longer than all the rest, and is needless if nothing is absent."""

    def __init__(self) -> None:
        super().__init__()
        self._known = {reason: Spill(int, int) for reason in (IN_FLIGHT, HELD)}
        self._unread: Iterable[int] = ()
        self._since = time.monotonic()
        self._bucket, self._found = -1, dict[int, str]()

    def in_flight(self, identities: Iterable[int]) -> None:
        """`identities` is iterated later, if at all, and never after `close`."""
        self._unread, self._since = identities, time.monotonic()
        self.callback(setattr, self, "_unread", ())

    def held(self, identities: Iterable[int]) -> None:
        self._known[HELD].add(identities)

    def tend(self) -> None:
        if self._unread and time.monotonic() - self._since > _LONGEST_WAIT:
            self._read()

    def _read(self) -> None:
        if self._unread:
            self._known[IN_FLIGHT].add(self._unread)
            self.close()

    def reasons(self, bucket: int) -> Reasons:
        """For the identities in one bucket."""

        def reason(identity: int) -> str | None:
            if self._bucket != bucket:
                self._read()
                self._bucket = bucket
                self._found = {each: why for why, known in self._known.items() for each in known.read(bucket)}
            return self._found.get(identity)

        return reason
