"""The session's side of the replication stream: frames in, and status updates out."""

import time
from collections.abc import Collection

from relayd.core.ack_tracker import AckTracker, Batch
from relayd.core.dispatch import Lookup
from relayd.core.pgoutput import unix_time
from relayd.core.read_pacer import ReadPacer
from relayd.core.stream_reader import StreamReader
from relayd.errors import Reason, Transient
from relayd.postgres.catalog import Catalog
from relayd.postgres.replication import Stream
from relayd.relay.job import Traffic
from relayd.relay.monitor import Monitor
from relayd.relay.sender import Sender
from relayd.relay.tasks import Task

CHUNK = 96 << 10  # bytes of frames for each turn of the loop
STATUS_INTERVAL = 0.05  # the fewest seconds between two status updates


class WalConsumer:
    def __init__(
        self,
        stream: Stream,
        reader: StreamReader,
        tracker: AckTracker,
        sender: Sender,
        monitor: Monitor,
        silence_limit: float,
    ) -> None:
        self.socket = stream.socket
        self.pacer = ReadPacer()
        self.submitting = False  # frames have been read, and wait in the sender
        self.in_burst = False  # libpq's buffer may have more frames
        self._stream = stream
        self._reader = reader
        self._tracker = tracker
        self._sender = sender
        self._monitor = monitor
        self._silence_limit = silence_limit
        self._standby_lsn = 0
        self._heard_at = time.monotonic()
        self._reported_at, self._reported_lsn, self._replies = 0.0, 0, 0
        sender.add_lookup(Lookup.CATALOG, self._await_validation)

    @property
    def listening(self) -> bool:
        return not self.submitting and self._sender.allows(Traffic.STREAM)

    def run(self) -> Task[None]:
        """Each step takes one chunk of frames, if there is any."""
        while True:
            if not self.listening:
                self._heard_at = time.monotonic()  # silence counts only while listening
            else:
                if self._fetch():
                    self.submitting = True
                    yield from self._sender.submit(Traffic.STREAM, self._fill)
                    self.submitting, self._heard_at = False, time.monotonic()
                if not self.in_burst:
                    self.pacer.end_burst(self._reader.commit_time)
            yield

    def _fetch(self) -> bool:
        now = time.monotonic()
        if not self.in_burst:
            self.pacer.begin_burst(now)
        frames, size = self._stream.read(CHUNK)
        self.in_burst = size >= CHUNK
        if size:
            self.pacer.took(frames, size)
            self._reader.feed(frames)
        elif now - self._heard_at > self._silence_limit:
            found = f"The stream is connected, but has been silent for {self._silence_limit:g} s."
            raise Transient(Reason.POSTGRES_STALLED, found)
        return size > 0

    def _fill(self, batch: Batch) -> None:
        self._reader.use(self._sender.routes.routers)
        self._reader.read(batch)

    def _await_validation(self, _: Collection[str]) -> Task[None]:
        self._monitor.poke()
        validated = self._reader.validated_lsn
        while self._reader.validated_lsn == validated:
            yield

    def validate(self, catalog: Catalog) -> None:
        """The catalog showed no drift, and that this session is the leader."""
        tables = {table.oid: table.columns for table in catalog.tables.values() if table}
        self._reader.validate(catalog.server.flushed_lsn, tables)
        self._standby_lsn = catalog.server.standby_lsn

    @property
    def open_commit_time(self) -> float | None:
        """That of the transaction which is only partly read."""
        return unix_time(self._reader.commit_time) if self._reader.in_transaction else None

    def report(self, now: float) -> None:
        """This goes on while nothing is read, so that the server keeps the connection."""
        reader, waited = self._reader, now - self._reported_at
        confirmed = self._tracker.confirm(reader.validated_lsn, self._standby_lsn)
        overdue = waited > min(self._silence_limit / 4, 1)
        if overdue or (
            waited > STATUS_INTERVAL
            and (reader.replies_wanted > self._replies or confirmed > self._reported_lsn)
        ):
            # Asking for a reply brings the position of a quiet stream, and shows that the server lives.
            self._stream.report(reader.received_lsn, confirmed, reply=overdue)
            self._reported_at, self._reported_lsn, self._replies = now, confirmed, reader.replies_wanted

    def finish(self) -> None:
        self._reported_at = 0
        self.report(time.monotonic())
        self._stream.finish(1)
