"""`relayd verify` names real damage, and nothing else; `--repair` leaves each key in order."""

import signal

import pytest

from relayd.repair.external_sort import IN_MEMORY
from tests.faults.workload import Workload
from tests.harness.damage import (
    add_partitions,
    create_topic,
    delete_topic,
    expire,
    key_that_goes,
    numbered_events,
    ordered,
    report,
    rewrite,
    values,
)


@pytest.mark.core
def test_each_kind_of_damage_is_named_and_repaired(outbox, kafka, relayd, read):
    create_topic(kafka, outbox.topic)
    relay = relayd(outbox, ordered()).start()
    keys = ["lost", "changed", "swapped", "twice", "sound"]
    ids = {f"{key} {n}": outbox.emit(key, f"{key} {n}") for n in (1, 2, 3) for key in keys}
    with outbox.connect(autocommit=False) as slow:  # so the order of commits is not that of order_by
        outbox.emit("sound", "sound 5", connection=slow)
        outbox.emit("sound", "sound 4")
    outbox.wait_confirmed()
    relay.stop()
    assert report(relay, "verify")["counts"] == {"delivered": 17}

    sent = {record.value.decode(): record for record in read(outbox.topic)}
    del sent["lost 2"]
    sent["changed 3"] = sent["changed 3"]._replace(value=b"other")
    sent["swapped 2"], sent["swapped 3"] = sent["swapped 3"], sent["swapped 2"]
    rewrite(kafka, outbox.topic, [*sent.values(), sent["twice 3"]])
    damaged = len(read(outbox.topic))

    found = report(relay, "verify", expect=1)
    assert {(finding["verdict"], finding["event_id"]) for finding in found["findings"]} == {
        ("missing", ids["lost 2"]),
        ("altered", ids["changed 3"]),
        ("misordered", ids["swapped 2"]),
        ("repeated", ids["twice 3"]),
    }
    assert report(relay, "verify", "--key", "sound")["counts"] == {"delivered": 5}
    assert ids["lost 2"] in relay.cli("verify", "--repair", "--dry-run", expect=1).stdout
    assert "--yes" in relay.cli("verify", "--repair", expect=2).stderr

    relay.cli("verify", "--repair", "--yes")  # with no relay running
    resent = read(outbox.topic)[damaged:]
    assert [values(resent, key) for key in keys] == [
        ["lost 2", "lost 3"],
        ["changed 3"],
        ["swapped 2", "swapped 3"],
        [],
        [],
    ]
    assert all(r.headers["relayd-replay"] == b"repair" and "relayd-position" not in r.headers for r in resent)
    assert report(relay, "verify")["counts"] == {"delivered": 17, "repeated": 1}


def test_a_deleted_topic_is_repaired_under_load(outbox, kafka, relayd, read, delivery):
    relay = relayd(outbox, ordered()).start()
    outbox.emit_many(2000)
    outbox.wait_confirmed()
    relay.stop()
    delete_topic(kafka, outbox.topic)
    relay.start()
    with numbered_events(outbox, first=2001) as written:
        found = report(relay, "verify", "--repair", "--yes")
    outbox.wait_confirmed()

    assert found["counts"]["missing"] == 2000
    records = read(outbox.topic)
    for key in range(10):
        expected = [n for n in range(1, written[-1] + 1) if n % 10 == key]
        arrived = [int(value) for value in values(records, f"key-{key}")]
        assert arrived[-len(expected) :] == expected
    assert report(relay, "verify")["counts"] == {"delivered": written[-1]}
    relay.wait_for(lambda: not outbox.value("SELECT count(*) FROM relayd.resend_rows"), "the copies went")


def test_a_live_system_shows_no_loss(outbox, relayd):
    relay = relayd(outbox).start()
    with Workload(outbox):
        relay.wait_for(lambda: relay.metric("relayd_events_published_total") > 100, "events flowed")
        assert report(relay, "verify")["counts"]["delivered"] > 100


def test_what_was_rightly_not_sent_is_not_lost(outbox, kafka, relayd):
    outbox.emit(payload="skipped")
    create_topic(kafka, outbox.topic)
    routes = [{"when": {"type": "Debug"}, "drop": True}, {"topic": outbox.topic}]
    relay = relayd(outbox, ordered(existing_rows="skip", routes=routes)).start()
    outbox.sql("UPDATE outbox SET headers = '{}'")  # a skipped row stays one
    outbox.emit(payload="expired")
    outbox.emit(payload="kept")
    outbox.emit(type="Moved")
    outbox.emit(type="Debug")
    discarded = outbox.emit(None)
    outbox.emit("large", "x" * 2_000_000)
    outbox.emit("large", "behind it")
    outbox.wait_confirmed()
    relay.cli("dead-letters", "discard", discarded)
    expire(kafka, outbox.topic, 1)
    relay.configure(ordered(routes=[{"when": {"type": "Moved"}, "topic": f"{outbox.topic}.new"}, *routes]))
    relay.send(signal.SIGHUP)
    relay.wait_for(lambda: outbox.value("SELECT count(*) FROM relayd.route_versions") == 2, "it reloaded")
    relay.stop()
    outbox.emit(payload="in flight")

    fine = ["skipped", "expired", "delivered", "rerouted", "dropped", "discarded", "in_flight"]
    assert report(relay, "verify")["counts"] == dict.fromkeys(fine, 1) | {"held": 2}

    # Neither retention nor the change of routes hides a real loss.
    outbox.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [outbox.slot])
    assert report(relay, "verify", expect=1)["counts"]["missing"] == 1
    delete_topic(kafka, outbox.topic)
    assert report(relay, "verify", expect=1)["counts"]["missing"] == 3


def test_retention_after_partitions_were_added_is_no_loss(outbox, kafka, relayd, read):
    create_topic(kafka, outbox.topic)
    moved, staying = key_that_goes(of_2=1), key_that_goes(of_2=0)
    relay = relayd(outbox, ordered()).start()
    outbox.emit(moved, "expires where the key used to go")
    outbox.emit(staying, "kept")
    outbox.wait_confirmed()
    relay.stop()
    add_partitions(kafka, outbox.topic, 2)
    relay.cli("repartition", outbox.topic, "--yes")
    outbox.emit(moved, "kept")
    relay.start()
    outbox.wait_confirmed()
    relay.stop()
    expire(kafka, outbox.topic, 1)
    assert [(record.partition, record.value) for record in read(outbox.topic)] == [(0, b"kept"), (1, b"kept")]
    assert report(relay, "verify")["counts"] == {"expired": 1, "delivered": 2}

    outbox.emit(moved, "lost")
    outbox.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [outbox.slot])
    assert report(relay, "verify", expect=1)["counts"] == {"expired": 1, "delivered": 2, "missing": 1}


def test_a_key_too_long_for_memory_is_repaired(outbox, kafka, relayd, read):
    count = IN_MEMORY + 100
    relay = relayd(outbox, ordered()).start()
    outbox.emit_many(count, keys=1)
    outbox.wait_confirmed()
    outbox.sql("UPDATE outbox SET payload = 'changed' WHERE seq = %s", [count - 1])

    found = report(relay, "verify", "--repair", "--yes")
    assert found["counts"] == {"delivered": count - 1, "altered": 1}
    assert values(read(outbox.topic)[count:]) == ["changed", str(count)]


def test_compaction_is_no_loss(outbox, kafka, relayd, read):
    quick = {"segment_ms": 100, "min_cleanable_dirty_ratio": 0}
    create_topic(kafka, outbox.topic, cleanup_policy="compact", **quick)
    relay = relayd(outbox, ordered() | {"delivery": "exactly_once"}).start()
    for n in range(5):
        outbox.emit("key", str(n))

    def compacted():
        outbox.emit("rolls the segment")
        return values(read(outbox.topic), "key") == ["4"]

    relay.wait_for(compacted, "the topic was compacted")
    assert report(relay, "verify", "--key", "key")["counts"] == {"compacted": 4, "delivered": 1}


def test_repair_leaves_a_key_alone_whose_newest_row_is_gone(outbox, kafka, relayd, read):
    relay = relayd(outbox, ordered()).start()
    for key in ("whole", "cut"):
        outbox.emit(key, "1")
        newest = outbox.emit(key, "2")
    outbox.sql("DELETE FROM outbox WHERE id = %s", [newest])
    outbox.wait_confirmed()
    relay.stop()
    rewrite(kafka, outbox.topic, [record for record in read(outbox.topic) if record.value == b"2"])

    found = report(relay, "verify", "--repair", "--yes", expect=1)
    assert [(obstacle["verdict"], obstacle["key"]) for obstacle in found["obstacles"]] == [("gone", "cut")]
    assert [values(read(outbox.topic), key) for key in ("whole", "cut")] == [["2", "1", "2"], ["2"]]


def test_a_new_schema_or_a_renamed_column_disowns_no_event(outbox, kafka, relayd):
    create_topic(kafka, outbox.topic)
    relay = relayd(outbox, ordered(routes=[{"topic": outbox.topic}])).start()
    delivered = outbox.emit()
    outbox.emit("held", "x" * 2_000_000)
    outbox.wait_confirmed()
    relay.stop()
    outbox.sql("ALTER TABLE outbox RENAME aggregateid TO entity")
    (relay.directory / "schema.json").write_text('{"required": ["absent"]}')
    routes = [{"topic": outbox.topic, "schema": "schema.json"}]
    relay.configure(ordered(key="entity", renamed_columns={"aggregateid": "entity"}, routes=routes))

    assert report(relay, "verify")["counts"] == {"delivered": 1, "held": 1}
    assert report(relay, "verify", delivered.upper())["counts"] == {"delivered": 1}
    assert "mistyped" in relay.cli("verify", "mistyped", expect=1).stderr
