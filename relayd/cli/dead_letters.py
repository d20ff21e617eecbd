"""`relayd dead-letters`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relayd.cli.options import AsJson, Config, DryRun, Yes, load
from relayd.cli.terminal import complain, confirm, print_json, print_table, say
from relayd.errors import CommandError, ConfigError
from relayd.text import decoded

if TYPE_CHECKING:
    from relayd.deadletters.queries import Entry, Selection
    from relayd.postgres.connection import Connection

app = typer.Typer(
    help="Events that could not be sent, and those that wait behind them.", no_args_is_help=True
)

_HOW_TO_NAME = "See `relayd dead-letters list`, and give an event id, or a number as in '#12'."

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Event ids, or '#NUMBER' from the list.")]
Key = Annotated[str | None, typer.Option("--key", metavar="KEY", help="Only those with this key.")]
Topic = Annotated[
    str | None, typer.Option("--topic", metavar="TOPIC", help="Only those that wait for this topic.")
]
Cause = Annotated[str | None, typer.Option("--cause", metavar="CAUSE", help="Only those with this cause.")]
Limit = Annotated[int, typer.Option(min=0, metavar="N", help="Show at most this many; 0 for all.")]
Everything = Annotated[bool, typer.Option("--all", help="Every dead letter.")]


@contextmanager
def _store(config: Path | None) -> Iterator[tuple["Connection", str]]:
    from relayd.postgres.connection import connect
    from relayd.postgres.schema import require_set_up

    settings = load(config, needs_kafka=False).postgres
    with connect(settings) as conn:
        require_set_up(conn, settings.slot)
        yield conn, settings.slot


def _select(ids: list[str] | None, key: str | None, topic: str | None, cause: str | None) -> "Selection":
    from relayd.deadletters.queries import Selection

    return Selection(ids or (), key, topic, cause)


def _as_dict(entry: "Entry") -> dict[str, Any]:
    return entry._asdict() | {"key": decoded(entry.key), "topic": entry.topic or None}


def _print_entries(conn: "Connection", slot: str, selection: "Selection", limit: int, as_json: bool) -> None:
    from relayd.deadletters import queries

    entries = list(queries.entries(conn, slot, selection, limit or None))
    if as_json:
        print_json([_as_dict(entry) for entry in entries])
    elif entries:
        print_table(
            ("NUMBER", "EVENT ID", "TOPIC", "KEY", "CAUSE", "ATTEMPTS", "COMMITTED", "REQUESTED"),
            (
                (f"#{e.number}", e.event_id, e.topic or None, e.key and e.key[:80], e.cause, e.attempts,
                 f"{e.committed_at:%Y-%m-%d %H:%M:%SZ}", e.requested)
                for e in entries
            ),
        )  # fmt: skip
    elif any((selection.event_ids, selection.key is not None, selection.topic is not None, selection.cause)):
        print("No dead letter matches.")
    else:
        print("No dead letters.")
    if len(entries) == limit and (total := queries.count(conn, slot, selection)) > limit:
        complain(f"These are the first {limit} of {total}. `list --limit 0` shows all.")


@app.command("list")
def list_(
    ids: Ids = None,
    config: Config = None,
    key: Key = None,
    topic: Topic = None,
    cause: Cause = None,
    limit: Limit = 1000,
    as_json: AsJson = False,
) -> None:
    """List dead letters, oldest first."""
    with _store(config) as (conn, slot):
        _print_entries(conn, slot, _select(ids, key, topic, cause), limit, as_json)


@app.command(short_help="Show dead letters in full, with their history.")
def show(
    ids: Ids = None,
    config: Config = None,
    key: Key = None,
    topic: Topic = None,
    cause: Cause = None,
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """Show dead letters with their payloads and history. The history outlasts a retry or discard."""
    from relayd.deadletters import queries

    with _store(config) as (conn, slot):
        shown = []
        for entry in list(queries.entries(conn, slot, _select(ids, key, topic, cause), limit or None)):
            columns, fields = queries.row_of(conn, slot, entry.number)
            row = {column.name: decoded(value) for column, value in zip(columns, fields, strict=True)}
            shown.append(_as_dict(entry) | {"row": row})
        audit = queries.history(conn, slot, [*(ids or ()), *(f"#{e['number']}" for e in shown)])
    if not shown and not audit:
        raise CommandError(f"No dead letter matches. {_HOW_TO_NAME}")
    if as_json:
        print_json({"letters": shown, "history": [entry._asdict() for entry in audit]})
        return
    for dead_letter in shown:
        row = dead_letter.pop("row")
        for name, value in dead_letter.items():
            if value not in (None, []):
                text = ", ".join(value) if name == "done" else value
                say(f"{name.replace('_', ' '):13}{text}")
        print("row")
        for name, value in row.items():
            say(f"  {name} = {'NULL' if value is None else value}")
        print()
    if audit:
        print_table(
            ("WHEN", "ROLE", "FROM", "ACTION", "EVENT ID", "TOPIC", "EDITED", "OUTCOME"),
            (
                (f"{d.requested_at:%Y-%m-%d %H:%M:%SZ}", d.requested_by, d.requested_from, d.verb, d.event_id,
                 d.topic or None, ", ".join(d.mended) or None, d.outcome or "requested")
                for d in audit
            ),
        )  # fmt: skip


@app.command(short_help="Have the active relay try these again.")
def retry(
    ids: Ids = None,
    config: Config = None,
    key: Key = None,
    topic: Topic = None,
    cause: Cause = None,
    everything: Everything = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="COLUMN=VALUE", help="Edit one event's row first.")
    ] = None,
    nulls: Annotated[
        list[str] | None, typer.Option("--set-null", metavar="COLUMN", help="Set a column to NULL first.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Have the active relay try these again, with the current routes. Events blocked by them follow."""
    selection = _select(ids, key, topic, cause)
    _act("retry", config, selection, everything, dry_run, yes, as_json, assignments, nulls)


@app.command()
def discard(
    ids: Ids = None,
    config: Config = None,
    key: Key = None,
    topic: Topic = None,
    cause: Cause = None,
    everything: Everything = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Discard these events for good. Events blocked by them are then sent."""
    _act("discard", config, _select(ids, key, topic, cause), everything, dry_run, yes, as_json)


def _act(
    verb: str,
    config: Path | None,
    selection: "Selection",
    everything: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    assignments: list[str] | None = None,
    nulls: list[str] | None = None,
) -> None:
    from relayd.deadletters import commands, queries

    with _store(config) as (conn, slot):
        if (selection == queries.Selection()) != everything:
            raise ConfigError("Choose dead letters by id, --key, --topic or --cause; or else pass --all.")
        if unknown := queries.unmatched(conn, slot, selection):
            raise CommandError(f"No dead letter matches {', '.join(unknown[:10])}. {_HOW_TO_NAME}")
        changes = commands.parse_changes(conn, slot, selection, assignments or [], nulls or [])
        # Leave out dead letters that arrive while the prompt is open: the user has not agreed to them.
        selection = selection._replace(last=queries.last_letter(conn, slot))
        count = queries.count(conn, slot, selection)
        if dry_run:
            complain(f"Would {verb} {count}:")
            _print_entries(conn, slot, selection, 1000, as_json)
            return
        if count and (len(selection.event_ids) != 1 or count > 1):
            confirm(f"{verb.capitalize()} {count} dead letters?", yes)
        outcomes = commands.await_outcomes(conn, slot, queries.request(conn, slot, selection, verb, changes))
    named = {outcome or "requested": number for outcome, number in outcomes.items()}
    waiting = named.keys() - {"sent", "dropped", "discarded", "gone"}
    if as_json:
        print_json(named)
    else:
        words = (f"{n} still waiting ({why})" if why in waiting else f"{n} {why}" for why, n in named.items())
        print(", ".join(words) or "No dead letter matches.")
    if None in outcomes:
        complain("No relay has acted on the request yet. It is kept for the next active relay.")
    elif waiting:
        complain("`relayd dead-letters show ID` says why.")
        raise typer.Exit(1)
