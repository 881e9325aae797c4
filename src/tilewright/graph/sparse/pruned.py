"""Products whose weights are mostly zeros become sparse kernels. Const-eval then packs each weight's entries once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import BlockArgument, Operation

from tilewright.dtypes import I32
from tilewright.graph import const_eval
from tilewright.graph.sparse.forms import PRODUCTS
from tilewright.graph.sparse.outline import outline
from tilewright.ir import sparse
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import MAIN
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.sizes import expression_of, is_symbolic
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, building
from tilewright.runtime.arrays import Array
from tilewright.runtime.encoding import Encoding


class Candidate(NamedTuple):
    """A product of a weight matrix and something that changes."""

    op: TableOp
    #: Which operand the weight is, and which of its dimensions the result keeps.
    side: int
    kept: int

    @property
    def weight(self) -> Tensor:
        return Tensor(self.op.operands[self.side])

    @property
    def vectors(self) -> int:
        """How many it multiplies, in the example."""
        count = Tensor(self.op.results[0]).size // self.weight.shape[self.kept]
        return in_force().example(expression_of(count)) if is_symbolic(count) else count


def candidates(function: func.FuncOp) -> Iterator[Candidate]:
    fixed = const_eval.fixed_values(function)
    for op in function.body.block.ops:
        sides = [side for side, each in enumerate(op.operands[:2]) if each in fixed] if isinstance(op, PRODUCTS) else []
        if isinstance(op, TableOp) and len(sides) == 1:
            weight, is_turned = Tensor(op.operands[sides[0]]), op.settings[("transpose_a", "transpose_b")[sides[0]]]
            if weight.rank == 2 and weight.dtype.is_float and not is_symbolic(weight.shape) and weight.size:
                yield Candidate(op, sides[0], sides[0] ^ is_turned)


def densities(function: func.FuncOp, run: Callable[[ModuleOp, Sequence[int]], Sequence[Array]]) -> list[float]:
    """For each candidate. ``run`` calls a module on the function's arguments that have those positions.

    A weight may be a formula, as the product with a mask that ``torch.nn.utils.prune`` leaves.
    """
    weights = [each.weight for each in candidates(function)]
    needed, pending = set[object](), [each.value.owner for each in weights]
    while pending:
        if isinstance(op := pending.pop(), Operation) and op not in needed:
            needed.add(op)
            pending += [each.owner for each in op.operands]
    ops = [op for op in function.body.block.ops if op in needed]
    read = (*(each.value for each in weights), *(each for op in ops for each in op.operands))
    taken = [each for each in dict.fromkeys(read) if isinstance(each, BlockArgument)]
    counter = const_eval.outline(MAIN, taken, ops, [each.value for each in weights], public=True)
    end = counter.body.block.last_op
    assert end
    with building(end, UNKNOWN_LOC):
        end.operands = [Tensor(each).ne(0).to(I32).sum(1).value for each in end.operands]
    counter.update_function_type()
    counts = run(ModuleOp([counter]), [each.index for each in taken]) if weights else []
    return [int(count.sum()) / weight.size for count, weight in zip(counts, weights, strict=True)]


class SparsifyWeights(Pass):
    """Leaves out the zeros of the weights that have enough of them."""

    name = "sparsify-weights"
    takes = PARAMETRIC_GRAPH
    #: Which of the function's `candidates`, by their numbers.
    products: Collection[int] = ()

    def apply_to(self, function: func.FuncOp) -> None:
        chosen = [each for number, each in enumerate(candidates(function)) if number in self.products]
        for each in chosen:
            op, side, kept = each
            encoding = Encoding.narrowest(Encoding.compressed((kept, 1 - kept)).levels, each.weight.shape)
            with building(op, op.location):
                op.operands[side] = sparse.convert(each.weight, encoding).value
        # There is room for every element, since the weight may be written. Memory that is not used is not touched.
        outline(function, lambda: max(each.weight.size for each in chosen))
