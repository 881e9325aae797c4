"""Gives parametric TTIR the sizes of a call, or says why it cannot."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import Shape
from tilewright.errors import CallError, UnsupportedError, broken_condition
from tilewright.frontends.imported import Imported
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import entries
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.parameters.dialect import assumptions_of, declared
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import Expression, parse
from tilewright.ir.parameters.sizes import expression_of
from tilewright.ir.parameters.specialize import specialized
from tilewright.ir.types import spec_of
from tilewright.runtime.signature import Signature
from tilewright.runtime.structure import with_sizes
from tilewright.runtime.weights import Weight

#: Each parameter with its value, in the order of their declarations.
Sizes = tuple[tuple[str, int], ...]
_TRIED = (1, 2, 3, 5, 30, 100, 1000)  # steps beyond the example


@dataclass(frozen=True)
class Parametric:
    """Parametric TTIR, and how a call's shapes give its parameters their values."""

    module: ModuleOp
    signature: Signature
    weights: Sequence[Weight]

    @cached_property
    def assumptions(self) -> Assumptions:
        return assumptions_of(self.module)

    @cached_property
    def _dimensions(self) -> list[tuple[int, int, Expression]]:
        """Each input's number, a dimension of it that varies, and its formula. Those of fewer parameters come first."""
        with blaming("the signature", self.module.location):
            found = [
                (number, dim, self.assumptions.fold(parse(size)))
                for number, shape in enumerate(self.signature.shapes)
                for dim, size in enumerate(shape)
                if isinstance(size, str)
            ]
        return sorted(found, key=lambda each: (len(each[2].names()), bool(each[2].data.operands)))

    def _solve(self, formula: Expression, name: str, size: int, known: Mapping[str, int]) -> int | None:
        """The value of ``name`` at which the formula gives the size. Torch allows only linear formulas."""
        start, second = (Evaluator({**known, name: value})(formula) for value in (0, 1))
        value: int = (size - start) // (second - start or 1)
        return value if Evaluator({**known, name: value})(formula) == size else None

    def sizes_for(self, shapes: Sequence[Shape]) -> Sizes:
        inputs, ranges = self.signature.inputs, self.assumptions.ranges
        for each, shape, wanted in zip(inputs, shapes, self.signature.shapes, strict=True):
            fixed = ((a, b) for a, b in zip(shape, wanted, strict=True) if isinstance(b, int))
            if len(shape) != len(wanted) or any(a != b for a, b in fixed):
                raise CallError(f"{each.name} must have the shape [{', '.join(map(str, wanted))}], not {list(shape)}")
        values, sources = dict[str, int](), dict[str, str]()
        for number, dim, formula in self._dimensions:
            size, place = shapes[number][dim], f"dimension {dim} of {inputs[number].name}"
            unknown = [name for name in formula.names() if name not in values]
            if len(unknown) > 1:
                raise UnsupportedError(f"{place} is {formula.text}, and no other size tells those parameters apart")
            for name in unknown:
                value = self._solve(formula, name, size, values)
                if value is None or not ranges[name].least <= value <= ranges[name].most:
                    form = "" if formula.text == name else f"it must be {formula.text}, and "
                    raise CallError(f"{place} is {size:,}, but {form}{name} must be {ranges[name]}")
                values[name], sources[name] = value, place
            if (expected := Evaluator(values)(formula)) != size:
                others = "; ".join(f"{name}, {ranges[name]}, is set by {sources[name]}" for name in formula.names())
                raise CallError(f"{place} is {size:,}, but it must be {formula.text}, which is {expected:,}: {others}")
        sizes = tuple((name, values.get(name, each.example)) for name, each in ranges.items())
        if holds := self._first_broken(self.assumptions.requirements, sizes):
            given = (f"{name} = {dict(sizes)[name]:,} ({sources.get(name, 'fixed')})" for name in holds.names())
            raise broken_condition(
                f"{holds.text} is broken by {', '.join(given)}", self.assumptions.requirements[holds]
            )
        return sizes

    def _first_broken(self, conditions: Iterable[Expression], sizes: Sizes) -> Expression | None:
        evaluate = self.evaluator(sizes)
        for holds in conditions:
            with suppress(ValueError):
                if evaluate(holds):
                    continue
            return holds
        return None

    def evaluator(self, sizes: Sizes) -> Evaluator:
        return Evaluator(dict(sizes), self.assumptions.symbols)

    def broken_assumption(self, sizes: Sizes) -> str | None:
        holds = self._first_broken(self.assumptions.conditions, sizes)
        return None if holds is None else holds.text

    def narrowing(self) -> str:
        """The assumptions that leave out more than the smallest sizes."""
        usual = Assumptions({name: each._replace(least=each.example) for name, each in self.assumptions.ranges.items()})
        holds = (each for each in self.assumptions.conditions if not usual.is_certain(each))
        ranges = usual.ranges.items()
        tried = [tuple((name, min(each.least + more, each.most)) for name, each in ranges) for more in _TRIED]
        return " and ".join(each.text for each in holds if any(self._first_broken([each], sizes) for sizes in tried))

    def example(self, *, can_import_again: bool) -> Sizes:
        """The user's, unless it had to be traced at other sizes and cannot be served."""
        with suppress(CallError):
            sizes = self.sizes_for([each.shape for each in self.signature.inputs])
            if can_import_again or not self.broken_assumption(sizes):
                return sizes
        return tuple((name, each.example) for name, each in self.assumptions.ranges.items())

    def signature_at(self, sizes: Sizes) -> Signature:
        evaluate, signature = self.evaluator(sizes), self.signature
        shapes = (tuple(evaluate(size) for size in shape) for shape in self._shapes)
        return replace(
            signature,
            inputs=tuple(replace(each, shape=shape) for each, shape in zip(signature.inputs, shapes, strict=True)),
            results=with_sizes(signature.results, lambda formula: ["value", evaluate(parse(formula))]),
            shapes=(),
            has_room=False,
        )

    @cached_property
    def _shapes(self) -> list[list[Expression]]:
        """Those of the function's own inputs."""
        arguments = entries(self.module)[0].args[: len(self.signature.inputs)]
        return [list(map(expression_of, spec_of(each).shape)) for each in arguments]

    def at(self, sizes: Sizes) -> Imported:
        return Imported(specialized(self.module, self.evaluator(sizes)), self.signature_at(sizes), tuple(self.weights))

    def fixing(self, sizes: Sizes) -> "Parametric | None":
        """With some parameters given their values, unless those break what it assumes."""
        fold, known = self.evaluator(sizes).fold, self.assumptions
        rest = Assumptions({name: each for name, each in known.ranges.items() if name not in dict(sizes)})
        conditions = list(map(fold, known.conditions))
        rest.requirements = {fold(each): why for each, why in known.requirements.items() if fold(each).names()}
        if not all(map(rest.example, (*conditions, *map(fold, known.requirements)))):
            return None
        rest.conditions = dict.fromkeys(each for each in conditions if each.names())
        with assuming(rest):
            return replace(self, module=declared(specialized(self.module, self.evaluator(sizes)), rest))
