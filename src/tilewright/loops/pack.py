"""Gives each contraction its right operand in panels, so that its innermost loop reads memory in order."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import DType, Shape
from tilewright.loops.affine import ZERO, flatten, variables
from tilewright.loops.expr import Array, Expr, Storage, constant, guard, rewrite, substitute
from tilewright.loops.kernel import Kernel
from tilewright.loops.nest import Flow, Nest, Step, contraction, new_array, weight_only
from tilewright.runtime.arrays import Array as Values

#: The columns in a panel, given the operand's columns and the type of the sums.
PanelWidth = Callable[[int, DType], int]
_FEWEST_ROWS = 8  # with fewer rows to share it, packing at each call costs more than it saves


class Panels(NamedTuple):
    """A right operand of ``shape``, which is its batch, depth and columns, in panels of ``width`` columns."""

    source: Storage
    shape: tuple[int, int, int]
    width: int

    def fill(self, values: Values) -> Values:
        padded = np.pad(values.reshape(self.shape), [(0, 0), (0, 0), (0, -self.shape[2] % self.width)])
        return np.ascontiguousarray(padded.reshape(*self.shape[:2], -1, self.width).swapaxes(1, 2))


def repacked(kernel: Kernel, widths: Sequence[int]) -> tuple[Kernel, dict[Storage, Panels]]:
    """The kernel with a new argument for each stage's packed operand, and how each of those is laid out."""
    stages, made = list(kernel.stages), dict[Storage, Panels]()
    for number, (nest, width) in enumerate(zip(kernel.stages, widths, strict=True)):
        if nest.panel and (found := contraction(nest)):
            last, right, depth = len(nest.shape) - 1, found.right, math.prod(nest.reduction)
            columns, column = nest.shape[last], variables(nest.shape)[last]
            rows = -(-columns // nest.panel) * depth
            batch, row = (
                -(-right.data.array.size // (rows * nest.panel)),
                right.data.offset.substitute({last: ZERO}) // nest.panel,
            )
            array = new_array((batch, -(-columns // width), depth, width), right.dtype)
            load = array.at_offset(flatten((row // rows, column // width, row % rows, column % width), array.shape))
            body = rewrite(nest.body, lambda expr, old=right, new=load: new if expr is old else expr)  # type: ignore[misc]
            stages[number] = replace(nest, body=body, panel=width)
            made[array.storage] = Panels(right.data.array.storage, (batch, depth, columns), width)
    read = {storage for stage in stages for storage in stage.reads}
    arguments = [
        Array(storage, (storage.size,))
        for storage in (*(each.storage for each in kernel.arguments), *made)
        if storage in read
    ]
    return Kernel(arguments, stages, kernel.shared), made


def pack(flow: Flow, weights: set[Storage], panel_width: PanelWidth, chosen: Mapping[Storage, int]) -> Flow:
    """``chosen`` has the widths that schedules have asked for, by the contraction's result."""
    static = weight_only(flow, weights)
    packed: dict[tuple[Expr, Shape], Array] = {}
    steps: list[Step] = []

    def with_panels(nest: Nest, right: Expr) -> Nest:
        *outer, columns = nest.shape
        last, width = len(outer), chosen.get(nest.result.storage) or panel_width(columns, nest.result.dtype)
        batch = sorted(dim for dim in right.data.offset.variables if dim < last)
        shape = (*(outer[dim] for dim in batch), -(-columns // width), *nest.reduction, width)
        i = variables(shape)
        column = i[len(batch)] * width + i[-1]
        indices = dict(zip(batch, i, strict=False)) | dict(enumerate((column, *i[len(batch) + 1 : -1]), last))
        body = guard(columns - 1 - column, substitute(right, indices), constant(0, right.dtype))
        if (body, shape) not in packed:
            packed[body, shape] = new_array(shape, right.dtype)
            steps.append(Nest(packed[body, shape], body, location=nest.location, pinned=True))
        j = variables(nest.extents)
        panel = packed[body, shape].at(*(j[dim] for dim in batch), j[last] // width, *j[last + 1 :], j[last] % width)
        return replace(nest, body=rewrite(nest.body, lambda expr: panel if expr is right else expr), panel=width)

    for step in flow.steps:
        if isinstance(step, Nest) and step.combiner and (found := contraction(step := step.squeezed())):
            varying = found.right.data.offset.variables
            rows = math.prod(size for dim, size in enumerate(step.shape) if dim not in varying)
            if found.right.data.array.storage in static or rows >= _FEWEST_ROWS:
                step = with_panels(step, found.right)
        steps.append(step)
    return replace(flow, steps=steps)
