"""Real ttnn as the judge: its mock launches each kernel, and Tenstorrent's simulator compiles and runs the C++."""

import pytest
import torch
from tenstorrent.real_ttnn import SIMULATED, Runner, needs_ttnn
from tiles.library import LIBRARY, REPAIRED, SAMPLES, cases_of, compiled, stem

from tilewright.ir import ttkernel
from tilewright.ir.chips import BOARDS
from tilewright.ir.definition import INT64
from tilewright.kernels.cases import compare, expected_for
from tilewright.kernels.compiled import values_of
from tilewright.targets.tenstorrent.mock.judge import Judge

pytestmark = needs_ttnn


@pytest.mark.sample("n150")
@pytest.mark.parametrize("board", BOARDS)
def test_the_mock_launches_every_kernel(board):
    with Judge(BOARDS[board].architecture) as judge:
        kernels = [compiled(case, board) for path in (*LIBRARY, SAMPLES) for case in cases_of(path)]
        assert [judge.kernel(each._program) for each in kernels if each] == [None] * len(list(filter(None, kernels)))
        ttkernel.declared(program := kernels[0]._program, ttkernel.CircularBuffer)[0].properties["pages"] = (
            INT64.encode(999)
        )
        assert "L1" in judge.kernel(program)


@pytest.fixture(scope="module")
def runner():
    with Runner(SIMULATED) as running:
        yield running


@pytest.mark.skipif(SIMULATED is None, reason="TT_METAL_SIMULATOR is not set")
@pytest.mark.parametrize("path", [*LIBRARY, SAMPLES, *REPAIRED], ids=stem)
def test_the_cpp_agrees_with_our_simulator(runner, path, subtests):
    for case in cases_of(path):
        if kernel := compiled(case, SIMULATED):
            with subtests.test(str(case)):
                theirs, ours = runner.kernel(kernel, *case.tensors)[0], kernel(*case.tensors)
                assert theirs.dtype == ours.dtype
                compare(case, [values_of(theirs)], expected_for(case))
                difference = torch.dist(theirs.double(), ours.double()) / ours.double().norm()
                assert difference < (0.02 if "format='bfp8'" in str(case) else 0.01)  # a step of bfp8 is 1.6%
