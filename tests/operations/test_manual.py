"""The pages for operators name everything that the code can show them."""

import re
from pathlib import Path

from relayd.telemetry.metrics import ERROR_KINDS, HELP, Metrics

ROOT = Path(__file__).parents[2]
RUNBOOK = (ROOT / "docs" / "runbook.md").read_text()
METRICS = (ROOT / "docs" / "metrics.md").read_text()


def source(*packages):
    return "".join(
        path.read_text() for package in packages for path in (ROOT / "relayd" / package).rglob("*.py")
    )


def rows_under(heading):
    section = re.search(rf"^(#+) {heading}\n(.*?)(?=^\1 |^## |\Z)", RUNBOOK, re.DOTALL | re.MULTILINE)[2]
    return set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) - {"kind"}


def reasons(text):
    return set(re.findall(r'(?:NeedsOperator|CannotStore|super\(\).__init__)\(\s*"(\w+)"', text))


def test_every_metric_is_listed_with_its_type_and_labels():
    metrics = Metrics()
    vars(metrics).update({name: 1 for name, value in vars(metrics).items() if value is None})
    metrics.count_published(["topic"], [])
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


def test_every_halt_reason_has_an_entry():
    raised = reasons(source("core", "daemon", "kafka", "postgres", "telemetry"))
    assert {"slot_lost", "dead_letters_full", "forked"} < raised <= rows_under("Halt reasons")


def test_every_kind_of_error_has_an_entry():
    assert rows_under("RelaydErrors") == set(ERROR_KINDS)
    raised = set(re.findall(r'(?:Transient\(\s*|errors\[)"(\w+)"', source("")))
    assert raised - {"stalled"} <= set(ERROR_KINDS)  # only commands meet that one
