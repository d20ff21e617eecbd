"""Recovering from a gap: a new slot, and a request that first sends what the topics lack.

It holds the slot lock throughout, and `gap` is set from before the first change until after the last. So no
relay streams and nothing is pruned meanwhile, and an interrupted run is simply run again. The missed rows are
copied into the request, which any leader carries out before it streams.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice

import structlog
from msgspec.structs import replace

from relayd.core.checkpoint import CheckpointRecord
from relayd.core.lsn import format_lsn
from relayd.deadletters.store import Store, drop_positions
from relayd.errors import CommandError, Effect, NeedsOperator, Reason
from relayd.kafka import consumer
from relayd.kafka.admin import LARGEST_REQUEST, Cluster
from relayd.kafka.producer import TransactionalProducer
from relayd.mapping import type_oids
from relayd.postgres import drift, mapping_versions, migrations, partitions, provision, schema, skipped_rows
from relayd.postgres.catalog import Catalog, Table, read_catalog
from relayd.postgres.connection import Connection, connect
from relayd.postgres.fencing import take_over
from relayd.postgres.rows import Ordered, connect_for_reading, quoted, read_snapshot
from relayd.postgres.schema import OutboxState, SlotState, update_outbox, update_slot
from relayd.postgres.slot_lock import SlotLock
from relayd.relay.resume import StoredCheckpoints, resume_point
from relayd.repair import key_order, requests
from relayd.repair.compare import Comparison
from relayd.repair.expected import Loss
from relayd.repair.key_order import Expected, KeyEvent, KeyHistory
from relayd.repair.reconciliation import Discrepancies, Reconciliation, chosen_events
from relayd.repair.repartitions import restore_counts
from relayd.repair.row_filter import RowFilter
from relayd.repair.verify import Agree, Report
from relayd.settings.model import Settings
from relayd.text import format_count

log = structlog.get_logger()

FLAG = "--accept-unknown"
_UNDER_WAY = "`relayd recover` has begun and not ended. If it is no longer running, run it again."
_MAYBE_MISSED = key_order.UNCONFIRMED | key_order.UNDATED
# Unlike a lost slot, these gaps can skip an event and still deliver a later one.
_HIDING = (Reason.PUBLICATION_CHANGED, Reason.TABLE_CHANGED, Reason.UNSTREAMED_ROWS)
_STREAMING = 1.0  # seconds for which a relay must stream to count as healthy


@dataclass
class Recovery(Report):
    gaps: list[str] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)  # why more may have been missed than the table shows
    recovered: bool = False


def recover(settings: Settings, *, dry_run: bool, accept_unknown: bool, agree: Agree) -> Recovery:
    slot, report = settings.postgres.slot, Recovery()
    cluster = Cluster(settings.kafka)
    cluster.require_reachable()
    with connect(settings.postgres) as conn, closing(SlotLock(settings.postgres)) as slot_lock:
        schema.require_set_up(conn, slot)
        held = _take_slot(conn, slot_lock, settings)
        slot_state, catalog = _read(conn, settings)
        checkpoints, committed = StoredCheckpoints(cluster, slot_state), None
        if held:
            committed = _find_gaps(
                conn, slot_lock, checkpoints, settings, slot_state, catalog, report, fence=not dry_run
            )
        if not report.gaps:
            report.request = None if dry_run else slot_state.resend
            return report
        if not dry_run:
            migrations.migrate(conn)
        provision.follow_renames(conn, settings, slot_state, catalog)
        slot_state, catalog = _read(conn, settings)
        recovery = _Run(conn, slot_lock, settings, slot_state, report, accept_unknown or dry_run)
        recovery.check(catalog, committed)
        if dry_run:
            recovery.rehearse(catalog)
        else:
            restore_counts(conn, cluster, slot)
            recovery.run(checkpoints, committed, agree)
    return report


def _read(conn: Connection, settings: Settings) -> tuple[SlotState, Catalog]:
    slot_state = schema.read_slot_state(conn, settings.postgres.slot)
    if slot_state is None or not slot_state.ready:
        raise NeedsOperator(
            Reason.NOT_SET_UP, f"Slot {settings.postgres.slot} was never set up. Run `relayd setup`."
        )
    return slot_state, read_catalog(conn, settings)


def _take_slot(conn: Connection, slot_lock: SlotLock, settings: Settings) -> bool:
    """Take the slot lock. False if a healthy relay is streaming; a halted one holds it only briefly."""
    began = unsound_at = time.monotonic()
    while not slot_lock.acquire(wait=0.1):
        slot_state, catalog = _read(conn, settings)
        now, streamer = time.monotonic(), catalog.slot and catalog.slot.active_pid
        if streamer != catalog.server.leader_pid or next(drift.gaps(settings, slot_state, catalog), None):
            unsound_at = now
        if now - unsound_at > _STREAMING:
            return False
        if now - began > settings.postgres.sender_timeout + settings.kafka.stall_timeout:
            raise CommandError(
                f"Postgres process {catalog.server.leader_pid} holds slot {slot_state.slot} and keeps it. It may "
                "be another `relayd recover`, or a relay with another config. Stop that, then run this again."
            )
    return True


def _find_gaps(
    conn: Connection,
    slot_lock: SlotLock,
    checkpoints: StoredCheckpoints,
    settings: Settings,
    slot_state: SlotState,
    catalog: Catalog,
    report: Recovery,
    *,
    fence: bool,
) -> CheckpointRecord | None:
    """Report whatever would halt a relay. Returns Kafka's checkpoint, if there is a usable one."""
    faults = list(drift.faults(settings, slot_state, catalog))
    for fault in faults:
        if fault.reason.effect is not Effect.RECOVER:
            raise fault
    committed, identity = None, slot_lock.identify()
    checkpoints.require_no_other_relay(identity.instance)
    try:
        if fence and slot_state.delivery == "exactly_once" and checkpoints.written_from(identity.instance):
            with closing(
                TransactionalProducer(settings.kafka, LARGEST_REQUEST, checkpoints.address)
            ) as producer:
                producer.fence()  # ends the last relay's transaction, which otherwise has to time out
        stored = checkpoints.current(consumer.OPEN_TRANSACTION)
        # Otherwise the checkpoint refers to dead letters that were lost.
        if stored and stored.last_letter <= schema.newest_letter(conn, slot_state.slot):
            committed = stored
        checkpoints.require_original(identity)
        if not faults:
            resume_point(conn, slot_state, identity, stored)
    except NeedsOperator as fault:
        if fault.reason.effect is not Effect.RECOVER:
            raise
        faults.append(fault)
    report.gaps = list(dict.fromkeys(fault.found for fault in faults))
    return committed


@dataclass
class _Run:
    _conn: Connection
    _slot_lock: SlotLock
    _settings: Settings
    _slot_state: SlotState
    _report: Recovery
    _accept_unknown: bool

    def __post_init__(self) -> None:
        self._system_id = self._slot_lock.identify().system_id
        self._same_cluster = self._system_id == self._slot_state.system_id
        self._reused_ids = 0
        self._losses: dict[str, Loss] = {}
        self._renumbered: list[str] = []  # outboxes whose new table may use the old one's ids again

    def check(self, catalog: Catalog, committed: CheckpointRecord | None) -> None:
        """The checks that need no reading of topics."""
        settings, unknowns = self._settings, self._report.unknowns
        drift.require_mappable(settings, catalog)
        checkpoint = committed.checkpoint if committed else self._slot_state.checkpoint
        gaps = drift.faults(settings, self._slot_state, catalog)
        hidden = any(gap.reason in _HIDING for gap in gaps)
        had_events = bool(self._slot_state.delivered_xid or (checkpoint and checkpoint.commit_lsn))
        for outbox in self._slot_state.outboxes:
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
            unknowns += [
                f"{leaf.name} was detached, and may have unsent rows."
                for leaf in partitions.detached(outbox, table).values()
            ]
            deleted, updated = _changes(self._conn, table)
            # A failover clears the statistics, and an empty table names no topics to search, so assume deletes.
            if had_events and not self._conn.scalar(f"SELECT EXISTS (TABLE {table.name})"):
                deleted += 1
            self._losses[outbox.name] = Loss(
                self._slot_state.delivered_xid if self._same_cluster else None, not (updated or hidden)
            )
            if self._same_cluster and table.oid != outbox.table_oid:
                unknowns.append(f"{table.name} is a new table, and the old one may have had unsent rows.")
                if any(
                    c.type_oid in type_oids.INTEGERS for c in table.columns if c.name in outbox.skipped_by
                ):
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
                f"To send what can be known and give up the rest, pass {FLAG}."
            )

    def rehearse(self, catalog: Catalog) -> None:
        with read_snapshot(self._settings.postgres) as reader, self._reconcile(reader, catalog):
            pass

    def run(self, checkpoints: StoredCheckpoints, committed: CheckpointRecord | None, agree: Agree) -> None:
        conn, slot_lock, slot = self._conn, self._slot_lock, self._slot_state.slot
        with conn.transaction():
            schema.open_gap(conn, slot, "recovering", _UNDER_WAY)
            epoch = take_over(conn, slot, checkpoints.newest.epoch if checkpoints.newest else 0)
        with ExitStack() as undo:
            undo.callback(self._restore_gap)
            Store(slot, epoch).reconcile(
                conn, committed if self._slot_state.delivery == "exactly_once" else None
            )
            made_publication = self._repair_publication()
            catalog = read_catalog(conn, self._settings)
            log.info("making a slot, once any open transactions end")
            with (
                connect_for_reading(self._settings.postgres) as reader,
                slot_lock.export_snapshot(reader) as snapshot,
                self._reconcile(reader, catalog) as reconciliation,
            ):
                if not agree(self._report):
                    return
                undo.pop_all()
                requests.abandon(conn, slot)
                if reconciliation.planned:
                    self._report.request = reconciliation.submit("recover")
        if read_catalog(conn, self._settings).slot:
            conn.execute("SELECT pg_drop_replication_slot(%s)", [slot])
        slot_lock.keep(snapshot)
        slot_lock.drop(snapshot)
        if conn.info.server_version >= 170000:
            slot_lock.enable_failover()
        with conn.transaction():
            self._start_afresh(catalog, made_publication, snapshot.lsn)
            if not checkpoints.written_from(conn.instance):
                self._leave_cursor_topic(checkpoints)
        self._report.recovered = True

    def _leave_cursor_topic(self, checkpoints: StoredCheckpoints) -> None:
        """This server may be a copy, so from now on it has a cursor topic and a transactional id of its own."""
        update_slot(self._conn, self._slot_state.slot, cursor_id=secrets.token_hex(8))
        drop_positions(self._conn, self._slot_state.slot)
        if checkpoints.topic and not self._settings.kafka.cursor_topic:
            self._report.notes.append(
                f"This relay no longer uses topic {checkpoints.address.topic}. Delete it once the server that this "
                "one replaces is gone for good."
            )

    def _restore_gap(self) -> None:
        """Undo `open_gap`. The evidence of the original gap is still untouched."""
        if not self._conn.closed:
            update_slot(self._conn, self._slot_state.slot, gap=self._slot_state.gap)

    def _repair_publication(self) -> bool:
        """Returns whether the publication is relayd's own."""
        conn, slot_state = self._conn, self._slot_state
        # An outbox that has yet to join does so as usual, when a relay next starts.
        joined = {outbox.name: self._settings.outboxes[outbox.name] for outbox in slot_state.outboxes}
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
            slot_state.made_publication and slot_state.publication == settings.postgres.publication
        )

    @contextmanager
    def _reconcile(self, reader: Connection, catalog: Catalog) -> Iterator[Reconciliation]:
        report, findings = self._report, Discrepancies(20)
        slot_state = replace(
            self._slot_state, outboxes=[self._as_reconciled(o, catalog) for o in self._slot_state.outboxes]
        )
        with Reconciliation(
            reader, self._settings, slot_state, catalog.tables, ordered=True
        ) as reconciliation:
            comparison = reconciliation.compare(RowFilter(), "all", losses=self._losses)
            for key in comparison.histories():
                for event, row in chosen_events(key):
                    report.counts[event.verdict] += 1
                    if event.verdict == key_order.MISSING:
                        findings.add(event.verdict, row)
                    elif event.verdict == key_order.ALTERED and row.flags & _MAYBE_MISSED:
                        self._reused_ids += 1
                self._plan(reconciliation, key)
            report.rows = sum(each.rows for each in reconciliation.expectations.values())
            report.counts += comparison.counts
            report.findings, report.planned = findings.listed(), reconciliation.planned
            self._note_strays(comparison)
            self._require_known()
            yield reconciliation

    def _as_reconciled(self, outbox: OutboxState, catalog: Catalog) -> OutboxState:
        table = catalog.tables.get(outbox.name)
        if outbox.name in self._renumbered:
            return replace(outbox, skipped_by=[])
        if not (
            table and self._same_cluster and table.oid == outbox.table_oid and self._slot_state.format > 1
        ):
            return outbox
        # There is no slot to check them against.
        suspects = partitions.suspects(self._conn, outbox, table, self._slot_state.delivered_xid)
        doubted = {oid: replace(leaf, doubted=True) for oid, leaf in suspects.items()}
        return replace(outbox, leaves=outbox.leaves | doubted)

    def _plan(self, reconciliation: Reconciliation, key: KeyHistory) -> None:
        def lacking(event: KeyEvent) -> bool:  # or left out of order by a replay that the gap interrupted
            return event.verdict == key_order.MISSING or (
                event.verdict == key_order.MISORDERED and key.ends_with_replay
            )

        events = key.onwards_from(lacking, key_order.is_due)
        relayed = max((at + 1 for at, event in enumerate(events) if event.last), default=0)
        start = 0
        if reconciliation.obstacle(islice(events, relayed)):
            self._report.obstructed_keys += 1
            start = relayed

        def after_dead_letters(row: Expected | None) -> bool:
            """Dead letters are older than what the slot missed, but newer than what Kafka lost."""
            return bool(
                row and (not key.waiting or not row.topic or row.flags & (_MAYBE_MISSED | key_order.BARRED))
            )

        newest = (at >= relayed and after_dead_letters(event.row) for at, event in enumerate(events))
        reconciliation.plan(islice(events, start, None), islice(newest, start, None))

    def _note_strays(self, comparison: Comparison) -> None:
        outboxes = self._settings.outboxes
        for topic, count in comparison.strays.items():
            if not all(outboxes[name].retention for name in comparison.outboxes[topic]):
                self._report.unknowns.append(
                    f"Topic {topic} has {format_count(count, 'event')} that no row accounts for: rows were deleted, "
                    "events went by other routes, or this server never had them."
                )
        if self._reused_ids:
            self._report.unknowns.append(
                f"{format_count(self._reused_ids, 'row differs', 'rows differ')} from the record with its id: rows "
                "were updated, or ids were used again after a restore. Afterwards, `relayd verify` lists such rows "
                "and `--repair` sends them."
            )
        if keys := self._report.obstructed_keys:
            self._report.unknowns.append(
                f"{format_count(keys, 'key lacks', 'keys lack')} an event that cannot be sent in order: later ones "
                "cannot be sent again after it."
            )

    def _start_afresh(self, catalog: Catalog, made_publication: bool, slot_lsn: int) -> None:
        conn, settings, slot = self._conn, self._settings, self._slot_state.slot
        for outbox in self._slot_state.outboxes:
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
            cursor_epoch=0,  # with at_least_once, this means that the slot has no checkpoint yet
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
