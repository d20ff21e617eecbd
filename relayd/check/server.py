"""Server settings and conditions that let the relay run, but put the slot, the disk or events at risk."""

import ipaddress
import re

from psycopg import sql

from relayd.check.findings import Findings
from relayd.deadletters.queries import Selection, entries
from relayd.postgres.catalog import Catalog
from relayd.postgres.connection import Connection
from relayd.postgres.headroom import Headroom
from relayd.postgres.schema import SlotState
from relayd.settings.model import Settings
from relayd.text import format_bytes, format_seconds

OLDEST_MAJOR = 14
# The releases of August 2025. Those of May stopped decoding from using stale catalog data, which could drop rows,
# and in doing so let the walsender run out of memory.
SOUND_MINORS = {14: 19, 15: 14, 16: 10, 17: 6}
LONG_TRANSACTION = 60  # seconds
MOST_TRANSACTIONS = 5
MUCH_WAL = 1 << 30
LITTLE_HEADROOM = 3600


def version_and_link(conn: Connection, findings: Findings) -> None:
    info, encrypted = conn.info, conn.pgconn.ssl_in_use
    major, minor = divmod(info.server_version, 10000)
    findings.ok(
        "connection",
        f"Postgres {major}.{minor} at {info.host}:{info.port}, database {info.dbname}, "
        f"{'over' if encrypted else 'without'} TLS.",
    )
    judge_version(major, minor, findings)
    remote = info.hostaddr and not ipaddress.ip_address(info.hostaddr).is_loopback
    if remote and info.get_parameters().get("sslmode") not in ("verify-ca", "verify-full"):
        findings.warn(
            "tls",
            "The server's certificate is not checked, so others on the network could read events and the password. "
            "Add sslmode=verify-full and sslrootcert=FILE to postgres.dsn.",
        )
    if conn.is_sql_ascii:
        findings.warn(
            "encoding",
            "The database's encoding is SQL_ASCII, so it accepts text that is not UTF-8, and relayd sends those "
            "bytes as they are. If consumers expect UTF-8, use a UTF8 database.",
        )


def judge_version(major: int, minor: int, findings: Findings) -> None:
    if major < OLDEST_MAJOR:
        findings.fail("version", f"relayd needs Postgres {OLDEST_MAJOR} or later. Upgrade Postgres.")
    elif minor < SOUND_MINORS.get(major, 0):
        findings.warn(
            "version",
            f"Postgres {major}.{minor} has known faults in logical decoding: it can leave out rows when a "
            "publication changes during a transaction, or run out of memory, or wait for ever after a crash. "
            f"Upgrade to {major}.{SOUND_MINORS[major]} or later.",
        )


def risks(
    conn: Connection, settings: Settings, slot_state: SlotState | None, catalog: Catalog, findings: Findings
) -> None:
    _limits(conn, findings)
    _slot(conn, settings.postgres.slot, catalog, findings)
    _failover(conn, settings.postgres.slot, catalog, findings)
    _transactions(conn, catalog, findings)
    for oldest in list(entries(conn, slot_state.slot, Selection(), 1)) if slot_state else ():
        message = (
            f"Dead letters wait, the oldest since {oldest.committed_at:%Y-%m-%d %H:%M:%SZ} ({oldest.cause})."
        )
        findings.warn("dead_letters", message, "relayd dead-letters list")


def _limits(conn: Connection, findings: Findings) -> None:
    cap, idle = conn.one(
        "SELECT current_setting('max_slot_wal_keep_size'), current_setting('idle_replication_slot_timeout', true)"
    )
    if cap == "-1":
        findings.warn(
            "wal_cap",
            "max_slot_wal_keep_size is unlimited, so a relay that stays down fills the disk and stops Postgres. "
            "With a cap the slot is lost instead, and `relayd recover` makes up for it from the table. "
            "Choose a size that the disk can spare:",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();",
        )
    else:
        findings.ok("wal_cap", f"A slot may hold {cap} of WAL.")
    if idle not in (None, "0"):
        findings.warn(
            "idle_timeout",
            f"Postgres invalidates a slot that is idle for {idle}, and relayd lets go of it while Kafka is down.",
            "ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT pg_reload_conf();",
        )


def _slot(conn: Connection, name: str, catalog: Catalog, findings: Findings) -> None:
    slot = catalog.slot
    if slot is None or slot.invalid or not slot.here:
        return
    held = catalog.retained_bytes or 0
    found = f"Slot {name} holds {format_bytes(held)} of WAL, and {'is' if slot.active_pid else 'is not'} being read."
    left = Headroom().measure(conn, catalog)
    at_risk = not slot.active_pid or held > (slot.safe_wal_size or 0)
    if left is not None and left < LITTLE_HEADROOM and at_risk:
        when = f"in about {format_seconds(left)}" if left else "at the next checkpoint"
        fix = "Get a relay streaming, or raise max_slot_wal_keep_size at once."
        findings.warn("slot", f"{found} Unless it moves, it is invalidated {when}. {fix}")
    elif held > MUCH_WAL:
        findings.warn("slot", f"{found} See whether it is shrinking:", "relayd status --watch")
    else:
        findings.ok("slot", found)


def _failover(conn: Connection, name: str, catalog: Catalog, findings: Findings) -> None:
    query = "SELECT slot_name, active FROM pg_replication_slots WHERE slot_type = 'physical'"
    physical: dict[str, bool] = dict(conn.execute(query).fetchall())
    listed, slotless = conn.one(
        """SELECT current_setting('synchronized_standby_slots', true),
                  EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity a USING (pid) WHERE a.datid IS NULL)"""
    )
    awaited = re.findall(r"\w+", (listed or "").lower())
    if absent := [slot for slot in awaited if not physical.get(slot)]:
        others = sql.quote(", ".join(slot for slot in awaited if slot not in absent))
        findings.fail(
            "standby_awaited",
            f"synchronized_standby_slots lists {', '.join(absent)}, which no standby is using, and Postgres sends "
            "relayd nothing that such a standby lacks. Bring the standby back, or run:",
            f"ALTER SYSTEM SET synchronized_standby_slots = {others}; SELECT pg_reload_conf();",
        )
    elif not (physical or slotless):
        findings.ok("failover", "Postgres shows no standby.")
    elif listed is None:
        findings.warn(
            "failover",
            "Postgres has a standby, and before version 17 does not copy slots to it. Unless Patroni, "
            "pg_failover_slots or your host does, a failover loses the slot and takes `relayd recover`. "
            "A standby that was behind also lacks events that Kafka already has.",
        )
    elif catalog.slot and not catalog.slot.failover:
        findings.warn(
            "failover",
            f"Slot {name} is not copied to standbys. Stop the relays, and run:",
            f"psql 'dbname={conn.info.dbname} replication=database' -c 'ALTER_REPLICATION_SLOT {name} (FAILOVER true)'",
        )
    elif not awaited:
        findings.warn(
            "failover",
            "Events can reach Kafka before the standby has them, so after a failover Kafka may hold events that the "
            "new primary never had. Set sync_replication_slots and hot_standby_feedback on the standby. Then make "
            "the stream wait for it, which also stops the stream while it is down:",
            f"ALTER SYSTEM SET synchronized_standby_slots = '{', '.join(physical) or 'STANDBY_SLOT'}'; "
            "SELECT pg_reload_conf();",
        )
    else:
        findings.ok(
            "failover",
            f"The stream waits for {', '.join(awaited)}. Whether sync_replication_slots is on there cannot be seen.",
        )


def _transactions(conn: Connection, catalog: Catalog, findings: Findings) -> None:
    """Warn of long transactions. Another role's start time is hidden, so the slot's retained WAL stands in for it."""
    slot = catalog.slot
    pinned = slot and not slot.invalid and slot.confirmed_lsn - slot.restart_lsn > MUCH_WAL
    writers = conn.execute(
        """SELECT * FROM (
               SELECT format('Process %s of role %s', pid, usename), format('SELECT pg_terminate_backend(%s);', pid),
                      extract(epoch FROM now() - xact_start)::float8, age(backend_xid)
               FROM pg_stat_activity WHERE backend_xid IS NOT NULL
               UNION ALL
               SELECT format('A prepared transaction in database %s', database), format('ROLLBACK PREPARED %L;', gid),
                      extract(epoch FROM now() - prepared)::float8, age(transaction)
               FROM pg_prepared_xacts) t ORDER BY 4 DESC"""
    )
    for rank, (who, fix, seconds, _) in enumerate(writers.fetchmany(MOST_TRANSACTIONS)):
        if (pinned and rank == 0) if seconds is None else seconds > LONG_TRANSACTION:
            span = f"for {format_seconds(seconds)}" if seconds else "longest"
            findings.warn(
                "long_transaction",
                f"{who} has been writing {span}. Until it ends, the slot keeps all WAL since, and set-up waits. "
                "If its work can be thrown away:",
                fix,
            )
