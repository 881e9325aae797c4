"""Reads and prints whole modules for ``tilewright opt``: a user's graph, or one of the compiler's own stages."""

import re

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.mlir.meshes import MeshChoice
from tilewright.frontends.mlir.parser import Part, parse_source, without_comments
from tilewright.frontends.mlir.program import as_program, definitions
from tilewright.frontends.mlir.stages import parse_stage
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import is_entry
from tilewright.ir.passes import Compilation, Level, Pass
from tilewright.ir.spelling import printed
from tilewright.ir.text import to_text
from tilewright.loops.read_linalg import read_nests
from tilewright.options import Options
from tilewright.targets import target_for

#: On a module whose text must be read as it stands.
_VERBATIM = "tilewright.verbatim"
_GRAPH_OP = re.compile(r'\b(ttir|stablehlo|chlo|check)\.\w+("\(| %| dense)')
_LOOP_OP = re.compile(r'(?:^|=)[ \t]*+"?(linalg|arith|math|tensor)\.\w+', re.MULTILINE)
_OWN_STAGE = re.compile(
    rf'{_VERBATIM}|"(ttnn|ttkernel)\.\w+"\(|\bequivalence\.graph\b|tilewright\.(shared_dims|subroutine)'
)
_BUFFERS = re.compile(r"\b(memref|vector)<")


def module_text(module: ModuleOp, level: Level | None, *, generic: bool) -> str:
    """The module is used up."""
    is_verbatim = level.is_verbatim if level else _VERBATIM in module.attributes
    module.attributes.pop(_VERBATIM, None)
    module.attributes |= {_VERBATIM: UnitAttr()} if is_verbatim else {}
    return (to_text if is_verbatim else printed)(module, generic=generic)


def import_parts(parts: list[Part], options: Options) -> tuple[ModuleOp | None, list[Error]]:
    """The public functions as today's TTIR, with their calls inlined; or else each one's first error."""
    try:
        found = definitions([parse_source(part) for part in parts])
    except Error as error:
        return None, [error]
    built, errors, mesh = list[Operation](), dict[str, Error](), MeshChoice.of(options)
    for source, scope in (each for each in found if is_entry(each[0])):
        try:
            module = as_program(
                source, scope, options.max_iterations, source.sym_name.data, lift=False, mesh=mesh
            ).module
            built += [module.body.block.detach_op(op) for op in list(module.ops)]
        except Error as error:
            errors[str(error)] = error
    if not built and not errors:
        return None, [UnsupportedError(f"{parts[0].file} has no public function")]
    return None if errors else ModuleOp(built), list(errors.values())


def read_module(parts: list[Part], options: Options, first: Pass | None) -> tuple[ModuleOp | None, list[Error]]:
    """Linalg that is in the form of nests stays as it is. Any other is imported, and lowered for the first pass."""
    text = without_comments(parts[0].text) if len(parts) == 1 else ""
    is_graph, takes_graphs = _GRAPH_OP.search(text), first and "ttir" in first.takes.dialects.split()
    is_own = _OWN_STAGE.search(text) or (not is_graph and _BUFFERS.search(text))
    is_linalg = not is_graph and _LOOP_OP.search(text)
    if is_own or (is_linalg and not takes_graphs):
        try:
            module = parse_stage(parts[0])
            with blaming("the module", module.location):
                read_nests(module, has_kernels=bool(is_own))
            return module, []
        except Error as error:
            if is_own:
                return None, [error]
    imported, errors = import_parts(parts, options)
    if imported and is_linalg and first and not takes_graphs:
        try:
            if any(op.name.startswith("param.") for op in imported.ops):
                raise UnsupportedError(
                    f"{parts[0].file} has dynamic shapes, and the pass {first.name} needs fixed ones"
                )
            Compilation(imported, target_for(options.target).pipeline(options)).skip_to("optimized").run_to("linalg")
        except Error as error:
            return None, [error]
    return imported, errors
