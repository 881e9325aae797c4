"""``tilewright report``."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.api.program import Program
from tilewright.api.sources import open_source
from tilewright.cli import flags
from tilewright.cli.compile import write_text
from tilewright.cli.targets import with_a_reporting_target
from tilewright.cli.terminal import show_json, step
from tilewright.errors import TooLargeError
from tilewright.targets import target_for


@flags.with_keywords
def report(
    name: flags.SourceName,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page: a card's map of L1, or hardware's error against area."),
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="CSV", help="A card's profile of this program, to show beside the estimates.")
    ] = None,
    formats: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="For hardware: compare these activation formats.")
    ] = None,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Say whether a model fits a card, where its ops go and how fast it should be; or what its hardware costs."""
    sizes, refusal, reports = flags.parse_shape(shape), None, []
    keywords = with_a_reporting_target(name, keywords, "report says where a card's ops and tensors go")
    is_hardware = target_for(keywords["target"]).reports_on_weights
    if formats and not is_hardware:
        raise typer.BadParameter("it is for --target verilog", param_hint="--formats")
    with step(f"loading {name}"):
        source = open_source(name, sizes, weights=is_hardware)
    with step("planning"):
        for each in [{"activation_dtype": word} for word in formats.split(",")] if formats else [{}]:
            try:
                compiled = source.compile_any(**keywords | each)
                artifact = (compiled if isinstance(compiled, Program) else compiled._steps.longest)._artifact
            except TooLargeError as error:
                artifact, refusal = error.artifact, error
            reports.append(artifact.report(profile))
    made = sum(reports[1:], reports[0])
    if html:
        write_text(html, made.to_html())
    if as_json:
        show_json(made.to_json())
    else:
        print(str(made).encode(sys.stdout.encoding or "utf-8", "replace").decode(sys.stdout.encoding or "utf-8"))
    if refusal:
        raise refusal
    if not made.to_json()["fits"]:
        raise typer.Exit(1)
