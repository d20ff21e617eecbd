"""`relayd teardown` removes what relayd made, and nothing else."""

import json

import pytest

from dev.processes import wait_until
from dev.proxy import KafkaProxy


def remains(database):
    return {
        name
        for (name,) in database.sql(
            """SELECT 'slot ' || slot_name FROM pg_replication_slots WHERE database = current_database()
               UNION SELECT 'publication ' || pubname FROM pg_publication
               UNION SELECT 'schema' FROM pg_namespace WHERE nspname = 'relayd'
               UNION SELECT 'function ' || proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace"""
        )
    }


def stop(relay, database):
    relay.stop()
    wait_until(lambda: not database.slot_state().active, "Postgres to notice")


@pytest.mark.core
def test_it_refuses_until_all_is_delivered_then_leaves_only_the_users_things(outbox, kafka, relayd, read):
    outbox.sql("CREATE FUNCTION mine_emit() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    relay = relayd(outbox, {"delivery": "exactly_once"})
    relay.cli("setup", "--emit-function")
    relay.start()
    assert "Stop every relay" in relay.cli("teardown", "--yes", "--force", expect=1).stderr
    stop(relay, outbox)
    before = remains(outbox)
    outbox.sql("SELECT pg_logical_emit_message(true, 'other', '') FROM generate_series(1, 300)")
    outbox.emit()
    assert "not yet delivered" in relay.cli("teardown", "--yes", expect=1).stderr

    relay.start()
    outbox.wait_confirmed()
    stop(relay, outbox)
    outbox.sql("SELECT pg_logical_emit_message(true, 'other', '')")
    assert "Would remove topic relayd.cursor." in relay.cli("teardown", "--dry-run").stdout
    relay.cli("teardown", input="n\n", expect=1)
    assert remains(outbox) == before
    relay.cli("teardown", input="y\n")

    assert remains(outbox) == {"function mine_emit"}
    wait_until(
        lambda: [t for t in kafka.topics() if outbox.name in t] == [outbox.topic], "the cursor topic to go"
    )
    assert (outbox.value("SELECT count(*) FROM outbox"), len(read(outbox.topic))) == (1, 1)
    assert json.loads(relay.cli("teardown", "--json").stdout)["removed"] == []


def test_dead_letters_and_messages_count_and_kafka_cannot_hold_the_slot(database, kafka, own, relayd):
    proxy = own(KafkaProxy(kafka))
    config = {"delivery": "exactly_once", "outboxes": {"default": {"messages": "events"}}}
    relay = relayd(database, config, kafka=proxy).start()
    emit = "SELECT pg_logical_emit_message(true, 'events', 'not JSON')"
    database.sql(emit)
    database.wait_confirmed()
    stop(relay, database)
    database.sql(emit)
    proxy.refuse()

    refusal = relay.cli("teardown", "--yes", expect=1).stderr
    assert "Dead letters wait: 1" in refusal
    assert "not yet delivered" in refusal

    assert "--delete --topic relayd.cursor." in relay.cli("teardown", "--yes", "--force", expect=1).stdout
    assert remains(database) == set()


def test_events_that_the_stream_never_carried_count_too(outbox, relayd, name):
    relay = relayd(outbox)
    relay.cli("setup")
    outbox.sql(f"ALTER PUBLICATION {name} DROP TABLE outbox")
    outbox.emit()
    assert "may have been missed" in relay.cli("teardown", "--yes", expect=1).stderr
    assert outbox.slot_state()


def test_what_is_shared_goes_with_the_last_slot(outbox, relayd, name):
    first = relayd(outbox)
    second = relayd(outbox, {"postgres": {"slot": f"{name}_2", "publication": name}})
    for relay in (first, second):
        relay.cli("setup")
    first.cli("teardown", "--yes")
    assert remains(outbox) == {f"slot {name}_2", f"publication {name}", "schema"}
    second.cli("status")
    second.cli("teardown", "--yes")
    assert remains(outbox) == set()


def test_what_others_made_stays(database, relayd, name):
    database.sql("CREATE SCHEMA relayd")
    database.create_outbox("relayd.outbox")
    database.sql(f"CREATE PUBLICATION {name} FOR TABLE relayd.outbox")
    database.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [name])
    relay = relayd(database, {"outboxes": {"default": {"table": "relayd.outbox"}}})
    assert "no state" in relay.cli("teardown", "--yes", "--force", expect=1).stderr

    relay.cli("setup", "--adopt")
    database.drop_slots()
    assert "may have been missed" in relay.cli("teardown", "--yes", expect=1).stderr
    relay.cli("teardown", "--yes", "--force")

    assert remains(database) == {f"publication {name}", "schema"}
    assert database.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'relayd'") == [("outbox",)]
