"""Carrying out a replay, a repair or a recovery, ahead of the stream.

The plan was made from the topics as they were a while ago. Whatever has reached them since, for the same keys,
is sent once more at the end, so that each key's last word is still its newest event.
"""

import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import Any

import psycopg
import structlog

from relayd.core.ack_tracker import Batch
from relayd.core.dispatch import CannotStore, Dispatcher, Source, UnknownTopics
from relayd.core.partition_queues import TopicInfo
from relayd.core.progress import Progress
from relayd.deadletters.job import RedriveJob
from relayd.errors import Fault, NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import Cluster
from relayd.mapping.position_headers import COMMIT_TIME_HEADER, POSITION_HEADER, PositionHeaders
from relayd.mapping.record import Record
from relayd.mapping.router import Plan
from relayd.mapping.row import Row
from relayd.postgres.mapping_versions import router_of
from relayd.postgres.schema import SlotState
from relayd.relay.database import Database
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.sender import Feed
from relayd.relay.state import RelayState, Routes
from relayd.relay.tasks import Task
from relayd.repair import requests
from relayd.repair.key_order import REPLAY_HEADER
from relayd.repair.requests import Request

log = structlog.get_logger()

_HEADER_BYTES = 32
_LONGEST_WAIT = 3600.0  # seconds; a request can have many millions of rows


class _Refused(CannotStore):
    """Passing over the record could leave an older event as its key's last word."""

    def __init__(self, request: Request, topic: str, detail: str) -> None:
        NeedsOperator.__init__(
            self,
            Reason.RESEND_REFUSED,
            f"The {request.kind} that is under way cannot send an event: {detail}. It carries on once that is mended. "
            f"To give it up, run `UPDATE relayd.resends SET outcome = 'abandoned' WHERE id = {request.id}`, restart "
            "the relay, and run `relayd verify`.",
        )
        self.topics, self.detail = [topic], detail


class ResendJob:
    """It steps the releaser too, which must stand still while the keys are brought to their ends."""

    def __init__(
        self,
        state: RelayState,
        slot_state: SlotState,
        monitor: Monitor,
        cluster: Cluster,
        feed: Feed,
        dispatcher: Dispatcher,
        database: Database,
        redrive: RedriveJob,
    ) -> None:
        self.oneshot = False  # for a relay that is not running, so the stream stays paused
        self._state = state
        self._slot_state = slot_state
        self._monitor = monitor
        self._cluster = cluster
        self._feed = feed
        self._dispatcher = dispatcher
        self._database = database
        self._redrive = redrive
        self._open = slot_state.resend
        self._last = 0
        self._alone = False

    @property
    def busy(self) -> bool:
        return self._open is not None or self._redrive.busy

    @property
    def idle(self) -> bool:
        return self._open is None

    @property
    def pauses_stream(self) -> bool:
        return self._open is not None or self.oneshot or self._redrive.pauses_stream

    def run(self) -> Task[None]:
        releasing, resending = self._redrive.run(), self._serve()
        while True:
            if self._redrive.busy or self._redrive.pauses_stream or not self._alone:
                next(releasing)
            next(resending)
            yield

    def _serve(self) -> Task[None]:
        while True:
            if self._open is not None:
                yield from self._carry_out(self._open)
                self._last, self._open, self._alone = self._open, None, False
                yield from self._feed.worker.run(self._tidy)
            latest = self._monitor.latest
            if (
                isinstance(latest, Observation)
                and latest.slot_state
                and latest.slot_state.epoch == self._slot_state.epoch
            ):
                self._open = (
                    latest.slot_state.resend if (latest.slot_state.resend or 0) > self._last else None
                )
            yield

    def _carry_out(self, number: int) -> Task[None]:
        feed = self._feed
        stored = yield from feed.begin()
        request = yield from self._database.call(lambda conn: requests.read_request(conn, number))
        # After a failover, a number can be used again that Kafka's cursor remembers.
        progress = Progress.resume(f"resend {number} {request.requested_at}", stored)
        log.info(
            "sending rows from the table", kind=request.kind, records=request.records, done=progress.rows
        )

        def advance(rows: Sequence[object]) -> str:
            progress.rows += len(rows)
            return progress.encode()

        def report(outcome: str | None, refusal: str | None = None) -> Task[None]:
            yield from self._database.call(
                lambda conn: requests.report(conn, number, progress.rows, outcome, refusal)
            )

        sender = _Sender(self._state, self._dispatcher, request)
        if request.kind != "recover" and not progress.rows:  # better to refuse it whole than to halt half-way
            source = requests.stored_rows(self._state.settings.postgres, request, 0)
            while page := (yield from feed.read(source)):
                yield from feed.send(page, sender.try_row, lambda _: progress.encode())
            if sender.refusal:
                yield from feed.save_progress()
                yield from report("refused", sender.refusal)
                return
        source = requests.stored_rows(self._state.settings.postgres, request, progress.rows)
        while page := (yield from feed.read(source)):
            if (yield from feed.send(page, sender.send_row, advance)):
                yield from report(None)

        yield from feed.save_progress()
        while self._redrive.busy or self._redrive.pauses_stream:
            yield
        self._alone = True
        yield from feed.begin()
        newer = self._newer_records(request)
        while records := (yield from feed.read(newer)):
            yield from feed.send(records, sender.send_record, lambda _: advance(()))
        yield from feed.save_progress()
        yield from report("sent")
        log.info("rows sent", kind=request.kind, records=progress.rows)

    def _newer_records(self, request: Request) -> Generator[list[Record], None, None]:
        info = self._cluster.describe(request.unread)
        partitions = {name: found.partitions for name, found in info.items() if isinstance(found, TopicInfo)}
        spans = {
            place: range(request.unread[place[0]].get(place[1], 0), end)
            for place, end in consumer.offsets(self._cluster, partitions, end=True).items()
        }
        with closing(self._state.connect(_LONGEST_WAIT)) as conn:
            for page in consumer.read(self._cluster, spans):
                page = [
                    m for m in page if m.key() is not None and REPLAY_HEADER not in dict(m.headers() or ())
                ]
                wanted = requests.keys_to_finish(conn, request.id, {m.key() for m in page}) if page else set()
                if records := [_as_routed(m) for m in page if (m.topic(), m.key()) in wanted]:
                    yield records

    def _tidy(self) -> None:
        """If this fails, the next request's end does it."""
        with (
            suppress(psycopg.Error, Fault),
            self._state.connect(_LONGEST_WAIT) as conn,
        ):
            requests.remove_sent_rows(conn, self._slot_state.slot)


def _as_routed(message: Any) -> Record:
    headers = [
        header for header in message.headers() or () if header[0] not in (COMMIT_TIME_HEADER, POSITION_HEADER)
    ]
    return Record(
        (message.topic(),), message.key(), message.value(), headers, message.partition(), 0, len(message)
    )


def _labelled(record: Record, topics: tuple[str, ...], label: tuple[str, bytes]) -> Record:
    return record._replace(topics=topics, headers=[*record.headers, label], size=record.size + _HEADER_BYTES)


class _Narrowed(Plan):
    """A plan for one row: its record is labelled, and goes only to `topic` if the routes still send it there."""

    def __init__(self, whole: Plan, topic: str, label: tuple[str, bytes]) -> None:
        self.problems = whole.problems
        self.left_out: list[str] = []
        self._whole, self._topic, self._label = whole, topic, label

    def route(self, row: Row, position_headers: PositionHeaders | None) -> Record | None:
        record = self._whole.route(row, position_headers)
        if record is None:
            return None
        topics = (self._topic,) if self._topic in record.topics else record.topics
        self.left_out = [name for name in record.topics if name not in topics]
        return _labelled(record, topics, self._label)

    def event_id(self, row: Row) -> str | None:
        return self._whole.event_id(row)


class _Sender:
    def __init__(self, state: RelayState, dispatcher: Dispatcher, request: Request) -> None:
        self.refusal: str | None = None  # the first that `try_row` met
        self._state = state
        self._dispatcher = dispatcher
        self._request = request
        self._header = (REPLAY_HEADER, b"replay" if request.kind == "replay" else b"repair")
        self._plans = {
            name.encode(): router_of(name, request.mappings[name]).plan(columns)
            for name, columns in request.layouts.items()
        }
        self._sources: dict[bytes | None, Source] = {}
        self._routes: Routes | None = None

    def try_row(self, _: Batch, stored: Row) -> None:
        try:
            self._require_taken(self._as_planned(stored))
        except _Refused as refused:
            self.refusal = self.refusal or refused.detail

    def send_row(self, batch: Batch, stored: Row) -> None:
        outbox, topic, _, newest = stored[:4]
        if newest == b"\1":
            source = self._source(outbox)
            self._dispatch(batch, source, stored[4 : 4 + len(source.columns)], (topic or b"").decode())
        else:
            self.send_record(batch, self._as_planned(stored))

    def _as_planned(self, stored: Row) -> Record:
        """By the request's own mapping, whatever routes the relay has loaded since."""
        record, topic = self._plans[stored[0] or b""].route(stored[4:], None), (stored[1] or b"").decode()
        assert record is not None
        # A partition's number means nothing on another topic.
        return record._replace(topics=(topic,), partition=record.partition if topic in record.topics else -1)

    def _require_taken(self, record: Record) -> None:
        (topic,) = record.topics
        if self._dispatcher.unknown([topic]):
            raise UnknownTopics([topic])
        if refusal := self._dispatcher.rejection(topic, record):
            raise _Refused(self._request, topic, refusal.detail)

    def send_record(self, batch: Batch, record: Record) -> None:
        """Past any dead letters of its key, which are all newer."""
        self._require_taken(record)
        self._dispatcher.queues.send(
            batch, self._dispatcher.topics[record.topics], _labelled(record, record.topics, self._header)
        )

    def _dispatch(self, batch: Batch, source: Source, row: Row, topic: str) -> None:
        """As the stream would have, so behind any dead letters of its key; but only to the topic that lacks it."""
        plan, before = _Narrowed(source.plan, topic, self._header), self._dispatcher.last_letter
        self._dispatcher.dispatch(batch, Source(source.outbox, source.columns, plan), row, None, time.time())
        if self._dispatcher.last_letter > before:
            batch.change().added[-1].done += plan.left_out

    def _source(self, outbox: bytes | None) -> Source:
        if self._routes is not self._state.routes:
            self._routes, self._sources = self._state.routes, {}
        if outbox not in self._sources:
            name = (outbox or b"").decode()
            if name not in self._routes.routers:
                raise NeedsOperator(
                    Reason.OUTBOX_MISSING,
                    f"Rows of outbox {name} wait to be sent again, and the config lacks it.",
                )
            columns = self._request.layouts[name]
            self._sources[outbox] = Source(name, columns, self._routes.routers[name].plan(columns))
        return self._sources[outbox]
