"""Asking the leader to retry or discard dead letters, and waiting for the outcome."""

import time
from collections.abc import Mapping

import psycopg

from relayd.deadletters import queries
from relayd.deadletters.queries import Selection
from relayd.errors import ConfigError
from relayd.postgres.catalog import read_server
from relayd.postgres.connection import Connection
from relayd.text import suggestion

NO_RELAY = 6.0  # seconds; a halted relay takes the slot only now and then, to redrive
NO_PROGRESS = 60.0


def parse_changes(
    conn: Connection, slot: str, selection: Selection, assignments: list[str], nulls: list[str]
) -> dict[str, str | None]:
    """Validate COLUMN=VALUE pairs against the one event that they edit."""
    if not assignments and not nulls:
        return {}
    numbers = {entry.number for entry in queries.entries(conn, slot, selection, 1000)}
    if len(numbers) != 1:
        raise ConfigError(
            f"--set edits one event, and {len(numbers)} or more match. Name one by its id, or as '#NUMBER'."
        )
    if not all("=" in assignment for assignment in assignments):
        raise ConfigError("--set needs COLUMN=VALUE.")
    changes: dict[str, str | None] = dict.fromkeys(nulls)
    changes.update(assignment.partition("=")[::2] for assignment in assignments)
    types = {column.name: column.type_oid for column in queries.row_of(conn, slot, numbers.pop())[0]}
    for name, value in changes.items():
        if name not in types:
            raise ConfigError(f"--set: the event has no column {name!r}; {suggestion(name, types)}")
        if value is not None:
            changes[name] = _as_streamed(conn, name, types[name], value)
    return changes


def _as_streamed(conn: Connection, name: str, type_oid: int, value: str) -> str:
    """The value as Postgres would format it, had the row been inserted with it."""
    type_name = conn.scalar("SELECT format_type(%s, -1)", [type_oid])
    try:
        return str(conn.scalar(f"SELECT concat(%s::{type_name.replace('%', '%%')})", [value]))
    except (psycopg.DataError, UnicodeError):
        raise ConfigError(
            f"--set: the value for column {name} is not valid for its type, {type_name}."
        ) from None


def await_outcomes(conn: Connection, slot: str, actions: list[int]) -> Mapping[str | None, int]:
    """Returns early, with some still open, if no relay is acting on them. They stay requested."""
    held_at = progressed_at = time.monotonic()
    remaining = len(actions)
    while True:
        started = time.monotonic()
        outcomes, now = queries.outcomes(conn, actions), time.monotonic()
        if read_server(conn, slot).leader_pid:
            held_at = now
        if outcomes.get(None, 0) < remaining:
            remaining, progressed_at = outcomes.get(None, 0), now
        if not remaining or now - max(held_at, progressed_at) > NO_RELAY or now - progressed_at > NO_PROGRESS:
            return outcomes
        time.sleep(max(0.03, 5 * (now - started)))
