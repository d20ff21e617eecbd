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
_ATTACHMENTS = """
WITH RECURSIVE tree AS (
    SELECT inhrelid AS top, inhrelid AS member, inhrelid || ':' || xmin AS identity
    FROM pg_inherits WHERE inhparent = %s
    UNION SELECT above.top, i.inhrelid, above.identity
    FROM tree JOIN pg_inherits i ON i.inhparent = tree.member,
         LATERAL (VALUES (tree.top, tree.identity), (i.inhrelid, i.inhrelid || ':' || i.xmin)) above (top, identity)
)
SELECT identity, format('%%s.%%I', c.relnamespace::regnamespace, c.relname), c.oid, members,
       EXISTS (SELECT FROM pg_attribute own, pg_attribute system
               WHERE own.attrelid = c.oid AND own.attinhcount > 0 AND (system.attrelid, system.attnum) = (c.oid, -1)
                 AND own.xmin = system.xmin AND own.cmin = system.cmin)
FROM (SELECT top, identity, array_agg(member ORDER BY member) AS members FROM tree GROUP BY top, identity) found
JOIN pg_class c ON c.oid = top AND c.relispartition ORDER BY 2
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
    return list(map(Attachment._make, conn.execute(_ATTACHMENTS, [table.oid])))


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
    trusted = [each for each in found if each not in others]
    if {each.identity: each.name for each in trusted} != outbox.attachments:
        trust(conn, slot, name, trusted, outbox.attachments)
    return others


def carry_over(conn: Connection, slot: str, outbox: OutboxRecord, table: Table) -> None:
    """After an upgrade or a restored dump, every partition has been attached anew, and only its name is the same."""
    names = set(outbox.attachments.values())
    known = [each for each in read_attachments(conn, table) if each.name in names]
    trust(conn, slot, outbox.name, known, outbox.attachments)
