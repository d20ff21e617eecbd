"""Whether this role can set up, stream and prune in this database."""

from contextlib import suppress

import psycopg

from relayd.check import server
from relayd.check.findings import Findings
from relayd.check.sample import Sample
from relayd.errors import Transient
from relayd.postgres import drift, migrations, partitions, provision
from relayd.postgres.catalog import Catalog, Table, read_catalog
from relayd.postgres.connection import Connection, connect
from relayd.postgres.rows import quoted
from relayd.postgres.schema import VERSION, SlotState, read_slot_state
from relayd.retention.sweep import droppable_partitions
from relayd.settings.model import Settings
from relayd.text import format_bytes

LARGE_TABLE = 1 << 30


def examine(conn: Connection, settings: Settings, sample: Sample, findings: Findings) -> SlotState | None:
    conn.configure({"default_transaction_read_only": "on", "lock_timeout": "300ms", "jit": "off"})
    server.version_and_link(conn, findings)
    role = conn.scalar("SELECT quote_ident(current_user)")
    if not (_may_use_schema(conn, role, findings) & _may_see_tables(conn, settings, role, findings)):
        return None
    slot_state, catalog = read_slot_state(conn, settings.postgres.slot), read_catalog(conn, settings)
    faults = list(drift.faults(settings, slot_state, catalog))
    for fault in faults:
        findings.add_fault(fault)
    with findings.noting_faults():
        drift.require_mappable(settings, catalog)
    with findings.noting_faults():
        _streaming(conn, settings, catalog, role, findings)
    with findings.noting_faults():
        if not (slot_state and slot_state.ready and faults):
            _set_up(conn, settings, slot_state, catalog, findings)
    for name, table in catalog.tables.items():
        if table and table.kind in "rp":
            with findings.noting_faults(), suppress(psycopg.errors.LockNotAvailable):
                _table(conn, settings, name, table, role, sample, findings)
    with findings.noting_faults():
        migrations.require_allowed(conn)
    current = slot_state if slot_state and slot_state.format == VERSION else None
    for outbox, table in partitions.to_review(current, catalog):
        with suppress(psycopg.errors.LockNotAvailable):
            suspects = partitions.suspects(conn, outbox, table, current.delivered_xid if current else 0)
            for name in sorted(leaf.name for leaf in suspects.values()):
                findings.warn(
                    "attached_rows",
                    f"Partition {name} was attached or rewritten, and no relay has examined it yet. The next one halts "
                    "if it has rows that are not in the slot. If all its rows are delivered or unwanted, run:",
                    drift.trust_command([name]),
                )
    if any(outbox.messages for outbox in settings.outboxes.values()):
        _messages(conn, findings)
    server.risks(conn, settings, slot_state, catalog, findings)
    return slot_state


def _may_use_schema(conn: Connection, role: str, findings: Findings) -> bool:
    usable, writable = conn.one(
        """SELECT coalesce(has_schema_privilege(n, 'USAGE'), true),
                  coalesce((SELECT bool_and(has_table_privilege(c.oid, p))
                            FROM pg_class c, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p
                            WHERE relnamespace = n AND relname = ANY (%s)), has_schema_privilege(n, 'CREATE'), true)
           FROM (SELECT to_regnamespace('relayd')::oid) s(n)""",
        [migrations.own_tables()],
    )
    if not (usable and writable):
        findings.fail(
            "privileges",
            f"Role {role} lacks rights in schema relayd that the relay needs. If the relay runs as this role, "
            "have a DBA run:",
            f"GRANT USAGE, CREATE ON SCHEMA relayd TO {role};\n"
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relayd TO {role};",
        )
    return bool(usable and writable)


def _may_see_tables(conn: Connection, settings: Settings, role: str, findings: Findings) -> bool:
    closed = set()
    for outbox in settings.outboxes.values():
        with suppress(psycopg.DataError):  # reading the catalog says what is wrong with the name
            query = """SELECT quote_ident(nspname) FROM pg_namespace, parse_ident(%s) AS parts
                       WHERE nspname = parts[cardinality(parts) - 1] AND NOT has_schema_privilege(oid, 'USAGE')"""
            closed |= {name for (name,) in conn.execute(query, [outbox.table])}
    for name in sorted(closed):
        fix = f"GRANT USAGE ON SCHEMA {name} TO {role};"
        findings.fail("privileges", f"Role {role} cannot look into schema {name}. Have a DBA run:", fix)
    return not closed


def _streaming(conn: Connection, settings: Settings, catalog: Catalog, role: str, findings: Findings) -> None:
    """Try a replication connection, since hosted services grant the right in ways of their own."""
    (senders, used) = conn.one(
        "SELECT current_setting('max_wal_senders')::int, (SELECT count(*) FROM pg_stat_replication)"
    )
    if used >= senders:
        (findings.warn if catalog.server.leader_pid else findings.fail)(
            "senders",
            f"All {senders} of max_wal_senders are in use, so no relay can connect. Run this and restart Postgres:",
            f"ALTER SYSTEM SET max_wal_senders = {senders + 5};",
        )
        return
    try:
        with connect(settings.postgres, replication=True):
            findings.ok("replication", f"Role {role} may open a replication connection.")
    except Transient as fault:
        findings.fail(
            "replication",
            f"An ordinary connection works, and a replication connection does not. {fault}. "
            "Point postgres.dsn at the server itself, not at a pooler or proxy.",
        )


def _set_up(
    conn: Connection, settings: Settings, slot_state: SlotState | None, catalog: Catalog, findings: Findings
) -> None:
    slot = settings.postgres.slot
    joined = drift.match_outboxes(settings, slot_state, catalog).values() if slot_state else ()
    joining = [name for name in settings.outboxes if name not in joined]
    if slot_state and slot_state.ready and not joining:
        findings.ok(
            "set_up", f"Slot {slot} and publication {slot_state.publication} are as relayd left them."
        )
        return
    if slot_state is None:
        provision.require_valid_adoption(settings, catalog, adopt=False)
    # Set-up makes a temporary slot, and copies the real one from it.
    needed = 1 if catalog.slot else 2
    slots, used = conn.one(
        "SELECT current_setting('max_replication_slots')::int, (SELECT count(*) FROM pg_replication_slots)"
    )
    if slots - used < needed:
        findings.fail(
            "slots",
            f"Set-up needs {needed} free replication slots for a moment, and {used} of {slots} are taken. "
            "Drop one that is unused, or run this and restart Postgres:",
            f"ALTER SYSTEM SET max_replication_slots = {used + needed + 3};",
        )
    present = catalog._replace(tables={name: table for name, table in catalog.tables.items() if table})
    needs = provision.needs_of(conn, settings, present)
    if _may_set_up(conn, present, needs):
        findings.ok("set_up", f"Not yet set up for {', '.join(joining) or slot}; `relayd run` will do that.")
    else:
        findings.fail(
            "privileges",
            f"This role may not do the set-up. Have a DBA run this in database {conn.info.dbname}:",
            "\n".join(f"{statement};" for statement in needs.statements),
        )
    for name in joining:
        with findings.noting_faults(), suppress(psycopg.errors.LockNotAvailable):
            provision.check_existing_rows(conn, settings, present, [name], quick=True)
            provision.check_backfills(conn, settings, present, [name])


def _may_set_up(conn: Connection, catalog: Catalog, needs: provision.Needs) -> bool:
    allowed = conn.scalar(
        """SELECT (NOT %s OR has_database_privilege(current_database(), 'CREATE'))
                  AND coalesce(pg_has_role(%s::oid, 'USAGE'), true)
                  AND NOT EXISTS (SELECT FROM pg_class WHERE oid = ANY (%s::oid[])
                                  AND NOT pg_has_role(relowner, 'USAGE'))""",
        [
            bool(needs.objects),
            catalog.publication.owner if catalog.publication and needs.alterations else None,
            [table.oid for table in catalog.tables.values() if table and table.membership is None],
        ],
    )
    return bool(allowed)


def _table(
    conn: Connection,
    settings: Settings,
    name: str,
    table: Table,
    role: str,
    sample: Sample,
    findings: Findings,
) -> None:
    may_select, may_delete, guarded = conn.one(
        "SELECT has_table_privilege(t, 'SELECT'), has_table_privilege(t, 'DELETE'), row_security_active(t) "
        "FROM (SELECT %s::oid) s(t)",
        [table.oid],
    )
    retention = settings.outboxes[name].retention
    report = findings.fail if retention else findings.warn
    uses = f"{'pruning, ' if retention else ''}verify, replay and recover"
    if guarded:
        message = f"Row security hides rows of {table.name} from {uses}. Have a DBA run:"
        report("privileges", message, f"ALTER ROLE {role} BYPASSRLS;")
    elif not may_select:
        message = f"Role {role} cannot read {table.name}, which {uses} need. Have a DBA run:"
        report("privileges", message, f"GRANT SELECT ON {table.name} TO {role};")
    else:
        sample.route_rows(conn, name, table, findings)
    if retention and not drift.retention_problems(settings, name, table):
        if not may_delete:
            message = f"outboxes.{name}.retention is set, and role {role} cannot delete. Have a DBA run:"
            findings.fail("privileges", message, f"GRANT DELETE ON {table.name} TO {role};")
        _pruning(conn, table, retention.column, findings)


def _pruning(conn: Connection, table: Table, column: str, findings: Findings) -> None:
    if droppable_partitions(conn, table, column):
        findings.ok("retention", f"Old partitions of {table.name} are dropped whole.")
        return
    size, indexed, identified, publishers = conn.one(
        """SELECT (SELECT sum(relpages) FROM pg_class WHERE oid = ANY (%(tree)s::oid[]))
                      * current_setting('block_size')::bigint,
                  EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                          WHERE indrelid = c.oid AND attname = %(column)s),
                  relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid
                      AND (indisreplident OR indisprimary AND relreplident = 'd')),
                  (SELECT string_agg(pubname, ', ') FROM pg_publication JOIN pg_publication_tables USING (pubname)
                   WHERE pubdelete AND format('%%I.%%I', schemaname, tablename) = %(name)s)
           FROM pg_class c WHERE oid = %(oid)s::oid""",
        {"tree": [table.oid, *table.descendants], "column": column, "name": table.name, "oid": table.oid},
    )
    if publishers and not identified:
        findings.fail(
            "retention",
            f"Publication {publishers} publishes deletes of {table.name}, which has no replica identity, so "
            "Postgres refuses them. Add a primary key, or run:",
            f"ALTER TABLE {table.name} REPLICA IDENTITY FULL;",
        )
    if size > LARGE_TABLE and not indexed:
        findings.warn(
            "retention",
            f"Each search for old rows reads all {format_bytes(size)} of {table.name}. An index spares that:",
            f"CREATE INDEX {'CONCURRENTLY ' * (table.kind == 'r')}ON {table.name} ({quoted(column)});",
        )


def _messages(conn: Connection, findings: Findings) -> None:
    functions = conn.execute(
        "SELECT oid::regprocedure::text FROM pg_proc WHERE proname = 'pg_logical_emit_message' "
        "AND has_function_privilege('public', oid, 'EXECUTE')"
    ).fetchall()
    if functions:
        findings.warn(
            "messages",
            "Any role in this database can emit a logical message, and so forge an event. Have a superuser run "
            "this, with your application's role for APP:",
            "\n".join(
                f"REVOKE EXECUTE ON FUNCTION {name} FROM PUBLIC;\nGRANT EXECUTE ON FUNCTION {name} TO APP;"
                for (name,) in functions
            ),
        )
