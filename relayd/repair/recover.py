"""Coming back from a gap: a new slot, and a request that sends what the topics lack ahead of it.

It holds the slot's lock throughout, and `gap` is set from before the first change until after the last. So no
relay streams and nothing is pruned meanwhile, and an interrupted run is simply run again. The missed rows are
copied into the request, which every holder carries out before it streams.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice

import structlog
from msgspec.structs import replace

from relayd.core.checkpoint import CursorRecord
from relayd.core.lsn import format_lsn
from relayd.deadletters.store import Store, drop_positions, take_over
from relayd.errors import CommandError, Effect, NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import LARGEST_REQUEST, Cluster
from relayd.kafka.producer import TransactionalPublisher
from relayd.mapping import type_oids
from relayd.postgres import drift, mapping_versions, migrations, partitions, provision, skipped_rows
from relayd.postgres.catalog import Catalog, Table, read_catalog
from relayd.postgres.connection import Connection, connect
from relayd.postgres.rows import Ordered, connect_for_reading, quoted
from relayd.postgres.schema import (
    OutboxRecord,
    SlotRecord,
    newest_letter,
    open_gap,
    read_record,
    require_set_up,
    update_outbox,
    update_slot,
)
from relayd.postgres.slot_lock import Holder
from relayd.relay.resume import Checkpoints, resume_point
from relayd.repair import key_order as is_
from relayd.repair import requests
from relayd.repair.compare import Comparison
from relayd.repair.expected import Loss
from relayd.repair.key_order import Event, Expected, History
from relayd.repair.reconciliation import Findings, Survey, chosen_events
from relayd.repair.row_filter import Choice
from relayd.repair.verify import Agree, Report
from relayd.settings.model import Settings
from relayd.text import spell_count

log = structlog.get_logger()

FLAG = "--accept-unknown"
_UNDER_WAY = "`relayd recover` has begun and not ended. If it is no longer running, run it again."
_MAYBE_MISSED = is_.UNCONFIRMED | is_.UNDATED
_STREAMING = 1.0  # seconds for which a relay must stream to count as sound


@dataclass
class Recovery(Report):
    gaps: list[str] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)  # why more may have been missed than the table shows
    recovered: bool = False


def recover(settings: Settings, *, dry_run: bool, accept_unknown: bool, agree: Agree) -> Recovery:
    slot, report = settings.postgres.slot, Recovery()
    cluster = Cluster(settings.kafka)
    cluster.require_reachable()
    with closing(connect(settings.postgres)) as conn, closing(Holder(settings.postgres)) as holder:
        require_set_up(conn, slot)
        held = _take_slot(conn, holder, settings)
        record, catalog = _read(conn, settings)
        checkpoints, cursor = Checkpoints(cluster, record), None
        if held:
            cursor = _find_gaps(
                conn, holder, checkpoints, settings, record, catalog, report, fence=not dry_run
            )
        if not report.gaps:
            report.request = None if dry_run else record.resend
            return report
        if not dry_run:
            migrations.migrate(conn)
        provision.follow_renames(conn, settings, record, catalog)
        record, catalog = _read(conn, settings)
        recovery = _Run(conn, holder, settings, record, report, accept_unknown or dry_run)
        recovery.check(catalog, cursor)
        if dry_run:
            recovery.rehearse(catalog)
        else:
            recovery.run(checkpoints, cursor, agree)
    return report


def _read(conn: Connection, settings: Settings) -> tuple[SlotRecord, Catalog]:
    record = read_record(conn, settings.postgres.slot)
    if record is None or not record.ready:
        raise NeedsOperator(
            Reason.NOT_SET_UP, f"Slot {settings.postgres.slot} was never set up. Run `relayd setup`."
        )
    return record, read_catalog(conn, settings)


def _take_slot(conn: Connection, holder: Holder, settings: Settings) -> bool:
    """False if a relay is streaming from it and has no reason to stop. Halted ones hold it only briefly."""
    began = unsound_at = time.monotonic()
    while not holder.acquire(wait=0.1):
        record, catalog = _read(conn, settings)
        now, streamer = time.monotonic(), catalog.slot and catalog.slot.active_pid
        if streamer != catalog.server.holder_pid or next(drift.gaps(settings, record, catalog), None):
            unsound_at = now
        if now - unsound_at > _STREAMING:
            return False
        if now - began > settings.postgres.sender_timeout + settings.kafka.stall_timeout:
            raise CommandError(
                f"Postgres process {catalog.server.holder_pid} holds slot {record.slot} and does not let go. It may "
                "be another `relayd recover`, or a relay with another config. Stop that, then run this again.",
            )
    return True


def _find_gaps(
    conn: Connection,
    holder: Holder,
    checkpoints: Checkpoints,
    settings: Settings,
    record: SlotRecord,
    catalog: Catalog,
    report: Recovery,
    *,
    fence: bool,
) -> CursorRecord | None:
    """Whatever would stop a relay. Returns Kafka's checkpoint, if there is a sound one."""
    faults = list(drift.faults(settings, record, catalog))
    if (
        faults and faults[0].reason.effect is Effect.RECOVER
    ):  # it then sends a doubted partition's rows along with the rest
        faults = [fault for fault in faults if fault.reason != Reason.UNSTREAMED_ROWS]
    for fault in faults:
        if fault.reason.effect is not Effect.RECOVER:
            raise fault
    cursor, identity = None, holder.identify()
    checkpoints.require_no_other_relay(identity.instance)
    try:
        if fence and record.delivery == "exactly_once" and checkpoints.written_from(identity.instance):
            with closing(
                TransactionalPublisher(settings.kafka, LARGEST_REQUEST, checkpoints.address)
            ) as publisher:
                publisher.fence()  # ends the last relay's transaction, which otherwise has to time out
        stored = checkpoints.current(consumer.OPEN_TRANSACTION)
        if stored and stored.last_letter <= newest_letter(
            conn, record.slot
        ):  # or it names letters that are lost
            cursor = stored
        checkpoints.require_original(identity)
        if not faults:
            resume_point(conn, record, identity, stored)
    except NeedsOperator as fault:
        if fault.reason.effect is not Effect.RECOVER:
            raise
        faults.append(fault)
    report.gaps = list(dict.fromkeys(fault.found for fault in faults))
    return cursor


class _Run:
    def __init__(
        self,
        conn: Connection,
        holder: Holder,
        settings: Settings,
        record: SlotRecord,
        report: Recovery,
        accept_unknown: bool,
    ) -> None:
        self._conn = conn
        self._holder = holder
        self._settings = settings
        self._record = record
        self._report = report
        self._accept_unknown = accept_unknown
        self._system_id = holder.identify().system_id
        self._same_cluster = self._system_id == record.system_id
        self._reused_ids = 0
        self._losses: dict[str, Loss] = {}
        self._renumbered: list[str] = []  # outboxes whose new table may use the old one's ids again

    def check(self, catalog: Catalog, cursor: CursorRecord | None) -> None:
        """All that can be refused without reading the topics."""
        settings, unknowns = self._settings, self._report.unknowns
        drift.require_mappable(settings, catalog)
        mark = cursor.mark if cursor else self._record.mark
        # Unlike a lost slot, these can let a later event through.
        gaps = drift.gaps(settings, self._record, catalog)
        hidden = any(gap.reason in (Reason.PUBLICATION_CHANGED, Reason.TABLE_CHANGED) for gap in gaps)
        had_events = bool(self._record.delivered_xid or (mark and mark.commit_lsn))
        for outbox in self._record.outboxes:
            config, table = settings.outboxes.get(outbox.name), catalog.tables.get(outbox.name)
            if config is None:
                raise NeedsOperator(
                    Reason.OUTBOX_MISSING, f"The config lacks outbox {outbox.name}. Put it back first."
                )
            if table is None:
                unknowns.append(
                    f"Outbox {outbox.name} is of logical messages, which leave no rows to send again."
                )
                continue
            Ordered.of(self._conn, outbox.name, config, table, needed=True)
            deleted, updated = _changes(self._conn, table)
            # A failover clears the statistics, and an empty table names no topics to look for evidence on.
            if had_events and not self._conn.one(f"SELECT EXISTS (TABLE {table.name})".encode())[0]:
                deleted += 1
            self._losses[outbox.name] = Loss(
                self._record.delivered_xid if self._same_cluster else None, not (updated or hidden)
            )
            if self._same_cluster and table.oid != outbox.table_oid:
                unknowns.append(f"{table.name} is a new table, and the old one may have had unsent rows.")
                if any(c.type_oid in type_oids.INTEGERS for c in table.layout if c.name in outbox.skipped_by):
                    self._renumbered.append(outbox.name)
            elif deleted and not config.retention:
                unknowns.append(
                    f"Rows get deleted from {table.name}, and one that was missed leaves no trace."
                )
        self._require_known()

    def _require_known(self) -> None:
        if self._report.unknowns and not self._accept_unknown:
            reasons = "".join(f"\n  {reason}" for reason in self._report.unknowns)
            raise CommandError(
                f"relayd cannot know all that was missed:{reasons}\nNothing was sent, and the slot was not replaced. "
                f"To send what can be known and give up the rest, pass {FLAG}.",
            )

    def rehearse(self, catalog: Catalog) -> None:
        with closing(connect_for_reading(self._settings.postgres)) as reader, reader.transaction():
            reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT")
            with self._survey(reader, catalog):
                pass

    def run(self, checkpoints: Checkpoints, cursor: CursorRecord | None, agree: Agree) -> None:
        conn, holder, slot = self._conn, self._holder, self._record.slot
        with conn.transaction():
            open_gap(conn, slot, "recovering", _UNDER_WAY)
            epoch = take_over(conn, slot, checkpoints.newest.epoch if checkpoints.newest else 0)
        with ExitStack() as undo:
            undo.callback(self._restore_gap)
            Store(slot, epoch).reconcile(conn, cursor if self._record.delivery == "exactly_once" else None)
            made_publication = self._mend_publication()
            catalog = read_catalog(conn, self._settings)
            log.info("making a slot, once any open transactions end")
            with (
                closing(connect_for_reading(self._settings.postgres)) as reader,
                holder.cut(reader) as cut,
                self._survey(reader, catalog) as survey,
            ):
                if not agree(self._report):
                    return
                undo.pop_all()
                requests.abandon(conn, slot)
                if survey.planned:
                    self._report.request = survey.submit("recover")
        if read_catalog(conn, self._settings).slot:
            conn.execute("SELECT pg_drop_replication_slot(%s)", [slot])
        holder.keep(cut)
        holder.drop(cut)
        if conn.info.server_version >= 170000:
            holder.enable_failover()
        with conn.transaction():
            self._start_afresh(catalog, made_publication, cut.lsn)
            if not checkpoints.written_from(conn.instance):
                self._leave_cursor_topic(checkpoints)
        self._report.recovered = True

    def _leave_cursor_topic(self, checkpoints: Checkpoints) -> None:
        """This server may be a copy, so from now on it has a cursor topic and a transactional id of its own."""
        update_slot(self._conn, self._record.slot, cursor_id=secrets.token_hex(8))
        drop_positions(self._conn, self._record.slot)
        if checkpoints.topic and not self._settings.kafka.cursor_topic:
            self._report.notes.append(
                f"This relay no longer uses topic {checkpoints.address.topic}. Delete it once the server that this "
                "one replaces is gone for good."
            )

    def _restore_gap(self) -> None:
        """Nothing that showed the gap has been touched."""
        if not self._conn.closed:
            update_slot(self._conn, self._record.slot, gap=self._record.gap)

    def _mend_publication(self) -> bool:
        """Returns whether the publication is relayd's own."""
        conn, record = self._conn, self._record
        # An outbox that has yet to join does so as usual, when a relay next starts.
        joined = {outbox.name: self._settings.outboxes[outbox.name] for outbox in record.outboxes}
        settings = self._settings.model_copy(update={"outboxes": joined})
        found = read_catalog(conn, settings).publication
        with conn.transaction():
            if found and not found.inserts:
                name = quoted(settings.postgres.publication)
                provision.run_or_explain(conn, [f"ALTER PUBLICATION {name} SET (publish = 'insert')"])
            provision.run_or_explain(
                conn, provision.needs_of(conn, settings, read_catalog(conn, settings)).statements
            )
        return found is None or (
            record.made_publication and record.publication == settings.postgres.publication
        )

    @contextmanager
    def _survey(self, reader: Connection, catalog: Catalog) -> Iterator[Survey]:
        report, findings = self._report, Findings(20)
        record = replace(
            self._record, outboxes=[self._as_surveyed(o, catalog) for o in self._record.outboxes]
        )
        with Survey(reader, self._settings, record, catalog.tables, ordered=True) as survey:
            comparison = survey.compare(Choice(), "all", losses=self._losses)
            for key in comparison.histories():
                for event, row in chosen_events(key):
                    report.counts[event.verdict] += 1
                    if event.verdict == is_.MISSING:
                        findings.add(event.verdict, row)
                    elif event.verdict == is_.ALTERED and row.flags & _MAYBE_MISSED:
                        self._reused_ids += 1
                self._plan(survey, key)
            report.rows = sum(each.rows for each in survey.expectations.values())
            report.counts += comparison.counts
            report.findings, report.planned = findings.listed(), survey.planned
            self._note_strays(comparison)
            self._require_known()
            yield survey

    def _as_surveyed(self, outbox: OutboxRecord, catalog: Catalog) -> OutboxRecord:
        table = catalog.tables.get(outbox.name)
        if outbox.name in self._renumbered:
            return replace(outbox, skipped_by=[])
        if not (table and self._same_cluster and table.oid == outbox.table_oid and self._record.format > 1):
            return outbox
        suspects = partitions.suspects(self._conn, outbox, table)  # with no slot, they cannot be cleared
        doubted = {oid: replace(leaf, doubted=True) for oid, leaf in suspects.items()}
        return replace(outbox, leaves=outbox.leaves | doubted)

    def _plan(self, survey: Survey, key: History) -> None:
        def lacking(event: Event) -> bool:  # or left out of order by a replay that the gap cut short
            return event.verdict == is_.MISSING or (event.verdict == is_.MISORDERED and key.ends_with_replay)

        events = key.onwards_from(lacking, is_.is_due)
        relayed = max((at + 1 for at, event in enumerate(events) if event.last), default=0)
        start = 0
        if survey.obstacle(islice(events, relayed)):
            self._report.obstructed_keys += 1
            start = relayed

        def behind_letters(row: Expected | None) -> bool:
            """Dead letters are older than what the slot missed, but newer than what Kafka lost."""
            return bool(
                row and (not key.waiting or not row.topic or row.flags & (_MAYBE_MISSED | is_.BARRED))
            )

        newest = (at >= relayed and behind_letters(event.row) for at, event in enumerate(events))
        survey.plan(islice(events, start, None), islice(newest, start, None))

    def _note_strays(self, comparison: Comparison) -> None:
        outboxes = self._settings.outboxes
        for topic, count in comparison.strays.items():
            if not all(outboxes[name].retention for name in comparison.outboxes[topic]):
                self._report.unknowns.append(
                    f"Topic {topic} has {spell_count(count, 'event')} that no row accounts for: rows were deleted, "
                    "events went by other routes, or this server never had them."
                )
        if self._reused_ids:
            self._report.unknowns.append(
                f"{spell_count(self._reused_ids, 'row differs', 'rows differ')} from the record with the same id: rows "
                "were updated, or ids were used again after a restore. Afterwards, `relayd verify` lists such rows "
                "and `--repair` sends them."
            )
        if keys := self._report.obstructed_keys:
            self._report.unknowns.append(
                f"{spell_count(keys, 'key lacks', 'keys lack')} an event that cannot be sent in order: later ones "
                "cannot be sent again after it."
            )

    def _start_afresh(self, catalog: Catalog, made_publication: bool, slot_lsn: int) -> None:
        conn, settings, slot = self._conn, self._settings, self._record.slot
        for outbox in self._record.outboxes:
            table = catalog.tables.get(outbox.name)
            messages = {"source": settings.outboxes[outbox.name].messages, "table_oid": None}
            source = provision.table_identity(table) if table else messages
            update_outbox(conn, slot, outbox.name, backfill=False, start_lsn="0/0", **source)
            partitions.save(conn, slot, outbox.name, table.leaves if table else {}, outbox.leaves)
        for name in self._renumbered:
            skipped_rows.forget(conn, slot, name)
        mapping_versions.note_routes(conn, slot, settings.outboxes)
        if not self._same_cluster:
            mapping_versions.renumber(conn, slot)
        update_slot(
            conn,
            slot,
            generation=provision.new_generation(),
            system_id=self._system_id,
            publication=settings.postgres.publication,
            made_publication=made_publication,
            created_lsn=format_lsn(slot_lsn),
            cursor_epoch=0,  # with this delivery, that says that the new slot has no checkpoint yet
            delivery="at_least_once",
            mark=None,
            gap=None,
            halt=None,
            **provision.publication_identity(catalog),
        )


def _changes(conn: Connection, table: Table) -> tuple[int, int]:
    """How many rows were deleted and updated, as far back as the server's statistics go."""
    deleted, updated = conn.one(
        """SELECT sum(pg_stat_get_tuples_deleted(oid)), sum(pg_stat_get_tuples_updated(oid))
           FROM unnest(%s::oid[]) AS oid""",
        [[table.oid, *table.descendants]],
    )
    return int(deleted), int(updated)
