"""Rows and table schemas."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from relayd.mapping import type_oids

# Each value in Postgres's text format, in UTF-8; None is NULL. Every connection pins
# DateStyle=ISO, TimeZone=UTC and bytea_output=hex, so a row is the same whether streamed or selected.
Row: TypeAlias = Sequence[bytes | None]


class Column(NamedTuple):
    name: str
    type_oid: int  # of the base type, for a domain
    type_modifier: int = -1
    # From the catalog, since pgoutput sends neither. Debezium's encodings depend on them.
    not_null: bool = False
    default: str | None = None  # from pg_get_expr


TableSchema: TypeAlias = tuple[Column, ...]

# A logical message is a row of one column. No column of a table can have an empty name.
MESSAGE_COLUMNS: TableSchema = (Column("", type_oids.JSON),)


def renamed(columns: TableSchema, renames: Collection[tuple[str, str]]) -> TableSchema:
    """With the current names. `renames` are pairs of old and new, and may form chains, in any order."""
    names = [column.name for column in columns]
    for old, new in [*renames] * len(renames):
        if old in names and new not in names:
            names[names.index(old)] = new
    return tuple(column._replace(name=name) for column, name in zip(columns, names, strict=True))
