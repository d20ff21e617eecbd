"""The dead-letter store, used from the loop."""

import time
from collections.abc import Callable
from functools import partial

import psycopg

from relayd.deadletters.store import Store
from relayd.errors import Fault, NeedsOperator, Reason, Transient
from relayd.postgres.connection import Connection
from relayd.relay.library_errors import fault_of
from relayd.relay.state import RelayState
from relayd.relay.tasks import T, Task, Worker, sleep

PASSING = 4.0  # seconds for which a lock or a lost connection is not yet a halt


class Database:
    def __init__(self, state: RelayState, store: Store) -> None:
        self.store = store
        self.fault: NeedsOperator | None = None  # the session halts while there is one
        self._state = state
        self._worker = Worker("store", state.wakeup)
        self._conn: Connection | None = None

    def call(self, use: Callable[[Connection], T]) -> Task[T]:
        """Tries until it works, or another relay has taken over."""
        started, delay = time.monotonic(), 0.0
        while True:
            try:
                result = yield from self._worker.run(partial(self._attempt, use))
            except (psycopg.Error, Fault) as error:
                fault = fault_of(error)
            else:
                if delay:
                    self.fault = None
                return result
            if isinstance(fault, Transient) and fault.reason is Reason.DEPOSED:
                raise fault
            # If Postgres has gone away, the session ends long before this.
            if isinstance(fault, NeedsOperator) or time.monotonic() - started > PASSING:
                self.fault = NeedsOperator(
                    Reason.DEAD_LETTERS_UNWRITABLE,
                    f"Cannot write to schema relayd, so nothing more is confirmed. {fault}",
                )
            delay = min(delay * 2 + 0.05, 1)
            yield from sleep(delay)

    def _attempt(self, use: Callable[[Connection], T]) -> T:
        if self._conn is None or self._conn.closed:
            self._conn = self._state.connect(answer_timeout=120)
            self._conn.prepare_threshold = None  # a plan made for an empty store is quadratic on a full one
        return use(self._conn)

    def close(self) -> None:
        self._worker.close(lambda: self._conn.close() if self._conn else None)
