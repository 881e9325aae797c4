"""Reads a schedule's transform ops into what they ask of each loop, and refuses one that is not legal."""

import math
from dataclasses import dataclass, field
from typing import Any

from tilewright.errors import require
from tilewright.ir import schedule
from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.knobs import Point, transforms
from tilewright.loops.nest import Nest, contraction
from tilewright.loops.sizes import ceildiv, modest

# These limits bound the size of a kernel's code, whatever its schedule's own constraints allow.
WIDEST = 512
_MOST_COPIES = 256
_MOST_LANES = 4096
_MOST_LOOPS = 24
_MOST_AHEAD = 1 << 16
_MOST_TASKS = 1 << 31


@dataclass
class StagePlan:
    order: tuple[int, ...]
    panel: int
    #: The dimension and size of each loop over tiles, outermost first.
    tiles: list[tuple[int, int]] = field(default_factory=list)
    widths: dict[int, int] = field(default_factory=dict)
    unrolls: dict[int, int] = field(default_factory=dict)
    prefetch: tuple[str, ...] = ()
    ahead: int = 0

    def step(self, dim: int) -> int:
        return self.widths.get(dim, 1) * self.unrolls.get(dim, 1)


@dataclass
class Plan:
    stages: list[StagePlan]
    tiles: list[tuple[int, int]] = field(default_factory=list)
    parallel: int = 0
    flush_denormals: bool = False
    #: As in ``schedule.occupy``.
    blocks: int = 0
    warps: int = 0


def _add_tile(tiles: list[tuple[int, int]], around: list[tuple[int, int]], dim: int, size: int) -> None:
    outer = [each for tiled, each in around if tiled == dim]
    require(not outer or outer[-1] % size == 0, f"needs a size that divides the tile around it, not {size}")
    require(len(around) < _MOST_LOOPS, f"would make more than {_MOST_LOOPS} loops")
    tiles.append((dim, size))


def _apply_shared(plan: Plan, kernel: FusedKernel, op: TableOp, settings: dict[str, Any]) -> None:
    if isinstance(op, schedule.Tile):
        require(not any(each.tiles for each in plan.stages), "must come before the stages' tiles")
        _add_tile(plan.tiles, plan.tiles, settings["dim"], settings["size"])
    elif isinstance(op, schedule.Interchange):
        count = len(plan.tiles)
        require(sorted(settings["order"]) == list(range(count)), f"must list each of the {count} shared loops once")
        require(len(dict(plan.tiles)) == count, "needs loops over distinct dimensions")
        require(not plan.parallel, "must come before parallelize")
        plan.tiles = [plan.tiles[position] for position in settings["order"]]
    elif isinstance(op, schedule.Parallelize):
        plan.parallel = settings["loops"]
        loops = dict(plan.tiles[: plan.parallel])
        require(len(loops) == plan.parallel, "needs that many loops, over distinct dimensions")
        tasks = math.prod(ceildiv(modest(kernel.rows[dim]), size) for dim, size in loops.items())
        require(tasks < _MOST_TASKS, f"would make {tasks:,} tasks, and the most is {_MOST_TASKS - 1:,}")
    elif isinstance(op, schedule.Occupy):
        plan.blocks, plan.warps = settings["blocks"], settings["warps"]
        require(0 <= plan.blocks <= 32 and plan.warps in (0, 4, 8), "takes up to 32 blocks, of 4 or 8 warps")
    else:
        require(any(contraction(stage) for stage in kernel.products), "needs a contraction of floats")
        plan.flush_denormals = True


def _apply_to_stage(plan: Plan, stage: StagePlan, nest: Nest, op: TableOp, settings: dict[str, Any]) -> None:
    rank, depth, dim = len(nest.shape), len(nest.extents), settings.get("dim", 0)
    if isinstance(op, schedule.Tile):
        _add_tile(stage.tiles, plan.tiles + stage.tiles, dim, settings["size"])
    elif isinstance(op, schedule.Pack):
        require(nest.panel, "needs a contraction whose right operand is packed")
        stage.panel = settings["width"]
    elif isinstance(op, schedule.Interchange):
        stage.order = settings["order"]
        legal = sorted(stage.order[:rank]) + sorted(stage.order[rank:]) == list(range(depth))
        require(legal, f"must list each of the {depth} dimensions once, and keep reductions inside")
    elif isinstance(op, schedule.Vectorize):
        stage.widths |= {dim: settings["width"]} if settings["width"] > 1 else {}
        is_legal = len(stage.widths) <= 1 and dim >= rank - 1
        require(is_legal, "takes one dimension: the result's last, or a reduced one")
    elif isinstance(op, schedule.Unroll):
        stage.unrolls[dim] = settings["factor"]
    else:
        require(contraction(nest), "needs a contraction")
        require(0 <= settings["ahead"] <= _MOST_AHEAD, f"can fetch from 0 to {_MOST_AHEAD:,} terms ahead")
        stage.prefetch = tuple(what for what in ("right", "later") if settings[what])
        stage.ahead = settings["ahead"]
    copies = math.prod(stage.unrolls.values())
    require(copies <= _MOST_COPIES, f"would make {copies:,} copies of the body, and the most is {_MOST_COPIES}")
    require(copies * math.prod(stage.widths.values()) <= _MOST_LANES, f"would hold over {_MOST_LANES:,} values at once")


def _apply(plan: Plan, kernel: FusedKernel, op: TableOp, settings: dict[str, Any]) -> None:
    number = settings.get("stage")
    require(number is None or 0 <= number < len(kernel.stages), f"has no stage {number}")
    depth = kernel.shared if number is None else len(kernel.stages[number].extents)
    require("dim" not in settings or 0 <= settings["dim"] < depth, f"has no dimension {settings.get('dim')}")
    require(all(settings.get(key, 1) > 0 for key in ("size", "width", "factor")), "needs a positive size")
    require(settings.get("width", 1) <= WIDEST, f"takes a width of at most {WIDEST}")
    if number is None:
        _apply_shared(plan, kernel, op, settings)
    else:
        _apply_to_stage(plan, plan.stages[number], kernel.stages[number], op, settings)


def read_plan(sequence: schedule.Sequence, kernel: FusedKernel, changed: Point | None = None) -> Plan:
    plan = Plan([StagePlan(tuple(range(len(stage.extents))), stage.panel) for stage in kernel.stages])
    for op, settings in transforms(sequence, changed):
        with blaming(op.name, op.location):
            _apply(plan, kernel, op, settings)
    return plan


def is_packed_for(plan: Plan, kernel: FusedKernel) -> bool:
    return [stage.panel for stage in plan.stages] == [nest.panel for nest in kernel.stages]
