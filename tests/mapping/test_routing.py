"""The field language, one row at a time."""

import json
import time
import tracemalloc

import pytest

from relayd.mapping import functions, type_oids
from relayd.mapping.position_headers import position_headers
from relayd.mapping.record import Unroutable
from relayd.mapping.row import MESSAGE_COLUMNS, Column
from tests.mapping.routed import problems, route, router, table, verdict

EXACT = '{"big": 123456789012345678901234567890, "price": 10.50, "none": null, "list": [], "e": 1E+400}'


def test_defaults_are_debeziums_columns():
    record = route(payload='{"a":  1}', type="Placed", headers='{"tenant": "é", "n": 1.50, "z": null}')
    headers = [("id", b"e1"), ("type", b"Placed"), ("tenant", "é".encode()), ("n", b"1.50"), ("z", None)]
    assert record[:6] == (("outbox.event.Order",), b"k", b'{"a":  1}', headers, -1, 0)


def test_optional_columns_may_be_missing_or_null():
    assert problems() == []
    assert route().headers == route(type=None, headers=None).headers == [("id", b"e1")]


def test_position_is_the_last_header():
    layout, row = table()
    assert router("").plan(layout).route(row, position_headers(b"P", 1.000001))[3] == [
        ("id", b"e1"),
        ("relayd-commit-time", b"1000001"),
        ("relayd-position", b"P"),
    ]


def test_only_the_columns_read_are_needed():
    assert router("").plan(table(other="x", type="t")[0]).needs == {0, 1, 2, 3, 5}


def test_row_data_cannot_overwrite_own_or_named_headers():
    extra = {
        "id": "x",
        "Relayd-Position": "x",
        "relayd-replay": "x",
        "type": "x",
        "_a": "x",
        "b": "x",
        "c": "kept",
    }
    record = route("exclude_headers: [_*, b]", type="T", headers=json.dumps(extra))
    assert record.headers == [("id", b"e1"), ("type", b"T"), ("c", b"kept")]


def test_route_headers_apply_over_the_outboxs():
    config = """
        id_header: event-id
        headers: {a: one, b: two, c: three}
        routes: [{topic: t, headers: {b: "{aggregateid}!", c: null, d: "{payload.absent}"}}]
    """
    assert route(config).headers == [("event-id", b"e1"), ("a", b"one"), ("b", b"k!")]


@pytest.mark.parametrize("kind", ["json", "jsonb", "text", "bytea"])
def test_paths_reach_into_any_column_that_holds_json(kind):
    text = '{"order": {"id": "\\u00e9", "a.b \\"c\\"": [7, {"sku": 1.10}]}, "data": ' + EXACT + "}"
    payload = (kind, "\\x" + text.encode().hex() if kind == "bytea" else text)
    config = {
        "key": "payload.order.id",
        "value": "payload.data",
        "headers": {"sku": '{payload.order."a.b ""c""".1.sku}'},
    }
    record = route(config, payload=payload)
    assert (record.key, record.value, record.headers[1]) == ("é".encode(), EXACT.encode(), ("sku", b"1.10"))


def test_a_document_is_parsed_once_and_only_when_needed(monkeypatch):
    calls = []
    members = functions.members
    monkeypatch.setattr(functions, "members", lambda *given: calls.append(given) or members(*given))
    config = """
        routes:
          - {when: {payload.a: 1, aggregatetype: Order}, topic: "t{payload.b}", key: payload.c}
          - {topic: other}
    """
    assert route(config, aggregatetype="Blob", payload="not JSON").topics == ("other",)
    assert calls == []
    assert route(config, payload='{"a": 1, "b": 2, "c": 3}')[:2] == (("t2",), b"3")
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("payload", "key"),
    [
        ('{"a": "x", "b": "y"}', b"x"),
        ('{"a": "", "b": 0}', b"0"),
        ('{"a": null}', b"k"),
        ("[]", b"k"),
        (None, b"k"),
    ],
)
def test_a_list_gives_the_first_field_with_a_value(payload, key):
    assert route("key: [payload.a, payload.b, aggregateid]", payload=payload).key == key


@pytest.mark.parametrize(
    ("when", "column", "matches"),
    [
        ("no", "no", True),
        ("010", "010", True),
        ("010", "8", False),
        ("1.10", "1.10", True),
        ("2024-01-01", "2024-01-01", True),
        ("[a, null]", None, True),
        ("null", "null", False),
        ("true", ("bool", "t"), True),
        ("no", ("bool", "f"), True),
        ("true", ("bool", "f"), False),
        ("A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"), True),
        ("AB", (Column("", type_oids.BPCHAR, 8), "AB  "), True),
        ("{not: [a, b]}", "a", False),
        ("{not: a}", None, True),
        ("{not: null}", None, False),
        ("{prefix: [x, ab]}", "abc", True),
        ("{prefix: ab}", None, False),
        ("{matches: 'a.'}", "aé", True),
        ("{matches: 'a.'}", "abc", False),
        ("{present: true}", "", False),
        ("{present: false}", None, True),
        ("{prefix: a, not: ab}", "ab", False),
    ],
)
def test_conditions(when, column, matches):
    config = f"routes: [{{when: {{c: {when}}}, topic: t}}, {{drop: true}}]"
    assert problems(config, c=column) == []
    assert (route(config, c=column) is not None) == matches


def test_a_condition_that_can_never_hold_is_a_problem():
    config = "routes: [{when: {n: 010, b: maybe}, topic: t}]"
    assert [p.partition(". ")[0] for p in problems(config, n=("int4", "8"), b=("bool", "t"))] == [
        "outboxes.o.routes[0].when: n is an integer, so it is never '010'",
        "outboxes.o.routes[0].when: b is a boolean, so it is never 'maybe'",
    ]


@pytest.mark.parametrize(
    ("value", "column", "expected"),
    [
        ("{field: c, decode: base64}", "+/8=", b"\xfb\xff"),
        ("{field: c, decode: base64}", "-_8", b"\xfb\xff"),
        ("{field: c, encode: base64}", ("bytea", "\\xfbff"), b"+/8="),
        ("{field: c, encode: int64}", "258", b"\0\0\0\0\0\0\1\2"),
        ("{field: c, encode: lower}", "ÉCLAIR", "éclair".encode()),
        ("{field: c, encode: json_string}", '{"a": 1}', b'"{\\"a\\": 1}"'),
        ("{field: c.s, encode: json}", '{"s": "x"}', b'"x"'),
        ("{field: c, encode: rfc3339}", "2024-01-02 03:04:05.12+01", b"2024-01-02T02:04:05.120000Z"),
        ("{field: c, match: '.*\\.(\\w+)'}", "a.b.Order", b"Order"),
        ("{field: c, match: '(?P<a>.)-(.)', replace: '{2}{a}{{}}'}", "x-y", b"yx{}"),
        ("{field: c, lookup: {no: Norway}}", "no", b"Norway"),
        ("{field: c, lookup: {no: Norway}, default: '{c}?'}", "se", b"se?"),
        ("'100%-{c}'", "%s", b"100%-%s"),
        (
            "{field: c, decode: properties}",
            "#c\n a\\:b = \\u00e9\\\n  x\r\nd",
            '{"a:b":"éx","d":""}'.encode(),
        ),
    ],
)
def test_steps(value, column, expected):
    assert route(f"value: {value}", c=column).value == expected


def test_an_object_embeds_each_part_by_its_type():
    config = {
        "value": {"object": {n: n for n in ["j", "t", "i", "f", "b", "x", "at", "z"]} | {"%p": "j.price"}}
    }
    columns = {
        "j": ("jsonb", EXACT),
        "t": '"q"',
        "i": ("int8", "-1"),
        "f": ("float8", "NaN"),
        "b": ("bool", "t"),
    }
    columns |= {"x": ("bytea", "\\x01"), "at": ("timestamptz", "2024-01-02 03:04:05+00"), "z": None}
    assert route(config, **columns).value.decode() == (
        '{"j":' + EXACT + ',"t":"\\"q\\"","i":-1,"f":"NaN","b":true,"x":"AQ==","at":"2024-01-02T03:04:05Z",'
        '"z":null,"%p":10.50}'
    )


def test_named_fields_can_be_reached_into():
    config = """
        fields: {body: {field: payload, decode: base64}, kind: {field: body.kind, encode: lower}}
        key: body.id
        routes: [{when: {kind: order}, topic: "t.{kind}"}]
    """
    assert route(config, payload="eyJpZCI6NSwia2luZCI6Ik9SREVSIn0=")[:2] == (("t.order",), b"5")


@pytest.mark.parametrize(
    ("column", "zone", "expected"),
    [
        (("timestamptz", "2024-01-02 03:04:05.1209+00"), "Asia/Tokyo", 1704164645120),
        (("timestamp", "2024-01-02 03:04:05"), "UTC", 1704164645000),
        (("timestamp", "2024-07-02 05:04:05"), "Europe/Berlin", 1719889445000),
        (("date", "2024-01-02"), "UTC", 1704153600000),
        (("int8", "1704164645120"), "UTC", 1704164645120),
        ("2024-01-02T03:04:05.1234567Z", "UTC", 1704164645123),
        (None, "UTC", 0),
    ],
)
def test_timestamps(column, zone, expected):
    assert route({"timestamp": "c", "time_zone": zone}, c=column).timestamp == expected


def test_partition_keyless_and_null_values():
    assert [route("partition: c", c=c).partition for c in ("2", None)] == [2, -1]
    assert route("key: null").key is route("allow_null_key: true", aggregateid=None).key is None
    assert route(aggregateid="").key == b""
    assert [route(f"null_value: {p}", payload=None).value for p in ("tombstone", "empty")] == [None, b""]


def test_fan_out_names_each_topic_once():
    assert route("routes: [{topic: [Order, '{aggregatetype}', b]}]").topics == ("Order", "b")


def test_an_event_is_held_until_it_is_due():
    soon = int(time.time() + 3600) * 1000
    fault = verdict("due: c", c=str(soon))
    assert (fault.cause, fault.due_ms) == ("not_due", soon)
    assert route("due: c", c="2020-01-01 00:00:00+00") == route("due: c", c=None)


TOPIC = ("outbox.event.Order",)
ANY = "routes: [{topic: '{aggregatetype}'}]"


@pytest.mark.parametrize(
    ("config", "columns", "cause", "key", "topics"),
    [
        ("routes: [{when: {id: x}, topic: t}]", {}, "no_route", b"k", None),
        ("routes: [{dead_letter: not yet, topic: t, key: id}]", {}, "refused", b"e1", ("t",)),
        ("", {"aggregatetype": "Order Line"}, "illegal_topic", b"k", None),
        ("", {"aggregatetype": "x" * 240}, "illegal_topic", b"k", None),
        ("", {"aggregatetype": "a\n"}, "illegal_topic", b"k", None),
        (ANY, {"aggregatetype": "__consumer_offsets"}, "illegal_topic", b"k", None),
        (ANY, {"aggregatetype": "own_cursors"}, "illegal_topic", b"k", None),
        (ANY, {"aggregatetype": ".."}, "illegal_topic", b"k", None),
        ("routes: [{topic: '{payload.t}'}]", {"payload": '{"t": "SECRET!"}'}, "illegal_topic", b"k", None),
        ("", {"aggregatetype": None}, "missing_field", b"k", None),
        ("", {"aggregateid": None}, "null_key", None, TOPIC),
        ("", {"id": None}, "missing_field", b"k", TOPIC),
        ("null_value: dead_letter", {"payload": None}, "missing_field", b"k", TOPIC),
        ("value: payload.data", {}, "missing_field", b"k", TOPIC),
        ("value: gone", {}, "missing_field", b"k", TOPIC),
        ("value: {field: id, lookup: {a: b}}", {}, "missing_field", b"k", TOPIC),
        ("routes: [{topic: t, key: payload.id}]", {"payload": "SECRET"}, "not_json", b"k", ("t",)),
        ("routes: [{topic: t, key: id}]", {"headers": '["SECRET"]'}, "not_json", b"e1", ("t",)),
        ("routes: [{when: {payload.a: 1}, topic: t}]", {"payload": "[" * 100_000}, "not_json", b"k", None),
        ("value: payload.a", {"payload": '{"a": "SECRET\\ud800"}'}, "not_json", b"k", TOPIC),
        ("", {"headers": '{"SECRET\\u0000": 1}'}, "illegal_header", b"k", TOPIC),
        ("timestamp: c", {"c": "1969-12-31 23:59:59"}, "bad_value", b"k", TOPIC),
        ("due: c", {"c": "infinity"}, "bad_value", b"k", TOPIC),
        ("due: c", {"c": "4102444800"}, "bad_value", b"k", TOPIC),
        ("due: {field: c, decode: epoch_seconds}", {"c": "4102444800.5"}, "not_due", b"k", TOPIC),
        ("partition: c", {"c": "-1"}, "bad_value", b"k", TOPIC),
        ("value: {field: payload, decode: base64}", {"payload": "SECRET!"}, "bad_value", b"k", TOPIC),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_verdict_says_where_the_event_would_have_gone(config, columns, cause, key, topics):
    fault = verdict(config, **columns)
    assert (fault.cause, fault.key, fault.topics) == (cause, key, topics)
    assert fault.detail.startswith("outboxes.o.")
    assert "SECRET" not in fault.detail


def test_check_names_the_setting_and_the_near_miss():
    config = "{key: aggregate_id, routes: [{when: {Type: x}, topic: own.cursors, value: n.a}]}"
    assert sorted(problems(config, type="t", n=("int4", "1"))) == [
        "outboxes.o.key: the table has no column 'aggregate_id'; did you mean 'aggregateid'?",
        "outboxes.o.routes[0].topic: 'own.cursors' is kept for relayd's own use",
        "outboxes.o.routes[0].value: column 'n' cannot hold a JSON object; json, jsonb, text and bytea can",
        "outboxes.o.routes[0].when: the table has no column 'Type'; did you mean 'type'?",
    ]


def test_a_missing_column_stops_only_the_rows_that_need_it():
    config = "routes: [{when: {id: e2}, topic: t, key: gone}, {topic: u}]"
    assert route(config).topics == ("u",)
    assert verdict(config, id="e2").cause == "missing_field"


def test_a_renamed_column_is_read_under_its_new_name():
    config = "{renamed_columns: {b: c, a: b}, key: c}"
    assert [route(config, **{name: "v"}).key for name in "abc"] == [b"v"] * 3
    assert route(config, b="reused", c="v").key == b"v"
    assert problems(config, a="v") == []


def test_names_and_text_are_never_code():
    odd = "x'\"\\\n); raise SystemExit #"
    field = '"' + odd.replace('"', '""') + '"'
    record = route(
        {"key": field, "headers": {odd: odd}, "routes": [{"when": {field: odd}, "topic": "t"}]}, **{odd: odd}
    )
    assert (record.key, record.headers[1]) == (odd.encode(), (odd, odd.encode()))


def test_thousands_of_routes_of_every_kind():
    whens = [lambda n: {"type": f"T{n}"}, lambda n: {"type": f"T{n}", "id": "e1"}, lambda n: {"payload.n": n}]
    routes = [
        {"when": whens[n // 7 % 3](n), "topic": f"t{n}", "headers": {"n": f"{n % 50}"}} for n in range(2000)
    ]
    plan = router({"routes": routes}).plan(table(type="")[0])
    for n in range(0, 2000, 13):
        record = plan.route(table(type=f"T{n}", payload=f'{{"n": {n}}}')[1], None)
        assert (record.topics, record.headers[-1]) == ((f"t{n}",), ("n", b"%d" % (n % 50)))


def test_the_deepest_values_compile():
    chain = {f"f{n + 1}": f"f{n}.a" for n in range(31)}
    when = {"f31": {"matches": "1"}, "id": "e1"}
    routes = [{"when": when | {"aggregateid": key}, "topic": "t{f29.a.a}"} for key in "jk"]
    config = {"fields": chain, "key": "f0" + ".a" * 31, "value": "f31", "routes": routes}
    assert route(config, f0='{"a":' * 31 + "1" + "}" * 31)[1:3] == (b"1", b"1")


def test_row_data_cannot_grow_the_topic_cache():
    layout, row = table()
    plan = router("").plan(layout)
    tracemalloc.start()
    for n in range(30_000):
        row[1] = b"%0200d" % n
        plan.route(row, None)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4_000_000


def message(config="", **members):
    content = json.dumps({"id": 1, "aggregatetype": "A", "aggregateid": "k"} | members).encode()
    return router(config).plan(MESSAGE_COLUMNS).route([content], None)


def test_a_messages_members_act_as_columns():
    record = message(type="T", payload={"a": None}, headers={"h": "v"})
    assert record[:4] == (
        ("outbox.event.A",),
        b"k",
        b'{"a": null}',
        [("id", b"1"), ("type", b"T"), ("h", b"v")],
    )
    assert message("key: payload.n", payload='{"n": 5}')[1:3] == (b"5", b'{"n": 5}')
    assert message(payload_base64="AP8=").value == b"\0\xff"
    assert message(payload=None, payload_base64="AP8=").value is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not_json"),
        (b"[]", "not_json"),
        (b"{", "not_json"),
        (b'{"id": 1, "aggregatetype": "A", "aggregateid": "k"}', "missing_field"),
    ],
)
def test_a_message_that_is_not_an_event(content, cause):
    with pytest.raises(Unroutable) as raised:
        router("").plan(MESSAGE_COLUMNS).route([content], None)
    assert raised.value.cause == cause
