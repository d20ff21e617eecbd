"""The base of every group of settings, and the types that several of them use."""

import re
from datetime import timedelta
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

T = TypeVar("T")

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_UNITS = ("second", "minute", "hour", "day", "week")
_SECONDS |= {word + plural: _SECONDS[word[0]] for word in _UNITS for plural in ("", "s")}
_SPAN = r"(\d{1,9}(?:\.\d+)?) *([a-z]+) *"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, defer_build=True)


def _form(value: object) -> str:
    if isinstance(value, list):
        return "<list>"
    return "<map>" if isinstance(value, dict | BaseModel) else "<text>"


# Validates a setting only as the form (text, list or map) that was written, so a mistake gives one error.
BY_FORM = Discriminator(_form, custom_error_type="form", custom_error_message="cannot take this form")
AS_TEXT, AS_LIST, AS_MAP = Tag("<text>"), Tag("<list>"), Tag("<map>")
FORM_TAGS = frozenset(tag.tag for tag in (AS_TEXT, AS_LIST, AS_MAP))


def listed(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]


def _duration(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    spans = re.findall(_SPAN, text)
    if re.fullmatch(f"(?:{_SPAN})+", text) and all(unit in _SECONDS for _, unit in spans):
        return timedelta(seconds=min(sum(float(count) * _SECONDS[unit] for count, unit in spans), 1e10))
    raise ValueError("needs a number and a unit, such as 90s, 30m, 12h or 7d")


def _seconds(value: Any) -> Any:
    has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
    return _duration(value).total_seconds() if has_unit else value


Duration = Annotated[timedelta, BeforeValidator(_duration, json_schema_input_type=str)]
Timeout = Annotated[
    float, Field(ge=1, le=3600), BeforeValidator(_seconds, json_schema_input_type=float | str)
]
