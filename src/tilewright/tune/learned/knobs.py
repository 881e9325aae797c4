"""A kernel's knobs as a series of decisions. An agent is told what each choice does, and not which is the default."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func

from tilewright.ir import schedule
from tilewright.ir.definition import TableOp
from tilewright.loops.constraints import Constraints
from tilewright.loops.draft import ceil
from tilewright.loops.expr import loads
from tilewright.loops.kernel import kernel_of
from tilewright.loops.knobs import Point, choices_of, formula_of
from tilewright.tune.learned.decisions import CHOICE_FEATURES, MOST_CHOICES, Decision, DecisionStage
from tilewright.tune.learned.graphs import BOUND, Edge, Features, Graph, GraphBuilder, Kind, magnitude

#: For each transform that cuts a loop, the setting that says into how much.
_AMOUNTS = {schedule.Tile: "size", schedule.Vectorize: "width", schedule.Unroll: "factor"}
_IN_BODIES = schedule.Vectorize, schedule.Unroll, schedule.Prefetch
#: A choice's row has five numbers for each of these, from the first column on.
_SHARED_TILE, _STAGE_TILE, _VECTOR, _COPIES = range(4)
_FIRST_CUT, _FIRST_TOTAL, _HELD, _FIRST_OF_ORDER = 6, 26, 35, 36


class _Transform(NamedTuple):
    op: type[TableOp]
    stage: int | None
    dim: int | None
    formulas: dict[str, Any]
    knobs: frozenset[str]


class _Cut(NamedTuple):
    transform: _Transform
    kind: int
    #: The points that one step takes; those of the tile around it; and those of the whole dimension.
    step: int
    around: int
    extent: int


class Setting(NamedTuple):
    """A knob that has been given its choice of that number, with what the agent was told of the choice."""

    name: str
    number: int
    row: Features


def _waste(extent: int, step: int) -> float:
    return 1 - extent / (ceil(extent, step) * step)


class Knobs:
    def __init__(self, function: func.FuncOp, sequence: schedule.Sequence, threads: int) -> None:
        kernel = kernel_of(function)
        assert kernel is not None
        self.sequence, self._function, self._kernel, self._threads = sequence, function, kernel, threads
        #: A long list is thinned out evenly.
        self.choices = {name: x[:: ceil(len(x), MOST_CHOICES)] for name, x in choices_of(sequence).items()}
        self._constraints = Constraints(sequence, self.choices)
        ops = (op for op in sequence.body.block.ops if not isinstance(op, schedule.Knob | schedule.Constraint))
        self._transforms = [self._read(op) for op in ops if isinstance(op, TableOp) and op.name.startswith("schedule.")]
        in_bodies = {name for each in self._transforms if each.op in _IN_BODIES for name in each.knobs}
        in_bodies -= {name for each in self._transforms if each.op is schedule.Tile for name in each.knobs}
        self.stages = {
            name: DecisionStage.BODIES if name in in_bodies else DecisionStage.LOOPS for name in self.choices
        }
        #: The knobs, as they are to be set.
        self.order = sorted(self.choices, key=self.stages.__getitem__)
        #: Until they are set, every loop counts as parallel, and as being in its place.
        moving = (each for each in self._transforms if each.op in (schedule.Interchange, schedule.Parallelize))
        self._unmoved = {name: self.choices[name][-1] for each in moving for name in each.knobs}
        self._nodes: dict[str, int] = {}
        self._options: dict[tuple[int, ...], tuple[Features, Any]] = {}

    def _read(self, op: TableOp) -> _Transform:
        formulas = {key: formula_of(op, key) for key in op.SETTINGS}
        stage, dim = formulas.pop("stage", None), formulas.pop("dim", None)
        knobs = frozenset(name for each in formulas.values() for name in self._constraints.names(each))
        return _Transform(type(op), stage, dim, formulas, knobs)

    @cached_property
    def graph(self) -> Graph:
        """The kernel, with its transforms joined to its loops, and its knobs to those."""
        builder, names = GraphBuilder(), self._constraints.names
        whole = builder.add(self._function)
        for name, choices in self.choices.items():
            uses = (
                f"{x.op.name}.{key}" for x in self._transforms for key in x.formulas if name in names(x.formulas[key])
            )
            self._nodes[name] = builder.node(
                Kind.KNOB, uses, list(map(magnitude, (len(choices), *choices[:: len(choices) - 1 or 1])))
            )
        for each in self._transforms:
            numbers = [magnitude(x) for x in each.formulas.values() if isinstance(x, int)]
            node = builder.node(Kind.TRANSFORM, [each.op.name], [each.stage is None, *numbers])
            for name in sorted(each.knobs):
                builder.edge(Edge.SETS, self._nodes[name], node)
            nests = builder.nests if each.stage is None else [builder.nests[each.stage]]
            for changed in [nest if each.dim is None else loops[each.dim] for nest, loops in nests] or [whole]:
                builder.edge(Edge.CHANGES, node, changed)
        return builder.finish()

    def _cuts(self, point: Point) -> Iterator[_Cut]:
        tiles, widths = dict[tuple[int | None, int], int](), dict[tuple[int | None, int], int]()
        for each in (each for each in self._transforms if each.op in _AMOUNTS):
            assert each.dim is not None
            amount, loop = (
                max(self._constraints.value(each.formulas[_AMOUNTS[each.op]], point), 1),
                (each.stage, each.dim),
            )
            extent = self._kernel.stages[each.stage or 0].extents[each.dim]
            around = min(tiles.get(loop) or tiles.get((None, each.dim), extent), extent)
            if each.op is schedule.Tile:
                kind, step = _SHARED_TILE if each.stage is None else _STAGE_TILE, amount
                tiles[loop] = amount
            elif each.op is schedule.Vectorize:
                kind, step = _VECTOR, widths.setdefault(loop, amount)
            else:
                kind, step = _COPIES, amount * widths.get(loop, 1)
            yield _Cut(each, kind, step, around, extent)

    def _fullness(self, name: str, point: Point) -> list[float]:
        """Of each capacity that the knob draws on, such as the registers or a cache."""
        bounds = (x.holds.data for x in self._constraints.all if name in self._constraints.names(x.holds))
        sides = ([self._constraints.value(each, point) for each in x.operands] for x in bounds if x.kind == "<=")
        return [max(used, 1) / max(room, 1) for used, room in sides]

    def _setting(self, op: type[TableOp], key: str, point: Point, default: Any) -> Any:
        """Of a transform of the shared loops."""
        found = (each.formulas[key] for each in self._transforms if each.op is op and each.stage is None)
        return self._constraints.value(next(found, default), point)

    def _innermost(self, order: _Transform, point: Point, shared: Sequence[_Cut]) -> list[float]:
        """Of the loop that an interchange leaves there: its steps, and how far apart the memory of two of them lies."""
        nest = self._kernel.stages[order.stage or 0]
        if order.stage is None:
            dim, steps = shared[-1].transform.dim or 0, ceil(shared[-1].extent, shared[-1].step)
        else:
            dim = self._constraints.value(order.formulas["order"], point)[max(len(nest.shape), 1) - 1]
            steps = next((each.step for each in shared if each.transform.dim == dim), nest.extents[dim])
        operands = [load.data for load in loads(nest.body)]
        reused = sum(each.array.size for each in operands if each.offset.stride(dim) == 0)
        stride = max((abs(each.offset.stride(dim) or 0) for each in operands), default=0)
        return [1, *(2 * magnitude(each) for each in (steps, reused, stride, math.prod(nest.shape[dim + 1 :])))]

    def _row(self, name: str, point: Point) -> Features:
        """What the knob's value does, with the knobs that are still open as `options` completes them."""
        row, value, cuts = np.zeros(CHOICE_FEATURES, np.float32), point[name], list(self._cuts(point))
        row[:_FIRST_CUT] = 1, 2 * magnitude(value), value == 0, value == 1, value & (value - 1) == 0, value % 2
        for cut in (each for each in cuts if name in each.transform.knobs):
            sizes = (2 * magnitude(each) for each in (cut.step, cut.around / cut.step))
            wastes = (2 * _waste(each, cut.step) for each in (cut.around, cut.extent))
            row[_FIRST_CUT + 5 * cut.kind :][:5] = 1, *sizes, *wastes
        shared = [each for each in cuts if each.kind == _SHARED_TILE]
        moved = [shared[place] for place in self._setting(schedule.Interchange, "order", point, ())]
        shared[: len(moved)] = moved
        for order in (each for each in self._transforms if each.op is schedule.Interchange and name in each.knobs):
            row[_FIRST_OF_ORDER:] = self._innermost(order, point, shared)
        parallel = shared[: self._setting(schedule.Parallelize, "loops", point, 0)]
        tasks = math.prod(ceil(each.extent, each.step) for each in parallel)
        points = sum(math.prod(each.extents) for each in self._kernel.stages)
        stages = {each.transform.stage for each in cuts if name in each.transform.knobs}
        held = math.prod(each.step for each in cuts if each.kind == _COPIES and each.transform.stage in stages)
        totals = [2 * magnitude(tasks), tasks == 1, 2 * _waste(tasks, self._threads), 2 * magnitude(points / tasks) - 3]
        if shares := self._fullness(name, point):
            totals += [1, 2 * max(shares), math.log2(max(shares)) / 4, 2 * min(shares), math.log2(min(shares)) / 4]
        row[_FIRST_TOTAL : _FIRST_TOTAL + len(totals)], row[_HELD] = totals, 2 * magnitude(held)
        return row.clip(-BOUND, BOUND)

    def point(self, settings: Sequence[Setting]) -> dict[str, int]:
        return {each.name: self.choices[each.name][each.number] for each in settings}

    def options(self, settings: Sequence[Setting]) -> tuple[Features, Any]:
        """For each choice of the next knob: its row, and whether the other knobs can then meet the constraints."""
        if (key := tuple(each.number for each in settings)) not in self._options:
            name, known = self.order[len(settings)], self.point(settings)
            points = [self._constraints.complete(known | {name: x}, self._unmoved) for x in self.choices[name]]
            rows = [self._row(name, each) if each else np.zeros(CHOICE_FEATURES, np.float32) for each in points]
            self._options[key] = np.array(rows), np.array([each is not None for each in points])
        return self._options[key]

    def decision(self, settings: Sequence[Setting]) -> Decision:
        graph, name = self.graph, self.order[len(settings)]
        settled = [(self._nodes[each.name], each.row) for each in settings]
        return Decision(self.stages[name], graph, self._nodes[name], self.options(settings)[0], settled)

    def choose(self, settings: Sequence[Setting], number: int) -> Setting:
        return Setting(self.order[len(settings)], number, self.options(settings)[0][number])

    def refusal(self, settings: Sequence[Setting], number: int) -> str | None:
        choices = self.choices[name := self.order[len(settings)]]
        if number >= len(choices):
            return f"the knob {name} has only {len(choices)} choices"
        if self.options(settings)[1][number]:
            return None
        broken = self._constraints.broken_by(self.point(settings) | {name: choices[number]})
        return f"{name} = {choices[number]} breaks {'; and '.join(map(str, broken))}"
