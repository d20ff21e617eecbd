"""The leader's part in a replay, a repair or a recovery: sending the request's rows, ahead of the stream.

The request was planned from the topics as they were a while ago. Whatever has reached them since, for the same keys,
is sent once more at the end, so that each key's last record is still its newest event.
"""

import time
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog

from relayd.core.ack_tracker import Batch
from relayd.core.dispatch import CannotStore, Source
from relayd.core.partition_queues import TopicInfo
from relayd.core.progress import Progress
from relayd.deadletters.job import RedriveJob
from relayd.errors import NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import Cluster
from relayd.mapping.position_headers import COMMIT_TIME_HEADER, POSITION_HEADER
from relayd.mapping.record import Record
from relayd.mapping.row import Row
from relayd.postgres.mapping_versions import router_of
from relayd.relay.database import Database
from relayd.relay.job import Job, Traffic
from relayd.relay.library_errors import SERVER_ERRORS
from relayd.relay.monitor import Observation
from relayd.relay.sender import Sender
from relayd.relay.state import RelayState, Routes
from relayd.relay.table_sender import TableSender
from relayd.relay.tasks import Task
from relayd.repair import requests
from relayd.repair.key_order import REPLAY_HEADER
from relayd.repair.requests import Request

log = structlog.get_logger()

_HEADER_BYTES = 32
_LONGEST_WAIT = 3600.0  # seconds; a request can have many millions of rows


@dataclass
class ResendJob(Job):
    _state: RelayState
    _cluster: Cluster
    _sender: Sender
    _database: Database
    _redrive: RedriveJob
    _open: int | None
    _oneshot: bool

    def __post_init__(self) -> None:
        self._table = TableSender(self._sender, Traffic.RESEND, self._state.wakeup)
        self._last_done = 0
        self._finishing = False

    @property
    def busy(self) -> bool:
        return self._open is not None

    @property
    def pauses(self) -> Collection[Traffic]:
        # A redrive that is rerouting pauses this job. Pausing it in turn would deadlock.
        if self._finishing and not self._redrive.rerouting:
            return Traffic.STREAM, Traffic.BACKFILL, Traffic.REDRIVE
        return (Traffic.STREAM, Traffic.BACKFILL) if self.busy or self._oneshot else ()

    def observe(self, observation: Observation) -> None:
        number = observation.slot_state and observation.slot_state.resend
        if self._open is None and number and number > self._last_done:
            self._open = number

    def run(self) -> Task[None]:
        while True:
            if self._open is not None:
                yield from self._carry_out(self._open)
                self._last_done, self._open, self._finishing = self._open, None, False
                yield from self._table.worker.run(self._remove_sent_rows)
            yield

    def _carry_out(self, number: int) -> Task[None]:
        table, sender, postgres = self._table, self._sender, self._state.settings.postgres
        saved = yield from table.saved_progress()
        request = yield from self._database.call(partial(requests.read_request, request=number))
        # The name includes the time, because a failover can reuse a request's number.
        progress, rows = (
            Progress.resume(f"resend {number} {request.requested_at}", saved),
            _Rows(sender, request),
        )
        log.info(
            "sending rows from the table", kind=request.kind, records=request.records, done=progress.rows
        )

        def advance(sent: Sequence[object]) -> str:
            progress.rows += len(sent)
            return progress.encode()

        def report(outcome: str | None) -> Task[None]:
            return self._database.call(
                lambda conn: requests.report(conn, number, progress.rows, outcome, rows.refusal)
            )

        if request.kind != "recover" and not progress.rows:  # better to refuse it whole than to halt half-way
            pages = requests.stored_rows(postgres, request, 0)
            while page := (yield from table.read(pages)):
                yield from table.send(page, rows.check, lambda _: advance(()))
            if rows.refusal:
                yield from sender.save_checkpoint()
                yield from report("refused")
                return
        pages = requests.stored_rows(postgres, request, progress.rows)
        while page := (yield from table.read(pages)):
            if (yield from table.send(page, rows.send, advance)):
                yield from report(None)

        # Nothing else may reach the topics while the newer records are read back and sent again.
        yield from sender.save_checkpoint()
        while self._redrive.passing or self._redrive.rerouting:
            yield
        self._finishing = True
        yield from sender.flush()
        newer = self._newer_records(request)
        while records := (yield from table.read(newer)):
            yield from table.send(records, rows.send_record, lambda _: advance(()))
        yield from sender.save_checkpoint()
        yield from report("sent")
        log.info("rows sent", kind=request.kind, records=progress.rows)

    def _newer_records(self, request: Request) -> Generator[list[Record], None, None]:
        found = self._cluster.describe(request.unread)
        partitions = {name: info.partitions for name, info in found.items() if isinstance(info, TopicInfo)}
        spans = {
            (topic, partition): range(request.unread[topic].get(partition, 0), end)
            for (topic, partition), end in consumer.offsets(self._cluster, partitions, end=True).items()
        }
        with self._state.connect(_LONGEST_WAIT) as conn:
            for page in consumer.read(self._cluster, spans):
                page = [
                    m for m in page if m.key() is not None and REPLAY_HEADER not in dict(m.headers() or ())
                ]
                wanted = requests.keys_to_finish(conn, request.id, {m.key() for m in page}) if page else set()
                if records := [_without_position(m) for m in page if (m.topic(), m.key()) in wanted]:
                    yield records

    def _remove_sent_rows(self) -> None:
        """If this fails, it is done after the next request."""
        with suppress(*SERVER_ERRORS), self._state.connect(_LONGEST_WAIT) as conn:
            requests.remove_sent_rows(conn, self._state.settings.postgres.slot)

    def close(self) -> None:
        self._table.close()


def _without_position(message: Any) -> Record:
    headers = [
        each for each in message.headers() or () if each[0] not in (COMMIT_TIME_HEADER, POSITION_HEADER)
    ]
    return Record(
        (message.topic(),), message.key(), message.value(), headers, message.partition(), 0, len(message)
    )


class _Rows:
    """Turns a request's stored rows into records. See `requests.stored_rows` for their fields."""

    def __init__(self, sender: Sender, request: Request) -> None:
        self.refusal: str | None = None  # the first that `check` met
        self._sender, self._dispatcher, self._request = sender, sender.dispatcher, request
        self._header = (REPLAY_HEADER, b"replay" if request.kind == "replay" else b"repair")
        self._plans = {
            name: router_of(name, request.mappings[name]).plan(columns)
            for name, columns in request.layouts.items()
        }
        self._sources: dict[str, tuple[Routes, Source]] = {}

    def check(self, _: Batch, stored: Row) -> None:
        self.refusal = self.refusal or self._rejection(self._as_planned(stored))

    def send(self, batch: Batch, stored: Row) -> None:
        outbox, topic, newest, row = requests.unpack(stored)
        if not newest:
            self.send_record(batch, self._as_planned(stored))
            return
        # It is newer than all that was relayed for its key, so it goes as the stream would have sent it: by today's
        # routes, and behind the key's dead letters. But it goes only to the topic that lacks it.
        source = self._source(outbox)

        def narrow(record: Record) -> Record:
            return self._labelled(record, (topic,) if topic in record.topics else record.topics)

        self._dispatcher.dispatch(batch, source, row[: len(source.columns)], None, time.time(), narrow)

    def send_record(self, batch: Batch, record: Record) -> None:
        """Ahead of any dead letters of its key, which are all newer. Skipping it could leave an older event last."""
        if detail := self._rejection(record):
            raise CannotStore(
                Reason.RESEND_REFUSED,
                f"The {self._request.kind} that is under way cannot send an event: {detail}. It carries on once that "
                "is fixed. To give it up, run `UPDATE relayd.resends SET outcome = 'abandoned' WHERE id = "
                f"{self._request.id}`, restart the relay, and run `relayd verify`.",
                record.topics,
            )
        self._dispatcher.send(batch, record.topics[0], self._labelled(record, record.topics))

    def _as_planned(self, stored: Row) -> Record:
        """By the request's own mapping, whatever routes the relay has loaded since."""
        outbox, topic, _, row = requests.unpack(stored)
        record = self._plans[outbox].route(row, None)
        assert record is not None
        # A partition's number means nothing on another topic.
        return record._replace(topics=(topic,), partition=record.partition if topic in record.topics else -1)

    def _rejection(self, record: Record) -> str | None:
        self._dispatcher.require_known(record.topics)
        rejection = self._dispatcher.rejection(record.topics[0], record)
        return rejection.detail if rejection else None

    def _labelled(self, record: Record, topics: tuple[str, ...]) -> Record:
        headers = [*record.headers, self._header]
        return record._replace(topics=topics, headers=headers, size=record.size + _HEADER_BYTES)

    def _source(self, name: str) -> Source:
        routes = self._sender.routes
        if name not in routes.routers:
            found = f"Rows of outbox {name} wait to be sent again, and the config lacks it."
            raise NeedsOperator(Reason.OUTBOX_MISSING, found)
        if name not in self._sources or self._sources[name][0] is not routes:
            columns = self._request.layouts[name]
            self._sources[name] = routes, Source(name, columns, routes.routers[name].plan(columns))
        return self._sources[name][1]
