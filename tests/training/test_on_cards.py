"""A step for a card: simulated against eager, and emitted for real ttnn."""

import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from tenstorrent.real_ttnn import SIMULATED, Runner, needs_ttnn
from torch import nn, randint, randn
from training.tasks import OPTIMIZERS, TASKS, Task, Twins, mlp

import tilewright as tw
from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment
from tilewright.targets.tenstorrent.mock.judge import Judge

N150, N300 = {"target": "n150", "device": "sim"}, {"target": "n300", "device": "sim", "shard": "batch"}


def cnn():
    layers = (
        nn.Conv2d(1, 8, 3, 1, 1, bias=False),
        nn.BatchNorm2d(8),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, 2, 1),
    )
    return Task(nn.Sequential(*layers, nn.Flatten()), lambda: (randn(4, 1, 8, 8), randint(32, (4,))))


@pytest.mark.sample("mlp-n150", "cnn-n300")
@pytest.mark.parametrize("keywords", [N150, N300], ids=["n150", "n300"])
@pytest.mark.parametrize("task", [cnn, *TASKS.values()])
def test_it_follows_eager_and_keeps_its_state(task, keywords):
    twins = Twins(task(), **keywords)
    before = twins.states()[0][0]
    twins.train(10, atol=0.04)
    twins.assert_alike(atol=0.2)
    assert all(not torch.equal(x, before[name]) for name, x in twins.model.state_dict().items())

    moved = {op["op"] for op in twins.step.report().to_json()["ops"]}
    assert ("ttnn.all_reduce" in moved) == (keywords is N300)
    assert "ttnn.prepare_conv_weights" not in moved  # that would take the weights through the host


def test_an_update_too_small_for_bf16_still_counts():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    twins = Twins(
        Task(model, lambda: (torch.ones(1, 1),) * 2, lambda y, _: y.sum()), partial(torch.optim.SGD, lr=1e-5), **N150
    )
    twins.train(20, atol=0.01).assert_alike(atol=1e-7)


def test_a_change_to_the_model_reaches_the_card():
    twins = Twins(mlp(), **N150).train(atol=0.02)
    twins.step.sync()
    for model in twins.models:
        nn.init.zeros_(model[2].weight)
    twins.train(atol=0.02).assert_alike(atol=0.01)


@needs_ttnn
@pytest.mark.sample("cnn-n150")
@pytest.mark.parametrize("keywords", [N150, N300], ids=["n150", "n300"])
@pytest.mark.parametrize("task", [cnn, *TASKS.values()])
def test_ttnn_accepts_it(task, keywords):
    lowered = Twins(task(), OPTIMIZERS["adamw"], clip_grad_norm=1, **keywords).step._program._artifact
    with Judge(lowered.chip.architecture, lowered.options.mesh_shape) as judge:
        assert lowered.check(judge) is None


@needs_ttnn
@pytest.mark.sample("mlp")
@pytest.mark.parametrize("task", [mlp, cnn])
def test_the_emitted_step_trains(task):
    """Tenstorrent's simulator has no f32 for Wormhole, and lacks an instruction of Blackhole's that these ops use."""
    keywords = {
        "target": "p150",
        "hoist": ["log", "*sqrt", "div", *["gelu", "erf"] * (task is mlp)] if SIMULATED == "p150" else None,
    }
    twins = Twins(task(), partial(torch.optim.Adam, lr=0.02), **keywords)
    batches = [twins.task.batch()] * 3
    with Runner("p150") as on_ttnn:
        losses = [results[0] for results, _ in on_ttnn.calls(twins.step, [(batch, {}) for batch in batches])]
    torch.testing.assert_close(losses, [twins.eager(*batch) for batch in batches], atol=0.04, rtol=0)


@needs_ttnn
def test_frozen_state_comes_back_only_when_it_is_asked_for(tmp_path):
    """A mock device gives zeros for whatever is read from it."""
    script = """if True:
        import torch, tilewright as tw
        model, x = torch.nn.Linear(32, 32), torch.randn(32, 32)
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1, 0.9), model.weight.clone()
        step = tw.compile_step(model, torch.nn.MSELoss(), optimizer, (x, x), target="n150", device="ttnn", freeze=True)
        step(x, x)
        kept = dict(step._program._executable._runner._model._state)
        step(x, x)
        assert len(kept) == 4 and all(step._program._executable._runner._model._state[k] is kept[k] for k in kept)
        assert torch.equal(model.weight, before)
        step.sync()
        assert not model.weight.any()
        torch.nn.init.ones_(model.weight)
        step = tw.compile_step(model, torch.nn.MSELoss(), optimizer, (x, x), target="n150", device="ttnn")
        step(x, x)
        kept = dict(step._program._executable._runner._model._state)
        assert not model.weight.any()
        step(x, x)
        assert all(step._program._executable._runner._model._state[k] is kept[k] for k in kept)
    """
    with mock_environment("wormhole_b0") as environment:
        environment["PYTHONPATH"] = str(Path(tw.__file__).parent.parent)
        done = subprocess.run(
            [interpreter(), "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr[-3000:]
