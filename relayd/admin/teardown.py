"""Removing the slot and what else relayd made for it. The outbox and the events' topics are never touched.

The slot state is marked first and removed last, so an interrupted teardown keeps relays from starting, and can
be run again. Only the slot itself must go: anything else that cannot be removed is reported and skipped.
"""

from collections.abc import Iterator
from typing import NamedTuple

import psycopg
from confluent_kafka import KafkaException
from psycopg import sql

from relayd.admin import emit_function
from relayd.errors import CommandError, Fault, NeedsOperator, Reason, Transient
from relayd.kafka.admin import TIMEOUT, Cluster
from relayd.kafka.inspection import reach
from relayd.postgres import drift, slot_peek
from relayd.postgres.catalog import Slot, lock_key, read_catalog, read_slot
from relayd.postgres.connection import Connection, describe
from relayd.postgres.migrations import own_tables
from relayd.postgres.schema import SlotState, lock_schema, open_gap, read_slot_state
from relayd.relay.resume import StoredCheckpoints, address_of
from relayd.settings.model import Settings

BEGUN = "A teardown of this slot was begun. Run `relayd teardown` again to finish it."


class Step(NamedTuple):
    what: str
    statements: list[str]


class Teardown:
    """The constructor finds out what there is to remove, and changes nothing."""

    def __init__(self, conn: Connection, settings: Settings, slot_state: SlotState) -> None:
        self.kept: list[str] = []  # on purpose
        self.failed: list[str] = []  # each with the way to remove it
        self._conn, self._settings, self._slot_state = conn, settings, slot_state
        self._topic = address_of(settings.kafka, slot_state).topic
        if read_slot(conn, slot_state.slot) and not self._own_slot():
            self.kept.append(f"slot {slot_state.slot}, which is not of this database")
        self._cluster = self._find_cursor_topic()
        self._steps = [*self._publication(), *self._functions()]
        conn.configure({"lock_timeout": "5s"})

    def removals(self) -> list[str]:
        slot = self._slot_state.slot
        return [
            *([f"slot {slot}"] if self._own_slot() else []),
            *([f"topic {self._topic}"] if self._cluster else []),
            *(step.what for step in [*self._steps, *self._stored_state()]),
        ]

    def seize(self) -> None:
        """Take the slot lock, until the connection ends."""
        name = self._slot_state.slot
        free = self._conn.scalar("SELECT pg_try_advisory_lock(%s, %s)", lock_key(name))
        if not free or ((slot := self._own_slot()) and slot.active_pid):
            raise CommandError(
                f"Slot {name} is in use. Stop every relay, standbys too, then run this again. "
                "`relayd status` shows where the active one is."
            )

    def _own_slot(self) -> Slot | None:
        """A copy of a database on the same server has the state of the original's slot."""
        slot = read_slot(self._conn, self._slot_state.slot)
        return slot if slot and slot.here else None

    def undelivered(self) -> list[str]:
        """What would be lost, or might be. Call after `seize`."""
        slot_state = read_slot_state(self._conn, self._slot_state.slot)
        begun = slot_state and slot_state.open_gap and slot_state.open_gap.found == BEGUN
        if slot_state is None or begun or not slot_state.ready:
            return []
        losses = []
        query = "SELECT count(*) FROM relayd.dead_letters WHERE slot = %s"
        if count := self._conn.scalar(query, [slot_state.slot]):
            losses.append(f"Dead letters wait: {count}. Retry or discard them with `relayd dead-letters`.")
        catalog = read_catalog(self._conn, self._settings)
        gaps = list(drift.gaps(self._settings, slot_state, catalog))
        gaps += drift.unstreamed_rows(slot_state, catalog)
        if gaps:
            losses.append(f"Events may have been missed. {gaps[0]}")
        elif not self._own_slot():
            losses.append("The slot is another database's, so this one's events were not relayed.")
        elif (
            slot_state.resend or slot_state.backfilling or slot_peek.has_events(self._conn, self._slot_state)
        ):
            losses.append(
                "Some events are not yet delivered. Stop the writers, and run a relay until it catches up."
            )
        return losses

    def run(self) -> list[str]:
        """Returns what was removed. Call after `seize`."""
        conn, name, removed = self._conn, self._slot_state.slot, []
        with conn.transaction():  # a role that may not drop slots fails here, and changes nothing
            open_gap(conn, name, "teardown", BEGUN)
            if self._own_slot():
                conn.execute("SELECT pg_drop_replication_slot(%s)", [name])
                removed.append(f"slot {name}")
        if self._cluster:
            deletion = self._cluster.admin.delete_topics([self._topic], request_timeout=TIMEOUT)[self._topic]
            if error := deletion.exception():
                self._topic_stays(error.args[0].str())
            else:
                removed.append(f"topic {self._topic}")
        with conn.transaction():
            # Set-up of another slot takes the same lock.
            lock_schema(conn)
            conn.execute(
                "UPDATE relayd.slots SET made_publication = true WHERE %s AND publication_oid = %s::oid",
                [self._slot_state.made_publication, self._slot_state.publication_oid],
            )
            removed += [step.what for step in [*self._steps, *self._stored_state()] if self._attempt(step)]
        return removed

    def _attempt(self, step: Step) -> bool:
        try:
            with self._conn.transaction():
                for statement in step.statements:
                    self._conn.execute(statement)
        except (psycopg.ProgrammingError, psycopg.InternalError, psycopg.errors.LockNotAvailable) as error:
            script = " ".join(f"{statement};" for statement in step.statements)
            self.failed.append(f"{step.what}: {describe(error)}. Have a DBA run: {script}")
            return False
        return True

    def _find_cursor_topic(self) -> Cluster | None:
        """The cluster, if the cursor topic exists and belongs to this server, not to one that it was copied from."""
        kafka = self._settings.kafka
        if kafka.cursor_topic:
            self.kept.append(
                f"topic {kafka.cursor_topic}, which kafka.cursor_topic names and others may share"
            )
            return None
        try:
            if not kafka.bootstrap_servers:
                raise Transient(Reason.KAFKA, "kafka.bootstrap_servers is not set")
            cluster = reach(kafka)
            checkpoints = StoredCheckpoints(cluster, self._slot_state)
        except (Fault, KafkaException) as fault:
            if self._slot_state.has_checkpoint and self._slot_state.system_id == self._conn.system_id:
                self._topic_stays(str(fault))
            return None
        if checkpoints.newest is None or checkpoints.written_from(self._conn.instance):
            return checkpoints.topic and cluster
        self.kept.append(
            f"topic {self._topic}, which another server may be using: this one is a copy, or has restarted since a "
            f"relay last ran. If it is no copy, run: {self._deletion()}"
        )
        return None

    def _deletion(self) -> str:
        return f"kafka-topics.sh --bootstrap-server HOST:PORT --delete --topic {self._topic}"

    def _topic_stays(self, why: str) -> None:
        self.failed.append(f"topic {self._topic}: {why.rstrip('.')}. Run: {self._deletion()}")

    def _publication(self) -> Iterator[Step]:
        slot_state = self._slot_state
        found = self._conn.execute(
            """SELECT quote_ident(pubname), (SELECT string_agg(slot, ', ') FROM relayd.slots
                                             WHERE publication_oid = p.oid AND slot <> %s)
               FROM pg_publication p WHERE oid = %s::oid""",
            [slot_state.slot, slot_state.publication_oid],
        )
        for name, others in found.fetchall():
            if others:
                self.kept.append(f"publication {name}, which slot {others} uses too")
            elif not slot_state.made_publication:
                self.kept.append(f"publication {name}, which relayd did not make")
            else:
                yield Step(f"publication {name}", [f"DROP PUBLICATION {name}"])

    def _functions(self) -> Iterator[Step]:
        found = self._conn.execute(
            """SELECT format('%%s.%%I', pronamespace::regnamespace, proname), p.oid::regprocedure::text
               FROM pg_proc p JOIN pg_description d ON (d.classoid, d.objoid) = ('pg_proc'::regclass, p.oid)
               WHERE description = %s ORDER BY 1""",
            [emit_function.comment(self._slot_state.slot)],
        )
        for name, signature in found.fetchall():
            yield Step(f"function {name}", [f"DROP FUNCTION {signature}"])

    def _stored_state(self) -> Iterator[Step]:
        """Nothing cascades: the outbox itself may be in this schema, and a user's view may depend on it."""
        conn, slot, tables = self._conn, self._slot_state.slot, own_tables(self._slot_state.format)[::-1]
        deletions = [
            f"DELETE FROM relayd.{t} WHERE slot = {sql.quote(slot)}" for t in tables if t != "format"
        ]
        yield Step(f"the records of slot {slot} in schema relayd, dead letters included", deletions)
        last, shared = conn.one(
            """SELECT NOT EXISTS (SELECT FROM relayd.slots WHERE slot <> %s),
                      EXISTS (SELECT FROM pg_depend d WHERE refclassid = 'pg_namespace'::regclass
                              AND refobjid = 'relayd'::regnamespace AND deptype = 'n'
                              AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = d.objid AND deptype = 'i')
                              AND NOT (classid = 'pg_class'::regclass AND objid = ANY (%s::regclass[])))""",
            [slot, [f"relayd.{table}" for table in tables]],
        )
        drop = f"DROP TABLE {', '.join(f'relayd.{table}' for table in tables)}"
        if last and shared:
            yield Step("relayd's tables", [drop])
        elif last:
            yield Step("schema relayd", [drop, "DROP SCHEMA relayd"])


def find(conn: Connection, settings: Settings) -> Teardown | None:
    """None if there is nothing of relayd's."""
    name = settings.postgres.slot
    if slot_state := read_slot_state(conn, name):
        return Teardown(conn, settings, slot_state)
    if read_slot(conn, name):
        raise NeedsOperator(
            Reason.SLOT_UNKNOWN,
            f"Slot {name} exists, but database {conn.info.dbname} has no state for it, so it may be another "
            f"program's. If you are sure that it is not: `SELECT pg_drop_replication_slot('{name}');`",
        )
    return None
