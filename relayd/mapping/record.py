"""What a row becomes: a record, or the reason why it cannot be one."""

from typing import NamedTuple, TypeAlias

from relayd.errors import Reason

Headers: TypeAlias = list[tuple[str, bytes | None]]


class Record(NamedTuple):
    """For Kafka, to be sent once to each topic."""

    topics: tuple[str, ...]
    key: bytes | None
    value: bytes | None
    headers: Headers
    partition: int  # -1 leaves the choice to the key
    timestamp: int  # in milliseconds; 0 for the time of sending
    size: int  # an upper bound on the bytes of key, value and headers


class Unroutable(Exception):
    """`detail` quotes the configuration, never the payload.

    `key` and `topics` are filled in wherever they can be worked out, so that later events can wait behind
    this one. `due_ms` says when a `not_due` event may go, in epoch milliseconds.
    """

    def __init__(self, cause: Reason, detail: str, *, due_ms: int | None = None) -> None:
        super().__init__(detail)
        self.cause = cause
        self.detail = detail
        self.due_ms = due_ms
        self.key: bytes | None = None
        self.topics: tuple[str, ...] | None = None
