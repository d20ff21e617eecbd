"""Compile the choice of route into one expression: it gives the route's number from 1, or a false value.

Neighbouring routes that compare the same field with constants share one dictionary lookup, so the cost does
not grow with their number. Columns are tested before JSON, which is parsed only if a route's column tests pass.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, groupby
from typing import TypeAlias

from relayd.mapping import functions
from relayd.mapping.compiler import Compiler
from relayd.mapping.model import Condition, Expression, Route

_Candidate: TypeAlias = tuple[int, tuple[Condition, ...]]  # a route's number, and its untested conditions


def choose_route(compiler: Compiler, routes: Sequence[Route]) -> str:
    uses = Counter(condition.subject for route in routes for condition in route.conditions)
    rank = {subject: place for place, (subject, _) in enumerate(uses.most_common())}

    def order(condition: Condition) -> tuple[bool, bool, int]:
        if compiler.column(condition.subject) is None:
            return True, False, 0  # as written, since one may guard the next
        return False, not _is_equality(condition), rank[condition.subject]

    numbered = enumerate(routes, start=1)
    return _choose(compiler, [(number, tuple(sorted(r.conditions, key=order))) for number, r in numbered])


def all_of(compiler: Compiler, conditions: Sequence[Condition]) -> str:
    return " and ".join(_test(compiler, condition) for condition in conditions) or "True"


def _is_equality(condition: Condition) -> bool:
    return condition.one_of is not None and condition == Condition(condition.subject, condition.one_of)


def _pivot(candidate: _Candidate) -> Expression | None:
    conditions = candidate[1]
    return conditions[0].subject if conditions and _is_equality(conditions[0]) else None


def _choose(compiler: Compiler, candidates: Sequence[_Candidate]) -> str:
    choices = []
    for subject, neighbours in groupby(candidates, _pivot):
        run = list(neighbours)
        if subject is not None and len(run) > 1:
            choices.append(_look_up(compiler, subject, run))
        else:
            for number, conditions in run:
                choices.append(" and ".join([*(_test(compiler, c) for c in conditions), str(number)]))
    return f"({' or '.join(choices)})"


def _look_up(compiler: Compiler, subject: Expression, run: list[_Candidate]) -> str:
    by_value: dict[bytes | None, list[_Candidate]] = {}
    for number, (first, *rest) in run:
        for value in _values(compiler, first, first.one_of or ()):
            by_value.setdefault(value, []).append((number, tuple(rest)))
    # A value maps to its route's number or, if more conditions must be tested, to minus a branch's number.
    branches: dict[tuple[_Candidate, ...], int] = {}
    table = {
        value: -branches.setdefault(tuple(left), len(branches) + 1) if left[0][1] else left[0][0]
        for value, left in by_value.items()
    }
    code = f"{compiler.bind(table.get, 'route_for')}({compiler.text(subject)}, 0)"
    if not branches:
        return code
    found = compiler.variable("choice")
    codes = [_choose(compiler, left) for left in branches]

    def tree(low: int, high: int) -> str:
        if high - low == 1:
            return codes[low]
        middle = (low + high) // 2
        return f"({tree(low, middle)} if {found} >= {-middle} else {tree(middle, high)})"

    return f"({found} if ({found} := {code}) >= 0 else {tree(0, len(codes))})"


def _values(
    compiler: Compiler, condition: Condition, written: Sequence[str | None]
) -> frozenset[bytes | None]:
    found = [compiler.row_values(condition.subject, t, condition.where) for t in written if t is not None]
    return frozenset(chain(*found, [None] if None in written else []))


def _test(compiler: Compiler, condition: Condition) -> str:
    subject = compiler.text(condition.subject)
    tests = []
    if condition.present is not None:
        tests.append(subject if condition.present else f"not {subject}")
    if condition.one_of is not None:
        tests.append(
            f"{subject} in {compiler.bind(_values(compiler, condition, condition.one_of), 'one_of')}"
        )
    if condition.none_of is not None:
        tests.append(
            f"{subject} not in {compiler.bind(_values(compiler, condition, condition.none_of), 'none_of')}"
        )
    if condition.prefixes is not None:
        prefixes = tuple(prefix.encode() for prefix in condition.prefixes)
        tests.append(compiler.call(bytes.startswith, subject, prefixes=prefixes))
    if condition.pattern is not None:
        text = compiler.call(functions.utf8, subject, what=compiler.what(condition.subject))
        tests.append(compiler.call(condition.pattern.fullmatch, text))
    return " and ".join(tests)
