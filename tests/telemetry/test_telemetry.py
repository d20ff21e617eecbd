"""Metrics, probes and logs."""

import json
import os
import pty

import pytest
import urllib3

from dev.kafka import PASSWORD, USERNAME
from dev.postgres import Postgres
from dev.processes import HOST, wait_until
from dev.proxy import KafkaProxy
from tests.faults.tripwires import freeze_at_events
from tests.harness.database import Database
from tests.harness.topics import read_topic


def test_metrics_count_what_was_delivered(outbox, relayd, delivery):
    relay = relayd(outbox).start()
    outbox.emit_many(500)
    outbox.wait_confirmed()

    expected = {
        "relayd_active": 1,
        "relayd_events_published_total": 500,
        "relayd_events_dropped_total": 0,
        "relayd_events_pending": 0,
        "relayd_oldest_unacked_age_seconds": 0,
        "relayd_delivery_latency_seconds_count": 500,
    }
    relay.wait_for(lambda: relay.metric("relayd_slot_retained_bytes"), "the slot was measured")
    relay.wait_for(lambda: relay.metric("relayd_events_published_total") >= 500, "the events were counted")
    assert {name: relay.metric(name) for name in expected} == expected
    assert relay.metric("relayd_events_published_total", topic=outbox.topic) == 500
    assert relay.metric("relayd_delivery_latency_seconds_sum") > 0
    assert {*expected, "relayd_slot_lag_bytes"} <= {sample.name for sample in relay.samples()}
    assert [relay.get(path)[0] for path in ["/healthz", "/readyz", "/other"]] == [200, 200, 404]
    assert urllib3.request("POST", f"http://{HOST}:{relay.port}/metrics").status >= 400


def test_lag_keeps_rising_while_kafka_is_down(outbox, kafka, relayd, own, delivery):
    proxy = own(KafkaProxy(kafka))
    relay = relayd(outbox, {"kafka": {"stall_timeout": 2}}, kafka=proxy).start()
    outbox.emit()
    outbox.wait_confirmed()
    freeze = freeze_at_events(proxy, outbox.topic)
    outbox.emit()
    wait_until(freeze.tripped.is_set)

    proxy.refuse()
    relay.wait_for(lambda: relay.metric("relayd_errors_total"), "the outage was counted")
    outbox.emit_many(3000, size=1000)

    relay.wait_for(lambda: relay.metric("relayd_slot_lag_bytes") > 3_000_000, "the lag showed")
    relay.wait_for(
        lambda: relay.metric("relayd_oldest_unacked_age_seconds") > 6, "the age outgrew a reconnect"
    )
    assert (relay.get("/healthz")[0], relay.get("/readyz")[0]) == (200, 503)
    relay.wait_log(proxy.bootstrap_servers)
    assert all({"event", "level", "timestamp"} <= entry.keys() for entry in relay.log_entries())

    proxy.heal()
    outbox.wait_confirmed()
    relay.wait_for(lambda: relay.metric("relayd_oldest_unacked_age_seconds") == 0, "the age fell")
    assert relay.metric("relayd_dead_letters") == 0


def test_logs_are_for_people_on_a_terminal(outbox, relayd):
    relay = relayd(outbox)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen:
        relay.spawn(terminal=terminal)
        os.close(terminal)
        relay.wait_active()
        first_line = screen.readline()
    assert b"info" in first_line
    with pytest.raises(json.JSONDecodeError):
        json.loads(first_line)


def test_a_port_in_use_is_explained(outbox, relayd):
    first = relayd(outbox).start()
    done = relayd(outbox, {"http": first.config["http"]}).cli("run", expect=1)
    assert "http.listen" in done.stderr


def test_tls_and_passwords_work_and_are_never_shown(own, name, strict_kafka, relayd, delivery):
    password = "throwaway-postgres-password"
    postgres = own(Postgres(tls=True, hba=["hostssl all app 127.0.0.1/32 scram-sha-256"]))
    database = Database(postgres, name).create()
    database.create_outbox()
    database.sql(f"CREATE ROLE app LOGIN SUPERUSER PASSWORD '{password}'")
    strict_kafka.create_topic(database.topic)
    config = {
        "log": {"level": "debug"},
        "postgres": {
            "dsn": f"{postgres.dsn(name, 'app')}?sslmode=verify-full&sslrootcert={postgres.certificates.ca}"
        },
        "kafka": {
            "bootstrap_servers": strict_kafka.address("SASL_SSL"),
            "properties": {
                "security.protocol": "SASL_SSL",
                "sasl.mechanism": "SCRAM-SHA-512",
                "ssl.ca.location": str(strict_kafka.certificates.ca),
            },
        },
    }
    secrets = {
        "RELAYD_POSTGRES__PASSWORD": password,
        "RELAYD_KAFKA__USERNAME": USERNAME,
        "RELAYD_KAFKA__PASSWORD": PASSWORD,
    }
    for wrong in ["RELAYD_KAFKA__PASSWORD", "RELAYD_POSTGRES__PASSWORD"]:
        relay = relayd(
            database, config, kafka=strict_kafka, env=secrets | {wrong: "throwaway-mistyped"}
        ).spawn()
        wait_until(lambda relay=relay: "authentication" in relay.log.lower(), "the cause to be logged")
        relay.kill()
        assert "throwaway-" not in relay.log

    relay = relayd(database, config, kafka=strict_kafka, env=secrets).start()
    event_id = database.emit(payload="throwaway-payload")

    assert [record.id for record in read_topic(strict_kafka, database.topic, 1)] == [event_id]
    assert "throwaway-" not in relay.log + relay.get("/metrics")[1] + relay.get("/readyz")[1]
