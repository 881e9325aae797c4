"""A block's products of tiles: by multiply-adds, by a matrix unit's instructions, or on a driver's fragments."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from xdsl.dialects.builtin import VectorType, f32
from xdsl.ir import Attribute, Operation, SSAValue

from tilewright.dtypes import F32
from tilewright.ir import block, thread
from tilewright.ir.block import tile_of
from tilewright.ir.definition import settings_of
from tilewright.ir.types import element_type
from tilewright.loops.scopes import Values
from tilewright.loops.threads.layouts import Layout, Place, Sides, places, projected, sides_of
from tilewright.loops.threads.memory import Staged
from tilewright.loops.threads.scalars import Scalar
from tilewright.loops.threads.tiles import Tiles, Wanted

Reader = Callable[[Place], Scalar]
_RUN = 4  # terms that each sum takes at a time, which is a vector of each operand


def _is_zero(value: SSAValue) -> bool:
    op = value.owner
    if isinstance(op, block.Map) and not op.properties:
        return _is_zero(op.operands[0])
    return isinstance(op, block.Constant) and settings_of(op)["value"] == 0


class Products:
    def __init__(self, tiles: Tiles) -> None:
        self._tiles, self._code = tiles, tiles.code
        self._staged: dict[Wanted, Staged] = {}
        self._fragments: dict[SSAValue, Values] = {}

    def _stage(self, wanted: Sequence[Wanted]) -> None:
        """An operand that does not change is staged once, before the loop."""
        missing = sorted({x: None for x in wanted if x not in self._staged}, key=lambda x: self._tiles.depth(x.value))
        for depth, group in groupby(missing, lambda each: self._tiles.depth(each.value)):
            with self._code.outside(depth):
                self._staged.update(zip(listed := list(group), self._tiles.stage(listed), strict=True))

    def _readers(self, op: Operation, sides: Sides, layouts: Sequence[Layout]) -> list[Reader]:
        """For the left operand and the right one. One that already lies as it should is taken from its registers."""
        tiles, wanted = self._tiles, [Wanted(each, sides.terms.number) for each in op.operands[:2]]
        layouts = [projected(layout, tile_of(each.value).axes) for each, layout in zip(wanted, layouts, strict=True)]
        are_direct = [
            not self._code.machine.stages_operands or tiles.layouts.anchor(each.value) == layout
            for each, layout in zip(wanted, layouts, strict=True)
        ]
        self._stage([each for each, is_direct in zip(wanted, are_direct, strict=True) if not is_direct])

        def reader(operand: Wanted, layout: Layout) -> Reader:
            axes, known = tile_of(operand.value).axes, dict[tuple[int, ...], Scalar]()
            floor = 0 if sides.unit else len(self._code.scopes) - 1  # a plain operand would fill the registers

            def read(place: Place) -> Scalar:
                if (key := tuple((own := {number: place[number] for number, _ in axes}).values())) not in known:
                    found = tiles.read(self._staged[operand], operand.value, layout, own, floor)
                    known.update((tuple(at.values()), each) for at, each in found)
                return known[key]

            return read

        return [
            partial(tiles.element, each.value, layout) if is_direct else reader(each, layout)
            for each, layout, is_direct in zip(wanted, layouts, are_direct, strict=True)
        ]

    def _terms(self, op: Operation, sides: Sides, layout: Layout, count: int) -> list[list[Place]]:
        """A thread's places along the axes that are summed, in runs of so many."""
        axes = [axis for axis in tile_of(op.operands[0]).axes if axis not in tile_of(op.results[0]).axes]
        found = places(layout, sorted(axes, key=lambda axis: axis == sides.terms))
        return [found[start : start + count] for start in range(0, len(found), count)]

    def _plain(self, op: Operation, sides: Sides, layout: Layout) -> list[Scalar]:
        code, (dtype, axes), source = self._code, tile_of(op.results[0]), tile_of(op.operands[0]).dtype
        readers, sums = self._readers(op, sides, [layout] * 2), self._tiles.elements(op.operands[2], layout)
        for run in self._terms(op, sides, layout, _RUN):
            for number, place in enumerate(places(layout, axes)):
                for term in run:
                    factors = (read({**place, **term}) for read in readers)
                    factors = (x if source is dtype else code.compute("extf", [x], source, dtype) for x in factors)
                    sums[number] = code.compute("fma", [*factors, sums[number]], dtype, dtype)
        return sums

    def _by_unit(self, op: Operation, sides: Sides, layout: Layout) -> list[Scalar]:
        """The right operand goes first, which makes a thread's sums neighbours in a row."""
        code, unit, axes = self._code, sides.unit, tile_of(op.results[0]).axes
        assert unit
        layouts = [(*(lanes := sides.spelled(text)), *layout[len(lanes) :]) for text in (unit.left, unit.right)]
        readers, sums = self._readers(op, sides, layouts), self._tiles.elements(op.operands[2], layout)
        groups: dict[tuple[int, ...], list[tuple[int, Place]]] = {}
        for number, place in enumerate(places(layout, axes)):
            corner = {**place, sides.columns.number: place[sides.columns.number] & -unit.shape[1]}
            groups.setdefault(tuple(corner.values()), []).append((number, place))
        for run in self._terms(op, sides, layouts[0], unit.terms):
            for numbers, (corner, *_) in (zip(*group, strict=True) for group in groups.values()):
                factors = [[read({**corner, **term}) for term in run] for read in reversed(readers)]
                words = [code.word(word) for each in factors for word in code.packed(each, unit.dtype)]
                made = code.effect(
                    thread.Matrix, [*words, *(sums[n] for n in numbers)], *[f32] * len(numbers), unit=unit.name
                )
                for number, each in zip(numbers, made, strict=True):
                    sums[number] = each
        return sums

    def fragment_sides(self, value: SSAValue) -> Sides | None:
        """If it is a product that is made on fragments."""
        sides = sides_of(value.owner, self._code.machine) if isinstance(value.owner, block.Product) else None
        return sides if sides and sides.unit and not sides.unit.sums else None

    def _corners(self, sides: Sides, layout: Layout) -> list[Place]:
        assert sides.unit
        return places(layout, sides[:2], {axis.number: n for axis, n in zip(sides[:2], sides.unit.shape, strict=False)})

    def _type(self, sides: Sides, role: str) -> Attribute:
        assert sides.unit
        m, n, k = sides.unit.shape
        dtype, shape = {"left": (sides.unit.dtype, [m, k]), "right": (sides.unit.dtype, [k, n])}.get(
            role, (F32, [m, n])
        )
        return VectorType(element_type(dtype), shape)

    def _load_fragment(self, staged: Staged, sides: Sides, layout: Layout, place: Place, role: str) -> SSAValue:
        operands = [staged.buffer, self._code.word(self._code.locator(staged, layout)(place)[0])]
        stride = max(staged.strides.values())
        return self._code.effect(thread.LoadFragment, operands, self._type(sides, role), stride=stride, role=role)[0]

    def fragments(self, value: SSAValue, sides: Sides, layout: Layout) -> Values:
        """Of a tile of sums."""
        if value in self._fragments:
            return self._fragments[value]
        corners = self._corners(sides, layout)
        if _is_zero(value):
            return self._code.effect(thread.MultiplyFragments, [], self._type(sides, "sums")) * len(corners)
        self._stage([wanted := Wanted(value, sides.columns.number)])
        return [self._load_fragment(self._staged[wanted], sides, layout, each, "sums") for each in corners]

    def hold_fragments(self, value: SSAValue, sides: Sides, layout: Layout, fragments: Values) -> None:
        def stage() -> Staged:
            code = self._code
            code.before_sharing()
            room = code.room_for(F32, tile_of(value).axes, sides.columns.number)
            for place, fragment in zip(self._corners(sides, layout), fragments, strict=True):
                offset = code.word(code.locator(room, layout)(place)[0])
                code.effect(thread.StoreFragment, [room.buffer, offset, fragment], stride=max(room.strides.values()))
            code.barrier()
            return room

        self._fragments[value] = fragments
        self._tiles.hold_elsewhere(value, stage)

    def _on_fragments(self, op: Operation, sides: Sides, layout: Layout) -> Values:
        assert sides.unit
        self._stage(wanted := [Wanted(each, sides.terms.number) for each in op.operands[:2]])
        sums, loaded = list(self.fragments(op.operands[2], sides, layout)), dict[object, SSAValue]()
        for term in range(0, sides.terms.size, sides.unit.shape[2]):
            for number, corner in enumerate(self._corners(sides, layout)):
                place, keys = {**corner, sides.terms.number: term}, [(x, corner[x.number], term) for x in sides[:2]]
                for key, operand, role in zip(keys, wanted, ("left", "right"), strict=True):
                    loaded[key] = loaded.get(key) or self._load_fragment(
                        self._staged[operand], sides, layout, place, role
                    )
                operands = [*map(loaded.__getitem__, keys), sums[number]]
                (sums[number],) = self._code.effect(thread.MultiplyFragments, operands, sums[number].type)
        return sums

    def lower(self, op: Operation) -> None:
        sides, layout = sides_of(op, self._code.machine), self._tiles.layouts.for_product(op)
        if self.fragment_sides(result := op.results[0]):
            self.hold_fragments(result, sides, layout, self._on_fragments(op, sides, layout))
        else:
            self._tiles.hold(result, layout, (self._by_unit if sides.unit else self._plain)(op, sides, layout))
