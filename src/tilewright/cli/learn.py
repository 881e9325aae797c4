"""``tilewright learn``."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.cli import flags
from tilewright.cli.terminal import progress_bar, show_json
from tilewright.errors import OptionError, needing
from tilewright.options import seconds_of


def learn(
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="[SOURCE]...", help="By default, generated programs.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the policy and its curve.")] = Path(
        "learned"
    ),
    budget: Annotated[str, typer.Option(metavar="TIME", help="Of PPO, over all runs in the folder; or 0.")] = "30m",
    start: Annotated[str | None, typer.Option(metavar="POLICY", help='Go on from a file, or from "shipped".')] = None,
    imitate: Annotated[int, typer.Option(min=0, help="First imitate the defaults on so many programs.")] = 1000,
    layers: Annotated[int, typer.Option(min=0, max=16, help="Of message passing.")] = 3,
    cpu: Annotated[list[str] | None, typer.Option(help="Compile for this model of CPU. May be repeated.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For each candidate.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Decides the programs and the first weights.")] = 0,
    as_json: flags.Json = False,
) -> None:
    """Train a policy that chooses passes and schedules. A run that is stopped resumes."""
    try:
        seconds = 0 if budget == "0" else seconds_of("it", budget)
    except OptionError as error:
        raise typer.BadParameter(str(error), param_hint="--budget") from None
    with needing("learn", "learn"):
        from tilewright.learn.curve import Update
        from tilewright.learn.training import CURVE, POLICY, Training
        from tilewright.tune.learned.policy import SHIPPED

    # A policy is passed around, so its record has no folder of this machine's.
    words = [*(each if each.startswith("hf:") else Path(each).name for each in sources or ()), "--budget", budget]
    words += ["--start", Path(start).name] if start else ["--imitate", str(imitate), "--layers", str(layers)]
    words += [word for each in cpu or () for word in ("--cpu", each)] + ["--threads", str(threads)] * bool(threads)
    command = shlex.join(["tilewright", "learn", *words, "--seed", str(seed)])
    first = SHIPPED if start == "shipped" else Path(start) if start else None
    keywords = [{"cpu": each, "threads": threads} for each in cpu or ["native"]]
    try:
        with progress_bar() as show:
            policy = Training(
                output, seconds, first, layers, imitate, seed, sources or (), keywords, command, show
            ).run()
    except KeyboardInterrupt:
        print("stopped; the same command takes the training up again", file=sys.stderr)
        raise
    updates = [Update(*each)._asdict() for each in policy.facts["updates"]]
    report: dict[str, Any] = {"policy": str(output / POLICY), "curve": str(output / CURVE), "updates": updates}
    if as_json:
        show_json(report)
    else:
        episodes = updates[-1]["episodes"] if updates else 0
        print(f"after {episodes:,} episodes, the policy is {report['policy']} and its curve {report['curve']}")
