"""Turns ops whose registers are allocated into instructions: loops into branches, and copies into moves."""

from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import PurePath
from typing import Any

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Block, Operation, SSAValue

from tilewright.errors import KernelError
from tilewright.ir.definition import settings_of
from tilewright.ir.diagnostics import diagnostic
from tilewright.targets.amdgpu import dialect
from tilewright.targets.amdgpu.allocate import Word, copies_of
from tilewright.targets.amdgpu.builder import literal_of
from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.dialect import Registers, registers_of, row_of
from tilewright.targets.amdgpu.isa import Row, Unit
from tilewright.targets.amdgpu.listing import Instruction, Operand

#: By the files of the target and the source.
_MOVES = {
    "va": "v_accvgpr_read_b32",
    "av": "v_accvgpr_write_b32",
    "aa": "v_accvgpr_mov_b32",
    "as": "v_accvgpr_write_b32",
}
_MOVES |= {"a#": "v_accvgpr_write_b32"}


def _operand(value: SSAValue, signs: int = 0) -> Any:
    number = literal_of(value)
    return Operand(registers_of(value), bool(signs & 1), bool(signs & 2)) if number is None else number


def _one(word: Word) -> Any:
    file, _, first = registers_of(word[0])
    return literal_of(word[0]) if first is None else Operand(Registers(file, 1, first + word[1]))


def _source(op: Operation) -> str:
    """A file's name stays within its comment."""
    if not isinstance(place := op.location, FileLineColLoc):
        return ""
    return f"{ascii(PurePath(place.filename.data).name)[1:-1]}:{place.line.data}"


def _moves(op: Operation) -> Iterator[Instruction]:
    """A move goes once its target has been read. What is left are cycles, which three exclusive ors turn."""
    pending = {_one(target): _one(source) for target, source in copies_of(op)}
    while pending := {target: source for target, source in pending.items() if target != source}:
        needed = set(pending.values())
        for target in (free := [each for each in pending if each not in needed]):
            files = target.registers.file + (
                source.registers.file if isinstance(source := pending.pop(target), Operand) else "#"
            )
            yield Instruction(_MOVES.get(files, f"{files[0]}_mov_b32"), (target, source), source=_source(op))
        if not free:
            a, b = pending.popitem()
            if a.registers.file == "a" or a.registers.file != b.registers.file:
                raise diagnostic(KernelError, op.location, "accumulator registers cannot change places; pin them")
            yield from (Instruction(f"{a.registers.file}_xor_b32", (x, a, b), source=_source(op)) for x in (a, b, a))
            pending = {target: b if source == a else source for target, source in pending.items()}


class _Flattening:
    def __init__(self, name: str, chip: Chip, starts: Mapping[SSAValue, int]) -> None:
        self._labels, self._starts = (f".L{name}_{number}" for number in count()), starts
        self._set_lanes, self._lanes = f"s_mov_b{chip.wave}", "exec" if chip.is_cdna else "exec_lo"
        self.code: list[Instruction] = []
        self._mask: Any = -1

    def add(self, *instructions: Instruction, mask: Any = -1) -> None:
        """All lanes run but during accesses that have a mask."""
        for each in instructions:
            if mask != self._mask:
                self.code.append(Instruction(self._set_lanes, (self._lanes, mask), source=each.source))
            self._mask = mask
            self.code.append(each)

    def _instruction(self, op: Operation, row: Row) -> None:
        settings, own = settings_of(op), len(row.operands)
        extra = {registers_of(each).file: each for each in op.operands[own:]}
        operands = [
            *map(_operand, op.results),
            *(_operand(x, settings.get("signs", 0) >> 2 * n) for n, x in enumerate(op.operands[:own])),
        ]
        offset = settings.get("offset", 0) + (self._starts[extra["lds"]] if "lds" in extra else 0)
        modifiers = (
            f"offset:{offset}" if offset and row.unit is not Unit.SCALAR_MEMORY else settings.get("modifiers", "")
        )
        operands += [offset] * (row.unit is Unit.SCALAR_MEMORY)
        if row.name in ("s_nop", "s_waitcnt_depctr"):
            operands, modifiers = [int(modifiers)], ""
        if row.unit is Unit.MATRIX and isinstance(operands[-1], Operand):
            operands[-1] = operands[0]
        made = Instruction(row.name, tuple(operands), modifiers, _source(op), "loads" in settings)
        self.add(made, mask=_operand(extra["s"]) if "s" in extra else -1)

    def _loop(self, op: Operation) -> None:
        body, turns, top, end = op.regions[0].block, _operand(op.operands[0]), next(self._labels), next(self._labels)
        counter, source = _operand(body.args[0]), _source(op)
        test = Instruction("s_cmp_lt_i32", (counter, turns), source=source)
        may_skip = not isinstance(turns, int) or turns <= 0
        self.add(
            Instruction("s_mov_b32", (counter, 0), source=source),
            *[test, Instruction("s_cbranch_scc0", (end,))] * may_skip,
        )
        self.add(Instruction("label", (top,)))
        self.block(body)
        self.add(
            Instruction("s_add_i32", (counter, counter, 1), source=source), test, Instruction("s_cbranch_scc1", (top,))
        )
        self.add(*[Instruction("label", (end,))] * may_skip)

    def block(self, body: Block) -> None:
        for op in body.ops:
            self.add(*_moves(op))
            if row := row_of(op):
                self._instruction(op, row)
            elif isinstance(op, dialect.Loop):
                self._loop(op)


def flatten(body: Block, name: str, chip: Chip, starts: Mapping[SSAValue, int]) -> list[Instruction]:
    """``starts`` has the places of its buffers in shared memory."""
    (flattening := _Flattening(name, chip, starts)).block(body)
    return [*flattening.code, Instruction("s_endpgm")]
