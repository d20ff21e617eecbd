"""Starting a session: shutting out the last holder, finding where to resume, and wiring the parts together."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from relayd.backfill.job import Backfill
from relayd.backfill.scan import start_streams
from relayd.core.ack_tracker import Cursor
from relayd.core.checkpoint import CursorRecord, position_generation
from relayd.core.dispatch import Dispatcher
from relayd.core.lsn import parse_lsn
from relayd.core.read_pacer import Pacer
from relayd.core.stream_reader import Origin, Reader
from relayd.deadletters.job import Releaser
from relayd.deadletters.store import Store, drop_positions, take_over
from relayd.errors import Reason, Transient
from relayd.kafka.admin import Cluster
from relayd.kafka.cursor_topic import ensure_topic
from relayd.kafka.producer import Publisher, TransactionalPublisher
from relayd.postgres import mapping_versions, migrations, partitions
from relayd.postgres.catalog import read_catalog, read_server
from relayd.postgres.connection import Connection
from relayd.postgres.drift import require_intact
from relayd.postgres.partition_counts import read_counts
from relayd.postgres.replication import Stream
from relayd.postgres.schema import SlotRecord, require_set_up, update_slot
from relayd.postgres.slot_lock import Holder, Identity
from relayd.relay.committer import Settler, TransactionalSettler
from relayd.relay.database import StoreAccess
from relayd.relay.monitor import Monitor
from relayd.relay.partition_review import PartitionReview
from relayd.relay.resume import Checkpoints, confirmed_position, resume_point
from relayd.relay.route_switch import Reloader
from relayd.relay.sender import Feed
from relayd.relay.session import Session
from relayd.relay.state import Routes, State
from relayd.relay.tasks import Job
from relayd.relay.topic_cache import TopicWatch
from relayd.relay.wal_consumer import Intake
from relayd.repair.delivered_xid import Bookkeeper
from relayd.repair.job import Resender
from relayd.settings.model import Settings


@contextmanager
def open_session(
    state: State,
    monitor: Monitor,
    cluster: Cluster,
    conn: Connection,
    holder: Holder,
    *,
    streaming: bool,
    stand_in: bool = False,
) -> Iterator[Session]:
    """`conn` is closed before the session starts. Leaving the block purges and drops the producer.

    A stand-in sends what an operator asked for, and reads nothing from the stream.
    """
    settings, routes, slot = state.settings, state.routes, state.settings.postgres.slot
    identity, checkpoints = holder.identify(), Checkpoints(cluster, require_set_up(conn, slot))
    checkpoints.require_original(identity, state.epoch)
    migrations.migrate(conn)
    store = Store(slot, take_over(conn, slot, checkpoints.newest.epoch if checkpoints.newest else 0))
    transactional = settings.delivery == "exactly_once"

    with ExitStack() as parts:
        kind = TransactionalPublisher if transactional else Publisher
        publisher = parts.enter_context(
            closing(kind(settings.kafka, state.smallest_limit, checkpoints.address))
        )
        repeats_possible = require_set_up(conn, slot).delivery != "exactly_once"
        checkpoint, confirmed_lsn = _resume(
            state, cluster, conn, identity, checkpoints, store, publisher, streaming
        )
        resume, last_letter = checkpoint.mark, checkpoint.last_letter
        if streaming and not stand_in:
            _review_partitions(conn, settings)
            _start_routes(conn, store, routes, repeats_possible)
        record = require_set_up(conn, slot)

        dispatcher = Dispatcher(publisher.lanes, store.load_holds(conn), last_letter)
        flushed_lsn = read_server(conn, slot).flushed_lsn
        cursor, pacer = Cursor(confirmed_lsn, resume, flushed_lsn if dispatcher.holds.count else 0), Pacer()
        access = parts.enter_context(closing(StoreAccess(state, store)))
        settler = (TransactionalSettler if transactional else Settler)(
            cursor, access, state.metrics, publisher, checkpoint, pacer
        )
        topics = TopicWatch(
            state, cluster, dispatcher, publisher.batch_size, access, settler, read_counts(conn, slot)
        )
        parts.callback(topics.close)
        topics.follow(record.open_repartition)
        if not dispatcher.holds.count and record.routes != routes.fingerprint:
            store.end_pass(conn, routes.fingerprint)
        filed_under = record.routes if dispatcher.holds.count else routes.fingerprint
        releaser = Releaser(
            state, routes, cursor, dispatcher, publisher, topics, settler, access, filed_under
        )

        intake, jobs = None, list[Job]([releaser])
        if streaming:
            record = start_streams(conn, record, max(confirmed_lsn, resume.lsn, resume.commit_lsn + 1))
            generation = position_generation(record.generation, record.route_changes)
            reader = Reader(
                dispatcher, *_sources(record), generation, identity.history, resume, confirmed_lsn
            )
            intake = Intake(Stream(holder), reader, cursor, pacer, topics, monitor, state.silence_limit)
            if confirmed_position(conn, slot) != confirmed_lsn:
                raise Transient(Reason.DEPOSED, f"Something else moved slot {slot} just now.")
            parts.callback(
                lambda: state.marks.update({record.generation: (cursor.mark, settler.last_letter)})
            )
            feed = Feed(state, cursor, publisher, pacer, topics, settler, access, releaser, intake)
            parts.callback(feed.close)
            resender = Resender(state, record, monitor, cluster, feed, dispatcher, access, releaser)
            resender.stands_in, jobs = stand_in, [resender]
            if not stand_in:
                jobs.append(Backfill(state, record, feed, dispatcher, access, resender))
                jobs.append(parts.enter_context(closing(Bookkeeper(state, record, cursor))))
                jobs.append(parts.enter_context(closing(PartitionReview(state, monitor))))
        reread_until = identity.flushed_lsn if repeats_possible else 0
        reloader = Reloader(
            state, routes, cursor, dispatcher, settler, access, releaser, intake, reread_until
        )
        conn.close()
        yield Session(
            state,
            monitor,
            record,
            holder.pid,
            publisher,
            cursor,
            dispatcher,
            pacer,
            topics,
            access,
            settler,
            releaser,
            intake,
            jobs=[reloader, *jobs],
            stand_in=stand_in,
        )


def _resume(
    state: State,
    cluster: Cluster,
    conn: Connection,
    identity: Identity,
    checkpoints: Checkpoints,
    store: Store,
    publisher: Publisher,
    streaming: bool,
) -> tuple[CursorRecord, int]:
    """Fence the last producer and write this session's first checkpoint. Returns that, and the slot's position."""
    settings, slot = state.settings, state.settings.postgres.slot
    record = require_set_up(conn, slot)
    was_transactional = record.delivery == "exactly_once"
    topic = checkpoints.topic or ensure_topic(cluster, checkpoints.address)
    if isinstance(publisher, TransactionalPublisher):
        publisher.fence()
    elif was_transactional:
        with closing(
            TransactionalPublisher(settings.kafka, state.smallest_limit, checkpoints.address)
        ) as last:
            last.fence()
    stored = checkpoints.current(settings.kafka.stall_timeout)
    remembered = state.marks.get(record.generation)
    resume, confirmed_lsn = resume_point(conn, record, identity, stored, remembered, streaming=streaming)
    last_letter = store.reconcile(conn, stored if was_transactional else None)
    if stored and stored.mark.timeline != resume.timeline:
        store.write(conn, drop_positions)
    if record.delivery != settings.delivery:
        store.save_mark(conn, resume)

    checkpoint = CursorRecord(
        generation=record.generation,
        mark=resume,
        last_letter=last_letter,
        epoch=record.epoch,
        instance=identity.instance,
        revision=require_set_up(conn, slot).revision,
        observed_at=time.time(),
    )
    state.epoch = record.epoch
    publisher.commit_now(checkpoint, stored.epoch if stored else None)
    with store.writing(conn):
        update_slot(
            conn, slot, delivery=settings.delivery, cursor_epoch=record.epoch, cursor_topic_id=topic.id
        )
    return checkpoint, confirmed_lsn


def _review_partitions(conn: Connection, settings: Settings) -> None:
    slot, catalog = settings.postgres.slot, read_catalog(conn, settings)
    partitions.review(conn, settings, require_set_up(conn, slot), catalog)
    require_intact(settings, require_set_up(conn, slot), catalog)


def _start_routes(conn: Connection, store: Store, routes: Routes, repeats_possible: bool) -> None:
    """Events that are read again under other routes could reach a topic after later ones that it already has.

    So they get another generation in their position, and consumers do not compare the two.
    """

    def note(conn: Connection, slot: str) -> None:
        if repeats_possible and mapping_versions.destinations_differ(conn, slot, routes.outboxes):
            conn.execute("UPDATE relayd.slots SET route_changes = route_changes + 1 WHERE slot = %s", [slot])
        mapping_versions.note_routes(conn, slot, routes.outboxes)

    store.write(conn, note)


def _sources(record: SlotRecord) -> tuple[dict[int, Origin], dict[bytes, str]]:
    tables = {
        oid: Origin(outbox.name, parse_lsn(outbox.start_lsn))
        for outbox in record.outboxes
        if outbox.table_oid
        for oid in (outbox.table_oid, *outbox.partitions)
    }
    return tables, {outbox.source.encode(): outbox.name for outbox in record.outboxes if not outbox.table_oid}
