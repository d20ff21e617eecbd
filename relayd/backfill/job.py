"""Publishing the rows that an outbox had when it joined, ahead of the stream."""

import time
from collections.abc import Sequence
from functools import partial

import structlog

from relayd.backfill.scan import existing_rows
from relayd.core.ack_tracker import Batch
from relayd.core.dispatch import Dispatcher, Source
from relayd.core.progress import Progress
from relayd.mapping.row import Row, TableSchema
from relayd.postgres.schema import OutboxState, SlotState, update_outbox
from relayd.relay.database import Database
from relayd.relay.sender import Feed
from relayd.relay.state import RelayState, Routes
from relayd.relay.tasks import Task
from relayd.repair.job import ResendJob

log = structlog.get_logger()

LOG_INTERVAL = 5.0


class BackfillJob:
    def __init__(
        self,
        state: RelayState,
        slot_state: SlotState,
        feed: Feed,
        dispatcher: Dispatcher,
        database: Database,
        resender: ResendJob,
    ) -> None:
        self._state = state
        self._slot_state = slot_state
        self._feed = feed
        self._dispatcher = dispatcher
        self._database = database
        self._resender = resender
        self._waiting = [outbox for outbox in slot_state.outboxes if outbox.backfill]
        self._planned: tuple[Routes, Source] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    pauses_stream = busy

    def run(self) -> Task[None]:
        while True:
            if self._waiting and self._resender.idle:  # none is accepted until the backfill has ended
                yield from self._publish(self._waiting[0])
                del self._waiting[0]
            yield

    def _publish(self, outbox: OutboxState) -> Task[None]:
        feed, self._planned = self._feed, None
        order_by = self._state.settings.outboxes[outbox.name].order_by  # in another order, it starts again
        job = f"backfill {outbox.table_oid} {outbox.joined_at} by {order_by}"
        progress = Progress.resume(job, (yield from feed.begin()))
        log.info("backfill starting, once open transactions end", outbox=outbox.name, rows=progress.rows)

        def advance(rows: Sequence[Row]) -> str:
            progress.advance(rows)
            return progress.encode()

        source = existing_rows(self._state.settings, self._slot_state, outbox, progress)
        logged_at = time.monotonic()
        while page := (yield from feed.read(source)):
            columns, rows = page
            yield from feed.send(rows, partial(self._send, outbox.name, columns, time.time()), advance)
            if time.monotonic() - logged_at > LOG_INTERVAL:
                logged_at = time.monotonic()
                log.info("backfill under way", outbox=outbox.name, rows=progress.rows)
        yield from feed.save_progress()
        yield from self._database.call(
            lambda conn: update_outbox(conn, self._slot_state.slot, outbox.name, backfill=False)
        )
        log.info("backfill done", outbox=outbox.name, rows=progress.rows)

    def _send(self, outbox: str, columns: TableSchema, read_at: float, batch: Batch, row: Row) -> None:
        routes, planned = self._state.routes, self._planned
        if planned is None or planned[0] is not routes:
            planned = self._planned = routes, Source(outbox, columns, routes.routers[outbox].plan(columns))
        self._dispatcher.dispatch(batch, planned[1], row[:-2], None, read_at)
