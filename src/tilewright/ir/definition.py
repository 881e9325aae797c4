"""Defines an op from one row: its name, operands, settings and shape rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from xdsl import irdl
from xdsl.dialects import builtin, func
from xdsl.ir import Attribute, Data, Operation, SSAValue
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from tilewright.dtypes import BY_NUMPY_NAME, F32, I32, Shape
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, size_of
from tilewright.ir.types import dense_attribute, dense_values, scalar_attribute, spec_of, tensor_type

_REQUIRED = object()


@dataclass(frozen=True)
class Setting:
    """A property of an op: how a Python value becomes its attribute, and what its absence means."""

    encode: Callable[[Any], Attribute]
    default: object = _REQUIRED

    def of(self, value: Any) -> Attribute:
        """Sizes that are not yet known are held as an expression."""
        return expression_of(value) if is_symbolic(value) else self.encode(value)

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED

    def __call__(self, default: object) -> "Setting":
        return replace(self, default=default)


def _setting(encode: Callable[[Any], Attribute]) -> Setting:
    cached = lru_cache(maxsize=1024)(encode)
    return Setting(lambda value: cached(tuple(value) if isinstance(value, list) else value))


def _integer(bits: int, signedness: builtin.Signedness = builtin.Signedness.SIGNLESS) -> Setting:
    return _setting(lambda value: builtin.IntegerAttr(int(value), builtin.IntegerType(bits, signedness)))


FLAG = _integer(1)
INT32 = _integer(32)
INT64 = _integer(64)
SINT32 = _integer(32, builtin.Signedness.SIGNED)
SINT64 = _integer(64, builtin.Signedness.SIGNED)
UINT32 = _integer(32, builtin.Signedness.UNSIGNED)
TEXT = _setting(builtin.StringAttr)
INT32_LIST = _setting(lambda values: builtin.ArrayAttr([INT32.encode(value) for value in values]))
INT32_ARRAY = _setting(lambda values: builtin.DenseArrayBase.from_list(builtin.i32, values))
INT64_ARRAY = _setting(lambda values: builtin.DenseArrayBase.from_list(builtin.i64, values))
FLOAT32 = Setting(lambda value: scalar_attribute(F32.convert(value), F32))
NUMBER32 = Setting(lambda value: FLOAT32.encode(value) if isinstance(value, float) else scalar_attribute(value, I32))
SIGNED_WINDOW = Setting(lambda value: (SINT32 if isinstance(value, int) else INT32_ARRAY).encode(value))
WINDOW = Setting(lambda value: (INT32 if isinstance(value, int) else INT32_ARRAY).encode(value))
ELEMENTS = Setting(lambda array: dense_attribute(array, tensor_type(array.shape, BY_NUMPY_NAME[array.dtype.name])))


def decode(attribute: Attribute) -> Any:
    """The attribute as a plain Python value."""
    if isinstance(attribute, builtin.IntegerAttr):
        return bool(attribute.value.data) if attribute.type == builtin.i1 else attribute.value.data
    if isinstance(attribute, builtin.FloatAttr):
        return attribute.value.data
    if isinstance(attribute, builtin.ArrayAttr):
        return tuple(decode(element) for element in attribute)
    if isinstance(attribute, builtin.DenseArrayBase):
        return tuple(attribute.get_values())
    if isinstance(attribute, builtin.DenseIntOrFPElementsAttr):
        return dense_values(attribute)
    if isinstance(attribute, Expression):
        return size_of(attribute)
    return attribute.data if isinstance(attribute, Data) else attribute


def as_written(value: float) -> float:
    """The shortest decimal that an f32 setting stands for, so that an f64 op gets its ``1e-5`` exactly."""
    return float(str(np.float32(value)))


class TableOp(irdl.IRDLOperation):
    """An op made by `define`."""

    OPERANDS: ClassVar[tuple[str, ...]]
    SETTINGS: ClassVar[Mapping[str, Setting]]
    RESULTS: ClassVar[int]
    SHAPE_RULE: ClassVar[Callable[..., Shape] | None]
    SEGMENTED: ClassVar[bool]

    @property
    def arguments(self) -> list[SSAValue | None]:
        """The operands by position, with None for an optional one that is absent."""
        if self.SEGMENTED:
            present = iter(self.operands)
            return [next(present) if size else None for size in decode(self.properties["operandSegmentSizes"])]
        return [*self.operands, *[None] * (len(self.OPERANDS) - len(self.operands))]

    @property
    def settings(self) -> dict[str, Any]:
        """The properties as Python values, defaults included."""
        return {
            name: decode(self.properties[name]) if name in self.properties else setting.default
            for name, setting in self.SETTINGS.items()
        }

    @property
    def plain_settings(self) -> dict[str, Any]:
        """The same, with each expression as it is written."""
        given = {key: each if isinstance(each, Expression) else decode(each) for key, each in self.properties.items()}
        return {name: given.get(name, setting.default) for name, setting in self.SETTINGS.items()}

    def verify_(self) -> None:
        rule = type(self).SHAPE_RULE
        if rule is None:
            return
        try:
            shape = rule(*(value and spec_of(value).shape for value in self.arguments), **self.settings)
        except ValueError as reason:
            raise VerifyException(f"{self.name} {reason}") from None
        for result in self.results:
            if spec_of(result).shape != shape:
                raise VerifyException(f"{self.name} gives the shape {list(shape)}, not {list(spec_of(result).shape)}")


@irdl.irdl_attr_definition
class PythonValue(Data[Any]):
    """Carries a Python value on an op that is never printed."""

    name = "tilewright.held"

    @classmethod
    def parse_parameter(cls, parser: Any) -> Any:
        parser.raise_error("this attribute has no spelling")

    def print_parameter(self, printer: Any) -> None:
        printer.print_string("<...>")


class OpaqueBody(irdl.IRDLOperation):
    """The whole body of a function, held in a form that is quicker to work on than ops are."""

    #: The kind of op that its text is mostly made of.
    PRINTED_AS: ClassVar[str]

    def as_ops(self) -> func.FuncOp:
        """A copy of its function that has the same meaning, in ordinary ops."""
        raise NotImplementedError


def define_loosely(name: str, *settings: str) -> type[irdl.IRDLOperation]:
    """An op class with any operands, results and regions, for a dialect whose builder and readers know its rules."""
    fields: dict[str, Any] = {"name": name, "inputs": irdl.var_operand_def(), "outputs": irdl.var_result_def()}
    fields |= {f"{key}_property": irdl.opt_prop_def(Attribute, prop_name=key) for key in settings}
    fields["bodies"] = irdl.var_region_def()
    return irdl.irdl_op_definition(type(name.partition(".")[2].title().replace("_", ""), (irdl.IRDLOperation,), fields))


def settings_of(op: Operation) -> dict[str, Any]:
    return {name: decode(value) for name, value in op.properties.items()}


def define(
    name: str, operands: str, rule: Callable[..., Shape] | None = None, results: int = 1, /, **settings: Setting
) -> type[TableOp]:
    """An op class. ``operands`` reads like ``"input weight? others*"``: ``?`` is optional and ``*`` variadic."""
    names = tuple(operands.split())
    segmented = sum(operand.endswith("?") for operand in names) > 1
    fields: dict[str, Any] = {"name": name, "traits": irdl.traits_def(*[Pure()] * bool(results))}
    for operand in names:
        definitions: dict[str, Any] = {"?": irdl.opt_operand_def, "*": irdl.var_operand_def}
        fields[operand.rstrip("?*")] = definitions.get(operand[-1], irdl.operand_def)(builtin.TensorType)
    for position in range(results):
        fields[f"result{position}"] = irdl.result_def(builtin.TensorType)
    for key, setting in settings.items():
        fields[f"{key}_property"] = (irdl.prop_def if setting.required else irdl.opt_prop_def)(Attribute, prop_name=key)
    if segmented:
        fields["irdl_options"] = (irdl.AttrSizedOperandSegments(as_property=True),)
    class_name = name.partition(".")[2].title().replace("_", "")
    op: type[TableOp] = irdl.irdl_op_definition(type(class_name, (TableOp,), fields))
    op.OPERANDS, op.SETTINGS, op.RESULTS, op.SHAPE_RULE, op.SEGMENTED = names, settings, results, rule, segmented
    return op
