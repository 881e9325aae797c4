"""Unrolls the loops of recurrent layers, for a device that has no control flow and would leave them to its host."""

from xdsl.dialects import func, scf

from tilewright.graph.rewrite import rewrite
from tilewright.ir.passes import Pass
from tilewright.ir.scan import SCAN, unroll_scan
from tilewright.ir.tensor import building


class UnrollScans(Pass):
    """Writes out each step of a recurrent layer."""

    name = "unroll-scans"

    def apply_to(self, function: func.FuncOp) -> None:
        block = function.body.block
        loops = [op for op in block.ops if isinstance(op, scf.WhileOp) and SCAN in op.attributes]
        for loop in loops:
            with building(loop, loop.location):
                for old, new in zip(loop.results, unroll_scan(loop), strict=True):
                    old.replace_all_uses_with(new.value)
            block.erase_op(loop)
        if loops:
            rewrite(function)  # with no rules, it removes what is dead
