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
from typing import IO, Any, Generic

import msgspec

from relayd.errors import CommandError
from relayd.repair.key_order import Run, T

# A page this small is still in the processor's cache when it is written, which halves the cost.
PAGE = 512
_BITS = 5
BUCKETS = 1 << _BITS
IN_MEMORY = 25_000  # entries of one run, or of one part
_MASK = BUCKETS - 1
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
        raise CommandError(
            f"Cannot write a temporary file: {error.strerror}. Comparing takes about 300 bytes for each event, "
            "and up to 1.5 KB where there is damage. Set TMPDIR to a directory with that much room."
        ) from None


class _File:
    """Blocks of entries of one type, in a file that is created on first write and deleted with this object."""

    def __init__(self, kind: type) -> None:
        self._decode = _decoder(kind)
        self._file: IO[bytes] | None = None
        self._size = 0

    def write(self, blocks: Iterable[tuple["array[int]", list[Any]]]) -> None:
        """Appends each block's offset and length to the array that comes with it."""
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
    """Entries in buckets on disk. Five bits of `number(entry)`, from bit `shift`, choose the bucket."""

    def __init__(self, kind: type[T], number: Callable[[T], int], shift: int = 0) -> None:
        self.sizes = [0] * BUCKETS  # without the entries that are still buffered
        self._kind, self._number, self._shift = kind, number, shift
        self._buffers: list[list[T]] = [[] for _ in range(BUCKETS)]
        self._buffered = 0
        self._file = _File(kind)
        self._extents = [array("q") for _ in range(BUCKETS)]

    def add(self, entries: Iterable[T]) -> None:
        buffers, shift, rest = self._buffers, self._shift, iter(entries)
        while page := list(islice(rest, PAGE - self._buffered)):
            for number, entry in zip(map(self._number, page), page, strict=True):
                buffers[number >> shift & _MASK].append(entry)
            self._buffered += len(page)
            if self._buffered == PAGE:
                self._file.write(pair for pair in zip(self._extents, buffers, strict=True) if pair[1])
                self.sizes = [size + len(buffer) for size, buffer in zip(self.sizes, buffers, strict=True)]
                buffers[:], self._buffered = [[] for _ in range(BUCKETS)], 0

    def read(self, bucket: int) -> Iterator[T]:
        """In the order that they were added."""
        return chain(chain.from_iterable(self._file.read(self._extents[bucket])), self._buffers[bucket])

    def split(self, bucket: int) -> "Spill[T]":
        finer = Spill(self._kind, self._number, self._shift + _BITS)
        finer.add(self.read(bucket))
        return finer


def parts(*spills: Spill[Any]) -> Iterator[tuple[int, list[Iterator[Any]]]]:
    """Parts of buckets: a bucket's index, and entries from each spill. Entries with equal numbers share a part.

    A part fits in memory, unless most of its entries have the same number.
    """
    for bucket in range(BUCKETS):
        if any(IN_MEMORY <= each.sizes[bucket] < sum(each.sizes) / 2 for each in spills):
            for _, part in parts(*(each.split(bucket) for each in spills)):
                yield bucket, part
        else:
            yield bucket, [each.read(bucket) for each in spills]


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
