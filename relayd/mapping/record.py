"""The verdict that one row cannot become a record."""

from typing import TypeAlias

from relayd.errors import Reason

Headers: TypeAlias = list[tuple[str, bytes | None]]
# Topics, key, value, headers, partition (-1: by key), timestamp in milliseconds (0: now), and an upper bound
# on the bytes that key, value and headers take in a Kafka record. A plain tuple, since it is made per event.
Record: TypeAlias = tuple[tuple[str, ...], bytes | None, bytes | None, Headers, int, int, int]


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
