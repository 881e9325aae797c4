"""The pairs of instructions that the hardware does not keep apart by itself, and the no-ops that do.

The rules are those of AMD's ISA manuals and of LLVM's hazard recognizer, for the instructions in our table.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.isa import VECTOR_UNITS, Unit
from tilewright.targets.amdgpu.listing import Instruction, each_of, predecessors

#: How many instructions back a hazard can lie.
REACH = 48
_MOST_STATES, _MOST_NOPS = 11, 8
_VECTOR_RESULTS = Instruction("s_waitcnt_depctr", (0x0FFF,))
_ACCESSES = Unit.GLOBAL, Unit.SHARED


class Hazard(NamedTuple):
    earlier: Instruction
    reason: str
    #: What must come between them.
    cure: tuple[Instruction, ...]
    states: int = 1


def _after_product(first: Instruction, then: Instruction) -> tuple[int, str]:
    """One on f32 runs on the vector unit, and ends a state sooner."""
    passes, is_single = first.row.passes, first.row.meaning == "float32"
    if then.row.unit is Unit.MATRIX and not first.writes & each_of(then.sources[:2]):
        is_partial = first.writes & then.reads and first.writes != each_of(then.sources[2:])
        return (passes + (not is_single)) * bool(is_partial), "takes part of a product's result as its sums"
    if first.writes & (then.reads | then.writes if then.row.unit in (*VECTOR_UNITS, *_ACCESSES) else then.reads):
        return passes + 3 - is_single, "uses a product's result"
    overwrites = not is_single and each_of(first.sources[2:]) & then.writes
    return (passes - 1) * bool(overwrites), "writes over the sums that a product is reading"


def _states(first: Instruction, then: Instruction) -> tuple[int, str]:
    """On CDNA: the wait states that must lie between them, and why."""
    unit, later, passed = first.row.unit, then.row.unit, first.writes & then.reads
    if unit is Unit.MATRIX:
        return _after_product(first, then)
    if unit is Unit.GLOBAL and not first.writes and later in VECTOR_UNITS:
        data = each_of(first.sources[1:2])
        return 2 * bool(len(data) > 2 and data & then.writes), "writes over the data of a wide store"
    if then.name.endswith("_dpp") and first.writes & (then.reads | then.writes):  # it may keep its old result
        return 2, "reads another lane's new value"
    if not passed or unit not in VECTOR_UNITS:
        return 0, ""
    if min(passed)[0] == "s":
        return 5 if later is Unit.GLOBAL else 2 * (
            later in VECTOR_UNITS
        ), "reads a scalar register that the vector unit wrote"
    if later is Unit.MATRIX:
        return 2, "gives a product a value that the vector unit wrote"
    is_forwarded = (unit is Unit.TRANSCENDENTAL and later is Unit.VECTOR) or then.name == "v_readfirstlane_b32"
    return int(is_forwarded), "reads a result that cannot be forwarded"


def _nops(states: int) -> tuple[Instruction, ...]:
    return tuple(Instruction("s_nop", (min(left, _MOST_NOPS) - 1,)) for left in range(states, 0, -_MOST_NOPS))


def _on_cdna(history: Iterable[Instruction], then: Instruction) -> Iterator[Hazard]:
    """Accesses of one kind in a row are replayed together after a page fault, so none may spoil another's operands."""
    states, clause, is_unbroken = 0, [then], then.row.unit in (Unit.GLOBAL, Unit.SCALAR_MEMORY)
    for first in history:
        if states >= _MOST_STATES and not is_unbroken:
            return
        needed, reason = _states(first, then)
        if needed > states:
            yield Hazard(first, reason, _nops(needed - states), needed - states)
        if is_unbroken := is_unbroken and first.row.unit is then.row.unit:
            clause.append(first)
            written = frozenset().union(*(each.writes for each in clause))
            if (first.writes and not then.writes) or (
                (written - then.writes or first.writes) and any(written & each.reads for each in clause)
            ):
                yield Hazard(first, "may be replayed with a load that spoils its operands", _nops(1))
        states += first.states


def _on_rdna(history: Iterable[Instruction], then: Instruction) -> Iterator[Hazard]:
    vector, transcendental, is_pending = 0, 0, True
    for first in history if then.row.unit in VECTOR_UNITS else ():
        if vector > 5 or transcendental > 1:
            return
        unit = first.row.unit
        is_pending &= unit not in _ACCESSES and replace(first, source="") != _VECTOR_RESULTS
        if is_pending and unit is Unit.TRANSCENDENTAL and first.writes & then.reads:
            yield Hazard(first, "reads a transcendental result", (_VECTOR_RESULTS,))
        if not vector and unit is then.row.unit is Unit.MATRIX and first.writes & each_of(then.sources[:2]):
            yield Hazard(first, "multiplies the last product's result", (Instruction("v_nop"),))
        vector, transcendental = vector + (unit in VECTOR_UNITS), transcendental + (unit is Unit.TRANSCENDENTAL)


def hazard_of(history: Iterable[Instruction], then: Instruction, chip: Chip) -> Hazard | None:
    """The worst. The history has the latest instruction first."""
    if not (then.reads or then.writes):
        return None
    found = (_on_cdna if chip.is_cdna else _on_rdna)((each for each in history if each.name != "label"), then)
    return max(found, key=lambda each: each.states, default=None)


def insert_no_ops(code: list[Instruction], chip: Chip) -> list[Instruction]:
    sources, cures = predecessors(code), [list[Instruction]() for _ in code]
    joins = [number for number, each in enumerate(sources) if len(each) > 1]

    def histories(number: int, room: int) -> Iterator[Iterator[Instruction]]:
        """One for each way to the instruction. They are read lazily, since most hazards end within a few."""
        join = max((each for each in joins if each <= number), default=0)

        def own() -> Iterator[Instruction]:
            yield from reversed(cures[number])
            for earlier in range(number - 1, join - 1, -1):
                yield from (code[earlier], *reversed(cures[earlier]))

        if number - join >= room or not join:
            yield own()
        for source in sources[join] if number - join < room and join else ():
            yield from (chain(own(), [code[source]], each) for each in histories(source, room - (number - join) - 1))

    for number, instruction in enumerate(code):
        while found := [x for each in histories(number, REACH) if (x := hazard_of(each, instruction, chip))]:
            cures[number] += [replace(x, source=instruction.source) for x in max(found, key=lambda x: x.states).cure]
    return [each for before, instruction in zip(cures, code, strict=True) for each in (*before, instruction)]
