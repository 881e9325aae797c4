"""A larger model as a state machine. It takes in an item, runs each kernel in turn over memories, and gives it out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

from tilewright.loops.affine import Affine
from tilewright.loops.expr import Storage
from tilewright.targets.verilog.hardware.design import REQUEST, RESPONSE, Channel, Design
from tilewright.targets.verilog.hardware.engine import Counters, Engine, EngineBuilder, accesses, depth_of, select
from tilewright.targets.verilog.hardware.operators import Operators
from tilewright.targets.verilog.hardware.wiring import Steps
from tilewright.targets.verilog.logic.bits import (
    Bits,
    Module,
    all_of,
    any_of,
    constant,
    index_bits,
    mux,
    port,
    register,
    wire,
)
from tilewright.targets.verilog.logic.names import Names
from tilewright.targets.verilog.real.kernels import Formulas


def _banks(offsets: Sequence[Affine], storage: Storage, units: int) -> int:
    """Element n lies in bank n % banks. A read that stays in one bank needs a port on only that one."""
    choices = [1 << n for n in range(units.bit_length()) if n == 0 or 2 << n <= storage.size]
    return min(choices, key=lambda banks: sum(1 if (each % banks).terms else 1 / banks for each in offsets))


def _chosen(choices: Sequence[tuple[Bits, Bits]]) -> Bits:
    """The value whose condition holds. At most one does."""
    return reduce(lambda others, choice: mux(choice[0], choice[1], others), choices[1:], choices[0][1])


@dataclass(eq=False)
class _Memory:
    """It holds tensors of one size and width that are never needed together."""

    name: str
    depth: int
    width: int
    banks: int
    #: Each writer's enable, element and value.
    writes: list[tuple[Bits, Bits, Bits]] = field(default_factory=list)
    #: By the bank and the port: the wire for its data, and each reader's address, with when that counts.
    data: dict[tuple[int, int], Bits] = field(default_factory=dict)
    addresses: dict[tuple[int, int], list[tuple[Bits, Bits]]] = field(default_factory=lambda: defaultdict(list))

    def port(self, bank: int, number: int) -> Bits:
        return self.data.setdefault(
            (bank, number), wire(f"{self.name}{f'_{bank}' * (self.banks > 1)}_data{number}", self.width)
        )

    def connect(self, ram: Any) -> None:
        low, rows = index_bits(self.banks), index_bits(self.depth)
        place = _chosen([(enable, at.unsigned(low + rows)) for enable, at, _ in self.writes]).named(
            f"{self.name}_place"
        )
        value = _chosen([(enable, x) for enable, _, x in self.writes]).named(f"{self.name}_value")
        writes = any_of(enable for enable, _, _ in self.writes)
        for bank in range(self.banks):
            if keys := sorted(key for key in self.data if key[0] == bank):
                passed = (
                    writes & place[:low].eq(bank),
                    place[low:],
                    value,
                    *(_chosen(self.addresses[key]) for key in keys),
                )
                read = ram(self.depth, self.width, len(keys))(
                    *passed, label=f"{self.name}{f'_{bank}' * (self.banks > 1)}"
                )
                for key, data in zip(keys, read.values(), strict=True):
                    self.data[key].drive(data)


def _memories(formulas: Formulas, banks: Mapping[Storage, int]) -> dict[Storage, _Memory]:
    last_reader = {storage: kernel for kernel in formulas.kernels for storage in kernel.reads}
    homes, free = dict[Storage, _Memory](), list[_Memory]()

    def take(storage: Any) -> None:
        kind = depth_of(storage, banks[storage]), storage.dtype.width, banks[storage]
        found = next((each for each in free if (each.depth, each.width, each.banks) == kind), None)
        homes[storage] = free.pop(free.index(found)) if found else _Memory(f"memory{len({*homes.values()})}", *kind)

    for storage in formulas.inputs.values():
        take(storage)
    for kernel in formulas.kernels:
        take(kernel.result.storage)
        free += [
            homes[x] for x in kernel.reads if x in homes and last_reader[x] is kernel and x not in formulas.outputs
        ]
    return homes


class _Machine:
    def __init__(
        self, name: str, formulas: Formulas, words: Mapping[Storage, str], period: float, units: int, rom_bits: int
    ) -> None:
        self._name, self._formulas, self._names = name, formulas, Names([name, REQUEST, RESPONSE])
        self._words = {storage: self._names.fresh(word) for storage, word in words.items()}
        self._operators, plans = Operators(self._names, name, period), [Steps(each, units) for each in formulas.kernels]
        offsets = defaultdict[Storage, list[Affine]](list)
        for storage, offset in (each for steps in plans for each in accesses(steps)):
            offsets[storage].append(offset)
        banks = {x: _banks(offsets[x], x, units) for x, tensor in formulas.tensors.items() if tensor.values is None}
        self._engines = [
            EngineBuilder(each, self._operators, formulas.tensors, banks, rom_bits).build() for each in plans
        ]
        self._homes, self._state = (
            _memories(formulas, banks),
            register("state", index_bits(len(plans) + 2), resets=True),
        )
        self._inputs, self._outputs = list[Bits](), dict[str, Bits]()

    def _ram(self, depth: int, width: int, count: int) -> Module:
        written = [port("write_enable", 1), port("write_address", index_bits(depth)), port("write_data", width)]
        addresses = [port(f"address{n}", index_bits(depth)) for n in range(count)]
        outputs = {
            f"data{n}": Bits("memory", (x, *written), width, (f"read{n}", depth)) for n, x in enumerate(addresses)
        }
        note = f"A memory of {depth} words. A read takes one cycle, and never meets a write to its own word."
        return Module(
            self._operators.name("ram", f"{depth}x{width}", f"r{count}"), note, [*written, *addresses], outputs
        )

    def _streams(self, tensors: Sequence[Any], is_open: Bits, *, is_input: bool) -> tuple[list[Channel], Bits]:
        """All at once, an element at a time. With whether the last of them ends in this cycle."""
        channels, ends, flags = [], [], []
        for storage in tensors:
            name, home, width = self._words[storage], self._homes[storage], storage.dtype.width
            counter, is_whole = Counters(f"{name}_count", (storage.size,)), register(f"{name}_is_whole", 1, resets=True)
            ours, theirs = is_open & ~is_whole, port(f"{name}_{'valid' if is_input else 'ready'}", 1)
            moves = (ours & theirs).named(f"{name}_moves")
            counter.drive(moves)
            place = counter.values[0].bits if counter.values else constant(0, 1)
            self._inputs += [theirs, *[port(f"{name}_data", width)] * is_input]
            self._outputs[f"{name}_{'ready' if is_input else 'valid'}"] = ours
            if is_input:
                home.writes.append((moves, place, self._inputs[-1]))
            else:  # the read for the next cycle's element
                low = index_bits(home.banks)
                row = counter.following(moves).get(0, place).unsigned(low + index_bits(home.depth))[low:]
                for bank in range(home.banks):
                    home.addresses[bank, 0].append((self._state.eq(len(self._engines) + 1), row))
                self._outputs[f"{name}_data"] = select(
                    place.unsigned(low), [home.port(n, 0) for n in range(home.banks)]
                )
            flags.append(is_whole)
            ends.append(is_whole | moves & counter.at_end())
            channels.append(Channel(name, [(f"{name}_data", width)], [storage], storage.size))
        done = all_of(ends).named("has_taken" if is_input else "has_given")
        for flag, end in zip(flags, ends, strict=True):
            flag.drive(end & ~done)
        return channels, done

    def _run(self, number: int, engine: Engine, word: Bits) -> dict[str, Bits]:
        kernel, taken = self._formulas.kernels[number], defaultdict[Any, int](int)
        active, keys = self._state.eq(number + 1).named(f"{kernel.name}_active"), []
        for storage, bank in engine.reads:
            keys.append((bank, taken[storage, bank]))
            taken[storage, bank] += 1
        homes = [self._homes[storage] for storage, _ in engine.reads]
        fetched = [port(f"{REQUEST}_ready", 1), port(f"{RESPONSE}_valid", 1), word[: engine.weight_bits]] * bool(
            engine.weights
        )
        outputs = engine.module(
            active, *(home.port(*key) for home, key in zip(homes, keys, strict=True)), *fetched, label=kernel.name
        )
        for n, (home, key) in enumerate(zip(homes, keys, strict=True)):
            home.addresses[key].append((active, outputs[f"read{n}_address"]))
        self._homes[kernel.result.storage].writes.append(
            (outputs["write_enable"], outputs["write_address"], outputs["write_data"])
        )
        return outputs

    def design(self) -> Design:
        formulas, state, engines = self._formulas, self._state, self._engines
        weights, word = list[int](), port(f"{RESPONSE}_data", max(each.weight_bits for each in engines))
        given, has_taken = self._streams([*formulas.inputs.values()], state.eq(0), is_input=True)
        runs, requests = [self._run(number, each, word) for number, each in enumerate(engines)], []
        is_giving = register("is_giving", 1, resets=True)
        made, has_given = self._streams(formulas.outputs, is_giving, is_input=False)
        is_giving.drive(state.eq(len(engines) + 1) & ~has_given)
        state.drive(mux(has_given, 0, state + 1), any_of([has_taken, has_given, *(each["done"] for each in runs)]))
        width = max(index_bits(sum(len(each.weights) for each in engines)), 1)
        for engine, outputs in (pair for pair in zip(engines, runs, strict=True) if pair[0].weights):
            requests.append((outputs[f"{REQUEST}_valid"], outputs[f"{REQUEST}_address"].unsigned(width) + len(weights)))
            weights += engine.weights
        if weights:
            self._inputs += [port(f"{REQUEST}_ready", 1), port(f"{RESPONSE}_valid", 1), word]
            self._outputs |= {
                f"{REQUEST}_valid": any_of(valid for valid, _ in requests),
                f"{REQUEST}_address": _chosen(requests),
            }
            self._outputs[f"{RESPONSE}_ready"] = any_of(
                each[f"{RESPONSE}_ready"] for each in runs if f"{RESPONSE}_ready" in each
            )
        ram, memories = cache(self._ram), dict.fromkeys(self._homes.values())
        for memory in memories:
            memory.connect(ram)
        cycles = max(x.words for x in given) + sum(each.cycles for each in engines) + 1 + max(x.words for x in made)
        note = "The whole model. It takes an item's inputs, runs a kernel in each state, and then gives the results."
        bits = sum(each.depth * each.width * each.banks for each in memories)
        return Design(
            Module(self._name, note, self._inputs, self._outputs),
            given,
            made,
            cycles,
            cycles,
            weights,
            word.width,
            bits,
        )


def machine(
    name: str, formulas: Formulas, words: Mapping[Storage, str], period: float, units: int, rom_bits: int
) -> Design:
    return _Machine(name, formulas, words, period, units, rom_bits).design()
