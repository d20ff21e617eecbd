"""Sending the rows that an outbox had when it joined, ahead of the stream."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import structlog

from relayd.backfill.scan import existing_rows
from relayd.core.ack_tracker import Batch
from relayd.core.dispatch import Source
from relayd.core.progress import Progress
from relayd.mapping.row import Row, TableSchema
from relayd.postgres.schema import OutboxState, SlotState, update_outbox
from relayd.relay.database import Database
from relayd.relay.job import Job, Traffic
from relayd.relay.sender import Sender
from relayd.relay.state import RelayState, Routes
from relayd.relay.table_sender import TableSender
from relayd.relay.tasks import Task
from relayd.telemetry.throttle import Throttle

log = structlog.get_logger()


@dataclass
class BackfillJob(Job):
    _state: RelayState
    _slot_state: SlotState
    _sender: Sender
    _database: Database

    def __post_init__(self) -> None:
        self._table = TableSender(self._sender, Traffic.BACKFILL, self._state.wakeup)
        self._waiting = self._slot_state.backfilling
        self._planned: tuple[Routes, Source] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    @property
    def pauses(self) -> Collection[Traffic]:
        return (Traffic.STREAM,) if self._waiting else ()

    def run(self) -> Task[None]:
        while True:
            # A resend that is open goes first. None can be requested until the backfill has ended.
            if self._waiting and self._sender.allows(Traffic.BACKFILL):
                yield from self._backfill(self._waiting[0])
                del self._waiting[0]
            yield

    def _backfill(self, outbox: OutboxState) -> Task[None]:
        table, self._planned, logging = self._table, None, Throttle()
        order_by = self._state.settings.outboxes[outbox.name].order_by  # in another order, it starts again
        name = f"backfill {outbox.table_oid} {outbox.joined_at} by {order_by}"
        progress = Progress.resume(name, (yield from table.saved_progress()))
        log.info("backfill starting, once open transactions end", outbox=outbox.name, rows=progress.rows)
        pages = existing_rows(self._state.settings, self._slot_state, outbox, progress)
        while page := (yield from table.read(pages)):
            columns, rows = page
            yield from table.send(
                rows, partial(self._send, outbox.name, columns, time.time()), progress.advance
            )
            if logging.due():
                log.info("backfill under way", outbox=outbox.name, rows=progress.rows)
        yield from self._sender.save_checkpoint()
        yield from self._database.write(partial(update_outbox, name=outbox.name, backfill=False))
        log.info("backfill done", outbox=outbox.name, rows=progress.rows)

    def _send(self, outbox: str, columns: TableSchema, read_at: float, batch: Batch, row: Row) -> None:
        routes, planned = self._sender.routes, self._planned
        if planned is None or planned[0] is not routes:
            planned = self._planned = routes, Source(outbox, columns, routes.routers[outbox].plan(columns))
        self._sender.dispatcher.dispatch(batch, planned[1], row[:-2], None, read_at)

    def close(self) -> None:
        self._table.close()
