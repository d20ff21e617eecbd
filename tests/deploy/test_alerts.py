"""promtool plays each story to the rules, and exactly the named alerts must fire at its end.

Each story is about one relay and its standby, beside two healthy services that must neither fire nor hide
anything: one with the same job in another namespace, and one with another job in the same namespace.
"""

import json
import re

import pytest
import yaml

from tests.deploy.files import CHECKOUT, RULES, alert_rules, promtool, render

NAMESPACE, JOB = "shop", "orders-relayd"
MINUTES = 30  # series have one sample a minute

STANDBY = {
    "up": 1,
    "relayd_active": 0,
    'relayd_halted{reason="none"}': 0,
    "relayd_oldest_unacked_age_seconds": 0,
    "relayd_events_dropped_total": 0,
    'relayd_errors_total{kind="kafka"}': 0,
    "relayd_slot_lag_bytes": "90000 80000 " * 16,
    "relayd_slot_retained_bytes": 1e7,
    'relayd_dead_letters{cause="held"}': 0,
}
PUBLISHED = 'relayd_events_published_total{topic="orders"}'
ACTIVE = STANDBY | {"relayd_active": 1, PUBLISHED: "0+600x30"}

AGE, LAG, RETAINED = (
    "relayd_oldest_unacked_age_seconds",
    "relayd_slot_lag_bytes",
    "relayd_slot_retained_bytes",
)
KAFKA_ERRORS = 'relayd_errors_total{kind="kafka"}'
GONE = dict.fromkeys(ACTIVE, "1x10 stale")


def capped(retained, safe, headroom):
    return {RETAINED: retained, "relayd_slot_safe_bytes": safe, "relayd_slot_headroom_seconds": headroom}


def story(*firing, active=None, both=None):
    """`active` changes the series of the active relay, and `both` those of the standby too."""
    both = both or {}
    return ACTIVE | both | (active or {}), STANDBY | both, firing


STORIES = {
    "healthy": story(),
    "idle": story(active={PUBLISHED: 5}, both={LAG: 0}),
    "idle outbox on a busy server": story(active={PUBLISHED: None}),
    "a minute without a holder": story(active={"relayd_active": "1x28 0 0"}),
    "the standby took over": (ACTIVE | GONE | {"up": "1x10 0x19"}, ACTIVE, ()),
    "both vanished": story("RelaydMetricsAbsent", both=GONE),
    "never scraped": story("RelaydMetricsAbsent", both=dict.fromkeys(ACTIVE) | {"up": 0}),
    "Postgres is down": story("RelaydNoActiveRelay", active={"relayd_active": 0, PUBLISHED: 5}),
    "Kafka is down": story(
        "RelaydNoActiveRelay",
        "RelaydLagging",
        "RelaydStalled",
        'RelaydErrors kind="kafka"',
        active={"relayd_active": 0, PUBLISHED: 5, AGE: "0+60x30"},
        both={KAFKA_ERRORS: "0+20x30", LAG: "0+1000000x30"},
    ),
    "Kafka refuses, and the relay keeps reconnecting": story(
        "RelaydLagging", "RelaydStalled", active={PUBLISHED: 5, AGE: "600 600 600 0 " * 8}
    ),
    "Postgres sends nothing": story("RelaydStalled", active={PUBLISHED: 5}, both={LAG: "0+1000000x30"}),
    "falling behind": story("RelaydLagging", active={AGE: "0+10x30"}, both={LAG: "0+1000000x30"}),
    "catching up on dropped events": story(
        "RelaydLagging", active={PUBLISHED: 5, AGE: 900, "relayd_events_dropped_total": "0+600x30"}
    ),
    "a short backlog": story(active={AGE: "0x27 200 150 100"}),
    "halted": story(
        'RelaydHalted reason="slot_lost"',
        "RelaydNoActiveRelay",
        both={
            "relayd_active": 0,
            'relayd_halted{reason="none"}': "0x10 stale",
            'relayd_halted{reason="slot_lost"}': "_x10 1x20",
            'relayd_errors_total{kind="halt"}': "0+1x30",
        },
    ),
    "WAL held": story("RelaydWalHeld", both={RETAINED: 6e9}),
    "WAL over the limit only if counted twice": story(both={RETAINED: 3e9}),
    "most of the cap used, slowly": story("RelaydSlotNearInvalidation", both=capped(8e8, 2e8, None)),
    "past the cap": story("RelaydSlotNearInvalidation", both=capped(11e8, -1e8, 0)),
    "half an hour left": story("RelaydSlotNearInvalidation", both=capped(1e9, 1.8e9, 1800)),
    "half an hour left only if the slot stopped": story(both=capped(3e7, 1.8e9, 1800)),
    "unused, and about to time out": story(
        "RelaydSlotNearInvalidation",
        "RelaydNoActiveRelay",
        both={"relayd_active": 0, "relayd_slot_headroom_seconds": 1800},
    ),
    "days left": story(both=capped(1e9, 1e10, 500_000)),
    "dead letters": story("RelaydDeadLetters", both={'relayd_dead_letters{cause="no_route"}': 1}),
    "a dead letter that its retry cleared": story(both={'relayd_dead_letters{cause="held"}': "0x27 1 1 1"}),
    "partitions added": story(
        'RelaydUnusedPartitions topic="orders"', active={'relayd_unused_partitions{topic="orders"}': 4}
    ),
    "errors every few minutes": story(
        'RelaydErrors kind="kafka"', active={KAFKA_ERRORS: " ".join(str(n // 4) for n in range(31))}
    ),
    "one burst of errors": story(both={KAFKA_ERRORS: "0x21 10 20 30x6"}),
}


def series(namespace, job, instance, relay):
    for selector, values in relay.items():
        if values is not None:
            name, _, own = selector.rstrip("}").partition("{")
            labels = f'namespace="{namespace}", job="{job}", instance="{instance}", {own}'
            steady = not isinstance(values, str)
            yield {
                "series": f"{name}{{{labels}}}",
                "values": f"{values:.0f}+0x{MINUTES}" if steady else values.strip(),
            }


def inputs(first, second):
    return [
        *series(NAMESPACE, JOB, "a", first),
        *series(NAMESPACE, JOB, "b", second),
        *series("staging", JOB, "c", ACTIVE),
        *series(NAMESPACE, "billing", "d", ACTIVE),
    ]


def case(name, input_series, firing, labels=f'namespace="{NAMESPACE}", job="{JOB}",'):
    expected = [
        {"labels": f'{{alertname="{alert}", {labels} {own}}}', "value": 1}
        for alert, _, own in (each.partition(" ") for each in firing)
    ]
    query = 'count without (severity, alertstate) (ALERTS{alertstate="firing"})'
    check = {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": expected}
    return {"name": name, "interval": "1m", "input_series": input_series, "promql_expr_test": [check]}


def play(rules, cases, directory):
    file = directory / "stories.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(rules)], "evaluation_interval": "1m", "tests": cases}))
    promtool("check", "rules", rules)
    assert "SUCCESS" in promtool("test", "rules", file)


def chart_rules(directory, **options):
    file = directory / "rules.yaml"
    file.write_text(
        json.dumps(render({"prometheusRule": {"enabled": True, **options}})["PrometheusRule"]["spec"])
    )
    return file


@pytest.mark.parametrize("source", ["file", "chart"])
def test_each_story_fires_its_own_alerts(source, tmp_path):
    cases = [case(name, inputs(first, second), firing) for name, (first, second, firing) in STORIES.items()]
    play(RULES if source == "file" else chart_rules(tmp_path), cases, tmp_path)


def test_every_alert_has_a_story():
    assert {alert.split()[0] for *_, firing in STORIES.values() for alert in firing} == set(alert_rules())


def test_absence_is_noticed_whatever_the_job_is_called(tmp_path):
    vanished = [*series("", "outbox", "a", GONE)]
    cases = [
        case("no target at all", [], ["RelaydMetricsAbsent"], ""),
        case("the only job vanished", vanished, ["RelaydMetricsAbsent"], 'job="outbox",'),
    ]
    play(RULES, cases, tmp_path)


def test_a_release_alerts_only_for_itself(tmp_path):
    broken = STORIES["Kafka is down"][0] | {RETAINED: 6e9, 'relayd_dead_letters{cause="held"}': 1}
    others = [*series("staging", JOB, "c", broken), *series(NAMESPACE, "billing-relayd", "d", broken)]
    cases = [
        case("healthy", [*others, *series(NAMESPACE, JOB, "a", ACTIVE)], []),
        case("never discovered", others, ["RelaydMetricsAbsent"]),
    ]
    play(chart_rules(tmp_path), cases, tmp_path)


def test_the_chart_moves_thresholds_and_drops_alerts(tmp_path):
    alerts = {
        "RelaydWalHeld": {"threshold": 50_000_000_000},
        "RelaydSlotNearInvalidation": {"threshold": 900},
        "RelaydDeadLetters": {"for": "1m"},
        "RelaydNoActiveRelay": {"enabled": False},
    }
    expected = {
        "WAL held": [],
        "half an hour left": [],
        "past the cap": ["RelaydSlotNearInvalidation"],
        "a dead letter that its retry cleared": ["RelaydDeadLetters"],
        "Postgres is down": [],
    }
    cases = [case(name, inputs(*STORIES[name][:2]), firing) for name, firing in expected.items()]
    cases.append(case("more WAL", inputs(*story(both={RETAINED: 6e10})[:2]), ["RelaydWalHeld"]))
    play(chart_rules(tmp_path, alerts=alerts), cases, tmp_path)


def test_dead_letters_are_counted_once(tmp_path):
    letters = {'relayd_dead_letters{cause="no_route"}': 1, 'relayd_dead_letters{cause="held"}': 2}
    alert = {
        "exp_labels": {"namespace": NAMESPACE, "job": JOB, "severity": "warning"},
        "exp_annotations": {
            "summary": f"The dead-letter store of {JOB} holds 3 unsent events.",
            "runbook_url": "docs/runbook.md#relayddeadletters",
        },
    }
    test = case("two relays", inputs(*story(both=letters)[:2]), ["RelaydDeadLetters"])
    test["alert_rule_test"] = [{"eval_time": "10m", "alertname": "RelaydDeadLetters", "exp_alerts": [alert]}]
    play(RULES, [test], tmp_path)


def test_the_table_in_the_docs_matches_the_rules():
    rows = (CHECKOUT / "docs/deployment.md").read_text().splitlines()
    for name, rule in alert_rules().items():
        (row,) = (row for row in rows if row.startswith(f"| [{name}](runbook.md#{name.lower()})"))
        assert row.endswith(f"| {rule['for'].replace('m', ' min')} | {rule['labels']['severity']} |")
        assert re.findall(r"\*\*(\w+)\*\*", row) == re.findall(r"(\S+) # threshold", rule["expr"])


def test_each_alert_links_to_its_entry_in_the_runbook():
    headings = re.findall(r"^#+ (\w+)$", (CHECKOUT / "docs/runbook.md").read_text(), re.MULTILINE)
    for name, rule in alert_rules().items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"
        assert name in headings
