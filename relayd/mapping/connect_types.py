"""What Debezium makes of each Postgres type: its Connect schema, and a value as text and as JSON."""

import base64
import binascii
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Context, Decimal
from typing import Any, TypeAlias

import msgspec

from relayd.mapping import type_oids
from relayd.mapping.connect_json import jackson, java_number
from relayd.mapping.functions import EPOCH, MILLISECOND, json_number, to_base64
from relayd.mapping.model import Debezium
from relayd.mapping.row import Column

Convert: TypeAlias = Callable[[bytes], bytes]

_FIRST_USER_OID = 16384
_CHAR, _OID, _XML = 18, 26, 142
_ADDRESSES = {650, 774, 829, 869}  # cidr, macaddr8, macaddr, inet
_PLAIN_STRINGS = {type_oids.TEXT, type_oids.VARCHAR, type_oids.BPCHAR, _CHAR, *_ADDRESSES}
_MICROSECOND = timedelta(microseconds=1)
_EXACT = Context(prec=150_000)  # more digits than a numeric can have
_LITERAL = re.compile(r"\(?'((?:[^']|'')*)'(?:::[\w \".()]+)?|(-?[\d.]+|true|false)")
_CALL = re.compile(r"\(?[\w.]+\(.*", re.DOTALL)


@dataclass(frozen=True)
class ConnectType:
    """Each function takes the column's value in Postgres's text format, and may raise ValueError."""

    type: str
    text: Convert | None  # None if the text is Postgres's own
    json: Convert
    logical: dict[str, Any] = field(default_factory=dict)
    placeholder: bytes | None = None  # Debezium's value for a default that calls a function
    header: Convert | None = None  # where a header differs from the text
    fields: list[dict[str, Any]] | None = None

    def schema(self, column: Column) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": self.type, **({"fields": self.fields} if self.fields else {})}
        schema |= {"optional": not column.not_null, **self.logical}
        if (default := self.default(column)) is not None:
            schema["default"] = msgspec.Raw(self.json(default))
        return schema

    def default(self, column: Column) -> bytes | None:
        """Debezium puts this in the schema, and sends it in place of NULL."""
        written = column.default
        if written is None or written.startswith("NULL") or self.placeholder is None:
            return None
        if literal := _LITERAL.fullmatch(written):
            value = (literal[2] or literal[1].replace("''", "'")).encode()
        elif _CALL.fullmatch(written) or (written.isidentifier() and column.type_oid in type_oids.MOMENTS):
            value = self.placeholder
        elif written.isidentifier():
            value = written.encode()
        else:
            return None
        with suppress(ValueError, ArithmeticError):
            msgspec.json.decode(self.json(value))
            return value
        return None


def _named(name: str) -> dict[str, Any]:
    return {"name": name, "version": 1}


def quoted(value: bytes) -> bytes:
    return jackson(value.decode())


def _string(text: Convert | None = None, name: str = "", placeholder: bytes | None = b"") -> ConnectType:
    json = quoted if text is None else lambda value: b'"%b"' % text(value)
    return ConnectType("string", text, json, _named(name) if name else {}, placeholder)


def _number(kind: str, text: Convert | None = None, name: str = "", placeholder: bytes = b"0") -> ConnectType:
    json = json_number if text is None else lambda value: json_number(text(value))
    return ConnectType(kind, text, json, _named(name) if name else {}, placeholder)


def _boolean(value: bytes) -> bytes:
    return b"true" if value[:1] == b"t" else b"false"


def _fraction(value: bytes) -> bytes:
    return java_number(value.decode())


STRING = _string()
_FIXED = {
    type_oids.UUID: _string(None, "io.debezium.data.Uuid", b"00000000-0000-0000-0000-000000000000"),
    type_oids.JSON: _string(None, "io.debezium.data.Json", b"{}"),
    type_oids.JSONB: _string(None, "io.debezium.data.Json", b"{}"),
    _XML: _string(None, "io.debezium.data.Xml"),
    type_oids.BOOL: ConnectType("boolean", _boolean, _boolean, placeholder=b"f"),
    type_oids.INT2: _number("int16"),
    type_oids.INT4: _number("int32"),
    type_oids.INT8: _number("int64"),
    _OID: _number("int64"),
    type_oids.FLOAT4: _number("float", _fraction),
    type_oids.FLOAT8: _number("double", _fraction),
} | dict.fromkeys(_PLAIN_STRINGS, STRING)


def connect_type(column: Column, settings: Debezium) -> ConnectType | None:
    """None for a type whose bytes relayd cannot reproduce."""
    oid = column.type_oid
    if oid == type_oids.BYTEA:
        return _binary(settings)
    if oid == type_oids.NUMERIC:
        return _numeric(column, settings)
    if oid in type_oids.MOMENTS or oid == type_oids.TIME:
        return _temporal(column, settings)
    if oid >= _FIRST_USER_OID:  # usually an enum, whose schema would list its labels
        return None if settings.converter == "json_with_schema" else STRING
    return _FIXED.get(oid)


def unhex(value: bytes) -> bytes:
    return binascii.unhexlify(value[2:])


def _binary(settings: Debezium) -> ConnectType:
    if settings.binary == "hex":
        return _string(lambda value: value[2:], placeholder=None)
    encode = base64.urlsafe_b64encode if settings.binary == "base64-url-safe" else to_base64
    encoded = _string(lambda value: encode(unhex(value)), placeholder=None)
    if settings.binary != "bytes":
        return encoded
    # StringConverter writes a Java buffer's debugging text, with none of the data. relayd writes the bytes.
    return replace(encoded, type="bytes", text=unhex, header=encoded.text)


def _unscaled(number: Decimal, scale: int) -> bytes:
    whole = int(number.scaleb(scale, _EXACT))
    return to_base64(whole.to_bytes((whole if whole >= 0 else ~whole).bit_length() // 8 + 1, signed=True))


def _numeric(column: Column, settings: Debezium) -> ConnectType:
    if settings.decimal == "double":
        return _number(
            "double",
            lambda value: java_number(repr(float(value)).replace("inf", "Infinity").replace("nan", "NaN")),
        )
    if column.type_modifier < 0:
        return _string(placeholder=b"0") if settings.decimal == "string" else _VARIABLE_SCALE
    precision, scale = divmod(column.type_modifier - 4, 0x10000)
    scale = (scale ^ 1024) - 1024  # eleven bits, signed

    def text(value: bytes) -> bytes:
        return format(Decimal(value.decode()), f".{max(scale, 0)}f").encode()

    if settings.decimal == "string":
        return _string(text, placeholder=b"0")
    logical = _named("org.apache.kafka.connect.data.Decimal")
    logical["parameters"] = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return ConnectType(
        "bytes", text, lambda v: b'"%b"' % _unscaled(Decimal(v.decode()), scale), logical, b"0"
    )


def _variable_scale(value: bytes) -> bytes:
    scale = len(value.partition(b".")[2].rstrip(b"0"))
    return b'{"scale":%d,"value":"%b"}' % (scale, _unscaled(Decimal(value.decode()), scale))


_VARIABLE_SCALE = ConnectType(
    "struct",
    None,
    _variable_scale,
    _named("io.debezium.data.VariableScaleDecimal") | {"doc": "Variable scaled decimal"},
    header=_variable_scale,
    fields=[
        {"type": t, "optional": False, "field": name} for t, name in (("int32", "scale"), ("bytes", "value"))
    ],
)


def _temporal(column: Column, settings: Debezium) -> ConnectType:
    oid, digits = column.type_oid, 6 if column.type_modifier < 0 else column.type_modifier
    connect = settings.time == "connect"
    package = "org.apache.kafka.connect.data." if connect else "io.debezium.time."
    micro = not connect and (digits > 3 or (oid == type_oids.TIME and settings.time != "adaptive"))
    unit, prefix = (_MICROSECOND, "Micro") if micro else (MILLISECOND, "")
    start = b"1970-01-01 00:00:00"
    infinities = {b"infinity": 9223372036825200000, b"-infinity": -9223372036832400000}
    if micro:
        infinities = {b"infinity": 2**63 - 1, b"-infinity": -(2**63)}

    def zoned(value: bytes) -> bytes:
        if value in infinities:
            return value
        text = datetime.fromisoformat(value.decode()).astimezone(UTC).isoformat(timespec="microseconds")
        return f"{text[: 20 + digits].rstrip('.')}Z".encode()

    def since_epoch(value: bytes) -> bytes:
        if value in infinities:
            return b"%d" % infinities[value]
        return b"%d" % ((datetime.fromisoformat(value.decode()).replace(tzinfo=UTC) - EPOCH) // unit)

    def days(value: bytes) -> bytes:
        return b"%d" % (date.fromisoformat(value.decode()) - EPOCH.date()).days

    def since_midnight(value: bytes) -> bytes:
        hours, minutes, seconds = map(float, value.split(b":"))
        return b"%d" % (timedelta(hours=hours, minutes=minutes, seconds=seconds) // unit)

    if oid == type_oids.TIMESTAMPTZ:
        return _string(zoned, "io.debezium.time.ZonedTimestamp", start + b"+00")
    if oid == type_oids.TIMESTAMP:
        return _number("int64", since_epoch, f"{package}{prefix}Timestamp", start)
    if oid == type_oids.DATE:
        return _number("int32", days, f"{package}Date", start[:10])
    return _number("int64" if micro else "int32", since_midnight, f"{package}{prefix}Time", start[11:])
