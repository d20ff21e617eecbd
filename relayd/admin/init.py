"""Find the outbox in a database, and write a configuration for it. Changes nothing."""

import re
import textwrap
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from relayd.admin.recipes import column_for, guesses, likelihood, recipe_for, unsent_rows, why_unservable
from relayd.errors import CommandError, ConfigError
from relayd.mapping.syntax import spell_field
from relayd.postgres.catalog import Table, read_table
from relayd.postgres.connection import Connection, connect
from relayd.postgres.schema import read_slot_state
from relayd.settings.addresses import names_a_database
from relayd.settings.model import Settings
from relayd.settings.yaml_output import as_comment, as_yaml
from relayd.text import nearest

_TABLES = """
SELECT format('%s.%I', relnamespace::regnamespace, relname),
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
FROM pg_class c
WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
  AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'relayd')
ORDER BY 1
"""
_PUBLIC_PARAMETERS = "host hostaddr port dbname user service sslmode sslrootcert sslcert sslkey"
_INDENT = " " * 4


def propose_config(settings: Settings, table_name: str | None) -> str:
    if not names_a_database(settings.postgres.dsn):
        raise ConfigError(
            "Say which database to look at: set RELAYD_POSTGRES__DSN to postgresql://USER@HOST/DATABASE."
        )
    with connect(settings.postgres) as conn:
        table = read_table(conn, table_name or _find_outbox(conn), where="--table")
        if table is None or table.kind not in ("r", "p"):
            close = nearest(table_name or "", {name for name, _ in conn.execute(_TABLES)})
            advice = f"Did you mean '{close}'?" if close else "Write it as in SQL."
            raise ConfigError(f"--table: database {conn.info.dbname} has no table {table_name}. {advice}")
        recorded = _recorded_name(conn, settings.postgres.slot, table)
        has_rows = not recorded and _has_rows(conn, table)
    names = list(table.types)
    if why := why_unservable(names):
        raise CommandError(f"relayd cannot relay {table.name}: {why}.")
    recipe = recipe_for(names)
    known = as_comment(f"{table.name} has the columns of a known outbox.")
    text = f"{known}#\n{recipe.text()}" if recipe else _from_guesses(table)
    unsent = recipe.unsent if recipe else unsent_rows(table.columns)
    source = as_yaml({"table": table.name}) + (_existing_rows(unsent) if has_rows else "")
    text = re.sub(r"(?m)^    table: .*\n", lambda _: textwrap.indent(source, _INDENT), text, count=1)
    if recorded:
        text = re.sub(r"(?m)^outboxes:\n  \S.*\n", lambda _: _opening(recorded), text, count=1)
    return _with_connections(text, settings)


def _recorded_name(conn: Connection, slot: str, table: Table) -> str | None:
    """The name under which the slot already serves this table. Under another, relayd would not start."""
    with suppress(psycopg.errors.InsufficientPrivilege):
        if slot_state := read_slot_state(conn, slot):
            return next((o.name for o in slot_state.outboxes if o.table_oid == table.oid), None)
    return None


def _find_outbox(conn: Connection) -> str:
    scores = {name: likelihood(name, columns) for name, columns in conn.execute(_TABLES)}
    best = max(scores.values(), default=0)
    if not best:
        raise CommandError(
            f"No table in database {conn.info.dbname} looks like an outbox. Name yours with --table, "
            "or have one made with `relayd setup --create-table`."
        )
    found: list[str] = [name for name, score in scores.items() if score == best]
    if len(found) > 1:
        raise ConfigError(f"Several tables look like an outbox: {', '.join(found)}. Choose one with --table.")
    return found[0]


def _has_rows(conn: Connection, table: Table) -> bool:
    """Also true if this role may not read the table."""
    with suppress(psycopg.errors.InsufficientPrivilege):
        return conn.execute(f"SELECT FROM {table.name} LIMIT 1").rowcount > 0
    return True


def _existing_rows(unsent: str | None) -> str:
    text = as_comment("The table already has rows, so relayd will not start until you choose one of these:")
    text += "# existing_rows: skip\n# existing_rows: publish\n"
    if unsent and unsent.isprintable():
        text += f"# existing_rows: {{{as_yaml({'where': unsent}).strip()}}}\n"
    return text


def _opening(name: str) -> str:
    """The YAML lines that come before an outbox's settings."""
    return as_yaml({"outboxes": {name: None}}).replace(" null\n", "\n")


def _from_guesses(table: Table) -> str:
    if column_for("value", table.columns) is None:
        names = ", ".join(table.types)
        raise CommandError(
            f"None of the columns of {table.name} looks like a payload: {names}. Write its config by hand, "
            "starting from config/relayd.yaml."
        )
    name = re.sub(r"[^A-Za-z0-9]+", "_", table.name.partition(".")[2]).strip("_")[:60] or "outbox"
    body = "table: TABLE\n"
    for setting, value, remark in guesses(table.columns, fallback_topic=name):
        body += (as_comment(remark) if remark else "") + as_yaml({setting: value})
    if created := column_for("created", table.columns):
        body += as_comment(
            "Delete rows once they are delivered and this old. Without it, relayd deletes nothing."
        )
        retention = as_yaml({"retention": {"keep": "7d", "column": spell_field(created.name)}})
        body += "".join(map(as_comment, retention.splitlines()))
    heading = as_comment(
        f"Guessed from the columns of {table.name}. See what it sends with `relayd preview`. If something "
        "else sends these rows today, switch it off when relayd takes over, or events go out twice."
    )
    return f"{heading}\n{_opening(name)}{textwrap.indent(body, _INDENT)}"


def _with_connections(text: str, settings: Settings) -> str:
    """Add `postgres` and `kafka` after the opening comment. Nothing that could be a secret is written."""
    heading, _, body = text.partition("\n\n")
    parameters = conninfo_to_dict(settings.postgres.dsn.get_secret_value())
    public: dict[str, Any] = {key: parameters[key] for key in _PUBLIC_PARAMETERS.split() if key in parameters}
    postgres = {"dsn": make_conninfo(**public), "slot": settings.postgres.slot}
    if settings.postgres.publication != settings.postgres.slot:
        postgres["publication"] = settings.postgres.publication
    connections = as_yaml({"postgres": postgres}) + "  # A password goes in RELAYD_POSTGRES__PASSWORD.\n\n"
    if servers := settings.kafka.bootstrap_servers:
        connections += as_yaml({"kafka": {"bootstrap_servers": servers}})
    else:
        connections += "kafka:\n  # Set this, or RELAYD_KAFKA__BOOTSTRAP_SERVERS:\n"
        connections += "  # bootstrap_servers: localhost:9092\n"
    body = body.removeprefix("kafka:\n") if body.startswith("kafka:\n") else f"\n{body}"
    return f"{heading}\n\n{connections}{body}"
