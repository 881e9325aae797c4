"""Writes the body that a named op implies, as upstream's region builders do."""

from typing import Any

from xdsl.dialects.builtin import IndexType, TensorType
from xdsl.ir import Attribute, Block, Region, SSAValue

from tilewright.dtypes import BOOL
from tilewright.errors import require
from tilewright.frontends.linalg.forms import element_of, new_op
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.table import Source, storage_type

#: For each function of two scalars: its op on floats, on integers and on i1.
BINARY = {
    "add": ("arith.addf", "arith.addi", "arith.ori"),
    "sub": ("arith.subf", "arith.subi", None),
    "mul": ("arith.mulf", "arith.muli", "arith.andi"),
    "div": ("arith.divf", "arith.divsi", None),
    "div_unsigned": (None, "arith.divui", None),
    "max_signed": ("arith.maximumf", "arith.maxsi", "arith.maxsi"),
    "min_signed": ("arith.minimumf", "arith.minsi", "arith.minsi"),
    "max_unsigned": ("arith.maximumf", "arith.maxui", "arith.maxui"),
    "min_unsigned": ("arith.minimumf", "arith.minui", "arith.minui"),
    "powf": ("math.powf", None, None),
}
UNARY = {
    **{name: f"math.{name}" for name in ("exp", "log", "ceil", "floor", "round", "sqrt", "rsqrt", "tanh", "erf")},
    "abs": "math.absf",
    "negf": "arith.negf",
    "square": "arith.mulf",
    "reciprocal": "arith.divf",
}


class Payload:
    """A body with an argument for each of the op's operands."""

    def __init__(self, source: Source, unsigned: bool = False) -> None:
        self._block = Block(arg_types=[element_of(operand.type) for operand in source.op.operands])
        *self.inputs, self.out = self._block.args
        self._unsigned = unsigned or source.settings.get("cast") == "cast_unsigned"

    def _add(self, name: str, operands: list[SSAValue], type: Attribute, **values: Any) -> SSAValue:
        self._block.add_op(op := new_op(name, operands, [type], **values))
        return op.results[0]

    def cast(self, x: SSAValue) -> SSAValue:
        """To the type of the output."""
        have, want, sign = storage_type(x.type), storage_type(self.out.type), "ui" if self._unsigned else "si"
        if x.type == self.out.type:
            return x
        if have.is_float:
            name = f"fpto{sign}" if not want.is_float else "extf" if have.bits < want.bits else "truncf"
        elif want.is_float:
            name = f"{sign}tofp"
        elif isinstance(x.type, IndexType) or isinstance(self.out.type, IndexType):
            name = "index_cast"
        else:
            name = f"ext{sign}" if have.bits < want.bits else "trunci"
        return self._add(f"arith.{name}", [x], self.out.type)

    def call(self, function: str, *operands: SSAValue) -> SSAValue:
        count = 1 if function in UNARY else 2 if function in BINARY else 3 if function == "select" else None
        require(count, f"has no function {function}")
        require(len(operands) == count, f"needs {count} ins for {function}, not {len(operands)}")
        x, given = operands[-1], list(operands)
        dtype = storage_type(x.type)
        if function == "square":
            given.append(x)
        elif function == "reciprocal":
            given.insert(0, self._add("arith.constant", [], x.type, value=Literal("1", TensorType(x.type, ()))))
        if function in BINARY:
            name = BINARY[function][0 if dtype.is_float else 2 if dtype is BOOL else 1]
        else:
            name = UNARY.get(function, "arith.select")
        require(name, f"does not take {dtype}")
        return self._add(str(name), given, x.type)

    def giving(self, result: SSAValue) -> Region:
        self._block.add_op(new_op("linalg.yield", [result], []))
        return Region(self._block)
