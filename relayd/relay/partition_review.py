"""Reviewing partitions that change while a session runs. The session confirms nothing until that is done."""

from contextlib import closing
from functools import partial

from relayd.postgres import partitions
from relayd.postgres.catalog import read_catalog
from relayd.postgres.schema import require_set_up
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task, Worker

LONGEST_WAIT = 3600.0  # for one statement, which may wait for a lock on the partition


class PartitionReview:
    busy = pauses_stream = False

    def __init__(self, state: RelayState, monitor: Monitor) -> None:
        self._state = state
        self._monitor = monitor
        self._worker = Worker("partitions", state.wakeup)

    def run(self) -> Task[None]:
        handled = self._monitor.latest
        while True:
            latest = self._monitor.latest
            if latest is not handled and isinstance(latest, Observation) and latest.partitions_changed:
                yield from self._worker.run(partial(_review, self._state))
                handled = self._monitor.latest
                self._monitor.poke()
            yield

    def close(self) -> None:
        self._worker.close()


def _review(state: RelayState) -> None:
    settings = state.settings
    with closing(state.connect(LONGEST_WAIT)) as conn:
        slot_state = require_set_up(conn, settings.postgres.slot)
        partitions.review(conn, settings, slot_state, read_catalog(conn, settings))
