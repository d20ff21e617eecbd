"""Build the function that does to a column what Debezium's event router and a Connect converter would."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from relayd.errors import Reason
from relayd.mapping import type_oids
from relayd.mapping.connect_json import expand, expand_with_schema, jackson
from relayd.mapping.connect_types import STRING, ConnectType, connect_type, unhex
from relayd.mapping.functions import fail, member_text
from relayd.mapping.model import Debezium
from relayd.mapping.row import Column

_Part: TypeAlias = Callable[[bytes | None], tuple[bytes, bytes]]  # a value's schema, and its JSON

_JAVA_BLANKS = bytes(range(0x21))
_WRAPPED = b'{"schema":%b,"payload":%b}'


class ConnectField(NamedTuple):
    """A column's value comes in Postgres's text format. A member of a document comes as its JSON."""

    column: Column
    is_member: bool = False


class Unsupported(Exception):
    """The column's type is one whose bytes relayd cannot reproduce."""


def converter(
    settings: Debezium, sources: Sequence[ConnectField], what: str
) -> Callable[..., bytes | None] | None:
    """The function takes a value for each source: the field, then the envelope's fields, then its name.

    None means that the field's value needs no change.
    """
    source = sources[0]
    kind = _type(source.column, settings)
    default = kind.default(source.column)
    convert: Callable[..., bytes | None] | None
    if settings.envelope:
        convert = _envelope(settings, sources, what)
    elif settings.raw_bytes and source.column.type_oid == type_oids.BYTEA and settings.binary == "bytes":
        convert = _unless_null(unhex, None)
    elif settings.converter in ("string", "header"):
        text = (settings.converter == "header" and kind.header) or kind.text
        if text is None and default is None and not settings.tombstone_on_empty:
            return None
        convert = _unless_null(text or bytes, default)
    elif not (settings.expand_json or source.is_member):
        convert = _whole_value(settings, source.column, kind)
    else:
        part = _part(settings, source, what, expands=settings.expand_json)
        with_schema = settings.converter == "json_with_schema"
        convert = (lambda value: _WRAPPED % part(value)) if with_schema else (lambda value: part(value)[1])
    tombstones = settings.tombstone_on_empty

    def guarded(value: bytes | None, *rest: bytes | None) -> bytes | None:
        if tombstones and not ((default if value is None else value) or b"").strip(_JAVA_BLANKS):
            return None
        try:
            return convert(value, *rest) if rest else convert(value)
        except (ValueError, ArithmeticError):
            fail(Reason.BAD_VALUE, f"{what} holds a value that Debezium's encoding cannot express")

    return guarded


def _type(column: Column, settings: Debezium) -> ConnectType:
    kind = connect_type(column, settings)
    if kind is None:
        raise Unsupported(column.name)
    return kind


def _unless_null(
    convert: Callable[[bytes], bytes], default: bytes | None
) -> Callable[[bytes | None], bytes | None]:
    for_null = None if default is None else convert(default)
    return lambda value: for_null if value is None else convert(value)


def _whole_value(settings: Debezium, column: Column, kind: ConnectType) -> Callable[[bytes | None], bytes]:
    """JsonConverter on a value that is not expanded: the common case, so it takes few calls."""
    to_json, default = kind.json, kind.default(column)
    for_null = b"null" if default is None else to_json(default)
    if settings.converter == "json":
        return lambda value: for_null if value is None else to_json(value)
    form = _WRAPPED % (jackson(kind.schema(column)).replace(b"%", b"%%"), b"%b")
    return lambda value: form % (for_null if value is None else to_json(value))


def _part(settings: Debezium, source: ConnectField, what: str, *, expands: bool = False) -> _Part:
    column = source.column
    kind = _type(column, settings)
    schema, default, to_json = jackson(kind.schema(column)), kind.default(column), kind.json
    with_schema = settings.converter == "json_with_schema"
    expands = expands and kind.type == "string" and kind.text is None

    def expanded(value: bytes) -> tuple[bytes, bytes] | None:
        if with_schema:
            return expand_with_schema(value, column.name)
        return (b"", json) if (json := expand(value)) else None

    def part(value: bytes | None) -> tuple[bytes, bytes]:
        if value is None and (value := default) is None:
            return schema, b"null"
        if expands and value[:1] in (b"{", b"[") and value != b"[]" and (found := expanded(value)):
            return found
        return schema, to_json(value)

    def member(json: bytes | None) -> tuple[bytes, bytes]:
        if json is None or json[:1] == b'"':
            return part(json and member_text(json, what))
        return expanded(json) or (schema, STRING.json(json))

    return member if source.is_member else part


def _envelope(settings: Debezium, sources: Sequence[ConnectField], what: str) -> Callable[..., bytes]:
    names = [jackson(name) for name in ("payload", *(name for name, _ in settings.envelope))]
    parts = [_part(settings, s, what, expands=settings.expand_json and i == 0) for i, s in enumerate(sources)]
    names = [name.replace(b"%", b"%%") for name in names]
    body = b"{%b}" % b",".join(name + b":%b" for name in names)
    fields = b",".join(b'%b,"field":' + name + b"}" for name in names)

    def plain(*values: bytes | None) -> bytes:
        return body % tuple([part(value)[1] for part, value in zip(parts, values, strict=False)])

    def with_schema(*values: bytes | None) -> bytes:
        done = [part(value) for part, value in zip(parts, values, strict=False)]
        name = values[-1] if len(values) > len(parts) else None
        struct = b'{"type":"struct","fields":[%b],"optional":false%b}' % (
            fields % tuple([schema[:-1] for schema, _ in done]),
            b',"name":' + STRING.json(name) if name else b"",
        )
        return _WRAPPED % (struct, body % tuple([json for _, json in done]))

    return with_schema if settings.converter == "json_with_schema" else plain
