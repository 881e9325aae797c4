"""Which dense ops join a sparse kernel: those that it samples, and those that follow its sums."""

from collections import Counter
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from tilewright.graph.rewrite import made_by
from tilewright.graph.sparse.fills import JOINS
from tilewright.graph.sparse.forms import PRODUCTS, VIEWS, Forms, long_dims
from tilewright.ir import sparse, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.tensor import Tensor

_LONGEST_EPILOGUE = 32


def _values(ops: Sequence[Operation]) -> list[Tensor]:
    """Last first."""
    return [Tensor(op.results[0]) for op in reversed(ops) if isinstance(op, TableOp) and len(op.results) == 1]


def _users(x: Tensor) -> list[Tensor] | None:
    """Their results, unless one is a return or a loop."""
    ops = [use.operation for use in x.value.uses]
    is_plain = ops and all(isinstance(op, TableOp) and len(op.results) == 1 for op in ops)
    return [Tensor(op.results[0]) for op in ops] if is_plain else None


def sampled_values(ops: Sequence[Operation], forms: Forms) -> set[SSAValue]:
    """The values that are wanted only at a sparse tensor's entries, and so are never formed."""
    #: For each, whether it is a term of a reduction. Reductions do not nest, which would repeat the inner one.
    found: dict[SSAValue, bool] = {}

    def samples(user: Tensor, x: Tensor) -> bool:
        kind, form = type(user.value.owner), forms.of(user)
        if user.value in found:
            return kind in JOINS or (kind not in PRODUCTS and user.size == x.size)
        is_sparse = form and form.sources and len(form.dims) >= min(len(long_dims(user.shape)), 2)
        return bool(is_sparse and kind in ttir.ELEMENTWISE and user.size == x.size)

    for x in _values(ops):
        op, form, users = x.value.owner, forms.of(x), _users(x)
        if (form and form.sources) or not users or not all(samples(user, x) for user in users):
            continue
        is_term = any(found.get(user.value) or type(user.value.owner) in JOINS for user in users)
        is_dense = not any(forms.of(Tensor(each)) for each in op.operands)  # type: ignore[union-attr]
        reduces = (type(op) in JOINS or isinstance(op, PRODUCTS)) and is_dense and not is_term
        is_made_dense = isinstance(op, sparse.Convert) and not forms.summed(Tensor(op.operands[0]))
        if reduces or is_made_dense or type(op) in ttir.ELEMENTWISE or (isinstance(op, VIEWS) and (form or is_dense)):
            found[x.value] = is_term
    return set(found)


def epilogues(ops: Sequence[Operation], forms: Forms, taken: set[SSAValue]) -> dict[SSAValue, set[SSAValue]]:
    """By its last value: a sparse reduction whose result is dense, with the elementwise ops that follow it."""
    ends: dict[SSAValue, SSAValue] = {}
    sizes, summed = Counter[SSAValue](), set[SSAValue]()
    for x in _values(ops):
        made, users = made_by(x), _users(x) or []
        assert made
        is_densified = len(users) == 1 and isinstance(users[0].value.owner, sparse.Convert)
        is_sum = bool(forms.summed(x)) and (is_densified or not forms.of(x))
        is_plain = made.op in ttir.ELEMENTWISE or made.op is sparse.Convert
        if made.op is ttir.Reshape:
            before, after = ([y.shape[dim] for dim in long_dims(y.shape)] for y in (made.operands[0], x))
            is_plain = before == after
        is_plain = is_plain and not forms.of(x) and x.value not in taken
        if is_plain and any(map(forms.of, made.operands)) and not forms.summed(made.operands[0]):
            continue
        end, *others = {ends.get(user.value) if user.size == x.size else None for user in users} or {None}
        joins = end is not None and not others and end.owner.parent is x.value.owner.parent
        if (
            end is not None
            and joins
            and ((is_sum and end not in summed) or (is_plain and sizes[end] < _LONGEST_EPILOGUE))
        ):
            ends[x.value] = end
            sizes[end] += 1
            summed |= {end} if is_sum else set()
        elif is_plain:
            ends[x.value] = x.value
    groups: dict[SSAValue, set[SSAValue]] = {end: set() for end in summed}
    for value, end in ends.items():
        groups.get(end, set()).add(value)
    return groups
