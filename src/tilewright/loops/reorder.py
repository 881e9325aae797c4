"""Lays a reduction's result out as its reader wants it, where the operands lie that way too.

A pool or a depthwise convolution works on channels-last images. On its own, between two transposes, it needs neither.
"""

from collections import Counter
from dataclasses import replace

from tilewright.loops.affine import reindex, variables
from tilewright.loops.expr import Expr, loads, replaced, substitute, unguarded_loads
from tilewright.loops.nest import Flow, Nest, Step, contraction, new_array
from tilewright.loops.sizes import typical

_NEAR = range(-1, 5)
_FEWEST_COLUMNS = 8


def _reads_nearby(nest: Nest) -> bool:
    strides = [load.data.offset.stride(len(nest.shape) - 1) for load in loads(nest.body)]
    return all(isinstance(stride, int) and stride in _NEAR for stride in strides)


def _is_transposed(load: Expr, reader: Nest) -> bool:
    """Whether the reader takes each element once, in another order."""
    own, indices = ({index for index in each if index.terms} for each in (variables(reader.shape), load.data.indices))
    is_whole = load.data.array.size == reader.result.size and own == indices and not load.args
    return is_whole and load.data.offset.stride(len(reader.shape) - 1) not in (0, 1)


def _turned(producer: Nest, load: Expr, reader: Nest) -> Nest:
    indices = reindex(load.data.indices, load.data.array.shape, producer.shape)
    values = dict(enumerate((*indices, *variables(producer.reduction, len(reader.shape)))))
    return replace(producer, result=new_array(reader.shape, load.dtype), body=substitute(producer.body, values))


def reorder(flow: Flow) -> Flow:
    uses = Counter(storage for step in flow.steps for storage in step.reads)
    uses.update(array.storage for array in flow.results)
    sums = {
        x.result.storage: x for x in flow.nests if x.combiner and uses[x.result.storage] == 1 and not contraction(x)
    }
    changed: dict[Step, Step] = {}
    for reader in (nest for nest in flow.nests if not nest.combiner and not sums.keys().isdisjoint(nest.reads)):
        counts, body = Counter(load.data.array.storage for load in loads(reader.body)), reader.body
        for load in unguarded_loads(reader.body):
            producer = sums.get(storage := load.data.array.storage)
            if not producer or counts[storage] > 1 or not _is_transposed(load, reader) or _reads_nearby(producer):
                continue
            if (
                _reads_nearby(turned := _turned(producer, load, reader))
                and typical(reader.shape[-1]) >= _FEWEST_COLUMNS
            ):
                body = replaced(body, load, turned.result.at(*variables(reader.shape)))
                changed |= {producer: turned, reader: replace(reader, body=body)}
    return replace(flow, steps=[changed.get(step, step) for step in flow.steps])
