"""``tilewright improve``."""

import multiprocessing
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli import flags
from tilewright.cli.compile import write_text
from tilewright.cli.terminal import Stopwatch, error_text, progress_bar, show_json
from tilewright.errors import Error, FileError, OptionError, UnsupportedError, needing
from tilewright.options import rule_texts, seconds_of
from tilewright.runtime.limits import threads_for

if TYPE_CHECKING:
    from tilewright.accuracy.formula import Effort, Improvement
    from tilewright.accuracy.fpcore import Core, Problem
    from tilewright.egraph.rules import Rule

Language = StrEnum("Language", ["fpcore", "python", "c"])
Precision = StrEnum("Precision", ["binary64", "binary32", "binary16"])


def _text_of(source: str, pre: str | None, precision: str | None) -> tuple[str, str]:
    """As FPCore, and the name that diagnostics give it."""
    from tilewright.accuracy.printing import core_of_expression
    from tilewright.frontends.mlir.program import decode_text

    is_file = source == "-" or re.search(r"\.(fpcore|txt|rkt)$", source, re.IGNORECASE)
    if not is_file and not (len(source) < 256 and Path(source).exists()) and not re.search(r"\(\s*FPCore\b", source):
        return core_of_expression(source, pre, precision), "<expression>"
    if pre or precision:
        raise typer.BadParameter("--pre and --precision are for a Python expression; a core has :pre and :precision")
    if not is_file and "FPCore" in source and "(" in source:
        return source, "<text>"
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {source}: {error.strerror}") from None
    return decode_text(data, source), "<stdin>" if source == "-" else source


def _rules(given: list[str]) -> "tuple[Rule, ...]":
    from tilewright.graph.algebra.vocabulary import scalar_rules

    return scalar_rules(tuple(rule_texts("--rules", given)))


def _attempt(effort: "Effort", core: "Core | Problem") -> "tuple[Improvement | Problem, float]":
    from tilewright.accuracy.formula import NoPointsError
    from tilewright.accuracy.fpcore import Problem
    from tilewright.accuracy.improve import improve

    stopwatch = Stopwatch()
    try:
        return core if isinstance(core, Problem) else improve(core.formula, effort), stopwatch.seconds
    except NoPointsError as reason:
        return Problem(core.offset, f"this core {reason}"), stopwatch.seconds


def _attempts(effort: "Effort", cores: Sequence[Any], jobs: int) -> "Iterator[tuple[Improvement | Problem, float]]":
    if min(jobs, len(cores)) < 2:
        yield from map(partial(_attempt, effort), cores)
        return
    pool = ProcessPoolExecutor(min(jobs, len(cores)), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(partial(_attempt, effort), cores)
    finally:
        pool.shutdown(cancel_futures=True)


def _diagnostic(text: str, file: str, problem: "Problem") -> Error:
    from tilewright.ir.diagnostics import diagnostic, remember_source
    from tilewright.ir.locations import located

    remember_source(file, text)
    line, column = text.count("\n", 0, problem.offset) + 1, problem.offset - text.rfind("\n", 0, problem.offset)
    return diagnostic(UnsupportedError, located("", file, line, column), problem.reason)


def _facts(found: "Improvement") -> dict[str, Any]:
    errors = {way: {"before": x.before.mean(), "after": x.after.mean()} for way, x in found.errors.items()}
    return {"error": errors, "cost": dict(zip(("before", "after"), found.costs, strict=True)), "stopped": found.stop}


def improve(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An FPCore file, - for stdin, or a Python expression. Put -- before one that starts with -.",
        ),
    ],
    emit: Annotated[Language, typer.Option(help="The language to print.")] = Language.fpcore,
    html: Annotated[Path | None, typer.Option(help="Write a page that plots error against each input.")] = None,
    pre: Annotated[str | None, typer.Option(help='For an expression: its inputs, such as "0 < x < 1".')] = None,
    precision: Annotated[Precision | None, typer.Option(help="For an expression: by default, binary64.")] = None,
    rules: Annotated[list[str] | None, typer.Option(help="An equation, or a file of those or of PDL.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the points.")] = 0,
    time_limit: Annotated[str, typer.Option(metavar="TIME", help="For each core.")] = "25s",
    node_limit: Annotated[int, typer.Option(min=1, max=10**6, help="For each e-graph.")] = 6000,
    jobs: Annotated[int | None, typer.Option(min=1, help="Cores at once: by default, the usable CPUs.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Rewrite floating-point formulas so that they lose fewer bits."""
    with needing("egraph", "improve"):
        import tilewright.accuracy.improve  # noqa: F401
        from tilewright.accuracy.formula import Effort
        from tilewright.accuracy.fpcore import Problem, read_cores
        from tilewright.accuracy.page import page_of
        from tilewright.accuracy.printing import LANGUAGES

    try:
        seconds = seconds_of("--time-limit", time_limit)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from None
    language, (text, file) = LANGUAGES[emit], _text_of(source, pre, precision)
    own = _rules(rules) if rules else ()
    if not (cores := list(map(language.adapt, read_cores(text)))):
        raise FileError(f"{file} has no core")
    effort, taken = Effort(seed, seconds, node_limit, own, language.lacking), set[str]()
    results, records, printed = [], list[dict[str, Any]](), [language.prologue]
    with progress_bar() as show:
        show(0, f"improving {len(cores)} core{'s' * (len(cores) > 1)}")
        attempts = zip(cores, _attempts(effort, cores, jobs or threads_for(None)), strict=True)
        for number, (core, (found, seconds)) in enumerate(attempts, 1):
            if isinstance(found, Problem):
                print(error_text(error_ := _diagnostic(text, file, found)), file=sys.stderr)
                records.append({"line": error_.line, "problem": found.reason})
            elif not isinstance(core, Problem):
                printed.append(code := language.printer(core, found.body, found.remarks, taken))
                results.append((core.title or f"Core {number}", code, found))
                records.append({"name": core.title, **_facts(found), "seconds": seconds, "text": code})
            show(number / len(cores), f"{number} of {len(cores)} done")
    if as_json:
        show_json(records)
    elif results:
        sys.stdout.write("\n".join(filter(None, printed)))
    if html:
        write_text(html, page_of(results))
    if len(results) < len(cores):
        raise typer.Exit(1)
