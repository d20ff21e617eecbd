"""The `relayd` schema: what relayd remembers, by slot. The files in migrations/, in order, make its tables."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from relayd.core.checkpoint import Checkpoint
from relayd.errors import COPY_ADVICE, NeedsOperator, Reason
from relayd.postgres.catalog import Leaf
from relayd.postgres.connection import Connection
from relayd.postgres.rows import quoted

VERSION = 2


class OutboxState(msgspec.Struct, frozen=True):
    name: str
    source: str
    table_oid: int | None
    membership: int | None
    partitions: list[int]  # OIDs of the table's partitions
    backfill: bool
    start_lsn: str
    joined_at: str
    skipped_by: list[str]
    leaves: dict[int, Leaf] = {}


class Halt(msgspec.Struct, frozen=True):
    reason: str
    message: str
    since: datetime


class Repartition(msgspec.Struct, frozen=True):
    """A request to send nothing to a topic for now. It expires unless the command keeps extending it."""

    id: str
    topic: str
    until: datetime
    drained: bool = False  # the relay has stopped sending, and Kafka has all that it sent


class SlotState(msgspec.Struct, frozen=True, kw_only=True):
    """The fields with defaults are those that an older format lacks."""

    format: int
    read_at: datetime  # by the server's clock
    slot: str
    relay_id: str
    generation: str
    system_id: str
    ready: bool
    publication: str
    publication_oid: int
    publication_xmin: str
    publication_owner: int
    made_publication: bool
    delivery: str
    epoch: int
    gap: str | None
    halt: Halt | None
    checkpoint: Checkpoint | None = msgspec.field(name="mark")
    last_letter: int
    revision: int  # rises with each write by a leader
    delivered_xid: int
    routes: str
    resend: int | None  # the open request, which the stream waits for
    outboxes: list[OutboxState]
    cursor_id: str | None = None
    cursor_topic_id: str | None = None
    cursor_epoch: int = 0
    created_lsn: str | None = None
    route_changes: int = 0
    repartition: Repartition | None = None

    @property
    def has_checkpoint(self) -> bool:
        """Whether Kafka must have a checkpoint. In format 1, only exactly-once wrote one, with no epoch."""
        return self.cursor_epoch > 0 or self.delivery == "exactly_once"

    @property
    def outbox_names(self) -> set[str]:
        return {outbox.name for outbox in self.outboxes}

    @property
    def backfilling(self) -> list[OutboxState]:
        return [outbox for outbox in self.outboxes if outbox.backfill]

    @property
    def outboxes_by_oid(self) -> dict[int, OutboxState]:
        """By each table and partition that their rows can come from."""
        return {oid: o for o in self.outboxes if o.table_oid for oid in (o.table_oid, *o.partitions)}

    @property
    def outboxes_by_prefix(self) -> dict[bytes, str]:
        """The names of those that are of logical messages."""
        return {outbox.source.encode(): outbox.name for outbox in self.outboxes if not outbox.table_oid}

    @property
    def open_gap(self) -> NeedsOperator | None:
        """The column holds a kind, a colon and a message."""
        kind, _, message = (self.gap or "").partition(": ")
        if kind == "forked":
            return NeedsOperator(Reason.FORKED, message, COPY_ADVICE)
        return NeedsOperator(Reason.GAP, message) if kind else None

    @property
    def open_repartition(self) -> Repartition | None:
        return self.repartition if self.repartition and self.repartition.until > self.read_at else None


class SchemaState(NamedTuple):
    has_schema: bool
    version: int  # 0 if it has no tables


def lock_schema(conn: Connection) -> None:
    """Lock until the transaction ends. Other slots share the schema, and may be creating or dropping it."""
    conn.execute("SELECT pg_advisory_xact_lock(x'72656c617964'::bigint)")


def schema_state(conn: Connection) -> SchemaState:
    has_schema, has_tables = conn.one(
        "SELECT to_regnamespace('relayd') IS NOT NULL, EXISTS (SELECT FROM pg_class "
        "WHERE relnamespace = to_regnamespace('relayd') AND relname = 'format')"
    )
    version = conn.scalar("SELECT max(version) FROM relayd.format") if has_tables else 0
    if version > VERSION:
        raise NeedsOperator(
            Reason.SCHEMA_VERSION,
            f"Schema relayd has format {version}, and this relayd reads up to format {VERSION}. Upgrade relayd.",
        )
    return SchemaState(has_schema, version)


def read_slot_state(conn: Connection, slot: str) -> SlotState | None:
    if not schema_state(conn).version:
        return None
    row = conn.execute(
        """SELECT to_jsonb(s) || jsonb_build_object(
                  'format', (SELECT max(version) FROM relayd.format), 'read_at', now(),
                  'resend', (SELECT id FROM relayd.resends r WHERE r.slot = s.slot AND outcome IS NULL), 'outboxes',
                  (SELECT coalesce(jsonb_agg(o ORDER BY name), '[]') FROM relayd.outboxes o WHERE o.slot = s.slot))
           FROM relayd.slots s WHERE slot = %s""",
        [slot],
    ).fetchone()
    return msgspec.convert(row[0], SlotState, strict=False) if row else None


def require_set_up(conn: Connection, slot: str) -> SlotState:
    if (slot_state := read_slot_state(conn, slot)) is None:
        raise NeedsOperator(
            Reason.NOT_SET_UP,
            f"Database {conn.info.dbname} has no state for slot {slot}. Check postgres.dsn and postgres.slot, "
            "or run `relayd setup`.",
        )
    return slot_state


def insert(conn: Connection, table: str, values: Mapping[str, Any]) -> None:
    columns, placeholders = ", ".join(map(quoted, values)), ", ".join(["%s"] * len(values))
    conn.execute(f"INSERT INTO relayd.{table} ({columns}) VALUES ({placeholders})", list(values.values()))


def update_slot(conn: Connection, slot: str, **values: Any) -> None:
    conn.execute(f"UPDATE relayd.slots SET {_assignments(values)} WHERE slot = %s", [*values.values(), slot])


def update_outbox(conn: Connection, slot: str, name: str, **values: Any) -> None:
    query = f"UPDATE relayd.outboxes SET {_assignments(values)} WHERE slot = %s AND name = %s"
    conn.execute(query, [*values.values(), slot, name])


def open_gap(
    conn: Connection, slot: str, kind: Literal["forked", "recovering", "teardown"], message: str
) -> None:
    """From now on no relay streams, until `relayd recover` has run."""
    update_slot(conn, slot, gap=f"{kind}: {message}")


def note_halt(conn: Connection, slot: str, fault: NeedsOperator | None) -> None:
    if fault is None:
        update_slot(conn, slot, halt=None)
        return
    conn.execute(
        """UPDATE relayd.slots SET halt = jsonb_build_object(
               'reason', %(reason)s::text, 'message', %(message)s::text,
               'since', CASE halt ->> 'reason' WHEN %(reason)s::text THEN halt -> 'since' ELSE to_jsonb(now()) END
           ) WHERE slot = %(slot)s""",
        {"reason": fault.reason, "message": str(fault), "slot": slot},
    )


def _assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{quoted(name)} = %s" for name in values)


def newest_letter(conn: Connection, slot: str) -> int:
    """The id of the newest dead letter ever written, even if its Kafka transaction has not committed."""
    query = """SELECT greatest(last_letter, (SELECT max(id) FROM relayd.dead_letters WHERE slot = s.slot))
               FROM relayd.slots s WHERE slot = %s"""
    return int(conn.scalar(query, [slot]))
