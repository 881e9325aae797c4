"""A structured op that has a sparse operand, as one formula for each output. It never runs as a loop over points."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from xdsl.ir import SSAValue
from xdsl.ir.affine import AffineDimExpr

from tilewright.dtypes import BOOL, I64
from tilewright.errors import UnsupportedError
from tilewright.frontends.linalg import semiring
from tilewright.frontends.linalg.arith import FORMULAS
from tilewright.frontends.linalg.nest import Nest, Operand
from tilewright.frontends.linalg.reductions import Reduction, reduction_in
from tilewright.frontends.mlir.encodings import encoding_in, is_empty, stored_as
from tilewright.frontends.mlir.table import Source, op_name
from tilewright.graph.simplify import splat
from tilewright.graph.sparse.fills import identity
from tilewright.ir import sparse, ttir
from tilewright.ir.tensor import Tensor, where

#: The combiners that a sparse kernel has.
_FOLDS = {
    **dict.fromkeys(("arith.addf", "arith.addi", "arith.subf", "arith.subi"), ttir.Sum),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), ttir.Max),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), ttir.Min),
    "arith.ori": ttir.ReduceOr,
    "arith.andi": ttir.ReduceAnd,
}
_KNOWN = "arith.addf, addi, maximumf, minimumf, maxsi or minsi, or ori or andi of i1"
_TO_DENSE = "\n  hint: sparse_tensor.convert gives a dense tensor, if one is meant"
#: Gives the lanes of some of the body's values, over the whole nest.
Evaluate = Callable[[Sequence[SSAValue]], list[Tensor]]


def _loops(operand: Operand, number: int) -> list[int]:
    loops = [each.position for each in operand.indices if isinstance(each, AffineDimExpr)]
    if len(set(loops)) < len(operand.indices):
        raise UnsupportedError(
            f"operand {number} needs a loop of its own for each index, as any sparse operand and its outs do{_TO_DENSE}"
        )
    return loops


class _Output:
    def __init__(self, source: Source, nest: Nest, number: int) -> None:
        self._nest, self._number, self._type = nest, number, source.op.results[number].type
        self._initial = nest.outputs[number].tensor
        self._kept = _loops(nest.outputs[number], len(nest.inputs) + number)
        self._omitted = [dim for dim in range(len(nest.extents)) if dim not in self._kept]
        #: What fills the out, if one number does.
        self._start = 0 if is_empty(self._initial) else splat(self._initial)

    def _fold(self, op: type, terms: Tensor) -> Tensor:
        """The terms are put in the output's order first, so that a conversion can sit on the reduction itself."""
        ordered = terms.expand(*self._nest.extents).permute(*self._kept, *self._omitted)
        return ordered.reduce(op, range(len(self._kept), ordered.rank)) if self._omitted else ordered

    def _reduced(self, reduction: Reduction, evaluate: Evaluate) -> Tensor:
        total = self._fold(_FOLDS[reduction.combiner], reduce(operator.mul, evaluate(reduction.factors)))
        total = stored_as(total, self._type)
        if self._start == identity(_FOLDS[reduction.combiner], total.dtype):
            return -total if reduction.combiner.startswith("arith.sub") else total
        combined: Tensor = FORMULAS[reduction.combiner].function(self._initial, total)
        return combined

    def _custom(self, evaluate: Evaluate) -> Tensor:
        """``sparse_tensor.reduce`` starts from its identity, and counts only the terms that are there."""
        body, encoding = self._nest.body, encoding_in(self._type)
        op, carried = body.maker(body.results[self._number]), body.arguments[len(self._nest.inputs) + self._number]
        assert op is not None
        terms = [each for each in op.operands[:2] if each is not carried]
        fold = _FOLDS.get(combiner := semiring.combiner_of(op))
        is_known = fold and (fold in ttir.PREDICATES) == (self._initial.dtype is BOOL) and "sub" not in combiner
        if not (fold and is_known and len(op.operands) == 3 and len(terms) == 1 and carried.has_one_use()):
            raise UnsupportedError(
                f"{semiring.REDUCE} must be all that reads the out, and have a region of one {_KNOWN}"
            )
        term, first = evaluate([terms[0], op.operands[2]])
        if first.size != 1:
            raise UnsupportedError(f"{semiring.REDUCE} needs an identity from outside the body")
        if self._kept and (self._start is None or self._start != (0 if encoding else splat(first))):
            raise UnsupportedError(f"{semiring.REDUCE} needs an out that is empty, or dense and full of its identity")
        if encoding and len(self._kept) > 1 and fold is not ttir.Sum:
            raise UnsupportedError(
                f"{semiring.REDUCE} by {combiner} would form a dense result\n"
                "  hint: give it a dense out that is full of its identity"
            )
        has, neutral = semiring.presence(terms[0], term), identity(fold, term.dtype)
        total = self._fold(fold, where(has, term, neutral))
        if splat(first) == neutral == 0 and fold is ttir.Sum:
            return total
        total = total if encoding and len(self._kept) > 1 else sparse.convert(total, None)
        whole: Tensor = FORMULAS[combiner].function(first.reshape(), total)
        if not encoding:
            return whole
        return where(sparse.convert(self._fold(ttir.Sum, has.to(I64)), encoding) > 0, whole, 0)

    def value(self, evaluate: Evaluate) -> Tensor:
        body = self._nest.body
        result = body.results[self._number]
        if (op := body.maker(result)) and op_name(op) == semiring.REDUCE:
            return self._custom(evaluate)
        if (reduction := reduction_in(self._nest, self._number)) and reduction.combiner in _FOLDS:
            return self._reduced(reduction, evaluate)
        if math.prod(self._nest.extents[dim] for dim in self._omitted) != 1:
            raise UnsupportedError(
                f"with a sparse operand, a reduction must be by one {_KNOWN}; and in f16 or bf16, fastmath<reassoc>"
                + _TO_DENSE
            )
        (lanes,) = evaluate([result])
        return lanes.expand(*self._nest.extents).permute(*self._kept, *self._omitted).reshape(*self._initial.shape)


def sparse_results(source: Source, nest: Nest, evaluate: Evaluate) -> list[Tensor]:
    """The importer then stores each as its type says."""
    for number, (operand, given) in enumerate(zip(nest.inputs, source.op.operands, strict=False)):
        if encoding_in(given.type):
            _loops(operand, number)
    if nest.body.makes_tensors or nest.body.checks:
        raise UnsupportedError(f"with a sparse operand, its body must work on scalars and assert nothing{_TO_DENSE}")
    return [_Output(source, nest, number).value(evaluate) for number in range(len(nest.outputs))]
