"""A sparse tensor in a flow: the arrays that hold its parts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.dialects import arith

from tilewright.dtypes import INDEX, DType, Shape, Size
from tilewright.ir.parameters.sizes import smaller
from tilewright.loops.affine import ZERO, Affine
from tilewright.loops.expr import Array, Expr, Storage, constant, loads, position
from tilewright.loops.lower.procedure import Procedure, procedure
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import new_array
from tilewright.loops.sizes import in_example
from tilewright.runtime.encoding import COMPRESSED, COORDINATES, DENSE, POSITIONS, Encoding

MOST_TASKS = 64
_FEW_CYCLES, _MANY_CYCLES = 1 << 13, 1 << 17


def index(number: Size | Affine) -> Expr:
    return position(number) if isinstance(number, Affine) else constant(number, INDEX)


def index_at(array: Array, place: Expr) -> Expr:
    """For an array that the procedure does not write."""
    return array.at_offset(ZERO, place).to(INDEX)


def tasks_for(cycles: Size) -> Size:
    """Finding a task's share takes a search, so there are a few for a little work, and more only for much."""
    return smaller(smaller(cycles // _FEW_CYCLES, 3) + cycles // _MANY_CYCLES + 1, MOST_TASKS)  # type: ignore[no-any-return]


class Sorted(NamedTuple):
    """The parts stand for the caller's own, or for a copy that is made only if those turn out not to be in order."""

    #: One number, which is 0 if they are.
    disorder: Array
    given: Sequence[Array]
    copies: Sequence[Array]


@dataclass(frozen=True, eq=False)
class SparseArray:
    encoding: Encoding
    shape: Shape
    parts: Sequence[Array]
    is_weight: bool = False
    #: Its values are then bytes.
    is_bool: bool = False
    #: The result of checking its indices. Whatever reads that runs after the check.
    checked: Array | None = None
    sorted: Sorted | None = None

    @classmethod
    def new(cls, encoding: Encoding, shape: Shape, dtype: DType, entries: Size) -> "SparseArray":
        return cls(encoding, shape, [new_array(*each) for each in encoding.parts(shape, dtype, entries)])

    def positions(self, level: int) -> Array:
        return self.parts[self.encoding.roles.index((POSITIONS, level))]

    def coordinates(self, level: int) -> Array:
        return self.parts[self.encoding.roles.index((COORDINATES, level))]

    @property
    def values(self) -> Array:
        return self.parts[-1]

    def with_values(self, values: Array) -> "SparseArray":
        return replace(self, parts=[*self.parts[:-1], values])

    @property
    def entries(self) -> Size:
        """How many it has room for."""
        return self.coordinates(self.encoding.last).size if self.encoding.last >= 0 else 1

    @property
    def usual_entries(self) -> int:
        return max(in_example(self.entries), 1)

    @property
    def storages(self) -> list[Storage]:
        parts = [self.sorted.disorder, *self.sorted.given, *self.sorted.copies] if self.sorted else self.parts
        return [each.storage for each in (*parts, self.checked) if each]

    def counts(self) -> list[Expr]:
        """How many positions are in use above the first level, and then at each."""
        found = [index(1)]
        for number, level in enumerate(self.encoding.levels):
            if level.kind == COMPRESSED:
                found.append(index_at(self.positions(number), found[-1]))
            else:
                found.append(found[-1] * level.size(self.shape) if level.kind == DENSE else found[-1])
        return found


@contextmanager
def sparse_procedure(
    b: NestBuilder,
    label: str,
    tasks: Sequence[Size],
    operands: Sequence[SparseArray],
    formulas: Sequence[Expr],
    results: list[Array],
    start: Array | None = None,
) -> Iterator[tuple[Procedure, list[Affine]]]:
    """A procedure that reads the operands, each in its sorted copy if that has been made, and what the formulas do."""
    reads = [storage for each in operands for storage in each.storages]
    own = {part.storage for each in operands for part in each.parts}
    reads += [storage for each in formulas for load in loads(each) if (storage := load.data.array.storage) not in own]
    with procedure(b, f"sparse_{label}", tasks, reads, results, start) as (code, numbers):
        for parts, (disorder, given, copies) in ((each.parts, each.sorted) for each in operands if each.sorted):
            is_copied = code.emit(disorder.at(ZERO).ne(0))
            for part, *choices in zip(parts, copies, given, strict=True):
                buffers = [code.buffers[each.storage] for each in choices]
                code.buffers[part.storage] = code.pure(arith.SelectOp, [is_copied, *buffers], buffers[0].type)
        yield code, numbers
