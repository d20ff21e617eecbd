"""Setting up from the command line, beside whichever relays are running."""

from collections.abc import Collection
from contextlib import closing

import structlog

from relayd.admin import emit_function
from relayd.errors import CommandError, ConfigError, NeedsOperator, Reason
from relayd.postgres import partitions, provision
from relayd.postgres.catalog import read_catalog, read_table
from relayd.postgres.connection import connect
from relayd.postgres.drift import require_mappable, require_no_drift, table_faults
from relayd.postgres.schema import VERSION, SlotState, read_slot_state, require_set_up
from relayd.postgres.slot_lock import SlotLock
from relayd.settings.model import Settings

log = structlog.get_logger()


def sql_for_dba(settings: Settings, *, create_table: bool) -> list[str]:
    with connect(settings.postgres) as conn:
        catalog = read_catalog(conn, settings)
        for name, table in catalog.tables.items():
            if table or not create_table:
                for fault in table_faults(settings, name, table):
                    raise fault
        (role, may_stream) = conn.one(
            "SELECT quote_ident(rolname), rolreplication OR rolsuper OR to_regrole('rds_replication') IS NOT NULL "
            "FROM pg_roles WHERE rolname = current_user"
        )
        grant = [] if may_stream else [f"ALTER ROLE {role} REPLICATION"]
        return grant + provision.needs_of(conn, settings, catalog).statements


def emit_functions(settings: Settings, *, create_table: bool) -> dict[str, str]:
    """Each function's definition, by name. A table of another shape is an error only if no outbox fits."""
    functions: dict[str, str] = {}
    slot, problems = settings.postgres.slot, []
    with connect(settings.postgres) as conn:
        tables = read_catalog(conn, settings).tables
        for name, outbox in settings.outboxes.items():
            table = tables.get(name)
            if outbox.table and table is None and not create_table:
                for fault in table_faults(settings, name, table):
                    raise fault
            try:
                if outbox.messages:
                    functions |= emit_function.for_messages(slot, outbox.messages)
                    continue
                query = "SELECT current_schema()::text || parse_ident(%s)"
                *_, schema, table_name = conn.scalar(query, [table.name if table else outbox.table])
                types = table.types if table else emit_function.DEFAULT_COLUMNS
                functions |= emit_function.for_table(slot, schema or "public", table_name, types)
            except ConfigError as error:
                problems.append(f"outboxes.{name}: {error}")
    if not functions:
        raise ConfigError(*problems)
    for problem in problems:
        log.warning("no emit function", reason=problem)
    return functions


def define(settings: Settings, functions: Collection[str]) -> None:
    with connect(settings.postgres) as conn, conn.transaction():
        provision.run_or_explain(conn, list(functions))


def trust_partitions(settings: Settings, names: Collection[str]) -> list[str]:
    """Accept that these partitions have no rows left to send. Returns their full names."""
    slot = settings.postgres.slot
    with connect(settings.postgres) as conn, conn.transaction():
        if (slot_state := require_set_up(conn, slot)).format < VERSION:
            raise NeedsOperator(
                Reason.SCHEMA_VERSION,
                f"Schema relayd has format {slot_state.format}. Run this with the relays' version of relayd, or "
                "after a relay of this version has taken over.",
            )
        found = {
            oid: (outbox, leaf)
            for outbox, table in read_catalog(conn, settings).tables.items()
            if table
            for oid, leaf in table.leaves.items()
        }
        trusted = []
        for name in names:
            partition = read_table(conn, name, where="--trust-partition")
            if detached := [
                (outbox.name, oid, leaf.name)
                for outbox in slot_state.outboxes
                for oid, leaf in outbox.leaves.items()
                if leaf.detached
                and oid not in found
                and (oid == partition.oid if partition else leaf.name == name)
            ]:
                for outbox, oid, full_name in detached:
                    partitions.save(conn, slot, outbox, {}, [oid])
                    trusted.append(full_name)
                continue
            tree = (partition.oid, *partition.descendants) if partition else ()
            leaves = [oid for oid in tree if oid in found]
            if not leaves or (partition and partition.kind == "p" and not partition.is_partition):
                problem = f"{name} is not a partition of an outbox. `relayd check` lists those in doubt."
                raise ConfigError(f"--trust-partition: {problem}")
            if conn.info.server_version < 150000:
                raise CommandError(
                    f"Postgres 14 can go on leaving {name} out of the stream, if it was written to before it was "
                    "attached. Delete any rows that are not wanted, and run `relayd recover`, which makes a new slot."
                )
            for oid in leaves:
                outbox, leaf = found[oid]
                partitions.save(conn, slot, outbox, {oid: leaf})
                trusted.append(leaf.name)
        return trusted


def set_up(settings: Settings, *, create_table: bool, adopt: bool, forget: Collection[str]) -> SlotState:
    slot = settings.postgres.slot

    def nothing_to_do(slot_state: SlotState) -> bool:
        return not forget and slot_state.outbox_names == settings.outboxes.keys()

    with connect(settings.postgres) as conn:
        slot_state, catalog = read_slot_state(conn, slot), read_catalog(conn, settings)
        if slot_state and slot_state.ready and nothing_to_do(slot_state):
            require_no_drift(settings, slot_state, catalog)
            require_mappable(settings, catalog)
            return slot_state
        with closing(SlotLock(settings.postgres)) as slot_lock:
            # Another first set-up is worth waiting for; a relay that streams is not.
            while not slot_lock.acquire(wait=2):
                if (slot_state := read_slot_state(conn, slot)) and slot_state.ready:
                    if nothing_to_do(slot_state):
                        return slot_state
                    fix = (
                        "Stop the relays, then run this again."
                        if forget
                        else "Restart the relays with this config."
                    )
                    raise CommandError(
                        f"A running relay holds slot {slot}, and only the leader changes it. {fix}"
                    )
            if forget:
                provision.forget(conn, settings, forget)
            if create_table:
                provision.create_tables(conn, settings)
            return provision.provision(conn, slot_lock, settings, adopt=adopt)
