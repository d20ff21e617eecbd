"""Where to carry on in a run of rows that is read from a table."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Self

import msgspec

from relayd.mapping.row import Row


class Progress(msgspec.Struct):
    """Every row that sorts before `value` is sent, and so are the first `ties` rows that have that value.

    `check` is a checksum of those tied rows, whose order holds only while the table is not changed.
    """

    job: str
    rows: int = 0
    value: str | None = None
    ties: int = 0
    check: int = 0

    @classmethod
    def resume(cls, job: str, stored: str) -> Self:
        found = msgspec.json.decode(stored, type=cls) if stored else None
        return found if found and found.job == job else cls(job)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def advance(self, rows: Sequence[Row]) -> str:
        """Each row ends with its identity and the value that it is sorted by. Returns `encode()`."""
        if not rows:
            return self.encode()
        last, first = rows[-1][-1], len(rows) - 1
        while first and rows[first - 1][-1] == last:
            first -= 1
        value = None if last is None else last.decode(errors="replace")
        if first or value != self.value:
            self.value, self.ties, self.check = value, 0, 0
        for row in rows[first:]:
            self.check = zlib.crc32(row[-2] or b"", self.check)
        self.ties += len(rows) - first
        self.rows += len(rows)
        return self.encode()

    def check_ties(self, rows: Iterable[Row]) -> None:
        """Given today's rows with this value. If they have changed, all of them are sent again."""
        check = 0
        for count, row in enumerate(rows):
            if count < self.ties:
                check = zlib.crc32(row[-2] or b"", check)
        if check != self.check:
            self.ties = self.check = 0
