"""Inserts a wait before the first use of each load's result, which lets as many later loads as it can go on.

A wave counts its accesses that are under way: ``vmcnt`` for global memory, and ``lgkmcnt`` for shared memory and scalar
loads. They end in order, but for scalar loads, so a wait for a count of n means all but the last n.
"""

from typing import Any

from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.isa import Unit
from tilewright.targets.amdgpu.listing import Instruction, predecessors

COUNTERS = {"vmcnt": 62, "lgkmcnt": 14}  # each with the most that a wait may leave
#: By counter, and by register or by unit: the fewest accesses that may have begun since its own.
Ages = dict[tuple[str, Any], int]


def counter_of(instruction: Instruction, chip: Chip) -> str | None:
    """RDNA counts stores apart, and nothing needs to wait for those."""
    if instruction.row.unit is Unit.GLOBAL:
        return "vmcnt" if chip.is_cdna or instruction.writes else None
    return "lgkmcnt" if instruction.row.unit in (Unit.SHARED, Unit.SCALAR_MEMORY) else None


def _needed(ages: Ages, instruction: Instruction) -> dict[str, int]:
    awaited: set[Any] = {*instruction.reads, *instruction.writes}
    if instruction.name == "s_barrier":
        awaited |= {Unit.SHARED, *[Unit.GLOBAL] * instruction.awaits_loads}
    counts = {name: [ages[name, each] for each in awaited if (name, each) in ages] for name in COUNTERS}
    found = {name: min(*each, COUNTERS[name]) for name, each in counts.items() if each}
    return found | {"lgkmcnt": 0} if "lgkmcnt" in found and ("lgkmcnt", Unit.SCALAR_MEMORY) in ages else found


def _after(ages: Ages, instruction: Instruction, counts: dict[str, Any], chip: Chip) -> Ages:
    if instruction.name == "s_waitcnt":
        counts = {name: count for name in COUNTERS if (count := instruction.setting(name)) is not None}
        counts = {name: n for name, n in counts.items() if not n or (name, Unit.SCALAR_MEMORY) not in ages}
    if counts:
        ages = {key: age for key, age in ages.items() if age < counts.get(key[0], age + 1)}
    if name := counter_of(instruction, chip):
        ages = {key: min(age + (key[0] == name), COUNTERS[key[0]]) for key, age in ages.items()}
        is_marked = instruction.writes or name == "lgkmcnt"
        ages |= dict.fromkeys(
            ((name, each) for each in (*instruction.writes, *[instruction.row.unit] * bool(is_marked))), 0
        )
    return ages


def insert_waits(code: list[Instruction], chip: Chip) -> list[Instruction]:
    sources, after, at_labels = predecessors(code), dict[int, Ages](), dict[int, Ages]()
    has_changed = True
    while has_changed:
        ages, has_changed, made = Ages(), False, list[Instruction]()
        for number, instruction in enumerate(code):
            if instruction.name == "label":
                ages = dict(at_labels.get(number, {}))
                for key, age in (pair for each in sources[number] for pair in after.get(each, {}).items()):
                    ages[key] = min(ages.get(key, age), age)
                has_changed |= at_labels.get(number) != ages
                at_labels[number] = ages
            if counts := _needed(ages, instruction):
                spelled = " ".join(f"{name}({count})" for name, count in counts.items())
                made.append(Instruction("s_waitcnt", modifiers=spelled, source=instruction.source))
            made.append(instruction)
            after[number] = ages = _after(ages, instruction, counts, chip)
    return made
