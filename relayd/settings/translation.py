"""Turn an outbox's settings into a `Mapping`, with defaults applied and named fields expanded."""

from __future__ import annotations

import re
from datetime import UTC
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from relayd.mapping import model
from relayd.mapping.model import Condition, Expression, Header, Mapping, Name, Route, Shape
from relayd.mapping.syntax import FieldPath, is_template, parse_field, parse_template
from relayd.settings.section import listed
from relayd.settings.values import DebeziumEncoding, Derived, Expectation, Test, Value

if TYPE_CHECKING:
    from relayd.settings.outboxes import CloudEvents, Headers, OutboxSettings, RouteSettings

# Python's compiler limits nesting, and named fields that use each other can grow exponentially.
_MAX_DEPTH = 32
_MAX_PARTS = 2000


def _limit_complexity(expression: Expression, where: str) -> None:
    parts: list[tuple[object, int]] = [(expression, 0)]
    for part, depth in parts:
        if depth > _MAX_DEPTH or len(parts) > _MAX_PARTS:
            raise ValueError(
                f"{where.lstrip('.')} has over {_MAX_DEPTH} steps or {_MAX_PARTS} parts; simplify it"
            )
        if isinstance(part, model.Member):
            parts.append((part.source, depth + len(part.path)))
        elif isinstance(part, model.ValueMap):
            parts.append((part.source, depth + 1))
        elif isinstance(part, model.Node):
            parts += [
                (inner, depth + 1) for inner in vars(part).values() if isinstance(inner, tuple | model.Node)
            ]
        elif isinstance(part, tuple):
            parts += [(inner, depth) for inner in part]


def translate(outbox: OutboxSettings, where: str) -> Mapping:
    return _Translator(outbox, where).mapping()


class _Translator:
    def __init__(self, outbox: OutboxSettings, where: str) -> None:
        self._outbox = outbox
        self._where = where
        self._named: dict[str, Expression] = {}
        for name, value in outbox.fields.items():
            self._named[name] = self._value(value, f"{where}.fields.{name}")

    def mapping(self) -> Mapping:
        outbox, at = self._outbox, f"{self._where}.new_rows"
        new_rows = outbox.new_rows if isinstance(outbox.new_rows, dict) else {}
        return Mapping(
            where=self._where,
            id=self._setting("id"),
            id_header=outbox.id_header,
            key=self._setting("key"),
            routes=tuple(self._route(r, f"{self._where}.routes[{i}]") for i, r in enumerate(outbox.routes)),
            headers_from=self._setting("headers_from"),
            exclude_headers=tuple(outbox.exclude_headers),
            null_value=outbox.null_value,
            timestamp=self._setting("timestamp"),
            due=self._setting("due"),
            zone=UTC if outbox.time_zone == "UTC" else ZoneInfo(outbox.time_zone),
            renamed_columns=tuple(outbox.renamed_columns.items()),
            new_rows=tuple(Condition(Name(c, where=at), one_of=(v,), where=at) for c, v in new_rows.items()),
        )

    def _setting(self, name: str, route: RouteSettings | None = None, where: str = "") -> Expression | None:
        """The route's own value if it has one, else the outbox's."""
        if route is not None and name in route.model_fields_set:
            value = getattr(route, name)
        else:
            value, where = getattr(self._outbox, name), self._where
            if value is not None and name not in self._outbox.model_fields_set:
                return self._default(value, name, optional=name == "headers_from")
        return None if value is None else self._value(value, f"{where}.{name}")

    def _default(self, column: str, setting: str, *, optional: bool = False) -> Expression:
        where = f"{self._where}.{setting}"
        return self._named.get(column) or Name(column, optional, implied=True, where=where)

    def _route(self, route: RouteSettings, where: str) -> Route:
        value, allow_null_key = self._setting("value", route, where), route.allow_null_key
        assert value is not None
        shape = Shape(
            key=self._setting("key", route, where),
            value=value,
            headers=tuple(self._headers(route, where).values()),
            allow_null_key=self._outbox.allow_null_key if allow_null_key is None else allow_null_key,
            partition=self._setting("partition", route, where),
            schema=route.payload_schema.fault if route.payload_schema else None,
        )
        conditions = tuple(self._condition(f, wanted, f"{where}.when") for f, wanted in route.when.items())
        topics = tuple(self._value(topic, f"{where}.topic", text=True) for topic in route.topics)
        if "routes" not in self._outbox.model_fields_set:
            kind = self._default("aggregatetype", "routes[0].topic")
            topics = (model.Text((b"outbox.event.", kind), where=f"{where}.topic"),)
        return Route(conditions, topics, shape, route.drop, route.dead_letter, where=where)

    def _headers(self, route: RouteSettings, where: str) -> dict[str, Header]:
        outbox = self._outbox
        found: dict[str, Header] = {}
        layers: list[tuple[Headers, str]] = [(route.headers, where)]
        if "headers" in outbox.model_fields_set:
            layers.insert(0, (outbox.headers, self._where))
        elif outbox.id_header != "type":
            found["type"] = Header("type", self._default("type", "headers.type", optional=True))
        if outbox.cloudevents is not None:
            found |= {header.name: header for header in self._cloudevents(outbox.cloudevents)}
        for headers, owner in layers:
            for name, value in headers.items():
                if value is None:
                    found.pop(name, None)
                else:
                    required = name in found and found[name].required
                    expression = self._value(value, f"{owner}.headers.{name}", text=True)
                    found[name] = Header(name, expression, required)
        return found

    def _cloudevents(self, settings: CloudEvents) -> list[Header]:
        """Binary content mode, by the CloudEvents 1.0 Kafka protocol binding."""
        where = f"{self._where}.cloudevents"
        event_id = model.unconverted(self._setting("id") or self._default("id", "cloudevents"))
        headers = [Header("ce_specversion", model.Text((b"1.0",))), Header("ce_id", event_id, required=True)]
        for name in ("source", "type", "subject", "dataschema", "content_type"):
            if (value := getattr(settings, name)) is not None:
                header = "content-type" if name == "content_type" else f"ce_{name}"
                expression = self._value(value, f"{where}.{name}", text=True)
                headers.append(Header(header, expression, required=name in ("source", "type")))
        if settings.time is not None:
            time = self._value(settings.time, f"{where}.time")
            headers.append(Header("ce_time", model.Encode(time, "rfc3339", where=f"{where}.time")))
        return headers

    def _condition(self, field: str, wanted: Expectation, where: str) -> Condition:
        subject = self._value(field, where)
        if not isinstance(wanted, Test):
            return Condition(subject, one_of=tuple(listed(wanted)), where=where)
        return Condition(
            subject,
            none_of=tuple(listed(wanted.not_)) if "not_" in wanted.model_fields_set else None,
            prefixes=None if wanted.prefix is None else tuple(listed(wanted.prefix)),
            pattern=None if wanted.matches is None else re.compile(wanted.matches),
            present=wanted.present,
            where=where,
        )

    def _value(self, value: Value, where: str, *, text: bool = False) -> Expression:
        expression = self._expression(value, where, text)
        _limit_complexity(expression, where)
        return expression

    def _expression(self, value: Value, where: str, text: bool) -> Expression:
        if isinstance(value, list):
            return model.First(tuple(self._value(option, where, text=text) for option in value), where=where)
        if isinstance(value, Derived):
            return self._derived(value, where)
        if not text and not is_template(value):
            return self._field(parse_field(value), where)
        parts = [p.encode() if isinstance(p, str) else self._field(p, where) for p in parse_template(value)]
        if len(parts) == 1 and not isinstance(parts[0], bytes):
            return parts[0]
        return model.Text(tuple(parts), where=where)

    def _field(self, path: FieldPath, where: str) -> Expression:
        source = self._named.get(path[0]) or Name(path[0], where=where)
        return model.Member(source, path[1:], where=where) if path[1:] else source

    def _derived(self, derived: Derived, where: str) -> Expression:
        result: Expression
        if derived.field is not None:
            result = self._value(derived.field, where)
        elif derived.text is not None:
            result = self._value(derived.text, where, text=True)
        else:
            result = model.Object(self._members(derived.object or {}, f"{where}.object"), where=where)
        if derived.decode is not None:
            result = model.Decode(result, derived.decode, where=where)
        if derived.match is not None:
            result = model.Capture(result, re.compile(derived.match), derived.captured(), where=where)
        if derived.lookup is not None:
            result = model.ValueMap(result, tuple(derived.lookup.items()), where=where)
        if derived.default is not None:
            result = model.First((result, self._value(derived.default, where, text=True)), where=where)
        if derived.encode is not None:
            result = model.Encode(result, derived.encode, where=where)
        if isinstance(derived.debezium, DebeziumEncoding):
            return self._debezium(result, derived.debezium, where)
        return model.Debezium(result, derived.debezium, where=where) if derived.debezium else result

    def _members(self, members: dict[str, Value], where: str) -> tuple[tuple[str, Expression], ...]:
        return tuple((name, self._value(value, f"{where}.{name}")) for name, value in members.items())

    def _debezium(self, source: Expression, settings: DebeziumEncoding, where: str) -> Expression:
        name = settings.envelope_name
        return model.Debezium(
            source,
            settings.converter,
            raw_bytes=settings.raw_bytes,
            expand_json=settings.expand_json,
            tombstone_on_empty=settings.tombstone_on_empty,
            envelope=self._members({**settings.envelope}, f"{where}.debezium.envelope"),
            envelope_name=self._value(name, f"{where}.debezium.envelope_name", text=True) if name else None,
            binary=settings.binary_handling_mode,
            time=settings.time_precision_mode,
            decimal=settings.decimal_handling_mode,
            where=where,
        )
