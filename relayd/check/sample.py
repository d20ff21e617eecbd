"""Which topics the outboxes feed, as far as the routes and a few real rows tell."""

import re
from collections import Counter
from collections.abc import Iterable

from relayd.admin.preview_rows import from_table
from relayd.check.findings import Findings
from relayd.mapping.model import Text, constant
from relayd.mapping.record import Unroutable
from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.rows import Ordered
from relayd.settings.model import Settings

ROWS = 100


class Sample:
    def __init__(self, settings: Settings) -> None:
        self.largest: dict[str, int] = {}  # by topic that is certain to be needed: its largest sampled record
        self.by_key = True  # every route leaves the partition to the key
        self._patterns: list[str] = []
        self._routers = settings.routers()
        for route in (route for router in self._routers.values() for route in router.mapping.routes):
            self.by_key &= route.shape.partition is None
            for topic in route.topics:
                if (name := constant(topic)) is not None:
                    self.largest[name.decode()] = 0
                # A template with no fixed text would match every topic in the cluster.
                elif isinstance(topic, Text) and any(
                    isinstance(p, bytes) and p.strip(b"._-") for p in topic.parts
                ):
                    parts = (re.escape(p.decode()) if isinstance(p, bytes) else ".+" for p in topic.parts)
                    self._patterns.append("".join(parts))

    def route_rows(self, conn: Connection, name: str, table: Table, findings: Findings) -> None:
        plan = self._routers[name].plan(table.columns)
        if plan.problems:
            return
        rows, causes = from_table(conn, Ordered(table, None), None, ROWS).rows, Counter[str]()
        for row in rows:
            try:
                record = plan.route(row, None)
            except Unroutable as error:
                causes[error.cause] += error.due_ms is None
                continue
            if record:
                for topic in record.topics:
                    self.largest[topic] = max(self.largest.get(topic, 0), record.size)
        if causes := +causes:
            findings.warn(
                "routes",
                f"{causes.total()} of {len(rows)} rows sampled from {table.name} would be dead letters "
                f"({', '.join(causes)}). Fix outboxes.{name}; this shows why:",
                f"relayd preview --outbox {name}",
            )

    def matching(self, names: Iterable[str]) -> list[str]:
        return sorted(
            name for name in names if any(re.fullmatch(pattern, name) for pattern in self._patterns)
        )
