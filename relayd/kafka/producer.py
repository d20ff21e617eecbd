"""The producer, in each delivery mode. One is made for each session, and dropped at the first error."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import confluent_kafka
import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from relayd.core.ack_tracker import DeliveryReport
from relayd.core.checkpoint import CheckpointRecord
from relayd.core.partition_queues import PartitionQueues
from relayd.errors import Reason, Transient
from relayd.kafka.admin import LARGEST_REQUEST
from relayd.kafka.clients import Diagnostics, classify, client_settings
from relayd.kafka.cursor_topic import CursorAddress
from relayd.settings.model import KafkaSettings

PARTITIONERS = {
    "murmur2": confluent_kafka.murmur2,
    "crc32": confluent_kafka.consistent,
    "fnv1a": confluent_kafka.fnv1a,
}

# Records linger, so that a backlog goes out in large batches. Once caught up, the relay flushes, which cuts that short.
_DEFAULTS: dict[str, Any] = {
    "linger.ms": 10,
    "enable.sparse.connections": False,  # connecting on demand adds up to half a second to a takeover
    "batch.size": 900_000,  # a partition has one batch in flight, so to a distant broker this sets the rate
    "message.max.bytes": LARGEST_REQUEST,
    "topic.metadata.propagation.max.ms": 5000,
}

_REQUIRED: dict[str, Any] = {
    "enable.idempotence": True,
    "acks": "all",
    "allow.auto.create.topics": False,
    # The sender bounds the queue itself, so that `produce` never refuses a record for want of room.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
}


class KafkaProducer:
    """At least once."""

    longest_wait = 15  # milliseconds for which the loop may sleep while a checkpoint is on its way

    def __init__(self, settings: KafkaSettings, smallest_limit: int, address: CursorAddress) -> None:
        self._address = address
        self._timeout = settings.stall_timeout
        self._last_offset = -1  # in the cursor topic
        self.diagnostics = Diagnostics()
        config = _DEFAULTS | client_settings(settings, self.diagnostics) | _REQUIRED | self._mode(settings)
        # A broker judges the size of a whole batch, so small records could be refused together.
        self.batch_size = config["batch.size"] = min(
            int(config["batch.size"]), max(smallest_limit * 9 // 10, 1)
        )
        self._producer = Producer(config)
        self.queues = PartitionQueues(self._producer.produce, PARTITIONERS[settings.partitioner])

    def _mode(self, settings: KafkaSettings) -> dict[str, Any]:
        # Otherwise librdkafka gives up on a record and sends the later ones.
        return {"enable.gapless.guarantee": True, "message.timeout.ms": 0}

    def poll(self) -> None:
        """Take the records that wait in the partition queues, and serve the acknowledgements that have come."""
        self.queues.hand_over()
        self._producer.poll(0)

    def flush(self, timeout: float) -> None:
        """Send what lingers, and serve acknowledgements until all are in or the time is up."""
        self._producer.flush(timeout)

    def commit(self, record: CheckpointRecord, obsolete_epoch: int | None = None) -> Iterator[None]:
        """Write a checkpoint, and then remove that of `obsolete_epoch`. Yields while it waits."""
        yield from self._write(record.epoch, msgspec.json.encode(record))
        if obsolete_epoch is not None:
            yield from self._write(obsolete_epoch, None)

    def commit_now(self, record: CheckpointRecord, obsolete_epoch: int | None) -> None:
        deadline = time.monotonic() + self._timeout
        for _ in self.commit(record, obsolete_epoch):
            if time.monotonic() > deadline:
                why = self.diagnostics.explanation()
                raise Transient(
                    Reason.KAFKA_STALLED, f"Kafka took no checkpoint in {self._timeout:g} s.{why}"
                )
            self.flush(0.05)

    def _write(self, epoch: int, value: bytes | None) -> Iterator[None]:
        """One record at a time, so that none can be lost behind a later one."""
        topic, reports = self._address.topic, list[tuple[object, DeliveryReport]]()
        self.queues.produce(topic, value, self._address.key(epoch), 0, lambda *report: reports.append(report))
        while True:
            self._hurry()
            if reports:
                break
            yield
        ((error, report),) = reports
        if error or (offset := report.offset()) is None:
            raise failure_of(topic, error)
        if offset <= self._last_offset:
            raise Transient(
                Reason.KAFKA, f"The offsets of topic {topic} went back, so it may have been replaced."
            )
        self._last_offset = offset

    def _hurry(self) -> None:
        """Events do not wait for this mode's checkpoints, so those go with the next flush or after linger.ms."""

    def close(self) -> None:
        with suppress(KafkaException):
            self._producer.purge()
            self._producer.poll(0)
        # The producer's own `close` can wait for ever. Dropping the last reference cannot.
        del self._producer, self.queues.produce


class TransactionalProducer(KafkaProducer):
    """Exactly once. A transaction is always open, and costs nothing until it has a record."""

    longest_wait = 0

    def _mode(self, settings: KafkaSettings) -> dict[str, Any]:
        return {"transactional.id": self._address.id}

    def fence(self) -> None:
        """Shut out every earlier producer, and end its open transaction. Only the leader may."""
        self._producer.init_transactions(self._timeout)
        self._producer.begin_transaction()

    def _hurry(self) -> None:
        self.flush(0.05)

    def commit(self, record: CheckpointRecord, obsolete_epoch: int | None = None) -> Iterator[None]:
        """Call once Kafka has acknowledged every record, and produce none until it returns.

        The checkpoint goes in last, so that a stray commit of this transaction can repeat events but not lose any.
        """
        yield from super().commit(record, obsolete_epoch)
        while True:
            try:
                self._producer.commit_transaction(0.1)
                break
            except KafkaException as error:
                if not error.args[0].retriable():
                    raise
            yield
        self._producer.begin_transaction()

    def close(self) -> None:
        with suppress(KafkaException):
            self._producer.purge()
            self._producer.poll(0)
            self._producer.abort_transaction(0.5)  # or committed readers wait for the next leader
        super().close()


def failure_of(topic: str | None, error: object) -> Exception:
    if not isinstance(error, KafkaError):
        return Transient(
            Reason.KAFKA, f"Kafka acknowledged a record for {topic} without an offset, so it may be lost."
        )
    fault = classify(error)
    return Transient(fault.reason, f"{fault} (topic {topic})") if isinstance(fault, Transient) else fault
