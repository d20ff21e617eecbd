"""Passes over the dead-letter store, which send whatever may go, in order with the live stream.

A key is unblocked as soon as its last dead letter is in the partition's queue, since live events queue behind that.

A pass runs beside the stream, which meanwhile adds dead letters for keys that are still blocked. It pauses the stream
only for those last ones, or a busy key would never be unblocked.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from relayd.core.dispatch import Lookup
from relayd.deadletters.redrive import Page, Redrive
from relayd.deadletters.store import Store
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.job import Job, Traffic
from relayd.relay.monitor import Observation
from relayd.relay.sender import Sender
from relayd.relay.state import Routes
from relayd.relay.tasks import Task
from relayd.relay.topic_cache import TopicCache
from relayd.telemetry.metrics import Metrics


@dataclass
class RedriveJob(Job):
    sender: Sender
    database: Database
    store: Store
    committer: Committer
    topics: TopicCache
    metrics: Metrics
    routed_by: str  # the fingerprint of the routes that gave the stored dead letters their topics and keys

    def __post_init__(self) -> None:
        self.passing = self._finishing = False
        self._wanted = self.sender.dispatcher.blocked.count > 0
        self._recoveries = 0  # of topics, at the start of the last pass

    @property
    def rerouting(self) -> bool:
        """New routes can send a key's events elsewhere, so its dead letters must block it there first."""
        return self.routed_by != self.sender.routes.fingerprint

    @property
    def busy(self) -> bool:
        return self.passing or self._wanted or self.rerouting or self._recoveries < self.topics.recoveries

    @property
    def pauses(self) -> Collection[Traffic]:
        return (Traffic.STREAM, Traffic.BACKFILL, Traffic.RESEND) if self._finishing or self.rerouting else ()

    def observe(self, observation: Observation) -> None:
        self._wanted |= observation.redrive_due and not self.passing

    def run(self) -> Task[None]:
        while True:
            if self.busy and self.sender.allows(Traffic.REDRIVE):
                self.passing, self._wanted, self._recoveries = True, False, self.topics.recoveries
                yield from self._pass(self.sender.routes)
                self.passing = False
            else:
                yield

    def _pass(self, routes: Routes) -> Task[None]:
        store, call, dispatcher = self.store, self.database.call, self.sender.dispatcher
        everything = self.rerouting
        if everything and dispatcher.blocked.count:
            self.routed_by = ""  # neither the old routes nor the new, until the pass ends
            yield from call(partial(store.end_pass, routes=""))
        after, last_at_start, more = 0, self.committer.last_letter, True
        while more or not self._finishing:
            self._finishing = everything or after >= last_at_start
            if self._finishing and dispatcher.last_letter > self.committer.last_letter:
                yield from self.sender.flush()
            last, rejected = self.committer.last_letter, list(dispatcher.rejected)
            page, more = yield from call(
                partial(store.page, after=after, last=last, rejected=rejected, everything=everything)
            )
            if page.letters:
                yield from self._redrive(page, routes)
            after = page.letters[-1].id if more else last
        self._finishing = False
        yield from call(partial(store.end_pass, routes=routes.fingerprint))
        self.routed_by = routes.fingerprint

    def _redrive(self, page: Page, routes: Routes) -> Task[None]:
        redrive = Redrive(page, routes.routers)
        yield from self.sender.look_up(Lookup.TOPICS, redrive.topics)  # an operator may have raised a limit
        yield from self.sender.submit(Traffic.REDRIVE, partial(redrive.apply, self.sender.dispatcher))
        self.metrics.retries += redrive.attempts
        self._wanted |= redrive.look_again
        yield from self.sender.flush()  # the next page is chosen by what the store then holds
