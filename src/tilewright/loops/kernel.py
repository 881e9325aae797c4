"""A kernel: loop nests that run tile by tile together, and the function that holds them."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from xdsl.dialects import func

from tilewright.dtypes import I64
from tilewright.errors import require
from tilewright.ir.definition import FLAG, INT64, INT64_ARRAY, TEXT, decode
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.loops.affine import flatten, variables
from tilewright.loops.expr import CHECK, LOAD, Array, Expr, Storage, loads, walk, with_indices
from tilewright.loops.flow_op import flow_function, flow_of
from tilewright.loops.nest import Flow, Nest, contraction
from tilewright.loops.sizes import typical, typical_extent

_SHARED = "tilewright.shared_dims"
FLOPS, BYTES, FINGERPRINT, EXTENTS = (f"tilewright.{name}" for name in ("flops", "bytes", "fingerprint", "extents"))
#: On a procedure that a schedule can change: the value of each knob, and then its choices.
KNOBS = "tilewright.knobs"
OVERWRITES, CHECKS = "tilewright.overwrites", "tilewright.checks"


@dataclass(frozen=True)
class FusedKernel:
    """Stages that share their first ``shared`` dimensions. The last one gives the result."""

    arguments: Sequence[Array]
    stages: Sequence[Nest]
    shared: int

    @property
    def result(self) -> Array:
        return self.stages[-1].result

    @property
    def rows(self) -> tuple[int, ...]:
        return self.result.shape[: self.shared]

    @property
    def checks(self) -> list[object]:
        """How each may fail."""
        return [expr.data for stage in self.stages for expr in walk(stage.body) if expr.op == CHECK]

    @cached_property
    def typical(self) -> "FusedKernel":
        """The same for fixed sizes, to estimate its costs and to choose its schedule."""
        if not any(stage.is_sized for stage in self.stages) and not is_symbolic([x.size for x in self.arguments]):
            return self
        storage = cache(lambda old: Storage(typical_extent(old.size), old.dtype))

        def array(old: Array) -> Array:
            return Array(storage(old.storage), tuple(map(typical_extent, old.shape)))

        def stage(old: Nest) -> Nest:
            body = with_indices(old.body, lambda index: index.with_sizes(typical), array)
            return replace(
                old, result=array(old.result), body=body, reduction=tuple(map(typical_extent, old.reduction))
            )

        return FusedKernel(list(map(array, self.arguments)), list(map(stage, self.stages)), self.shared)

    @property
    def products(self) -> list[Nest]:
        return [stage for stage in self.stages if (stage.combiner, stage.body.op) == ("arith.addf", "arith.mulf")]


def fingerprint(kernel: FusedKernel, *, exact: bool = False) -> str:
    """Names what the kernel computes, in any program and on any device. Stored schedules go by it, so it cannot change.

    It leaves out the order of its arguments and the layout of packed operands, unless it is to be ``exact``.
    """
    storages: dict[Storage, int] = {}
    parts: list[Any] = [kernel.shared]
    for stage in kernel.stages:
        packed = found.right if stage.panel and not exact and (found := contraction(stage)) else None
        numbers: dict[Expr, int] = {expr: number for number, expr in enumerate(walk(stage.body))}
        for expr in numbers:
            data: Any = expr.data
            if expr.op == CHECK:
                data = data if exact and not isinstance(data, str) else None  # a message has a file's path in it
            elif expr is packed:
                data = sorted(data.offset.variables)
            elif expr.op == LOAD:
                data = storages.setdefault(data.array.storage, len(storages)), data.array.size, data.offset
            elif exact and isinstance(data, float):
                data = struct.pack("d", data)  # all NaNs print alike
            parts.append((expr.op, expr.dtype.name, [numbers[arg] for arg in expr.args], data))
        parts.append((storages.setdefault(stage.result.storage, len(storages)), stage.shape, stage.reduction))
        parts += [stage.combiner, *[stage.panel] * exact, *["tf32"] * stage.tf32]
    if exact:
        parts.append([(storages.get(each.storage), each.size) for each in kernel.arguments])
    return hashlib.sha256(repr(parts).encode()).hexdigest()[: 64 if exact else 16]


def extents(kernel: FusedKernel) -> str:
    def spelled(stage: Nest) -> str:
        return " / ".join("x".join(map(str, sizes)) for sizes in (stage.shape or (1,), stage.reduction) if sizes)

    shown = kernel.products or [stage for stage in kernel.stages if stage.combiner] or kernel.stages[-1:]
    return ", ".join(dict.fromkeys(map(spelled, shown)))


def _bytes(kernel: FusedKernel) -> int:
    """What it must read and write at the least. A lookup in a table reads only as many elements as it has points."""
    reads: Counter[Storage] = Counter()
    for stage in kernel.stages:
        for load in loads(stage.body):
            reads[load.data.array.storage] += math.prod(stage.extents)
    moved = sum(min(reads[array.storage], array.size) * array.dtype.bytes for array in kernel.arguments)
    return moved + kernel.result.size * kernel.result.dtype.bytes


def _overwrites(kernel: FusedKernel) -> list[int]:
    """The arguments that only the last stage reads, each element just where its result goes."""
    *earlier, last = kernel.stages
    own, seen = flatten(variables(last.shape), last.shape), {storage for stage in earlier for storage in stage.reads}
    seen |= {x.data.array.storage for x in loads(last.body) if last.combiner or x.args or x.data.offset != own}
    return [number for number, array in enumerate(kernel.arguments) if array.storage not in seen]


def kernel_function(kernel: FusedKernel, name: str) -> func.FuncOp:
    require(len({stage.shape[: kernel.shared] for stage in kernel.stages}) == 1, "has stages with different rows")
    function = flow_function(Flow(kernel.arguments, kernel.stages, [kernel.result.storage.flat]), name)
    function.attributes[_SHARED] = INT64.encode(kernel.shared)
    function.attributes[FLOPS] = INT64.of(sum(2 * math.prod(stage.extents) for stage in kernel.products))
    function.attributes[BYTES] = INT64.encode(min(_bytes(kernel.typical), int(I64.highest)))
    function.attributes[FINGERPRINT] = TEXT.encode(fingerprint(kernel))
    function.attributes[EXTENTS] = TEXT.encode(extents(kernel))
    function.attributes[OVERWRITES] = INT64_ARRAY.encode(_overwrites(kernel))
    if kernel.checks:
        function.attributes[CHECKS] = FLAG.encode(True)
    return function


def kernel_of(function: func.FuncOp) -> FusedKernel | None:
    """The function's stages, or None if it is a procedure or an entry."""
    if _SHARED not in function.attributes:
        return None
    flow = flow_of(function)
    return FusedKernel(flow.arguments, list(flow.nests), decode(function.attributes[_SHARED]))
