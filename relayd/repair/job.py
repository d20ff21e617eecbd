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
from relayd.core.partition_queues import TopicFacts
from relayd.core.progress import Progress
from relayd.deadletters.job import Releaser
from relayd.errors import Fault, NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import Cluster
from relayd.mapping.position_headers import COMMIT_TIME_HEADER, POSITION_HEADER, Stamps
from relayd.mapping.router import Plan, Routed
from relayd.mapping.row import Row
from relayd.postgres.mapping_versions import router_of
from relayd.postgres.schema import SlotRecord
from relayd.relay.database import StoreAccess
from relayd.relay.monitor import Monitor, Observation
from relayd.relay.sender import Feed
from relayd.relay.state import Routes, State
from relayd.relay.tasks import Task
from relayd.repair import requests
from relayd.repair.key_order import REPLAY_HEADER
from relayd.repair.requests import Request

log = structlog.get_logger()

_HEADER_BYTES = 32
_PATIENCE = 3600.0  # seconds; a request can have many millions of rows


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


class Resender:
    """It steps the releaser too, which must stand still while the keys are brought to their ends."""

    def __init__(
        self,
        state: State,
        record: SlotRecord,
        monitor: Monitor,
        cluster: Cluster,
        feed: Feed,
        dispatcher: Dispatcher,
        access: StoreAccess,
        releaser: Releaser,
    ) -> None:
        self.stands_in = False  # for a relay that is not running, so the stream stays paused
        self._state = state
        self._record = record
        self._monitor = monitor
        self._cluster = cluster
        self._feed = feed
        self._dispatcher = dispatcher
        self._access = access
        self._releaser = releaser
        self._open = record.resend
        self._last = 0
        self._alone = False

    @property
    def busy(self) -> bool:
        return self._open is not None or self._releaser.busy

    @property
    def idle(self) -> bool:
        return self._open is None

    @property
    def pauses_stream(self) -> bool:
        return self._open is not None or self.stands_in or self._releaser.pauses_stream

    def run(self) -> Task[None]:
        releasing, resending = self._releaser.run(), self._serve()
        while True:
            if self._releaser.busy or self._releaser.pauses_stream or not self._alone:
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
                and latest.record
                and latest.record.epoch == self._record.epoch
            ):
                self._open = latest.record.resend if (latest.record.resend or 0) > self._last else None
            yield

    def _carry_out(self, number: int) -> Task[None]:
        feed = self._feed
        stored = yield from feed.begin()
        request = yield from self._access.call(lambda conn: requests.read_request(conn, number))
        # After a failover, a number can be used again that Kafka's cursor remembers.
        progress = Progress.resume(f"resend {number} {request.requested_at}", stored)
        log.info(
            "sending rows from the table", kind=request.kind, records=request.records, done=progress.rows
        )

        def advance(rows: Sequence[object]) -> str:
            progress.rows += len(rows)
            return progress.encode()

        def report(outcome: str | None, refusal: str | None = None) -> Task[None]:
            yield from self._access.call(
                lambda conn: requests.report(conn, number, progress.rows, outcome, refusal)
            )

        sender = _Sender(self._state, self._dispatcher, request)
        if request.kind != "recover" and not progress.rows:  # better to refuse it whole than to halt half-way
            source = requests.stored_rows(self._state.settings.postgres, request, 0)
            while page := (yield from feed.read(source)):
                yield from feed.send(page, sender.try_row, lambda _: progress.encode())
            if sender.refusal:
                yield from feed.checkpoint()
                yield from report("refused", sender.refusal)
                return
        source = requests.stored_rows(self._state.settings.postgres, request, progress.rows)
        while page := (yield from feed.read(source)):
            if (yield from feed.send(page, sender.send_row, advance)):
                yield from report(None)

        yield from feed.checkpoint()
        while self._releaser.busy or self._releaser.pauses_stream:
            yield
        self._alone = True
        yield from feed.begin()
        newer = self._newer_records(request)
        while records := (yield from feed.read(newer)):
            yield from feed.send(records, sender.send_record, lambda _: advance(()))
        yield from feed.checkpoint()
        yield from report("sent")
        log.info("rows sent", kind=request.kind, records=progress.rows)

    def _newer_records(self, request: Request) -> Generator[list[Routed], None, None]:
        facts = self._cluster.describe(request.unread)
        partitions = {
            name: found.partitions for name, found in facts.items() if isinstance(found, TopicFacts)
        }
        spans = {
            place: range(request.unread[place[0]].get(place[1], 0), end)
            for place, end in consumer.offsets(self._cluster, partitions, end=True).items()
        }
        with closing(self._state.connect(_PATIENCE)) as conn:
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
            self._state.connect(_PATIENCE) as conn,
        ):
            requests.remove_sent_rows(conn, self._record.slot)


def _as_routed(message: Any) -> Routed:
    headers = [
        header for header in message.headers() or () if header[0] not in (COMMIT_TIME_HEADER, POSITION_HEADER)
    ]
    return (message.topic(),), message.key(), message.value(), headers, message.partition(), 0, len(message)


def _labelled(routed: Routed, topics: tuple[str, ...], label: tuple[str, bytes]) -> Routed:
    _, key, value, headers, partition, timestamp, size = routed
    return topics, key, value, [*headers, label], partition, timestamp, size + _HEADER_BYTES


class _Narrowed(Plan):
    """A plan for one row: its record is labelled, and goes only to `topic` if the routes still send it there."""

    def __init__(self, whole: Plan, topic: str, label: tuple[str, bytes]) -> None:
        self.problems = whole.problems
        self.left_out: list[str] = []
        self._whole, self._topic, self._label = whole, topic, label

    def route(self, row: Row, stamps: Stamps | None) -> Routed | None:
        routed = self._whole.route(row, stamps)
        if routed is None:
            return None
        topics = (self._topic,) if self._topic in routed[0] else routed[0]
        self.left_out = [name for name in routed[0] if name not in topics]
        return _labelled(routed, topics, self._label)

    def event_id(self, row: Row) -> str | None:
        return self._whole.event_id(row)


class _Sender:
    def __init__(self, state: State, dispatcher: Dispatcher, request: Request) -> None:
        self.refusal: str | None = None  # the first that `try_row` met
        self._state = state
        self._dispatcher = dispatcher
        self._request = request
        self._header = (REPLAY_HEADER, b"replay" if request.kind == "replay" else b"repair")
        self._plans = {
            name.encode(): router_of(name, request.mappings[name]).plan(layout)
            for name, layout in request.layouts.items()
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
            self._dispatch(batch, source, stored[4 : 4 + len(source.layout)], (topic or b"").decode())
        else:
            self.send_record(batch, self._as_planned(stored))

    def _as_planned(self, stored: Row) -> Routed:
        """By the request's own mapping, whatever routes the relay has loaded since."""
        routed, topic = self._plans[stored[0] or b""].route(stored[4:], None), (stored[1] or b"").decode()
        assert routed is not None
        topics, key, value, headers, partition, timestamp, size = routed
        # A partition's number means nothing on another topic.
        return (topic,), key, value, headers, partition if topic in topics else -1, timestamp, size

    def _require_taken(self, routed: Routed) -> None:
        (topic,) = routed[0]
        if self._dispatcher.unknown([topic]):
            raise UnknownTopics([topic])
        if refusal := self._dispatcher.refusal(topic, routed):
            raise _Refused(self._request, topic, refusal.detail)

    def send_record(self, batch: Batch, routed: Routed) -> None:
        """Past any dead letters of its key, which are all newer."""
        self._require_taken(routed)
        self._dispatcher.lanes.send(
            batch, self._dispatcher.topics[routed[0]], _labelled(routed, routed[0], self._header)
        )

    def _dispatch(self, batch: Batch, source: Source, row: Row, topic: str) -> None:
        """As the stream would have, so behind any dead letters of its key; but only to the topic that lacks it."""
        plan, before = _Narrowed(source.plan, topic, self._header), self._dispatcher.last_letter
        self._dispatcher.dispatch(batch, Source(source.outbox, source.layout, plan), row, None, time.time())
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
            layout = self._request.layouts[name]
            self._sources[outbox] = Source(name, layout, self._routes.routers[name].plan(layout))
        return self._sources[outbox]
