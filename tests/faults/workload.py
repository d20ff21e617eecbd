"""Concurrent writers that number each aggregate's events, as an application with row versions does.

What committed is whatever the outbox table holds afterwards, so a writer need not know the fate of a
commit that a crash interrupted. Where the outbox is pruned, a table `committed` has a copy of each row.
"""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.faults.checker import check
from tests.harness.topics import messages

KEYS = sorted(f"{stem}-{number}" for stem in ["order", "заказ", "注文", "🧾 é"] for number in range(50))
GOOD = "Happened"

CLAIM = "UPDATE aggregates SET version = version + %(count)s WHERE key = %(key)s RETURNING version"
INSERT = f"""
    WITH claimed AS ({CLAIM})
    INSERT INTO outbox (aggregatetype, aggregateid, type, payload)
    SELECT %(aggregatetype)s, %(key)s, %(type)s, '{{"n": ' || n || ', "pad": "' || %(pad)s || '"}}'
    FROM claimed, generate_series(version - %(count)s + 1, version) n ORDER BY n
    RETURNING id
"""
COPY = "COPY outbox (aggregatetype, aggregateid, type, payload) FROM STDIN"


class Workload:
    """Writes about `rate` events a second while its `with` block runs. `database` has the default outbox."""

    def __init__(self, database, *, seed=0, writers=4, rate=500):
        self.database = database
        self.seed, self.writers, self.rate = seed, writers, rate
        self.written = [0] * writers
        self._stopping = threading.Event()
        database.sql("CREATE TABLE aggregates (key text PRIMARY KEY, version bigint NOT NULL DEFAULT 0)")
        database.sql("INSERT INTO aggregates SELECT unnest(%s::text[])", [KEYS])

    def __enter__(self):
        self._stopping.clear()
        self._pool = ThreadPoolExecutor(self.writers)
        self._jobs = [self._pool.submit(self._write, number) for number in range(self.writers)]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._pool.shutdown()
        for job in self._jobs:
            job.result()

    @property
    def total(self):
        """About how many events the writers have committed."""
        return sum(self.written)

    def insert(self, connection, key, count=1, *, pad="é\t✓", event_type=GOOD):
        row = {"aggregatetype": self.database.name, "type": event_type}
        return connection.execute(INSERT, row | {"key": key, "count": count, "pad": pad})

    def copy(self, connection, key, count, *, pad="copied"):
        (last,) = connection.execute(CLAIM, {"key": key, "count": count}).fetchone()
        with connection.cursor().copy(COPY) as rows:
            for number in range(last - count + 1, last + 1):
                rows.write_row([self.database.name, key, GOOD, f'{{"n": {number}, "pad": "{pad}"}}'])

    def _write(self, number):
        rng = random.Random(f"{self.seed} {number} {self.written[number]}")
        due = time.monotonic()
        while not self._stopping.wait(0.05):
            with contextlib.suppress(psycopg.OperationalError), self.database.connect() as connection:
                while not self._stopping.wait(max(0, due - time.monotonic())):
                    count = self._transaction(connection, rng)
                    self.written[number] += count
                    due = max(due, time.monotonic() - 1) + count * self.writers / self.rate

    def _transaction(self, connection, rng):
        """Returns how many events it committed. Keys are locked in sorted order, so there is no deadlock."""
        total = 0
        doomed = rng.random() < 0.1
        with connection.transaction(force_rollback=doomed):
            for key in sorted(rng.sample(KEYS, rng.randint(1, 3))):
                count, style = rng.randint(1, max(3, self.rate // 100)), rng.random()
                if style < 0.1:
                    with connection.transaction(force_rollback=True):
                        self.insert(connection, key, count, pad="rolled back to a savepoint")
                    with connection.transaction():
                        self.insert(connection, key, count, pad="in a savepoint")
                elif style < 0.2:
                    self.copy(connection, key, count)
                elif style < 0.22:
                    count = 1
                    self.insert(connection, key, pad=rng.randbytes(10_000).hex())  # stored out of line
                else:
                    self.insert(connection, key, count)
                total += count
        return 0 if doomed else total

    def committed(self):
        table = self.database.value("SELECT coalesce(to_regclass('committed'), 'outbox')::text")
        query = f"COPY (SELECT aggregateid, id::text, payload FROM {table}) TO STDOUT (FORMAT binary)"
        with self.database.connect() as connection, connection.cursor().copy(query) as rows:
            rows.set_types(["bytea"] * 3)
            yield from rows.rows()

    def verdict(self, kafka):
        records = (
            (each.key(), dict(each.headers() or ()).get("id"), each.value(), each.partition(), each.offset())
            for each in messages(kafka, self.database.topic)
        )
        return check(self.committed(), records)
