"""The Helm chart, rendered by Helm. Its pod is played by a real relay."""

import json
import os
import re
from importlib.metadata import version

import pytest
import yaml

from dev.processes import HOST, free_port
from dev.proxy import KafkaProxy
from relayd.settings.loading import load_settings
from tests.deploy.files import CHART, CHECKOUT, DASHBOARD, LEAST_VALUES, render, rules_of, run_helm
from tests.harness.relay import addresses, merged

IMAGE = {"image": LEAST_VALUES["image"]}
EVERYTHING = {
    "files": {"order.schema.json": "{}"},
    "secrets": {"RELAYD_POSTGRES__PASSWORD": {"name": "db", "key": "password"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {
        "enabled": True,
        "runbookUrl": "https://wiki.example/relayd",
        "alertLabels": {"team": "shop"},
        "alerts": {"RelaydWalHeld": {"labels": {"severity": "critical"}}},
    },
    "grafanaDashboard": {"enabled": True},
    "podLabels": {"team": "shop", "app.kubernetes.io/name": "would-orphan-the-pods"},
    "env": [{"name": "PGAPPNAME", "value": "orders"}],
    "volumes": [{"name": "socket", "emptyDir": {}}],
    "volumeMounts": [{"name": "socket", "mountPath": "/socket"}],
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "orders",
    "affinity": {"nodeAffinity": {}},
}


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]


def materialise(objects, root, secrets=None):
    """Do what the kubelet does, under `root`: write the pod's volumes, and return its environment."""
    pod = pod_of(objects)["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        volume, files = volumes[mount["name"]], {}
        if "configMap" in volume:
            assert volume["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
            files = objects["ConfigMap"]["data"]
        for source in volume.get("projected", {}).get("sources", []):
            secret = secrets[source["secret"]["name"]]
            files |= {item["path"]: secret[item["key"]] for item in source["secret"]["items"]}
        directory = root / mount["mountPath"].lstrip("/")
        directory.mkdir(parents=True)
        for name, text in files.items():
            (directory / name).write_text(text)
    return {each["name"]: re.sub("^/", f"{root}/", each["value"]) for each in container["env"]}


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    """What relayd makes of a release's config and environment."""

    def load(objects):
        for name in [name for name in os.environ if name.startswith("RELAYD_")]:
            monkeypatch.delenv(name)
        for name, value in materialise(objects, tmp_path).items():
            monkeypatch.setenv(name, value)
        return load_settings(tmp_path / os.environ["RELAYD_CONFIG"])

    return load


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["least", "everything"])
def test_lint(values):
    done = run_helm(["lint", "--strict"], merged(LEAST_VALUES, values))
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_default_tag_is_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("relayd")


def test_the_pod_relays_and_outlives_an_outage(outbox, kafka, relayd, read, own, tmp_path):
    proxy, port = own(KafkaProxy(kafka)), free_port()
    config = addresses(outbox, proxy)
    secrets = {"db": {"uri": config["postgres"].pop("dsn")}}
    values = {
        "config": config,
        "http": {"host": HOST, "port": port},
        "secrets": {"RELAYD_POSTGRES__DSN": {"name": "db", "key": "uri"}},
    }
    objects = render(values, base=IMAGE)
    (container,) = pod_of(objects)["spec"]["containers"]
    relay = relayd(outbox, env=materialise(objects, tmp_path / "pod", secrets))
    relay.port = container["ports"][0]["containerPort"]

    def probe(kind):
        return relay.get(container[f"{kind}Probe"]["httpGet"]["path"])[0]

    relay.spawn(with_config=False).wait_for(lambda: probe("readiness") == 200, "the pod was ready")
    event_id = outbox.emit()
    outbox.wait_confirmed()
    assert [record.id for record in read(outbox.topic, 1)] == [event_id]

    proxy.refuse()
    relay.wait_for(lambda: probe("readiness") == 503, "the pod was unready")
    assert probe("liveness") == probe("startup") == 200
    relay.stop()


def test_a_maintenance_pod_has_the_config_and_runs_no_relay():
    (usual,) = pod_of(render(EVERYTHING))["spec"]["containers"]
    (idle,) = pod_of(render(EVERYTHING | {"maintenance": True}))["spec"]["containers"]
    assert idle.pop("command")[0] == "sh"
    assert idle == {name: value for name, value in usual.items() if not name.endswith(("args", "Probe"))}


def test_unready_pods_can_be_evicted_and_scraped():
    objects = render(EVERYTHING)
    budget, service = objects["PodDisruptionBudget"]["spec"], objects["Service"]
    monitor, labels = objects["ServiceMonitor"]["spec"], pod_of(objects)["metadata"]["labels"]

    assert budget["unhealthyPodEvictionPolicy"] == "AlwaysAllow"
    assert service["spec"]["publishNotReadyAddresses"]
    assert budget["selector"]["matchLabels"].items() <= labels.items()
    assert service["spec"]["selector"].items() <= labels.items()
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    other = pod_of(render(release="billing"))["metadata"]["labels"]
    assert not service["spec"]["selector"].items() <= other.items()


def test_the_pod_is_confined_and_runs_as_the_user_of_the_image():
    pod = pod_of(render())["spec"]
    assert f"\nUSER {pod['securityContext']['runAsUser']}\n" in (CHECKOUT / "Dockerfile").read_text()
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False


@pytest.mark.parametrize("values", [{}, {"shutdownTimeout": 300}])
def test_the_grace_period_exceeds_the_shutdown_timeout(values, settings_of):
    objects = render(values)
    timeout = settings_of(objects).shutdown_timeout
    assert (
        timeout
        == values.get("shutdownTimeout", 20)
        < pod_of(objects)["spec"]["terminationGracePeriodSeconds"]
    )


def test_pods_restart_when_their_files_change_and_only_then():
    before = pod_of(render())
    assert pod_of(render({"config": {"delivery": "exactly_once"}})) != before
    assert pod_of(render({"files": {"order.schema.json": "{}"}})) != before
    assert pod_of(render({"replicas": 3, "prometheusRule": {"enabled": True}})) == before


@pytest.mark.parametrize("form", ["config", "configText", "configText with BOM and CRLF"])
def test_a_config_means_the_same_in_the_chart(form, settings_of, tmp_path):
    config = yaml.safe_load((CHECKOUT / "config/relayd.yaml").read_text())
    config |= {"dead_letters": {"max_count": 20_000_000, "max_bytes": 5_000_000_000}}
    config["outboxes"]["orders"] |= {"key": None, "headers": {}}
    text = yaml.safe_dump(config)
    (tmp_path / "plain.yaml").write_text(text)
    given = {"config": config, "configText": text}.get(form, "\ufeff" + text.replace("\n", "\r\n"))

    settings = settings_of(render({form.split()[0]: given}, base=IMAGE))

    assert settings == load_settings(tmp_path / "plain.yaml")
    assert settings.outboxes["orders"].key is None


def test_monitoring_objects_carry_the_files_and_the_operators_labels():
    objects = render(EVERYTHING)
    rules = rules_of(objects["PrometheusRule"]["spec"])
    assert rules["RelaydWalHeld"]["labels"] == {"severity": "critical", "team": "shop"}
    assert rules["RelaydErrors"]["labels"] == {"severity": "warning", "team": "shop"}
    assert rules["RelaydErrors"]["annotations"]["runbook_url"] == "https://wiki.example/relayd#relayderrors"
    assert f'job="{objects["Service"]["metadata"]["name"]}"' in rules["RelaydErrors"]["expr"]
    assert objects["ServiceMonitor"]["metadata"]["labels"]["release"] == "monitoring"
    assert json.loads(objects["Dashboard"]["data"]["relayd.json"]) == json.loads(DASHBOARD.read_text())
    assert set(render()) == {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}


def alerts(**changes):
    return {"prometheusRule": {"enabled": True, "alerts": changes}}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"config": {"kafka": {"bootstrap_servers": ""}}}, "bootstrap_servers is required"),
        ({"config": {"postgres": {"dsn": ""}}}, "postgres.dsn is required"),
        ({"config": {"postgres": {"password": "hunter2"}}}, "secrets.RELAYD_POSTGRES__PASSWORD"),
        (
            {"config": {"postgres": {"dsn": "postgresql://app:hunter2@db/shop"}}},
            "secrets.RELAYD_POSTGRES__DSN",
        ),
        ({"config": {"postgres": {"dsn": "host=db password = hunter2"}}}, "secrets.RELAYD_POSTGRES__DSN"),
        ({"config": {"kafka": {"password": "hunter2"}}}, "secrets.RELAYD_KAFKA__PASSWORD"),
        ({"config": {"kafka": {"properties": {"ssl.key.pem": "hunter2"}}}}, "KAFKA__PROPERTIES__SSL_KEY_PEM"),
        ({"config": {"shutdown_timeout": "5m"}}, "shutdownTimeout"),
        ({"config": {"http": {"listen": ":8080"}}}, "http.port"),
        ({"env": [{"name": "RELAYD_SHUTDOWN_TIMEOUT", "value": "300"}]}, "is set by the chart"),
        ({"env": [{"name": "RELAYD_HTTP", "value": '{"listen": "127.0.0.1:1"}'}]}, "Remove RELAYD_HTTP from"),
        ({"secrets": {"relayd_http__listen": {"name": "a", "key": "b"}}}, "is set by the chart"),
        ({"configText": "delivery: exactly_once"}, "Keep one"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"secrets": {"RELAYD_KAFKA__PASSWORD": "hunter2"}}, "RELAYD_KAFKA__PASSWORD"),
        (alerts(RelaydLag={"threshold": 5}), "RelaydLagging"),
        (alerts(RelaydHalted={"threshold": 5}), "no threshold"),
    ],
)
def test_mistakes_are_refused_with_their_fix(values, advice):
    done = run_helm(["template"], merged(LEAST_VALUES, values))
    assert done.returncode
    assert advice in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_the_values_in_the_docs_work(tmp_path, monkeypatch):
    (text,) = re.findall(r"```yaml\n(image:.*?)```", (CHECKOUT / "docs/deployment.md").read_text(), re.DOTALL)
    values = yaml.safe_load(text)
    secrets = {}
    for reference in values["secrets"].values():
        secrets.setdefault(reference["name"], {})[reference["key"]] = "hunter2"
    environment = materialise(render(values, base={}), tmp_path, secrets)
    monkeypatch.setattr(os, "environ", environment)

    settings = load_settings(tmp_path / environment["RELAYD_CONFIG"])

    assert settings.postgres.password.get_secret_value() == "hunter2"
