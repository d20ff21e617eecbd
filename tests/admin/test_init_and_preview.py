"""`relayd init` on tables of no known library, and `relayd preview`."""

import json

import psycopg
import pytest
import yaml
from psycopg.conninfo import make_conninfo

from relayd.admin.init import propose_config
from relayd.admin.preview import Preview
from relayd.admin.setup import set_up
from relayd.errors import CommandError, ConfigError


def test_init_guesses_from_the_columns_and_writes_no_secret(database, load):
    database.sql("""
        CREATE TABLE "Event Outbox" ("EventId" uuid, position bigserial, entity_id text, kind text, topic text,
            "the.body" jsonb, metadata jsonb, scheduled_at timestamptz, created_at timestamptz, published boolean);
        CREATE TABLE inbox (id uuid, aggregateid text, payload jsonb);
        INSERT INTO "Event Outbox" ("EventId", topic, entity_id) VALUES (gen_random_uuid(), 't', 'k')
    """)
    text = propose_config(
        load(f"postgres: {{dsn: '{database.dsn}?password=SECRET&sslpassword=SECRET'}}"), None
    )
    assert "SECRET" not in text
    assert yaml.safe_load(text)["outboxes"] == {
        "Event_Outbox": {
            "table": 'public."Event Outbox"',
            "id": "EventId",
            "key": "entity_id",
            "value": '"the.body"',
            "headers": {"type": "{kind}"},
            "headers_from": "metadata",
            "due": "scheduled_at",
            "order_by": "position",
            "routes": [{"topic": "{topic}"}],
        }
    }
    uncommented = text.replace("# existing_rows: {", "existing_rows: {")
    for line in ("retention:", "  keep:", "  column:"):
        uncommented = uncommented.replace(f"# {line}", line)
    preview = Preview(load(uncommented))
    outbox = preview.settings.outboxes["Event_Outbox"]
    preview.add_tables(None, outbox.existing_rows.where, 5)
    assert ([event.record[:2] for event in preview.events], outbox.retention.column) == (
        [(("t",), b"k")],
        "created_at",
    )


def test_init_does_not_choose_blindly(database, load):
    settings = load(f"postgres: {{dsn: '{database.dsn}'}}")
    with pytest.raises(CommandError, match="--create-table"):
        propose_config(settings, None)
    database.create_outbox("outbox_a")
    database.create_outbox("outbox_b")
    with pytest.raises(ConfigError, match=r"public\.outbox_a, public\.outbox_b\. Choose one with --table"):
        propose_config(settings, None)
    assert load(propose_config(settings, "OUTBOX_B")).outboxes["outbox_b"].table == "public.outbox_b"
    with pytest.raises(ConfigError, match=r"has no table outboxa. Did you mean 'public\.outbox_a'"):
        propose_config(settings, "outboxa")
    database.sql("CREATE TABLE w (id uuid, owner_id int, destination text, body bytea, message_type text)")
    with pytest.raises(CommandError, match="Wolverine"):
        propose_config(settings, "w")


def test_preview_shows_what_the_daemon_sends_and_changes_nothing(outbox, relayd, kafka, read, name):
    kafka.create_topic(name, 7, {"max.message.bytes": "2000"})
    routes = [{"when": {"type": "Debug"}, "drop": True}, {"topic": [name, "{aggregatetype}.copy"]}]
    relay = relayd(
        outbox, {"outboxes": {"default": {"routes": routes, "existing_rows": "skip", "order_by": "seq"}}}
    )

    def emit():
        for key in ("a", "é", "\x1b[2J"):
            outbox.emit(key, '{"n":  1.50}', headers='{"h": "v"}')

    emit()
    outbox.emit(type="Debug")
    outbox.emit(None)
    outbox.emit(payload="x" * 5000)
    shown = json.loads(relay.cli("preview", "--json").stdout)
    assert [(e["route"], e["outcome"], e.get("cause")) for e in shown if e.get("topic", name) == name] == [
        *[(1, "send", None)] * 3,
        (0, "drop", None),
        (1, "dead_letter", "null_key"),
        (1, "dead_letter", "too_large"),
    ]
    text = relay.cli("preview", "--where", "type LIKE 'Happ%' AND seq = 3")
    assert "routes[1]" in text.stdout
    assert "key         \\x1b[2J\n" in text.stdout
    assert f"Topic {name}.copy does not exist" in text.stderr
    assert (f"{name}.copy" in kafka.topics(), read(name), outbox.slot_state()) == (False, [], None)

    relay.start()
    emit()
    sent = {(r.partition, r.key.decode(), r.value.decode(), r.headers["h"].decode()) for r in read(name, 3)}
    assert sent == {(e["partition"], e["key"], e["value"], e["headers"]["h"]) for e in shown[:6:2]}


ROW = """{"id": "00000000-0000-4000-8000-00000000000A", "aggregatetype": "T", "aggregateid": 7,
 "payload": {"b":10.50,"a":[]}}""".replace("\n", "")


def previewed(settings, tmp_path, text):
    (path := tmp_path / "rows.json").write_text(text)
    preview = Preview(settings)
    preview.add_file(None, path, None)
    preview.place(3)
    return [(event.id[-1], *event.record[1:3], event.destinations[0].partition) for event in preview.events]


@pytest.mark.parametrize(
    "text", [f"[{ROW},\n{ROW}]", f"\ufeff{ROW}\r\n\r\n{ROW}\r\n", ROW.replace(", ", ",\n") * 2]
)
def test_preview_of_a_file_needs_no_server(load, tmp_path, text):
    assert previewed(load("{}"), tmp_path, text) == [("A", b"7", b'{"b":10.50,"a":[]}', 0)] * 2


def test_preview_gives_a_file_the_tables_types_and_never_writes(database, load, tmp_path):
    database.sql(
        "CREATE TABLE outbox (id uuid, aggregatetype text, aggregateid int, payload jsonb, n serial)"
    )
    settings = load(f"postgres: {{dsn: '{database.dsn}'}}")
    assert previewed(settings, tmp_path, ROW) == [("a", b"7", b'{"a": [], "b": 10.50}', 0)]
    for text, said in [
        ('{"Payload": 1}', "did you mean 'payload'"),
        ('{"id": 1}', "uuid"),
        ("[1]", "an object for each row"),
    ]:
        with pytest.raises(ConfigError, match=said):
            previewed(settings, tmp_path, text)
    database.sql("INSERT INTO outbox DEFAULT VALUES")
    for where in ("nextval('outbox_n_seq') > 0", "true); COMMIT; DELETE FROM outbox; SELECT (1", "nonsense"):
        with pytest.raises(ConfigError, match="--where"):
            Preview(settings).add_tables(None, where, 1)
    assert database.sql("SELECT n, (SELECT last_value FROM outbox_n_seq) FROM outbox") == [(1, 1)]


def test_init_keeps_the_name_that_set_up_recorded(database, load):
    settings = load(f"postgres: {{dsn: '{database.dsn}', slot: {database.slot}}}")
    set_up(settings, create_table=True, adopt=False, forget=[])
    database.sql("INSERT INTO outbox (aggregatetype, aggregateid, type) VALUES ('Order', '1', 'Placed')")
    text = propose_config(settings, None)
    assert list(load(text).outboxes) == ["default"]
    assert "existing_rows" not in text


def test_preview_shows_the_bytes_of_a_sql_ascii_database(database, load):
    name = f"{database.slot}_ascii"
    database.sql(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    dsn = make_conninfo(database.dsn, dbname=name)
    with psycopg.connect(dsn) as conn:
        conn.execute("CREATE TABLE outbox (id int, aggregatetype text, aggregateid text, payload text)")
        conn.execute(rb"INSERT INTO outbox VALUES (1, 'A', E'\xc3\xa9', E'caf\xe9')")
    preview = Preview(load(f"postgres: {{dsn: '{dsn}'}}"))
    preview.add_tables(None, "aggregateid = 'é'", 5)
    assert [event.record[1:3] for event in preview.events] == [("é".encode(), b"caf\xe9")]
