"""Works out a tile's elements as they are asked for, in whichever layout that is.

Loads and maps are done afresh in each layout. Any other value is held in one, and reaches others by shared memory.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import I32, I64, DType
from tilewright.ir import block, thread
from tilewright.ir.block import tile_of
from tilewright.ir.definition import decode, settings_of
from tilewright.ir.parameters.sizes import most
from tilewright.loops.threads.layouts import Axes, Bit, Layout, Layouts, Place, places, projected
from tilewright.loops.threads.machine import Machine
from tilewright.loops.threads.memory import Locate, Memory, Staged
from tilewright.loops.threads.scalars import Scalar
from tilewright.loops.threads.sums import HIGHEST, Sum

_Key = tuple[SSAValue, Layout, tuple[int, ...]]


class Wanted(NamedTuple):
    """A tile to put in shared memory, and the axis along which it will be read."""

    value: SSAValue
    inner: int | None


def _key(value: SSAValue, layout: Layout, place: Place) -> _Key:
    axes = tile_of(value).axes
    return value, projected(layout, axes), tuple([place[number] for number, _ in axes])


class Tiles:
    def __init__(self, kernel: func.FuncOp, body: Block, machine: Machine) -> None:
        self.layouts, self._kernel = Layouts(kernel, machine), kernel
        self.code = Memory(body, machine, self.layouts.threads)
        self.buffers = dict[SSAValue, SSAValue](zip(kernel.args, body.args, strict=False))
        self._known: dict[_Key, Scalar] = {}
        #: For each value that is held: what puts it in shared memory.
        self._held: dict[SSAValue, Callable[[], Staged]] = {}
        #: The layouts in which each buffer has been read.
        self.readings: dict[SSAValue, set[Layout]] = {}
        self._settings = cache(settings_of)

    @cached_property
    def _depths(self) -> dict[Any, int]:
        depths = {self._kernel.body.block: 0}
        for op in (op for op in self._kernel.walk() if isinstance(op, block.Loop)):
            depths[op.regions[0].block] = depths[op.parent] + 1  # type: ignore[index]
        return depths

    def depth(self, value: SSAValue) -> int:
        return self._depths[value.owner if isinstance(value.owner, Block) else value.owner.parent]

    def hold(self, value: SSAValue, layout: Layout, elements: Sequence[Scalar]) -> None:
        """The elements go by the layout's places."""
        keys = (_key(value, layout, place) for place in places(layout, tile_of(value).axes))
        self._known.update(zip(keys, elements, strict=True))
        self.hold_elsewhere(value, lambda: self.stage([Wanted(value, None)], layout)[0])

    def hold_elsewhere(self, value: SSAValue, stage: Callable[[], Staged]) -> None:
        self._held[value] = cache(stage)

    def elements(self, value: SSAValue, layout: Layout, axes: Axes | None = None) -> list[Scalar]:
        """At each place of those axes, which by default are its own."""
        return [self.element(value, layout, x) for x in places(layout, tile_of(value).axes if axes is None else axes)]

    def scalar(self, value: SSAValue) -> Scalar:
        return self.element(value, (None,) * (self.layouts.threads.bit_length() - 1), {})

    def element(self, value: SSAValue, layout: Layout, place: Place) -> Scalar:
        pending = [wanted := _key(value, layout, place)]
        while pending:
            if (key := pending[-1]) in self._known:
                pending.pop()
                continue
            operands = (
                [_key(each, layout, place) for each in op.operands] if type(op := key[0].owner) is block.Map else []
            )
            if missing := [each for each in operands if each not in self._known]:
                pending += reversed(missing)
            elif operands:
                self._known[key] = self._map(key[0], [self._known[each] for each in operands])
            else:
                with self.code.outside(self.depth(key[0])):
                    self._fetch(key[0], key[1], {number: place[number] for number, _ in tile_of(key[0]).axes})
        return self._known[wanted]

    def _map(self, value: Any, args: list[Scalar]) -> Scalar:
        if not (settings := self._settings(value.owner)):
            return args[0]
        types = tile_of(value.owner.operands[-1]).dtype, tile_of(value).dtype
        with self.code.outside(self.depth(value)):
            return self.code.compute(
                settings["function"].partition(".")[2], args, *types, settings.get("predicate", "")
            )

    def _fetch(self, value: SSAValue, layout: Layout, place: Place) -> None:
        op, (dtype, axes), code = value.owner, tile_of(value), self.code
        if value in self._held:
            found = self.read(self._held[value](), value, layout, place)
        elif isinstance(op, block.Load | block.Gather):
            self.readings.setdefault(op.operands[0], set()).add(layout)
            locate = self.locator(op, op.operands[1:], layout, dtype)
            run = code.vector(layout, axes, place, dtype, locate)
            loaded = code.load(self.buffers[op.operands[0]], *locate(run[0]), dtype, len(run))
            found = list(zip(run, loaded, strict=True))
        else:
            found = [(place, self._simple(op, layout, place, dtype))]
        self._known.update((_key(value, layout, at), each) for at, each in found)

    def _simple(self, op: Any, layout: Layout, place: Place, dtype: DType) -> Scalar:
        code, settings = self.code, self._settings(op)
        if isinstance(op, block.Constant):
            return code.literal(settings["value"], dtype)
        if isinstance(op, block.Lanes):
            ((number, constant),) = place.items()
            return code.index(layout, number) + constant
        if isinstance(op, block.Id):
            blocks = min(most(decode(self._kernel.attributes[block.GRID])), HIGHEST)
            return code.known(code.pure(thread.BlockId, (), i32), 0, max(int(blocks) - 1, 0))
        if isinstance(op, block.Size):
            return code.known(code.pure(thread.Size, (), i32, of=op.properties["of"]), 0, HIGHEST)
        x = self.element(op.operands[0], layout, place)
        low = x.low if dtype is I64 else x
        low = low if low.factor >= settings["of"] else code.assume(low, low.bounds[0], low.bounds[1], settings["of"])
        return x._replace(low=low) if dtype is I64 else low

    def _word(self, value: SSAValue, layout: Layout, place: Place) -> Sum:
        """A buffer has under 2³² bytes, so the low word of an offset is enough."""
        found = self.element(value, layout, place)
        return found.low if tile_of(value).dtype is I64 else found  # type: ignore[no-any-return]

    def locator(self, op: Operation, operands: Sequence[SSAValue], layout: Layout, dtype: DType) -> Locate:
        """For an access of the block dialect, with the operands that follow its buffer."""
        code = self.code
        if "axes" not in op.properties:
            return lambda at: (self._word(operands[0], layout, at) * dtype.bytes, self.element(operands[1], layout, at))
        sizes, (start, *rest) = (
            dict(tile_of((op.results or op.operands)[0]).axes),
            (self._word(x, layout, {}) for x in operands),
        )
        dims = list(zip(self._settings(op)["axes"], rest[::3], rest[1::3], rest[2::3], strict=True))

        def locate(place: Place) -> Any:
            offset, tests = start, []
            for number, counter, extent, stride in dims:
                first = counter * sizes.get(number, 1) + code.index(layout, number)
                offset += code.times(first, stride) + stride * place.get(number, 0)
                is_whole = extent.factor >= sizes.get(number, 1)
                tests += [] if is_whole else [code.is_negative(first + place[number] - extent)]
            return offset * dtype.bytes, code.all(tests)

        return locate

    def read(
        self, staged: Staged, value: SSAValue, layout: Layout, place: Place, floor: int = 0
    ) -> list[tuple[Place, Scalar]]:
        """The element at that place, with any that come in the same vector."""
        (dtype, axes), code, locate = tile_of(value), self.code, self.code.locator(staged, layout)
        run = code.vector(layout, axes, place, staged.dtype, locate)
        found = code.load(staged.buffer, *locate(run[0]), staged.dtype, len(run), floor)
        return list(zip(run, found if staged.dtype is dtype else [code.narrowed(x, dtype) for x in found], strict=True))

    def write(
        self, buffer: SSAValue, axes: Axes, layout: Layout, elements: Sequence[Scalar], dtype: DType, locate: Locate
    ) -> None:
        left = {tuple(place.values()): each for place, each in zip(places(layout, axes), elements, strict=True)}
        for place in (each for each in places(layout, axes) if tuple(each.values()) in left):
            run = self.code.vector(layout, axes, place, dtype, locate)
            run = run if all(tuple(each.values()) in left for each in run) else [place]
            self.code.store(buffer, *locate(run[0]), [left.pop(tuple(each.values())) for each in run], dtype)

    def _for_staging(self, wanted: Wanted, given: Layout | None) -> tuple[Layout, DType, list[Scalar]]:
        """Shared memory is written in whole words. Halves that a product will read are packed, and the rest widened."""
        dtype, axes = tile_of(wanted.value)
        layout, is_packed = given or self.layouts.of(wanted.value), dtype.bits == 16 and wanted.inner is not None
        if is_packed and Bit(wanted.inner, 0) in layout:  # type: ignore[arg-type]
            layout = self.layouts.coalesced(axes, wanted.inner)
        elements = self.elements(wanted.value, layout)
        if dtype.bits >= 32 or is_packed:
            return layout, dtype, elements
        return layout, I32, [self.code.extended(each, dtype) for each in elements]

    def stage(self, wanted: Sequence[Wanted], layout: Layout | None = None) -> list[Staged]:
        """Puts tiles in shared memory, between one pair of barriers."""
        code, ready = self.code, [self._for_staging(each, layout) for each in wanted]
        code.before_sharing()
        staged = []
        for (value, inner), (own, dtype, elements) in zip(wanted, ready, strict=True):
            staged.append(room := code.room_for(dtype, axes := tile_of(value).axes, inner))
            self.write(room.buffer, axes, own, elements, dtype, code.locator(room, own, code.is_first_copy(own)))
        code.barrier()
        return staged
