"""Migrating the `relayd` schema to the current format.

N.sql takes it from format N-1 to N, and is never edited once released.

Only a slot's leader migrates, so a new standby does not disturb an older relay that is still active. Until then,
every command must work on the older format, as `schema.SlotState` does through its defaults.
"""

import re
from importlib.resources import files

import psycopg
import structlog

from relayd.errors import NeedsOperator, Reason, Transient
from relayd.postgres.connection import Connection
from relayd.postgres.schema import VERSION, lock_schema, schema_state

log = structlog.get_logger()


def _script(version: int) -> str:
    script = files(__package__).joinpath(f"{version}.sql").read_text()
    return f"{script}DELETE FROM relayd.format;\nINSERT INTO relayd.format VALUES ({version});\n"


def own_tables(version: int = VERSION) -> list[str]:
    """relayd's tables in that format, oldest first. Others may have put theirs in the schema too."""
    return re.findall(r"CREATE TABLE relayd\.(\w+)", "".join(map(_script, range(1, version + 1))))


def require_allowed(conn: Connection) -> None:
    """Raises, with the SQL for a DBA, if a migration is due and this role could not run it."""
    version = schema_state(conn).version
    if version in (0, VERSION):
        return
    allowed, role = conn.one(
        """SELECT has_schema_privilege('relayd', 'CREATE') AND bool_and(pg_has_role(relowner, 'USAGE')),
                  quote_ident(current_user)
           FROM pg_class WHERE relnamespace = 'relayd'::regnamespace AND relname = ANY (%s)""",
        [own_tables(version)],
    )
    if not allowed:
        owning = "".join(f"ALTER TABLE relayd.{table} OWNER TO {role};\n" for table in own_tables(version))
        raise NeedsOperator(
            Reason.PRIVILEGES,
            f"Schema relayd has format {version}, and role {role} must own its tables to migrate them to format "
            f"{VERSION}. Have a DBA run this in database {conn.info.dbname}, then try again:\n"
            f"{owning}GRANT CREATE ON SCHEMA relayd TO {role};",
        )


def migrate(conn: Connection) -> None:
    """In one transaction. An empty schema gets its tables by the same scripts; a missing one is left to set-up."""
    state = schema_state(conn)
    if not state.has_schema or state.version == VERSION:
        return
    require_allowed(conn)
    try:
        with conn.transaction():
            lock_schema(conn)
            version = schema_state(conn).version  # another slot's leader may have migrated meanwhile
            scripts = "".join(map(_script, range(version + 1, VERSION + 1)))
            conn.execute(f"SET LOCAL lock_timeout = '500ms';{scripts}")
            conn.execute("SET LOCAL lock_timeout TO DEFAULT")
    except psycopg.errors.LockNotAvailable:
        raise Transient(
            Reason.POSTGRES,
            "Migrating schema relayd waits for a session that has its tables open, such as pg_dump.",
        ) from None
    if 0 < version < VERSION:
        log.info("schema migrated", old_format=version, new_format=VERSION)
