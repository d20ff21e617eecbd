"""One bad event holds back its own aggregate, and nothing else."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dev.processes import HOST, free_port
from dev.proxy import KafkaProxy
from tests.harness.topics import read_topic, set_limit

SMALL_TOPIC = {"max.message.bytes": "10000"}
LARGE = "x" * 20_000


def routes(*entries, **settings):
    return {"outboxes": {"default": {"routes": list(entries)}}} | settings


def only_good(outbox, **settings):
    return routes({"when": {"type": "Happened"}, "topic": outbox.topic}, **settings)


def letters(relay, *filters):
    return json.loads(relay.cli("dead-letters", "list", "--json", *filters).stdout)


def stored(outbox):
    return outbox.sql("SELECT event_id, topic, cause FROM relayd.dead_letters ORDER BY id, topic")


def ids(records, key=None):
    return [record.id for record in records if key is None or record.key == key.encode()]


def wait_released(relay, outbox):
    relay.wait_for(lambda: not stored(outbox), "the store was empty")


def reload(relay, config):
    before = relay.log.count("routes reloaded")
    relay.configure(config)
    relay.send(signal.SIGHUP)
    relay.wait_for(lambda: relay.log.count("routes reloaded") > before, "it reloaded")


@pytest.mark.core
def test_an_oversized_event_holds_its_key_across_a_crash_until_it_is_retried(
    outbox, relayd, kafka, read, delivery
):
    kafka.create_topic(outbox.topic, 1, SMALL_TOPIC)
    relay = relayd(outbox).start()
    with outbox.connect() as connection, connection.transaction():
        before, large, behind, other = (
            outbox.emit(key, payload, connection=connection)
            for key, payload in [("k", "1"), ("k", LARGE), ("k", "3"), ("other", "4")]
        )
    outbox.wait_confirmed()
    relay.kill()
    later = outbox.emit("k", "5")
    relay.start()
    outbox.wait_confirmed()

    assert ids(read(outbox.topic, 2)) == [before, other]
    assert [(e["event_id"], e["cause"]) for e in letters(relay)] == [
        (large, "too_large"),
        (behind, "held"),
        (later, "held"),
    ]
    relay.wait_for(lambda: relay.metric("relayd_dead_letters", cause="held") == 2, "it exported them")
    assert relay.metric("relayd_held_keys") == 1
    assert relay.metric("relayd_oldest_dead_letter_age_seconds") > 0
    assert relay.get("/readyz")[0] == 200
    assert "xxxx" not in relay.log

    assert "too_large" in relay.cli("dead-letters", "retry", large, expect=1).stdout
    assert "held" in relay.cli("dead-letters", "retry", later, expect=1).stdout
    assert [e["attempts"] for e in letters(relay)] == [2, 1, 1]
    set_limit(kafka, outbox.topic, 100_000)
    relay.wait_for(
        lambda: relay.cli("dead-letters", "retry", large, expect=None).returncode == 0, "it was sent"
    )
    wait_released(relay, outbox)
    live = outbox.emit("k", "6")

    records = [record for record in read(outbox.topic, 6) if record.key == b"k"]
    assert ids(records) == [before, large, behind, later, live]
    assert records[1].value == LARGE.encode()
    positions = [record.headers["relayd-position"] for record in records]
    assert positions == sorted(set(positions))
    times = [int(record.headers["relayd-commit-time"]) for record in records]
    assert times == sorted(times)
    assert times[3] / 1000 < records[1].timestamp  # of the commit, and not of the release
    assert relay.metric("relayd_dead_letter_retries_total") >= 4


def test_each_cause_is_named_and_the_row_is_kept_whole(outbox, relayd, read, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "object", "required": ["total"]}')
    relay = relayd(
        outbox,
        routes(
            {"when": {"type": "Happened"}, "topic": "outbox.event.{aggregatetype}"},
            {"when": {"type": "Path"}, "topic": outbox.topic, "key": "payload.id"},
            {"when": {"type": "Checked"}, "topic": outbox.topic, "schema": str(tmp_path / "schema.json")},
        ),
    ).start()
    bad = [
        (outbox.emit("a", "é\x1b[2J", type="Unknown"), "no_route"),
        (outbox.emit("b", aggregatetype="no spaces"), "illegal_topic"),
        (outbox.emit(None), "null_key"),
        (outbox.emit("c", aggregatetype=None), "missing_field"),
        (outbox.emit("d", "{", type="Path"), "not_json"),
        (outbox.emit("e", "{}", type="Checked"), "schema"),
        (outbox.emit("f", "x" * 2_000_000), "too_large"),
    ]
    good = outbox.emit("g")
    outbox.wait_confirmed()

    assert [(event, cause) for event, _, cause in stored(outbox)] == bad
    assert ids(read(outbox.topic, 1)) == [good]
    (shown,) = json.loads(relay.cli("dead-letters", "show", bad[0][0], "--json").stdout)["letters"]
    assert (shown["row"]["payload"], shown["row"]["seq"], shown["topic"]) == ("é\x1b[2J", "1", None)
    assert "payload = é\\x1b[2J" in relay.cli("dead-letters", "show", bad[0][0]).stdout
    assert [e["key"] for e in letters(relay, "--cause", "schema")] == ["e"]
    assert [e["cause"] for e in letters(relay, "--key", "b")] == ["illegal_topic"]
    assert len(letters(relay, "--topic", outbox.topic)) == 4


def test_an_event_without_a_topic_holds_its_key_everywhere_until_mended(outbox, relayd, read, delivery):
    relay = relayd(outbox).start()
    other = f"{outbox.name}-other"
    bad = outbox.emit("k", aggregatetype="not a topic")
    first, second = outbox.emit("k"), outbox.emit("k", aggregatetype=other)
    free = outbox.emit("free")
    outbox.wait_confirmed()
    assert ids(read(outbox.topic, 1)) == [free]
    assert read(f"outbox.event.{other}") == []

    assert (
        "aggregatetype" in relay.cli("dead-letters", "retry", bad, "--set", "aggregatetyp=x", expect=2).stderr
    )
    assert "uuid" in relay.cli("dead-letters", "retry", bad, "--set", "id=x", expect=2).stderr
    assert (
        relay.cli("dead-letters", "retry", bad, "--set", f"aggregatetype={outbox.name}").stdout == "1 sent\n"
    )
    wait_released(relay, outbox)

    assert ids(read(outbox.topic, 3), "k") == [bad, first]
    assert ids(read(f"outbox.event.{other}", 1)) == [second]
    (deed,) = json.loads(relay.cli("dead-letters", "show", bad, "--json").stdout)["history"]
    assert (deed["verb"], deed["mended"], deed["requested_by"], deed["outcome"]) == (
        "retry",
        ["aggregatetype"],
        "postgres",
        "sent",
    )


def test_a_mended_key_waits_behind_that_keys_letters_and_carries_no_position(outbox, relayd, read):
    relay = relayd(outbox, only_good(outbox)).start()
    head, keyless = outbox.emit("k", type="Unknown"), outbox.emit(None)
    outbox.wait_confirmed()

    relay.cli("dead-letters", "retry", keyless, "--set", "aggregateid=k", expect=1)
    assert stored(outbox) == [(head, "", "no_route"), (keyless, outbox.topic, "held")]
    relay.cli("dead-letters", "retry", head, "--set", "type=Happened")

    records = read(outbox.topic, 2)
    assert [(r.id, "relayd-position" in r.headers) for r in records] == [(head, True), (keyless, False)]


def test_a_key_mended_onto_a_free_key_is_reported_as_sent(outbox, relayd, read):
    relay = relayd(outbox).start()
    keyless = outbox.emit(None)
    outbox.wait_confirmed()

    assert relay.cli("dead-letters", "retry", keyless, "--set", "aggregateid=k").stdout == "1 sent\n"
    assert ids(read(outbox.topic, 1), "k") == [keyless]


def test_a_discard_releases_the_queue_and_no_replay_brings_a_letter_back(outbox, relayd, read, delivery):
    relay = relayd(outbox, only_good(outbox)).start()
    relay.stop()
    bad, behind, kept = outbox.emit("k", type="Unknown"), outbox.emit("k"), outbox.emit("j", type="Unknown")
    rewind = outbox.bookmark_slot()
    relay.start()
    outbox.wait_confirmed()

    relay.cli("dead-letters", "discard", expect=2)
    relay.cli("dead-letters", "discard", "no-such-id", expect=1)
    relay.cli("dead-letters", "discard", "--all", input="n\n", expect=1)
    assert bad in relay.cli("dead-letters", "discard", "--all", "--dry-run").stdout
    assert len(stored(outbox)) == 3
    assert relay.cli("dead-letters", "discard", bad).stdout == "1 discarded\n"
    relay.wait_for(lambda: len(stored(outbox)) == 1, "the queue was released")
    relay.kill()
    rewind()
    live = outbox.emit("k")
    relay.start()
    outbox.wait_confirmed()

    assert ids(read(outbox.topic, 2)) == [behind, live]
    assert stored(outbox) == [(kept, "", "no_route")]


def test_a_request_made_while_no_relay_runs_is_carried_out_by_the_next(outbox, relayd, read):
    relay = relayd(outbox, only_good(outbox)).start()
    bad = outbox.emit("k", type="Unknown")
    outbox.wait_confirmed()
    relay.stop()

    assert "next active relay" in relay.cli("dead-letters", "retry", bad, "--set", "type=Happened").stderr
    assert letters(relay)[0]["requested"] == "retry"
    relay.start()

    assert ids(read(outbox.topic, 1)) == [bad]


def test_only_the_missing_topic_of_a_fan_out_waits_and_it_releases_itself(
    outbox, relayd, strict_kafka, delivery
):
    present, missing = f"{outbox.name}.present", f"{outbox.name}.missing"
    strict_kafka.create_topic(present, 1)
    relay = relayd(outbox, routes({"topic": [present, missing]}), kafka=strict_kafka).start()
    events = [outbox.emit("k") for _ in range(3)]
    outbox.wait_confirmed()
    assert ids(read_topic(strict_kafka, present, 3)) == events
    assert [row[1:] for row in stored(outbox)] == [
        (missing, "missing_topic"),
        (missing, "held"),
        (missing, "held"),
    ]

    relay.stop()
    relay.start()
    strict_kafka.create_topic(missing, 1)
    wait_released(relay, outbox)

    assert ids(read_topic(strict_kafka, missing, 3)) == events
    assert ids(read_topic(strict_kafka, present)) == events


@pytest.mark.slow_in("exactly_once")
def test_a_topic_deleted_while_running_makes_dead_letters_and_loses_nothing_new(
    outbox, relayd, strict_kafka, delivery
):
    strict_kafka.create_topic(outbox.topic, 1)
    relay = relayd(outbox, kafka=strict_kafka).start()
    outbox.emit("k")
    outbox.wait_confirmed()
    admin = strict_kafka.admin()
    admin.delete_topics([outbox.topic])[outbox.topic].result()
    relay.wait_for(lambda: outbox.topic not in strict_kafka.topics(), "the topic was gone")

    events = [outbox.emit("k") for _ in range(3)]
    outbox.wait_confirmed()
    assert [row[0] for row in stored(outbox)] == events
    strict_kafka.create_topic(outbox.topic, 1)

    assert ids(read_topic(strict_kafka, outbox.topic, 3)) == events


def test_new_routes_take_effect_on_sighup_and_held_keys_follow_them(outbox, relayd, kafka, read, delivery):
    small, roomy = f"{outbox.name}.small", f"{outbox.name}.roomy"
    kafka.create_topic(small, 1, SMALL_TOPIC)
    relay = relayd(outbox, routes({"topic": small})).start()
    large = outbox.emit("k", LARGE)
    outbox.wait_confirmed()
    walsender = outbox.slot_state().active_pid

    relay.configure(routes({"topic": "{no_such_column}"}))
    relay.send(signal.SIGHUP)
    relay.wait_log("reload refused")
    old_route = outbox.emit("free")
    assert ids(read(small, 1)) == [old_route]

    reload(relay, routes({"topic": roomy}))
    behind, new_route = outbox.emit("k"), outbox.emit("free")
    outbox.wait_confirmed()
    assert ids(read(roomy, 1)) == [new_route]
    assert stored(outbox) == [(large, roomy, "too_large"), (behind, roomy, "held")]

    relay.cli("dead-letters", "retry", "--cause", "too_large", "--yes")
    assert ids(read(roomy, 3), "k") == [large, behind]
    assert outbox.slot_state().active_pid == walsender
    assert relay.metric("relayd_errors_total", kind="reload") == 1


def test_a_long_queue_joins_a_busy_stream_in_order(outbox, relayd, read, delivery):
    relay = relayd(outbox, only_good(outbox)).start()
    bad = outbox.emit("hot", "0", type="Unknown")
    insert = """INSERT INTO outbox (aggregatetype, aggregateid, type, payload)
                SELECT 'x', 'hot', 'Happened', n FROM generate_series(%s::int + 1, %s::int) n"""
    outbox.sql(insert, [0, 12_000])
    outbox.wait_confirmed()
    written = 12_000

    with ThreadPoolExecutor() as pool, outbox.connect() as connection:
        retry = pool.submit(relay.cli, "dead-letters", "retry", bad, "--set", "type=Happened")
        while not retry.done() or outbox.value("SELECT EXISTS (SELECT FROM relayd.dead_letters)"):
            assert written < 500_000, "the queue never ran empty"
            connection.execute(insert, [written, written + 20])
            connection.execute("SELECT pg_sleep(0.005)")
            written += 20
        retry.result()
    outbox.wait_confirmed()

    assert [int(record.value) for record in read(outbox.topic, written + 1)] == list(range(written + 1))


def test_a_full_store_halts_without_confirming_and_still_serves_releases(outbox, relayd, read, delivery):
    relay = relayd(outbox, only_good(outbox, dead_letters={"max_count": 2})).start()
    bad, first = outbox.emit("k", type="Unknown"), outbox.emit("k")
    second = outbox.emit("k")
    position = outbox.wal_position()
    other = outbox.emit("other")

    assert relay.wait_halted() == ["dead_letters_full"]
    assert second in relay.log
    assert relay.get("/readyz")[0] == 503
    relay.wait_for(lambda: len(stored(outbox)) == 2, "the first two were stored")
    assert outbox.confirmed() < position
    assert read(outbox.topic) == []

    relay.cli("dead-letters", "discard", bad)
    outbox.wait_confirmed()
    records = read(outbox.topic, 3)
    assert (ids(records, "k"), ids(records, "other")) == ([first, second], [other])
    relay.wait_ready()


def test_the_cap_in_bytes_halts_too(outbox, relayd):
    relay = relayd(outbox, only_good(outbox, dead_letters={"max_bytes": "10KB"})).start()
    outbox.emit("k", LARGE, type="Unknown")
    position = outbox.wal_position()

    assert relay.wait_halted() == ["dead_letters_full"]
    assert outbox.confirmed() < position
    reload(relay, {"dead_letters": {"max_bytes": "1MB"}})
    outbox.wait_confirmed()
    assert len(stored(outbox)) == 1


def test_a_store_that_cannot_be_written_halts_until_it_can(outbox, relayd, read, delivery):
    relay = relayd(outbox, only_good(outbox)).start()
    outbox.sql("ALTER TABLE relayd.dead_letters ADD CONSTRAINT broken CHECK (false)")
    bad = outbox.emit("k", "s3cr3t", type="Unknown")
    position = outbox.wal_position()

    assert relay.wait_halted() == ["dead_letters_unwritable"]
    assert outbox.confirmed() < position
    assert "s3cr3t" not in relay.log
    outbox.sql("ALTER TABLE relayd.dead_letters DROP CONSTRAINT broken")
    good = outbox.emit("other")
    outbox.wait_confirmed()

    assert stored(outbox) == [(bad, "", "no_route")]
    assert ids(read(outbox.topic, 1)) == [good]


def test_a_relay_halted_on_a_lost_slot_still_serves_releases(outbox, relayd, read, delivery):
    relay = relayd(outbox, only_good(outbox)).start()
    bad, behind = outbox.emit("k", type="Unknown"), outbox.emit("k")
    outbox.wait_confirmed()
    outbox.drop_slots()
    assert relay.wait_halted() == ["slot_lost"]

    relay.cli("dead-letters", "retry", bad, "--set", "type=Happened")

    assert ids(read(outbox.topic, 2)) == [bad, behind]
    assert relay.halted() == ["slot_lost"]


def test_a_broker_outage_makes_no_dead_letters(outbox, relayd, kafka, read, own, delivery):
    proxy = own(KafkaProxy(kafka))
    relay = relayd(outbox, {"kafka": {"stall_timeout": 1}}, kafka=proxy).start()
    proxy.refuse()
    event = outbox.emit("k")
    relay.wait_for(lambda: relay.metric("relayd_errors_total") >= 1, "it noticed")
    proxy.heal()
    outbox.wait_confirmed()

    assert ids(read(outbox.topic, 1)) == [event]
    assert outbox.value("SELECT last_letter FROM relayd.slots") == 0


def test_a_deposed_relay_cannot_write_to_the_store(outbox, relayd):
    relay = relayd(outbox, only_good(outbox)).start()
    outbox.sql("""CREATE TABLE writers (epoch bigint);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO writers VALUES (pg_backend_pid()); RETURN NEW; END';
        CREATE TRIGGER note AFTER INSERT ON relayd.dead_letters FOR EACH ROW EXECUTE FUNCTION note()""")
    waiting = (
        "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )
    with outbox.connect() as takeover, takeover.transaction():
        takeover.execute("UPDATE relayd.slots SET epoch = epoch + 1")
        outbox.emit("k", type="Unknown")
        ((deposed,),) = relay.wait_for(lambda: outbox.sql(waiting), "it tried to write")
    outbox.wait_confirmed()

    assert len(stored(outbox)) == 1
    assert outbox.value("SELECT epoch FROM writers") != deposed


def test_exactly_once_does_not_repeat_a_release_that_the_store_never_heard_of(outbox, relayd, read):
    relay = relayd(outbox, only_good(outbox, delivery="exactly_once")).start()
    bad, behind = outbox.emit("k", type="Unknown"), outbox.emit("k")
    outbox.wait_confirmed()
    outbox.sql("ALTER TABLE relayd.dead_letter_actions ADD CONSTRAINT broken CHECK (outcome IS NULL)")
    outbox.sql("""INSERT INTO relayd.dead_letter_actions (slot, letter, outbox, topic, verb, changes)
                  SELECT slot, id, outbox, topic, 'retry', '{"type": "Happened"}'
                  FROM relayd.dead_letters WHERE topic = ''""")
    assert ids(read(outbox.topic, 2)) == [bad, behind]
    relay.kill()
    assert len(stored(outbox)) == 2

    outbox.sql("ALTER TABLE relayd.dead_letter_actions DROP CONSTRAINT broken")
    relay.start()
    wait_released(relay, outbox)
    live = outbox.emit("k")

    assert ids(read(outbox.topic, 3)) == [bad, behind, live]


def test_an_event_that_is_not_yet_due_is_released_when_it_is(outbox, relayd, read):
    outbox.sql("ALTER TABLE outbox ADD due timestamptz")
    relay = relayd(outbox, {"outboxes": {"default": {"due": "due"}}}).start()
    due = outbox.value("SELECT now() + interval '3 s'")
    early, behind = outbox.emit("k", due=due), outbox.emit("k")

    records = read(outbox.topic, 2)
    assert ids(records) == [early, behind]
    assert records[0].timestamp >= int(due.timestamp() * 1000)
    wait_released(relay, outbox)


def test_the_slot_does_not_pass_a_dead_letter_that_a_standby_lacks(private_outbox, own, relayd):
    outbox = private_outbox
    relay = relayd(outbox, only_good(outbox)).start()
    standby = own(outbox.postgres.standby(hold_back_slots=False))
    feedback = "SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'physical' AND xmin IS NOT NULL"
    relay.wait_for(lambda: outbox.value(feedback), "the standby sent feedback")
    standby.stop()

    bad = outbox.emit("k", type="Unknown")
    position = outbox.wal_position()
    relay.wait_for(lambda: stored(outbox), "it was stored")
    outbox.emit("other")
    relay.wait_for(lambda: relay.metric("relayd_events_published_total") == 1, "others went on")
    relay.stop()
    assert outbox.confirmed() < position

    published = relay.start().metric("relayd_events_published_total")
    outbox.emit("other")
    relay.wait_for(
        lambda: relay.metric("relayd_events_published_total") > published, "the next session went on"
    )
    relay.stop()
    assert outbox.confirmed() < position

    standby.start()
    relay.start()
    outbox.wait_confirmed()
    with standby.connect(outbox.name) as replica:
        query = "SELECT event_id FROM relayd.dead_letters"
        assert relay.wait_for(lambda: replica.execute(query).fetchall(), "it was replayed") == [(bad,)]


def test_a_letter_that_a_promoted_standby_lacks_is_stored_again(private_outbox, own, relayd, read):
    outbox = private_outbox
    primary, standby_port = outbox.postgres, free_port()
    dsn = f"postgresql://postgres@{HOST}:{primary.port},{HOST}:{standby_port}/{outbox.name}"
    relay = relayd(outbox, only_good(outbox, postgres={"dsn": dsn})).start()
    standby = own(primary.standby(port=standby_port, hold_back_slots=False))
    standby.wait_until_synced(outbox.slot, primary)
    with outbox.connect() as blocker, blocker.transaction():
        blocker.execute("LOCK relayd.dead_letters IN SHARE MODE")
        bad = outbox.emit("k", type="Unknown")
        relay.wait_for(lambda: standby.sql("TABLE outbox", None, outbox.name), "the standby had the event")
        standby.stop()
    relay.wait_for(lambda: relay.metric("relayd_dead_letters") == 1, "it was stored")

    primary.crash()
    standby.start()
    standby.promote()
    outbox.postgres = standby
    behind, other = outbox.emit("k"), outbox.emit("other")
    outbox.wait_confirmed()

    assert stored(outbox) == [(bad, "", "no_route"), (behind, outbox.topic, "held")]
    assert ids(read(outbox.topic, 1)) == [other]


def test_a_key_stays_held_when_new_routes_cannot_read_its_letter(outbox, relayd, read):
    relay = relayd(outbox, only_good(outbox)).start()
    outbox.emit("k", type="Unknown")
    outbox.wait_confirmed()
    relay.stop()
    outbox.sql("ALTER TABLE outbox RENAME aggregateid TO subject")
    relay.configure({"outboxes": {"default": {"key": "subject"}}})
    relay.start()
    outbox.sql("INSERT INTO outbox (subject, type) VALUES ('k', 'Happened'), ('other', 'Happened')")
    outbox.wait_confirmed()

    assert [record.key for record in read(outbox.topic, 1)] == [b"other"]
