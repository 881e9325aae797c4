"""Default schedules, from a model of a GPU: its multiprocessors, their registers and their shared memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from xdsl.ir import Operation

from tilewright.dtypes import F32
from tilewright.ir import schedule
from tilewright.ir.parameters.sizes import most
from tilewright.loops.blocks.folds import Product, product_in
from tilewright.loops.blocks.formula import FOLD, READ, FreeLoops, formula_of
from tilewright.loops.draft import Draft, Formula, product
from tilewright.loops.expr import Expr, walk
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.sizes import ceildiv, typical_extent

Sizes = Mapping[int, int]
_RUN = 32  # elements that memory delivers at full speed
_WINDOW = 8  # a reduction this short is a plain loop
_WIDEST = 256
# In cycles, for one multiprocessor.
_BYTES_PER_CYCLE, _STEP_CYCLES, _START_CYCLES, _RESULTS_PER_CYCLE = 40, 60, 2000, 16
_PLAIN_FLOPS = 128
_MOST_SEARCHED = 5  # loops of products, whose sizes are tried in every combination


class GpuModel(NamedTuple):
    multiprocessors: int
    #: For one multiprocessor: its shared memory, and its operations on halves in a cycle.
    shared_bytes: int
    half_flops: int
    #: The most warps that can share one product's tile.
    warps: int
    #: The f32 sums in a warp's registers; the warps of a product that has no matrix unit; and such a unit's f32 rate.
    sums_per_warp: int = 4096
    plain_warps: int = 1
    single_flops: int = 0
    #: The tiles of a product's operands that are in shared memory at once, with a matrix unit and without.
    stages: float = 4.5
    plain_stages: float = 13.5
    #: Of a product's tile: the rows that a matrix unit needs for its full rate, the shortest side, and the most terms.
    full_rows: int = 64
    fewest_lanes: int = 16
    most_terms: int = _WIDEST
    #: The elements in the tile of a map, and in that of a reduction.
    map_tile: int = 1024
    fold_tile: int = 4096
    #: Whether a schedule says how many blocks and warps a multiprocessor holds.
    takes_occupancy: bool = True


def _padded(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


class _Problem:
    """A kernel's loops at their typical extents. Each ``strain`` halves what a block may hold in registers."""

    def __init__(self, kernel: FusedKernel, gpu: GpuModel, strain: int) -> None:
        self.gpu, self._strain, self.free = gpu, strain, FreeLoops()
        body, loops, self.origins = formula_of(kernel)
        self.nodes, self.rank, self.grid = list(walk(body)), len(kernel.result.shape), range(kernel.shared)
        self.extents = [typical_extent(loop.extent) for loop in loops]
        self.widest = [
            _padded(int(min(most(loop.extent), 2 * extent))) for loop, extent in zip(loops, self.extents, strict=True)
        ]
        self.folds = [x for x in self.nodes if x.op == FOLD]
        self.products = {x: found for x in self.folds if (found := product_in(x, self.free))}
        tiles = (self.free[x] for x in self.nodes if not any(x is fold.args[0] for fold in self.products))
        terms = (self.free[x].union(x.data.loops) for x in self.folds if x not in self.products)
        #: The loops of each value that a block holds.
        self.tiles = {*tiles, *terms, frozenset(range(self.rank))}

    def steps(self, loops: Iterable[int], sizes: Sizes) -> int:
        return math.prod(ceildiv(self.extents[number], sizes.get(number, 1)) for number in loops)

    def largest(self, sizes: Sizes) -> int:
        return max(math.prod(sizes.get(number, 1) for number in loops) for loops in self.tiles)

    def _contiguous(self) -> list[int]:
        """The loops that walk the larger operands, and the result, element by element."""
        reads = [x for x in self.nodes if x.op == READ]
        sizes = [self.steps(self.free[x], {}) for x in reads]
        large = [x.data.offset for x, size in zip(reads, sizes, strict=True) if 4 * size >= max(sizes)]
        found = [n for offset in large for n in sorted(offset.variables) if offset.stride(n) in (1, -1)]
        is_large = 4 * self.steps(range(self.rank), {}) >= max(sizes, default=0)
        return list(dict.fromkeys([*found, *[self.rank - 1] * (self.rank > 0 and is_large)]))

    def plain_sizes(self) -> Sizes:
        """Runs of memory first, then all of a block's own loops, and then as many rows as leave enough blocks."""
        sizes, contiguous = dict.fromkeys(range(len(self.extents)), 1), self._contiguous()
        room = max((self.gpu.fold_tile if self.folds else self.gpu.map_tile) >> self._strain, 1)

        def grow(number: int, widest: float = math.inf) -> None:
            while sizes[number] < min(widest, self.widest[number]):
                wider = sizes | {number: 2 * sizes[number]}
                leaves_few = self.steps(self.grid, wider) < 2 * self.gpu.multiprocessors and number in self.grid
                if self.largest(wider) > room or (
                    leaves_few and widest > _RUN and self.largest(sizes) >= self.gpu.map_tile // 4
                ):
                    return
                sizes.update(wider)

        for number in contiguous:
            grow(number, _RUN)
        inner = [n for n in reversed(sizes) if n not in self.grid and (n < self.rank or self.extents[n] > _WINDOW)]
        for number in *(n for n in contiguous if n not in self.grid), *inner, *reversed(self.grid):
            grow(number)
        return sizes

    def _rate(self, fold: Expr) -> float:
        dtype = self.products[fold].dtype
        if dtype.bits == 16 or (dtype is F32 and fold.data.tf32):
            return self.gpu.half_flops * 16 / dtype.bits
        return (dtype is F32 and self.gpu.single_flops) or _PLAIN_FLOPS * 32 / dtype.bits

    @property
    def is_plain(self) -> bool:
        """Whether a product has no matrix unit for its type."""
        return any(self._rate(fold) <= _PLAIN_FLOPS for fold in self.products)

    def roles(self, fold: Expr) -> tuple[int, int, int]:
        """The loops of a product's rows, columns and terms that a tile spans."""
        rows, columns = (
            max(loops, key=lambda n: (min(self.extents[n], self.gpu.full_rows), n)) for loops in self.products[fold][2:]
        )
        return rows, columns, fold.data.loops[-1]

    def _tiles(self, sizes: Sizes) -> Iterator[tuple[Expr, Product, int, int, int]]:
        for fold, found in self.products.items():
            rows, columns, terms = (sizes[number] for number in self.roles(fold))
            yield fold, found, rows, columns, terms

    def sums(self, sizes: Sizes) -> int:
        return sum(m * n * fold.dtype.bytes // F32.bytes for fold, _, m, n, _ in self._tiles(sizes))

    def _fits(self, sizes: Sizes) -> bool:
        """Without matrix units, the operands pass through registers too."""
        warps = (
            self.gpu.plain_warps
            if self.is_plain
            else self.gpu.warps
            if len(self.products) == 1
            else min(self.gpu.warps, 4)
        )
        staged = sum((m + n) * k * found.dtype.bytes for _, found, m, n, k in self._tiles(sizes))
        room = (
            self.gpu.shared_bytes
            * min(len(self.products), 2)
            / (self.gpu.plain_stages if self.is_plain else self.gpu.stages)
        )
        fits = all(k <= self.gpu.most_terms for *_, k in self._tiles(sizes))
        fits &= self.sums(sizes) << self._strain <= warps * self.gpu.sums_per_warp and staged << self._strain <= room
        return fits and self.largest(sizes) <= self.gpu.warps * self.gpu.sums_per_warp

    def _cycles(self, sizes: Sizes) -> float:
        cycles = _START_CYCLES + self.sums(sizes) / _RESULTS_PER_CYCLE
        for fold, found, m, n, k in self._tiles(sizes):
            rate = self._rate(fold)
            # Plain arithmetic waits for shared memory, unless each thread has many sums to use an operand for.
            rate *= min(m / self.gpu.full_rows if rate > _PLAIN_FLOPS else math.sqrt(m * n) / self.gpu.full_rows, 1)
            step = max(2 * m * n * k / rate, (m + n) * k * found.dtype.bytes / _BYTES_PER_CYCLE) + _STEP_CYCLES
            around = {
                n for outer in self.folds if not self.free[fold].isdisjoint(outer.data.loops) for n in self.free[outer]
            }
            cycles += step * self.steps({*self.free[fold], *fold.data.loops, *around} - {*self.grid}, sizes)
        return cycles * ceildiv(self.steps(self.grid, sizes), self.gpu.multiprocessors)

    def choices(self, number: int, least: int = 0, widest: int = _WIDEST) -> list[int]:
        least, top = least or self.gpu.fewest_lanes, min(self.widest[number], widest)
        return [1 << power for power in range(min(least, top).bit_length() - 1, top.bit_length())]

    def product_sizes(self) -> Sizes:
        """The quickest by estimate that fits. Rows go below a matrix unit's only if nothing else does."""
        roles = list(map(self.roles, self.products))
        numbers = sorted({number for each in roles for number in each})
        for fewest_rows in self.gpu.fewest_lanes if self.is_plain else self.gpu.full_rows, self.gpu.fewest_lanes:
            options = [
                self.choices(n, fewest_rows if n in (x[0] for x in roles) else self.gpu.fewest_lanes) for n in numbers
            ]
            candidates = [dict(zip(numbers, each, strict=True)) for each in itertools.product(*options)]
            if fitting := list(filter(self._fits, candidates)):
                return min(fitting, key=self._cycles)
        return candidates[0]


def default_schedule(kernel: FusedKernel, gpu: GpuModel, *, strain: int = 0) -> Iterable[Operation]:
    """A schedule is right for any sizes. Where those come at run time, it is the one that suits typical ones."""
    problem, draft = _Problem(kernel, gpu, strain), Draft()
    smallest = {n: min(problem.widest[n], gpu.fewest_lanes) for x in problem.products for n in problem.roles(x)}
    has_products = 0 < len(smallest) <= _MOST_SEARCHED and problem.largest(smallest) <= gpu.sums_per_warp
    sizes = problem.product_sizes() if has_products else problem.plain_sizes()
    names = {
        n: role
        for fold in reversed(problem.products)
        for n, role in zip(problem.roles(fold), ("rows", "columns", "terms"), strict=True)
    }
    tiles: dict[int, Formula] = {}
    for number, size in sizes.items():
        if size > 1:
            is_named = list(names.values()).count(names.get(number)) == 1  # type: ignore[arg-type]
            choices = problem.choices(number) if has_products else problem.choices(number, max(size // 8, 1), 8 * size)
            tiles[number] = draft.knob(names[number] if is_named else f"tile_{number}", size, choices)
    for loops in sorted(map(sorted, problem.tiles)):
        if sum(isinstance(tiles.get(number), str) for number in loops) > 1:
            elements = product(*(tiles.get(number, 1) for number in loops))
            draft.fit(
                elements,
                gpu.warps * gpu.sums_per_warp if has_products else 4 * gpu.fold_tile,
                "a tile fits the registers",
            )
    grid = [number for number in problem.grid if number in tiles]
    # Blocks that run together then share the larger operand of a product.
    for number in sorted(grid, key=lambda n: -problem.steps([n], sizes)) if has_products else grid:
        draft.add(schedule.Tile, dim=number, size=tiles[number])
    draft.add(schedule.Parallelize, loops=len(grid))
    for (stage, dim), number in sorted(problem.origins.items()):
        if number in tiles and number not in problem.grid:
            draft.add(schedule.Tile, stage=stage, dim=dim, size=tiles[number])
    if has_products and gpu.takes_occupancy and not problem.is_plain:
        is_large, is_many = (
            problem.sums(sizes) > 4 * gpu.sums_per_warp,
            problem.steps(problem.grid, sizes) > 2 * gpu.multiprocessors,
        )
        blocks = draft.knob("blocks", 2 if is_many and not is_large and not strain else 1, (1, 2, 3, 4))
        draft.add(schedule.Occupy, blocks=blocks, warps=draft.knob("warps", 8 if is_large else 4, (4, 8)))
    return draft.ops
