"""No command on a copy of the database disturbs the original's relay."""

import json
import signal
import subprocess
import time

import pytest

from dev.postgres import Postgres
from dev.processes import wait_until
from tests.harness.damage import ordered
from tests.harness.database import Database
from tests.harness.topics import messages


def restored_dump(original, own):
    copy = Database(own(Postgres()), original.name).create()
    dump = original.postgres.tool("pg_dump", original.dsn)
    subprocess.run([copy.postgres.bin / "psql", "-qX", copy.dsn], input=dump, text=True, check=True)
    return copy


def cloned_server(original, own):
    return Database(own(original.postgres.clone()), original.name)


def test_a_copy_on_the_same_server_is_torn_down_without_the_originals_slot(private_outbox, relayd, read):
    original = private_outbox
    relay = relayd(original).start()
    relay.stop()
    copy = Database(original.postgres, f"{original.name}_copy").create(f"TEMPLATE {original.name}")
    relay.start()
    on_copy = relayd(original, {"postgres": {"dsn": copy.dsn}})

    assert "relayd teardown --force" in on_copy.refuse_to_start()
    on_copy.cli("teardown", "--force", "--yes")

    assert copy.value("SELECT to_regnamespace('relayd')") is None
    event = original.emit()
    original.wait_confirmed()
    assert [record.id for record in read(original.topic, 1)] == [event]
    assert relay.metric("relayd_errors_total") == 0


def writers(kafka, topic):
    found = messages(kafka, topic, isolation="read_uncommitted")
    return {json.loads(message.value())["epoch"] for message in found if message.value()}


@pytest.mark.slow_in("at_least_once")
@pytest.mark.parametrize(
    ("make_copy", "delivery"),
    [(restored_dump, "at_least_once"), (restored_dump, "exactly_once"), (cloned_server, "exactly_once")],
)
def test_commands_on_a_copy_leave_the_running_original_alone(
    private_outbox, kafka, own, relayd, read, make_copy, delivery
):
    original = private_outbox
    relay = relayd(original, ordered()).start()
    ids = [original.emit()]
    original.wait_confirmed()
    relay.stop()
    copy = make_copy(original, own)
    relay.start()
    epochs = writers(kafka, original.cursor_topic)
    on_copy = relayd(copy, ordered())

    advice = [on_copy.refuse_to_start(), on_copy.cli("check", expect=1).stdout]
    advice += [
        on_copy.cli("recover", *flags, expect=1).stderr
        for flags in (["--dry-run"], ["--yes", "--accept-unknown"])
    ]
    for message in advice:
        assert "this server replaces" in " ".join(message.split())
        assert "relayd teardown --force" in " ".join(message.split())
    on_copy.cli("replay", ids[0], "--yes", expect=1)
    removed = json.loads(on_copy.cli("teardown", "--force", "--yes", "--json").stdout)

    assert [what for what in removed["kept"] if original.cursor_topic in what]
    ids.append(original.emit())
    original.wait_confirmed()
    assert [record.id for record in read(original.topic, 2)] == ids
    assert writers(kafka, original.cursor_topic) == epochs
    assert relay.metric("relayd_errors_total") == 0


@pytest.mark.slow_in("at_least_once")
def test_a_copy_that_is_recovered_while_the_original_is_down_takes_a_cursor_topic_of_its_own(
    private_outbox, kafka, own, relayd, read, delivery
):
    original = private_outbox
    relay = relayd(original, ordered())
    relay.start().stop()
    copy = cloned_server(original, own)
    relay.start()
    ids = [original.emit("original")]
    original.wait_confirmed()
    relay.stop()
    epochs = writers(kafka, original.cursor_topic)

    on_copy = relayd(copy, ordered())
    assert "forked" in on_copy.refuse_to_start()
    assert original.cursor_topic in on_copy.cli("recover", "--yes", "--accept-unknown").stderr
    on_copy.start()

    assert copy.cursor_topic != original.cursor_topic
    assert writers(kafka, original.cursor_topic) == epochs
    relay.start()
    ids.append(original.emit("original"))
    original.wait_confirmed()
    assert [record.id for record in read(original.topic, 2)] == ids


def test_a_relay_that_lost_the_lock_while_it_watched_the_checkpoint_reports_no_fork(private_outbox, relayd):
    database = private_outbox
    first = relayd(database).start()
    first.stop()
    database.postgres.restart()
    second = relayd(database).spawn()
    wait_until(lambda: database.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"), "it took the lock")
    time.sleep(1)  # into the four seconds for which it watches
    second.send(signal.SIGSTOP)
    database.postgres.restart()
    first.start()
    database.emit()
    database.wait_confirmed()
    second.send(signal.SIGCONT)

    second.wait_ready()
    assert database.value("SELECT gap FROM relayd.slots") is None
