"""The pages for operators name everything that the code can show them."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from relayd.errors import Effect, Reason
from relayd.telemetry.metrics import HELP, Metrics

ROOT = Path(__file__).parents[2]
RUNBOOK = (ROOT / "docs" / "runbook.md").read_text()
DEAD_LETTERS = (ROOT / "docs" / "dead-letters.md").read_text()
METRICS = (ROOT / "docs" / "metrics.md").read_text()


def table_after(page, start):
    """The first and last column of the first table that follows `start`."""
    table = re.search(r"^\|---.*?\n(.*?)(?:\n\n|\Z)", page[page.index(start) :], re.DOTALL | re.MULTILINE)[1]
    return dict(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", table, re.MULTILINE))


def test_every_metric_is_listed_with_its_type_and_labels():
    metrics = Metrics(
        SimpleNamespace(active=1, halted=None, postgres_up=1, kafka_up=1, pending=1, oldest_unacked_at=1)
    )
    vars(metrics).update({name: 1 for name, value in vars(metrics).items() if value is None})
    metrics.published["topic"] = 1
    metrics.unused_partitions = {"topic": 1}
    exported = {
        (
            family.name + "_total" * (family.type == "counter"),
            family.type,
            "".join(family.samples[0].labels.keys() - {"le"}),
        )
        for family in metrics.collect()
    }
    assert len(exported) == len(HELP)
    assert (
        set(re.findall(r"^\| `(relayd_\w+)` \| (\w+) \|[ `]*(\w*)[ `]*\|", METRICS, re.MULTILINE)) == exported
    )


def test_every_path_is_listed():
    served = set(re.findall(r'"(/\w+)"', (ROOT / "relayd" / "telemetry" / "http.py").read_text()))
    assert set(re.findall(r"^\| `(/\w+)` \|", METRICS, re.MULTILINE)) == served


@pytest.mark.parametrize(
    ("effect", "page", "start"),
    [
        (Effect.RETRY, RUNBOOK, "### RelaydErrors"),
        (Effect.RECOVER, RUNBOOK, "### Events may have been missed"),
        (Effect.HALT, RUNBOOK, "### Nothing is lost"),
        (Effect.HOLD_KEY, DEAD_LETTERS, "These hold the event's key"),
        (Effect.HOLD_TOPIC, DEAD_LETTERS, "These hold a whole topic"),
    ],
    ids=["retry", "recover", "halt", "hold the key", "hold the topic"],
)
def test_every_reason_is_listed_under_its_effect_with_its_fix(effect, page, start):
    listed = table_after(page, start)
    listed.pop("halt", None)  # a kind of error that counts the halts
    assert listed == {reason: reason.fix for reason in Reason if reason.effect is effect}


def test_every_reason_is_raised_as_its_effect_says():
    """Over every module of the package, wherever it is."""
    classes = {"Transient": {Effect.RETRY}, "NeedsOperator": {Effect.HALT, Effect.RECOVER}}
    classes |= dict.fromkeys(["Rejection", "Unroutable"], frozenset({Effect.HOLD_KEY, Effect.HOLD_TOPIC}))
    source = "".join(path.read_text() for path in (ROOT / "relayd").rglob("*.py"))
    assert set(re.findall(r"Reason\.([A-Z_]+)", source)) == set(Reason.__members__)
    raised = re.findall(rf"({'|'.join(classes)})\(\s*Reason\.(\w+)", source)
    assert {kind for kind, _ in raised} == set(classes)
    assert [(kind, name) for kind, name in raised if Reason[name].effect not in classes[kind]] == []
