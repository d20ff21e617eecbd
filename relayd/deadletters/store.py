"""The dead-letter store, as the leader uses it."""

import time
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec
from psycopg import Cursor
from psycopg.rows import namedtuple_row

from relayd.core.checkpoint import Checkpoint, CheckpointRecord
from relayd.core.dead_letter import Action, BlockedKeys, Changes, DeadLetter, Rejection
from relayd.deadletters.redrive import Page
from relayd.errors import Effect, Reason, Transient
from relayd.mapping.row import TableSchema
from relayd.postgres.connection import Connection
from relayd.postgres.fencing import fenced, save_checkpoint
from relayd.postgres.schema import update_slot

PAGE_EVENTS, PAGE_BYTES = 5000, 8 << 20

_COLUMNS = {
    "id": "int8",
    "topic": "text",
    "cause": "text",
    "detail": "text",
    "due_ms": "int8",
    "outbox": "text",
    "event_id": "text",
    "position": "text",
    "in_order": "bool",
    "layout": "text",
    "fields": "bytea[]",
    "key": "bytea",
    "done": "text[]",
    "attempts": "int4",
    "committed_at": "timestamptz",
    "size": "int8",
    "slot": "text",
}

# The dead letters worth trying: those that an operator asked for, and those whose cause may have cleared, unless they
# wait behind one whose cause has not. This only saves work: redrive.py decides what may be sent.
_DUE = """
WITH asked AS MATERIALIZED (
    SELECT DISTINCT letter FROM relayd.dead_letter_actions
    WHERE slot = %(slot)s AND outcome IS NULL AND letter > %(after)s ORDER BY letter LIMIT %(limit)s
)
SELECT id, size FROM relayd.dead_letters l
WHERE slot = %(slot)s AND id > %(after)s AND id <= %(last)s AND (
    %(all)s OR id IN (TABLE asked) OR due_ms <= %(now)s OR cause = ANY (%(clearing)s) AND topic <> ALL (%(rejected)s)
    OR cause = 'held' AND NOT EXISTS (
        SELECT FROM relayd.dead_letters head
        WHERE slot = l.slot AND sha256(key) = sha256(l.key) AND id < l.id AND cause <> 'held' AND topic IN (l.topic, '')
        AND (id <= %(after)s OR (id IN (TABLE asked) OR due_ms <= %(now)s
                                 OR cause = ANY (%(clearing)s) AND topic <> ALL (%(rejected)s)) IS NOT TRUE)))
ORDER BY id LIMIT %(limit)s
"""


@lru_cache(maxsize=256)
def _encode_columns(columns: TableSchema) -> str:
    return msgspec.json.encode(columns).decode()


@lru_cache(maxsize=256)
def decode_columns(text: str) -> TableSchema:
    return msgspec.json.decode(text, type=TableSchema)


def _storable(text: str | None) -> str | None:
    """Row data may hold what a text column cannot, in any server encoding."""
    if text is None or (text.isascii() and "\0" not in text):
        return text
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def drop_positions(conn: Connection, slot: str) -> None:
    """A restore or failover can bring back a dead letter that was discarded, after later events of its key were sent.

    With its position, a consumer that keeps a high-water mark would take it for a repeat.
    """
    conn.execute("UPDATE relayd.dead_letters SET in_order = false WHERE slot = %s AND in_order", [slot])


@dataclass
class Store:
    """Every write is one transaction that fails if another relay has taken over, and that is safe to repeat."""

    _slot: str
    _epoch: int

    def _writing(self, conn: Connection) -> AbstractContextManager[None]:
        return fenced(conn, self._slot, self._epoch)

    def reconcile(self, conn: Connection, stored: CheckpointRecord | None) -> int:
        """Bring the store into line with what Kafka committed. Returns the last dead letter's id."""
        with self._writing(conn):
            last: int = conn.scalar(
                "UPDATE relayd.slots SET last_letter = greatest(last_letter, %s) WHERE slot = %s RETURNING last_letter",
                [stored.last_letter if stored else 0, self._slot],
            )
            conn.execute("DELETE FROM relayd.dead_letters WHERE slot = %s AND id > %s", [self._slot, last])
            for topic, ids in stored.redriven.items() if stored else ():
                conn.execute(
                    """UPDATE relayd.dead_letters SET done = done || %(topic)s::text
                       WHERE slot = %(slot)s AND id = ANY (%(ids)s) AND %(topic)s <> ALL (done)""",
                    {"slot": self._slot, "topic": topic, "ids": ids},
                )
        return last

    def load_blocked_keys(self, conn: Connection) -> BlockedKeys:
        blocked = BlockedKeys()
        for key, topic, count, size in conn.cursor(binary=True).stream(
            "SELECT key, topic, count(*), sum(size)::bigint FROM relayd.dead_letters WHERE slot = %s GROUP BY 1, 2",
            [self._slot],
            size=1000,
        ):
            blocked.adjust(key, topic, count, size)
        return blocked

    def stage(self, conn: Connection, letters: list[DeadLetter]) -> None:
        """Write dead letters as provisional, ahead of the Kafka commit that moves the checkpoint past their events."""
        with self._writing(conn):
            self._replace(conn, [letter.id for letter in letters], letters)
        self._replicated(conn)

    def commit(
        self, conn: Connection, changes: Changes, checkpoint: Checkpoint | None, *, staged: bool
    ) -> int:
        """Record what Kafka now has. Returns a log position at or past this write."""
        added = [] if staged else changes.added
        with self._writing(conn):
            self._replace(
                conn,
                [*(letter.id for letter in added), *changes.rewritten],
                [*added, *filter(None, changes.rewritten.values())],
            )
            for outcome in set(changes.outcomes.values()):
                conn.execute(
                    "UPDATE relayd.dead_letter_actions SET outcome = %s WHERE id = ANY (%b::bigint[])",
                    [outcome, [action for action, given in changes.outcomes.items() if given == outcome]],
                )
            if changes.added:
                # When the stream is read again it skips these events, so none is stored a second time.
                update_slot(conn, self._slot, last_letter=changes.added[-1].id)
                if checkpoint:
                    save_checkpoint(conn, self._slot, checkpoint)
        return self._replicated(conn)

    def _replace(self, conn: Connection, ids: list[int], letters: Iterable[DeadLetter]) -> None:
        conn.execute(
            "DELETE FROM relayd.dead_letters WHERE slot = %s AND id = ANY (%b::bigint[])", [self._slot, ids]
        )
        with conn.cursor().copy(
            f"COPY relayd.dead_letters ({', '.join(_COLUMNS)}) FROM STDIN (FORMAT binary)"
        ) as copy:
            copy.set_types(list(_COLUMNS.values()))
            for letter in letters:
                event = (
                    letter.outbox,
                    _storable(letter.event_id),
                    letter.position and letter.position.decode(),
                    letter.in_order,
                    _encode_columns(letter.columns),
                    list(letter.row),
                    letter.key,
                    letter.done,
                    letter.attempts,
                    datetime.fromtimestamp(letter.committed_at, UTC),
                    letter.size,
                    self._slot,
                )
                for topic, (cause, detail, due_ms) in letter.waits.items():
                    copy.write_row((letter.id, topic, cause, _storable(detail), due_ms, *event))

    def _replicated(self, conn: Connection) -> int:
        """Wait, as the stream does, until the standbys in synchronized_standby_slots have the last write."""
        lsn = conn.scalar("SELECT pg_current_wal_flush_lsn()::text")
        behind = """SELECT %(lsn)s::pg_lsn - '0/0', EXISTS (
            SELECT FROM pg_replication_slots WHERE restart_lsn < %(lsn)s::pg_lsn AND slot_name = ANY (
                regexp_split_to_array(lower(current_setting('synchronized_standby_slots', true)), '[\\s,"]+')))"""
        deadline = time.monotonic() + 5
        while (state := conn.one(behind, {"lsn": lsn}))[1]:
            if time.monotonic() > deadline:
                raise Transient(
                    Reason.POSTGRES, "A standby in synchronized_standby_slots does not have them yet."
                )
            time.sleep(0.005)
        return int(state[0])

    def page(
        self, conn: Connection, after: int, last: int, rejected: Collection[str], *, everything: bool
    ) -> tuple[Page, bool]:
        """The next dead letters to look at, of those in `after` < id <= `last`, and whether there may be more."""
        with conn.transaction():
            # The table can fill far faster than its statistics follow, and only the indexes keep this linear.
            conn.execute("SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
            due = conn.execute(
                _DUE,
                {
                    "slot": self._slot,
                    "after": after,
                    "last": last,
                    "all": everything,
                    "now": int(time.time() * 1000),
                    "clearing": [reason for reason in Reason if reason.effect is Effect.HOLD_TOPIC],
                    "rejected": list(rejected),
                    "limit": PAGE_EVENTS,
                },
            ).fetchall()
            ids, room = [], PAGE_BYTES
            for letter_id, size in due:
                ids.append(letter_id)
                if (room := room - size) < 0:
                    break
            letters = self._letters(conn, ids)
            page = Page(letters, self._actions(conn, ids), self._first_waiting(conn, letters))
        return page, len(due) == PAGE_EVENTS or room < 0

    def _letters(self, conn: Connection, ids: list[int]) -> list[DeadLetter]:
        query = f"SELECT {', '.join(_COLUMNS)} FROM relayd.dead_letters WHERE slot = %s AND id = ANY (%b::bigint[])"
        cursor: Cursor[Any] = conn.cursor(binary=True, row_factory=namedtuple_row)
        letters = []
        for _, group in groupby(cursor.execute(f"{query} ORDER BY id", [self._slot, ids]), attrgetter("id")):
            first, *others = group  # one row for each topic
            letters.append(
                DeadLetter(
                    id=first.id,
                    outbox=first.outbox,
                    event_id=first.event_id,
                    position=first.position and first.position.encode(),
                    in_order=first.in_order,
                    columns=decode_columns(first.layout),
                    row=first.fields,
                    key=first.key,
                    waits={r.topic: Rejection(Reason(r.cause), r.detail, r.due_ms) for r in (first, *others)},
                    done=first.done,
                    attempts=first.attempts,
                    committed_at=first.committed_at.timestamp(),
                )
            )
        return letters

    def _actions(self, conn: Connection, ids: list[int]) -> dict[int, list[Action]]:
        actions: dict[int, list[Action]] = {}
        rows = conn.execute(
            """SELECT letter, id, verb, topic, changes FROM relayd.dead_letter_actions
               WHERE slot = %s AND outcome IS NULL AND letter = ANY (%b::bigint[])""",
            [self._slot, ids],
        )
        for letter, *action in sorted(rows.fetchall()):  # ORDER BY would tempt the planner to the wrong index
            actions.setdefault(letter, []).append(Action(*action))
        return actions

    def _first_waiting(
        self, conn: Connection, letters: list[DeadLetter]
    ) -> dict[tuple[bytes | None, str], int]:
        if not letters:
            return {}
        rows = conn.execute(
            # Hops through the index from each topic to the next, so a long queue costs no more than a short one.
            """WITH RECURSIVE firsts(key, topic, id, next) AS (
                   SELECT key, '' COLLATE "C", 0::bigint, '' COLLATE "C" FROM unnest(%(keys)b::bytea[]) key
                   UNION ALL SELECT f.key, n.topic, n.id, n.topic || ' ' FROM firsts f, LATERAL (
                       SELECT topic, id FROM relayd.dead_letters
                       WHERE slot = %(slot)s AND sha256(key) = sha256(f.key) AND topic >= f.next
                       AND id <> ALL (%(ids)b::bigint[]) ORDER BY topic, id LIMIT 1) n)
               SELECT key, topic, id FROM firsts WHERE id > 0""",
            {
                "slot": self._slot,
                "keys": list({letter.key for letter in letters if letter.key is not None}),
                "ids": [letter.id for letter in letters],
            },
            binary=True,
        )
        return {(key, topic): first for key, topic, first in rows}

    def end_pass(self, conn: Connection, routes: str) -> None:
        """Close the requests whose dead letter has gone, and record the routes that gave the others their keys."""
        with self._writing(conn):
            conn.execute(
                """UPDATE relayd.dead_letter_actions a SET outcome = 'gone' WHERE slot = %s AND outcome IS NULL
                   AND NOT EXISTS (SELECT FROM relayd.dead_letters WHERE slot = a.slot AND id = a.letter)""",
                [self._slot],
            )
            update_slot(conn, self._slot, routes=routes)
