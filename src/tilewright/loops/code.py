"""Builds scalar and structured ops from expressions."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from xdsl.dialects import arith, builtin, cf, scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Region, SSAValue

from tilewright.dtypes import BOOL, INDEX, DType, Number
from tilewright.ir.definition import INT64, TEXT
from tilewright.ir.parameters import dialect as param
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.types import scalar_attribute, value_type
from tilewright.ir.upstream import PREDICATE_NAMES, SCALAR_OPS
from tilewright.loops.expr import CHECK, CONSTANT, GUARD, PARAMETER, RARELY, VALUE, WITHIN, Expr, constant, select
from tilewright.loops.scopes import ScopedBuilder, Values
from tilewright.runtime.status import Status

#: On a ``cf.assert``: the `Status` that its failure gives, in the place of its message.
STATUS = "tilewright.status"
#: On an assertion that may be dropped with the value that it guards. Any other must hold wherever it stands.
IF_USED = "tilewright.if_used"
#: On an ``scf.parallel`` whose bounds come at run time: the formula for their product.
TASKS = "tilewright.tasks"
#: As the name of a parameter: how many threads the call has.
THREADS = "tilewright.threads"


@cache
def _predicate(op: str, name: str) -> Attribute:
    return builtin.IntegerAttr(PREDICATE_NAMES[op].index(name), 64)


def lanes_of(value: SSAValue) -> int:
    """The length of a vector, or 0 for a scalar."""
    return value.type.shape.data[0].data if type(value.type) is builtin.VectorType else 0


class Code(ScopedBuilder):
    def constant(self, value: Number, dtype: DType = INDEX) -> SSAValue:
        """Or a size that comes at run time."""
        if is_symbolic(value):
            return self.emit(constant(value, dtype))
        return self.pure(arith.ConstantOp, (), value_type(dtype), value=scalar_attribute(value, dtype))

    def apply(self, op: str, dtype: DType, *operands: SSAValue, predicate: str | None = None) -> SSAValue:
        """A scalar op by name, on scalars or on vectors of one length."""
        type = value_type(dtype, lanes_of(operands[-1]))
        if op == "arith.bitcast" and type == operands[0].type:
            return operands[0]  # only the sign changes, and these types have none
        properties: dict[str, Any] = {"predicate": _predicate(op, predicate)} if predicate else {}
        return self.pure(SCALAR_OPS[op], operands, type, **properties)

    def _built(self, expr: Expr) -> SSAValue | None:
        return next((scope.built[expr] for scope in reversed(self.scopes) if expr in scope.built), None)

    def emit(self, expr: Expr) -> SSAValue:
        """With its math spelled out, an expression can be deeper than Python's stack."""
        stack = [expr]
        while (value := self._built(expr)) is None:
            top = stack[-1]
            needed = () if top.op == GUARD else top.args[::2] if top.op == RARELY else top.args
            if waiting := next((arg for arg in needed if self._built(arg) is None), None):
                stack.append(waiting)
            else:
                built = self._build(top)
                self.scopes[-1].built[stack.pop()] = built
        return value

    def emit_here(self, expr: Expr) -> SSAValue:
        """For a costly value that is seldom needed: none of its ops leaves the innermost scope."""
        before, self._pinned = self._pinned, len(self.scopes) - 1
        value = self.emit(expr)
        self._pinned = before
        return value

    def _build(self, expr: Expr) -> SSAValue:
        if expr.op == CONSTANT:
            return self.constant(expr.data, expr.dtype)
        if expr.op == PARAMETER:
            return self.pure(param.Value, (), value_type(INDEX), of=TEXT.encode(expr.data))
        if expr.op == VALUE:
            value: SSAValue = expr.data
            return value
        if expr.op == WITHIN:
            place, end, inside, outside = expr.args
            return self.emit(select(place < end, inside, outside))
        if expr.op == CHECK:
            condition, value = map(self.emit, expr.args)
            is_status = isinstance(expr.data, Status)
            self.add(assertion := cf.AssertOp(self._all(condition), expr.data.name.lower() if is_status else expr.data))
            assertion.attributes |= {STATUS: INT64.encode(expr.data)} if is_status else {IF_USED: UnitAttr()}
            return self.apply("arith.select", expr.dtype, condition, value, self.emit(constant(0, expr.dtype)))
        return self.apply(expr.op, expr.dtype, *map(self.emit, expr.args), predicate=expr.data)

    def _all(self, condition: SSAValue) -> SSAValue:
        return condition

    def loop(
        self,
        count: int | SSAValue,
        body: Callable[[SSAValue, Values], Values],
        carried: Values,
        first: SSAValue | None = None,
    ) -> Values:
        """Runs ``body(counter, carried)``, which gives the values to carry on. It counts from ``first``, or 0."""
        types = [value_type(INDEX), *(value.type for value in carried)]
        with self.scope(types, guarded=not isinstance(count, int) or count < 1) as block:
            self.add(scf.YieldOp(*body(block.args[0], list(block.args[1:]))))
        bounds = (
            first or self.constant(0),
            count if isinstance(count, SSAValue) else self.constant(count),
            self.constant(1),
        )
        results = [value.type for value in carried]
        return self.add(scf.ForOp.create(operands=[*bounds, *carried], result_types=results, regions=[Region(block)]))

    def branch(self, condition: SSAValue, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
        regions = []
        for arm in (then, otherwise):
            with self.scope(guarded=True) as block:
                self.add(scf.YieldOp(*(results := arm())))
            regions.append(Region(block))
        return self.add(scf.IfOp.create(operands=[condition], result_types=[r.type for r in results], regions=regions))

    @contextmanager
    def parallel(self, counts: Sequence[int]) -> Iterator[Values]:
        """The tasks of a kernel, which has exactly one such loop, as its last op."""
        with self.scope([value_type(INDEX)] * len(counts), guarded=True) as block:
            yield list(block.args)
            self.add(scf.ReduceOp())
        zeros, ones = [self.constant(0)] * len(counts), [self.constant(1)] * len(counts)
        self.add(op := scf.ParallelOp(zeros, [self.constant(count) for count in counts], ones, Region(block)))
        if is_symbolic(counts):
            op.attributes[TASKS] = INT64.of(math.prod(counts))

    def not_negative(self, value: SSAValue) -> SSAValue:
        return self.apply("arith.cmpi", BOOL, value, self.constant(0), predicate="sge")
