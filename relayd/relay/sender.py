"""Sending rows that were read from a table, while the stream is paused.

How far a job has got travels in the mark. So it is committed with the records under exactly-once, and stored
with any dead letters, and after a crash the job carries on from there.
"""

import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from relayd.core.ack_tracker import Batch, Cursor
from relayd.core.dispatch import CannotStore, UnknownTopics
from relayd.core.read_pacer import Pacer
from relayd.deadletters.job import Releaser
from relayd.kafka.producer import Publisher
from relayd.relay.committer import Settler
from relayd.relay.database import StoreAccess
from relayd.relay.session import MAX_PENDING
from relayd.relay.state import State
from relayd.relay.tasks import T, Task, Worker
from relayd.relay.topic_cache import TopicWatch
from relayd.relay.wal_consumer import Intake

CHECKPOINT = 1.0  # seconds; at least once, a crash repeats what was sent since the last one


class Feed:
    def __init__(
        self,
        state: State,
        cursor: Cursor,
        publisher: Publisher,
        pacer: Pacer,
        topics: TopicWatch,
        settler: Settler,
        access: StoreAccess,
        releaser: Releaser,
        intake: Intake,
    ) -> None:
        self.worker = Worker("rows", state.bell)
        self._cursor = cursor
        self._publisher = publisher
        self._pacer = pacer
        self._topics = topics
        self._settler = settler
        self._access = access
        self._releaser = releaser
        self._intake = intake
        self._saved_at = 0.0
        self._source: Generator[Any, None, None] | None = None

    def begin(self) -> Task[str]:
        """Call with the stream paused. Returns the progress that was last recorded."""
        yield from self._settler.settled()
        self._saved_at = time.monotonic()
        return self._cursor.mark.progress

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
            batch, done, obstacle, fault = self._cursor.new_batch(), 0, None, None
            try:
                for row in rows:
                    send(batch, row)
                    done += 1
            except UnknownTopics as unknown:
                obstacle, fault = self._topics.learn(unknown.names), self._intake.fault
            except CannotStore as full:
                obstacle, fault = self._waiting_for_room(full), full
            self._intake.fault = fault
            if done:
                batch.mark = replace(self._cursor.mark, progress=progress(rows[:done]))
                self._pacer.behind = True  # so that exactly-once makes long transactions
                self._cursor.add(batch)
            rows = rows[done:]
            if obstacle:
                yield from obstacle
        if due := time.monotonic() - self._saved_at > CHECKPOINT:
            yield from self.checkpoint()
        return due

    def checkpoint(self) -> Task[None]:
        """Wait until all that was sent is settled, and record that."""
        yield from self._settler.settled()
        self._pacer.behind = False
        yield from self._access.call(partial(self._access.store.save_mark, mark=self._cursor.mark))
        self._saved_at = time.monotonic()

    def _may_send(self) -> bool:
        return (
            self._publisher.open
            and self._cursor.bytes < MAX_PENDING
            and not (self._access.fault or self._releaser.pauses_stream)
        )

    def _waiting_for_room(self, fault: CannotStore) -> Task[None]:
        self._pacer.behind = False
        yield from self._intake.waiting_for_room(fault)

    def close(self) -> None:
        self.worker.close(lambda: self._source.close() if self._source else None)
