"""A throwaway Apache Kafka cluster in KRaft mode on loopback ports, run from its Maven Central jars."""

import base64
import shutil
import signal
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka.admin import AdminClient, NewTopic

from dev.certificates import Certificates
from dev.processes import HOST, Server, Throwaway, free_port, wait_until
from dev.programs import java, maven_jars, run

VERSION = "4.4.0"
LOGGER = "org.slf4j:slf4j-simple:1.7.36"
USERNAME, PASSWORD = "relayd", "throwaway-kafka-password"

QUICK_START_FLAGS = ["-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
PRODUCTION_FLAGS = ["-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"]
LOG_FLAGS = [
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
]
STARTED = "Kafka Server started"


def jars():
    return maven_jars(f"kafka-{VERSION}", f"org.apache.kafka:kafka_2.13:{VERSION}", LOGGER)


class Broker:
    """One node, which is both broker and controller. `ports` has one entry for each listener."""

    def __init__(self, node_id, directory, listeners, flags):
        self.id = node_id
        self.ports = {name: free_port() for name in listeners}
        self.port = self.ports["PLAINTEXT"]
        self.data = directory / f"data-{node_id}"
        self.config = directory / f"broker-{node_id}.properties"
        self.log = directory / f"broker-{node_id}.log"
        self.java = [java(), *flags, *LOG_FLAGS, f"-Djava.io.tmpdir={directory}", "-cp", f"{jars()}/*"]
        self.server = None

    @property
    def running(self):
        return bool(self.server and self.server.running)

    def start(self):
        self.server = Server([*self.java, "kafka.Kafka", self.config], self.log)
        self.server.wait_until_ready(lambda: STARTED in self.server.output())

    def stop(self):
        self.server.stop(signal.SIGTERM)

    def kill(self):
        if self.server:
            self.server.stop()


class Kafka(Throwaway):
    """Use it in a `with` block, or call `start` and later `destroy`.

    Topics are created on first use, with three partitions, unless `properties` says otherwise.
    `quick_start=False` gives the JVM the flags of a production broker, for measurements.
    `secure=True` adds an ACL authorizer and the listeners SSL (which wants a client certificate),
    SASL_PLAINTEXT and SASL_SSL (PLAIN and SCRAM, as USERNAME). Clients of the plain listener are superusers.
    """

    def __init__(self, brokers=1, *, properties=None, quick_start=True, secure=False):
        flags = QUICK_START_FLAGS if quick_start else PRODUCTION_FLAGS
        listeners = ["CONTROLLER", "PLAINTEXT", *(["SSL", "SASL_PLAINTEXT", "SASL_SSL"] if secure else [])]
        self.directory = Path(tempfile.mkdtemp(prefix="relayd-kafka-"))
        self.brokers = [Broker(number, self.directory, listeners, flags) for number in range(brokers)]
        self.cluster_id = base64.b32encode(uuid.uuid4().bytes).decode()[:21] + "A"
        self.certificates = Certificates(self.directory / "tls", USERNAME) if secure else None
        self.properties = self._defaults() | (self._security() if secure else {}) | (properties or {})

    def _defaults(self):
        copies = min(len(self.brokers), 3)
        in_sync = min(copies, 2)
        return {
            "process.roles": "broker,controller",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(
                f"{broker.id}@{HOST}:{broker.ports['CONTROLLER']}" for broker in self.brokers
            ),
            "inter.broker.listener.name": "PLAINTEXT",
            "num.partitions": 3,
            "default.replication.factor": copies,
            "min.insync.replicas": in_sync,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": in_sync,
            "share.coordinator.state.topic.replication.factor": copies,
            "share.coordinator.state.topic.min.isr": in_sync,
            "group.initial.rebalance.delay.ms": 0,
            "log.retention.ms": -1,  # or records with old timestamps go at whatever moment the broker next looks
            "log.cleaner.dedupe.buffer.size": 8 * 2**20,
            # A killed broker cannot rejoin, nor lose its partitions, until its session has run out.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
        }

    def _security(self):
        keystore = self.directory / "tls" / "server.pem"
        keystore.write_text(
            self.certificates.server_key.read_text() + self.certificates.server_cert.read_text()
        )
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keystore,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.certificates.ca,
            "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        }
        plain = (
            f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}";'
        )
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        for listener in ["sasl_plaintext", "sasl_ssl"]:
            for mechanism, module in [("plain", plain), ("scram-sha-256", scram), ("scram-sha-512", scram)]:
                properties[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = module
        return properties

    @property
    def running(self):
        return all(broker.running for broker in self.brokers)

    @property
    def bootstrap_servers(self):
        return self.address("PLAINTEXT")

    def address(self, listener):
        return ",".join(f"{HOST}:{broker.ports[listener]}" for broker in self.brokers)

    def _start(self, broker):
        listeners = {name: f"{name}://{HOST}:{port}" for name, port in broker.ports.items()}
        protocols = [f"{name}:{'PLAINTEXT' if name == 'CONTROLLER' else name}" for name in listeners]
        properties = {
            "node.id": broker.id,
            "log.dirs": broker.data,
            "listeners": ",".join(listeners.values()),
            "listener.security.protocol.map": ",".join(protocols),
        } | self.properties
        broker.config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        if not broker.data.exists():
            options = ["--cluster-id", self.cluster_id, "--config", broker.config]
            if self.certificates:
                options += [
                    f"--add-scram=SCRAM-SHA-{bits}=[name={USERNAME},password={PASSWORD}]"
                    for bits in (256, 512)
                ]
            run([*broker.java, "kafka.tools.StorageTool", "format", *options])
        broker.start()

    def start(self):
        """Start every broker that is not running."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._start, [broker for broker in self.brokers if not broker.running]))
        return self

    def kill(self):
        for broker in self.brokers:
            broker.kill()

    def destroy(self):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def admin(self):
        """Keep the client in a variable while its futures are pending."""
        return AdminClient({"bootstrap.servers": self.bootstrap_servers, "log_level": 0})

    def topics(self):
        """The metadata of every topic, by name. Asking creates none."""
        return self.admin().list_topics(timeout=60).topics

    def create_topic(self, name, partitions=3, config=None):
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, config=config or {})])[name].result()

        def led():
            topic = admin.list_topics(timeout=60).topics.get(name)
            return topic and topic.partitions and all(each.leader >= 0 for each in topic.partitions.values())

        wait_until(led, f"leaders for {name}")
        return name
