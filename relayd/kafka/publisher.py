"""The producer, in each delivery mode. One is made for each session, and dropped at the first doubt."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import confluent_kafka
import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from relayd.core.cursor import Batch
from relayd.core.faults import Transient
from relayd.core.lanes import Lanes
from relayd.core.mark import CursorRecord
from relayd.kafka.clients import Diagnostics, classify, client_settings
from relayd.kafka.cursor_topic import CursorAddress
from relayd.kafka.topics import LARGEST_REQUEST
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
    # The session bounds the queue itself, so that `produce` never refuses a record for want of room.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
}


class Publisher:
    """At least once."""

    open = True  # whether records may be produced now

    def __init__(self, settings: KafkaSettings, smallest_limit: int) -> None:
        self.diagnostics = Diagnostics()
        config = _DEFAULTS | client_settings(settings, self.diagnostics) | _REQUIRED | self._mode(settings)
        # A broker judges the size of a whole batch, so small records could be refused together.
        self.batch_size = config["batch.size"] = min(
            int(config["batch.size"]), max(smallest_limit * 9 // 10, 1)
        )
        self._producer = Producer(config)
        self.lanes = Lanes(self._producer.produce, PARTITIONERS[settings.partitioner])

    def _mode(self, settings: KafkaSettings) -> dict[str, Any]:
        # Otherwise librdkafka gives up on a record and sends the later ones.
        return {"enable.gapless.guarantee": True, "message.timeout.ms": 0}

    def poll(self) -> None:
        """Take the records that wait in the lanes, and serve the acknowledgements that have come."""
        self.lanes.hand_over()
        self._producer.poll(0)

    def flush(self, timeout: float) -> None:
        """Send what lingers, and serve acknowledgements until all are in or the time is up."""
        self._producer.flush(timeout)

    def close(self) -> None:
        with suppress(KafkaException):
            self._producer.purge()
            self._producer.poll(0)
        # The producer's own `close` can wait for ever. Dropping the last reference cannot.
        del self._producer, self.lanes.produce


class TransactionalPublisher(Publisher):
    """Exactly once. A transaction is always open, and costs nothing until it has a record."""

    def __init__(self, settings: KafkaSettings, smallest_limit: int, address: CursorAddress) -> None:
        self._address = address
        self._timeout = settings.stall_timeout
        super().__init__(settings, smallest_limit)

    def _mode(self, settings: KafkaSettings) -> dict[str, Any]:
        return {"transactional.id": self._address.key}

    def fence(self) -> None:
        """Shut out every earlier producer, and settle its transaction. Only the slot's holder may."""
        self._producer.init_transactions(self._timeout)
        self._producer.begin_transaction()

    def commit(self, record: CursorRecord) -> Iterator[None]:
        """Yields while it waits. Call with `open` False, once Kafka has acknowledged every record.

        The cursor goes in last, so that a stray commit of this transaction can repeat events but not lose any.
        """
        topic, key = self._address
        delivery = Batch([])
        self.lanes.produce(topic, msgspec.json.encode(record), key.encode(), 0, delivery.on_delivery)
        while not delivery.acked:
            if delivery.failures:
                raise failure_of(*delivery.failures[0])
            self._producer.flush(0.05)
            if not delivery.acked:
                yield
        while True:
            try:
                self._producer.commit_transaction(0.1)
                break
            except KafkaException as error:
                if not error.args[0].retriable():
                    raise
            yield
        self._producer.begin_transaction()

    def commit_now(self, record: CursorRecord) -> None:
        deadline = time.monotonic() + self._timeout
        for _ in self.commit(record):
            if time.monotonic() > deadline:
                raise Transient("kafka_stalled", f"Kafka did not commit in {self._timeout:g} s.")

    def close(self) -> None:
        with suppress(KafkaException):
            self._producer.purge()
            self._producer.poll(0)
            self._producer.abort_transaction(0.5)  # or committed readers wait for the next holder
        super().close()


def failure_of(topic: str | None, error: object) -> Exception:
    if not isinstance(error, KafkaError):
        return Transient(
            "kafka", f"Kafka acknowledged a record for {topic} without an offset, so it may be lost."
        )
    fault = classify(error)
    return Transient(fault.kind, f"{fault} (topic {topic})") if isinstance(fault, Transient) else fault
