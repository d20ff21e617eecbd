"""Tells apart events that share an id. A sequence hands out its numbers again once Postgres has been restored.

A UUID is never reused, so it needs none of this. For any other id, a record repeats an event that was handled if:

- both have a commit time, and it is the same; or
- one of them has none, and they have the same key, value and headers.

Also, an event that was committed after another had been handled is never a repeat of it. That is the only test
for a receipt that holds only the id, as those of relayd 0.1.0 do.
"""

import re
import time
from hashlib import sha256
from typing import NamedTuple

from relayd._client.errors import InvalidRecord
from relayd._client.records import Record

# Debezium's JSON converter puts quotes round a header's value.
UUID = re.compile(rb'"?[0-9a-fA-F]{8}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{4}-?[0-9a-fA-F]{12}"?')

# These describe one delivery, and differ between the copies of an event.
_DELIVERY_HEADERS = ("relayd-", "__debezium.", "traceparent", "tracestate")
# How far the outbox's clock may be ahead of the consumer's. A restore takes longer than this.
_CLOCK_SKEW_MICROS = 1_000_000
ANY_CONTENT = "*"  # that of a receipt which holds only the id


class Fingerprint(NamedTuple):
    """Stored as CONTENT=MICROS if MICROS is the commit time, or CONTENT<MICROS if it is when it was handled."""

    content: str
    is_commit_time: bool
    micros: int

    @classmethod
    def of(cls, record: Record, id_header: str) -> "Fingerprint":
        headers = sorted(
            (name, value)
            for name, value in record.headers.items()
            if name != id_header and not name.startswith(_DELIVERY_HEADERS)
        )
        digest = sha256(repr(headers).encode())
        for part in (record.key, record.value):
            # An aiokafka deserialiser may have replaced the bytes.
            data = part if isinstance(part, bytes) else repr(getattr(part, "__dict__", None) or part).encode()
            digest.update(b"-" if part is None else b"%d:" % len(data))
            digest.update(data)
        content = digest.hexdigest()[:16]
        if (committed := record.headers.get("relayd-commit-time")) is None:
            return cls(content, False, time.time_ns() // 1000)
        if not (committed.isdigit() and len(committed) < 20):
            raise InvalidRecord(
                f"The record at {record.place} has a relayd-commit-time header that is not a number of"
                " microseconds. Upgrade the consumer, or remove that header where the record is produced."
            )
        return cls(content, True, int(committed))

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        content, sign, micros = re.split("([=<])", text)
        return cls(content, sign == "=", int(micros))

    def __str__(self) -> str:
        return f"{self.content}{'=' if self.is_commit_time else '<'}{self.micros}"

    def repeats(self, handled: "Fingerprint") -> bool:
        if self.is_commit_time and handled.is_commit_time:
            return self.micros == handled.micros
        if self.is_commit_time and self.micros > handled.micros + _CLOCK_SKEW_MICROS:
            return False
        return handled.content in (self.content, ANY_CONTENT)
