"""``tilewright compile``."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.api.sources import open_source
from tilewright.cli import flags
from tilewright.cli.targets import target_of
from tilewright.cli.terminal import show_json, step
from tilewright.errors import FileError
from tilewright.runtime.files import replacing
from tilewright.runtime.places import without_folders
from tilewright.targets import options_from, target_for


def write_text(path: Path, text: str) -> None:
    try:
        with replacing(path) as temporary:
            temporary.write_text(without_folders(text), encoding="utf-8")
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error


@flags.with_keywords
def compile(
    name: flags.SourceName,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Where to save the program, the text of --emit, or for python and object a folder."
        ),
    ] = None,
    emit: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Print a stage, such as ttir, optimized or torch.")
    ] = None,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Compile a model, and save it or show one of its stages."""
    options = options_from({"target": target_of(name, keywords)})
    target = target_for(options.target)
    stages, folders = [*target.stages(options), "torch"] if emit else [], target.emits
    if emit is not None and emit not in (*stages, *folders):
        raise typer.BadParameter(
            f"the stages are: {', '.join(dict.fromkeys((*stages, *folders)))}", param_hint="--emit"
        )
    if emit in folders and emit not in stages and output is None:
        raise typer.BadParameter(f"an {emit} needs a folder, or a name such as net.o", param_hint="--output")
    sizes = flags.parse_shape(shape)
    with step(f"loading {name}"):
        source = open_source(name, sizes)
    with step("compiling") as stopwatch:
        program = source.compile(**keywords)
        seconds, text = stopwatch.seconds, program.ir(emit) if emit and emit in stages else None
    if output:
        with step(f"writing {output}"):
            if emit and emit in folders and (text is None or output.suffix != ".py"):
                program.emit(output, emit)
            else:
                program.save(output) if text is None else write_text(output, text)
    inputs = [{"name": each.name, "shape": each.shape, "dtype": each.dtype.name} for each in program.inputs]
    facts, summary = program._artifact.summary(program._source)
    changes = program.changes()
    facts |= {"changes": changes} if changes else {}
    if as_json:
        common = {"inputs": inputs, "compile_seconds": seconds, "output": output and str(output)}
        show_json(common | facts | ({"text": text} if text else {}))
    elif text is not None and not output:
        sys.stdout.write(text)
    else:
        print("\n".join([f"compiled in {seconds:.1f} s: {summary}", *changes]))
