"""A mapping as data: what the settings are translated into, and what a plan is compiled from.

An expression gives bytes or NULL, or is absent: a JSON member that is not there, a pattern that does not
match, a value that a lookup lacks. Equal expressions compare equal wherever they were written.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Literal, TypeAlias

Decoding: TypeAlias = Literal["base64", "properties", "epoch_seconds", "epoch_microseconds"]
Encoding: TypeAlias = Literal["json", "json_string", "base64", "int64", "rfc3339", "lower", "upper"]
Converter: TypeAlias = Literal["string", "json", "json_with_schema", "header"]
BinaryMode: TypeAlias = Literal["bytes", "base64", "base64-url-safe", "hex"]
TimeMode: TypeAlias = Literal["adaptive", "adaptive_time_microseconds", "connect"]
DecimalMode: TypeAlias = Literal["precise", "double", "string"]

# Says what is wrong with a JSON document, without quoting it; None if nothing is.
SchemaCheck: TypeAlias = Callable[[bytes], str | None]


@dataclass(frozen=True)
class Node:
    where: str = field(compare=False, kw_only=True, default="")  # its key path in the configuration


@dataclass(frozen=True)
class Name(Node):
    """A column, or a member of a logical message."""

    name: str
    optional: bool = False  # NULL, not a fault, if the table lacks it
    implied: bool = field(compare=False, default=False)  # a default, which the user never wrote


@dataclass(frozen=True)
class Member(Node):
    source: "Expression"
    path: tuple[str, ...]


@dataclass(frozen=True)
class Text(Node):
    parts: "tuple[bytes | Expression, ...]"


@dataclass(frozen=True)
class First(Node):
    """The first option that is not absent, NULL or empty; failing that, the last."""

    options: "tuple[Expression, ...]"


@dataclass(frozen=True)
class Object(Node):
    members: "tuple[tuple[str, Expression], ...]"


@dataclass(frozen=True)
class Decode(Node):
    source: "Expression"
    how: Decoding


@dataclass(frozen=True)
class Capture(Node):
    source: "Expression"
    pattern: re.Pattern[str]
    result: tuple[str | int, ...]  # text, and numbers of groups


@dataclass(frozen=True)
class ValueMap(Node):
    source: "Expression"
    table: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Encode(Node):
    source: "Expression"
    how: Encoding


@dataclass(frozen=True)
class Debezium(Node):
    """The bytes that Debezium's event router and a Kafka Connect converter make of a column."""

    source: "Expression"
    converter: Converter
    raw_bytes: bool = False
    expand_json: bool = False
    tombstone_on_empty: bool = False
    envelope: "tuple[tuple[str, Expression], ...]" = ()
    envelope_name: "Expression | None" = None
    binary: BinaryMode = "bytes"
    time: TimeMode = "adaptive"
    decimal: DecimalMode = "precise"


Expression: TypeAlias = (
    Name | Member | Text | First | Object | Decode | Capture | ValueMap | Encode | Debezium
)


@dataclass(frozen=True)
class Condition(Node):
    """Every test that is given must pass."""

    subject: Expression
    one_of: tuple[str | None, ...] | None = None
    none_of: tuple[str | None, ...] | None = None
    prefixes: tuple[str, ...] | None = None
    pattern: re.Pattern[str] | None = None
    present: bool | None = None


@dataclass(frozen=True)
class Header:
    name: str
    value: Expression
    required: bool = False  # otherwise it is left out when it has no value


@dataclass(frozen=True)
class Shape:
    """What a route makes of a row, apart from its topics."""

    key: Expression | None
    value: Expression
    headers: tuple[Header, ...]
    allow_null_key: bool
    partition: Expression | None
    schema: SchemaCheck | None


@dataclass(frozen=True)
class Route(Node):
    conditions: tuple[Condition, ...]
    topics: tuple[Expression, ...]
    shape: Shape
    drop: bool
    refusal: str | None


@dataclass(frozen=True)
class Mapping(Node):
    id: Expression | None
    id_header: str | None
    key: Expression | None
    routes: tuple[Route, ...]
    headers_from: Expression | None
    exclude_headers: tuple[str, ...]  # names; one that ends in * is a prefix
    null_value: Literal["tombstone", "empty", "dead_letter"]
    timestamp: Expression | None
    due: Expression | None
    zone: tzinfo
    renamed_columns: tuple[tuple[str, str], ...]  # the old name, then the new
    new_rows: tuple[Condition, ...]  # an insert in the log that fails one is a row moved by an UPDATE


def unconverted(expression: Expression) -> Expression:
    return expression.source if isinstance(expression, Debezium) else expression


def constant(expression: Expression) -> bytes | None:
    """The value of text that has no placeholders."""
    if not isinstance(expression, Text):
        return None
    pieces = [part for part in expression.parts if isinstance(part, bytes)]
    return b"".join(pieces) if len(pieces) == len(expression.parts) else None


def describe(expression: Expression) -> str:
    """The field that an expression reads, for messages."""
    match expression:
        case Name():
            return expression.name
        case Member():
            return ".".join([describe(expression.source), *expression.path])
        case First():
            return " or ".join(map(describe, expression.options))
        case Text():
            return "".join(
                p.decode() if isinstance(p, bytes) else f"{{{describe(p)}}}" for p in expression.parts
            )
        case Object():
            return "the object"
        case _:
            return describe(expression.source)
