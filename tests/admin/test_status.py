"""`relayd status`, and the time left before the slot is invalidated."""

import json
import signal
import subprocess

import pytest

from tests.harness.damage import delete_topic


def status(relay, expect=0):
    return json.loads(relay.cli("status", "--json", expect=expect).stdout)


@pytest.mark.core
def test_status_with_a_relay_and_without(outbox, relayd):
    relay = relayd(outbox)
    assert "relayd setup" in relay.cli("status", expect=1).stderr
    relay.start()
    outbox.emit(aggregatetype="no good")
    outbox.emit()
    outbox.wait_confirmed()

    found = status(relay)
    assert (found["active"], found["relay"]["pid"]) == (True, outbox.slot_state().active_pid)
    assert found["dead_letters_by_cause"] == {"illegal_topic": 1, "held": 1}
    assert (found["held_keys"], found["headroom_seconds"]) == (1, None)

    relay.stop()
    outbox.emit_many(1000, size=1000)
    found = status(relay)
    assert (found["active"], found["dead_letters"]) == (False, 2)
    assert found["retained_bytes"] >= found["lag_bytes"] > 1_000_000

    command = [relay.program, "status", "--watch", "-c", relay.config_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=relay.env) as watch:
        relays = (line for line in watch.stdout if line.startswith("Relay"))
        assert "none is active" in next(relays)
        relay.start()
        assert any("active: role postgres" in line for line in relays)
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 0


def test_a_halt_that_only_kafka_shows(outbox, kafka, relayd):
    config = {"delivery": "exactly_once", "outboxes": {"default": {"order_by": "seq"}}}
    relay = relayd(outbox, config).start()
    assert status(relay)["halt"] is None
    (cursor_topic,) = (name for name in kafka.topics() if name.startswith(f"relayd.cursor.{outbox.slot}"))
    delete_topic(kafka, cursor_topic)
    outbox.sql("SELECT pg_terminate_backend(%s)", [outbox.slot_state().active_pid])
    relay.wait_for(lambda: outbox.value("SELECT halt FROM relayd.slots"), "the halt was noted")

    found = status(relay, expect=1)
    assert (found["faults"], [found["halt"]["reason"]]) == ([], relay.halted())
    relay.stop()
    assert f"cursor_lost: Topic {cursor_topic}" in relay.cli("status", expect=1).stdout
    relay.cli("recover", "--yes")
    assert status(relay)["halt"] is None


def test_a_halt_is_shown_until_its_cause_clears(outbox, relayd):
    routes = [{"when": {"type": "Happened"}, "topic": outbox.topic}]
    relay = relayd(outbox, {"dead_letters": {"policy": "halt"}, "outboxes": {"default": {"routes": routes}}})
    relay.start()
    with outbox.connect(autocommit=False) as conn:
        first, second = (outbox.emit(type=kind, connection=conn) for kind in ("Unknown", "Stranger"))
    relay.wait_for(lambda: outbox.value("SELECT halt FROM relayd.slots"), "the halt was noted")
    halt = status(relay, expect=1)["halt"]
    assert [halt["reason"]] == relay.halted()
    assert first in halt["message"]

    routes = [{"when": {"type": "Unknown"}, "drop": True}]
    relay.configure({"outboxes": {"default": {"routes": routes}}})
    relay.send(signal.SIGHUP)
    noted = "SELECT halt ->> 'message' FROM relayd.slots"
    relay.wait_for(lambda: second in (outbox.value(noted) or ""), "the next event was named", 20)
    relay.wait_log(second)

    relay.configure({"outboxes": {"default": {"routes": [{"topic": outbox.topic}]}}})
    relay.send(signal.SIGHUP)
    relay.wait_for(lambda: outbox.value("SELECT halt IS NULL FROM relayd.slots"), "the note was removed")
    assert status(relay)["active"]


def test_headroom_falls_to_nothing(private_outbox, relayd):
    outbox = private_outbox
    outbox.postgres.configure(max_slot_wal_keep_size="64MB")
    relay = relayd(outbox).start()
    assert 0 < relay.metric("relayd_slot_headroom_seconds") < float("inf")

    def write_wal(segments):
        for _ in range(segments):
            outbox.sql("SELECT pg_logical_emit_message(true, 'other', ''), pg_switch_wal()")

    relay.stop()
    before = status(relay)
    write_wal(2)
    after = status(relay)
    assert after["safe_bytes"] < before["safe_bytes"]
    assert after["headroom_seconds"] == pytest.approx(
        after["safe_bytes"] / after["wal_bytes_per_second"], abs=0.1
    )
    assert "Unless it moves, it is invalidated" in relay.cli("check").stdout

    write_wal(6)
    outbox.sql("CHECKPOINT")
    lost = status(relay, expect=1)
    assert (lost["headroom_seconds"], [fault["reason"] for fault in lost["faults"]]) == (0, ["slot_lost"])
