"""Runs one kernel by itself, on seeded values, with its weights as far from the core as they are in the model."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright.ir import schedule
from tilewright.ir.functions import MAIN
from tilewright.loops import expr
from tilewright.loops.kernel import Kernel, write_kernel
from tilewright.loops.knobs import Point, with_values
from tilewright.loops.nest import Call, Flow, Window, new_array
from tilewright.loops.pack import Panels, repacked
from tilewright.loops.plan import read_plan
from tilewright.loops.write import write
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.pipeline import compile_scheduled, exclusively
from tilewright.targets.cpu.team import Log
from tilewright.tune.profile import WHOLE

_BEYOND_CACHES = 48 << 20
_MOST_CALLS = 24
_RUN_SECONDS = 0.004
_PERIOD = 65_521  # a prime, so that no row repeats another


@dataclass(frozen=True)
class Candidate:
    #: Runs the kernel a few times, and gives the seconds that one call took.
    time: Callable[[], float]
    result: Array


class Rig:
    def __init__(
        self,
        kernel: Kernel,
        fixed: set[expr.Storage],
        machine: Machine,
        threads: int,
        seconds: float,
        weight_bytes: int,
    ) -> None:
        """``fixed`` has the arguments that are weights. A call takes ``seconds`` in a model of ``weight_bytes``."""
        self._kernel, self._fixed, self._machine, self._threads = kernel, fixed, machine, threads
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

    def _module(self, kernel: Kernel, sequence: schedule.Sequence) -> ModuleOp:
        """Each call has arguments of its own."""
        flow = Flow([])
        for _ in range(self._calls):
            flow.arguments += (own := [new_array((array.size,), array.dtype) for array in kernel.arguments])
            flow.results = [new_array((kernel.result.size,), kernel.result.dtype)]
            operands = tuple(Window(array.storage, 0, array.size) for array in own)
            flow.steps.append(Call(sequence.kernel.string_value(), operands, (flow.results[0].storage,)))
        return ModuleOp(
            [write(flow, MAIN, public=True), write_kernel(kernel, sequence.kernel.string_value()), sequence]
        )

    def build(self, sequence: schedule.Sequence, point: Point) -> Candidate:
        with exclusively():
            widths = [stage.panel for stage in read_plan(sequence, self._kernel, point).stages]
            kernel, panels = repacked(self._kernel, widths)
            module = self._module(kernel, with_values(sequence, point))
        run = Executable(compile_scheduled(module, self._machine), self._threads)
        data = [self._data(array, panels.get(array.storage)) for array in kernel.arguments]

        def call(log: Log | None) -> Array:
            turns = range(self._turn, self._turn + self._calls)
            self._turn += self._calls
            return run(dict(enumerate(rows[turn % len(rows)] for turn in turns for rows in data)), {}, log)[0]

        def time() -> float:
            call(log := Log(self._calls * 64 * self._threads))
            whole = log.records[log.records["thread"] == WHOLE]
            return max(float(np.median(whole["end"] - whole["start"])), 1) * log.seconds_per_tick

        return Candidate(time, call(None))
