"""Gives each contraction its right operand in panels, so that its innermost loop reads memory in order.

Before fusion, such an operand gets a copy of its own, with no layout yet. Once the nests are grouped and each kernel's
schedule has said how wide its panels are, the copy and the load of it are rewritten to that width.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.dtypes import Shape
from tilewright.loops.affine import variables
from tilewright.loops.expr import Array, Expr, Storage, constant, guard, replaced, substitute
from tilewright.loops.group import Group
from tilewright.loops.nest import Call, Flow, Nest, Step, contraction, new_array, weight_only
from tilewright.loops.normalize import normalize
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.sizes import at_least, ceildiv, typical

_LONG_SUM = 1024


def _batch(nest: Nest, right: Expr) -> list[int]:
    """The result's dimensions, but for the last, along which the right operand varies."""
    return sorted(dim for dim in right.data.offset.variables if dim < len(nest.shape) - 1)


def _with_right(nest: Nest, old: Expr, new: Expr, panel: int) -> Nest:
    return replace(nest, body=replaced(nest.body, old, new), panel=panel)


def _is_like_a_panel(nest: Nest, right: Expr, width: int) -> bool:
    """Whether the operand is a long and narrow matrix, whose rows already follow one another."""
    last, columns = len(nest.shape) - 1, nest.shape[-1]
    strides = [right.data.offset.stride(dim) for dim in (last, len(nest.extents) - 1)]
    return strides == [1, columns] and at_least(2 * width, columns) and at_least(nest.reduction[-1], _LONG_SUM)


def copy_operands(flow: Flow, weights: set[Storage], policy: LoopPolicy, packs: str) -> Flow:
    """A copy's dimensions are the batch, then those that are summed over, then the columns."""
    static, copies, steps = weight_only(flow, weights), dict[tuple[Expr, Shape], Array](), list[Step]()

    def with_copy(nest: Nest, right: Expr, width: int) -> Nest:
        last = len(nest.shape) - 1
        dims = [*_batch(nest, right), *range(last + 1, len(nest.extents)), last]
        shape = tuple(nest.extents[dim] for dim in dims)
        if (key := (substitute(right, dict(zip(dims, variables(shape), strict=True))), shape)) not in copies:
            copies[key], count = new_array(shape, right.dtype), len(nest.reduction) + 1
            steps.append(Nest(copies[key], key[0], location=nest.location, pinned=True, panel=width, packed_dims=count))
        return _with_right(nest, right, copies[key].at(*(variables(nest.extents)[dim] for dim in dims)), width)

    for step in flow.steps:
        if (
            isinstance(step, Nest)
            and step.combiner
            and not step.panel
            and (found := contraction(step := step.squeezed()))
        ):
            varying, width = (
                found.right.data.offset.variables,
                policy.panel_width(typical(step.shape[-1]), found.sum_type),
            )
            rows = math.prod(size for dim, size in enumerate(step.shape) if dim not in varying)
            is_reused = typical(rows) >= policy.fewest_packed_rows and not _is_like_a_panel(step, found.right, width)
            if width and (
                found.right.data.array.storage in static or packs == "all" or (packs == "reused" and is_reused)
            ):
                step = with_copy(step, found.right, width)
        steps.append(step)
    return replace(flow, steps=steps)


def reading_panels(nest: Nest, width: int, storage: Storage | None = None) -> tuple[Nest, Array]:
    """The contraction with its right operand in panels of that width; and that operand, by default a new one."""
    found, i, last = contraction(nest), variables(nest.extents), len(nest.shape) - 1
    assert found
    batch = _batch(nest, found.right)
    shape = (*(nest.shape[dim] for dim in batch), ceildiv(nest.shape[last], width), *nest.reduction, width)
    array = Array(storage, shape) if storage else new_array(shape, found.right.dtype)
    load = array.at(*(i[dim] for dim in batch), i[last] // width, *i[last + 1 :], i[last] % width)
    return _with_right(nest, found.right, load, width), array


def _writing_panels(group: Group, width: int, storage: Storage) -> Group:
    """The group ends in a copy. A width of 0 leaves that in rows."""
    *earlier, copy = group.stages
    if width:
        first, columns = len(copy.shape) - copy.packed_dims, copy.shape[-1]
        i = variables(shape := (*copy.shape[:first], ceildiv(columns, width), *copy.shape[first:-1], width))
        column = i[first] * width + i[-1]
        element = substitute(copy.body, dict(enumerate((*i[:first], *i[first + 1 : -1], column))))
        copy = replace(
            copy, result=Array(storage, shape), body=guard(columns - 1 - column, element, constant(0, storage.dtype))
        )
    copy = replace(copy, panel=0, packed_dims=0)
    return Group([*earlier, copy], group.rows) if earlier else Group([copy := normalize(copy)], copy.shape)


def lay_out(groups: Sequence[Group | Call], widths_for: Callable[[Group], Sequence[int]]) -> list[Group | Call]:
    """``widths_for`` gives each stage's width. Readers go first, and a copy is made for each of their widths."""
    ends = (each.stages[-1] for each in groups if isinstance(each, Group))
    layouts: dict[Storage, dict[int, Storage]] = {end.result.storage: {} for end in ends if end.packed_dims}

    def reader(nest: Nest, width: int) -> Nest:
        copies = [storage for storage in nest.reads if storage in layouts]
        if copies and not contraction(nest):  # a formula has been fused in for its left operand
            layouts[copies[0]][0] = copies[0]
            return replace(nest, panel=0)
        for copy in copies:
            nest, array = reading_panels(nest, width, layouts[copy].get(width))
            layouts[copy][width] = array.storage
        return nest

    done: list[Group | Call] = []
    for each in reversed(groups):
        if isinstance(each, Call):
            done.append(each)
            continue
        wanted = layouts.get(each.stages[-1].result.storage)
        for group in [_writing_panels(each, *pair) for pair in wanted.items()] if wanted else [each]:
            if any(stage.panel for stage in group.stages):
                group = Group(list(map(reader, group.stages, widths_for(group))), group.rows)
            done.append(group)
    return done[::-1]
