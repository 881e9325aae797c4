"""Procedures: kernels written out as loops over buffers, since each step depends on the last. And assertions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from xdsl.dialects import bufferization, cf, func, memref, scf
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, INDEX, U8, DType, Size
from tilewright.ir import host
from tilewright.ir.digest import digest, digest_of
from tilewright.ir.functions import in_place_tags, make_function
from tilewright.ir.locations import at
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.types import memref_type, signless, spec_of, tensor_type, value_type
from tilewright.loops.affine import Affine, variable
from tilewright.loops.code import Code
from tilewright.loops.expr import CONSTANT, VALUE, Array, Expr, Storage, make
from tilewright.loops.lower.table import NestBuilder, lowers
from tilewright.loops.nest import new_array
from tilewright.loops.scopes import Values
from tilewright.loops.spans import Span, each_step
from tilewright.loops.vector_code import LANE, VectorCode

State = Sequence[Expr]
ANY = 1 << 40  # the extent of an index of which nothing is known


def working_type(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype.widened


def known(value: SSAValue, dtype: DType) -> Expr:
    return make(VALUE, (), dtype, value)


def _buffer(code: Code, tensor: SSAValue) -> SSAValue:
    type = memref_type(spec_of(tensor).size, spec_of(tensor).dtype)
    return code.add(bufferization.ToBufferOp.create(operands=[tensor], result_types=[type]))[0]


class Procedure(VectorCode):
    """Statements over expressions. Those may load the operands, and anything that is written is read by `read`."""

    def __init__(self, block: Block, cache_line_bytes: int) -> None:
        super().__init__(block, cache_line_bytes)
        self.written: set[SSAValue] = set()

    def pure(
        self, op: type[Operation], operands: Sequence[SSAValue], type: Attribute, floor: int = 0, **properties: Any
    ) -> SSAValue:
        if operands and operands[0] in self.written:
            return self.add(op.create(operands=operands, result_types=[type], properties=properties))[0]
        return super().pure(op, operands, type, floor, **properties)

    def local(self, size: Size, dtype: DType) -> Array:
        """An array in the thread's own memory."""
        array, memory = new_array((size,), dtype), self.scratch(size * dtype.bytes)
        view = memref.ViewOp.create(operands=[memory, self.constant(0)], result_types=[memref_type(size, dtype)])
        self.buffers[array.storage] = self.add(view, 0)[0]
        self.written.add(view.results[0])
        return array

    def place(self, index: Expr, extent: Size = ANY) -> Affine:
        """An index that is data, and lies below the extent."""
        return self.counter(self.emit(index.to(INDEX)), extent)

    def read(self, array: Array, offset: Affine) -> Expr:
        return known(self.load(array, offset), array.dtype)

    def write(self, array: Array, offset: Affine, value: Expr) -> None:
        self.store(array, offset, self.emit(value))

    def _carrying(self, body: Callable[..., State | None], state: State) -> Callable[[Affine, Values], Values]:
        def step(index: Affine, carried: Values) -> Values:
            following = body(index, *self._typed(carried, state))
            return list(map(self.emit, following or ()))

        return step

    def repeat(self, count: Size | Expr, body: Callable[..., State | None], *state: Expr, most: Size = 0) -> State:
        """Runs ``body(counter, *state)``, which gives the next state. A count that is data needs its ``most``."""
        trips, extent = (self.emit(count.to(INDEX)), most) if isinstance(count, Expr) else (count, count)
        step, first = self._carrying(body, state), list(map(self.emit, state))
        last = self.loop(trips, lambda counter, carried: step(self.counter(counter, extent), carried), first)
        return self._typed(last, state)

    def known(self, expr: Expr) -> Expr:
        """Works it out here, and not in each loop that uses it."""
        return expr if expr.op in (CONSTANT, VALUE) else known(self.emit(expr), expr.dtype)

    def get(self, array: Array, index: Expr) -> Expr:
        return self.read(array, self.place(index))

    def put(self, array: Array, index: Expr, value: Expr) -> None:
        self.write(array, self.place(index), value.to(array.dtype))

    def _typed(self, values: Values, state: State) -> list[Expr]:
        return [known(value, old.dtype) for old, value in zip(state, values, strict=True)]

    def between(self, first: Expr, end: Expr, body: Callable[..., State | None], *state: Expr) -> State:
        """As `repeat`, from one index that is data up to another. The counter is an expression."""

        def step(counter: SSAValue, carried: Values) -> Values:
            return list(map(self.emit, body(known(counter, INDEX), *self._typed(carried, state)) or ()))

        return self._typed(self.loop(self.emit(end), step, list(map(self.emit, state)), self.emit(first)), state)

    def as_long_as(self, holds: Callable[..., Expr], body: Callable[..., State], *state: Expr) -> State:
        first = list(map(self.emit, state))
        with self.scope(types := [each.type for each in first], guarded=True) as before:
            self.add(scf.ConditionOp(self.emit(holds(*self._typed(list(before.args), state))), *before.args))
        with self.scope(types, guarded=True) as after:
            self.add(scf.YieldOp(*map(self.emit, body(*self._typed(list(after.args), state)))))
        return self._typed(self.add(scf.WhileOp(first, types, Region(before), Region(after))), state)

    def when(self, condition: Expr, body: Callable[..., State | None], *state: Expr) -> State:
        """Where the condition does not hold, the state stays as it is."""
        if condition.op == CONSTANT:
            return (body(*state) or ()) if condition.data else state
        same = list(map(self.emit, state))
        changed = self.branch(self.emit(condition), lambda: list(map(self.emit, body(*state) or ())), lambda: same)
        return self._typed(changed, state)

    def vectors(self, span: Span, dtype: DType, body: Callable[[Affine], object]) -> None:
        """Runs the body on each vector of indices."""

        def step(start: Affine, size: int, _: Values) -> Values:
            body(start + variable(LANE, size))
            return []

        lanes = self._cache_line_bytes // dtype.bytes
        each_step(self, span, lanes, step, [], lanes)

    def choose(self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object] = list) -> None:
        def arm(build: Callable[[], object]) -> Values:
            build()
            return []

        self.branch(self.emit(condition), partial(arm, then), partial(arm, otherwise))


@contextmanager
def procedure(
    b: NestBuilder,
    label: str,
    tasks: Sequence[Size],
    reads: Sequence[Storage],
    result: Array | list[Array],
    start: Array | None = None,
) -> Iterator[tuple[Procedure, list[Affine]]]:
    """Calls the statements that are built within this, for each task. Those read the storages and write the results.

    The first result may ``start`` as another array, whose place in memory it then takes where it can.
    """
    operands = [*([start.storage] if start else []), *dict.fromkeys(reads)]
    block = Block(arg_types=[tensor_type((each.size,), signless(each.dtype)) for each in operands])
    code = Procedure(block, b.policy.cache_line_bytes)
    buffers = [_buffer(code, each) for each in block.args]
    code.buffers |= dict(zip(operands, buffers, strict=True))
    results, filled = result if isinstance(result, list) else [result], list[SSAValue]()
    for each in results:
        sizes = [code.constant(each.size)] if is_symbolic(each.size) else []
        filled += code.add(memref.AllocOp(sizes, [], memref_type(each.size, each.dtype)))
        code.buffers[each.storage] = filled[-1]
    code.written.update(filled)
    if start:
        code.add(memref.CopyOp(buffers[0], filled[0]))
    with code.parallel(tasks) as counters:
        yield code, list(map(code.counter, counters, tasks))
    given = (
        bufferization.ToTensorOp.create(
            operands=[buffer],
            result_types=[tensor_type((each.size,), signless(each.dtype))],
            properties={"restrict": UnitAttr()},
        )
        for each, buffer in zip(results, filled, strict=True)
    )
    tensors = [code.add(each)[0] for each in given]
    function = make_function(label, block, tensors, tags=in_place_tags(bool(start), len(operands)))
    messages = [op.msg.data for op in function.walk() if isinstance(op, cf.AssertOp)]
    name = f"{label}_{digest(repr([digest_of(function, {}), *messages]))[:12]}"
    function.sym_name = StringAttr(name)
    b.call(name, lambda: function, [each.flat for each in operands], *results)


def assert_true(b: NestBuilder, condition: Array, message: str) -> None:
    """Fails the call unless a scalar is true. The procedure has no result, so no pass takes it for dead."""
    name = f"assert_{digest(message)[:16]}"

    def build() -> func.FuncOp:
        code = Code(block := Block(arg_types=[tensor_type((1,), BOOL)]))
        operands = [_buffer(code, block.args[0]), code.constant(0)]
        with code.parallel([1]):
            (holds,) = code.add(memref.LoadOp.create(operands=operands, result_types=[value_type(BOOL)]))
            code.add(cf.AssertOp(holds, message))
        return make_function(name, block, [])

    b.call(name, build, [condition])


@lowers(host.Assert)
def assertion(b: NestBuilder, condition: Array, *, message: str) -> Array:
    assert_true(b, condition, message + at(b.op.location))
    return condition
