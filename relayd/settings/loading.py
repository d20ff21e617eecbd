"""Load the settings, or say everything that is wrong with them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from relayd.errors import ConfigError
from relayd.settings.environment import overrides, variable_name
from relayd.settings.kafka_properties import property_fault
from relayd.settings.keys import format_path, keys_at
from relayd.settings.model import Settings
from relayd.settings.payload_schemas import BASE_DIRECTORY
from relayd.settings.section import FORM_TAGS
from relayd.settings.yaml_file import KeyPath, YamlFile, read_yaml
from relayd.text import nearest, suggestion

_NO_VALUE = "has no value; give it one, or remove the key"
_NEEDS = {
    "string_type": "needs text",
    "list_type": "needs a list",
    "dict_type": "needs `key: value` pairs",
    "model_type": "needs `key: value` pairs",
    "bool_parsing": "needs true or false",
    "bool_type": "needs true or false",
    "int_parsing": "needs a whole number",
    "float_parsing": "needs a number",
    "byte_size": "needs a size, such as 500MB or 2GiB",
    "byte_size_unit": "needs a size, such as 500MB or 2GiB",
    "too_short": "cannot be empty",
    "string_too_short": "cannot be empty",
}


def load_settings(path: Path | None, *, needs_kafka: bool = True) -> Settings:
    """Read the file, if there is one, and the environment, which wins.

    For a command that can work without Kafka, `kafka.bootstrap_servers` is empty if it was not set.
    """
    file = read_yaml(path) if path else YamlFile(Path())
    if not isinstance(file.content, dict):
        raise ConfigError(f"{path}: needs `key: value` pairs at its top, such as postgres: and kafka:")
    data = {key: value for key, value in file.content.items() if not key.startswith("x-")}
    problems: list[str] = []
    origins: dict[KeyPath, str] = {}
    faults = [*file.faults, *_placeholders(data, ())]
    named_in_file = set(outboxes) if isinstance(outboxes := data.get("outboxes"), dict) else set()
    for override in overrides(data, problems):
        _merge(data, override.settings)
        origins[override.path] = override.origin
    faults = [(at, fault) for at, fault in faults if at not in origins]
    faults += _stray_outboxes(data, named_in_file, origins)
    faults += [((key,), _unknown_key((key,))) for key in data if key not in Settings.model_fields]
    data = {"kafka": {}} | {key: value for key, value in data.items() if key in Settings.model_fields}
    faults += _property_faults(data["kafka"])
    without_kafka = (
        not needs_kafka and isinstance(data["kafka"], dict) and "bootstrap_servers" not in data["kafka"]
    )
    if without_kafka:
        data["kafka"]["bootstrap_servers"] = "unset"

    token = BASE_DIRECTORY.set(path.parent if path else Path())
    try:
        settings = Settings(**data)
    except ValidationError as error:
        for at, text in map(_explain, error.errors(include_url=False)):
            if not any(at[: len(prefix)] == prefix for prefix in file.unreadable):
                faults.append((at, text))
    finally:
        BASE_DIRECTORY.reset(token)

    if problems or faults:
        located = sorted(
            (_locate(at, file if path else None, origins), format_path(at), text) for at, text in faults
        )
        lines = (": ".join(filter(None, [place, at, text])) for (_, place), at, text in located)
        raise ConfigError(*dict.fromkeys([*lines, *problems]))
    if without_kafka:
        settings.kafka.bootstrap_servers = ""
    return settings


def faults_in(data: dict[str, Any]) -> list[str]:
    """Validate settings that relayd generated, ignoring the environment."""
    kafka = {"bootstrap_servers": "unset"} | data.get("kafka", {})
    faults = list(_property_faults(kafka))
    try:
        Settings(**data | {"kafka": kafka})
    except ValidationError as error:
        faults += map(_explain, error.errors(include_url=False))
    return [f"{format_path(at)}: {text}" for at, text in faults]


def _merge(data: dict[str, Any], override: dict[str, Any]) -> None:
    for key, value in override.items():
        if isinstance(value, dict) and isinstance(data.get(key), dict):
            _merge(data[key], value)
        else:
            data[key] = value


def _placeholders(value: Any, at: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """A `${NAME}` left in a connection setting would be sent to the server as it stands."""
    if isinstance(value, dict):
        for key, member in value.items():
            if at or key != "outboxes":
                yield from _placeholders(member, (*at, key))
    elif isinstance(value, str) and re.search(r"\$\{[A-Za-z_][^{}]*\}", value):
        advice = f"set the variable {variable_name(at)} instead"
        yield at, f"has a ${{...}}, which relayd does not fill in; {advice}"


def _stray_outboxes(
    data: dict[str, Any], named_in_file: set[str], origins: dict[KeyPath, str]
) -> Iterator[tuple[KeyPath, str]]:
    """A misspelt name in a variable would otherwise add an outbox on the default table."""
    for path in origins:
        if not named_in_file or path[0] != "outboxes" or len(path) < 3 or path[1] in named_in_file:
            continue
        if not data["outboxes"].get(path[1], {}).keys() & {"table", "messages"}:
            data["outboxes"].pop(path[1], None)
            yield path, f"the file has no outbox {path[1]!r}; {suggestion(str(path[1]), named_in_file)}"


def _property_faults(kafka: Any) -> Iterator[tuple[KeyPath, str]]:
    properties = kafka.get("properties") if isinstance(kafka, dict) else None
    for name, value in properties.items() if isinstance(properties, dict) else ():
        if isinstance(value, str) and (fault := property_fault(name, value)):
            yield ("kafka", "properties", name), fault


def _unknown_key(at: KeyPath) -> str:
    key, known = str(at[-1]), keys_at(at[:-1])
    if not nearest(key, known):
        homes: list[KeyPath] = [(), *((section,) for section in keys_at(())), ("outboxes", "NAME")]
        for home in [*homes, ("outboxes", "NAME", "routes", 0)]:
            if key in keys_at(home):
                place = f"under {format_path(home)}" if home else "at the top"
                return f"unknown key here; it belongs {place}"
        if at[0] == "kafka" and "." in key:
            return "unknown key here; librdkafka's properties belong under kafka.properties"
    return f"unknown key; {suggestion(key, known)}"


def _explain(error: ErrorDetails) -> tuple[KeyPath, str]:
    """Never quotes a value, which may be a secret, unless a validator chose to."""
    at = tuple(step for step in error["loc"] if step not in FORM_TAGS and step != "[key]")
    kind, context = error["type"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return at, _unknown_key(at)
    if kind == "missing":
        return at, "is required" + (f"; set it in the file or as {variable_name(at)}" if len(at) == 2 else "")
    if error["input"] == {} and "<map>" in error["loc"][-1:]:
        return at, _NO_VALUE
    if kind == "value_error":
        return at, str(context["error"])
    if kind == "literal_error":
        close = nearest(str(error["input"]), re.findall(r"'([^']*)'", context["expected"]))
        return at, f"needs {context['expected']}" + (f"; did you mean {close!r}?" if close else "")
    if error["input"] in ({}, None) and kind != "too_short":
        return at, _NO_VALUE
    return at, _NEEDS.get(kind) or re.sub(r"^\w+ should", "should", error["msg"])


def _locate(at: KeyPath, file: YamlFile | None, origins: dict[KeyPath, str]) -> tuple[int, str]:
    """The line, and the file or variable, that a key path came from."""
    for path in (at[:length] for length in range(len(at), 0, -1)):
        if path in origins:
            return 0, origins[path]
        if file and path in file.lines:
            return file.lines[path], f"{file.path}:{file.lines[path]}"
    return 0, str(file.path) if file else ""
