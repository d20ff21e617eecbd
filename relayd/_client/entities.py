"""Events that SQLAlchemy entities collect, written when their session flushes.

An entity with events waiting is always kept dirty. That makes the session hold on to it and flush it, and
lets the listeners find it without a list of their own.
"""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, count, groupby
from typing import Any, ClassVar, NamedTuple
from uuid import UUID

from sqlalchemy import event
from sqlalchemy.orm import MapperProperty, Session, object_mapper
from sqlalchemy.orm.attributes import flag_dirty, instance_state

from relayd._client.connections import run
from relayd._client.errors import UsageError
from relayd._client.events import Event, serialise
from relayd._client.writing import Options, write

_KEY = "relayd.events"
_sequence = count()


class _Recorded(NamedTuple):
    sequence: int
    aggregate_type: str
    aggregate_id: str | int | UUID | None
    type: str
    payload: object
    headers: Mapping[str, str] | None


class _Waiting(list[_Recorded]):
    def __del__(self) -> None:
        if self:
            warnings.warn(
                f"An entity ({self[0].aggregate_type}) was discarded with {len(self)} recorded events that"
                " were never flushed. Add it to a session, and commit.",
                RuntimeWarning,
                stacklevel=1,
            )


class _FollowMerges(MapperProperty[None]):
    """Session.merge() has no event to listen to, but it asks each mapped property to copy itself."""

    def merge(self, session: Session, source: Any, source_values: Any, target: Any, *rest: Any) -> None:
        if waiting := source.info.get(_KEY):
            target.info.setdefault(_KEY, _Waiting()).extend(waiting)
            waiting.clear()
            flag_dirty(target.obj())


class EventSource:
    """A mixin for mapped classes. `__outbox__` holds the options of `emit`."""

    __outbox__: ClassVar[Options] = {}

    def record_event(
        self,
        type: str,
        payload: object,
        headers: Mapping[str, str] | None = None,
        *,
        aggregate_type: str | None = None,
        aggregate_id: str | int | UUID | None = None,
    ) -> None:
        """Emit at the next flush. The aggregate is by default the class's name and the primary key.

        A payload that needs generated values may be a function, which is called once the row is written.
        """
        state = instance_state(self)
        if state.was_deleted:
            raise UsageError(
                "The entity's deletion is already flushed. Record the event first, or call emit."
            )
        if aggregate_id is None and len(state.mapper.primary_key) > 1:
            raise UsageError(f"{state.class_.__name__} has a composite primary key; pass aggregate_id.")
        recorded = _Recorded(
            next(_sequence),
            # Subclasses share their base's keys, so they must share its topic and lock too.
            state.mapper.base_mapper.class_.__name__ if aggregate_type is None else aggregate_type,
            aggregate_id,
            type,
            payload if callable(payload) else serialise(payload),
            None if headers is None else dict(headers),
        )
        state.info.setdefault(_KEY, _Waiting()).append(recorded)
        flag_dirty(self)


def _take(session: Session) -> Iterator[tuple[EventSource, _Recorded]]:
    for entity in chain(session.new, session.dirty, session.deleted):
        if isinstance(entity, EventSource) and (waiting := instance_state(entity).info.get(_KEY)):
            yield from ((entity, recorded) for recorded in waiting)
            waiting.clear()


def _complete(entity: EventSource, recorded: _Recorded) -> Event:
    _, aggregate_type, aggregate_id, event_type, payload, headers = recorded
    if aggregate_id is None:
        (aggregate_id,) = object_mapper(entity).primary_key_from_instance(entity)
    payload = payload() if callable(payload) else payload
    return Event(aggregate_type, aggregate_id, event_type, payload, headers)


@event.listens_for(Session, "after_flush")
def _write_recorded(session: Session, _: object) -> None:
    def destination(item: tuple[EventSource, _Recorded]) -> tuple[Any, Options]:
        return session.connection({"mapper": object_mapper(item[0])}), item[0].__outbox__

    taken = sorted(_take(session), key=lambda item: item[1].sequence)
    for (conn, options), items in groupby(taken, destination):
        run(conn, partial(write, [_complete(*item) for item in items], options))


@event.listens_for(Session, "after_rollback")
def _drop_recorded(session: Session) -> None:
    # Opening a savepoint flushes, so any pending event was recorded in the part that is rolled back.
    list(_take(session))


@event.listens_for(EventSource, "expire", propagate=True)
def _keep_dirty(entity: EventSource | None, _: object) -> None:
    if entity is not None and instance_state(entity).info.get(_KEY):
        flag_dirty(entity)


@event.listens_for(EventSource, "after_mapper_constructed", propagate=True)
def _follow_merges(mapper: Any, _: object) -> None:
    if not mapper.has_property("_relayd_events"):
        mapper.add_property("_relayd_events", _FollowMerges())
