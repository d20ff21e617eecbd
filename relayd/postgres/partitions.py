"""Finding rows that entered an outbox without reaching the stream.

There are three ways: attaching a table that has rows, loading a partition while it is unlogged, and writing to one
that DETACH CONCURRENTLY has begun to detach. Each changes or removes the partition's `Leaf`. The relay confirms
nothing while the leaves differ from the slot state, so the slot is still before the change when it is reviewed here.
A changed leaf is accepted if any of these holds:

- It was created as a partition, and has not been rewritten.
- It was only rewritten, by something that cannot add rows: VACUUM FULL, CLUSTER, TRUNCATE or pg_repack.
- It is empty.
- The slot has an insert for each of its rows; for a detached one, each of its recent rows.

Any other is recorded as doubted, which halts the relay until an operator decides.

A row is recent if its transaction id is at or after the `horizon`: all earlier ones had ended before the change.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import itemgetter

import msgspec
import psycopg
from msgspec.structs import replace

from relayd.postgres.catalog import Catalog, Leaf, Table
from relayd.postgres.connection import Connection
from relayd.postgres.digests import Digests
from relayd.postgres.rows import Ordered, lock, pages, read_snapshot, unique_columns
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

# pg_repack copies the rows before the transaction that swaps the files. ALTER TABLE does both in one, and a VACUUM FULL
# after it moves relfrozenxid past them.
_ROWS_FROM_REPACK = """
SELECT FROM pg_extension, pg_index, pg_class c, (SELECT xmin AS oldest {rows} ORDER BY age(xmin) DESC LIMIT 1) copied
WHERE extname = 'pg_repack' AND c.oid = {oid} AND indrelid = c.oid AND indisunique AND age(oldest) <= age(relfrozenxid)
AND oldest <> ALL (SELECT xmin FROM pg_class WHERE oid IN (c.oid, indexrelid))
"""

# A table that has rows and may have been detached concurrently, which leaves its bounds behind as a CHECK constraint
# unless they are a hash. Gives its name, and whether it has a writer now.
_DETACHED = """
SELECT format('%%s.%%I', relnamespace::regnamespace, relname),
       EXISTS (SELECT FROM pg_locks WHERE relation = c.oid AND mode = 'RowExclusiveLock')
FROM pg_class c WHERE oid = %(oid)s::oid AND pg_relation_size(oid) > 0 AND (%(pending)s
    OR EXISTS (SELECT FROM pg_partitioned_table WHERE partrelid = ANY (%(path)s::oid[]) AND partstrat = 'h')
    OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND contype = 'c'
               AND conname NOT IN (SELECT conname FROM pg_constraint WHERE conrelid = %(root)s::oid)))
"""

# A transaction that is still running has written none of the rows that can be seen.
_HORIZON = """
SELECT least(%s, min(xid)) FROM unnest(%s::bigint[]) xid WHERE pg_xact_status(xid::text::xid8) <> 'in progress'
"""


def _recent(horizon: int) -> str:
    """A condition on `xmin`, which has only the low 32 bits of the transaction id."""
    newest = "(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint)"
    return f"(xmin::text::bigint - {horizon}) & 4294967295 <= {newest} - {horizon}"


def changed(outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    known = outbox.leaves
    return {
        oid: leaf
        for oid, leaf in table.leaves.items()
        if oid not in known or replace(known[oid], doubted=False) != leaf
    }


def removed(outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    """A leaf that is detached concurrently is listed when that begins, and again when it has ended."""
    return {
        oid: leaf
        for oid, leaf in outbox.leaves.items()
        if not (oid in table.leaves or leaf.detached or (leaf.detaching_since and oid in table.descendants))
    }


def doubted(outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    """The doubted leaves that are still attached. On another cluster, they are matched by name."""
    recorded = {oid: leaf.name for oid, leaf in outbox.leaves.items() if leaf.doubted}
    if table.oid == outbox.table_oid:
        return {oid: table.leaves[oid] for oid in recorded.keys() & table.leaves.keys()}
    return {oid: leaf for oid, leaf in table.leaves.items() if leaf.name in recorded.values()}


def detached(outbox: OutboxState, table: Table) -> dict[int, Leaf]:
    """The leaves that were doubted as they were detached, and are not back."""
    return {oid: leaf for oid, leaf in outbox.leaves.items() if leaf.detached and oid not in table.leaves}


def to_review(slot_state: SlotState | None, catalog: Catalog) -> list[tuple[OutboxState, Table]]:
    return [
        (outbox, table)
        for outbox in (slot_state.outboxes if slot_state else ())
        if (table := catalog.tables.get(outbox.name)) and table.oid == outbox.table_oid
        if changed(outbox, table) or removed(outbox, table)
    ]


def suspects(conn: Connection, outbox: OutboxState, table: Table, horizon: int) -> dict[int, Leaf]:
    """The changed leaves whose rows must be checked against the slot. This writes nothing."""
    reviewed = {step for leaf in outbox.leaves.values() for step in leaf.attachment.split()}

    def created_as_partition(step: str) -> bool:
        return conn.execute(_CREATED_AS_PARTITION, [step, step.partition(":")[0]]).fetchone() == (True,)

    def is_clear(oid: int, leaf: Leaf, before: Leaf | None) -> bool:
        if before is None:
            steps = set(leaf.attachment.split()) - reviewed
            return leaf.filenode == oid and all(map(created_as_partition, steps))
        same_place = before.attachment == leaf.attachment and not before.doubted
        return same_place and not _rewritten_by_alter_table(conn, table, oid, before, horizon)

    return {
        oid: leaf
        for oid, leaf in changed(outbox, table).items()
        # Checking the size needs no privileges, and counts uncommitted rows too.
        if not is_clear(oid, leaf, outbox.leaves.get(oid))
        and conn.one("SELECT pg_relation_size(%s::oid)", [oid])[0]
    }


def _rewritten_by_alter_table(conn: Connection, table: Table, oid: int, before: Leaf, horizon: int) -> bool:
    """SET LOGGED is such a rewrite, and afterwards looks like any other, such as a column type change."""
    leaf = table.leaves[oid]
    if leaf.filenode == before.filenode:
        return False
    if leaf.toast:  # VACUUM FULL, CLUSTER and TRUNCATE keep the TOAST table
        return leaf.toast != before.toast and not conn.execute(_TOAST_FROM_REPACK, [leaf.toast]).rowcount
    # They also keep each row's transaction id. ALTER TABLE gives every row its own.
    with suppress(psycopg.errors.InsufficientPrivilege):
        rows = f"FROM {table.name} WHERE {_in_leaf(conn, oid)}"
        proofs = (
            f"SELECT {rows} AND NOT {_recent(horizon)} LIMIT 1",
            _ROWS_FROM_REPACK.format(oid=oid, rows=rows),
        )
        return not any(conn.execute(proof.encode()).rowcount for proof in proofs)
    return True


def _in_leaf(conn: Connection, oid: int) -> str:
    """Selects a leaf's rows through the root, as the role may lack rights on the leaf. The bounds prune the rest."""
    (bounds,) = conn.one("SELECT pg_get_partition_constraintdef(%s::oid)", [oid])
    return f"tableoid = {oid} AND {bounds or 'true'}"


def _not_in_slot(
    settings: Settings,
    conn: Connection,
    slot_state: SlotState,
    name: str,
    table: Table,
    rows: Mapping[int, str],
) -> set[int]:
    """The leaves that have a row for which the slot has no insert. `rows` has a query for each."""
    with suppress(psycopg.ProgrammingError), read_snapshot(settings.postgres) as reader:
        lock(reader, table)
        mapped = settings.routers()[name].plan(table.columns).needs  # the others may be updated
        identity = unique_columns(reader, table, settings.outboxes[name])
        indexes = [at for at, column in enumerate(table.columns) if column.name in identity]
        identify = itemgetter(*(indexes or mapped or range(len(table.columns))))
        until_lsn = past_every_commit(conn, slot_state.slot)
        with unconfirmed_rows(settings, slot_state, {name: table}, until_lsn, moved_too=True) as inserts:
            streamed = Digests(hash(identify(row)) for _, row in inserts)
        found = set()
        for oid, query in rows.items():
            limited = pages(reader, f"{query} LIMIT {streamed.count + 1}")
            if sum(not streamed.take(hash(identify(row))) for page in limited for row in page):
                found.add(oid)
        return found
    return set(rows)  # they cannot be read


def _emptied_before_attaching(conn: Connection, outbox: OutboxState, table: Table) -> set[int]:
    """A Postgres 14 walsender that has met a write to a table goes on leaving it out after it is attached."""
    return {
        oid
        for oid, leaf in changed(outbox, table).items()
        if conn.info.server_version < 150000
        if oid not in outbox.leaves or outbox.leaves[oid].attachment != leaf.attachment
        if leaf.filenode != oid or conn.scalar("SELECT pg_stat_get_tuples_deleted(%s::oid)", [oid])
    }


def _written_while_detaching(
    conn: Connection, table: Table, oid: int, leaf: Leaf, horizon: int, not_in_slot: Callable[..., set[int]]
) -> str | None:
    """The leaf's name, if it may have been."""
    pending = oid in table.descendants
    path = [table.oid, *(int(step.partition(":")[0]) for step in leaf.attachment.split())]
    find = partial(conn.execute, _DETACHED, {"oid": oid, "root": table.oid, "path": path, "pending": pending})
    for name, has_writer in find().fetchall():
        if pending:
            return name if has_writer else None
        recent = Ordered(table._replace(name=name), None).select(
            where=[_recent(leaf.detaching_since or horizon)]
        )
        if not_in_slot({oid: recent}) and find().rowcount:  # it is often dropped at once
            return str(name)
    return None


def review(
    conn: Connection,
    settings: Settings,
    slot_state: SlotState,
    catalog: Catalog,
    running: Mapping[str, list[int]],
) -> None:
    """Store each changed leaf as accepted or doubted. Only the leader may call this.

    `running` has each outbox's `Table.running_xids` from before the change, if this relay saw that.
    """
    for outbox, table in to_review(slot_state, catalog):
        xids = running.get(outbox.name) or [slot_state.delivered_xid]
        horizon = conn.scalar(_HORIZON, [xids[0], xids[1:]])
        not_in_slot = partial(_not_in_slot, settings, conn, slot_state, outbox.name, table)
        rows = {
            oid: Ordered(table, None).select(where=[_in_leaf(conn, oid)])
            for oid in suspects(conn, outbox, table, horizon)
        }
        unclear = not_in_slot(rows) if rows else set()
        unclear |= _emptied_before_attaching(conn, outbox, table)
        leaves = {oid: replace(leaf, doubted=oid in unclear) for oid, leaf in changed(outbox, table).items()}
        gone = removed(outbox, table)
        for oid, leaf in gone.items():
            if leaf.doubted:  # the operator has given its rows up
                continue
            if name := _written_while_detaching(conn, table, oid, leaf, horizon, not_in_slot):
                leaves[oid] = replace(leaf, name=name, doubted=True, detached=True)
            elif oid in table.descendants:
                leaves[oid] = replace(leaf, detaching_since=max(min(xids), 1))
        save(conn, slot_state.slot, outbox.name, leaves, gone)


def save(
    conn: Connection, slot: str, outbox: str, leaves: Mapping[int, Leaf], gone: Iterable[int] = ()
) -> None:
    conn.execute(
        "UPDATE relayd.outboxes SET leaves = (leaves - %s::text[]) || %s::jsonb WHERE slot = %s AND name = %s",
        [list(map(str, gone)), msgspec.json.encode(leaves).decode(), slot, outbox],
    )
