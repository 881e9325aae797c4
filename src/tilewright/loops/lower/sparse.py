"""``sparse.kernel``: reads its formula, and has the sparsifier build the loops that suit its result."""

from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import DictionaryAttr

from tilewright.dtypes import BOOL, U8, Size
from tilewright.ir import sparse
from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT
from tilewright.ir.digest import digest_of
from tilewright.ir.types import spec_of
from tilewright.loops.expr import Array, Expr, constant, replaced
from tilewright.loops.kernel import EXTENTS, FINGERPRINT, FLOPS, KNOBS
from tilewright.loops.knobs import values_of
from tilewright.loops.lower.table import Indices, NestBuilder, lowers
from tilewright.loops.nest import new_array
from tilewright.loops.sparse.appended import appended_result
from tilewright.loops.sparse.checks import validate
from tilewright.loops.sparse.convert import convert, copy_indices
from tilewright.loops.sparse.dense_results import dense_result, own_values
from tilewright.loops.sparse.formula import ENTRY, FALSE, STORED, Formula, Operand, as_bytes, read_formula, total_of
from tilewright.loops.sparse.knobs import Knobs
from tilewright.loops.sparse.layout import once, without_blocks
from tilewright.loops.sparse.stored import SparseArray
from tilewright.runtime.encoding import Encoding


def _zeros(b: NestBuilder, like: Array, size: Size) -> Array:
    return b.map((size,), lambda _: constant(0, like.dtype))


def _prepared(b: NestBuilder, x: SparseArray, is_checked: bool) -> SparseArray:
    """Checked, and with room for an entry at least, so that position 0 can always be read."""

    def prepare() -> SparseArray:
        own = replace(x, parts=[*x.parts[:-1], as_bytes(b, x.values)], is_bool=x.values.dtype is BOOL)
        checked = None if is_checked or x.encoding.last < 0 else validate(b, own)
        least = x.encoding.parts(x.shape, own.values.dtype, 1)
        parts = [
            part if part.size and x.entries else _zeros(b, part, spec.size)
            for part, spec in zip(own.parts, least, strict=True)
        ]
        return replace(own, parts=parts, checked=checked)

    return once(b, x, "checked", prepare)


def _same_entries(formula: Formula, target: SparseArray) -> int | None:
    """The operand that has an entry just where the result does, and in the same place."""
    if formula.condition.op != STORED or not formula.kept >= {*formula.sparse_loops}:
        return None
    operand = formula.operands[number := formula.condition.data]
    kinds = [
        [(x.kind, x.is_unique, x.size(each.shape)) for x in each.encoding.canonical.levels]
        for each in (operand.array, target)
    ]
    is_alike = kinds[0] == kinds[1] and operand.at_levels == Operand(target, formula.indices).at_levels
    return number if is_alike and operand.array.entries == target.entries else None


def _as_it_is(formula: Formula) -> SparseArray | None:
    """If the result is just an operand, perhaps transposed: that, with the result's dimensions."""
    if formula.combiner or formula.condition.op != STORED or formula.term.args[1].op != ENTRY:
        return None
    x, indices = formula.operands[0]
    if (
        len(formula.operands) > 1
        or len(indices) != len(formula.shape)
        or {*indices} != {*formula.indices}
        or len({*indices}) < len(indices)
    ):
        return None
    return replace(
        x, encoding=x.encoding.permuted([indices.index(each) for each in formula.indices]), shape=formula.shape
    )


def _sparse_result(b: NestBuilder, formula: Formula, target: SparseArray, may_list: bool, knobs: Knobs) -> list[Array]:
    blocked, source = without_blocks(b, formula, only_unlike=True).in_blocks(), _as_it_is(formula)
    if (number := _same_entries(blocked, target)) is not None:
        blocked, values = own_values(b, blocked, number, target.encoding == target.encoding.loose, knobs)
        return [*copy_indices(b, blocked.operands[number].array, target), values]
    if source:
        return list(convert(b, source, target).parts)
    return list(appended_result(b, without_blocks(b, formula, only_unlike=False), target, may_list, knobs).parts)


def _results(
    b: NestBuilder, formula: Formula, encoding: str | None, entries: Size, may_list: bool, knobs: Knobs
) -> list[Array]:
    if encoding is None and (formula.condition is FALSE or not formula.operands):
        value = formula.start if formula.condition is FALSE else formula.term
        return [b.map(formula.shape, lambda _: replaced(formula.epilogue, total_of(value.dtype), value))]
    if encoding is None:
        return [dense_result(b, without_blocks(b, formula, only_unlike=True).in_blocks(), knobs)]
    parsed, dtype = Encoding.parse(encoding), formula.epilogue.dtype
    wanted = [new_array(*spec_of(each)) for each in b.op.results]
    if formula.condition is FALSE or 0 in formula.shape:
        return [_zeros(b, each, each.size) for each in wanted]
    target = SparseArray.new(parsed, formula.shape, U8 if dtype is BOOL else dtype, entries or 1)
    made = _sparse_result(b, formula, replace(target, is_bool=dtype is BOOL), may_list, knobs)
    return [x if x.size == y.size else b.map(y.shape, partial(_element, x)) for x, y in zip(made, wanted, strict=True)]


def _element(array: Array, indices: Indices) -> Expr:
    return array.at(*indices)


@lowers(sparse.Kernel)
def kernel(b: NestBuilder, *inputs: Array, encoding: str | None, entries: Size, grows: bool) -> list[Array]:
    key = digest_of(b.op, {})[:16]
    knobs = Knobs(values_of(b.chosen[key]) if key in b.chosen else {})
    formula = read_formula(b, inputs[: len(b.op.operands)], lambda x, is_checked: _prepared(b, x, is_checked))
    results = _results(b, formula, encoding, entries, grows, knobs)
    if knobs.used:
        _describe(b, formula, key, knobs)
    return results


def _describe(b: NestBuilder, formula: Formula, key: str, knobs: Knobs) -> None:
    """For schedules and profiles."""
    values = max((each.array.values.size for each in formula.operands), default=0)
    b.procedures[knobs.procedure].attributes |= {
        FINGERPRINT: TEXT.encode(key),
        EXTENTS: TEXT.encode(" x ".join(map(str, formula.extents.values()))),
        FLOPS: INT64.of(2 * formula.free_points * values),
        KNOBS: DictionaryAttr({name: INT64_ARRAY.encode(numbers) for name, numbers in knobs.used.items()}),
    }
