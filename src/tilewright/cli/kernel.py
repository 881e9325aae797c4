"""``tilewright kernel``."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import flags
from tilewright.cli.terminal import show_json, step
from tilewright.errors import DeviceError, KernelError, OptionError


def kernel(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A Python file whose cases() yields calls of kernels.")],
    target: Annotated[str, typer.Option(callback=flags.known_target, help="n150, p150 or a .json file.")] = "n150",
    arch: Annotated[str | None, typer.Option(help="For AMDGPU kernels: gfx942 or gfx1100.")] = None,
    schedules: Annotated[int, typer.Option(min=1, help="How many orders of the threads to try.")] = 20,
    seed: Annotated[int, typer.Option(min=0, help="The first schedule.")] = 0,
    step_limit: Annotated[int | None, typer.Option(min=1, help="Calls and passes of loops, on all cores.")] = None,
    case: Annotated[int | None, typer.Option(min=1, help="Take only this case, counting from 1.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Perfetto trace of the first case.")] = None,
    emit: Annotated[Path | None, typer.Option(help="Write the first case's code to this folder.")] = None,
    mock: Annotated[bool, typer.Option("--mock", help="Also have real ttnn launch each on its mock device.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Simulate a file's tile or AMDGPU kernels, report hazards, and compare the results with their references."""
    from tilewright.ir.chips import chip_for
    from tilewright.kernels import cases
    from tilewright.kernels.sim.outcome import STEP_LIMIT
    from tilewright.targets.tenstorrent.mock.judge import Judge

    flags.require_target(target, "runs_tile_kernels", "a kernel is for a card's cores")
    chip, limit, passed = chip_for(target), step_limit or STEP_LIMIT, list[dict[str, Any]]()
    try:
        with step(f"loading {file}"):
            found = cases.cases_in(file)
        if case is not None and case > len(found):
            raise OptionError(f"{file} has {len(found)} cases, not {case}")
        with ExitStack() as stack:
            judges: dict[str, Judge] = {}
            for each in found if case is None else [found[case - 1]]:
                if isinstance(each, cases.SelfCheckingCase):
                    if trace or mock:
                        raise OptionError("--trace and --mock are for tile kernels")
                    with step(f"simulating {each}"):
                        found_out, words = each.check(arch, None if passed else emit)
                    passed.append({"case": str(each)} | found_out)
                    if not as_json:
                        print(f"{each}: {words}")
                    continue
                with step(f"simulating {each}"):
                    compiled = each.kernel.compile(*each.tensors, target=(card := each.chip or chip), **each.settings)
                    if emit and not passed:
                        compiled.emit(emit)
                    if trace and not passed:
                        with suppress(KernelError):  # the check meets it again, and says more
                            compiled.simulate(
                                *each.tensors, seed=seed, step_limit=limit, trace=trace, output=lambda _: None
                            )
                    outcome = cases.check(each, compiled, range(seed, seed + schedules), limit)
                    if mock and card.architecture not in judges:
                        judges[card.architecture] = stack.enter_context(Judge(card.architecture))
                    if mock and (message := judges[card.architecture].kernel(compiled._program)):
                        raise DeviceError(f"ttnn rejects {each}: {message}")
                passed.append({"case": str(each), "target": card.name} | outcome._asdict())
                if not as_json:
                    verdict = "no reference" if outcome.error is None else f"error {outcome.error:.1e}"
                    facts = f"no hazard in {schedules} schedule{'s' * (schedules > 1)}, {verdict}"
                    print(f"{each}: {facts}, about {outcome.cycles:,} cycles" + ", ttnn accepts it" * mock)
    except KernelError as error:
        if as_json:
            show_json(
                {"passed": passed, "failure": {"hazard": error.hazard, "line": error.line, "message": str(error)}}
            )
        raise
    if as_json:
        show_json({"passed": passed, "failure": None})
