"""A small model as one datapath: every operator is there, and an item enters at each cycle."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.loops.affine import Affine
from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Storage, walk
from tilewright.targets.verilog.hardware.design import Channel, Design
from tilewright.targets.verilog.hardware.operators import Operators
from tilewright.targets.verilog.hardware.wiring import Steps, Wiring
from tilewright.targets.verilog.logic.bits import Bits, Module, constant, port, wire
from tilewright.targets.verilog.logic.integers import Int, index_of
from tilewright.targets.verilog.logic.names import Names
from tilewright.targets.verilog.logic.pipelining import Pipeline
from tilewright.targets.verilog.real.kernels import TOTAL, Formulas


def operator_count(formulas: Formulas) -> int:
    """That a datapath would have, with one for each term of a fold and for each port."""

    def ops(roots: Any) -> int:
        return sum(x.op not in (CONSTANT, LOAD, GUARD, TOTAL) for root in roots for x in walk(root))

    count = sum(each.size for each in (*formulas.inputs.values(), *formulas.outputs)) // 4
    for kernel in formulas.kernels:
        count += kernel.result.size * ops([kernel.body]) + (
            math.prod(kernel.extents) * (1 + ops(kernel.fold.factors)) if kernel.fold else 0
        )
    return count


def _channel(name: str, tensors: Mapping[Storage, str], names: Names) -> Channel:
    ports = [
        (names.fresh(f"{word}_{n}" if storage.size > 1 else word), storage.dtype.width)  # type: ignore[attr-defined]
        for storage, word in tensors.items()
        for n in range(storage.size)
    ]
    return Channel(name, ports, list(tensors), 1)


def datapath(name: str, formulas: Formulas, words: Mapping[Storage, str], period: float) -> Design:
    names = Names([name, "in_valid", "in_ready", "out_valid", "out_ready"])
    given, made = (
        _channel(x, {each: words[each] for each in y}, names)
        for x, y in (("in", formulas.inputs.values()), ("out", formulas.outputs))
    )
    ports, operators = [port(*each) for each in given.ports], Operators(names, name, period, stalls=True)
    rest = iter(ports)
    elements: dict[Any, list[Bits]] = {storage: [next(rest) for _ in range(storage.size)] for storage in given.tensors}
    for storage, tensor in formulas.tensors.items():
        if tensor.values is not None:
            format: Any = storage.dtype
            elements[storage] = [constant(code, format.width) for code in format.encode(tensor.values).tolist()]

    def read(counters: Mapping[int, Int], storage: Storage, offset: Affine, more: Bits | None) -> Bits:
        place: int = (index_of(offset, counters).low_bits(64) + (more or 0)).data
        return elements[storage][place]

    for kernel in formulas.kernels:
        steps, results = Steps(kernel, None), []
        for point in np.ndindex(kernel.result.shape):
            counters = dict(enumerate(map(Int.of, point)))
            wiring = Wiring(steps, operators, counters, partial(read, counters))
            results.append(wiring.finish(wiring.partial() if kernel.fold else None))
        elements[kernel.result.storage] = results
    in_valid, out_ready, advances = port("in_valid", 1), port("out_ready", 1), wire("advances", 1)
    pipeline = Pipeline(period, in_valid, advances)
    values, latency, _ = pipeline.run([each for storage in made.tensors for each in elements[storage]])
    advances.drive(out_ready | ~pipeline.valid(latency))
    outputs = {"in_ready": advances if latency else out_ready, "out_valid": pipeline.valid(latency)}
    outputs |= {word: each for (word, _), each in zip(made.ports, values, strict=True)}
    timing = (
        f"It takes an item at each cycle, and gives its results {latency} cycles later."
        if latency
        else "It is combinational."
    )
    return Design(
        Module(name, f"The whole model, as one datapath. {timing}", [in_valid, *ports, out_ready], outputs),
        [given],
        [made],
        latency + 1,
        1,
    )
