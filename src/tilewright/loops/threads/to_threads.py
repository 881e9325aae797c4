"""Turns each block's work into that of one of its threads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import I32
from tilewright.errors import UnsupportedError
from tilewright.ir import block, thread
from tilewright.ir.block import messages_of, tile_of
from tilewright.ir.definition import INT64, decode, settings_of
from tilewright.ir.functions import make_function
from tilewright.ir.types import memref_type, spec_of
from tilewright.loops.kernel import OVERWRITES
from tilewright.loops.scopes import Values, remove_unused
from tilewright.loops.threads.layouts import Layout, places, projected
from tilewright.loops.threads.machine import DoesNotFitError, Machine
from tilewright.loops.threads.products import Products
from tilewright.loops.threads.sums import Sum
from tilewright.loops.threads.tiles import Tiles

_LARGEST_BUFFER = (1 << 32) - 1
#: Of one tile in one thread. Each is code of its own.
_MOST_ELEMENTS = 512


class _Lowering:
    def __init__(self, kernel: func.FuncOp, machine: Machine) -> None:
        self._messages = messages_of(kernel)
        self.body = Block(arg_types=[*(x.type for x in kernel.args), *[memref_type(1, I32)] * bool(self._messages)])
        self.tiles = Tiles(kernel, self.body, machine)
        self._code, self._layouts, self._products = self.tiles.code, self.tiles.layouts, Products(self.tiles)
        overwritten = decode(kernel.attributes[OVERWRITES]) if OVERWRITES in kernel.attributes else ()
        self._overwritten = [kernel.args[position] for position in overwritten]
        if (count := self._layouts.largest // self._layouts.threads) > _MOST_ELEMENTS:
            raise DoesNotFitError(
                f"each thread would hold {count:,} elements of a tile, and the most is {_MOST_ELEMENTS}"
            )

    def _reduce(self, op: Operation) -> None:
        (source,), (dtype, kept), code = op.operands, tile_of(op.results[0]), self._code
        layout, combiner = self._layouts.of(source), settings_of(op)["combiner"].partition(".")[2]
        gone = [axis for axis in tile_of(source).axes if axis not in kept]
        element = partial(self.tiles.element, source, layout)
        own = [
            code.fold(combiner, (element({**row, **each}) for each in places(layout, gone)), dtype)
            for row in places(layout, kept)
        ]
        positions = [position for position, bit in enumerate(layout) if bit and bit.axis in dict(gone)]
        self.tiles.hold(op.results[0], projected(layout, kept), code.across_threads(combiner, own, dtype, positions))

    def _await_readers(self, layout: Layout) -> None:
        """The result may lie where an operand does, and another thread may have yet to read that."""
        readings = {each for buffer in self._overwritten for each in self.tiles.readings.get(buffer, ())}
        if readings - {layout} or (readings and None in layout):
            self._code.barrier(loads=True)

    def _store(self, op: Operation) -> None:
        (value, buffer, *where), code, tiles = op.operands, self._code, self.tiles
        axes = tuple(sorted({axis for each in (value, *where) for axis in tile_of(each).axes}))
        layout = self._layouts.of(value) if axes == tile_of(value).axes else self._layouts.coalesced(axes)
        dtype, elements, is_first = (
            tile_of(value).dtype,
            tiles.elements(value, layout, axes),
            code.is_first_copy(layout),
        )
        find = tiles.locator(op, where, layout, dtype)
        found = {tuple(place.values()): find(place) for place in places(layout, axes)}
        found = {key: (offset, code.all([mask, is_first])) for key, (offset, mask) in found.items()}
        self._await_readers(layout)
        if combiner := settings_of(op).get("combiner"):
            if dtype.bits != 32:
                raise UnsupportedError(f"a GPU's threads cannot update an {dtype} atomically")
            for (offset, mask), element in zip(found.values(), elements, strict=True):
                code.store(tiles.buffers[buffer], offset, mask, [element], dtype, combiner.partition(".")[2])
        else:
            tiles.write(tiles.buffers[buffer], axes, layout, elements, dtype, lambda at: found[tuple(at.values())])

    def _fail_if(self, op: Operation) -> None:
        failures = self.tiles.elements(op.operands[0], self._layouts.of(op.operands[0]))
        failed, status = self._code.fold("ori", failures, tile_of(op.operands[0]).dtype), settings_of(op)["message"]
        self._code.store(self.body.args[-1], Sum(), failed, [Sum((), self._messages.index(status) + 1)], I32, "maxsi")

    def _carry(self, value: SSAValue, like: SSAValue) -> Values:
        """As a loop carries it, which is how the value that the loop yields is held."""
        if sides := self._products.fragment_sides(like):
            return self._products.fragments(value, sides, self._layouts.for_product(like.owner))  # type: ignore[arg-type]
        elements = self.tiles.elements(value, self._layouts.of(like))
        return [word for each in elements for word in self._code.to_carry(each, tile_of(value).dtype)]

    def _receive(self, value: SSAValue, like: SSAValue, carried: Iterator[SSAValue], count: int) -> None:
        if sides := self._products.fragment_sides(like):
            layout = self._layouts.for_product(like.owner)  # type: ignore[arg-type]
            self._products.hold_fragments(value, sides, layout, [next(carried) for _ in range(count)])
        else:
            layout, (dtype, axes) = self._layouts.of(like), tile_of(value)
            self.tiles.hold(value, layout, [self._code.carried(carried, dtype) for _ in places(layout, axes)])

    def _loop(self, op: Operation) -> None:
        inner: Any = op.regions[0].block
        ends = inner.last_op.operands
        starts = [self._carry(*pair) for pair in zip(op.operands[1:], ends, strict=True)]

        def receive(values: Any, carried: Iterator[SSAValue]) -> None:
            for value, like, start in zip(values, ends, starts, strict=True):
                self._receive(value, like, carried, len(start))

        def body(counter: Sum, carried: Values) -> Values:
            self.tiles.hold(inner.args[0], self._layouts.coalesced(()), [counter])
            receive(inner.args[1:], iter(carried))
            self.lower(inner)
            return [word for each in ends for word in self._carry(each, each)]

        flat = [word for each in starts for word in each]
        receive(op.results, iter(self._code.loop(self.tiles.scalar(op.operands[0]), flat, body)))

    def lower(self, body: Block) -> None:
        """The other ops wait until their elements are asked for."""
        steps: dict[type, Callable[[Operation], None]] = {
            block.Reduce: self._reduce,
            block.Product: self._products.lower,
            block.Store: self._store,
            block.Scatter: self._store,
            block.FailIf: self._fail_if,
            block.Loop: self._loop,
        }
        for op in (op for op in body.ops if type(op) in steps):
            steps[type(op)](op)


def thread_function(kernel: func.FuncOp, machine: Machine) -> func.FuncOp:
    """For a kernel of the block dialect."""
    if any(spec_of(each).bytes > _LARGEST_BUFFER for each in kernel.args):
        raise UnsupportedError("a tensor on this target must have under 4 GiB\n  hint: use a smaller batch or type")
    (lowering := _Lowering(kernel, machine)).lower(kernel.body.block)
    remove_unused(lowering.body)
    function = make_function(kernel.sym_name.data, lowering.body, [])
    function.attributes |= kernel.attributes | {thread.THREADS: INT64.encode(lowering.tiles.layouts.threads)}
    return function
