"""Enters readers of tt-mlir's ops. A reader's signature is the op's: it lists the operands, then the attributes.

Attributes that several ops share, and hand on together, are a `TypedDict` that the reader takes as ``**``. Operands
that a reader hands on together are listed in `spells`, and it takes them as ``*``, with None for each that is absent.
The readers leave the dialect's ops in one form: an image is channels-last, the operands of an elementwise op have one
type, and a comparison gives bools. An op that the dialect lacks is a formula of those that it has.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar, get_args

from xdsl.ir import Operation

from tilewright.dtypes import F32, I64, DType, Shape
from tilewright.errors import require
from tilewright.frontends.mlir.table import READERS, Source, op_name, storage_type
from tilewright.ir.parameters.sizes import Symbolic
from tilewright.ir.tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])
#: One integer for every spatial dimension, or one for each.
Window: TypeAlias = int | Shape
Maybe: TypeAlias = Tensor | None
_KINDS: dict[Any, tuple[Any, str]] = {
    int: (int | Symbolic, "an integer"),
    int | None: (int | Symbolic, "an integer"),
    float: (int | float | Symbolic, "a number"),
    float | None: (int | float, "a number"),
    bool: (bool, "true or false"),
    str: (str, "a word"),
}


@dataclass(frozen=True)
class Spelling:
    """One form of an op. ``having`` is the attribute by which an older form is known."""

    name: str
    reader: Callable[..., Any]
    older: bool
    having: str | None
    #: The operands, as `ir.definition.define` lists them, where the reader's signature does not.
    listed: Sequence[str]

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.reader).parameters.values())[1:]

    @cached_property
    def operands(self) -> list[inspect.Parameter]:
        if self.listed:
            operand = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
            return [operand(name[:-1], default=None) if name.endswith("?") else operand(name) for name in self.listed]
        return [each for each in self._parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.VAR_POSITIONAL)]

    @cached_property
    def attributes(self) -> list[inspect.Parameter]:
        groups = (get_args(each.annotation)[0] for each in self._parameters if each.kind is each.VAR_KEYWORD)
        fields = (field for group in groups for field in group.__annotations__.items())
        shared = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in fields]
        return [each for each in self._parameters if each.kind is each.KEYWORD_ONLY] + shared

    def _place_operands(self, source: Source, operands: Sequence[Tensor]) -> list[Tensor | None]:
        """The operands by the reader's positions, with None for an optional one that is absent."""
        numbers: list[int | None] = list(range(len(operands)))
        key = next((key for key in ("operandSegmentSizes", "operand_segment_sizes") if key in source.settings), None)
        if key:
            sizes, rest = source.integers(key), iter(numbers)
            counts = all(isinstance(size, int) and size >= 0 for size in sizes)
            require(counts and sum(sizes) == len(operands), f"has {key} that do not fit its operands")
            numbers = [number for size in sizes for number in [next(rest) for _ in range(size)] or [None]]
        fixed = [each for each in self.operands if each.kind is not each.VAR_POSITIONAL]
        variadic, required = fixed != self.operands, [n for n, each in enumerate(fixed) if each.default is each.empty]
        fewest = len(fixed) if key else max(len(required), int(variadic))
        for destination in _destinations(source)[: max(len(numbers) - fewest, 0)]:
            numbers.remove(destination)
        if len(numbers) == len(fixed) + 1 and not variadic and _ends_in_destination(source):
            numbers.pop()
        given = [None if number is None else operands[number] for number in numbers]
        if not key and len(given) == len(required):
            rest_given = iter(given)
            given = [next(rest_given) if n in required else None for n in range(len(self.operands))]
        while given and given[-1] is None:
            given.pop()
        if (len(given) > len(self.operands) and not variadic) or any(n >= len(given) or not given[n] for n in required):
            names = ", ".join(each.name.lstrip("_") for each in self.operands)
            raise ValueError(f"takes the operands ({names}), but has {len(operands)}")
        return given + [None] * (len(self.listed) - len(given))

    def __call__(self, source: Source, operands: Sequence[Tensor]) -> Any:
        settings = {
            each.name: _attribute(source, each)
            for each in self.attributes
            if each.name in source.settings or each.default is each.empty
        }
        return self.reader(source, *self._place_operands(source, operands), **settings)


def _is_empty(op: object) -> bool:
    return isinstance(op, Operation) and op_name(op) in ("ttir.empty", "tensor.empty")


def _ends_in_destination(source: Source) -> bool:
    """In a module that makes destinations, any tensor can be one. In another, an operand too many is a mistake."""
    fits = tuple(source.op.operand_types[-1:]) == tuple(source.op.result_types)
    return fits and any(map(_is_empty, source.op.get_toplevel_object().walk()))


def _destinations(source: Source) -> list[int]:
    """Files from before December 2025 pass an ``empty`` for each result to be written to. The last comes first."""
    empty = [n for n, operand in enumerate(source.op.operands) if _is_empty(operand.owner)]
    types = source.op.result_types
    return [n for n in reversed(empty) if source.op.operands[n].type in types][: len(types)]


def _attribute(source: Source, parameter: inspect.Parameter) -> Any:
    name, kind = parameter.name, parameter.annotation
    value = source.settings[name]
    if kind in (Shape, Shape | None) or (kind == Window and not isinstance(value, int | Symbolic)):
        values = (value,) if isinstance(value, int | Symbolic) else source.integers(name)
        require(all(isinstance(each, int | Symbolic) for each in values), f"needs a list of integers for {name}")
        return values
    if kind in _KINDS:
        require(isinstance(value, _KINDS[kind][0]), f"needs {_KINDS[kind][1]} for {name}")
    return value


SPELLINGS: dict[str, list[Spelling]] = {}


def _read(source: Source, *operands: Tensor) -> Any:
    forms = SPELLINGS[source.name]
    marked = (form for form in forms if form.having in source.settings)
    return (next(marked, None) or next(form for form in forms if form.having is None))(source, operands)


def spells(*names: str, older: bool = False, having: str | None = None, operands: str = "") -> Callable[[_F], _F]:
    def enter(reader: _F) -> _F:
        for name in (f"ttir.{name}" for name in names):
            spelling = Spelling(name, reader, older or having is not None, having, operands.split())
            SPELLINGS.setdefault(name, []).append(spelling)
            READERS[name] = _read
        return reader

    return enter


def as_declared(source: Source, *values: Tensor) -> list[Tensor]:
    """The values in the types of the op's results."""
    require(len(values) == len(source.op.results), f"has {len(values)} results, not {len(source.op.results)}")
    return [value.to(storage_type(result.type)) for value, result in zip(values, source.op.results, strict=True)]


def promote(*dtypes: DType) -> DType:
    """A type that holds the values of each. tt-mlir lets an op mix types."""
    floats = [dtype for dtype in dtypes if dtype.is_float]
    widest = max(floats or dtypes, key=lambda dtype: dtype.bits)
    if floats:
        return F32 if widest.bits == 16 and any(each.bits >= 16 for each in set(dtypes) - {widest}) else widest
    signed = any(each.kind == "signed" for each in dtypes)
    rivals = {each.kind for each in dtypes if each.bits == widest.bits}
    return I64 if signed and "unsigned" in rivals else widest


def for_result(source: Source, x: Tensor) -> Tensor:
    """In a type that is no narrower than the result's, so that the op rounds or wraps only once."""
    return x.to(promote(x.dtype, source.dtype))


def as_float(x: Tensor) -> Tensor:
    """In the float type that arithmetic on it is done in."""
    return x.widen() if x.dtype.is_float else x.to(F32)


def require_indices(**operands: Tensor | None) -> None:
    for name, x in operands.items():
        if x is not None and x.dtype.kind not in ("signed", "unsigned"):
            raise ValueError(f"needs integers in its {name.replace('_', ' ')}, not {x.dtype}")


def shape_of(x: Tensor | None) -> Shape | None:
    return None if x is None else x.shape
