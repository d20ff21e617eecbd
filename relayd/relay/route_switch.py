"""Switching a running session to the routes that SIGHUP has loaded.

The stream pauses until all that the old routes sent is in the checkpoint, so that a crash cannot send it again by
the new ones. See `takeover.start_routes` for why that matters.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from threading import Event

from relayd.postgres.mapping_versions import destinations_differ, note_routes
from relayd.relay.database import Database
from relayd.relay.job import Job, Traffic
from relayd.relay.sender import Sender
from relayd.relay.state import RelayState
from relayd.relay.tasks import Task


@dataclass
class RouteSwitch(Job):
    state: RelayState
    sender: Sender
    database: Database
    restart: Event
    reread_until: int  # an earlier session may have sent events before this LSN too

    @property
    def busy(self) -> bool:
        return self.state.routes is not self.sender.routes

    @property
    def pauses(self) -> Collection[Traffic]:
        return (Traffic.STREAM,) if self.busy else ()

    def run(self) -> Task[None]:
        while True:
            if self.busy:
                routes, slot = self.state.routes, self.state.settings.postgres.slot
                yield from self.sender.save_checkpoint()
                differ = partial(destinations_differ, slot=slot, outboxes=routes.outboxes)
                if self.sender.checkpoint.lsn < self.reread_until and (yield from self.database.call(differ)):
                    self.restart.set()
                else:
                    yield from self.database.write(partial(note_routes, outboxes=routes.outboxes))
                    self.sender.use(routes)
            yield
