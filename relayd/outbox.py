"""Write events in the application's own transaction. See docs/outbox.md.

`conn` is a psycopg connection, a SQLAlchemy session or connection, or a Django connection.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Unpack
from uuid import UUID

from relayd._client.connections import run, run_async
from relayd._client.errors import InvalidEvent, NotInTransaction, UsageError
from relayd._client.events import TOMBSTONE, Event
from relayd._client.writing import Options, write, write_one

if TYPE_CHECKING:
    from relayd._client.entities import EventSource as EventSource

__all__ = [
    "TOMBSTONE",
    "Event",
    "InvalidEvent",
    "NotInTransaction",
    "Options",
    "UsageError",
    "emit",
    "emit_async",
    "emit_many",
    "emit_many_async",
]


def emit(
    conn: object,
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    type: str,
    payload: object,
    headers: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> UUID:
    """Write one event, to be published if the transaction commits, and return its id.

    `payload` is a JSON value, a pydantic model, bytes or TOMBSTONE. Other transactions that emit for this
    aggregate wait until this one ends, unless `lock=False`.
    """
    return run(conn, partial(write_one, Event(aggregate_type, aggregate_id, type, payload, headers), options))


def emit_many(conn: object, events: Iterable[Event], **options: Unpack[Options]) -> list[UUID]:
    """Write the events in order and return their ids. If one is invalid, none is written."""
    return run(conn, partial(write, events, options))


async def emit_async(
    conn: object,
    aggregate_type: str,
    aggregate_id: str | int | UUID,
    type: str,
    payload: object,
    headers: Mapping[str, str] | None = None,
    **options: Unpack[Options],
) -> UUID:
    """`emit`, for an async connection."""
    event = Event(aggregate_type, aggregate_id, type, payload, headers)
    return await run_async(conn, partial(write_one, event, options))


async def emit_many_async(conn: object, events: Iterable[Event], **options: Unpack[Options]) -> list[UUID]:
    """`emit_many`, for an async connection."""
    return await run_async(conn, partial(write, events, options))


if not TYPE_CHECKING:

    def __getattr__(name):
        """EventSource needs SQLAlchemy, which other users need not have."""
        if name != "EventSource":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from relayd._client.entities import EventSource

        return EventSource
