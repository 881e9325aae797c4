"""Gives parametric TTIR its sizes."""

from functools import cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute
from xdsl.utils.exceptions import VerifyException

from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import functions
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION
from tilewright.ir.parameters.dialect import without_declarations
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import is_symbolic, size_of
from tilewright.ir.types import dtype_of, tensor_type


def specialized(parametric: ModuleOp, evaluator: Evaluator) -> ModuleOp:
    """A copy with no declarations, in which each op that changed has been verified. Some parameters may be left."""
    module = without_declarations(parametric.clone())

    @cache
    def value(expression: Expression) -> Any:
        found = size_of(evaluator.fold(expression))
        for number in found if isinstance(found, tuple) else [found]:
            if not is_symbolic(number) and abs(number) > LARGEST_DIMENSION:
                raise ValueError(f"would have a size of {number:,}, beyond the limit of {LARGEST_DIMENSION:,}")
        return found

    def retyped(type: Any) -> Attribute:
        sizes = getattr(type, "encoding", None)
        return tensor_type(value(sizes), dtype_of(type.element_type)) if isinstance(sizes, Expression) else type

    changed: list[TableOp] = []
    for op in module.walk():
        with blaming(op.name, op.location):
            before = op.result_types
            for each in (*op.results, *(arg for region in op.regions for block in region.blocks for arg in block.args)):
                each._type = retyped(each.type)
            if isinstance(op, TableOp):
                formulas = {key: each for key, each in op.properties.items() if isinstance(each, Expression)}
                op.properties.update({key: op.SETTINGS[key].of(value(each)) for key, each in formulas.items()})
                if formulas or any(old is not new for old, new in zip(before, op.result_types, strict=True)):
                    changed.append(op)
    for op in changed:
        with blaming(op.name, op.location):
            try:
                op.verify_()
            except VerifyException as error:
                raise ValueError(str(error).removeprefix(f"{op.name} ")) from None
    for function in functions(module):
        function.update_function_type()
    return module
