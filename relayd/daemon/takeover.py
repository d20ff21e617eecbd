"""What a new leader does before it sends anything: shut out the last one, and find where to carry on."""

import time
from contextlib import closing
from dataclasses import dataclass

from relayd.core.checkpoint import CheckpointRecord
from relayd.deadletters.store import Store, drop_positions
from relayd.kafka.admin import Cluster
from relayd.kafka.cursor_topic import ensure_topic
from relayd.kafka.producer import KafkaProducer, TransactionalProducer
from relayd.postgres import fencing, mapping_versions, migrations
from relayd.postgres.connection import Connection
from relayd.postgres.schema import require_set_up, update_slot
from relayd.postgres.slot_lock import Identity
from relayd.relay.resume import StoredCheckpoints, resume_point
from relayd.relay.state import RelayState, Routes


@dataclass
class Takeover:
    """Making one fences the last leader in Postgres, unless this server is a copy."""

    state: RelayState
    cluster: Cluster
    conn: Connection
    identity: Identity

    def __post_init__(self) -> None:
        self._slot = slot = self.state.settings.postgres.slot
        before = require_set_up(self.conn, slot)
        self.was_transactional = before.delivery == "exactly_once"
        self.stored = StoredCheckpoints(self.cluster, before)
        self.stored.require_original(self.identity, self.state.epoch)
        migrations.migrate(self.conn)
        self.epoch = fencing.take_over(self.conn, slot, self.stored.newest.epoch if self.stored.newest else 0)
        self.store = Store(slot, self.epoch)

    def resume(self, producer: KafkaProducer, *, streaming: bool) -> tuple[CheckpointRecord, int]:
        """Fence the last producer, and write the session's first checkpoint. Returns that, and the slot's position."""
        state, conn, slot, settings = self.state, self.conn, self._slot, self.state.settings
        topic = self.stored.topic or ensure_topic(self.cluster, self.stored.address)
        if isinstance(producer, TransactionalProducer):
            producer.fence()
        elif self.was_transactional:
            with closing(
                TransactionalProducer(settings.kafka, state.smallest_limit, self.stored.address)
            ) as last:
                last.fence()
        slot_state, stored = require_set_up(conn, slot), self.stored.current(settings.kafka.stall_timeout)
        remembered = state.checkpoints.get(slot_state.generation)
        resume, confirmed_lsn = resume_point(
            conn, slot_state, self.identity, stored, remembered, streaming=streaming
        )
        last_letter = self.store.reconcile(conn, stored if self.was_transactional else None)
        with fencing.fenced(conn, slot, self.epoch):
            if stored and stored.checkpoint.timeline != resume.timeline:
                drop_positions(conn, slot)
            if slot_state.delivery != settings.delivery:
                fencing.save_checkpoint(conn, slot, resume)

        first = CheckpointRecord(
            generation=slot_state.generation,
            checkpoint=resume,
            last_letter=last_letter,
            epoch=self.epoch,
            instance=self.identity.instance,
            revision=require_set_up(conn, slot).revision,
            horizon=stored.horizon if stored and stored.instance == self.identity.instance else 0,
            observed_at=time.time(),
        )
        state.epoch = self.epoch
        producer.commit_now(first, stored.epoch if stored else None)
        with fencing.fenced(conn, slot, self.epoch):
            update_slot(
                conn, slot, delivery=settings.delivery, cursor_epoch=self.epoch, cursor_topic_id=topic.id
            )
        return first, confirmed_lsn

    def start_routes(self, routes: Routes) -> None:
        """Events that are read again under other routes could reach a topic after later ones that it already has.

        So positions get a new generation, and a consumer that keeps a high-water mark does not compare the two.
        """
        conn, slot = self.conn, self._slot
        with fencing.fenced(conn, slot, self.epoch):
            if not self.was_transactional and mapping_versions.destinations_differ(
                conn, slot, routes.outboxes
            ):
                conn.execute(
                    "UPDATE relayd.slots SET route_changes = route_changes + 1 WHERE slot = %s", [slot]
                )
            mapping_versions.note_routes(conn, slot, routes.outboxes)
