"""Writes the math functions that a model uses as C++ templates, from the formulas that the CPU target has."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, SSAValue

from tilewright.dtypes import DType
from tilewright.ir.types import value_type
from tilewright.loops.functions.table import PLAIN, WITH_FMA
from tilewright.loops.lower.procedure import known
from tilewright.loops.vector_code import VectorCode
from tilewright.targets.cpp.names import Names
from tilewright.targets.cpp.spellings import ATOM, FUNCTIONS, Kind, Text, call
from tilewright.targets.cpp.statements import INDENT, Statements

_OF_TWO = "atan2", "pow", "fmod"


def _from_library(name: str, kind: Kind, operands: Iterable[object]) -> Text:
    lanes = call(f"std::{name}", *(f"{each}[i]" for each in operands))
    return call(f"generate<{kind.element}, N>", f"[&](int i) {{ return {lanes}; }}")


class _ForAnyLength(Statements):
    def compute(self, op: Any) -> None:
        """A formula leaves its rare cases to the C library."""
        if op.name not in FUNCTIONS:
            return super().compute(op)
        operands = (self[each].within(ATOM) for each in op.operands)
        return self.define(op.results[0], _from_library(FUNCTIONS[op.name], self.kind(op.results[0]), operands), "rare")

    def kind(self, value: SSAValue) -> Kind:
        kind = super().kind(value)
        return kind._replace(lanes="N") if kind.lanes else kind


def _body(op: str, dtype: DType, names: str) -> str:
    code = VectorCode(block := Block(arg_types=[value_type(dtype, 2)] * len(names)), 0)
    result = code.emit((PLAIN | WITH_FMA)[op](*(known(each, dtype) for each in block.args)))
    block.add_op(func.ReturnOp(result))
    body = _ForAnyLength(Names(names), set())
    body.texts |= zip(block.args, map(Text, names), strict=True)
    body.ops(block.ops)
    body.add(f"return {body[result]};")
    return body.finish()[0]


def _definitions(op: str, dtype: DType) -> Iterator[str]:
    name, scalar, vector = FUNCTIONS[op], Kind(dtype), Kind(dtype, "N")
    names = "xy" if name in _OF_TWO else "x"
    yield f"\ntemplate <int N> TW_INLINE {vector} {name}({', '.join(f'{vector} {x}' for x in names)}) {{"
    if op in WITH_FMA:
        by_lane = f"{INDENT}return {_from_library(name, scalar, names)};"
        yield from ("#ifdef TW_HAS_FMA", _body(op, dtype, names), "#else", by_lane, "#endif")
    else:
        yield _body(op, dtype, names)
    declared, wrapped = (
        ", ".join(form.format(x) for x in names) for form in (f"{scalar} {{}}", f"{Kind(dtype, 1)}({{}})")
    )
    yield f"}}\n\nTW_INLINE {scalar} {name}({declared}) {{ return {name}({wrapped})[0]; }}"


def functions_text(used: Collection[tuple[str, DType]]) -> str:
    return "".join(f"{line}\n" for each in sorted(used, key=str) for line in _definitions(*each))
