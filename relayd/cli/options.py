"""The options that commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from relayd.settings.model import Settings

Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", envvar="RELAYD_CONFIG", metavar="FILE", help="The YAML config file."),
]
Outbox = Annotated[str | None, typer.Option(metavar="NAME", help="Only this outbox.")]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="Only rows that meet this condition.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and do nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def load(config: Path | None, *, needs_kafka: bool = True) -> "Settings":
    """Load the settings, and set up logging for an interactive command."""
    from relayd.settings.loading import load_settings
    from relayd.telemetry.logs import configure_logs

    settings = load_settings(config, needs_kafka=needs_kafka)
    configure_logs(settings.log, for_person=True)
    return settings
