"""What a row of the benchmark is, and what it returns.

To add a row, put a module in `dev/bench/rows/`:

    @row("emit", "Writing one event", section="Applications")
    def emit(lab):
        rates = lab.interleave({RELAYD: with_emit, "plain INSERT": by_hand})
        return [Figure("write rate", "events/s", rates, [Target(at_least=0.85, times="plain INSERT")])]
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

RELAYD = "relayd"
TUNED = "debezium-tuned"
DEFAULT = "debezium-default"
DISCARD = "discard"
CONTENDERS = (RELAYD, TUNED, DEFAULT, DISCARD)
LARGE_BATCHES = "Debezium with large batches"
BARE = "bare loop"
# In a target: whichever Debezium did better.
DEBEZIUM = "debezium"


class BenchError(Exception):
    """A run whose figures cannot be trusted."""


@dataclass
class Target:
    """A bound on relayd's median: in the figure's unit, or as a multiple of the median of `times`."""

    at_least: float | None = None
    at_most: float | None = None
    times: str | None = None
    otherwise: "Target | None" = None

    @classmethod
    def load(cls, stored):
        return stored and cls(**stored | {"otherwise": cls.load(stored["otherwise"])})

    def met(self, figure):
        """None if a contender that would decide it did not run."""
        ours = figure.ratio(self.times) if self.times else figure.median(RELAYD)
        met = None if ours is None else (self.at_least or 0) <= ours <= (self.at_most or math.inf)
        if met or not self.otherwise:
            return met
        other = self.otherwise.met(figure)
        return met if other is False else other


@dataclass
class Figure:
    """One quantity, with each contender's samples. Only a rate (a unit ending in /s) is better high."""

    label: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target] = field(default_factory=list)

    @classmethod
    def load(cls, stored):
        return cls(**stored | {"targets": [Target.load(target) for target in stored["targets"]]})

    @property
    def higher_is_better(self):
        return self.unit.endswith("/s")

    def median(self, contender):
        if contender == DEBEZIUM:
            medians = [self.median(name) for name in (TUNED, DEFAULT, LARGE_BATCHES) if name in self.samples]
            return (max if self.higher_is_better else min)(medians, default=None)
        return statistics.median(self.samples[contender]) if contender in self.samples else None

    def ratio(self, contender):
        ours, theirs = self.median(RELAYD), self.median(contender)
        return ours / theirs if ours is not None and theirs else None

    def met(self):
        verdicts = [target.met(self) for target in self.targets]
        if False in verdicts:
            return False
        return True if verdicts and all(verdicts) else None


def pick(results, name):
    """One measurement's samples, out of runs that each returned a dict of several."""
    return {contender: [run[name] for run in runs] for contender, runs in results.items() if name in runs[0]}


@dataclass
class Row:
    name: str
    title: str
    section: str
    measure: Callable


ROWS = {}


def row(name, title, *, section):
    def register(measure):
        ROWS[name] = Row(name, title, section, measure)
        return measure

    return register
