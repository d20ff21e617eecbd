"""Where a new leader may carry on from, given what Postgres and Kafka remember. Nothing here writes.

A copy of a database has the original's slot state, and so names the original's cursor topic and transactional id.
`StoredCheckpoints.require_original` must therefore pass before anything is fenced or written.
"""

import time

from msgspec.structs import replace

from relayd.core.checkpoint import Checkpoint, CheckpointRecord, Forked, follow, resume_from
from relayd.core.lsn import format_lsn, parse_lsn
from relayd.errors import RECOVER_ADVICE, NeedsOperator, Reason
from relayd.kafka import cursor_topic
from relayd.kafka.admin import Cluster
from relayd.kafka.cursor_topic import CursorAddress, read_cursor
from relayd.postgres.catalog import read_slot
from relayd.postgres.connection import Connection
from relayd.postgres.drift import other_cluster
from relayd.postgres.schema import SlotState, newest_letter
from relayd.postgres.slot_lock import Identity
from relayd.settings.model import KafkaSettings

HEARTBEAT = 1.0  # seconds between an idle relay's checkpoints
_SILENCE = 4 * HEARTBEAT
_CLOCK_SKEW = 120.0


def address_of(settings: KafkaSettings, slot_state: SlotState) -> CursorAddress:
    return CursorAddress.of(settings, slot_state.slot, slot_state.cursor_id or slot_state.relay_id)


def cursor_lost(address: CursorAddress, slot_state: SlotState) -> NeedsOperator:
    return NeedsOperator(
        Reason.CURSOR_LOST,
        f"Topic {address.topic} lacks the checkpoint of slot {slot_state.slot}: it was deleted, or this is another "
        "Kafka cluster. Check kafka.bootstrap_servers and kafka.cursor_topic.",
        RECOVER_ADVICE,
    )


class StoredCheckpoints:
    """What the cursor topic has for one slot."""

    def __init__(self, cluster: Cluster, slot_state: SlotState) -> None:
        self._cluster, self._slot_state = cluster, slot_state
        self.address = address_of(cluster.settings, slot_state)
        self.topic = cursor_topic.find_topic(cluster, self.address)
        self._silent = False
        self.newest = self._read()  # its transaction may be open, or aborted
        if self.topic and self.newest is None and slot_state.has_checkpoint:
            time.sleep(1)  # a partition can seem empty for a moment while it changes leader
            self.newest = self._read()

    def _read(self, committed_within: float | None = None) -> CheckpointRecord | None:
        epoch = self._slot_state.cursor_epoch
        return self.topic and read_cursor(
            self._cluster, self.address, epoch, committed_within=committed_within
        )

    def written_from(self, instance: str) -> bool:
        """Proof that the topic is this server's. A restart of Postgres removes it until a relay has run again."""
        return self.newest is not None and self.newest.instance == instance

    def require_no_other_relay(self, instance: str) -> None:
        """Raises if a relay is streaming from another server under this slot's name.

        After a failover, the last relay may write one more checkpoint. It cannot hear from its server twice more.
        """
        newest = self.newest
        if self._silent or newest is None or newest.instance == instance:
            return
        if time.time() - newest.observed_at > _CLOCK_SKEW:
            return
        heard, deadline = {newest.observed_at}, time.monotonic() + _SILENCE
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 4)
            self.newest = newest = self._read() or newest
            heard.add(newest.observed_at)
            if len(heard) > 2 and newest.instance != instance:
                raise NeedsOperator(
                    Reason.ORIGINAL_RUNNING,
                    f"A relay is streaming slot {self._slot_state.slot} from another Postgres server, of which this "
                    f"one is a copy: it keeps writing to topic {self.address.topic}. Do not recover while it runs. If "
                    "this server replaces that one, stop that relay first, and then run `relayd recover`. If it is "
                    "to stay a copy, run `relayd teardown --force` here, which leaves the original alone, and give "
                    "this relay other topics or another Kafka cluster.",
                )
        self._silent = True

    def require_original(self, identity: Identity, own_epoch: int | None = None) -> None:
        """Raises unless this server continues the one that was relayed. `own_epoch` is this process's last."""
        slot_state = self._slot_state
        if self.newest and self.newest.epoch != own_epoch:
            self.require_no_other_relay(identity.instance)
        if fault := other_cluster(slot_state, identity.system_id):
            raise fault
        newest = self._valid(self.newest)
        if newest and newest.instance != identity.instance:
            follow(newest.checkpoint, identity.history, identity.flushed_lsn)
            if (
                newest.checkpoint.timeline == identity.history.timeline
                and newest.revision > slot_state.revision
            ):
                raise Forked("schema relayd is older than the checkpoint in Kafka")

    def current(self, committed_within: float) -> CheckpointRecord | None:
        """The one to resume from; None if there has been none. Fence first, or open transactions are waited for."""
        transactional = self._slot_state.delivery == "exactly_once"
        return self._valid(self._read(committed_within) if transactional else self.newest)

    def _valid(self, found: CheckpointRecord | None) -> CheckpointRecord | None:
        slot_state = self._slot_state
        if slot_state.has_checkpoint:
            same_topic = self.topic and slot_state.cursor_topic_id in (None, self.topic.id)
            if found is None or found.epoch < slot_state.cursor_epoch or not same_topic:
                raise cursor_lost(self.address, slot_state)
        elif found is None or not found.epoch:
            return None  # one in format 1 is from before a change to at-least-once, which wrote none
        elif found.generation != slot_state.generation and found.epoch <= slot_state.epoch:
            return None  # from before a recovery
        if found.generation != slot_state.generation:
            raise Forked("Kafka's checkpoint is for a later slot than the one it has")
        return found


def confirmed_position(conn: Connection, name: str) -> int:
    slot = read_slot(conn, name)
    return slot.confirmed_lsn if slot else 0


def resume_point(
    conn: Connection,
    slot_state: SlotState,
    identity: Identity,
    stored: CheckpointRecord | None,
    remembered: tuple[Checkpoint, int] | None = None,
    *,
    streaming: bool = True,
) -> tuple[Checkpoint, int]:
    """Where to resume, and the slot's position. `remembered` is this process's last checkpoint and dead letter id."""
    transactional = slot_state.delivery == "exactly_once"
    known = [(stored.checkpoint, stored.last_letter)] if stored else []
    if not transactional:  # its checkpoint trails, so either of these may be further
        known += filter(None, [remembered, (slot_state.checkpoint, 0) if slot_state.checkpoint else None])
    letters, history = newest_letter(conn, slot_state.slot), identity.history
    reached, usable = [], []
    for checkpoint, last_letter in known:
        reached.append(follow(checkpoint, history, identity.flushed_lsn))
        if last_letter <= letters:
            usable.append(reached[-1])
        elif transactional or checkpoint.timeline == history.timeline:
            raise Forked("it lacks dead letters that the checkpoint has passed over")
        # Otherwise a failover lost them. The slot was kept before their events, which are now read again.

    confirmed_lsn = limit = confirmed_position(conn, slot_state.slot)
    if stored:
        limit = max(checkpoint.lsn for checkpoint in reached)
    elif slot_state.created_lsn:
        limit = parse_lsn(slot_state.created_lsn)
    if streaming and confirmed_lsn > limit:
        raise NeedsOperator(
            Reason.SLOT_MOVED,
            f"Slot {slot_state.slot} is at {format_lsn(confirmed_lsn)}, but relayd delivered only up to "
            f"{format_lsn(limit)}: something else advanced the slot, or made it again.",
            RECOVER_ADVICE,
        )
    furthest = max(usable, key=lambda checkpoint: checkpoint.order, default=None)
    resume = resume_from(furthest, history, min(confirmed_lsn, limit), identity.flushed_lsn)
    # A backfill's or replay's progress is saved with its dead letters: in Kafka with exactly-once.
    saved = stored.checkpoint if stored and transactional else slot_state.checkpoint
    return replace(resume, progress=saved.progress if saved else ""), confirmed_lsn
