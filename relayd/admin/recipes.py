"""Tell from a table's columns which library made it or, failing that, what each column is for."""

from collections.abc import Collection, Iterator
from importlib.resources import files
from typing import Any, NamedTuple

from relayd.mapping import type_oids
from relayd.mapping.row import Column, TableSchema
from relayd.mapping.syntax import spell_field
from relayd.postgres.rows import quoted
from relayd.text import squash


class Recipe(NamedTuple):
    name: str
    columns: str  # those that identify the library
    unsent: str | None = None  # SQL for the rows that its own sender had yet to send

    def text(self) -> str:
        return (files("relayd") / "recipes" / f"{self.name}.yaml").read_text(encoding="utf-8")


RECIPES = (
    Recipe("quarkus", "id aggregatetype aggregateid payload tracingspancontext"),
    Recipe("eventuate-tram", "id destination headers payload published", "published = 0"),
    Recipe("cap", "Id Name Content Retries StatusName Version", "\"StatusName\" <> 'Succeeded'"),
    Recipe(
        "masstransit",
        "SequenceNumber MessageId CorrelationId ContentType Body DestinationAddress Headers EnqueueTime",
    ),
    Recipe(
        "spring-modulith",
        "id listener_id event_type serialized_event publication_date",
        "completion_date IS NULL",
    ),
    Recipe("watermill-forwarder", "offset uuid payload metadata"),
    Recipe("tomorrow-one", "id processed topic key value headers", "processed IS NULL"),
    Recipe("ef-core", "Id OccurredOnUtc Type Data ProcessedOnUtc", '"ProcessedOnUtc" IS NULL'),
)

# Tables whose rows no mapping can read.
_UNSERVABLE = {
    "Wolverine keeps key, headers and payload in one binary record": "owner_id destination body message_type",
    "django-jaiminho keeps a pickled Python call": "message function kwargs strategy",
}

# For each role, names without case or punctuation, the likeliest first.
_ROLES = {
    "id": "eventid messageid id uuid guid eventuuid outboxid",
    "key": "aggregateid partitionkey messagekey eventkey kafkakey key aggregatekey entityid streamid orderingkey",
    "value": "payload eventpayload data eventdata body messagebody content message event value serializedevent",
    "topic": "topic topicname kafkatopic destination channel queue stream",
    "aggregate": "aggregatetype entitytype aggregatename aggregate",
    "type": "type eventtype messagetype eventname kind name",
    "headers": "headers messageheaders kafkaheaders metadata",
    "traceparent": "traceparent",
    "tracestate": "tracestate",
    "due": "scheduledat scheduledfor deliverat deliverafter availableat notbefore publishat sendat dueat nextattemptat",
    "order": "seq sequence sequencenumber position id",
    "created": "createdat created createdon createdonutc occurredat occurredon occurredonutc insertedat timestamp",
    "sent": "processedat publishedat sentat dispatchedat processedon processedonutc processed published sent",
}
_TYPES = {
    "headers": type_oids.DOCUMENTS,
    "due": type_oids.MOMENTS,
    "order": type_oids.INTEGERS,
    "created": type_oids.MOMENTS,
    "sent": type_oids.MOMENTS | {type_oids.BOOL},
}


def recipe_for(names: Collection[str]) -> Recipe | None:
    return next((recipe for recipe in RECIPES if set(recipe.columns.split()) <= set(names)), None)


def why_unservable(names: Collection[str]) -> str | None:
    return next((why for why, columns in _UNSERVABLE.items() if set(columns.split()) <= set(names)), None)


def likelihood(table: str, names: Collection[str]) -> int:
    """2 for a table that is surely an outbox, 1 for one that may be, else 0."""
    squashed = set(map(squash, names))
    if any(word in squash(table) for word in ("inbox", "received", "archive", "deadletter")):
        return 0
    if recipe_for(names) or why_unservable(names):
        return 2
    if not squashed & set(_ROLES["value"].split()):
        return int(squash(table).endswith("outbox"))
    if "outbox" in squash(table):
        return 2
    return int(
        "aggregateid" in squashed
        or ("event" in squash(table) and not squashed.isdisjoint(_ROLES["type"].split()))
    )


def column_for(role: str, columns: TableSchema) -> Column | None:
    fitting = {squash(c.name): c for c in columns if role not in _TYPES or c.type_oid in _TYPES[role]}
    found = next((fitting[name] for name in _ROLES[role].split() if name in fitting), None)
    if found is None and role == "value":
        bodies = [c for c in columns if c.type_oid in type_oids.DOCUMENTS | {type_oids.BYTEA}]
        return next((c for c in bodies if c != column_for("headers", columns)), None)
    return found


def unsent_rows(columns: TableSchema) -> str | None:
    if (sent := column_for("sent", columns)) is None:
        return None
    name = quoted(sent.name)
    return f"{name} IS NOT TRUE" if sent.type_oid == type_oids.BOOL else f"{name} IS NULL"


def guesses(columns: TableSchema, fallback_topic: str) -> Iterator[tuple[str, Any, str]]:
    """Each setting's name, its value, and a comment to write above it."""
    field = {role: spell_field(c.name) if (c := column_for(role, columns)) else None for role in _ROLES}
    unknown = "No column looked like it: name one, or"
    no_id = f"{unknown} send no id."
    yield "id", field["id"], "The event's id, sent as header `id`." if field["id"] else no_id
    no_key = f"The key. {unknown} a path like {field['value']}.order_id. With null, events have no order."
    yield "key", field["key"], "Events with the same key stay in commit order." if field["key"] else no_key
    yield "value", field["value"], "Sent untouched."
    headers = {name: f"{{{field[name]}}}" for name in ("type", "traceparent", "tracestate") if field[name]}
    yield "headers", headers, ""
    if field["headers"] or any(column.name == "headers" for column in columns):
        yield "headers_from", field["headers"], "A JSON object whose members become headers."
    if field["due"]:
        yield "due", field["due"], "An event that is not due yet waits as a dead letter."
    if order := column_for("order", columns) or column_for("created", columns):
        yield "order_by", spell_field(order.name), "For commands that read the table."
    if field["topic"]:
        topic = f"{{{field['topic']}}}"
    else:
        topic = f"outbox.event.{{{field['aggregate']}}}" if field["aggregate"] else fallback_topic
    advice = "The first route that matches wins. Add `when` to choose among several."
    yield "routes", [{"topic": topic}], advice
