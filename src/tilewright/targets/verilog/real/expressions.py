"""Recovers real expressions from float code: whole sums, and whole functions of one variable."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from tilewright.dtypes import F64
from tilewright.errors import UnsupportedError
from tilewright.loops.expr import CHECK, CONSTANT, GUARD, LOAD, WITHIN, Expr, constant, make, replaced, select, walk
from tilewright.targets.verilog.real import kernels as real
from tilewright.targets.verilog.real.kernels import ARGUMENT, FUNCTION, SUM, TOTAL

if TYPE_CHECKING:
    from tilewright.targets.verilog.arithmetic.functions import FunctionUnit

_TABLED = {
    f"math.{x}"
    for x in [
        "acos",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "cbrt",
        "cos",
        "erf",
        "erfc",
        "exp",
        "expm1",
        "log",
        "log1p",
        "powf",
        "sin",
        "tan",
        "tanh",
    ]
}
_COSTLY = {*_TABLED, "math.sqrt", "arith.divf"}
_RATIONAL = tuple(f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg"))
_PLAIN = {"arith.mulf": real.MUL, "arith.divf": real.DIV, "math.sqrt": real.SQRT, "arith.negf": real.NEG}
_PLAIN |= {"math.absf": real.ABS, "arith.maximumf": real.MAX, "arith.minimumf": real.MIN, "arith.cmpf": real.COMPARE}
_ON_INTEGERS = "addi subi muli andi ori xori maxsi minsi maxui minui cmpi extsi extui trunci index_cast select"
_KEPT = {LOAD, CONSTANT, GUARD, TOTAL, ARGUMENT, *(f"arith.{name}" for name in _ON_INTEGERS.split())}
LOOKUP = "a lookup by an index that is data"
_WHY = {CHECK: LOOKUP}
_WHY |= dict.fromkeys(("arith.fptosi", "arith.fptoui"), "a conversion to an integer")
_OF_TWO_TERMS: dict[tuple[int, ...], str] = {(1, 1): real.ADD, (2, 1): real.FMA}
VARIABLE = make(ARGUMENT, (), F64)


class Function(NamedTuple):
    #: Ordinary ops on `VARIABLE`.
    body: Expr
    #: Once its formats are known.
    unit: "FunctionUnit | None" = None

    @property
    def is_smooth(self) -> bool:
        """Whether samples of it can be trusted. With more, it might have a peak that lies between two of them."""
        ops = [x for x in walk(self.body) if x.op not in (CONSTANT, ARGUMENT, *_RATIONAL)]
        within = {x.op for each in ops for arg in each.args for x in walk(arg)} - {CONSTANT, ARGUMENT, "arith.negf"}
        is_root = [x.op for x in ops] == ["math.sqrt"]
        return len(ops) == 1 and ops[0].op in _COSTLY and within <= {"arith.mulf", *["arith.addf"] * is_root}

    @property
    def name(self) -> str:
        names = [x.op.removeprefix("math.") for x in walk(self.body) if x.op in _COSTLY - {"arith.divf"}]
        return "_".join(sorted(set(names))) or "ratio"


def check_supported(body: Expr) -> None:
    for x in walk(body):
        is_known = x.op in (*_KEPT, *_PLAIN, *_TABLED, "arith.addf", "arith.subf", "arith.sitofp", "arith.uitofp")
        if not is_known or (x.op in _TABLED and sum(a.op != CONSTANT for a in x.args) > 1):
            raise UnsupportedError(
                f"{_WHY.get(x.op, x.op)}{' of two variables' * (x.op in _TABLED)} has no hardware form"
            )


def as_real(x: Expr) -> Expr:
    """For `rewrite`, once the tensors are f64: no float is rounded any more."""
    if x.op in ("arith.extf", "arith.truncf"):
        return x.args[0]
    if x.op == WITHIN:
        return select(x.args[0] < x.args[1], *x.args[2:])
    if x.op == "arith.bitcast" or not x.dtype.is_float:
        return x
    if x.op == "arith.divf" and x.args[1].op == CONSTANT and 0 < abs(x.args[1].data) < math.inf:
        return x.args[0] * float(1 / x.args[1].data)
    if x.op == "math.powf" and x.args[1] is constant(2, F64):
        return x.args[0] * x.args[0]
    return make(x.op, x.args, F64, x.data)


class Recovery:
    def __init__(self, roots: Sequence[Expr], *, joins_functions: bool = True) -> None:
        """Unless it ``joins_functions``, each op such as ``exp`` is a function by itself."""
        self._uses = Counter([*roots, *(arg for x in {x for root in roots for x in walk(root)} for arg in x.args)])
        self._joins, self._source, self.real = joins_functions, cache(self._find_source), cache(self._real)

    def _find_source(self, x: Expr) -> tuple[Expr, bool]:
        """The deepest float that it alone depends on, and whether a costly op lies between the two."""
        found = [self._source(arg) for arg in x.args if arg.op != CONSTANT]
        if x.op in (LOAD, GUARD) or len(sources := {each for each, _ in found}) != 1 or not found[0][0].dtype.is_float:
            return x, False
        return sources.pop(), x.op in _COSTLY or any(is_costly for _, is_costly in found)

    def _variable_of(self, x: Expr) -> Expr | None:
        """If it is to be one function."""
        if not self._joins:
            return next(arg for arg in x.args if arg.op != CONSTANT) if x.op in _TABLED else None
        source, is_costly = self._source(x)
        is_operator = x.op in _PLAIN and all(arg is source or arg.op == CONSTANT for arg in x.args)
        return source if is_costly and x.dtype.is_float and not is_operator else None

    def _is_own(self, x: Expr, *ops: str) -> bool:
        return x.op in ops and self._uses[x] == 1 and not self._variable_of(x)

    def factors(self, x: Expr) -> tuple[Expr, ...]:
        return tuple(map(self.real, x.args if self._is_own(x, "arith.mulf") else [x]))

    def _terms(self, x: Expr, *, is_negated: bool = False) -> Iterator[tuple[Expr, ...]]:
        for number, arg in enumerate(x.args):
            negates = is_negated ^ (x.op == "arith.negf" or (x.op == "arith.subf" and number == 1))
            if self._is_own(arg, "arith.addf", "arith.subf", "arith.negf"):
                yield from self._terms(arg, is_negated=negates)
            else:
                first, *others = self.factors(arg)
                opposite = constant(-first.data, F64) if first.op == CONSTANT else make(real.NEG, (first,), F64)
                yield opposite if negates else first, *others

    def _real(self, x: Expr) -> Expr:
        if variable := self._variable_of(x):
            return make(FUNCTION, (self.real(variable),), F64, Function(replaced(x, variable, VARIABLE)))
        if x.op in ("arith.addf", "arith.subf"):
            terms = sorted(self._terms(x), key=len, reverse=True)
            op = _OF_TWO_TERMS.get(counts := tuple(map(len, terms)), SUM)
            return make(op, sum(terms, ()), F64, (counts, 0) if op == SUM else None)
        if x.op in ("arith.sitofp", "arith.uitofp"):
            return make(
                real.CONVERT, tuple(map(self.real, x.args)), F64, "signed" if x.op == "arith.sitofp" else "unsigned"
            )
        return make(_PLAIN.get(x.op, x.op), tuple(map(self.real, x.args)), x.dtype, x.data)


def combiner_of(op: str) -> str:
    return SUM if op == "arith.addf" else _PLAIN.get(op, op)
