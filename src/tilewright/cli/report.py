"""``tilewright report``."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.api.program import Program
from tilewright.cli import flags
from tilewright.cli.compile import write_text
from tilewright.cli.sources import for_a_card, open_source
from tilewright.cli.terminal import show_json, step
from tilewright.ir.chips import chip_for


@flags.with_keywords(target=None)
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
    from tilewright.targets.tenstorrent.artifact import TooLargeError
    from tilewright.targets.tenstorrent.profile import read_profile

    sizes, refusal, keywords = flags.parse_shape(shape), None, for_a_card(name, keywords)
    if chip_for(keywords["target"]) is None:
        raise typer.BadParameter("report is for a card", param_hint="--target")
    timings = read_profile(profile) if profile else None
    with step(f"loading {name}"):
        source = open_source(name, sizes, weights=False)
    with step("planning"):
        try:
            compiled = source.compile_any(**keywords)
            lowered = (compiled if isinstance(compiled, Program) else compiled._steps.longest)._card
        except TooLargeError as error:
            assert error.lowered is not None
            lowered, refusal = error.lowered, error
        made = lowered.report(timings)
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
