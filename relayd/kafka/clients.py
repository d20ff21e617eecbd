"""What every Kafka client shares: its settings, its logs, and what its errors mean."""

import re
from typing import Any

import structlog
from confluent_kafka import KafkaError

from relayd.errors import Fault, NeedsOperator, Reason, Transient
from relayd.settings.model import KafkaSettings

log = structlog.get_logger()

_NOT_AUTHORIZED = KafkaError.CLUSTER_AUTHORIZATION_FAILED, KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED


class Diagnostics:
    """Collects one client's logs and errors. A failed call only times out, so the last error explains it."""

    def __init__(self) -> None:
        self.last_error: KafkaError | None = None
        self.refusal: NeedsOperator | None = None
        self.all_down = False  # at some point, every known broker had failed

    def log(self, level: int, _format: str, facility: str, _client: str, message: str) -> None:
        # CONFWARN comes from sharing properties among all clients. FAIL is also reported as an error.
        if facility not in ("CONFWARN", "FAIL"):
            log.log(level, "librdkafka", facility=facility, detail=message)

    def on_error(self, error: KafkaError) -> None:
        self.all_down |= error.code() == KafkaError._ALL_BROKERS_DOWN
        if error.code() == KafkaError._ALL_BROKERS_DOWN and self.last_error:
            return
        # Each reconnection attempt reports the same thing with another duration.
        if not self.last_error or _gist(self.last_error) != _gist(error):
            log.warning("kafka client error", detail=error.str())
        self.last_error = error
        if isinstance(fault := classify(error), NeedsOperator):
            self.refusal = fault

    def explanation(self) -> str:
        return f" The last error was: {self.last_error.str()}" if self.last_error else ""


def _gist(error: KafkaError) -> str:
    return re.sub(r"^\S+: | \(after .*", "", error.str())


def client_settings(settings: KafkaSettings, diagnostics: Diagnostics) -> dict[str, Any]:
    config: dict[str, Any] = {
        "client.id": "relayd",
        "socket.keepalive.enable": True,
        "socket.nagle.disable": True,
        "reconnect.backoff.max.ms": 1000,
        "enable.metrics.push": False,
    }
    config |= {name: value.get_secret_value() for name, value in settings.properties.items()}
    for name, secret in (("sasl.username", settings.username), ("sasl.password", settings.password)):
        if secret is not None:
            config[name] = secret.get_secret_value()
    return config | {
        "bootstrap.servers": settings.bootstrap_servers,
        "logger": diagnostics,
        "error_cb": diagnostics.on_error,
    }


def consumer_settings(settings: KafkaSettings, diagnostics: Diagnostics, group: str) -> dict[str, Any]:
    """For a consumer that is assigned its partitions, is told where they end, and commits nothing."""
    return client_settings(settings, diagnostics) | {
        "group.id": group,  # the client insists on one, but never joins it
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "enable.sparse.connections": False,
        "fetch.wait.max.ms": 10,
    }


def classify(error: KafkaError) -> Fault:
    """Credentials, certificates and cluster-wide ACLs need an operator. A new producer fixes the rest."""
    code, text = error.code(), error.str()
    unauthenticated = code in (KafkaError._AUTHENTICATION, KafkaError.SASL_AUTHENTICATION_FAILED)
    if unauthenticated and "Disconnected" not in text:
        return NeedsOperator(
            Reason.KAFKA_REFUSED,
            f"Kafka refused relayd's credentials: {text}. Check kafka.username, kafka.password and sasl.mechanism.",
        )
    if code in (KafkaError._SSL, KafkaError._TRANSPORT) and "certificate" in text:
        return NeedsOperator(
            Reason.KAFKA_REFUSED,
            f"TLS to Kafka failed over a certificate: {text}. Check ssl.ca.location, ssl.certificate.location "
            "and ssl.key.location in kafka.properties, and the broker's host name.",
        )
    if code in _NOT_AUTHORIZED:
        return NeedsOperator(
            Reason.KAFKA_REFUSED,
            f"Kafka does not authorise relayd: {text}. Exactly-once needs Write on transactional ids that start "
            "with `relayd.`. Run `relayd check` to see the fix.",
        )
    if code == KafkaError._INVALID_ARG:
        fix = " Check that the file exists, is readable and is of the right kind, and any password for it."
        return NeedsOperator(
            Reason.KAFKA_SETTINGS,
            f"The Kafka client cannot use kafka.properties: {text}.{fix * ('location failed' in text)}",
        )
    return Transient(Reason.KAFKA_FENCED if code == KafkaError._FENCED else Reason.KAFKA, f"Kafka: {text}")
