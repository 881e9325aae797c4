"""The scalar expression at one point of a loop nest. Equal expressions are one object, so ``is`` compares them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from tilewright.dtypes import BOOL, F32, I32, I64, INDEX, DType, Number, Shape, strides_of
from tilewright.errors import UnsupportedError
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import Symbolic, size_of
from tilewright.loops.affine import Affine, flatten
from tilewright.loops.sizes import at_least, is_negative, is_several
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.status import Status

# The kinds of expression that are not one MLIR op, and what each holds in `Expr.data`.
CONSTANT = "constant"  # a number
POSITION = "position"  # an Affine
PARAMETER = "parameter"  # the name of a size that comes at run time
LOAD = "load"  # an Access; an argument, if any, is added to its offset
GUARD = "guard"  # an Affine: the first argument where it is not negative, else the second; only one is evaluated
CHECK = "check"  # a message or a Status: the second argument if the first holds; else zero, and the call fails
RARELY = "rarely"  # nothing: the second argument if the first holds, else the third; the second is evaluated only then
WITHIN = "within"  # nothing: of a position, an end and two values, the first before the end; see `loops.ends`
VALUE = "value"  # an SSA value that is already built

Operand: TypeAlias = "Expr | Number"


class Storage:
    """The identity of a run of elements."""

    __slots__ = ("dtype", "size")

    def __init__(self, size: int, dtype: DType) -> None:
        self.size, self.dtype = size, dtype

    @property
    def flat(self) -> Array:
        return Array(self, (self.size,))

    @property
    def whole(self) -> Window:
        return Window(self, 0, self.size)


class Window(NamedTuple):
    """A run of a storage's elements."""

    storage: Storage
    start: int
    size: int


class Array(NamedTuple):
    """A storage seen with a row-major shape."""

    storage: Storage
    shape: Shape

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def size(self) -> int:
        return self.storage.size

    def reshape(self, *shape: int) -> Array:
        return Array(self.storage, shape)

    def at(self, *indices: Affine) -> Expr:
        return make(LOAD, (), self.dtype, Access(self, indices))

    def broadcast_at(self, *indices: Affine) -> Expr:
        """The element that NumPy's broadcasting gives for a larger array's indices."""
        pairs = zip(indices[len(indices) - len(self.shape) :], self.shape, strict=True)
        return self.at(*(index if is_several(size) else Affine() for index, size in pairs))

    def at_offset(self, offset: Affine, dynamic: Expr | None = None) -> Expr:
        access = Access(self.storage.flat, (offset,))
        return make(LOAD, () if dynamic is None else (dynamic.to(INDEX),), self.dtype, access)


class Access(NamedTuple):
    """An element, by its index along each dimension of a tensor."""

    array: Array
    indices: tuple[Affine, ...]
    #: Where the tensor starts in the storage. A kernel is given only the part that it reads, so this may be negative.
    start: int = 0

    @property
    def strides(self) -> Shape:
        return strides_of(self.array.shape)

    @property
    def offset(self) -> Affine:
        offset = self.indices[0] if len(self.indices) == 1 else flatten(self.indices, self.array.shape)
        return offset + self.start if self.start else offset


def _by_kind(floats: str | None, signed: str | None, unsigned: str | None = None) -> dict[str, str | None]:
    return {"float": floats, "signed": signed, "unsigned": unsigned or signed, "bool": unsigned or signed}


_ARITHMETIC = {
    "add": _by_kind("addf", "addi") | {"bool": "ori"},
    "sub": _by_kind("subf", "subi"),
    "mul": _by_kind("mulf", "muli") | {"bool": "andi"},
    "div": _by_kind("divf", "divsi", "divui"),
    "rem": _by_kind("remf", "remsi", "remui"),
    "max": _by_kind("maximumf", "maxsi", "maxui") | {"bool": "ori"},
    "min": _by_kind("minimumf", "minsi", "minui") | {"bool": "andi"},
    "and": _by_kind(None, "andi"),
    "or": _by_kind(None, "ori"),
    "xor": _by_kind(None, "xori"),
    "shl": _by_kind(None, "shli"),
    "shr": _by_kind(None, "shrsi", "shrui"),
}


def arithmetic_op(name: str, dtype: DType) -> str:
    """The MLIR op for an operation such as ``"max"`` on the type."""
    op = _ARITHMETIC[name][dtype.kind]
    if op is None:
        raise ValueError(f"does not take {dtype}")
    return f"arith.{op}"


def _operator(name: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    def build(self: Expr, other: Operand) -> Expr:
        args = (self.like(other), self) if reflected else (self, self.like(other))
        return make(arithmetic_op(name, self.dtype), args, self.dtype)

    return build


def _comparison(name: str) -> Callable[[Expr, Operand], Expr]:
    def build(self: Expr, other: Operand) -> Expr:
        if self.dtype.is_float:
            return make("arith.cmpf", (self, self.like(other)), BOOL, "une" if name == "ne" else f"o{name}")
        sign = "" if name in ("eq", "ne") else "s" if self.dtype.kind == "signed" else "u"
        return make("arith.cmpi", (self, self.like(other)), BOOL, sign + name)

    return build


class Expr:
    """Operators are the machine's own: they neither promote nor guard against traps."""

    __slots__ = ("__weakref__", "args", "data", "dtype", "op")
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    data: Any

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, maximum, minimum = _operator("rem"), _operator("max"), _operator("min")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    eq, ne = _comparison("eq"), _comparison("ne")

    def like(self, other: Operand) -> Expr:
        return other if isinstance(other, Expr) else constant(other, self.dtype)

    def __neg__(self) -> Expr:
        return call("arith.negf", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __abs__(self) -> Expr:
        if self.dtype.is_float:
            return call("math.absf", self)
        return select(self < 0, -self, self) if self.dtype.kind == "signed" else self

    def bitcast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else make("arith.bitcast", (self,), dtype)

    def widen(self) -> Expr:
        return self.to(self.dtype.widened)

    def to(self, dtype: DType) -> Expr:
        """Converts as eager PyTorch does on x86."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is BOOL:
            return self.widen().ne(0)
        if INDEX in (source, dtype):
            return make("arith.index_cast", (self,), dtype) if I64 in (source, dtype) else self.to(I64).to(dtype)
        if F32 not in (source, dtype) and (source.widened is not source or dtype.widened is not dtype):
            return self.to(F32).to(dtype)
        if source.is_float and dtype.is_float:
            return make("arith.extf" if dtype.bits > source.bits else "arith.truncf", (self,), dtype)
        if source.is_float:
            return _truncate(self, dtype)
        if dtype.is_float:
            return make("arith.sitofp" if source.kind == "signed" else "arith.uitofp", (self,), dtype)
        if dtype.bits > source.bits:
            return make("arith.extsi" if source.kind == "signed" else "arith.extui", (self,), dtype)
        return make("arith.trunci", (self,), dtype) if dtype.bits < source.bits else self.bitcast(dtype)


def _truncate(x: Expr, dtype: DType) -> Expr:
    """LLVM leaves a value out of range undefined. Here it is the lowest i32 or i64, wrapped to the type."""
    through = I64 if dtype.bits == 64 or (dtype.kind == "unsigned" and dtype.bits != 16) else I32
    limit = float(through.highest + 1)
    result = make("arith.fptosi", (select(abs(x) < limit, x, -limit),), through).to(dtype)
    if dtype.kind == "unsigned" and dtype.bits == 64:
        large = (x >= limit) & (x < 2 * limit)
        return select(large, make("arith.fptoui", (select(large, x, 0),), dtype), result)
    return result


_interned: WeakValueDictionary[Any, Expr] = WeakValueDictionary()
_interning = ForkSafeLock()


def make(op: str, args: tuple[Expr, ...], dtype: DType, data: Any = None) -> Expr:
    # Floats are keyed by their bits: 0.0 equals -0.0, and NaN equals nothing.
    key = op, args, dtype, struct.pack("d", data) if isinstance(data, float) else data
    expr = _interned.get(key)
    if expr is None:
        expr = Expr()
        expr.op, expr.args, expr.dtype, expr.data = op, args, dtype, data
        with _interning:  # compiles that run at once share constants and positions
            expr = _interned.setdefault(key, expr)
    return expr


def _factor(factor: Expression) -> Expr:
    kind, operands, name = factor.data
    if not operands:
        return make(PARAMETER, (), INDEX, name)
    if kind not in ("min", "max", "//"):
        raise UnsupportedError(f"a kernel cannot work out the size {factor.text}")
    top, bottom = map(size_of, operands)
    a, b = constant(top, INDEX), constant(bottom, INDEX)
    if kind != "//":
        return a.minimum(b) if kind == "min" else a.maximum(b)
    if is_negative(bottom):
        a, b = -a, -b
    b = b if at_least(bottom, 1) else b.maximum(1)  # it may be worked out ahead of a loop that never runs
    return make("arith.divui", (a, b), INDEX) if at_least(top) and at_least(bottom) else select(a < 0, a - b + 1, a) / b


def _formula(size: Symbolic) -> Expr:
    terms = (
        [*map(_factor, factors), *[constant(k, INDEX)] * (k != 1 or not factors)] for factors, k in size.terms.items()
    )
    return reduce(add, (reduce(mul, term) for term in terms))


def constant(value: Number | Symbolic, dtype: DType) -> Expr:
    if isinstance(value, Symbolic):
        return _formula(value).to(dtype)
    return make(CONSTANT, (), dtype, dtype.convert(value))


def position(index: Affine) -> Expr:
    return make(POSITION, (), INDEX, index)


def call(op: str, first: Expr, *others: Operand) -> Expr:
    """An MLIR op whose operands and result have one type."""
    return make(op, (first, *map(first.like, others)), first.dtype)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    typed = chosen if isinstance(chosen, Expr) else otherwise
    assert isinstance(typed, Expr)
    return make("arith.select", (condition, typed.like(chosen), typed.like(otherwise)), typed.dtype)


def guard(margin: Affine, inside: Expr, outside: Expr) -> Expr:
    low, high = margin.bounds
    if at_least(low) or inside is outside:
        return inside
    return outside if at_least(-1, high) else make(GUARD, (inside, outside), inside.dtype, margin)


def rarely(condition: Expr, costly: Expr, usual: Expr) -> Expr:
    """As `select`, but a vector none of whose lanes meets the condition does not compute the costly value."""
    return make(RARELY, (condition, costly, usual), usual.dtype)


def check(condition: Expr, value: Expr, failure: str | Status) -> Expr:
    return make(CHECK, (condition, value), value.dtype, failure)


def loading(load: Expr, access: Access) -> Expr:
    """The load, from another place."""
    return make(LOAD, load.args, access.array.dtype, access)


def walk(root: Expr) -> Iterator[Expr]:
    """Each distinct expression within the root, itself included."""
    seen, stack = {root}, [root]
    while stack:
        yield (expr := stack.pop())
        for arg in expr.args:
            if arg not in seen:
                seen.add(arg)
                stack.append(arg)


def loads(root: Expr) -> list[Expr]:
    return [expr for expr in walk(root) if expr.op == LOAD]


def unguarded_loads(root: Expr) -> list[Expr]:
    reached, seen = [root], {root}
    for expr in reached:
        reached += (fresh := [arg for arg in dict.fromkeys(() if expr.op == GUARD else expr.args) if arg not in seen])
        seen.update(fresh)
    return [expr for expr in reached if expr.op == LOAD]


def affines(root: Expr) -> Iterator[Affine]:
    """All the index arithmetic in an expression."""
    for expr in walk(root):
        if expr.op in (LOAD, POSITION, GUARD):
            yield expr.data.offset if expr.op == LOAD else expr.data


def rewrite(root: Expr, replace: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds from the leaves up. ``replace`` sees each expression once, with its arguments already rebuilt."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            args = tuple(map(visit, expr.args))
            done[expr] = replace(expr if args == expr.args else make(expr.op, args, expr.dtype, expr.data))
        return done[expr]

    return visit(root)


def replaced(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(root, lambda expr: new if expr is old else expr)


def with_indices(root: Expr, change: Callable[[Affine], Affine], other: Callable[[Array], Array] = lambda x: x) -> Expr:
    """With all its index arithmetic changed, and ``other`` arrays in the place of those that it reads."""

    def replace(expr: Expr) -> Expr:
        if expr.op == LOAD:
            array, indices, start = expr.data
            return loading(expr, Access(other(array), tuple(map(change, indices)), start))
        if expr.op == GUARD:
            return guard(change(expr.data), *expr.args)
        return position(change(expr.data)) if expr.op == POSITION else expr

    return rewrite(root, replace)


def substitute(root: Expr, values: Mapping[int, Affine]) -> Expr:
    """Replaces loop variables, all at once."""
    return with_indices(root, lambda index: index.substitute(values))
