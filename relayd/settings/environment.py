"""Settings from RELAYD_ variables, and from files named like them in RELAYD_SECRETS_DIR."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from pydantic_settings import EnvSettingsSource

from relayd.settings.keys import forms_at, keys_at, keys_of
from relayd.settings.model import Settings
from relayd.settings.yaml_file import KeyPath
from relayd.text import nearest, squash

PREFIX = "RELAYD_"
SECRETS_DIR = "RELAYD_SECRETS_DIR"
DEFAULT_LISTEN = "RELAYD_DEFAULT_LISTEN"


class Override(NamedTuple):
    origin: str  # the variable or the file
    path: tuple[str, ...]
    value: Any


def variable_name(path: KeyPath) -> str:
    return PREFIX + "__".join(map(str, path)).upper().replace(".", "_").replace("-", "_")


def overrides(from_file: dict[str, Any], problems: list[str]) -> Iterator[Override]:
    """Weakest first: the image's default address if the file has none, then secret files, then variables."""
    http = from_file.get("http", {})
    if (listen := os.environ.get(DEFAULT_LISTEN)) and isinstance(http, dict) and "listen" not in http:
        yield Override(DEFAULT_LISTEN, ("http", "listen"), listen)
    variables = EnvSettingsSource(Settings, case_sensitive=True, env_ignore_empty=True).env_vars
    for origin, name, text in [*_secret_files(problems), *((n, n, t) for n, t in sorted(variables.items()))]:
        if not text or not name.upper().startswith(PREFIX):
            continue
        try:
            if path := _key_path(name[len(PREFIX) :].lower().split("__"), from_file):
                yield Override(origin, path, _value(path, text))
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
            hint = (
                f"; did you mean {variable_name((*found, close, *steps[len(found) + 1 :]))}?" if close else ""
            )
            raise ValueError(f"is not a setting{hint}")
        found += (step,)
        from_file = written.get(step)
    return found


def _value(path: KeyPath, text: str) -> Any:
    """A list or a mapping is written as JSON. Anything else, a password above all, is taken as it is."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not UTF-8 text") from None
    if any(keys_of(form) or get_origin(form) in (list, dict) for form in forms_at(path)):
        with suppress(ValueError, RecursionError):
            return _as_typed(json.loads(text, parse_int=str, parse_float=str)) if text[:1] in "[{" else text
    return text


def _as_typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_typed(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_as_typed, value))
    return json.dumps(value) if isinstance(value, bool) else value
