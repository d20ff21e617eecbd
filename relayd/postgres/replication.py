"""The replication stream.

psycopg has no replication API, so it goes through libpq's COPY calls, in non-blocking mode.
"""

import select
import time

import psycopg
import structlog
from psycopg import pq, sql

from relayd.core.pgoutput import status_update
from relayd.core.read_pacer import BURST
from relayd.errors import RECOVER_ADVICE, NeedsOperator, Reason, Transient
from relayd.postgres.connection import error_of
from relayd.postgres.slot_lock import SlotLock

log = structlog.get_logger()

_READS_ON = 32 << 10  # above this, libpq keeps reading until the socket is empty or its buffer full


class Stream:
    """Never blocks, except to start and to finish."""

    def __init__(self, slot_lock: SlotLock) -> None:
        conn, settings = slot_lock.hand_over(), slot_lock.settings
        self._pgconn = conn.pgconn
        self._warning: str | None = None
        self._over = False
        self._lost: psycopg.OperationalError | None = None
        self._taken = self._largest = 0  # bytes of frames from the last refill, and from any
        conn.add_notice_handler(self._on_notice)
        if conn.is_sql_ascii:
            conn.configure({"client_encoding": "SQL_ASCII"})  # or one invalid byte stops the slot for good
        publication = sql.Identifier(settings.publication).as_string().replace("'", "''")
        # From 0/0: the server trusts any other position, even one from another server.
        self._pgconn.send_query(
            f'START_REPLICATION SLOT "{settings.slot}" LOGICAL 0/0 '
            f"(proto_version '1', messages 'true', publication_names '{publication}')".encode()
        )
        self.socket = self._pgconn.socket
        self._readable = select.poll()
        self._readable.register(self.socket, select.POLLIN)
        result = self._result(settings.sender_timeout)
        if result is None or result.status != pq.ExecStatus.COPY_BOTH:
            raise _ended(result)

    def read(self, limit: int) -> tuple[list[bytes], int]:
        """Frames that have arrived, up to about `limit` bytes, and their size. A smaller size ends a read burst.

        The rest of a burst stays in libpq's buffer, so that the frames in hand fit the processor's cache.
        """
        frames: list[bytes] = []
        get_copy_data, append, total, refills = self._pgconn.get_copy_data, frames.append, 0, 0
        while not self._over:
            before, size = total, 0
            while total < limit:
                size, data = get_copy_data(1)
                if size <= 0:
                    break
                append(data.tobytes())
                total += size
            self._over = size < 0
            if total > before:
                self._taken += total - before
                refills = 0
            if self._over or total >= limit or self._lost or not self._refill(refills):
                break
            refills += 1
        if self._warning:
            raise NeedsOperator(
                Reason.PUBLICATION_CHANGED, f"Postgres warned: {self._warning}.", RECOVER_ADVICE
            )
        if self._over and not frames:
            raise _ended(self._result(1))
        if self._lost and not frames:
            raise self._lost
        return frames, total

    def _refill(self, empty_refills: int) -> bool:
        """False if the read burst is over. libpq's buffer is unbounded, so call only when it has no whole frame."""
        taken, self._taken = self._taken, 0
        self._largest = max(self._largest, taken)
        # Try twice, because TLS can buffer data that polling the socket does not show.
        if taken > _READS_ON or (empty_refills >= 2 and not self._readable.poll(0)):
            return False
        self._consume()
        if self._largest < BURST:  # filling a full buffer doubles it
            self._consume()
        return True

    def _consume(self) -> None:
        try:
            self._pgconn.consume_input()
        except psycopg.OperationalError as error:
            self._lost = self._lost or error

    def report(self, received_lsn: int, confirmed_lsn: int, *, reply: bool) -> None:
        self._pgconn.put_copy_data(status_update(received_lsn, confirmed_lsn, time.time(), reply=reply))
        self._pgconn.flush()

    def finish(self, timeout: float) -> None:
        """Wait until the server has read the last report; closing a socket with unread data could discard it."""
        self._pgconn.put_copy_end()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            self._pgconn.flush()
            size, _ = self._pgconn.get_copy_data(1)
            if size < 0:
                return
            if size == 0:
                self._readable.poll(20)
                self._pgconn.consume_input()

    def _result(self, timeout: float) -> pq.abc.PGresult | None:
        deadline = time.monotonic() + timeout
        self._pgconn.flush()
        while self._pgconn.is_busy():
            if not self._readable.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise Transient(Reason.POSTGRES_STALLED, f"Postgres gave no answer in {timeout:g} s.")
            self._pgconn.consume_input()
        return self._pgconn.get_result()

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # Postgres 18 only warns of a publication that did not exist at this point in the log, and skips the rows.
        if notice.sqlstate == "55000" and notice.source_file != "slot.c":
            self._warning = notice.message_primary
        elif notice.source_file == "slot.c":  # a standby in synchronized_standby_slots is down
            log.warning(
                "the stream is waiting for a standby", detail=notice.message_primary, fix=notice.message_hint
            )


def _ended(result: pq.abc.PGresult | None) -> Exception:
    if result is None or result.status != pq.ExecStatus.FATAL_ERROR:
        return Transient(Reason.POSTGRES, "Postgres ended the stream, as it does when it shuts down.")
    error = error_of(result)
    if error.diag.source_function == "get_publication_oid":  # the message may be in any language
        return NeedsOperator(
            Reason.PUBLICATION_CHANGED, f"Postgres: {error.diag.message_primary}.", RECOVER_ADVICE
        )
    if isinstance(error, psycopg.errors.UndefinedObject | psycopg.errors.ObjectNotInPrerequisiteState):
        # The slot was dropped or invalidated since the catalog was read. The next drift check reports it.
        return Transient(Reason.POSTGRES, f"Postgres: {error.diag.message_primary}")
    return error
