"""Read Kafka Connect's settings from the files that hold them: JSON, properties or Strimzi resources."""

import json
import re
from pathlib import Path
from typing import Any, TypeAlias

from relayd.errors import ConfigError
from relayd.mapping.functions import parse_properties
from relayd.settings.yaml_file import read_bytes, read_documents

Properties: TypeAlias = dict[str, str]


def read_connect_files(
    connector_path: Path, worker_path: Path | None
) -> tuple[Properties, Properties | None]:
    """The settings of the connector, and of its worker if they were given."""
    documents = _documents(connector_path)
    connectors = [c for c in map(_connector, documents) if c is not None]
    if len(connectors) != 1:
        found = f"holds {len(connectors)} connectors" if connectors else "has no connector.class"
        if not connectors and (kinds := [repr(d["kind"]) for d in documents if "kind" in d]):
            found += f" (found kind {', '.join(kinds)})"
        raise ConfigError(
            f"{connector_path}: {found}. Give one connector, as JSON, properties or a KafkaConnector"
        )
    if worker_path is not None:
        documents = _documents(worker_path)
    workers = [_strimzi_worker(d) for d in documents if d.get("kind") == "KafkaConnect"]
    if worker_path is not None:
        workers += [_flat(d) for d in documents if "kind" not in d]
        if not workers:
            raise ConfigError(f"{worker_path}: holds neither a worker's properties nor a KafkaConnect")
    if len(workers) > 1:
        raise ConfigError(
            f"{worker_path or connector_path}: holds {len(workers)} workers; keep this connector's"
        )
    return connectors[0], workers[0] if workers else None


def _documents(path: Path) -> list[dict[str, Any]]:
    data = read_bytes(path)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise ConfigError(f"{path}: is empty")
    if text.lstrip().startswith("```"):
        raise ConfigError(f"{path}: starts with a Markdown fence; remove it")
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
        try:
            found = [json.loads(text, parse_int=str, parse_float=str)]
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: is not valid JSON: {error}") from None
    elif path.suffix.lower() in (".yaml", ".yml") or re.search(r"^(apiVersion|kind):", text, re.MULTILINE):
        found = [file.content for file in read_documents(path, data)]
    else:
        found = [properties := parse_properties(text)]
        for name in ("connector.class", "bootstrap.servers", "key.converter", "value.converter"):
            if properties.get(name, "").startswith(('"', "'")):
                raise ConfigError(
                    f"{path}: {name}: a properties file keeps quotes as part of the value; remove them"
                )
    return [document for document in found if isinstance(document, dict)]


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name)
    return section if isinstance(section, dict) else {}


def _flat(settings: dict[str, Any]) -> Properties:
    """Connect turns every value into trimmed text. A key with nothing after it in YAML is null."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        return value if isinstance(value, str) else json.dumps(value)

    return {name: text(value).strip() for name, value in settings.items() if value not in (None, {})}


def _connector(document: dict[str, Any]) -> Properties | None:
    if document.get("kind") == "KafkaConnector":
        spec = _section(document, "spec")
        found = _section(spec, "config") | {"connector.class": spec.get("class")}
    else:
        found = _section(document, "config") or document
    return _flat(found) if found.get("connector.class") else None


def _strimzi_worker(document: dict[str, Any]) -> Properties:
    spec = _section(document, "spec")
    found = _section(spec, "config") | {"bootstrap.servers": spec.get("bootstrapServers")}
    kind = str(_section(spec, "authentication").get("type", "tls"))
    protocol = "SSL" if "tls" in spec else "PLAINTEXT"
    if kind != "tls":
        found |= {"sasl.mechanism": "OAUTHBEARER" if kind == "oauth" else kind.upper()}
        protocol = f"SASL_{protocol}"
    elif "authentication" in spec:
        found["ssl.keystore.location"] = "a Kubernetes secret"
    if _section(spec, "tls").get("trustedCertificates"):
        found["ssl.truststore.location"] = "a Kubernetes secret"
    return _flat(found | {"security.protocol": protocol})
