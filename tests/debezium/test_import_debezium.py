"""Reading connectors. The expected bytes are those that Debezium 3.7.1 sent; tests/debezium compares live."""

import json

import pytest
import yaml

from relayd.debezium.importer import import_debezium
from relayd.errors import ConfigError
from relayd.mapping import type_oids
from relayd.mapping.row import Column
from tests.mapping.routed import problems, route

STRING = "org.apache.kafka.connect.storage.StringConverter"
JSON = "org.apache.kafka.connect.json.JsonConverter"
CONNECTOR = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "database.hostname": "db",
    "database.port": 5432,
    "database.user": "cdc",
    "database.password": "SECRET",
    "database.dbname": "shop",
    "plugin.name": "pgoutput",
    "topic.prefix": "shop",
    "table.include.list": "public\\.outbox",
    "key.converter": STRING,
    "value.converter": JSON,
    "value.converter.schemas.enable": False,
    "transforms": "box",
    "transforms.box.type": "io.debezium.transforms.outbox.EventRouter",
}


def box(**options):
    return {f"transforms.box.{name.replace('_', '.')}": value for name, value in options.items()}


@pytest.fixture
def imported(tmp_path, load):
    """The printed text, which must load."""

    def imported(changes=None, *, text=None, worker=None, tables=()):
        (tmp_path / "connector").write_text(text or json.dumps(CONNECTOR | (changes or {})))
        (tmp_path / "worker").write_text(worker or "")
        printed = "".join(import_debezium(tmp_path / "connector", worker and tmp_path / "worker", tables))
        assert "SECRET" not in printed
        load(printed)
        return printed

    return imported


def outbox(printed):
    (only,) = yaml.safe_load(printed)["outboxes"].values()
    return only


def test_every_form_of_a_connector_gives_the_same_config(imported):
    flat = imported()
    assert yaml.safe_load(flat)["postgres"] == {
        "dsn": "postgresql://cdc@db:5432/shop",
        "slot": "debezium",
        "publication": "dbz_publication",
    }
    assert "RELAYD_POSTGRES__PASSWORD" in flat
    config = {name: value for name, value in CONNECTOR.items() if name != "connector.class"}
    strimzi = {"kind": "KafkaConnector", "spec": {"class": CONNECTOR["connector.class"], "config": config}}
    lines = (f"{name} = {str(value).replace(chr(92), chr(92) * 2)} \r\n" for name, value in CONNECTOR.items())
    forms = [
        json.dumps({"name": "c", "config": CONNECTOR}),
        yaml.safe_dump(strimzi),
        "\ufeff# c\r\n" + "".join(lines),
    ]
    assert [imported(text=form) for form in forms] == [flat] * 3


def test_a_converters_options_come_from_where_its_class_does(imported):
    worker = f"key.converter={JSON}\nkey.converter.schemas.enable=false\nvalue.converter={JSON}\n"
    printed = imported({"value.converter": None, "key.converter": JSON}, worker=worker)
    assert [outbox(printed)[slot]["debezium"] for slot in ("key", "value")] == ["json_with_schema"] * 2
    assert "value.converter.schemas.enable is ignored" in printed


def test_connections_are_copied_and_secrets_are_named(imported):
    worker = (
        "bootstrap.servers=a:1,b:2\nproducer.security.protocol=SASL_SSL\nproducer.sasl.mechanism=SCRAM-SHA-512\n"
        'producer.sasl.jaas.config=Module required password="SECRET";\nexactly.once.source.support=enabled\n'
    )
    changes = {
        "database.user": "${file:/s:user}",
        "database.sslmode": "verify-full",
        "database.sslpassword": "SECRET",
    }
    changes |= {"topic.creation.default.partitions": 6, "topic.creation.default.replication.factor": 3}
    printed = imported(changes, worker=worker)
    config = yaml.safe_load(printed)
    assert (config["postgres"]["dsn"], config["delivery"]) == (
        "postgresql://db:5432/shop?sslmode=verify-full",
        "exactly_once",
    )
    assert config["kafka"] == {
        "bootstrap_servers": "a:1,b:2",
        "properties": {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"},
        "create_topics": {"partitions": 6, "replication": 3},
    }
    assert "PGUSER" in printed
    assert "RELAYD_KAFKA__PASSWORD" in printed


def test_a_slot_of_another_plugin_is_not_adopted(imported):
    printed = imported({"plugin.name": None})
    assert "slot" not in yaml.safe_load(printed)["postgres"]
    assert "plugin.name is decoderbufs" in printed


def test_predicates_tables_and_messages(imported):
    shielded = box(predicate="p") | {
        "predicates.p.type": "x.TopicNameMatches",
        "predicates.p.pattern": r"shop\.public\.out.*",
    }
    beating = {
        "table.include.list": "public.outbox,public.beat",
        "heartbeat.action.query": "UPDATE beat SET at = now()",
    }
    assert outbox(imported(shielded | beating))["table"] == "public.outbox"
    with pytest.raises(ConfigError, match="no event router applies to orders"):
        imported(shielded | {"table.include.list": "public.outbox,public.orders"})
    assert outbox(imported({"table.include.list": ".*"}, tables=["App.Out"]))["table"] == '"App"."Out"'
    decoder = "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent"
    messages = {"transforms": "d, box", "transforms.d.type": decoder, "message.prefix.include.list": "events"}
    assert outbox(imported(messages | {"table.include.list": None}))["messages"] == "events"


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"key.converter": None}, "key.converter"),
        ({"value.converter": "io.confluent.connect.avro.AvroConverter"}, "value.converter"),
        ({"value.converter": "${env:CONVERTER}"}, "value.converter"),
        ({"transforms": "box,r", "transforms.r.type": "x.RegexRouter"}, "transforms.r.type"),
        ({"transforms": None}, "transforms"),
        ({"connector.class": "io.debezium.connector.mysql.MySqlConnector"}, "connector.class"),
        ({"table.include.list": "public.outbox_.*"}, "table.include.list"),
        ({"column.mask.with.3.chars": "public.outbox.payload"}, "column.mask.with.3.chars"),
        ({"time.precision.mode": "nanoseconds"}, "time.precision.mode"),
        ({"producer.override.partitioner.class": "x.Own"}, "producer.override.partitioner.class"),
        (
            {"value.converter": STRING} | box(table_expand_json_payload=True),
            "transforms.box.table.expand.json.payload",
        ),
        (box(route_topic_regex="[a-z&&[^b]]"), "transforms.box.route.topic.regex"),
        (box(route_topic_replacement="${env:TOPIC}"), "transforms.box.route.topic.replacement"),
        (
            box(table_fields_additional_placement="type:heder"),
            "transforms.box.table.fields.additional.placement",
        ),
    ],
)
def test_what_cannot_be_reproduced_names_its_setting(imported, changes, setting):
    with pytest.raises(ConfigError) as raised:
        imported(changes)
    (problem,) = raised.value.problems
    assert f"connector: {setting}: " in problem


def test_the_imported_mapping_sends_debeziums_records(imported):
    changes = box(
        route_topic_regex=r"(?<area>\w+)\.(.*)",
        route_topic_replacement="${area}.v$21",
        table_fields_additional_placement="type:header:eventType, type:envelope, n:partition",
        table_field_timestamp="ignored",
    )
    printed = imported(changes)
    record = route(
        outbox(printed),
        aggregatetype="a.b",
        payload=("jsonb", '{"a": "😀"}'),
        type=None,
        n="2",
        headers='{"h": 1}',
    )
    value = b'{"payload":"{\\"a\\": \\"\\uD83D\\uDE00\\"}","type":null}'
    assert record[:5] == (("a.vb1",), b"k", value, [("id", b"e1"), ("eventType", None)], 2)
    assert route(outbox(printed), type="t", n=None).topics == ("Order",)
    assert "transforms.box.table.field.timestamp is ignored" in printed


def typed(kind, modifier=-1, default=None):
    return Column("", getattr(type_oids, kind.upper()), modifier, default=default)


@pytest.mark.parametrize(
    ("column", "value", "schema", "payload"),
    [
        (
            typed("text", default="'it''s'::text"),
            None,
            '"string","optional":true,"default":"it\'s"',
            '"it\'s"',
        ),
        (typed("int8", default="nextval('s'::regclass)"), "3", '"int64","optional":true,"default":0', "3"),
        (typed("int4", default="(1 + 2)"), None, '"int32","optional":true', "null"),
        (typed("float8"), "12345678.9", '"double","optional":true', "1.23456789E7"),
        (typed("float4"), "1e+10", '"float","optional":true', "1.0E10"),
        (
            typed("time", 3),
            "03:04:05.12",
            '"int32","optional":true,"name":"io.debezium.time.Time","version":1',
            "11045120",
        ),
        (
            typed("timestamp", default="CURRENT_TIMESTAMP"),
            "infinity",
            '"int64","optional":true,"name":"io.debezium.time.MicroTimestamp","version":1,"default":0',
            "9223372036854775807",
        ),
        (
            typed("numeric", (10 << 16) + 4),
            "-200",
            '"bytes","optional":true,"name":"org.apache.kafka.connect.data.Decimal","version":1,'
            '"parameters":{"scale":"0","connect.decimal.precision":"10"}',
            '"/zg="',
        ),
    ],
)
def test_schemas_follow_the_columns_type_and_default(column, value, schema, payload):
    sent = route("value: {field: c, debezium: json_with_schema}", c=(column, value)).value
    assert sent.decode() == f'{{"schema":{{"type":{schema}}},"payload":{payload}}}'


def test_a_type_that_cannot_be_reproduced_is_a_problem():
    (problem,) = problems("key: {field: c, debezium: string}", c=(Column("", 1009), "{a}"))
    assert "cannot write the type of column 'c'" in problem


@pytest.mark.parametrize(
    ("payload", "sent"),
    [
        (
            '{"p": 10.50, "q": 12345678.9, "e": 1e2, "s": "\\/\\u001f"}',
            '{"p":10.5,"q":1.23456789E7,"e":100.0,"s":"/\\u001F"}',
        ),
        ('{"a": [1, "a"]}', '"{\\"a\\": [1, \\"a\\"]}"'),
        (" {}", '" {}"'),
        # From here on Debezium drops members, rounds, or crashes.
        ('{"b": null, "t": []}', '{"b":null,"t":[]}'),
        ('{"n": 0.12345678901234567890123}', '{"n":0.12345678901234567890123}'),
        ('{"i": [{"p": 1}, {"p": 1.5}]}', '{"i":[{"p":1},{"p":1.5}]}'),
    ],
)
def test_expansion(payload, sent):
    config = "value: {field: payload, debezium: {converter: json, expand_json: true}}"
    assert route(config, payload=payload).value.decode() == sent


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "is empty"),
        (f"```json\n{json.dumps(CONNECTOR)}\n```", "Markdown fence"),
        (f'connector.class="{CONNECTOR["connector.class"]}"', "keeps quotes"),
        ("kind: kafkaconnector\nspec: {class: x}", "found kind 'kafkaconnector'"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(imported, text, cause):
    with pytest.raises(ConfigError, match=cause):
        imported(text=text)


def test_a_missing_converter_is_one_problem(imported):
    with pytest.raises(ConfigError) as raised:
        imported({"value.converter": None} | box(table_expand_json_payload=True))
    (problem,) = raised.value.problems
    assert "--worker" in problem
