"""Runs one kernel by itself, on seeded values, with its weights as far from the core as they are in the model."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright.ir import schedule
from tilewright.ir.functions import MAIN
from tilewright.loops import expr
from tilewright.loops.calls import CallWriter
from tilewright.loops.kernel import FusedKernel, kernel_function
from tilewright.loops.knobs import Point, with_values
from tilewright.loops.nest import Call, Flow, contraction, new_array
from tilewright.loops.pack import reading_panels
from tilewright.loops.plan import read_plan
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.targets.timing import Log, Timed

_BEYOND_CACHES = 48 << 20
_MOST_CALLS = 24
_RUN_SECONDS = 0.004
_PERIOD = 65_521  # a prime, so that no row repeats another


@dataclass(frozen=True)
class Candidate:
    #: Runs the kernel a few times, and gives the seconds that one call took.
    time: Callable[[], float]
    results: Sequence[Array]


class Panels(NamedTuple):
    """A right operand of ``shape``, which is its batch, depth and columns, in panels of ``width`` columns."""

    source: expr.Storage
    shape: tuple[int, int, int]
    width: int

    def fill(self, values: Array) -> Array:
        padded = np.pad(values.reshape(self.shape), [(0, 0), (0, 0), (0, -self.shape[2] % self.width)])
        return np.ascontiguousarray(padded.reshape(*self.shape[:2], -1, self.width).swapaxes(1, 2))


def _repack(kernel: FusedKernel, widths: Sequence[int]) -> tuple[FusedKernel, dict[expr.Storage, Panels]]:
    """The kernel with a new argument for each stage's packed operand, and how each of those is laid out."""
    stages, made = list(kernel.stages), dict[expr.Storage, Panels]()
    for number, (nest, width) in enumerate(zip(kernel.stages, widths, strict=True)):
        if nest.panel and (found := contraction(nest)):
            stages[number], array = reading_panels(nest, width)
            shape = math.prod(array.shape[: -len(nest.reduction) - 2]), math.prod(nest.reduction), nest.shape[-1]
            made[array.storage] = Panels(found.right.data.array.storage, shape, width)
    read = {storage for stage in stages for storage in stage.reads}
    arguments = [each.flat for each in (*(array.storage for array in kernel.arguments), *made) if each in read]
    return FusedKernel(arguments, stages, kernel.shared), made


class Rig:
    def __init__(
        self, kernel: FusedKernel, fixed: set[expr.Storage], model: Timed, seconds: float, weight_bytes: int
    ) -> None:
        """``fixed`` has the arguments that are weights. A call takes ``seconds`` in a model of ``weight_bytes``."""
        self._kernel, self._fixed, self._model = kernel, fixed, model
        self._calls = min(math.ceil(_RUN_SECONDS / seconds), _MOST_CALLS)
        own = sum(storage.size * storage.dtype.bytes for storage in fixed)
        self._copies = min(math.ceil(min(weight_bytes, _BEYOND_CACHES) / own), 512) if own else 1
        self._held: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()
        self._turn = 0
        self._indexes = any(load.args for stage in kernel.stages for load in expr.loads(stage.body))

    def _values(self, source: expr.Storage, count: int) -> Array:
        random = np.random.default_rng([array.storage for array in self._kernel.arguments].index(source))
        if source.dtype.is_float:
            drawn: Array = random.standard_normal(min(count, _PERIOD)) / 8
        else:
            drawn = random.integers(1 if self._indexes else 2, size=min(count, _PERIOD))  # 0 is in any table
        return np.resize(drawn.astype(source.dtype.numpy), count)

    def _data(self, array: expr.Array, panels: Panels | None) -> Array:
        """A row of bytes for each copy."""
        source = panels.source if panels else array.storage
        if (rows := self._held.get(key := (source, panels))) is None:
            values = self._values(source, math.prod(panels.shape) if panels else array.size)
            raw = (panels.fill(values) if panels else values).reshape(-1).view(np.uint8)
            copies, pitch = self._copies if source in self._fixed else 1, -(-raw.size // 64) * 64
            memory.require(copies * pitch, "timing a kernel")
            rows = self._held[key] = memory.allocate(copies * pitch).reshape(copies, pitch)
            rows[:, : raw.size] = raw
        return rows

    def _module(self, kernel: FusedKernel, sequence: schedule.Sequence) -> ModuleOp:
        """Each call has arguments of its own."""
        name, result = sequence.kernel.string_value(), kernel.result
        arguments = [[new_array((array.size,), array.dtype) for array in kernel.arguments] for _ in range(self._calls)]
        calls = [
            Call(name, tuple(x.storage.whole for x in own), (expr.Storage(result.size, result.dtype),))
            for own in arguments
        ]
        main = CallWriter(Flow([x for own in arguments for x in own], calls, [calls[-1].results[0].flat]))
        return ModuleOp([main.function(MAIN, public=True), kernel_function(kernel, name), sequence])

    def plan(self, sequence: schedule.Sequence, point: Point) -> object:
        return read_plan(sequence, self._kernel, point)

    def build(self, sequence: schedule.Sequence, point: Point) -> Candidate:
        kernel, panels = _repack(
            self._kernel, [stage.panel for stage in read_plan(sequence, self._kernel, point).stages]
        )
        run = self._model.load_scheduled(self._module(kernel, with_values(sequence, point)))
        data = [self._data(array, panels.get(array.storage)) for array in kernel.arguments]

        def call(log: Log | None) -> Array:
            turns = range(self._turn, self._turn + self._calls)
            self._turn += self._calls
            return run(dict(enumerate(rows[turn % len(rows)] for turn in turns for rows in data)), {}, log)[0]

        def time() -> float:
            call(log := Log(self._calls * 64 * self._model.threads))
            whole = log.records[log.records["thread"] == Log.WHOLE]
            return max(float(np.median(whole["end"] - whole["start"])), 1) * log.seconds_per_tick

        return Candidate(time, [call(None)])
