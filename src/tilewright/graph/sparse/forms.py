"""The *form* of each value that comes of a sparse tensor: where it may have entries, and what it holds elsewhere."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from tilewright.dtypes import BOOL, I64, Number, Shape, Size
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.rewrite import Made, made_by
from tilewright.graph.simplify import splat
from tilewright.graph.sparse.fills import JOINS, fill_of, identity
from tilewright.ir import shapes, sparse, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor, apply, building, elementwise, full, where
from tilewright.runtime.encoding import DENSE, Encoding

VIEWS = (ttir.Reshape, ttir.Permute, ttir.Broadcast)
PRODUCTS = (ttir.Matmul, ttir.Linear)
#: A dense tensor with more elements than this gets the room that its entries turn out to need.
_MOST_HELD = 1 << 26
_LONGEST_DENSE = 1 << 22
_NEED_BOTH = (ttir.Multiply, ttir.LogicalAnd, ttir.BitwiseAnd)


class Source(NamedTuple):
    """A stored tensor that a value's entries come from."""

    tensor: Tensor
    encoding: Encoding
    #: The most values that it holds, or None if nothing bounds them.
    count: Size | None  # type: ignore[assignment]
    #: For each of its dimensions, the value's; or None for one that is gone.
    dims: tuple[int | None, ...]

    def moved(self, move: Callable[[int], int | None]) -> "Source":
        return self._replace(dims=tuple(None if dim is None else move(dim) for dim in self.dims))


@dataclass(frozen=True)
class Form:
    #: It has entries only where one of these does. With none, it may have a different value anywhere.
    sources: tuple[Source, ...] = ()
    #: What it holds elsewhere.
    fill: Number | None = None
    #: The operands that decide where it has entries, and whether it needs all of them or any.
    needs: tuple[int, ...] = ()
    needs_all: bool = False
    #: With no sources: whether a dense operand is as large, so that storing it whole surprises no one.
    is_backed: bool = False

    @property
    def dims(self) -> set[int]:
        """Those along which it is sparse."""
        return {dim for source in self.sources for dim in source.dims if dim is not None}


def long_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if is_symbolic(size) or size != 1]


def natural_encoding(form: Form, shape: Shape) -> Encoding:
    """That of its first source, if that has all its dimensions. Otherwise CSR or COO."""
    _, encoding, _, dims = form.sources[0]
    short = iter(dim for dim in range(len(shape)) if dim not in dims)
    order = [next(short, None) if dim is None else dim for dim in dims]
    if len(order) == len(shape) == encoding.rank and None not in order and {*long_dims(shape)} <= {*dims}:
        permuted = encoding.permuted([order.index(dim) for dim in range(len(shape))])
        if all(not level.block or shape[level.dim] % level.block == 0 for level in permuted.levels):
            return permuted.canonical
    has_rows = len(shape) == 2 and encoding.levels[0].kind == DENSE
    return (Encoding.compressed if has_rows else Encoding.coordinates)(range(len(shape)), encoding.position_bits)


def most_entries(form: Form, shape: Shape, encoding: Encoding) -> Size | None:
    """The room that it needs in that encoding, if there is a bound."""
    total, size = 0, encoding.entry_size(shape)
    for source in form.sources:
        is_alike = size == 1 or natural_encoding(Form((source,)), shape).levels == encoding.canonical.levels
        if source.count is None or not is_alike or (size != 1 and {*source.dims} - {None} != {*long_dims(shape)}):
            return None
        total += source.count // size * math.prod(n for dim, n in enumerate(shape) if dim not in source.dims)
    return total


def terms_of(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    """The products that a matmul adds up, along the dimension before the last."""
    a = a.unsqueeze(0) if a.rank == 1 else a.transpose() if transpose_a else a
    b = b.unsqueeze(1) if b.rank == 1 else b.transpose() if transpose_b else b
    return a.unsqueeze(-1) * b.unsqueeze(-3)


def entry_by_entry(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor | None:
    """For a view of a tensor whose entries may repeat: with the values changed before those are added up."""
    if view := made_by(x, *VIEWS):
        inner = entry_by_entry(view.operands[0], change)
        return inner and apply(view.op, inner, **view.settings)
    made = made_by(x, sparse.Assemble)
    if not made or (encoding := Encoding.parse(made.settings["encoding"])) == encoding.canonical:
        return None
    return sparse.assemble(encoding, x.shape, [*made.operands[:-1], change(made.operands[-1])])


def is_huge(summed: Form | None, size: Size) -> bool:
    """For a reduction: whether it would take far more memory than its terms if it were dense, as with 10⁹ rows."""
    has_no_rows = summed and summed.dims and all(each.encoding.levels[0].kind != DENSE for each in summed.sources)
    return bool(has_no_rows) and not is_symbolic(size) and size > _LONGEST_DENSE


def _stored_as(x: Tensor, encoding: Encoding, count: Size | None, fill: Number = 0) -> Form:
    long = long_dims(x.shape)
    return Form((Source(x, encoding, count, tuple(dim if dim in long else None for dim in range(x.rank))),), fill)


class Forms:
    def __init__(self) -> None:
        self._forms: dict[SSAValue, Form | None] = {}
        #: The dense values whose elements are all one number.
        self._numbers: dict[SSAValue, Number] = {}
        #: For an op that a kernel does not take as it is: the same in ops that it does.
        self.spelled: dict[SSAValue, SSAValue] = {}

    def encoding_of(self, x: Tensor) -> Encoding | None:
        """How it would be stored, or None if it is dense."""
        form = self.of(x)
        return natural_encoding(form, x.shape) if form and form.sources and form.fill == 0 and x.rank else None

    def of(self, x: Tensor) -> Form | None:
        """None for an ordinary dense value."""
        pending = [x.value]
        while pending:
            value = pending[-1]
            op = value.owner if value not in self._forms and isinstance(value.owner, Operation) else None
            if op and (waiting := [each for each in op.operands if each not in self._forms]):
                pending += waiting
            elif isinstance(op, TableOp) and len(op.results) == 1 and (made := made_by(Tensor(value))):
                with blaming(op.name, op.location), building(op, op.location):
                    self._forms[pending.pop()] = self._form(Tensor(value), made)
            else:
                self._forms.setdefault(pending.pop(), None)
        return self._forms[x.value]

    def summed(self, x: Tensor) -> Form | None:
        """For a reduction of a sparse value: the form that it has if it is stored sparsely."""
        made = made_by(Tensor(self.spelled.get(x.value, x.value)), *JOINS)
        if not made or not (form := self.of(terms := made.operands[0])) or not form.sources:
            return None
        gone = shapes.axes(made.settings["dim_arg"], terms.rank)
        kept = [dim for dim in range(terms.rank) if made.settings["keep_dim"] or dim not in gone]
        sources = (each.moved(lambda dim: None if dim in gone else kept.index(dim)) for each in form.sources)
        return Form(tuple(sources), form.fill)

    def _fill(self, x: Tensor) -> Number | None:
        return form.fill if (form := self._forms[x.value]) else self._numbers.get(x.value)

    def _spell(self, out: Tensor, formula: Tensor) -> Form | None:
        form, self.spelled[out.value] = self.of(formula), self.spelled.get(formula.value, formula.value)
        return form

    def _form(self, out: Tensor, made: Made) -> Form | None:
        op, operands, settings = made
        given = [x for x in operands if x]
        if op is sparse.Assemble:
            encoding, bits = Encoding.parse(settings["encoding"]), max(x.dtype.bits for x in given[:-1] or given)
            bits = 0 if bits > 32 else 32
            return _stored_as(out, replace(encoding, position_bits=bits, coordinate_bits=bits), given[-1].size)
        if op is sparse.Convert:
            return self._converted(out, given[0], settings["encoding"] and Encoding.parse(settings["encoding"]))
        if op is sparse.Stored:
            if not (form := self._forms[given[0].value]) or not form.sources:
                return self._spell(out, full(out.shape, True, BOOL))
            return Form(form.sources, False, (0,))
        if not any(self._forms[x.value] for x in given):
            is_plain = op in VIEWS or op in ttir.ELEMENTWISE
            if (number := self._constant(out, op, given) if is_plain else splat(out)) is not None:
                self._numbers[out.value] = number
            return None
        is_exact = out.dtype.is_float and given[0].dtype.is_float
        if op is ttir.Typecast and not is_exact and (cast := entry_by_entry(given[0], lambda x: x.to(out.dtype))):
            return self._spell(out, cast)
        if op in PRODUCTS:
            return self._product(out, *operands, **settings)
        if op in DECOMPOSITIONS and (op in ttir.ELEMENTWISE or op is ttir.Mean):
            return self._spell(out, DECOMPOSITIONS[op][0](out, *operands, **settings))
        if op in JOINS:
            return self._reduction(out, made)
        if op in VIEWS:
            return self._view(out, made)
        return self._elementwise(out, op, given) if op in ttir.ELEMENTWISE else None

    def _constant(self, out: Tensor, op: type, operands: Sequence[Tensor]) -> Number | None:
        fills = [(fill, x.dtype) for x in operands if (fill := self._fill(x)) is not None]
        return None if len(fills) < len(operands) else fills[0][0] if op in VIEWS else fill_of(op, fills, out.dtype)

    def _converted(self, out: Tensor, x: Tensor, encoding: Encoding | None) -> Form | None:
        if encoding is None:
            return None
        form = self.summed(x) or self._forms[x.value]
        is_sparse = form and form.sources and form.fill == 0
        size = encoding.entry_size(out.shape)
        if form and is_sparse:
            entries = most_entries(form, out.shape, encoding)
        else:
            entries = out.size // size if is_symbolic(out.size) or out.size <= _MOST_HELD else None
        bits = 0 if encoding.position_bits in (0, 64) else 32
        wide = replace(encoding, position_bits=bits, coordinate_bits=bits)
        return _stored_as(out, wide, None if entries is None else entries * size)

    def _product(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, **flags: Any) -> Form | None:
        left, right = (form if (form := self._forms[x.value]) and form.sources else None for x in (a, b))
        if not left and not right:
            is_sparse_bias = bias and self._forms[bias.value]
            return self._spell(out, apply(ttir.Matmul, a, b, **flags) + bias) if bias and is_sparse_bias else None
        shape = shapes.matmul(a.shape, b.shape, **flags)
        if not left and b.rank == 2 < a.rank and not flags["transpose_a"]:  # so that one loop runs over all the rows
            a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        wide = out.dtype.widened
        product = terms_of(a.to(wide), b.to(wide), **flags).sum(-2)
        encoding = None
        if left and right:
            first = natural_encoding(left, a.shape)
            fits = a.rank == product.rank and not any(level.block for level in first.levels)
            encoding = first if fits else natural_encoding(self.summed(product) or left, product.shape)
        product = sparse.convert(product, encoding).reshape(*shape)
        return self._spell(out, (product + bias.to(wide) if bias else product).to(out.dtype))

    def _reduction(self, out: Tensor, made: Made) -> Form | None:
        op, (x,), settings = made
        form = self._forms[x.value]
        assert form
        if not form.sources or form.fill is None:
            return None
        dims, start = shapes.axes(settings["dim_arg"], x.rank), identity(op, x.dtype)
        if op in (ttir.ReduceOr, ttir.ReduceAnd) and x.dtype is not BOOL:
            return self._spell(out, x.to(BOOL).reduce(op, dims, settings["keep_dim"]).to(out.dtype))
        if form.fill != start:  # the places that have no entry count too
            has, size = sparse.stored(x), math.prod(x.shape[dim] for dim in dims)
            found = where(has, x.widen(), start).reduce(op, dims, settings["keep_dim"])
            count, summed = has.to(I64).sum(dims, settings["keep_dim"]), self.summed(out)
            encoding = natural_encoding(summed, out.shape) if summed and is_huge(summed, out.size) else None
            found, count = (sparse.convert(each, encoding) for each in (found, count))
            others = (size - count).to(found.dtype) * form.fill if op is ttir.Sum else form.fill
            total = where(count < size, elementwise(JOINS[op], found, others), found)
            if encoding:
                total = where(sparse.stored(count), total, form.fill * size if op is ttir.Sum else form.fill)
            return self._spell(out, total.to(out.dtype))
        summed = self.summed(out)
        if op is not ttir.Sum or not summed or len(summed.dims) < 2:
            return None
        encoding = natural_encoding(summed, out.shape)
        entries = most_entries(summed, out.shape, encoding)
        return _stored_as(out, encoding, None if entries is None else entries * encoding.entry_size(out.shape))

    def _view(self, out: Tensor, made: Made) -> Form | None:
        op, (x,), settings = made
        form = self._forms[x.value]
        assert form
        before, after = long_dims(x.shape), long_dims(out.shape)
        if op is ttir.Reshape and [x.shape[dim] for dim in before] != [out.shape[dim] for dim in after]:
            return None
        places = settings["permutation"].index if op is ttir.Permute else int
        move = dict(zip(before, after, strict=True)).get if op is ttir.Reshape else places
        return replace(form, sources=tuple(each.moved(move) for each in form.sources), needs=(0,), needs_all=False)

    def _needs(self, out: Tensor, op: type, operands: Sequence[Tensor]) -> tuple[Sequence[int], bool, Number | None]:
        """Which operands have a say, whether all of them must have an entry, and the fill."""
        fills = list(map(self._fill, operands))
        zeros = [n for n, x in enumerate(operands) if self._forms[x.value] and fills[n] == 0]
        if zeros and (op in _NEED_BOTH or (op is ttir.Div and zeros == [0])):
            return zeros, True, 0
        if op is ttir.Where and fills[0] is not None and fills[arm := 1 if fills[0] else 2] is not None:
            return (0, arm), False, fills[arm]
        if op is ttir.Where and fills[1] == fills[2]:
            return (1, 2), False, fills[1]
        return range(len(operands)), False, self._constant(out, op, operands)

    def _elementwise(self, out: Tensor, op: type, operands: Sequence[Tensor]) -> Form:
        given, needs_all, fill = self._needs(out, op, operands)
        needs, forms = [], []
        for number in given if fill is not None else ():
            if form := self._forms[(x := operands[number]).value]:
                needs.append(number)
                moved = (each.moved((out.rank - x.rank).__add__) for each in form.sources)
                forms.append(Form(tuple(moved)))
        if not forms:
            whole = (self._forms[x.value] or x.value not in self._numbers for x in operands if x.size == out.size)
            return Form(is_backed=any(each is True or (each and each.is_backed) for each in whole))
        whole_form = Form(tuple(dict.fromkeys(each for form in forms for each in form.sources)))
        sources = whole_form.sources
        if needs_all:
            dims = whole_form.dims
            covering = (x.sources for x in forms if all(dims <= {*each.dims} for each in x.sources))
            unbounded = Source(out, sources[0].encoding, None, tuple(d if d in dims else None for d in range(out.rank)))
            sources = next(covering, (unbounded,))
        return Form(sources, fill, tuple(needs), needs_all)
