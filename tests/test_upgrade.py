"""What release 0.1.0 stored is carried on by today's code, across a rolling restart."""

import compileall
import json
import subprocess
import sys
from pathlib import Path

import pytest

from dev.processes import wait_until
from dev.programs import run
from dev.proxy import KafkaProxy
from relayd.inbox import Inbox, Record
from tests.faults.tripwires import freeze_at_events
from tests.harness.damage import numbered_events, ordered, report, values
from tests.harness.topics import messages

RELEASE = "696e063"
ROOT = Path(__file__).parents[1]

CONSUME = """
import sys, psycopg
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from relayd.inbox import Inbox, create_tables

dsn, brokers, topic, count = sys.argv[1:]
consumer = Consumer({"bootstrap.servers": brokers, "group.id": "unused", "enable.auto.commit": False})
consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
records = consumer.consume(int(count), 60)
with psycopg.connect(dsn) as conn:
    create_tables(conn)
    assert all(all(Inbox(mode, mode=mode).accept_many(conn, records)) for mode in ("ids", "high_water"))
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Returns a function that makes a program of some Python, which imports the released `relayd`."""
    folder = tmp_path_factory.mktemp("released")
    run(["git", "-C", ROOT, "archive", "--output", folder / "source.tar", RELEASE, "relayd"])
    run(["tar", "-xf", folder / "source.tar", "-C", folder])
    compileall.compile_dir(folder, quiet=1)

    def program(name, code):
        path = folder / f"run-{name}"  # Python looks in a script's own folder first
        path.write_text(f"#!{sys.executable}\n{code}")
        path.chmod(0o755)
        return path

    return program


@pytest.fixture
def old_relayd(released):
    return released("relayd", "from relayd.cli.main import main\nmain()\n")


def schema_format(database):
    return database.value("SELECT version FROM relayd.format")


@pytest.mark.core
def test_a_rolling_restart_loses_and_repeats_nothing(
    private_outbox, kafka, relayd, released, old_relayd, read, delivery
):
    database = private_outbox
    kafka.create_topic(database.topic, 1)
    config = ordered(routes=[{"when": {"type": "Happened"}, "topic": database.topic}])
    old = relayd(database, config, program=old_relayd).start()
    database.emit_many(20)
    held = [database.emit("held", "0", type="Unknown"), database.emit("held", "0")]
    database.wait_confirmed()
    run([released("consumer", CONSUME), database.dsn, kafka.bootstrap_servers, database.topic, "20"])

    new = relayd(database, config).spawn().wait_ready()
    for command in ("status", "check", "verify", "dead-letters list"):
        new.cli(*command.split())
    assert (schema_format(database), old.active) == (1, True)
    with numbered_events(database, first=21) as written:
        old.wait_for(lambda: len(written) > 50, "events flowed")
        old.stop()
        new.wait_active()
        new.wait_for(lambda: new.metric("relayd_events_published_total") > 50, "events flowed")
    new.cli("dead-letters", "retry", held[0], "--set", "type=Happened")
    database.wait_confirmed()

    assert schema_format(database) == 2
    records = read(database.topic, written[-1] + 2)
    assert values(records) == [*map(str, range(1, written[-1] + 1)), "0", "0"]
    assert [record.id for record in records[-2:]] == held
    assert len({record.headers["relayd-position"][:16] for record in records}) == 1
    with database.connect(autocommit=False) as conn:
        arrived = [Record.of(message) for message in messages(kafka, database.topic)]
        for mode in ("ids", "high_water"):
            assert Inbox(mode, mode=mode).accept_many(conn, arrived) == [False] * 20 + [True] * (
                len(arrived) - 20
            )
    assert new.metric("relayd_errors_total") == 0
    assert "schema_version" in old.refuse_to_start()


def test_a_backlog_and_a_pending_replay_are_carried_on(
    outbox, kafka, relayd, old_relayd, own, read, delivery
):
    kafka.create_topic(outbox.topic, 1)
    proxy = own(KafkaProxy(kafka))
    old = relayd(outbox, ordered(), kafka=proxy, program=old_relayd).start()
    outbox.emit_many(3, keys=1)
    outbox.wait_confirmed()
    frozen = freeze_at_events(proxy, outbox.topic)
    asking = relayd(outbox, ordered(), program=old_relayd)
    command = [old_relayd, "replay", "--all", "--yes", "-c", asking.config_path]
    with subprocess.Popen(command, env=asking.env) as replay:
        wait_until(frozen.tripped.is_set, "the replay to begin")
        replay.kill()
    old.kill()
    proxy.refuse()
    for number in (4, 5):
        outbox.emit("key-0", str(number))

    new = relayd(outbox, ordered()).start()
    outbox.wait_confirmed()

    assert values(read(outbox.topic, 8)) == list("12312345")
    assert outbox.value("SELECT outcome FROM relayd.resends") == "sent"
    assert report(new, "verify")["counts"] == {"delivered": 5}


def test_partitions_keep_their_trust_or_lack_of_it(database, relayd, old_relayd):
    database.sql(
        """CREATE TABLE outbox (id uuid, aggregatetype text, aggregateid text, type text, payload text, day int)
               PARTITION BY LIST (day);
           CREATE TABLE vouched (LIKE outbox); CREATE TABLE unknown (LIKE outbox)"""
    )
    old = relayd(database, program=old_relayd).start()
    for day, table in enumerate(["vouched", "unknown"]):
        database.emit(table=table, day=day)
        database.sql(f"ALTER TABLE outbox ATTACH PARTITION {table} FOR VALUES IN ({day})")
    old.cli("setup", "--trust-partition", "vouched")
    old.stop()

    new = relayd(database)
    assert "public.unknown may hold rows" in new.refuse_to_start()
    assert "vouched" not in new.log
    new.cli("setup", "--trust-partition", "unknown")
    new.start()


def test_a_role_that_could_not_migrate_fails_before_it_stands_by(outbox, name, relayd, old_relayd):
    old = relayd(outbox, program=old_relayd).start()
    outbox.sql(
        f"""CREATE ROLE {name} LOGIN REPLICATION; GRANT USAGE ON SCHEMA relayd TO {name};
            GRANT ALL ON ALL TABLES IN SCHEMA relayd TO {name}"""
    )
    new = relayd(outbox, {"postgres": {"dsn": outbox.postgres.dsn(name, name)}})
    refusal = json.loads(new.refuse_to_start().splitlines()[-1])["detail"]
    outbox.sql(refusal.partition("\n")[2])

    new.spawn().wait_ready()
    old.stop()
    new.wait_active()
    assert schema_format(outbox) == 2


def test_teardown_removes_the_released_format(outbox, relayd, old_relayd):
    relayd(outbox, program=old_relayd).start().stop()
    relayd(outbox).cli("teardown", "--yes")
    assert outbox.value("SELECT to_regnamespace('relayd')") is None
