"""Seeded inputs for a program that has no example."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects import func
from xdsl.ir import SSAValue

from tilewright.dtypes import Spec, strides_of
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.rewrite import rewrite
from tilewright.ir import sparse, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import entries
from tilewright.ir.text import parse_ttir
from tilewright.ir.types import spec_of
from tilewright.runtime import memory, structure
from tilewright.runtime.arrays import Array
from tilewright.runtime.encoding import DENSE
from tilewright.runtime.formats import Format
from tilewright.runtime.signature import Input, Signature

_KEEP_VALUES = (ttir.Reshape, ttir.Typecast, ttir.Broadcast, ttir.Permute, ttir.SliceStatic, ttir.Concat, ttir.Reverse)
_PERIOD = 1_048_573  # drawing is slow, so a larger tensor repeats; a prime keeps its rows from doing so
_LARGEST_FLOAT_INDEX = 256  # bf16 holds every integer up to this


def _index_bounds(function: func.FuncOp) -> dict[int, int]:
    """For an argument whose values are indices, the smallest size that they index. The function is used up.

    An index that is computed from an argument gives it the bound 0, which stands for unknown.
    """
    rewrite(function, DECOMPOSITIONS)
    bounds: dict[SSAValue, int] = {}
    for op in reversed([op for op in function.walk() if isinstance(op, TableOp) and op.results]):
        found = []
        if isinstance(op, ttir.Embedding):
            found.append((op.operands[0], spec_of(op.operands[1]).shape[0]))
        elif isinstance(op, ttir.Gather | ttir.Scatter):
            found.append((op.operands[1], spec_of(op.operands[0]).shape[op.settings["dim"]]))
        elif isinstance(op, sparse.Assemble):  # zeros describe a tensor with no entries
            found += [(part, 0) for part in op.operands[:-1]]
        elif isinstance(op, sparse.Kernel):
            found += [(x, bounds[own]) for x, own in zip(op.operands, op.body.block.args, strict=True) if own in bounds]
        if op.results[0] in bounds and type(op) not in ttir.PREDICATES and not isinstance(op, ttir.Argmax | ttir.Sort):
            found += [(operand, bounds[op.results[0]] * isinstance(op, _KEEP_VALUES)) for operand in op.operands]
        for value, bound in found:
            bounds[value] = min(bound, bounds.get(value, bound))
    return {argument.index: bounds[argument] for argument in function.args if argument in bounds}


def _drawing(random: np.random.Generator, spec: Spec, bound: int | None, is_weight: bool) -> Callable[[int], Array]:
    """Gives so many values for one input."""
    if bound is not None or not spec.dtype.is_float:
        most = _LARGEST_FLOAT_INDEX if spec.dtype.is_float else min(int(spec.dtype.highest) + 1, 1 << 62)
        return lambda count: random.integers(min(2 if bound is None else max(bound, 1), most), size=count)
    if not is_weight:
        return lambda count: random.standard_normal(count, np.float32)
    if sum(size > 1 for size in spec.shape) > 1:
        width = math.sqrt(12 * max(spec.shape[0], 1) / max(spec.size, 1))
        return lambda count: (random.random(count, np.float32) - 0.5) * width
    return lambda count: random.random(count, np.float32) / 2 + 0.5  # it may be a variance, so it is positive


def _pattern(random: np.random.Generator, form: structure.Structure, parts: Sequence[Input]) -> list[Array]:
    """The indices of a sparse argument. It has an entry in each slot, unless it has too few places."""
    format, shape = Format.from_structure(form)
    encoding, slots = format.encoding(len(shape)), parts[-1].shape[0]
    sizes = tuple(level.size(shape) for level in encoding.levels[: encoding.last + 1])
    most = min(math.prod(sizes), np.iinfo(np.int64).max)
    flat = np.sort(random.choice(most, min(slots, most), replace=False))
    places = np.array([flat // min(stride, most) % size for stride, size in zip(strides_of(sizes), sizes, strict=True)])
    if encoding.levels[0].kind == DENSE:
        positions, places = np.searchsorted(places[0], np.arange(sizes[0] + 1)), places[1:]
    else:
        positions = np.array([0, places.shape[1]])
    found = [positions, *np.pad(places, ((0, 0), (0, slots - places.shape[1])))]
    return [each.astype(part.dtype) for each, part in zip(found, parts, strict=False)]


def seeded(ttir: str, signature: Signature) -> list[Array]:
    """Normal floats, and small integers. Indices stay in range, and weights are scaled so that values stay finite."""
    if not signature.inputs:
        return []

    random, fixed = np.random.default_rng(0), signature.fixed
    memory.require(sum(each._spec.bytes for each in signature.inputs), "its inputs")
    bounds, arrays = _index_bounds(entries(parse_ttir(ttir))[0]), []
    for position, each in enumerate(signature.inputs):
        draw = _drawing(random, each._spec, bounds.get(position), position in fixed)
        arrays.append(np.resize(draw(min(_PERIOD, each._spec.size)).astype(each.dtype), each.shape))
    arguments = ["dict", "", [*signature.parameters], [*signature.parameters.values()]]
    for first, form in structure.sparse_forms(arguments):
        indices = _pattern(random, form, signature.inputs[first : first + structure.count(form)])
        arrays[first : first + len(indices)] = indices
    return arrays
