"""The hardware for one model with one set of weights."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import OptionError, UnsupportedError
from tilewright.graph.seeded import seeded
from tilewright.ir.passes import Compilation
from tilewright.ir.text import parse_ttir
from tilewright.loops.expr import Storage
from tilewright.runtime.arrays import Array
from tilewright.runtime.signature import Signature
from tilewright.runtime.structure import tensor_paths
from tilewright.targets.verilog.hardware.datapath import datapath, operator_count
from tilewright.targets.verilog.hardware.design import Design
from tilewright.targets.verilog.hardware.machine import machine
from tilewright.targets.verilog.logic.names import Names, word
from tilewright.targets.verilog.pipeline import pipeline
from tilewright.targets.verilog.real.host import exact_values
from tilewright.targets.verilog.real.kernels import Formulas, formulas_in
from tilewright.targets.verilog.real.ranges import measure_ranges
from tilewright.targets.verilog.simulate import Simulator
from tilewright.targets.verilog.verilator import Verilated

#: In operators: the largest datapath that is chosen by default, and the largest that there can be.
_SMALL, MOST_OPERATORS = 48, 4096
_USUAL_UNITS = 4


class Hardware:
    def __init__(
        self, ttir: str, signature: Signature, options: Any, weights: Mapping[int, Array], state: Mapping[int, Array]
    ) -> None:
        """``state`` has the weights that the model writes. They pass through ports, as inputs and results do."""
        self._ttir, self._signature, self.options, self._weights, self._state = ttir, signature, options, weights, state
        self.ranges = options.ranges
        module = self.lowered("real")
        if options.calibration:
            self.ranges = measure_ranges(formulas_in(module), self._typical(formulas_in(module)))
        Compilation(module, pipeline(options, weights, self.ranges)).skip_to("real").run_to("formats")
        self.formulas = formulas_in(module)
        self.units = self._units()
        self.design = self.named("model")

    def lowered(self, stage: str) -> ModuleOp:
        return (
            Compilation(parse_ttir(self._ttir), pipeline(self.options, self._weights, self.ranges)).run_to(stage).module
        )

    def _units(self) -> int | None:
        """None for a datapath."""
        options, count = self.options, operator_count(self.formulas)
        longest = max(math.prod(each.fold.extents) if each.fold else 0 for each in self.formulas.kernels)
        is_small = count <= _SMALL * (1 if longest else options.units or 1) and (options.units or longest) >= longest
        if options.structure == "loops" or (options.structure == "auto" and not is_small):
            return options.units or _USUAL_UNITS
        if count > MOST_OPERATORS:
            hint = 'pass structure="loops", which shares operators, or fewer units'
            raise UnsupportedError(
                f"a datapath would have {count:,} operators, and the limit is {MOST_OPERATORS:,}\n  hint: {hint}"
            )
        return None

    @cached_property
    def words(self) -> dict[Storage, str]:
        """What the ports of each input and output are named for."""
        formulas, names = self.formulas, Names()
        paths = [*tensor_paths(self._signature.results), *["new_state"] * len(formulas.outputs)]
        found = {
            x: word(formulas.tensors[x].name or f"arg{position}", "input") for position, x in formulas.inputs.items()
        }
        found |= {x: word(path, "result") for x, path in zip(formulas.outputs, paths, strict=False)}
        return {x: names.fresh(f"port_{name}" if name.startswith("tb_") else name) for x, name in found.items()}

    def named(self, name: str) -> Design:
        period = self.options.clock_period or math.inf
        if self.units is None:
            return datapath(name, self.formulas, self.words, period)
        return machine(name, self.formulas, self.words, period, self.units, self.options.rom_bits)

    def _typical(self, formulas: Formulas) -> dict[int, Array]:
        """The model's state carries on from each call to the next."""
        calibration, batches, state, writes = self.options.calibration, [], dict(self._state), self._signature.writes
        for arrays in calibration.arrays(self._signature) if calibration else [seeded(self._ttir, self._signature)]:
            given = {**state, **dict(enumerate(arrays))}
            if lacking := formulas.inputs.keys() - given.keys():
                given |= {position: np.zeros(formulas.inputs[position].size * formulas.items) for position in lacking}
            if len({given[n].size / x.size for n, x in formulas.inputs.items()}) > 1 or any(
                given[n].size % x.size for n, x in formulas.inputs.items()
            ):
                raise OptionError("the calibration's inputs must have the example's shapes")
            batches.append({position: given[position].reshape(-1, x.size) for position, x in formulas.inputs.items()})
            if state:
                made = exact_values(formulas, batches[-1], formulas.outputs[-len(writes) :])
                state |= {position: each for position, each in zip(writes, made, strict=True) if position in state}
        return {position: np.concatenate([each[position] for each in batches]) for position in formulas.inputs}

    def typical_inputs(self, most: int) -> dict[int, Array]:
        """Up to so many items of the calibration, or else seeded ones, with a row for each."""
        return {position: rows[:most] for position, rows in self._typical(self.formulas).items()}

    def encode(self, arguments: Mapping[int, Array]) -> dict[Storage, Array]:
        inputs: Any = self.formulas.inputs
        return {x: x.dtype.encode(arguments[position]).reshape(-1, x.size) for position, x in inputs.items()}

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.formulas, self.units)

    @cached_property
    def verilated(self) -> Verilated:
        return Verilated(self.design, self.options.stalls)
