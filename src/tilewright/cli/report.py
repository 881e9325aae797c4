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


@flags.with_keywords
def report(
    name: flags.SourceName,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page with a map of L1.")] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="CSV", help="A card's profile of this program, to show beside the estimates.")
    ] = None,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Say whether a model fits a card, where its ops and tensors go, and how fast it should be. It needs no weights."""
    sizes, refusal = flags.parse_shape(shape), None
    keywords = with_a_reporting_target(name, keywords, "report says where a card's ops and tensors go")
    with step(f"loading {name}"):
        source = open_source(name, sizes, weights=False)
    with step("planning"):
        try:
            compiled = source.compile_any(**keywords)
            artifact = (compiled if isinstance(compiled, Program) else compiled._steps.longest)._artifact
        except TooLargeError as error:
            artifact, refusal = error.artifact, error
        made = artifact.report(profile)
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
