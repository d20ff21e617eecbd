"""Translate Debezium's connection settings. For a secret, the user is told which variable to set."""

import re
from typing import Any
from urllib.parse import quote, urlencode

from relayd.debezium.options import Options, is_placeholder

_COPIED = {
    "security.protocol": "security.protocol",
    "sasl.mechanism": "sasl.mechanism",
    "sasl.kerberos.service.name": "sasl.kerberos.service.name",
    "compression.type": "compression.type",
    "max.request.size": "message.max.bytes",
}
_LIBPQ_VARIABLES = {
    "hostname": "PGHOST",
    "port": "PGPORT",
    "user": "PGUSER",
    "dbname": "PGDATABASE",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcert": "PGSSLCERT",
    "sslkey": "PGSSLKEY",
}


def postgres_settings(connector: Options) -> dict[str, Any]:
    database = connector.under("database")
    known = {}
    for name, variable in _LIBPQ_VARIABLES.items():
        value = database.raw(name)
        if is_placeholder(value) or (not value and name in ("hostname", "dbname")):
            connector.advise(f"Set {variable} to the value of database.{name}.")
        elif value:
            known[name] = value
    if not known.get("port", "0").isdecimal():
        database.refuse("port", "is not a whole number")
    if database.raw("password"):
        connector.advise("Set RELAYD_POSTGRES__PASSWORD to the value of database.password.")
    if database.raw("sslpassword"):
        connector.advise(
            "Put the DSN in RELAYD_POSTGRES__DSN, and add database.sslpassword to it as sslpassword."
        )
    user, host, port, name = (known.pop(part, "") for part in ("user", "hostname", "port", "dbname"))
    login = f"{quote(user, safe='')}@" if user else ""
    address = login + quote(host, safe="[]:,") + (f":{port}" if port else "")
    query = f"?{urlencode(known, safe='/', quote_via=quote)}" if known else ""
    settings = {"dsn": f"postgresql://{address}/{quote(name, safe='')}{query}"}

    plugin = connector.text("plugin.name", "decoderbufs").lower()
    if plugin != "pgoutput":
        connector.advise(
            f"plugin.name is {plugin}, whose slot relayd cannot read. Run `relayd setup` to make a new slot "
            "while Debezium still runs, let Debezium catch up, stop it, then `relayd run`. Events from the "
            "overlap arrive twice. Drop Debezium's slot afterwards, or it will hold WAL."
        )
        return settings
    connector.advise(
        "Stop the connector, run `relayd setup --adopt` to take over its slot, then `relayd run`."
    )
    if connector.flag("slot.drop.on.stop"):
        connector.refuse(
            "slot.drop.on.stop", "makes Debezium drop the slot that relayd would take over. Turn it off"
        )
    slot = connector.text("slot.name", "debezium")
    return settings | {"slot": slot, "publication": connector.text("publication.name", "dbz_publication")}


def kafka_settings(connector: Options, worker: Options | None) -> dict[str, Any]:
    layers = [connector.under("producer.override"), *([worker.under("producer"), worker] if worker else [])]

    def owner(name: str) -> Options:
        return next((layer for layer in layers if layer.raw(name)), layers[0])

    def known(name: str, variable: str) -> str:
        if is_placeholder(value := raw(name)):
            connector.advise(f"Set {variable} to the value of {owner(name).prefix}{name}.")
            return ""
        return value

    def raw(name: str) -> str:
        return owner(name).raw(name)

    if raw(name := "partitioner.class") and not raw(name).endswith(".internals.DefaultPartitioner"):
        owner(name).refuse(name, "chooses partitions in a way that relayd cannot follow")
    if owner(name := "partitioner.ignore.keys").flag(name):
        owner(name).refuse(name, "spreads a key over partitions, which loses its order")
    if raw("interceptor.classes"):
        connector.differs("interceptor.classes are Java, so what they add to records is not sent.")

    settings: dict[str, Any] = {}
    if servers := known("bootstrap.servers", "RELAYD_KAFKA__BOOTSTRAP_SERVERS"):
        settings["bootstrap_servers"] = servers
    elif not raw("bootstrap.servers"):
        connector.advise("Set RELAYD_KAFKA__BOOTSTRAP_SERVERS to the worker's bootstrap.servers.")
    properties = {
        ours: value
        for theirs, ours in _COPIED.items()
        if (value := known(theirs, "RELAYD_KAFKA__PROPERTIES__" + ours.upper().replace(".", "_")))
    }
    if properties.get("security.protocol", "").upper() == "PLAINTEXT":
        del properties["security.protocol"]
    if properties.get("sasl.mechanism") == "AWS_MSK_IAM":
        owner("sasl.mechanism").refuse("sasl.mechanism", "AWS_MSK_IAM is not supported")
    elif re.fullmatch("PLAIN|SCRAM.*", properties.get("sasl.mechanism", "")):
        connector.advise(
            "Set RELAYD_KAFKA__USERNAME and RELAYD_KAFKA__PASSWORD to those in sasl.jaas.config."
        )
    elif "sasl.mechanism" in properties or raw("sasl.jaas.config"):
        connector.advise("Put librdkafka's equivalents of sasl.jaas.config under kafka.properties.")
    if any(raw(name) for name in ("ssl.truststore.location", "ssl.truststore.certificates")):
        connector.advise("Export the trust store as PEM, and name it in kafka.properties as ssl.ca.location.")
    if any(raw(name) for name in ("ssl.keystore.location", "ssl.keystore.key")):
        connector.advise(
            "Export the key store as PEM, name it in kafka.properties as ssl.certificate.location and "
            "ssl.key.location, and put its password in RELAYD_KAFKA__PROPERTIES__SSL_KEY_PASSWORD."
        )
    return settings | ({"properties": properties} if properties else {}) | _topic_creation(connector)


def _topic_creation(connector: Options) -> dict[str, Any]:
    creation = connector.under("topic.creation")
    counts = [creation.raw(f"default.{name}") for name in ("partitions", "replication.factor")]
    simple = all(re.fullmatch(r"[1-9]\d{0,8}", count) for count in counts) and not creation.raw("groups")
    if set(creation.names()) - {"enable"} - (creation.read if simple else set()):
        connector.advise(
            "relayd gives every topic that it creates the same partitions and replication, and no other "
            "settings. Create beforehand those that need the rest of topic.creation.*."
        )
    if not simple:
        return {}
    return {"create_topics": {"partitions": int(counts[0]), "replication": int(counts[1])}}
