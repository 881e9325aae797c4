"""A schedule's constraints, for a search that sets one knob at a time and must never reach a dead end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ir import schedule
from tilewright.ir.parameters.dialect import symbols_in
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import Expression
from tilewright.loops.knobs import Point, formula_of, knobs_in


class Requirement(NamedTuple):
    holds: Expression
    because: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.holds.text, self.because]))


class Constraints:
    def __init__(self, sequence: schedule.Sequence, choices: Mapping[str, Sequence[int]]) -> None:
        self.choices, self._symbols = choices, symbols_in(sequence.body.block.ops)
        self._names: dict[Expression, list[str]] = {}
        self._values: dict[tuple[Any, ...], Any] = {}
        ops = (op for op in sequence.body.block.ops if isinstance(op, schedule.Constraint))
        self.all = [Requirement(formula_of(op, "holds"), op.settings["because"]) for op in ops]

    def names(self, formula: Any) -> list[str]:
        """The knobs in a formula. A plain number has none."""
        if isinstance(formula, Expression) and formula not in self._names:
            self._names[formula] = knobs_in(formula, self._symbols)
        return self._names.get(formula, [])

    def value(self, formula: Any, point: Point) -> Any:
        if not isinstance(formula, Expression):
            return formula
        names = self.names(formula)
        if (key := (formula, *map(point.__getitem__, names))) not in self._values:
            self._values[key] = Evaluator({name: point[name] for name in names}, self._symbols)(formula)
        return self._values[key]

    def _holds(self, constraint: Requirement, point: Point) -> bool:
        try:
            return bool(self.value(constraint.holds, point))
        except ValueError:  # such as a division by a knob that is 0
            return False

    def _extended(self, point: Point, constraints: Sequence[Requirement]) -> Point | None:
        """By backtracking. The constraint with the fewest open knobs goes first, so that a dead end shows early."""
        pending = []
        for each in constraints:
            if lacking := [name for name in self.names(each.holds) if name not in point]:
                pending.append((lacking, each))
            elif not self._holds(each, point):
                return None
        if not pending:
            return point
        name, rest = min((lacking for lacking, _ in pending), key=len)[0], [each for _, each in pending]
        tried = (self._extended({**point, name: value}, rest) for value in self.choices[name])
        return next(filter(None, tried), None)

    def complete(self, point: Point, otherwise: Point) -> Point | None:
        """With the other knobs as low as the constraints allow, or if they are in none, as ``otherwise`` has them."""
        found = self._extended(point, self.all)
        return None if found is None else {name: x[0] for name, x in self.choices.items()} | {**otherwise, **found}

    def broken_by(self, point: Point) -> list[Requirement]:
        """For one that cannot be completed: constraints that cannot hold together, none of which can be spared."""
        needed = list(self.all)
        for each in self.all:
            if self._extended(point, rest := [other for other in needed if other is not each]) is None:
                needed = rest
        return needed
