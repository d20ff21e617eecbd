"""Finding rows that entered an outbox without passing through the WAL.

There are two ways: attaching a table that has rows, and loading a partition while it is unlogged. Each changes the
partition's `Leaf`. The relay confirms nothing while a leaf differs from the slot state, so the slot is still
before the change when it is reviewed here. A changed leaf is accepted if any of these holds:

- It was created as a partition, and has not been rewritten.
- It was only rewritten, by something that cannot add rows: VACUUM FULL, CLUSTER, TRUNCATE or pg_repack.
- It is empty.
- The slot has an insert for each of its rows.

Any other is recorded as doubted, which halts the relay until an operator decides.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import itemgetter

import msgspec
import psycopg
from msgspec.structs import replace

from relayd.postgres.catalog import Catalog, Leaf, Table
from relayd.postgres.connection import Connection
from relayd.postgres.digests import Digests
from relayd.postgres.rows import Ordered, identity_columns, lock, pages, read_snapshot
from relayd.postgres.schema import OutboxState, SlotState
from relayd.postgres.slot_peek import past_every_commit, unconfirmed_rows
from relayd.settings.model import Settings

# Whether a table has been a partition since it was created. Attaching or detaching rewrites the pg_attribute row of
# every column but the system's, so an inherited column must still be from the same command as `ctid`.
# A change that was rolled back leaves its own command's number in `cmin`. Two things reveal that: `xmax`, until the
# row is frozen, and a column from the same command as the row in pg_inherits, which only attaching produces.
_CREATED_AS_PARTITION = """
SELECT (system && untouched AND i.xmin::text || ':' || i.cmin::text <> ALL (inherited)) IS TRUE
FROM pg_inherits i, LATERAL (
    SELECT array_agg(command) FILTER (WHERE attnum = -1 AND xmax = 0) AS system,
           array_agg(command) FILTER (WHERE attinhcount > 0 AND xmax = 0) AS untouched,
           array_agg(command) FILTER (WHERE attinhcount > 0) AS inherited
    FROM pg_attribute a, concat(a.xmin, ':', a.cmin) AS command WHERE attrelid = inhrelid
) commands WHERE inhrelid || ':' || i.xmin = %s AND inhrelid = %s::oid
"""

# ALTER TABLE creates a TOAST table and gives it to its owner in one transaction. pg_repack takes two.
_TOAST_FROM_REPACK = """
SELECT FROM pg_depend d JOIN pg_attribute a ON attrelid = objid AND attnum = 1
WHERE classid = 'pg_class'::regclass AND objid = %s::oid AND deptype = 'i' AND NOT d.xmin = a.xmin
"""


def changed(outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    known = outbox.leaves
    return {
        oid: leaf
        for oid, leaf in table.leaves.items()
        if oid not in known or replace(known[oid], doubted=False) != leaf
    }


def doubted(outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    """The doubted leaves that are still attached. On another cluster, they are matched by name."""
    recorded = {oid: leaf.name for oid, leaf in outbox.leaves.items() if leaf.doubted}
    if table.oid == outbox.table_oid:
        return {oid: table.leaves[oid] for oid in recorded.keys() & table.leaves.keys()}
    return {oid: leaf for oid, leaf in table.leaves.items() if leaf.name in recorded.values()}


def to_review(slot_state: SlotState | None, catalog: Catalog) -> list[tuple[OutboxState, Table]]:
    return [
        (outbox, table)
        for outbox in (slot_state.outboxes if slot_state else ())
        if (table := catalog.tables.get(outbox.name)) and table.oid == outbox.table_oid
        if changed(outbox, table)
    ]


def suspects(conn: Connection, outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    """The changed leaves whose rows must be checked against the slot. This writes nothing."""
    reviewed = {step for leaf in outbox.leaves.values() for step in leaf.attachment.split()}

    def created_as_partition(step: str) -> bool:
        return conn.execute(_CREATED_AS_PARTITION, [step, step.partition(":")[0]]).fetchone() == (True,)

    def is_clear(oid: int, leaf: Leaf, before: Leaf | None) -> bool:
        if before is None:
            steps = set(leaf.attachment.split()) - reviewed
            return leaf.filenode == oid and all(map(created_as_partition, steps))
        same_place = before.attachment == leaf.attachment and not before.doubted
        return same_place and not _rewritten_by_alter_table(conn, table, oid, before, leaf)

    return {
        oid: leaf
        for oid, leaf in changed(outbox, table).items()
        # Checking the size needs no privileges, and counts uncommitted rows too.
        if not is_clear(oid, leaf, outbox.leaves.get(oid))
        and conn.one("SELECT pg_relation_size(%s::oid)", [oid])[0]
    }


def _rewritten_by_alter_table(conn: Connection, table: Table, oid: int, before: Leaf, leaf: Leaf) -> bool:
    """SET LOGGED is such a rewrite, and afterwards looks like any other, such as a column type change."""
    if leaf.filenode == before.filenode:
        return False
    if leaf.toast:  # VACUUM FULL, CLUSTER and TRUNCATE keep the TOAST table
        return leaf.toast != before.toast and not conn.execute(_TOAST_FROM_REPACK, [leaf.toast]).rowcount
    # Only ALTER TABLE gives the rows its own transaction id.
    with suppress(psycopg.errors.InsufficientPrivilege):
        rewriter = f"(SELECT xmin FROM pg_class WHERE oid = {oid})"
        query = f"SELECT EXISTS (SELECT FROM {table.name} WHERE {_in_leaf(conn, oid)} AND xmin = {rewriter})"
        return bool(conn.one(query.encode())[0])
    return True


def _in_leaf(conn: Connection, oid: int) -> str:
    """Selects a leaf's rows through the root, as the role may lack rights on the leaf. The bounds prune the rest."""
    (bounds,) = conn.one("SELECT pg_get_partition_constraintdef(%s::oid)", [oid])
    return f"tableoid = {oid} AND {bounds or 'true'}"


def _not_in_slot(
    conn: Connection, settings: Settings, slot_state: SlotState, name: str, table: Table, oids: Iterable[int]
) -> set[int]:
    """The leaves that have a row for which the slot has no insert."""
    with read_snapshot(settings.postgres) as reader:
        lock(reader, table)
        identity = identity_columns(reader, table, settings.outboxes[name])
        identify = itemgetter(*(at for at, column in enumerate(table.columns) if column.name in identity))
        until_lsn = past_every_commit(conn, slot_state.slot)
        with unconfirmed_rows(settings, slot_state, {name: table}, until_lsn, moved_too=True) as inserts:
            streamed = Digests(hash(identify(row)) for _, row in inserts)
        found = set()
        for oid in oids:
            query = f"{Ordered(table, None).select(where=[_in_leaf(reader, oid)])} LIMIT {streamed.count + 1}"
            if sum(not streamed.take(hash(identify(row))) for page in pages(reader, query) for row in page):
                found.add(oid)
        return found


def review(conn: Connection, settings: Settings, slot_state: SlotState, catalog: Catalog) -> None:
    """Store each changed leaf as accepted or doubted. Only the leader may call this."""
    for outbox, table in to_review(slot_state, catalog):
        unclear = set(suspects(conn, outbox, table))
        with suppress(psycopg.errors.InsufficientPrivilege):
            unclear = unclear and _not_in_slot(conn, settings, slot_state, outbox.name, table, unclear)
        leaves = {oid: replace(leaf, doubted=oid in unclear) for oid, leaf in changed(outbox, table).items()}
        save(conn, slot_state.slot, outbox.name, leaves, outbox.leaves.keys() - table.leaves.keys())


def save(
    conn: Connection, slot: str, outbox: str, leaves: Mapping[int, Leaf], gone: Iterable[int] = ()
) -> None:
    conn.execute(
        "UPDATE relayd.outboxes SET leaves = (leaves - %s::text[]) || %s::jsonb WHERE slot = %s AND name = %s",
        [list(map(str, gone)), msgspec.json.encode(leaves).decode(), slot, outbox],
    )
