"""Plans against real ttnn: its addresses and scratch on the mock, and the values that planned programs give."""

from itertools import pairwise

import pytest
import torch
from tenstorrent.calibration import compare, scattered
from tenstorrent.crowds import crowded
from tenstorrent.real_ttnn import SIMULATED, needs_ttnn
from tenstorrent.samples import CASES, compiled
from torch import nn

import tilewright as tw
from tilewright.ir.chips import BOARDS
from tilewright.runtime.comparing import relative_error
from tilewright.targets.tenstorrent import buffers
from tilewright.targets.tenstorrent.memory.policies import HEURISTICS
from tilewright.targets.tenstorrent.mock.judge import Judge

pytestmark = needs_ttnn


@pytest.fixture(scope="module")
def judge(board):
    with Judge(BOARDS[board].architecture) as judge:
        yield judge


@pytest.fixture
def seeds(request):
    return range(25 if request.config.getoption("--whole") else 1)


@pytest.mark.parametrize("name", CASES)
def test_each_row_of_demands(name, board, judge, seeds):
    for seed in seeds:
        assert compare(compiled(name, seed, board)._artifact, judge).faults == [], seed


@pytest.mark.parametrize("policy", HEURISTICS)
def test_crowded_graphs(policy, board, judge, seeds):
    for seed in seeds:
        program = tw.compile(crowded(seed, board), target=board, policy=policy)
        report, comparison = program.report().to_json(), compare(program._artifact, judge)
        assert comparison.faults == []
        assert report["l1_peak_bytes"] == pytest.approx(comparison.measured.l1_peak_bytes, rel=0.1)
        assert report["dram_bytes"] == pytest.approx(comparison.measured.dram_bytes, rel=0.1)


def test_a_wrong_model_of_the_allocator_is_found(board, judge, monkeypatch):
    real = buffers.Buffer.l1_bytes
    monkeypatch.setattr(buffers.Buffer, "l1_bytes", lambda self, chip: real(self, chip) // 4)
    assert [each.kind for each in compare(tw.compile(crowded(0, board), target=board)._artifact, judge).faults] == [
        "rejected"
    ]


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


def products(rows, *widths):
    layers = (each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh()))
    return Residual(*layers), torch.randn(rows, widths[0])


def convolutions(side, channels):
    layers = (each for size in (3, 3, 1) for each in (nn.Conv2d(channels, channels, size, padding="same"), nn.ReLU()))
    return nn.Sequential(*layers), torch.randn(1, channels, side, side)


CHAINS = {
    "block": lambda: products(500, 512, 512, 512),
    "height": lambda: products(4000, 64, 96, 64),
    "width": lambda: products(20, 96, 1000, 96),
    "convolution block": lambda: convolutions(14, 256),
    "convolution height": lambda: convolutions(44, 32),
}


def everything_sharded(graph):
    return tw.Plan(range(len(graph.ops)), {number: list(op.places)[-1] for number, op in enumerate(graph.ops)})


def assert_right(program, model, x, on_ttnn):
    assert relative_error(on_ttnn(program, x)[0].numpy(), model(x).detach().numpy()) < 0.02


@pytest.mark.parametrize("name", CHAINS)
def test_sharded_chains_give_the_right_values(name, board, on_ttnn):
    model, x = CHAINS[name]()
    program = tw.compile(model, (x,), target=board, policy=everything_sharded)
    assert f"{name.split()[-1]}_sharded, " in program.ir("ttnn")
    assert_right(program, model, x, on_ttnn)


@pytest.mark.parametrize("layout", ["height_sharded:3", "width_sharded", "block_sharded:2x3"])
def test_layouts_and_spills_give_the_right_values(layout, board, on_ttnn):
    model, x = products(100, 96, 200, 96)
    program = tw.compile(model, (x,), target=board, layouts={"0": layout, "add": layout}, policy=scattered(3))
    assert "to_memory_config" in program.ir("python")
    assert_right(program, model, x, on_ttnn)


class Interrupted(nn.Module):
    """Two runs of device ops, with a tensor that passes from one to the other, and a convolution's weight as input."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, taps):
        y = self.first(x).tanh()
        z = self.second(y.flip(0)) + y
        return nn.functional.conv2d(z.reshape(1, 4, 16, 64), taps), x.reshape(2, 32, 64)


def test_traces_keep_to_the_rules_and_replay_new_inputs_and_weights(board, on_ttnn):
    if board == SIMULATED:
        pytest.skip("ttsim dispatches slowly, which has no traces")
    model, inputs = Interrupted(), [(torch.randn(64, 64), torch.randn(8, 4, 3, 3)) for _ in range(5)]
    program, new = tw.compile(model, inputs[0], target=board, trace=True), torch.randn(64, 64) / 8
    outputs = on_ttnn.calls(
        program, [(each, {"second.weight": new} if n == 3 else {}) for n, each in enumerate(inputs)]
    )
    counts = on_ttnn.trace_counts
    assert (counts["captures"], counts["replays"]) == (2 * 2, 2 * 3)
    for number, ((results, _), each) in enumerate(zip(outputs, inputs, strict=True)):
        if number == 3:
            model.second.weight.data = new
        for ours, theirs in zip(results, model(*each), strict=True):
            assert relative_error(ours.numpy(), theirs.detach().numpy()) < 0.02


def test_a_view_that_is_downloaded_is_made_again_in_the_next_trace(board, on_ttnn):
    def model(x):
        view = x.relu().view(2, 32, 64)
        return view.flip(-1) + view

    inputs = [(torch.randn(64, 64),) for _ in range(3)]
    program = tw.compile(model, inputs[0], target=board, trace=board != SIMULATED)
    for (results, _), each in zip(on_ttnn.calls(program, [(each, {}) for each in inputs]), inputs, strict=True):
        assert relative_error(results[0].numpy(), model(*each).numpy()) < 0.02


def test_a_traced_program_is_checked_and_planned_for(board, judge):
    traced, plain = (tw.compile(crowded(2, board), target=board, trace=each) for each in (True, False))
    assert compare(traced._artifact, judge).faults == [] and "trace_capture" not in plain.ir("python")
    ends = [each for each in traced.report().to_json()["ops"] if each["op"] == "ttnn.to_device"]
    assert ends and all(each["place"] == "dram" and "trace" in each["why"] for each in ends)
