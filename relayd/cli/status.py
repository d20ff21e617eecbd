"""`relayd status`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from relayd.cli.options import AsJson, Config, load
from relayd.cli.terminal import complain, print_json, printable
from relayd.errors import Fault
from relayd.text import format_bytes, format_seconds

if TYPE_CHECKING:
    from relayd.admin.status import Status

INTERVAL = 1.0


def status(
    config: Config = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Again every second; with --json, a line each.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the active relay, lag, WAL held, time left and dead letters. Needs only Postgres."""
    from relayd.admin.status import read_status
    from relayd.postgres.connection import connect
    from relayd.postgres.headroom import Headroom

    settings, headroom = load(config, needs_kafka=False), Headroom()

    def read() -> "Status":
        with connect(settings.postgres, answer_timeout=120) as conn:
            return read_status(conn, settings, headroom)

    found = read()
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(found, read, as_json)
        return
    if as_json:
        print_json(found)
    else:
        print(_text(found))
    if found.faults or found.halt:
        raise typer.Exit(1)


def _watch(found: "Status | None", read: Callable[[], "Status"], as_json: bool) -> None:
    """Survives a restart or failover of Postgres."""
    import psycopg

    clear = "\x1b[H\x1b[2J" if sys.stdout.isatty() else ""
    while True:
        if found and as_json:
            print(msgspec.json.encode(found).decode(), flush=True)
        elif found:
            print(f"{clear}{time.ctime()}\n{_text(found)}\n", flush=True)
        started = time.monotonic()
        time.sleep(INTERVAL)
        try:
            found = read()
        except (Fault, psycopg.OperationalError) as fault:
            found = None
            complain(str(fault))
        # Counting many dead letters loads Postgres, so spend at most a fifth of the time reading.
        time.sleep(4 * (time.monotonic() - started - INTERVAL))


def _text(found: "Status") -> str:
    return "\n".join(f"{label:14}{printable(value)}" for label, value in _lines(found))


def _lines(found: "Status") -> Iterator[tuple[str, str]]:
    yield "Slot", f"{found.slot} in database {found.database}, {found.delivery}"
    if relay := found.relay:
        doing = "active" if found.active else "holds the slot, and is not streaming"
        origin = f" from {relay.address}" if relay.address else ""
        since = f", since {relay.since:%Y-%m-%d %H:%M:%SZ}" if relay.since else ""
        yield "Relay", f"{doing}: role {relay.role}{origin}, Postgres process {relay.pid}{since}"
        if relay.waits_for_standby:
            yield "Waiting", "for a standby in synchronized_standby_slots"
    else:
        yield "Relay", "none is active"
    if found.lag_bytes is not None and found.retained_bytes is not None:
        yield "Lag", f"{format_bytes(found.lag_bytes)} of WAL, confirmed to {found.confirmed_lsn}"
        rate = format_bytes(found.wal_bytes_per_second)
        yield "WAL held", f"{format_bytes(found.retained_bytes)}; {rate}/s is written"
        yield "Headroom", _headroom(found)
    dead_letters = "none"
    if found.dead_letters:
        causes = ", ".join(f"{count} {cause}" for cause, count in sorted(found.dead_letters_by_cause.items()))
        age = format_seconds(found.oldest_dead_letter_age_seconds or 0)
        dead_letters = f"{found.dead_letters} ({causes}); blocked keys: {found.held_keys}; oldest: {age}"
    yield "Dead letters", dead_letters
    if found.pending:
        yield "Pending", found.pending
    if halt := found.halt:
        yield "Halted", f"since {halt.since:%Y-%m-%d %H:%M:%SZ}, {halt.reason}: {halt.message}"
    for fault in found.faults:
        yield "Fault", f"{fault.reason}: {fault.message}"


def _headroom(found: "Status") -> str:
    room = "" if found.safe_bytes is None else f"{format_bytes(max(found.safe_bytes, 0))} of WAL; "
    if found.headroom_seconds is not None:
        return f"{room}invalidated in {format_seconds(found.headroom_seconds)} if the slot stays where it is"
    if room:
        return f"{room}no WAL is being written"
    return "until the disk is full: max_slot_wal_keep_size is not set"
