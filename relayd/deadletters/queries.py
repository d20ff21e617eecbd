"""Reading the dead-letter store, and asking the leader to act on it."""

import getpass
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from psycopg.types.json import Jsonb

from relayd.deadletters.store import decode_columns
from relayd.mapping.row import Row, TableSchema
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.slot_peek import row_converter
from relayd.settings.model import Settings

# Dead letters after `last_letter` belong to a Kafka transaction that may still abort.
_VISIBLE = "slot = %(slot)s AND id <= (SELECT last_letter FROM relayd.slots WHERE slot = %(slot)s)"


class Summary(NamedTuple):
    by_cause: dict[str, int]
    bytes: int
    keys: int
    oldest_commit: float | None


def summarize(conn: Connection, slot: str) -> Summary:
    rows = conn.execute(
        f"""SELECT cause, count(*), sum(size)::bigint, extract(epoch FROM min(committed_at))::float8
            FROM relayd.dead_letters WHERE {_VISIBLE} GROUP BY cause""",
        {"slot": slot},
    ).fetchall()
    keys = conn.scalar(
        f"SELECT count(key) FROM (SELECT DISTINCT key FROM relayd.dead_letters WHERE {_VISIBLE}) k",
        {"slot": slot},
    )
    oldest = min((row[3] for row in rows), default=None)
    return Summary({row[0]: row[1] for row in rows}, sum(row[2] for row in rows), keys, oldest)


def any_due(conn: Connection, slot: str) -> bool:
    """Whether an operator has requested an action, or a dead letter is due."""
    query = """SELECT EXISTS (SELECT FROM relayd.dead_letter_actions WHERE slot = %(slot)s AND outcome IS NULL)
               OR (SELECT min(due_ms) FROM relayd.dead_letters WHERE slot = %(slot)s) <= %(now)s"""
    return bool(conn.scalar(query, {"slot": slot, "now": int(time.time() * 1000)}))


class Selection(NamedTuple):
    """Dead letters that meet every condition given."""

    event_ids: Sequence[str] = ()
    key: str | None = None
    topic: str | None = None
    cause: str | None = None
    last: int | None = None

    def where(self, slot: str) -> tuple[str, dict[str, Any]]:
        conditions = {
            _VISIBLE: True,
            # `#7` is a dead letter's number, for an event whose id is absent or not unique.
            "(event_id = ANY (%(ids)s) OR '#' || id = ANY (%(ids)s))": self.event_ids,
            "sha256(key) = sha256(%(key)s)": self.key is not None,
            "topic = %(topic)s": self.topic is not None,
            "cause = %(cause)s": self.cause is not None,
            "id <= %(last)s": self.last is not None,
        }
        key = (self.key or "").encode(errors="surrogateescape")
        params = self._asdict() | {"slot": slot, "ids": list(self.event_ids), "key": key}
        return " AND ".join(condition for condition, given in conditions.items() if given), params


class Entry(NamedTuple):
    number: int
    event_id: str | None
    outbox: str
    topic: str
    key: bytes | None
    cause: str
    detail: str
    attempts: int
    position: str | None
    committed_at: datetime
    size: int
    done: list[str]
    requested: str | None  # an action that no relay has carried out yet


def count(conn: Connection, slot: str, selection: Selection) -> int:
    where, params = selection.where(slot)
    return int(conn.scalar(f"SELECT count(*) FROM relayd.dead_letters WHERE {where}", params))


def last_letter(conn: Connection, slot: str) -> int:
    return int(conn.scalar("SELECT last_letter FROM relayd.slots WHERE slot = %s", [slot]))


def unmatched(conn: Connection, slot: str, selection: Selection) -> list[str]:
    """Those of the selection's ids that select nothing."""
    if not selection.event_ids:
        return []
    where, params = selection.where(slot)
    rows = conn.execute(f"SELECT event_id, '#' || id FROM relayd.dead_letters WHERE {where}", params)
    found = {name for row in rows for name in row}
    return [name for name in selection.event_ids if name not in found]


def entries(conn: Connection, slot: str, selection: Selection, limit: int | None) -> Iterator[Entry]:
    where, params = selection.where(slot)
    query = f"""SELECT id, event_id, outbox, topic, key, cause, detail, attempts, position, committed_at, size, done,
                       (SELECT min(verb) FROM relayd.dead_letter_actions
                        WHERE slot = l.slot AND letter = l.id AND topic = l.topic AND outcome IS NULL)
                FROM relayd.dead_letters l WHERE {where} ORDER BY id, topic LIMIT %(limit)s"""
    return map(Entry._make, conn.cursor().stream(query, params | {"limit": limit}, size=1000))


def row_of(conn: Connection, slot: str, number: int) -> tuple[TableSchema, list[bytes | None]]:
    query = "SELECT layout, fields FROM relayd.dead_letters WHERE slot = %s AND id = %s LIMIT 1"
    columns, fields = conn.execute(query, [slot, number], binary=True).fetchone() or ("[]", [])
    return decode_columns(columns), fields


class AuditEntry(NamedTuple):
    number: int
    event_id: str | None
    topic: str
    verb: str
    mended: list[str]  # the edited columns, without their values, which may be payloads
    requested_by: str
    requested_from: str | None
    requested_at: datetime
    outcome: str | None


def history(conn: Connection, slot: str, event_ids: Sequence[str]) -> list[AuditEntry]:
    rows = conn.execute(
        """SELECT letter, event_id, topic, verb, ARRAY(SELECT jsonb_object_keys(changes)), requested_by,
                  requested_from, requested_at, outcome FROM relayd.dead_letter_actions
           WHERE slot = %(slot)s AND (event_id = ANY (%(ids)s) OR '#' || letter = ANY (%(ids)s)) ORDER BY id""",
        {"slot": slot, "ids": list(event_ids)},
    )
    return list(map(AuditEntry._make, rows))


def request(
    conn: Connection, slot: str, selection: Selection, verb: str, changes: Mapping[str, str | None]
) -> list[int]:
    """Ask the leader to act on each selected dead letter. Returns the actions' ids."""
    where, params = selection.where(slot)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = "?"
    ids: list[int] | None = conn.scalar(
        f"""WITH asked AS (
                INSERT INTO relayd.dead_letter_actions
                    (slot, letter, outbox, topic, event_id, verb, changes, requested_from)
                SELECT slot, id, outbox, topic, event_id, %(verb)s, %(changes)s, %(from)s
                FROM relayd.dead_letters WHERE {where} ORDER BY id RETURNING id)
            SELECT array_agg(id) FROM asked""",
        params | {"verb": verb, "changes": Jsonb(changes), "from": f"{user}@{socket.gethostname()}"},
    )
    return ids or []


def outcomes(conn: Connection, ids: list[int]) -> dict[str | None, int]:
    """How many of these actions had each outcome; None counts those still open."""
    query = "SELECT outcome, count(*) FROM relayd.dead_letter_actions WHERE id = ANY (%b::int8[]) GROUP BY 1"
    return dict(conn.execute(query, [ids]).fetchall())


def dead_letter_rows(
    conn: Connection, settings: Settings, tables: Mapping[str, Table]
) -> Iterator[tuple[str, list[str], Row]]:
    """Each dead letter's outbox, the topics that it is done with, and its row with today's columns."""
    converters: dict[tuple[str, str], Callable[[Row], Row]] = {}
    for outbox, done, columns, row in conn.cursor(binary=True).stream(
        "SELECT outbox, done, layout, fields FROM relayd.dead_letters WHERE slot = %s AND outbox = ANY (%s)",
        [settings.postgres.slot, list(tables)],
        size=16,
    ):
        if (outbox, columns) not in converters:
            config = settings.outboxes[outbox]
            converters[outbox, columns] = row_converter(decode_columns(columns), tables[outbox], config)
        yield outbox, done, converters[outbox, columns](row)


def decided_events(conn: Connection, slot: str) -> dict[str, dict[str | None, set[str]]]:
    """By outbox and id, the dead letters that an operator discarded or edited, and for which topics ("" for all)."""
    decided: dict[str, dict[str | None, set[str]]] = {}
    for outbox, event_id, topic in conn.execute(
        """SELECT outbox, event_id, CASE WHEN changes = '{}' THEN topic ELSE '' END FROM relayd.dead_letter_actions
           WHERE slot = %s AND event_id IS NOT NULL AND (outcome IN ('discarded', 'dropped') OR changes <> '{}')""",
        [slot],
    ):
        decided.setdefault(outbox, {}).setdefault(event_id, set()).add(topic)
    return decided
