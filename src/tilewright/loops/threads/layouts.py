"""Which thread holds which element of a tile.

A tile's sizes are powers of two, so an element is a choice of bits. A *layout* gives each bit of a thread's number one
of those, or none if the threads that differ in it hold the same. A thread holds every element that the other bits
select; those are its *places*. A tile that lacks an axis just ignores that axis's bits, so repeating it moves nothing.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.ir import block
from tilewright.ir.block import Axis, TileType, tile_of
from tilewright.ir.definition import decode, settings_of
from tilewright.loops.threads.machine import Machine, MatrixUnit


class Bit(NamedTuple):
    axis: int
    power: int


Axes: TypeAlias = tuple[Axis, ...]
Layout: TypeAlias = tuple[Bit | None, ...]
#: For each axis, the bits of an element's index that do not depend on the thread.
Place: TypeAlias = Mapping[int, int]
VECTOR_BYTES = 16
# What a thread should hold: of any tile, of a product's sums, and of those of a matrix unit.
_ELEMENTS, _SUMS, _MATRIX_SUMS = 4, 16, 16
_PATCH_BITS = 3


def bits_of(axis: Axis, first: int = 0) -> list[Bit]:
    return [Bit(axis.number, power) for power in range(first, axis.size.bit_length() - 1)]


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@lru_cache(maxsize=4096)
def projected(layout: Layout, axes: Axes) -> Layout:
    return tuple(bit if bit and bit.axis in dict(axes) else None for bit in layout)


def places(layout: Layout, axes: Iterable[Axis], steps: Mapping[int, int] = {}) -> list[Place]:
    """The last axis changes most quickly. With ``steps``, only the first of each run that is so long."""
    choices = {}
    for number, size in axes:
        taken = sum(1 << bit.power for bit in layout if bit and bit.axis == number)
        choices[number] = [index for index in range(0, size, steps.get(number, 1)) if not index & taken]
    return [dict(zip(choices, each, strict=True)) for each in product(*choices.values())]


class Sides(NamedTuple):
    """A product's longest axis of each kind, and the matrix unit that suits them."""

    rows: Axis
    columns: Axis
    terms: Axis
    unit: MatrixUnit | None

    def spelled(self, text: str) -> Layout:
        axes = dict(zip("rct", self[:3], strict=True))
        return tuple(None if word == "-" else Bit(axes[word[0]].number, int(word[1:])) for word in text.split())


def sides_of(op: Operation, machine: Machine) -> Sides:
    left, right, sums = (set(tile_of(each).axes) for each in op.operands)
    groups = left - right, right - left, (left & right) - sums
    sides = [max(each, key=lambda axis: (axis.size, axis.number)) for each in groups]

    def suits(unit: MatrixUnit) -> bool:
        types = [tile_of(each).dtype for each in op.operands]
        is_large = all(axis.size >= size for axis, size in zip(sides, unit.shape, strict=True))
        is_flat = bool(unit.sums) or len(left | right) == len(sides)
        return types[:2] == [unit.dtype] * 2 and types[2].bits == 32 and is_large and is_flat

    return Sides._make([*sides, next(filter(suits, machine.units), None)])


def _unit_steps(offsets: SSAValue) -> Iterator[int]:
    """The axes along which they go up one by one, for the most part."""
    if isinstance(op := offsets.owner, block.Lanes):
        yield tile_of(offsets).axes[0].number
    elif isinstance(op, block.Map) and settings_of(op).get("function", "arith.addi")[6:] in ("addi", "remui", "extsi"):
        for each in op.operands:
            yield from _unit_steps(each)


def _accesses(kernel: func.FuncOp) -> Iterator[tuple[SSAValue, Iterable[int]]]:
    """Each tile that is read or written, with the axes along which its memory is contiguous."""
    for op in kernel.walk():
        if isinstance(op, block.Load | block.Store | block.Gather | block.Scatter):
            tile, operands = (op.results[0], op.operands[1:]) if op.results else (op.operands[0], op.operands[2:])
            strides = (each.owner.properties.get("value") for each in operands[3::3])  # type: ignore[union-attr]
            if "axes" in op.properties:
                yield tile, [n for n, x in zip(settings_of(op)["axes"], strides, strict=True) if x and decode(x) == 1]
            else:
                yield tile, list(_unit_steps(operands[0]))


class Layouts:
    """A product and a reduction decide where their results lie. What follows from those stays there."""

    def __init__(self, kernel: func.FuncOp, machine: Machine) -> None:
        self._machine, self._anchors = machine, dict[SSAValue, Layout | None]()
        self._contiguous, self._narrowest = dict[Axes, dict[int, None]](), dict[Axes, int]()
        for value, numbers in _accesses(kernel):
            dtype, axes = tile_of(value)
            self._contiguous.setdefault(axes, {}).update(dict.fromkeys(n for n in numbers if n in dict(axes)))
            self._narrowest[axes] = min(self._narrowest.get(axes, 4), max(dtype.bytes, 2))
        products = [op for op in kernel.walk() if isinstance(op, block.Product)]
        #: Whether one product feeds another, as in attention. Then each wave had better keep its own rows.
        self._is_chain = len({tile_of(op.results[0]).axes for op in products}) > 1
        tiles = (x.type.data.axes for op in kernel.walk() for x in op.results if isinstance(x.type, TileType))
        #: The elements of its largest tile.
        self.largest = max(map(size_of, tiles))
        wanted = min(map(self._threads_for, products), default=self.largest // _ELEMENTS)
        self.threads: int = min(max(wanted, machine.fewest_threads), machine.most_threads)
        self._bits = self.threads.bit_length() - 1
        self._lane_bits = machine.wave.bit_length() - 1 if machine.wave > 1 else self._bits
        for op in kernel.walk(region_first=True):  # in order, so that no search goes deep
            for value in op.results:
                self.anchor(value)

    def _threads_for(self, op: Operation) -> int:
        sides, sums = sides_of(op, self._machine), size_of(tile_of(op.results[0]).axes)
        if not sides.unit:
            return sums // _SUMS
        down, across = (axis.size // size for axis, size in zip(sides[:2], sides.unit.shape, strict=False))
        return (
            down * self._machine.wave
            if self._is_chain
            else min(sums // _MATRIX_SUMS, down * across * self._machine.wave)
        )

    def _filled(self, bits: Sequence[Bit | None]) -> Layout:
        return (*bits, *[None] * self._bits)[: self._bits]

    def coalesced(self, axes: Axes, paired: int | None = None) -> Layout:
        """Neighbouring threads take neighbouring vectors, and waves take rows. Pairs along ``paired`` stay together."""
        contiguous = [*self._contiguous.get(axes, ())][:2] or [axis.number for axis in axes[-1:]]
        others = [axis.number for axis in reversed(axes) if axis.number not in contiguous]
        spare = max(size_of(axes) // self.threads, 1).bit_length() - 1
        in_vector = min(spare, (VECTOR_BYTES // self._narrowest.get(axes, 4)).bit_length() - 1)
        firsts = dict.fromkeys(contiguous[:1], in_vector)
        firsts |= {} if paired is None else {paired: max(firsts.get(paired, 0), 1)}
        bits = {axis.number: bits_of(axis, firsts.get(axis.number, 0)) for axis in axes}
        patch = [bit for number in contiguous for bit in bits[number][:_PATCH_BITS]]
        lanes = [*dict.fromkeys([*patch, *(bit for n in (*contiguous, *others) for bit in bits[n])])][: self._lane_bits]
        waves = [bit for number in reversed([*contiguous, *others]) for bit in bits[number] if bit not in lanes]
        return self._filled([*lanes, *waves])

    def for_product(self, op: Operation) -> Layout:
        (rows, columns, _, unit), axes = (sides := sides_of(op, self._machine)), tile_of(op.results[0]).axes
        spanned = [size.bit_length() - 1 for size in unit.shape] if unit else [0, 0]
        down, across = bits_of(rows, spanned[0]), bits_of(columns, spanned[1])
        others = [bit for axis in axes if axis not in (rows, columns) for bit in bits_of(axis)]
        lanes = (sides.spelled(unit.sums) or [None] * self._lane_bits) if unit else ()
        if not self._machine.stages_operands or (unit and self._is_chain):
            return self._filled([*lanes, *down, *across, *others])
        taken: list[Bit] = []
        while (down or across) and len(lanes) + len(taken) < self._bits:
            taken.append(max(down, across, key=len).pop(0))
        return self._filled([*lanes, *sorted(taken, key=lambda bit: bit.axis != columns.number), *others])

    def _find(self, value: SSAValue) -> Layout | None:
        op, axes = value.owner, tile_of(value).axes
        if isinstance(op, block.Loop):
            return self.of(op.regions[0].block.last_op.operands[value.index])  # type: ignore[union-attr, attr-defined]
        if isinstance(op, block.Product):
            unit = sides_of(op, self._machine).unit
            return None if unit and not unit.sums else self.for_product(op)
        if isinstance(op, block.Reduce):
            return projected(self.of(op.operands[0]), axes)
        found = (
            (self.anchor(each) for each in op.operands if tile_of(each).axes == axes) if type(op) is block.Map else ()
        )
        return next(filter(None, found), None)

    def anchor(self, value: SSAValue) -> Layout | None:
        """None for a value that can be worked out afresh in any layout."""
        if value not in self._anchors:
            self._anchors[value] = self._find(value)
        return self._anchors[value]

    def of(self, value: SSAValue) -> Layout:
        return self.anchor(value) or self.coalesced(tile_of(value).axes)
