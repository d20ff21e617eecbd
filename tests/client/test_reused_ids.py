"""The default mode when a restored sequence hands out its numbers again."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from uuid import uuid4

import pytest

from relayd.inbox import Inbox, InvalidRecord, Record, create_tables
from tests.client.support import IN_2100, REUSED_ID, message, position, wait_until_blocked

INBOX = Inbox("a")


@pytest.fixture
def conn(conn):
    create_tables(conn)
    conn.commit()
    return conn


def record(id, value=b"{}", time=None, *, generation=1, **options):
    """Streamed if it has a commit time, and otherwise a repair."""
    if time is None:
        return message(id, value=value, **{"relayd-replay": "repair"}, **options)
    return message(id, value=value, position=position(1, generation=generation), time=time, **options)


def test_a_new_event_with_an_old_id_is_accepted_and_its_repeats_are_not(connect):
    client = connect()
    with client.transaction():
        client.call(INBOX, "create_tables")
        for id, history in enumerate(REUSED_ID):
            records = [
                record(str(id), value, time, generation=n) for n, (value, time, _) in enumerate(history)
            ]
            expected = [is_new for *_, is_new in history]
            assert [client.call(INBOX, "accept", each) for each in records] == expected
            assert client.call(Inbox("batches"), "accept_many", records) == expected
            assert not any(client.call(INBOX, "accept_many", records))


def test_a_repair_is_compared_by_key_value_and_the_events_own_headers(conn):
    id = "order 7=1"
    assert INBOX.accept(conn, record(id, time=1, type="Paid", traceparent="a"))
    assert not INBOX.accept(conn, record(id, type="Paid", **{"__debezium.context.taskId": "0"}))
    others = [record(id, type="Cancelled"), record(id, type="Paid", key=b"other")]
    others += [record(id, value, type="Paid") for value in (b"[]", b"", None, b"None")]
    assert INBOX.accept_many(conn, others * 2) == [True] * 6 + [False] * 6
    parsed = [replace(Record.of(record("8")), value={"cents": cents}) for cents in (1, 2, 1)]
    assert INBOX.accept_many(conn, parsed) == [True, True, False]
    with pytest.raises(InvalidRecord, match="relayd-commit-time"):
        INBOX.accept(conn, record("9", time="soon"))


@pytest.mark.parametrize(
    "id", [str(uuid4()), uuid4().hex.upper(), f'"{uuid4()}"'], ids=["usual", "hex", "json"]
)
def test_a_uuid_is_judged_by_itself(conn, id):
    copies = [record(id, b"a", 1), record(id, b"b", IN_2100), record(id, b"c")]
    assert INBOX.accept_many(conn, copies) == [True, False, False]
    assert conn.execute("SELECT event FROM relayd_inbox_receipts").fetchall() == [(id,)]


def test_a_receipt_of_release_0_1_0_refuses_what_was_committed_before_it(conn):
    received = time.time_ns() // 1000 - 60_000_000
    conn.execute(
        """INSERT INTO relayd_inbox_receipts
        VALUES (left(encode(sha256(%s), 'hex'), 32)::uuid, to_timestamp(%s / 1e6), 'a', 'orders', '7')""",
        [b"\0".join([b"a", b"orders", b"7"]), received],
    )
    repeats = [record("7", time=received - 5000), record("7", time=received + 900_000), record("7")]
    assert not any(INBOX.accept_many(conn, repeats))
    new = record("7", b"after the restore", received + 1_100_000)
    assert INBOX.accept(conn, new)
    assert not any(INBOX.accept_many(conn, [*repeats, new]))
    assert INBOX.accept(conn, record("7", b"after another restore", received + 2_000_000))
    assert conn.execute("SELECT received_at = now() FROM relayd_inbox_receipts").fetchall() == [(True,)]


@pytest.mark.core
def test_of_two_racing_consumers_one_commits_the_event_that_reuses_an_id(database, conn):
    assert INBOX.accept(conn, record("7", b"lost", 1))
    conn.commit()
    with database.connect(autocommit=False) as rival, ThreadPoolExecutor(1) as pool:
        assert not INBOX.accept(conn, record("7", b"lost", 1))  # This only locks the receipt.
        racing = pool.submit(INBOX.accept_many, rival, [record("7", b"new"), record("7", b"newer", 3)])
        try:
            wait_until_blocked(database)
            assert INBOX.accept(conn, record("7", b"new", 2))
        finally:
            conn.commit()
        assert racing.result() == [False, True]
