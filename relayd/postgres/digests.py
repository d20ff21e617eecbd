"""Remembering many rows in little memory."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable


class Digests:
    """A multiset of hashes, at 8 bytes each."""

    def __init__(self, digests: Iterable[int]) -> None:
        self._parts = [array("q") for _ in range(4096)]
        for digest in digests:
            self._parts[digest & 4095].append(digest)
        self._parts = [array("q", sorted(part)) for part in self._parts]
        self.count = sum(map(len, self._parts))

    def __contains__(self, digest: int) -> bool:
        part = self._parts[digest & 4095]
        at = bisect_left(part, digest)
        return at < len(part) and part[at] == digest

    def take(self, digest: int) -> bool:
        """Remove one. False if there is none."""
        if digest not in self:
            return False
        part = self._parts[digest & 4095]
        del part[bisect_left(part, digest)]
        self.count -= 1
        return True
