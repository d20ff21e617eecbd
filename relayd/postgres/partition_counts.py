"""The number of partitions that each topic's keys are hashed over, and the request that changes it.

`relayd repartition` files a request and keeps extending it. The slot's leader stops sending to the topic and says
when it is drained. The command then stores the new count and withdraws the request, in one transaction.
"""

from collections.abc import Mapping
from typing import NamedTuple

from relayd.core.partition_queues import TopicInfo
from relayd.postgres.connection import Connection
from relayd.postgres.schema import schema_state

_LEASE = "to_jsonb(now() + interval '15 s')"
# With a margin, so that the command gives up before the relay sees the request as expired.
_STILL_OPEN = (
    "repartition ->> 'id' = %(id)s AND (repartition ->> 'until')::timestamptz > now() + interval '3 s'"
)


class Count(NamedTuple):
    topic_id: str
    partitions: int

    def applies_to(self, info: TopicInfo) -> bool:
        """False once the topic has been deleted and made again."""
        return self.topic_id == info.id and self.partitions <= info.partitions


def read_counts(conn: Connection, slot: str) -> dict[str, Count]:
    if schema_state(conn).version < 2:
        return {}
    rows = conn.execute("SELECT topic, topic_id, partitions FROM relayd.topics WHERE slot = %s", [slot])
    return {topic: Count(*count) for topic, *count in rows}


def in_use(counts: Mapping[str, Count], topic: str, info: TopicInfo) -> int:
    count = counts.get(topic)
    return count.partitions if count and count.applies_to(info) else info.partitions


def save_counts(conn: Connection, slot: str, counts: Mapping[str, Count]) -> None:
    conn.cursor().executemany(
        """INSERT INTO relayd.topics VALUES (%s, %s, %s, %s) ON CONFLICT (slot, topic)
           DO UPDATE SET topic_id = excluded.topic_id, partitions = excluded.partitions""",
        [(slot, topic, *count) for topic, count in counts.items()],
    )


def request_pause(conn: Connection, slot: str, request_id: str, topic: str) -> bool:
    """False if another request is open."""
    query = f"""UPDATE relayd.slots
                SET repartition = jsonb_build_object('id', %s::text, 'topic', %s::text, 'until', {_LEASE})
                WHERE slot = %s AND ((repartition ->> 'until')::timestamptz > now()) IS NOT TRUE"""
    return bool(conn.execute(query, [request_id, topic, slot]).rowcount)


def _update(conn: Connection, slot: str, request_id: str, value: str) -> bool:
    query = f"UPDATE relayd.slots SET repartition = {value} WHERE slot = %(slot)s AND {_STILL_OPEN}"
    return bool(conn.execute(query, {"slot": slot, "id": request_id}).rowcount)


def extend(conn: Connection, slot: str, request_id: str) -> bool:
    """False if the request has expired."""
    return _update(conn, slot, request_id, f"repartition || jsonb_build_object('until', {_LEASE})")


def report_drained(conn: Connection, slot: str, request_id: str) -> None:
    _update(conn, slot, request_id, "repartition || jsonb_build_object('drained', true)")


def withdraw(conn: Connection, slot: str, request_id: str) -> bool:
    """False if the request had expired."""
    return _update(conn, slot, request_id, "NULL")
