"""The `relayd` command.

Each command imports what it needs when it runs, to keep start-up fast.
"""

import atexit
import errno
import gc
import os
import sys
from typing import Annotated

import typer

from relayd.cli import (
    check,
    dead_letters,
    import_debezium,
    init,
    preview,
    repair,
    repartition,
    run,
    setup,
    status,
    teardown,
)
from relayd.cli.terminal import complain
from relayd.errors import CommandError, ConfigError, Fault

app = typer.Typer(
    help="Relay a Postgres outbox to Kafka.",
    epilog="Each command takes -c FILE after its name. With no file, set RELAYD_POSTGRES__DSN and "
    "RELAYD_KAFKA__BOOTSTRAP_SERVERS. Exit status: 0 fine, 1 needs an operator, 2 bad config or usage.",
    rich_markup_mode=None,  # the boxed layout prints a type beside every flag
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they show local variables, and so secrets
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, summary in (
    (run.run, "Relay events until stopped."),
    (setup.setup, "Make the publication, the slot and the relayd schema."),
    (init.init, "Print a config for the outbox in a database."),
    (check.check, "Examine the config, Postgres and Kafka."),
    (preview.preview, "Show the records that rows would become."),
    (status.status, "Show the active relay, lag, WAL held and dead letters."),
    (repair.verify, "Compare the outbox with the topics."),
    (repair.replay, "Publish chosen rows again."),
    (repair.recover, "Come back from a lost slot."),
    (repartition.repartition, "Start using the partitions that were added to a topic."),
    (teardown.teardown, "Remove the slot and what else relayd made."),
    (import_debezium.import_debezium, "Print the config that matches a Debezium connector."),
):
    app.command(short_help=summary)(command)
app.add_typer(dead_letters.app, name="dead-letters", short_help="Handle events that could not be sent.")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"relayd {version('relayd')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Garbage collection during imports and at exit would make a short command about a quarter slower.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # With line buffering, a closed pipe or a full disk raises here, and not as Python exits.
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
    try:
        app()
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            complain(f"Cannot write {error.filename or 'the output or a temporary file'}: {error.strerror}.")
            os._exit(1)  # an orderly exit would try the write again
        from relayd.relay.library_errors import SERVER_ERRORS, fault_of

        fault = fault_of(error) if isinstance(error, SERVER_ERRORS) else error
        if not isinstance(fault, ConfigError | CommandError | Fault):
            raise
        complain(str(fault))
        sys.exit(2 if isinstance(fault, ConfigError) else 1)
