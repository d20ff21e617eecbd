"""The replication connection before it streams: locking the slot, and creating it."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import psycopg
from psycopg import sql

from relayd.core.lsn import TimelineHistory, parse_lsn
from relayd.errors import NeedsOperator, Transient
from relayd.postgres.catalog import lock_key
from relayd.postgres.connection import Connection, connect
from relayd.settings.model import PostgresSettings


class Identity(NamedTuple):
    system_id: str
    history: TimelineHistory
    flushed_lsn: int
    instance: str


class ExportedSnapshot(NamedTuple):
    """A temporary slot. Its snapshot shows exactly the commits before its position."""

    slot: str
    lsn: int


class SlotLock:
    """The right to stream from a slot and to change what belongs to it.

    It is an advisory lock on the replication connection, so it ends exactly when the stream does, and it can
    be taken before the slot exists.
    """

    def __init__(self, settings: PostgresSettings) -> None:
        self.settings = settings
        self.conn = connect(settings, replication=True, answer_timeout=settings.sender_timeout)
        self.pid: int = self.conn.scalar("SELECT pg_backend_pid()")
        timeout = f"{settings.sender_timeout * 1000:.0f}"
        # A leader that froze or vanished loses the lock in the same time, whether or not it was streaming.
        timeouts = ("wal_sender_timeout", "idle_session_timeout", "idle_in_transaction_session_timeout")
        self.conn.configure(dict.fromkeys(timeouts, timeout))
        self._busy = threading.Lock()  # keeps the keep-alive query off the connection
        self._handed_over = threading.Event()
        threading.Thread(target=self._keep_alive, name="slot lock", daemon=True).start()

    def _keep_alive(self) -> None:
        with suppress(psycopg.Error, Transient):  # the connection's next user meets the same error
            while not self._handed_over.wait(self.settings.sender_timeout / 4):
                with self._busy:
                    if not self._handed_over.is_set():
                        self.conn.execute("SELECT")

    def hand_over(self) -> Connection:
        """The connection, which from now on the caller keeps alive."""
        self._handed_over.set()
        with self._busy:
            return self.conn

    def acquire(self, wait: float = 0) -> bool:
        deadline = time.monotonic() + wait
        while not self.conn.scalar("SELECT pg_try_advisory_lock(%s, %s)", lock_key(self.settings.slot)):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        return True

    @contextmanager
    def held_throughout(self) -> Iterator[None]:
        """A fault found in the block stands only if the lock is still held, so no other leader has moved on."""
        try:
            yield
        except NeedsOperator:
            self.conn.execute("SELECT")
            raise

    def identify(self) -> Identity:
        system_id, timeline, flushed = self._command("IDENTIFY_SYSTEM")[:3]
        history = self._command(f"TIMELINE_HISTORY {timeline}")[1] if timeline != "1" else ""
        return Identity(
            system_id, TimelineHistory.parse(int(timeline), history), parse_lsn(flushed), self.conn.instance
        )

    def _command(self, command: str) -> list[str]:
        """A replication command's one row, as text, since the column types differ between versions."""
        result = self.conn.execute(command).pgresult
        assert result is not None
        return [(result.get_value(0, at) or b"").decode(errors="replace") for at in range(result.nfields)]

    @contextmanager
    def export_snapshot(self, reader: Connection) -> Iterator[ExportedSnapshot]:
        """Inside the block, `reader` uses a new temporary slot's snapshot. Waits for writing transactions."""
        name = f"relayd_cut_{secrets.token_hex(8)}"
        with ExitStack() as block:
            with self._busy:  # any further command would invalidate the snapshot
                answer_timeout, self.conn.answer_timeout = self.conn.answer_timeout, None
                _, lsn, snapshot_id, _ = self._command(
                    f"CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
                )
                self.conn.answer_timeout = answer_timeout
                block.enter_context(reader.transaction())
                reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                reader.execute(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(snapshot_id))
            yield ExportedSnapshot(name, parse_lsn(lsn))

    def keep(self, snapshot: ExportedSnapshot) -> None:
        """Create the relay's slot at the snapshot's position."""
        self.conn.execute(
            "SELECT pg_copy_logical_replication_slot(%s, %s, false)", [snapshot.slot, self.settings.slot]
        )

    def drop(self, snapshot: ExportedSnapshot) -> None:
        self.conn.execute("SELECT pg_drop_replication_slot(%s)", [snapshot.slot])

    def enable_failover(self) -> None:
        self.conn.execute(f'ALTER_REPLICATION_SLOT "{self.settings.slot}" (FAILOVER true)')

    def close(self) -> None:
        self.hand_over().close()
