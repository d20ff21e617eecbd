"""`relayd setup`."""

from typing import Annotated

import typer

from relayd.cli.options import Config, load
from relayd.cli.terminal import say
from relayd.errors import ConfigError


def setup(
    config: Config = None,
    create_table: Annotated[
        bool, typer.Option("--create-table", help="Make each outbox table that does not exist.")
    ] = False,
    print_sql: Annotated[
        bool, typer.Option("--print-sql", help="Print the SQL for a DBA to run, and change nothing.")
    ] = False,
    emit_function: Annotated[
        bool, typer.Option("--emit-function", help="Define a SQL function that writes each outbox's events.")
    ] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Take over a slot and publication that another program made.")
    ] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTBOX", help="Give up a recorded outbox, and any events of it not yet sent."),
    ] = None,
    trust_partition: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE", help="Count as delivered a partition's rows that may have bypassed the WAL."
        ),
    ] = None,
) -> None:
    """Make the publication, the slot and the relayd schema. Safe to run again."""
    from relayd.admin import setup

    settings = load(config, needs_kafka=False)
    if trust_partition and (create_table or print_sql or emit_function or adopt or forget):
        raise ConfigError("--trust-partition: cannot be combined with other options. Run it by itself.")
    functions = setup.emit_functions(settings, create_table=create_table) if emit_function else {}
    if print_sql:
        statements = setup.sql_for_dba(settings, create_table=create_table) + list(functions.values())
        print("".join(f"{statement};\n" for statement in statements) or "-- Nothing is needed.\n", end="")
        return
    if trust_partition:
        trusted = setup.trust_partitions(settings, trust_partition)
        say(f"The rows of {', '.join(trusted)} now count as delivered.")
        return
    slot_state = setup.set_up(settings, create_table=create_table, adopt=adopt, forget=forget or [])
    sources = ", ".join(outbox.source for outbox in slot_state.outboxes)
    say(f"Slot {slot_state.slot} is ready, with publication {slot_state.publication}, for {sources}.")
    if functions:
        setup.define(settings, functions.values())
        say(f"Applications can call {', '.join(functions)}.")
