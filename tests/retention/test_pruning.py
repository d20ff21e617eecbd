"""Rows go only once they are old enough and delivered."""

import signal

import pytest

from dev.proxy import KafkaProxy

LONG_AGO = "2001-01-01 00:00:00+00"
KEEP = {"outboxes": {"default": {"retention": "2s"}}}
KEEP_A_DAY = {"outboxes": {"default": {"retention": "1d"}}}


@pytest.fixture
def dated(outbox):
    outbox.sql("ALTER TABLE outbox ADD created_at timestamptz DEFAULT now()")
    return outbox


def ids(database, table="outbox"):
    return {str(row[0]) for row in database.sql(f"SELECT id FROM {table}")}


def wait_pruned(relay, database, event):
    relay.wait_for(lambda: event not in ids(database), "the row was pruned")


def let_sweeps_pass(relay, database):
    """A sweep that does nothing leaves no trace to wait for. With KEEP, one is due every half second."""
    since = database.value("SELECT now()")
    relay.wait_for(lambda: database.value("SELECT now() > %s + interval '2s'", [since]), "sweeps were due")


@pytest.mark.core
def test_only_old_rows_go_and_kafka_has_them(dated, relayd, read, delivery):
    relay = relayd(dated, KEEP).start()
    young = dated.emit(created_at="2999-01-01")
    undated = dated.emit(created_at=None)
    dated.emit_many(4500)

    relay.wait_for(lambda: relay.metric("relayd_rows_pruned_total") >= 4500, "the rows were pruned")

    assert ids(dated) == {young, undated}
    assert len(read(dated.topic)) == 4502
    assert relay.metric("relayd_errors_total") == 0


def test_nothing_goes_while_kafka_lacks_it(dated, kafka, relayd, own, read):
    proxy = own(KafkaProxy(kafka))
    relay = relayd(dated, KEEP | {"kafka": {"stall_timeout": 120}}, kafka=proxy).start()
    wait_pruned(relay, dated, dated.emit(created_at=LONG_AGO))
    proxy.refuse()
    event = dated.emit(created_at=LONG_AGO)

    let_sweeps_pass(relay, dated)
    assert ids(dated) == {event}

    proxy.heal()
    wait_pruned(relay, dated, event)
    assert event in {record.id for record in read(dated.topic)}


def test_an_open_transaction_neither_loses_its_row_nor_holds_up_others(dated, relayd, read):
    relay = relayd(dated, KEEP).start()
    with dated.connect(autocommit=False) as slow, slow.transaction(), slow.transaction():
        late = dated.emit(created_at=LONG_AGO, connection=slow)
        wait_pruned(relay, dated, dated.emit(created_at=LONG_AGO))
    wait_pruned(relay, dated, late)
    assert late in {record.id for record in read(dated.topic)}


def test_a_dead_letter_outlives_its_row_and_so_does_a_replay(dated, relayd, read):
    routes = [{"when": {"type": "Happened"}, "topic": dated.topic}]
    relay = relayd(dated, {"outboxes": {"default": {"retention": "1s", "routes": routes}}})
    relay.cli("setup")
    rewind = dated.bookmark_slot()
    relay.start()
    event = dated.emit(payload="kept whole", type="Unknown", created_at=LONG_AGO)
    wait_pruned(relay, dated, event)
    relay.kill()
    rewind()

    relay.configure({"outboxes": {"default": {"routes": [{"topic": dated.topic}]}}})
    relay.start().cli("dead-letters", "retry", "--all", "--yes")

    assert [(record.id, record.value) for record in read(dated.topic, 1)] == [(event, b"kept whole")]


def test_rows_that_await_a_backfill_reach_kafka_before_they_go(dated, relayd, read):
    dated.emit_many(3000)
    dated.sql("UPDATE outbox SET created_at = %s", [LONG_AGO])
    outbox = {"retention": "1s", "existing_rows": "publish", "order_by": "seq"}
    relay = relayd(dated, {"outboxes": {"default": outbox}}).start()
    relay.wait_for(lambda: not ids(dated), "the rows were pruned")
    assert len({record.id for record in read(dated.topic)}) == 3000


def test_a_halted_relay_prunes_nothing(dated, relayd):
    relay = relayd(dated).start()
    event = dated.emit(created_at=LONG_AGO)
    dated.wait_confirmed()
    dated.sql("UPDATE relayd.slots SET gap = 'test: a gap is open'")
    relay.wait_halted()
    relay.configure(KEEP)
    relay.send(signal.SIGHUP)
    relay.wait_log("routes reloaded")
    let_sweeps_pass(relay, dated)
    assert ids(dated) == {event}

    dated.sql("UPDATE relayd.slots SET gap = NULL")
    wait_pruned(relay, dated, event)


@pytest.mark.core
def test_old_partitions_are_dropped_whole_once_delivered(database, kafka, relayd, own, read):
    database.sql(
        """CREATE TABLE outbox (id uuid, aggregatetype text, aggregateid text, type text, payload text,
                                created_at timestamptz DEFAULT now()) PARTITION BY RANGE (created_at);
           CREATE TABLE recent PARTITION OF outbox FOR VALUES FROM ('2002-01-01') TO ('2999-01-01');
           CREATE TABLE rest PARTITION OF outbox DEFAULT"""
    )
    proxy = own(KafkaProxy(kafka))
    relay = relayd(database, KEEP | {"kafka": {"stall_timeout": 120}}, kafka=proxy).start()
    spared = database.emit(created_at="2002-06-01")
    wait_pruned(relay, database, database.emit(created_at="1990-01-01"))
    proxy.refuse()
    with database.connect(autocommit=False) as conn:
        conn.execute(
            """CREATE TABLE "Old %" PARTITION OF outbox FOR VALUES FROM ('2000-01-01') TO ('2002-01-01')"""
        )
        event = database.emit(created_at=LONG_AGO, connection=conn)

    let_sweeps_pass(relay, database)
    assert ids(database) == {spared, event}

    proxy.heal()
    relay.wait_for(lambda: relay.metric("relayd_partitions_pruned_total"), "the partition was dropped")
    wait_pruned(relay, database, event)
    assert database.value("SELECT count(*) FROM pg_inherits") == 2
    last = database.emit()
    assert {event, last} <= {record.id for record in read(database.topic, 4)}
    assert spared in ids(database)
    assert not relay.halted()


@pytest.fixture
def partitioned(database):
    database.sql(
        """CREATE TABLE outbox (id uuid, aggregatetype text, aggregateid text, type text, payload text,
                                created_at timestamptz DEFAULT now()) PARTITION BY RANGE (created_at);
           CREATE TABLE rest PARTITION OF outbox DEFAULT"""
    )
    return database


def test_a_timestamp_without_a_zone_is_read_in_the_outboxs(outbox, relayd):
    outbox.sql('ALTER TABLE outbox ADD "Sent %s" timestamp')
    retention = {"keep": "1h", "column": "Sent %s"}
    config = {"retention": retention, "time_zone": "America/Los_Angeles", "existing_rows": "skip"}
    old, young = outbox.emit(), outbox.emit()
    outbox.sql("""UPDATE outbox SET "Sent %s" = now() AT TIME ZONE 'America/Los_Angeles'""")
    outbox.sql(f"""UPDATE outbox SET "Sent %s" = "Sent %s" - interval '61 min' WHERE id = '{old}'""")
    relay = relayd(outbox, {"outboxes": {"default": config}}).start()
    wait_pruned(relay, outbox, old)
    assert ids(outbox) == {young}


def test_retention_needs_a_column_that_tells_the_time(outbox, relayd):
    done = relayd(outbox, KEEP_A_DAY).cli("run", expect=2)
    assert "ADD created_at timestamptz" in done.stderr


def test_a_failure_to_prune_stops_no_delivery(dated, relayd, read):
    dated.sql(
        """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
               BEGIN RAISE 'not today' USING DETAIL = OLD.payload; END $$;
           CREATE TRIGGER refuse BEFORE DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION refuse()"""
    )
    relay = relayd(dated, KEEP).start()
    dated.emit(created_at=LONG_AGO, payload="private")
    relay.wait_log("not today")
    dated.emit()
    assert len(read(dated.topic, 2)) == 2
    assert (relay.metric("relayd_errors_total", kind="prune"), relay.halted()) == (1, [])
    assert "private" not in relay.log
