"""What relayd.outbox and relayd.inbox cost an application, on one psycopg connection."""

import time
from uuid import uuid4

from confluent_kafka import Message
from psycopg.types.json import Jsonb

from dev.bench.figures import RELAYD, BenchError, Figure, Target, row
from relayd.inbox import Inbox, create_tables
from relayd.outbox import emit

PLAIN = "plain INSERT"
OUTBOX = """
CREATE TABLE outbox (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype varchar(255) NOT NULL,
    aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL, payload jsonb, headers jsonb,
    created_at timestamptz NOT NULL DEFAULT now(), seq bigint GENERATED ALWAYS AS IDENTITY
)
"""
INSERT = "INSERT INTO outbox (id, aggregatetype, aggregateid, type, payload) VALUES (%s, %s, %s, %s, %s)"
PAYLOAD = {"order": 1, "lines": [{"sku": f"sku-{n}", "cents": 1999} for n in range(5)], "note": "x" * 290}

STORED = 10_000_000
BATCH = 1000
# Digests spread evenly over the key space, as real ones are, so new ones land all over the index.
FILL = """
INSERT INTO relayd_inbox_receipts (digest, consumer, topic, event)
SELECT digest, 'bench', 'orders', digest::text
FROM (SELECT generate_series(0, %(count)s::bigint - 1) * %(step)s) spread (n),
     LATERAL (SELECT rpad(lpad(to_hex(n), 12, '0'), 32, '0')::uuid) made (digest)
"""


@row("emit", "Writing a 500-byte event, with its lock, fsync off", section="Applications")
def writing(lab):
    def with_emit(conn, key):
        emit(conn, "Order", key, "OrderPlaced", PAYLOAD)

    def by_hand(conn, key):
        conn.execute(INSERT, [uuid4(), "Order", key, "OrderPlaced", Jsonb(PAYLOAD)])

    def rates(conn, per_transaction):
        """The two take turns every 100 events, so that both meet the same machine."""
        seconds, turns = {RELAYD: 0, PLAIN: 0}, lab.size(50)
        conn.execute("TRUNCATE outbox")
        for _ in range(turns):
            for name, write in ((RELAYD, with_emit), (PLAIN, by_hand)):
                started = time.perf_counter()
                for first in range(0, 100, per_transaction):
                    with conn.transaction():
                        for key in range(first, first + per_transaction):
                            write(conn, str(key))
                seconds[name] += time.perf_counter() - started
        if conn.execute("SELECT count(*) FROM outbox").fetchone() != (turns * 200,):
            raise BenchError("the outbox does not hold every event")
        return {name: turns * 100 / spent for name, spent in seconds.items()}

    figures = []
    with lab.database() as conn:
        conn.execute(OUTBOX)
        for size in (1, 100):
            runs = [rates(conn, size) for _ in range(lab.runs)]
            samples = {name: [run[name] for run in runs] for name in (RELAYD, PLAIN)}
            target = Target(at_least=0.85, times=PLAIN)
            figures.append(Figure(f"{size} per transaction", "events/s", samples, [target]))
    return figures


@row("inbox", f"Accepting new events, {BATCH:,} per transaction, fsync off", section="Applications")
def accepting(lab):
    def rate(conn, inbox):
        messages = []
        for _ in range(lab.size(50) * BATCH):
            number = next(numbers)
            position = f"{1:016X}-{1:08X}-{number:016X}-{0:016X}"
            headers = [("id", str(uuid4()).encode()), ("relayd-position", position.encode())]
            headers.append(("relayd-commit-time", b"%d" % (time.time_ns() // 1000)))
            key = b"%d" % (number % 10_000)
            messages.append(Message(topic="orders", partition=0, offset=number, key=key, headers=headers))
        started = time.perf_counter()
        for first in range(0, len(messages), BATCH):
            with conn.transaction():
                if not all(inbox.accept_many(conn, messages[first : first + BATCH])):
                    raise BenchError("the inbox refused a new event")
        return len(messages) / (time.perf_counter() - started)

    def figure(label, conn, mode):
        samples = lab.interleave({RELAYD: lambda: rate(conn, Inbox("bench", mode=mode))})
        return Figure(label, "events/s", samples, [Target(at_least=20_000)])

    numbers = iter(range(2**62))
    with lab.database() as conn:
        create_tables(conn)
        figures = [figure("high-water marks, 10,000 keys", conn, "high_water")]
        figures.append(figure("ids, from empty", conn, "ids"))
        stored = lab.size(STORED)
        conn.execute("TRUNCATE relayd_inbox_receipts")
        conn.execute(FILL, {"count": stored, "step": 16**12 // stored})
        conn.execute("CHECKPOINT")
        figures.append(figure(f"ids, {stored:,} receipts stored", conn, "ids"))
    return figures
