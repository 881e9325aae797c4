"""Moves each sparse formula into a kernel. Only what must be stored is: a reduction, a conversion or a result."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, Number, Size
from tilewright.errors import UnsupportedError
from tilewright.graph.const_eval import fixed_values
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.rewrite import is_dead, made_by
from tilewright.graph.simplify import splat
from tilewright.graph.sparse.fills import JOINS, identity
from tilewright.graph.sparse.forms import PRODUCTS, VIEWS, Forms, is_huge, most_entries, natural_encoding, terms_of
from tilewright.graph.sparse.joining import epilogues, sampled_values
from tilewright.ir import sparse, ttir
from tilewright.ir.definition import INT64, TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import IN_PLACE, add_tags, updates
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.tensor import Tensor, apply, build, building, full, where
from tilewright.ir.types import tensor_type
from tilewright.runtime.encoding import Encoding

_LONGEST_FORMULA = 64
_TO_DENSE = "\n  hint: call to_dense() first, if it is meant to be dense"


class _Held(NamedTuple):
    """A sparse value that is stored."""

    encoding: Encoding
    parts: Sequence[Tensor]
    fill: Number = 0
    is_checked: bool = True


class _Term(NamedTuple):
    """A value within a kernel, and where it has entries. With None, that is anywhere."""

    value: Tensor
    present: Tensor | None = None


def has_sparse(function: func.FuncOp) -> bool:
    return any(isinstance(op, (sparse.Assemble, sparse.Convert, sparse.Stored)) for op in _ops(function.body.block))


def _ops(block: Block) -> list[Operation]:
    """With those of its loops and branches, but not of its kernels."""
    found: list[Operation] = []
    for op in block.ops:
        found += [each for region in op.regions if not isinstance(op, TableOp) for each in _ops(region.block)]
        found.append(op)
    return found


def _erase_dead(block: Block) -> None:
    for op in reversed(_ops(block)):
        if isinstance(op, TableOp) and is_dead(op) and op.parent:
            op.parent.erase_op(op)


class _Body:
    """That of one kernel, while it is built."""

    def __init__(self, outliner: "_Outliner", inside: Collection[SSAValue]) -> None:
        self._outliner, self._forms, self._inside = outliner, outliner.forms, inside
        self.block, self.operands = Block([sparse.Yield.create()]), dict[SSAValue, SSAValue]()
        self._terms: dict[SSAValue, _Term] = {}

    def _argument(self, x: Tensor) -> Tensor:
        if x.value not in self.operands:
            self.operands[x.value] = self.block.insert_arg(x.value.type, len(self.block.args))
        return Tensor(self.operands[x.value])

    def _assembled(self, x: Tensor, held: _Held) -> _Term:
        flags = {"checked": held.is_checked, "weight": self._outliner.are_fixed(held.parts)}
        value = sparse.assemble(held.encoding, x.shape, list(map(self._argument, held.parts)), **flags)
        present = sparse.stored(value)
        return _Term(where(present, value, held.fill) if held.fill != 0 else value, present)

    def _beside_sums(self, x: Tensor) -> _Term:
        """An operand of an epilogue, which is worked out where no sparse operand's entries are at hand."""
        is_held = x.value not in self._inside and (x.value in self._outliner.of_huge or self._outliner.is_huge(x))
        return _Term(self._argument(self._outliner.dense(x))) if is_held else self.term(x)

    def term(self, x: Tensor) -> _Term:
        if x.value not in self._terms:
            self._terms[x.value] = self._term(x)
        return self._terms[x.value]

    def _term(self, x: Tensor) -> _Term:
        outliner, form = self._outliner, self._forms.of(x)
        if x.value in self._inside:
            return self._formula(x)
        if outliner.is_stored(x):
            return self._assembled(x, outliner.held(x))
        if outliner.is_huge(x):
            return _Term(self._assembled(x, outliner.held(x)).value)
        if not form and (number := splat(x)) is not None:
            return _Term(full(x.shape, number, x.dtype))
        if counted := made_by(x, ttir.Arange):
            return _Term(build(ttir.Arange, [], x.shape, [x.dtype], **counted.settings)[0])
        view = made_by(x, *VIEWS)
        if (
            form
            or x.value in outliner.sampled
            or x.value in outliner.of_huge
            or (view and not outliner.is_computed(x) and not self._forms.of(view.operands[0]))
        ):
            return self._formula(x)
        return _Term(self._argument(outliner.dense(x)))

    def _is_false(self, condition: Tensor) -> bool:
        return bool((form := self._forms.of(condition)) and form.fill == 0)

    def _formula(self, x: Tensor) -> _Term:
        made, form = made_by(x), self._forms.of(x)
        assert made
        read = self._beside_sums if x.value in self._inside and not form and made.op not in JOINS else self.term
        op, terms, settings = made.op, [read(each) for each in made.operands if each], made.settings
        values, present = [term.value for term in terms], terms[0].present
        if op is sparse.Convert:
            return _Term(values[0]) if x.value in self._outliner.sampled else terms[0]
        if op is sparse.Stored:
            assert present
            return _Term(present, present)
        if op in JOINS:
            value = values[0].to(BOOL) if op in ttir.PREDICATES else values[0].widen()
            value = where(present, value, identity(op, value.dtype)) if present else value
            return _Term(apply(op, value, **settings).to(x.dtype))
        if op in PRODUCTS:
            a, b, *bias = (each.to(x.dtype.widened) for each in values)
            sums = terms_of(a, b, **settings).sum(-2).reshape(*made.op.SHAPE_RULE(a.shape, b.shape, **settings))  # type: ignore[misc]
            return _Term(reduce(operator.add, bias, sums).to(x.dtype))
        if op in VIEWS:
            return _Term(apply(op, values[0], **settings), present and apply(op, present, **settings))
        value = apply(op, *values, dtype=x.dtype, **settings)
        if op in DECOMPOSITIONS:
            value = DECOMPOSITIONS[op][0](value, *values, **settings)
        if not form or not form.sources:
            return _Term(value)
        needed: list[Any] = [terms[number].present for number in form.needs]
        present = reduce(operator.and_ if form.needs_all else operator.or_, needed).expand(*x.shape)
        if (
            op is ttir.Where
            and form.needs == (0,)
            and not self._forms.of(made.operands[2])
            and self._is_false(made.operands[0])
        ):
            present = (present & values[0].to(BOOL)).expand(*x.shape)  # it drops the entries that it does not choose
        return _Term(where(present, value, 0) if form.needs_all else value, present)


class _Outliner:
    def __init__(self, function: func.FuncOp, forms: Forms, room: Callable[[], Size]) -> None:
        self.forms, self._room, self._ops = forms, room, _ops(function.body.block)
        self._fixed, self.sampled = fixed_values(function), sampled_values(self._ops, forms)
        self._epilogues = epilogues(self._ops, forms, self.sampled)
        self._held: dict[SSAValue, _Held] = {}
        self._dense: dict[SSAValue, Tensor] = {}
        self.of_huge = self._of_huge()
        self._kept = self._worth_keeping()

    def _worth_keeping(self) -> set[SSAValue]:
        """The elementwise results that are stored, since each reader would repeat a reduction or a long formula."""
        work, kept = dict[SSAValue, int](), set[SSAValue]()
        for op in (op for op in self._ops if isinstance(op, TableOp) and len(op.results) == 1):
            value, is_plain = op.results[0], type(op) in ttir.ELEMENTWISE or isinstance(op, (*VIEWS, sparse.Stored))
            form = self.forms.of(Tensor(value))
            if value in self.sampled or (form and is_plain):
                work[value] = max((work.get(each, 0) for each in op.operands), default=0) + 1
                work[value] += _LONGEST_FORMULA * (not is_plain)
                if form and form.sources and type(op) in ttir.ELEMENTWISE and work[value] > _LONGEST_FORMULA:
                    kept.add(value)
                    del work[value]
        return kept

    def are_fixed(self, parts: Sequence[Tensor]) -> bool:
        return all(each.value in self._fixed for each in parts)

    def is_stored(self, x: Tensor) -> bool:
        is_whole = made_by(x, sparse.Assemble, sparse.Convert, *JOINS)
        return bool(self.forms.of(x) and (is_whole or x.value in self._kept))

    def is_huge(self, x: Tensor) -> bool:
        return is_huge(self.forms.summed(x), x.size)

    def _of_huge(self) -> set[SSAValue]:
        """The elementwise results of huge reductions. A kernel that reads one works it out."""
        found: set[SSAValue] = set()
        for op in (op for op in self._ops if type(op) in ttir.ELEMENTWISE or isinstance(op, VIEWS)):
            if any(each in found or self.is_huge(Tensor(each)) for each in op.operands):
                found.update(op.results)
        return found

    def _through_conversions(self, x: Tensor, encoding: Encoding | None) -> list[Tensor]:
        """It, and each value that it only converts and nothing else wants."""
        chain = [x]
        while made := made_by(chain[-1], sparse.Convert):
            (inner,), step = made.operands, made_by(made.operands[0], sparse.Convert)
            if step:  # one that drops zeros or fills blocks has its own entries
                own, source = step.settings["encoding"], step.operands[0]
                is_exact = not (own and Encoding.parse(own).entry_size(x.shape) != 1)
                keeps_entries = self.forms.summed(source) or (own and self.forms.encoding_of(source))
                is_passed = not encoding or (is_exact and keeps_entries)
            else:
                is_passed = self.forms.summed(inner) or inner.value in self._kept
            if not (is_passed and inner.value.has_one_use()):
                break
            chain.append(inner)
        return chain

    def _kernel(self, x: Tensor, encoding: Encoding | None, entries: Size | None = 0) -> list[Tensor]:
        chain, op = self._through_conversions(x, encoding), x.value.owner
        assert isinstance(op, Operation)
        is_assembled = isinstance(op, sparse.Assemble)
        body = _Body(self, () if is_assembled else {*self._epilogues.get(x.value, ()), *(each.value for each in chain)})
        source, end = made_by(chain[-1], sparse.Convert), body.block.last_op
        assert end
        with blaming(op.name, op.location), building(end, op.location):
            value, present = body.term(x)
            form = self.forms.of(source.operands[0] if source else chain[-1])
            if source and not (form and form.sources and form.fill == 0):
                present = value.ne(0) if encoding else None
            elif not encoding and form and form.fill != 0:
                present = None
            end.operands = [(where(present, value, 0) if present else value).value]
        _erase_dead(body.block)
        grows, entries = entries is None, self._room() if entries is None else entries
        specs = encoding.parts(x.shape, x.dtype, entries) if encoding else [(x.shape, x.dtype)]
        settings = {"encoding": str(encoding), "entries": entries, "grows": grows} if encoding else {}
        kernel = sparse.Kernel.create(
            operands=list(body.operands),
            result_types=[tensor_type(*each) for each in specs],
            properties={key: sparse.Kernel.SETTINGS[key].of(each) for key, each in settings.items()},
            regions=[Region(body.block)],
            location=op.location,
        )
        assert op.parent
        op.parent.insert_op_before(kernel, op)
        if self._fixed.issuperset(body.operands) and not is_symbolic(entries):
            self._fixed.update(kernel.results)
        return list(map(Tensor, kernel.results))

    def _computed(self, x: Tensor, encoding: Encoding) -> _Held:
        form = self.forms.of(x) or self.forms.summed(x)
        assert form and form.fill is not None
        return _Held(encoding, self._kernel(x, encoding, most_entries(form, x.shape, encoding)), form.fill)

    def held(self, x: Tensor) -> _Held:
        if x.value not in self._held:
            made, form = made_by(x), self.forms.of(x) or self.forms.summed(x)
            assert made and form
            own = made.settings.get("encoding")
            encoding = Encoding.parse(own) if own else natural_encoding(form, x.shape)
            if made.op is sparse.Assemble:
                held = _Held(encoding, list(map(self.dense, made.operands)), is_checked=made.settings["checked"])
            elif own and self._is_held_so(made.operands[0], encoding):
                held = self.held(made.operands[0])._replace(encoding=encoding)
            else:
                held = self._computed(x, encoding)
            self._held[x.value] = held
        return self._held[x.value]

    def _is_held_so(self, x: Tensor, encoding: Encoding) -> bool:
        """Whether another reader has it stored in a way that will do."""
        if not self.is_stored(x) or x.value.has_one_use():
            return False
        held = self.held(x)
        return held.is_checked and held.fill == 0 and held.encoding in (encoding, encoding.canonical)

    def is_computed(self, x: Tensor) -> bool:
        """Whether a kernel gives it, if it is wanted as a dense tensor."""
        return bool(
            x.value in self._epilogues or made_by(x, sparse.Convert) or self.forms.of(x) or self.forms.summed(x)
        )

    def dense(self, x: Tensor) -> Tensor:
        if x.value not in self._dense and self.is_computed(x):
            if (form := self.forms.of(x)) and not form.is_backed:
                raise UnsupportedError(
                    (
                        "it does not take a sparse tensor"
                        if form.fill == 0
                        else "a sparse tensor's zeros would be filled in"
                    )
                    + _TO_DENSE
                )
            made = made_by(x, sparse.Convert)
            is_plain = made and not self.is_computed(made.operands[0]) and x.value not in self._epilogues
            self._dense[x.value] = made.operands[0] if made and is_plain else self._kernel(x, None)[0]
        return self._dense.get(x.value, x)

    def _result(self, x: Tensor) -> tuple[Encoding | None, Sequence[Tensor]]:
        if not (encoding := self.forms.encoding_of(x)):
            return None, [self.dense(x)]
        is_stored = self.is_stored(x) and not made_by(x, sparse.Assemble)
        return (self.held(x) if is_stored else self._computed(x, encoding))[:2]

    def run(self) -> list[Encoding | None]:
        """In order, so that a kernel's operands are there already and nothing recurses far."""
        *ops, end = self._ops
        within = {value for last, group in self._epilogues.items() for value in group if value is not last}
        changes: dict[Operation, list[SSAValue]] = {}
        for op in ops:
            x = Tensor(op.results[0]) if isinstance(op, TableOp) and len(op.results) == 1 else None
            if x and (x.value in within or x.value in self.sampled):
                continue
            with blaming(op.name, op.location):
                if x and self.is_computed(x):
                    self._make_early(x)
                else:
                    changes[op] = [
                        self.dense(Tensor(y)).value if isinstance(y.owner, TableOp) else y for y in op.operands
                    ]
        results = []
        for x in map(Tensor, end.operands):
            with blaming("a result", getattr(x.value.owner, "location", end.location)):
                results.append(self._result(x))
        changes[end] = [part.value for _, parts in results for part in parts]
        for op, operands in changes.items():
            op.operands = operands
        return [encoding for encoding, _ in results]

    def _make_early(self, x: Tensor) -> None:
        """If it is a reduction or a conversion that is sure to be stored as it is."""
        if any(isinstance(use.operation, sparse.Convert) for use in x.value.uses) or self.is_huge(x):
            return
        if self.is_stored(x):
            self.held(x)
        elif not self.forms.of(x):
            self.dense(x)


def outline(function: func.FuncOp, room: Callable[[], Size]) -> list[Encoding | None]:
    """Gives the encoding of each result. The function returns the parts of those that have one.

    ``room`` gives the entries to allow for where nothing bounds them.
    """
    forms, block = Forms(), function.body.block
    _erase_dead(block)
    for op in _ops(block):
        if isinstance(op, TableOp) and op.results:
            forms.of(Tensor(op.results[0]))
    for old, new in forms.spelled.items():
        old.replace_all_uses_with(new)
    _erase_dead(block)
    encodings = _Outliner(function, forms, room).run()
    firsts = [0, *accumulate(len(each.roles) if each else 1 for each in encodings)]
    moved = {position: {IN_PLACE: INT64.encode(firsts[result])} for result, position in updates(function).items()}
    add_tags(function, [moved.get(position, {}) for position in range(len(function.args))])
    _erase_dead(block)
    function.update_function_type()
    return encodings
