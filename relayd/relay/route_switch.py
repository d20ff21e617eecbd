"""Switching a running session to the routes that SIGHUP has loaded."""

from functools import partial

from relayd.core.ack_tracker import AckTracker
from relayd.core.dispatch import Dispatcher
from relayd.deadletters.job import RedriveJob
from relayd.postgres import mapping_versions
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.state import RelayState, Routes
from relayd.relay.tasks import Task
from relayd.relay.wal_consumer import WalConsumer


class RouteSwitch:
    """The stream pauses until all that the old routes sent is recorded, so a crash cannot repeat it by the new ones."""

    def __init__(
        self,
        state: RelayState,
        routes: Routes,
        tracker: AckTracker,
        dispatcher: Dispatcher,
        committer: Committer,
        database: Database,
        redrive: RedriveJob,
        consumer: WalConsumer | None,
        reread_until: int,
    ) -> None:
        """Events before `reread_until` may have been sent by an earlier session too."""
        self._state = state
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._committer = committer
        self._database = database
        self._redrive = redrive
        self._consumer = consumer
        self._reread_until = reread_until
        self._use(routes)

    @property
    def busy(self) -> bool:
        return self._state.routes is not self._routes

    pauses_stream = busy

    def run(self) -> Task[None]:
        while True:
            if self.busy:
                routes = self._state.routes
                if self._consumer:
                    yield from self._end_old_routes(routes)
                self._use(routes)
            yield

    def _end_old_routes(self, new: Routes) -> Task[None]:
        store, call = self._database.store, self._database.call
        yield from self._committer.committed()
        yield from call(partial(store.save_checkpoint, checkpoint=self._tracker.checkpoint))
        differ = partial(
            mapping_versions.destinations_differ,
            slot=self._state.settings.postgres.slot,
            outboxes=new.outboxes,
        )
        if self._tracker.checkpoint.lsn < self._reread_until and (yield from call(differ)):
            self._state.renew = True  # the next session starts another generation of positions
            while True:
                yield
        yield from call(
            partial(store.write, change=partial(mapping_versions.note_routes, outboxes=new.outboxes))
        )

    def _use(self, routes: Routes) -> None:
        self._routes = self._redrive.routes = routes
        limits = routes.dead_letters
        self._dispatcher.max_count = limits.max_count if limits.policy == "store" else 0
        self._dispatcher.max_bytes = limits.max_bytes
        if self._consumer:
            self._consumer.reader.use(routes.routers)
