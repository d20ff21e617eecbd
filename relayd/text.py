"""Text for people: counts, sizes, spans of time, and suggestions for a misspelt name."""

from collections.abc import Iterable
from difflib import get_close_matches


def format_count(count: int, one: str, many: str = "") -> str:
    """`many` is needed unless it is `one` with an s."""
    return f"{count} {one if count == 1 else many or one + 's'}"


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def decoded(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def squash(name: str) -> str:
    """Drop what differs between AggregateId, aggregate_id and aggregate-id."""
    return "".join(filter(str.isalnum, name.lower()))


def nearest(name: str, known: Iterable[str]) -> str | None:
    candidates = {squash(candidate): candidate for candidate in known}
    close = get_close_matches(squash(name), candidates, n=1, cutoff=0.7)
    return candidates[close[0]] if close else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest match, or else the choices."""
    known = list(known)
    close = nearest(name, known)
    return f"did you mean {close!r}?" if close else f"the choices are {', '.join(known) or 'none'}"
