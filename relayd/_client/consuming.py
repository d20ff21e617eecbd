"""The consume loops. The rule: an offset is committed only after its record's transaction has been.

When a record fails, the loop seeks back to it and pauses its partition. It keeps polling, so it stays in its
group and serves the other partitions.

Once a second, the loops also commit the client's position. It lies past any transaction markers after the last
record, whose deletion would otherwise look like a loss.
"""

import asyncio
import inspect
import logging
import random
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import psycopg

from relayd._client import tracing
from relayd._client.acceptance import Inbox
from relayd._client.connections import run, run_async
from relayd._client.errors import InvalidRecord, NotInTransaction, OffsetsLost, UsageError
from relayd._client.offsets import GroupOffsets, Partition
from relayd._client.receipts import Ledger
from relayd._client.records import Record
from relayd._client.transactions import Database, Unusable

log = logging.getLogger("relayd.inbox")

_POLL_SECONDS = 0.1
# A topic appears with its first event, and the clients would take five minutes to notice.
_FIND_TOPICS_MS = 5000
_EVICT_EVERY_SECONDS = 60
_EVICT_AT_ONCE = 5000
_KAFKA_TIMEOUT_SECONDS = 10
_START_AGAIN_SECONDS = 1


def _is_harmless(error: Exception) -> bool:
    """Whether its text is sure to hold no payload."""
    no_connection = isinstance(error, psycopg.OperationalError) and error.sqlstate is None
    return no_connection or isinstance(error, UsageError | InvalidRecord)


def log_failure(record: Record, error: Exception, attempt: int) -> None:
    """Logs the traceback, but not the exception's text, which often quotes the payload."""
    log.error(
        "Attempt %d at %s failed with %s; its partition waits for it.\n%s",
        attempt,
        record.place,
        type(error).__qualname__,
        error if _is_harmless(error) else "".join(traceback.format_tb(error.__traceback__)).rstrip(),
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
        self._failed_starts = 0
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

    def start_failed(self, error: Exception) -> None:
        """A server failed while the loop was finding where to start in a partition."""
        self._failed_starts += 1
        exhausted = self._retry.max_attempts is not None and self._failed_starts >= self._retry.max_attempts
        if exhausted or isinstance(error, Unusable | NotInTransaction | OffsetsLost):
            raise error
        log.error(
            "Finding where to start failed with %s; it will be tried again. %s",
            type(error).__qualname__,
            error if _is_harmless(error) else "",
        )

    def started(self) -> None:
        self._failed_starts = 0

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


@dataclass
class _Offsets:
    _ledger: Ledger
    _db: Database
    _schedule: _Schedule
    _offsets: GroupOffsets


@dataclass
class _ConfluentOffsets(_Offsets):
    """Applies `GroupOffsets` to a confluent-kafka consumer."""

    _incremental: bool
    _stop: threading.Event | None

    def __post_init__(self) -> None:
        self._next: dict[Partition, int] = {}
        # Partitions whose position may be past a record that has not been handled.
        self._unhandled: set[Partition] = set()

    def assign(self, consumer: Any, partitions: list[Any]) -> None:
        """Blocks while a server is down, since no record could be handled anyway."""
        while partitions:
            try:
                partitions = self._starts(consumer, partitions)
            except Exception as error:
                self._schedule.start_failed(error)
                if self._stop and self._stop.is_set():
                    return
                time.sleep(_START_AGAIN_SECONDS)
            else:
                self._schedule.started()
                (consumer.incremental_assign if self._incremental else consumer.assign)(partitions)
                return

    def _starts(self, consumer: Any, partitions: list[Any]) -> list[Any]:
        from confluent_kafka import KafkaException

        partitions, chosen = list(consumer.committed(partitions, _KAFKA_TIMEOUT_SECONDS)), []
        for each in partitions:
            if each.error:
                raise KafkaException(each.error)
            partition = each.topic, each.partition
            if each.offset < 0:
                with self._db.transaction() as conn:
                    saved = run(conn, partial(self._ledger.saved_offset, self._offsets.group, partition))
                first, end = consumer.get_watermark_offsets(each, _KAFKA_TIMEOUT_SECONDS)
                if (start := self._offsets.start(partition, saved, first, end)) is None:
                    self._next.pop(partition, None)
                    continue
                each.offset = start
                chosen.append(each)
            self._next[partition] = each.offset
        if chosen:
            # A rebalance may reject this commit. The partition's next owner then chooses again.
            with suppress(KafkaException):
                consumer.commit(offsets=chosen, asynchronous=False)
        return partitions

    def reached(self, record: Record, *, handled: bool) -> None:
        partition = record.topic, record.partition
        self._next[partition] = record.offset + handled
        (self._unhandled.discard if handled else self._unhandled.add)(partition)

    def explain_reset(self, consumer: Any, message: Any) -> None:
        """Raises `OffsetsLost` if the partition had an offset, even if it has grown back past it since."""
        from confluent_kafka import TopicPartition

        partition = message.topic(), message.partition()
        if partition in self._next:
            first, end = consumer.get_watermark_offsets(TopicPartition(*partition), _KAFKA_TIMEOUT_SECONDS)
            offset = max(self._next[partition], message.offset() or 0)
            raise OffsetsLost(self._offsets.group, *partition, offset, first, end)

    def save(self, consumer: Any, *, last: bool = False) -> None:
        from confluent_kafka import KafkaException

        if not (self._offsets.take_save() or last):
            return
        current = {}
        for position in consumer.position(consumer.assignment()):
            if (partition := (position.topic, position.partition)) not in self._next:
                continue
            if partition not in self._unhandled and position.offset > self._next[partition]:
                with suppress(KafkaException):  # The partition is being revoked.
                    consumer.store_offsets(offsets=[position])
                    self._next[partition] = position.offset
            current[partition] = self._next[partition]
        if changed := self._offsets.unsaved(current):
            with _upkeep("Saving offsets"):
                with self._db.transaction() as conn:
                    run(conn, partial(self._ledger.save_offsets, self._offsets.group, changed))
                self._offsets.saved(changed)


class _AiokafkaOffsets(_Offsets):
    """Applies `GroupOffsets` to an aiokafka consumer."""

    async def start(self, consumer: Any, no_offset: Exception) -> None:
        """If a server fails, the client soon reports the partition again."""
        partition = no_offset.args[0]
        try:
            async with self._db.transaction_async() as conn:
                saved = await run_async(
                    conn, partial(self._ledger.saved_offset, self._offsets.group, partition)
                )
            start = self._offsets.start(partition, saved, *await self._bounds(consumer, partition))
        except Exception as error:
            self._schedule.start_failed(error)
            await asyncio.sleep(_START_AGAIN_SECONDS)
            return
        self._schedule.started()
        if start is None:
            raise no_offset
        if partition in consumer.assignment():
            consumer.seek(partition, start)
            await _commit(consumer, {partition: start})

    async def lost(self, consumer: Any, out_of_range: Exception) -> OffsetsLost:
        ((partition, offset),) = out_of_range.args[0].items()
        first, end = await self._bounds(consumer, partition)
        return OffsetsLost(self._offsets.group, partition.topic, partition.partition, offset, first, end)

    async def save(self, consumer: Any, *, last: bool = False) -> None:
        """Only between batches, when every record before a partition's position has been handled."""
        if not (self._offsets.take_save() or last):
            return
        current = {}
        for partition in consumer.assignment():
            with suppress(TimeoutError):  # `position` waits if there is none yet.
                async with asyncio.timeout(0):
                    if partition in consumer.assignment():
                        current[partition] = await consumer.position(partition)
        if changed := self._offsets.unsaved(current):
            committed = await _commit(consumer, changed)
            with _upkeep("Saving offsets"):
                async with self._db.transaction_async() as conn:
                    await run_async(conn, partial(self._ledger.save_offsets, self._offsets.group, changed))
                self._offsets.saved(changed if committed else {})

    @staticmethod
    async def _bounds(consumer: Any, partition: Partition) -> tuple[int, int]:
        first = await consumer.beginning_offsets([partition])
        return first[partition], (await consumer.end_offsets([partition]))[partition]


async def _commit(consumer: Any, offsets: Mapping[Partition, int]) -> bool:
    """False if a rebalance rejects the commit. The records are then redelivered, and skipped as repeats."""
    from aiokafka import errors  # type: ignore[import-untyped]

    with suppress(errors.CommitFailedError, errors.IllegalStateError):
        await consumer.commit(dict(offsets))
        return True
    return False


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

    `kafka` is a confluent-kafka consumer's configuration. Raises `OffsetsLost` rather than pass over records
    that Kafka has deleted.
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
    db = Database(database)
    group = GroupOffsets(settings["group.id"], settings["auto.offset.reset"])
    strategy = settings.get("partition.assignment.strategy", "")
    incremental = "cooperative" in strategy or settings.get("group.protocol") == "consumer"
    offsets = _ConfluentOffsets(inbox.ledger, db, schedule, group, incremental, stop)
    with closing(db), closing(Consumer(settings | {"auto.offset.reset": "error"})) as consumer:
        consumer.subscribe(_names(topics), on_assign=offsets.assign)
        while not (stop and stop.is_set()):
            offsets.save(consumer)
            if schedule.take_eviction():
                with _upkeep("Evicting old receipts"), db.transaction() as conn:
                    schedule.evicted(inbox.evict(conn, limit=_EVICT_AT_ONCE))
            if due := schedule.take_due():
                consumer.resume([TopicPartition(*partition) for partition in due])
            if (message := consumer.poll(_POLL_SECONDS)) is None:
                continue
            if problem := message.error():
                if problem.code() == KafkaError._AUTO_OFFSET_RESET:
                    offsets.explain_reset(consumer, message)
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
                offsets.reached(record, handled=False)
            else:
                consumer.store_offsets(message)
                offsets.reached(record, handled=True)
        # One more poll takes the position past a marker that follows the last record.
        if (message := consumer.poll(0)) is not None:
            if message.error():
                return
            offsets.reached(Record.of(message), handled=False)
        offsets.save(consumer, last=True)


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
    from aiokafka import AIOKafkaConsumer, errors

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
    group = GroupOffsets(settings["group_id"], settings["auto_offset_reset"])
    offsets = _AiokafkaOffsets(inbox.ledger, db, schedule, group)
    consumer = AIOKafkaConsumer(*_names(topics), **settings | {"auto_offset_reset": "none"})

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
            await offsets.save(consumer)
            if schedule.take_eviction():
                with _upkeep("Evicting old receipts"):
                    async with db.transaction_async() as conn:
                        schedule.evicted(await inbox.evict_async(conn, limit=_EVICT_AT_ONCE))
            due = schedule.take_due()
            consumer.resume(*(partition for partition in consumer.assignment() if partition in due))
            try:
                batches = await consumer.getmany(timeout_ms=int(_POLL_SECONDS * 1000), max_records=100)
            except errors.NoOffsetForPartitionError as no_offset:
                await offsets.start(consumer, no_offset)
                continue
            except errors.OffsetOutOfRangeError as out_of_range:
                raise await offsets.lost(consumer, out_of_range) from None
            for partition, messages in batches.items():
                if (reached := await handle(partition, messages)) is not None:
                    await _commit(consumer, {partition: reached})
        await offsets.save(consumer, last=True)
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


@contextmanager
def _upkeep(work: str) -> Iterator[None]:
    """Periodic work, whose failure is logged and does not stop the loop."""
    try:
        yield
    except Unusable:
        raise
    except Exception as error:
        log.warning("%s failed with %s; it will be tried again.", work, type(error).__qualname__)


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
