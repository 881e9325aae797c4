"""``tilewright check``."""

from typing import Annotated, Any

import typer

from tilewright.api.program import Program
from tilewright.api.sources import open_generator, open_source
from tilewright.cli import flags
from tilewright.cli.targets import with_a_reporting_target
from tilewright.cli.terminal import show_json, step
from tilewright.targets import target_for


@flags.with_keywords
def check(
    name: flags.SourceName,
    shape: flags.ShapeText = None,
    max_length: Annotated[
        int | None,
        typer.Option("--generate", metavar="LENGTH", help="Check an hf: source's generation loop, for so many tokens."),
    ] = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Have real ttnn validate a program on its mock device. TTNN_PYTHON names a Python that has ttnn."""
    keywords, sizes = (
        with_a_reporting_target(name, keywords, "check has a vendor's library judge a program"),
        flags.parse_shape(shape),
    )
    target_for(keywords["target"]).require_checker()
    with step(f"loading {name}"):
        source = open_source(name, sizes, weights=False) if max_length is None else None
    with step("compiling"):
        made = source.compile_any(**keywords) if source else open_generator(name, max_length, keywords)
    program = made if isinstance(made, Program) else made._steps.longest
    with step("running on the mock device"):
        rejection = (made._artifact if isinstance(made, Program) else made._compiled.loop).check()
    facts, summary = program._artifact.summary(program._source)
    if as_json:
        show_json({"accepted": rejection is None, "rejection": rejection and rejection._asdict()} | facts)
    else:
        print(rejection or f"ttnn accepts it for {program._options.target_name}: {summary}")
    if rejection:
        raise typer.Exit(1)
