"""What operators do by mistake, under load and with pruning on.

The rule: every committed event is in Kafka, or the relays are halted and its row still exists. Each accident
checks that, and then does what the halt's message says.
"""

from dev.kafka import Kafka
from tests.faults.workload import GOOD
from tests.harness.damage import add_partitions
from tests.harness.topics import messages

PRUNING = {"outboxes": {"default": {"retention": "1s", "order_by": "seq"}}}

# Pruning removes the rows, so the checker takes what was committed from a table of copies.
TABLES = """
CREATE TABLE outbox (
    id uuid NOT NULL DEFAULT gen_random_uuid(), aggregatetype text, aggregateid text, type text, payload text,
    seq bigserial, shard int NOT NULL DEFAULT 0, created_at timestamptz NOT NULL DEFAULT now()
) PARTITION BY LIST (shard);
CREATE TABLE shard_0 PARTITION OF outbox FOR VALUES IN (0);
CREATE TABLE committed (LIKE outbox);
CREATE FUNCTION keep_copy() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO committed SELECT NEW.*; RETURN NULL; END';
CREATE TRIGGER keep_copy AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION keep_copy()
"""


def _ids(rig, table):
    return {row[0].encode() for row in rig.database.sql(f"SELECT id::text FROM {table}")}


def _in_kafka(kafka, topic):
    return (
        {dict(message.headers())["id"] for message in messages(kafka, topic)}
        if topic in kafka.topics()
        else set()
    )


def _expect_halt(rig, reason, elsewhere=frozenset()):
    """`elsewhere` has the ids of events that went to a cluster which is gone."""
    rig.expected_halts.add(reason)
    rig.wait_for(lambda: all(relay.halted() == [reason] for relay in rig.relays), f"a halt for {reason}")
    committed, kept = _ids(rig, "committed"), _ids(rig, "outbox")
    unsent = committed - _in_kafka(rig.kafka, rig.database.topic) - elsewhere
    assert unsent, "the accident hid no event, so it shows nothing"
    assert unsent <= kept, f"{len(unsent - kept)} events are neither in Kafka nor in the table"


def _recover(rig, *flags):
    rig.expected_halts.add("gap")  # while it runs
    rig.relays[0].cli("recover", "--yes", *flags)
    rig.catch_up()


def _while_disconnected(rig, accident):
    rig.postgres_proxy.refuse()
    written = rig.workload.total
    rig.wait_for(lambda: rig.workload.total > written + 20, "more events")
    accident()
    rig.postgres_proxy.heal()


def advance_slot(rig):
    _while_disconnected(rig, rig.database.advance_slot)
    _expect_halt(rig, "slot_moved")
    _recover(rig)


def recreate_slot(rig):
    _while_disconnected(rig, rig.database.recreate_slot)
    _expect_halt(rig, "slot_moved")
    _recover(rig)


def grow_topic(rig):
    topic = rig.database.topic
    add_partitions(rig.kafka, topic, len(rig.kafka.topics()[topic].partitions) + 2)
    rig.wait_for(lambda: rig.active().metric("relayd_unused_partitions"), "the unused partitions to show")
    relay = rig.active()
    relay.kill()
    relay.spawn()
    rig.wait_all_ready()


def attach_filled_partition(rig):
    shard = rig.database.value("SELECT count(*) FROM pg_inherits WHERE inhparent = 'outbox'::regclass")
    rig.database.sql(
        f"""CREATE TABLE shard_{shard} (LIKE outbox INCLUDING DEFAULTS);
            INSERT INTO shard_{shard} (aggregatetype, aggregateid, type, payload, shard, created_at)
            SELECT '{rig.database.name}', 'loaded-{shard}', '{GOOD}', '{{"n": ' || n || ',}}', {shard}, '2001-01-01'
            FROM generate_series(1, 20) n;
            INSERT INTO committed TABLE shard_{shard};
            ALTER TABLE outbox ATTACH PARTITION shard_{shard} FOR VALUES IN ({shard})"""
    )
    _expect_halt(rig, "unstreamed_rows")
    rig.relays[0].cli("verify", "--repair", "--yes")
    rig.relays[0].cli("setup", "--trust-partition", f"shard_{shard}")


# After these two, Kafka and the database disagree about the past for good. So each ends a run, with its own check.


def restore_snapshot(rig):
    restore = rig.postgres.snapshot()
    written = rig.workload.total
    rig.wait_for(lambda: rig.workload.total > written + 200, "more events")
    rig.catch_up()
    restore()
    _expect_halt_once_written(rig, "forked")
    _recover(rig, "--accept-unknown")
    _finish(rig, set())


def replace_kafka(rig):
    """The relays find an empty cluster at the same address."""
    rig.catch_up()
    old, new = rig.kafka, rig.owned.enter_context(Kafka())
    rig.kafka_proxy.refuse()
    rig.kafka_proxy.target_ports, rig.kafka = [broker.port for broker in new.brokers], new
    delivered = _in_kafka(old, rig.database.topic)
    rig.kafka_proxy.heal()
    _expect_halt(rig, "cursor_lost", delivered)
    _recover(rig)
    _finish(rig, delivered)


def _expect_halt_once_written(rig, reason):
    written = rig.workload.total
    rig.wait_for(lambda: rig.workload.total > written + 20, "more events")
    _expect_halt(rig, reason)


def _finish(rig, elsewhere):
    rig.workload.__exit__()
    rig.catch_up()
    committed = _ids(rig, "committed") - elsewhere
    rig.wait_for(lambda: committed <= _in_kafka(rig.kafka, rig.database.topic), "every event to be in Kafka")


REPAIRABLE = [advance_slot, recreate_slot, grow_topic, attach_filled_partition]
FINAL = [restore_snapshot, replace_kafka]
