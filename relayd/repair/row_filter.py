"""The row filter: which rows a verify or replay is about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from relayd.errors import CommandError, ConfigError
from relayd.mapping import type_oids
from relayd.mapping.model import Expression, Name, unconverted
from relayd.mapping.router import Plan, Router
from relayd.mapping.row import Row
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.rows import condition, literal, quoted, require_column
from relayd.settings.model import Settings
from relayd.settings.outboxes import OutboxSettings
from relayd.text import suggestion

_PLAIN_TYPES = type_oids.INTEGERS | {type_oids.TEXT, type_oids.VARCHAR, type_oids.UUID}


@dataclass
class RowFilter:
    """Rows that meet every condition given."""

    outbox: str | None = None
    ids: Sequence[str] = ()
    keys: Sequence[str] = ()
    columns: Sequence[str] = ()  # each NAME=VALUE
    where: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    time_column: str | None = None
    found_ids: set[str] = field(default_factory=set)

    @property
    def narrows(self) -> bool:
        return any((self.ids, self.keys, self.columns, self.where, self.since, self.until))

    def check(self, settings: Settings) -> None:
        tables = [name for name, outbox in settings.outboxes.items() if outbox.table]
        if not tables or (self.outbox in settings.outboxes and self.outbox not in tables):
            raise ConfigError("An outbox of logical messages has no rows to read; only a table keeps them.")
        if self.outbox is not None and self.outbox not in tables:
            raise ConfigError(
                f"--outbox: there is no outbox {self.outbox!r}; {suggestion(self.outbox, tables)}"
            )
        if self.since and self.until and self.since >= self.until:
            raise ConfigError("--since must be earlier than --until.")

    def require_ids_found(self) -> None:
        if lacking := [event_id for event_id in self.ids if event_id not in self.found_ids]:
            raise CommandError(f"No chosen row has the id {', '.join(lacking[:10])}.")

    def sql(self, conn: Connection, name: str, outbox: OutboxSettings, router: Router, table: Table) -> str:
        """The filter as SQL. Routes may format ids and keys differently from Postgres, so `test` checks those again."""
        if self.outbox not in (None, name):
            return "false"
        self.ids = _normalized(self.ids, table, [router.mapping.id])
        self.keys = _normalized(self.keys, table, _keys(router))
        parts = [condition(conn, table, self.where, "--where")] if self.where else []
        values: dict[str, list[str]] = {}
        for pair in self.columns:
            column, equals, value = pair.partition("=")
            if not equals:
                raise ConfigError(f"--column needs NAME=VALUE, and has {pair!r}.")
            values.setdefault(require_column(table, column, "--column"), []).append(literal(value))
        parts += [condition(conn, table, f"{c} IN ({', '.join(v)})", "--column") for c, v in values.items()]
        if self.since or self.until:
            parts.append(self._period(conn, outbox, table))
        if self.ids and (plain := _plain(table, [router.mapping.id])):
            parts.append(among(plain, self.ids))
        if self.keys and (plain := key_column(router, table)):
            parts.append(among(plain, self.keys))
        return " AND ".join(parts) or "true"

    def _period(self, conn: Connection, outbox: OutboxSettings, table: Table) -> str:
        name = self.time_column or (outbox.retention.column if outbox.retention else "created_at")
        column = require_column(table, name, "--time-column")
        if table.types.get(name) == type_oids.TIMESTAMP:
            column = f"({column} AT TIME ZONE {literal(outbox.time_zone)})"
        bounds = [f"{column} {op} {literal(at)}" for op, at in ((">=", self.since), ("<", self.until)) if at]
        return condition(conn, table, " AND ".join(bounds), "--time-column")

    def test(self, plan: Plan) -> Callable[[Row, bytes | None], bool] | None:
        """A predicate on a row and its key, or None if the SQL is enough."""
        ids, keys = set(self.ids), {key.encode(errors="surrogateescape") for key in self.keys}

        def chosen(row: Row, key: bytes | None) -> bool:
            if ids:
                if (event_id := plan.event_id(row)) not in ids:
                    return False
                self.found_ids.add(event_id)
            return not keys or key in keys

        return chosen if ids or keys else None


def _normalized(values: Sequence[str], table: Table, sources: Sequence[Expression | None]) -> Sequence[str]:
    """Postgres prints a uuid in lower case, however it was written."""
    uuids = [quoted(column.name) for column in table.columns if column.type_oid == type_oids.UUID]
    return [value.strip().lower() for value in values] if _plain(table, sources) in uuids else values


def among(column: str, values: Sequence[str]) -> str:
    readable = (value.encode(errors="replace").decode() for value in values)
    return f"{column}::text IN ({', '.join(map(literal, readable))})"


def _keys(router: Router) -> list[Expression | None]:
    return [route.shape.key for route in router.mapping.routes if not route.drop]


def key_column(router: Router, table: Table) -> str | None:
    """The column whose unconverted value is every record's key, if there is one."""
    keys = _keys(router)
    return _plain(table, keys) if all(key is unconverted(key) for key in keys if key) else None


def _plain(table: Table, expressions: Sequence[Expression | None]) -> str | None:
    sources = {expression and unconverted(expression) for expression in expressions}
    source = sources.pop() if len(sources) == 1 else None
    names = [column.name for column in table.columns if column.type_oid in _PLAIN_TYPES]
    return quoted(source.name) if isinstance(source, Name) and source.name in names else None
