"""Translate an event router and its converters into an outbox's mapping."""

import re
import warnings
from typing import Any, get_args

from relayd.debezium.options import Options
from relayd.mapping.model import BinaryMode, DecimalMode, TimeMode
from relayd.mapping.syntax import spell_constant, spell_field

_STRING = "org.apache.kafka.connect.storage.StringConverter"
_JSON = "org.apache.kafka.connect.json.JsonConverter"
_HEADER = "org.apache.kafka.connect.storage.SimpleHeaderConverter"
_BYTES = "org.apache.kafka.connect.converters.ByteArrayConverter"
_DELEGATING = [
    f"io.debezium.converters.{name}Converter" for name in ("BinaryData", "ByteBuffer", "ByteArray")
]
_ANY_VALUE = "(?<routedByValue>.*)"
_REPLACEMENT_PIECE = re.compile(r"\\(.)|\$\{([A-Za-z][A-Za-z0-9]*)\}|\$(\d+)|([^\\$])|(.)", re.DOTALL)
# Router options that change no record that relayd sends.
_WITHOUT_EFFECT = {
    "type",
    "predicate",
    "negate",
    "table.field.event.type",
    "table.op.invalid.behavior",
    "debezium.op.invalid.behavior",
    "table.json.payload.null.behavior",
    "table.json.payload.empty.array.behavior",
    "table.field.additional.missing",
    "table.fields.additional.error.on.missing",
    "tracing.operation.name",
    "tracing.with.context.field.only",
}


def encodings(connector: Options, worker: Options | None) -> dict[str, dict[str, Any]]:
    """The `debezium` setting for each of key, value and header."""
    modes = {}
    kinds = {"binary.handling": BinaryMode, "time.precision": TimeMode, "decimal.handling": DecimalMode}
    for name, kind in kinds.items():
        choices = get_args(kind)
        if (mode := connector.choice(f"{name}.mode", choices, choices[0])) != choices[0]:
            modes[f"{name.replace('.', '_')}_mode"] = mode
    found = {}
    for slot in ("key", "value", "header"):
        name = f"{slot}.converter"
        # A converter's options come from wherever its class does.
        owner = connector if connector.raw(name) or worker is None else worker
        if owner is not connector and (stray := connector.under(name).names()):
            connector.differs(
                f"{name}.{stray[0]} is ignored, as in Kafka Connect: the connector does not set {name}."
            )
        if owner.raw(name):
            found[slot] = _converter(owner, name) | modes
        else:
            # A missing key or value converter is rejected below. Assuming JSON avoids a second error.
            found[slot] = {"converter": "header" if slot == "header" else "json"} | modes
            if slot != "header":
                advice = "so the worker's applies. Pass its file with --worker"
                where = "nor in the worker's file" if worker else advice
                connector.refuse(name, f"is not set in the connector, {where}")
            elif worker is None:
                connector.advise(
                    "Headers follow Kafka Connect's default header.converter. If your worker sets another, "
                    "import again with --worker."
                )
    if found["value"]["converter"] == "string" and "binary_handling_mode" not in modes:
        connector.differs(
            "A bytea payload is sent as its bytes, where StringConverter sends Java's debugging text."
        )
    sends_text = any(encoding["converter"] in ("string", "header") for encoding in found.values())
    if sends_text and modes.get("time_precision_mode") == "connect":
        connector.differs(
            "With time.precision.mode=connect, a time column in a header or a plain string "
            "is a number here, where Kafka Connect writes Java's text for a date."
        )
    return found


def _converter(owner: Options, name: str) -> dict[str, Any]:
    written, options = owner.text(name), owner.under(name)

    def is_a(full: str) -> bool:  # Connect also takes a class's short name, with or without "Converter"
        return written in (full, short := full.rpartition(".")[2], short.removesuffix("Converter"))

    if is_a(_JSON):
        options.choice("decimal.format", ["base64"], "base64")
        return {"converter": "json_with_schema" if options.flag("schemas.enable", True) else "json"}
    if is_a(_STRING):
        for encoding in ("converter.encoding", "encoding"):
            options.choice(encoding, ["utf8", "utf-8"], "utf8")
        return {"converter": "string"}
    if is_a(_HEADER):
        return {"converter": "header"}
    if any(map(is_a, _DELEGATING)) and options.raw("delegate.converter.type"):
        delegate = _converter(options, "delegate.converter.type")
        return delegate if delegate["converter"] == "string" else delegate | {"raw_bytes": True}
    if written and not any(map(is_a, [_BYTES, *_DELEGATING])):
        registry = re.search("avro|protobuf|confluent|apicurio|schemaregistry", written, re.IGNORECASE)
        why = "needs a schema registry, which relayd does not support" if registry else "is not supported"
        owner.refuse(name, f"{written} {why}. It supports the String, JSON and binary converters")
    return {"converter": "string"}


def _encoded(column: str, encoding: dict[str, Any]) -> dict[str, Any]:
    setting = dict(encoding) if len(encoding) > 1 else encoding["converter"]
    return {"field": spell_field(column), "debezium": setting}


def outbox_mapping(
    router: Options, found: dict[str, dict[str, Any]], schema_name: str | None
) -> dict[str, Any]:
    """`schema_name` is Debezium's name for the table's Connect schema, without `.Value`, if that is known."""
    id_column = router.text("table.field.event.id", "id")
    if router.raw("table.field.event.payload.id") and not router.raw("table.field.event.key"):
        router.refuse(
            "table.field.event.payload.id",
            "was the key before Debezium 2.0 and is ignored since. Set table.field.event.key",
        )
    placed = _placements(router, id_column)
    route_column = spell_field(router.text("route.by.field", "aggregatetype"))
    mapping: dict[str, Any] = {
        "id": _encoded(id_column, found["header"]),
        "key": _encoded(router.text("table.field.event.key", "aggregateid"), found["key"]),
        "allow_null_key": True,
        "value": _value(router, found["value"], placed["envelope"], schema_name, route_column),
        "headers": {name: _encoded(column, found["header"]) for name, column in placed["header"].items()},
        "headers_from": None,
    }
    if trace := router.text("tracing.span.context.field"):
        mapping["headers_from"] = {"field": spell_field(trace), "decode": "properties"}
    if placed["partition"]:
        mapping["partition"] = spell_field([*placed["partition"].values()][-1])
    if timestamp := router.text("table.field.event.timestamp"):
        mapping["timestamp"] = spell_field(timestamp)
        router.differs(
            f"{timestamp} may be any time column. Debezium 3.6 crashes on a timestamptz or a bigint."
        )
    mapping["routes"] = [{"topic": _topic(router, route_column)}]
    for name in router.names():
        if name not in router.read | _WITHOUT_EFFECT:
            router.differs(f"{router.prefix}{name} is ignored, as Debezium ignores it.")
    return mapping


def _placements(router: Options, id_column: str) -> dict[str, dict[str, str]]:
    """For each placement, the columns by the name that they go under."""
    setting = "table.fields.additional.placement"
    placed: dict[str, dict[str, str]] = {"header": {}, "envelope": {}, "partition": {}}
    for entry in router.items(setting):
        column, place, *alias = [*map(str.strip, entry.split(":")), ""]
        name, place = (alias[0] if alias else "") or column, place.lower()
        if place not in placed or len(alias) > 2 or not column:
            router.refuse(setting, f"{entry!r} is not COLUMN:header, COLUMN:envelope or COLUMN:partition")
            continue
        taken = ({"id": id_column} if place == "header" else {}) | placed[place]
        if place == "partition" or name not in taken:
            placed[place][name] = column
        elif taken[name] == column:
            router.differs(f"Debezium sends the {place} {name!r} twice; relayd sends it once.")
        else:
            router.refuse(
                setting, f"gives the {place} {name!r} two values, and relayd sends one for each name"
            )
    return placed


def _value(
    router: Options,
    encoding: dict[str, Any],
    envelope: dict[str, str],
    schema_name: str | None,
    route_column: str,
) -> dict[str, Any]:
    encoding = dict(encoding)
    expands = router.flag("table.expand.json.payload")
    versioned = router.text("table.field.event.schema.version")
    adjustment = router.choice("field.name.adjustment.mode", ("none", "avro", "avro_unicode"), "none")
    if expands and adjustment != "none":
        router.refuse("field.name.adjustment.mode", "renames the payload's members, which relayd does not do")
    if (expands or envelope) and not encoding["converter"].startswith("json"):
        router.refuse(
            "table.expand.json.payload" if expands else "table.fields.additional.placement",
            "makes the value a struct, which this value.converter writes as Java's debugging text, or not at "
            "all. relayd reproduces structs for JsonConverter only",
        )
    if expands:
        encoding["expand_json"] = True
        router.differs(
            "JSON expansion keeps the nulls, empty arrays and digits that Debezium drops, and expands "
            "payloads that crash it or, from 3.7, stay strings. The objects of an array keep their own "
            "members: no nulls are added."
        )
    if router.flag("route.tombstone.on.empty.payload"):
        encoding["tombstone_on_empty"] = True
    if envelope:
        encoding["envelope"] = {name: spell_field(column) for name, column in envelope.items()}
    if envelope and encoding["converter"] == "json_with_schema":
        if versioned:
            router.refuse("table.field.event.schema.version", "is not supported")
        if schema_name is None:
            router.refuse(
                "table.fields.additional.placement",
                "makes an envelope whose schema name is unknown: it needs a table, a known "
                "topic.prefix, the default topic.naming.strategy and no schema.name.adjustment.mode",
            )
        encoding["envelope_name"] = f"{spell_constant(schema_name or '')}.{{{route_column}}}.Value"
        router.differs(
            "The envelope's schema is named after each row's route value; Debezium may reuse an earlier one."
        )
    return _encoded(router.text("table.field.event.payload", "payload"), encoding)


def java_pattern(options: Options, name: str, default: str = "") -> re.Pattern[str] | None:
    text = re.sub(r"\(\?<(?=[A-Za-z])", "(?P<", options.text(name, default))
    text = re.sub(r"\\k<(\w+)>", r"(?P=\1)", text)
    text = re.sub(r"\\Q(.*?)(?:\\E|$)", lambda quoted: re.escape(quoted[1]), text)
    try:
        with warnings.catch_warnings(action="error"):  # Python only warns of Java's [a&&b] and [[a]b]
            return re.compile(f"(?a){text}" if re.search(r"\\[wdsb]", text, re.IGNORECASE) else text)
    except (re.error, Warning, OverflowError, RecursionError) as error:
        options.refuse(name, f"is not a regular expression that relayd can read: {error}")
        return None


def _topic(router: Options, column: str) -> str | dict[str, str]:
    setting = "route.topic.replacement"
    replacement = router.raw(setting, "outbox.event.${routedByValue}")
    pattern = java_pattern(router, "route.topic.regex", _ANY_VALUE)
    if pattern is None:
        return ""
    takes_all = re.fullmatch(r"\^?(\((\?P<\w+>)?\.\*\)|\.\*)\$?", pattern.pattern)
    template = ""
    for escaped, name, digits, plain, stray in _REPLACEMENT_PIECE.findall(replacement):
        # Java reads as many digits as still name a group.
        number = next(
            (digits[:n] for n in range(len(digits), 0, -1) if int(digits[:n]) <= pattern.groups), ""
        )
        if stray or (name and name not in pattern.groupindex) or (digits and not number):
            router.refuse(
                setting, "refers to something that is not a group of route.topic.regex. Write its value in"
            )
            return ""
        if name or digits:
            template += f"{{{column if takes_all else name or int(number)}}}{digits[len(number) :]}"
        else:
            template += spell_constant(escaped or plain)
    if takes_all:
        return template
    # Debezium sends a value that does not match to the topic of that very name.
    return {"field": column, "match": pattern.pattern, "replace": template, "default": f"{{{column}}}"}
