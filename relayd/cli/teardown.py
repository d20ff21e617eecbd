"""`relayd teardown`."""

from typing import TYPE_CHECKING, Annotated

import typer

from relayd.cli.options import AsJson, Config, DryRun, Yes, load
from relayd.cli.terminal import complain, confirm, print_json, say
from relayd.errors import CommandError

if TYPE_CHECKING:
    from relayd.admin.teardown import Teardown


def teardown(
    config: Config = None,
    force: Annotated[bool, typer.Option("--force", help="Go ahead even if events are undelivered.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove the slot and what else relayd made. Never the outbox, nor the events' topics."""
    from relayd.admin.teardown import find
    from relayd.postgres.connection import connect

    settings = load(config, needs_kafka=False)
    with connect(settings.postgres) as conn:
        plan = find(conn, settings)
        if plan is None:
            complain(f"Database {conn.info.dbname} has nothing of slot {settings.postgres.slot}.")
            _report(dry_run, [], [], [], as_json)
        elif dry_run:
            _report(dry_run, plan.removals(), plan.kept, plan.failed, as_json)
            _require_free(plan, force)
        else:
            _require_free(plan, force)
            if not yes:
                complain("".join(f"Will remove {what}.\n" for what in plan.removals()))
                confirm("This cannot be undone. Go ahead?", yes)
                _require_free(plan, force)  # events may have been written meanwhile
            _report(dry_run, plan.run(), plan.kept, plan.failed, as_json)
            if plan.failed:
                raise typer.Exit(1)


def _require_free(plan: "Teardown", force: bool) -> None:
    plan.seize()
    if not force and (losses := plan.undelivered()):
        advice = "Nothing was removed. To give those events up, pass --force."
        raise CommandError("\n".join([*losses, advice]))


def _report(dry_run: bool, removed: list[str], kept: list[str], failed: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"dry_run": dry_run, "removed": removed, "kept": kept, "failed": failed})
        return
    verbs = ("Removed", "Kept", "Could not remove")
    if dry_run:
        verbs = ("Would remove", "Would keep", "Cannot remove")
    for verb, things in zip(verbs, (removed, kept, failed), strict=True):
        for what in things:
            say(f"{verb} {what}")
