"""The meaning of TTIR's composite ops, as formulas of simpler ones. Halves are widened, and rounded once."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.graph.decompose import (  # noqa: F401
    activations,
    attention,
    caches,
    collectives,
    generation,
    images,
    indices,
    kernels,
    norms,
    reductions,
)
from tilewright.graph.decompose.table import DECOMPOSITIONS as DECOMPOSITIONS
from tilewright.graph.rewrite import rewrite
from tilewright.ir.functions import entries


class Decompose(ModulePass):
    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in entries(op):
            rewrite(function, DECOMPOSITIONS)
