"""The schedule interpreter: it turns each kernel's nests into loops over buffers, as its schedule says."""

import math
from collections.abc import Callable, Sequence
from dataclasses import field

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block

from tilewright.dtypes import INDEX, Shape, Size
from tilewright.errors import require
from tilewright.ir.definition import TEXT
from tilewright.ir.digest import DIGEST, digest
from tilewright.ir.functions import make_function
from tilewright.ir.passes import Level, Pass
from tilewright.ir.types import memref_type
from tilewright.loops.affine import Affine, flatten, variables
from tilewright.loops.arena import Arena, Place
from tilewright.loops.choose_schedules import apply_schedules
from tilewright.loops.ends import ends_in
from tilewright.loops.expr import LOAD, Access, Array, Expr, Storage, loads, rewrite, substitute
from tilewright.loops.flow_op import SCHEDULED_KERNELS
from tilewright.loops.group import within_row
from tilewright.loops.kernel import FusedKernel, fingerprint
from tilewright.loops.nest import Nest, new_array
from tilewright.loops.placement import bytes_of
from tilewright.loops.plan import Plan
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.scopes import Values
from tilewright.loops.spans import Span, at_most, each_step, each_tile
from tilewright.loops.stage import Spans, StageLoops
from tilewright.loops.vector_code import VectorCode, stored_type

_WHOLE_VECTORS = 16
FLUSH_DENORMALS = "tilewright.flush_denormals"
#: Spells ops such as ``math.exp`` as arithmetic that vectorizes. It is told whether the kernel flushes denormals.
Expand = Callable[[Expr, bool], Expr]


def _later(kernel: FusedKernel, nest: Nest) -> list[Access]:
    if nest.shape != kernel.rows:
        return []
    outside = {array.storage for array in kernel.arguments}
    after = [stage for stage in kernel.stages[kernel.stages.index(nest) + 1 :] if not stage.combiner]
    read = [load for stage in after for load in loads(stage.body) if load.data.array.storage in outside]
    written = kernel.result.at(*variables(kernel.rows)) if kernel.result.shape == nest.shape else None
    return [load.data for load in (*read, written) if load and not load.args]


def _scratch(code: VectorCode, kernel: FusedKernel, tile: Shape) -> dict[Storage, Array]:
    """A tile of each intermediate. One that is no longer read gives up its place, which keeps them all in the cache."""
    held = {
        stage.result.storage: new_array((*tile, *stage.shape[kernel.shared :]), stage.result.dtype)
        for stage in kernel.stages[:-1]
    }
    last_reader = {storage: stage for stage in kernel.stages for storage in stage.reads}
    arena, places = Arena(), dict[Storage, Place]()
    for stage in kernel.stages[:-1]:
        places[stage.result.storage] = arena.take(bytes_of(held[stage.result.storage].storage))
        for storage in (each for each in stage.reads if each in held and last_reader[each] is stage):
            arena.give_back(places[storage])
    memory = [code.scratch(arena.size)] if held else []
    for storage, array in held.items():
        type, operands = (
            memref_type(array.size, stored_type(array.dtype)),
            [*memory, code.constant(arena.offset(places[storage]))],
        )
        code.buffers[array.storage] = code.add(memref.ViewOp.create(operands=operands, result_types=[type]), 0)[0]
    return held


def _furthest(code: VectorCode, end: Expr, tile: Spans, size: Size) -> Affine:
    """The largest end in a tile of rows, as whole vectors, from 1 to the size."""

    def over(dim: int, indices: dict[int, Affine], most: Values) -> Values:
        if dim == len(tile):
            return [code.apply("arith.maxsi", INDEX, *most, code.emit(substitute(end, indices).to(INDEX)))]
        return each_step(code, tile[dim], 1, lambda at, _, most: over(dim + 1, indices | {dim: at}, most), most)

    largest = code.counter(over(0, {}, [code.constant(1)])[0], size + 1)
    return at_most(code, (largest + _WHOLE_VECTORS - 1) // _WHOLE_VECTORS * _WHOLE_VECTORS, Affine(size), size + 1)


def _stages(code: VectorCode, kernel: FusedKernel, plan: Plan, tile: Spans, expand: Expand) -> None:
    """Builds every stage for one tile. Each but the last writes to scratch memory of the tile's size."""
    rows, sizes = kernel.stages[-1].shape[: kernel.shared], tuple(span.size for span in tile)
    row = flatten(tuple(index - span.start for index, span in zip(variables(rows), tile, strict=True)), sizes)
    scratch = _scratch(code, kernel, sizes)

    def place(array: Array, offset: Affine) -> tuple[Array, Affine]:
        if array.storage not in scratch:
            return array, offset
        return scratch[array.storage], row * (array.size // math.prod(rows)) + within_row(offset, rows, array.size)

    def lower(expr: Expr) -> Expr:
        if expr.op == LOAD:
            array, offset = place(expr.data.array, expr.data.offset)
            return array.at_offset(offset, *expr.args)
        return expr

    code.scopes[-1].floor = len(code.scopes) - 1  # no load may move ahead of the stage that stores its value
    ends, length = ends_in(kernel), None
    for number, (nest, stage_plan) in enumerate(zip(kernel.stages, plan.stages, strict=True)):
        spans = (*tile, *(Span.whole(extent) for extent in nest.extents[kernel.shared :]))
        if ends and (dim := ends.dims.get(number)) is not None:
            length = length or _furthest(code, rewrite(ends.end, lower), tile, spans[dim].size)
            spans = (*spans[:dim], spans[dim]._replace(length=length), *spans[dim + 1 :])
        target = place(nest.result, flatten(variables(nest.shape), nest.shape))
        later = _later(kernel, nest) if "later" in stage_plan.prefetch else ()
        body = expand(rewrite(nest.body, lower), plan.flush_denormals)
        StageLoops(code, nest, stage_plan, body, *target, later).build(spans, stage_plan.tiles)


def _loops(block: Block, kernel: FusedKernel, plan: Plan, expand: Expand, policy: LoopPolicy) -> None:
    arrays = [*kernel.arguments, kernel.result]
    code = VectorCode(block, policy.cache_line_bytes)
    code.buffers.update(zip((array.storage for array in arrays), block.args, strict=True))

    def serial(tile: Spans, loops: Sequence[tuple[int, int]]) -> None:
        if loops:
            (dim, size), *inner = loops
            each_tile(code, tile[dim], size, lambda span: serial((*tile[:dim], span, *tile[dim + 1 :]), inner))
        else:
            _stages(code, kernel, plan, tile, expand)

    spans = [Span.whole(extent) for extent in arrays[-1].shape[: kernel.shared]]
    tasks = plan.tiles[: plan.parallel]
    with code.parallel([spans[dim].count(size) for dim, size in tasks] or [1]) as counters:
        for (dim, size), counter in zip(tasks, counters, strict=False):
            spans[dim] = spans[dim].tile(code, size, code.counter(counter, spans[dim].count(size)))
        serial(tuple(spans), plan.tiles[plan.parallel :])


class Sink:
    """Takes each kernel as soon as it is loops, so that machine code can be made while the others are built."""

    def reuse(self, name: str, digest: str) -> bool:
        """Whether it already has the code for a kernel with that digest, which is then left empty."""
        return False

    def add(self, kernel: func.FuncOp) -> None:
        pass


class ApplySchedule(Pass):
    """Turns each kernel that has a schedule into vector loops."""

    name = "apply-schedule"
    takes = SCHEDULED_KERNELS
    gives = Level("vector loops", SCHEDULED_KERNELS.dialects, is_formal=True)
    policy: LoopPolicy
    expand: Expand
    sink: Sink = field(default_factory=Sink)
    #: Whether each row of a product's register tile is one long vector, which a later compiler cuts up.
    joins_vectors: bool = False

    def _function(self, name: str, kernel: FusedKernel, plan: Plan) -> func.FuncOp:
        require(not plan.blocks and not plan.warps, "has an occupancy, which is for a GPU")
        for nest, stage in zip(kernel.stages, plan.stages, strict=True) if self.joins_vectors else ():
            if nest.panel and (last := len(nest.shape) - 1) in stage.widths:
                stage.widths[last] *= stage.unrolls.pop(last, 1)
        arrays, key = [*kernel.arguments, kernel.result], digest(f"{fingerprint(kernel, exact=True)} {plan}")
        block = Block(arg_types=[memref_type(array.size, stored_type(array.dtype)) for array in arrays])
        if is_new := not self.sink.reuse(name, key):
            _loops(block, kernel, plan, self.expand, self.policy)
        function = make_function(name, block, [])
        function.attributes[DIGEST] = TEXT.encode(key)
        if plan.flush_denormals:
            function.attributes[FLUSH_DENORMALS] = UnitAttr()
        if is_new:
            self.sink.add(function)
        return function

    def apply(self, module: ModuleOp) -> None:
        apply_schedules(module, self._function)
