"""The consume loops. The rule: an offset is committed only after its record's transaction has been.

A record that fails is sought again and its partition paused, so the loop goes on polling, stays in its group
and serves the other partitions, however long the failure lasts.
"""

import asyncio
import inspect
import logging
import random
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from typing import Any, NamedTuple, TypeAlias

import psycopg

from relayd.application import tracing
from relayd.application.acceptance import Inbox
from relayd.application.errors import InvalidRecord, NotInTransaction, UsageError
from relayd.application.records import Record
from relayd.application.transactions import Database, Unusable

log = logging.getLogger("relayd.inbox")

_POLL_SECONDS = 0.1
# A topic appears with its first event, and the clients would take five minutes to notice.
_FIND_TOPICS_MS = 5000
_EVICT_EVERY_SECONDS = 60
_EVICT_AT_ONCE = 5000

Partition: TypeAlias = tuple[str, int]


def log_failure(record: Record, error: Exception, attempt: int) -> None:
    """Where it failed, but not the exception's text, which often quotes the payload."""
    no_connection = isinstance(error, psycopg.OperationalError) and error.sqlstate is None
    harmless = no_connection or isinstance(error, UsageError | InvalidRecord)
    log.error(
        "Attempt %d at %s failed with %s; its partition waits for it.\n%s",
        attempt,
        record.place,
        type(error).__qualname__,
        error if harmless else "".join(traceback.format_tb(error.__traceback__)).rstrip(),
    )


class Retry(NamedTuple):
    """The wait doubles from `first_seconds`. After `max_attempts`, the loop raises the last error."""

    first_seconds: float = 0.1
    longest_seconds: float = 30
    max_attempts: int | None = None
    on_failure: Callable[[Record, Exception, int], object] = log_failure


_FOREVER = Retry()


class _Schedule:
    """When paused partitions are tried again, and when old receipts are next evicted."""

    def __init__(self, inbox: Inbox, retry: Retry) -> None:
        self._retry = retry
        self._failing: dict[Partition, tuple[int, int]] = {}
        self._resume_at: dict[Partition, float] = {}
        self._evict_at = float("inf") if inbox.retention is None else 0

    def failed(self, record: Record, error: Exception) -> None:
        if isinstance(error, Unusable | NotInTransaction):
            raise error
        partition = record.topic, record.partition
        offset, attempts = self._failing.get(partition, (record.offset, 0))
        attempts = attempts + 1 if offset == record.offset else 1
        self._failing[partition] = record.offset, attempts
        self._retry.on_failure(record, error, attempts)
        if self._retry.max_attempts is not None and attempts >= self._retry.max_attempts:
            raise error
        wait = min(self._retry.first_seconds * 2 ** min(attempts - 1, 30), self._retry.longest_seconds)
        self._resume_at[partition] = time.monotonic() + wait * random.uniform(0.75, 1)

    def take_due(self) -> list[Partition]:
        due = [partition for partition, at in self._resume_at.items() if at <= time.monotonic()]
        for partition in due:
            del self._resume_at[partition]
        return due

    def take_eviction(self) -> bool:
        due = time.monotonic() >= self._evict_at
        if due:
            self._evict_at = time.monotonic() + _EVICT_EVERY_SECONDS
        return due

    def evicted(self, count: int) -> None:
        if count == _EVICT_AT_ONCE:
            self._evict_at = time.monotonic() + _POLL_SECONDS


def consume(
    inbox: Inbox,
    handler: Callable[[Any, Record], object],
    *,
    topics: str | Sequence[str],
    kafka: Mapping[str, Any],
    database: object,
    retry: Retry = _FOREVER,
    stop: threading.Event | None = None,
) -> None:
    """Call `handler(conn, record)` for each new record, in its receipt's transaction, until `stop` is set.

    `kafka` is a confluent-kafka consumer's configuration.
    """
    from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

    # librdkafka commits in the background, on a rebalance and on closing, but only the offsets stored below.
    settings = _settings(
        {
            "group.id": inbox.consumer_name,
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 1000,
            "topic.metadata.refresh.interval.ms": _FIND_TOPICS_MS,
        },
        kafka,
        {"enable.auto.commit": True, "enable.auto.offset.store": False},
    )
    _need_handler(handler)
    schedule = _Schedule(inbox, retry)
    with closing(Database(database)) as db, closing(Consumer(settings)) as consumer:
        consumer.subscribe(_names(topics))
        while not (stop and stop.is_set()):
            if schedule.take_eviction():
                try:
                    with db.transaction() as conn:
                        schedule.evicted(inbox.evict(conn, limit=_EVICT_AT_ONCE))
                except Exception as error:
                    _eviction_failed(error)
            if due := schedule.take_due():
                consumer.resume([TopicPartition(*partition) for partition in due])
            if (message := consumer.poll(_POLL_SECONDS)) is None:
                continue
            if problem := message.error():
                # librdkafka moves past a batch that it cannot read, so carrying on would skip records.
                unreadable = (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED)
                if problem.fatal() or problem.code() in (*unreadable, KafkaError._AUTO_OFFSET_RESET):
                    raise KafkaException(problem)
                log.warning("Kafka: %s", problem.str())
                continue
            record = Record.of(message)
            try:
                with _traced(inbox, record), db.transaction() as conn:
                    if inbox.accept(conn, record):
                        _need_finished(handler(conn, record))
            except Exception as error:
                schedule.failed(record, error)
                again = TopicPartition(record.topic, record.partition, record.offset)
                consumer.pause([again])
                consumer.seek(again)
            else:
                consumer.store_offsets(message)


async def consume_async(
    inbox: Inbox,
    handler: Callable[[Any, Record], Awaitable[object]],
    *,
    topics: str | Sequence[str],
    kafka: Mapping[str, Any],
    database: object,
    retry: Retry = _FOREVER,
    stop: asyncio.Event | None = None,
) -> None:
    """`consume` on aiokafka, until `stop` is set or the task is cancelled.

    `kafka` is the keyword arguments of AIOKafkaConsumer.
    """
    from aiokafka import AIOKafkaConsumer, errors  # type: ignore[import-untyped]

    settings = _settings(
        {
            "group_id": inbox.consumer_name,
            "auto_offset_reset": "earliest",
            "isolation_level": "read_committed",
            "metadata_max_age_ms": _FIND_TOPICS_MS,
        },
        kafka,
        {"enable_auto_commit": False},
    )
    _need_handler(handler)
    schedule, db = _Schedule(inbox, retry), Database(database)
    consumer = AIOKafkaConsumer(*_names(topics), **settings)

    async def handle(partition: Any, messages: Sequence[object]) -> int | None:
        """Returns the offset to commit, if any record was finished."""
        reached = None
        for record in map(Record.of, messages):
            try:
                with _traced(inbox, record):
                    async with db.transaction_async() as conn:
                        if await inbox.accept_async(conn, record):
                            await _need_awaitable(handler(conn, record))
            except Exception as error:
                schedule.failed(record, error)
                # If the partition has gone to another consumer, that one starts from the committed offset.
                if partition in consumer.assignment():
                    consumer.pause(partition)
                    consumer.seek(partition, record.offset)
                break
            reached = record.offset + 1
        return reached

    try:
        await consumer.start()
        while not (stop and stop.is_set()):
            if schedule.take_eviction():
                try:
                    async with db.transaction_async() as conn:
                        schedule.evicted(await inbox.evict_async(conn, limit=_EVICT_AT_ONCE))
                except Exception as error:
                    _eviction_failed(error)
            due = schedule.take_due()
            consumer.resume(*(partition for partition in consumer.assignment() if partition in due))
            batches = await consumer.getmany(timeout_ms=int(_POLL_SECONDS * 1000), max_records=100)
            for partition, messages in batches.items():
                if (reached := await handle(partition, messages)) is not None:
                    # A rebalance refuses the commit. The records then come again, and are known as repeats.
                    with suppress(errors.CommitFailedError, errors.IllegalStateError):
                        await consumer.commit({partition: reached})
    finally:
        db.close()
        await consumer.stop()


def _settings(defaults: dict[str, Any], given: Mapping[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    if clashes := sorted(fixed.keys() & given.keys()):
        raise UsageError(
            f"Remove {' and '.join(clashes)} from kafka: the loop decides when offsets are committed."
        )
    return {**defaults, **given, **fixed}


def _names(topics: str | Sequence[str]) -> list[str]:
    if not topics:
        raise UsageError("topics is empty; name at least one.")
    return [topics] if isinstance(topics, str) else list(topics)


def _need_handler(handler: Callable[..., object]) -> None:
    try:
        # A decorator may supply arguments itself, and some built-in functions have no signature.
        with suppress(ValueError):
            inspect.signature(handler, follow_wrapped=False).bind("conn", "record")
    except TypeError as error:
        raise UsageError(f"The handler cannot be called as handler(conn, record): {error}.") from None


def _need_awaitable(result: object) -> Awaitable[object]:
    if not inspect.isawaitable(result):
        raise Unusable("The handler is not async. Make it `async def`, or use consume.")
    return result


def _need_finished(result: object) -> None:
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise Unusable(
            "The handler is async or a generator, so its body never ran. Use consume_async for async."
        )


def _eviction_failed(error: Exception) -> None:
    if isinstance(error, Unusable):
        raise error
    log.warning("Evicting old receipts failed with %s; it will be tried again.", type(error).__qualname__)


def _traced(inbox: Inbox, record: Record) -> AbstractContextManager[None]:
    attributes: dict[str, str | int] = {
        "messaging.system": "kafka",
        "messaging.operation.type": "process",
        "messaging.destination.name": record.topic,
        "messaging.destination.partition.id": str(record.partition),
        "messaging.kafka.offset": record.offset,
        "relayd.consumer": inbox.consumer_name,
    }
    return tracing.continued(f"process {record.topic}", record.headers, attributes)
