"""Compile a mapping's expressions, for one layout, into Python expressions over `row`.

Nothing that a user wrote is ever part of the source: names, text and patterns are bound as constants.
"""

import binascii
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
    Lookup,
    Member,
    Name,
    Object,
    Text,
    constant,
    describe,
)
from relayd.mapping.row import MESSAGE_COLUMNS, Column, TableSchema
from relayd.text import suggestion

# Given a variable for each column that is needed, by index: the statements that set them, and their globals.
Decoder: TypeAlias = Callable[[dict[int, str]], tuple[list[str], dict[str, Any]]]

_CONTENT = Name("")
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
        self.needs: set[int] = set()
        self.problems: dict[str, None] = {}
        self._indexes = {column.name: index for index, column in enumerate(columns)}
        self._constants: dict[str, Any] = {}
        self._documents: dict[tuple[Expression, tuple[str, ...]], str] = {}
        self._temporaries = 0

    def function(
        self, parameters: str, body: list[str], *, decoding: Decoder | None = None
    ) -> Callable[..., Any]:
        """It takes its columns from the parameter `row`, or else by the statements that `decoding` gives."""
        lines = [f"c{index} = row[{index}]" for index in sorted(self.needs)]
        if decoding:
            lines, scope = decoding({index: f"c{index}" for index in self.needs})
            self._constants |= scope
        lines += [f"{document} = None" for document in self._documents.values()]
        source = "\n    ".join([f"def compiled({parameters}):", *lines, *body])
        exec(compile(source, "<mapping>", "exec"), self._constants)
        compiled: Callable[..., Any] = self._constants.pop("compiled")
        return compiled

    def bind(self, value: object) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def temporary(self) -> str:
        self._temporaries += 1
        return f"t{self._temporaries}"

    def what(self, expression: Expression) -> str:
        return f"{expression.where}: {describe(expression)}"

    def fail(self, cause: Reason, detail: str) -> str:
        return f"{self.bind(functions.fail)}({self.bind(cause)}, {self.bind(detail)})"

    def unless_null(self, code: str, then: Callable[[str], str], otherwise: str = "None") -> str:
        if code.isidentifier():
            return f"({otherwise} if {code} is None else {then(code)})"
        value = self.temporary()
        return f"({otherwise} if ({value} := {code}) is None else {then(value)})"

    def call(
        self, function: Callable[..., object], code: str, *arguments: object, otherwise: str = "None"
    ) -> str:
        rest = "".join(f", {self.bind(argument)}" for argument in arguments)
        return self.unless_null(code, lambda value: f"{self.bind(function)}({value}{rest})", otherwise)

    def required(self, expression: Expression, cause: Reason = Reason.MISSING_FIELD, advice: str = "") -> str:
        failure = self.fail(cause, f"{self.what(expression)} is NULL{advice}")
        return self.unless_null(self.text(expression, strict=True), str, failure)

    def column(self, expression: Expression) -> Column | None:
        if isinstance(expression, Name) and expression.name in self._indexes:
            return self.columns[self._indexes[expression.name]]
        return None

    def lacks(self, expression: Expression) -> bool:
        """Whether this is a default that does not apply to the table."""
        optional = isinstance(expression, Name) and expression.optional
        return optional and self.columns != MESSAGE_COLUMNS and self.column(expression) is None

    def spellings(self, subject: Expression, written: str, where: str) -> list[bytes]:
        """How a row spells a value that the configuration compares it with."""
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
                problem = (
                    f"{column.name} is an integer, so it is never {written!r}. Write plain decimal digits"
                )
                self.problems[f"{where}: {problem}, with no leading zero"] = None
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
                return self._member(expression, strict, functions.member_text, what)
            case Text():
                return self._template(expression, strict)
            case First():
                *earlier, last = expression.options
                return f"({' or '.join([*map(self.text, earlier), self.text(last, strict=strict)])})"
            case Object():
                names = [functions.json_string(name.encode(), what) for name, _ in expression.members]
                form = b"{" + b",".join(name.replace(b"%", b"%%") + b":%b" for name in names) + b"}"
                values = "".join(f"{self.json(part, strict)} or b'null', " for _, part in expression.members)
                return f"({self.bind(form)} % ({values}))"
            case Decode():
                source = self.text(expression.source, strict=strict)
                return self.call(_DECODERS[expression.how], source, what)
            case Capture():
                source = self.text(expression.source, strict=strict)
                code = self.call(functions.capture, source, expression.pattern, expression.result, what)
                return self._found(code, strict, f"{what} does not match the pattern")
            case Lookup():
                table = {
                    spelling: result.encode()
                    for written, result in expression.table
                    for spelling in self.spellings(expression.source, written, expression.where)
                }
                code = f"{self.bind(table.get)}({self.text(expression.source, strict=strict)})"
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
            return f"{self.bind({b't': b'true', b'f': b'false'}.get)}({code})"
        if oid == type_oids.BYTEA:
            code = self.call(functions.to_base64, code)
        elif oid in (type_oids.TIMESTAMP, type_oids.TIMESTAMPTZ):
            code = self.call(functions.to_rfc3339, code, self.zone, what)
        return self.call(functions.json_string, code, what)

    def expect_object(self, expression: Expression) -> None:
        if (column := self.column(expression)) and column.type_oid in type_oids.NEVER_OBJECTS:
            problem = f"column {column.name!r} cannot hold a JSON object; json, jsonb, text and bytea can"
            self.problems[f"{expression.where}: {problem}"] = None

    def _found(self, code: str, strict: bool, detail: str) -> str:
        return self.unless_null(code, str, self.fail(Reason.MISSING_FIELD, detail)) if strict else code

    def _name(self, name: Name, strict: bool) -> str:
        if column := self.column(name):
            index = self._indexes[name.name]
            self.needs.add(index)
            if column.type_oid == type_oids.BYTEA:
                return self.unless_null(
                    f"c{index}", lambda value: f"{self.bind(binascii.unhexlify)}({value}[2:])"
                )
            return f"c{index}"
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
        code = self._member(member, strict, functions.member_text, self.what(name))
        if name.name != "payload":
            return code
        # JSON cannot carry bytes, so a writer with a binary payload sends it under this other name.
        binary = self.text(Decode(Name("payload_base64", where=name.where), "base64", where=name.where))
        content = self._document(_CONTENT, ())
        return f"({code} if 'payload' in {content} or 'payload_base64' not in {content} else {binary})"

    def _document(self, source: Expression, path: tuple[str, ...]) -> str:
        """The members at a path, parsed when first asked for and then kept for the row."""
        name = self._documents.setdefault((source, path), f"d{len(self._documents)}")
        parse: Callable[..., functions.Members] = functions.members
        what = self.what(source)
        if path:
            text = f"{self._document(source, path[:-1])}.get({self.bind(path[-1])})"
        else:
            self.expect_object(source)
            text = self.text(source)
            if source == _CONTENT:
                parse, what = functions.message_members, "the message's content"
        return f"({name} or ({name} := {self.bind(parse)}({text}, {self.bind(what)})))"

    def _member(self, member: Member, strict: bool, read: Callable[..., object], *arguments: object) -> str:
        code = f"{self._document(member.source, member.path[:-1])}.get({self.bind(member.path[-1])})"
        absent = "None"
        if strict:
            failure = self.fail(
                Reason.MISSING_FIELD, f"{member.where}: {describe(member).lstrip('.')} is absent"
            )
            absent = self.unless_null(self.text(member.source, strict=True), lambda _: failure)
        return self.call(read, code, *arguments, otherwise=absent)

    def _template(self, template: Text, strict: bool) -> str:
        if (fixed := constant(template)) is not None:
            return self.bind(fixed)
        form = b"".join(p.replace(b"%", b"%%") if isinstance(p, bytes) else b"%b" for p in template.parts)
        holes = [p for p in template.parts if not isinstance(p, bytes)]
        values = "".join(f"{self.required(hole) if strict else self.text(hole)}, " for hole in holes)
        if strict:
            return f"({self.bind(form)} % ({values}))"
        filled = self.temporary()
        return f"(None if None in ({filled} := ({values})) else {self.bind(form)} % {filled})"

    def _debezium(self, settings: Debezium, strict: bool) -> str:
        sources, codes = [], []
        for field in (settings.source, *(field for _, field in settings.envelope)):
            if column := self.column(field):
                self.text(field)
                sources.append(ConnectField(column))
                codes.append(f"c{self._indexes[column.name]}")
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
                "does. Remove `debezium` here to send the column as Postgres spells it"
            )
            self.problems[problem] = None
            return self.fail(Reason.BAD_VALUE, problem)
        return codes[0] if convert is None else f"{self.bind(convert)}({', '.join(codes)})"

    def _encoded(self, encode: Encode, strict: bool) -> str:
        source, what = encode.source, self.what(encode)
        if encode.how == "json":
            column = self.column(source)
            typed = column is not None and column.type_oid in type_oids.NEVER_OBJECTS | type_oids.DOCUMENTS
            if typed or isinstance(source, Member):
                return self.json(source, strict)
            return self.call(functions.valid_json, self.text(source, strict=strict), what)
        code = self.text(source, strict=strict)
        match encode.how:
            case "json_string":
                return self.call(functions.json_string, code, what)
            case "base64":
                return self.call(functions.to_base64, code)
            case "int64":
                return self.call(functions.to_int64, code, what)
            case "rfc3339":
                return self.call(functions.to_rfc3339, code, self.zone, what)
            case "lower" | "upper":
                change = str.lower if encode.how == "lower" else str.upper
                return self.call(lambda value: change(functions.utf8(value, what)).encode(), code)
