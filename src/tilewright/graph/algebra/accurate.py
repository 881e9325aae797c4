"""Finds a function's elementwise formulas, and puts more accurate ones in their place."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.accuracy.formula import Effort, Formula
from tilewright.accuracy.operators import CONSTANTS, OPERATORS, float_of
from tilewright.accuracy.tricks import depends_on_rounding
from tilewright.egraph.syntax import spell
from tilewright.egraph.terms import NAME, NUMBER, Term, call, evaluate, name, names_in, number, substitute, subterms
from tilewright.errors import needing
from tilewright.graph.algebra.operators import ELEMENTWISE, ELEMENTWISE_NAMES, in_c_functions
from tilewright.graph.algebra.ranges import Range, ranges_in
from tilewright.graph.rewrite import rewrite
from tilewright.graph.simplify import splat
from tilewright.ir.changes import record
from tilewright.ir.formulas import copysign
from tilewright.ir.locations import describe
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, apply, building, full, where

#: A longer formula is taken in parts.
MOST_OPS, _VARIABLES = 24, "xyzuvw"
MOST_SECONDS = 10.0
#: These are clamps, which lose nothing and give a range. And TTIR's maximum gives a NaN where C's does not.
_READ = {op: each for op, each in ELEMENTWISE_NAMES.items() if each not in ("fmax", "fmin", "relu", "relu6")}
_BUILDERS: dict[str, Callable[..., Tensor]] = {"le": Tensor.__le__, "if": where, "copysign": copysign}
_LACKING = tuple(op for op in OPERATORS if op not in (*ELEMENTWISE, *_BUILDERS, *CONSTANTS))


class _Found(NamedTuple):
    """An op's value as a term, whose names stand for tensors."""

    term: Term
    inputs: dict[Term, SSAValue]
    ops: int


def _formulas(function: func.FuncOp) -> Iterator[tuple[Operation, _Found]]:
    """The ops whose results are needed beyond the formula that they end."""
    found, inputs, needed = dict[SSAValue, _Found](), dict[SSAValue, Term](), dict[SSAValue, None]()

    def as_input(value: SSAValue) -> _Found:
        if (constant := splat(Tensor(value))) is not None and math.isfinite(constant):
            return _Found(number(constant), {}, 0)
        return _Found(term := inputs.setdefault(value, name(str(len(inputs)))), {term: value}, 0)

    def joined(word: str, parts: Sequence[_Found]) -> _Found:
        term = in_c_functions(word, [each.term for each in parts])
        ops = sum(each.ops for each in {part.term: part for part in parts}.values()) + 1
        return _Found(term, {key: x for each in parts for key, x in each.inputs.items()}, ops)

    def leave(value: SSAValue) -> None:
        """Takes it and its parts out of the formulas, so that they are computed as they are written."""
        if found.pop(value, None):
            for each in value.owner.operands:  # type: ignore[union-attr]
                leave(each)

    for op in function.walk():
        types = {Tensor(each).dtype for each in (*op.operands, *op.results)} if type(op) in _READ else set()
        if len(types) == 1 and types.pop().is_float and not op.attributes:
            whole = joined(_READ[type(op)], [found.get(each) or as_input(each) for each in op.operands])  # type: ignore[index]
            if len(whole.inputs) <= len(_VARIABLES) and sum(bool(x.args) for x in subterms([whole.term])) <= MOST_OPS:
                found[op.results[0]] = whole
                if depends_on_rounding(whole.term):
                    leave(op.results[0])
                continue
            found[op.results[0]] = joined(_READ[type(op)], list(map(as_input, op.operands)))  # type: ignore[index]
        needed |= dict.fromkeys(op.operands)
    for value in (each for each in needed if each in found and found[each].ops > 1 and found[each].inputs):
        yield value.owner, found[value]  # type: ignore[misc]


def _within(variable: Term, ends: Range) -> list[Term]:
    return [call(op, variable, number(end)) for op, end in zip(("ge", "le"), ends, strict=True) if math.isfinite(end)]


def _build(term: Term, inputs: dict[str, Tensor], like: Tensor) -> Tensor:
    def meaning(each: Term, args: Sequence[Tensor]) -> Tensor:
        if each.op == NAME:
            return inputs[each.value]
        if not args:
            return full((), float_of(each.value) if each.op == NUMBER else CONSTANTS[each.op], like.dtype)
        return _BUILDERS[each.op](*args) if each.op in _BUILDERS else apply(ELEMENTWISE[each.op], *args)

    return evaluate(term, meaning).expand(*like.shape)


def _shown(term: Term, like: Tensor) -> str:
    """With each number as the shortest decimal of its float."""
    numbers = (each for each in subterms([term]) if each.op == NUMBER and abs(each.value) <= 1e38)
    return spell(substitute(term, {x: number(Fraction(str(like.dtype.numpy.type(float(x.value))))) for x in numbers}))


class MakeAccurate(Pass):
    """Rewrites elementwise formulas so that they lose fewer bits."""

    name = "make-accurate"
    takes = PARAMETRIC_GRAPH
    rules: Sequence[str] = ()
    #: For each distinct formula.
    seconds: float = MOST_SECONDS

    def apply_to(self, function: func.FuncOp) -> None:
        with needing("egraph", "accurate"):
            from tilewright.accuracy.remembering import improved
            from tilewright.graph.algebra.vocabulary import scalar_rules

        effort = Effort(seconds=self.seconds, rules=scalar_rules(tuple(self.rules)), lacking=_LACKING)
        range_of, replaced, changes = ranges_in(function), dict[SSAValue, SSAValue](), []
        for op, found in list(_formulas(function)):
            out, keys = Tensor(op.results[0]), list(map(name, names_in(found.term)))
            variables = dict(zip(keys, map(name, _VARIABLES), strict=False))
            bounds = (each for key, x in variables.items() for each in _within(x, range_of(found.inputs[key])))
            precondition = reduce(lambda a, b: call("and", a, b), bounds, call("TRUE"))
            body = substitute(found.term, variables)
            better = improved(Formula(tuple(_VARIABLES[: len(keys)]), body, out.dtype, precondition), effort)
            if better.body is not body:
                with building(op, op.location):
                    inputs = {x.value: Tensor(found.inputs[key]) for key, x in variables.items()}
                    replaced[out.value] = _build(better.body, inputs, out).value
                change = f"{_shown(body, out)} is now {_shown(better.body, out)}"
                changes.append(f"{describe(op.location) or 'an op'}: {change}; {better.verdict}")
        for old, new in reversed(replaced.items()):
            old.replace_all_uses_with(new)
        record(function, *changes or ["accurate: no formula could be improved, so the program is as it was"])
        rewrite(function)  # with no rules, it removes what is dead
