"""Read YAML with every scalar left as the text that was typed.

YAML's own guesses (`no` as false, `010` as 8, `1.10` as 1.1) never apply: each setting's type decides how its
text is read. Only a plain `null` or `~` is special. A key with nothing after it is an empty mapping.
"""

import re
import sys
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import yaml

from relayd.errors import ConfigError

KeyPath: TypeAlias = tuple[str | int, ...]

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 40
MAX_VALUES = 200_000
_QUOTE_IT = 'put text that has a {field} in quotes, like "{field}"'
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class YamlFile(msgspec.Struct):
    path: Path
    content: Any = {}
    lines: dict[KeyPath, int] = {}
    faults: list[tuple[KeyPath, str]] = []
    unreadable: set[KeyPath] = set()  # no further errors are reported under these
    _values: int = 0

    def convert(self, node: yaml.Node, at: KeyPath) -> Any:
        self._values += 1
        if len(at) > MAX_DEPTH or self._values > MAX_VALUES:
            raise _too_large(self.path)
        self.lines.setdefault(at, node.start_mark.line + 1)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            self.faults.append((at, "starts with '!', which YAML reads as a tag; put the value in quotes"))
            self.unreadable.add(at)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*at, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, at)
        if node.tag == _NULL:
            return None if node.value else {}
        return node.value

    def _mapping(self, node: yaml.MappingNode, at: KeyPath) -> dict[str, Any]:
        if node.flow_style and len(node.value) == 1:
            ((key, value),) = node.value
            if value.tag == _NULL and not value.value and at:
                self.faults.append(
                    (at, f"YAML reads braces as a mapping; {_QUOTE_IT}, or write {{key: value}}")
                )
                self.unreadable.add(at)
                return {}
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(base, yaml.MappingNode):
                        self._values += 1
                        merged = self._mapping(base, at) | merged
                    else:
                        self.faults.append((at, "`<<` needs a mapping to merge"))
            elif not isinstance(key, yaml.ScalarNode):
                self.faults.append((at, f"has a key that is not plain text; {_QUOTE_IT}"))
            else:
                here = (*at, key.value)
                if key.value in seen:
                    self.faults.append((here, f"is set twice, here and on line {seen[key.value]}; keep one"))
                seen[key.value] = self.lines[here] = key.start_mark.line + 1
                own[key.value] = self.convert(value, here)
        return merged | own


def _too_large(path: Path) -> ConfigError:
    return ConfigError(f"{path}: has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, counting aliases")


def read_bytes(
    path: Path,
    limit: int = MAX_BYTES,
    advice: str = ", the limit for a configuration",
    *,
    stdin: bool = False,
) -> bytes:
    try:
        with sys.stdin.buffer if stdin else path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path}: is larger than {limit // 2**20} MiB{advice}")
    return data


def read_documents(path: Path, data: bytes) -> list[YamlFile]:
    """Every document that is not empty."""
    files = []
    for number, line in enumerate(data.splitlines(), start=1):
        if re.match(rb"[ -]*([\w.-]+:)?\xc2\xa0", line):
            raise ConfigError(
                f"{path}:{number}: has a no-break space, as copied from a page; retype it as a space"
            )
    try:
        # The C parser recurses without limit, so depth is checked on its events before it builds anything.
        depth = 0
        for event in yaml.parse(data, yaml.CSafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_large(path)
        for node in yaml.compose_all(data, yaml.CSafeLoader):
            if node.tag != _NULL:
                files.append(file := YamlFile(path))
                file.content = file.convert(node, ())
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_problem(path, data, error)) from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: is not UTF-8 text, or has control characters; save it as UTF-8") from None
    except RecursionError:
        raise _too_large(path) from None
    return files


def read_yaml(path: Path) -> YamlFile:
    data = read_bytes(path)
    if not data.strip():  # left by a failed `relayd init > FILE`, or caught half-written
        raise ConfigError(f"{path}: is empty. `relayd init` prints a config; for the defaults, name no file")
    first, *others = read_documents(path, data) or [YamlFile(path)]
    if others:
        raise ConfigError(f"{path}:{others[0].lines[()]}: a second YAML document starts; remove the `---`")
    return first


def _syntax_problem(path: Path, data: bytes, error: yaml.MarkedYAMLError) -> str:
    """The parser's own message quotes the line, which may hold a password."""
    number = error.problem_mark.line if error.problem_mark else 0
    line = b"".join(data.splitlines()[number : number + 1])
    problem = f"{path}:{number + 1}: not valid YAML: {error.problem}"
    if re.match(rb" *\t", line):
        return f"{problem}; indent with spaces, not tabs"
    if re.search(rb"\{[^{}:,]+\}", line):
        return f"{problem}; {_QUOTE_IT}"
    if line.startswith(b"```"):
        return f"{problem}; remove the Markdown fence"
    if "escape" in str(error.problem):
        return f"{problem}; put text that has a backslash in single quotes"
    if error.context_mark and error.context_mark.line != number:
        return f"{problem}, {error.context} that starts on line {error.context_mark.line + 1}"
    return problem
