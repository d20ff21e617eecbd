"""`relayd init`."""

from typing import Annotated

import typer

from relayd.cli.options import Config, load


def init(
    config: Config = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The outbox, as written in SQL, if it is not found.")
    ] = None,
) -> None:
    """Print a config for the outbox in the database at RELAYD_POSTGRES__DSN. Changes nothing."""
    from relayd.admin.init import propose_config

    if config and config.is_file() and not config.stat().st_size:
        config = None  # the shell has just emptied it, for this command's output
    print(propose_config(load(config, needs_kafka=False), table), end="")
