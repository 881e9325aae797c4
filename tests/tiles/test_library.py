"""The library against torch, the broken kernels against their marks, and what happens when a sync call is deleted."""

import re

import pytest
from commands import report, tilewright
from tiles.library import BROKEN, LIBRARY, REPAIRED, SAMPLES, cases_of, compiled, stem

from tilewright.errors import KernelError
from tilewright.ir import metalium_calls, ttkernel
from tilewright.ir.chips import BOARDS
from tilewright.ir.locations import describe
from tilewright.kernels import CompiledKernel
from tilewright.kernels.cases import check
from tilewright.kernels.sim.hazards import Hazard


@pytest.fixture
def schedules(request):
    """Four take each length of turn that the scheduler has."""
    return 20 if request.config.option.whole else 4


@pytest.mark.parametrize("path", [*LIBRARY, SAMPLES, *REPAIRED], ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_matches_torch_under_each_schedule(path, schedules):
    passed = report(f"kernel {path} --schedules {schedules}")["passed"]
    assert passed and all(each["error"] is not None for each in passed)


@pytest.mark.sample("binary", "matmul_multicast", "mixed_formats", "max_pool")
@pytest.mark.parametrize("path", LIBRARY, ids=stem)
def test_it_matches_torch_on_blackhole(path, schedules):
    assert report(f"kernel {path} --target p150 --schedules {schedules}")["passed"]


def test_the_library_has_ragged_shapes_and_many_cores():
    for path in LIBRARY:
        programs = [compiled(case, "p150")._program for case in cases_of(path)]
        assert any(size % 32 for case in cases_of(path) for size in case.tensors[0].shape[-2:])
        assert any(each["columns"] > 1 for each in programs) != (path.stem == "matmul")


def test_every_call_is_made_by_some_kernel():
    kernels = (compiled(case, "p150") for path in (*LIBRARY, SAMPLES, *REPAIRED) for case in cases_of(path))
    made = {op.name.removeprefix("ttkernel.") for each in kernels for op in each._program.walk()}
    assert sorted(metalium_calls.CALLS.keys() - made) == []


def _mark(path):
    lines = enumerate(path.read_text().split("\n"), 1)
    return next((found[1], number) for number, line in lines if (found := re.search("# <- (.*)", line)))


@pytest.mark.parametrize("path", BROKEN, ids=stem)
def test_a_broken_kernel_gets_its_diagnosis_under_any_schedule(path):
    hazard, line = _mark(path)
    for seed in range(8):
        outcome = tilewright(f"kernel {path} --seed {seed} --schedules 1 --step-limit 5000")
        assert outcome.status == 1
        assert re.search(rf"^{re.escape(str(path))}:{line}:\d+: error: {hazard}: ", outcome.err, re.MULTILINE)


def test_each_hazard_has_a_broken_kernel_and_a_twin():
    assert sorted(_mark(path)[0] for path in BROKEN) == sorted(Hazard)
    assert list(map(stem, BROKEN)) == list(map(stem, REPAIRED))


_SYNC = re.compile(r"ttkernel\.(cb_|tile_regs_|noc_semaphore_|.*_(barrier|flushed))")


def _deletions(path):
    """For each place in the source that synchronizes, with its chain of callers: the hazards that follow without it."""
    found = {}
    for board in BOARDS:
        for case in cases_of(path):
            if (whole := compiled(case, board)) is None:
                continue
            for place in dict.fromkeys(describe(op.location) for op in whole._written.walk() if _SYNC.match(op.name)):
                if found.setdefault(place, None):
                    continue
                program = whole._written.clone()
                for op in [op for op in program.walk() if _SYNC.match(op.name) and describe(op.location) == place]:
                    op.parent.erase_op(op)
                try:
                    check(case, CompiledKernel(program, BOARDS[board]), range(20))
                except KernelError as error:
                    assert error.hazard, f"without {place}, the values are wrong and no hazard says why"
                    found[place] = error.hazard
    return found


def _statement(place):
    file, line, _ = place.split(", ")[0].rsplit(":", 2)
    with open(file) as source:
        return source.readlines()[int(line) - 1].strip()


@pytest.mark.sample("matmul_multicast", "softmax", "upsample")
@pytest.mark.parametrize("path", LIBRARY, ids=stem)
def test_deleting_any_sync_call_is_reported(path):
    found = _deletions(path)
    assert len(found) >= 6
    assert [_statement(place) for place, hazard in found.items() if hazard is None] == []


def test_a_single_thread_is_split_in_three():
    kernel = compiled(cases_of(LIBRARY[0].with_name("binary_single.py"))[0], "n150")
    kinds = [
        [each["kind"] for each in ttkernel.declared(x, ttkernel.Thread)] for x in (kernel._written, kernel._program)
    ]
    assert kinds == [["single"], ["reader", "compute", "writer"]]
