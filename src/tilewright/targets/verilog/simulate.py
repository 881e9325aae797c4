"""The bit-exact model: the hardware's own operators as CPU code, in plain loops with no pipelines and no stalls."""

import ctypes
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.dtypes import Shape
from tilewright.loops.affine import Affine, unflatten, variable
from tilewright.loops.expr import Storage
from tilewright.runtime.arrays import Array, address_of
from tilewright.targets.cpu.host import load_llvm
from tilewright.targets.verilog.formats import Float
from tilewright.targets.verilog.hardware.bench import Codes
from tilewright.targets.verilog.hardware.operators import Operators
from tilewright.targets.verilog.hardware.wiring import Steps, Wiring
from tilewright.targets.verilog.logic.bits import Bits, Module, any_of, constant, make, mux, port
from tilewright.targets.verilog.logic.integers import Int, index_of
from tilewright.targets.verilog.logic.llvm import llvm_function, result_type
from tilewright.targets.verilog.logic.names import Names
from tilewright.targets.verilog.real.kernels import Formulas

_WORDS_AT_ONCE = 1 << 22
# For each item and each of its results, it runs the steps and then the formula. It counts the results that saturate.
_LOOPS = """
define i64 @run{number}(ptr %buffers, ptr %results, i64 %count) nounwind {{
start:
  br label %result
result:
  %place = phi i64 [0, %start], [%next_place, %finish]
  %saturated = phi i64 [0, %start], [%next_saturated, %finish]
  %item = udiv i64 %place, {size}
  %element = urem i64 %place, {size}
  br label %fold
fold:
  %step = phi i64 [0, %result], [%next_step, %fold]
  %state = phi i{width} [0, %result], [%next_state, %fold]
  %flag = phi i1 [0, %result], [%next_flag, %fold]
  %stepped = call {step_type} @{step}(i64 %item, i64 %element, i64 %step, i{width} %state, ptr %buffers)
  %next_state = extractvalue {step_type} %stepped, 0
  %own_flag = extractvalue {step_type} %stepped, 1
  %next_flag = or i1 %flag, %own_flag
  %next_step = add i64 %step, 1
  %folds = icmp ult i64 %next_step, {steps}
  br i1 %folds, label %fold, label %finish
finish:
  %finished = call {finish_type} @{finish}(i64 %item, i64 %element, i{width} %next_state, ptr %buffers)
  %value = extractvalue {finish_type} %finished, 0
  %last_flag = extractvalue {finish_type} %finished, 1
  %any_flag = or i1 %next_flag, %last_flag
  %one = zext i1 %any_flag to i64
  %next_saturated = add i64 %saturated, %one
  %home = getelementptr i64, ptr %results, i64 %place
  store i64 %value, ptr %home
  %next_place = add i64 %place, 1
  %goes_on = icmp ult i64 %next_place, %count
  br i1 %goes_on, label %result, label %end
end:
  ret i64 %next_saturated
}}
"""


def _counters(flat: Bits, extents: Shape, first: int) -> dict[int, Int]:
    count = math.prod(extents)
    number = {0: Int.of(flat[: (count - 1).bit_length()], count - 1)}
    return {dim: index_of(each, number) for dim, each in enumerate(unflatten(variable(0, count), extents), first)}


class Simulator:
    def __init__(self, formulas: Formulas, units: int | None) -> None:
        self._formulas, self._numbers = formulas, {storage: n for n, storage in enumerate(formulas.tensors)}
        self._operators, modules, texts = Operators(Names(), "sim", counts=True), list[Module](), []
        for number, steps in enumerate(Steps(each, units) for each in formulas.kernels):
            step, finish = self._modules(steps)
            modules += [*step.parts, *finish.parts]
            sizes = {"size": steps.kernel.result.size, "steps": math.prod(steps.counts), "width": step.inputs[-1].width}
            types = {"step_type": result_type(step), "finish_type": result_type(finish)}
            texts.append(_LOOPS.format(number=number, step=step.name, finish=finish.name, **sizes, **types))
        self._library = load_llvm("\n".join([*map(llvm_function, dict.fromkeys(modules)), *texts]))
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self._runs = [function(self._library.address(f"run{number}")) for number in range(len(texts))]
        held: Any = {x: each.values for x, each in formulas.tensors.items() if each.values is not None}
        self._coefficients = {storage: storage.dtype.encode(values) for storage, values in held.items()}

    def _read(self, counters: Mapping[int, Int], storage: Any, offset: Affine, more: Bits | None) -> Bits:
        """Under a guard that fails, the offset may be any number."""
        place = index_of(offset, counters).low_bits(64) + (more or 0)
        first = port("item", 64) * (storage.size if self._formulas.tensors[storage].values is None else 0)
        return make("read", (first + mux(place < storage.size, place, 0),), storage.dtype.width, self._numbers[storage])

    def _modules(self, steps: Steps) -> tuple[Module, Module]:
        kernel, operators, (item, element, step) = (
            steps.kernel,
            self._operators,
            (port(x, 64) for x in ("item", "element", "step")),
        )
        counters = _counters(element, kernel.result.shape, 0) | _counters(step, steps.counts, len(kernel.result.shape))

        def module(kind: str, inputs: list[Bits], value: Bits) -> Module:
            flags, operators.saturations = operators.saturations, []
            return Module(operators.name(kind, kernel.name), "", inputs, {"value": value, "saturated": any_of(flags)})

        wiring = Wiring(steps, operators, counters, partial(self._read, counters))
        total = wiring.partial() if kernel.fold else constant(0, 1)
        state = port("state", total.width)
        total = wiring.merge(state, total, step.eq(0)) if math.prod(steps.counts) > 1 else total
        stepping = module("step", [item, element, step, state], total)
        value = wiring.finish(state if kernel.fold else None)
        if isinstance(format := kernel.result.dtype, Float):  # a mask's -inf is meant
            operators.saturations.append(
                ~(value[:-1] < format.infinity) & ~value.eq(format.infinity | 1 << format.width - 1)
            )
        return stepping, module("finish", [item, element, state], value.unsigned(64))

    def __call__(self, inputs: Codes) -> tuple[dict[Storage, Array], list[int]]:
        """The outputs; and for each kernel, how many of its results met a saturation or are not finite."""
        formulas, items = self._formulas, len(next(iter(inputs.values())))
        outputs = {storage: np.empty((items, storage.size), np.uint64) for storage in formulas.outputs}
        at_once, counts = (
            max(_WORDS_AT_ONCE // sum(x.result.size for x in formulas.kernels), 1),
            np.zeros(len(self._runs), int),
        )
        for first in range(0, items, at_once):
            rows, count = slice(first, first + at_once), min(at_once, items - first)
            arrays = {
                x.result.storage: np.empty((count, x.result.size), np.uint64) for x in formulas.kernels
            } | self._coefficients
            arrays |= {storage: np.ascontiguousarray(each[rows]) for storage, each in {**inputs, **outputs}.items()}
            buffers = np.array([address_of(arrays[x]) if x in arrays else 0 for x in self._numbers], np.uintp)
            results = [arrays[kernel.result.storage] for kernel in formulas.kernels]
            counts += [
                run(address_of(buffers), address_of(x), x.size) for run, x in zip(self._runs, results, strict=True)
            ]
        return outputs, counts.tolist()
