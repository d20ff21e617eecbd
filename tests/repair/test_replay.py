"""`relayd replay` sends what was chosen, and never leaves an older event as a key's last word."""

import subprocess
from contextlib import contextmanager

import pytest
from confluent_kafka import Producer

from dev.programs import default_postgres_major
from dev.proxy import Proxy
from tests.harness.damage import add_partitions, create_topic, key_that_goes, ordered, report, values
from tests.harness.topics import set_limit


@contextmanager
def deciding_to_replay(relay, *, expect=0):
    """The block runs while the command, which has matched one row, waits for its answer."""
    command = [relay.program, "replay", "--key", "key", "-c", relay.config_path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=relay.env, text=True, **pipes) as replay:
        question = "1 row matches. Send 1 record to"
        assert replay.stderr.read(len(question)) == question
        yield
        said = replay.communicate("y\n", timeout=90)
    assert replay.returncode == expect, said


def test_a_replay_runs_through_to_the_newest_event_in_commit_order(outbox, kafka, relayd, read, delivery):
    create_topic(kafka, outbox.topic)
    relay = relayd(outbox, ordered()).start()
    outbox.emit(payload="1")
    chosen = outbox.emit(payload="2")
    outbox.emit("other", "untouched")
    with outbox.connect(autocommit=False) as slow:
        outbox.emit(payload="4", connection=slow)
        outbox.emit(payload="3")
    outbox.emit(payload="x" * 2_000_000)  # a dead letter, which holds the key and stays
    outbox.wait_confirmed()

    assert report(relay, "replay", chosen)["sent"] == 3
    replayed = read(outbox.topic)[5:]
    assert values(replayed) == ["2", "3", "4"]
    assert all(
        r.headers["relayd-replay"] == b"replay" and "relayd-position" not in r.headers for r in replayed
    )
    assert outbox.value("SELECT count(*) FROM relayd.dead_letters") == 1


def test_events_that_arrive_while_the_operator_decides_still_come_last(outbox, relayd, read):
    relay = relayd(outbox, ordered()).start()
    outbox.emit(payload="1")
    outbox.wait_confirmed()
    with deciding_to_replay(relay):
        outbox.sql("DELETE FROM outbox WHERE id = %s", [outbox.emit(payload="2")])
        outbox.emit("other", "once")
        outbox.wait_confirmed()
    outbox.emit(payload="3")
    outbox.wait_confirmed()
    assert [values(read(outbox.topic), key) for key in ("key", "other")] == [
        ["1", "2", "1", "2", "3"],
        ["once"],
    ]


def test_choosing_rows_and_another_topic(database, relayd, read):
    relay = relayd(database)
    relay.cli("setup", "--create-table")  # so order_by has a default
    relay.start()
    first = database.emit(payload="1", created_at="2020-01-01 12:00Z")
    database.emit(payload="2", created_at="2020-01-02 12:00Z", type="it's 100%")
    database.sql("DELETE FROM outbox WHERE id = %s", [database.emit(payload="3")])
    database.wait_confirmed()
    relay.stop()
    elsewhere = f"{database.topic}.copy"

    assert "no longer in the table" in relay.cli("replay", first, expect=1).stdout
    assert "unknown" in relay.cli("replay", first, "unknown", "--to-topic", elsewhere, expect=1).stderr
    assert "own topic" in relay.cli("replay", first, "--to-topic", database.topic, expect=2).stderr
    assert "--all" in relay.cli("replay", expect=2).stderr
    assert "nope" in relay.cli("replay", "--where", "nope = 1", expect=2).stderr
    assert (
        report(relay, "replay", "--column", "type=it's 100%", "--to-topic", elsewhere, "--dry-run")["rows"]
        == 1
    )
    relay.cli(
        "replay", "--since", "2020-01-01", "--until", "2020-01-02T13:00+02:00", "--to-topic", elsewhere, "-y"
    )

    assert values(read(elsewhere)) == ["1"]
    assert values(read(database.topic)) == ["1", "2", "3"]


def test_rows_of_a_partitioned_table_without_ids(database, relayd, read):
    database.sql(
        """CREATE TABLE outbox (seq serial, aggregateid text, payload bytea) PARTITION BY HASH (seq);
           CREATE TABLE even PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE odd PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""
    )
    relay = relayd(database, ordered(id=None, routes=[{"topic": database.topic}])).start()
    payloads = ["a", "b", "a", None, "c"]
    for payload in payloads:
        database.sql("INSERT INTO outbox VALUES (DEFAULT, 'key', %s)", [payload and payload.encode()])
    database.wait_confirmed()
    relay.cli("replay", "--all", "--yes")
    assert values(read(database.topic)) == payloads * 2
    assert report(relay, "verify")["counts"] == {"delivered": 5}


def test_a_replay_that_a_topic_would_cut_short_sends_nothing(outbox, kafka, relayd, read):
    small = f"{outbox.topic}.small"
    create_topic(kafka, small, max_message_bytes=2000)
    relay = relayd(outbox, ordered()).start()
    outbox.emit(payload="fits")
    outbox.emit(payload="x" * 3000)
    outbox.wait_confirmed()
    assert "Nothing was sent" in relay.cli("replay", "--all", "--to-topic", small, "--yes", expect=1).stderr
    outbox.emit(payload="the stream goes on")
    outbox.wait_confirmed()
    assert (read(small), len(read(outbox.topic))) == ([], 3)


def test_a_refusal_half_way_halts_the_relay_until_it_is_mended(outbox, kafka, relayd, read):
    create_topic(kafka, outbox.topic)
    relay, large = relayd(outbox, ordered()).start(), "x" * 3000
    outbox.emit(payload="1")
    outbox.wait_confirmed()
    with deciding_to_replay(relay, expect=1):
        outbox.emit(payload=large)
        outbox.wait_confirmed()
        relay.stop()
        set_limit(kafka, outbox.topic, 2000)
    outbox.emit(payload="newer")
    newer = outbox.wal_position()

    assert relay.spawn().wait_halted() == ["resend_refused"]
    assert values(read(outbox.topic)) == ["1", large, "1"]
    assert outbox.confirmed() < newer
    set_limit(kafka, outbox.topic, 10_000)
    outbox.wait_confirmed()
    assert values(read(outbox.topic)) == ["1", large, "1", large, "newer"]
    relay.wait_for(lambda: not relay.halted(), "it resumed", timeout=30)


@pytest.mark.skipif(default_postgres_major() < 17, reason="slots survive a failover from Postgres 17")
def test_a_request_number_that_comes_again_after_a_failover_is_a_new_request(
    private_outbox, own, relayd, read
):
    database, primary = private_outbox, private_outbox.postgres
    standby = own(primary.standby(hold_back_slots=False))
    proxy = own(Proxy(primary.port, standby.port))
    config = ordered() | {"delivery": "exactly_once", "postgres": {"dsn": database.dsn_through(proxy)}}
    relay = relayd(database, config).start()
    database.emit("first")
    database.emit("second")
    database.wait_confirmed()
    standby.wait_until_synced(database.slot, primary)
    position = database.wal_position()
    caught_up = "SELECT pg_last_wal_replay_lsn() - '0/0' >= %s"
    relay.wait_for(lambda: standby.sql(caught_up, [position]) == [(True,)], "the standby had the events")
    standby.stop()
    relay.stop()  # so that the first request's progress is still in Kafka's cursor when the second is made
    lost = report(relay, "replay", "--key", "first", "--yes")["request"]
    primary.crash()
    standby.start().promote()

    assert report(relay, "replay", "--key", "second", "--yes")["request"] == lost
    assert [len(values(read(database.topic), key)) for key in ("first", "second")] == [2, 2]


def test_a_key_that_moved_is_replayed_in_commit_order(outbox, kafka, relayd, read):
    create_topic(kafka, outbox.topic)
    key = key_that_goes(of_2=1)
    relay = relayd(outbox, ordered()).start()
    with outbox.connect(autocommit=False) as slow:
        outbox.emit(key, "2", connection=slow)
        outbox.emit(key, "1")
    outbox.wait_confirmed()
    relay.stop()
    add_partitions(kafka, outbox.topic, 2)
    relay.cli("repartition", outbox.topic, "--yes")

    relay.cli("replay", "--key", key, "--yes")
    assert values(record for record in read(outbox.topic) if record.partition == 1) == ["1", "2"]


def test_a_key_that_moved_away_and_back_has_its_newest_event_found(outbox, kafka, relayd):
    create_topic(kafka, outbox.topic)
    key = key_that_goes(of_2=1, of_3=0)
    relay = relayd(outbox, ordered())
    for partitions in (2, 3):
        relay.start()
        newest = outbox.emit(key)
        outbox.wait_confirmed()
        relay.stop()
        add_partitions(kafka, outbox.topic, partitions)
        relay.cli("repartition", outbox.topic, "--yes")
    outbox.sql("DELETE FROM outbox WHERE id = %s", [newest])
    assert "no longer in the table" in relay.cli("replay", "--key", key, "--yes", expect=1).stdout


def test_a_replay_does_not_read_partitions_that_its_key_cannot_be_on(outbox, kafka, relayd):
    create_topic(kafka, outbox.topic, 3)
    key = key_that_goes(of_3=2)
    relay = relayd(outbox, ordered()).start()
    outbox.emit(key)
    outbox.wait_confirmed()
    # Whoever reads these to their end must wait for the transaction.
    other = Producer(
        {
            "bootstrap.servers": kafka.bootstrap_servers,
            "transactional.id": outbox.name,
            "transaction.timeout.ms": 300_000,
        }
    )
    other.init_transactions(60)
    other.begin_transaction()
    for partition in (0, 1):
        other.produce(outbox.topic, b"open", partition=partition)
    assert other.flush(60) == 0
    assert report(relay, "replay", "--key", key, "--dry-run")["planned"] == {outbox.topic: 1}
    other.abort_transaction(60)
