"""The headers that say where in the WAL an event was committed, and when. Rows read from a table have none."""

from typing import TypeAlias

from relayd.mapping.functions import HEADER_OVERHEAD

# A server restored from a disk snapshot reuses WAL positions. Only the commit time tells such events apart.
COMMIT_TIME_HEADER = "relayd-commit-time"
POSITION_HEADER = "relayd-position"
POSITION_HEADER_BYTES = len(COMMIT_TIME_HEADER) + 16 + len(POSITION_HEADER) + 59 + 2 * HEADER_OVERHEAD

PositionHeaders: TypeAlias = tuple[tuple[str, bytes], tuple[str, bytes]]  # the last two headers of a record


def position_headers(position: bytes | None, committed_at: float) -> PositionHeaders | None:
    if position is None:
        return None
    return (COMMIT_TIME_HEADER, b"%d" % round(committed_at * 1e6)), (POSITION_HEADER, position)
