"""Frames of the replication protocol that carry pgoutput, protocol version 1, in text mode.

A frame is one CopyData message. Offsets here count from its first byte, so that nothing is copied to be parsed.
"""

import struct
from collections.abc import Mapping
from typing import Any

from relayd.errors import NeedsOperator, Reason
from relayd.mapping.row import Column, Row, TableSchema

KEEPALIVE, BEGIN, RELATION, INSERT, MESSAGE = b"kBRIM"
_TEXT, _NULL = b"tn"
IGNORED = b"UDTYO"  # update, delete, truncate, type, origin
KIND = 25  # where the pgoutput message starts, behind the XLogData header
INSERT_HEAD = slice(KIND, KIND + 8)  # kind, table, tuple marker and column count
POSTGRES_EPOCH = 946_684_800_000_000  # frames count microseconds from 2000-01-01

unpack_begin = struct.Struct(">26xQqI").unpack  # commit LSN, commit time, xid
unpack_commit = struct.Struct(">35xQ8x").unpack  # end LSN
unpack_keepalive = struct.Struct(">xQq?").unpack  # decoded up to, send time, reply wanted
_unpack_length = struct.Struct(">xI").unpack_from

# What a parser in this module raises when a frame is cut short or holds nonsense.
PARSE_ERRORS = (struct.error, IndexError, ValueError)


class MalformedFrame(NeedsOperator):
    def __init__(self, frame: bytes, found: str = "its content does not fit its kind") -> None:
        super().__init__(
            Reason.MALFORMED_FRAME,
            f"The replication stream sent a frame of {len(frame)} bytes and kind {frame[KIND : KIND + 1]!r} "
            f"that is not valid pgoutput: {found}. Check that the server is PostgreSQL 14 or later and that no "
            "proxy alters the stream.",
        )


def unix_time(microseconds: int) -> float:
    return (microseconds + POSTGRES_EPOCH) / 1e6


def send_time(frame: bytes) -> int:
    start = 9 if frame[0] == KEEPALIVE else 17
    return int.from_bytes(frame[start : start + 8])


def status_update(received_lsn: int, confirmed_lsn: int, now: float, *, reply: bool) -> bytes:
    clock = int(now * 1e6) - POSTGRES_EPOCH
    return struct.pack(">cQQQq?", b"r", received_lsn, confirmed_lsn, confirmed_lsn, clock, reply)


def table_of(frame: bytes) -> int:
    """The table OID of a Relation or Insert frame."""
    return int(struct.unpack_from(">I", frame, KIND + 1)[0])


def insert_head(table_oid: int, columns: int) -> bytes:
    """The bytes at `INSERT_HEAD` in every Insert for this table."""
    return struct.pack(">cIcH", b"I", table_oid, b"N", columns)


def parse_columns(frame: bytes) -> TableSchema:
    """The columns of a Relation frame."""
    at = frame.index(0, frame.index(0, KIND + 5) + 1) + 2  # past schema, name and replica identity
    (count,) = struct.unpack_from(">H", frame, at)
    at += 2
    columns = []
    for _ in range(count):
        end = frame.index(0, at + 1)
        name = frame[at + 1 : end].decode(errors="replace")
        columns.append(Column(name, *struct.unpack_from(">Ii", frame, end + 1)))
        at = end + 9
    return tuple(columns)


def parse_message(frame: bytes) -> tuple[bool, bytes, bytes]:
    """Whether a logical message is transactional, its prefix, and its content."""
    end = frame.index(0, KIND + 10)
    content = frame[end + 5 :]
    if _unpack_length(frame, end)[0] != len(content):
        raise ValueError
    return bool(frame[KIND + 1] & 1), frame[KIND + 10 : end], content


def parse_row(frame: bytes) -> Row:
    """The values of an Insert frame."""
    row, end = list[bytes | None](), INSERT_HEAD.stop
    for _ in range(int.from_bytes(frame[end - 2 : end])):
        if frame[end] == _TEXT:
            start = end + 5
            end = start + _unpack_length(frame, end)[0]
            row.append(frame[start:end])
        elif frame[end] == _NULL:
            end += 1
            row.append(None)
        else:  # "unchanged TOAST value" above all must not pass for NULL, which is a tombstone
            raise ValueError
    if end > len(frame):
        raise ValueError
    return row


def decoding(variables: Mapping[int, str]) -> tuple[list[str], dict[str, Any]]:
    """`parse_row` unrolled, which halves its cost: statements that set a variable for each wanted column, by index.

    Also returns the globals that they need.
    """
    lines = [f"cell_end = {INSERT_HEAD.stop}"]
    for index in range(max(variables, default=-1) + 1):
        lines += [
            f"if frame[cell_end] == {_TEXT}:  # text",
            "    cell = cell_end + 5",
            "    cell_end = cell + cell_length(frame, cell_end)[0]",
            *([f"    {variables[index]} = frame[cell:cell_end]"] if index in variables else []),
            f"elif frame[cell_end] == {_NULL}:  # NULL",
            "    cell_end += 1",
            *([f"    {variables[index]} = None"] if index in variables else []),
            "else:",
            "    raise ValueError",
        ]
    return [*lines, "if cell_end > len(frame):", "    raise ValueError"], {"cell_length": _unpack_length}
