"""Rows go only once they are old enough and delivered."""

import json
import shlex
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


def attach(table, year, until=None):
    bounds = f"FROM ('{year}-01-01') TO ({until or repr(f'{year + 1}-01-01')})"
    return f"ALTER TABLE outbox ATTACH PARTITION {table} FOR VALUES {bounds}"


def doubted(relay):
    findings = json.loads(relay.cli("check", "--json").stdout)["findings"]
    return [finding["fix"] for finding in findings if finding["check"] == "attached_rows"]


@pytest.mark.core
def test_rows_that_came_with_a_partition_stay_until_an_operator_vouches(partitioned, relayd, read):
    database = partitioned
    relay = relayd(database, {"outboxes": {"default": {"retention": "2s", "order_by": "created_at"}}}).start()
    with database.connect(autocommit=False) as conn:
        # Made and attached by one transaction, and filled by a later one within it.
        conn.execute('CREATE TABLE "Whole" (LIKE outbox)')
        with conn.transaction():
            whole = database.emit("a", table='"Whole"', created_at=LONG_AGO, connection=conn)
        conn.execute(attach('"Whole"', 2001))
        # Pruned row by row, and its rows lie in a partition that has never been detached from it.
        conn.execute("CREATE TABLE nest (LIKE outbox) PARTITION BY HASH (id)")
        conn.execute("CREATE TABLE leaf PARTITION OF nest FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
        nested = database.emit("b", table="nest", created_at="2010-06-01", connection=conn)
        conn.execute(attach("nest", 2010, "MAXVALUE"))
        # The same place and transaction id as the others have.
        streamed = database.emit("c", created_at="1990-01-01", connection=conn)

    wait_pruned(relay, database, streamed)
    let_sweeps_pass(relay, database)
    assert ids(database) == {whole, nested}
    assert [record.id for record in read(database.topic)] == [streamed]
    assert relay.log.count("partition attached with rows") == 2
    assert relay.metric("relayd_errors_total", kind="prune")
    fixes = doubted(relay)
    assert len(fixes) == 2
    assert "not a partition" in relay.cli("setup", "--trust-partition", "outbox", expect=2).stderr

    relay.cli("replay", "--where", "tableoid = 'public.leaf'::regclass", "--yes")
    relay.cli("verify", "--repair", "--yes")
    for fix in fixes:
        relay.cli(*shlex.split(fix)[1:])
    relay.wait_for(lambda: not ids(database), "the rows were pruned")
    assert {record.id for record in read(database.topic)} == {streamed, whole, nested}


@pytest.mark.core
def test_partitions_that_brought_no_rows_are_pruned_unasked(partitioned, relayd):
    database = partitioned
    for table in ("joined", "premade", "returned"):
        database.sql(f"CREATE TABLE {table} (LIKE outbox)")
    database.sql(f"{attach('joined', 2001)}; {attach('returned', 2002)}")
    database.emit(created_at="2001-06-01")
    relay = relayd(database, {"outboxes": {"default": {"existing_rows": "skip"}}}).start()
    database.sql(attach("premade", 2003))
    noted = "SELECT attachments::text LIKE '%premade%' FROM relayd.outboxes"
    relay.wait_for(lambda: database.value(noted), "it was seen empty")
    relay.stop()
    database.sql("CREATE TABLE born PARTITION OF outbox FOR VALUES FROM ('2004-01-01') TO ('2005-01-01')")
    database.sql("ALTER TABLE outbox ALTER payload SET NOT NULL, ADD note text")
    database.emit(created_at="2003-06-01")
    database.emit(created_at="2004-06-01")
    database.sql("ALTER TABLE outbox DETACH PARTITION returned")
    unsent = database.emit(table="returned", created_at="2002-06-01")
    database.sql(attach("returned", 2002))
    database.sql("VACUUM (FULL, FREEZE) pg_attribute, pg_inherits")

    relay.configure(KEEP)
    relay.start().wait_for(lambda: relay.metric("relayd_partitions_pruned_total") >= 3, "they were dropped")

    assert ids(database) == {unsent}
    assert doubted(relay) == ["relayd setup --trust-partition public.returned"]


@pytest.mark.core
def test_ddl_that_was_rolled_back_earns_a_partition_no_trust(partitioned, relayd):
    database = partitioned
    database.sql("ALTER TABLE outbox ADD PRIMARY KEY (id, created_at), ADD CHECK (type <> '')")
    relay = relayd(database)
    relay.cli("setup")
    database.sql(
        """CREATE TABLE born PARTITION OF outbox (payload NOT NULL DEFAULT '')
           FOR VALUES FROM ('2000-01-01') TO ('2001-01-01')"""
    )
    database.emit(created_at="2000-06-01")
    undone = {
        "altered": "ALTER TABLE altered ALTER payload SET STATISTICS 5",
        "detached": "ALTER TABLE outbox DETACH PARTITION detached",
        "dropped": "DROP TABLE dropped",
    }
    for year, (table, statement) in enumerate(undone.items(), 2001):
        with database.connect(autocommit=False) as conn:
            conn.execute(f"CREATE TABLE {table} (LIKE outbox INCLUDING ALL)")
            database.emit(table=table, created_at=f"{year}-06-01", connection=conn)
            conn.execute(attach(table, year))
            conn.commit()
            conn.execute(statement)
            conn.rollback()

    fixes = [f"relayd setup --trust-partition public.{table}" for table in undone]
    assert doubted(relay) == fixes
    database.sql("VACUUM (FULL, FREEZE) pg_attribute, pg_inherits")
    assert doubted(relay) == fixes


def test_recover_keeps_trusting_partitions_that_a_restore_attached_anew(partitioned, relayd):
    database = partitioned
    relay = relayd(database, {"outboxes": {"default": {"order_by": "created_at"}}})
    relay.cli("setup")
    database.emit()
    database.drop_slots()
    database.sql("ALTER TABLE outbox DETACH PARTITION rest; ALTER TABLE outbox ATTACH PARTITION rest DEFAULT")
    relay.cli("recover", "--yes")
    assert doubted(relay) == []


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
