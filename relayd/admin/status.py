"""The state of a slot and its relays, from Postgres alone, so that it can be had while no relay runs."""

import math
import time
from datetime import datetime

import msgspec

from relayd.core.lsn import format_lsn
from relayd.deadletters.queries import summarize
from relayd.postgres import drift
from relayd.postgres.catalog import read_catalog
from relayd.postgres.connection import Connection
from relayd.postgres.headroom import Headroom
from relayd.postgres.schema import Halt, require_set_up
from relayd.retention.sweep import paused_by
from relayd.settings.model import Settings


class Relay(msgspec.Struct):
    """Postgres shows where another role connects from, and since when, only to members of pg_read_all_stats."""

    pid: int  # of its process in Postgres
    role: str
    address: str | None
    since: datetime | None
    waits_for_standby: bool


class ShownFault(msgspec.Struct):
    reason: str
    message: str


class Status(msgspec.Struct, kw_only=True):
    slot: str
    database: str
    delivery: str
    active: bool
    relay: Relay | None  # the leader, which may be setting up or sending from the table
    confirmed_lsn: str | None = None
    lag_bytes: int | None = None
    retained_bytes: int | None = None
    safe_bytes: int | None = None
    wal_bytes_per_second: float
    headroom_seconds: float | None  # None if nothing will invalidate the slot
    dead_letters: int
    dead_letters_by_cause: dict[str, int]
    held_keys: int
    oldest_dead_letter_age_seconds: float | None
    pending: str | None  # what has to be dealt with ahead of the stream
    faults: list[ShownFault]
    halt: Halt | None  # as a relay reported it, for a cause that Postgres does not show


def read_status(conn: Connection, settings: Settings, headroom: Headroom) -> Status:
    name = settings.postgres.slot
    slot_state, catalog = require_set_up(conn, name), read_catalog(conn, settings)
    server, slot, summary = catalog.server, catalog.slot, summarize(conn, name)
    left, oldest = headroom.measure(conn, catalog), summary.oldest_commit
    leader = conn.execute(
        """SELECT pid, usename::text, host(client_addr) || ':' || client_port, backend_start,
                  wait_event IS NOT DISTINCT FROM 'WaitForStandbyConfirmation'
           FROM pg_stat_activity WHERE pid = %s""",
        [server.leader_pid],
    ).fetchone()
    status = Status(
        slot=name,
        database=conn.info.dbname,
        delivery=slot_state.delivery,
        active=bool(leader and slot and slot.active_pid == server.leader_pid),
        relay=Relay(*leader) if leader else None,
        wal_bytes_per_second=round(headroom.wal_rate, 1),
        headroom_seconds=None if left is None or math.isinf(left) else round(left, 1),
        dead_letters=sum(summary.by_cause.values()),
        dead_letters_by_cause=summary.by_cause,
        held_keys=summary.keys,
        oldest_dead_letter_age_seconds=oldest and round(time.time() - oldest, 1),
        pending=paused_by(slot_state),
        faults=[ShownFault(f.reason, str(f)) for f in drift.faults(settings, slot_state, catalog)],
        halt=slot_state.halt,
    )
    if slot and not slot.invalid:
        status.confirmed_lsn = format_lsn(slot.confirmed_lsn)
        status.lag_bytes, status.retained_bytes = catalog.lag_bytes, catalog.retained_bytes
        status.safe_bytes = slot.safe_wal_size
    return status
