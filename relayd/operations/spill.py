"""Grouping and sorting more entries than fit in memory, by way of temporary files."""

import heapq
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import IO, Any, Generic, TypeVar

import msgspec

from relayd.core.faults import NeedsOperator
from relayd.core.key_history import Run

T = TypeVar("T")

BUCKETS = 512
IN_MEMORY = 25_000  # entries of one run
_MASK = BUCKETS - 1
_BUFFERED = 8192  # entries; few enough to be written while the processor still has them in its cache
_BLOCK = 256  # entries that are read from a run at a time
_FAN_IN = 128  # runs that are merged at a time

_encode = msgspec.msgpack.Encoder().encode


@cache
def _decoder(kind: type) -> Callable[[bytes], list[Any]]:
    return msgspec.msgpack.Decoder(list[kind]).decode  # type: ignore[valid-type]


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NeedsOperator(
            "scratch_space",
            f"Cannot write a temporary file: {error.strerror}. Comparing takes about 300 bytes for each event, "
            "and up to 1.5 KB where there is damage. Set TMPDIR to a directory with that much room.",
        ) from None


class _File:
    """Blocks of entries of one type. It is made when first written, and goes with its last reference."""

    def __init__(self, kind: type) -> None:
        self._decode = _decoder(kind)
        self._file: IO[bytes] | None = None
        self._size = 0

    def write(self, blocks: Iterable[tuple["array[int]", list[Any]]]) -> None:
        """Each block's start and length are added to the extents that come with it."""
        with _needing_room():
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=1 << 16, prefix="relayd-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            for extents, block in blocks:
                length = self._file.write(_encode(block))
                extents.extend((self._size, length))
                self._size += length
            self._file.flush()

    def read(self, extents: Sequence[int], *, backwards: bool = False) -> Iterator[list[Any]]:
        places = range(0, len(extents), 2)
        for at in reversed(places) if backwards else places:
            assert self._file is not None
            yield self._decode(os.pread(self._file.fileno(), extents[at + 1], extents[at]))


class Spill(Generic[T]):
    """Entries in buckets, by the low bits of a number."""

    def __init__(self, kind: type[T], number: Callable[[T], int]) -> None:
        self._number = number
        self._buffers: list[list[T]] = [[] for _ in range(BUCKETS)]
        self._buffered = 0
        self._file = _File(kind)
        self._extents = [array("q") for _ in range(BUCKETS)]

    def add(self, entries: Iterable[T]) -> None:
        buffers, rest = self._buffers, iter(entries)
        while page := list(islice(rest, 1024)):
            for number, entry in zip(map(self._number, page), page, strict=True):
                buffers[number & _MASK].append(entry)
            self._buffered += len(page)
            if self._buffered >= _BUFFERED:
                self._file.write(pair for pair in zip(self._extents, buffers, strict=True) if pair[1])
                buffers[:], self._buffered = [[] for _ in range(BUCKETS)], 0

    def read(self, bucket: int) -> Iterator[T]:
        """In the order that they were added."""
        return chain(chain.from_iterable(self._file.read(self._extents[bucket])), self._buffers[bucket])


class _FileRun(Generic[T]):
    def __init__(self, file: _File, entries: Iterable[T]) -> None:
        self._file, self._extents, self._length = file, array("q"), 0
        rest = iter(entries)
        while block := list(islice(rest, _BLOCK)):
            file.write([(self._extents, block)])
            self._length += len(block)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self._file.read(self._extents))

    def __reversed__(self) -> Iterator[T]:
        return chain.from_iterable(map(reversed, self._file.read(self._extents, backwards=True)))


def keep(entries: Iterable[T], key: Callable[[T], Any] | None = None) -> Run[T]:
    """Like `list` or, with a key, `sorted`; but a long run is held in a file. Entries are of one msgspec type."""
    rest = iter(entries)
    part = list(islice(rest, IN_MEMORY))
    if len(part) < IN_MEMORY:
        if key:
            part.sort(key=key)
        return part
    kind = type(part[0])
    file = _File(kind)
    runs: list[_FileRun[T]] = []
    while part:
        runs.append(_FileRun(file, sorted(part, key=key) if key else chain(part, rest)))
        part.clear()
        part += islice(rest, IN_MEMORY)
    while len(runs) > 1:
        file, groups = _File(kind), (runs[at : at + _FAN_IN] for at in range(0, len(runs), _FAN_IN))
        runs = [_FileRun(file, heapq.merge(*group, key=key)) for group in groups]  # type: ignore[arg-type]
    return runs[0]
