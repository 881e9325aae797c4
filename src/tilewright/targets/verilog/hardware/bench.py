"""A design's test bench, which stalls its ports at random, and the files of hexadecimal words that it reads."""

from collections.abc import Iterator, Mapping
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from tilewright.loops.expr import Storage
from tilewright.runtime.arrays import Array
from tilewright.targets.verilog.hardware.design import REQUEST, RESPONSE, Channel, Design
from tilewright.targets.verilog.logic.systemverilog import bit_range

#: For each tensor, its codes, with a row for each item.
Codes = Mapping[Storage, Array]
_ZERO = " = '0"


def _bytes_in(channel: Channel) -> int:
    return -(-max(width for _, width in channel.ports) // 8)


def hex_of(channel: Channel, codes: Codes) -> str:
    words = np.hstack([codes[each] for each in channel.tensors]).astype(">u8").reshape(-1, 1).view(np.uint8)
    return words[:, 8 - _bytes_in(channel) :].tobytes().hex("\n", _bytes_in(channel)) + "\n"


def codes_in(channel: Channel, text: str) -> dict[Storage, Array]:
    sizes = [each.size for each in channel.tensors]
    words = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, _bytes_in(channel))
    rows = np.pad(words, ((0, 0), (8 - words.shape[1], 0))).view(">u8").astype(np.uint64).reshape(-1, sum(sizes))
    return dict(zip(channel.tensors, np.split(rows, np.cumsum(sizes[:-1]), axis=1), strict=True))


def vectors(design: Design, codes: Codes) -> dict[str, str]:
    """The files for the channels whose tensors it has."""
    channels = [each for each in (*design.inputs, *design.outputs) if each.tensors[0] in codes]
    files = {f"{each.name}.hex": hex_of(each, codes) for each in channels}
    return files | ({f"{RESPONSE}.hex": "".join(f"{word:x}\n" for word in design.weights)} if design.weights else {})


def _templates() -> dict[str, Template]:
    first, *parts = (resources.files(__package__) / "bench.sv.txt").read_text().split("//// ")
    return {"": Template(first)} | {part.partition("\n")[0]: Template(part.partition("\n")[2]) for part in parts}


def _channels(design: Design, parts: Mapping[str, Template]) -> Iterator[str]:
    for kind, channels in ("source", design.inputs), ("sink", design.outputs):
        for each in channels:
            values: dict[str, Any] = {"name": each.name, "words": each.words, "bits": 8 * _bytes_in(each)}
            lines = (parts[f"{kind} port"].substitute(values, port=name, width=width) for name, width in each.ports)
            yield parts[kind].substitute(values, ports="".join(lines), data=", ".join(name for name, _ in each.ports))
    if design.weights:
        yield parts["weights"].substitute(
            request=REQUEST, response=RESPONSE, top=design.weight_bits - 1, last=len(design.weights) - 1
        )


def bench(design: Design, items: int) -> str:
    top, parts = design.top, _templates()
    signals = [*((each.data, each.width) for each in top.inputs), *((name, x.width) for name, x in top.outputs.items())]
    inputs = {each.data for each in top.inputs}
    return parts[""].substitute(
        name=top.name,
        items=items,
        patience=1000 + 400 * design.cycles,
        signals="".join(f"  logic {bit_range(width)}{name}{_ZERO * (name in inputs)};\n" for name, width in signals),
        pins=", ".join(
            f".{name}({name if name not in top.timing_ports else f'tb_{name}'})"
            for name in (*top.timing_ports, *dict(signals))
        ),
        channels="".join(_channels(design, parts)),
        finished=" && ".join(f"tb_{each.name}_count == tb_items * {each.words}" for each in design.outputs),
        closes="".join(f"      $fclose(tb_{each.name}_file);\n" for each in design.outputs),
    )
