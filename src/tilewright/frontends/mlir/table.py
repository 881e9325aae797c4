"""The table from the ops of a file to the functions that build their TTIR.

A reader takes a `Source`, then the op's operands. It returns a value, or a list of them. A value is a `Tensor`, a
`Complex` pair of them, or a tuple. The importer checks each result against the type that the file gives it.

A reader raises `ValueError` for an op that is wrong, with a reason that follows the op's name, and `UnsupportedError`
for one that is right but cannot be compiled.
"""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol, TypeVar

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation, Region, SSAValue

from tilewright.dtypes import I64, DType, Shape
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.unknowns import evaluated
from tilewright.ir.definition import decode
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import Symbolic
from tilewright.ir.tensor import Tensor
from tilewright.ir.types import dtype_of
from tilewright.options import Mesh
from tilewright.runtime.arrays import Array
from tilewright.runtime.checks import Check

_F = TypeVar("_F", bound=Callable[..., Any])
_FIELD = re.compile(r"\b(\w++)\s*=\s*(\[[^\]=]*+\]|[-\w.]+)")


class Walker(Protocol):
    """What a reader may ask of the importer."""

    max_iterations: int
    #: Whether the ops that are being read are those of a manual computation, which each chip runs on its own values.
    is_manual: bool

    def region(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        """Builds a region's ops, and gives what it returns."""

    def values(self, ops: Sequence[Operation], given: Mapping[Any, Any], wanted: Sequence[SSAValue]) -> list[Any]:
        """Builds some ops of a region, with the given values for its arguments."""

    def elementwise(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Applies a region that is written for scalars to whole tensors."""

    def body(self, name: str) -> Region:
        """Of a function in the file."""

    def call(self, name: str, arguments: Sequence[Any]) -> list[Any]: ...

    def constant(self, values: Array, shape: Shape) -> Tensor:
        """``values`` has the shape, or is one element to fill it with."""

    def write(self, old: Tensor, new: Tensor) -> None:
        """From here on, a use of ``old`` sees ``new``. If ``old`` is an argument, so does the caller."""

    def mesh(self) -> Mesh:
        """For an op that spans it."""

    def check(self, check: Check, actual: Tensor, expected: Tensor) -> None: ...


def op_name(op: Operation) -> str:
    """Files from before July 2025 spell ``ttcore`` as ``tt``."""
    name = op.op_name.data if isinstance(op, builtin.UnregisteredOp) else op.name
    return "ttcore" + name[2:] if name.startswith("tt.") else name


def text_of(op: Operation, key: str) -> str:
    """An attribute of a dialect that has no parser here, as the file spells it."""
    if (attribute := op.get_attr_or_prop(key)) is None:
        raise ValueError(f"needs the attribute {key}")
    return attribute.value.data if isinstance(attribute, builtin.UnregisteredAttr) else str(setting(attribute))


def _field(text: str) -> Any:
    if text.startswith("["):
        return tuple(_field(item.strip()) for item in text[1:-1].split(",") if item.strip())
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def setting(attribute: Any) -> Any:
    """An attribute as a plain value. An enum is its word, and a structure a dict; dense integers are nested lists."""
    if isinstance(attribute, builtin.UnregisteredAttr) and not attribute.is_type.data:
        text = attribute.value.data
        return (
            {key: _field(value) for key, value in _FIELD.findall(text)}
            if "=" in text or not text.strip()
            else text.strip()
        )
    if isinstance(attribute, builtin.DictionaryAttr):
        return {key: setting(value) for key, value in attribute.data.items()}
    if isinstance(attribute, builtin.ArrayAttr):
        return tuple(map(setting, attribute))
    if isinstance(attribute, builtin.SymbolRefAttr):
        return attribute.root_reference.data
    if isinstance(attribute, builtin.UnitAttr):
        return True
    if isinstance(attribute, Expression):
        return evaluated(attribute)
    value = decode(attribute) if isinstance(attribute, Attribute) else attribute
    return setting(value) if isinstance(value, Attribute) and value is not attribute else value


class _Settings(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"needs the attribute {key}")


@dataclass(frozen=True)
class Source:
    """One op of a file."""

    op: Operation
    walker: Walker
    #: Of its first result, where an operand says what the type leaves open.
    given_shape: Shape | None = None

    @property
    def name(self) -> str:
        return op_name(self.op)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its properties and attributes. A constant is a `Literal`."""
        return _Settings({key: setting(value) for key, value in (self.op.attributes | self.op.properties).items()})

    def integers(self, key: str, default: Any = None) -> Any:
        """A list of integers, or of lists, however it is spelled."""
        value = self.settings[key] if default is None else self.settings.get(key, default)
        return _integers(key, value.tolist() if isinstance(value, Literal) else value)

    @property
    def shape(self) -> Shape:
        """Of its first result."""
        return shape_of(self._type) if self.given_shape is None else self.given_shape

    @property
    def dtype(self) -> DType:
        return storage_type(self._type)

    @property
    def _type(self) -> Attribute:
        if not self.op.results:
            raise ValueError("needs a result")
        return self.op.results[0].type


def _integers(key: str, values: Any) -> Any:
    if not isinstance(values, list | tuple) or not all(
        isinstance(each, int | Symbolic | list | tuple) for each in values
    ):
        raise ValueError(f"needs a list of integers for {key}")
    return tuple(each if isinstance(each, int | Symbolic) else _integers(key, each) for each in values)


def quantization(type: Any) -> str | None:
    """For a tensor of ``!quant.uniform<...>``, what stands in the brackets."""
    element = getattr(type, "element_type", None)
    quantized = isinstance(element, builtin.UnregisteredAttr) and element.attr_name.data == "quant.uniform"
    return element.value.data if quantized else None  # type: ignore[union-attr]


def storage_type(type: Any) -> DType:
    """The type that a tensor's elements are held in: for a complex one its parts', and for a quantized one integers."""
    if not isinstance(type, builtin.TensorType):
        shape_of(type)  # it says what is wrong
    element: Any = getattr(type, "element_type", type)
    if stored := re.match(r"\s*(u?)s?i?(8|16|32)\b", quantization(type) or ""):
        signedness = builtin.Signedness.UNSIGNED if stored[1] else builtin.Signedness.SIGNLESS
        element = builtin.IntegerType(int(stored[2]), signedness)
    if isinstance(element, builtin.IndexType):
        return I64
    return dtype_of(element.element_type if isinstance(element, builtin.ComplexType) else element)


@cache
def _operand_counts(reader: Callable[..., Any]) -> range:
    """How many operands a reader's signature takes."""
    operands = [each for each in inspect.signature(reader).parameters.values() if each.kind < each.KEYWORD_ONLY][1:]
    named = [each for each in operands if each.kind is not each.VAR_POSITIONAL]
    return range(
        sum(each.default is each.empty for each in named), len(named) + 1 if named == operands else sys.maxsize
    )


def require_operands(reader: Callable[..., Any], operands: Sequence[Any]) -> None:
    counts = _operand_counts(reader)
    if len(operands) not in counts:
        bound, limit = ("at least ", counts[0]) if len(operands) < counts[0] else ("at most ", counts[-1])
        raise ValueError(f"takes {bound * (len(counts) > 1)}{limit} operand{'s' * (limit != 1)}, not {len(operands)}")


READERS: dict[str, Callable[..., Any]] = {}
#: The ops whose readers take `Complex` values and tuples. The others are given only tensors.
TAKE_ANY_VALUE: set[str] = set()


def reads(*names: str, any_value: bool = False) -> Callable[[_F], _F]:
    def enter(reader: _F) -> _F:
        READERS.update(dict.fromkeys(names, reader))
        TAKE_ANY_VALUE.update(names if any_value else ())
        return reader

    return enter
