"""The meaning of TTIR's composite ops, as formulas of simpler ones. Halves are widened, and rounded once."""

from xdsl.dialects import func
from xdsl.ir import Operation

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
from tilewright.ir.passes import Pass


class Decompose(Pass):
    """Spells composite ops out."""

    name = "decompose"
    #: The ops that the next pass has a better way to do.
    kept: tuple[type[Operation], ...] = ()

    def apply_to(self, function: func.FuncOp) -> None:
        rewrite(function, Rules({kind: each for kind, each in DECOMPOSITIONS.items() if kind not in self.kept}))
