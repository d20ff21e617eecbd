"""The field language as the user writes it: values, text and conditions."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from relayd.mapping.model import BinaryMode, Converter, DecimalMode, Decoding, Encoding, TimeMode
from relayd.mapping.syntax import is_template, parse_field, parse_template
from relayd.settings.section import AS_LIST, AS_MAP, AS_TEXT, BY_FORM, Section


def _template(text: str) -> str:
    parse_template(text)
    return text


def _field(text: str) -> str:
    if is_template(text):
        return _template(text)
    parse_field(text)
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        hint = ". Write a named group as (?P<name>...)" if re.search(r"\(\?<\w", text) else ""
        raise ValueError(f"is not a regular expression: {error}{hint}") from None
    return text


TemplateText = Annotated[str, AfterValidator(_template)]
FieldText = Annotated[str, AfterValidator(_field)]
PatternText = Annotated[str, AfterValidator(_pattern)]

_Field = Annotated[FieldText, AS_TEXT]
_Template = Annotated[TemplateText, AS_TEXT]
_Derived = Annotated["Derived", AS_MAP]
_Fields = Annotated[list[Annotated[_Field | _Derived, BY_FORM]], Field(min_length=1), AS_LIST]
_Templates = Annotated[list[Annotated[_Template | _Derived, BY_FORM]], Field(min_length=1), AS_LIST]

Value = Annotated[_Field | _Derived | _Fields, BY_FORM]  # a plain word is a field's name
TextValue = Annotated[_Template | _Derived | _Templates, BY_FORM]  # a plain word is literal text


class DebeziumEncoding(Section):
    converter: Converter
    raw_bytes: bool = False
    expand_json: bool = False
    tombstone_on_empty: bool = False
    envelope: dict[str, FieldText] = Field(default_factory=dict)
    envelope_name: TemplateText | None = None
    binary_handling_mode: BinaryMode = "bytes"
    time_precision_mode: TimeMode = "adaptive"
    decimal_handling_mode: DecimalMode = "precise"

    @model_validator(mode="after")
    def _needs_json(self) -> Self:
        if (self.expand_json or self.envelope) and not self.converter.startswith("json"):
            raise ValueError("expand_json and envelope need the converter json or json_with_schema")
        return self


class Derived(Section):
    """One source, then steps, which apply in the order listed here."""

    field: Value | None = None
    text: TemplateText | None = None
    object: dict[str, Value] | None = None
    decode: Decoding | None = None
    match: PatternText | None = None
    replace: TemplateText | None = None
    lookup: dict[str, str] | None = None
    default: TemplateText | None = None
    encode: Encoding | None = None
    debezium: (
        Annotated[Annotated[Converter, AS_TEXT] | Annotated[DebeziumEncoding, AS_MAP], BY_FORM] | None
    ) = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if [self.field, self.text, self.object].count(None) != 2:
            raise ValueError("needs a field's name, or exactly one of the keys field, text and object")
        if self.replace is not None and self.match is None:
            raise ValueError("has replace, which needs match")
        if self.encode is not None and self.debezium is not None:
            raise ValueError("has both encode and debezium; keep one")
        if self.match is not None:
            self.captured()
        return self

    def captured(self) -> tuple[str | int, ...]:
        """What `match` gives: text, and the numbers of groups."""
        pattern = re.compile(self.match or "")
        if self.replace is None:
            return (min(pattern.groups, 1),)
        groups = {str(number): number for number in range(pattern.groups + 1)} | dict(pattern.groupindex)
        parts = parse_template(self.replace)
        for part in parts:
            if not isinstance(part, str) and ".".join(part) not in groups:
                raise ValueError(
                    f"replace has {{{'.'.join(part)}}}, but match has the groups {', '.join(groups)}"
                )
        return tuple(part if isinstance(part, str) else groups[part[0]] for part in parts)


_OneConstant = Annotated[str | None, AS_TEXT]
_ConstantList = Annotated[list[str | None], Field(min_length=1), AS_LIST]
_Constants = Annotated[_OneConstant | _ConstantList, BY_FORM]
_Prefixes = Annotated[Annotated[str, AS_TEXT] | Annotated[list[str], Field(min_length=1), AS_LIST], BY_FORM]


class Test(Section):
    not_: _Constants = Field(default=None, alias="not")
    prefix: _Prefixes | None = None
    matches: PatternText | None = None
    present: bool | None = None

    @model_validator(mode="after")
    def _tests_something(self) -> Self:
        if "not_" not in self.model_fields_set and (self.prefix, self.matches, self.present) == (None,) * 3:
            raise ValueError("needs a value, a list of values, or one of not, prefix, matches and present")
        return self


Expectation = Annotated[_OneConstant | _ConstantList | Annotated[Test, AS_MAP], BY_FORM]
