"""Compile a mapping's expressions, for one table schema, into Python source.

A user's text never becomes code. Values are passed in as globals, and only appear in the source reduced to the
letters, digits and underscores of a variable's name. tests/mapping/test_generated_code.py shows the output.
"""

import binascii
import itertools
import keyword
import linecache
import re
import weakref
from collections import Counter
from collections.abc import Callable
from datetime import timedelta, tzinfo
from functools import partial
from typing import Any, TypeAlias

from relayd.errors import Reason
from relayd.mapping import functions, type_oids
from relayd.mapping.connect_converters import ConnectField, Unsupported, converter
from relayd.mapping.model import (
    Capture,
    Debezium,
    Decode,
    Decoding,
    Encode,
    Expression,
    First,
    Member,
    Name,
    Object,
    Text,
    ValueMap,
    constant,
    describe,
)
from relayd.mapping.row import MESSAGE_COLUMNS, Column, TableSchema
from relayd.text import suggestion

# Given a variable for each column that is needed, by index: the statements that set them, and their globals.
Decoder: TypeAlias = Callable[[dict[int, str]], tuple[list[str], dict[str, Any]]]

# Names that the generated code uses directly, which `variable` must not hand out.
_RESERVED = (
    "row frame position_headers number branch topics key value event_id header headers extra size error"
    " cell cell_end cell_length len ValueError"
)
_file_numbers = itertools.count(1)

_CONTENT = Name("")  # the only column of a logical message
_BOOLEANS = {"t": "true", "true": "true", "yes": "true", "on": "true", "1": "true"} | dict.fromkeys(
    ("f", "false", "no", "off", "0"), "false"
)
_DECODERS: dict[Decoding, Callable[[bytes, str], bytes]] = {
    "base64": functions.from_base64,
    "properties": functions.from_properties,
    "epoch_seconds": partial(functions.from_epoch, timedelta(seconds=1)),
    "epoch_microseconds": partial(functions.from_epoch, timedelta(microseconds=1)),
}


class Compiler:
    """Builds one function. `strict` code raises where a value is absent; other code gives None."""

    def __init__(self, columns: TableSchema, zone: tzinfo) -> None:
        self.columns = columns
        self.zone = zone
        self.needs: dict[int, str] = {}  # the variable for each column that is read, by index
        self.problems: dict[str, None] = {}
        self.source = ""
        self._indexes = {column.name: index for index, column in enumerate(columns)}
        self._globals: dict[str, Any] = {}
        self._bound: dict[tuple[int, str], str] = {}
        self._documents: dict[tuple[Expression, tuple[str, ...]], str] = {}
        self._names = Counter([*_RESERVED.split(), *keyword.kwlist])

    def function(
        self, name: str, parameters: str, body: list[str], decoding: Decoder | None = None
    ) -> Callable[..., Any]:
        """It takes its columns from the parameter `row`, or else by the statements that `decoding` gives."""
        lines = [f"{variable} = row[{index}]" for index, variable in sorted(self.needs.items())]
        if decoding:
            lines, scope = decoding(self.needs)
            self._globals |= scope
        lines += [f"{document} = None" for document in self._documents.values()]
        self.source = "\n    ".join([f"def {name}({parameters}):", *lines, *body]) + "\n"
        file = f"<mapping {next(_file_numbers)}>"
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(self.source, file, "exec"), self._globals, defined)
        # Tracebacks read their lines from linecache. The entry is removed when the code is freed.
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        weakref.finalize(defined[name].__code__, linecache.cache.pop, file, None)
        return defined[name]

    def variable(self, hint: str) -> str:
        """A new identifier that resembles `hint`, which may be any text."""
        name = stem = re.sub(r"^(?![A-Za-z])", "v", "_".join(re.findall("[A-Za-z0-9]+", hint)))[:60]
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 1
        return name

    def bind(self, value: Any, hint: str = "") -> str:
        """The name of a global that holds `value`: in upper case, unless it is a function."""
        hint = hint or getattr(value, "func", value).__name__
        if (key := (id(value), hint)) not in self._bound:
            self._bound[key] = self.variable(hint if callable(value) else hint.upper())
            self._globals[self._bound[key]] = value
        return self._bound[key]

    def what(self, expression: Expression) -> str:
        return f"{expression.where}: {describe(expression)}"

    def fail(self, cause: Reason, detail: str, hint: str = "detail") -> str:
        return f"{self.bind(functions.fail)}({self.bind(cause, cause.name)}, {self.bind(detail, hint)})"

    def unless_null(self, code: str, then: Callable[[str], str], otherwise: str = "None") -> str:
        if code.isidentifier():
            return f"({otherwise} if {code} is None else {then(code)})"
        value = self.variable("found")
        return f"({otherwise} if ({value} := {code}) is None else {then(value)})"

    def call(self, function: Callable[..., object], code: str, otherwise: str = "None", **rest: Any) -> str:
        """Unless `code` gives NULL. `rest` is passed by position; its keywords only name the constants."""
        arguments = "".join(f", {self.bind(argument, hint)}" for hint, argument in rest.items())
        return self.unless_null(code, lambda value: f"{self.bind(function)}({value}{arguments})", otherwise)

    def require(
        self, variable: str, expression: Expression, cause: Reason = Reason.MISSING_FIELD, advice: str = ""
    ) -> list[str]:
        """Statements that set `variable`, and raise if it is NULL."""
        lines = [f"{variable} = {self.text(expression, strict=True)}"]
        if isinstance(expression, Text | Object):  # never NULL in strict code
            return lines
        return [*lines, f"if {variable} is None:", f"    {self._fail_null(expression, cause, advice)}"]

    def _fail_null(self, value: Expression, cause: Reason = Reason.MISSING_FIELD, advice: str = "") -> str:
        return self.fail(cause, f"{self.what(value)} is NULL{advice}", f"{describe(value)} is null")

    def column(self, expression: Expression) -> Column | None:
        if isinstance(expression, Name) and expression.name in self._indexes:
            return self.columns[self._indexes[expression.name]]
        return None

    def lacks(self, expression: Expression) -> bool:
        """Whether this is a default that does not apply to the table."""
        optional = isinstance(expression, Name) and expression.optional
        return optional and self.columns != MESSAGE_COLUMNS and self.column(expression) is None

    def row_values(self, subject: Expression, written: str, where: str) -> list[bytes]:
        """The bytes in a row that count as equal to `written`, a value from the configuration."""
        column = self.column(subject)
        if column is None:
            return [written.encode(), *([written.lower().encode()] * (written.lower() in ("true", "false")))]
        if column.type_oid == type_oids.BOOL:
            if written.lower() in _BOOLEANS:
                return [_BOOLEANS[written.lower()][0].encode()]
            self.problems[f"{where}: {column.name} is a boolean, so it is never {written!r}"] = None
        elif column.type_oid in type_oids.INTEGERS:
            digits = written.removeprefix("-")
            if not (digits.isascii() and digits.isdigit()) or (digits[0] == "0" and written != "0"):
                advice = "Write plain decimal digits, with no leading zero"
                self.problems[
                    f"{where}: {column.name} is an integer, so it is never {written!r}. {advice}"
                ] = None
        elif column.type_oid == type_oids.UUID:
            written = written.lower()
        elif column.type_oid == type_oids.BPCHAR:
            written = written.ljust(column.type_modifier - 4)
        return [written.encode()]

    def text(self, expression: Expression, *, strict: bool = False) -> str:
        what = self.what(expression)
        match expression:
            case Name():
                return self._name(expression, strict)
            case Member():
                return self._member(expression, strict, functions.member_text, what=what)
            case Text():
                return self._template(expression, strict)
            case First():
                *earlier, last = expression.options
                return f"({' or '.join([*map(self.text, earlier), self.text(last, strict=strict)])})"
            case Object():
                names = [functions.json_string(name.encode(), what) for name, _ in expression.members]
                form = b"{" + b",".join(name.replace(b"%", b"%%") + b":%b" for name in names) + b"}"
                values = "".join(f"{self.json(part, strict)} or b'null', " for _, part in expression.members)
                return f"({self.bind(form, 'object_template')} % ({values}))"
            case Decode():
                source = self.text(expression.source, strict=strict)
                return self.call(_DECODERS[expression.how], source, what=what)
            case Capture():
                source = self.text(expression.source, strict=strict)
                code = self.call(
                    functions.capture, source, pattern=expression.pattern, result=expression.result, what=what
                )
                return self._found(code, strict, f"{what} does not match the pattern")
            case ValueMap():
                table = {
                    value: result.encode()
                    for written, result in expression.table
                    for value in self.row_values(expression.source, written, expression.where)
                }
                code = f"{self.bind(table.get, 'lookup')}({self.text(expression.source, strict=strict)})"
                return self._found(code, strict, f"{what} has a value that the lookup lacks")
            case Encode():
                return self._encoded(expression, strict)
            case Debezium():
                return self._debezium(expression, strict)

    def json(self, expression: Expression, strict: bool) -> str:
        """The value as JSON text, by its own type."""
        what = self.what(expression)
        if isinstance(expression, Name) and self.columns == MESSAGE_COLUMNS:
            expression = Member(_CONTENT, (expression.name,), where=expression.where)
        if isinstance(expression, Member):
            return self._member(expression, strict, functions.member_json)
        if isinstance(expression, First):
            *earlier, last = expression.options
            choices = "".join(
                f"{self.json(option, False)} if {self.text(option)} else " for option in earlier
            )
            return f"({choices}{self.json(last, strict)})"
        code = self.text(expression, strict=strict)
        match expression:
            case Object() | Encode(how="json" | "json_string") | Decode(how="properties"):
                return code
        oid = column.type_oid if (column := self.column(expression)) else type_oids.TEXT
        if oid in type_oids.DOCUMENTS | type_oids.INTEGERS:
            return code
        if oid in type_oids.FRACTIONS:
            return self.call(functions.json_number, code)
        if oid == type_oids.BOOL:
            return f"{self.bind({b't': b'true', b'f': b'false'}.get, 'json_boolean')}({code})"
        if oid == type_oids.BYTEA:
            code = self.call(functions.to_base64, code)
        elif oid in (type_oids.TIMESTAMP, type_oids.TIMESTAMPTZ):
            code = self.call(functions.to_rfc3339, code, zone=self.zone, what=what)
        return self.call(functions.json_string, code, what=what)

    def expect_object(self, expression: Expression) -> None:
        if (column := self.column(expression)) and column.type_oid in type_oids.NEVER_OBJECTS:
            problem = f"column {column.name!r} cannot hold a JSON object; json, jsonb, text and bytea can"
            self.problems[f"{expression.where}: {problem}"] = None

    def _found(self, code: str, strict: bool, detail: str) -> str:
        return self.unless_null(code, str, self.fail(Reason.MISSING_FIELD, detail)) if strict else code

    def _read(self, column: Column) -> str:
        if (index := self._indexes[column.name]) not in self.needs:
            self.needs[index] = self.variable(f"col_{column.name or 'content'}")
        return self.needs[index]

    def _name(self, name: Name, strict: bool) -> str:
        if column := self.column(name):
            variable = self._read(column)
            if column.type_oid == type_oids.BYTEA:
                return self.unless_null(
                    variable, lambda value: f"{self.bind(binascii.unhexlify)}({value}[2:])"
                )
            return variable
        if self.columns == MESSAGE_COLUMNS:
            return self._message_member(name, strict and not name.optional)
        if name.optional:
            return "None"
        problem = f"{name.where}: the table has no column {name.name!r}"
        problem += ", which is the default here; " if name.implied else "; "
        problem += suggestion(name.name, self._indexes)
        self.problems[problem] = None
        return self.fail(Reason.MISSING_FIELD, problem)

    def _message_member(self, name: Name, strict: bool) -> str:
        member = Member(_CONTENT, (name.name,), where=name.where)
        code = self._member(member, strict, functions.member_text, what=self.what(name))
        if name.name != "payload":
            return code
        # JSON cannot carry bytes, so a writer with a binary payload sends it under this other name.
        binary = self.text(Decode(Name("payload_base64", where=name.where), "base64", where=name.where))
        content = self._document(_CONTENT, ())
        return f"({code} if 'payload' in {content} or 'payload_base64' not in {content} else {binary})"

    def _document(self, source: Expression, path: tuple[str, ...]) -> str:
        """The members at a path, parsed when first asked for and then kept for the row."""
        if (source, path) not in self._documents:
            self._documents[source, path] = self.variable(f"parsed_{describe(Member(source, path))}".lower())
        name = self._documents[source, path]
        parse: Callable[..., functions.Members] = functions.members
        what = self.what(source)
        if path:
            text = self._get(source, path)
        else:
            self.expect_object(source)
            text = self.text(source)
            if source == _CONTENT:
                parse, what = functions.message_members, "the message's content"
        return f"({name} or ({name} := {self.bind(parse)}({text}, {self.bind(what, 'what')})))"

    def _get(self, source: Expression, path: tuple[str, ...]) -> str:
        return f"{self._document(source, path[:-1])}.get({self.bind(path[-1], f'member_{path[-1]}')})"

    def _member(self, member: Member, strict: bool, read: Callable[..., object], **rest: object) -> str:
        code = self._get(member.source, member.path)
        absent = "None"
        if strict:
            field = describe(member).lstrip(".")
            failure = self.fail(
                Reason.MISSING_FIELD, f"{member.where}: {field} is absent", f"{field} is absent"
            )
            absent = self.unless_null(self.text(member.source, strict=True), lambda _: failure)
        return self.call(read, code, absent, **rest)

    def _template(self, template: Text, strict: bool) -> str:
        if (fixed := constant(template)) is not None:
            return self.bind(fixed, "text")
        form = b"".join(p.replace(b"%", b"%%") if isinstance(p, bytes) else b"%b" for p in template.parts)
        fields = [p for p in template.parts if not isinstance(p, bytes)]
        codes = [self.text(field, strict=strict) for field in fields]
        if strict:
            codes = [self.unless_null(c, str, self._fail_null(h)) for c, h in zip(codes, fields, strict=True)]
        values = "".join(f"{code}, " for code in codes)
        if strict:
            return f"({self.bind(form, 'template')} % ({values}))"
        filled = self.variable("parts")
        return f"(None if None in ({filled} := ({values})) else {self.bind(form, 'template')} % {filled})"

    def _debezium(self, settings: Debezium, strict: bool) -> str:
        sources, codes = [], []
        for field in (settings.source, *(field for _, field in settings.envelope)):
            if column := self.column(field):
                sources.append(ConnectField(column))
                codes.append(self._read(column))
            else:
                typed = settings.converter.startswith("json") and (
                    isinstance(field, Member) or (isinstance(field, Name) and self.columns == MESSAGE_COLUMNS)
                )
                sources.append(ConnectField(Column(describe(field), type_oids.TEXT), is_member=typed))
                codes.append(self.json(field, strict) if typed else self.text(field, strict=strict))
        if settings.envelope and settings.envelope_name is not None:
            codes.append(self.text(settings.envelope_name))
        try:
            convert = converter(settings, sources, self.what(settings))
        except Unsupported as unsupported:
            problem = (
                f"{settings.where}: relayd cannot write the type of column {str(unsupported)!r} as Debezium "
                "does. Remove `debezium` here to send the column in Postgres's text format"
            )
            self.problems[problem] = None
            return self.fail(Reason.BAD_VALUE, problem)
        return codes[0] if convert is None else f"{self.bind(convert, 'like_debezium')}({', '.join(codes)})"

    def _encoded(self, encode: Encode, strict: bool) -> str:
        source, what = encode.source, self.what(encode)
        if encode.how == "json":
            column = self.column(source)
            typed = column is not None and column.type_oid in type_oids.NEVER_OBJECTS | type_oids.DOCUMENTS
            if typed or isinstance(source, Member):
                return self.json(source, strict)
            return self.call(functions.valid_json, self.text(source, strict=strict), what=what)
        code = self.text(source, strict=strict)
        match encode.how:
            case "json_string":
                return self.call(functions.json_string, code, what=what)
            case "base64":
                return self.call(functions.to_base64, code)
            case "int64":
                return self.call(functions.to_int64, code, what=what)
            case "rfc3339":
                return self.call(functions.to_rfc3339, code, zone=self.zone, what=what)
            case "lower" | "upper":
                change = str.lower if encode.how == "lower" else str.upper
                return self.call(functions.change_case, code, change=change, what=what)
