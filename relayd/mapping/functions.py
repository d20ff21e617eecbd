"""What compiled plans call at run time.

Each function takes a value that is not NULL. One that can fail also takes `what`, the setting and field to
name in the error.
"""

import binascii
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NoReturn, TypeAlias

import msgspec

from relayd.errors import Reason
from relayd.mapping.record import Headers, Unroutable

Members: TypeAlias = dict[str, msgspec.Raw]

OWN_HEADER_PREFIX = "relayd-"
HEADER_OVERHEAD = 8  # two varints, for lengths below 128 MiB
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
NOT_JSON = (ValueError, RecursionError)  # msgspec's errors and UnicodeError are ValueErrors

# Raw leaves a member unparsed, so its numbers stay exact and its size costs little.
_decode_container = msgspec.json.Decoder(Members | list[msgspec.Raw] | None).decode
_decode_strings = msgspec.json.Decoder(dict[str, str]).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode
_decode_string = msgspec.json.Decoder(str).decode
_encode = msgspec.json.Encoder().encode
_NO_MEMBERS: Members = {}
_INTEGER = re.compile(rb"-?\d{1,19}")
_EPOCH_NUMBER = re.compile(rb"(-?\d{1,19})(\.\d+)?")
_LEAST_MILLISECONDS = 10**11  # 1973; less is surely seconds, and would make an event due at once
_PROPERTY = re.compile(r"((?:\\.|[^\\=:\s])*)\s*[=:]?\s*(.*)")
_PROPERTY_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.|$)")
_PROPERTY_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def fail(cause: Reason, detail: str) -> NoReturn:
    raise Unroutable(cause, detail)


def members(document: bytes | msgspec.Raw | None, what: str) -> Members:
    """The members of an object, or the elements of an array by their index. Anything else has none."""
    if document is None:
        return _NO_MEMBERS
    try:
        found: Members | list[msgspec.Raw] | None = _decode_container(document)
    except NOT_JSON:
        valid_json(bytes(document), what)
        return _NO_MEMBERS
    if isinstance(found, dict):
        return found
    return {str(index): element for index, element in enumerate(found or ())}


def message_members(content: bytes | None, what: str) -> Members:
    if not content or content.lstrip()[:1] != b"{":
        fail(Reason.NOT_JSON, f"{what} is not a JSON object")
    return members(content, what)


def member_text(member: bytes | msgspec.Raw, what: str) -> bytes | None:
    """A string's own text; None for null; the exact JSON of anything else."""
    text = bytes(member)
    if text[0] != 0x22:
        return None if text == b"null" else text
    if 0x5C not in text:
        return text[1:-1]
    try:
        return _decode_string(text).encode()
    except NOT_JSON:
        fail(Reason.NOT_JSON, f"{what} is a JSON string that is not valid Unicode")


def member_json(member: msgspec.Raw) -> bytes | None:
    text = bytes(member)
    return None if text == b"null" else text


def valid_json(text: bytes, what: str) -> bytes:
    try:
        _decode_raw(text)
        text.decode()
    except NOT_JSON:
        fail(Reason.NOT_JSON, f"{what} is not valid JSON, or is nested too deeply")
    return text


def utf8(value: bytes, what: str) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        fail(Reason.BAD_VALUE, f"{what} is not UTF-8 text")


def change_case(value: bytes, change: Callable[[str], str], what: str) -> bytes:
    return change(utf8(value, what)).encode()


def json_string(value: bytes, what: str) -> bytes:
    return _encode(utf8(value, what))


def json_number(value: bytes) -> bytes:
    """JSON has no NaN or Infinity, so those become strings."""
    return value if value[-1:].isdigit() else b'"%b"' % value


def from_base64(value: bytes, what: str) -> bytes:
    """Accepts either alphabet, with or without padding and line breaks."""
    text = value.translate(bytes.maketrans(b"-_", b"+/"), b"\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        fail(Reason.BAD_VALUE, f"{what} is not base64")


def to_base64(value: bytes) -> bytes:
    return binascii.b2a_base64(value, newline=False)


def parse_properties(text: str) -> dict[str, str]:
    """Read the format of java.util.Properties."""

    def unescape(escaped: str) -> str:
        units = _PROPERTY_ESCAPE.sub(
            lambda m: chr(int(m[1][1:], 16)) if len(m[1]) == 5 else _PROPERTY_CONTROLS.get(m[1], m[1]),
            escaped,
        )
        return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    found = {}
    pending: list[str] = []
    for line in [*re.split(r"\r\n|\r|\n", text), ""]:
        line = line.lstrip()
        if not pending and line[:1] in ("", "#", "!"):
            continue
        continued = (len(line) - len(line.rstrip("\\"))) % 2
        pending.append(line[:-1] if continued else line)
        if not continued and (entry := _PROPERTY.match("".join(pending))):
            found[unescape(entry[1])] = unescape(entry[2])
            pending.clear()
    return found


def from_properties(value: bytes, what: str) -> bytes:
    return _encode(parse_properties(utf8(value, what)))


def capture(value: bytes, pattern: re.Pattern[str], result: tuple[str | int, ...], what: str) -> bytes | None:
    found = pattern.fullmatch(utf8(value, what))
    if found is None:
        return None
    return "".join([part if isinstance(part, str) else found[part] or "" for part in result]).encode()


def integer(value: bytes, low: int, high: int, what: str) -> int:
    if not _INTEGER.fullmatch(value) or not low <= (number := int(value)) <= high:
        fail(Reason.BAD_VALUE, f"{what} is not a whole number from {low} to {high}")
    return number


def to_int64(value: bytes, what: str) -> bytes:
    return integer(value, -(2**63), 2**63 - 1, what).to_bytes(8, signed=True)


def from_epoch(unit: timedelta, value: bytes, what: str) -> bytes:
    with suppress(OverflowError):
        if number := _EPOCH_NUMBER.fullmatch(value):
            return (EPOCH + unit * (float(value) if number[2] else int(value))).isoformat().encode()
    fail(Reason.BAD_VALUE, f"{what} is not a number that gives a time in the years 1 to 9999")


def moment(value: bytes, zone: tzinfo, what: str) -> datetime:
    """A time in Postgres's or ISO 8601's format, or a number of milliseconds since 1970."""
    try:
        if number := _EPOCH_NUMBER.fullmatch(value):
            if 0 < int(number[1]) < _LEAST_MILLISECONDS:
                advice = "use `decode: epoch_seconds`"
                fail(Reason.BAD_VALUE, f"{what} is too small for milliseconds since 1970; {advice}")
            return EPOCH + int(number[1]) * MILLISECOND
        found = datetime.fromisoformat(value.decode())
        return (found if found.tzinfo else found.replace(tzinfo=zone)).astimezone(UTC)
    except (ValueError, OverflowError):
        fail(Reason.BAD_VALUE, f"{what} is not a time in the years 1 to 9999")


def to_rfc3339(value: bytes, zone: tzinfo, what: str) -> bytes:
    return moment(value, zone, what).isoformat().replace("+00:00", "Z").encode()


def record_timestamp(value: bytes, zone: tzinfo, what: str) -> int:
    milliseconds = (moment(value, zone, what) - EPOCH) // MILLISECOND
    if milliseconds < 0:
        fail(Reason.BAD_VALUE, f"{what} is before 1970, which a Kafka timestamp cannot be")
    return milliseconds or 1  # the producer reads 0 as "now"


def require_due(value: bytes, zone: tzinfo, now: Callable[[], float], what: str) -> None:
    if value == b"-infinity":
        return
    due = moment(value, zone, what)
    if due.timestamp() > now():
        detail = f"{what} says that the event is not due until {due.isoformat(timespec='seconds')}"
        raise Unroutable(Reason.NOT_DUE, detail, due_ms=-((EPOCH - due) // MILLISECOND))


def spreader(names: frozenset[str], prefixes: tuple[str, ...], what: str) -> Callable[[Headers, bytes], int]:
    """The function adds a JSON object's members as headers, unless they exist, and returns the bytes added."""

    def cost(name: str) -> int:
        """0 for a name that is left out."""
        own = name[: len(OWN_HEADER_PREFIX)].lower() == OWN_HEADER_PREFIX
        if own or name in names or name.startswith(prefixes):
            return 0
        if "\0" in name:
            fail(Reason.ILLEGAL_HEADER, f"{what} has a member with NUL in its name")
        return len(name.encode()) + HEADER_OVERHEAD

    known_cost = lru_cache(maxsize=1024)(cost)

    def spread(headers: Headers, document: bytes) -> int:
        found: Mapping[str, str | msgspec.Raw]
        try:
            found = _decode_strings(document)
        except NOT_JSON:
            found = members(document, what)
            if document.lstrip()[:1] != b"{" and document.strip() not in (b"null", b"[]"):
                fail(Reason.NOT_JSON, f"{what} is not a JSON object")
        taken = dict(headers)
        size = 0
        for name, member in found.items():
            if name not in taken and (added := known_cost(name) if len(name) < 100 else cost(name)):
                value = member.encode() if isinstance(member, str) else member_text(member, what)
                headers.append((name, value))
                size += added + len(value or b"")
        return size

    return spread
