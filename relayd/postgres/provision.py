"""Set-up: the publication, the slot and the slot state. Only the leader runs it.

The order makes it safe to stop anywhere. The publication is committed before the slot exists, since decoding
reads it as of each row. Existing rows are checked in a temporary slot's snapshot, so a failed check leaves no
slot behind. The slot state is stored, the temporary slot is copied to the real one, and only then is the state
marked ready: from that moment a missing slot is a lost one.
"""

import secrets
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress

import msgspec
import psycopg
import structlog
from psycopg import sql

from relayd.core.lsn import format_lsn
from relayd.errors import CommandError, ConfigError, NeedsOperator, Reason
from relayd.postgres import migrations, partitions, schema, skipped_rows
from relayd.postgres.catalog import Catalog, Table, read_catalog
from relayd.postgres.connection import Connection, describe
from relayd.postgres.drift import match_outboxes, require_mappable, require_no_drift
from relayd.postgres.rows import ORDER_COMMENT, Ordered, condition, identity_columns, quoted
from relayd.postgres.schema import SlotState, read_slot_state, update_slot
from relayd.postgres.slot_lock import SlotLock
from relayd.settings.model import Settings
from relayd.settings.outboxes import WhereClause

log = structlog.get_logger()

_OUTBOX_TABLE = f"""CREATE TABLE {{0}} (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregatetype varchar(255) NOT NULL,
    aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL,
    payload jsonb,
    headers jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    seq bigint GENERATED ALWAYS AS IDENTITY
);
COMMENT ON COLUMN {{0}}.seq IS '{ORDER_COMMENT}'"""


def provision(conn: Connection, slot_lock: SlotLock, settings: Settings, *, adopt: bool = False) -> SlotState:
    """Do whatever is not yet done. With `adopt`, take over a slot that something else made."""
    slot = settings.postgres.slot
    slot_state, catalog = read_slot_state(conn, slot), read_catalog(conn, settings)
    if slot_state and not slot_state.ready and catalog.slot is None:
        conn.execute("DELETE FROM relayd.slots WHERE slot = %s", [slot])  # it was made for another snapshot
        made_publication, slot_state = slot_state.made_publication, None
    else:
        made_publication = catalog.publication is None
    require_no_drift(settings, slot_state, catalog)
    require_mappable(settings, catalog)
    if slot_state is None:
        require_valid_adoption(settings, catalog, adopt)
    else:
        migrations.migrate(conn)
        # Store the harmless changes: an outbox renamed in the config, a publication given to another owner.
        follow_renames(conn, settings, slot_state, catalog)
        if catalog.publication and catalog.publication.xmin != slot_state.publication_xmin:
            update_slot(conn, slot, **publication_identity(catalog))
        slot_state = read_slot_state(conn, slot)

    joined = slot_state.outbox_names if slot_state else set()
    if joining := [name for name in settings.outboxes if name not in joined]:
        _join(conn, slot_lock, settings, slot_state, joining, made_publication)
        slot_state, catalog = read_slot_state(conn, slot), read_catalog(conn, settings)
    assert slot_state is not None
    if not slot_state.ready:
        assert catalog.slot is not None
        if conn.info.server_version >= 170000 and not catalog.slot.failover:
            slot_lock.enable_failover()
        update_slot(conn, slot, ready=True, created_lsn=format_lsn(catalog.slot.confirmed_lsn))
        log.info("slot ready", slot=slot, publication=slot_state.publication)
        slot_state = schema.require_set_up(conn, slot)
    return slot_state


def require_valid_adoption(settings: Settings, catalog: Catalog, adopt: bool) -> None:
    slot, publication = settings.postgres.slot, settings.postgres.publication
    if catalog.slot and not adopt:
        raise NeedsOperator(
            Reason.SLOT_UNKNOWN,
            f"Slot {slot} exists, but relayd has no state for it, so it may be another program's. To take it "
            "over, stop that program and run `relayd setup --adopt`. Otherwise set postgres.slot to another name.",
        )
    if adopt and not (catalog.slot and catalog.publication):
        missing = f"publication {publication}" if catalog.slot else f"slot {slot}"
        raise NeedsOperator(
            Reason.SLOT_UNKNOWN,
            f"There is no {missing} to adopt. Set postgres.slot and postgres.publication to the ones that the "
            "other program used.",
        )
    if catalog.slot and (catalog.slot.active_pid or catalog.slot.invalid):
        found = "is invalid" if catalog.slot.invalid else f"is in use by process {catalog.slot.active_pid}"
        raise NeedsOperator(
            Reason.SLOT_UNKNOWN, f"Slot {slot} {found}. Only a valid, idle slot can be adopted."
        )


def follow_renames(conn: Connection, settings: Settings, slot_state: SlotState, catalog: Catalog) -> None:
    with conn.transaction():
        for old, new in match_outboxes(settings, slot_state, catalog).items():
            if old != new:
                params = [new, slot_state.slot, old]
                conn.execute("UPDATE relayd.outboxes SET name = %s WHERE slot = %s AND name = %s", params)
                for table in ("relayd.dead_letters", "relayd.dead_letter_actions"):
                    conn.execute(f"UPDATE {table} SET outbox = %s WHERE slot = %s AND outbox = %s", params)


def _join(
    conn: Connection,
    slot_lock: SlotLock,
    settings: Settings,
    slot_state: SlotState | None,
    joining: list[str],
    made_publication: bool,
) -> None:
    slot = settings.postgres.slot
    with conn.transaction():
        schema.lock_schema(conn)
        catalog = read_catalog(conn, settings)
        adopting = slot_state is None and catalog.slot is not None
        check_backfills(conn, settings, catalog, joining)
        if not adopting:  # fail before changing anything, where the answer is already clear
            check_existing_rows(conn, settings, catalog, joining, quick=True)
        run_or_explain(conn, needs_of(conn, settings, catalog).statements)
        migrations.migrate(conn)
        catalog = read_catalog(conn, settings)
        if slot_state:
            update_slot(conn, slot, **publication_identity(catalog))

    snapshot, system_id = None, slot_lock.identify().system_id
    with ExitStack() as transaction:
        if adopting:
            transaction.enter_context(conn.transaction())
        else:
            log.info("making a slot, once any open transactions end", joining=joining)
            snapshot = transaction.enter_context(slot_lock.export_snapshot(conn))
            check_existing_rows(conn, settings, catalog, joining, quick=False)
        if slot_state is None:
            ids = {"relay_id": secrets.token_hex(8), "generation": new_generation(), "system_id": system_id}
            origin = {"publication": settings.postgres.publication, "made_publication": made_publication}
            origin |= publication_identity(catalog)
            schema.insert(conn, "slots", {"slot": slot, "ready": False} | ids | origin)
        for name in joining:
            outbox, table = settings.outboxes[name], catalog.tables.get(name)
            values: dict[str, object] = {"slot": slot, "name": name, "source": outbox.messages}
            if table:
                values |= table_identity(table) | {"backfill": outbox.existing_rows not in (None, "skip")}
            schema.insert(conn, "outboxes", values)
            if table:
                _remember_skipped(conn, settings, name, table, adopting=adopting)
                partitions.save(conn, slot, name, table.leaves)
    if snapshot:
        if slot_state is None:
            slot_lock.keep(snapshot)
        slot_lock.drop(snapshot)
    log.info("outboxes joined", outboxes=joining)


def check_backfills(conn: Connection, settings: Settings, catalog: Catalog, joining: Iterable[str]) -> None:
    for name in joining:
        outbox, table = settings.outboxes[name], catalog.tables.get(name)
        if table is None or outbox.existing_rows in (None, "skip"):
            continue
        Ordered.of(conn, name, outbox, table, needed=True)
        if isinstance(outbox.existing_rows, WhereClause):
            with suppress(psycopg.errors.InsufficientPrivilege):  # the SQL for the DBA grants it
                condition(conn, table, outbox.existing_rows.where, f"outboxes.{name}.existing_rows.where")


def _remember_skipped(
    conn: Connection, settings: Settings, name: str, table: Table, *, adopting: bool
) -> None:
    option, slot = settings.outboxes[name].existing_rows, settings.postgres.slot
    if isinstance(option, WhereClause):
        which = f"{condition(conn, table, option.where, f'outboxes.{name}.existing_rows.where')} IS NOT TRUE"
    elif option == "publish" or not conn.scalar("SELECT has_table_privilege(%s::oid, 'SELECT')", [table.oid]):
        return
    elif adopting:  # any newer row may be in the slot's backlog
        oldest = f"SELECT age(catalog_xmin) FROM pg_replication_slots WHERE slot_name = '{slot}'"
        which = f"age(xmin) NOT BETWEEN 0 AND ({oldest})"
    elif option == "skip":
        which = "true"
    else:
        return
    answer_timeout, conn.answer_timeout = conn.answer_timeout, None
    identity = identity_columns(conn, table, settings.outboxes[name])
    skipped_rows.remember(conn, slot, name, table, identity, which)
    conn.answer_timeout = answer_timeout


def new_generation() -> str:
    return secrets.token_hex(8).upper()


def publication_identity(catalog: Catalog) -> dict[str, object]:
    assert catalog.publication is not None
    oid, xmin, owner = catalog.publication[:3]
    return {"publication_oid": oid, "publication_xmin": xmin, "publication_owner": owner}


def table_identity(table: Table) -> dict[str, object]:
    return {
        "source": table.name,
        "table_oid": table.oid,
        "membership": table.membership,
        "partitions": table.descendants,
    }


def check_existing_rows(
    conn: Connection, settings: Settings, catalog: Catalog, joining: Iterable[str], *, quick: bool
) -> None:
    for name in joining:
        table = catalog.tables.get(name)
        if table is None or settings.outboxes[name].existing_rows is not None:
            continue
        try:
            with conn.transaction():
                if not conn.scalar(f"SELECT EXISTS (SELECT FROM {table.name})"):
                    continue
            found = "already has rows"
        except psycopg.errors.InsufficientPrivilege as error:
            if quick:  # the SQL for the DBA may still grant it
                continue
            found = f"may already have rows; relayd cannot look ({describe(error)})"
        raise NeedsOperator(
            Reason.EXISTING_ROWS,
            f"Table {table.name} {found}. The stream starts after them, so say what should become of them. Set "
            f"outboxes.{name}.existing_rows to `skip` if they were sent already, to `publish` to send them all "
            "first, or to `{where: SQL}` to send those that match.",
        )


class Needs(msgspec.Struct):
    """The statements that set-up still has to run, grouped by the privilege that they need."""

    tables: list[str] = []  # CREATE in the table's schema
    objects: list[str] = []  # CREATE in the database
    alterations: list[str] = []  # owning the publication and each table to add
    grants: list[str] = []  # owning the table

    @property
    def statements(self) -> list[str]:
        return self.tables + self.objects + self.alterations + self.grants


def needs_of(conn: Connection, settings: Settings, catalog: Catalog) -> Needs:
    needs, role = Needs(), conn.scalar("SELECT quote_ident(current_user)")
    publication = quoted(settings.postgres.publication)
    if not schema.schema_state(conn).has_schema:
        needs.objects.append(f"CREATE SCHEMA relayd AUTHORIZATION {role}")
    if catalog.publication is None:
        # Inserts only: publishing updates or deletes would make them fail on a table with no primary key.
        options = "publish = 'insert', publish_via_partition_root = true"
        needs.objects.append(f"CREATE PUBLICATION {publication} WITH ({options})")
    elif not catalog.publication.inserts:
        raise NeedsOperator(
            Reason.PUBLICATION_CHANGED,
            f"Publication {publication} does not publish inserts. Set postgres.publication to another name.",
        )
    elif not catalog.publication.via_root and any(t and t.kind == "p" for t in catalog.tables.values()):
        needs.alterations.append(f"ALTER PUBLICATION {publication} SET (publish_via_partition_root = true)")
    for outbox, table in catalog.tables.items():
        name = table.name if table else _to_be_made(conn, settings, outbox)
        rights = []
        if table is None:
            needs.tables.append(_OUTBOX_TABLE.format(name))
        if table is None or table.membership is None:
            needs.alterations.append(f"ALTER PUBLICATION {publication} ADD TABLE {name}")
            rights.append("SELECT")
        if settings.outboxes[outbox].retention:
            rights.append("DELETE")
        for right in rights:
            if table is None or not conn.scalar("SELECT has_table_privilege(%s, %s)", [name, right]):
                needs.grants.append(f"GRANT {right} ON {name} TO {role}")
    return needs


def _to_be_made(conn: Connection, settings: Settings, name: str) -> str:
    parts = conn.scalar("SELECT parse_ident(%s)", [settings.outboxes[name].table])
    return sql.Identifier(*parts).as_string()


def create_tables(conn: Connection, settings: Settings) -> None:
    """Make each outbox table that does not exist."""
    catalog = read_catalog(conn, settings)
    with conn.transaction():
        needs = needs_of(conn, settings, catalog)
        run_or_explain(conn, needs.tables, needs.statements)


def run_or_explain(conn: Connection, statements: list[str], for_dba: list[str] | None = None) -> None:
    try:
        for statement in statements:
            conn.execute(statement)
    except psycopg.errors.InsufficientPrivilege as error:
        script = "".join(f"\n{statement};" for statement in for_dba or statements)
        raise NeedsOperator(
            Reason.PRIVILEGES,
            f"This role may not do the set-up ({describe(error)}). "
            f"Have a DBA run this in database {conn.info.dbname}, then try again:\n{script}",
        ) from None


def forget(conn: Connection, settings: Settings, names: Collection[str]) -> None:
    """Give up these outboxes, with whatever events of theirs the slot still has."""
    slot_state = read_slot_state(conn, settings.postgres.slot)
    known = {outbox.name: outbox for outbox in slot_state.outboxes} if slot_state else {}
    if slot_state is None or not known.keys() >= set(names):
        unknown = ", ".join(name for name in names if name not in known)
        raise ConfigError(
            f"--forget: {unknown} is not a recorded outbox. Recorded: {', '.join(known) or 'none'}."
        )
    with conn.transaction():
        for name in names:
            where = [slot_state.slot, name]
            count = conn.scalar(
                "SELECT count(*) FROM relayd.dead_letters WHERE slot = %s AND outbox = %s", where
            )
            if count and name not in settings.outboxes:
                raise CommandError(
                    f"Outbox {name} still has {count} dead letters. With it in the config, retry or discard "
                    "them through `relayd dead-letters`; then forget it."
                )
            conn.execute("DELETE FROM relayd.outboxes WHERE slot = %s AND name = %s", where)
            # Only from a publication that relayd made: another may have other subscribers.
            member = conn.execute(
                """SELECT format('ALTER PUBLICATION %%I DROP TABLE %%s', pubname, prrelid::regclass)
                   FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
                   WHERE r.oid = %s AND pg_has_role(pubowner, 'USAGE')""",
                [known[name].membership],
            ).fetchone()
            if member and slot_state.made_publication and name not in settings.outboxes:
                run_or_explain(conn, [member[0]])
            log.info("outbox forgotten", outbox=name)
