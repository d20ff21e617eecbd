"""Which partitions may hold rows that never passed through the stream.

Attaching a table writes none of its rows to the log, and nothing in a row tells whether it came before the
attachment: transaction ids are not in commit order, and an update gives a row a new one. So it is the attachment
that is judged. It is trusted if the table was created as a partition, was seen empty since, was there when the
outbox joined (so that `existing_rows` settled its rows), or an operator has vouched for it.
"""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from psycopg.types.json import Jsonb

from relayd.postgres.catalog import Table
from relayd.postgres.connection import Connection
from relayd.postgres.schema import OutboxRecord, require_set_up

# Attaching or detaching rewrites the catalog row of every column but the system's. So an inherited column whose
# row is still from the same command as that of `ctid` shows a table that has been a partition from its start.
# But a change that is rolled back leaves its own command's number in `cmin`. Two things give that away: `xmax`,
# until the row is frozen, and a column from the same command as the row in pg_inherits, as attaching makes them.
_ATTACHMENTS = """
WITH RECURSIVE tree AS (
    SELECT inhrelid, xmin::text, cmin::text, ARRAY[inhrelid] AS path FROM pg_inherits WHERE inhparent = %s
    UNION ALL SELECT i.inhrelid, i.xmin::text, i.cmin::text, path || i.inhrelid
    FROM tree JOIN pg_class c ON c.oid = tree.inhrelid AND relkind = 'p' JOIN pg_inherits i ON i.inhparent = c.oid
)
SELECT inhrelid || ':' || tree.xmin, path,
       (SELECT format('%%s.%%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = inhrelid) AS name,
       (system && untouched AND tree.xmin || ':' || tree.cmin <> ALL (inherited)) IS TRUE
FROM tree, LATERAL (
    SELECT array_agg(command) FILTER (WHERE attnum = -1 AND xmax = 0) AS system,
           array_agg(command) FILTER (WHERE attinhcount > 0 AND xmax = 0) AS untouched,
           array_agg(command) FILTER (WHERE attinhcount > 0) AS inherited
    FROM pg_attribute a, concat(a.xmin, ':', a.cmin) AS command WHERE attrelid = inhrelid
) commands ORDER BY name
"""


class Attachment(NamedTuple):
    identity: str  # new each time that the table is attached
    name: str  # qualified and quoted
    oid: int
    members: list[int]  # the partition, and its own partitions
    born_attached: bool

    def trusted_by(self, outbox: OutboxRecord) -> bool:
        return self.born_attached or self.identity in outbox.attachments

    def warning(self) -> str:
        return (
            f"Partition {self.name} may have had rows when it was attached. Such rows are not relayed, so the "
            "partition is never pruned. Have `relayd verify --repair` send any that Kafka lacks, unless they are "
            "not wanted, and then run:"
        )

    def fix(self) -> str:
        return f"relayd setup --trust-partition {shlex.quote(self.name)}"


def read_attachments(conn: Connection, table: Table) -> list[Attachment]:
    """At every level of the table. No lock is taken."""
    rows = conn.execute(_ATTACHMENTS, [table.oid]).fetchall() if table.kind == "p" else []
    found = {path[-1]: Attachment(identity, name, path[-1], [], born) for identity, path, name, born in rows}
    for _, path, _, _ in rows:
        for oid in path:
            found[oid].members.append(path[-1])
    return list(found.values())


def is_empty(conn: Connection, attachment: Attachment) -> bool:
    """By its size, which needs no rights and cannot overlook a row that is yet to commit."""
    query = "SELECT bool_and(pg_relation_size(member) = 0) FROM unnest(%s::oid[]) AS member"
    return bool(conn.one(query, [attachment.members])[0])


def doubted(conn: Connection, outbox: OutboxRecord, found: Iterable[Attachment]) -> list[Attachment]:
    return [each for each in found if not (each.trusted_by(outbox) or is_empty(conn, each))]


def trust(
    conn: Connection, slot: str, outbox: str, attachments: Iterable[Attachment], gone: Iterable[str] = ()
) -> None:
    conn.execute(
        "UPDATE relayd.outboxes SET attachments = (attachments - %s::text[]) || %s WHERE slot = %s AND name = %s",
        [list(gone), Jsonb({each.identity: each.name for each in attachments}), slot, outbox],
    )


def review(conn: Connection, slot: str, name: str, table: Table) -> list[Attachment]:
    """Record the attachments that can be trusted now, and return the others."""
    outbox = next((each for each in require_set_up(conn, slot).outboxes if each.name == name), None)
    if outbox is None:
        return []
    found = read_attachments(conn, table)
    others = doubted(conn, outbox, found)
    left_out = {each.oid for each in others}
    trusted = [each for each in found if each.oid not in left_out]
    if {each.identity: each.name for each in trusted} != outbox.attachments:
        trust(conn, slot, name, trusted, outbox.attachments)
    return others


def carry_over(conn: Connection, slot: str, outbox: OutboxRecord, table: Table) -> None:
    """After an upgrade or a restored dump, every partition has been attached anew, and only its name is the same."""
    names = set(outbox.attachments.values())
    known = [each for each in read_attachments(conn, table) if each.name in names]
    trust(conn, slot, outbox.name, known, outbox.attachments)
