"""Runs a kernel's text. Many blocks run at once, and their waves part ways only where a branch differs."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from tilewright.errors import KernelError
from tilewright.runtime.arrays import address_of
from tilewright.targets.amdgpu.chips import CHIPS
from tilewright.targets.amdgpu.listing import parse
from tilewright.targets.amdgpu.sim.memory import FaultError, GlobalMemory, SharedMemory
from tilewright.targets.amdgpu.sim.waves import Waves
from tilewright.targets.gpu.replay import Launch, Span
from tilewright.targets.gpu.simulated import hazard

_THREADS_AT_ONCE = 1 << 15


class SimulatedKernel:
    def __init__(self, text: str) -> None:
        def field(name: str) -> str:
            return str(re.findall(rf"{name}\W+(\w+)", text)[-1])

        self._chip, self._symbol = CHIPS[field("amdgcn-amd-amdhsa")], field(r"\n\.amdhsa_kernel")
        self._threads, self._shared_bytes = (
            int(field("max_flat_workgroup_size")),
            int(field("amdhsa_group_segment_fixed_size")),
        )
        self._lines, self._code = zip(*parse(text), strict=True)
        self._labels = {each.operands[0]: place for place, each in enumerate(self._code) if each.name == "label"}
        #: Of the slowest wave in the last launch, if it had its SIMD to itself.
        self.cycles = 0

    def _where(self, place: int) -> str:
        code, _, source = map(str.strip, str(self._code[place]).partition(";"))
        return f"`{code}` at {source or f'line {self._lines[place]} of its assembly'}"

    def _error(self, place: int, kind: str, what: str, other: int | None = None) -> KernelError:
        error = hazard(
            kind,
            self._symbol,
            f"{self._where(place)} {what}" + (f"\n  note: see {self._where(other)}" if other is not None else ""),
        )
        error.line = int(self._code[place].source.rpartition(":")[2] or self._lines[place])
        return error

    def _until_barrier(self, running: list[Waves]) -> Iterator[Waves]:
        """Gives those that wait there."""
        while running:
            instruction = self._code[(waves := running[-1]).place]
            try:
                waves.run(instruction)
            except FaultError as fault:
                raise self._error(waves.place, *fault.args) from None
            waves.place += 1
            if instruction.name in ("s_barrier", "s_endpgm"):
                self.cycles = max(
                    self.cycles, running.pop().cycles * (4 if self._chip.is_cdna else 1)
                )  # CDNA issues in 4
                yield from [waves] * (instruction.name == "s_barrier")
            elif (
                instruction.name.startswith("s_cbranch")
                and (jumps := waves.condition == instruction.name.endswith("1")).any()
            ):
                running[-1:] = [waves] if jumps.all() else [waves.part(~jumps), waves.part(jumps)]
                running[-1].place = self._labels[instruction.operands[0]]

    def _run_blocks(self, numbers: range, buffers: GlobalMemory, arguments: int) -> None:
        chip, shared = self._chip, SharedMemory(len(numbers), self._shared_bytes)
        blocks, within = np.divmod(np.arange(len(numbers) * self._threads // chip.wave), self._threads // chip.wave)
        running = [first := Waves(chip, blocks, within, buffers, shared)]
        given = {("s", n): np.full((len(blocks), 1), arguments >> 32 * n & 0xFFFFFFFF) for n in range(2)}
        given |= {
            ("s", chip.user_registers): blocks[:, None] + numbers.start,
            ("v", 0): within[:, None] * chip.wave + np.arange(chip.wave),
        }
        first.registers = {register: each.astype(np.uint32) for register, each in given.items()}
        while running := list(self._until_barrier(running)):
            shared.pass_barrier()
            for waves in running:
                try:
                    waves.pass_barrier()
                except FaultError as fault:
                    raise self._error(waves.place - 1, *fault.args) from None

    def run(self, launch: Launch) -> None:
        layout = f"<{len(launch.spans)}Q{len(launch.sizes)}i"
        arguments = np.frombuffer(
            struct.pack(layout, *(each.address for each in launch.spans), *launch.sizes), np.uint8
        )
        buffers, self.cycles = GlobalMemory([*launch.spans, Span(address_of(arguments), arguments.nbytes)]), 0
        with np.errstate(all="ignore"):
            for first in range(0, launch.blocks, step := _THREADS_AT_ONCE // self._threads):
                self._run_blocks(range(first, min(first + step, launch.blocks)), buffers, address_of(arguments))
