"""From a path or a text to the TTIR and the signature of one of its functions."""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, TupleType
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from tilewright.dtypes import Shape
from tilewright.errors import FileError, InvalidIRError, OptionError, UnsupportedError
from tilewright.frontends.imported import Imported
from tilewright.frontends.mlir.dynamic import import_dynamic, is_dynamic
from tilewright.frontends.mlir.encodings import encoding_in
from tilewright.frontends.mlir.importer import Function, Importer, updated_arguments
from tilewright.frontends.mlir.meshes import NO_CHOICE, MeshChoice, mesh_for, presharded_in
from tilewright.frontends.mlir.parser import Part, parse_source, without_comments
from tilewright.frontends.mlir.sparse_calls import require_shapes, taking_parts, typical_entries, with_kernels
from tilewright.frontends.mlir.table import op_name, setting
from tilewright.graph.mesh.presharded import PRESHARDED
from tilewright.ir.diagnostics import blaming, diagnostic, remember_source
from tilewright.ir.functions import ARGUMENT_TYPE, MAIN, NAME, is_entry, tags_of, weights
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import spec_of
from tilewright.runtime.signature import Input, Signature
from tilewright.runtime.structure import Structure

_BYTECODE = b"ML\xefR"
_CONTAINERS = ("builtin.module", "ttcore.device_module")
SPLIT_MARKER = re.compile(r"^[ \t]*// *-----+[ \t]*$", re.MULTILINE)
#: A function, and those that it can call.
Definition: TypeAlias = tuple[func.FuncOp, dict[str, func.FuncOp]]


def decode_text(data: bytes | str, name: str) -> str:
    """The text as the parser takes it: with no byte-order mark, and with one kind of line end."""
    if isinstance(data, bytes):
        if data.startswith(_BYTECODE):
            raise FileError(
                f"{name} is MLIR bytecode; turn it into text with the tool that wrote it, "
                "such as mlir-opt or stablehlo-translate --deserialize"
            )
        if b"tilewright.manifest" in data[:4096] or b"__metadata__" in data[:32]:
            raise FileError(f"{name} is not MLIR text; a saved program is opened with tilewright.load")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        data = data.decode("utf-16" if wide else "utf-8", errors="replace")  # a comment may be in any encoding
    return data.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(source: str | os.PathLike[str]) -> tuple[str, str]:
    """The text, and the name that diagnostics give it. A string is text if it could not be a path."""
    if isinstance(source, str) and (not source or re.search(r"[\n\0]|func\.func|\bmodule\b.*\{", source)):
        return decode_text(source, "<text>"), "<text>"
    try:
        return decode_text(Path(source).read_bytes(), os.fspath(source)), os.fspath(source)
    except OSError as error:
        raise FileError(f"cannot read {source}: {error.strerror}") from error


def parts_of(text: str, name: str) -> list[Part]:
    """The modules between ``// -----`` lines, which diagnostics can quote from now on."""
    remember_source(name, text)
    parts, line = [], 1
    for piece in SPLIT_MARKER.split(text):
        if without_comments(piece).strip():
            parts.append(Part(piece, name, line))
        line += piece.count("\n")
    if not parts:
        raise InvalidIRError(f"{name} is empty; it should hold a module with a func.func")
    return parts


def parse(text: str, name: str) -> list[ModuleOp]:
    return [parse_source(part) for part in parts_of(text, name)]


def _verify(function: func.FuncOp) -> None:
    try:
        function.get_irdl_definition().verify(function)
    except VerifyException as error:
        raise diagnostic(InvalidIRError, function.location, f"func.func: {str(error).splitlines()[0][:200]}") from None
    if function.body.blocks and function.body.blocks[0].arg_types != function.function_type.inputs.data:
        raise diagnostic(InvalidIRError, function.location, "func.func has arguments that differ from its type")
    if len(function.body.blocks) > 1:
        raise diagnostic(UnsupportedError, function.location, "func.func has several blocks; use while or case instead")
    if function.arg_attrs and len(function.arg_attrs) != len(function.function_type.inputs):
        raise diagnostic(InvalidIRError, function.location, "func.func needs arg_attrs for each argument")


def _scopes(op: Operation) -> Iterator[dict[str, func.FuncOp]]:
    """The functions of each module, by name. Modules may nest, and a device module wraps one."""
    inner = [each for region in op.regions for block in region.blocks for each in block.ops]
    named: dict[str, func.FuncOp] = {}
    for function in (each for each in inner if isinstance(each, func.FuncOp)):
        _verify(function)
        if named.setdefault(function.sym_name.data, function) is not function:
            raise diagnostic(InvalidIRError, function.location, f"@{function.sym_name.data} is defined twice")
    yield named
    for each in inner:
        if op_name(each) in _CONTAINERS:
            yield from _scopes(each)
        elif each.results:
            raise diagnostic(InvalidIRError, each.location, f"{op_name(each)} must be inside a function")


def definitions(modules: list[ModuleOp]) -> list[Definition]:
    """Each function that has a body."""
    return [
        (each, scope) for module in modules for scope in _scopes(module) for each in scope.values() if each.body.blocks
    ]


def _tags(function: func.FuncOp) -> list[tuple[str, ArgumentType]]:
    tags: dict[str, ArgumentType] = {}
    given = tags_of(function)
    for position, argument in enumerate(function.args):
        values = {key.replace("tt.", "ttcore.", 1): setting(value) for key, value in given[position].items()}
        name = (isinstance(values.get(NAME), str) and values[NAME]) or argument.name_hint or f"arg{position}"
        while name in tags:
            name = f"{name}_{position}"
        tags[str(name)] = next(
            (each for each in ArgumentType if each.value == values.get(ARGUMENT_TYPE)), ArgumentType.INPUT
        )
    return list(tags.items())


def import_function(
    function: func.FuncOp,
    scope: dict[str, func.FuncOp],
    max_iterations: int,
    name: str = MAIN,
    *,
    lift: bool = True,
    shapes: Sequence[Shape] | None = None,
    mesh: MeshChoice = NO_CHOICE,
) -> Function:
    with blaming(f"@{function.sym_name.data}", function.location):
        tags = _tags(function)
    made = Importer(scope, max_iterations, lift, partial(mesh_for, function, mesh)).run(function, tags, name, shapes)
    with blaming(f"@{function.sym_name.data}", function.location):
        if layout := presharded_in(function, mesh):
            made.op.attributes[PRESHARDED] = layout.encode()
    return made


def _choose(modules: list[ModuleOp], entry: str | None, name: str) -> Definition:
    found = definitions(modules)
    public = [each for each in found if is_entry(each[0])]
    for wanted in [entry] if entry is not None else [MAIN, "forward"]:
        for each in found:
            if each[0].sym_name.data == wanted:
                return each
    if entry is None and len(public) == 1:
        return public[0]
    if not found:
        raise InvalidIRError(f"{name} defines no function; it should hold a func.func with a body")
    problem = f"has no function {entry}" if entry is not None else "has no main function, so name one as the entry"
    raise OptionError(f"{name} {problem}; it has: {', '.join(each.sym_name.data for each, _ in found)}")


def _has_checks(function: func.FuncOp) -> bool:
    names = (setting(op.get_attr_or_prop("call_target_name")) or op_name(op) for op in function.walk())
    return any(str(name).startswith("check.") for name in names)


def _structure(types: list[Any]) -> Structure:
    children = [_structure(list(type.types)) if isinstance(type, TupleType) else ["tensor"] for type in types]
    return ["tuple", "", list(range(len(types))), children]


def as_program(
    source: func.FuncOp,
    scope: dict[str, func.FuncOp],
    max_iterations: int,
    name: str = MAIN,
    *,
    lift: bool = True,
    mesh: MeshChoice = NO_CHOICE,
    sparse_shapes: Mapping[str, Shape] = {},
) -> Imported:
    """The file holds no values for the arguments that it tags as weights, so the caller passes those too."""
    label, forms = f"@{source.sym_name.data}", dict[str, Structure]()

    def names() -> list[str]:
        with blaming(label, source.location):
            return [name for name, _ in _tags(source)]

    def read(shapes: Sequence[Shape] | None) -> Imported:
        function = import_function(source, scope, max_iterations, name, lift=lift, shapes=shapes, mesh=mesh)
        return _with_signature(source, function, forms)

    if any(map(encoding_in, source.function_type.inputs)):
        with blaming(label, source.location):
            require_shapes(source, names(), sparse_shapes)
            source, forms = taking_parts(source, names(), sparse_shapes)
    imported = import_dynamic(source, names(), read, typical_entries(forms)) if is_dynamic(source) else read(None)
    if not any(op.name.startswith("sparse.") for op in imported.module.walk()):
        return imported
    with blaming(label, source.location):
        return with_kernels(imported, _result_types(source))


def _result_types(source: func.FuncOp) -> list[Any]:
    updated = updated_arguments(source)
    return [type for number, type in enumerate(source.function_type.outputs) if number not in updated]


def _with_signature(source: func.FuncOp, function: Function, forms: dict[str, Structure]) -> Imported:
    """``forms`` has the structures of the arguments, unless each is one tensor."""
    arguments, fixed = function.op.args[: len(source.args)], set(weights(function.op))
    names = [setting(tag[NAME]) for tag in tags_of(function.op)]
    inputs = tuple(
        Input(name, spec_of(each).shape, spec_of(each).dtype.numpy)
        for name, each in zip(names, arguments, strict=False)
    )
    results, forms = _structure(_result_types(source)), forms or {each.name: ["tensor"] for each in inputs}
    signature = Signature(
        parameters=forms,
        positional=len(forms),
        inputs=inputs,
        results=results[3][0] if len(results[3]) == 1 else results,
        writes=tuple(function.writes),
        fixed=tuple(each.index for each in arguments if each in fixed),
        checks=tuple(function.checks),
    )
    return Imported(ModuleOp([function.op]), signature, tuple(function.weights))


def mlir_importer(
    source: str | os.PathLike[str], entry: str | None, max_iterations: int, mesh: MeshChoice = NO_CHOICE
) -> Callable[[Mapping[str, Shape]], Imported]:
    """It reads the text now, and imports it for the shapes of any sparse arguments that have a ``?``."""
    text, name = read_text(source)
    return lambda shapes: as_program(
        *_choose(parse(text, name), entry, name), max_iterations, mesh=mesh, sparse_shapes=shapes
    )


def tests_in(path: Path) -> list[Definition]:
    """The functions of a file of tests: it has checks, several public functions that take nothing, and no one main."""
    text, name = read_text(path)
    found = definitions(parse(text, name)) if "check.expect_" in text else []
    tests = [each for each in found if is_entry(each[0]) and not each[0].args]
    has_main = sum(function.sym_name.data == MAIN for function, _ in found) == 1
    return tests if len(tests) > 1 and not has_main and any(_has_checks(function) for function, _ in found) else []
