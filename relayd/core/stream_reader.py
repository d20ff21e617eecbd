"""From frames to dispatched events: the hot loop."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import length_hint
from typing import NamedTuple

from relayd.core import pgoutput
from relayd.core.ack_tracker import Batch
from relayd.core.checkpoint import Checkpoint, Forked
from relayd.core.dispatch import Dispatcher, Lookup, NeedsLookup, Source
from relayd.core.lsn import TimelineHistory, format_lsn
from relayd.core.pgoutput import PARSE_ERRORS, MalformedFrame
from relayd.mapping.position_headers import COMMIT_TIME_HEADER, POSITION_HEADER
from relayd.mapping.record import Record, Unroutable
from relayd.mapping.router import FrameRouter, Router
from relayd.mapping.row import MESSAGE_COLUMNS, Column, Row, TableSchema

_FIRST_USER_TYPE = 10_000  # domains start here, in information_schema


class Origin(NamedTuple):
    """The outbox that a table belongs to. Rows committed before `start_lsn` are the backfill's to send."""

    outbox: str
    start_lsn: int = 0


class _Table(NamedTuple):
    source: Source
    start_lsn: int


class StreamReader:
    """`feed` it frames, and call `read` until it returns without raising."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        tables: Mapping[int, Origin],
        prefixes: Mapping[bytes, str],
        generation: str,
        history: TimelineHistory,
        resume: Checkpoint,
        confirmed_lsn: int,
    ) -> None:
        self.frames: list[bytes] = []
        self.validated_lsn = 0
        self.received_lsn = confirmed_lsn
        self.replies_wanted = 0  # how often the server has asked for a status update
        self.in_transaction = False

        self._dispatcher = dispatcher
        self._catalog: Mapping[int, TableSchema] = {}  # knows more of each column than the stream tells
        self._origins = tables
        self._prefixes = prefixes
        self._generation = generation.encode()
        self._history = history
        self._routers: Mapping[str, Router] = {}
        self._columns_by_table: dict[int, TableSchema] = {}
        self._tables: dict[bytes, _Table] = {}  # by the head of their Insert frames
        self._routes: dict[bytes, FrameRouter] = {}  # likewise
        self._messages: dict[bytes, Source] = {}

        self._resume = resume
        # The slot will send the checkpoint's transaction again. Until it has, this could be another server's log.
        self._seeking = confirmed_lsn <= resume.commit_lsn
        self._lsn = confirmed_lsn
        self._last = (resume.commit_lsn, resume.commit_time, resume.xid), resume.events
        self._begin = (0, 0, 0)
        # Counts every insert and message, routed or not, so that it is the same when the stream is read again.
        self._ordinal = 0
        # Before this LSN an event may have been sent already, so each takes the slow path, which checks.
        self._slow_until = max(resume.lsn, resume.commit_lsn + 1, *(t.start_lsn for t in tables.values()))
        self._timeline_end = 0
        self._template = self._position = b""

    def feed(self, frames: list[bytes]) -> None:
        self.frames += frames

    def validate(self, lsn: int, catalog: Mapping[int, TableSchema]) -> None:
        """The catalog had not drifted when the log ended at `lsn`."""
        self.validated_lsn, self._catalog = lsn, catalog

    def use(self, routers: Mapping[str, Router]) -> None:
        """Route every later event with these."""
        if routers is self._routers:
            return
        self._routers = routers
        for oid in self._columns_by_table.keys() & self._origins.keys():
            self._plan(oid)
        self._messages = {
            prefix: Source(outbox, MESSAGE_COLUMNS, routers[outbox].plan(MESSAGE_COLUMNS))
            for prefix, outbox in self._prefixes.items()
        }

    def read(self, batch: Batch) -> None:
        """Dispatch the frames' events. If this raises, the frame at fault is untouched and still the first in line."""
        frames = iter(self.frames)
        try:
            self._read(batch, frames)
            self.frames = []
        except Exception as stop:
            self.frames = self.frames[-length_hint(frames) - 1 :]
            if isinstance(stop, NeedsLookup) and stop.kind is Lookup.TOPICS:
                stop.names.update(self._dispatcher.unknown(self._topics_ahead()))
            if isinstance(stop, PARSE_ERRORS):
                raise MalformedFrame(self.frames[0]) from None
            raise
        finally:
            self.received_lsn = max(self.received_lsn, self._lsn)
            if not self._seeking:
                batch.lsn = self._lsn
                # `_last` is ahead while the delivered part of the checkpoint's transaction is being skipped.
                begin, events = max((self._begin, self._ordinal), self._last) if self._ordinal else self._last
                batch.checkpoint = Checkpoint(
                    self._resume.timeline, max(self._lsn, self._resume.lsn), *begin, events
                )

    def _read(self, batch: Batch, frames: Iterator[bytes]) -> None:
        # For speed, the usual event goes straight into its partition's queue, and all that it needs is in locals. This
        # repeats Dispatcher.rejection and PartitionQueues.send, so change them together. Any other event takes those.
        dispatcher, routes = self._dispatcher, self._routes
        topics, blocked = {} if dispatcher.tracing else dispatcher.topics, dispatcher.blocked.keys
        due, partitioner = dispatcher.queues.due, dispatcher.queues.partitioner
        on_delivery, sent_to, commit_times = batch.on_delivery, batch.topics, batch.commit_times
        insert_head, epoch = pgoutput.INSERT_HEAD, pgoutput.POSTGRES_EPOCH
        unpack_begin, unpack_commit = pgoutput.unpack_begin, pgoutput.unpack_commit
        ordinal, position = self._ordinal, self._position
        committed_at = pgoutput.unix_time(self.commit_time)
        time_header = COMMIT_TIME_HEADER, b"%d" % (self.commit_time + epoch)
        fast = self.in_transaction and self._begin[0] >= self._slow_until
        sent_bytes = 0
        # An event is mostly like the one before, which spares two look-ups.
        last_head = route = last_names = topic = None
        try:
            for frame in frames:
                head = frame[insert_head]
                if head != last_head:
                    last_head = head
                    kind = head[0] if head else 0
                    route = routes.get(head) if kind == 73 and fast else None  # Insert
                if route is not None:
                    try:
                        routed = route(frame, (time_header, (POSITION_HEADER, position % ordinal)))
                    except Unroutable:
                        pass
                    else:
                        if routed is None:
                            batch.dropped += 1
                            ordinal += 1
                            continue
                        names, key, value, headers, partition, timestamp, size = routed
                        if names is not last_names:
                            last_names, topic = names, topics.get(names)
                            if topic is not None:
                                due.add(topic)
                        if (
                            topic is not None
                            and key is not None
                            and size <= topic.limit
                            and partition < 0
                            and timestamp == 0
                            and not (blocked and key in blocked)
                        ):
                            name, partition = topic.name, partitioner(key, topic.partitions)
                            record = name, value, key, partition, on_delivery, None, timestamp, headers
                            topic.waiting[partition].append(record)
                            sent_to.append(name)
                            commit_times.append(committed_at)
                            sent_bytes += size
                            ordinal += 1
                            continue
                        if not dispatcher.offer(batch, Record(*routed), committed_at):
                            ordinal += 1
                            continue
                if kind == 66 and not self.in_transaction:  # Begin
                    self._begin = commit_lsn, commit_time, _ = unpack_begin(frame)
                    fast = commit_lsn >= self._slow_until
                    if self._seeking or commit_lsn >= self._timeline_end:
                        self._check_begin()
                    position = self._template % commit_lsn
                    commit_time += epoch
                    committed_at, time_header = commit_time * 1e-6, (COMMIT_TIME_HEADER, b"%d" % commit_time)
                    self.in_transaction = True
                elif kind == 67 and self.in_transaction:  # Commit
                    (end_lsn,) = unpack_commit(frame)
                    if end_lsn > self._lsn:
                        self._lsn = end_lsn
                    if ordinal and not self._seeking:
                        self._last = self._begin, ordinal
                    ordinal = 0
                    self.in_transaction = fast = False
                else:
                    self._position = position
                    ordinal += self._read_other(batch, frame, ordinal)
        finally:
            self._ordinal, self._position = ordinal, position
            batch.bytes += sent_bytes

    @property
    def commit_time(self) -> int:
        """Of the newest transaction."""
        return self._begin[1]

    def _check_begin(self) -> None:
        commit_lsn, resume = self._begin[0], self._resume
        timeline, self._timeline_end = self._history.at(commit_lsn)
        self._template = b"%s-%08X-%%016X-%%%%016X" % (self._generation, timeline)
        if self._seeking and commit_lsn >= resume.commit_lsn:
            if self._begin != (resume.commit_lsn, resume.commit_time, resume.xid):
                raise self._checkpoint_not_found()
            self._seeking = False

    def _checkpoint_not_found(self) -> Forked:
        checkpoint = self._resume
        return Forked(
            f"transaction {checkpoint.xid}, relayed from {format_lsn(checkpoint.commit_lsn)}, is not in its log"
        )

    def _read_other(self, batch: Batch, frame: bytes, ordinal: int) -> bool:
        """True if the frame takes an ordinal."""
        if frame[0] == pgoutput.KEEPALIVE:
            self._read_keepalive(frame)
            return False
        kind = frame[pgoutput.KIND]
        if kind == pgoutput.MESSAGE:
            transactional, prefix, content = pgoutput.parse_message(frame)
            source = self._messages.get(prefix)
            if not transactional:  # it may belong to a transaction that rolled back
                batch.ignored_messages += source is not None
                return False
            if self._is_new(frame, ordinal) and source:
                self._dispatch(batch, source, (content,), ordinal)
            return True
        if kind == pgoutput.INSERT:
            table, oid = self._tables.get(frame[pgoutput.INSERT_HEAD]), pgoutput.table_of(frame)
            if oid not in self._columns_by_table or (table is None and oid in self._origins):
                raise MalformedFrame(frame, "it does not match any table that was described")
            if self._is_new(frame, ordinal) and table and self._begin[0] >= table.start_lsn:
                if table.source.plan.is_new(row := pgoutput.parse_row(frame)):
                    self._dispatch(batch, table.source, row, ordinal)
                else:
                    batch.dropped += 1
            return True
        if kind == pgoutput.RELATION:
            self._read_relation(frame)
        elif kind not in pgoutput.IGNORED:
            raise MalformedFrame(frame, "no such frame can come here")
        return False

    def _read_keepalive(self, frame: bytes) -> None:
        lsn, _, reply_wanted = pgoutput.unpack_keepalive(frame)
        self.replies_wanted += reply_wanted
        self.received_lsn = max(self.received_lsn, lsn)
        if not self.in_transaction:
            if self._seeking and lsn > self._resume.commit_lsn:
                raise self._checkpoint_not_found()
            self._lsn = max(self._lsn, lsn)

    def _read_relation(self, frame: bytes) -> None:
        oid, columns = pgoutput.table_of(frame), pgoutput.parse_columns(frame)
        if oid in self._origins and self._begin[0] >= self.validated_lsn:
            # Postgres describes a table again after it has left and rejoined the publication, which hides events.
            raise NeedsLookup(Lookup.CATALOG)
        known = {column.name: column for column in self._catalog.get(oid, ())}
        columns = tuple(_describe(column, known.get(column.name)) for column in columns)
        before = self._columns_by_table.get(oid)
        self._columns_by_table[oid] = columns
        if oid in self._origins and columns != before:
            for stale in (self._tables, self._routes):
                stale.pop(pgoutput.insert_head(oid, len(before or ())), None)
            self._plan(oid)

    def _plan(self, oid: int) -> None:
        columns, (outbox, start_lsn) = self._columns_by_table[oid], self._origins[oid]
        plan = self._routers[outbox].plan(columns)
        head = pgoutput.insert_head(oid, len(columns))
        self._tables[head] = _Table(Source(outbox, columns, plan), start_lsn)
        self._routes[head] = plan.frame_router(pgoutput.decoding)

    def _is_new(self, frame: bytes, ordinal: int) -> bool:
        commit_lsn, resume = self._begin[0], self._resume
        if not self.in_transaction:
            raise MalformedFrame(frame, "it is outside any transaction")
        if (commit_lsn, ordinal) < (resume.commit_lsn, resume.events):
            return False
        if resume.commit_lsn < commit_lsn < resume.lsn:
            raise Forked(f"it has an event at {format_lsn(commit_lsn)}, where there was none before")
        return True

    def _dispatch(self, batch: Batch, source: Source, row: Row, ordinal: int) -> None:
        committed_at = pgoutput.unix_time(self.commit_time)
        self._dispatcher.dispatch(batch, source, row, self._position % ordinal, committed_at)

    def _topics_ahead(self) -> set[str]:
        """The topics of the frames in line, so that they can all be looked up in one round trip."""
        names: set[str] = set()
        if self._begin[0] < self._slow_until:  # they may never be sent, and a look-up can create a topic
            return names
        for frame in self.frames:
            if route := self._routes.get(frame[pgoutput.INSERT_HEAD]):
                with suppress(Unroutable, *PARSE_ERRORS):
                    routed = route(frame, None)
                    names.update(routed[0] if routed else ())
            elif frame[pgoutput.KIND : pgoutput.KIND + 1] == b"R":
                break
        return names


def _describe(streamed: Column, known: Column | None) -> Column:
    """The stream has the type as it was when the row was written, but names a domain and not its base type."""
    if known is None:
        return streamed
    if streamed.type_oid >= _FIRST_USER_TYPE:
        return known
    return known._replace(type_oid=streamed.type_oid, type_modifier=streamed.type_modifier)
