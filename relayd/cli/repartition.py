"""`relayd repartition`."""

from typing import TYPE_CHECKING, Annotated

import typer

from relayd.cli.options import AsJson, Config, DryRun, Yes, load
from relayd.cli.terminal import confirm, print_json, say

if TYPE_CHECKING:
    from relayd.admin.repartition import Change


def repartition(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="A topic to which partitions were added.")],
    config: Config = None,
    groups: Annotated[
        list[str] | None,
        typer.Option(
            "--wait-for", metavar="GROUP", help="A consumer group that must catch up first. May be repeated."
        ),
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(min=1, metavar="SECONDS", help="Give up, changing nothing, after waiting this long."),
    ] = 600,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Start hashing a topic's keys over all its partitions. That moves keys, so its consumers should catch up first."""
    from relayd.admin.repartition import repartition

    def agree(change: "Change") -> bool:
        if not (dry_run or groups):
            confirm(
                f"Keys of {topic} will move, and a consumer that is behind can then read them out of order. "
                f"--wait-for GROUP prevents that. Go from {change.old_partitions} to {change.new_partitions} "
                "partitions without waiting?",
                yes,
            )
        return not dry_run

    change = repartition(load(config), topic, groups or [], timeout, agree)
    if as_json:
        print_json(change._asdict())
    elif change.old_partitions == change.new_partitions:
        say(f"relayd already uses all {change.new_partitions} partitions of {topic}.")
    else:
        verb = "are now" if change.switched else "would be"
        say(
            f"Keys of {topic} {verb} hashed over {change.new_partitions} partitions, not {change.old_partitions}."
        )
