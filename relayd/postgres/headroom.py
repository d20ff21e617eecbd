"""The time left before Postgres invalidates the slot."""

import math
import time
from collections import deque
from contextlib import suppress

import psycopg

from relayd.postgres.catalog import Catalog
from relayd.postgres.connection import Connection

WINDOW = 300.0  # seconds; some hosts switch to a new WAL segment every five minutes


class Headroom:
    """Tracks the WAL write rate. Until it has enough samples, it measures from Postgres's last checkpoint."""

    def __init__(self) -> None:
        self.wal_rate = 0.0  # bytes a second
        self._samples: deque[tuple[float, int]] = deque()

    def measure(self, conn: Connection, catalog: Catalog) -> float | None:
        """Seconds left if the slot stops advancing. None if there is no slot, or no limit applies."""
        self._follow(conn, catalog.server.flushed_lsn)
        if (slot := catalog.slot) is None:
            return None
        if slot.invalid:
            return 0
        limits = [] if slot.idle_seconds_left is None else [slot.idle_seconds_left]
        if (safe := slot.safe_wal_size) is not None:
            limits.append(0 if safe <= 0 else safe / self.wal_rate if self.wal_rate else math.inf)
        return max(min(limits), 0) if limits else None

    def _follow(self, conn: Connection, lsn: int) -> None:
        now, samples = time.monotonic(), self._samples
        if samples and lsn < samples[-1][1]:  # a failover
            samples.clear()
        if not samples:
            with suppress(psycopg.ProgrammingError, psycopg.NotSupportedError):
                age, redo = conn.one(
                    "SELECT extract(epoch FROM now() - checkpoint_time)::float8, (redo_lsn - '0/0')::bigint "
                    "FROM pg_control_checkpoint()"
                )
                samples.append((now - min(age, 2 * WINDOW), min(redo, lsn)))
        samples.append((now, lsn))
        while len(samples) > 2 and now - samples[1][0] >= WINDOW:
            samples.popleft()
        self.wal_rate = (lsn - samples[0][1]) / max(now - samples[0][0], 1)
