"""The range that each tensor takes on typical inputs, by which fixed point is placed."""

from collections import defaultdict
from collections.abc import Mapping
from operator import or_

import numpy as np

from tilewright.loops.expr import Expr, Storage, constant, loads, rewrite, walk
from tilewright.runtime.arrays import Array
from tilewright.targets.verilog.real.host import exact_values
from tilewright.targets.verilog.real.intervals import Interval
from tilewright.targets.verilog.real.kernels import FUNCTION, MAX, Formulas, Kernel

#: A mask's values lie below this. The exponential of anything that is the next so far below its peers vanishes.
_MASK, _VANISHING = -1e3, 20
_VALUES_AT_ONCE = 1 << 22


def _exponentiates(kernel: Kernel, storage: Storage) -> bool:
    """Whether it reads the tensor only within the arguments of exponentials."""

    def cut(x: Expr) -> Expr:
        return constant(0, x.dtype) if x.op == FUNCTION and any(y.op == "math.exp" for y in walk(x.data.body)) else x

    return all(load.data.array.storage is not storage for root in kernel.roots for load in loads(rewrite(root, cut)))


def scores_in(formulas: Formulas) -> set[Storage]:
    """The tensors that end up only in exponentials, as a softmax's scores, their largest and their mask do."""
    readers, found = defaultdict[Storage, list[Kernel]](list), set[Storage]()
    for kernel in formulas.kernels:
        for storage in kernel.reads:
            readers[storage].append(kernel)
    made = [kernel.result.storage for kernel in formulas.kernels]
    for storage in [*reversed(made), *(formulas.tensors.keys() - {*made})]:
        moves_on = (
            x.result.storage in found
            and (
                not x.fold
                or x.fold.combiner == MAX
                or storage not in {y.data.array.storage for z in x.fold.factors for y in loads(z)}
            )
            for x in readers[storage]
        )
        ends = (_exponentiates(kernel, storage) for kernel in readers[storage])
        if storage not in formulas.outputs and all(map(or_, moves_on, ends)):
            found.add(storage)
    return found


def span_of(values: Array, *, are_scores: bool) -> Interval:
    """Among scores, a mask counts as only so far below the others that its exponential vanishes."""
    is_masked = values < _MASK if are_scores else np.isneginf(values)
    others = values[np.isfinite(values) & ~is_masked]
    low, high = (float(others.min()), float(others.max())) if others.size else (0.0, 0.0)
    if not (are_scores and is_masked.any()):
        return Interval(low, high)
    return Interval(low - (high - low + _VANISHING) if low or high else 8 * _MASK, high)


def measure_ranges(formulas: Formulas, inputs: Mapping[int, Array]) -> list[list[float]]:
    """Of the inputs, and then of each kernel's result."""
    made, scores, spans = [each.result.storage for each in formulas.kernels], scores_in(formulas), []
    at_once = max(_VALUES_AT_ONCE // sum(each.size for each in made), 1)
    for first in range(0, len(next(iter(inputs.values()))), at_once):
        some = {position: inputs[position][first : first + at_once] for position in formulas.inputs}
        pairs = zip(
            (*formulas.inputs.values(), *made), (*some.values(), *exact_values(formulas, some, made)), strict=True
        )
        spans.append([span_of(values.astype(np.float64), are_scores=storage in scores) for storage, values in pairs])
    return [[min(x.low for x in each), max(x.high for x in each)] for each in zip(*spans, strict=True)]
