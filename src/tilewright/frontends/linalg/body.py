"""The body of a structured op: what each of its values depends on, and the TTIR for some of them."""

from collections.abc import Iterator, Mapping, Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation, Region, SSAValue

from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.table import READERS, Source, Walker, op_name, storage_type
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.tensor import Tensor


def _ops_within(op: Operation | Region, walker: Walker) -> Iterator[Operation]:
    """With those of the functions that it calls."""
    for each in op.walk():
        yield each
        if op_name(each) == "func.call":
            yield from _ops_within(walker.body(Source(each, walker).settings["callee"]), walker)


def asserts(op: Operation, walker: Walker) -> bool:
    return any(op_name(each) == "cf.assert" for each in _ops_within(op, walker))


def _require_scalars(values: Sequence[SSAValue], dtypes: Sequence[DType], what: str) -> None:
    found = [value.type if isinstance(value.type, TensorType) else storage_type(value.type) for value in values]
    wanted, given = (", ".join(map(str, each)) for each in (dtypes, found))
    require(found == list(dtypes), f"needs a body that {what} ({wanted}), not ({given})")


class Body:
    def __init__(self, region: Region, walker: Walker, takes: Sequence[DType], gives: Sequence[DType]) -> None:
        *self._ops, end = region.block.ops
        self._region, self._walker = region, walker
        self.arguments, self.results = region.block.args, tuple(end.operands)
        _require_scalars(self.arguments, takes, "takes")
        _require_scalars(self.results, gives, "yields")
        for op in self._ops:  # even one that is never built
            if op_name(op) not in READERS:
                message = f"{op_name(op)} is not an op that can be compiled"
                is_placed = op.location.name != "unknown_loc"
                raise diagnostic(UnsupportedError, op.location, message) if is_placed else UnsupportedError(message)
        self.checks = [op for op in self._ops if asserts(op, walker)]

    @property
    def makes_tensors(self) -> bool:
        """A lane cannot hold a tensor."""
        ops = (op for op in _ops_within(self._region, self._walker) if op_name(op) != "arith.constant")
        return any(isinstance(type, TensorType) for op in ops for type in op.result_types)

    @property
    def is_arithmetic(self) -> bool:
        """Whether it neither fails nor knows its place, so that it may run on any elements."""
        return all(op_name(op).startswith(("arith.", "math.")) for op in self._ops)

    def maker(self, value: SSAValue) -> Operation | None:
        """The op that gives the value, if that is in the body."""
        owner = value.owner
        return owner if isinstance(owner, Operation) and owner.parent is self._region.block else None

    def _slice(self, wanted: Sequence[SSAValue]) -> tuple[list[Operation], set[SSAValue]]:
        needed, ops = set(wanted), []
        for op in reversed(self._ops):
            if op in self.checks or not needed.isdisjoint(op.results):
                ops.append(op)
                needed.update(operand for each in op.walk() for operand in each.operands)
        return ops[::-1], needed

    def reads(self, wanted: Sequence[SSAValue]) -> list[int]:
        """The arguments that those values and the body's checks need."""
        needed = self._slice(wanted)[1]
        return [argument.index for argument in self.arguments if argument in needed]

    def evaluate(self, given: Mapping[int, Tensor], wanted: Sequence[SSAValue]) -> list[Tensor]:
        arguments: dict[SSAValue, Tensor] = {self.arguments[number]: value for number, value in given.items()}
        return self._walker.values(self._slice(wanted)[0], arguments, wanted)
