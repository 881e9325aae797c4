"""The meaning of TTIR's composite ops, as formulas of simpler ones. Halves are widened, and rounded once."""

from functools import partial

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.graph.decompose.table import DECOMPOSITIONS as DECOMPOSITIONS
from tilewright.graph.rewrite import rewrite
from tilewright.ir import ttir
from tilewright.ir.functions import functions
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass

from . import activations, attention, caches, collectives, host_ops, images, norms, reductions  # noqa: F401


class Decompose(Pass):
    """Spells composite ops out."""

    name = "decompose"
    takes = PARAMETRIC_GRAPH
    #: The ops that the next pass has a better way to do.
    kept: tuple[type[Operation], ...] = ()
    attending: attention.Attending = attention.PLAINLY

    def apply(self, module: ModuleOp) -> None:
        rules = DECOMPOSITIONS.only(*DECOMPOSITIONS.keys() - self.kept)
        if ttir.Attention in rules:
            rules[ttir.Attention] = [partial(attention.attention, how=self.attending)]
        for function in functions(module):
            rewrite(function, rules)
