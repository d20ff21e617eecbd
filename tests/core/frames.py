"""pgoutput frames, written from the protocol's description, and a reader wired to a list in place of Kafka."""

import functools
import struct
import zlib
from typing import NamedTuple

from relayd.core.ack_tracker import AckTracker
from relayd.core.checkpoint import Checkpoint
from relayd.core.dead_letter import BlockedKeys
from relayd.core.dispatch import Dispatcher
from relayd.core.lsn import END_OF_LOG, TimelineHistory
from relayd.core.partition_queues import PartitionQueues
from relayd.core.stream_reader import Origin, StreamReader
from relayd.settings.outboxes import OutboxSettings

TABLE, TEXT = 16400, 25
COLUMNS = ["id", "aggregatetype", "aggregateid", "type", "payload"]
GENERATION = "00112233AABBCCDD"
ONE_TIMELINE = TimelineHistory.parse(1, "")
ROUTES = [
    {"when": {"type": "drop"}, "drop": True},
    {"when": {"type": "both"}, "topic": ["a", "b"]},
    {"when": {"type": "plain"}, "topic": "{aggregatetype}"},
]
ROUTERS = {"default": OutboxSettings.model_validate({"routes": ROUTES}).router("default", frozenset())}
_plan = ROUTERS["default"].plan


@functools.cache  # compiling would be most of a test's time
def _cached_plan(columns):
    plan = _plan(columns)
    plan.frame_router = functools.cache(plan.frame_router)
    return plan


ROUTERS["default"].plan = _cached_plan


def data(body, sent=0):
    return b"w" + struct.pack(">QQq", 0, 0, sent) + body


def keepalive(lsn, reply=False):
    return b"k" + struct.pack(">Qq?", lsn, 0, reply)


def begin(commit_lsn, xid=7, time=0):
    return data(b"B" + struct.pack(">QqI", commit_lsn, time, xid))


def commit(commit_lsn, end_lsn):
    return data(b"C\0" + struct.pack(">QQq", commit_lsn, end_lsn, 0))


def relation(columns=COLUMNS, oid=TABLE):
    described = b"".join(b"\0" + name.encode() + b"\0" + struct.pack(">Ii", TEXT, -1) for name in columns)
    return data(
        b"R" + struct.pack(">I", oid) + b"public\0outbox\0d" + struct.pack(">H", len(columns)) + described
    )


def insert(*values, oid=TABLE, sent=0):
    cells = b"".join(b"n" if v is None else b"t" + struct.pack(">I", len(v)) + v for v in values)
    return data(b"I" + struct.pack(">IcH", oid, b"N", len(values)) + cells, sent)


def message(prefix, content, transactional=True):
    head = b"M" + struct.pack(">?Q", transactional, 0)
    return data(head + prefix + b"\0" + struct.pack(">I", len(content)) + content)


class Report(NamedTuple):
    name: str
    at: int | None

    def topic(self):
        return self.name

    def offset(self):
        return self.at


def partition_of(key, count):
    return zlib.crc32(key) % count


def wire(
    produce, *, confirmed=1, resume=None, history=ONE_TIMELINE, blocked=None, last_letter=0, store_lsn=0
):
    resume = resume or Checkpoint(history.timeline, confirmed)
    dispatcher = Dispatcher(PartitionQueues(produce, partition_of), blocked or BlockedKeys(), last_letter)
    dispatcher.limit_store(10**9, 10**9)
    tables, prefixes = {TABLE: Origin("default")}, {b"outbox": "default"}
    reader = StreamReader(dispatcher, tables, prefixes, GENERATION, history, resume, confirmed)
    reader.validate(END_OF_LOG, {})
    reader.use(ROUTERS)
    return reader, dispatcher, AckTracker(confirmed, resume, store_lsn)
