"""`existing_rows`: the table's rows go first and in order, then the stream, with no gap and no overtaking."""

import pytest

from tests.harness.damage import ordered, report, values
from tests.harness.topics import log_end


def backfilling(existing_rows="publish", **more):
    return ordered(existing_rows=existing_rows, **more)


def wait_backfilled(database, relay):
    relay.wait_for(
        lambda: not database.value("SELECT bool_or(backfill) FROM relayd.outboxes"), "it backfilled"
    )
    database.wait_confirmed()


@pytest.mark.core
def test_existing_rows_go_first_and_the_stream_has_all_that_came_after_set_up(outbox, relayd, read, delivery):
    first = outbox.emit(payload="1")
    outbox.emit(payload="2")
    outbox.sql("UPDATE outbox SET type = type WHERE id = %s", [first])  # now physically the last
    relay = relayd(outbox, backfilling())
    relay.cli("setup")
    outbox.sql("DELETE FROM outbox WHERE id = %s", [outbox.emit(payload="3, deleted at once")])
    with outbox.connect(autocommit=False) as across_the_cut:
        outbox.emit(payload="5", connection=across_the_cut)
        outbox.emit(payload="4")
        relay.spawn().wait_log("backfill starting")
    wait_backfilled(outbox, relay)
    outbox.emit(payload="6")
    outbox.wait_confirmed()

    records = read(outbox.topic)
    assert values(records) == ["1", "2", "3, deleted at once", "4", "5", "6"]
    assert ["relayd-position" in record.headers for record in records] == [False] * 2 + [True] * 4
    assert not any("relayd-replay" in record.headers for record in records)


def test_where_chooses_among_existing_rows_only(outbox, relayd, read):
    for payload, kind in [("sent", "done"), ("unsent", "new 100%"), ("unknown", None)]:
        outbox.emit(payload=payload, type=kind)
    relay = relayd(outbox, backfilling({"where": "type LIKE 'new%' -- not yet polled"}))
    relay.cli("setup")
    outbox.emit(payload="later", type="done")
    wait_backfilled(outbox, relay.start())
    assert values(read(outbox.topic)) == ["unsent", "later"]
    assert report(relay, "verify")["counts"] == {"delivered": 2, "skipped": 2}


@pytest.mark.parametrize(
    ("outbox_config", "said"),
    [
        ({"existing_rows": "publish"}, "order_by"),
        ({"existing_rows": "publish", "order_by": "sequence"}, "seq"),
        ({"existing_rows": {"where": "sent IS NULL"}, "order_by": "seq"}, "existing_rows.where"),
    ],
)
def test_a_backfill_that_cannot_work_is_refused_before_anything_is_made(outbox, relayd, outbox_config, said):
    assert said in relayd(outbox, {"outboxes": {"default": outbox_config}}).cli("setup", expect=2).stderr
    assert outbox.slot_state() is None
    assert outbox.sql("SELECT * FROM pg_publication") == []


def test_an_adopted_slot_sends_its_backlog_once_and_after_the_older_rows(outbox, relayd, read):
    outbox.emit(payload="before the slot")
    outbox.sql(f"CREATE PUBLICATION {outbox.name} FOR TABLE outbox")
    outbox.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [outbox.slot])
    outbox.emit(payload="in the backlog")
    relay = relayd(outbox, backfilling())
    relay.cli("setup", "--adopt")
    wait_backfilled(outbox, relay.start())
    assert values(read(outbox.topic)) == ["before the slot", "in the backlog"]


def test_selected_rows_have_the_bytes_of_streamed_ones(database, relayd, read):
    database.sql(f"ALTER DATABASE {database.name} SET DateStyle = 'German'")
    database.sql(
        "CREATE TABLE outbox (id serial PRIMARY KEY, k bool, payload bytea, at timestamptz, c char(4), ip inet)"
    )
    insert = r"INSERT INTO outbox VALUES (DEFAULT, true, '\x00ff', '2020-01-02 03:04+05', 'é', '10.0.0.1')"
    database.sql(insert)
    mapping = {"key": "k", "headers": {"all": "{at} {c} {ip}"}, "routes": [{"topic": database.topic}]}
    relay = relayd(database, backfilling(order_by="id", **mapping)).start()
    database.sql(insert)
    wait_backfilled(database, relay)
    selected, streamed = [
        (record.key, record.value, record.headers["all"]) for record in read(database.topic)
    ]
    assert selected == streamed


def test_a_backfill_starts_again_if_order_by_changes(outbox, relayd, read):
    outbox.emit_many(100, keys=1)
    outbox.sql("UPDATE outbox SET aggregateid = NULL WHERE seq IN (50, 51)")
    outbox.sql("ALTER TABLE outbox ADD falling int GENERATED ALWAYS AS (101 - seq) STORED")
    relay = relayd(outbox, backfilling() | {"dead_letters": {"max_count": 1}}).start()
    assert relay.wait_halted() == ["dead_letters_full"]
    relay.wait_for(lambda: outbox.value("SELECT last_letter FROM relayd.slots"), "the progress was stored")
    assert values(read(outbox.topic, 49)) == [str(n) for n in range(1, 50)]
    relay.kill()

    relay.configure(backfilling(order_by="falling") | {"dead_letters": {"max_count": 10}})
    wait_backfilled(outbox, relay.start())
    assert values(read(outbox.topic))[49:] == [str(n) for n in range(100, 0, -1) if n not in (50, 51)]


def test_a_standby_carries_on_from_where_a_killed_backfill_got_to(outbox, kafka, relayd, read, delivery):
    rows = 40_000
    outbox.emit_many(rows)
    outbox.sql("UPDATE outbox SET aggregateid = NULL WHERE seq IN (10, 20000, 20001)")
    outbox.sql("ALTER TABLE outbox ADD tied int GENERATED ALWAYS AS (seq / 7000) STORED")
    outbox.sql(
        "CLUSTER outbox USING outbox_pkey; CREATE INDEX by_seq ON outbox (seq); CLUSTER outbox USING by_seq"
    )
    # The store fills up half-way, which is where the first relay is killed.
    first = relayd(outbox, backfilling(order_by="tied") | {"dead_letters": {"max_count": 2}}).start()
    assert first.wait_halted() == ["dead_letters_full"]
    first.wait_for(lambda: outbox.value("SELECT last_letter FROM relayd.slots") == 2, "letters were stored")
    standby = relayd(outbox, backfilling(order_by="tied")).spawn().wait_ready()
    outbox.emit("key-1", str(rows + 1))
    assert log_end(kafka, outbox.topic) < rows
    first.kill()
    wait_backfilled(outbox, standby)

    by_key = {}
    for record in read(outbox.topic):
        by_key.setdefault(record.key, []).append(int(record.value))
    assert all(numbers == sorted(numbers) for numbers in by_key.values())
    assert sum(map(len, by_key.values())) == rows + 1 - 3
    assert outbox.value("SELECT count(*) FROM relayd.dead_letters") == 3
