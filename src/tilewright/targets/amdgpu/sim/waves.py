"""Waves that are at the same instruction, and so can be simulated as one."""

from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.arrays import Array
from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.hazards import REACH, hazard_of
from tilewright.targets.amdgpu.isa import MEMORY_LATENCIES, Unit
from tilewright.targets.amdgpu.listing import Instruction, Operand, Register, each_of
from tilewright.targets.amdgpu.sim import lanes
from tilewright.targets.amdgpu.sim.memory import MOVED_BASE, POISON, FaultError, GlobalMemory, SharedMemory
from tilewright.targets.amdgpu.waits import COUNTERS, counter_of

_TYPES = {"u": np.uint32, "h": np.uint32, "i": np.int32, "f": np.float32, "d": np.float64, "q": np.uint64}


class _Access(NamedTuple):
    """One that is under way."""

    place: int
    instruction: Instruction
    ends: int
    #: For shared memory: notes it once more, since it may end after a barrier.
    note: Callable[[], None] | None


class Waves:
    def __init__(self, chip: Chip, blocks: Array, waves: Array, buffers: GlobalMemory, shared: SharedMemory) -> None:
        """For each wave: its block's place in the shared memory, and its own number in the block."""
        self._chip, self._blocks, self._waves, self._buffers, self._shared = chip, blocks, waves, buffers, shared
        self.registers: dict[Register, Array] = {}
        self.place = self.cycles = 0
        self.condition, self._lanes = np.zeros(len(blocks), bool), np.ones((len(blocks), chip.wave), bool)
        self._history = deque[tuple[int, Instruction]](maxlen=REACH)
        self._queues: dict[str, list[_Access]] = {name: [] for name in COUNTERS}
        self._loading: dict[Register, int] = {}

    def part(self, chosen: Array) -> "Waves":
        other = copy(self)
        other.registers, other._history = {key: x[chosen] for key, x in self.registers.items()}, self._history.copy()
        other._queues, other._loading = {name: [*each] for name, each in self._queues.items()}, dict(self._loading)
        for name in ("_blocks", "_waves", "condition", "_lanes"):
            setattr(other, name, getattr(self, name)[chosen])
        return other

    def _words(self, operand: Any, count: int = 1) -> list[Array]:
        if isinstance(operand, int):
            return [np.full((len(self._blocks), 1), operand >> 32 * n & 0xFFFFFFFF, np.uint32) for n in range(count)]
        if missing := each_of((operand,)) - self.registers.keys():
            raise FaultError("undefined register", "reads {}{}, which nothing has written".format(*min(missing)))
        return [self.registers[each] for each in sorted(each_of((operand,)))]

    def _spread(self, operand: Any, count: int = 1) -> list[Array]:
        return [np.broadcast_to(each, self._lanes.shape) for each in self._words(operand, count)]

    def read(self, operand: Any, letter: str) -> Array:
        words = self._words(operand, self._chip.mask_registers if letter == "m" else 1 + (letter in "dq"))
        if letter == "m":
            return np.unpackbits(np.concatenate(words, 1).view(np.uint8), axis=1, bitorder="little").astype(bool)
        value = (np.stack(np.broadcast_arrays(*words), -1) if len(words) > 1 else words[0][..., None]).view(
            _TYPES[letter]
        )[..., 0]
        value = abs(value) if isinstance(operand, Operand) and operand.is_absolute else value
        return -value if isinstance(operand, Operand) and operand.is_negated else value

    def _set(self, operand: Any, words: Sequence[Array]) -> None:
        shape = (len(self._blocks), 1) if operand.registers.file == "s" else self._lanes.shape
        self.registers.update(zip(sorted(each_of((operand,))), (np.broadcast_to(x, shape) for x in words), strict=True))

    def _compute(self, instruction: Instruction) -> None:
        row, target = instruction.row, instruction.operands[0]
        if isinstance(target, str):
            self._lanes = self.read(instruction.sources[0], "m")
            return
        value = np.asarray(row.meaning(*map(self.read, instruction.sources, row.operands)))
        if row.name == "v_cvt_f16_f32" and not self._chip.is_cdna:  # RDNA leaves the high half as it was
            value = value | POISON << 16
        if row.result == "m":
            words = np.packbits(value & self._lanes, axis=1, bitorder="little").view(np.uint32)[:, None]
        else:
            words = np.ascontiguousarray(value.astype(_TYPES[row.result], copy=False))[..., None].view(np.uint32)
        self._set(target, list(np.moveaxis(words, -1, 0)))

    def _cross(self, instruction: Instruction) -> None:
        name, row, sources = instruction.name, instruction.row, instruction.sources
        operands = [self._spread(each, int(count)) for each, count in zip(sources, row.operands, strict=True)]
        words: Any = operands[-1]
        if row.unit is Unit.MATRIX and (words := lanes.product(row, *operands)) is None:
            raise FaultError("hazard", "needs the same operands in both halves of the wave")
        if name.endswith("_dpp"):
            moved = operands[0][0][:, lanes.dpp_sources(instruction.modifiers, self._chip.wave)]
            words = [(moved.view(np.float32) + words[0].view(np.float32)).view(np.uint32) if "add" in name else moved]
        elif name == "ds_bpermute_b32":
            chosen = (operands[0][0] + (instruction.setting("offset") or 0)) // 4 % self._chip.wave
            words = [
                np.where(np.take_along_axis(self._lanes, chosen, 1), np.take_along_axis(words[0], chosen, 1), 0).astype(
                    np.uint32
                )
            ]
        self._set(instruction.operands[0], [words[0][:, :1]] if name == "v_readfirstlane_b32" else words)

    def _base(self, operand: Any) -> int:
        if len(bases := np.unique(self.read(operand, "q"))) > 1:
            raise FaultError("out of bounds", MOVED_BASE)
        return int(bases[0])

    def _access(self, instruction: Instruction) -> Callable[[], None] | None:
        row, sources, active, note = instruction.row, instruction.sources, self._lanes, None
        nbytes = row.meaning if isinstance(row.meaning, int) else 4
        if row.unit is Unit.SCALAR_MEMORY:
            if self._base(sources[0]) in self._buffers.written:
                raise FaultError("race", "reads a buffer that the kernel writes, which the scalar cache may not see")
            data, indices = self._buffers.reach(self._base(sources[0]), np.array(sources[1:]), nbytes)
            self._set(instruction.operands[0], list(data[indices[0]]))
            return None
        offsets = self._spread(sources[0])[0][active].astype(np.int64) + (instruction.setting("offset") or 0)
        if row.unit is Unit.GLOBAL:
            data, indices = self._buffers.reach(base := self._base(sources[-1]), offsets, nbytes)
            self._buffers.written |= set() if row.result else {base}
        else:
            blocks, waves = (
                np.broadcast_to(each[:, None], active.shape)[active] for each in (self._blocks, self._waves)
            )
            data, indices = self._shared.reach(blocks, offsets, nbytes)
            (
                note := partial(
                    self._shared.note, indices * min(nbytes, 4) // 4, waves, self.place, writes=not row.result
                )
            )()
        if row.result:
            loaded = np.full((*active.shape, indices.shape[1]), POISON)
            loaded[active] = data[indices]
            self._set(instruction.operands[0], list(np.moveaxis(loaded, -1, 0)))
        elif isinstance(row.meaning, int):
            data[indices] = np.stack(self._spread(sources[1]), -1)[active]
        else:
            row.meaning[0].at(
                data.view(row.meaning[1]), indices[:, 0], self._spread(sources[1])[0][active].view(row.meaning[1])
            )
        return note

    def _wait(self, instruction: Instruction) -> None:
        """Scalar loads end in any order, so only a count of 0 is sure to cover one."""
        for name, queue in self._queues.items():
            if (count := instruction.setting(name)) is not None:
                ordered = [each for each in queue if not count or each.instruction.row.unit is not Unit.SCALAR_MEMORY]
                ended = ordered[: max(len(ordered) - count, 0)]
                self._queues[name] = [each for each in queue if not any(each is other for other in ended)]
                self.cycles = max([self.cycles, *(each.ends for each in ended)])
                for register in (register for each in ended for register in each.instruction.writes):
                    del self._loading[register]

    def _check(self, instruction: Instruction) -> None:
        if early := (instruction.reads | instruction.writes) & self._loading.keys():
            does = "reads" if min(early) in instruction.reads else "writes"
            raise FaultError(
                "missing wait",
                "{} {}{}, which is still being loaded".format(does, *min(early)),
                self._loading[min(early)],
            )
        if found := hazard_of((each for _, each in self._history), instruction, self._chip):
            cure = " and ".join(str(each).strip() for each in found.cure)
            place = next(place for place, each in self._history if each is found.earlier)
            raise FaultError("hazard", f"{found.reason} too soon, and needs {cure} before it", place)

    def pass_barrier(self) -> None:
        for access in self._queues["lgkmcnt"]:
            if access.note:
                access.note()

    def run(self, instruction: Instruction) -> None:
        """Any but a branch's jump, a barrier's pause and the end."""
        row, note = instruction.row, None
        self._check(instruction)
        if instruction.name == "s_waitcnt":
            self._wait(instruction)
        elif instruction.name == "s_cmp_lt_i32":
            self.condition = np.less(*(self.read(each, "i")[:, 0] for each in instruction.operands))
        elif row.unit in MEMORY_LATENCIES and row.meaning:
            note = self._access(instruction)
        elif row.operands:
            (self._cross if row.operands.isdigit() else self._compute)(instruction)
        if name := counter_of(instruction, self._chip):
            self._queues[name].append(_Access(self.place, instruction, self.cycles + MEMORY_LATENCIES[row.unit], note))
            self._loading |= dict.fromkeys(instruction.writes, self.place)
        self.cycles += instruction.states * row.passes
        self._history.appendleft((self.place, instruction))
