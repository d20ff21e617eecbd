"""Positions in the write-ahead log, and the timelines they lie on."""

from typing import NamedTuple, Self

END_OF_LOG = 2**64


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


class TimelineHistory(NamedTuple):
    """A server's timelines, oldest first, each with the position at which the next one left it."""

    ends: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, timeline: int, history_file: str) -> Self:
        lines = (line.split() for line in history_file.splitlines())
        past = [(int(words[0]), parse_lsn(words[1])) for words in lines if words and words[0].isdigit()]
        return cls((*past, (timeline, END_OF_LOG)))

    @property
    def timeline(self) -> int:
        return self.ends[-1][0]

    def at(self, lsn: int) -> tuple[int, int]:
        """The timeline that `lsn` was written on, and where that timeline ends."""
        return next((timeline, end) for timeline, end in self.ends if lsn < end)

    def end_of(self, timeline: int) -> int | None:
        """None if this server does not descend from `timeline`."""
        return dict(self.ends).get(timeline)
