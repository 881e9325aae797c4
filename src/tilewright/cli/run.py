"""``tilewright run``."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tilewright.api import compiling as api
from tilewright.api.program import Program
from tilewright.api.sources import Source, open_source
from tilewright.cli import flags, tensors
from tilewright.cli.sparse import comparable, stored_values
from tilewright.cli.terminal import error_text, show_json, show_table, step
from tilewright.errors import Error
from tilewright.options import Options
from tilewright.runtime.arrays import Array
from tilewright.runtime.sparse import is_sparse
from tilewright.targets import options_from, target_for

_WORST_SHOWN = 10
_STATISTICS = ("min", "mean", "max")


def _summary(name: str, tensor: Any) -> dict[str, Any]:
    """That of a sparse tensor is of the values that it stores."""
    array = stored_values(tensor) if is_sparse(tensor) else tensor
    values = array if array.size else np.array(np.nan)
    with np.errstate(all="ignore"):
        low, mean, high = values.min(), values.mean(dtype=np.float64), values.max()
    statistics = {"min": float(low), "mean": float(mean), "max": float(high)}
    entries = {"entries": array.size} if is_sparse(tensor) else {}
    return {"name": name, "shape": list(tensor.shape), "dtype": array.dtype.name} | entries | statistics


def _type(summary: dict[str, Any]) -> str:
    stored = f", {summary['entries']:,} stored" if "entries" in summary else ""
    return f"{summary['dtype']}{summary['shape']}{stored}"


def _show(report: dict[str, Any]) -> None:
    for key, heading in (("results", "result"), ("written", "written")):
        if rows := [
            [each["name"], _type(each), *(f"{each[k]:.6g}" for k in _STATISTICS)] for each in report.get(key, ())
        ]:
            show_table([heading, "type", *_STATISTICS], rows)
    if "checks" in report:
        print(f"{_count(report['checks'], 'check')} passed")
    if "error" in report:
        print(
            f"{'agrees with' if report['agrees'] else 'DIFFERS from'} eager: {report['error']:.1e} of the largest value"
        )
    if "pcc" in report:
        print(f"PCC {report['pcc']:.5f}")
    if report == {"results": []}:
        print("it ran, and has no results")


def _show_op_errors(errors: Sequence[Any], as_json: bool) -> None:
    worst = sorted(errors, key=lambda each: -each.alone)[:_WORST_SHOWN]
    if as_json:
        show_json({"ops": [each._asdict() for each in errors], "worst": [each._asdict() for each in worst]})
        return
    if not errors:
        print("no op computes on the card")
        return
    for heading, ops in ("every op, in order", errors), ("the worst alone", worst):
        rows = [[each.path, each.op, f"{each.alone:.2e}", f"{each.accumulated:.2e}", f"{each.pcc:.5f}"] for each in ops]
        show_table([heading, "op", "alone", "accumulated", "PCC"], rows)
        print()
    print(f"worst: {worst[0].op} at {worst[0].path or 'the top level'}, which alone is off by {worst[0].alone:.2%}")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _checks(program: Program) -> int:
    """An op counts once, though it may compare the two parts of complex numbers, or be called twice."""
    return len(set(program._signature.checks))


def _run_tests(path: Path, options: Options, as_json: bool) -> bool:
    """Runs each function, if it is a file of tests. One that fails does not stop the others."""
    from tilewright.frontends.mlir.meshes import MeshChoice
    from tilewright.frontends.mlir.program import as_program, tests_in

    outcomes: list[dict[str, Any]] = []
    for function, scope in tests_in(path):
        outcomes.append(outcome := {"name": function.sym_name.data, "checks": 0})
        try:
            with step(f"running @{outcome['name']}"):
                imported = as_program(function, scope, options.max_iterations, mesh=MeshChoice.of(options))
                program = api.from_imported(imported, options, from_torch=False)
                program()
            outcome["checks"] = _checks(program)
        except Error as error:
            outcome["failure"] = str(error)
            print(error_text(error), file=sys.stderr)
    if not outcomes:
        return False
    checks, failed = sum(each["checks"] for each in outcomes), [each["name"] for each in outcomes if "failure" in each]
    if as_json:
        show_json({"functions": outcomes, "checks": checks})
    else:
        print(f"{_count(checks, 'check')} passed in {_count(len(outcomes) - len(failed), 'function')}")
        if failed:
            print(f"{_count(len(failed), 'function')} FAILED: {', '.join(failed)}")
    if failed:
        raise typer.Exit(1)
    return True


def _to_save(path: Path, results: dict[str, Array], written: dict[str, Array]) -> dict[str, Array]:
    """Where a file has room for one tensor, a result comes before what was written."""
    if path.suffix.lower() in tensors.FOR_ONE:
        return results or written
    return results | {f"written.{name}" if name in results else name: array for name, array in written.items()}


def _eager_results(source: Source, arguments: Any) -> list[Array]:
    model = source.eager()
    import torch

    args, kwargs = tensors.copied_for_torch(arguments)
    with torch.no_grad():
        return list(tensors.named_results(tensors.copied(model)(*args, **kwargs)).values())


@flags.with_keywords
def run(
    name: flags.SourceName,
    inputs: flags.InputFiles = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the results to a .npy, .npz, .mtx or .safetensors file."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Compare the results with eager PyTorch.")] = False,
    per_op: Annotated[bool, typer.Option("--per-op", help="For a card: compare each op with its f32 result.")] = False,
    shape: flags.ShapeText = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Compile a model, run it once and summarise its results. An MLIR file's check ops are evaluated."""
    sizes = flags.parse_shape(shape)
    if output and output.suffix.lower() not in tensors.FORMATS:
        raise typer.BadParameter(f"the formats are: {', '.join(tensors.FORMATS)}", param_hint="--output")
    with step(f"loading {name}"):
        source = open_source(name, sizes)
    may_be_tests = source.is_mlir and not ("entry" in keywords or inputs or output or check or per_op)
    if may_be_tests and _run_tests(source.model, options_from(keywords), as_json):
        return
    with step("compiling"):
        program = source.compile(**keywords)
    args, kwargs = tensors.arguments(source, program, inputs or ())
    if per_op:
        with step("comparing each op"):
            errors = program._per_op(*args, **kwargs)
        _show_op_errors(errors, as_json)
        return
    with step("running"):
        written = tensors.written_arguments(program, args, kwargs)
        expected = _eager_results(source, (args, kwargs)) if check else None
        results = tensors.named_results(program(*args, **kwargs))
    if output:
        tensors.write(output, _to_save(output, results, written))
    report: dict[str, Any] = {"results": [_summary(*item) for item in results.items()]}
    if written:
        report["written"] = [_summary(*item) for item in written.items()]
    if checks := _checks(program):
        report["checks"] = checks
    if expected is not None:
        report |= target_for(program._options.target).agreement(*comparable(list(results.values()), expected))
    (show_json if as_json else _show)(report)
    if not report.get("agrees", True):
        raise typer.Exit(1)
