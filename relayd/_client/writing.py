"""The operation behind every form of `emit`: check all the events, lock, then write."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict
from uuid import UUID

from relayd._client import contract, tracing
from relayd._client.connections import Memo, Statement, Steps
from relayd._client.destinations import Destination, Messages, Values, describe
from relayd._client.errors import InvalidEvent, UsageError
from relayd._client.events import Checked, Event, check, to_json

_DEFAULT_TABLE = "public.outbox"
_STATEMENT_CHARACTERS = 4_000_000


class Options(TypedDict, total=False):
    table: str  # as written in SQL; default public.outbox
    messages: str  # write logical messages with this prefix, and no row
    lock: bool  # False if the transaction already holds the aggregate's row
    max_bytes: int  # of the payload, key, type and headers together


_AGGREGATES = (
    f"SELECT {contract.gate_of('a ->> 0')} AS gate, {contract.key_of('a ->> 0', 'a ->> 1')} AS key"
    " FROM json_array_elements(CAST(CAST(%(aggregates)s AS text) AS json)) a"
)
_LOCK_EACH = f"SELECT {contract.lock_aggregate('gate', 'key')} FROM ({_AGGREGATES} ORDER BY 1, 2) sorted"
_LOCK_GATES = (
    f"SELECT {contract.lock_gate('gate')} IS NOT NULL"
    f" FROM (SELECT DISTINCT gate FROM ({_AGGREGATES}) given ORDER BY 1) sorted"
)


def _check_options(options: Options) -> None:
    known = Options.__annotations__
    for name, value in options.items():
        if (needed := known.get(name)) is None:
            raise UsageError(f"Unknown option {name!r}; the options are {', '.join(known)}.")
        if not isinstance(value, needed) or value == "":
            raise UsageError(f"Option {name} is {value!r}; needed a value of type {needed.__name__}.")
    if "table" in options and "messages" in options:
        raise UsageError("Both table and messages were given; an event goes to one of them.")


def write_one(event: Event, options: Options, memo: Memo) -> Steps[UUID]:
    """One statement both locks and writes, so this costs no more round trips than an INSERT."""
    destination = (None if options else memo.get(_DEFAULT_TABLE)) or (yield from _destination(options, memo))
    checked = check(event, tracing.current_headers(), options.get("max_bytes", contract.MAX_BYTES))
    sql = destination.sql.one_locked if options.get("lock", True) else destination.sql.one
    yield Statement(sql, destination.values(checked))
    return checked.id


def write(events: Iterable[Event], options: Options, memo: Memo) -> Steps[list[UUID]]:
    destination = yield from _destination(options, memo)
    trace, max_bytes = tracing.current_headers(), options.get("max_bytes", contract.MAX_BYTES)
    checked, rows = [], []
    for index, event in enumerate(events):
        try:
            if not isinstance(event, Event):
                raise InvalidEvent(f"Got {type(event).__qualname__}; needed a relayd.outbox.Event.")
            checked.append(check(event, trace, max_bytes))
            rows.append(destination.values(checked[-1]))
        except InvalidEvent as error:
            raise InvalidEvent(f"events[{index}]: {error}") from None
    if checked and options.get("lock", True):
        yield _locks(checked)
    for chunk in _chunks(rows):
        yield Statement(destination.sql.many, {"events": chunk})
    return [event.id for event in checked]


def _destination(options: Options, memo: Memo) -> Steps[Destination]:
    _check_options(options)
    if "messages" in options:
        return Messages(options["messages"])
    name = options.get("table", _DEFAULT_TABLE)
    # An error clears the memo, so the next call sees a column that was added to fix it.
    table: Destination = memo.get(name) or (yield from describe(name))
    memo[name] = table
    return table


def _locks(events: Sequence[Checked]) -> Statement:
    aggregates = dict.fromkeys((event.aggregate_type, event.aggregate_id) for event in events)
    if len(aggregates) <= contract.LOCKS_PER_CALL:
        return Statement(_LOCK_EACH, {"aggregates": to_json(list(aggregates))})
    return Statement(_LOCK_GATES, {"aggregates": to_json(list({(kind,) for kind, _ in aggregates}))})


def _chunks(rows: Iterable[Values]) -> Iterator[str]:
    chunk: list[str] = []
    size = 0
    for row in rows:
        chunk.append(to_json(row))
        size += len(chunk[-1])
        if size > _STATEMENT_CHARACTERS:
            yield f"[{','.join(chunk)}]"
            chunk, size = [], 0
    if chunk:
        yield f"[{','.join(chunk)}]"
