"""Passes over the dead-letter store, which send whatever may go and join it to the live stream."""

from functools import partial

from relayd.core.ack_tracker import AckTracker
from relayd.core.dispatch import Dispatcher
from relayd.deadletters.redrive import Page, Redrive
from relayd.kafka.producer import KafkaProducer
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.state import RelayState, Routes
from relayd.relay.tasks import Task
from relayd.relay.topic_cache import TopicCache


class RedriveJob:
    """A key is free as soon as its last letter is handed to the producer, since live events queue behind that.

    A pass runs beside the stream, which meanwhile adds to the queues. The stream is paused only for that
    remainder, so that a busy key's queue does run empty.
    """

    def __init__(
        self,
        state: RelayState,
        routes: Routes,
        tracker: AckTracker,
        dispatcher: Dispatcher,
        producer: KafkaProducer,
        topics: TopicCache,
        committer: Committer,
        database: Database,
        filed_under: str,
    ) -> None:
        self.routes = routes
        self.wanted = dispatcher.blocked.count > 0
        self.busy = False
        self._closing = False
        self._filed_under = filed_under
        self._metrics = state.metrics
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._kafka_producer = producer
        self._topics = topics
        self._committer = committer
        self._database = database

    @property
    def pauses_stream(self) -> bool:
        """New routes can send a key's events elsewhere, so its letters must hold it there first."""
        return self._closing or self._filed_under != self.routes.fingerprint

    def run(self) -> Task[None]:
        while True:
            if self.wanted or self._topics.recovered or self.pauses_stream:
                self.wanted = self._topics.recovered = False
                self.busy = True
                yield from self._pass(self.routes)
                self.busy = False
            else:
                yield

    def _pass(self, routes: Routes) -> Task[None]:
        store, call = self._database.store, self._database.call
        refile = routes.fingerprint != self._filed_under
        if refile and self._dispatcher.blocked.count:
            self._filed_under = ""  # neither the old routes nor the new, until the pass ends
            yield from call(partial(store.end_pass, routes=""))
        after, backlog, more = 0, self._committer.last_letter, True
        while more or not self._closing:
            self._closing = refile or after >= backlog
            if self._closing and self._dispatcher.last_letter > self._committer.last_letter:
                yield from self._committer.committed()
            last, rejected = self._committer.last_letter, list(self._dispatcher.rejected)
            page, more = yield from call(
                partial(store.page, after=after, last=last, rejected=rejected, everything=refile)
            )
            if page.letters:
                yield from self._release(page, routes)
            after = page.letters[-1].id if more else last
        self._closing = False
        yield from call(partial(store.end_pass, routes=routes.fingerprint))
        self._filed_under = routes.fingerprint

    def _release(self, page: Page, routes: Routes) -> Task[None]:
        release = Redrive(page, routes.routers)
        yield from self._topics.learn(release.topics)
        while not self._kafka_producer.open:
            yield
        if self._dispatcher.unknown(release.topics):  # forgotten while it waited
            yield from self._release(page, routes)
            return
        batch = self._tracker.new_batch()
        release.apply(self._dispatcher, batch)
        self._tracker.add(batch)
        self._metrics.retries += release.attempts
        self.wanted |= release.look_again
        yield from self._committer.committed()  # the next page is judged by what the store then holds
