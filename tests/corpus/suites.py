"""What each folder of the corpus must do. A judge takes a file, and raises if the file fails."""

import os
import re
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from corpus.agreement import largest_error, run_torch_form
from corpus.reasons import require_rejected

from tilewright.api import compiling as api
from tilewright.cli.tensors import seeded
from tilewright.frontends.mlir import program as mlir
from tilewright.frontends.mlir.meshes import NO_CHOICE, MeshChoice, mesh_for
from tilewright.ir.chips import BOARDS, MESH_BOARDS, TARGETS
from tilewright.ir.functions import is_entry
from tilewright.options import Options, mesh_from
from tilewright.targets import options_from
from tilewright.targets.tenstorrent.mock.judge import Judge

N300 = MESH_BOARDS["n300"][1]
_COLLECTIVES = "all_|mesh_|collective_|reduce_scatter|distributed_|selective_reduce|moe_"
_SEVERAL_CHIPS = re.compile(rf"^[^/\n]*\b(ttir|stablehlo)\.({_COLLECTIVES})", re.MULTILINE)
_NOT_REAL = re.compile(r"complex<|!quant\.|[<x](u?i[24]|f[468]E\w+)>")


def _entries(path):
    """Its public functions, or all of them if none is."""
    functions = mlir.definitions(mlir.parse(*mlir.read_text(path)))
    entries = [(function, scope) for function, scope in functions if is_entry(function)] or functions
    assert entries, "it has no function"
    return entries


def _mesh_choice(text):
    """tt-mlir's tests give the mesh in the command that runs them. One that nothing gives is an n300's."""
    stated = re.search(r"RUN:.*mesh-shape=([\d,]+)", text)
    return MeshChoice(stated and mesh_from(stated[1]), N300)


def programs(path, target="cpu", **options):
    """Each public function of the file, compiled."""
    text = path.read_text(errors="replace")
    choice = NO_CHOICE if _single_chip(path, text) else _mesh_choice(text)
    for function, scope in _entries(path):
        mesh = None if choice is NO_CHOICE else mesh_for(function, choice)
        imported = mlir.as_program(function, scope, Options().max_iterations, mesh=choice)
        yield api.from_imported(imported, options_from({"target": target, "mesh": mesh} | options), from_torch=False)


def _run_both_ways(program):
    """Gives the largest error of the native results, and of the written arguments, against the torch form's."""
    inputs, written = seeded(program), program._signature.writes
    copies = [each.copy() if position in written else each for position, each in enumerate(inputs)]
    results = program(*inputs)
    results = [*(results if isinstance(results, tuple) else [results]), *(inputs[n] for n in written)]
    halves = re.search(r"[<x]b?f16>", program._source.ttir) is not None
    source = program.ir("torch")
    del program  # its packed weights may be as large as the inputs
    expected, scores = run_torch_form(source, copies)
    expected += [copies[n] for n in written]
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
    error = largest_error(results, expected, scores)
    assert error <= (5e-2 if halves else 1e-4), f"it differs from its torch form by {error:.1e}"
    return error


def run_ops(path):
    for program in programs(path):
        _run_both_ways(program)


def run_model(path):
    start, compiled = time.process_time(), list(programs(path))
    seconds = time.process_time() - start
    errors = [_run_both_ways(compiled.pop()) for _ in range(len(compiled))]
    return f"compiled in {seconds:.1f} s of CPU, differs from its torch form by {max(errors):.0e}"


def _results(program, inputs):
    inputs = [each.copy() if n in program._signature.writes else each for n, each in enumerate(inputs)]
    results = program(*inputs)
    return [*(results if isinstance(results, tuple) else [results]), *(inputs[n] for n in program._signature.writes)]


def simulate_mesh(path):
    """The card rounds, so it is allowed what a program with 16-bit floats is."""
    errors, simulated = [], programs(path, "n300", device="sim")
    for program in programs(path):
        expected = _results(program, inputs := seeded(program))
        scores = None
        if any(each.dtype.kind == "i" for each in expected):  # a token is judged by the scores that it came from
            exact, scores = run_torch_form(program.ir("torch"), seeded(program))
            expected[: len(exact)] = [b if a.dtype.kind == "i" else a for a, b in zip(expected, exact, strict=False)]
        errors.append(largest_error(_results(next(simulated), inputs), expected, scores))
        assert errors[-1] <= 5e-2, f"simulated, it differs from the CPU's by {errors[-1]:.1e}"
    return f"differs from the CPU's by {max(errors):.0e}"


@cache
def _mock(board):
    """It lasts as long as the worker."""
    return Judge(TARGETS[board].architecture, options_from({"target": board}).mesh_shape).__enter__()


def pass_check(board, path):
    for program in programs(path, board):
        rejection = program._artifact.check(_mock(board))
        assert rejection is None, str(rejection)


def pass_own_checks(path):
    checks = 0
    for program in programs(path):
        if not program.inputs:
            program()
            checks += len(program._signature.checks)
    assert checks, "it checked nothing"


class Suite(NamedTuple):
    folder: str
    counts: str
    applies: Callable
    judge: Callable
    #: The share that a sampled run takes.
    sample: float
    #: What follows a file's name in the list of failures. Empty for the CPU.
    board: str = ""


def _single_chip(path, text):
    return "_tp_" not in path.name and not _SEVERAL_CHIPS.search(text)


def _several_chips(path, text):
    return not _single_chip(path, text)


def _two_chips(path, text):
    return _several_chips(path, text) and {mesh_for(each, _mesh_choice(text)) for each, _ in _entries(path)} == {N300}


SUITES = [
    Suite("ttir/models", "single-chip", _single_chip, run_model, 0.06),
    Suite("ttir/ops", "single-chip", _single_chip, run_ops, 0.15),
    Suite("ttir/invalid", "all", lambda *_: True, require_rejected, 1),
    Suite("ttir/models", "several chips", _several_chips, run_model, 0),
    Suite("ttir/models", "several chips, simulated", _several_chips, simulate_mesh, 0, "a mesh"),
    Suite("ttir/ops", "several chips", _several_chips, run_ops, 0),
    Suite("ttir/ops", "several chips, simulated", _several_chips, simulate_mesh, 0.1, "a mesh"),
    Suite("stablehlo/testdata", "real-typed", lambda _, text: not _NOT_REAL.search(text), pass_own_checks, 0.2),
    Suite("stablehlo/interpret", "all", lambda *_: True, pass_own_checks, 1),
]
if "TTNN_PYTHON" in os.environ:
    SUITES += [
        Suite(folder, f"single-chip, `check` on {board}", _single_chip, partial(pass_check, board), sample, board)
        for folder, sample in (("ttir/models", 0.03), ("ttir/ops", 0.05))
        for board in BOARDS
    ]
    SUITES += [
        Suite(folder, "1×2, `check` on n300", _two_chips, partial(pass_check, "n300"), sample, "n300")
        for folder, sample in (("ttir/models", 0), ("ttir/ops", 0.1))
    ]
