"""The Inbox class: which of a consumer's records are new."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Literal

from relayd._client import receipts
from relayd._client.connections import Operation, run, run_async
from relayd._client.errors import UsageError
from relayd._client.records import Record


def create_tables(conn: object, *, schema: str = "public") -> None:
    """Make the tables that all consumers in this schema share, unless they exist. The caller commits."""
    run(conn, partial(receipts.create, schema), in_transaction=False)


async def create_tables_async(conn: object, *, schema: str = "public") -> None:
    await run_async(conn, partial(receipts.create, schema), in_transaction=False)


class Inbox:
    """What one consumer has already handled. It holds no connection, and may be shared between threads."""

    def __init__(
        self,
        consumer_name: str,
        *,
        mode: Literal["ids", "high_water"] = "ids",
        retention: timedelta | None = None,
        id_header: str = "id",
        schema: str = "public",
    ) -> None:
        for name, value in (("consumer_name", consumer_name), ("id_header", id_header), ("schema", schema)):
            if not (isinstance(value, str) and value and value.isprintable()):
                raise UsageError(f"{name} is {value!r}; needed some printable text.")
        if mode not in ("ids", "high_water"):
            raise UsageError(f"mode is {mode!r}; needed 'ids' or 'high_water'.")
        if retention is not None and not (isinstance(retention, timedelta) and retention > timedelta()):
            raise UsageError(f"retention is {retention!r}; needed a positive timedelta, or None.")
        self.consumer_name = consumer_name
        self.retention = retention
        self._mode = mode
        self._id_header = id_header
        self._schema = schema
        self.ledger = receipts.Ledger(consumer_name, schema)

    def create_tables(self, conn: object) -> None:
        create_tables(conn, schema=self._schema)

    def accept(self, conn: object, message: object) -> bool:
        """Record a receipt in the caller's transaction. False means a repeat: leave it unhandled."""
        return self.accept_many(conn, [message])[0]

    def accept_many(self, conn: object, messages: Iterable[object]) -> list[bool]:
        """`accept` for each message, in one statement. Give them in the order that Kafka did."""
        return run(conn, self._acceptance(messages))

    def evict(self, conn: object, older_than: timedelta | None = None, *, limit: int | None = None) -> int:
        """Forget what was received before `older_than`, by default the retention. Returns how many rows."""
        return run(conn, self._eviction(older_than, limit), in_transaction=False)

    async def create_tables_async(self, conn: object) -> None:
        await create_tables_async(conn, schema=self._schema)

    async def accept_async(self, conn: object, message: object) -> bool:
        return (await self.accept_many_async(conn, [message]))[0]

    async def accept_many_async(self, conn: object, messages: Iterable[object]) -> list[bool]:
        return await run_async(conn, self._acceptance(messages))

    async def evict_async(
        self, conn: object, older_than: timedelta | None = None, *, limit: int | None = None
    ) -> int:
        return await run_async(conn, self._eviction(older_than, limit), in_transaction=False)

    def _acceptance(self, messages: Iterable[object]) -> Operation[list[bool]]:
        records = [Record.of(message) for message in messages]
        if self._mode == "ids":
            return partial(self.ledger.accept_by_id, self._id_header, records)
        return partial(self.ledger.accept_by_position, records)

    def _eviction(self, older_than: timedelta | None, limit: int | None) -> Operation[int]:
        age = self.retention if older_than is None else older_than
        if not isinstance(age, timedelta) or age < timedelta():
            raise UsageError("evict needs an age: pass a timedelta as older_than, or give Inbox a retention.")
        if limit is not None and limit < 1:
            raise UsageError(f"limit is {limit}; needed 1 or more, or None.")
        return partial(self.ledger.evict, age, limit)
