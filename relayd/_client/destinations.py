"""Where events go, a table or logical messages, and the SQL that puts them there."""

import json
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from relayd._client import contract
from relayd._client.connections import Statement, Steps
from relayd._client.errors import InvalidEvent, UsageError
from relayd._client.events import Body, Checked, holds_nul, to_json

Values: TypeAlias = dict[str, str | None]


class Sql(NamedTuple):
    one: str
    one_locked: str
    many: str


def _statements(template: str, names: Iterable[str]) -> Sql:
    """`template` ends in a select list, with <name> where the text of each value goes."""
    head, _, selected = template.rpartition("SELECT")

    def filled(value: str) -> str:
        return f"{head}SELECT" + re.sub(r"<(\w+)>", value, selected)

    one = filled(r"CAST(%(\1)s AS text)")
    kind, key = "CAST(%(aggregatetype)s AS text)", "CAST(%(aggregateid)s AS text)"
    # The filter runs before the row is made, so an identity column also follows the order of the lock.
    lock = contract.lock_aggregate(contract.gate_of(kind), contract.key_of(kind, key))
    fields = ", ".join(f"{name} text" for name in names)
    events = f"ROWS FROM (json_to_recordset(CAST(CAST(%(events)s AS text) AS json)) AS ({fields}))"
    many = filled(r"e.\1") + f" FROM {events} WITH ORDINALITY e ORDER BY e.ordinality"
    return Sql(one, f"{one} WHERE {lock}", many)


class Messages:
    sql = _statements("SELECT pg_logical_emit_message(true, <prefix>, <content>)", ["prefix", "content"])

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def values(self, event: Checked) -> Values:
        data = event.body.data
        if data is None:
            payload = '"payload": null'
        elif not event.body.is_json:
            payload = f'"payload_base64": "{b64encode(data).decode()}"'
        elif data.startswith(b'"') or data == b"null":
            # The relay unquotes a string and takes null for a tombstone, so these are quoted once more.
            payload = f'"payload": {to_json(data.decode())}'
        else:
            payload = f'"payload": {data.decode()}'
        content = f'{to_json(_names(event))[:-1]}, "headers": {event.headers or "{}"}, {payload}}}'
        return {
            "aggregatetype": event.aggregate_type,
            "aggregateid": event.aggregate_id,
            "prefix": self._prefix,
            "content": content,
        }


class _Column(NamedTuple):
    type: str  # of the base type, for a domain
    longest: int | None
    required: bool


class TableDestination:
    def __init__(self, name: str, columns: Mapping[str, _Column]) -> None:
        if missing := [column for column in contract.COLUMNS if column not in columns]:
            raise UsageError(
                f"Table {name} has no column {', '.join(missing)}; emit needs {', '.join(contract.COLUMNS)}."
                " Write to a table of another shape with your own INSERT."
            )
        self._name = name
        self._columns = {c: columns[c] for c in (*contract.COLUMNS, "headers") if c in columns}
        for column, allowed in _ALLOWED.items():
            if column in columns and columns[column].type not in allowed:
                raise UsageError(
                    f"{name}.{column} is {columns[column].type}; emit needs {' or '.join(allowed)}."
                )
        self._limits = [(c, facts.longest) for c, facts in self._columns.items() if facts.longest]
        selected = ", ".join(_conversion(f"<{c}>", facts.type) for c, facts in self._columns.items())
        self.sql = _statements(
            f"INSERT INTO {name.replace('%', '%%')} ({', '.join(self._columns)}) SELECT {selected}",
            self._columns,
        )

    def values(self, event: Checked) -> Values:
        values = _names(event)
        values["payload"] = self._payload(event.body)
        if "headers" in self._columns:
            values["headers"] = event.headers or ("{}" if self._columns["headers"].required else None)
        elif event.has_own_headers:
            raise InvalidEvent(
                f"The event has headers, but {self._name} has no column for them."
                f" Add one: ALTER TABLE {self._name} ADD headers jsonb"
            )
        for column, longest in self._limits:
            if (length := len(values[column] or "")) > longest:
                raise InvalidEvent(
                    f"{self._name}.{column} holds {longest} characters; the event has {length}."
                )
        return values

    def _payload(self, body: Body) -> str | None:
        column = self._columns["payload"]
        if body.data is None:
            if column.required:
                raise InvalidEvent(f"A tombstone is a NULL payload, but {self._name}.payload is NOT NULL.")
            return None
        if column.type == "bytea":
            return b64encode(body.data).decode()
        try:
            text = normal = body.data.decode()
            if not body.is_json and column.type in ("json", "jsonb"):
                # Numbers stay text, whatever their size; the second step refuses NaN and lone surrogates.
                normal = to_json(json.loads(text, parse_int=str, parse_float=str))
                normal.encode()
        except (ValueError, RecursionError):
            found = f"bytes that are not {'JSON' if column.type.startswith('json') else 'UTF-8'}"
        else:
            if "\0" not in text and not (column.type == "jsonb" and holds_nul(normal)):
                return text
            found = "a NUL character"
        raise InvalidEvent(
            f"{self._name}.payload is {column.type}, which cannot hold {found}."
            " Use a table whose payload is bytea, or logical messages."
        )


Destination: TypeAlias = Messages | TableDestination

_ALLOWED = {
    "id": ("uuid", "text", "character varying", "character"),
    "payload": ("jsonb", "json", "bytea", "text", "character varying"),
    "headers": ("jsonb", "json", "text", "character varying"),
}


def _conversion(value: str, column_type: str) -> str:
    if column_type == "bytea":
        return f"decode({value}, 'base64')"
    if column_type in ("text", "character varying", "character"):
        return value  # An explicit cast would silently truncate a long value.
    return f"CAST({value} AS {column_type.replace('%', '%%')})"


def _names(event: Checked) -> Values:
    return {
        "id": str(event.id),
        "aggregatetype": event.aggregate_type,
        "aggregateid": event.aggregate_id,
        "type": event.type,
    }


# The name is quoted but not qualified, so that it goes on following the caller's search_path.
_DESCRIBE = """
SELECT array_to_string(ARRAY(SELECT quote_ident(unnest(parse_ident(CAST(%(table)s AS text))))), '.'),
       CAST(a.attname AS text), format_type(base.type, NULL),
       CASE WHEN base.type IN (1042, 1043) AND base.modifier > 4 THEN base.modifier - 4 END,
       a.attnotnull OR t.typnotnull
FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_type t ON t.oid = a.atttypid,
     LATERAL (SELECT coalesce(nullif(t.typbasetype, 0), t.oid), greatest(a.atttypmod, t.typtypmod))
         AS base (type, modifier)
WHERE a.attrelid = to_regclass(CAST(%(table)s AS text)) AND a.attnum > 0 AND NOT a.attisdropped
"""


def describe(table: str) -> Steps[TableDestination]:
    rows = yield Statement(_DESCRIBE, {"table": table}, returns_rows=True)
    if not rows:
        raise UsageError(
            f"There is no table {table!r} in this database. Make it with `relayd setup --create-table`,"
            " or name yours with table=."
        )
    return TableDestination(rows[0][0], {name: _Column(*facts) for _, name, *facts in rows})
