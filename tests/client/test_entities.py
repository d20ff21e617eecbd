import asyncio
import gc

import pytest
from sqlalchemy import create_engine
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayd.outbox import EventSource, InvalidEvent, UsageError
from tests.client.support import create_outbox, sqlalchemy_url


class Base(DeclarativeBase):
    pass


class Order(EventSource, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="new")
    kind: Mapped[str]
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "plain"}  # noqa: RUF012


class RushOrder(Order):
    __mapper_args__ = {"polymorphic_identity": "rush"}  # noqa: RUF012


@pytest.fixture
def session(database):
    create_outbox(database)
    engine = create_engine(sqlalchemy_url(database))
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        yield session
    engine.dispose()


@pytest.fixture
def order(session):
    session.add(order := Order())
    session.commit()
    return order


def written(database):
    return [type for (type,) in database.sql("SELECT type FROM outbox ORDER BY seq")]


def test_events_are_written_at_flush_in_the_order_recorded(database, session):
    first, second = Order(), RushOrder()
    payload = {"n": 1}
    second.record_event("A", payload)
    payload["n"] = 2
    first.record_event("B", lambda: {"id": first.id})
    second.record_event("C", {}, aggregate_type="Basket", aggregate_id="b")
    session.add_all([first, second])
    session.flush()
    assert written(database) == []
    session.commit()
    session.commit()
    assert database.sql("SELECT aggregatetype, aggregateid, type, payload FROM outbox ORDER BY seq") == [
        ("Order", "2", "A", {"n": 1}),
        ("Order", "1", "B", {"id": 1}),
        ("Basket", "b", "C", {}),
    ]


def test_events_vanish_on_rollback_whether_flushed_or_not(database, session, order):
    order.record_event("Flushed", {})
    session.flush()
    order.record_event("Waiting", {})
    session.add(fresh := Order())
    fresh.record_event("New", {})
    session.rollback()
    session.add(fresh)
    order.record_event("Kept", {})
    savepoint = session.begin_nested()
    order.record_event("InSavepoint", {})
    savepoint.rollback()
    order.state = "paid"
    session.commit()
    assert written(database) == ["Kept"]


def test_events_vanish_when_the_flush_fails(database, session, order):
    session.add(clash := Order(id=5))
    database.sql("INSERT INTO orders VALUES (5, 'taken', 'plain')")
    clash.record_event("Clashed", {})
    with pytest.raises(IntegrityError):
        session.commit()
    session.rollback()
    clash.id = 6
    session.add(clash)
    session.commit()
    assert written(database) == []


def test_an_invalid_event_takes_the_change_with_it(database, session, order):
    order.state = "paid"
    order.record_event("", {})
    with pytest.raises(InvalidEvent):
        session.commit()
    session.rollback()
    assert order.state == "new"


def test_unchanged_refreshed_unreferenced_and_deleted_entities_keep_their_events(database, session, order):
    order.record_event("Refreshed", {})
    session.refresh(order)
    order.record_event("Expired", {})
    session.expire_all()
    session.commit()
    assert written(database) == ["Refreshed", "Expired"]
    session.expunge(order)
    session.get(Order, 1).record_event("Unreferenced", {})
    gc.collect()
    session.commit()
    session.delete(order := session.get(Order, 1))
    order.record_event("Deleted", {})
    session.flush()
    with pytest.raises(UsageError, match="already flushed"):
        order.record_event("TooLate", {})
    session.commit()
    assert written(database)[2:] == ["Unreferenced", "Deleted"]


def test_merge_carries_events(database, session, order):
    copy = Order(id=1, state="paid")
    copy.record_event("Paid", {})
    session.merge(copy)
    session.merge(copy)
    session.commit()
    assert written(database) == ["Paid"]


def test_an_async_session_writes_them_too(database, session):
    async def place():
        engine = create_async_engine(sqlalchemy_url(database, "asyncpg"))
        async with AsyncSession(engine) as session, session.begin():
            session.add(order := Order())
            order.record_event("Placed", {})
        await engine.dispose()

    asyncio.run(place())
    assert written(database) == ["Placed"]
