"""``tilewright opt``, with the habits of ``mlir-opt``."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli.backend_pipeline import BACKEND_PIPELINE, backend_options
from tilewright.cli.compile import write_text
from tilewright.cli.expectations import mismatches
from tilewright.cli.terminal import Stopwatch, error_text
from tilewright.errors import Error
from tilewright.ir.chips import Mesh
from tilewright.options import PASSES, Options, mesh_from

if TYPE_CHECKING:
    from tilewright.frontends.mlir.parser import Part

_HELP = "Passes run in the order of their flags:\n\n\b\n" + "\n".join(
    f"  --{name:<18} {what}" for name, what in (PASSES | {BACKEND_PIPELINE: "compile for a card"}).items()
)


def _pipeline(text: str) -> list[str]:
    """The passes of ``builtin.module(a, func.func(b))``, or of ``a,b``."""
    if text.count("(") != text.count(")"):
        raise typer.BadParameter("its brackets do not match", param_hint="--pass-pipeline")
    found = re.findall(r"([^\s,(){}]+)(?:\{([^{}]*)\})?", text)
    return [
        f"{name}={options}" if options else name
        for name, options in found
        if name not in ("", "builtin.module", "func.func", "any")
    ]


def _passes_and_file(arguments: list[str], pipeline: str | None) -> tuple[list[str], str]:
    flags = [each for each in arguments if each.startswith("-") and each != "-"]
    files = [each for each in arguments if each not in flags]
    passes = [flag.lstrip("-") for flag in flags] + _pipeline(pipeline or "")
    if unknown := [name for name in passes if name not in PASSES and name.partition("=")[0] != BACKEND_PIPELINE]:
        raise typer.BadParameter(f"there is no pass or option {unknown[0]}; the passes are: {', '.join(PASSES)}")
    if len(files) > 1 or (flags and pipeline):
        raise typer.BadParameter("give one file, and either a flag for each pass or --pass-pipeline")
    return passes, files[0] if files else "-"


def _read(file: str) -> tuple[str, str]:
    from tilewright.frontends.mlir.program import decode_text, read_text

    if file != "-":
        return read_text(Path(file))
    if sys.stdin.isatty():
        print("reading standard input; end it with Ctrl-D", file=sys.stderr)
    return decode_text(sys.stdin.buffer.read(), "<stdin>"), "<stdin>"


@dataclass
class _Runner:
    passes: list[str]
    for_card: dict[str, Options]
    print_after_all: bool
    generic: bool
    mesh: Mesh | None
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __call__(self, parts: list["Part"]) -> tuple[str, list[Error]]:
        """The text of one module after the passes, or else its errors."""
        from tilewright.frontends.mlir.meshes import MeshChoice
        from tilewright.frontends.mlir.stages import read_parts
        from tilewright.ir.mesh import mesh_of
        from tilewright.targets.cpu.pipeline import lower_for_card, printed, run_pass

        stopwatch = Stopwatch()
        module, errors = read_parts(parts, MeshChoice(self.mesh))
        self.seconds["parse"] += stopwatch.seconds
        if module is None:
            return "", errors
        for name in self.passes:
            stopwatch = Stopwatch()
            try:
                if options := self.for_card.get(name):
                    lower_for_card(module, replace(options, mesh=self.mesh or mesh_of(module)))
                else:
                    run_pass(name, module)
            except Error as error:
                return "", [error]
            self.seconds[name] += stopwatch.seconds
            if self.print_after_all:
                text = printed(module.clone(), generic=self.generic)
                print(f"// -----// IR Dump After {name} //----- //\n{text}", file=sys.stderr)
        return printed(module, generic=self.generic), []

    def timing(self) -> str:
        rows = self.seconds | {"Total": sum(self.seconds.values())}
        lines = [f"  {each:9.4f} s ({each / rows['Total']:6.1%})  {what}" for what, each in rows.items()]
        return "\n".join(["Execution time report", *lines])


def opt(
    context: typer.Context,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write here instead of to stdout.")] = None,
    pass_pipeline: Annotated[
        str | None, typer.Option(help="The passes, as in builtin.module(simplify,recognise).")
    ] = None,
    split_input_file: Annotated[
        bool, typer.Option("--split-input-file", help="Treat each part between // ----- apart.")
    ] = False,
    verify_diagnostics: Annotated[
        bool, typer.Option("--verify-diagnostics", help="Check errors against expected-error comments.")
    ] = False,
    print_after_all: Annotated[
        bool, typer.Option("--mlir-print-ir-after-all", help="Print the IR to stderr after each pass.")
    ] = False,
    timing: Annotated[bool, typer.Option("--mlir-timing", help="Print each pass's time to stderr.")] = False,
    generic: Annotated[
        bool, typer.Option("--mlir-print-op-generic", help="Print the generic form, with locations.")
    ] = False,
    mesh: Annotated[str | None, typer.Option(metavar="ROWSxCOLUMNS", help="The mesh of chips.")] = None,
) -> None:
    passes, file = _passes_and_file(context.args, pass_pipeline)
    for_card = {
        each: backend_options(each.partition("=")[2]) for each in passes if each.partition("=")[0] == BACKEND_PIPELINE
    }
    meshes = {mesh_from(each) for each in (mesh, *(options.mesh for options in for_card.values())) if each is not None}
    if len(meshes) > 1:
        raise typer.BadParameter("it differs from the pipeline's mesh-shape", param_hint="--mesh")
    from tilewright.frontends.mlir.program import parts_of

    runner, parts = (
        _Runner(passes, for_card, print_after_all, generic, next(iter(meshes), None)),
        parts_of(*_read(file)),
    )
    outputs, problems = [], list[str]()
    for group in [[part] for part in parts] if split_input_file else [parts]:
        text, errors = runner(group)
        outputs.append(text)
        problems += mismatches(group, errors) if verify_diagnostics else map(error_text, errors)
    if timing:
        print(runner.timing(), file=sys.stderr)
    if output is None or str(output) == "-":
        sys.stdout.write("// -----\n".join(outputs))
    elif not problems:
        write_text(output, "// -----\n".join(outputs))
    if problems:
        print("\n".join(problems), file=sys.stderr)
        raise typer.Exit(1)


opt.__doc__ = f"Read MLIR from FILE or standard input, run passes on it, and print it.\n\n{_HELP}"
