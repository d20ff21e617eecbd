"""`relayd check`: everything that would stop the relay or put events at risk, found without changing anything.

Fatal problems are found by the same code that `relayd run` uses.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from relayd.check import kafka, postgres
from relayd.check.findings import Finding, Findings
from relayd.check.sample import Sample
from relayd.errors import NeedsOperator
from relayd.kafka.admin import Cluster
from relayd.kafka.inspection import has_no_open_transaction, reach
from relayd.postgres.catalog import read_server, read_slot
from relayd.postgres.connection import Connection, connect
from relayd.postgres.partition_counts import Count, read_counts
from relayd.postgres.schema import SlotState
from relayd.postgres.slot_lock import SlotLock
from relayd.relay import resume
from relayd.settings.model import Settings


def examine(settings: Settings) -> list[Finding]:
    of_postgres, of_kafka = Findings("postgres"), Findings("kafka")
    sample, slot_state = Sample(settings), None
    counts: dict[str, Count] = {}
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        reaching = pool.submit(reach, settings.kafka)
        with of_postgres.noting_faults():
            conn = stack.enter_context(connect(settings.postgres, answer_timeout=10))
            slot_state = postgres.examine(conn, settings, sample, of_postgres)
            counts = read_counts(conn, slot_state.slot) if slot_state else {}
        with of_kafka.noting_faults():
            kafka.KafkaCheck(reaching.result(), settings, slot_state, counts, sample, of_kafka).run()
        if slot_state and slot_state.ready and not (of_postgres.failed() or reaching.exception()):
            with of_kafka.noting_faults():
                _resume(conn, settings, slot_state, reaching.result())
    return list(dict.fromkeys([*of_postgres, *of_kafka]))


def _resume(conn: Connection, settings: Settings, slot_state: SlotState, cluster: Cluster) -> None:
    """Raises if the next relay could not carry on from where the last one stopped."""
    if _is_streaming(conn, slot_state):
        return
    checkpoints = resume.StoredCheckpoints(cluster, slot_state)
    with closing(SlotLock(settings.postgres)) as slot_lock:
        identity = slot_lock.identify()
    try:
        checkpoints.require_original(identity)
        # If a dead relay left a transaction open, use the newest checkpoint. It is no earlier than the committed one.
        committed = not checkpoints.topic or has_no_open_transaction(cluster, checkpoints.address.topic)
        stored = checkpoints.current(settings.kafka.stall_timeout) if committed else checkpoints.newest
        resume.resume_point(conn, slot_state, identity, stored)
    except NeedsOperator:
        # A relay that started meanwhile has moved both the slot and the checkpoint.
        if not _is_streaming(conn, slot_state):
            raise


def _is_streaming(conn: Connection, slot_state: SlotState) -> bool:
    slot, leader_pid = read_slot(conn, slot_state.slot), read_server(conn, slot_state.slot).leader_pid
    return bool(slot and leader_pid and slot.active_pid == leader_pid)
