"""Starting a session: shutting out the last holder, finding where to resume, and wiring the parts together."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from relayd.backfill.job import BackfillJob
from relayd.backfill.scan import start_streams
from relayd.core.ack_tracker import AckTracker
from relayd.core.checkpoint import CheckpointRecord, position_generation
from relayd.core.dispatch import Dispatcher
from relayd.core.lsn import parse_lsn
from relayd.core.read_pacer import ReadPacer
from relayd.core.stream_reader import Origin, StreamReader
from relayd.deadletters.job import RedriveJob
from relayd.deadletters.store import Store, drop_positions, take_over
from relayd.errors import Reason, Transient
from relayd.kafka.admin import Cluster
from relayd.kafka.cursor_topic import ensure_topic
from relayd.kafka.producer import KafkaProducer, TransactionalProducer
from relayd.postgres import mapping_versions, migrations, partitions
from relayd.postgres.catalog import read_catalog, read_server
from relayd.postgres.connection import Connection
from relayd.postgres.drift import require_no_drift
from relayd.postgres.partition_counts import read_counts
from relayd.postgres.replication import Stream
from relayd.postgres.schema import SlotState, require_set_up, update_slot
from relayd.postgres.slot_lock import Identity, SlotLock
from relayd.relay.committer import Committer, TransactionalCommitter
from relayd.relay.database import Database
from relayd.relay.monitor import Monitor
from relayd.relay.partition_review import PartitionReview
from relayd.relay.resume import StoredCheckpoints, confirmed_position, resume_point
from relayd.relay.route_switch import RouteSwitch
from relayd.relay.sender import Feed
from relayd.relay.session import Session
from relayd.relay.state import RelayState, Routes
from relayd.relay.tasks import Job
from relayd.relay.topic_cache import TopicCache
from relayd.relay.wal_consumer import WalConsumer
from relayd.repair.delivered_xid import DeliveredXidJob
from relayd.repair.job import ResendJob
from relayd.settings.model import Settings


@contextmanager
def open_session(
    state: RelayState,
    monitor: Monitor,
    cluster: Cluster,
    conn: Connection,
    slot_lock: SlotLock,
    *,
    streaming: bool,
    oneshot: bool = False,
) -> Iterator[Session]:
    """`conn` is closed before the session starts. Leaving the block purges and drops the producer.

    A stand-in sends what an operator asked for, and reads nothing from the stream.
    """
    settings, routes, slot = state.settings, state.routes, state.settings.postgres.slot
    identity, checkpoints = slot_lock.identify(), StoredCheckpoints(cluster, require_set_up(conn, slot))
    checkpoints.require_original(identity, state.epoch)
    migrations.migrate(conn)
    store = Store(slot, take_over(conn, slot, checkpoints.newest.epoch if checkpoints.newest else 0))
    transactional = settings.delivery == "exactly_once"

    with ExitStack() as parts:
        kind = TransactionalProducer if transactional else KafkaProducer
        producer = parts.enter_context(
            closing(kind(settings.kafka, state.smallest_limit, checkpoints.address))
        )
        repeats_possible = require_set_up(conn, slot).delivery != "exactly_once"
        first_record, confirmed_lsn = _resume(
            state, cluster, conn, identity, checkpoints, store, producer, streaming
        )
        resume, last_letter = first_record.checkpoint, first_record.last_letter
        if streaming and not oneshot:
            _review_partitions(conn, settings)
            _start_routes(conn, store, routes, repeats_possible)
        slot_state = require_set_up(conn, slot)

        dispatcher = Dispatcher(producer.queues, store.load_blocked_keys(conn), last_letter)
        flushed_lsn = read_server(conn, slot).flushed_lsn
        tracker, pacer = (
            AckTracker(confirmed_lsn, resume, flushed_lsn if dispatcher.blocked.count else 0),
            ReadPacer(),
        )
        database = parts.enter_context(closing(Database(state, store)))
        committer = (TransactionalCommitter if transactional else Committer)(
            tracker, database, state.metrics, producer, first_record, pacer
        )
        topics = TopicCache(
            state, cluster, dispatcher, producer.batch_size, database, committer, read_counts(conn, slot)
        )
        parts.callback(topics.close)
        topics.follow(slot_state.open_repartition)
        if not dispatcher.blocked.count and slot_state.routes != routes.fingerprint:
            store.end_pass(conn, routes.fingerprint)
        filed_under = slot_state.routes if dispatcher.blocked.count else routes.fingerprint
        redrive = RedriveJob(
            state, routes, tracker, dispatcher, producer, topics, committer, database, filed_under
        )

        consumer, jobs = None, list[Job]([redrive])
        if streaming:
            slot_state = start_streams(
                conn, slot_state, max(confirmed_lsn, resume.lsn, resume.commit_lsn + 1)
            )
            generation = position_generation(slot_state.generation, slot_state.route_changes)
            reader = StreamReader(
                dispatcher, *_sources(slot_state), generation, identity.history, resume, confirmed_lsn
            )
            consumer = WalConsumer(
                Stream(slot_lock), reader, tracker, pacer, topics, monitor, state.silence_limit
            )
            if confirmed_position(conn, slot) != confirmed_lsn:
                raise Transient(Reason.DEPOSED, f"Something else moved slot {slot} just now.")
            parts.callback(
                lambda: state.checkpoints.update(
                    {slot_state.generation: (tracker.checkpoint, committer.last_letter)}
                )
            )
            feed = Feed(state, tracker, producer, pacer, topics, committer, database, redrive, consumer)
            parts.callback(feed.close)
            resender = ResendJob(state, slot_state, monitor, cluster, feed, dispatcher, database, redrive)
            resender.oneshot, jobs = oneshot, [resender]
            if not oneshot:
                jobs.append(BackfillJob(state, slot_state, feed, dispatcher, database, resender))
                jobs.append(parts.enter_context(closing(DeliveredXidJob(state, slot_state, tracker))))
                jobs.append(parts.enter_context(closing(PartitionReview(state, monitor))))
        reread_until = identity.flushed_lsn if repeats_possible else 0
        reloader = RouteSwitch(
            state, routes, tracker, dispatcher, committer, database, redrive, consumer, reread_until
        )
        conn.close()
        yield Session(
            state,
            monitor,
            slot_state,
            slot_lock.pid,
            producer,
            tracker,
            dispatcher,
            pacer,
            topics,
            database,
            committer,
            redrive,
            consumer,
            jobs=[reloader, *jobs],
            oneshot=oneshot,
        )


def _resume(
    state: RelayState,
    cluster: Cluster,
    conn: Connection,
    identity: Identity,
    checkpoints: StoredCheckpoints,
    store: Store,
    producer: KafkaProducer,
    streaming: bool,
) -> tuple[CheckpointRecord, int]:
    """Fence the last producer and write this session's first checkpoint. Returns that, and the slot's position."""
    settings, slot = state.settings, state.settings.postgres.slot
    slot_state = require_set_up(conn, slot)
    was_transactional = slot_state.delivery == "exactly_once"
    topic = checkpoints.topic or ensure_topic(cluster, checkpoints.address)
    if isinstance(producer, TransactionalProducer):
        producer.fence()
    elif was_transactional:
        with closing(
            TransactionalProducer(settings.kafka, state.smallest_limit, checkpoints.address)
        ) as last:
            last.fence()
    stored = checkpoints.current(settings.kafka.stall_timeout)
    remembered = state.checkpoints.get(slot_state.generation)
    resume, confirmed_lsn = resume_point(conn, slot_state, identity, stored, remembered, streaming=streaming)
    last_letter = store.reconcile(conn, stored if was_transactional else None)
    if stored and stored.checkpoint.timeline != resume.timeline:
        store.write(conn, drop_positions)
    if slot_state.delivery != settings.delivery:
        store.save_checkpoint(conn, resume)

    first_record = CheckpointRecord(
        generation=slot_state.generation,
        checkpoint=resume,
        last_letter=last_letter,
        epoch=slot_state.epoch,
        instance=identity.instance,
        revision=require_set_up(conn, slot).revision,
        observed_at=time.time(),
    )
    state.epoch = slot_state.epoch
    producer.commit_now(first_record, stored.epoch if stored else None)
    with store.writing(conn):
        update_slot(
            conn, slot, delivery=settings.delivery, cursor_epoch=slot_state.epoch, cursor_topic_id=topic.id
        )
    return first_record, confirmed_lsn


def _review_partitions(conn: Connection, settings: Settings) -> None:
    slot, catalog = settings.postgres.slot, read_catalog(conn, settings)
    partitions.review(conn, settings, require_set_up(conn, slot), catalog)
    require_no_drift(settings, require_set_up(conn, slot), catalog)


def _start_routes(conn: Connection, store: Store, routes: Routes, repeats_possible: bool) -> None:
    """Events that are read again under other routes could reach a topic after later ones that it already has.

    So they get another generation in their position, and consumers do not compare the two.
    """

    def note(conn: Connection, slot: str) -> None:
        if repeats_possible and mapping_versions.destinations_differ(conn, slot, routes.outboxes):
            conn.execute("UPDATE relayd.slots SET route_changes = route_changes + 1 WHERE slot = %s", [slot])
        mapping_versions.note_routes(conn, slot, routes.outboxes)

    store.write(conn, note)


def _sources(slot_state: SlotState) -> tuple[dict[int, Origin], dict[bytes, str]]:
    tables = {
        oid: Origin(outbox.name, parse_lsn(outbox.start_lsn))
        for outbox in slot_state.outboxes
        if outbox.table_oid
        for oid in (outbox.table_oid, *outbox.partitions)
    }
    return tables, {
        outbox.source.encode(): outbox.name for outbox in slot_state.outboxes if not outbox.table_oid
    }
