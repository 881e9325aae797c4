"""Gives each value its registers. Copies of each other are first coalesced into *webs*, which move as one.

An op at the time ``t`` has four moments: its copies read, they write, it reads, and it writes. Where a register is
live is a set of those, as the bits of an integer.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from tilewright.errors import KernelError
from tilewright.ir.diagnostics import diagnostic, note
from tilewright.ir.locations import at
from tilewright.loops.threads.machine import DoesNotFitError
from tilewright.targets.amdgpu import dialect
from tilewright.targets.amdgpu.chips import Chip
from tilewright.targets.amdgpu.dialect import FILES, register_type, registers_of, row_of
from tilewright.targets.amdgpu.isa import Unit

#: A value, and one of its registers.
Word = tuple[SSAValue, int]
#: When a register holds each of some words.
Tenants = dict[Word, int]
_LISTED = 8


def _words(*values: SSAValue) -> list[Word]:
    return [(value, number) for value in values for number in range(registers_of(value).count)]


def copies_of(op: Operation) -> list[tuple[Word, Word]]:
    """The targets and the sources of the moves that are made, all at once, before the op or as it."""
    targets: Sequence[SSAValue]
    sources: Sequence[SSAValue]
    if type(op) in (dialect.Range, dialect.Parts):
        targets, sources = op.results, op.operands
    elif type(op) is dialect.Loop:
        targets, sources = op.regions[0].block.args[1:], op.operands[1:]
    elif type(op) is dialect.Yield:
        targets, sources = op.parent.args[1:], op.operands  # type: ignore[union-attr]
    elif (row := row_of(op)) and row.unit is Unit.MATRIX and registers_of(op.operands[2]).file != "#":
        targets, sources = op.results, op.operands[2:]
    else:
        return []
    return list(zip(_words(*targets), _words(*sources), strict=True))


def _maker(value: SSAValue) -> Any:
    return value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()


def _between(first: int, last: int) -> int:
    return (2 << max(last, first)) - (1 << first)


def _clash(a: Tenants, b: Tenants) -> tuple[Word, Word] | None:
    if not reduce(or_, a.values(), 0) & reduce(or_, b.values(), 0):
        return None
    return next(((x, y) for x, first in a.items() for y, second in b.items() if x != y and first & second), None)


@dataclass(eq=False)
class _Web:
    file: str
    slots: list[Tenants]
    first: int | None
    #: Each value, and where its registers start among the slots.
    members: dict[SSAValue, int] = field(default_factory=dict)


class _Allocation:
    def __init__(self, body: Block, chip: Chip) -> None:
        self._chip, self._ops = chip, list(body.walk())
        self._times, self._live = {op: 4 * n for n, op in enumerate(self._ops)}, dict[SSAValue, int]()
        self._origins, self._webs = dict[Word, Word](), dict[SSAValue, _Web]()
        for op in self._ops:
            self._origins |= (
                {x: self._origins.get(y, y) for x, y in copies_of(op)}
                if not row_of(op) and op.results and not op.regions
                else {}
            )
            for value, live in self._defined(op):
                self._add(value, live)
        for loop in (op for op in self._ops if op.regions):
            for argument, result in zip(loop.regions[0].block.args[1:], loop.results, strict=True):
                self._merge(self._webs[argument], self._webs[result], 0)

    def _last_use(self, value: SSAValue, home: Any) -> int:
        last = 0
        for use in value.uses:
            user, row = use.operation, row_of(use.operation)
            is_copied = row is None or (row.unit is Unit.MATRIX and use.index == 2)
            time = self._times[user] + 2 * (not is_copied)
            time = self._end(user) if user.regions and not use.index else time
            while user.parent is not home:
                time = self._end(user := user.parent_op())
            last = max(last, time)
        return last

    def _end(self, loop: Any) -> int:
        return self._times[loop.regions[0].block.last_op] + 3

    def _defined(self, op: Operation) -> Iterator[tuple[SSAValue, int]]:
        """A product's result may share nothing with its operands. Nor may a load's on CDNA, which can be replayed.
        One that comes from other lanes is kept apart too, which spares it a hazard."""
        row, time = row_of(op), self._times[op]
        is_early = (
            not row or row.unit is Unit.MATRIX or (row.unit in (Unit.GLOBAL, Unit.SCALAR_MEMORY) and self._chip.is_cdna)
        )
        is_early = is_early or op.name.endswith("_dpp")
        start = self._end(op) - 2 if op.regions else time + (1 if is_early else 3)
        for value in op.results:
            yield value, _between(start, max(self._last_use(value, op.parent), start | 3 if row or op.regions else 0))
        for each in op.regions[0].block.args if op.regions else ():
            last = max(self._last_use(each, each.block), time + 3) if each.index else self._end(op)
            yield each, _between(time + 1, last)

    def _add(self, value: SSAValue, live: int) -> None:
        file, _, first = registers_of(value)
        if file in FILES:
            slots = [{self._origins.get(word, word): live} for word in _words(value)]
            self._live[value], self._webs[value] = live, _Web(file, slots, first, {value: 0})

    def _merge(self, web: _Web, other: _Web, shift: int) -> None:
        for slot, tenants in zip(web.slots[shift:], other.slots, strict=False):
            slot.update({word: live | slot.get(word, 0) for word, live in tenants.items()})
        web.members |= {value: place + shift for value, place in other.members.items()}
        self._webs |= dict.fromkeys(other.members, web)

    def _try_merge(self, *pair: Word) -> None:
        if not all(value in self._webs for value, _ in pair):
            return
        placed = ((self._webs[value], self._webs[value].members[value] + number) for value, number in pair)
        (small, here), (large, there) = sorted(placed, key=lambda each: len(each[0].slots))
        shift, count = there - here, len(small.slots)
        is_free = small is not large and small.file == large.file and small.first is large.first is None
        fits = 0 <= shift <= len(large.slots) - count and shift % self._chip.alignment(small.file, count) == 0
        if is_free and fits and not any(map(_clash, small.slots, large.slots[shift:])):
            self._merge(large, small, shift)

    def coalesce(self) -> None:
        """The copies in the deepest loops go first."""

        def depth(op: Any) -> int:
            return 0 if op is None else 1 + depth(op.parent_op())

        for op in sorted(self._ops, key=lambda op: -depth(op)):
            for pair in copies_of(op):
                self._try_merge(*pair)

    def _crowded(self, file: str) -> DoesNotFitError:
        own = {value: live for value, live in self._live.items() if registers_of(value).file == file}

        def live_at(time: int) -> dict[Word, SSAValue]:
            return {
                self._origins.get(x, x): value for value, live in own.items() if live >> time & 1 for x in _words(value)
            }

        changes = Counter[int]()
        for value, live in own.items():
            changes.update(
                {(live & -live).bit_length() - 1: (count := registers_of(value).count), live.bit_length(): -count}
            )
        time = max(zip(accumulate(map(changes.get, times := sorted(changes))), times, strict=True))[1]
        kinds = Counter((op.name.removeprefix("amdgcn."), op.location) for op in (_maker(x) for x, _ in live_at(time)))
        listed = "".join(f"\n  {count} from {name}{at(place)}" for (name, place), count in kinds.most_common(_LISTED))
        needs = f"it needs more than the {self._chip.registers[file]} {FILES[file]} registers"
        needs += f"; {kinds.total()} are live here"
        return diagnostic(DoesNotFitError, self._ops[time // 4].location, needs + listed)

    def _place_pinned(self, webs: list[_Web]) -> dict[str, list[int]]:
        tenants: dict[tuple[str, int], Tenants] = {}
        for web in webs:
            for number, slot in enumerate(web.slots, web.first or 0):
                if clash := _clash(slot, held := tenants.setdefault((web.file, number), {})):
                    new, old = (_maker(value).location for value, _ in clash)
                    message = f"{web.file}{number} is pinned here while it holds a value that is still needed"
                    raise diagnostic(KernelError, new, f"{message}\n{note(old, 'that one is made here')}")
                held.update({word: live | held.get(word, 0) for word, live in slot.items()})
        return {
            file: [reduce(or_, tenants.get((file, n), {}).values(), 0) for n in range(count)]
            for file, count in self._chip.registers.items()
        }

    def colour(self) -> None:
        """Wide webs go first, since single registers can fill the gaps."""
        webs = list(dict.fromkeys(self._webs.values()))
        taken = self._place_pinned([each for each in webs if each.first is not None])
        for web in sorted((each for each in webs if each.first is None), key=lambda each: -len(each.slots)):
            file, lives = taken[web.file], [reduce(or_, each.values()) for each in web.slots]
            starts = range(0, len(file) - len(lives) + 1, self._chip.alignment(web.file, len(lives)))
            web.first = next((n for n in starts if not any(x & file[n + k] for k, x in enumerate(lives))), None)
            if web.first is None:
                raise self._crowded(web.file)
            for number, live in enumerate(lives, web.first):
                file[number] |= live
        for web in webs:
            for value, place in web.members.items():
                Rewriter.replace_value_with_new_type(
                    value, register_type(web.file, registers_of(value).count, (web.first or 0) + place)
                )


def allocate(body: Block, chip: Chip, *, coalesces: bool = True) -> None:
    allocation = _Allocation(body, chip)
    if coalesces:
        allocation.coalesce()
    allocation.colour()
