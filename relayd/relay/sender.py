"""Sending rows that were read from a table, while the stream is paused.

How far a job has got travels in the mark. So it is committed with the records under exactly-once, and stored
with any dead letters, and after a crash the job carries on from there.
"""

import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from relayd.core.ack_tracker import AckTracker, Batch
from relayd.core.dispatch import CannotStore, UnknownTopics
from relayd.core.read_pacer import ReadPacer
from relayd.deadletters.job import RedriveJob
from relayd.kafka.producer import KafkaProducer
from relayd.relay.committer import Committer
from relayd.relay.database import Database
from relayd.relay.session import MAX_PENDING
from relayd.relay.state import RelayState
from relayd.relay.tasks import T, Task, Worker
from relayd.relay.topic_cache import TopicCache
from relayd.relay.wal_consumer import WalConsumer

CHECKPOINT = 1.0  # seconds; at least once, a crash repeats what was sent since the last one


class Feed:
    def __init__(
        self,
        state: RelayState,
        tracker: AckTracker,
        producer: KafkaProducer,
        pacer: ReadPacer,
        topics: TopicCache,
        committer: Committer,
        database: Database,
        redrive: RedriveJob,
        consumer: WalConsumer,
    ) -> None:
        self.worker = Worker("rows", state.wakeup)
        self._tracker = tracker
        self._kafka_producer = producer
        self._pacer = pacer
        self._topics = topics
        self._committer = committer
        self._database = database
        self._redrive = redrive
        self._consumer = consumer
        self._saved_at = 0.0
        self._source: Generator[Any, None, None] | None = None

    def begin(self) -> Task[str]:
        """Call with the stream paused. Returns the progress that was last recorded."""
        yield from self._committer.committed()
        self._saved_at = time.monotonic()
        return self._tracker.checkpoint.progress

    def read(self, source: Generator[T, None, None]) -> Task[T | None]:
        """The next page, or None at the end."""
        self._source = source
        return (yield from self.worker.run(lambda: next(source, None)))

    def send(
        self, rows: Sequence[T], send: Callable[[Batch, T], None], progress: Callable[[Sequence[T]], str]
    ) -> Task[bool]:
        """`progress` is told of each run of rows that is dealt with. Returns whether a checkpoint was made."""
        while rows:
            while not self._may_send():
                yield
            batch, done, obstacle, fault = self._tracker.new_batch(), 0, None, None
            try:
                for row in rows:
                    send(batch, row)
                    done += 1
            except UnknownTopics as unknown:
                obstacle, fault = self._topics.learn(unknown.names), self._consumer.fault
            except CannotStore as full:
                obstacle, fault = self._waiting_for_room(full), full
            self._consumer.fault = fault
            if done:
                batch.checkpoint = replace(self._tracker.checkpoint, progress=progress(rows[:done]))
                self._pacer.behind = True  # so that exactly-once makes long transactions
                self._tracker.add(batch)
            rows = rows[done:]
            if obstacle:
                yield from obstacle
        if due := time.monotonic() - self._saved_at > CHECKPOINT:
            yield from self.save_progress()
        return due

    def save_progress(self) -> Task[None]:
        """Wait until all that was sent is settled, and record that."""
        yield from self._committer.committed()
        self._pacer.behind = False
        yield from self._database.call(
            partial(self._database.store.save_checkpoint, checkpoint=self._tracker.checkpoint)
        )
        self._saved_at = time.monotonic()

    def _may_send(self) -> bool:
        return (
            self._kafka_producer.open
            and self._tracker.bytes < MAX_PENDING
            and not (self._database.fault or self._redrive.pauses_stream)
        )

    def _waiting_for_room(self, fault: CannotStore) -> Task[None]:
        self._pacer.behind = False
        yield from self._consumer.waiting_for_room(fault)

    def close(self) -> None:
        self.worker.close(lambda: self._source.close() if self._source else None)
