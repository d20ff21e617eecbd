"""Drift checks: whether streaming could miss events, given the config, the slot state and the catalog.

They run before set-up, twice a second while streaming, and in `relayd check`. They compare OIDs, not names,
because Postgres reports nothing when a table stops being published.
"""

import re
import shlex
from collections.abc import Iterator

from relayd.errors import COPY_ADVICE, RECOVER_ADVICE, ConfigError, NeedsOperator, Reason
from relayd.mapping import type_oids
from relayd.mapping.row import Column
from relayd.postgres import partitions
from relayd.postgres.catalog import Catalog, Table
from relayd.postgres.connection import stream_name
from relayd.postgres.schema import OutboxState, SlotState
from relayd.settings.model import Settings

# Guesses from a column's name at whether applications update it. A name for a state outweighs the others.
_NAMES_A_STATE = re.compile(
    "status|state|stage|phase|done|process|publish|sent|deliver|dispatch|complet|attempt|retr|updat|modif|archiv|delet"
)
_NAMES_A_CREATION = re.compile(
    "creat|insert|occur|added|emitted|produced|raised|recorded|logged|enqueued|written|^(event_?)?(ts|at|day|date|time.*)$"
)
_NAMES_AN_IDENTITY = re.compile(
    "(id|key|name|type|topic|tenant|region|shard|bucket|seq|sequence|day|date|week|month|year)$"
)


def require_no_drift(settings: Settings, slot_state: SlotState | None, catalog: Catalog) -> None:
    for fault in faults(settings, slot_state, catalog):
        raise fault


def faults(settings: Settings, slot_state: SlotState | None, catalog: Catalog) -> Iterator[NeedsOperator]:
    yield from server_faults(settings, catalog)
    if slot_state is not None and slot_state.ready:
        yield from gaps(settings, slot_state, catalog)
    for name, table in catalog.tables.items():
        yield from table_faults(settings, name, table)
    for outbox in slot_state.outboxes if slot_state else ():
        if outbox.table_oid and outbox.membership is None:
            yield NeedsOperator(
                Reason.TABLE_CHANGED,
                f"For a time, rows written to {outbox.source} could not reach the stream: another table had its "
                f"name, or it had an unlogged partition or an inheriting table.",
                RECOVER_ADVICE,
            )
    if slot_state:  # last: callers take the first fault, and `verify` and a one-shot relay ignore this one
        yield from unstreamed_rows(slot_state, catalog)


def unstreamed_rows(slot_state: SlotState, catalog: Catalog) -> Iterator[NeedsOperator]:
    for outbox in slot_state.outboxes:
        table = catalog.tables.get(outbox.name)
        if table and (names := sorted(leaf.name for leaf in partitions.doubted(outbox, table).values())):
            yield NeedsOperator(
                Reason.UNSTREAMED_ROWS,
                f"{', '.join(names)} may hold rows of outbox {outbox.name} that never passed through the WAL: it was "
                "attached with rows in it, or rewritten by ALTER TABLE, as SET LOGGED does. `relayd recover` "
                f"sends those that Kafka lacks. If none is missing or wanted, run `{trust_command(names)}`.",
            )
        if table and (names := sorted(leaf.name for leaf in partitions.detached(outbox, table).values())):
            yield NeedsOperator(
                Reason.UNSTREAMED_ROWS,
                f"{', '.join(names)} may have been written to during DETACH CONCURRENTLY, and Postgres leaves such "
                "rows out of the stream. To send them, attach it again and run `relayd recover`. If it had no "
                f"writers, run `{trust_command(names)}`; with SELECT on partitions, relayd can tell that next time.",
            )


def trust_command(names: list[str]) -> str:
    return "relayd setup " + " ".join(f"--trust-partition {shlex.quote(name)}" for name in names)


def other_cluster(slot_state: SlotState, system_id: str | None) -> NeedsOperator | None:
    if system_id in (None, slot_state.system_id):
        return None
    return NeedsOperator(
        Reason.DIFFERENT_CLUSTER,
        f"Slot {slot_state.slot} was set up on the cluster with system id {slot_state.system_id}, and this is "
        f"{system_id}: the database was restored, copied or upgraded.",
        COPY_ADVICE,
    )


def with_publication_gap(slot_state: SlotState, catalog: Catalog) -> list[str]:
    """The outboxes whose rows bypass the stream now, for a cause that may later leave no trace."""
    return [
        outbox.name
        for outbox in slot_state.outboxes
        if (table := catalog.tables.get(outbox.name))
        and outbox.membership is not None
        and (table.oid != outbox.table_oid or table.unlogged or (table.kind == "r" and table.descendants))
    ]


def server_faults(settings: Settings, catalog: Catalog) -> Iterator[NeedsOperator]:
    server, slot, name = catalog.server, catalog.slot, settings.postgres.slot
    if server.wal_level != "logical":
        yield NeedsOperator(
            Reason.WAL_LEVEL,
            f"Postgres has wal_level = {server.wal_level}, and relayd needs logical. "
            "Run `ALTER SYSTEM SET wal_level = logical;` and restart Postgres.",
        )
    standbys = re.findall(r'"((?:[^"]|"")*)"|(\*)', server.synchronous_standby_names.lower())
    if {"*", stream_name(name)} & {quoted or star for quoted, star in standbys}:
        yield NeedsOperator(
            Reason.SYNCHRONOUS_STANDBY,
            f"synchronous_standby_names is {server.synchronous_standby_names!r}, which matches relayd: commits "
            "would wait for Kafka, and relayd would count in place of a real replica. List the real standbys "
            "by name: `ALTER SYSTEM SET synchronous_standby_names = 'name'; SELECT pg_reload_conf();`",
        )
    if slot and (slot.plugin != "pgoutput" or not slot.here or slot.two_phase):
        found = "decodes two-phase commits" if slot.two_phase else f"has plugin {slot.plugin}"
        fix = "Set postgres.slot to another name."
        if slot.plugin and not slot.here:
            found = "belongs to another database"
            fix += (
                " If this database is a copy of that one, first run `relayd teardown --force` here, which leaves the "
                "original alone, and give this relay other topics."
            )
        yield NeedsOperator(
            Reason.SLOT_UNUSABLE,
            f"Slot {name} {found}. relayd needs a plain pgoutput slot of this database. {fix}",
        )


def gaps(settings: Settings, slot_state: SlotState, catalog: Catalog) -> Iterator[NeedsOperator]:
    """Signs that events may have been missed since set-up."""
    slot, publication = catalog.slot, catalog.publication
    if slot_state.open_gap:
        yield slot_state.open_gap
    if fault := other_cluster(slot_state, catalog.server.system_id):
        yield fault
        return
    if slot is None or slot.invalid:
        found = f"was invalidated ({slot.invalid})" if slot else "existed, and is now missing"
        fix = RECOVER_ADVICE if slot else COPY_ADVICE
        yield NeedsOperator(
            Reason.SLOT_LOST,
            f"Slot {slot_state.slot} {found}. A new slot would skip the events since then.",
            fix,
        )
    if slot_state.publication != settings.postgres.publication:
        yield NeedsOperator(
            Reason.PUBLICATION_CHANGED,
            f"postgres.publication is {settings.postgres.publication!r}, but slot {slot_state.slot} was set up with "
            f"{slot_state.publication!r}, and its backlog can be read only through that. Set it back.",
        )
        return
    if publication is None or publication.oid != slot_state.publication_oid:
        found = "was dropped and made again" if publication else "was dropped or renamed"
        yield NeedsOperator(
            Reason.PUBLICATION_CHANGED,
            f"Publication {slot_state.publication} {found}, so Postgres leaves events out of the stream.",
            RECOVER_ADVICE,
        )
        return
    # A change of owner also changes the row's xmin, but loses no events.
    altered = (
        publication.xmin != slot_state.publication_xmin and publication.owner == slot_state.publication_owner
    )
    if altered or not publication.inserts:
        yield NeedsOperator(
            Reason.PUBLICATION_CHANGED,
            f"The options of publication {slot_state.publication} were altered, so inserts may have been left out "
            f"of the stream.",
            RECOVER_ADVICE,
        )
    names = match_outboxes(settings, slot_state, catalog)
    for outbox in slot_state.outboxes:
        yield from _outbox_gaps(settings, outbox, names.get(outbox.name), catalog)


def _outbox_gaps(
    settings: Settings, outbox: OutboxState, name: str | None, catalog: Catalog
) -> Iterator[NeedsOperator]:
    forget = f"`relayd setup --forget {outbox.name}`"
    if name is None:
        yield NeedsOperator(
            Reason.OUTBOX_MISSING,
            f"Outbox {outbox.name} ({outbox.source}) is recorded for this slot, but the config lacks it, and "
            f"streaming would skip its events. Put it back under `outboxes`, or give it up with {forget}.",
        )
        return
    table, config = catalog.tables.get(name), settings.outboxes[name]
    if (table.oid if table else None) != outbox.table_oid or config.messages not in (None, outbox.source):
        yield NeedsOperator(
            Reason.TABLE_CHANGED,
            f"Outbox {name} was set up on {outbox.source}, and {config.table or config.messages} is not that "
            f"source: it was dropped, renamed, swapped or made again. If it was only renamed, put its new name "
            f"in outboxes.{name}.table. If not, events may be missing.",
            f"{RECOVER_ADVICE} Or start afresh with {forget}.",
        )
    elif table and outbox.membership not in (None, table.membership):
        yield NeedsOperator(
            Reason.TABLE_CHANGED,
            f"Table {table.name} {'was out of' if table.membership else 'has left'} publication "
            f"{settings.postgres.publication}, so inserts may have been left out of the stream.",
            RECOVER_ADVICE,
        )


def match_outboxes(settings: Settings, slot_state: SlotState, catalog: Catalog) -> dict[str, str]:
    """Maps each outbox in the slot state to its name in the config, following renames."""
    known = slot_state.outbox_names
    by_source = {
        (table.oid if (table := catalog.tables.get(name)) else outbox.messages): name
        for name, outbox in settings.outboxes.items()
        if name not in known
    }
    names = {
        old.name: old.name if old.name in settings.outboxes else by_source.get(old.table_oid or old.source)
        for old in slot_state.outboxes
    }
    return {recorded: name for recorded, name in names.items() if name is not None}


def table_faults(settings: Settings, name: str, table: Table | None) -> Iterator[NeedsOperator]:
    if table is None:
        yield NeedsOperator(
            Reason.TABLE_MISSING,
            f"outboxes.{name}.table: there is no table {settings.outboxes[name].table}. Write it as in SQL "
            "(mixed case needs quotes: 'public.\"OutboxMessages\"'), or make it with `relayd setup --create-table`.",
        )
        return
    flaws = {
        "is not a table. Name the table that the rows are inserted into": table.kind not in "rp",
        "is a partition. Name the partitioned table at its root": table.is_partition,
        "is unlogged or foreign, or has such a partition, so its rows never reach the log. "
        "Run `ALTER TABLE name SET LOGGED;`, or detach the foreign one": table.unlogged,
        "has tables that inherit from it, whose rows would not be relayed. "
        "Use declarative partitioning": table.kind == "r" and table.descendants,
        f"has a row filter or column list in publication {settings.postgres.publication}, which hides events "
        "without a trace. Publish the whole table, and use `when` and `drop` in the routes": table.filtered,
    }
    for flaw, found in flaws.items():
        if found:
            yield NeedsOperator(Reason.TABLE_UNUSABLE, f"outboxes.{name}.table: {table.name} {flaw}.")
    new_rows = settings.outboxes[name].new_rows or {}
    for column in table.columns if new_rows != "all" else ():
        if column.name in table.partitioned_by and column.name not in new_rows and _may_be_updated(column):
            example = "false" if column.type_oid == type_oids.BOOL else "VALUE" if column.not_null else "null"
            yield NeedsOperator(
                Reason.MOVING_ROWS,
                f"outboxes.{name}: {table.name} is partitioned by {column.name}, which applications may update. "
                "Postgres logs a row that changes partition as an insert, so its event would be sent again. Say what "
                f"a new row has, as in `new_rows: {{{column.name}: {example}}}`; or write `new_rows: all` if the "
                "column is never updated.",
            )


def _may_be_updated(column: Column) -> bool:
    """True unless it is clearly a creation time, or identifies the row or its owner."""
    name = column.name.lower()
    if column.type_oid == type_oids.BOOL or _NAMES_A_STATE.search(name):
        return True
    if column.type_oid in type_oids.MOMENTS:
        return not ((column.not_null or column.default) and _NAMES_A_CREATION.search(name))
    serial = (column.default or "").startswith("nextval(")
    return not (serial or column.type_oid == type_oids.UUID or _NAMES_AN_IDENTITY.search(name))


def require_mappable(settings: Settings, catalog: Catalog) -> None:
    """Raises for config errors that show only against the real tables."""
    problems, seen, routers = [], dict[int, str](), settings.routers()
    for name, table in catalog.tables.items():
        if table is None:
            continue
        if (other := seen.setdefault(table.oid, name)) != name:
            problems.append(f"outboxes.{name}.table: {table.name} is outbox {other} too. Join their routes.")
        for problem in routers[name].plan(table.columns).problems:
            generated = any(re.search(rf"\b{re.escape(column)}\b", problem) for column in table.generated)
            problems.append(problem + " The stream does not carry generated columns." * generated)
        problems += retention_problems(settings, name, table)
    if problems:
        raise ConfigError(*problems)


def retention_problems(settings: Settings, name: str, table: Table) -> list[str]:
    retention = settings.outboxes[name].retention
    moments = [column.name for column in table.columns if column.type_oid in type_oids.MOMENTS]
    if retention is None or retention.column in moments:
        return []
    fix = (
        f"Write `retention: {{keep: ..., column: NAME}}` with one of: {', '.join(moments)}."
        if moments
        else f"Add one: `ALTER TABLE {table.name} ADD created_at timestamptz NOT NULL DEFAULT now();`"
    )
    return [
        f"outboxes.{name}.retention: {table.name} has no timestamp or date column {retention.column!r} "
        f"to tell a row's age by. {fix}"
    ]
