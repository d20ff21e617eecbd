"""The reference pages, the examples and the published schema stay true to the model."""

import json
import re
from pathlib import Path
from typing import get_args, get_origin

import pytest
import yaml
from jsonschema import Draft202012Validator
from pydantic import TypeAdapter

from dev.config_schema import PATH, config_schema
from relayd.errors import Effect, Reason
from relayd.settings.keys import forms, keys_of
from relayd.settings.loading import load_settings
from relayd.settings.model import Settings
from relayd.settings.values import Derived

ROOT = Path(__file__).parents[2]
REFERENCE = [ROOT / "docs" / f"{name}.md" for name in ("configuration", "mapping", "import-debezium")]
SCHEMA = Draft202012Validator(json.loads(PATH.read_text()))


def sections(annotation, heading=""):
    """Every model, under the heading that documents it."""
    for form in forms(annotation):
        if get_origin(form) in (list, dict):
            step = "[]" if get_origin(form) is list else ".FIELD" if heading.endswith("when") else ".NAME"
            yield from sections(get_args(form)[-1], heading + step)
        elif keys_of(form) and (form is not Derived or heading == "DERIVED"):
            yield heading, form
            for key, inner in keys_of(form).items():
                yield from sections(inner, f"{heading}.{key}".removeprefix("."))


def documented():
    """The rows of each table of settings, by its heading."""
    tables = {}
    for page in REFERENCE:
        for heading, body in re.findall(
            r"^#+ (Settings|`\S+`)\n(.*?)(?=^#|\Z)", page.read_text(), re.M | re.S
        ):
            rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", body, re.M)
            tables.setdefault("" if heading == "Settings" else heading.strip("`"), {}).update(rows)
    return tables


def test_every_setting_is_documented_with_its_default():
    models, tables = dict([*sections(Settings), *sections(Derived, "DERIVED")]), documented()
    tables[""] |= dict.fromkeys(
        (heading.partition(".")[0] for heading in models if heading and heading.islower()), ""
    )
    tables[""]["outboxes"] = ""
    assert {h: set(rows) for h, rows in tables.items()} == {
        h: set(keys_of(model)) for h, model in models.items()
    }
    for heading, model in models.items():
        for name, field in model.model_fields.items():
            written = tables[heading][field.alias or name].strip()
            if heading and field.is_required():
                assert written == "required", (heading, name)
            elif field.default and not field.is_required() and not field.default_factory:
                shown = TypeAdapter(field.annotation).validate_python(yaml.safe_load(written.strip("`")))
                assert shown == field.default, (heading, name)


def test_every_cause_is_documented():
    section = (
        (ROOT / "docs" / "mapping.md")
        .read_text()
        .partition("## Rows that cannot be mapped")[2]
        .partition("\n## ")[0]
    )
    of_topics = {Reason.HELD, Reason.TOO_LARGE, Reason.NO_PARTITION, Reason.BAD_TIMESTAMP}
    of_mappings = {reason for reason in Reason if reason.effect is Effect.HOLD_KEY} - of_topics
    assert set(re.findall(r"^\| `(\w+)`", section, re.M)) == of_mappings


def documented_configs():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        for number, block in enumerate(re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.M | re.S)):
            keys = set(re.findall(r"^([\w-]+):", block, re.M))
            if page in REFERENCE or (keys and keys <= set(Settings.model_fields)):  # others are Helm's, say
                yield pytest.param(block, id=f"{page.name}-{number}")


@pytest.mark.parametrize("text", list(documented_configs()))
def test_documented_yaml_loads(load, text):
    assert load(text).routers()
    SCHEMA.validate(yaml.safe_load(text))


@pytest.mark.parametrize("path", sorted((ROOT / "config").rglob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert load_settings(path, needs_kafka=False).routers()
    SCHEMA.validate(yaml.safe_load(path.read_text()))


def test_the_published_schema_is_current():
    assert SCHEMA.schema == config_schema(), "run `uv run python -m dev.config_schema`"
    assert SCHEMA.is_valid({"kafka": {"properties": {"linger.ms": 5}}, "shutdown_timeout": "2m"})
    assert not SCHEMA.is_valid({"outboxes": {"a": {"routes": [{"topik": "t"}]}}})
