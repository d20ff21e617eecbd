"""Counts, sizes and spans of time, for people."""


def spell_count(count: int, one: str, many: str = "") -> str:
    """`many` is needed unless it is `one` with an s."""
    return f"{count} {one if count == 1 else many or one + 's'}"


def spell_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def spell_seconds(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
