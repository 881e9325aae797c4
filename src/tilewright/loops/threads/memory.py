"""Loads and stores, as vectors wherever the elements are known to be neighbours; and tiles in shared memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, SSAValue

from tilewright.dtypes import I32, DType
from tilewright.ir import thread
from tilewright.ir.types import memref_type
from tilewright.loops.threads.layouts import VECTOR_BYTES, Axes, Bit, Layout, Place
from tilewright.loops.threads.machine import Machine
from tilewright.loops.threads.scalars import Scalar, Scalars
from tilewright.loops.threads.sums import Sum
from tilewright.loops.threads.words import Truth

#: Gives an element's offset in bytes, and whether it is to be touched.
Locate = Callable[[Place], tuple[Sum, Truth]]
_EXCHANGED_BITS = 3


class Staged(NamedTuple):
    """A tile in shared memory. Its strides are in bytes."""

    buffer: SSAValue
    dtype: DType
    strides: Mapping[int, int]


class Memory(Scalars):
    def __init__(self, block: Block, machine: Machine, threads: int) -> None:
        super().__init__(block, machine)
        self.thread = self.known(self.pure(thread.Id, (), i32), 0, threads - 1)
        self._indices: dict[tuple[Layout, int], Sum] = {}
        self._has_shared = False

    def index(self, layout: Layout, axis: int) -> Sum:
        """The part of an index along the axis that the thread's number gives. Bits in a row are taken at once."""
        if (layout, axis) not in self._indices:
            runs: list[list[int]] = []
            for position, bit in ((n, bit) for n, bit in enumerate(layout) if bit and bit.axis == axis):
                if position and bit.power and layout[position - 1] == Bit(axis, bit.power - 1):
                    runs[-1][2] += 1
                else:
                    runs.append([position, bit.power, 1])
            fields = (
                self.bits("andi", self.bits("shrui", self.thread, position), (1 << count) - 1) * (1 << power)
                for position, power, count in runs
            )
            self._indices[layout, axis] = sum(fields, Sum())
        return self._indices[layout, axis]

    def is_first_copy(self, layout: Layout) -> Truth:
        """Of the threads that hold the same elements."""
        spare = sum(1 << position for position, bit in enumerate(layout) if bit is None)
        return self.compare("eq", self.bits("andi", self.thread, spare), Sum())

    def _runs(self, layout: Layout, axes: Axes, place: Place, most: int) -> Iterator[list[Place]]:
        """Those that the place is in, and that one thread holds. The longest come first."""
        for length in (1 << power for power in range(most.bit_length() - 1, 0, -1)):
            for number, size in reversed(axes):
                if size >= length and not any(bit and bit.axis == number and 1 << bit.power < length for bit in layout):
                    yield [{**place, number: place[number] & -length | step} for step in range(length)]

    def vector(self, layout: Layout, axes: Axes, place: Place, dtype: DType, locate: Locate) -> list[Place]:
        """The places that one access can serve, this among them."""
        for run in self._runs(layout, axes, place, VECTOR_BYTES // dtype.bytes):
            first, mask = locate(run[0])
            wanted = ((first + step * dtype.bytes, mask) for step in range(1, len(run)))
            if first.factor >= len(run) * dtype.bytes and all(
                locate(x) == y for x, y in zip(run[1:], wanted, strict=True)
            ):
                return run
        return [place]

    def _address(self, buffer: SSAValue, offset: Sum) -> tuple[list[SSAValue], int]:
        plus = offset.constant if offset.variable.reach[0] >= 0 and offset.reach[1] < 1 << 32 else 0
        return [buffer, self.word(offset - max(plus, 0))], max(plus, 0)

    def load(
        self, buffer: SSAValue, offset: Sum, mask: Truth, dtype: DType, count: int, floor: int = 0
    ) -> list[Scalar]:
        """Where the mask is false, it reads the start of the buffer instead, and gives 0. So no thread branches."""
        nbytes = count * dtype.bytes
        words = [Sum()] * -(-nbytes // 4)
        if mask is not False:
            operands, plus = self._address(buffer, self.select(mask, offset, Sum()))
            depth, key = max(floor, *map(self.depth, operands)), (thread.Load, *operands, plus, nbytes)
            if key not in (built := self.scopes[depth].built):
                built[key] = self.effect(
                    thread.Load, operands, *[i32] * len(words), depth=depth, plus=plus, bytes=nbytes
                )[0]
            words = list(map(self.known, built[key].owner.results))  # type: ignore[union-attr]
        zero = self.literal(0, dtype)
        return [self.choose(mask, each, zero, dtype) for each in self.unpacked(words, dtype)[:count]]

    def store(
        self, buffer: SSAValue, offset: Sum, mask: Truth, elements: Sequence[Scalar], dtype: DType, combiner: str = ""
    ) -> None:
        if mask is not False:
            (operands, plus), words = self._address(buffer, offset), map(self.word, self.packed(elements, dtype))
            settings = {"plus": plus, "bytes": len(elements) * dtype.bytes, "combiner": combiner or None}
            self.effect(thread.Store, [*operands, self.truth(mask), *words], **settings)

    def barrier(self, *, loads: bool = False) -> None:
        self.effect(thread.Barrier, [], loads=1 if loads else None)

    def shared(self, nbytes: int) -> SSAValue:
        return self.effect(thread.Shared, [], memref_type(-(-nbytes // 4), I32))[0]

    def before_sharing(self) -> None:
        """Other threads may still be reading what lay in that memory before."""
        if self._has_shared or len(self.scopes) > 1:
            self.barrier()
        self._has_shared = True

    def room_for(self, dtype: DType, axes: Axes, inner: int | None) -> Staged:
        """Rows along ``inner`` are padded by a vector, which spreads a column over the banks."""
        strides, nbytes = {}, dtype.bytes
        for rank, (number, size) in enumerate(sorted(axes, key=lambda axis: (axis.number != inner, -axis.number))):
            nbytes += VECTOR_BYTES * (rank == 1 and nbytes > VECTOR_BYTES)
            strides[number], nbytes = nbytes, nbytes * size
        return Staged(self.shared(nbytes), dtype, strides)

    def locator(self, staged: Staged, layout: Layout, mask: Truth = True) -> Locate:
        own = sum((self.index(layout, number) * stride for number, stride in staged.strides.items()), Sum())
        return lambda place: (own + sum(place[number] * stride for number, stride in staged.strides.items()), mask)

    def _shuffled(self, x: Scalar, dtype: DType, xor: int) -> Scalar:
        words = (self.word(each) for each in self.words_of(x, dtype))
        moved = [self.known(self.effect(thread.Shuffle, [each], i32, xor=xor)[0]) for each in words]
        return self.from_words(moved, dtype)

    def _exchanged(self, values: Sequence[Scalar], dtype: DType, positions: Sequence[int]) -> list[list[Scalar]]:
        """For each value, those of all the threads whose numbers differ only in those bits."""
        rows = [self.words_of(each, dtype) for each in values]
        pitch, offsets = 4 * (self.thread.bounds[1] + 1), [0]
        for position in positions:
            offsets += [each + (4 << position) for each in offsets]
        starts = [[pitch * (n * len(row) + k) for k in range(len(row))] for n, row in enumerate(rows)]
        self.before_sharing()
        buffer = self.shared(starts[-1][-1] + pitch)
        for start, word in (pair for both in zip(starts, rows, strict=True) for pair in zip(*both, strict=True)):
            self.store(buffer, self.thread * 4 + start, True, [word], I32)
        self.barrier()
        first = self.bits("andi", self.thread, pitch // 4 - 1 - offsets[-1] // 4) * 4
        return [
            [
                self.from_words([self.load(buffer, first + at + x, True, I32, 1)[0] for at in row], dtype)
                for x in offsets
            ]
            for row in starts
        ]

    def fold(self, combiner: str, values: Iterable[Scalar], dtype: DType) -> Scalar:
        """Of a power of two of them, in pairs, which rounds less than a row does. Each is used as it comes."""
        totals: list[Scalar] = []
        for number, value in enumerate(values, 1):
            totals.append(value)
            for _ in range((number & -number).bit_length() - 1):
                totals[-2:] = [self.compute(combiner, totals[-2:], dtype, dtype)]
        (total,) = totals
        return total

    def across_threads(
        self, combiner: str, values: list[Scalar], dtype: DType, positions: Sequence[int]
    ) -> list[Scalar]:
        """Combines each value over the threads whose numbers differ in those bits. All of them get the same result."""
        for position in (each for each in positions if 1 << each < self.machine.wave):
            values = [self.fold(combiner, [x, self._shuffled(x, dtype, 1 << position)], dtype) for x in values]
        far = [each for each in positions if 1 << each >= self.machine.wave]
        for start in range(0, len(far), _EXCHANGED_BITS):
            groups = self._exchanged(values, dtype, far[start : start + _EXCHANGED_BITS])
            values = [self.fold(combiner, each, dtype) for each in groups]
        return values
