"""Schema relayd, used from the loop. The calls run on a worker, over one connection."""

import time
from collections.abc import Callable
from functools import partial

from relayd.errors import NeedsOperator, Reason
from relayd.postgres.connection import Connection
from relayd.postgres.fencing import fenced
from relayd.relay.library_errors import SERVER_ERRORS, fault_of
from relayd.relay.state import RelayState
from relayd.relay.tasks import Backoff, T, Task, Worker, sleep

HALT_AFTER = 4.0  # seconds for which a lock or a lost connection is only retried


class Database:
    def __init__(self, state: RelayState, epoch: int) -> None:
        self.fault: NeedsOperator | None = None  # while a call keeps failing
        self._state = state
        self._epoch = epoch
        self._worker = Worker("database", state.wakeup)
        self._conn: Connection | None = None

    def call(self, use: Callable[[Connection], T]) -> Task[T]:
        """Tries until it works, or another relay has taken over. So `use` must be safe to repeat."""
        started, backoff, failed = time.monotonic(), Backoff(0.05, 1), False
        while True:
            try:
                result = yield from self._worker.run(partial(self._attempt, use))
            except SERVER_ERRORS as error:
                fault, failed = fault_of(error), True
            else:
                if failed:
                    self.fault = None
                return result
            if fault.reason is Reason.DEPOSED:
                raise fault
            # If Postgres has gone away, the session ends long before this.
            if isinstance(fault, NeedsOperator) or time.monotonic() - started > HALT_AFTER:
                found = f"Cannot write to schema relayd, so nothing more is confirmed. {fault}"
                self.fault = NeedsOperator(Reason.DEAD_LETTERS_UNWRITABLE, found)
            yield from sleep(backoff.next())

    def write(self, change: Callable[[Connection, str], object]) -> Task[None]:
        """Call `change` with the slot's name, in a transaction that only the leader can commit."""
        slot = self._state.settings.postgres.slot

        def fenced_change(conn: Connection) -> None:
            with fenced(conn, slot, self._epoch):
                change(conn, slot)

        return self.call(fenced_change)

    def _attempt(self, use: Callable[[Connection], T]) -> T:
        if self._conn is None or self._conn.closed:
            self._conn = self._state.connect(120)
            self._conn.prepare_threshold = None  # a plan made for an empty store is quadratic on a full one
        return use(self._conn)

    def close(self) -> None:
        self._worker.close(self._disconnect)

    def _disconnect(self) -> None:
        if self._conn:
            self._conn.close()
