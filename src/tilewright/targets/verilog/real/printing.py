"""Writes formulas out as ops of the real dialect."""

from functools import cache
from typing import Any

from xdsl import irdl
from xdsl.dialects import func
from xdsl.dialects.builtin import AffineMapAttr, IntegerType, TensorType
from xdsl.ir import Attribute, Block, Data, Operation, Region, SSAValue, TypeAttribute
from xdsl.ir.affine import AffineMap

from tilewright.dtypes import F64
from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT, define_loosely
from tilewright.ir.functions import MAIN, NAME, make_function
from tilewright.ir.types import scalar_attribute
from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Expr, Storage
from tilewright.loops.print_linalg import affine_expr
from tilewright.targets.verilog.formats import Integer
from tilewright.targets.verilog.real.kernels import FUNCTION, SUM, Formulas, Kernel, is_real

_SETTINGS = "name", "at", "value", "predicate", "factors", "combiner", "extents", "precision", "method"
_op = cache(lambda name: define_loosely(name, *_SETTINGS))


@irdl.irdl_attr_definition
class _NumberType(Data[str], TypeAttribute):
    name = "real.number"

    @classmethod
    def parse_parameter(cls, parser: Any) -> Any:
        parser.raise_error("this type is only printed")

    def print_parameter(self, printer: Any) -> None:
        printer.print_string(f"<{self.data}>" * bool(self.data))


def _type(dtype: Any) -> Attribute:
    if is_real(dtype):
        return _NumberType("" if dtype is F64 else str(dtype))
    return IntegerType(dtype.width if isinstance(dtype, Integer) else dtype.bits)


def _add(
    block: Block, op_name: str, operands: Any = (), types: Any = (), regions: Any = (), **settings: Attribute
) -> Any:
    op: Operation = _op(op_name).create(operands=operands, result_types=types, properties=settings, regions=regions)
    block.add_op(op)
    return op.results[0] if types else None


class _Writer:
    def __init__(self, tensors: dict[Storage, SSAValue], loops: int) -> None:
        self.block, self._tensors, self._loops = Block(), tensors, loops
        self.values: dict[Expr, SSAValue] = {}

    def _settings(self, x: Expr) -> dict[str, Attribute]:
        if x.op in (LOAD, GUARD):
            return {
                "at": AffineMapAttr(
                    AffineMap(self._loops, 0, (affine_expr(x.data.offset if x.op == LOAD else x.data),))
                )
            }
        if x.op == CONSTANT:
            return {"value": scalar_attribute(x.data, F64) if is_real(x.dtype) else INT64.encode(x.data)}
        if x.op == SUM:
            return {"factors": INT64_ARRAY.encode(x.data[0])} | (
                {"precision": INT64.encode(x.data[1])} if x.data[1] else {}
            )
        if x.op == FUNCTION:
            return {"method": TEXT.encode(x.data.unit.method)} if x.data.unit else {}
        return {"predicate": TEXT.encode(x.data)} if isinstance(x.data, str) else {}

    def value(self, x: Expr) -> SSAValue:
        if x not in self.values:
            operands = [*([self._tensors[x.data.array.storage]] if x.op == LOAD else ()), *map(self.value, x.args)]
            regions = [_Writer({}, 0).yielding([x.data.body])] if x.op == FUNCTION else []
            self.values[x] = _add(
                self.block, f"real.{x.op.rpartition('.')[2]}", operands, [_type(x.dtype)], regions, **self._settings(x)
            )
        return self.values[x]

    def yielding(self, roots: Any) -> Region:
        _add(self.block, "real.yield", list(map(self.value, roots)))
        return Region(self.block)


def _kernel(block: Block, kernel: Kernel, tensors: dict[Storage, SSAValue]) -> SSAValue:
    writer = _Writer(tensors, len(kernel.result.shape))
    if fold := kernel.fold:
        terms, start = (
            _Writer(tensors, len(kernel.extents)).yielding(fold.factors),
            [writer.value(fold.start)] if fold.start else [],
        )
        settings = {
            "combiner": TEXT.encode(fold.combiner.partition(".")[2]),
            "extents": INT64_ARRAY.encode(fold.extents),
        }
        settings |= {"precision": INT64.encode(fold.precision)} if fold.precision else {}
        writer.values[kernel.total] = _add(
            writer.block, "real.fold", start, [_type(kernel.total.dtype)], [terms], **settings
        )
    type = TensorType(_type(kernel.result.dtype), kernel.result.shape)
    return _add(block, "real.kernel", (), [type], [writer.yielding([kernel.body])], name=TEXT.encode(kernel.name))  # type: ignore[no-any-return]


def as_function(formulas: Formulas) -> func.FuncOp:
    def type_of(storage: Storage) -> Attribute:
        return TensorType(_type(storage.dtype), [storage.size])

    block = Block(arg_types=map(type_of, formulas.inputs.values()))
    tensors = dict[Storage, SSAValue](zip(formulas.inputs.values(), block.args, strict=True))
    for storage, each in formulas.tensors.items():
        if each.values is not None:
            tensors[storage] = _add(block, "real.coefficients", (), [type_of(storage)], name=TEXT.encode(each.name))
    for kernel in formulas.kernels:
        tensors[kernel.result.storage] = _kernel(block, kernel, tensors)
    tags = [{NAME: TEXT.encode(formulas.tensors[each].name)} for each in formulas.inputs.values()]
    function = make_function(MAIN, block, [tensors[each] for each in formulas.outputs], public=True, tags=tags)
    function.attributes["real.items"] = INT64.encode(formulas.items)
    return function
