"""`relayd recover` clears each kind of gap, sends just what was missed, and the halted relays carry on."""

import subprocess

import pytest

from dev.postgres import Postgres
from dev.processes import wait_until
from dev.programs import POSTGRES_MAJORS
from dev.proxy import Proxy
from tests.harness.damage import create_topic, delete_topic, numbered_events, ordered, report, values
from tests.harness.database import OUTBOX_COLUMNS, Database

EXACTLY_ONCE = {"delivery": "exactly_once"}


def resumes(database, relay):
    relay.wait_for(lambda: relay.active and not relay.halted(), "it resumed")
    database.emit(payload="newer")
    database.wait_confirmed()


@pytest.mark.core
def test_a_slot_dropped_under_load(outbox, relayd, read, delivery):
    relay = relayd(outbox, ordered()).start()
    standby = relayd(outbox, ordered()).spawn().wait_ready()
    with numbered_events(outbox) as written:
        relay.wait_for(lambda: relay.metric("relayd_events_published_total") > 50, "events flowed")
        assert not report(relay, "recover")["gaps"]
        outbox.drop_slots()
        relay.wait_halted()
        standby.wait_halted()
        assert report(relay, "recover", "--yes")["sent"] > 0
        wait_until(lambda: not relay.halted() and not standby.halted(), "both resumed")
    outbox.wait_confirmed()

    records = read(outbox.topic)
    for key in range(10):
        assert values(records, f"key-{key}") == [str(n) for n in written if n % 10 == key]
    assert len({r.headers["relayd-position"][:16] for r in records if "relayd-position" in r.headers}) == 2


def test_a_transaction_open_across_the_cut_and_keys_that_are_held(outbox, kafka, relayd, read):
    create_topic(kafka, outbox.topic)
    audit = f"{outbox.topic}.audit"
    create_topic(kafka, audit, max_message_bytes=3_000_000)
    outbox.emit(payload="skipped")
    relay = relayd(outbox, ordered(existing_rows="skip", routes=[{"topic": [outbox.topic, audit]}])).start()
    large = outbox.emit("held", "x" * 2_000_000)
    with outbox.connect(autocommit=False) as slow:
        outbox.emit(payload="inserted first, committed second", connection=slow)
        outbox.emit(payload="committed first")
        outbox.wait_confirmed()
        relay.stop()
        outbox.drop_slots()
    outbox.emit("held", "behind the letter")
    outbox.emit(None, "cannot be routed")

    assert report(relay, "recover", "--dry-run")["planned"] == {outbox.topic: 2, audit: 2, "": 1}
    relay.cli("recover", input="n\n", expect=1)
    assert (outbox.slot_state(), outbox.value("SELECT gap FROM relayd.slots")) == (None, None)

    command = [relay.program, "recover", "--yes", "-c", relay.config_path]
    with outbox.connect(autocommit=False) as across:
        outbox.emit(payload="across the cut", connection=across)
        with subprocess.Popen(command, env=relay.env, stderr=subprocess.PIPE, text=True) as interrupted:
            assert "making a slot" in interrupted.stderr.readline()
            interrupted.kill()
        assert "recover" in relay.refuse_to_start()
    relay.cli("recover", "--yes")

    expected = ["committed first", "inserted first, committed second", "across the cut"]
    assert values(read(outbox.topic)) == expected
    assert outbox.value("SELECT count(DISTINCT id) FROM relayd.dead_letters") == 3
    relay.start().cli("dead-letters", "discard", large)
    assert values(read(outbox.topic, 4))[3:] == ["behind the letter"]
    assert values(read(audit), "held")[1:] == ["behind the letter"]


def hide_an_event(database, kafka):
    database.sql(f"ALTER PUBLICATION {database.name} SET (publish = '')")


def drop_the_publication(database, kafka):
    database.sql(f"DROP PUBLICATION {database.name}")


def delete_the_cursor(database, kafka):
    relay_id = database.value("SELECT relay_id FROM relayd.slots")
    delete_topic(kafka, f"relayd.cursor.{database.slot}.{relay_id}")


def move_the_slot(database, kafka):
    database.emit(payload="missed")
    wait_until(lambda: not database.slot_state().active)
    database.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [database.slot])


@pytest.mark.parametrize("harm", [hide_an_event, drop_the_publication, delete_the_cursor, move_the_slot])
def test_other_gaps(outbox, kafka, relayd, read, harm):
    relay = relayd(outbox, ordered() | EXACTLY_ONCE).start()
    outbox.emit(payload="delivered")
    outbox.wait_confirmed()
    relay.stop()
    harm(outbox, kafka)
    if harm is not move_the_slot:
        outbox.emit(payload="missed")

    relay.cli("recover", "--yes")
    resumes(outbox, relay.start())
    assert values(read(outbox.topic)) == ["delivered", "missed", "newer"]


def test_an_event_that_the_publication_hid_goes_ahead_of_one_that_overtook_it(outbox, relayd, read):
    relay = relayd(outbox, ordered()).start()
    outbox.emit(payload="1")
    outbox.wait_confirmed()
    relay.stop()
    noted = outbox.sql("SELECT publication_xmin, delivered_xid FROM relayd.slots")[0]
    outbox.sql(f"ALTER PUBLICATION {outbox.name} SET (publish = '')")
    outbox.emit(payload="2")
    outbox.sql(f"ALTER PUBLICATION {outbox.name} SET (publish = 'insert')")
    outbox.emit(payload="3")
    # A relay streams on for a moment before it sees such a change. Here that moment lasts as long as is needed.
    outbox.sql("UPDATE relayd.slots SET publication_xmin = (SELECT xmin FROM pg_publication)")
    relay.start()
    assert values(read(outbox.topic, 2)) == ["1", "3"]
    relay.stop()
    outbox.sql("UPDATE relayd.slots SET publication_xmin = %s, delivered_xid = %s", noted)

    relay.cli("recover", "--yes")
    resumes(outbox, relay.start())
    assert values(read(outbox.topic)) == ["1", "3", "2", "3", "newer"]


@pytest.mark.parametrize("unknown", ["deleted rows", "messages", "new table", None])
def test_what_cannot_be_known_needs_a_flag(outbox, relayd, read, unknown):
    config = ordered() if unknown else ordered(retention={"keep": "30d", "column": "at"})
    if unknown == "messages":
        config["outboxes"]["log"] = {"messages": "log"}
    outbox.sql("ALTER TABLE outbox ADD at timestamptz DEFAULT now()")
    relay = relayd(outbox, config).start()
    outbox.emit(payload="delivered")
    outbox.wait_confirmed()
    if unknown == "new table":
        outbox.sql(f"DROP TABLE outbox; CREATE TABLE outbox ({OUTBOX_COLUMNS})")
    else:
        outbox.drop_slots()
    if unknown in ("deleted rows", None):
        outbox.sql("DELETE FROM outbox")
    relay.wait_halted()
    outbox.emit(payload="missed")

    if unknown:
        assert "--accept-unknown" in relay.cli("recover", "--yes", expect=1).stderr
        assert relay.halted()
    relay.cli("recover", "--yes", *["--accept-unknown"] * bool(unknown))
    resumes(outbox, relay)
    assert values(read(outbox.topic)) == ["delivered", "missed", "newer"]


def restore(original, copy):
    dump = original.postgres.tool("pg_dump", original.dsn)
    subprocess.run([copy.postgres.bin / "psql", "-qX", copy.dsn], input=dump, text=True, check=True)


def test_a_dump_restored_on_another_cluster(private_outbox, own, relayd, read):
    original = private_outbox
    original.emit(payload="skipped")
    copy = Database(own(Postgres()), original.name).create()
    proxy = own(Proxy(original.postgres.port, copy.postgres.port))
    config = ordered(existing_rows="skip") | EXACTLY_ONCE | {"postgres": {"dsn": original.dsn_through(proxy)}}
    relay = relayd(original, config).start()
    original.emit(payload="delivered")
    original.wait_confirmed()
    restore(original, copy)
    original.emit(payload="after the dump")
    original.wait_confirmed()
    original.postgres.crash()
    copy.emit(payload="missed")
    relay.wait_halted()

    assert "never had them" in relay.cli("recover", "--yes", expect=1).stderr
    relay.cli("recover", "--yes", "--accept-unknown")
    resumes(copy, relay)
    assert values(read(original.topic)) == ["delivered", "after the dump", "missed", "newer"]


def test_a_scheduled_event_that_was_missed_in_a_restore_keeps_its_time(
    private_outbox, database, relayd, read
):
    original, copy = private_outbox, database
    original.sql("ALTER TABLE outbox ADD due timestamptz")
    relay = relayd(original, ordered(due="due")).start()
    original.emit("waiting", "stored", due="2999-01-01")
    original.wait_confirmed()
    relay.stop()
    for key in ("waiting", "free"):
        original.emit(key, "scheduled", due="2999-01-01")
        original.emit(key, "behind it")
    original.emit("past", "due by now", due="2000-01-01")
    restore(original, copy)
    relay.configure({"postgres": {"dsn": copy.dsn}})

    relay.cli("recover", "--yes")
    resumes(copy, relay.start())
    assert sorted(values(read(copy.topic))) == ["due by now", "newer"]
    letters = copy.sql("SELECT key, fields[5] FROM relayd.dead_letters ORDER BY id")
    assert [payload for key, payload in letters if key == b"waiting"] == [
        b"stored",
        b"scheduled",
        b"behind it",
    ]
    assert [payload for key, payload in letters if key == b"free"] == [b"scheduled", b"behind it"]


@pytest.mark.slow
def test_pg_upgrade_from_the_oldest_version_to_the_newest(own, name, relayd, read):
    old, new = own(Postgres(POSTGRES_MAJORS[0])), own(Postgres(POSTGRES_MAJORS[-1]))
    before, after = Database(old, name).create(), Database(new, name)
    before.create_outbox()
    before.emit(payload="skipped")
    relay = relayd(before, ordered(existing_rows="skip") | EXACTLY_ONCE).start()
    before.emit(payload="delivered")
    letter = before.emit("held", "mended", aggregatetype="not a topic")
    before.wait_confirmed()
    relay.stop()
    before.emit(payload="left in the old slot")
    before.emit("held", "behind the letter")

    old.stop()
    new.stop()
    new.tool("pg_checksums", "--disable", "--no-sync", new.data)  # to match the old cluster
    for server in (old, new):  # pg_upgrade connects by socket
        server.hba.append("local all all trust")
        (server.data / "pg_hba.conf").write_text("\n".join(server.hba) + "\n")
    places = ["-b", old.bin, "-d", old.data, "-p", str(old.port), "-D", new.data, "-P", str(new.port)]
    new.tool("pg_upgrade", *places, "-U", "postgres", "--link", "--no-sync")
    new.start()
    after.emit(payload="written after the upgrade")
    relay.configure({"postgres": {"dsn": after.dsn}})
    assert "relayd recover" in relay.refuse_to_start()

    assert report(relay, "recover", "--yes")["counts"]["missing"] == 3
    resumes(after, relay.start())
    assert values(read(after.topic), "held") == []
    relay.cli("dead-letters", "retry", letter, "--set", f"aggregatetype={name}")
    records = read(after.topic, 6)
    assert values(records, "key") == [
        "delivered",
        "left in the old slot",
        "written after the upgrade",
        "newer",
    ]
    assert values(records, "held") == ["mended", "behind the letter"]
    assert report(relay, "verify")["counts"] == {"delivered": 5, "skipped": 1, "discarded": 1}


def test_a_fork(private_outbox, relayd, read):
    database, postgres = private_outbox, private_outbox.postgres
    relay = relayd(database, ordered() | EXACTLY_ONCE)
    relay.cli("setup")
    postgres.stop()
    subprocess.run(["cp", "-a", postgres.data, postgres.directory / "snapshot"], check=True)
    postgres.start()
    relay.start()
    database.emit(payload="only in Kafka")
    database.wait_confirmed()
    postgres.stop()
    postgres.data.rename(postgres.directory / "lost")
    (postgres.directory / "snapshot").rename(postgres.data)
    relay.stop()
    postgres.start()
    database.sql("UPDATE relayd.slots SET delivery = 'exactly_once'")  # as a later snapshot would have it
    database.emit(payload="missed")
    relay.spawn()
    wait_until(lambda: database.value("SELECT gap FROM relayd.slots"), "the fork to be found")
    relay.kill()

    relay.cli("recover", "--yes", "--accept-unknown")
    resumes(database, relay.start())
    assert values(read(database.topic)) == ["only in Kafka", "missed", "newer"]


def test_a_table_that_is_always_empty_needs_the_flag_even_without_statistics(outbox, relayd):
    relay = relayd(outbox, ordered()).start()
    outbox.emit()
    outbox.wait_confirmed()
    relay.stop()
    outbox.sql("TRUNCATE outbox")
    outbox.drop_slots()
    assert "--accept-unknown" in relay.cli("recover", "--yes", expect=1).stderr
    assert outbox.slot_state() is None


def test_sending_that_stops_half_way_is_finished_before_anything_newer(outbox, kafka, relayd, read):
    create_topic(kafka, outbox.topic)
    relay = relayd(outbox, ordered() | EXACTLY_ONCE | {"dead_letters": {"policy": "halt"}})
    relay.cli("setup")
    outbox.drop_slots()
    outbox.emit(payload="1")
    outbox.emit(None, "cannot be sent")
    outbox.emit(payload="2")

    assert "is kept" in relay.cli("recover", "--yes", expect=1).stderr
    outbox.sql("DELETE FROM outbox")
    outbox.emit(payload="newer")
    relay.configure({"dead_letters": {"policy": "store"}})
    relay.start()
    outbox.wait_confirmed()
    assert values(read(outbox.topic)) == ["1", "2", "newer"]
    assert outbox.value("SELECT count(*) FROM relayd.dead_letters") == 1


def test_an_id_that_is_used_again_hides_no_event(outbox, kafka, relayd, read):
    outbox.create_outbox("other")
    config = ordered()
    config["outboxes"]["other"] = {"table": "other", "order_by": "seq"}
    relay = relayd(outbox, config).start()
    discarded, delivered = outbox.emit(aggregatetype=None), outbox.emit(payload="delivered")
    outbox.wait_confirmed()
    relay.cli("dead-letters", "discard", discarded)
    relay.stop()
    outbox.drop_slots()
    outbox.emit(payload="missed", table="other", id=discarded)
    outbox.sql("UPDATE outbox SET payload = 'another event' WHERE id = %s", [delivered])

    found = report(relay, "recover", "--dry-run")
    assert found["counts"] == {"missing": 1, "discarded": 1, "altered": 1}
    assert ["used again" in unknown for unknown in found["unknowns"]] == [True]


def test_a_dead_letter_that_was_mended_is_no_unknown(outbox, relayd, read):
    relay = relayd(outbox, ordered()).start()
    mended = outbox.emit(payload="mended", aggregatetype="not a topic")
    outbox.wait_confirmed()
    relay.cli("dead-letters", "retry", mended, "--set", f"aggregatetype={outbox.name}")
    relay.stop()
    outbox.drop_slots()
    outbox.emit(payload="missed")

    assert report(relay, "recover", "--yes")["sent"] == 1
    assert values(read(outbox.topic, 2), "key") == ["mended", "missed"]
