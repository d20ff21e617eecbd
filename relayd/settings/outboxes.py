"""How one outbox's rows become records, as the user writes it."""

import time
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from relayd.mapping.functions import OWN_HEADER_PREFIX
from relayd.mapping.router import Router
from relayd.mapping.syntax import parse_field, parse_template
from relayd.mapping.topic_names import topic_fault
from relayd.settings.payload_schemas import PayloadSchema
from relayd.settings.section import AS_LIST, AS_MAP, AS_TEXT, BY_FORM, Duration, Section, listed
from relayd.settings.translation import translate
from relayd.settings.values import Derived, Expectation, FieldText, TextValue, Value

_TABLE_ONLY = ("table", "order_by", "existing_rows", "new_rows", "retention", "renamed_columns")


def _header_name(name: str) -> str:
    if not name or "\0" in name:
        raise ValueError("is not a header's name")
    if name.lower().startswith(OWN_HEADER_PREFIX):
        raise ValueError(f"starts with {OWN_HEADER_PREFIX}, which is kept for relayd's own headers")
    return name


def _topic(text: str) -> str:
    sample = "".join(part if isinstance(part, str) else "x" for part in parse_template(text))
    if fault := topic_fault(sample):
        raise ValueError(f"{text!r} {fault}")
    return text


def _column(text: str) -> str:
    column, *path = parse_field(text)
    if path:
        raise ValueError("needs a column, not a path; put a name that has a dot in double quotes")
    return column


def _acyclic(renames: dict[str, str]) -> dict[str, str]:
    try:
        TopologicalSorter({old: [new] for old, new in renames.items()}).prepare()
    except CycleError as error:
        raise ValueError(
            f"goes in a circle ({' to '.join(reversed(error.args[1]))}); map each old name to the current one"
        ) from None
    return renames


def _zone(name: str) -> str:
    try:
        if name != "UTC":
            ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone known here; write one like Europe/Berlin") from None
    return name


HeaderName = Annotated[str, AfterValidator(_header_name)]
Headers = dict[HeaderName, TextValue | None]
Words = Annotated[str, Field(min_length=1)]
ColumnName = Annotated[str, AfterValidator(_column)]
_TopicText = Annotated[str, AfterValidator(_topic), AS_TEXT]
_Topic = _TopicText | Annotated[Derived, AS_MAP]
Topics = Annotated[
    _Topic | Annotated[list[Annotated[_Topic, BY_FORM]], Field(min_length=1), AS_LIST], BY_FORM
]
_SkipOrPublish = Annotated[Literal["skip", "publish"], AS_TEXT]
_ColumnValues = Annotated[dict[ColumnName, str | None], Field(min_length=1), AS_MAP]


class WhereClause(Section):
    where: Words


class Retention(Section):
    keep: Duration
    column: ColumnName = "created_at"


_RETENTION_AS_TEXT = BeforeValidator(
    lambda value: {"keep": value} if isinstance(value, str) else value, json_schema_input_type=str | Retention
)


class CloudEvents(Section):
    source: TextValue
    type: TextValue = "{type}"
    subject: TextValue | None = None
    time: Value | None = None
    dataschema: TextValue | None = None
    content_type: TextValue = "application/json"


class RouteSettings(Section):
    when: dict[FieldText, Expectation] = Field(default_factory=dict)
    topic: Topics | None = None
    drop: bool = False
    dead_letter: Words | None = None
    key: Value | None = None
    allow_null_key: bool | None = None
    value: Value | None = None
    headers: Headers = Field(default_factory=dict)
    partition: Value | None = None
    payload_schema: PayloadSchema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if self.drop and (self.topic is not None or self.dead_letter is not None):
            raise ValueError("has drop: true, so it cannot also have a topic or dead_letter")
        if not self.drop and self.topic is None and self.dead_letter is None:
            raise ValueError("needs a topic, or drop: true")
        if "value" in self.model_fields_set and self.value is None:
            raise ValueError("has value: null. Name a field, or leave value out to use the outbox's")
        return self

    @property
    def topics(self) -> list[str | Derived]:
        return [] if self.topic is None else listed(self.topic)


def _reachable(routes: list[RouteSettings]) -> list[RouteSettings]:
    for index, route in enumerate(routes[:-1]):
        if not route.when:
            raise ValueError(
                f"routes[{index}] has no `when`, so it takes every event and later routes never apply. "
                "Move it to the end; to send an event to several topics, list them under one `topic`"
            )
    return routes


class OutboxSettings(Section):
    table: Words | None = None
    messages: Words | None = None
    renamed_columns: Annotated[dict[ColumnName, ColumnName], AfterValidator(_acyclic)] = Field(
        default_factory=dict
    )
    fields: dict[str, Value] = Field(default_factory=dict)
    id: Value | None = "id"
    id_header: HeaderName | None = "id"
    key: Value | None = "aggregateid"
    allow_null_key: bool = False
    value: Value = "payload"
    null_value: Literal["tombstone", "empty", "dead_letter"] = "tombstone"
    headers: Headers = Field(default={"type": "{type}"})
    headers_from: Value | None = "headers"
    exclude_headers: list[Words] = Field(default_factory=list)
    cloudevents: CloudEvents | None = None
    partition: Value | None = None
    timestamp: Value | None = None
    due: Value | None = None
    time_zone: Annotated[str, AfterValidator(_zone)] = "UTC"
    routes: Annotated[list[RouteSettings], Field(min_length=1), AfterValidator(_reachable)] = Field(
        default_factory=lambda: [RouteSettings(topic="outbox.event.{aggregatetype}")]
    )
    order_by: ColumnName | None = None
    existing_rows: Annotated[_SkipOrPublish | Annotated[WhereClause, AS_MAP], BY_FORM] | None = None
    new_rows: Annotated[Annotated[Literal["all"], AS_TEXT] | _ColumnValues, BY_FORM] | None = None
    retention: Annotated[Retention, _RETENTION_AS_TEXT] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.messages is None:
            self.table = self.table or "public.outbox"
        elif extra := [name for name in _TABLE_ONLY if getattr(self, name)]:
            raise ValueError(f"has `messages`, which reads no table, so remove {' and '.join(extra)}")
        for headers in (self.headers, *(route.headers for route in self.routes)):
            if self.id is not None and self.id_header is not None and headers.get(self.id_header) is not None:
                raise ValueError(
                    f"sets the header {self.id_header!r}, which carries the event's id. "
                    "Choose its source with `id`, or rename it with `id_header`"
                )
        translate(self, "")  # raises if an expression is too complex to compile
        return self

    def router(self, name: str, reserved_topics: frozenset[str] = frozenset()) -> Router:
        return Router(translate(self, f"outboxes.{name}"), reserved_topics, time.time)
