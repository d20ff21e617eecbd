"""Output and prompts. Control characters are escaped, so row data cannot control the terminal."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import typer

from relayd.errors import ConfigError


def printable(value: object, keep: str = "") -> str:
    """With control characters, other than those in `keep`, as escapes."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    print(printable(message))


def complain(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    sys.stdout.buffer.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never wrapped or cut, so that ids can be copied and lines searched."""
    from rich.cells import cell_len

    lines = [list(headings), *(["-" if cell is None else printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    try:
        agreed = typer.confirm(question, err=True)
    except typer.Abort:
        raise ConfigError(
            "\nNothing was done: there was no answer. Pass --yes to skip the question."
        ) from None
    if not agreed:
        complain("Nothing was done.")
        raise typer.Exit(1)
