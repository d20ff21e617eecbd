"""The inbox's tables, and the two ways of telling a repeat from a new event.

Each decision is made by one INSERT ... ON CONFLICT. When two consumers race, the second waits for the first
one's transaction, and then loses only if that committed. Rows are written in key order, so that two batches
cannot deadlock. Keys are 16-byte digests, which keeps the index small whatever the length of names and ids.

A receipt's `event` is the id. Unless that is a UUID, the fingerprint of each event that has had the id follows,
with spaces between. If such a receipt exists already, it is locked and read before the decision is made.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from hashlib import sha256

from psycopg import sql

from relayd._client.connections import Memo, Statement, Steps
from relayd._client.errors import InvalidRecord, UsageError
from relayd._client.fingerprints import ANY_CONTENT, UUID, Fingerprint
from relayd._client.marks import SOURCE_WIDTH, TIME_WIDTH, HighWaterMark, Stamp, stamp_of
from relayd._client.offsets import Partition
from relayd._client.records import Record

_FORMAT = "relayd inbox, format 1"

_CREATE = """
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('relayd inbox', 0));
    -- CREATE ... IF NOT EXISTS would need rights and locks even with nothing to do.
    IF NOT EXISTS (
        SELECT FROM pg_tables WHERE schemaname = {schema} AND tablename = 'relayd_inbox_receipts'
    ) THEN
        CREATE TABLE {receipts} (
            digest uuid PRIMARY KEY,
            received_at timestamptz NOT NULL DEFAULT now(),
            consumer text NOT NULL,
            topic text NOT NULL,
            event text NOT NULL
        );
        CREATE INDEX ON {receipts} (consumer, received_at);
        CREATE TABLE IF NOT EXISTS {marks} (
            digest uuid PRIMARY KEY,
            received_at timestamptz NOT NULL DEFAULT now(),
            consumer text NOT NULL,
            topic text NOT NULL,
            stamps text[] COLLATE "C" NOT NULL,
            previous text[] NOT NULL DEFAULT '{{}}'
        ) WITH (fillfactor = 70);
        COMMENT ON TABLE {receipts} IS {format};
    END IF;
END
"""

_FIND = """
SELECT obj_description(c.oid, 'pg_class') FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = CAST(%(schema)s AS text) AND c.relname = 'relayd_inbox_receipts'
"""

_GIVEN = """
SELECT digest, CAST(%(consumer)s AS text), topic, {}
FROM json_to_recordset(CAST(CAST(%(rows)s AS text) AS json)) AS given (digest uuid, topic text, value text)
ORDER BY digest
"""
_DIGEST = "encode(uuid_send(digest), 'hex')"

_RECEIVE = f"""
INSERT INTO {{}} (digest, consumer, topic, event) {_GIVEN.format("value")}
ON CONFLICT (digest) DO NOTHING RETURNING {_DIGEST}
"""

_LOCK = f"""
SELECT {_DIGEST}, event, CAST(extract(epoch FROM received_at) * 1000000 AS bigint) FROM {{}}
WHERE digest = ANY (CAST(string_to_array(CAST(%(digests)s AS text), ' ') AS uuid[])) ORDER BY digest FOR UPDATE
"""

_REWRITE = f"""
INSERT INTO {{}} (digest, consumer, topic, event) {_GIVEN.format("value")}
ON CONFLICT (digest) DO UPDATE SET event = excluded.event, received_at = now() RETURNING {_DIGEST}
"""

# Merges the batch's mark into the stored one, like `HighWaterMark.admit`. `previous` is needed because, before
# Postgres 18, RETURNING cannot see the old row.
_RAISE = f"""
INSERT INTO {{}} AS mark (digest, consumer, topic, stamps) {_GIVEN.format("string_to_array(value, ' ')")}
ON CONFLICT (digest) DO UPDATE SET previous = mark.stamps, received_at = now(), stamps = ARRAY(
    SELECT DISTINCT stamp FROM unnest(mark.stamps || excluded.stamps) stamp WHERE NOT EXISTS (
        SELECT FROM unnest(mark.stamps || excluded.stamps) later
        WHERE later > stamp AND right(later, {TIME_WIDTH}) >= right(stamp, {TIME_WIDTH})
    )
) WHERE NOT mark.stamps @> excluded.stamps RETURNING {_DIGEST}, array_to_string(previous, ' ')
"""

# A consumer group's offset in a partition is a row among the marks, dated so that it is never evicted.
_SAVE_OFFSETS = f"""
INSERT INTO {{}} (digest, consumer, topic, stamps, received_at)
{_GIVEN.format("ARRAY[value], CAST('infinity' AS timestamptz)")}
ON CONFLICT (digest) DO UPDATE SET stamps = excluded.stamps RETURNING {_DIGEST}
"""

_SAVED_OFFSET = "SELECT stamps[1] FROM {} WHERE digest = CAST(CAST(%(digest)s AS text) AS uuid)"

_EVICT = """
WITH gone AS (
    DELETE FROM {0} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {0} WHERE consumer = CAST(%(consumer)s AS text)
        AND received_at < statement_timestamp() - CAST(CAST(%(age)s AS text) AS interval)
        LIMIT CAST(CAST(%(limit)s AS text) AS bigint) FOR UPDATE SKIP LOCKED
    )) RETURNING 1
) SELECT count(*) FROM gone
"""


def _tables(schema: str) -> list[str]:
    return [sql.Identifier(schema, f"relayd_inbox_{name}").as_string() for name in ("receipts", "marks")]


def create(schema: str, memo: Memo) -> Steps[None]:
    receipts, marks = _tables(schema)
    body = _CREATE.format(schema=sql.quote(schema), receipts=receipts, marks=marks, format=sql.quote(_FORMAT))
    yield Statement(f"DO {sql.quote(body)}".replace("%", "%%"), {})
    yield from _check_format(schema, {})


def _check_format(schema: str, memo: Memo) -> Steps[None]:
    if (_FORMAT, schema) in memo:
        return
    rows = yield Statement(_FIND, {"schema": schema}, returns_rows=True)
    if not rows:
        raise UsageError(f"Schema {schema!r} has no inbox tables. Call create_tables(conn) once, and commit.")
    # A dump taken without comments restores tables with none; every later format will carry its own.
    if rows[0][0] not in (_FORMAT, None):
        raise UsageError(
            f"The inbox tables in schema {schema!r} are marked {rows[0][0]!r}; this version of relayd needs"
            f" {_FORMAT!r}. Use the version that made them."
        )
    memo[_FORMAT, schema] = True


def _printable(event_id: bytes) -> str:
    return event_id.replace(b"\0", rb"\x00").decode("ascii", "backslashreplace")


class Ledger:
    """One consumer's receipts and marks."""

    def __init__(self, consumer: str, schema: str) -> None:
        self._consumer = consumer
        self._schema = schema
        self._receipts, self._marks = (name.replace("%", "%%") for name in _tables(schema))

    def accept_by_id(self, id_header: str, records: Sequence[Record], memo: Memo) -> Steps[list[bool]]:
        ids = []
        for record in records:
            if not (event_id := record.headers.get(id_header)):
                raise InvalidRecord(
                    f"The record at {record.place} has no {id_header!r} header, so a repeat cannot be told"
                    " from a new event. If the relay renames that header, give Inbox the same id_header."
                )
            ids.append((record.topic, event_id))
        reusable = {
            n: Fingerprint.of(records[n], id_header)
            for n, (_, id) in enumerate(ids)
            if not UUID.fullmatch(id)
        }
        yield from _check_format(self._schema, memo)
        accepted = yield from self._receive(ids, reusable)
        if doubtful := [n for n in reusable if not accepted[n]]:
            verdicts = yield from self._compare([(*ids[n], reusable[n]) for n in doubtful])
            for n, is_new in zip(doubtful, verdicts, strict=True):
                accepted[n] = is_new
        return accepted

    def accept_by_position(self, records: Sequence[Record], memo: Memo) -> Steps[list[bool]]:
        """A record is skipped only if it was certainly seen before.

        Positions rise only within one source (a generation and a timeline), topic, key and partition: adding
        partitions moves a key, and its newer events may then be read before its older ones.
        """
        accepted = [True] * len(records)
        keyless: dict[int, tuple[str, bytes]] = {}
        keyed: dict[int, tuple[str, Stamp]] = {}
        for index, record in enumerate(records):
            if (stamp := stamp_of(record)) is None:
                continue
            if not isinstance(record.key, bytes | None):
                raise UsageError("The high-water mode needs the key's bytes; remove the key deserialiser.")
            if record.key:
                scope = f"{stamp[:SOURCE_WIDTH]}\0{record.partition or 0}\0".encode() + record.key
                keyed[index] = self._digest(record.topic, scope), stamp
            else:  # Spread over the partitions, so in no order: these get a receipt each.
                keyless[index] = record.topic, stamp.encode()
        yield from _check_format(self._schema, memo)
        verdicts = yield from self._receive(list(keyless.values()), {})
        for index, is_new in zip(keyless, verdicts, strict=True):
            accepted[index] = is_new
        before = yield from self._raise([(records[index].topic, *entry) for index, entry in keyed.items()])
        for index, (digest, stamp) in keyed.items():
            accepted[index] = digest in before and before[digest].admit(stamp)
        return accepted

    def evict(self, age: timedelta, limit: int | None, memo: Memo) -> Steps[int]:
        yield from _check_format(self._schema, memo)
        total = 0
        for table in (self._receipts, self._marks):
            values = {
                "consumer": self._consumer,
                "age": f"{age.total_seconds():f} seconds",
                "limit": None if limit is None else str(limit - total),
            }
            total += (yield Statement(_EVICT.format(table), values, returns_rows=True))[0][0]
        return total

    def save_offsets(self, group: str, offsets: Mapping[Partition, int], memo: Memo) -> Steps[None]:
        yield from _check_format(self._schema, memo)
        given = {self._offset_digest(group, place): (place[0], str(at)) for place, at in offsets.items()}
        yield self._insert(_SAVE_OFFSETS.format(self._marks), given)

    def saved_offset(self, group: str, partition: Partition, memo: Memo) -> Steps[int | None]:
        yield from _check_format(self._schema, memo)
        values = {"digest": self._offset_digest(group, partition)}
        rows = yield Statement(_SAVED_OFFSET.format(self._marks), values, returns_rows=True)
        return int(rows[0][0]) if rows else None

    def _offset_digest(self, group: str, partition: Partition) -> str:
        topic, number = partition
        return self._digest(topic, f"offset\0{number}\0{group}".encode())

    def _receive(
        self, events: Sequence[tuple[str, bytes]], fingerprints: Mapping[int, Fingerprint]
    ) -> Steps[list[bool]]:
        """True for the first event with each id that had no receipt. `fingerprints` is by index in `events`."""
        if not events:
            return []
        digests = [self._digest(topic, event) for topic, event in events]
        given: dict[str, tuple[str, str]] = {}
        for n, (topic, event) in enumerate(events):
            text = f"{_printable(event)} {fingerprints[n]}" if n in fingerprints else _printable(event)
            given.setdefault(digests[n], (topic, text))
        new = {row[0]: True for row in (yield self._insert(_RECEIVE.format(self._receipts), given))}
        return [new.pop(digest, False) for digest in digests]

    def _compare(self, events: Sequence[tuple[str, bytes, Fingerprint]]) -> Steps[list[bool]]:
        """For events whose ids have receipts: True if the fingerprint is new. It is then added to the receipt."""
        digests = [self._digest(topic, event_id) for topic, event_id, _ in events]
        rows = yield Statement(
            _LOCK.format(self._receipts), {"digests": " ".join(digests)}, returns_rows=True
        )
        stored = {digest: (text, micros) for digest, text, micros in rows}
        handled = defaultdict[str, list[Fingerprint]](list)
        accepted, changed = [], {}
        for digest, (topic, event_id, fingerprint) in zip(digests, events, strict=True):
            name, earlier = _printable(event_id), handled[digest]
            if not earlier and digest in stored:  # It may have been evicted since the INSERT.
                text, micros = stored[digest]
                written = [Fingerprint.parse(each) for each in text.removeprefix(name).split()]
                earlier += written or [Fingerprint(ANY_CONTENT, False, micros)]
            accepted.append(not any(map(fingerprint.repeats, earlier)))
            if accepted[-1]:
                earlier.append(fingerprint)
                changed[digest] = topic, " ".join([name, *map(str, earlier)])
        if changed:
            yield self._insert(_REWRITE.format(self._receipts), changed)
        return accepted

    def _raise(self, entries: Sequence[tuple[str, str, Stamp]]) -> Steps[dict[str, HighWaterMark]]:
        """Raise the marks by each (topic, digest, stamp). Returns the old marks; one left out had seen them all."""
        if not entries:
            return {}
        marks = defaultdict[tuple[str, str], HighWaterMark](HighWaterMark)
        for topic, digest, stamp in entries:
            marks[topic, digest].admit(stamp)
        given = {digest: (topic, " ".join(mark.stamps)) for (topic, digest), mark in marks.items()}
        rows = yield self._insert(_RAISE.format(self._marks), given)
        return {digest: HighWaterMark(previous.split()) for digest, previous in rows}

    def _insert(self, statement: str, given: dict[str, tuple[str, str]]) -> Statement:
        rows = [{"digest": key, "topic": topic, "value": value} for key, (topic, value) in given.items()]
        return Statement(statement, {"consumer": self._consumer, "rows": json.dumps(rows)}, returns_rows=True)

    def _digest(self, topic: str, rest: bytes) -> str:
        return sha256(f"{self._consumer}\0{topic}\0".encode() + rest).hexdigest()[:32]
