"""relayd and Debezium, each started on a job in the same way."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from dev import debezium
from dev.bench.backlog import PUBLICATION
from dev.bench.figures import BenchError
from dev.processes import HOST, Server, free_port

RELAYD_PROGRAM = Path(sys.executable).with_name("relayd")

TUNED_FLAGS = [
    "-Xms1g",
    "-Xmx1g",
    "-XX:+UseParallelGC",
    "-XX:+IgnoreUnrecognizedVMOptions",  # the next needs Java 25
    "-XX:+UseCompactObjectHeaders",
]
TUNED_CONNECTOR = {
    "max.batch.size": "2048",
    "max.queue.size": "32768",
    "extended.headers.enabled": "false",
    "statistics.metrics.enabled": "false",
    "tombstones.on.delete": "false",
    "producer.override.enable.idempotence": "true",
    "producer.override.max.in.flight.requests.per.connection": "5",
    "producer.override.batch.size": "524288",
    "producer.override.buffer.memory": "67108864",
}
# Debezium has no one setting for both, so it gets the better one for each row.
FOR_THROUGHPUT = {"poll.interval.ms": "5", "producer.override.linger.ms": "25"}
FOR_LATENCY = {
    "poll.interval.ms": "1",
    "producer.override.linger.ms": "0",
    "producer.override.batch.size": "16384",
}


@dataclass
class Job:
    """What a row asks of every contender. In the three mappings, TOPIC stands for the run's topic prefix."""

    topics: list[str] = field(default_factory=lambda: ["Order"])
    partitions: int = 6
    outbox: dict = field(default_factory=dict)  # relayd's settings for the outbox
    settings: dict = field(default_factory=dict)  # relayd's other settings
    connector: dict = field(default_factory=dict)  # Debezium's
    imported: bool = False  # relayd's outbox is what import-debezium makes of the connector
    same_values: bool = True
    tls: bool = False
    proxy: object = None
    live: bool = False

    def bootstrap_servers(self, lab):
        return lab.kafka.address("SSL") if self.tls else (self.proxy or lab.kafka).bootstrap_servers


@dataclass
class Running:
    pid: int
    launched: float
    check: Callable  # raises if the relay has failed
    command: Callable = None  # runs another relayd command with the same config


def _for_run(mapping, slot):
    return json.loads(json.dumps(mapping).replace("TOPIC", slot))


def connector_config(lab, job, backlog, slot):
    config = debezium.outbox_connector(lab.postgres, backlog.database, slot) | {
        "publication.name": PUBLICATION,
        "publication.autocreate.mode": "disabled",
        "database.sslmode": "require" if job.tls else "disable",
        "key.converter": debezium.STRING,
        "value.converter": debezium.STRING,
        "header.converter": "org.apache.kafka.connect.storage.SimpleHeaderConverter",
        "transforms.outbox.route.topic.replacement": "TOPIC.${routedByValue}",
        "transforms.outbox.table.fields.additional.placement": "type:header",
    }
    return _for_run(config | job.connector, slot)


class Relayd:
    """A new process for every run, with default settings apart from addresses and the mapping."""

    def __init__(self, lab):
        self.lab = lab
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RELAYD_")}

    def _command(self, *arguments):
        done = subprocess.run([RELAYD_PROGRAM, *arguments], env=self.env, capture_output=True, text=True)
        if done.returncode:
            raise BenchError(f"relayd {arguments[0]} exited with {done.returncode}:\n{done.stderr}")
        return done.stdout

    def _outbox(self, job, backlog, slot):
        if not job.imported:
            return _for_run({"routes": [{"topic": "TOPIC.{aggregatetype}"}]} | job.outbox, slot)
        connector = self.lab.directory / f"{slot}.json"
        connector.write_text(json.dumps(connector_config(self.lab, job, backlog, slot)))
        (outbox,) = yaml.safe_load(self._command("import-debezium", connector))["outboxes"].values()
        return outbox

    def _config(self, job, backlog, slot):
        config = {
            "postgres": {
                "dsn": self.lab.dsn(backlog.database, "require" if job.tls else "disable"),
                "slot": slot,
                "publication": PUBLICATION,
            },
            "kafka": {"bootstrap_servers": job.bootstrap_servers(self.lab)},
            "http": {"listen": f"{HOST}:{free_port()}"},
            "outboxes": {"default": self._outbox(job, backlog, slot) | {"existing_rows": "skip"}},
        }
        if job.tls:
            certificates = self.lab.kafka.certificates
            config["kafka"]["properties"] = {
                "security.protocol": "SSL",
                "ssl.ca.location": str(certificates.ca),
                "ssl.certificate.location": str(certificates.client_cert),
                "ssl.key.location": str(certificates.client_key),
            }
        return config | job.settings

    @contextmanager
    def running(self, job, backlog, slot):
        path = self.lab.directory / f"{slot}.yaml"
        known = path.exists()
        path.write_text(yaml.safe_dump(self._config(job, backlog, slot)))

        def command(*arguments):
            return self._command(*arguments, "-c", path)

        def check():
            if not server.running:
                raise BenchError("relayd stopped.")

        if not known:
            command("setup", "--adopt")
        launched = time.perf_counter()
        server = Server([RELAYD_PROGRAM, "run", "-c", path], path.with_suffix(".log"), env=self.env)
        try:
            yield Running(server.pid, launched, check, command)
        except (BenchError, TimeoutError) as error:
            error.add_note(f"The end of relayd's log:\n{server.output()[-2000:]}")
            raise
        finally:
            server.stop()


def reader_command(module, lab, backlog, slot, **arguments):
    """Runs one of the benchmark's own readers of a slot."""
    dsn = f"{lab.dsn(backlog.database)}&replication=database"
    arguments |= {"dsn": dsn, "slot": slot, "publication": PUBLICATION}
    return [sys.executable, "-m", f"dev.bench.{module}", json.dumps(arguments)]


class BareLoop:
    def __init__(self, lab):
        self.lab = lab

    @contextmanager
    def running(self, job, backlog, slot):
        target = {"bootstrap_servers": job.bootstrap_servers(self.lab), "topic": f"{slot}.{job.topics[0]}"}
        command = reader_command("bare", self.lab, backlog, slot, **target)
        server = Server(command, self.lab.directory / f"{slot}.log")
        try:
            yield
        finally:
            server.stop()


class Debezium:
    """One worker for all runs, so that its JIT stays warm. It is frozen whenever it is not its turn."""

    def __init__(self, lab, tuned):
        self.lab, self.tuned = lab, tuned
        self.worker = None

    def new_worker(self):
        return debezium.Connect(self.lab.kafka, flags=TUNED_FLAGS if self.tuned else debezium.STOCK_FLAGS)

    def _config(self, job, backlog, slot):
        config = {"producer.override.bootstrap.servers": job.bootstrap_servers(self.lab)}
        if self.tuned:
            config |= TUNED_CONNECTOR | (FOR_LATENCY if job.live else FOR_THROUGHPUT)
        if job.tls:
            certificates = self.lab.kafka.certificates
            keystore = self.lab.directory / "client.pem"
            keystore.write_text(certificates.client_key.read_text() + certificates.client_cert.read_text())
            config |= {
                "producer.override.security.protocol": "SSL",
                "producer.override.ssl.truststore.type": "PEM",
                "producer.override.ssl.truststore.location": str(certificates.ca),
                "producer.override.ssl.keystore.type": "PEM",
                "producer.override.ssl.keystore.location": str(keystore),
            }
        return config | connector_config(self.lab, job, backlog, slot)

    @contextmanager
    def running_on(self, worker, job, backlog, slot, launched):
        worker.add(slot, self._config(job, backlog, slot))
        try:
            yield Running(worker.server.pid, launched, lambda: worker.tasks(slot))
        finally:
            worker.remove(slot)

    @contextmanager
    def running(self, job, backlog, slot):
        self.worker = self.worker or self.lab.enter_context(self.new_worker())
        self.worker.server.send(signal.SIGCONT)
        try:
            with self.running_on(self.worker, job, backlog, slot, time.perf_counter()) as running:
                yield running
        finally:
            self.worker.server.send(signal.SIGSTOP)
