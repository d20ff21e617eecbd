"""`relayd verify`, `relayd replay` and `relayd recover`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from relayd.cli.options import AsJson, Config, DryRun, Outbox, Where, Yes, load
from relayd.cli.terminal import complain, confirm, print_json, print_table, say
from relayd.errors import ConfigError
from relayd.text import format_count

if TYPE_CHECKING:
    from relayd.repair.reconciliation import Discrepancy
    from relayd.repair.requests import Request
    from relayd.repair.verify import Report
    from relayd.settings.model import Settings

_TIME = "an ISO time (UTC unless it says otherwise), or a span before now such as 2h"

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Only the events with these ids.")]
Keys = Annotated[
    list[str] | None, typer.Option("--key", metavar="KEY", help="Only events with this key. May be repeated.")
]
Columns = Annotated[
    list[str] | None, typer.Option("--column", metavar="NAME=VALUE", help="Only such rows. May be repeated.")
]
Since = Annotated[str | None, typer.Option(metavar="TIME", help=f"Only rows from then on: {_TIME}.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Only rows before then.")]
TimeColumn = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For --since and --until; by default retention's, or created_at."),
]

_VERDICTS = {
    "delivered": "delivered",
    "missing": "MISSING",
    "altered": "ALTERED",
    "misordered": "MISORDERED",
    "repeated": "with a repeat",
    "in_flight": "in flight",
    "held": "held in the dead letters",
    "discarded": "discarded or edited in the dead letters",
    "dropped": "dropped by a route",
    "skipped": "skipped at first start",
    "rerouted": "from before a change of routes, not checked",
    "expired": "removed by Kafka's retention",
    "compacted": "removed by compaction",
}


def _moment(text: str | None, option: str) -> datetime | None:
    from pydantic import TypeAdapter

    from relayd.settings.section import Duration

    if text is None:
        return None
    try:
        if text.strip()[:4].isdigit() and "-" in text:
            moment = datetime.fromisoformat(text.strip().upper())
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        return datetime.now(UTC) - TypeAdapter(Duration).validate_python(text)
    except ValueError:
        raise ConfigError(f"{option}: {text!r} is not a time. It needs {_TIME}.") from None


def verify(
    ids: Ids = None,
    config: Config = None,
    outbox: Outbox = None,
    keys: Keys = None,
    columns: Columns = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    time_column: TimeColumn = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Resend each damaged key, up to its newest event.")
    ] = False,
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="List at most this many of each kind; 0 for all.")
    ] = 20,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Compare the outbox with the topics. Exit 1 if events are missing, altered or misordered."""
    from relayd.repair import verify
    from relayd.repair.row_filter import RowFilter

    period = _moment(since, "--since"), _moment(until, "--until")
    row_filter = RowFilter(outbox, ids or (), keys or (), columns or (), where, *period, time_column)
    settings = load(config)

    def agree(report: "Report") -> bool:
        if not dry_run:
            damaged = format_count(report.damage, "event is", "events are")
            confirm(f"{damaged} damaged. Send {_plan(report)}?", yes)
        return not dry_run

    report = verify.verify(settings, row_filter, limit or None, agree if repair else None)
    if not as_json:
        _print_findings(report)
    sent = _finish(settings, report, as_json, dry_run)
    if report.damage and not repair:
        complain("`relayd verify --repair` sends each damaged key again, in order.")
    if report.damage and (not sent or report.obstructed_keys):
        raise typer.Exit(1)


def replay(
    ids: Ids = None,
    config: Config = None,
    outbox: Outbox = None,
    keys: Keys = None,
    columns: Columns = None,
    where: Where = None,
    since: Since = None,
    until: Until = None,
    time_column: TimeColumn = None,
    everything: Annotated[bool, typer.Option("--all", help="Every row.")] = False,
    to_topic: Annotated[
        str | None, typer.Option(metavar="TOPIC", help="Send just the chosen rows, and to this topic.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Publish chosen rows again. On their own topic, each key's later events follow them."""
    from relayd.repair import verify
    from relayd.repair.row_filter import RowFilter

    period = _moment(since, "--since"), _moment(until, "--until")
    row_filter = RowFilter(outbox, ids or (), keys or (), columns or (), where, *period, time_column)
    if row_filter.narrows == everything:
        raise ConfigError(
            "Choose rows by id, --key, --column, --where, --since or --until; or else pass --all."
        )
    settings = load(config)

    def agree(report: "Report") -> bool:
        if not dry_run and (len(row_filter.ids) != 1 or report.rows > 1):
            confirm(f"{_matches(report)} Send {_plan(report)}?", yes)
        return not dry_run

    report = verify.replay(settings, row_filter, to_topic, agree)
    if not as_json:
        verdicts = ("in_flight", "held", "discarded", "dropped")
        left = [f"{report.counts[v]} {_VERDICTS[v]}" for v in verdicts if report.counts[v]]
        print(_matches(report) + f" Not replayed: {', '.join(left)}." * bool(left))
    _finish(settings, report, as_json, dry_run)
    if report.obstructed_keys:
        complain("Nothing was sent. Choose other rows, or send them elsewhere with --to-topic.")
        raise typer.Exit(1)


def recover(
    config: Config = None,
    accept_unknown: Annotated[
        bool, typer.Option("--accept-unknown", help="Go ahead even if some missed events cannot be found.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Come back from a lost slot: make a new one, and send what was missed ahead of anything newer."""
    from relayd.repair import recover

    settings = load(config)

    def agree(report: "Report") -> bool:
        if report.planned:
            confirm(f"Replace slot {settings.postgres.slot}, and send {_plan(report)}?", yes)
        else:
            confirm(f"The topics lack none of the table's rows. Replace slot {settings.postgres.slot}?", yes)
        return True

    report = recover.recover(settings, dry_run=dry_run, accept_unknown=accept_unknown, agree=agree)
    if not as_json:
        for gap in report.gaps:
            say(gap)
        for unknown in report.unknowns:
            say(f"Cannot be known{f' (needs {recover.FLAG})' * (not accept_unknown)}: {unknown}")
        if report.gaps:
            missed = format_count(report.counts["missing"], "event was", "events were")
            print(f"{missed} missed, among {format_count(report.rows, 'row')}.")
        elif not report.request:
            print("There is no gap to recover from. `relayd verify` looks for events that Kafka lacks.")
    _finish(settings, report, as_json, dry_run)
    if report.recovered and not as_json:
        print(f"Slot {settings.postgres.slot} is new. Relays that were halted resume by themselves.")


def _matches(report: "Report") -> str:
    return f"{format_count(report.rows, 'row matches', 'rows match')}."


def _plan(report: "Report") -> str:
    topics = [topic or "the dead letters" for topic in report.planned]
    named = ", ".join(sorted(topics)) if len(topics) <= 5 else f"{len(topics)} topics"
    return f"{format_count(report.planned.total(), 'record')} to {named}"


def _print_list(findings: "list[Discrepancy]", heading: str) -> None:
    print_table(
        (heading, "EVENT ID", "TOPIC", "KEY", "PARTITION", "OFFSET"),
        ((f.verdict, f.event_id, f.topic, f.key and f.key[:80], f.partition, f.offset) for f in findings),
    )


def _print_findings(report: "Report") -> None:
    if report.findings:
        _print_list(report.findings, "FINDING")
        if len(report.findings) < report.damage + report.counts["repeated"]:
            print("These are the first of each kind; `--limit 0` lists all.")
        print()
    print(f"{format_count(report.rows, 'row')} compared.", "Events:" if report.damage else "Nothing is lost.")
    for verdict, words in _VERDICTS.items():
        if report.counts[verdict]:
            print(f"{report.counts[verdict]:>12}  {words}")


def _finish(settings: "Settings", report: "Report", as_json: bool, dry_run: bool) -> "Request | None":
    """Wait for the request to finish, if there is one, and print the outcome."""
    from relayd.repair.verify import OBSTACLES

    request = None
    if report.request:
        from relayd.daemon.oneshot import KEPT, see_through

        try:
            request = see_through(settings, report.request)
        except KeyboardInterrupt:
            complain(KEPT)
            raise
    if as_json:
        extra: dict[str, Any] = {
            "counts": {verdict: report.counts[verdict] for verdict in _VERDICTS},
            "findings": [finding._asdict() for finding in report.findings],
            "obstacles": [finding._asdict() for finding in report.obstacles],
            "planned": dict(report.planned),
            "sent": request.done if request else 0,
        }
        print_json(vars(report) | extra)
    else:
        for note in report.notes:
            complain(note)
        if report.obstacles:
            print(f"{format_count(report.obstructed_keys, 'key')} cannot be sent again in order:")
            _print_list(report.obstacles, "WHY")
            for why in dict.fromkeys(finding.verdict for finding in report.obstacles):
                print(f"{why}: {OBSTACLES[why]}.")
        if request and not request.refusal:
            print(f"Sent {format_count(request.done, 'record')}.")
        elif dry_run and report.planned:
            print(f"Would send {_plan(report)}.")
    if request and request.outcome != "sent":
        given_up = "The request was abandoned part-way. `relayd verify` shows what is left."
        complain(f"Nothing was sent: {request.refusal}." if request.refusal else given_up)
        raise typer.Exit(1)
    return request
