"""The pass that turns each kernel's nests into a block's work, as its schedule says."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import require
from tilewright.ir import block
from tilewright.ir.definition import INT64, TEXT
from tilewright.ir.digest import DIGEST, digest
from tilewright.ir.passes import Level, Pass
from tilewright.loops.affine import flatten, variables
from tilewright.loops.blocks.formula import formula_of
from tilewright.loops.blocks.tiles import TileCode
from tilewright.loops.choose_schedules import apply_schedules
from tilewright.loops.expr import Expr
from tilewright.loops.flow_op import SCHEDULED_KERNELS
from tilewright.loops.kernel import FusedKernel, fingerprint
from tilewright.loops.plan import Plan
from tilewright.loops.scopes import Values

_LARGEST_TILE = 1 << 16


def _require_tiles(name: str, plan: Plan, kernel: FusedKernel) -> None:
    has_more = any(x.widths or x.unrolls or x.prefetch or list(x.order) != sorted(x.order) for x in plan.stages)
    require(
        not has_more and not plan.flush_denormals,
        f"for {name} has transforms for a CPU; a GPU takes tiles and occupancy",
    )
    for tiles in plan.tiles, *(stage.tiles for stage in plan.stages):
        require(
            len(dict(tiles)) == len(tiles), f"for {name} tiles a dimension twice, and a block has one tile along each"
        )
        require(all(size & size - 1 == 0 for _, size in tiles), f"for {name} needs tiles whose sizes are powers of two")
    *earlier, last = ([dim for dim, _ in stage.tiles] for stage in plan.stages)
    are_reduced = all(
        dim >= len(nest.shape) for dims, nest in zip(earlier, kernel.stages, strict=False) for dim in dims
    )
    require(
        are_reduced and all(dim >= kernel.shared for dim in last),
        f"for {name} tiles a stage along a dimension that follows its reader's",
    )


def block_function(name: str, kernel: FusedKernel, plan: Plan, expand: Callable[[Expr], Expr]) -> func.FuncOp:
    """The shared dimensions make the grid. A block loops over any others."""
    _require_tiles(name, plan, kernel)
    sizes, result = [dict(plan.tiles + stage.tiles) for stage in plan.stages], kernel.result
    body, loops, _ = formula_of(kernel, lambda stage, dim: sizes[stage].get(dim, 1))
    grid = [*(dim for dim in range(kernel.shared) if dim not in dict(plan.tiles)), *dict(plan.tiles)]
    code = TileCode([each.storage for each in (*kernel.arguments, result)], loops, grid)
    body, inner = expand(body), range(kernel.shared, len(result.shape))

    def write(_: Values) -> Values:
        with code.within(inner):
            code.fold_within([body])
            code.write(result.storage, flatten(variables(result.shape), result.shape), code.value(body))
        return []

    code.fold_within([body])
    code.repeat(inner, write, [])
    function = code.function(name)
    types: Any = (value.type for op in function.walk() for value in op.results)
    largest = max(math.prod(axis.size for axis in type.data.axes) for type in types)
    require(largest <= _LARGEST_TILE, f"would make a tile of {largest:,} elements, and the most is {_LARGEST_TILE:,}")
    function.attributes |= {
        key: INT64.encode(x) for key, x in ((block.OCCUPANCY, plan.blocks), (block.WARPS, plan.warps)) if x
    }
    function.attributes[DIGEST] = TEXT.encode(digest(f"{fingerprint(kernel, exact=True)} {plan}"))
    return function


class ToBlocks(Pass):
    """Turns each kernel that has a schedule into the work of one block of a GPU's grid."""

    name = "to-blocks"
    takes = SCHEDULED_KERNELS
    gives = Level("blocks", SCHEDULED_KERNELS.dialects, is_formal=True)
    #: Spells the math ops that the target lacks.
    expand: Callable[[Expr], Expr]

    def apply(self, module: ModuleOp) -> None:
        apply_schedules(module, lambda name, kernel, plan: block_function(name, kernel, plan, self.expand))
