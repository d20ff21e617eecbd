"""Putting a session together, and running it."""

from contextlib import ExitStack, closing
from enum import Enum, auto
from threading import Event

from relayd.backfill.job import BackfillJob
from relayd.backfill.scan import start_streams
from relayd.core.ack_tracker import AckTracker
from relayd.core.checkpoint import position_generation
from relayd.core.dispatch import Dispatcher, Lookup
from relayd.core.lsn import parse_lsn
from relayd.core.stream_reader import Origin, StreamReader
from relayd.daemon.takeover import Takeover
from relayd.deadletters.job import RedriveJob
from relayd.errors import Reason, Transient
from relayd.kafka.admin import Cluster
from relayd.kafka.producer import KafkaProducer, TransactionalProducer
from relayd.postgres.catalog import read_catalog, read_server
from relayd.postgres.connection import Connection
from relayd.postgres.drift import require_no_drift
from relayd.postgres.partition_counts import read_counts
from relayd.postgres.replication import Stream
from relayd.postgres.schema import require_set_up
from relayd.postgres.slot_lock import SlotLock
from relayd.relay.committer import Committer, TransactionalCommitter
from relayd.relay.database import Database
from relayd.relay.job import Job
from relayd.relay.monitor import Monitor
from relayd.relay.partition_review import PartitionReview
from relayd.relay.repartition_pause import RepartitionPause
from relayd.relay.resume import confirmed_position
from relayd.relay.route_switch import RouteSwitch
from relayd.relay.sender import Sender
from relayd.relay.session import Session
from relayd.relay.state import RelayState
from relayd.relay.topic_cache import TopicCache
from relayd.relay.wal_consumer import WalConsumer
from relayd.repair.delivered_xid import DeliveredXidJob
from relayd.repair.job import ResendJob


class Mode(Enum):
    STREAM = auto()
    ONESHOT = auto()  # for a command, while no relay runs: its request and due dead letters, and no events
    REDRIVE = auto()  # for a relay whose stream is halted: only dead letters


def run_session(
    state: RelayState, monitor: Monitor, cluster: Cluster, conn: Connection, slot_lock: SlotLock, mode: Mode
) -> None:
    """`conn` is closed before the loop starts. However the session ends, the producer is purged and dropped."""
    settings, routes, slot = state.settings, state.routes, state.settings.postgres.slot
    transactional, jobs, restart = settings.delivery == "exactly_once", list[Job](), Event()
    with slot_lock.held_throughout():
        takeover = Takeover(state, cluster, conn, identity := slot_lock.identify())
    with ExitStack() as parts:
        producer = (TransactionalProducer if transactional else KafkaProducer)(
            settings.kafka, state.smallest_limit, takeover.stored.address
        )
        parts.callback(producer.close)
        with slot_lock.held_throughout():
            first, confirmed_lsn = takeover.resume(producer, streaming=mode is not Mode.REDRIVE)
        resume, store = first.checkpoint, takeover.store

        def add(*new: Job) -> None:
            jobs.extend(parts.enter_context(closing(job)) for job in new)

        if mode is Mode.STREAM:
            add(review := PartitionReview(state, monitor, first.horizon))
            review.review()
            require_no_drift(settings, require_set_up(conn, slot), read_catalog(conn, settings))
            takeover.start_routes(routes)
        slot_state, blocked = require_set_up(conn, slot), store.load_blocked_keys(conn)

        dispatcher = Dispatcher(producer.queues, blocked, first.last_letter, tracing=state.tracer is not None)
        tracker = AckTracker(
            confirmed_lsn, resume, read_server(conn, slot).flushed_lsn if blocked.count else 0
        )
        database = parts.enter_context(closing(Database(state, takeover.epoch)))
        committer = (TransactionalCommitter if transactional else Committer)(
            state, tracker, producer, database, store, first
        )
        sender = Sender(dispatcher, tracker, committer, database, routes, jobs)
        topics = TopicCache(
            state, cluster, dispatcher, database, read_counts(conn, slot), producer.batch_size, restart
        )
        sender.add_lookup(Lookup.TOPICS, topics.look_up)
        if not blocked.count and slot_state.routes != routes.fingerprint:
            store.end_pass(conn, routes.fingerprint)
        routed_by = slot_state.routes if blocked.count else routes.fingerprint
        redrive = RedriveJob(sender, database, store, committer, topics, state.metrics, routed_by)
        add(RepartitionPause(sender, database, topics, slot_state.open_repartition), topics, redrive)

        consumer, oneshot = None, mode is Mode.ONESHOT
        if mode is not Mode.REDRIVE:
            slot_state = start_streams(
                conn, slot_state, max(confirmed_lsn, resume.lsn, resume.commit_lsn + 1)
            )
            generation = position_generation(slot_state.generation, slot_state.route_changes)
            tables = {
                oid: Origin(outbox.name, parse_lsn(outbox.start_lsn))
                for oid, outbox in slot_state.outboxes_by_oid.items()
            }
            reader = StreamReader(
                dispatcher,
                tables,
                slot_state.outboxes_by_prefix,
                generation,
                identity.history,
                resume,
                confirmed_lsn,
            )
            consumer = WalConsumer(Stream(slot_lock), reader, tracker, sender, monitor, state.silence_limit)
            if confirmed_position(conn, slot) != confirmed_lsn:
                raise Transient(Reason.DEPOSED, f"Something else moved slot {slot} just now.")
            parts.callback(
                lambda: state.checkpoints.update(
                    {first.generation: (tracker.checkpoint, committer.last_letter)}
                )
            )
            add(ResendJob(state, cluster, sender, database, redrive, slot_state.resend, oneshot))
        if mode is Mode.STREAM:
            reread_until = 0 if takeover.was_transactional else identity.flushed_lsn
            add(RouteSwitch(state, sender, database, restart, reread_until))
            add(BackfillJob(state, slot_state, sender, database), DeliveredXidJob(state, slot_state, tracker))
        conn.close()
        leader = slot_lock.pid, takeover.epoch
        Session(
            state, monitor, leader, producer, tracker, committer, sender, jobs, consumer, restart, oneshot
        ).run()
