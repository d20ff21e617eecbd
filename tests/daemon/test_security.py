"""Secured connections, under exactly the grants and ACLs that docs/security.md lists."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from dev.certificates import Certificates
from dev.kafka import Kafka
from dev.postgres import Postgres
from dev.processes import HOST, wait_until
from dev.programs import run
from tests.harness.database import Database
from tests.harness.relay import merged
from tests.harness.topics import read_topic

PAGE = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
PRIVATE = "private-"  # starts every password and payload here


def block(label):
    return re.search(rf"<!-- {label} -->\n```\w+\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(scope="session")
def closed_kafka(stack):
    properties = {"auto.create.topics.enable": "false", "allow.everyone.if.no.acl.found": "false"}
    return stack.server("closed-kafka", lambda: Kafka(secure=True, properties=properties))


@pytest.fixture(scope="session")
def closed_postgres(stack):
    hba = [
        f"host all postgres {HOST}/32 trust",
        f"hostssl all all {HOST}/32 scram-sha-256",
        "host all all all reject",
    ]
    return stack.server("closed-postgres", lambda: Postgres(tls=True, hba=hba))


class Site:
    """A database and a Kafka principal of the test's own, and a directory of secrets."""

    def __init__(self, database, kafka, directory, relayd):
        self.database, self.kafka, self.name = database, kafka, database.name
        self.secrets, self._relayd = directory, relayd
        database.create_outbox()
        database.sql("ALTER TABLE outbox ADD created_at timestamptz DEFAULT now()")
        self.grant("relay role")
        self.write_secret("POSTGRES__PASSWORD", f"{PRIVATE}postgres")
        kafka.create_topic(database.topic)

    def grant(self, label):
        script = re.sub(r"\b(relay|operator)\b", rf"\1_{self.name}", block(label))
        self.database.sql(script.replace("change-me", f"{PRIVATE}postgres"))

    def write_secret(self, name, value):
        (self.secrets / f"RELAYD_{name}").write_text(value + "\n")

    def allow(self, *labels):
        bindings = [
            AclBinding(
                ResourceType[kind.upper().replace("-", "_")],
                resource.replace("SLOT", self.name),
                ResourcePatternType[pattern.upper()],
                f"User:{self.name}",
                "*",
                AclOperation[re.sub("(?<=.)(?=[A-Z])", "_", operation).upper()],
                AclPermissionType.ALLOW,
            )
            for label in labels
            for pattern, kind, resource, rest in re.findall(
                r"-type (\w+) --(\S+) (\S+)(.*)", block(f"acls: {label}")
            )
            for operation in re.findall(r"--operation (\w+)", rest)
        ]
        admin = self.kafka.admin()
        for answer in admin.create_acls(bindings).values():
            answer.result()

    def set_kafka_password(self, password):
        admin, scram = self.kafka.admin(), ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        change = UserScramCredentialUpsertion(self.name, scram, password.encode())
        admin.alter_user_scram_credentials([change])[self.name].result()
        wait_until(
            lambda: not admin.describe_user_scram_credentials([self.name])[self.name].exception(),
            "the broker to know",
        )

    def issue_certificate(self, authority):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
        signer = ["-CA", authority.ca, "-CAkey", authority.ca.with_suffix(".key")]
        files = ["-out", self.secrets / "client.crt", "-keyout", self.secrets / "client.key"]
        run([*request.split(), "-subj", f"/CN={self.name}", *signer, *files])

    def scram(self):
        self.set_kafka_password(f"{PRIVATE}kafka")
        self.write_secret("KAFKA__PASSWORD", f"{PRIVATE}kafka")
        return self._kafka("SASL_SSL", {"sasl.mechanism": "SCRAM-SHA-512"}) | {"username": self.name}

    def certificate(self):
        self.issue_certificate(self.kafka.certificates)
        files = {"ssl.certificate.location": "client.crt", "ssl.key.location": "client.key"}
        return self._kafka("SSL", {name: str(self.secrets / file) for name, file in files.items()})

    def _kafka(self, protocol, properties):
        trust = {"security.protocol": protocol, "ssl.ca.location": str(self.kafka.certificates.ca)}
        return {"bootstrap_servers": self.kafka.address(protocol), "properties": trust | properties}

    def dsn(self, role="relay", ca=None):
        postgres = self.database.postgres
        trust = f"sslmode=verify-full&sslrootcert={ca or postgres.certificates.ca}"
        return f"{postgres.dsn(self.name, f'{role}_{self.name}')}?{trust}"

    def relay(self, kafka, config=None, role="relay"):
        base = {
            "postgres": {"dsn": self.dsn(role), "publication": "relayd"},
            "kafka": kafka,
            "log": {"level": "debug"},
        }
        env = {"RELAYD_SECRETS_DIR": str(self.secrets)}
        return self._relayd(self.database, merged(base, config or {}), kafka=self.kafka, env=env)

    def delivered(self, count):
        return [record.id for record in read_topic(self.kafka, self.database.topic, count)]


@pytest.fixture
def site(closed_postgres, closed_kafka, name, tmp_path, relayd):
    database = Database(closed_postgres, name).create()
    (tmp_path / "secrets").mkdir()
    yield Site(database, closed_kafka, tmp_path / "secrets", relayd)
    database.drop()


def errors(done):
    return [finding for finding in json.loads(done.stdout)["findings"] if finding["level"] == "error"]


@pytest.mark.parametrize("login", [Site.scram, Site.certificate])
def test_the_documented_rights_are_enough_from_check_to_teardown(site, login, delivery):
    site.allow("events", "checkpoint", *[delivery] * (delivery == "exactly_once"))
    relay = site.relay(login(site), {"outboxes": {"default": {"retention": "1s"}}})
    outputs = [relay.cli("check", "--json")]
    events = []
    for _ in range(2):  # the second start reads the cursor back
        relay.start()
        events.append(site.database.emit(payload=f"{PRIVATE}payload"))
        relay.wait_for(lambda: relay.metric("relayd_rows_pruned_total"), "the row was pruned")
        assert relay.metric("relayd_errors_total") == 0
        served = relay.get("/metrics")[1]
        relay.stop()
    outputs.append(relay.cli("teardown", "--yes", "--json"))

    assert site.delivered(2) == events
    assert site.database.slot_state() is None
    assert site.database.value("SELECT count(*) FROM pg_publication") == 1
    assert "authoriz" not in relay.log.lower()
    assert PRIVATE not in relay.log + served + "".join(done.stdout + done.stderr for done in outputs)


def test_the_optional_acls_allow_creating_topics_and_reading_them_back(site):
    site.allow("events", "checkpoint", "optional")
    kafka = site.scram() | {"create_topics": {"partitions": 2, "replication": 1}}
    relay = site.relay(kafka, {"outboxes": {"default": {"order_by": "seq"}}}).start()
    event = site.database.emit(payload=f"{PRIVATE}payload", aggregatetype=f"{site.name}.new")
    site.database.wait_confirmed()
    outputs = [relay.cli("verify", "--json"), relay.cli("replay", event, "--yes", "--json")]
    assert [record.id for record in read_topic(site.kafka, f"{site.database.topic}.new", 2)] == [event, event]
    assert PRIVATE not in "".join(done.stdout + done.stderr for done in outputs)


def test_missing_acls_are_named(site):
    routes = [{"topic": site.database.topic}]
    relay = site.relay(
        site.scram(), {"delivery": "exactly_once", "outboxes": {"default": {"routes": routes}}}
    )
    found = errors(relay.cli("check", "--json", expect=1))
    fixes = {error["check"]: error["fix"] or error["message"] for error in found}
    assert (
        f"--topic {site.database.topic} --operation Write --operation DescribeConfigs"
        in fixes["not_authorized"]
    )
    assert f"--topic relayd.cursor.{site.name}. " in fixes["cursor_topic"]
    assert f"--transactional-id relayd.{site.name}. " in fixes["transactions"]


def test_a_relay_that_may_not_keep_a_checkpoint_fails_before_it_makes_a_slot_or_stands_by(site):
    site.allow("events")
    relay = site.relay(site.scram())
    (acl,) = (
        block("acls: checkpoint").replace("SLOT", site.name).replace(" --operation Delete", "").splitlines()
    )
    assert acl in relay.refuse_to_start()
    assert site.database.slot_state() is None

    unrestricted = {"bootstrap_servers": site.kafka.bootstrap_servers}
    active = site.relay(unrestricted).start()
    assert acl in relay.refuse_to_start()
    assert "standing by" not in relay.log
    assert active.metric("relayd_errors_total") == 0


def test_an_operator_can_handle_dead_letters_and_nothing_else(site):
    site.allow("events", "checkpoint")
    kafka = site.scram()
    relay = site.relay(kafka).start()
    site.grant("operator role")
    operator = site.relay(kafka, role="operator")
    mended, dropped = (site.database.emit(key, f"{PRIVATE}payload", aggregatetype="no good") for key in "ab")
    relay.wait_for(lambda: relay.metric("relayd_dead_letters") == 2, "both were stored")

    assert f"{PRIVATE}payload" in operator.cli("dead-letters", "show", mended).stdout
    outputs = [
        operator.cli("status", "--json"),
        operator.cli("dead-letters", "list", "--json"),
        operator.cli("dead-letters", "retry", mended, "--set", f"aggregatetype={site.name}", "--json"),
        operator.cli("dead-letters", "discard", dropped, "--json"),
    ]

    assert site.delivered(1) == [mended]
    assert site.database.sql("SELECT DISTINCT requested_by FROM relayd.dead_letter_actions") == [
        (f"operator_{site.name}",)
    ]
    assert PRIVATE not in relay.log + relay.get("/metrics")[1] + "".join(d.stdout + d.stderr for d in outputs)
    with psycopg.connect(site.dsn("operator"), password=f"{PRIVATE}postgres", autocommit=True) as conn:
        for statement in [
            "DELETE FROM relayd.dead_letter_actions",
            "INSERT INTO relayd.dead_letter_actions (requested_by) VALUES ('another')",
            "UPDATE relayd.slots SET gap = NULL",
            "SELECT FROM outbox",
        ]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                conn.execute(statement)
    relay.stop()
    operator.cli("teardown", "--force", "--yes", expect=1)
    assert site.database.slot_state()


def test_wrong_passwords_and_certificates_are_called_that(site, tmp_path):
    stranger = Certificates(tmp_path / "stranger")
    scram, certificate = site.scram(), site.certificate()
    site.issue_certificate(stranger)
    (site.secrets / "RELAYD_POSTGRES__PASSWORD").unlink()
    (site.secrets / "RELAYD_KAFKA__PASSWORD").unlink()
    right, wrong = {"password": f"{PRIVATE}postgres"}, {"password": f"{PRIVATE}mistyped"}
    another_name = site.dsn().replace(HOST, "other.invalid") + f"&hostaddr={HOST}"
    cases = [
        (wrong, "password authentication failed", scram | wrong, "refused relayd's credentials"),
        (
            right | {"dsn": site.dsn(ca=stranger.ca)},
            "certificate verify failed",
            merged(scram | wrong, {"properties": {"ssl.ca.location": str(stranger.ca)}}),
            "failed over a certificate",
        ),
        (right | {"dsn": another_name}, "does not match host name", certificate, "failed over a certificate"),
    ]
    for postgres, of_postgres, kafka, of_kafka in cases:
        relay = site.relay(kafka, {"postgres": postgres})
        done = relay.cli("check", "--json", expect=1)
        found = {error["check"]: error["message"] for error in errors(done)}
        assert of_postgres in found["postgres_refused"]
        assert of_kafka in found["kafka_refused"]
        assert of_kafka in relay.refuse_to_start()
        assert PRIVATE not in done.stdout + done.stderr + relay.log


def test_rotated_passwords_are_picked_up(site):
    site.allow("events", "checkpoint")
    relay = site.relay(site.scram()).start()
    site.database.sql(f"ALTER ROLE relay_{site.name} PASSWORD '{PRIVATE}new'")
    site.set_kafka_password(f"{PRIVATE}new")
    site.database.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [f"relay_{site.name}"]
    )
    assert relay.wait_halted() == ["postgres_refused"]
    event = site.database.emit()

    site.write_secret("KAFKA__PASSWORD", f"{PRIVATE}new")
    site.write_secret("POSTGRES__PASSWORD", f"{PRIVATE}new")

    assert site.delivered(1) == [event]
    relay.wait_ready()
    assert PRIVATE not in relay.log


def test_a_password_rotated_while_streaming_reaches_the_dead_letter_store(site):
    site.allow("events", "checkpoint")
    relay = site.relay(site.scram()).start()
    stream = site.database.slot_state().active_pid
    site.database.sql(f"ALTER ROLE relay_{site.name} PASSWORD '{PRIVATE}new'")
    site.write_secret("POSTGRES__PASSWORD", f"{PRIVATE}new")

    site.database.emit(aggregatetype="no good")

    relay.wait_for(lambda: relay.metric("relayd_dead_letters"), "the event was stored")
    assert site.database.slot_state().active_pid == stream
    assert relay.metric("relayd_errors_total") == 0


def test_a_replaced_certificate_is_picked_up(site, tmp_path):
    site.allow("events", "checkpoint")
    relay = site.relay(site.certificate()).start()
    site.issue_certificate(Certificates(tmp_path / "stranger"))
    site.database.sql("SELECT pg_terminate_backend(%s)", [site.database.slot_state().active_pid])
    event = site.database.emit()
    relay.wait_log("certificate")

    site.issue_certificate(site.kafka.certificates)

    assert site.delivered(1) == [event]


def test_slow_large_and_many_requests_stall_nothing(outbox, relayd, read):
    relay = relayd(outbox).start()
    with ExitStack() as clients, ThreadPoolExecutor(16) as pool:
        for _ in range(150):
            slow = clients.enter_context(socket.create_connection((HOST, relay.port)))
            slow.sendall(b"GET /metrics HTTP/1.1\r\nX-Slow: ")
        scrapes = [pool.submit(relay.get, "/metrics") for _ in range(100)]
        outbox.emit_many(1000)
        outbox.wait_confirmed()
        assert {scrape.result()[0] for scrape in scrapes} == {200}
        assert [relay.get(path)[0] for path in ("/healthz", "/readyz")] == [200, 200]
        assert len(list(Path(f"/proc/{relay.process.pid}/fd").iterdir())) < 150

        large = clients.enter_context(socket.create_connection((HOST, relay.port)))
        large.sendall(b"GET /metrics HTTP/1.1\r\nX: ".ljust(32 << 10, b"x"))
        assert large.recv(100).startswith(b"HTTP/1.0 431")
    assert len(read(outbox.topic)) == 1000
    assert relay.metric("relayd_errors_total") == 0
