"""Which mapping was in use when, and how far delivery has got, so that repair can tell what a row became.

Both are measured in transaction ids, since every row has one.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from relayd.mapping.router import Router
from relayd.postgres.connection import Connection
from relayd.settings.outboxes import OutboxSettings

NEXT_XID = "pg_snapshot_xmax(pg_current_snapshot())::text::bigint"
_CONTENT = {"value", "null_value", "headers", "headers_from", "exclude_headers", "cloudevents", "timestamp"}


def mapping_of(outbox: OutboxSettings, *, with_checks: bool = False) -> str:
    """The settings that shape an outbox's records, as JSON. Unset ones are left out: null is not the default.

    `with_checks` adds those that can make an event wait, but do not change its record.
    """
    left_out = {"table", "order_by", "existing_rows", "new_rows", "retention"}
    mapping = outbox.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=left_out)
    if not with_checks:
        mapping = {name: value for name, value in mapping.items() if name not in ("renamed_columns", "due")}
        for route in mapping.get("routes", ()):
            route.pop("schema", None)
    return json.dumps(mapping)


def fingerprint(outboxes: Mapping[str, OutboxSettings]) -> str:
    """When it changes, each dead letter's topics, key and cause have to be worked out again."""
    mappings = [(name, mapping_of(outbox, with_checks=True)) for name, outbox in outboxes.items()]
    return hashlib.sha256(json.dumps(mappings).encode()).hexdigest()


def router_of(name: str, mapping: str) -> Router:
    return OutboxSettings.model_validate_json(mapping).router(name)


class RouteVersion(NamedTuple):
    outbox: str
    mapping: str
    until_xid: int | None


def route_versions(conn: Connection, slot: str) -> list[RouteVersion]:
    query = "SELECT outbox, mapping, until_xid FROM relayd.route_versions WHERE slot = %s ORDER BY id"
    return list(map(RouteVersion._make, conn.execute(query, [slot])))


def _current(conn: Connection, slot: str) -> dict[str, str]:
    return {v.outbox: v.mapping for v in route_versions(conn, slot) if v.until_xid is None}


def _destinations(mapping: str) -> object:
    """The part of a mapping that decides each event's topics, key and partition."""

    def without_shape(settings: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in settings.items() if name not in _CONTENT}

    outbox = json.loads(mapping)
    return without_shape(outbox | {"routes": list(map(without_shape, outbox.get("routes", ())))})


def destinations_differ(conn: Connection, slot: str, outboxes: Mapping[str, OutboxSettings]) -> bool:
    """Whether these outboxes could send an event elsewhere than the last stored mappings do."""
    return any(
        _destinations(mapping) != _destinations(mapping_of(outboxes[name]))
        for name, mapping in _current(conn, slot).items()
        if name in outboxes
    )


def note_routes(conn: Connection, slot: str, outboxes: Mapping[str, OutboxSettings]) -> None:
    """Store the current mappings. Call once the earlier ones route no more events."""
    current = _current(conn, slot)
    for name, outbox in outboxes.items():
        if current.get(name) != (mapping := mapping_of(outbox)):
            conn.execute(
                f"""WITH ended AS (UPDATE relayd.route_versions SET until_xid = {NEXT_XID}
                                   WHERE slot = %(slot)s AND outbox = %(name)s AND until_xid IS NULL)
                    INSERT INTO relayd.route_versions (slot, outbox, mapping)
                    SELECT slot, name, %(mapping)s FROM relayd.outboxes WHERE slot = %(slot)s AND name = %(name)s""",
                {"slot": slot, "name": name, "mapping": mapping},
            )


class Horizon(NamedTuple):
    """Every transaction before `xid` had ended by `lsn`."""

    xid: int
    lsn: int


def horizon(conn: Connection) -> Horizon:
    xid = conn.scalar("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint")
    return Horizon(xid, int(conn.scalar("SELECT pg_current_wal_insert_lsn() - '0/0'")))


def note_delivered(conn: Connection, slot: str, epoch: int, xid: int) -> None:
    conn.execute(
        "UPDATE relayd.slots SET delivered_xid = %s, revision = revision + 1 WHERE slot = %s AND epoch = %s",
        [xid, slot, epoch],
    )


def note_publication_gaps(conn: Connection, slot: str, outboxes: list[str]) -> None:
    """Store that these outboxes' rows bypass the stream, since the catalog may not show it later."""
    query = "UPDATE relayd.outboxes SET membership = NULL WHERE name = ANY (%s) AND slot = %s"
    conn.execute(query, [outboxes, slot])


def renumber(conn: Connection, slot: str) -> None:
    """Reset the stored transaction ids, which mean nothing on another cluster."""
    conn.execute(
        f"UPDATE relayd.route_versions SET until_xid = {NEXT_XID} WHERE slot = %s AND until_xid IS NOT NULL",
        [slot],
    )
    conn.execute("UPDATE relayd.slots SET delivered_xid = 0 WHERE slot = %s", [slot])
