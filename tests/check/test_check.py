"""`relayd check` finds what is wrong, and its fixes work."""

import json
import re

import pytest
from confluent_kafka.admin import NewPartitions, NewTopic

from dev.kafka import Kafka
from dev.postgres import Postgres
from dev.processes import wait_until
from dev.proxy import KafkaProxy
from relayd.check import server
from relayd.check.command import examine
from relayd.check.findings import Findings
from relayd.settings.loading import load_settings
from tests.harness.database import Database


def check(relay, expect):
    """The warnings and errors, by name."""
    report = json.loads(relay.cli("check", "--json", expect=expect).stdout)
    assert report["ok"] == (expect == 0)
    return {finding["check"]: finding for finding in report["findings"] if finding["level"] != "ok"}


def to(*topics, **outbox):
    return {"outboxes": {"default": {"routes": [{"topic": list(topics)}], **outbox}}}


@pytest.mark.core
def test_it_changes_nothing_before_set_up_or_beside_a_relay(outbox, kafka, relayd, read, delivery):
    relay = relayd(outbox, to(outbox.topic))
    assert "Errors: 0." in relay.cli("check").stdout
    assert outbox.slot_state() is None
    assert outbox.value("SELECT to_regnamespace('relayd') IS NULL AND NOT EXISTS (TABLE pg_publication)")
    assert not [topic for topic in kafka.topics() if outbox.name in topic]

    relay.start()
    outbox.emit_many(30)
    outbox.wait_confirmed()
    assert check(relay, 0).keys() == {"wal_cap", "replication"}
    outbox.emit()
    assert len(read(outbox.topic, 31)) == 31
    assert relay.metric("relayd_errors_total") == 0


@pytest.mark.core
def test_its_sql_takes_a_bare_role_to_a_running_relay(database, relayd, name, read):
    database.sql(f"CREATE ROLE {name} LOGIN; CREATE SCHEMA app")
    database.create_outbox("app.outbox")
    database.sql("ALTER TABLE app.outbox ADD created_at timestamptz")
    dsn = database.postgres.dsn(name, name)
    relay = relayd(
        database, {"postgres": {"dsn": dsn}} | to(database.topic, table="app.outbox", retention="1d")
    )

    for _ in range(2):  # the table cannot be examined until its schema can
        for finding in json.loads(relay.cli("check", "--json", expect=1).stdout)["findings"]:
            if finding["level"] == "error":
                database.sql(finding["fix"] or finding["message"].split("`")[1])

    check(relay, 0)
    relay.start()
    event = database.emit(table="app.outbox")
    assert [record.id for record in read(database.topic, 1)] == [event]


def test_it_reports_everything_at_once_and_agrees_with_run(outbox, kafka, own, relayd):
    outbox.emit()
    outbox.sql("ALTER TABLE outbox SET UNLOGGED")
    assert "unlogged" in relayd(outbox).refuse_to_start()
    proxy = own(KafkaProxy(kafka))
    proxy.refuse()

    found = check(relayd(outbox, to(outbox.topic, key="aggregate_id"), kafka=proxy), 2)

    errors = {name for name, finding in found.items() if finding["level"] == "error"}
    assert errors == {"config", "table_unusable", "existing_rows", "connection"}
    assert "aggregateid" in found["config"]["message"]


def test_a_bad_file_and_a_lost_slot(outbox, relayd):
    assert "delivery" in check(relayd(outbox, {"delivery": "twice"}), 2)["config"]["message"]
    relay = relayd(outbox)
    relay.cli("setup")
    outbox.drop_slots()
    assert "relayd recover" in check(relay, 1)["slot_lost"]["message"]


def test_a_slot_that_was_moved_and_a_database_that_was_restored(outbox, relayd):
    relay = relayd(outbox, {"delivery": "exactly_once"} | to(outbox.topic)).start()
    relay.stop()
    wait_until(lambda: not outbox.slot_state().active, "Postgres to notice")
    check(relay, 0)
    outbox.emit()
    outbox.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [outbox.slot])
    assert "slot_moved" in check(relay, 1)
    outbox.sql("UPDATE relayd.slots SET system_id = '1'")
    assert "different_cluster" in check(relay, 1)


def test_a_long_transaction_is_named(outbox, relayd, monkeypatch):
    monkeypatch.setattr(server, "LONG_TRANSACTION", 0)
    monkeypatch.setattr(server, "MOST_TRANSACTIONS", 1000)
    with outbox.connect(autocommit=False) as writer:
        outbox.emit(connection=writer)
        fixes = [
            finding.fix for finding in examine(load_settings(relayd(outbox, to(outbox.topic)).config_path))
        ]
        assert f"SELECT pg_terminate_backend({writer.info.backend_pid});" in fixes


def test_server_settings(own, name, relayd):
    settings = {"wal_level": "replica", "max_replication_slots": 2}
    database = Database(own(Postgres(settings=settings)), name).create()
    database.create_outbox()
    database.sql("SELECT pg_create_physical_replication_slot('standby')")
    database.postgres.configure(synchronous_standby_names="*", synchronous_commit="local")

    found = check(relayd(database), 1)

    assert {"wal_level", "synchronous_standby", "slots", "wal_cap", "failover"} <= found.keys()
    assert "max_replication_slots" in found["slots"]["fix"]
    if database.postgres.version >= 17:
        database.postgres.configure(synchronized_standby_slots="standby")
        assert "synchronized_standby_slots = ''" in check(relayd(database), 1)["standby_awaited"]["fix"]


def test_topics(outbox, strict_kafka, relayd, name):
    missing, small, compacted = (f"{name}.{topic}" for topic in ("missing", "small", "compacted"))
    strict_kafka.create_topic(
        small, config={"max.message.bytes": "2000", "unclean.leader.election.enable": "true"}
    )
    strict_kafka.create_topic(compacted, config={"cleanup.policy": "compact"})
    outbox.emit(payload="x" * 5000)
    outbox.emit(key=None)
    relay = relayd(outbox, to(missing, small, compacted, existing_rows="skip"), kafka=strict_kafka)

    found = check(relay, 1)

    assert f"--create --topic {missing}" in found["missing_topic"]["fix"]
    assert f"--topic {small} --add-config max.message.bytes" in found["size_limit"]["fix"]
    assert small in found["unclean_election"]["fix"]
    assert compacted in found["compacted_topic"]["message"]
    assert "1 of 2 rows" in found["routes"]["message"]

    relay.configure({"kafka": {"create_topics": {"partitions": 1, "replication": 3}}})
    assert "could not create" in check(relay, 1)["missing_topic"]["message"]
    assert missing not in strict_kafka.topics()


def test_replicas_and_the_in_sync_minimum(outbox, own, relayd):
    cluster = own(Kafka(3))
    shapes = {"sound": (3, 2), "pair": (2, 1), "lax": (3, 1), "strict": (3, 4), "whole": (3, 3)}
    admin = cluster.admin()
    topics = [NewTopic(name, 1, n, config={"min.insync.replicas": str(m)}) for name, (n, m) in shapes.items()]
    for answer in admin.create_topics(topics).values():
        answer.result()
    relay = relayd(outbox, to(*shapes), kafka=cluster)

    def in_sync(topic):
        return {
            len(known.partitions[0].isrs) if (known := cluster.topics().get(topic)) else 0 for _ in range(3)
        }

    def findings(expect):
        found = json.loads(relay.cli("check", "--json", expect=expect).stdout)["findings"]
        return [
            (finding["level"], finding["check"], re.findall(rf"\b({'|'.join(shapes)})\b", finding["message"]))
            for finding in found
            if finding["check"] in ("replication", "in_sync") and finding["level"] != "ok"
        ]

    wait_until(lambda: all(in_sync(name) == {n} for name, (n, _) in shapes.items()), "the replicas")
    assert sorted(findings(0)) == [
        ("warning", "in_sync", ["lax"]),
        ("warning", "in_sync", ["strict"]),
        ("warning", "replication", ["pair"]),
    ]
    cluster.brokers[2].stop()
    wait_until(lambda: in_sync("whole") == {2}, "the broker to leave")
    assert [sorted(names) for level, _, names in findings(1) if level == "error"] == [["strict", "whole"]]


def test_added_partitions_are_noticed(outbox, kafka, relayd):
    relay = relayd(outbox, to(outbox.topic)).start()
    outbox.emit_many(100, keys=100)
    outbox.wait_confirmed()
    relay.stop()
    admin = kafka.admin()
    admin.create_partitions([NewPartitions(outbox.topic, 7)])[outbox.topic].result()
    wait_until(lambda: len(kafka.topics()[outbox.topic].partitions) == 7, "the broker to know")
    found = check(relay, 0)
    assert found["unused_partitions"]["fix"] == f"relayd repartition {outbox.topic} --wait-for GROUP"
    assert "keys_moved" not in found

    relay.cli("repartition", outbox.topic, "--yes")
    found = check(relay, 0)
    assert outbox.topic in found["keys_moved"]["message"]
    assert "unused_partitions" not in found


@pytest.mark.parametrize(
    ("major", "minor", "levels"),
    [
        (13, 22, ["error"]),
        (14, 18, ["warning"]),
        (14, 19, []),
        (17, 5, ["warning"]),
        (17, 6, []),
        (18, 0, []),
    ],
)
def test_versions_with_known_faults(major, minor, levels):
    server.judge_version(major, minor, findings := Findings("postgres"))
    assert [finding.level for finding in findings] == levels
