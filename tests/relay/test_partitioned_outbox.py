"""Rows that reach a partition without passing through the WAL, and rows that an UPDATE moves between partitions."""

import json
import re
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dev.processes import wait_until
from tests.harness.damage import expire, report

LONG_AGO = "2001-06-01"
PRUNING = {"outboxes": {"default": {"retention": "2s", "order_by": "created_at"}}}
COLUMNS = "id uuid, aggregatetype text, aggregateid text, type text, payload text"


@pytest.fixture
def partitioned(database):
    database.sql(
        f"""CREATE TABLE outbox ({COLUMNS}, created_at timestamptz DEFAULT now()) PARTITION BY RANGE (created_at);
            CREATE TABLE rest PARTITION OF outbox DEFAULT"""
    )
    return database


def ids(database):
    return {str(row[0]) for row in database.sql("SELECT id FROM outbox")}


def attach(table, year, until=None):
    bounds = f"FROM ('{year}-01-01') TO ({until or repr(f'{year + 1}-01-01')})"
    return f"ALTER TABLE outbox ATTACH PARTITION {table} FOR VALUES {bounds}"


def detaching(database):
    return database.value("SELECT bool_or(inhdetachpending) FROM pg_inherits")


def doubted(relay):
    findings = json.loads(relay.cli("check", "--json").stdout)["findings"]
    return [finding["fix"] for finding in findings if finding["check"] == "attached_rows"]


def trust_command(relay):
    (fault,) = json.loads(relay.cli("status", "--json", expect=1).stdout)["faults"]
    return shlex.split(re.search(r"`relayd (setup .*)`", fault["message"])[1])


@pytest.mark.core
def test_rows_that_came_with_a_partition_halt_it_until_they_are_sent(partitioned, kafka, relayd, read):
    database = partitioned
    kafka.create_topic(database.topic, 1)
    relay = relayd(database, PRUNING).start()
    for _ in range(3):
        database.emit("expires")
    streamed = database.emit("kept", created_at="2999-01-01")
    read(database.topic, 4)
    expire(kafka, database.topic, 3)  # so that old rows could pass for expired
    relay.wait_for(lambda: ids(database) == {streamed}, "the rows were pruned")
    with database.connect(autocommit=False) as conn:
        # Made and attached by one transaction, and filled by a later one within it.
        conn.execute('CREATE TABLE "Whole" (LIKE outbox)')
        with conn.transaction():
            whole = database.emit("a", table='"Whole"', created_at=LONG_AGO, connection=conn)
        conn.execute(attach('"Whole"', 2001))
        # Its rows lie in a partition that has never been detached from it.
        conn.execute("CREATE TABLE nest (LIKE outbox) PARTITION BY HASH (id)")
        conn.execute("CREATE TABLE leaf PARTITION OF nest FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
        nested = database.emit("b", table="nest", created_at="2010-06-01", connection=conn)
        conn.execute(attach("nest", 2010))
        later = database.emit("a", created_at="2001-07-01", connection=conn)
    past_attachment = database.wal_position()

    assert relay.wait_halted() == ["unstreamed_rows"]
    assert database.confirmed() < past_attachment
    assert "not a partition" in relay.cli("setup", "--trust-partition", "outbox", expect=2).stderr
    if database.postgres.version < 15:
        assert "relayd recover" in relay.cli(*trust_command(relay), expect=1).stderr
        relay.cli("recover", "--yes")
    else:
        relay.cli("verify", "--repair", "--yes")
        assert ids(database) == {streamed, whole, nested, later}
        relay.cli(*trust_command(relay))
    last = database.emit("a", created_at="2999-08-01")

    relay.wait_for(lambda: ids(database) == {streamed, last}, "the rows were pruned")
    sent = [record.id for record in read(database.topic, 5)]
    sent.remove(nested)  # of another key
    assert sent == [streamed, whole, later, last]


@pytest.mark.core
def test_a_table_that_was_emptied_before_it_was_attached_loses_nothing(partitioned, relayd, read):
    database = partitioned
    relay = relayd(database, {"outboxes": {"default": {"order_by": "created_at"}}}).start()
    database.sql("CREATE TABLE used (LIKE outbox)")
    database.emit(table="used")
    database.sql("TRUNCATE used")
    database.wait_confirmed()
    database.sql(attach("used", 2001))
    event = database.emit(created_at=LONG_AGO)
    if database.postgres.version < 15:
        assert relay.wait_halted() == ["unstreamed_rows"]
        relay.cli("recover", "--yes")
    assert [record.id for record in read(database.topic, 1)] == [event]


@pytest.mark.core
@pytest.mark.parametrize("table", ["partition", "partition without TOAST", "in a publication for all tables"])
def test_an_unlogged_load_halts_it_and_other_rewrites_do_not(database, relayd, read, table):
    columns = COLUMNS.replace("text", "varchar(20)") if "TOAST" in table else COLUMNS
    create, leaf = f"CREATE TABLE outbox ({columns}, created_at timestamptz DEFAULT now())", "outbox"
    if "publication" in table:
        database.sql(f"{create}; CREATE PUBLICATION {database.name} FOR ALL TABLES WITH (publish = 'insert')")
    else:
        database.sql(
            f"{create} PARTITION BY RANGE (created_at); CREATE TABLE rest PARTITION OF outbox DEFAULT"
        )
        leaf = "rest"
    database.sql(f"CREATE INDEX by_time ON {leaf} (created_at)")
    relay = relayd(database, PRUNING).start()
    delivered = []
    bystander = database.connect(autocommit=False)  # an open transaction, older than every row
    bystander.execute("SELECT pg_current_xact_id()")
    for rewrite in [f"TRUNCATE {leaf}", f"VACUUM FULL {leaf}", f"CLUSTER {leaf} USING by_time"]:
        delivered.append(database.emit(created_at="2999-01-01"))
        database.wait_confirmed()
        database.sql(rewrite)
    database.wait_confirmed()
    bystander.close()
    database.sql(f"TRUNCATE {leaf}")
    delivered.append(database.emit(created_at="2999-01-01"))
    database.wait_confirmed()
    assert relay.metric("relayd_errors_total") == 0
    relay.stop()
    database.sql(f"VACUUM FULL {leaf}")
    relay.start()
    assert relay.metric("relayd_errors_total") == 0

    with database.connect(autocommit=False) as conn:
        conn.execute(f"ALTER TABLE {leaf} SET UNLOGGED")
        loaded = database.emit("loaded", created_at=LONG_AGO, connection=conn)
        conn.execute(f"ALTER TABLE {leaf} SET LOGGED")
        with conn.transaction():  # replaces the transaction id in pg_class
            conn.execute(f"GRANT SELECT ON {leaf} TO PUBLIC")

    assert relay.wait_halted() == ["unstreamed_rows"]
    relay.stop()
    database.sql(f"VACUUM FULL {leaf}")
    assert "unstreamed_rows" in relay.refuse_to_start()
    assert loaded in ids(database)
    assert [record.id for record in read(database.topic)] == delivered
    assert report(relay, "verify", expect=1)["counts"] == {"delivered": 1, "missing": 1}


@pytest.mark.core
def test_partitions_that_brought_no_rows_halt_nothing(partitioned, relayd, read):
    database = partitioned
    for table in ("joined", "premade", "late", "returned"):
        database.sql(f"CREATE TABLE {table} (LIKE outbox)")
    database.sql(f"{attach('joined', 2001)}; {attach('returned', 2002)}")
    database.emit(created_at=LONG_AGO)
    relay = relayd(database, {"outboxes": {"default": {"existing_rows": "skip"}}}).start()
    database.sql(attach("premade", 2003))
    database.wait_confirmed()
    relay.stop()
    database.sql("CREATE TABLE born PARTITION OF outbox FOR VALUES FROM ('2004-01-01') TO ('2005-01-01')")
    database.sql(attach("late", 2005))  # as pg_partman does; its rows are all in the slot
    database.sql("ALTER TABLE outbox ALTER payload SET NOT NULL, ADD note text")
    events = [database.emit(created_at=f"{year}-06-01") for year in (2003, 2004, 2005)]
    database.sql("UPDATE outbox SET note = 'seen' WHERE tableoid = 'late'::regclass")  # it has no primary key
    database.sql("VACUUM (FULL, FREEZE) pg_attribute, pg_inherits")

    relay.configure(PRUNING)
    relay.start().wait_for(lambda: relay.metric("relayd_partitions_pruned_total") == 5, "they were dropped")

    assert [record.id for record in read(database.topic)] == events
    assert relay.metric("relayd_errors_total") == 0


@pytest.mark.core
def test_rows_written_during_a_concurrent_detach_halt_it(database, relayd, read):
    database.sql(
        f"""CREATE TABLE outbox ({COLUMNS}, created_at timestamptz DEFAULT now()) PARTITION BY RANGE (created_at);
            CREATE TABLE idle (LIKE outbox); {attach("idle", 2001)};
            CREATE TABLE busy (LIKE outbox); {attach("busy", 2002, "MAXVALUE")}"""
    )
    relay = relayd(database, {"outboxes": {"default": {"order_by": "created_at"}}}).start()
    events = [database.emit("old", created_at=LONG_AGO)]
    database.wait_confirmed()
    with ThreadPoolExecutor() as pool, database.connect(autocommit=False) as reader:
        reader.execute("TABLE outbox")  # as pg_dump would; the detach waits for it, and the relay does not
        detach = pool.submit(database.sql, "ALTER TABLE outbox DETACH PARTITION idle CONCURRENTLY")
        wait_until(lambda: detaching(database), "it has begun")
        events.append(database.emit("k", created_at="2002-01-01"))
        database.wait_confirmed()
    detach.result()
    database.wait_confirmed()
    assert relay.metric("relayd_errors_total") == 0

    with ThreadPoolExecutor() as pool, database.connect(autocommit=False) as conn:
        conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        conn.execute("SELECT FROM outbox WHERE false")
        detach = pool.submit(database.sql, "ALTER TABLE outbox DETACH PARTITION busy CONCURRENTLY")
        wait_until(lambda: detaching(database), "it has begun")
        database.wait_confirmed()  # the relay has reviewed the partition, and found no writer
        events.append(database.emit("k", created_at="2002-01-02", connection=conn))
    detach.result()

    assert relay.wait_halted() == ["unstreamed_rows"]
    assert [record.id for record in read(database.topic)] == events[:2]
    database.sql(attach("busy", 2002, "MAXVALUE"))
    database.sql(attach("idle", 2001))  # or its event is one that no row accounts for
    relay.cli("recover", "--yes")
    relay.wait_ready()
    assert [record.id for record in read(database.topic, 3)] == events


def test_a_row_that_bypassed_the_wal_does_not_overtake_one_in_the_slot(partitioned, relayd, read, delivery):
    database = partitioned
    relay = relayd(database, {"outboxes": {"default": {"order_by": "created_at"}}}).start()
    events = [database.emit("k", created_at="2000-01-01")]
    database.wait_confirmed()
    relay.stop()
    events.append(database.emit("k", created_at="2000-01-02"))
    database.sql("CREATE TABLE filled (LIKE outbox)")
    events.append(database.emit("k", table="filled", created_at=LONG_AGO))
    database.sql(attach("filled", 2001))
    events.append(database.emit("k", created_at="2003-01-01"))
    assert "unstreamed_rows" in relay.refuse_to_start()

    assert "would overtake" in relay.cli("verify", "--repair", "--yes", expect=1).stderr
    relay.cli("recover", "--yes")
    relay.start()
    database.wait_confirmed()
    assert [record.id for record in read(database.topic, 4)] == events


def test_a_partition_that_comes_back_with_rows_halts_it_until_it_is_detached(partitioned, relayd):
    database = partitioned
    relay = relayd(database, PRUNING)
    relay.cli("setup")
    database.sql("ALTER TABLE outbox DETACH PARTITION rest")
    database.emit(table="rest")
    database.sql("ALTER TABLE outbox ATTACH PARTITION rest DEFAULT")
    assert "public.rest may hold rows" in relay.refuse_to_start()

    database.sql("ALTER TABLE outbox DETACH PARTITION rest")
    relay.start()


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


def test_recover_settles_the_partitions_too(partitioned, relayd):
    database = partitioned
    relay = relayd(database, {"outboxes": {"default": {"order_by": "created_at"}}})
    relay.cli("setup")
    database.emit()
    database.drop_slots()
    database.sql("ALTER TABLE outbox DETACH PARTITION rest; ALTER TABLE outbox ATTACH PARTITION rest DEFAULT")
    relay.cli("recover", "--yes")
    assert doubted(relay) == []
    relay.start()


@pytest.mark.core
@pytest.mark.parametrize(
    ("column", "new", "handled", "said"),
    [
        ("done boolean NOT NULL DEFAULT false", "false", "true", {"done": False}),
        ("st text NOT NULL DEFAULT 'new'", "'new'", "'sent'", {"st": "new"}),
        ("handled timestamptz", "NULL", "now()", {"handled": None}),
        (
            "acked_at timestamptz NOT NULL DEFAULT 'epoch'",
            "'epoch'",
            "now()",
            {"acked_at": "1970-01-01 00:00:00+00"},
        ),
    ],
    ids=["flag", "status", "nullable time", "time with a default"],
)
def test_a_row_that_an_update_moves_is_not_sent_again(database, relayd, read, column, new, handled, said):
    (name,) = said
    database.sql(
        f"""CREATE TABLE outbox ({COLUMNS}, seq serial, {column}) PARTITION BY LIST ({name});
            CREATE TABLE fresh PARTITION OF outbox FOR VALUES IN ({new});
            CREATE TABLE rest PARTITION OF outbox DEFAULT"""
    )
    relay = relayd(database, {"outboxes": {"default": {"order_by": "seq", "existing_rows": "publish"}}})
    assert f"new_rows: {{{name}: " in relay.refuse_to_start()
    assert database.slot_state() is None

    def handle(event):
        database.sql(f"UPDATE outbox SET {name} = {handled} WHERE id = %s", [event])

    events = [database.emit()]
    relay.configure({"outboxes": {"default": {"new_rows": said}}})
    relay.cli("setup")
    handle(events[0])  # the backfill must not leave it to the stream
    relay.start()
    events += [database.emit(), database.emit()]
    handle(events[1])
    database.wait_confirmed()

    assert [record.id for record in read(database.topic, 3)] == events
    assert report(relay, "verify")["counts"] == {"delivered": 3}


def test_a_state_that_becomes_a_partition_key_later_halts_it(partitioned, relayd):
    database = partitioned
    database.sql("ALTER TABLE outbox ADD status text")
    relay = relayd(database).start()
    database.sql(
        """CREATE TABLE split PARTITION OF outbox FOR VALUES FROM ('2001-01-01') TO ('2002-01-01')
           PARTITION BY LIST ((status IS NULL))"""
    )
    assert relay.wait_halted() == ["moving_rows"]

    relay.configure({"outboxes": {"default": {"new_rows": "all"}}})
    relay.send(signal.SIGHUP)
    relay.wait_ready()
