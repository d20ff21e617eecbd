"""The session's side of the stream: taking frames in, and telling Postgres how far it has got."""

import time

from relayd.core.ack_tracker import AckTracker
from relayd.core.dispatch import CannotStore, UnknownTopics
from relayd.core.pgoutput import unix_time
from relayd.core.read_pacer import ReadPacer
from relayd.core.stream_reader import StreamReader, UnvalidatedTable
from relayd.errors import Reason, Transient
from relayd.postgres.replication import Stream
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.tasks import Task, sleep
from relayd.relay.topic_cache import TopicCache

CHUNK = 96 << 10  # bytes of frames for each turn of the loop


class WalConsumer:
    def __init__(
        self,
        stream: Stream,
        reader: StreamReader,
        tracker: AckTracker,
        pacer: ReadPacer,
        topics: TopicCache,
        monitor: Monitor,
        silence_limit: float,
    ) -> None:
        self.stream = stream
        self.reader = reader
        self.fault: CannotStore | None = None  # the session halts while there is one
        self.obstacle: Task[None] | None = None  # to be waited out before the next frame
        self.heard_at = time.monotonic()
        self._tracker = tracker
        self._pacer = pacer
        self._topics = topics
        self._monitor = monitor
        self._silence_limit = silence_limit
        self._in_burst = False
        self._standby_lsn = 0
        self._reported_at = 0.0
        self._reported_lsn = 0
        self._report_interval = min(silence_limit / 4, 1)

    @property
    def has_frames(self) -> bool:
        return bool(self.reader.frames) or self._in_burst

    def _fetch(self) -> None:
        now = time.monotonic()
        if not self._in_burst:
            self._pacer.begin_burst(now)
        self.reader.frames, size = self.stream.read(CHUNK)
        self._in_burst = size >= CHUNK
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
            self._pacer.end_burst(self.reader.commit_time)

    def _read(self) -> None:
        reader = self.reader
        batch = self._tracker.new_batch()
        try:
            reader.read(batch)
            self.fault = None
        except UnknownTopics as unknown:
            self.obstacle = self._topics.learn(unknown.names)
        except UnvalidatedTable:
            self.obstacle = self._validation()
        except CannotStore as fault:
            self.fault, self.obstacle = fault, self.waiting_for_room(fault)
        if batch.topics or batch.changes or batch.dropped or batch.lsn > self._tracker.added_lsn:
            self._tracker.add(batch)
        self.clear_obstacle()

    def clear_obstacle(self) -> None:
        if self.obstacle and next(self.obstacle, "ended"):
            self.obstacle = None

    def _validation(self) -> Task[None]:
        self._monitor.poke()
        validated = self.reader.validated_lsn
        while self.reader.validated_lsn == validated:
            yield

    def waiting_for_room(self, fault: CannotStore) -> Task[None]:
        yield from sleep(0.5)
        yield from self._topics.learn(fault.topics)

    def validate(self, observation: Observation) -> None:
        """The catalog was intact, and this session the holder, at this observation."""
        catalog = observation.catalog
        self.reader.validated_lsn = catalog.server.flushed_lsn
        self.reader.catalog = {table.oid: table.columns for table in catalog.tables.values() if table}
        self._standby_lsn = catalog.server.standby_lsn

    @property
    def waiting_since(self) -> float | None:
        """The commit time of an event that has been received, but not yet dealt with."""
        reader = self.reader
        return unix_time(reader.commit_time) if reader.in_transaction else None

    def report(self, now: float) -> None:
        """Goes on while nothing is read, so that the server keeps the connection."""
        reader = self.reader
        confirmed = self._tracker.confirm(reader.validated_lsn, self._standby_lsn)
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
