"""The Compose file as Compose reads it, and its services run without containers, under a real Prometheus."""

import json
import os
import re
from string import Template

import pytest
import urllib3
import yaml

from dev.deploy_tools import prometheus_program
from dev.postgres import Postgres
from dev.processes import HOST, Server, free_port, wait_until
from relayd.settings.model import Settings
from tests.deploy.files import (
    CHECKOUT,
    DASHBOARD,
    RULES,
    alert_rules,
    compose_services,
    mounted,
    promtool,
)
from tests.harness.database import Database
from tests.harness.relay import addresses, merged


def prometheus_config():
    return yaml.safe_load(
        mounted(compose_services()["prometheus"], "/etc/prometheus/prometheus.yml").read_text()
    )


def test_ports_are_on_localhost_and_mounted_files_exist():
    services = compose_services().values()
    assert {port["host_ip"] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    binds = [v["source"] for service in services for v in service.get("volumes", []) if v["type"] == "bind"]
    assert binds
    assert [source for source in binds if not os.path.isfile(source)] == []


def test_no_variable_overrides_the_config_file():
    for service in ("setup", "relayd"):
        variables = compose_services()[service]["environment"]
        assert [name for name in variables if name.startswith("RELAYD_")] == ["RELAYD_CONFIG"]
        assert variables["PGPASSWORD"] == compose_services()["postgres"]["environment"]["POSTGRES_PASSWORD"]


def test_relays_have_time_to_stop():
    relays = compose_services()["relayd"]
    assert relays["build"]["context"] == str(CHECKOUT)
    assert (
        int(relays["stop_grace_period"].removesuffix("s")) > Settings.model_fields["shutdown_timeout"].default
    )


def test_prometheus_and_grafana_get_the_files_of_the_chart(tmp_path):
    services, config = compose_services(), prometheus_config()
    assert [mounted(services["prometheus"], f"/etc/prometheus/{name}") for name in config["rule_files"]] == [
        RULES
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config | {"rule_files": [str(RULES)]}))
    assert "10 rules found" in promtool("check", "config", tmp_path / "prometheus.yaml")

    grafana = services["grafana"]
    providers = yaml.safe_load(
        mounted(grafana, "/etc/grafana/provisioning/dashboards/relayd.yaml").read_text()
    )
    assert mounted(grafana, providers["providers"][0]["options"]["path"] + "/relayd.json") == DASHBOARD


class Prometheus:
    """Compose's configuration, made quick, with addresses in place of Docker's DNS."""

    def __init__(self, directory, relays):
        config = prometheus_config()
        (job,) = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [f"{HOST}:{relay.port}" for relay in relays]}]
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        (directory / "prometheus.yaml").write_text(yaml.safe_dump(config | {"rule_files": [str(RULES)]}))
        self.job, self.address = job["job_name"], f"{HOST}:{free_port()}"
        command = [
            prometheus_program("prometheus"),
            f"--config.file={directory}/prometheus.yaml",
            f"--storage.tsdb.path={directory}/tsdb",
            f"--web.listen-address={self.address}",
        ]
        self.server = Server(command, directory / "prometheus.log")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.stop()

    def get(self, path, **fields):
        self.server.wait_until_ready(lambda: "Server is ready" in self.server.output())
        response = urllib3.request("GET", f"http://{self.address}/api/v1/{path}", fields=fields, timeout=60)
        assert response.status == 200, f"{fields}: {response.data}"
        return response.json()["data"]

    def values(self, query):
        """The query's numbers, with the dashboard's variables as Grafana first sets them."""
        query = Template(query).substitute(job=self.job, namespace=".*", __rate_interval="1m")
        samples = (sample["value"][1] for sample in self.get("query", query=query)["result"])
        return [float(value) for value in samples if value != "NaN"]

    def alerts(self):
        """Pending or firing: the rules' own tests cover how long each waits."""
        return {alert["labels"]["alertname"] for alert in self.get("alerts")["alerts"]}


@pytest.fixture
def playground(own, name, kafka, relayd, tmp_path):
    """The database, the two relays and Prometheus, started in Compose's order with Compose's commands."""
    services = compose_services()
    settings = dict(word.split("=") for word in services["postgres"]["command"] if "=" in word)
    database = Database(own(Postgres(settings=settings)), name).create()
    config = yaml.safe_load(
        mounted(services["relayd"], services["relayd"]["environment"]["RELAYD_CONFIG"]).read_text()
    )
    for route in config["outboxes"]["shop"]["routes"]:
        if "topic" in route:
            route["topic"] = f"{name}.{route['topic']}"  # the broker is shared
    config = merged(config, addresses(database, kafka))
    relays = [relayd(database, config) for _ in range(services["relayd"]["deploy"]["replicas"])]
    prometheus = own(Prometheus(tmp_path, relays))

    relays[0].cli(*services["setup"]["command"])
    for relay in relays:
        relay.spawn()
    program, *arguments = services["traffic"]["entrypoint"]
    script = mounted(services["traffic"], "/traffic.sql")
    arguments = [argument.replace("/traffic.sql", str(script)) for argument in arguments]
    traffic = Server([database.postgres.bin / program, *arguments, database.dsn], tmp_path / "traffic.log")
    try:
        yield database, [relay.wait_ready() for relay in relays], prometheus
    finally:
        traffic.stop()


def test_the_playground_fills_the_dashboard_and_trips_the_alerts(playground, read):
    database, relays, prometheus = playground
    dashboard = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    stats = {
        panel["title"]: panel["targets"][0]["expr"]
        for panel in dashboard["panels"]
        if panel["type"] == "stat"
    }

    assert read(f"{database.name}.orders", 1)[0].key.startswith(b"order-")
    assert read(f"{database.name}.customers", 1)[0].key.startswith(b"customer-")
    for query in queries:
        wait_until(lambda query=query: prometheus.values(query), f"data for {query}")
    for relay in relays:
        assert promtool("check", "metrics", input=relay.get("/metrics")[1]) == ""
    for rule in alert_rules().values():
        for metric in re.findall(r"relayd_\w+", rule["expr"]):
            wait_until(lambda metric=metric: prometheus.values(metric), f"{metric}, for {rule['alert']}")
    assert prometheus.get("label/job/values", **{"match[]": "relayd_build_info"}) == [prometheus.job]
    wait_until(lambda: prometheus.values(stats["Standbys"]) == [1], "one standby")
    assert prometheus.values(stats["Streaming"]) == [1]
    wait_until(lambda: not prometheus.alerts(), "no alerts")

    database.emit(aggregatetype="Unknown")
    wait_until(
        lambda: prometheus.values("sum(relayd_dead_letters)") == [2], "both relays to report the letter"
    )
    assert prometheus.values(stats["Dead letters"]) == [1]
    wait_until(lambda: prometheus.alerts() == {"RelaydDeadLetters"}, "the dead-letter alert")

    database.sql(f"DROP PUBLICATION {database.slot}")
    wait_until(lambda: prometheus.alerts() >= {"RelaydHalted", "RelaydNoActiveRelay"}, "the alerts of a halt")
    wait_until(lambda: prometheus.values(stats["Standbys"]) == [0], "no standby")
    assert prometheus.values(stats["Halted"]) == [1]

    for relay in relays:
        relay.stop()
    wait_until(lambda: "RelaydMetricsAbsent" in prometheus.alerts(), "the alert of absence")
    assert {rule["health"] for rule in prometheus.get("rules")["groups"][0]["rules"]} == {"ok"}
