"""Imports a function whose shapes are dynamic.

Each ``?`` starts as a parameter of its own. What the function asserts of them, as one from ``jax.export`` does, then
ties them together, narrows their ranges, or becomes a requirement.
"""

import keyword
import random
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import TensorType

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import storage_type
from tilewright.frontends.mlir.unknowns import Learnt, with_sizes
from tilewright.frontends.parametric import parametric
from tilewright.ir.diagnostics import blaming
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION, Assumptions, Range, assuming
from tilewright.ir.parameters.dialect import PARAM_OPS, assumptions_of
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import Expression, parameter
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, size_of
from tilewright.runtime.signature import Input

_EXAMPLE = 8
_MOST_LESSONS, _MOST_GUESSES = 1000, 2000
_JAX_NAME = re.compile(r"Expected value >= 1 for dimension variable '([a-zA-Z]\w*)'", re.ASCII)


def is_dynamic(function: func.FuncOp) -> bool:
    module = function.parent_op()
    declares = module is not None and any(isinstance(op, PARAM_OPS) for op in module.regions[0].ops)
    return declares or any(
        isinstance(x, TensorType) and min(x.get_shape(), default=0) < 0 for x in function.function_type.inputs
    )


def _linear(size: Any) -> tuple[str, int, int] | None:
    """The parameter of ``k * parameter + constant``, with those two numbers."""
    terms = [(factors, k) for factors, k in size.terms.items() if factors] if is_symbolic(size) else []
    if len(terms) != 1 or len(terms[0][0]) != 1 or terms[0][0][0].data.operands:
        return None
    return terms[0][0][0].data.held, terms[0][1], size.terms.get((), 0)


class _Unknowns:
    def __init__(self, function: func.FuncOp, names: Sequence[str], examples: Mapping[str, int]) -> None:
        module = function.parent_op()
        self.declared = assumptions_of(module) if module else Assumptions({})
        self.ranges, self.requirements = dict(self.declared.ranges), dict(self.declared.requirements)
        self._named: set[str] = set()
        with with_sizes({}, self.declared.symbols), assuming(self.declared):
            given = [shape_of(type, partly=True) for type in function.function_type.inputs]
        self.shapes = [
            tuple(
                self._fresh(f"{name}_{dim}", examples.get(name, _EXAMPLE)) if size is None else size
                for dim, size in enumerate(shape)
            )
            for name, shape in zip(names, given, strict=True)
        ]

    def _fresh(self, wanted: str, example: int = _EXAMPLE) -> Any:
        name = re.sub(r"\W+|^(?=\d)", "_", wanted, flags=re.ASCII)
        while name in self.ranges or keyword.iskeyword(name):
            name += "_"
        self.ranges[name] = Range(0, LARGEST_DIMENSION, example)
        return size_of(parameter(name))

    def _replace(self, name: str, size: Any) -> None:
        old, evaluator = self.ranges.pop(name), Evaluator({name: expression_of(size)})
        self.shapes = [size_of(evaluator.fold(expression_of(shape))) for shape in self.shapes]
        self.requirements = {evaluator.fold(holds): why for holds, why in self.requirements.items()}
        self._at_least_zero(size - old.least)
        self._at_least_zero(old.most - size)

    def _at_least_zero(self, size: Any) -> bool:
        if not (found := _linear(size)):
            return False
        name, k, constant = found
        least, most, example = self.ranges[name]
        least, most = (max(least, -(constant // k)), most) if k > 0 else (least, min(most, constant // -k))
        if least > most:
            raise UnsupportedError(f"what it asserts leaves no value for {name}")
        self.ranges[name] = Range(least, most, min(max(example, least), most))
        return True

    def _solved(self, difference: Any) -> bool:
        """For a difference that must be zero."""
        newest_first = [name for name in reversed(self.ranges) if name not in self.declared.ranges]
        for name in sorted(newest_first, key=self._named.__contains__):
            size = size_of(parameter(name))
            for other in (size - difference, size + difference):
                if name not in expression_of(other).names():
                    self._replace(name, other)
                    return True
            for quotient in (factors[0] for factors in difference.terms if len(factors) == 1):
                top, by = size_of(expression_of([*quotient.data.operands, 0, 0][:2]))
                is_plain = quotient.data.kind == "//" and not is_symbolic((top - size, by))
                if is_plain and difference in (top % by, -(top % by)):
                    self._replace(name, self._fresh(f"{name}_part") * by - (top - size))
                    return True
        return False

    def learn(self, holds: Expression, because: str) -> None:
        kind, operands, _ = holds.data
        difference = size_of(operands[0]) - size_of(operands[1]) if kind in ("==", ">=") else 0
        if kind == "==" and is_symbolic(difference) and self._solved(difference):
            return
        if kind == ">=" and self._at_least_zero(difference):
            name, k, _ = _linear(difference) or ("", 0, 0)
            if (named := _JAX_NAME.search(because)) and k == 1 and name not in self.declared.ranges:
                self._replace(name, renamed := self._fresh(named[1]))
                self._named.add(repr(renamed))
            return
        self.requirements[holds] = because.partition(" Using the following")[0]

    def assumptions(self) -> Assumptions:
        """With examples that meet the requirements."""
        ranges, chance = self.ranges, random.Random(0)
        for _ in range(_MOST_GUESSES):
            found = Assumptions(ranges, self.declared.symbols)
            if all(map(found.example, self.requirements)):
                found.requirements, found.conditions = dict(self.requirements), dict(self.declared.conditions)
                return found
            ranges = {
                name: each._replace(example=min(each.least + chance.randrange(2, 65), each.most))
                for name, each in ranges.items()
            }
        raise UnsupportedError("no small sizes meet all that it asserts")


def import_dynamic(
    function: func.FuncOp,
    names: Sequence[str],
    read: Callable[[Sequence[Shape]], Imported],
    examples: Mapping[str, int],
) -> Imported:
    """``read`` imports the function for those shapes of its arguments. ``examples`` has a typical ``?`` for some."""

    def at(sizes: Mapping[str, Any]) -> Imported:
        evaluator = Evaluator({name: expression_of(size) for name, size in sizes.items()})
        with with_sizes(sizes, unknowns.declared.symbols):
            return read([size_of(evaluator.fold(expression_of(shape))) for shape in unknowns.shapes])

    with blaming(f"@{function.sym_name.data}", function.location):
        unknowns = _Unknowns(function, names, examples)
        for _ in range(_MOST_LESSONS):
            assumptions = unknowns.assumptions()
            pairs = zip(names, unknowns.shapes, function.function_type.inputs, strict=True)
            inputs = tuple(
                Input(name, assumptions.example(expression_of(shape)), storage_type(x).numpy)
                for name, shape, x in pairs
            )
            try:
                return parametric(assumptions, at, at, unknowns.shapes, inputs)
            except Learnt as lesson:
                with assuming(assumptions):
                    unknowns.learn(lesson.holds, lesson.because)
        raise UnsupportedError(f"it asserts more than {_MOST_LESSONS:,} things of its shapes")
