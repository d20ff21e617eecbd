"""Turns rows into Kafka records, for the stream and for every command.

A `Router` holds an outbox's mapping. For each schema of its table it compiles a `Plan`, whose `route` is a
function generated for just those columns and routes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from relayd.errors import Reason
from relayd.mapping import functions, type_oids
from relayd.mapping.compiler import Compiler, Decoder
from relayd.mapping.functions import HEADER_OVERHEAD
from relayd.mapping.matching import all_of, choose_route
from relayd.mapping.model import (
    Capture,
    Debezium,
    Encode,
    Expression,
    First,
    Header,
    Mapping,
    Name,
    Route,
    SchemaCheck,
    Shape,
    Text,
    ValueMap,
    constant,
    unconverted,
)
from relayd.mapping.position_headers import POSITION_HEADER_BYTES, PositionHeaders
from relayd.mapping.record import Record, Unroutable
from relayd.mapping.row import Row, TableSchema, renamed
from relayd.mapping.topic_names import topic_fault

# For the hot loop: returns a Record's fields as a plain tuple, which is quicker to make and to unpack.
FrameRouter: TypeAlias = Callable[[bytes, PositionHeaders | None], tuple[Any, ...] | None]

_RECORD_OVERHEAD = 12  # varints for the key's length, the value's length and the number of headers
_TOPIC_CACHE_ENTRIES = 4096
_TOPIC_CACHE_KEY_BYTES = 512
_NULL_KEY_ADVICE = ". Events with no key have no order; set allow_null_key to send them anyway"


@dataclass
class Router:
    mapping: Mapping
    reserved_topics: frozenset[str]
    now: Callable[[], float]

    def plan(self, columns: TableSchema) -> "Plan":
        """Never raises: rows that need a column which the table lacks are unroutable."""
        return Plan(self, renamed(columns, self.mapping.renamed_columns))


class Plan:
    """`route(row, position_headers)` gives a record, or None for a dropped row. It raises only `Unroutable`."""

    def __init__(self, router: Router, columns: TableSchema) -> None:
        self._router = router
        self._mapping = router.mapping
        self._columns = columns
        self._readers: dict[Expression, Callable[[Row], Any]] = {}
        compiler = Compiler(columns, self._mapping.zone)
        body = _RouteWriter(compiler, router, named=True).body()
        if self._mapping.id is not None:
            compiler.text(self._mapping.id)
        all_of(compiler, self._mapping.new_rows)  # for its columns and problems
        # Only an unroutable row needs the outbox's key if every route sets its own, so its problems are ignored.
        self.problems = list(compiler.problems)
        if self._mapping.key is not None:
            compiler.text(self._mapping.key)
        self.needs = frozenset(compiler.needs)
        on_error = [
            f"except {compiler.bind(Unroutable)} as error:",
            f"    {compiler.bind(self._locate)}(row, error)",
        ]
        self.route: Callable[[Row, PositionHeaders | None], Record | None] = compiler.function(
            "route", "row, position_headers", ["try:", *_indent(body), *on_error, "    raise"]
        )
        self.source = compiler.source  # of `route`

    def frame_router(self, decoding: Decoder) -> FrameRouter:
        """Like `route`, straight from an Insert frame. Its `Unroutable` names no key or topics."""
        compiler = Compiler(self._columns, self._mapping.zone)
        body = _RouteWriter(compiler, self._router, named=False).body()
        if conditions := self._mapping.new_rows:
            body = [f"if not ({all_of(compiler, conditions)}):", "    return None", *body]
        return compiler.function("route_frame", "frame, position_headers", body, decoding)

    def is_new(self, row: Row) -> bool:
        """For an insert in the log: False if an UPDATE only moved the row between partitions."""
        with suppress(Unroutable):  # a row that cannot be tested is sent rather than lost
            return bool(self._is_new(row))
        return True

    @cached_property
    def _is_new(self) -> Callable[[Row], object]:
        return self._compile("is_new", all_of, self._mapping.new_rows)

    def event_id(self, row: Row) -> str | None:
        value = self._value(unconverted(self._mapping.id), row) if self._mapping.id else None
        return None if value is None else value.decode(errors="backslashreplace").replace("\0", "\\x00")

    def match(self, row: Row) -> int | None:
        """The index of the route that takes this row, or None if that is unknown."""
        with suppress(Unroutable):
            if number := self._choose(row):
                return number - 1
        return None

    @cached_property
    def _choose(self) -> Callable[[Row], int]:
        return self._compile("choose", choose_route, self._mapping.routes)

    def _compile(
        self, name: str, write: Callable[[Compiler, Any], str], part: object
    ) -> Callable[[Row], Any]:
        """A function that evaluates one part of the mapping for a row."""
        compiler = Compiler(self._columns, self._mapping.zone)
        return compiler.function(name, "row", [f"return {write(compiler, part)}"])

    def _value(self, expression: Expression, row: Row) -> bytes | None:
        if expression not in self._readers:
            self._readers[expression] = self._compile("read", Compiler.text, expression)
        with suppress(Unroutable):
            value: bytes | None = self._readers[expression](row)
            return value
        return None

    def _locate(self, row: Row, error: Unroutable) -> None:
        """Add the row's topics and key to the error, where they can be computed."""
        key = self._mapping.key
        if (index := self.match(row)) is not None:
            route = self._mapping.routes[index]
            names = [self._value(topic, row) or b"" for topic in route.topics]
            with suppress(Unroutable):
                error.topics = _legal_topics(route.where, self._router.reserved_topics, *names) or None
            if route.shape.key is None:
                return
            error.key = self._value(route.shape.key, row)
        if error.key is None and key is not None:
            error.key = self._value(key, row)


def _indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _legal_topics(where: str, reserved: frozenset[str], *names: bytes, quote: bool = True) -> tuple[str, ...]:
    topics = tuple(dict.fromkeys(name.decode(errors="replace") for name in names))
    for topic in topics:
        if fault := topic_fault(topic, reserved):
            shown = repr(topic) if quote and len(topic) <= 100 else f"a name of {len(topic)} characters"
            raise Unroutable(Reason.ILLEGAL_TOPIC, f"{where}: {shown} {fault}")
    return topics


def _remember(cache: dict[object, tuple[str, ...]], inputs: Any, topics: tuple[str, ...]) -> None:
    values = inputs if isinstance(inputs, tuple) else (inputs,)
    if sum(len(value or b"") for value in values) <= _TOPIC_CACHE_KEY_BYTES:
        if len(cache) >= _TOPIC_CACHE_ENTRIES:
            cache.clear()
        cache[inputs] = topics


def _conform(value: bytes, check: SchemaCheck, what: str) -> None:
    if fault := check(functions.valid_json(value, what)):
        raise Unroutable(Reason.SCHEMA, f"{what} {fault}")


@dataclass
class _RouteWriter:
    """Writes the statements of `Plan.route`."""

    _compiler: Compiler
    _router: Router
    named: bool

    def __post_init__(self) -> None:
        self._mapping = self._router.mapping

    def body(self) -> list[str]:
        compiler, routes = self._compiler, self._mapping.routes
        # Routes that differ only in their conditions and constant topics share a branch.
        branches: dict[object, int] = {None: 0}
        no_route = f"{self._mapping.where}.routes: no route matches the event"
        codes = [[compiler.fail(Reason.NO_ROUTE, no_route)]]
        branch_of, fixed_topics = [0], [tuple[str, ...]()]
        fixed = compiler.bind(fixed_topics, "topics_of_route")
        for route in routes:
            topics = self._fixed_topics(route)
            branch_key = (route.drop, route.refusal, route.shape, None if topics else route.topics)
            if branch_key not in branches:
                branches[branch_key] = len(codes)
                codes.append(self._branch(route, f"{fixed}[number]" if topics else None))
            branch_of.append(branches[branch_key])
            fixed_topics.append(topics)

        def tree(low: int, high: int) -> list[str]:
            if high - low == 1:
                return codes[low]
            middle = (low + high) // 2
            below, above = _indent(tree(low, middle)), _indent(tree(middle, high))
            return [f"if branch < {middle}:", *below, "else:", *above]

        if len(routes) == 1 and not routes[0].conditions:
            return ["number = 1", *codes[1]] if fixed_topics[1] else codes[1]
        number = f"number = {choose_route(compiler, routes)} or 0"
        return [number, f"branch = {compiler.bind(branch_of, 'branch_of')}[number]", *tree(0, len(codes))]

    def _fixed_topics(self, route: Route) -> tuple[str, ...]:
        names = [name for topic in route.topics if (name := constant(topic)) is not None]
        try:
            topics = _legal_topics(f"{route.where}.topic", self._router.reserved_topics, *names)
        except Unroutable as error:
            self._compiler.problems[error.detail] = None
            return ()
        return topics if len(names) == len(route.topics) else ()

    def _branch(self, route: Route, fixed_topics: str | None) -> list[str]:
        compiler, mapping, shape = self._compiler, self._mapping, route.shape
        if route.drop:
            return ["return None"]
        if route.refusal is not None:
            for expression in (*route.topics, *filter(None, [shape.key])):
                compiler.text(expression)  # the dead letter records them, so their columns are needed
            return [compiler.fail(Reason.REFUSED, f"{route.where}: {route.refusal}")]
        lines = [f"topics = {fixed_topics}"] if fixed_topics else self._topics(route)
        size = "len(key)"
        if shape.key is None or shape.allow_null_key:
            lines.append(f"key = {compiler.text(shape.key) if shape.key else None}")
            size = "len(key or b'')"
        else:
            lines += compiler.require("key", shape.key, Reason.NULL_KEY, _NULL_KEY_ADVICE)
        lines += self._value(shape)
        lines += self._headers(shape, f"{size} + (len(value) if value else 0)")
        partition, timestamp = "-1", "0"
        if shape.partition is not None:
            code, what = compiler.text(shape.partition), compiler.what(shape.partition)
            partition = compiler.call(functions.integer, code, "-1", low=0, high=2**31 - 1, what=what)
        if mapping.timestamp is not None:
            code, what = self._time(mapping.timestamp), compiler.what(mapping.timestamp)
            timestamp = compiler.call(functions.record_timestamp, code, "0", zone=mapping.zone, what=what)
        if mapping.due is not None:
            now, what = self._router.now, compiler.what(mapping.due)
            due = self._time(mapping.due)
            lines.append(compiler.call(functions.require_due, due, zone=mapping.zone, now=now, what=what))
        fields = f"(topics, key, value, headers, {partition}, {timestamp}, size)"
        if self.named:  # tuple.__new__ takes a third of the time of Record's own constructor
            fields = f"{compiler.bind(tuple.__new__, 'new_tuple')}({compiler.bind(Record)}, {fields})"
        return [*lines, f"return {fields}"]

    def _time(self, expression: Expression) -> str:
        column = self._compiler.column(expression)
        if column and column.type_oid in (type_oids.BOOL, type_oids.UUID, type_oids.TIME):
            problem = f"{expression.where}: column {column.name!r} cannot hold a point in time"
            self._compiler.problems[problem] = None
        return self._compiler.text(expression)

    def _topics(self, route: Route) -> list[str]:
        """Names are built and checked once for each combination of the values that go into them."""
        compiler = self._compiler
        where = compiler.bind(f"{route.where}.topic", "topic_setting")
        reserved = compiler.bind(self._router.reserved_topics, "reserved_topics")
        names = {compiler.variable("topic"): topic for topic in route.topics}
        build = [line for name, topic in names.items() for line in compiler.require(name, topic)]
        inputs = dict.fromkeys(part for topic in route.topics for part in self._inputs(topic))
        # A topic name taken from a payload must not reach the logs.
        quote = all(isinstance(part, Name) and part != unconverted(route.shape.value) for part in inputs)
        cache: dict[object, tuple[str, ...]] = {}
        key = ", ".join(map(compiler.text, inputs))
        key = key if len(inputs) == 1 else f"({key})"
        build += [
            f"topics = {compiler.bind(_legal_topics)}({where}, {reserved}, {', '.join(names)}, quote={quote})",
            f"{compiler.bind(_remember)}({compiler.bind(cache, 'topic_cache')}, {key}, topics)",
        ]
        return [
            f"topics = {compiler.bind(cache.get, 'cached_topics')}({key})",
            "if not topics:",
            *_indent(build),
        ]

    def _inputs(self, expression: Expression) -> list[Expression]:
        """The cheapest expressions whose values determine this one's."""
        match expression:
            case Text():
                fields = [part for part in expression.parts if not isinstance(part, bytes)]
                return [i for field in fields for i in self._inputs(field)]
            case Capture() | ValueMap() | Encode(how="lower" | "upper"):
                return self._inputs(expression.source)
            case First():
                inputs = [i for option in expression.options for i in self._inputs(option)]
                if all(map(self._compiler.column, inputs)):
                    return inputs
        return [expression]

    def _value(self, shape: Shape) -> list[str]:
        compiler, policy = self._compiler, self._mapping.null_value
        if policy == "dead_letter":
            lines = compiler.require("value", shape.value)
        else:
            lines = [f"value = {compiler.text(shape.value, strict=True)}" + " or b''" * (policy == "empty")]
        if shape.schema is not None:
            payload = unconverted(shape.value)
            code = "value" if payload is shape.value else compiler.text(payload)
            lines.append(
                compiler.call(_conform, code, check_schema=shape.schema, what=compiler.what(payload))
            )
        return lines

    def _headers(self, shape: Shape, size: str) -> list[str]:
        """Sets `headers` and `size`."""
        compiler, mapping = self._compiler, self._mapping
        named = [header for header in shape.headers if not compiler.lacks(header.value)]
        lines, first, overhead = [], "", _RECORD_OVERHEAD
        if isinstance(mapping.id, Debezium) and mapping.id_header is not None:
            named.insert(0, Header(mapping.id_header, mapping.id))
        elif mapping.id is not None and mapping.id_header is not None:
            lines += compiler.require("event_id", mapping.id)
            first = f"({compiler.bind(mapping.id_header, 'id_header')}, event_id)"
            overhead += _header_size(mapping.id_header)
            size += " + len(event_id)"
        lines += [f"headers = [{first}]", f"size = {size} + {overhead}"]
        for header in named:
            lines += self._header(header)
        if mapping.headers_from is not None and not compiler.lacks(mapping.headers_from):
            lines += self._spread(mapping.headers_from)
        lines += ["if position_headers is not None:", "    headers += position_headers"]
        return [*lines, f"    size += {POSITION_HEADER_BYTES}"]

    def _header(self, header: Header) -> list[str]:
        compiler = self._compiler
        append = self._append(header.name, "header")
        if header.required:
            return [*compiler.require("header", header.value), *append]
        lines = [f"header = {compiler.text(header.value)}", "if header is not None:", *_indent(append)]
        if isinstance(header.value, Debezium):  # which sends a NULL as a header with no value
            lines += ["else:", *_indent(self._append(header.name, "None", "0"))]
        return lines

    def _append(self, name: str, value: str, length: str | None = None) -> list[str]:
        return [
            f"headers.append(({self._compiler.bind(name, f'{name}_header')}, {value}))",
            f"size += {length or f'len({value})'} + {_header_size(name)}",
        ]

    def _spread(self, source: Expression) -> list[str]:
        compiler, excluded = self._compiler, self._mapping.exclude_headers
        compiler.expect_object(source)
        names = frozenset(name for name in excluded if not name.endswith("*"))
        prefixes = tuple(name[:-1] for name in excluded if name.endswith("*"))
        spread = compiler.bind(functions.spreader(names, prefixes, compiler.what(source)), "add_headers")
        return [
            f"extra = {compiler.text(source)}",
            "if extra and extra != b'{}':",
            f"    size += {spread}(headers, extra)",
        ]


def _header_size(name: str) -> int:
    return len(name.encode()) + HEADER_OVERHEAD
