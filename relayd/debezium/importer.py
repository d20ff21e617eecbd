"""Turn a Debezium connector into the relayd configuration that sends the same records.

It never guesses: whatever it cannot determine or reproduce is a problem that names the setting.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relayd.debezium.connections import kafka_settings, postgres_settings
from relayd.debezium.files import read_connect_files
from relayd.debezium.options import ImportReport, Options, is_placeholder
from relayd.debezium.records import encodings, java_pattern, outbox_mapping
from relayd.errors import ConfigError
from relayd.settings.loading import faults_in
from relayd.settings.yaml_output import as_comment, as_yaml

_ROUTER = "io.debezium.transforms.outbox.EventRouter"
_MESSAGE_DECODER = "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent"
_CONNECTORS = ("io.debezium.connector.postgresql.PostgresConnector", "PostgresConnector", "Postgres")
_ALWAYS_DIFFERENT = [
    "Records carry relayd-position, and none of Debezium's __debezium.* headers.",
    "A row that would stop Debezium, or that errors.tolerance=all would lose, becomes a dead letter.",
]


def import_debezium(
    connector_path: Path, worker_path: Path | None, tables: Sequence[str] = ()
) -> tuple[str, str]:
    """Notes for the user, as YAML comments, and the config."""
    connector_settings, worker_settings = read_connect_files(connector_path, worker_path)
    report = ImportReport()
    connector = Options(connector_settings, report)
    worker = None if worker_settings is None else Options(worker_settings, report)
    if (kind := connector.text("connector.class")) not in _CONNECTORS:
        raise ConfigError(f"{connector_path}: connector.class: {kind} is not Debezium's Postgres connector")
    _refuse_changes_to_rows(connector)

    outboxes = _outboxes(connector, worker, tables)
    kafka = kafka_settings(connector, worker)
    config: dict[str, Any] = {"postgres": postgres_settings(connector)} | ({"kafka": kafka} if kafka else {})
    required = connector.raw("exactly.once.support").lower() == "required"
    if required or (worker and worker.raw("exactly.once.source.support").lower() == "enabled"):
        config["delivery"] = "exactly_once"
    config["outboxes"] = outboxes

    problems = report.problems or [f"relayd's equivalent, {fault}" for fault in faults_in(config)]
    if problems:
        raise ConfigError(*(f"{connector_path}: {problem}" for problem in dict.fromkeys(problems)))
    notes = as_comment(f"Imported from {connector_path.name}. Before you start:")
    notes += "".join(as_comment(step, "#  - ", "#    ") for step in dict.fromkeys(report.steps))
    notes += "#\n" + as_comment("Topic, partition, key, value and headers are Debezium's, except:")
    differences = dict.fromkeys([*_ALWAYS_DIFFERENT, *report.differences])
    return notes + "".join(as_comment(d, "#  - ", "#    ") for d in differences), as_yaml(config)


def _refuse_changes_to_rows(connector: Options) -> None:
    for name in connector.names():
        if connector.raw(name) and re.match(r"column\.(mask|truncate)\.|converters$|post\.processors$", name):
            connector.refuse(name, "changes columns' values, which relayd does not do")
        elif re.fullmatch(r"(column\.propagate|datatype\.propagate)\.source\.type", name):
            connector.refuse(name, "adds to the schemas of records, which relayd does not do")
    if "c" in connector.items("skipped.operations"):
        connector.refuse("skipped.operations", "skips inserts, so this connector relays nothing")
    if connector.raw("heartbeat.interval.ms", "0") != "0" or connector.flag("provide.transaction.metadata"):
        connector.differs("Nothing is written to Debezium's heartbeat or transaction topics.")


def _outboxes(connector: Options, worker: Options | None, tables: Sequence[str]) -> dict[str, Any]:
    routers, decodes_messages = _transforms(connector)
    found = encodings(connector, worker)
    prefix = connector.raw("topic.prefix") or connector.raw("database.server.name")
    named_as_usual = not connector.raw("topic.naming.strategy") and prefix and not is_placeholder(prefix)
    adjusted = connector.raw("schema.name.adjustment.mode", "none").lower() != "none"
    outboxes: dict[str, Any] = {}

    def add(name: str, source: dict[str, str], topic: str, schema_name: str | None) -> None:
        applying = [r for r in routers if _applies(connector, r, topic if named_as_usual else None)]
        if not applying:
            housekeeping = connector.raw("heartbeat.action.query") + connector.raw("signal.data.collection")
            if "table" not in source or not re.search(rf"\b{re.escape(name)}\b", housekeeping):
                connector.refuse(
                    "transforms", f"no event router applies to {name}, and relayd relays only outboxes"
                )
            return
        name = re.sub(r"\W", "_", name)[:60]
        name += f"_{len(outboxes)}" if name in outboxes else ""
        outboxes[name] = source | outbox_mapping(applying[0], found, schema_name)

    if not routers:
        return outboxes
    if decodes_messages:
        for message_prefix in _literals(connector, "message.prefix.include.list", "Name each prefix there"):
            add(message_prefix, {"messages": message_prefix}, f"{prefix}.message", None)
    setting = "table.whitelist" if connector.raw("table.whitelist") else "table.include.list"
    if not tables and (connector.raw(setting) or not decodes_messages):
        tables = _literals(connector, setting, "Name each outbox with --table SCHEMA.TABLE")
    for table in tables:
        schema, _, name = table.replace('"', "").rpartition(".")
        sql_name = ".".join(
            p if re.fullmatch(r"[a-z_][a-z0-9_$]*", p) else f'"{p}"' for p in (schema or "public", name)
        )
        if table != table.lower():
            connector.advise(f"Check the letter case of {sql_name}: Debezium ignores it, and SQL does not.")
        topic = f"{prefix}.{schema or 'public'}.{name}"
        schema_name = topic if named_as_usual and not adjusted else None
        add(name, {"table": sql_name, "existing_rows": "skip"}, topic, schema_name)
    return outboxes


def _transforms(connector: Options) -> tuple[list[Options], bool]:
    routers, decodes_messages = [], False
    for alias in connector.items("transforms"):
        transform = connector.under(f"transforms.{alias}")
        kind = transform.text("type")
        if kind in (_ROUTER, "EventRouter"):
            routers.append(transform)
        elif kind == _MESSAGE_DECODER and not routers:
            decodes_messages = True
            connector.differs("A message keeps the nulls and empty arrays that Debezium drops.")
        else:
            transform.refuse(
                "type", f"{kind or 'a transform with no type'} is not supported; only the event router is"
            )
    if not routers:
        connector.refuse(
            "transforms", f"has no {_ROUTER}. relayd relays outboxes, not other changes to tables"
        )
    return routers, decodes_messages


def _applies(connector: Options, router: Options, topic: str | None) -> bool:
    """Whether the router's predicate lets through the inserts that Debezium would put on this topic."""
    if not (alias := router.text("predicate")):
        return True
    predicate, negated = connector.under(f"predicates.{alias}"), router.flag("negate")
    kind = predicate.text("type").rpartition(".")[2]
    if kind == "RecordIsTombstone":
        return negated
    if kind != "TopicNameMatches":
        predicate.refuse("type", "is not supported; TopicNameMatches and RecordIsTombstone are")
    elif topic is None:
        predicate.refuse(
            "pattern", "cannot be evaluated without a known topic.prefix and the default topic names"
        )
    elif pattern := java_pattern(predicate, "pattern"):
        return bool(pattern.fullmatch(topic)) != negated
    return True


def _literals(connector: Options, setting: str, advice: str) -> list[str]:
    """Debezium's lists hold regular expressions, most of which match just one name."""
    names = [
        re.sub(r"\\([.-])", r"\1", item.removeprefix("^").removesuffix("$"))
        for item in connector.items(setting)
    ]
    if not names:
        connector.refuse(setting, f"is not set, so relayd cannot tell what to relay. {advice}")
    elif not all(re.fullmatch(r"[\w. -]+", name) for name in names):
        connector.refuse(setting, f"has a pattern, so relayd cannot tell what it matches. {advice}")
        return []
    return names
