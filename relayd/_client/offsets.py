"""Where a consume loop starts in a partition. The rule: it never moves past records that it has not read.

Kafka's clients apply auto.offset.reset both to a group with no offset and to an offset that the partition no longer
has. So the loops turn it off, choose the start in the first case, and raise `OffsetsLost` in the second.

A broker also forgets the offsets of a group that has been idle for a week, which then looks new. To tell the two
apart, the loops keep a copy of their offsets in the inbox's tables. It is only compared, never resumed from: the
topic may have been created again since.
"""

import time
from collections.abc import Mapping
from typing import TypeAlias

from relayd._client.errors import OffsetsLost, UsageError

Partition: TypeAlias = tuple[str, int]

_SAVE_EVERY_SECONDS = 1
_RESETS = {
    **dict.fromkeys(["earliest", "smallest", "beginning"], "earliest"),
    **dict.fromkeys(["latest", "largest", "end"], "latest"),
    **dict.fromkeys(["error", "none"], "none"),
}


class GroupOffsets:
    def __init__(self, group: str, reset: object) -> None:
        if str(reset).lower() not in _RESETS:
            raise UsageError(f"The offset reset in kafka is {reset!r}; needed 'earliest' or 'latest'.")
        self.group = group
        self._reset = _RESETS[str(reset).lower()]
        self._saved: dict[Partition, int] = {}
        self._save_at = 0.0

    def start(self, partition: Partition, saved: int | None, first: int, end: int) -> int | None:
        """For a partition with no committed offset. None if the user wants the client's error for that."""
        if saved is not None and not first <= saved <= end:
            raise OffsetsLost(self.group, *partition, saved, first, end)
        if self._reset == "none":
            return None
        self._save_at = 0
        return end if saved is None and self._reset == "latest" else first

    def take_save(self) -> bool:
        due = time.monotonic() >= self._save_at
        if due:
            self._save_at = time.monotonic() + _SAVE_EVERY_SECONDS
        return due

    def unsaved(self, offsets: Mapping[Partition, int]) -> dict[Partition, int]:
        return {partition: at for partition, at in offsets.items() if self._saved.get(partition) != at}

    def saved(self, offsets: Mapping[Partition, int]) -> None:
        self._saved.update(offsets)
