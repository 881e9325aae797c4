"""Makes a `Program` of TTIR whose shapes are fixed. The compiler is imported only when the code cache cannot serve."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tilewright.api.presharded_program import PreshardedProgram, has_presharded
from tilewright.api.program import Example, Program
from tilewright.dtypes import I64, Spec
from tilewright.errors import InvalidIRError, OptionError
from tilewright.options import Options, in_part, is_part
from tilewright.runtime import saved, structure
from tilewright.runtime.limits import threads_for
from tilewright.runtime.memory import Workspace
from tilewright.runtime.weights import Freezer
from tilewright.targets.cpu.artifact import Build, CpuExecutable
from tilewright.targets.cpu.machine import machine_for
from tilewright.targets.tuning_file import cpu_key, winners

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.frontends.imported import Imported


def source_of(imported: "Imported", *, freeze: bool | None = False) -> saved.Saved:
    from tilewright.ir.text import to_text

    signature, weights = imported.signature, imported.weights
    if freeze:
        weights = Freezer()(weights, signature.written_weights)
    return saved.Saved(to_text(imported.module, generic=True), signature, {}, weights)


def _require_agreement(source: saved.Saved, arguments: list[Spec], results: list[Spec]) -> None:
    """Native code trusts the sizes of its buffers, so they must be the ones that it was compiled for."""
    signature = source.signature
    specs = [*(each._spec for each in signature.inputs), *(weight.spec for weight in source.weights)]
    written = [specs[position] if position in range(len(specs)) else None for position in signature.writes]
    returned = structure.count(signature.results) + 2 * len(signature.checks)
    takes_all = sum(map(structure.count, signature.parameters.values())) == len(signature.inputs)
    fits = takes_all and len(results) >= returned and results[returned:] == written
    if not fits or arguments != specs + [Spec((), I64)] * signature.seeded:
        raise InvalidIRError("its signature and weights do not fit its TTIR")


def _for_card(source: saved.Saved, options: Options, module: "ModuleOp", *, from_torch: bool) -> Program:
    from tilewright.ir.functions import entries, returned
    from tilewright.ir.mesh import mesh_of
    from tilewright.ir.types import spec_of
    from tilewright.targets.tenstorrent.artifact import CardExecutable, Lowered

    main = entries(module)[0]
    if (spanned := mesh_of(main)) and spanned != options.mesh_shape:
        if options.mesh is not None:
            raise OptionError(f"the program's collectives are for a mesh of {spanned[0]}×{spanned[1]}, and no other")
        options = replace(options, mesh=spanned)
    _require_agreement(source, list(map(spec_of, main.args)), list(map(spec_of, returned(main))))
    return Program(source, options, CardExecutable(Lowered(source, module, options)), from_torch=from_torch)


def _build(source: saved.Saved, options: Options, threads: int, layered: bool) -> Build:
    machine, given = machine_for(options.cpu), None
    if options.schedule is not None:
        from tilewright.frontends.mlir.schedules import schedule_text

        given = schedule_text(options.schedule)
    tuned = {} if options.tune is False else winners(cpu_key(machine, threads))
    return Build(source.ttir, machine, given, tuned, options.weight_dtype, layered)


def _taking_shards(program: Program) -> Program:
    def assemble(source: saved.Saved, module: "ModuleOp") -> Program:
        with in_part():  # the user's schedules are for the first program
            return assembled(source, options, lambda: module, from_torch=False)

    options = replace(program._options, tune=None) if program._options.tune else program._options
    return PreshardedProgram(program, assemble) if has_presharded(program._source) else program


def assembled(
    source: saved.Saved,
    options: Options,
    module: Callable[[], "ModuleOp"],
    *,
    from_torch: bool,
    example: Example | None = None,
    workspace: Workspace | None = None,
    layered: bool = False,
) -> Program:
    if options.chip is not None:
        return _taking_shards(_for_card(source, options, module(), from_torch=from_torch))
    build = _build(source, options, threads := threads_for(options.threads), layered)
    image = build.image(module)
    if not is_part():
        build.require_kernels(image)
    _require_agreement(source, image.arguments, image.results)
    executable = CpuExecutable(build, image, threads, workspace)
    program = Program(source, options, executable, from_torch=from_torch)
    if not source.signature.fixed:
        executable.prepare(program._weights)
    if options.tune:
        program._tune(options.tune, example)
    return _taking_shards(program)
