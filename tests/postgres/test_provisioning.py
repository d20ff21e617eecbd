"""The first start, `relayd setup`, and later changes to the set of outboxes."""

import importlib.metadata
import subprocess
from types import SimpleNamespace

import pytest

from dev.postgres import Postgres
from dev.processes import HOST, free_port, wait_until
from tests.harness.database import Database
from tests.harness.relay import PROGRAM

pytestmark = pytest.mark.core

SECOND = {"outboxes": {"default": {}, "second": {"table": "public.second"}}}


def provisioned(database):
    slot = database.slot_state()
    return {
        "slot": slot and (slot.plugin, slot.temporary, getattr(slot, "failover", None)),
        "slots": database.value(
            "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"
        ),
        "publications": database.sql(
            "SELECT pubname, pubinsert, pubupdate OR pubdelete OR pubtruncate, pubviaroot FROM pg_publication"
        ),
        "tables": published(database),
    }


def published(database):
    return [table for (table,) in database.sql("SELECT tablename FROM pg_publication_tables ORDER BY 1")]


def complete(database):
    return {
        "slot": ("pgoutput", False, True if database.postgres.version >= 17 else None),
        "slots": 1,
        "publications": [(database.slot, True, False, True)],
        "tables": ["outbox"],
    }


NOTHING = {"slot": None, "slots": 0, "publications": [], "tables": []}


def as_role(database, attributes):
    database.sql(f"CREATE ROLE {database.name} LOGIN {attributes}")
    return {"postgres": {"dsn": database.postgres.dsn(database.name, user=database.name)}}


def assert_relays(database, read):
    event_id = database.emit()
    database.wait_confirmed()
    assert [record.id for record in read(database.topic, 1)] == [event_id]


def test_version():
    printed = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, check=True).stdout
    assert importlib.metadata.version("relayd") in printed


def test_setup_makes_the_table_and_may_be_repeated(database, relayd, read):
    relay = relayd(database)
    relay.cli("setup", "--create-table")
    assert provisioned(database) == complete(database)
    event_id = database.emit()

    relay.cli("setup", "--create-table")
    relay.start()

    assert provisioned(database) == complete(database)
    assert [record.id for record in read(database.topic, 1)] == [event_id]
    columns = database.sql("SELECT column_name FROM information_schema.columns WHERE table_name = 'outbox'")
    expected = {"id", "aggregatetype", "aggregateid", "type", "payload", "headers", "created_at", "seq"}
    assert {column for (column,) in columns} == expected


def test_run_does_not_make_the_table(database, relayd):
    done = relayd(database).cli("run", expect=None)
    assert done.returncode in (1, 2)
    assert "--create-table" in done.stderr
    assert provisioned(database) == NOTHING


def test_a_mistyped_kafka_address_leaves_nothing_behind(outbox, relayd):
    nowhere = SimpleNamespace(bootstrap_servers=f"{HOST}:{free_port()}")
    relay = relayd(outbox, {"kafka": {"stall_timeout": 1}}, kafka=nowhere).spawn()
    relay.wait_for(lambda: relay.metric("relayd_errors_total") >= 2, "it had tried twice")
    assert nowhere.bootstrap_servers in relay.log
    assert (relay.get("/healthz")[0], relay.get("/readyz")[0]) == (200, 503)
    relay.stop()
    assert provisioned(outbox) == NOTHING


def test_replicas_that_start_together_provision_once(outbox, relayd, read, delivery):
    relays = [relayd(outbox).spawn() for _ in range(3)]
    for relay in relays:
        relay.wait_ready()
    assert_relays(outbox, read)
    assert sum(relay.active for relay in relays) == 1
    assert provisioned(outbox) == complete(outbox)


@pytest.mark.parametrize("slot_survives", [False, True], ids=["before the slot", "just after the slot"])
def test_a_crash_part_way_is_finished_by_the_next_start(private_outbox, relayd, read, slot_survives):
    """Creating a slot waits for every open writer, which holds the first start at that step."""
    database, relay = private_outbox, relayd(private_outbox)
    with database.connect(autocommit=False) as writer:
        writer.execute("SELECT pg_current_xact_id()")
        relay.spawn()
        waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'transactionid'"
        ((backend,),) = relay.wait_for(lambda: database.sql(waiting), "it began to create the slot")
        relay.kill()
        if not slot_survives:
            database.sql("SELECT pg_terminate_backend(%s, 60000)", [backend])

    relay.start()

    assert_relays(database, read)
    assert provisioned(database) == complete(database)


def test_it_needs_no_superuser(outbox, relayd, read):
    config = as_role(outbox, "REPLICATION")
    outbox.sql(f"GRANT CREATE ON DATABASE {outbox.name} TO {outbox.name}")
    outbox.sql(f"ALTER TABLE outbox OWNER TO {outbox.name}")
    relayd(outbox, config).start()
    assert_relays(outbox, read)


def test_a_role_that_may_not_provision_gets_sql_that_a_dba_can_run(outbox, relayd, read):
    relay = relayd(outbox, as_role(outbox, "REPLICATION"))
    assert "CREATE PUBLICATION" in relay.refuse_to_start()
    script = relay.cli("setup", "--print-sql").stdout
    assert provisioned(outbox) == NOTHING

    psql = [outbox.postgres.bin / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", outbox.dsn]
    subprocess.run(psql, input=script, text=True, check=True)
    relay.start()

    assert_relays(outbox, read)
    assert provisioned(outbox) == complete(outbox)


def test_a_role_that_may_not_replicate_is_told_so(outbox, relayd):
    assert "replication" in relayd(outbox, as_role(outbox, "")).refuse_to_start().lower()
    assert outbox.slot_state() is None


def test_a_server_without_logical_wal_is_named_as_the_cause(own, name, relayd):
    database = Database(own(Postgres(settings={"wal_level": "replica"})), name).create()
    database.create_outbox()
    assert "wal_level" in relayd(database).refuse_to_start()


def test_existing_rows_need_a_decision(outbox, relayd, read):
    outbox.emit(payload="old")
    relay = relayd(outbox)
    for _ in range(2):
        said = relay.refuse_to_start()
        assert all(word in said for word in ["existing_rows", "skip", "publish"])
    assert outbox.slot_state() is None

    relay.configure({"outboxes": {"default": {"existing_rows": "skip"}}})
    relay.start()

    assert_relays(outbox, read)


@pytest.mark.parametrize("joins_later", [False, True], ids=["first start", "new table"])
def test_a_row_that_commits_while_its_table_joins_does_not_slip_by(private_outbox, relayd, read, joins_later):
    database, relay, table = private_outbox, relayd(private_outbox), "outbox"
    if joins_later:
        relay.cli("setup")
        database.create_outbox(table := "second")
        relay.configure(SECOND)
    with database.connect(autocommit=False) as writer:
        event_id = database.emit(table=table, connection=writer)
        relay.spawn()
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
        wait_until(lambda: database.sql(waiting) or relay.active)

    def settled():
        refused = "existing_rows" in relay.log and (not relay.running or relay.halted())
        return refused or [record.id for record in read(database.topic)] == [event_id]

    wait_until(settled, "the row to be either delivered or reported as existing", timeout=30)


def test_only_the_slots_holder_adds_a_new_table(outbox, relayd, read):
    holder = relayd(outbox).start()
    outbox.create_outbox("second")
    successor = relayd(outbox, SECOND).spawn().wait_ready()
    assert published(outbox) == ["outbox"]

    holder.stop()
    successor.wait_active()

    assert published(outbox) == ["outbox", "second"]
    ids = [outbox.emit(table="second"), outbox.emit()]
    assert [record.id for record in read(outbox.topic, 2)] == ids


def test_a_new_table_with_rows_needs_a_decision_too(outbox, relayd):
    relayd(outbox).cli("setup")
    outbox.create_outbox("second")
    outbox.emit(table="second")
    relay = relayd(outbox, SECOND)
    for _ in range(2):
        assert "existing_rows" in relay.refuse_to_start()


def test_an_outbox_missing_from_the_config_must_be_forgotten(outbox, relayd, read):
    outbox.create_outbox("second")
    relayd(outbox, SECOND).cli("setup")
    confirmed = outbox.confirmed()
    outbox.emit(table="second")
    relay = relayd(outbox)
    assert "--forget" in relay.refuse_to_start()
    assert outbox.confirmed() == confirmed

    relay.cli("setup", "--forget", "second")
    relay.start()

    assert published(outbox) == ["outbox"]
    assert_relays(outbox, read)
