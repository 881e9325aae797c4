"""Ops in which one step depends on the last, which linalg cannot say: scans, sorts and scatters. And assertions.

Each is a *procedure*: a kernel whose loops are written out over buffers, with one task for each row.
"""

import hashlib
from collections.abc import Callable, Sequence

from xdsl.dialects import bufferization, cf, func, memref
from xdsl.ir import Block, SSAValue

from tilewright.dtypes import BOOL, F64, I64, INDEX, SIGNED_BY_BITS, U8, DType, Spec
from tilewright.ir import host, shapes, ttir
from tilewright.ir.functions import in_place_tags, make_function
from tilewright.ir.locations import at
from tilewright.ir.types import memref_type, signless, spec_of, tensor_type, value_type
from tilewright.loops.affine import Affine
from tilewright.loops.code import Code, Values
from tilewright.loops.expr import VALUE, Array, Expr, arithmetic_op, call, constant, make, position, select
from tilewright.loops.lower.indexing import offset_along, read_along
from tilewright.loops.lower.movement import permute
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.nest import identity, new_array

_SCATTERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


class _Procedure(Code):
    """Statements over expressions."""

    def buffer(self, tensor: SSAValue) -> SSAValue:
        type = memref_type(spec_of(tensor).size, spec_of(tensor).dtype)
        return self.add(bufferization.ToBufferOp.create(operands=[tensor], result_types=[type]))[0]

    def read(self, buffer: SSAValue, offset: Expr) -> Expr:
        dtype = spec_of(buffer).dtype
        load = memref.LoadOp.create(operands=[buffer, self.emit(offset)], result_types=[value_type(dtype)])
        return make(VALUE, (), dtype, self.add(load)[0])

    def write(self, buffer: SSAValue, offset: Expr, value: Expr) -> None:
        self.add(memref.StoreOp.create(operands=[self.emit(value), buffer, self.emit(offset)]))

    def repeat(self, count: int, body: Callable[..., Expr | None], *state: Expr) -> None:
        """Runs ``body(counter, *state)``, which gives the next state if there is one."""

        def step(counter: SSAValue, carried: Values) -> Values:
            given = [make(VALUE, (), old.dtype, value) for old, value in zip(state, carried, strict=True)]
            following = body(make(VALUE, (), INDEX, counter), *given)
            return [] if following is None else [self.emit(following)]

        self.loop(count, step, [self.emit(each) for each in state])


def _run(
    b: NestBuilder, label: str, rows: int, operands: Sequence[Array], result: Spec | None, body: Callable[..., None]
) -> Array:
    """Calls a procedure that runs ``body(code, row, *operands, result)`` for each row.

    With no ``result`` spec, the result starts as the first operand, and takes its place in memory where it can.
    """
    spec = result or Spec(operands[0].shape, operands[0].dtype)
    name = "_".join([label, str(rows), *(f"{each.size}x{each.dtype}" for each in operands)])

    def build() -> func.FuncOp:
        block = Block(arg_types=[tensor_type((each.size,), signless(each.dtype)) for each in operands])
        code = _Procedure(block)
        buffers = list(map(code.buffer, block.args))
        buffers += code.add(memref.AllocOp([], [], memref_type(spec.size, spec.dtype)))
        if result is None:
            code.add(memref.CopyOp(buffers[0], buffers[-1]))
        with code.parallel([rows]) as (row,):
            body(code, make(VALUE, (), INDEX, row), *buffers)
        filled = code.add(bufferization.ToTensorOp(buffers[-1], restrict=True))
        return make_function(name, block, filled, tags=in_place_tags(result is None, len(operands)))

    b.call(name, build, operands, filled := new_array(*spec))
    return filled


def assert_true(b: NestBuilder, condition: Array, message: str) -> None:
    """Fails the call unless a scalar is true. The procedure has no result, so no pass takes it for dead."""
    name = f"assert_{hashlib.sha256(message.encode(errors='replace')).hexdigest()[:16]}"

    def build() -> func.FuncOp:
        code = _Procedure(block := Block(arg_types=[tensor_type((1,), BOOL)]))
        buffer = code.buffer(block.args[0])
        with code.parallel([1]):
            code.add(cf.AssertOp(code.emit(code.read(buffer, constant(0, INDEX))), message))
        return make_function(name, block, [])

    b.call(name, build, [condition])


@lowers(host.Assert)
def assertion(b: NestBuilder, condition: Array, *, message: str) -> Array:
    assert_true(b, condition, message + at(b.op.location))
    return condition


def _to_last(b: NestBuilder, x: Array, dim: int) -> Array:
    rank = len(x.shape)
    return x if dim == rank - 1 else permute(b, x, permutation=[*range(dim), *range(dim + 1, rank), dim])


def _from_last(b: NestBuilder, x: Array, dim: int) -> Array:
    rank = len(x.shape)
    return x if dim == rank - 1 else permute(b, x, permutation=[*range(dim), rank - 1, *range(dim, rank - 1)])


def _working_type(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype.widened


@lowers(ttir.Cumsum, ttir.Cumprod)
def scan(b: NestBuilder, x: Array, *, dim: int) -> Array:
    dim, how = shapes.axis(dim, len(x.shape)), "add" if isinstance(b.op, ttir.Cumsum) else "mul"
    rows, size = b.cast(_to_last(b, x, dim), _working_type(x.dtype)), x.shape[dim]
    running = F64 if x.dtype.is_float else signless(rows.dtype)
    combiner = arithmetic_op(how, running)

    def scan_row(code: _Procedure, row: Expr, source: SSAValue, result: SSAValue) -> None:
        def step(i: Expr, total: Expr) -> Expr:
            element = code.read(source, row * size + i)
            total = call(combiner, total, element.to(running))
            code.write(result, row * size + i, total.to(element.dtype))
            return total

        code.repeat(size, step, constant(identity(combiner, running), running))

    scanned = _run(b, f"scan_{how}", x.size // size, [rows], Spec(rows.shape, rows.dtype), scan_row)
    return b.cast(_from_last(b, scanned, dim), b.dtype)


def _sort_key(x: Expr) -> Expr:
    """A signed integer in the same order, with NaN largest and the two zeros equal."""
    x = x.to(_working_type(x.dtype))
    signed = SIGNED_BY_BITS[x.dtype.bits]
    if not x.dtype.is_float:
        return x if x.dtype.kind == "signed" else x.bitcast(signed) ^ signed.lowest
    magnitude = abs(x).bitcast(signed)
    return select(x.ne(x), signed.highest, select(x < 0, -magnitude, magnitude))


@lowers(ttir.Sort)
def sort(b: NestBuilder, x: Array, *, dim: int, descending: bool, stable: bool) -> tuple[Array, Array]:
    """A bottom-up merge sort of the indices, which is always stable."""
    dim = shapes.axis(dim, len(x.shape))
    rows, size = _to_last(b, x, dim), x.shape[dim]
    keys = b.map(rows.shape, lambda i: ~_sort_key(rows.at(*i)) if descending else _sort_key(rows.at(*i)))
    rounds = (size - 1).bit_length()

    def sort_row(code: _Procedure, row: Expr, source: SSAValue, halves: SSAValue) -> None:
        def half(round: Expr) -> Expr:
            return (row * 2 + (round & 1)) * size

        def merge(round: Expr) -> None:
            width = round.like(1) << round

            def take(k: Expr, left: Expr) -> Expr:
                start = k & -(width * 2)
                middle, stop = (start + width).minimum(size), (start + width * 2).minimum(size)
                left = select(k.eq(start), start, left)
                right = middle + k - left
                first, second = (code.read(halves, half(round) + at.minimum(size - 1)) for at in (left, right))
                low, high = (code.read(source, row * size + index.to(INDEX)) for index in (first, second))
                from_left = (right >= stop) | ((left < middle) & (low <= high))
                code.write(halves, half(round + 1) + k, select(from_left, first, second))
                return select(from_left, left + 1, left)

            code.repeat(size, take, constant(0, INDEX))

        code.repeat(size, lambda k: code.write(halves, row * 2 * size + k, k.to(I64)))
        code.repeat(rounds, merge)

    halves = _run(b, "sort", x.size // size, [keys], Spec((*rows.shape[:-1], 2, size), I64), sort_row)
    final = Affine(rounds % 2)
    order = _from_last(b, b.map(rows.shape, lambda i: halves.at(*i[:-1], final, i[-1])), dim)
    return b.map(x.shape, lambda i: read_along(b, x, dim, i, order.at(*i))), order


@lowers(ttir.Scatter)
def scatter(b: NestBuilder, x: Array, indices: Array, source: Array, *, dim: int, scatter_reduce_type: str) -> Array:
    """Applies the updates in order, so repeated indices combine, or the last one wins."""
    if not indices.size:
        return x
    dim, how = shapes.axis(dim, len(x.shape)), _SCATTERS.get(scatter_reduce_type)
    dtype = _working_type(x.dtype) if how or x.dtype is BOOL else x.dtype

    def destination(i: Indices) -> Expr:
        static, dynamic = offset_along(b, x, dim, i, indices.at(*i))
        return (position(static) + dynamic).to(I64)

    operands = [
        b.cast(x, dtype),
        b.map(indices.shape, destination),
        b.map(indices.shape, lambda i: source.at(*i).to(dtype)),
    ]
    combiner = how and arithmetic_op("max" if x.dtype is BOOL and how == "add" else how, dtype)
    rows = x.shape[0] if dim > 0 and indices.shape[0] == x.shape[0] else 1
    updates = indices.size // rows

    def scatter_row(code: _Procedure, row: Expr, _: SSAValue, to: SSAValue, values: SSAValue, new: SSAValue) -> None:
        def update(i: Expr) -> None:
            offset, value = code.read(to, row * updates + i).to(INDEX), code.read(values, row * updates + i)
            code.write(new, offset, call(combiner, code.read(new, offset), value) if combiner else value)

        code.repeat(updates, update)

    return b.cast(_run(b, f"scatter_{scatter_reduce_type}", rows, operands, None, scatter_row), b.dtype)
