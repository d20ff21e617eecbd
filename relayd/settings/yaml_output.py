"""Write settings as YAML for a person to read and edit."""

import textwrap
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def as_comment(text: str, first: str = "# ", rest: str = "# ") -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    lines = textwrap.wrap(
        printable, 100, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
    return "\n".join(lines) + "\n"
