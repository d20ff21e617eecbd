import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from aiokafka import ConsumerRecord

from relayd.inbox import Inbox, InvalidRecord, NotInTransaction, Record, UsageError, create_tables
from tests.client.support import (
    Abort,
    history_with_restores,
    message,
    position,
    redelivered,
    wait_until_blocked,
)

MODES = ["ids", "high_water"]


@pytest.fixture
def conn(conn):
    create_tables(conn)
    conn.commit()
    return conn


def numbered(n, **options):
    return message(f"e{n}", position=position(n), **options)


def test_every_connection_keeps_receipts_in_the_callers_transaction(database, connect):
    schema = "Odd :name %s'"
    database.sql(f'CREATE SCHEMA "{schema}"')
    client = connect()
    for mode in MODES:
        inbox = Inbox(mode, mode=mode, schema=schema)
        with client.transaction():
            client.call(inbox, "create_tables")
        with suppress(Abort), client.transaction():
            assert client.call(inbox, "accept", numbered(1)) is True
            raise Abort
        with client.transaction():
            assert client.call(inbox, "accept", numbered(1)) is True
        with client.transaction():
            assert client.call(inbox, "accept", numbered(1)) is False
            batch = map(numbered, [1, 2, 2, 3])
            assert client.call(inbox, "accept_many", batch) == [False, True, False, True]
            assert client.call(inbox, "accept_many", []) == []
        with client.transaction():
            assert client.call(inbox, "evict", timedelta()) == (3 if mode == "ids" else 1)
    with pytest.raises(NotInTransaction):
        connect(autocommit=True).call(inbox, "accept", numbered(4))


def test_ids_are_scoped_by_consumer_and_topic_and_may_be_any_bytes(conn):
    inbox = Inbox("a")
    odd = [message(id) for id in (b"\0", b"\\x00", b"\xff", b"\xfe", random.Random(1).randbytes(20_000))]
    assert all(inbox.accept_many(conn, [message("1"), message("1", topic="other"), *odd]))
    assert Inbox("b").accept(conn, message("1"))
    assert not any(inbox.accept_many(conn, odd))
    from_aiokafka = ConsumerRecord("orders", 2, 9, 0, 0, b"k", b"{}", None, 1, 2, (("id", b"1"),))
    assert not inbox.accept(conn, from_aiokafka)
    assert not Inbox("a", id_header="ce_id").accept(conn, message(ce_id="1"))


def test_mistakes_are_named(conn):
    with pytest.raises(InvalidRecord, match=r"orders\[0\] offset 0 has no 'id' header"):
        Inbox("a").accept_many(conn, [message("1"), message()])
    assert Inbox("a").accept(conn, message("1"))
    with pytest.raises(InvalidRecord, match="relayd-position"):
        Inbox("a", mode="high_water").accept(conn, message(position="7"))
    for time in ("-1", "1.5", "9" * 19):
        with pytest.raises(InvalidRecord, match="relayd-commit-time"):
            Inbox("a", mode="high_water").accept(conn, message(position=position(1), time=time))
    with pytest.raises(UsageError, match="create_tables"):
        Inbox("a", schema="elsewhere").accept(conn, message("1"))
    with pytest.raises(UsageError, match="needs an age"):
        Inbox("a").evict(conn)
    with pytest.raises(UsageError, match="confluent-kafka or aiokafka"):
        Inbox("a").accept(conn, None)
    conn.execute("COMMENT ON TABLE relayd_inbox_receipts IS 'relayd inbox, format 2'")
    with pytest.raises(UsageError, match="format 2"):
        create_tables(conn)


def test_eviction_takes_only_this_consumers_old_receipts(conn):
    inbox, other = Inbox("a", retention=timedelta(days=7)), Inbox("b")
    old = [message(f"old{n}") for n in range(3)]
    inbox.accept_many(conn, old)
    other.accept_many(conn, old)
    conn.execute("UPDATE relayd_inbox_receipts SET received_at = now() - interval '8 days'")
    inbox.accept(conn, message("recent"))
    assert [inbox.evict(conn, limit=2), inbox.evict(conn), inbox.evict(conn)] == [2, 1, 0]
    assert inbox.accept_many(conn, [*old, message("recent")]) == [True, True, True, False]
    assert not any(other.accept_many(conn, old))


def test_the_high_water_mark_never_rejects_a_new_event(conn):
    inbox = Inbox("a", mode="high_water")
    assert inbox.accept(conn, message(position=position(100, 1, timeline=2)))
    lower = position(50, timeline=2)
    new = {
        "later in the transaction": message(position=position(100, 2, timeline=2)),
        "released dead letter of another key": message(position=lower, key=b"held"),
        "released dead letter of another topic": message(position=lower, topic="audit"),
        "key moved by new partitions": message(position=lower, partition=1),
        "failover": message(position=position(50, timeline=3)),
        "back to an older timeline": message(position=position(50, timeline=1)),
        "restore, upgrade or another service": message(position=position(50, timeline=2, generation=1)),
        "clock set back": message(position=position(101, timeline=2), time=900),
        "disk snapshot restored": message(position=position(60, timeline=2), time=2000),
        "later in that transaction": message(position=position(60, 1, timeline=2), time=2000),
        "read the clock first, committed second": message(position=position(61, timeline=2), time=1999),
        "restored again, the very same position": message(position=position(60, timeline=2), time=3000),
        "no key": message(position=position(9), key=None),
        "no key, overtaken": message(position=position(8), key=None),
        "no key, position used again": message(position=position(8), key=None, time=2000),
        "empty key": message(position=position(7), key=b""),
        "empty key, overtaken": message(position=position(6), key=b""),
    }
    assert [why for why, record in new.items() if not inbox.accept(conn, record)] == []
    assert not any(inbox.accept_many(conn, [*new.values(), message(position=lower)]))
    backfill, repair = message("1"), message("1", **{"relayd-replay": "repair"})
    untimed = message(position=lower, time=None)
    assert all(inbox.accept_many(conn, [backfill, repair, untimed] * 2))
    assert [Record.of(backfill).replayed, Record.of(repair).replayed] == [False, True]


def test_a_record_tells_when_it_was_committed():
    record = Record.of(message(position=position(1), time=1_798_761_600_000_001))
    assert record.committed_at == datetime(2027, 1, 1, microsecond=1, tzinfo=UTC)
    assert Record.of(message("1")).committed_at is None


def test_a_mark_shrinks_once_a_restored_server_has_passed_its_old_position(conn):
    sizes = []
    for lsn, time in [(10, 1), (20, 2), (11, 3), (12, 4), (21, 5)]:
        assert Inbox("a", mode="high_water").accept(conn, message(position=position(lsn), time=time))
        sizes += conn.execute("SELECT cardinality(stamps) FROM relayd_inbox_marks").fetchone()
    assert sizes == [1, 1, 2, 2, 1]


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
def test_any_redelivery_in_any_batches_accepts_each_event_once(conn, mode):
    chance = random.Random(8)
    events = [
        message(f"e{n}", position=position(lsn, ordinal), time=time, key=chance.choice([b"a", b"b", None]))
        for n, (lsn, ordinal, time) in enumerate(history_with_restores(chance, 1000))
    ]
    delivered = redelivered(chance, events)
    inbox, accepted = Inbox("a", mode=mode), []
    while delivered:
        size = chance.randint(1, 30)
        batch, delivered = delivered[:size], delivered[size:]
        accepted += [m for m, is_new in zip(batch, inbox.accept_many(conn, batch), strict=True) if is_new]
    assert accepted == events


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
def test_of_two_racing_consumers_exactly_one_commits_each_event(database, conn, mode):
    inbox = Inbox("a", mode=mode)
    with database.connect(autocommit=False) as rival, ThreadPoolExecutor(1) as pool:
        for n, finish, rival_wins in [(1, conn.commit, 0), (3, conn.commit, 0), (5, conn.rollback, 1)]:
            assert inbox.accept(conn, numbered(n))
            racing = pool.submit(inbox.accept_many, rival, [numbered(n), numbered(n + 1)])
            try:
                wait_until_blocked(database)
            finally:
                finish()
            assert racing.result() == [rival_wins, True]
            rival.commit()


def test_a_consumer_that_loses_a_race_across_a_restore_takes_only_what_is_new(database, conn):
    inbox = Inbox("a", mode="high_water")
    lost, first, second = (message(position=position(n), time=t) for n, t in [(9, 1), (5, 3), (6, 2)])
    with database.connect(autocommit=False) as rival, ThreadPoolExecutor(1) as pool:
        assert inbox.accept_many(conn, [lost, first]) == [True, True]
        racing = pool.submit(inbox.accept_many, rival, [lost, first, second])
        try:
            wait_until_blocked(database)
        finally:
            conn.commit()
        assert racing.result() == [False, False, True]


def test_replicas_may_create_the_tables_at_once(database):
    with database.connect(autocommit=False) as first, database.connect() as second:
        create_tables(first)
        with ThreadPoolExecutor(1) as pool:
            racing = pool.submit(create_tables, second)
            try:
                wait_until_blocked(database)
            finally:
                first.commit()
            racing.result()
    assert database.value("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'relayd_inbox%'") == 2
