"""An event as the application gives it, and its validation."""

import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, Final, NamedTuple
from uuid import UUID, uuid4

from relayd._client.connections import is_a
from relayd._client.errors import InvalidEvent


class _Tombstone(Enum):
    TOMBSTONE = "TOMBSTONE"


TOMBSTONE: Final = _Tombstone.TOMBSTONE


class Event(NamedTuple):
    """One event for `emit_many`, with the arguments of `emit`."""

    aggregate_type: str
    aggregate_id: str | int | UUID
    type: str
    payload: object
    headers: Mapping[str, str] | None = None


@dataclasses.dataclass(slots=True)
class Body:
    """A serialised payload. `data` is None for a tombstone."""

    data: bytes | None
    is_json: bool


@dataclasses.dataclass(slots=True)
class Checked:
    id: UUID
    aggregate_type: str
    aggregate_id: str
    type: str
    body: Body
    headers: str | None  # a JSON object
    has_own_headers: bool  # as opposed to the trace context alone


def _plain(value: Any) -> object:
    if is_a(value, "pydantic", "BaseModel"):
        return value.model_dump(mode="json")
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Enum) and value is not TOMBSTONE:
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise InvalidEvent(
        f"The payload holds a value of type {type(value).__qualname__}, which JSON cannot express."
        " Convert it, or serialise the whole payload yourself and pass bytes."
    )


# The default separators are those that jsonb prints, so the size that is checked is the size that is sent.
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode

_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")


def holds_nul(json_text: str) -> bool:
    return "\\u0000" in json_text and _ESCAPED_NUL.search(json_text) is not None


def serialise(payload: object) -> Body:
    if isinstance(payload, Body):
        return payload
    if payload is None:
        raise InvalidEvent("The payload is None. To send a tombstone, pass relayd.outbox.TOMBSTONE.")
    if payload is TOMBSTONE:
        return Body(None, False)
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return Body(bytes(payload), False)
    try:
        return Body(to_json(payload).encode(), True)
    except InvalidEvent:
        raise
    except UnicodeError:
        found = "it holds a lone surrogate, which is not Unicode text"
    except RecursionError:
        found = "it is nested too deeply"
    except TypeError:
        found = "it has a key that is not a string or a number"
    except ValueError:
        found = "it holds NaN, an infinity, itself, or a model that cannot be dumped"
    raise InvalidEvent(f"The payload cannot be written as JSON: {found}.")


def check(event: Event, trace: Mapping[str, str], max_bytes: int) -> Checked:
    aggregate_type, aggregate_id, event_type, payload, own_headers = event
    if isinstance(aggregate_id, (int, UUID)) and not isinstance(aggregate_id, bool):
        aggregate_id = str(aggregate_id)
    aggregate_type = _text("aggregate_type", aggregate_type)
    aggregate_id = _text("aggregate_id", aggregate_id)
    event_type = _text("type", event_type)
    body = serialise(payload)
    headers = _headers(own_headers, trace) if own_headers is not None or trace else None
    size = len(body.data or b"") + len(f"{aggregate_id}{event_type}{headers or ''}".encode())
    if size > max_bytes:
        raise InvalidEvent(
            f"The event has {size:,} bytes and the limit is {max_bytes:,}. Send a reference to the data,"
            " or raise both Kafka's limit and max_bytes."
        )
    return Checked(uuid4(), aggregate_type, aggregate_id, event_type, body, headers, bool(own_headers))


def _headers(own: Mapping[str, str] | None, trace: Mapping[str, str]) -> str | None:
    if own is not None and not isinstance(own, Mapping):
        raise InvalidEvent(f"headers is of type {type(own).__qualname__}; needed a mapping of str to str.")
    headers = {}
    for name, value in (own or {}).items():
        if _text("A header's name", name).startswith("relayd-"):
            raise InvalidEvent(f"Header {name!r}: names that start with relayd- are the relay's own.")
        headers[name] = value if value == "" else _text(f"Header {name!r}", value)
    if "traceparent" not in headers:
        headers = {**trace, **headers}
    return to_json(headers) if headers else None


_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _text(what: str, value: object) -> str:
    if type(value) is str and value and value.isprintable():
        return value
    if not isinstance(value, str):
        found = "None" if value is None else f"of type {type(value).__qualname__}"
        raise InvalidEvent(f"{what} is {found}; needed a string.")
    if not value:
        raise InvalidEvent(f"{what} is empty; needed some text.")
    if _NOT_TEXT.search(value):
        raise InvalidEvent(f"{what} holds a NUL or a lone surrogate, which Postgres cannot store as text.")
    return str.__str__(value)  # The value of an enum member, never its name.
