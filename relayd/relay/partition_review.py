"""Reviewing the outbox's partitions when they change. The session confirms nothing until that is done."""

from relayd.postgres import partitions
from relayd.postgres.catalog import read_catalog
from relayd.postgres.schema import require_set_up
from relayd.relay.job import Job
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task, Worker


class PartitionReview(Job):
    def __init__(self, state: RelayState, monitor: Monitor, horizon: int) -> None:
        self._state = state
        self._monitor = monitor
        self._worker = Worker("partitions", state.wakeup)
        self._due = False
        # By outbox, from the last observation without a change.
        self._running = {name: [horizon] for name in state.settings.outboxes if horizon}

    def observe(self, observation: Observation) -> None:
        self._due = observation.partitions_changed
        if not self._due:
            self._running = {name: t.running_xids for name, t in observation.catalog.tables.items() if t}

    def run(self) -> Task[None]:
        while True:
            if self._due:
                yield from self._worker.run(self.review)
                self._due = False
                self._monitor.poke()
            yield

    def review(self) -> None:
        """This blocks, for as long as another session has a changed partition locked."""
        settings = self._state.settings
        with self._state.connect(3600) as conn:
            slot_state = require_set_up(conn, settings.postgres.slot)
            partitions.review(conn, settings, slot_state, read_catalog(conn, settings), self._running)

    def close(self) -> None:
        self._worker.close()
