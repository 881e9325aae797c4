"""Makes a `Program` of TTIR whose shapes are fixed. The compiler is imported only when the code cache cannot serve."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tilewright.api.presharded_program import PreshardedProgram, has_presharded
from tilewright.api.program import Example, Program
from tilewright.dtypes import I64, Spec
from tilewright.errors import InvalidIRError
from tilewright.options import Options, specializing, tuning_budget
from tilewright.runtime import saved, structure
from tilewright.runtime.weights import Freezer
from tilewright.targets import Artifact, Device, target_for
from tilewright.targets.interface import Unit

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.frontends.imported import Imported


def source_of(imported: "Imported", *, freeze: bool = False) -> saved.Saved:
    from tilewright.ir.text import to_text

    signature, weights = imported.signature, imported.weights
    if freeze:
        weights = Freezer()(weights, signature.written_weights)
    return saved.Saved(to_text(imported.module, generic=True), signature, {}, weights)


def _require_agreement(source: saved.Saved, artifact: Artifact) -> None:
    """Native code trusts the sizes of its buffers, so they must be the ones that it was compiled for."""
    signature, arguments, results = source.signature, list(artifact.arguments), list(artifact.results)
    specs = [*(each._spec for each in signature.inputs), *(weight.spec for weight in source.weights)]
    written = [specs[position] if position in range(len(specs)) else None for position in signature.writes]
    returned = structure.count(signature.results) + 2 * len(signature.checks)
    takes_all = sum(map(structure.count, signature.parameters.values())) == len(signature.inputs)
    fits = takes_all and len(results) >= returned and results[returned:] == written
    if not fits or arguments != specs + [Spec((), I64)] * signature.seeded:
        raise InvalidIRError("its signature and weights do not fit its TTIR")


def build_program(
    source: saved.Saved,
    options: Options,
    module: Callable[[], "ModuleOp"],
    *,
    from_torch: bool,
    example: Example | None = None,
    device: Device | None = None,
) -> Program:
    """``module`` gives the source's TTIR, and ``example`` is a call to tune it on."""
    target = target_for(options.target)
    weights = dict(enumerate(source.weights, len(source.signature.inputs)))
    artifact = target.build(Unit(source.ttir, source.signature, module, weights), options)
    _require_agreement(source, artifact)
    device = device or target.device(options)
    program = Program(source, device.load(artifact), device, from_torch=from_torch)
    if not source.signature.fixed:
        program._executable.bind_weights(program._weights)
    if budget := tuning_budget(options):
        program._tune(budget, example)

    def build_another(source: saved.Saved, module: "ModuleOp") -> Program:
        with specializing(artifact.options, is_first=False) as later:
            return build_program(source, later, lambda: module, from_torch=False)

    return PreshardedProgram(program, build_another) if has_presharded(source) else program
