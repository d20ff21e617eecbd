"""The rows that were in a table when it joined, and that `existing_rows` left out.

Each is stored as an 8-byte hash of its primary key, which survives updates, rewrites and restores. So no later
command reports them as lost, and a backfill's filter is evaluated only once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.rows import literal, quoted
from relayd.postgres.schema import OutboxState, update_outbox

_PAGES_PER_PART = 16_384


def _digest(columns: Sequence[str]) -> str:
    return f'hashtextextended(ROW({", ".join(map(quoted, columns))})::text COLLATE "C", 0)'


def remember(conn: Connection, slot: str, name: str, table: Table, columns: list[str], which: str) -> None:
    """`which` is an SQL condition."""
    stored = conn.execute(
        f"""INSERT INTO relayd.skipped
            SELECT {literal(slot)}, {literal(name)}, row_number() OVER (), array_agg({_digest(columns)})
            FROM {table.name} WHERE {which}
            GROUP BY tableoid, (ctid::text::point)[0]::bigint / {_PAGES_PER_PART}"""
    )
    if stored.rowcount:
        update_outbox(conn, slot, name, skipped_by=columns)


def forget(conn: Connection, slot: str, name: str) -> None:
    conn.execute("DELETE FROM relayd.skipped WHERE slot = %s AND outbox = %s", [slot, name])
    update_outbox(conn, slot, name, skipped_by=[])


class Skipped(NamedTuple):
    """SQL for `Ordered.select`."""

    join: str = ""
    condition: str = "false"


def skipped_rows(conn: Connection, slot: str, outbox: OutboxState, table: Table) -> Skipped:
    """Call inside the transaction that reads the table."""
    if not outbox.skipped_by or not set(table.types) >= set(outbox.skipped_by):
        return Skipped()
    conn.execute("SET LOCAL enable_nestloop = off")  # the planner takes each array to have ten elements
    digests = f"""SELECT DISTINCT unnest(digests) AS relayd_digest FROM relayd.skipped
                  WHERE slot = {literal(slot)} AND outbox = {literal(outbox.name)}"""
    return Skipped(
        f"LEFT JOIN ({digests}) relayd_skipped ON relayd_digest = {_digest(outbox.skipped_by)}",
        "relayd_digest IS NOT NULL",
    )
