"""The calls of a function whose type has sparse tensors. Each is passed as the nearest format that libraries have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import DYNAMIC_INDEX, StringAttr, TensorType, TupleType
from xdsl.ir import Attribute, Block, SSAValue

from tilewright.dtypes import Shape
from tilewright.errors import CallError, UnknownShapeError
from tilewright.frontends import linalg
from tilewright.frontends.imported import Imported
from tilewright.frontends.linalg.forms import new_op
from tilewright.frontends.mlir.encodings import EncodingAttr, encoding_in
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import storage_type
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.functions import NAME, make_function, tags_of
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.sparse import ROOM, Kernel
from tilewright.ir.types import element_type
from tilewright.runtime.formats import Format, nearest_format
from tilewright.runtime.sparse import FEWEST_ENTRIES
from tilewright.runtime.structure import Structure

_TYPICAL_PER_ROW, _MOST_TYPICAL = 8, 1 << 16


def _format_of(type: Any) -> Format | None:
    return nearest_format(encoding) if (encoding := encoding_in(type)) else None


def _result_formats(types: Sequence[Any]) -> Iterator[Format | None]:
    for type in types:
        if isinstance(type, TupleType):
            yield from _result_formats(type.types.data)
        else:
            yield (found := _format_of(type)) and replace(found, is_canonical=True)


def _assembled(block: Block, type: Any, format: Format, shape: Shape) -> SSAValue:
    """Adds its parts to the block's arguments."""
    positions, *others = format.part_specs(shape, storage_type(type), 0)
    specs = [positions, *(((DYNAMIC_INDEX, *sizes[1:]), dtype) for sizes, dtype in others)]
    parts = [block.insert_arg(TensorType(element_type(dtype), sizes), len(block.args)) for sizes, dtype in specs]
    passed = TensorType(type.element_type, shape, EncodingAttr(format.encoding(len(shape))))
    block.add_op(whole := new_op("sparse_tensor.assemble", parts, [passed]))
    block.add_op(declared := new_op("sparse_tensor.convert", whole.results, [type]))
    return declared.results[0]


def require_shapes(function: func.FuncOp, names: Sequence[str], shapes: Mapping[str, Shape]) -> None:
    """Where a sparse argument's type has a ``?``, ``shapes`` must have one that fits it."""
    pairs = zip(names, function.function_type.inputs, strict=True)
    declared = {name: shape_of(type, partly=True) for name, type in pairs if encoding_in(type)}
    if unknown := [name for name, shape in declared.items() if None in shape and name not in shapes]:
        hint = "call the program first, or write a number for each ? of its type"
        error = diagnostic(
            UnknownShapeError, function.location, f"the sparse argument {unknown[0]} has a dynamic size\n  hint: {hint}"
        )
        error.parameters, error.unknown = names, unknown
        raise error
    for name, shape in shapes.items():
        if len(shape) != len(declared[name]) or any(
            x not in (None, y) for x, y in zip(declared[name], shape, strict=True)
        ):
            wanted = ", ".join("?" if size is None else str(size) for size in declared[name])
            raise CallError(f"{name} must have the shape [{wanted}], not {list(shape)}")


def taking_parts(
    function: func.FuncOp, names: Sequence[str], shapes: Mapping[str, Shape]
) -> tuple[func.FuncOp, dict[str, Structure]]:
    """A function beside it that takes each sparse argument's parts and calls it; and the structure of each argument."""
    linalg.load()
    block, passed, forms, tags = Block(), list[SSAValue](), dict[str, Structure](), list[dict[str, Attribute]]()
    for name, tag, type in zip(names, tags_of(function), function.function_type.inputs, strict=True):
        if (format := _format_of(type)) is None:
            forms[name] = ["tensor"]
            tags.append({**tag, NAME: StringAttr(name)})
            passed.append(block.insert_arg(type, len(block.args)))
            continue
        shape = shapes.get(name) or shape_of(type)
        forms[name] = format.structure(shape)
        tags += [{NAME: StringAttr(f"{name}.{part}")} for part in format.part_names(len(shape))]
        passed.append(_assembled(block, type, format, shape))
    block.add_op(call := func.CallOp(function.sym_name.data, passed, function.function_type.outputs.data))
    caller = make_function(function.sym_name.data, block, call.results, tags=tags)
    caller.location = function.location
    assert function.parent is not None
    function.parent.insert_op_before(caller, function)
    return caller, forms


def typical_entries(forms: Mapping[str, Structure]) -> dict[str, int]:
    """For each part of a sparse argument: a few entries a row, and at most a quarter of those that there could be."""
    found: dict[str, int] = {}
    for name, form in forms.items():
        if form[0] == "sparse":
            format, shape = Format.from_structure(form)
            count = min(_TYPICAL_PER_ROW * shape[0], math.prod(shape) // 4) // math.prod(format.entry_shape(shape))
            found |= {f"{name}.{part}": min(max(count, FEWEST_ENTRIES), _MOST_TYPICAL) for part in form[2]}
    return found


def with_kernels(imported: Imported, results: Sequence[Any]) -> Imported:
    """The last step of the import. ``results`` are the types that the file gives those."""
    from tilewright.frontends.sparse import outline_sparse

    module, signature = imported.module, imported.signature
    if ROOM in assumptions_of(module).ranges and any(isinstance(op, Kernel) for op in module.walk()):  # our own text
        imported = replace(imported, signature=replace(signature, has_room=True))
    return outline_sparse(imported, list(_result_formats(results)))
