"""JSON as Kafka Connect's JsonConverter writes it, and the event router's expansion of a payload.

Expansion gives Debezium's bytes wherever those hold all of the payload. Where Debezium would drop a null or
an empty array, round a number or crash, the payload's own data is kept.
"""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec

from relayd.mapping.functions import NOT_JSON

# A scalar's Connect type; ("array", items); or ("struct", members, whether it is optional).
_Shape: TypeAlias = Any

_UNTYPED = "bytes"  # what Debezium calls a null that it keeps
_NO_SCHEMA = "none"  # data that JSON holds and no Connect schema does
_SCALARS = {str: "string", bool: "boolean", msgspec.Raw: "double", type(None): _UNTYPED}
_NUMBERS = ("int32", "int64", "double")
_CACHED_SCHEMA_BYTES = 16_384  # of payload; the shape of a larger one is not kept
_encode = msgspec.json.Encoder().encode
_JACKSON_DIFFERS = re.compile(rb"\\\\|\\u00[01][a-f]|[\xf0-\xf4][\x80-\xbf]{3}")
_BELOW_FOUR_BYTES = bytes(range(0xF0))


class _Mixed(Exception):
    """An array whose elements differ in type, which every version of Debezium leaves unexpanded."""


def _jackson_escape(found: re.Match[bytes]) -> bytes:
    text = found[0]
    if text[0] == 0x5C:
        return text[:2] + text[2:].upper()
    return b"\\u%04X\\u%04X" % divmod(int.from_bytes(text.decode().encode("utf-16-be")), 0x10000)


def jackson(value: object) -> bytes:
    """Compact JSON, with upper-case escapes and with characters past U+FFFF as surrogate pairs."""
    text = _encode(value)
    if text.find(b"\\u00") >= 0 or (not text.isascii() and text.translate(None, _BELOW_FOUR_BYTES)):
        return _JACKSON_DIFFERS.sub(_jackson_escape, text)
    return text


def java_number(text: str) -> bytes:
    """A decimal number in the notation of Double.toString, with every digit that is not a trailing zero."""
    sign, digits, exponent = Decimal(text).as_tuple()
    if not isinstance(exponent, int):
        return text.encode()
    figures = "".join(map(str, digits))
    power = exponent + len(figures) - 1
    figures = figures.rstrip("0")
    if not figures:
        body = "0.0"
    elif 0 <= power < 7:
        body = f"{figures[: power + 1].ljust(power + 1, '0')}.{figures[power + 1 :] or 0}"
    elif -3 <= power < 0:
        body = f"0.{'0' * (-power - 1)}{figures}"
    else:
        body = f"{figures[0]}.{figures[1:] or 0}E{power}"
    return ("-" * sign + body).encode()


# Most fractions need only lose their trailing zeros.
_PLAIN_FRACTION = re.compile(r"(-?(?:[1-9]\d{0,6}\.|0\.(?!000))(?:\d*[1-9]|0))0*").fullmatch


def _fraction(text: str) -> msgspec.Raw:
    if plain := _PLAIN_FRACTION(text):
        return msgspec.Raw(plain[1])
    return msgspec.Raw(java_number(text))


_decode = msgspec.json.Decoder(float_hook=_fraction).decode


def expand(payload: bytes) -> bytes | None:
    """The payload as embedded JSON; None if it stays a string."""
    try:
        value = _decode(payload)
        if payload.find(b"[") >= 0 and isinstance(value, dict | list):
            _check_arrays(value)
        return jackson(value)
    except (*NOT_JSON, ArithmeticError, _Mixed):
        return None


def expand_with_schema(payload: bytes, name: str) -> tuple[bytes, bytes] | None:
    """The inferred schema and the JSON; None if the payload stays a string."""
    try:
        value = _decode(payload)
        to_json = _cached_schema if len(payload) <= _CACHED_SCHEMA_BYTES else _schema_json
        return to_json(_shape(value), name), jackson(value)
    except (*NOT_JSON, ArithmeticError, _Mixed):
        return None


def _check_arrays(value: Any) -> None:
    """Raise `_Mixed` where `_shape` would, without inferring every member's type."""
    is_list = type(value) is list
    for inner in value if is_list else value.values():
        kind = type(inner)
        if is_list and kind is not dict:
            _shape(value)
            return
        if kind is dict or kind is list:
            _check_arrays(inner)


def _shape(value: Any) -> _Shape:
    kind = type(value)
    if kind is int:
        return "int32" if -(2**31) <= value < 2**31 else "int64" if -(2**63) <= value < 2**63 else _NO_SCHEMA
    if kind is dict:
        members = [(name, _SCALARS.get(type(v)) or _shape(v)) for name, v in value.items()]
        return "struct", tuple(members), True
    if kind is not list:
        return _SCALARS[kind]
    shapes = list(dict.fromkeys([_shape(element) for element in value if element is not None]))
    if len(shapes) <= 1:
        return "array", shapes[0] if shapes else _UNTYPED if value else "string"
    if any(shape[0] != "struct" for shape in shapes):
        raise _Mixed
    return "array", _merge(shapes, optional=None in value)


def _merge(shapes: list[_Shape], *, optional: bool = True) -> _Shape:
    shapes = list(dict.fromkeys(shape for shape in shapes if shape != _UNTYPED)) or [_UNTYPED]
    if len(shapes) == 1:
        return shapes[0]
    if all(shape in _NUMBERS for shape in shapes):
        return max(shapes, key=_NUMBERS.index)
    if all(shape[0] == "array" for shape in shapes):
        return "array", _merge([shape[1] for shape in shapes])
    if any(shape[0] != "struct" for shape in shapes):
        return _NO_SCHEMA
    members: dict[str, list[_Shape]] = {}
    for shape in shapes:
        for name, member in shape[1]:
            members.setdefault(name, []).append(member)
    return "struct", tuple((name, _merge(found)) for name, found in members.items()), optional


def _schema(shape: _Shape, name: str) -> dict[str, Any]:
    if shape == _NO_SCHEMA:
        raise _Mixed
    if isinstance(shape, str):
        return {"type": shape, "optional": True}
    if shape[0] == "array":
        return {"type": "array", "items": _schema(shape[1], name), "optional": True}
    fields = [_schema(member, f"{name}.{field}") | {"field": field} for field, member in shape[1]]
    return {"type": "struct", "fields": fields, "optional": shape[2], "name": name}


def _schema_json(shape: _Shape, name: str) -> bytes:
    return jackson(_schema(shape, name))


_cached_schema = lru_cache(maxsize=128)(_schema_json)
