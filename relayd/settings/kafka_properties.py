"""Which librdkafka properties a user may set."""

import re

from relayd.text import nearest

_LOSS = "events could be lost or reordered"
_BOUNDED = "relayd bounds its own queue"
_OWN = "relayd needs to control it"

# Property: the values that agree with relayd's own, and why no other is allowed.
_FIXED: dict[str, tuple[tuple[str, ...], str]] = {
    "acks": (("all", "-1"), "an acknowledged event could be lost"),
    "enable.idempotence": (("true",), _LOSS),
    "enable.gapless.guarantee": ((), _LOSS),
    "message.timeout.ms": ((), "a timed-out event would be overtaken; see kafka.stall_timeout"),
    "retries": ((), "an event that ran out of retries would be overtaken"),
    "queuing.strategy": (("fifo",), _LOSS),
    "transactional.id": ((), "relayd chooses it; set delivery: exactly_once"),
    "partitioner": ((), "keys could move between partitions; set kafka.partitioner"),
    "delivery.report.only.error": (("false",), "relayd confirms only what Kafka has acknowledged"),
    "bootstrap.servers": ((), "set kafka.bootstrap_servers instead"),
    "allow.auto.create.topics": ((), "relayd decides when a topic is made; see kafka.create_topics"),
    "isolation.level": (("read_committed",), "relayd would read aborted records as delivered"),
    "api.version.request": (("true",), "headers and idempotence would be unavailable"),
    "queue.buffering.max.messages": ((), _BOUNDED),
    "queue.buffering.max.kbytes": ((), _BOUNDED),
    "default.topic.config": ((), "set its properties directly"),
    **dict.fromkeys(
        ("group.id", "enable.auto.commit", "auto.offset.reset", "enable.partition.eof"),
        ((), "it is for consumers, and relayd controls its own"),
    ),
    **dict.fromkeys(
        ("logger", "on.delivery", "on_delivery", "opaque", "log.queue", "enabled_events", "interceptors"),
        ((), _OWN),
    ),
}
_ALIASES = {
    "request.required.acks": "acks",
    "delivery.timeout.ms": "message.timeout.ms",
    "message.send.max.retries": "retries",
    "metadata.broker.list": "bootstrap.servers",
}
_JAVA = {
    "sasl.jaas.config": "set sasl.mechanism here, and kafka.username and kafka.password",
    "ssl.truststore.location": "use ssl.ca.location, with a PEM file",
    "ssl.truststore.password": "use ssl.ca.location, with a PEM file, which has no password",
    "ssl.truststore.type": "use ssl.ca.location, with a PEM file",
    "ssl.truststore.certificates": "use ssl.ca.pem",
    "ssl.keystore.type": "ssl.keystore.location takes a PKCS#12 file",
    "max.request.size": "use message.max.bytes",
    "buffer.memory": _BOUNDED,
    "send.buffer.bytes": "use socket.send.buffer.bytes",
    "receive.buffer.bytes": "use socket.receive.buffer.bytes",
    "partitioner.class": "set kafka.partitioner",
    "max.block.ms": "relayd waits for Kafka as long as it takes",
    "key.serializer": "relayd sends the column's bytes",
    "value.serializer": "relayd sends the column's bytes",
}
# Only for suggestions: librdkafka itself says which names exist.
_COMMON = """
    batch.num.messages batch.size client.id client.rack compression.level compression.type debug
    enable.ssl.certificate.verification linger.ms max.in.flight.requests.per.connection message.max.bytes
    metadata.max.age.ms reconnect.backoff.max.ms reconnect.backoff.ms request.timeout.ms retry.backoff.ms
    sasl.kerberos.keytab sasl.kerberos.principal sasl.kerberos.service.name sasl.mechanism
    sasl.oauthbearer.client.id sasl.oauthbearer.client.secret sasl.oauthbearer.method sasl.oauthbearer.scope
    sasl.oauthbearer.token.endpoint.url sasl.password sasl.username security.protocol
    socket.keepalive.enable socket.timeout.ms ssl.ca.location ssl.ca.pem ssl.certificate.location
    ssl.certificate.pem ssl.endpoint.identification.algorithm ssl.key.location ssl.key.password ssl.key.pem
    ssl.keystore.location ssl.keystore.password transaction.timeout.ms
"""
_LAST = "relayd.probe"


def is_fixed(name: str) -> bool:
    return _canonical(name) in _FIXED


def _canonical(name: str) -> str:
    # librdkafka also takes a topic-level property with "topic." in front.
    name = name.removeprefix("topic.")
    return _ALIASES.get(name, name)


def property_fault(name: str, value: str) -> str | None:
    """Why this property cannot be used, or None if it can."""
    canonical = _canonical(name)
    if canonical in _FIXED:
        allowed, reason = _FIXED[canonical]
        if value.lower() in allowed:
            return None
        return f"cannot be {'anything but ' + allowed[0] if allowed else 'set'}: {reason}"
    if name.startswith(("test.mock.", "ut_")):
        return "cannot be set: events would go to a mock broker and be lost"
    if name.endswith("_cb"):
        return f"cannot be set: {_OWN}"
    limits_in_flight = name in ("max.in.flight", "max.in.flight.requests.per.connection")
    if limits_in_flight and value.isdecimal() and int(value) > 5:
        return "cannot be above 5, the most with which Kafka keeps records in order"
    if name in _JAVA:
        return f"belongs to the Java client, and relayd uses librdkafka: {_JAVA[name]}"
    return _librdkafka_fault(name, value)


def _librdkafka_fault(name: str, value: str) -> str | None:
    from confluent_kafka import KafkaException, Producer

    if "\0" in name + value:
        return "holds a NUL character"
    # librdkafka validates properties in order. The unknown last one stops it from creating a real client.
    try:
        Producer({name: value, _LAST: ""})
    except KafkaException as error:
        complaint = str(error.args[0].str())
        if f'"{_LAST}"' in complaint and name != _LAST:
            return None
        if complaint.startswith("No such configuration property"):
            close = nearest(name, [*_COMMON.split(), *_FIXED, *_ALIASES])
            return "is not a librdkafka property" + (f"; did you mean {close!r}?" if close else "")
        bounds = re.search(r"outside allowed range \S+|not supported in this build.*", complaint)
        return "has a value that librdkafka refuses" + (f": {bounds[0]}" if bounds else "")
    return None
