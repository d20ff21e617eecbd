"""Loading the file, the environment and secret files, and what a mistake in each is told."""

import json
import subprocess
import sys
from datetime import timedelta

import pytest

from relayd.errors import ConfigError
from relayd.mapping.record import Unroutable
from relayd.postgres.mapping_versions import fingerprint
from relayd.settings.loading import load_settings
from tests.mapping.routed import table

EXAMPLE = """\
postgres:
  dsn: host=db
outboxes:
  orders:
    headers: {note: "é"}
"""


def test_two_variables_are_enough(monkeypatch):
    with pytest.raises(ConfigError, match="RELAYD_KAFKA__BOOTSTRAP_SERVERS"):
        load_settings(None)
    monkeypatch.setenv("RELAYD_POSTGRES__DSN", "postgresql://db/shop")
    monkeypatch.setenv("RELAYD_KAFKA__BOOTSTRAP_SERVERS", "a:1, b:2")
    monkeypatch.setenv("RELAYD_PORT", "tcp://set-by-kubernetes")
    settings = load_settings(None)
    assert (settings.kafka.bootstrap_servers, settings.postgres.publication) == ("a:1,b:2", "relayd")
    assert {name: outbox.table for name, outbox in settings.outboxes.items()} == {"default": "public.outbox"}


def test_an_empty_secret_file_leaves_the_files_setting(load, monkeypatch, tmp_path):
    (tmp_path / "RELAYD_POSTGRES__PASSWORD").write_text("\n")
    monkeypatch.setenv("RELAYD_SECRETS_DIR", str(tmp_path))
    assert load("postgres: {dsn: host=db, password: pw}").postgres.password.get_secret_value() == "pw"


def test_a_bad_default_address_is_blamed_on_its_variable(faults, monkeypatch):
    monkeypatch.setenv("RELAYD_DEFAULT_LISTEN", "9465")
    (fault,) = faults(EXAMPLE)
    assert fault.startswith("RELAYD_DEFAULT_LISTEN: http.listen: needs host:port")


def test_variables_beat_secret_files_which_beat_the_file(load, monkeypatch, tmp_path):
    (secrets := tmp_path / "secrets").mkdir()
    (secrets / "RELAYD_POSTGRES__PASSWORD").write_bytes(b'{"pw": 010} \r\n')
    (secrets / "relayd_postgres__slot").write_text("from_secret")
    (secrets / "RELAYD_KAFKA__PROPERTIES__SSL_KEY_PASSWORD").write_text("1.10\n")
    (secrets / "unrelated").write_bytes(b"\xff")
    monkeypatch.setenv("RELAYD_SECRETS_DIR", str(secrets))
    monkeypatch.setenv("RELAYD_POSTGRES__SLOT", "from_variable")
    monkeypatch.setenv("RELAYD_KAFKA__PROPERTIES", '{"linger.ms": 5, "socket.nagle.disable": true}')
    monkeypatch.setenv("RELAYD_OUTBOXES__MY_ORDERS__EXISTING_ROWS", "skip")
    monkeypatch.setenv("RELAYD_DELIVERY", "")
    settings = load("""
        postgres: {dsn: host=db, slot: from_file, password: "${PASSWORD}"}
        kafka: {properties: {batch.size: 1000, acks: all}}
        outboxes: {My-Orders: {table: t}}
    """)
    assert settings.postgres.password.get_secret_value() == '{"pw": 010} '
    assert (settings.postgres.slot, settings.postgres.dsn.get_secret_value()) == ("from_variable", "host=db")
    assert {name: value.get_secret_value() for name, value in settings.kafka.properties.items()} == {
        "batch.size": "1000",
        "ssl.key.password": "1.10",
        "linger.ms": "5",
        "socket.nagle.disable": "true",
    }
    assert settings.outboxes["My-Orders"].existing_rows == "skip"


@pytest.mark.parametrize(
    ("variable", "said"),
    [
        ("RELAYD_POSTGRES__PASWORD", "did you mean RELAYD_POSTGRES__PASSWORD?"),
        ("RELAYD_POSTGRESS__DSN", "did you mean RELAYD_POSTGRES__DSN?"),
        ("RELAYD_POSTGRES_DSN", "write RELAYD_POSTGRES__DSN"),
        ("RELAYD_DELIVERY", "needs 'at_least_once' or 'exactly_once'"),
        ("RELAYD_KAFKA__PROPERTIES__ACKS", "cannot be anything but all"),
        ("RELAYD_OUTBOXES__ORDER__KEY", "did you mean 'orders'?"),
        ("RELAYD_SECRETS_DIR", "cannot read"),
    ],
)
def test_a_wrong_variable_is_named(faults, monkeypatch, variable, said):
    monkeypatch.setenv(variable, "value")
    (problem,) = faults(EXAMPLE)
    assert problem.startswith(f"{variable}: ")
    assert said in problem


def test_every_fault_is_reported_at_once_with_its_line(faults):
    found = faults("""
        postgress: {}
        kafka:
          security.protocol: SSL
          properties: {lingr.ms: 4}
        delivery: exactly-once
        outboxes:
          a:
            key: {aggregateid}
            table: a
            table: b
            topic: x
            routes:
              - when: {type: {prefx: a}}
                topic: a b
    """)
    assert [problem.split(": ")[:2] for problem in found] == [
        ["relayd.yaml:1", "postgress"],
        ["relayd.yaml:3", "kafka.security.protocol"],
        ["relayd.yaml:4", "kafka.properties.lingr.ms"],
        ["relayd.yaml:5", "delivery"],
        ["relayd.yaml:8", "outboxes.a.key"],
        ["relayd.yaml:10", "outboxes.a.table"],
        ["relayd.yaml:11", "outboxes.a.topic"],
        ["relayd.yaml:13", "outboxes.a.routes[0].when.type.prefx"],
        ["relayd.yaml:14", "outboxes.a.routes[0].topic"],
    ]
    hints = [
        "'postgres'",
        "kafka.properties",
        "'linger.ms'",
        "'exactly_once'",
        "quotes",
        "line 9",
        "routes",
        "'prefix'",
        "legal",
    ]
    assert [hint for hint, problem in zip(hints, found, strict=True) if hint not in problem] == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("postgres: {dsn: 'postgresql://u:SECRET@[db/shop'}", "not a libpq connection string"),
        ("postgres: {dsn: 'postgresql://u:p@SECRET@db/shop'}", "percent-encode"),
        ("postgres: {dsn: 'postgresql://u:1/SECRET@db/shop'}", "percent-encode"),
        ("postgres: {dsn: 'jdbc:postgresql://db/shop?password=SECRET'}", "JDBC"),
        ("postgres: {dsn: 'host=db;password=SECRET'}", "spaces"),
        ("postgres: postgresql://u:SECRET@db/shop", "`key: value` pairs"),
        ("postgres: {password: [SECRET]}", "needs text"),
        ("postgres: {pasword: SECRET}", "'password'"),
        ("postgres: {password: '${SECRET}'}", "RELAYD_POSTGRES__PASSWORD"),
        ("postgres:\n  password: 'SECRET\n", "not valid YAML"),
        ("postgres:\n  password: *SECRET\n", "not valid YAML"),
        ("postgres:\n  password: !SECRET x\n", "in quotes"),
        ("postgres:\n  password: {SECRET}\n", "braces"),
        ("postgres:\n\tpassword: SECRET\n", "not tabs"),
        ("postgres:\n  password:\u00a0SECRET", "no-break space"),
        ("```yaml\npostgres: {}\n```", "Markdown fence"),
        ("outboxes: {a: {key: " + ".".join("a" * 34) + "}}", "key has over 32 steps"),
        (
            "outboxes: {a: {fields: {" + ", ".join(f"f{n + 1}: [f{n}, f{n}]" for n in range(30)) + "}}}",
            "simplify",
        ),
        ("outboxes: {a: {renamed_columns: {a: b, b: c, c: a}}}", "circle (a to b to c to a)"),
        ("outboxes: {a: {order_by: payload.n}}", "needs a column"),
        ("postgres: {slot: my-slot}", "lower-case"),
        ("kafka: {bootstrap_servers: 'http://u:SECRET@kafka'}", "host:port"),
        ("kafka: {properties: {sasl.jaas.config: SECRET}}", "Java client"),
        ("kafka: {properties: {security.protocol: SECRET}}", "librdkafka refuses"),
        ("http: {listen: 9465}", "host:port"),
        ("http: {listen: 'localhost:99999'}", "host:port"),
        ("shutdown_timeout: soon", "a number and a unit"),
        ("_env_file: x", "unknown key"),
        ("- a", "at its top"),
        ("a: 1\n---\nb: 2", "second YAML document"),
        ("outboxes:", "cannot be empty"),
        ("outboxes: {a: {}, b: {}}", "both read public.outbox"),
        ("outboxes: {a: {messages: m, table: t}}", "remove table"),
        ("outboxes:\n  a:\n    key:\n", "has no value"),
        ("outboxes:\n  a:\n    key: {a}.b\n", "in quotes"),
        ("outboxes: {a: {key: 'a..b'}}", "not a field"),
        ("outboxes: {a: {key: \"payload->>'id'\"}}", "dotted path"),
        ("outboxes: {a: {key: 'payload.items[0]'}}", "items.0"),
        ("outboxes: {a: {key: '{a'}}", "unmatched"),
        ("outboxes: {a: {key: {field: a, match: '(?<n>.)'}}}", "(?P<name>"),
        ("outboxes: {a: {key: {field: a, match: '(.)', replace: '{2}'}}}", "groups 0, 1"),
        ("outboxes: {a: {headers: {relayd-position: x}}}", "relayd's own"),
        ("outboxes: {a: {headers: {id: x}}}", "id_header"),
        ("outboxes: {a: {time_zone: Mars/Olympus}}", "time zone"),
        ("outboxes: {a: {retention: 7}}", "7d"),
        ("outboxes: {a: {routes: [{when: {a: b}}]}}", "needs a topic"),
        ("outboxes: {a: {routes: [{topic: a}, {topic: b}]}}", "never apply"),
        ("outboxes: {a: {routes: [{topic: __consumer_offsets}]}}", "internal"),
        ("a: &a [*a]", "levels"),
        ("a: " + "[" * 100 + "]" * 100, "levels"),
        (
            "a: &0 x\n" + "".join(f"k{n}: &{n + 1} [*{n}, *{n}, *{n}, *{n}]\n" for n in range(20)),
            "200,000 values",
        ),
        (b"postgres: {password: SECRET\xe9}", "UTF-8"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_one_mistake_gives_one_message_and_no_secret(faults, text, said):
    (problem,) = faults(text)
    assert problem.startswith("relayd.yaml")
    assert said in problem
    assert "SECRET" not in problem


@pytest.mark.parametrize(
    "setting",
    [
        *("acks: 1", "request.required.acks: 0", "topic.acks: 1", "enable.idempotence: false", "retries: 0"),
        *("message.send.max.retries: 1", "enable.gapless.guarantee: false", "message.timeout.ms: 5"),
        *("delivery.timeout.ms: 5", "transactional.id: t", "partitioner: random", "max.in.flight: 6"),
        *("delivery.report.only.error: true", "test.mock.num.brokers: 1", "metadata.broker.list: other"),
        *("bootstrap.servers: other", "queue.buffering.max.kbytes: 1", "isolation.level: read_uncommitted"),
    ],
)
def test_properties_that_would_break_the_promise(faults, setting):
    (problem,) = faults(f"kafka: {{properties: {{{setting}}}}}")
    assert f"kafka.properties.{setting.partition(':')[0]}: cannot be" in problem


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", " \r\n").encode(),
        f"---\n{EXAMPLE}---\n",
    ],
    ids=["bom", "utf-16", "crlf", "markers"],
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    assert load(saved) == load(EXAMPLE)


def test_anchors_units_and_empty_sections(load):
    settings = load("""
        x-shared: &shared {key: id, retention: 1d 12h}
        log:
        shutdown_timeout: 2m
        dead_letters: {max_bytes: 2MB}
        outboxes:
          a: {<<: *shared, key: other, existing_rows: {where: NOT sent}}
    """)
    outbox = settings.outboxes["a"]
    assert (outbox.key, outbox.retention.keep, outbox.existing_rows.where) == (
        "other",
        timedelta(hours=36),
        "NOT sent",
    )
    assert (settings.shutdown_timeout, settings.dead_letters.max_bytes) == (120, 2_000_000)


def test_a_written_null_changes_the_fingerprint(load):
    inherits, keyless = (
        load(f"outboxes: {{a: {{routes: [{{topic: t{key}}}]}}}}") for key in ("", ", key: null")
    )
    assert fingerprint(inherits.outboxes) != fingerprint(keyless.outboxes)


def test_start_up_does_not_import_what_it_may_not_need():
    script = (
        "import sys, pathlib; from relayd.settings.loading import load_settings; "
        "load_settings(pathlib.Path('config/relayd.yaml')); print({'jsonschema', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


WITH_SCHEMA = "outboxes: {a: {routes: [{topic: t, schema: schemas/order.json}]}}"


def write_schemas(directory, **schemas):
    (directory / "schemas").mkdir()
    for name, schema in schemas.items():
        (directory / "schemas" / f"{name}.json").write_text(json.dumps(schema), encoding="utf-8-sig")


@pytest.mark.parametrize("identity", [{}, {"$id": "https://schemas.invalid/order.json"}])
def test_a_payload_that_fails_its_schema_is_unroutable(load, tmp_path, identity):
    order = {
        "required": ["n"],
        "properties": {"n": {"type": "integer"}},
        "additionalProperties": {"$ref": "money.json#/$defs/m"},
    }
    write_schemas(tmp_path, order=identity | order, money={"$defs": {"m": {"multipleOf": 0.01}}})
    plan = load(WITH_SCHEMA).routers()["a"].plan(table()[0])
    (tmp_path / "schemas" / "money.json").unlink()

    def outcome(payload):
        try:
            return plan.route(table(payload=payload)[1], None)[2]
        except Unroutable as verdict:
            return verdict.cause, verdict.detail.removeprefix("outboxes.a.value: payload ")

    assert outcome('{"n": 1.0, "price": 19.99}') == b'{"n": 1.0, "price": 19.99}'
    assert outcome(None) is None
    assert outcome("{}") == ("schema", "fails schemas/order.json at #/required (n)")
    assert outcome('{"n": 1, "SECRET": 0.001}') == (
        "schema",
        "fails schemas/order.json at #/additionalProperties/multipleOf",
    )
    assert outcome('{"n": 1, "price": 1e999999}')[0] == "schema"
    assert outcome("{")[0] == "not_json"


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"$ref": "https://schemas.invalid/other.json"}, "fetches nothing"),
        ({"$ref": "#/$defs/gone"}, "in none of its files"),
        ({"$dynamicRef": "https://schemas.invalid/other.json#a"}, "fetches nothing"),
        ({"$ref": "#/components/a", "components": {"a": {"$ref": "#/gone"}}}, "in none of its files"),
        ({"$ref": "gone.json"}, "cannot read"),
        ({"type": "strng"}, "not a JSON Schema"),
        ([], "not a JSON Schema"),
    ],
)
def test_a_broken_schema_is_a_fault_of_the_config(faults, tmp_path, schema, said):
    write_schemas(tmp_path, order=schema)
    (problem,) = faults(WITH_SCHEMA)
    assert problem.startswith("relayd.yaml:1: outboxes.a.routes[0].schema: ")
    assert said in problem


@pytest.mark.parametrize("text", [b"", b" \r\n"])
def test_an_empty_file_does_not_mean_the_defaults(faults, text):
    (fault,) = faults(text)
    assert fault.startswith("relayd.yaml: is empty")


def test_a_tab_is_named_even_on_a_line_with_a_hole(faults):
    (fault,) = faults(b'outboxes:\n  a:\n\tkey: "{id}"\n')
    assert fault.endswith("indent with spaces, not tabs")
