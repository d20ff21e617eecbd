"""What holds for any mapping and any row."""

import json
from decimal import Decimal

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relayd.mapping import connect_json, type_oids
from relayd.mapping.position_headers import position_headers
from relayd.mapping.record import Unroutable
from relayd.mapping.row import MESSAGE_COLUMNS, Column
from relayd.mapping.topic_names import topic_fault
from tests.mapping.routed import route, router, table

quick = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

AWKWARD = [
    *(
        "",
        " ",
        "t",
        "0",
        "-1",
        "9" * 5000,
        "1e99999999999999999999",
        "NaN",
        "-infinity",
        "0001-01-01 00:00:00+14",
    ),
    *(
        "2024-01-02 03:04:05",
        "10000-01-01 00:00:00",
        "0044-03-15 BC",
        "AQ==",
        "a=\\ud800\\",
        "__x",
        "null",
        "[]",
    ),
    *(
        "[" * 3000 + "]" * 3000,
        '{"a":' * 600 + "1" + "}" * 600,
        '{"a": "\\ud800"}',
        '{"\\udc00": 1}',
        '{"\\u0000": 1}',
    ),
    *(
        '{"a": {"b": 1e99999999999999999999}}',
        '{"a": ' + "9" * 5000 + "}",
        '{"a": [1, "x", null]}',
        '{"a": ""}',
    ),
    *('{"a": {"b": "x"}, "id": 1}', '{"a": [{"b": 1}, {"b": {}}]}', '{"a": null}', '"\\u0000"'),
]
cells = (
    st.none()
    | st.binary(max_size=6)
    | st.sampled_from([*map(str.encode, AWKWARD), b'{"a": "\xff"}', b'{"\xff": 1}'])
)
fields = st.sampled_from(["x", "y", "z", "x.a", "y.a.b", "z.0", "t{x}", "{y.a}{z}"])
converters = st.sampled_from(["string", "json", "json_with_schema", "header"])
steps = st.one_of(
    st.fixed_dictionaries({"decode": st.sampled_from(["base64", "properties", "epoch_seconds"])}),
    st.fixed_dictionaries(
        {"encode": st.sampled_from(["json", "json_string", "base64", "int64", "rfc3339", "upper"])}
    ),
    st.sampled_from([{"match": "(.)(x)?.*", "replace": "{1}{2}"}, {"lookup": {"t": "u"}}, {"default": "d"}]),
    st.fixed_dictionaries({"debezium": converters}),
    st.fixed_dictionaries(
        {
            "debezium": st.fixed_dictionaries(
                {"converter": st.sampled_from(["json", "json_with_schema"]), "expand_json": st.just(True)},
                optional={
                    "tombstone_on_empty": st.just(True),
                    "envelope": st.just({"e": "y"}),
                    "envelope_name": fields,
                },
            )
        }
    ),
)
single = st.recursive(
    fields,
    lambda inner: (
        st.builds(
            lambda field, step: {"field": field} | step,
            inner | st.lists(inner, min_size=1, max_size=2),
            steps,
        )
        | st.fixed_dictionaries({"object": st.fixed_dictionaries({"m": inner})})
    ),
    max_leaves=3,
)
mappings = st.fixed_dictionaries(
    {
        "id": single | st.none(),
        "key": single | st.none(),
        "value": single,
        "routes": st.sampled_from([[{"topic": "t"}], [{"when": {"x.a": {"matches": ".*"}}, "topic": "{y}"}]])
        | st.builds(lambda topic: [{"topic": ["t", {"field": topic}]}], single),
    },
    optional=dict.fromkeys(("headers_from", "partition", "timestamp", "due"), single)
    | {"headers": st.builds(lambda value: {"é": {"field": value}}, single)},
)
OIDS = [oid for name, oid in vars(type_oids).items() if name.isupper() and isinstance(oid, int)]


def varint(number):
    return max(1, -(-(number * 2).bit_length() // 7))


def encoded(value):
    return varint(len(value or b"")) + len(value or b"")


def outcome(plan, row):
    try:
        return plan.route(row, position_headers(b"0" * 59, 1.8e9))
    except Unroutable as verdict:
        return verdict


def judge(plan, row):
    assert "\0" not in (plan.event_id(row) or "")
    found = outcome(plan, row)
    if isinstance(found, Unroutable):
        assert "\0" not in found.detail
        assert not any(map(topic_fault, found.topics or ()))
        return
    topics, key, value, headers, partition, timestamp, size = found
    assert len(set(topics)) == len(topics) > 0
    assert not any(map(topic_fault, topics))
    assert all(part is None or type(part) is bytes for part in (key, value, *dict(headers).values()))
    assert len(dict(headers)) == len(headers)
    assert -1 <= partition < 2**31
    assert 0 <= timestamp < 2**63
    real = encoded(key) + encoded(value) + varint(len(headers))
    real += sum(encoded(name.encode()) + encoded(header) for name, header in headers)
    assert real <= size <= real + 12 + 8 * len(headers)


@settings(quick, max_examples=150)
@given(mappings, st.lists(st.sampled_from([type_oids.TEXT] * 20 + OIDS), min_size=3, max_size=3), st.data())
def test_any_row_gives_a_sound_record_or_a_verdict(mapping, oids, data):
    for_table = router(mapping).plan(tuple(map(Column, "xyz", oids)))
    for_messages = router(mapping).plan(MESSAGE_COLUMNS)
    for row in data.draw(st.lists(st.lists(cells, min_size=3, max_size=3), min_size=4, max_size=4)):
        is_hex = [oid == type_oids.BYTEA and cell is not None for oid, cell in zip(oids, row, strict=True)]
        judge(for_table, [b"\\x" + c.hex().encode() if h else c for h, c in zip(is_hex, row, strict=True)])
        judge(for_messages, [b'{"x": %b, "y": %b, "z": %b}' % tuple(cell or b"null" for cell in row)])


words = st.sampled_from(["a", "b", "ab"])
wanted = st.one_of(
    words,
    st.lists(words | st.none(), min_size=1, max_size=2),
    st.fixed_dictionaries({"not": words}),
    st.fixed_dictionaries({"prefix": words}),
)


def blocked(condition, value):
    match condition:
        case {"not": other}:
            return value != other
        case {"prefix": prefix}:
            return value is not None and value.startswith(prefix)
    return value in (condition if isinstance(condition, list) else [condition])


@settings(quick, max_examples=120)
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["x", "y", "payload.z"]), wanted, min_size=1), min_size=1, max_size=9
    )
)
def test_the_first_matching_route_wins(whens):
    routes = [{"when": when, "topic": f"t{n}", "headers": {"h": f"{n % 3}"}} for n, when in enumerate(whens)]
    plan = router({"routes": [*routes, {"drop": True}]}).plan(table(x="", y="")[0])
    values = ["a", "b", "ab", None]
    for given_values in ({"x": x, "y": y, "payload.z": z} for x in values for y in values for z in values):
        x, y, z = given_values.values()
        record = plan.route(table(x=x, y=y, payload=json.dumps({"z": z}))[1], None)
        matching = (
            n for n, when in enumerate(whens) if all(blocked(c, given_values[f]) for f, c in when.items())
        )
        expected = next((((f"t{n}",), b"%d" % (n % 3)) for n in matching), None)
        assert (record and (record[0], record[3][-1][1])) == expected


numbers = st.builds(
    "{}{}{}".format,
    st.integers(-(10**24), 10**24),
    st.just("") | st.text("0019", min_size=1, max_size=24).map(".{}".format),
    st.just("") | st.integers(-400, 400).map("e{}".format),
)
documents = st.recursive(
    numbers | st.sampled_from(["null", "true"]) | st.text(max_size=4).map(json.dumps),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(words, inner).map(
            lambda d: "{" + ", ".join(f'"{k}": {v}' for k, v in d.items()) + "}"
        )
    ),
    max_leaves=8,
)


@settings(quick, max_examples=200)
@given(documents)
def test_paths_and_expansion_lose_nothing(document):
    payload = f'{{"a": {document}}}'
    assert route("value: {field: payload.a, encode: json}", payload=payload).value == (
        None if document == "null" else document.encode()
    )
    with_schema = connect_json.expand_with_schema(payload.encode(), "payload")
    for expanded in filter(None, [connect_json.expand(payload.encode()), with_schema and with_schema[1]]):
        assert json.loads(expanded, parse_float=Decimal) == json.loads(payload, parse_float=Decimal)
