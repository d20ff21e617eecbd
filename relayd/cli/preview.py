"""`relayd preview`."""

import base64
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relayd.cli.options import AsJson, Config, Outbox, Where, load
from relayd.cli.terminal import complain, print_json, printable, say
from relayd.errors import ConfigError

if TYPE_CHECKING:
    from relayd.admin.preview import PreviewedRow

_TABLE_ROWS = 10
_SHOWN_BYTES = 2000


def preview(
    config: Config = None,
    outbox: Outbox = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", "-f", metavar="FILE", help="Take rows from this JSON file (- for stdin), not the table."
        ),
    ] = None,
    where: Where = None,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit",
            "-n",
            metavar="N",
            min=1,
            max=100_000,
            help=f"At most this many rows; {_TABLE_ROWS} of a table by default.",
        ),
    ] = None,
    partitions: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1_000_000, help="Assume this many partitions, and do not ask Kafka."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the records that rows would become, and which route takes each. Sends nothing."""
    from relayd.admin.preview import Preview

    if file and where:
        raise ConfigError("--where chooses rows of the table, so it cannot go with --file.")
    found = Preview(load(config, needs_kafka=False))
    if file:
        found.add_file(outbox, file, limit)
    else:
        found.add_tables(outbox, where, limit or _TABLE_ROWS)
    found.place(partitions)
    if as_json:
        print_json([entry for event in found.events for entry in _entries(event)])
    else:
        for event in found.events:
            _print_event(event)
    for note in found.notes:
        complain(note)


def _as_json(value: bytes | None) -> str | dict[str, str] | None:
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value or b"").decode()}


def _entries(event: "PreviewedRow") -> list[dict[str, Any]]:
    """One for each topic, or one with no topic for a row that makes no record."""
    entry = {name: getattr(event, name) for name in ("outbox", "id", "route", "outcome")}
    if event.verdict:
        return [entry | {"cause": event.verdict.cause, "detail": event.verdict.detail}]
    if event.record is None:
        return [entry]
    record = {
        "key": _as_json(event.record.key),
        "headers": {name: _as_json(header) for name, header in event.record.headers},
        "value": _as_json(event.record.value),
        "timestamp": event.record.timestamp or None,
    }
    entries = []
    for to in event.destinations:
        entries.append(entry | {"topic": to.topic, "partition": to.partition} | record)
        if to.rejection:
            entries[-1].update(outcome="dead_letter", cause=to.rejection.cause, detail=to.rejection.detail)
    return entries


def _shown(value: bytes | None, if_null: str = "(null)") -> str:
    if not value:
        return if_null if value is None else "(empty)"
    rest = f"... ({len(value):,} bytes; --json shows all)" if len(value) > _SHOWN_BYTES else ""
    return printable(value[:_SHOWN_BYTES]) + rest


def _print_event(event: "PreviewedRow") -> None:
    route = "(none)" if event.route is None else f"outboxes.{event.outbox}.routes[{event.route}]"
    lines = [("route", route)]
    if event.verdict:
        lines.append(("dead letter", f"{event.verdict.cause}: {event.verdict.detail}"))
    elif event.record is None:
        lines.append(("dropped", "by that route"))
    else:
        key, timestamp = event.record.key, event.record.timestamp
        for to in event.destinations:
            unknown = "(any)" if key is None else "(unknown)"
            partition = unknown if to.partition is None else str(to.partition)
            lines += [("topic", to.topic), ("partition", partition)]
            if to.rejection:
                lines.append(("dead letter", f"{to.rejection.cause}: {to.rejection.detail}"))
        lines.append(("key", _shown(key, "(none)")))
        if timestamp:
            moment = datetime.fromtimestamp(timestamp / 1000, UTC)
            lines.append(("timestamp", moment.isoformat(timespec="milliseconds")))
        lines += [("header", f"{name}: {_shown(header)}") for name, header in event.record.headers]
        lines.append(("value", _shown(event.record.value, "(null: a tombstone)")))
    say(f"event {event.id or '(no id)'}")
    for name, text in lines:
        say(f"  {name:12}{text}")
    print()
