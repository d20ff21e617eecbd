"""The high-water mode on the records of a real relay: no new event is refused, and real repeats are."""

import signal

import pytest

from dev.processes import wait_until
from dev.proxy import KafkaProxy
from relayd.inbox import Inbox, Record, create_tables
from tests.harness.damage import ordered, rewrite
from tests.harness.database import Database
from tests.harness.topics import messages


class Consumer:
    """Reads a topic of one partition from its start each time, so all that it has seen comes again."""

    def __init__(self, conn, kafka, topic):
        self.conn, self.kafka, self.topic = conn, kafka, topic
        self.records = []
        kafka.create_topic(topic, 1)
        create_tables(conn)
        conn.commit()

    def accepted(self):
        """The ids. One inbox takes the records as a batch and another singly, and they must agree."""
        self.records = [Record.of(message) for message in messages(self.kafka, self.topic)]
        verdicts = Inbox("batch", mode="high_water").accept_many(self.conn, self.records)
        assert [Inbox("single", mode="high_water").accept(self.conn, r) for r in self.records] == verdicts
        self.conn.commit()
        return [record.header("id") for record, new in zip(self.records, verdicts, strict=True) if new]

    def positions(self):
        return [record.header("relayd-position") for record in self.records]


@pytest.fixture
def consumer(postgres, kafka, name):
    """Its database is on the shared server, and outlasts whatever befalls the outbox's."""
    ledger = Database(postgres, f"{name}_ledger").create()
    with ledger.connect(autocommit=False) as conn:
        yield Consumer(conn, kafka, Database(postgres, name).topic)
    ledger.drop()


def emit_together(database, *keys):
    with database.connect(autocommit=False) as conn:
        return [database.emit(key, connection=conn) for key in keys]


@pytest.mark.core
def test_a_restored_disk_snapshot_that_brings_back_a_discarded_dead_letter(private_outbox, relayd, consumer):
    database = private_outbox
    relay = relayd(
        database, ordered(routes=[{"when": {"type": "Happened"}, "topic": database.topic}])
    ).start()
    before, bad = database.emit("a"), database.emit("a", type="Unknown")
    database.wait_confirmed()
    relay.stop()
    restore = database.postgres.snapshot()
    relay.start().cli("dead-letters", "discard", bad)
    database.sql("SELECT pg_switch_wal()")
    lost = emit_together(database, "a", "b")
    database.wait_confirmed()
    relay.stop()
    assert consumer.accepted() == [before, *lost]

    restore()
    assert "forked" in relay.refuse_to_start()
    relay.cli("recover", "--yes", "--accept-unknown")
    relay.start().cli("dead-letters", "retry", bad, "--set", "type=Happened")
    new = emit_together(database, "a", "b")  # at positions before the lost ones
    database.wait_confirmed()

    assert consumer.accepted() == [bad, *new]
    assert max(position[26:] for position in consumer.positions()[-2:]) < consumer.positions()[1][26:]


@pytest.mark.parametrize("change", ["restart", "reload"])
def test_routes_that_merge_two_topics_across_a_crash(outbox, kafka, relayd, read, consumer, change):
    def routes(first_topic):
        return ordered(routes=[{"when": {"type": "First"}, "topic": first_topic}, {"topic": outbox.topic}])

    other = kafka.create_topic(f"{outbox.topic}.other")
    dying = relayd(outbox, routes(other)).start()
    outbox.emit("a", type="First")
    warm = outbox.emit("a")
    outbox.wait_confirmed()
    with outbox.connect() as blocker, blocker.transaction():
        # Nothing is checkpointed past a dead letter that cannot be stored.
        blocker.execute("LOCK relayd.dead_letters IN SHARE MODE")
        with outbox.connect(autocommit=False) as conn:
            outbox.emit(None, connection=conn)
            first, second = outbox.emit("a", type="First", connection=conn), outbox.emit("a", connection=conn)
        read(outbox.topic, 2)
        if change == "reload":
            dying.configure(routes(outbox.topic))
            dying.send(signal.SIGHUP)
            dying.wait_log("routes reloaded")
        dying.kill()
    assert consumer.accepted() == [warm, second]

    relayd(outbox, routes(outbox.topic)).start()
    outbox.wait_confirmed()

    assert consumer.accepted()[0] == first
    assert consumer.accepted() == []


def test_a_failover(private_outbox, kafka, relayd, read, own, consumer):
    database, primary = private_outbox, private_outbox.postgres
    if primary.version < 17:
        pytest.skip("slots survive a failover from Postgres 17")
    proxy = own(KafkaProxy(kafka))
    relay = relayd(database, kafka=proxy).start()
    standby = own(primary.standby())
    standby.wait_until_synced(database.slot, primary)
    old = [database.emit()]
    database.wait_confirmed()
    proxy.withhold_replies()
    old.append(database.emit())
    read(database.topic, 2)
    relay.kill()
    assert consumer.accepted() == old

    primary.crash()
    standby.promote()
    database.postgres = standby
    new = [database.emit()]
    relayd(database).start()
    database.wait_confirmed()

    assert consumer.accepted() == new
    assert [record.header("id") for record in consumer.records].count(old[1]) == 2


def test_a_backfill_a_replay_and_a_repair(outbox, kafka, relayd, read, consumer):
    existing = [outbox.emit(), outbox.emit()]
    relay = relayd(outbox, ordered(existing_rows="publish")).start()
    began = outbox.value("SELECT now()")
    missed, seen = outbox.emit(), outbox.emit()
    ended = outbox.value("SELECT now()")
    outbox.wait_confirmed()
    relay.stop()
    rewrite(kafka, outbox.topic, [record for record in read(outbox.topic, 4) if record.id != missed])

    assert consumer.accepted() == [*existing, seen]
    assert [record.committed_at for record in consumer.records[:2]] == [None, None]
    assert began < consumer.records[2].committed_at < ended

    relay.start().cli("verify", "--repair", "--yes")
    relay.cli("replay", seen, "--yes")
    new = outbox.emit()
    outbox.wait_confirmed()

    # Only the streamed copy of `seen` is refused: the others have no position.
    assert consumer.accepted() == [*existing, missed, seen, seen, new]
    assert [record.replayed for record in consumer.records] == [False] * 3 + [True] * 3 + [False]
    by_id = Inbox("ids").accept_many(consumer.conn, consumer.records)
    assert by_id == [True, True, True, True, False, False, True]


def test_a_recovery_from_a_lost_slot(outbox, relayd, consumer):
    relay = relayd(outbox, ordered()).start()
    old = outbox.emit()
    outbox.wait_confirmed()
    relay.stop()
    assert consumer.accepted() == [old]
    outbox.drop_slots()
    missed = outbox.emit()

    relay.cli("recover", "--yes")
    relay.start()
    new = outbox.emit()
    outbox.wait_confirmed()

    assert consumer.accepted() == [missed, new]
    assert [record.replayed for record in consumer.records] == [False, True, False]


def test_released_dead_letters(outbox, relayd, consumer):
    def routes(*types):
        return {"outboxes": {"default": {"routes": [{"when": {"type": list(types)}, "topic": outbox.topic}]}}}

    relay = relayd(outbox, routes("Happened")).start()
    first, bad, held = outbox.emit("a"), outbox.emit("a", type="Unknown"), outbox.emit("a")
    stray, other = outbox.emit("typo", type="Unknown"), outbox.emit("b")
    outbox.wait_confirmed()
    assert consumer.accepted() == [first, other]

    # It moves to a key whose mark has passed it, so it must come without a position.
    relay.cli("dead-letters", "retry", stray, "--set", "aggregateid=b", "--set", "type=Happened", "--yes")
    relay.stop()
    relay.configure(routes("Happened", "Unknown"))
    relay.start().cli("dead-letters", "retry", "--all", "--yes")
    wait_until(lambda: not outbox.sql("TABLE relayd.dead_letters"), "the letters to be sent")

    assert consumer.accepted() == [stray, bad, held]
    assert consumer.accepted() == [stray]
    times = {record.header("id"): record.committed_at for record in consumer.records}
    assert times[first] < times[bad] < times[held] < times[other]
