"""What a check finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeAlias

from relayd.errors import ConfigError, Fault, NeedsOperator
from relayd.relay.library_errors import SERVER_ERRORS, fault_of

# An error stops the relay, or events. A warning is a risk that relayd will run with.
Level: TypeAlias = Literal["ok", "warning", "error"]
Area: TypeAlias = Literal["config", "postgres", "kafka"]


class Finding(NamedTuple):
    level: Level
    area: Area
    check: str  # for what stops the relay, the reason that it would give
    message: str
    fix: str | None = None  # SQL or commands to paste, if the message does not hold them


class Findings(list[Finding]):
    def __init__(self, area: Area) -> None:
        self._area: Area = area

    def ok(self, check: str, message: str) -> None:
        self.append(Finding("ok", self._area, check, message))

    def warn(self, check: str, message: str, fix: str | None = None) -> None:
        self.append(Finding("warning", self._area, check, message, fix))

    def fail(self, check: str, message: str, fix: str | None = None) -> None:
        self.append(Finding("error", self._area, check, message, fix))

    def failed(self) -> bool:
        return any(finding.level == "error" for finding in self)

    def add_fault(self, fault: Fault) -> None:
        self.fail(fault.reason if isinstance(fault, NeedsOperator) else "connection", str(fault))

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        """A fault ends the block and becomes a finding, so that the other checks still run."""
        try:
            yield
        except ConfigError as error:
            self.extend(Finding("error", "config", "config", problem) for problem in error.problems)
        except SERVER_ERRORS as error:
            self.add_fault(fault_of(error))
