"""``tilewright opt``, with the habits of ``mlir-opt``."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from tilewright.cli import flags
from tilewright.cli.compile import write_text
from tilewright.cli.expectations import mismatches
from tilewright.cli.terminal import Stopwatch, error_text
from tilewright.errors import Error, OptionError
from tilewright.options import Options

if TYPE_CHECKING:
    from tilewright.frontends.mlir.parser import Part
    from tilewright.ir.passes import Compilation, Pass


class WithPasses(TyperCommand):
    """Its help lists the passes. They are slow to import, so that is done only when it is shown."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from tilewright.cli.passes import every_pass

        with formatter.section("Passes, which run in the order of their flags"):
            formatter.write_dl([(f"--{name}", each.summary()) for name, each in every_pass().items()])


def _passes_and_file(
    arguments: list[str], pipeline: str | None, keywords: dict[str, Any]
) -> tuple[list["Pass"], Options, str]:
    from tilewright.cli.passes import in_pipeline, pass_for
    from tilewright.targets import options_from

    named = [each for each in arguments if each.startswith("-") and each != "-"]
    if len(files := [each for each in arguments if each not in named]) > 1 or (named and pipeline):
        raise typer.BadParameter("give one file, and either a flag for each pass or --pass-pipeline")
    try:
        found = [
            pass_for(each, keywords) for each in (*(flag.lstrip("-") for flag in named), *in_pipeline(pipeline or ""))
        ]
        reading = next((options for _, options in found if options.mesh), options_from(keywords))
    except (OptionError, ValueError) as error:  # a quotation may be left open
        raise typer.BadParameter(str(error)) from None
    return [each for each, _ in found], reading, files[0] if files else "-"


def _read(file: str) -> tuple[str, str]:
    from tilewright.frontends.mlir.program import decode_text, read_text

    if file != "-":
        return read_text(Path(file))
    if sys.stdin.isatty():
        print("reading standard input; end it with Ctrl-D", file=sys.stderr)
    return decode_text(sys.stdin.buffer.read(), "<stdin>"), "<stdin>"


@dataclass
class _Runner:
    passes: Sequence["Pass"]
    options: Options
    print_after_all: bool
    generic: bool
    seconds: Counter[str] = field(default_factory=Counter)

    def _text(self, compilation: "Compilation") -> str:
        from tilewright.cli.modules import module_text

        return module_text(compilation.module.clone(), compilation.level, generic=self.generic)

    def _observe(self, last: "Pass", compilation: "Compilation") -> None:
        if self.print_after_all:
            print(f"// -----// IR Dump After {last.name} //----- //\n{self._text(compilation)}", file=sys.stderr)

    def __call__(self, parts: list["Part"]) -> tuple[str, list[Error]]:
        """The text of one module after the passes, or else its errors."""
        from tilewright.cli.modules import read_module
        from tilewright.ir.diagnostics import blaming
        from tilewright.ir.passes import Compilation

        stopwatch = Stopwatch()
        module, errors = read_module(parts, self.options, next(iter(self.passes), None))
        self.seconds["parse"] += stopwatch.seconds  # type: ignore[assignment]
        if module is None:
            return "", errors
        compilation = Compilation(module, observer=self._observe, seconds=self.seconds)
        try:
            for each in self.passes:
                with blaming(f"the input of the pass {each.name}", module.location):
                    compilation.run(each)
        except Error as error:
            return "", [error]
        return self._text(compilation), []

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
    target: Annotated[
        str | None, typer.Option(callback=flags.known_target, help="By default, the first that has each pass.")
    ] = None,
) -> None:
    """Read MLIR from FILE or standard input, run passes on it, and print it."""
    from tilewright.frontends.mlir.program import parts_of

    keywords = {name: value for name, value in (("mesh", mesh), ("target", target)) if value is not None}
    passes, options, file = _passes_and_file(context.args, pass_pipeline, keywords)
    runner, parts = _Runner(passes, options, print_after_all, generic), parts_of(*_read(file))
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
