"""One kernel as a state machine: counters that run through its loops, and a pipeline from memories to a memory."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.ir.locations import describe, main_path
from tilewright.loops.affine import Affine, flatten, variables
from tilewright.loops.expr import Storage, loads
from tilewright.runtime.arrays import Array
from tilewright.runtime.places import without_folders
from tilewright.targets.verilog.hardware.design import REQUEST, RESPONSE
from tilewright.targets.verilog.hardware.operators import Operators
from tilewright.targets.verilog.hardware.wiring import Steps, Wiring
from tilewright.targets.verilog.logic.bits import (
    TRUE,
    Bits,
    Module,
    all_of,
    index_bits,
    lookup,
    mux,
    port,
    register,
    split,
)
from tilewright.targets.verilog.logic.integers import Int, index_of
from tilewright.targets.verilog.logic.pipelining import Clocked, Pipeline, clocked, longest_delay
from tilewright.targets.verilog.real.kernels import Tensor

_READ_NS = 1.5
MOST_ON_CHIP = 1 << 16


class Counters:
    """Nested loops, which start again after their last point."""

    def __init__(self, name: str, extents: Shape) -> None:
        self._registers = {
            dim: register(f"{name}{dim}", index_bits(n), resets=True) for dim, n in enumerate(extents) if n > 1
        }
        self.values = {dim: Int.of(each, extents[dim] - 1) for dim, each in self._registers.items()}
        self._ends = {dim: each.eq(extents[dim] - 1) for dim, each in self._registers.items()}

    def at_end(self, first: int = 0) -> Bits:
        """Of the loops from that one in."""
        return all_of(each for dim, each in self._ends.items() if dim >= first)

    def following(self, steps: Bits) -> dict[int, Bits]:
        return {
            dim: mux(steps & self.at_end(dim + 1), mux(self._ends[dim], 0, x + 1), x)
            for dim, x in self._registers.items()
        }

    def drive(self, steps: Bits) -> None:
        for dim, each in self._registers.items():
            each.drive(mux(self._ends[dim], 0, each + 1), steps & self.at_end(dim + 1))


def depth_of(storage: Storage, banks: int) -> int:
    return max(-(-storage.size // banks), 2)


def select(index: Bits, choices: Sequence[Bits]) -> Bits:
    half = len(choices) // 2
    return (
        mux(index[-1], select(index[:-1], choices[half:]), select(index[:-1], choices[:half])) if half else choices[0]
    )


def accesses(steps: Steps) -> list[tuple[Storage, Affine]]:
    roots = [*(each for term in steps.terms for each in term), steps.kernel.body]
    return list(dict.fromkeys((x.data.array.storage, x.data.offset) for root in roots for x in loads(root)))


def _spread(codes: Array, offset: Affine, dims: Sequence[int], extents: Shape) -> list[int]:
    """The coefficient at each point of those loops. Past a fold's end, any will do."""
    grid = np.indices([extents[dim] for dim in dims]).reshape(len(dims), -1) if dims else np.zeros((0, 1), np.int64)
    places = offset.constant + np.array([offset.coefficient(dim) for dim in dims], np.int64) @ grid
    return codes[np.minimum(places, len(codes) - 1)].tolist()  # type: ignore[no-any-return]


def _flat(dims: Sequence[int], extents: Shape) -> Affine:
    loops = variables(extents)
    return flatten(tuple(loops[dim] for dim in dims), tuple(extents[dim] for dim in dims))


class Engine(NamedTuple):
    module: Module
    #: The tensor and the bank of each read port.
    reads: list[tuple[Storage, int]]
    #: The words that it asks for, by their addresses, and their width.
    weights: list[int]
    weight_bits: int
    cycles: int


class EngineBuilder:
    def __init__(
        self,
        steps: Steps,
        operators: Operators,
        tensors: Mapping[Storage, Tensor],
        banks: Mapping[Storage, int],
        rom_bits: int,
    ) -> None:
        self._steps, self._operators, self._tensors, self._banks = steps, operators, tensors, banks
        self._counters, self._active = Counters("i", steps.extents), port("active", 1)
        self._inputs, self._outputs, self._reads = [self._active], dict[str, Bits](), list[tuple[Storage, int]]()
        self._codes = cache(lambda storage: storage.dtype.encode(tensors[storage].values))
        self._bank = cache(self._read_bank)
        fold = steps.kernel.fold
        each_step = {
            x.data.array.storage for root in (fold.factors if fold else [steps.kernel.body]) for x in loads(root)
        }
        outside = {x for x in each_step if tensors[x].values is not None and x.size * x.dtype.width > rom_bits}
        # They share one word. One that changes in other loops than the largest does would multiply the words.
        spans = {x: {dim for y, offset in accesses(steps) if y is x for dim in offset.variables} for x in outside}
        largest = max((x for x in tensors if x in outside), key=lambda x: x.size, default=None)
        outside = {x for x in outside if largest and spans[x] <= spans[largest]}
        self._fetched = [(storage, offset) for storage, offset in accesses(steps) if storage in outside]
        self._fetched_dims = sorted({dim for _, offset in self._fetched for dim in offset.variables})
        widths = [storage.dtype.width for storage, _ in self._fetched]  # type: ignore[attr-defined]
        self._word = port(f"{RESPONSE}_data", sum(widths))
        self._weights = dict(zip(self._fetched, split(self._word, *widths), strict=True))

    def _index(self, index: Affine, width: int) -> Bits:
        return index_of(index, self._counters.values).low_bits(width)

    def _read_bank(self, storage: Any, bank: int, address: Bits) -> Bits:
        def build(_: Bits, address: Bits) -> Bits:
            name = f"read{len(self._reads)}"
            self._reads.append((storage, bank))
            self._outputs[f"{name}_address"] = address
            self._inputs.append(port(f"{name}_data", storage.dtype.width))
            return self._inputs[-1]

        return clocked(Clocked(build, _READ_NS), storage.dtype.width, address)

    def _read(self, storage: Any, offset: Affine, more: Bits | None) -> Bits:
        if (storage, offset) in self._weights:
            return self._weights[storage, offset]
        if (tensor := self._tensors[storage]).values is not None:
            if storage.size > MOST_ON_CHIP:
                hint = "lower rom_bits; but a weight that is used after a sum, such as a bias, stays on the chip"
                count = f"{storage.size:,} constants on the chip, and the limit is {MOST_ON_CHIP:,}"
                raise UnsupportedError(f"{tensor.name} would be {count}\n  hint: {hint}")
            dims, extents = sorted(offset.variables), self._steps.extents
            values = _spread(self._codes(storage), offset, dims, extents)
            return lookup(
                tensor.name, values, storage.dtype.width, self._index(_flat(dims, extents), index_bits(len(values)))
            )
        banks = self._banks[storage]
        low, rows = index_bits(banks), index_bits(depth_of(storage, banks))
        if more is None and not (bank := offset % banks).terms:
            return self._bank(storage, bank.constant, self._index(offset // banks, rows))
        place = self._index(offset, low + rows) + (0 if more is None else more[: low + rows])
        return select(place[:low], [self._bank(storage, n, place[low:]) for n in range(banks)])

    def _state(self, wiring: Wiring) -> Bits:
        partial = wiring.partial()
        if math.prod(self._steps.counts) == 1:
            return partial

        def build(valid: Bits, partial: Bits, is_first: Bits) -> Bits:
            state = register("accumulator", partial.width)
            return state.drive(wiring.merge(state, partial, is_first), valid)

        delay = longest_delay([wiring.merge(port("a", partial.width), port("b", partial.width), self._active)])
        return clocked(
            Clocked(build, delay), partial.width, partial, wiring.holds(self._steps.step * -1).named("is_first")
        )

    def _fetch(self, restarts: Bits) -> list[int]:
        """Asks for each step's word with counters of its own, which run ahead of the pipeline's."""
        extents, dims, ready = self._steps.extents, self._fetched_dims, port(f"{REQUEST}_ready", 1)
        counters, asked = Counters("ahead", extents), register("has_asked", 1, resets=True)
        valid = self._active & ~asked
        counters.drive(valid & ready)
        asked.drive((asked | valid & ready & counters.at_end()) & ~restarts)
        words = [0] * math.prod(extents[dim] for dim in dims)
        for (storage, offset), bits in self._weights.items():
            codes = _spread(self._codes(storage), offset, dims, extents)
            words = [word << bits.width | code for word, code in zip(words, codes, strict=True)]
        address = index_of(_flat(dims, extents), counters.values).low_bits(max(index_bits(len(words)), 1))
        self._inputs += [ready, port(f"{RESPONSE}_valid", 1), self._word]
        self._outputs |= {f"{REQUEST}_valid": valid, f"{REQUEST}_address": address}
        return words

    def build(self) -> Engine:
        steps, kernel, counters = self._steps, self._steps.kernel, self._counters
        wiring, rank = Wiring(steps, self._operators, counters.values, self._read), len(kernel.result.shape)
        issued = register("has_issued", 1, resets=True)
        wants = (self._active & ~issued).named("wants")
        issues = (wants & (port(f"{RESPONSE}_valid", 1) if self._fetched else TRUE)).named("issues")
        value = wiring.finish(self._state(wiring) if kernel.fold else None)
        address = self._index(_flat(range(rank), steps.extents), max(index_bits(kernel.result.size), 1)).named("place")
        pipeline = Pipeline(self._operators.period, issues)
        ends = counters.at_end(rank).named("is_last_step"), counters.at_end().named("is_last")
        (value, address, is_whole, is_last), latency, _ = pipeline.run([value, address, *ends])
        done = (pipeline.valid(latency) & is_last).named("ends")
        counters.drive(issues)
        issued.drive((issued | issues & counters.at_end()) & ~done)
        self._outputs |= {
            "write_enable": pipeline.valid(latency) & is_whole,
            "write_address": address,
            "write_data": value,
            "done": done,
        }
        words = self._fetch(done) if self._fetched else []
        self._outputs |= {f"{RESPONSE}_ready": wants} if words else {}
        shape = " x ".join(map(str, kernel.result.shape)) or "1"
        fold = f", each of {math.prod(kernel.extents[rank:])} terms, {math.prod(steps.lanes)} at a time" * bool(
            kernel.fold
        )
        place = without_folders(f" {main_path(kernel.location) or describe(kernel.location)}").strip()
        note = f"{f'For {place}: ' * bool(place)}{shape} results{fold}. It runs while it is active."
        module = Module(self._operators.name(kernel.name), note, self._inputs, self._outputs)
        return Engine(module, self._reads, words, self._word.width, math.prod(steps.extents) + latency + bool(words))
