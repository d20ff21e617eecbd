"""High-water marks: a record is a repeat only if an earlier one has an equal or higher WAL position and commit time.

Neither is enough alone. A server restored from a disk snapshot reuses positions, at later times. And Postgres reads
the clock before it writes the commit to the WAL, so times need not rise with positions.

A stamp is a position and a time. A key's mark holds each stamp that no other exceeds in both. That is one stamp,
except after a restore or a step back of the clock, until both values have passed their old maximums.
"""

import re
from collections.abc import Iterable
from typing import TypeAlias

from relayd._client.errors import InvalidRecord
from relayd._client.records import Record

# SOURCE-LSN-ORDINAL-TIME, each of fixed width, so that stamps sort as text by position and then by time.
Stamp: TypeAlias = str

SOURCE_WIDTH = 25
TIME_WIDTH = 18

_POSITION = re.compile(rb"[0-9A-F]{16}-[0-9A-F]{8}-[0-9A-F]{16}-[0-9A-F]{16}")


def stamp_of(record: Record) -> Stamp | None:
    """None for a record that is replayed or has no position, which is always accepted."""
    position, time = record.headers.get("relayd-position"), record.headers.get("relayd-commit-time")
    if position is None or time is None or record.replayed:
        return None
    if not (_POSITION.fullmatch(position) and time.isdigit() and len(time) <= TIME_WIDTH):
        raise InvalidRecord(
            f"The record at {record.place} has a relayd-position or relayd-commit-time header that this version"
            " of relayd did not write. Upgrade the consumer, or use the inbox's default mode."
        )
    return (position + b"-" + time.zfill(TIME_WIDTH)).decode()


def _covers(seen: Stamp, other: Stamp) -> bool:
    return seen >= other and seen[-TIME_WIDTH:] >= other[-TIME_WIDTH:]


class HighWaterMark:
    def __init__(self, stamps: Iterable[Stamp] = ()) -> None:
        self.stamps = list(stamps)

    def admit(self, stamp: Stamp) -> bool:
        """False for a repeat."""
        if any(_covers(seen, stamp) for seen in self.stamps):
            return False
        self.stamps = [*(seen for seen in self.stamps if not _covers(stamp, seen)), stamp]
        return True
