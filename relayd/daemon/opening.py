"""Starting a session: shutting out the last holder, finding where to resume, and wiring the parts together."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from msgspec.structs import replace

from relayd.core.cursor import Cursor
from relayd.core.dispatch import Dispatcher
from relayd.core.faults import Transient
from relayd.core.lsn import parse_lsn
from relayd.core.mark import CursorRecord, resume_from
from relayd.core.pacing import Pacer
from relayd.core.reader import Origin, Reader
from relayd.daemon.backfilling import Backfill
from relayd.daemon.bookkeeping import Bookkeeper
from relayd.daemon.feeding import Feed
from relayd.daemon.intake import Intake
from relayd.daemon.monitor import Monitor
from relayd.daemon.releasing import Releaser
from relayd.daemon.resending import Resender
from relayd.daemon.session import Session
from relayd.daemon.settling import Settler, TransactionalSettler
from relayd.daemon.state import State
from relayd.daemon.store_access import StoreAccess
from relayd.daemon.tasks import Job
from relayd.daemon.topic_watch import TopicWatch
from relayd.kafka.cursor_topic import CursorAddress
from relayd.kafka.publisher import Publisher, TransactionalPublisher
from relayd.kafka.topics import Cluster
from relayd.operations.resuming import confirmed_position, require_same_cluster, resume_point, stored_cursor
from relayd.postgres.connection import Connection
from relayd.postgres.dead_letters import Store, take_over
from relayd.postgres.existing_rows import start_streams
from relayd.postgres.history import note_routes
from relayd.postgres.holder import Holder
from relayd.postgres.schema import SlotRecord, read_record, update_slot
from relayd.postgres.stream import Stream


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
    settings, slot = state.settings, state.settings.postgres.slot
    take_over(conn, slot)
    record, identity = read_record(conn, slot), holder.identify()
    assert record is not None
    require_same_cluster(record, identity)
    store, address = Store(slot, record.epoch), CursorAddress.of(settings.kafka, slot, record.relay_id)

    with ExitStack() as parts:
        if settings.delivery == "exactly_once":
            cluster.require_cursor_topic(address.topic)
            transactional = TransactionalPublisher(settings.kafka, state.smallest_limit, address)
            publisher: Publisher = parts.enter_context(closing(transactional))
            transactional.fence()
            stored = stored_cursor(cluster, address, record, store.newest(conn))
        else:
            transactional, stored = None, None
            publisher = parts.enter_context(closing(Publisher(settings.kafka, state.smallest_limit)))
            if record.delivery != settings.delivery:
                # A transaction left open would hold back committed readers until it timed out.
                with closing(TransactionalPublisher(settings.kafka, state.smallest_limit, address)) as last:
                    last.fence()
                update_slot(conn, slot, delivery=settings.delivery)  # the slot now leaves the cursor behind

        remembered, letters = state.marks.get(record.generation, (None, 0))
        if letters > record.last_letter:  # a failover lost letters, so their events must be read again
            resume_from(remembered, identity.history, 0, identity.flushed_lsn)  # unless those are lost too
            remembered = None
        resume, confirmed_lsn = resume_point(conn, record, identity, stored, remembered, streaming=streaming)
        if kept := stored.mark if stored else record.mark:
            resume = replace(resume, progress=kept.progress)
        last_letter = store.reconcile(conn, stored)
        if transactional and not stored:
            first = CursorRecord(generation=record.generation, mark=resume, last_letter=last_letter)
            transactional.commit_now(first)
            update_slot(conn, slot, delivery=settings.delivery)

        cursor, pacer = Cursor(confirmed_lsn, resume), Pacer()
        dispatcher = Dispatcher(publisher.lanes, store.load_holds(conn), last_letter)
        topics = parts.enter_context(closing(TopicWatch(state, cluster, dispatcher, publisher.batch_size)))
        access = parts.enter_context(closing(StoreAccess(state, store)))
        settler = (
            TransactionalSettler(
                cursor, access, state.metrics, last_letter, transactional, record.generation, pacer
            )
            if transactional
            else Settler(cursor, access, state.metrics, last_letter)
        )
        if not dispatcher.holds.count and record.routes != state.routes.fingerprint:
            store.end_pass(conn, state.routes.fingerprint)
        filed_under = record.routes if dispatcher.holds.count else state.routes.fingerprint
        releaser = Releaser(state, cursor, dispatcher, publisher, topics, settler, access, filed_under)

        intake, jobs = None, list[Job]([releaser])
        if streaming:
            record = start_streams(conn, record, max(confirmed_lsn, resume.lsn, resume.commit_lsn + 1))
            reader = Reader(
                dispatcher, *_sources(record), record.generation, identity.history, resume, confirmed_lsn
            )
            intake = Intake(Stream(holder), reader, cursor, pacer, topics, monitor, state.silence_limit)
            if confirmed_position(conn, slot) != confirmed_lsn:
                raise Transient("deposed", f"Something else moved slot {slot} just now.")
            parts.callback(
                lambda: state.marks.update({record.generation: (cursor.mark, settler.last_letter)})
            )
            feed = Feed(state, cursor, publisher, pacer, topics, settler, access, releaser, intake)
            parts.callback(feed.close)
            resender = Resender(state, record, monitor, cluster, feed, dispatcher, access, releaser)
            resender.stands_in, jobs = stand_in, [resender]
            if not stand_in:
                note_routes(conn, settings)
                jobs.append(Backfill(state, record, feed, dispatcher, access, resender))
                jobs.append(parts.enter_context(closing(Bookkeeper(state, record, cursor))))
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
            jobs=jobs,
        )


def _sources(record: SlotRecord) -> tuple[dict[int, Origin], dict[bytes, str]]:
    tables = {
        oid: Origin(outbox.name, parse_lsn(outbox.start_lsn))
        for outbox in record.outboxes
        if outbox.table_oid
        for oid in (outbox.table_oid, *outbox.partitions)
    }
    return tables, {outbox.source.encode(): outbox.name for outbox in record.outboxes if not outbox.table_oid}
