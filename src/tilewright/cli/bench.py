"""``tilewright bench``."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.api.program import Program
from tilewright.api.sources import Source, open_source
from tilewright.cli import flags, tensors
from tilewright.cli.profile import profile_report, show_profile
from tilewright.cli.race import Runner
from tilewright.cli.sparse import comparable
from tilewright.cli.targets import target_of
from tilewright.cli.terminal import show_json, show_table, step
from tilewright.runtime import structure
from tilewright.runtime.limits import threads_for
from tilewright.targets import target_for
from tilewright.targets.timing import Roofline, Timed
from tilewright.tune.profile import Logged, kernel_times, record, write_trace

PEERS = ("eager", "inductor", "onnxruntime", "openvino")


def _start_peers(source: Source, names: list[str], threads: int, scratch: Path) -> tuple[list[Runner], dict[str, str]]:
    """Those that can run the model, and why each of the others cannot."""
    if isinstance(source.model, Path):
        return [], dict.fromkeys(names, "it needs a PyTorch model")
    from tilewright.cli.peers import Peers

    peers, runners, skipped = Peers(source, threads, scratch), [], {}
    for name in names:
        with step(f"preparing {name}") as stopwatch:
            try:
                run = peers.start(name)
                runners.append(Runner(name, run, stopwatch.seconds))
                run()
            except Exception as error:  # whatever another runtime raises
                runners = [runner for runner in runners if runner.name != name]
                skipped[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    return runners, skipped


def _show(report: dict[str, Any]) -> None:
    ours = report["runtimes"]["tilewright"]["median_ms"]
    rows = [
        [
            name,
            *(f"{each[key]:.2f}" for key in ("median_ms", "best_ms")),
            f"{each['median_ms'] / ours:.2f}x",
            f"{each['share_of_peak']:.0%}",
            f"{each['compile_seconds']:.1f}",
            "" if each["error"] is None else f"{each['error']:.1e}{'' if each['agrees'] else ' DIFFERS'}",
        ]
        for name, each in report["runtimes"].items()
    ]
    show_table(["runtime", "median ms", "best ms", "time / ours", "of FMA peak", "compile s", "error"], rows)
    print(
        f"{report['flops'] / 1e9:.2f} GFLOP a call; "
        f"FMA peak {report['peak_gflops']:.0f} GFLOP/s on {report['threads']} threads"
    )
    for name, reason in report["skipped"].items():
        print(f"skipped {name}: {reason}")
    if "profile" in report:
        print()
        show_profile(report["profile"])


def _for_sizes_of(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    """Where sizes vary, as the entries of a sparse tensor do: the program that serves this call."""
    if not hasattr(program, "_for"):
        return program
    sized: Program = program._for(tuple(tuple(x.shape) for x in program._signature.tensors(args, kwargs)))
    return sized


def _profile(code: Timed, run: Logged, rounds: int, peak: float, trace: Path | None) -> dict[str, Any]:
    logs = [record(run, code) for _ in range(rounds + 1)][1:]
    if trace is not None:
        write_trace(trace, code, logs[-1])
    roof = Roofline(max(code.peak_flops(), peak), code.memory_speed())
    return profile_report(kernel_times(code, logs), roof, complete=all(log.count == len(log.records) for log in logs))


@flags.with_keywords
def bench(
    name: flags.SourceName,
    inputs: flags.InputFiles = None,
    peers: Annotated[
        str | None,
        typer.Option(help="The runtimes to race, with commas between, or 'none'. By default all, unless profiling."),
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel, against the roofline.")] = False,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Profile, and write one call as a trace for Perfetto.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many turns each runtime gets.")] = 10,
    cold: Annotated[bool, typer.Option("--cold", help="Compile with empty caches, ours and Inductor's.")] = False,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Race a model against other runtimes, interleaved, and check that their results agree."""
    profile = profile or perfetto is not None
    peers = ("none" if profile else ",".join(PEERS)) if peers is None else peers
    asked = {each.strip() for each in peers.split(",")} - {"none", ""}
    if not asked <= set(PEERS):
        raise typer.BadParameter(f"the peers are: {', '.join(PEERS)}", param_hint="--peers")
    flags.require_target(given := target_of(name, keywords), "is_timed", "bench times a program")
    target = target_for(given)
    threads, sizes = threads_for(keywords.get("threads")), flags.parse_shape(shape)
    with tempfile.TemporaryDirectory() as scratch:
        if cold:
            os.environ.update(TILEWRIGHT_CACHE_DIR=f"{scratch}/ours", TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor")
        with step(f"loading {name}"):
            source = open_source(name, sizes).moved_to(
                keywords.get("device", target.tensor_device).replace("sim", "cpu")
            )
        with step("compiling") as stopwatch:
            program = source.compile(**keywords)
            seconds = stopwatch.seconds
        call = tensors.arguments(source, program, inputs or ())
        if inputs and not isinstance(source.model, Path):  # the peers take them too
            args, kwargs = tensors.copied_for_torch(call)
            source = replace(source, args=args, kwargs=kwargs).moved_to(source.device)
            call = source.args, source.kwargs
        args, kwargs = tensors.copied(call)
        peak = program._timed.peak_flops()

        def run() -> list[Any]:
            results = [leaf for _, leaf in structure.flatten(program(*args, **kwargs), splits=False)[1]]
            program._timed.wait()
            return results

        ours = Runner("tilewright", run, seconds)
        others, skipped = _start_peers(source, [each for each in PEERS if each in asked], threads, Path(scratch))
        runners = [ours, *others]
        # A model that has state or draws random numbers gives each runtime different results.
        if others and not (program._signature.writes or program._signature.seeded):
            expected = tensors.copied(others[0].run())
            for runner in (ours, *others[1:]):
                found = target.agreement(*comparable(runner.run(), expected))
                runner.error, runner.agrees = found["error"], found["agrees"]
        for number in range(rounds):
            with step(f"round {number + 1} of {rounds}", animated=False):  # an animation would take a core
                for runner in runners:
                    runner.take_turn()
                peak = max(peak, program._timed.peak_flops()) if number < 3 else peak
    program = _for_sizes_of(program, args, kwargs)
    flops = program._timed.flops
    agrees = all(runner.agrees for runner in runners)
    report: dict[str, Any] = {
        "source": name,
        "threads": threads,
        "flops": flops,
        "peak_gflops": peak / 1e9,
        "agrees": agrees,
    }
    report["runtimes"] = {
        runner.name: {
            "median_ms": runner.median * 1e3,
            "best_ms": min(runner.seconds) * 1e3,
            "share_of_peak": flops / runner.median / peak,
            "compile_seconds": runner.compile_seconds,
            "error": runner.error,
            "agrees": runner.agrees,
        }
        for runner in runners
    }
    if profile:
        with step("profiling", animated=False):
            report["profile"] = _profile(program._timed, partial(program._logged, args, kwargs), rounds, peak, perfetto)
    (show_json if as_json else _show)(report | {"skipped": skipped})
    if not agrees:
        raise typer.Exit(1)
