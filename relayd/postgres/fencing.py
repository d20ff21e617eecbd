"""Shutting a deposed leader out of schema relayd. Each takeover raises an epoch, and each write checks it."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from relayd.core.checkpoint import Checkpoint
from relayd.errors import Reason, Transient
from relayd.postgres.catalog import lock_key
from relayd.postgres.connection import Connection


def _writer_key(slot: str) -> tuple[int, int]:
    """An advisory lock that excludes nobody. It lets the next leader find the session that is writing."""
    family, member = lock_key(slot)
    return family + 1, member


def take_over(conn: Connection, slot: str, newest_epoch: int) -> int:
    """Returns the new epoch. That is above the checkpoint's `newest_epoch` too, which a failover may have lost."""
    # The last leader may have frozen half-way through a write, with its row locks.
    conn.execute(
        """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
           WHERE locktype = 'advisory' AND objsubid = 2 AND classid = %s AND objid = %s
           AND datname = current_database() AND usename = current_user""",
        _writer_key(slot),
    )
    query = "UPDATE relayd.slots SET epoch = greatest(epoch, %s) + 1 WHERE slot = %s RETURNING epoch"
    return int(conn.scalar(query, [newest_epoch, slot]))


@contextmanager
def fenced(conn: Connection, slot: str, epoch: int) -> Iterator[None]:
    """A transaction that fails if another relay has taken over."""
    with conn.transaction():
        conn.execute("SET LOCAL lock_timeout = '5s'")
        conn.execute("SELECT pg_advisory_xact_lock_shared(%s, %s)", _writer_key(slot))
        query = "UPDATE relayd.slots SET revision = revision + 1 WHERE slot = %s AND epoch = %s"
        if not conn.execute(query, [slot, epoch]).rowcount:
            raise Transient(Reason.DEPOSED, "Another relay has taken over the slot.")
        yield


def save_checkpoint(conn: Connection, slot: str, checkpoint: Checkpoint) -> None:
    """A checkpoint that names no transaction updates only the progress.

    The stored one may name a transaction, which is needed to skip delivered events if the slot moves back.
    """
    conn.execute(
        """UPDATE relayd.slots SET mark = coalesce(
               CASE WHEN %s THEN mark || jsonb_build_object('progress', %s::text) END, %s::jsonb) WHERE slot = %s""",
        [not checkpoint.commit_lsn, checkpoint.progress, msgspec.json.encode(checkpoint).decode(), slot],
    )
