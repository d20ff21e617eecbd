"""Settings from RELAYD_ variables, and from files named like them in RELAYD_SECRETS_DIR.

pydantic-settings reads the variables, nests each value under its keys and decides which are JSON. It is given one
variable at a time, so that an error can name it. Its own readers of secret files are not used: they strip the
spaces from a password, and skip a link that leaves the folder.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from pydantic_settings import EnvSettingsSource

from relayd.settings.keys import forms_at, keys_at
from relayd.settings.model import Settings
from relayd.settings.yaml_file import KeyPath
from relayd.text import nearest, squash

PREFIX = "RELAYD_"
SECRETS_DIR = "RELAYD_SECRETS_DIR"
DEFAULT_LISTEN = "RELAYD_DEFAULT_LISTEN"


class Override(NamedTuple):
    origin: str  # the variable or the file
    path: tuple[str, ...]
    settings: dict[str, Any]  # the value, nested under its path


class _Source(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: object, value: Any) -> Any:
        """JSON with its scalars left as text, as in the YAML file. Other text is a setting's short form."""
        with suppress(ValueError, RecursionError):
            if value[:1] in "[{":
                return _as_typed(json.loads(value, parse_int=str, parse_float=str))
        return value


def variable_name(path: KeyPath) -> str:
    return PREFIX + "__".join(map(str, path)).upper().replace(".", "_").replace("-", "_")


def overrides(from_file: dict[str, Any], problems: list[str]) -> Iterator[Override]:
    """Lowest priority first: the image's default address if the file has none, then secret files, then variables."""
    http = from_file.get("http", {})
    if (listen := os.environ.get(DEFAULT_LISTEN)) and isinstance(http, dict) and "listen" not in http:
        yield Override(DEFAULT_LISTEN, ("http", "listen"), {"http": {"listen": listen}})
    # The delimiter is not "__", which the name of an outbox or a header may contain.
    source = _Source(Settings, case_sensitive=True, env_nested_delimiter="\0")
    variables = [(name, name, text) for name, text in sorted(source.env_vars.items())]
    for origin, name, text in [*_secret_files(problems), *variables]:
        if not text or not name.upper().startswith(PREFIX):
            continue
        try:
            if path := _key_path(name[len(PREFIX) :].lower().split("__"), from_file):
                text.encode()
                source.env_vars = {"\0".join(path): text}
                yield Override(origin, path, source())
        except UnicodeEncodeError:
            problems.append(f"{origin}: is not UTF-8 text")
        except ValueError as error:
            problems.append(f"{origin}: {error}")


def _secret_files(problems: list[str]) -> Iterator[tuple[str, str, str]]:
    if not (directory := os.environ.get(SECRETS_DIR)):
        return
    try:
        for file in sorted(Path(directory).iterdir()):
            if file.name.upper().startswith(PREFIX):
                try:
                    yield str(file), file.name, file.read_text(encoding="utf-8-sig").rstrip("\n")
                except UnicodeDecodeError:
                    problems.append(f"{file}: is not UTF-8 text")
    except OSError as error:
        problems.append(f"{SECRETS_DIR}: cannot read {error.filename}: {error.strerror}")


def _key_path(steps: list[str], from_file: Any) -> tuple[str, ...] | None:
    """None for a variable that is not ours: Kubernetes sets RELAYD_PORT for a service of that name."""
    sections = keys_at(())
    if len(steps) == 1 and steps[0] not in sections:
        for path in ((section, key) for section in sections for key in keys_at((section,))):
            if "_".join(path) == steps[0]:
                raise ValueError(f"is not a setting; write {variable_name(path)}, with two underscores")
        return None
    if steps[0] not in sections and not nearest(steps[0], sections):
        return None
    found: tuple[str, ...] = ()
    for step in steps:
        written = from_file if isinstance(from_file, Mapping) else {}
        if found == ("kafka", "properties"):
            step = step if step == "log_level" else step.replace("_", ".")
        elif any(get_origin(form) is dict for form in forms_at(found)):
            step = next((name for name in written if squash(name) == squash(step)), step)
        elif step not in (known := keys_at(found)):
            close = nearest(step, known)
            rest = steps[len(found) + 1 :]
            hint = f"; did you mean {variable_name((*found, close, *rest))}?" if close else ""
            raise ValueError(f"is not a setting{hint}")
        found += (step,)
        from_file = written.get(step)
    return found


def _as_typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_typed(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_as_typed, value))
    return json.dumps(value) if isinstance(value, bool) else value
