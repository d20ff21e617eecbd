"""The one way to Kafka and to the dead-letter store, for the stream, backfills, resends and redrives alike."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from relayd.core.ack_tracker import AckTracker, Batch
from relayd.core.checkpoint import Checkpoint
from relayd.core.dispatch import CannotStore, Dispatcher, Lookup, NeedsLookup
from relayd.errors import NeedsOperator, Reason
from relayd.postgres.fencing import save_checkpoint
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.job import Job, Traffic
from relayd.relay.state import Routes
from relayd.relay.tasks import Task, sleep

MAX_PENDING = 10 << 20  # bytes on their way to Kafka or the store


class Sender:
    def __init__(
        self,
        dispatcher: Dispatcher,
        tracker: AckTracker,
        committer: Committer,
        database: Database,
        routes: Routes,
        jobs: Sequence[Job],
    ) -> None:
        """`jobs` are the session's. They need the sender, so the list is filled afterwards."""
        self.dispatcher = dispatcher
        self._tracker = tracker
        self._committer = committer
        self._database = database
        self._jobs = jobs
        self._lookups: dict[Lookup, Callable[[Collection[str]], Task[None]]] = {}
        self._stuck: dict[Traffic, CannotStore] = {}
        self.use(routes)

    def use(self, routes: Routes) -> None:
        """Whoever sends takes the routes from here, so all switch at the same moment."""
        self.routes, limits = routes, routes.dead_letters
        self.dispatcher.limit_store(limits.max_count if limits.policy == "store" else 0, limits.max_bytes)

    def add_lookup(self, kind: Lookup, look_up: Callable[[Collection[str]], Task[None]]) -> None:
        self._lookups[kind] = look_up

    def look_up(self, kind: Lookup, names: Collection[str]) -> Task[None]:
        return self._lookups[kind](names)

    def allows(self, traffic: Traffic) -> bool:
        """The gate."""
        return (
            self._committer.accepting
            and self._tracker.bytes < MAX_PENDING
            and not self._database.fault
            and not any(traffic in job.pauses for job in self._jobs)
        )

    def submit(self, traffic: Traffic, fill: Callable[[Batch], None]) -> Task[None]:
        """Once the gate is open, have `fill` put events into a batch through the dispatcher.

        If it raises `NeedsLookup` or `CannotStore`, the events before that one go on their way. `fill` is called again
        after the look-up or a pause, and must then carry on from the same event.
        """
        while True:
            while not self.allows(traffic):
                yield
            batch = self._tracker.new_batch()
            try:
                fill(batch)
            except NeedsLookup as need:
                self._tracker.add(batch)
                yield from self.look_up(need.kind, need.names)
            except CannotStore as fault:
                self._tracker.add(batch)
                if fault.cause != Reason.REPARTITIONING:  # which ends by itself
                    self._stuck[traffic] = fault
                yield from sleep(0.5)
                yield from self.look_up(Lookup.TOPICS, fault.topics)
            else:
                self._tracker.add(batch)
                self._stuck.pop(traffic, None)
                return

    @property
    def fault(self) -> NeedsOperator | None:
        """The relay is halted while there is one."""
        return self._database.fault or next(iter(self._stuck.values()), None)

    @property
    def checkpoint(self) -> Checkpoint:
        """How far everything is committed."""
        return self._tracker.checkpoint

    def flush(self) -> Task[None]:
        """Wait until everything submitted so far is committed."""
        return self._committer.committed()

    def save_checkpoint(self) -> Task[None]:
        """Flush, and then store the checkpoint in Postgres."""
        yield from self.flush()
        yield from self._database.write(partial(save_checkpoint, checkpoint=self.checkpoint))
