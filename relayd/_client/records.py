"""A Kafka record, the same whichever client read it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from relayd._client.errors import UsageError

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(slots=True)
class Record:
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None = field(repr=False)  # None is a tombstone
    headers: Mapping[str, bytes | None] = field(repr=False)

    @classmethod
    def of(cls, message: Any) -> "Record":
        """From a confluent-kafka Message or an aiokafka ConsumerRecord."""
        if isinstance(message, Record):
            return message
        if callable(getattr(message, "error", None)):
            if error := message.error():
                raise UsageError(f"The message is an error report, not a record ({error}); check .error().")
            place = message.topic(), message.partition(), message.offset()
            return cls(*place, message.key(), message.value(), dict(message.headers() or ()))
        if not hasattr(message, "headers"):
            raise UsageError(
                f"Got {type(message).__qualname__}; needed a confluent-kafka or aiokafka message."
            )
        headers = dict(message.headers or ())
        return cls(message.topic, message.partition, message.offset, message.key, message.value, headers)

    def header(self, name: str) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode()

    def json(self) -> Any:
        """The value, parsed; None for a tombstone."""
        return None if self.value is None else json.loads(self.value)

    @property
    def replayed(self) -> bool:
        """Sent by `relayd replay` or `relayd verify --repair`, so perhaps old, or seen before."""
        return "relayd-replay" in self.headers

    @property
    def committed_at(self) -> datetime | None:
        """When the event was committed, by the clock of its Postgres. None if the record has no position."""
        time = self.headers.get("relayd-commit-time")
        return None if time is None else _EPOCH + timedelta(microseconds=int(time))

    @property
    def place(self) -> str:
        return f"{self.topic}[{self.partition}] offset {self.offset}"
