"""The meaning of TTIR's composite ops, as formulas of simpler ones. Halves are widened, and rounded once."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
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
from tilewright.graph.rewrite import Rules, rewrite
from tilewright.ir.functions import entries


@dataclass(frozen=True)
class Decompose(ModulePass):
    name = "decompose"

    #: The ops that the next pass has a better way to do.
    kept: tuple[type[Operation], ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in entries(op):
            rewrite(function, Rules({kind: each for kind, each in DECOMPOSITIONS.items() if kind not in self.kept}))
