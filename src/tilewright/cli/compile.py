"""``tilewright compile``."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.api.program import Program
from tilewright.cli import flags
from tilewright.cli.check import placement
from tilewright.cli.sources import open_source
from tilewright.cli.terminal import show_json, step
from tilewright.errors import FileError
from tilewright.options import CARD_STAGES, STAGES
from tilewright.runtime.files import replacing
from tilewright.runtime.places import without_folders

_STAGES = tuple(dict.fromkeys((*STAGES, "object", *CARD_STAGES)))


def write_text(path: Path, text: str) -> None:
    try:
        with replacing(path) as temporary:
            temporary.write_text(without_folders(text), encoding="utf-8")
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error


def _on_cpu(program: Program) -> tuple[dict[str, Any], str]:
    weights, main = sum(weight.spec.bytes for weight in program._source.weights), program._image.main
    summary = f"{weights / 2**20:,.1f} MiB of weights, an arena of {main.arena_bytes / 2**20:,.1f} MiB"
    return {"weight_bytes": weights, "arena_bytes": main.arena_bytes, "flops": main.flops}, summary


@flags.with_keywords()
def compile(
    name: flags.SourceName,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Where to save the program, the text of --emit, or for python and object a folder."
        ),
    ] = None,
    emit: Annotated[str | None, typer.Option(metavar="STAGE", help=f"Print a stage: {', '.join(_STAGES)}.")] = None,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Compile a model, and save it or show one of its stages."""
    if emit is not None and emit not in _STAGES:
        raise typer.BadParameter(f"the stages are: {', '.join(_STAGES)}", param_hint="--emit")
    if emit == "object" and output is None:
        raise typer.BadParameter("an object needs a folder, or a name such as net.o", param_hint="--output")
    sizes = flags.parse_shape(shape)
    with step(f"loading {name}"):
        source = open_source(name, sizes)
    with step("compiling") as stopwatch:
        program = source.compile(**keywords)
        seconds, text = stopwatch.seconds, program.ir(emit) if emit and emit != "object" else None
    if output:
        with step(f"writing {output}"):
            if emit == "object" or (emit == "python" and output.suffix != ".py"):
                program.emit(output, emit)
            else:
                program.save(output) if text is None else write_text(output, text)
    inputs = [{"name": each.name, "shape": each.shape, "dtype": each.dtype.name} for each in program.inputs]
    facts, summary = _on_cpu(program) if program._options.chip is None else placement(program)
    if as_json:
        common = {"inputs": inputs, "compile_seconds": seconds, "output": output and str(output)}
        show_json(common | facts | ({"text": text} if text else {}))
    elif text is not None and not output:
        sys.stdout.write(text)
    else:
        print(f"compiled in {seconds:.1f} s: {summary}")
