"""The rows that a backfill sends: those in the table, except skipped ones and those that the stream will bring.

The stream starts where the table joined, however much later the backfill runs. So it has every newer event,
in commit order, even one whose row was deleted at once; and the backfill's rows are the same on each attempt.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from operator import itemgetter

from relayd.core.lsn import format_lsn
from relayd.core.progress import Progress
from relayd.errors import Reason, Transient
from relayd.mapping.row import Row, TableSchema
from relayd.postgres.catalog import read_table
from relayd.postgres.connection import Connection
from relayd.postgres.digests import Digests
from relayd.postgres.rows import Ordered, connect_for_reading, identity_columns, literal, lock, pages, quoted
from relayd.postgres.schema import OutboxState, SlotState, read_slot_state
from relayd.postgres.skipped_rows import skipped_rows
from relayd.postgres.slot_lock import SlotLock
from relayd.postgres.slot_peek import unconfirmed_rows
from relayd.settings.model import Settings


def start_streams(conn: Connection, slot_state: SlotState, lsn: int) -> SlotState:
    """The stream sends commits from `lsn` on, and the backfill sends earlier ones."""
    if not slot_state.backfilling:
        return slot_state
    query = "UPDATE relayd.outboxes SET start_lsn = %s WHERE slot = %s AND backfill AND start_lsn = '0/0'"
    conn.execute(query, [format_lsn(lsn), slot_state.slot])
    return read_slot_state(conn, slot_state.slot) or slot_state


def existing_rows(
    settings: Settings, slot_state: SlotState, outbox: OutboxState, progress: Progress
) -> Generator[tuple[TableSchema, list[Row]], None, None]:
    """Pages of the rows after `progress`. Each row ends with what `Progress.advance` needs."""
    config = settings.outboxes[outbox.name]
    with (
        connect_for_reading(settings.postgres) as conn,
        closing(SlotLock(settings.postgres)) as exporter,
        exporter.export_snapshot(conn) as snapshot,
    ):
        exporter.drop(snapshot)
        exporter.close()
        table = read_table(conn, config.table or "")
        if table is None or table.oid != outbox.table_oid:
            raise Transient(Reason.POSTGRES, f"Table {outbox.source} changed just now.")
        lock(conn, table)
        ordered = Ordered.of(conn, outbox.name, config, table, needed=True)
        identity = identity_columns(conn, table, config)
        identify = itemgetter(*(at for at, column in enumerate(table.columns) if column.name in identity))
        with unconfirmed_rows(settings, slot_state, {outbox.name: table}, snapshot.lsn) as unconfirmed:
            streamed = Digests(hash(identify(row)) for _, row in unconfirmed)
        skipped = skipped_rows(conn, slot_state.slot, outbox, table)

        def read(where: str) -> Iterator[list[Row]]:
            conditions = [f"NOT ({skipped.condition})", where]
            query = ordered.select(quoted(identity[0]), column, join=skipped.join, where=conditions)
            return pages(conn, query)

        column, rest = f"{table.name}.{ordered.column}", "true"
        if progress.rows:
            tied = rest = f"{column} IS NULL"
            if progress.value is not None:
                tied = f"{column} = {literal(progress.value)}"
                rest = f"({column} >= {literal(progress.value)} OR {rest})"
            progress.check_ties(r for page in read(tied) for r in page if hash(identify(r)) not in streamed)
        done = progress.ties
        for page in read(rest):
            rows = [row for row in page if not streamed.take(hash(identify(row)))] if streamed.count else page
            yield table.columns, rows[done:]
            done = max(done - len(rows), 0)
