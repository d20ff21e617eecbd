"""`relayd import-debezium`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from relayd.cli.terminal import complain


def import_debezium(
    connector: Annotated[
        Path,
        typer.Argument(
            metavar="CONNECTOR", help="The connector: JSON, a properties file or a Strimzi KafkaConnector."
        ),
    ],
    worker: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The worker's properties, or its Strimzi KafkaConnect."),
    ] = None,
    tables: Annotated[
        list[str] | None,
        typer.Option(
            "--table", metavar="SCHEMA.TABLE", help="An outbox, if table.include.list is a pattern."
        ),
    ] = None,
    _config: Annotated[
        Path | None, typer.Option("--config", "-c", hidden=True)
    ] = None,  # every command has it
) -> None:
    """Print the relayd config that sends the same records as a Debezium connector. Connects to nothing."""
    from relayd.debezium import importer

    notes, config = importer.import_debezium(connector, worker, tables or ())
    print(notes + config, end="")
    if not sys.stdout.isatty():
        complain("\n".join(line[2:] for line in notes.splitlines()))
