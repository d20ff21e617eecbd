"""Check the addresses in the settings. No message quotes one, since it may hold a password."""

import os
import re
from typing import Any

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from pydantic import SecretStr

_HOST = r"\[[0-9A-Fa-f:.]+(?:%\w+)?\]|[\w.-]+"
_BROKER = re.compile(rf"(?:(?i:plaintext|ssl|sasl_plaintext|sasl_ssl)://)?(?:{_HOST})(?::(\d{{1,5}}))?")
_LISTEN = re.compile(rf"({_HOST}|):(\d{{1,5}})")


def check_dsn(dsn: SecretStr) -> SecretStr:
    text = dsn.get_secret_value().strip()
    advice = "Write postgresql://USER@HOST:5432/DATABASE, or host=HOST dbname=DATABASE"
    if re.match(r"jdbc:|postgres(ql)?\+\w+:", text):
        raise ValueError(f"is a JDBC or SQLAlchemy URL, not a libpq connection string. {advice}")
    escapes = "In a URL, percent-encode any @, /, ? or % in the password, or set postgres.password"
    try:
        parts = conninfo_to_dict(text)
    except (ProgrammingError, UnicodeError):
        raise ValueError(f"is not a libpq connection string. {advice}. {escapes}") from None
    # libpq reads the rest of an unescaped password as the host, port or database, and prints it in errors.
    hosts = str(parts.get("host", "")).split(",")
    misread = any("@" in host[1:] and host[0] != "/" for host in hosts)
    misread |= "://" in text and "@" in text.partition("://")[2].partition("/")[2].partition("?")[0]
    if misread or not re.fullmatch(r"[\d,]*", str(parts.get("port", ""))):
        raise ValueError(f"has a host, port or database that cannot be right. {advice}. {escapes}")
    if ";" in "".join(hosts):
        raise ValueError(f"separates its parts with ';', where libpq needs spaces. {advice}")
    return SecretStr(text)


def names_a_database(dsn: SecretStr) -> bool:
    """Whether the user has said where Postgres is, here or in libpq's own variables."""
    return bool(
        dsn.get_secret_value() or os.environ.keys() & {"PGHOST", "PGHOSTADDR", "PGDATABASE", "PGSERVICE"}
    )


def check_brokers(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    if not isinstance(value, str):
        return value
    brokers = value.replace(",", " ").split()
    found = [_BROKER.fullmatch(broker) for broker in brokers]
    if not found or not all(match and 0 < int(match[1] or 9092) < 65536 for match in found):
        raise ValueError("needs host:port, or several of them with commas between")
    return ",".join(brokers)


def check_listen(address: str) -> str:
    found = _LISTEN.fullmatch(address.strip())
    if not found or int(found[2]) > 65535:
        raise ValueError("needs host:port, such as 127.0.0.1:9465, or 0.0.0.0:9465 for every interface")
    return f"{found[1] or '0.0.0.0'}:{found[2]}"
