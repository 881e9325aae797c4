"""Reads ttnn's graph capture of a program as what each op allocated and launched."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Operation

from tilewright.targets.tenstorrent.emit.source import ModelFile

_SCRATCH = ("circular_buffer_allocate", "dataflow_buffer_allocate", "scratchpad_allocate")
_DRAM = 0
_MAKES_A_TENSOR = "tt::tt_metal::create_device_tensor"


@dataclass
class OpUsage:
    #: Each kernel's name, and the bytes of a core's L1 that tensors hold and that its scratch takes.
    kernels: list[tuple[str, int, int]] = field(default_factory=list)
    #: The address and the bytes a core of each L1 buffer that it allocates.
    allocations: list[tuple[int, int]] = field(default_factory=list)
    #: The activations that its kernels read from and write to DRAM.
    dram_bytes: int = 0


class Measured(NamedTuple):
    #: ttnn's own figure for tensors and scratch together.
    l1_peak_bytes: int
    calls: dict[Operation, OpUsage]

    @property
    def dram_bytes(self) -> int:
        return sum(call.dram_bytes for call in self.calls.values())


def _by_op(graph: Sequence[Any], source: ModelFile) -> Iterator[tuple[Any, ...]]:
    """Each node, after the op that it belongs to."""
    op = None
    for kind, details, *rest in graph:
        if kind == "function_start" and details["name"].startswith("line "):
            op = source.ops.get(int(details["name"].removeprefix("line ")))
        elif op is not None:
            yield op, kind, details or {}, *rest


def _launches(graph: Sequence[Any], source: ModelFile, calls: dict[Operation, OpUsage]) -> None:
    held, name = 0, ""
    for op, kind, details, *_ in _by_op(graph, source):
        kernels = calls[op].kernels
        if kind in ("buffer_allocate", "buffer_deallocate") and details["type"] == "L1":
            held += int(details["max_size_per_bank"]) * (1 if kind == "buffer_allocate" else -1)
        elif "program_factory_type" in details:
            name = f"{details['name']}/{details['program_factory_type'].rpartition('::')[2]}"
        elif kind == "circular_buffer_deallocate_all":
            kernels.append((name, held, 0))
        elif kind in _SCRATCH and not int(details.get("borrows_memory", details.get("globally_allocated", 0))):
            kernels[-1] = (*kernels[-1][:2], kernels[-1][2] + int(details["size"]))


def _address(tensor: dict[str, Any]) -> Any:
    """A view has its address only in its list of shards, so that is where it is read."""
    return json.loads(tensor["device_tensors"])[0].get("address")


def _buffers(graph: Sequence[Any], source: ModelFile, calls: dict[Operation, OpUsage]) -> None:
    """An activation is a tensor that the call allocates. Each kernel counts each of its tensors once, whole."""
    in_dram: dict[int, int] = {}
    is_tensor = False
    for op, kind, details, _, inputs in _by_op(graph, source):
        call = calls[op]
        if kind == "function_start":
            is_tensor = details["name"] == _MAKES_A_TENSOR
            if details["name"].startswith("read "):
                call.dram_bytes += in_dram.get(int(details["name"].removeprefix("read ")), 0)
            if "program_factory_type" in details:
                read = {_address(graph[each][1]) for each in inputs if graph[each][1].get("buffer_type") == _DRAM}
                call.dram_bytes += sum(in_dram.get(address, 0) for address in read)
        elif kind == "buffer_allocate" and details["type"] == "L1":
            call.allocations.append((int(details["address"]), int(details["max_size_per_bank"])))
        elif kind == "buffer_allocate" and details["type"] == "DRAM":
            in_dram[int(details["address"])] = int(details["size"]) * is_tensor
            call.dram_bytes += int(details["size"]) * is_tensor


def read_captures(captures: dict[str, Any], source: ModelFile) -> Measured:
    calls: dict[Operation, OpUsage] = defaultdict(OpUsage)
    _launches(captures["dry"], source, calls)
    _buffers(captures["real"], source, calls)
    return Measured(captures["peak"], dict(calls))
