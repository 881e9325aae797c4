"""``tilewright tune``."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.api.sources import open_source
from tilewright.cli import flags, tensors
from tilewright.cli.compile import write_text
from tilewright.cli.profile import short_list
from tilewright.cli.targets import target_of
from tilewright.cli.terminal import progress_bar, show_json, show_table, step
from tilewright.errors import OptionError
from tilewright.options import DEFAULT_BUDGET, Budget
from tilewright.targets import tuning_file

if TYPE_CHECKING:
    from tilewright.tune.tuner import Outcome


def _report(outcome: "Outcome") -> dict[str, Any]:
    kernels = [
        {
            "name": each.before.kernel.name,
            "fingerprint": each.before.kernel.fingerprint,
            "extents": each.before.kernel.extents,
            "modules": each.before.modules,
            "trials": each.trials,
            "before_ms": each.before.seconds * 1e3,
            "after_ms": each.seconds * 1e3,
            "changed": each.knobs,
        }
        for each in outcome.kernels
    ]
    times = {"before_ms": outcome.before * 1e3, "after_ms": outcome.after * 1e3}
    return times | {"trials": sum(each.trials for each in outcome.kernels), "kernels": kernels}


def _show(report: dict[str, Any]) -> None:
    def figures(each: dict[str, Any]) -> list[str]:
        before, after = each["before_ms"], each["after_ms"]
        return [str(each["trials"]), f"{before:.3f}", f"{after:.3f}", f"{before / after if after else 1:.2f}x"]

    rows = [[each["name"], short_list(each["modules"]), each["extents"], *figures(each)] for each in report["kernels"]]
    headings = ["kernel", "module", "extents", "trials", "before ms", "after ms", "speed-up"]
    show_table(headings, [*rows, ["whole model", "", "", *figures(report)]], left=3)
    for each in (changed := [each for each in report["kernels"] if each["changed"]]):
        print(f"{each['name']}: {', '.join(f'{name} {old} -> {new}' for name, (old, new) in each['changed'].items())}")
    print(f"the search is kept in {report['file']}" if changed else "nothing that was tried won its race")


@flags.with_keywords
def tune(
    name: flags.SourceName,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="How long to search, such as 90s or 5m; or learned, or learned+5m.")
    ] = f"{DEFAULT_BUDGET:g}s",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write the schedules here, for --schedule.")
    ] = None,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Search for faster schedules on this CPU. Later compiles use the winners, and a search that is stopped resumes."""
    try:
        wanted = Budget.of("it", budget)
    except OptionError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from None
    if "tune" in keywords:
        raise typer.BadParameter("give the time as --budget", param_hint="--tune")
    flags.require_target(target_of(name, keywords), "is_timed", "tune times kernels")
    sizes = flags.parse_shape(shape)
    with step(f"loading {name}"):
        source = open_source(name, sizes)
    with step("compiling"):
        program = source.compile(**keywords)
    try:
        with progress_bar() as progress:
            outcome = program._tune(wanted, tensors.arguments(source, program), progress)
    except KeyboardInterrupt:
        print("stopped; the same command takes the search up again", file=sys.stderr)
        raise
    (show_json if as_json else _show)(_report(outcome) | {"file": str(tuning_file.location())})
    if output and not outcome.schedules:
        print(f"no kernel has a schedule to search, so {output} is not written", file=sys.stderr)
    elif output:
        write_text(output, outcome.schedules)
