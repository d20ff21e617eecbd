"""The leader's part in `relayd repartition`. The topic's events wait as dead letters, and other topics flow."""

from dataclasses import dataclass
from functools import partial

from relayd.postgres.partition_counts import report_drained
from relayd.postgres.schema import Repartition
from relayd.relay.database import Database
from relayd.relay.job import Job
from relayd.relay.monitor import Observation
from relayd.relay.sender import Sender
from relayd.relay.tasks import Task
from relayd.relay.topic_cache import TopicCache


@dataclass
class RepartitionPause(Job):
    sender: Sender
    database: Database
    topics: TopicCache
    request: Repartition | None  # the one that is open

    def observe(self, observation: Observation) -> None:
        self.request = observation.slot_state.open_repartition if observation.slot_state else None

    def run(self) -> Task[None]:
        while True:
            if request := self.request:
                self.topics.pause(request.topic)
                yield from self.sender.flush()
                yield from self.database.write(partial(report_drained, request_id=request.id))
                while self.request and self.request.id == request.id:
                    yield
                yield from self.topics.resume(request.topic)
            yield
