"""The session's side of the stream: taking frames in, and telling Postgres how far it has got."""

import time

from relayd.core.ack_tracker import Cursor
from relayd.core.dispatch import CannotStore, UnknownTopics
from relayd.core.pgoutput import unix_time
from relayd.core.read_pacer import Pacer
from relayd.core.stream_reader import Reader, UnvettedLayout
from relayd.errors import Reason, Transient
from relayd.postgres.replication import Stream
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.tasks import Task, sleep
from relayd.relay.topic_cache import TopicWatch

CHUNK = 96 << 10  # bytes of frames for each turn of the loop


class Intake:
    def __init__(
        self,
        stream: Stream,
        reader: Reader,
        cursor: Cursor,
        pacer: Pacer,
        topics: TopicWatch,
        monitor: Monitor,
        silence_limit: float,
    ) -> None:
        self.stream = stream
        self.reader = reader
        self.fault: CannotStore | None = None  # the session halts while there is one
        self.obstacle: Task[None] | None = None  # to be waited out before the next frame
        self.heard_at = time.monotonic()
        self._cursor = cursor
        self._pacer = pacer
        self._topics = topics
        self._monitor = monitor
        self._silence_limit = silence_limit
        self._gulping = False
        self._standby_lsn = 0
        self._reported_at = 0.0
        self._reported_lsn = 0
        self._report_interval = min(silence_limit / 4, 1)

    @property
    def has_frames(self) -> bool:
        return bool(self.reader.frames) or self._gulping

    def _fetch(self) -> None:
        now = time.monotonic()
        if not self._gulping:
            self._pacer.gulping(now)
        self.reader.frames, size = self.stream.read(CHUNK)
        self._gulping = size >= CHUNK
        if size:
            self.heard_at = now
            self._pacer.took(self.reader.frames, size)
        elif now - self.heard_at > self._silence_limit:
            raise Transient(
                Reason.POSTGRES_STALLED,
                f"The stream is connected, but has been silent for {self._silence_limit:g} s.",
            )

    def take(self) -> None:
        """Deal with one chunk of frames, if there is any."""
        if not self.reader.frames:
            self._fetch()
        if self.reader.frames:
            self._read()
        if not self.has_frames:
            self._pacer.digested(self.reader.commit_time)

    def _read(self) -> None:
        reader = self.reader
        batch = self._cursor.new_batch()
        try:
            reader.read(batch)
            self.fault = None
        except UnknownTopics as unknown:
            self.obstacle = self._topics.learn(unknown.names)
        except UnvettedLayout:
            self.obstacle = self._vetting()
        except CannotStore as fault:
            self.fault, self.obstacle = fault, self.waiting_for_room(fault)
        if batch.topics or batch.changes or batch.dropped or batch.lsn > self._cursor.added_lsn:
            self._cursor.add(batch)
        self.clear_obstacle()

    def clear_obstacle(self) -> None:
        if self.obstacle and next(self.obstacle, "ended"):
            self.obstacle = None

    def _vetting(self) -> Task[None]:
        self._monitor.poke()
        vetted = self.reader.vetted_lsn
        while self.reader.vetted_lsn == vetted:
            yield

    def waiting_for_room(self, fault: CannotStore) -> Task[None]:
        yield from sleep(0.5)
        yield from self._topics.learn(fault.topics)

    def vet(self, observation: Observation) -> None:
        """The catalog was intact, and this session the holder, at this observation."""
        catalog = observation.catalog
        self.reader.vetted_lsn = catalog.server.flushed_lsn
        self.reader.catalog = {table.oid: table.layout for table in catalog.tables.values() if table}
        self._standby_lsn = catalog.server.standby_lsn

    @property
    def waiting_since(self) -> float | None:
        """The commit time of an event that has been received, but not yet dealt with."""
        reader = self.reader
        return unix_time(reader.commit_time) if reader.in_transaction else None

    def report(self, now: float) -> None:
        """Goes on while nothing is read, so that the server keeps the connection."""
        reader = self.reader
        confirmed = self._cursor.confirm(reader.vetted_lsn, self._standby_lsn)
        waited = now - self._reported_at
        if waited > self._report_interval or (
            waited > 0.05 and (reader.reply_wanted or confirmed > self._reported_lsn)
        ):
            # Asking for a reply brings the position of a quiet stream, and shows that the server lives.
            self.stream.report(reader.received_lsn, confirmed, reply=waited > self._report_interval)
            self._reported_at, self._reported_lsn, reader.reply_wanted = now, confirmed, False

    def finish(self) -> None:
        self._reported_at = 0
        self.report(time.monotonic())
        self.stream.finish(1)
