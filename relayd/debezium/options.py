"""What an import has read, and what it has to tell the user."""

import re
from collections.abc import Collection

import msgspec

from relayd.debezium.files import Properties

# A config provider's reference has a colon, as in ${file:/secrets:password}; a template's, like
# ${DB_HOST}, is filled in by whatever deploys the connector.
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\{\{.*\}\}|^\$[A-Z_]+$")


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.search(value))


class ImportReport(msgspec.Struct):
    problems: list[str] = []
    steps: list[str] = []  # what the user must do before starting
    differences: list[str] = []


class Options(msgspec.Struct):
    """The settings under one prefix. Messages give a setting's full name."""

    settings: Properties
    report: ImportReport
    prefix: str = ""
    read: set[str] = set()

    def under(self, name: str) -> "Options":
        return Options(self.settings, self.report, f"{self.prefix}{name}.")

    def names(self) -> list[str]:
        return [name.removeprefix(self.prefix) for name in self.settings if name.startswith(self.prefix)]

    def raw(self, name: str, default: str = "") -> str:
        self.read.add(name)
        return self.settings.get(self.prefix + name, default)

    def text(self, name: str, default: str = "") -> str:
        """A setting that decides the records, so it has to be known."""
        value = self.raw(name, default)
        if is_placeholder(value):
            self.refuse(name, "is filled in from elsewhere, so its value is unknown here. Write the value in")
            return default
        return value

    def items(self, name: str) -> list[str]:
        return [item.strip() for item in self.text(name).split(",") if item.strip()]

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        value = self.text(name, default).lower()
        if value in choices:
            return value
        self.refuse(name, f"is {value!r}; relayd supports {', '.join(choices)}")
        return default

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, ("true", "false"), str(default).lower()) == "true"

    def advise(self, step: str) -> None:
        self.report.steps.append(step)

    def differs(self, how: str) -> None:
        self.report.differences.append(how)

    def refuse(self, name: str, problem: str) -> None:
        self.report.problems.append(f"{self.prefix}{name}: {problem}")
