"""Builds one function of a file as pure TTIR: calls are inlined, and each write becomes a new value."""

import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ComplexType, SymbolRefAttr, TensorType, TupleType
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.dtypes import BY_NUMPY_NAME, Shape, Spec
from tilewright.errors import InvalidIRError, UnsupportedError
from tilewright.frontends import stablehlo, ttir  # noqa: F401 (they fill the table)
from tilewright.frontends.complex_numbers import Complex
from tilewright.frontends.linalg.lanes import current_lanes
from tilewright.frontends.mlir import structure  # noqa: F401
from tilewright.frontends.mlir.encodings import encoding_in, stored_as
from tilewright.frontends.mlir.limits import DEEPEST_NESTING, MOST_OPS, shape_of
from tilewright.frontends.mlir.table import (
    READERS,
    TAKE_ANY_VALUE,
    Source,
    op_name,
    require_operands,
    storage_type,
)
from tilewright.frontends.stablehlo.sizes import folded
from tilewright.frontends.ttir.experts import LEFT_OUT
from tilewright.ir.definition import INT64, decode
from tilewright.ir.diagnostics import blaming, diagnostic
from tilewright.ir.functions import IN_PLACE, argument_tag, make_function, tags_of
from tilewright.ir.shapes import broadcast_together
from tilewright.ir.tensor import Tensor, building, constant, cursor, full
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import tensor_type
from tilewright.options import Mesh
from tilewright.runtime.arrays import Array
from tilewright.runtime.checks import Check
from tilewright.runtime.weights import ArrayWeight

_TERMINATORS: tuple[str, ...] = ("func.return", "stablehlo.return", "sdy.return", "scf.yield", "scf.condition")
_TERMINATORS += ("linalg.yield", "tensor.yield", "scf.forall.in_parallel", "sparse_tensor.yield", "sparse.yield")
_REGION_COUNTS = {
    **{f"stablehlo.{name}": 1 for name in ("map", "reduce", "reduce_window", "scatter", "sort")},
    **dict.fromkeys(("stablehlo.all_reduce", "stablehlo.reduce_scatter", "sdy.manual_computation"), 1),
    **dict.fromkeys(("stablehlo.if", "stablehlo.select_and_scatter", "stablehlo.while", "scf.while"), 2),
}
_MAY_HAVE_EMPTY_REGIONS = ("sparse_tensor.unary", "sparse_tensor.binary")
_KEPT_ATTRIBUTES = ("ttir.should_hoist",)
_LARGEST_INLINE_BYTES = 1 << 16  # a larger constant becomes a weight, and stays out of the IR and the machine code
_TAKES_SPARSE = re.compile(
    r"(arith|math|sparse_tensor|bufferization)\.|linalg\.(?!softmax|pack|unpack)|func\.call|tensor\.(dim|rank|cast)"
)
_SEVERAL_CHIPS = re.compile(r"\w+\.(all_|collective_|reduce_scatter|send|recv)")


def _require_type(value: Any, type: Any, what: str, any_shape: bool) -> None:
    if isinstance(type, TupleType) != isinstance(value, tuple):
        raise ValueError(f"{what} a value that is not of the type {type}")
    if isinstance(value, tuple):
        for each in zip(value, type.types, strict=True):
            _require_type(*each, what, any_shape)
        return
    wanted = Spec(shape_of(type, partly=True), storage_type(type))
    part = value.real if isinstance(value, Complex) else value
    element = getattr(type, "element_type", type)
    if isinstance(value, Complex) != isinstance(element, ComplexType) or part.dtype is not wanted.dtype:
        raise ValueError(f"{what} elements of {'complex ' * isinstance(value, Complex)}{part.dtype}, not {element}")
    if not isinstance(type, TensorType) and current_lanes().shape is not None:
        return
    sizes = zip(part.shape, wanted.shape, strict=False)
    fits = part.rank == len(wanted.shape) and not any(size is not None and found - size for found, size in sizes)
    if not fits and not (any_shape and not wanted.shape):
        raise ValueError(f"{what} the shape {list(part.shape)}, not {list(wanted.shape)}")


def _require_regions(name: str, regions: Sequence[Region]) -> None:
    if len(regions) != (count := _REGION_COUNTS.get(name, len(regions))):
        raise ValueError(f"needs {count} region{'s' * (count > 1)}, not {len(regions)}")
    if name in _MAY_HAVE_EMPTY_REGIONS:
        return
    for region in regions[:1] if name == "scf.if" and not regions[-1].blocks else regions:
        if len(region.blocks) != 1 or region.block.last_op is None or op_name(region.block.last_op) not in _TERMINATORS:
            raise ValueError("needs a body of one block that ends in a return")


def _unknown(name: str) -> str:
    if name in LEFT_OUT:
        return f"{name} cannot be compiled: {LEFT_OUT[name]}"
    if _SEVERAL_CHIPS.match(name):
        return f"{name} spans several chips, and is not among the collectives that can be compiled"
    return f"{name} is not an op that can be compiled"


@dataclass(frozen=True)
class Function:
    """It returns the file's results, then the two sides of each check, then the new value of each written argument."""

    op: func.FuncOp
    weights: list[ArrayWeight]
    checks: list[Check]
    writes: list[int]


class Importer:
    def __init__(
        self, functions: dict[str, func.FuncOp], max_iterations: int, lift: bool, mesh: Callable[[], Mesh]
    ) -> None:
        """With ``lift``, a large constant becomes a weight."""
        self._functions, self.max_iterations, self._lift = functions, max_iterations, lift
        self._mesh = cache(mesh)
        self._block = Block([func.ReturnOp()])
        self._values: ChainMap[SSAValue, Any] = ChainMap()
        self._written: dict[Tensor, Tensor] = {}
        self._weights: list[ArrayWeight] = []
        self._checks: list[tuple[Check, Tensor, Tensor]] = []
        self._sizes: dict[func.FuncOp, int | None] = {}
        self._on_whole_tensors = self.is_manual = False
        self._depth = 0

    def _inlined_size(self, function: func.FuncOp, depth: int) -> int:
        """Counted before anything is built, since a few nested calls can stand for billions of ops."""
        if self._sizes.get(function, 0) is None or depth > DEEPEST_NESTING:
            problem = f"is part of calls that recurse, or nest beyond the limit of {DEEPEST_NESTING}"
            raise diagnostic(UnsupportedError, function.location, f"@{function.sym_name.data} {problem}")
        if function not in self._sizes:
            self._sizes[function], size = None, 0
            for op in function.walk():
                named = (
                    each.root_reference.data
                    for each in (op.attributes | op.properties).values()
                    if isinstance(each, SymbolRefAttr)
                )
                size += 1 + sum(
                    self._inlined_size(self._functions[name], depth + 1) for name in named if name in self._functions
                )
            self._sizes[function] = size
        return self._sizes[function] or 0

    def _value(self, source: SSAValue) -> Any:
        if source not in self._values:
            raise ValueError("uses a value from outside its function")
        value = self._values[source] = self._latest(self._values[source])
        return value

    def _latest(self, value: Any) -> Any:
        while isinstance(value, Tensor) and value in self._written:
            value = self._written[value]
        return value

    def _build(self, op: Operation) -> list[Any]:
        name, (before, around) = op_name(op), cursor()
        location = op.location if op.location.name != "unknown_loc" else around
        if name not in READERS:
            raise diagnostic(UnsupportedError, location, _unknown(name))
        with blaming(name, location), building(before, location):
            operands = [self._value(operand) for operand in op.operands]
            if name not in TAKE_ANY_VALUE and not all(isinstance(operand, Tensor) for operand in operands):
                raise UnsupportedError("complex values and tuples are not supported here")
            require_operands(READERS[name], operands)
            _require_regions(name, op.regions)
            previous, is_sparse = before.prev_op, any(map(encoding_in, (*op.operand_types, *op.result_types)))
            if is_sparse and not _TAKES_SPARSE.match(name) and (op.regions or any(map(encoding_in, op.operand_types))):
                raise UnsupportedError(
                    "it does not take sparse tensors\n  hint: sparse_tensor.convert gives a dense one, if one is meant"
                )
            built = folded(source := Source(op, self), operands) or READERS[name](source, *operands)
            results = built if isinstance(built, list) else [] if built is None else [built]
            if len(results) != len(op.results):
                raise ValueError(f"has {len(results)} results, not {len(op.results)}")
            for value, result in zip(results, op.results, strict=True):
                _require_type(value, result.type, "gives", self._on_whole_tensors)
            if is_sparse and name != "func.call":
                pairs = zip(results, op.result_types, strict=True)
                results = [stored_as(x, type) if isinstance(type, TensorType) else x for x, type in pairs]
        if kept := {key: op.attributes[key] for key in _KEPT_ATTRIBUTES if key in op.attributes}:
            made = before
            while (made := made.prev_op or before) not in (previous, before):
                made.attributes.update(kept)
        return results

    def region(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        _require_regions("func.func", [region])
        if len(arguments) != len(region.block.args):
            raise ValueError(f"passes {len(arguments)} values to a body that takes {len(region.block.args)}")
        for value, argument in zip(arguments, region.block.args, strict=True):
            _require_type(value, argument.type, "passes", self._on_whole_tensors)
        *ops, end = region.block.ops
        return self.values(ops, dict(zip(region.block.args, arguments, strict=True)), end.operands)

    def values(self, ops: Sequence[Operation], given: Mapping[Any, Any], wanted: Sequence[SSAValue]) -> list[Any]:
        if self._depth > DEEPEST_NESTING:
            raise UnsupportedError(f"regions and calls nest beyond the limit of {DEEPEST_NESTING}")
        self._values, self._depth = self._values.new_child(dict(given)), self._depth + 1
        for op in ops:
            self._values.update(zip(op.results, self._build(op), strict=True))
        results = [self._value(operand) for operand in wanted]
        self._values, self._depth = self._values.parents, self._depth - 1
        return results

    def elementwise(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        if any(op.regions or any(shape_of(result.type, partly=True) for result in op.results) for op in region.walk()):
            raise UnsupportedError("its body must work on scalars alone, with no control flow")
        before, self._on_whole_tensors = self._on_whole_tensors, True
        results = self.region(region, arguments)
        self._on_whole_tensors = before
        shape = broadcast_together(*(argument.shape for argument in arguments))
        return [result.expand(*shape) for result in results]

    def body(self, name: str) -> Region:
        if name not in self._functions or not self._functions[name].body.blocks:
            raise ValueError(f"calls @{name}, which the file does not define")
        _require_regions("func.func", [self._functions[name].body])
        return self._functions[name].body

    def call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        return self.region(self.body(name), arguments)

    def constant(self, values: Array, shape: Shape) -> Tensor:
        dtype = BY_NUMPY_NAME[values.dtype.name]
        if values.size < 2:
            return full(shape, values.item() if values.size else 0, dtype)
        if values.nbytes <= _LARGEST_INLINE_BYTES or not self._lift:
            return constant(values)
        self._weights.append(ArrayWeight(f"constant_{len(self._weights)}", Spec(shape, dtype), values))
        return Tensor(self._block.insert_arg(tensor_type(shape, dtype), len(self._block.args)))

    def _require_top_level(self, what: str) -> None:
        if cursor()[0].parent is not self._block:
            raise UnsupportedError(f"{what} within control flow is not supported")

    def write(self, old: Tensor, new: Tensor) -> None:
        self._require_top_level("a write")
        if old != new:
            self._written[old] = new

    def mesh(self) -> Mesh:
        self._require_top_level("an op that spans chips")
        return self._mesh()

    def check(self, check: Check, actual: Tensor, expected: Tensor) -> None:
        self._require_top_level("a check")
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ValueError("compares values of different types")
        self._checks.append((check, actual, expected))

    def run(
        self, function: func.FuncOp, tags: list[tuple[str, ArgumentType]], name: str, shapes: Sequence[Shape] | None
    ) -> Function:
        label, end = f"@{function.sym_name.data}", self._block.last_op
        assert end is not None
        with blaming(label, function.location), building(end, function.location):
            if self._inlined_size(function, 0) > MOST_OPS:
                raise UnsupportedError(f"with its calls inlined, it is beyond the limit of {MOST_OPS:,} ops")
            types = [*function.function_type.inputs, *function.function_type.outputs]
            if any(isinstance(getattr(type, "element_type", None), ComplexType) for type in types):
                raise UnsupportedError(
                    "complex arguments and results are not supported; pass their real and imaginary parts"
                )
            takes = function.function_type.inputs.data
            specs = zip(shapes or map(shape_of, takes), map(storage_type, takes), strict=True)
            arguments = [Tensor(self._block.insert_arg(tensor_type(*spec), n)) for n, spec in enumerate(specs)]
            results = self.region(function.body, arguments)
            if len(results) != len(function.function_type.outputs):
                raise InvalidIRError(
                    f"it returns {len(results)} values, but its type has {len(function.function_type.outputs)}"
                )
            for value, type in zip(results, function.function_type.outputs, strict=True):
                _require_type(value, type, "returns", any_shape=False)
            tagged = updated_arguments(function)
            new_values = {position: results[number] for number, position in tagged.items()}
            results = [value for number, value in enumerate(results) if number not in tagged]
            results = _leaves(results) + [side for _, *sides in self._checks for side in sides]
        described = [
            argument_tag(*tag) for tag in (*tags, *((each.name, ArgumentType.CONSTANT) for each in self._weights))
        ]
        for position, argument in enumerate(arguments):
            if argument in self._written:
                new_values.setdefault(position, self._latest(argument))
        writes = sorted(new_values)
        for position in writes:  # what is written is state, whatever its tag says
            tag = argument_tag(tags[position][0], ArgumentType.INPUT)
            described[position] = tag | {IN_PLACE: INT64.encode(len(results))}
            results.append(new_values[position])
        end.detach()
        made = make_function(name, self._block, [result.value for result in results], public=True, tags=described)
        return Function(made, self._weights, [check for check, _, _ in self._checks], writes)


def updated_arguments(function: func.FuncOp) -> dict[int, int]:
    """For each result that is an argument's new value, that argument. We print a write so once it is decomposed."""
    type, found = function.function_type, dict[int, int]()
    for position, tag in enumerate(tags_of(function)):
        if IN_PLACE in tag:
            number = decode(tag[IN_PLACE])
            known = isinstance(number, int) and number in range(len(type.outputs)) and number not in found
            if not known or type.outputs.data[number] != type.inputs.data[position]:
                raise ValueError(f"needs {IN_PLACE} to name a result of its argument's type")
            found[number] = position
    return found


def _leaves(values: Sequence[Any]) -> list[Tensor]:
    if any(isinstance(value, Complex) for value in values):
        raise UnsupportedError("complex results are not supported")
    return [leaf for value in values for leaf in (_leaves(value) if isinstance(value, tuple) else [value])]
