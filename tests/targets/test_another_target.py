"""A target from outside the package, which an entry point names. It is examples/abacus.py."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw
from tilewright import targets

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """As pip would leave a package that has the entry point."""
    (folder := tmp_path / "abacus-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: abacus\nVersion: 1.0\n")
    entries = "abacus = abacus:Abacus\nmissing = no_such_module:Target\nno_target = abacus:KERNELS\n"
    (folder / "entry_points.txt").write_text(f"[tilewright.targets]\n{entries}")
    for path in tmp_path, EXAMPLES:
        monkeypatch.syspath_prepend(path)
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=":")
    targets.every_option.cache_clear()
    yield
    targets.every_option.cache_clear()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(randn(8, 5)), nn.Parameter(randn(5, 8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        y = (x @ self.up.exp()).tanh() @ self.down
        self.total += y.sum(0)
        return y, x.argmax(1) + 1


def twins():
    model, twin = Gated(), Gated()
    twin.load_state_dict(model.state_dict())
    return model, twin


def test_it_compiles_and_calls_and_hoists(capsys):
    (model, twin), x = twins(), randn(3, 8)
    program = tw.compile(model, (x,), target="abacus", verbose=True)
    for _ in range(2):
        assert_close(program(x), twin(x))
        assert_close(model.total, twin.total)
        assert capsys.readouterr().out.startswith("matmul [3, 5]\nmatmul [3, 8]\n")
        for each in model, twin:
            each.up.data -= 1
    main, _, others = program.ir("hoisted").partition("func.return")
    assert "ttir.matmul" in main and "ttir.tanh" not in main and "ttir.exp" not in main
    assert "the abacus only adds and multiplies" in others and "the abacus has only f32" in others


def test_it_saves_with_its_options(tmp_path):
    (model, twin), x = twins(), randn(3, 8)
    tw.compile(model, (x,), target="abacus", verbose=True).save(path := tmp_path / "gated.tw")
    assert_close(tw.load(path)(x), twin(x))
    np.save(tmp_path / "x.npy", x.numpy())
    command = [sys.executable, "-m", "tilewright", "run", path, "-i", tmp_path / "x.npy"]
    assert "matmul [3, 8]" in subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    assert "matmul" not in subprocess.check_output(
        [*command, "--target", "abacus"], text=True, stderr=subprocess.STDOUT
    )
    assert "matmul" in subprocess.check_output(
        [*command, "--target", "abacus", "--verbose"], text=True, stderr=subprocess.STDOUT
    )


def test_it_takes_dynamic_shapes_and_torch_compile():
    def function(x):
        return (x * x + x).cumsum(0) * 2

    program = tw.compile(function, (randn(4, 2),), target="abacus", dynamic_shapes=[{0: Dim("rows")}])
    compiled = torch.compile(function, backend="tilewright", options={"target": "abacus"})
    for x in randn(4, 2), randn(9, 2):
        assert_close(program(x), function(x))
        assert_close(compiled(x), function(x))


def test_it_trains():
    model, twin = nn.Linear(8, 2), nn.Linear(8, 2)
    twin.load_state_dict(model.state_dict())
    x, y, optimizer = randn(5, 8), randn(5, 2), torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    step = tw.compile_step(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.1, 0.9), (x, y), target="abacus")
    for _ in range(3):
        optimizer.zero_grad()
        (loss := nn.MSELoss()(twin(x), y)).backward()
        optimizer.step()
        assert_close(step(x, y), loss.detach())
    assert_close(model.weight, twin.weight)


def test_it_generates():
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=64, initializer_range=1.0
    )
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 14, 15, 9]])
    asked = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert_close(tw.generate(model, prompt, target="abacus", **asked), model.generate(prompt, **asked))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"target": "abacus", "policy": "dram"}, "policy is for a card, and the target is the abacus"),
        ({"verbose": True}, "verbose is for the abacus, and the target is the CPU"),
        ({"target": "abacus", "verbose": "yes"}, "verbose must be one of False, True"),
        ({"target": "slide-rule"}, "the targets are: cpu, n150, .*, amdgpu, openmp, raja, verilog, abacus"),
        ({"target": "missing"}, "cannot be loaded: ModuleNotFoundError"),
        ({"target": "no_target"}, "must be a subclass of"),
    ],
)
def test_refusals(keywords, words):
    with pytest.raises(tw.Error, match=words):
        tw.compile(torch.neg, (randn(2),), **keywords)


def test_it_offers_no_more_than_it_has(tmp_path):
    program = tw.compile(torch.neg, (randn(2),), target="abacus")
    with pytest.raises(tw.Error, match="the target abacus has no report"):
        program.report()
    with pytest.raises(tw.Error, match="for the abacus, emit writes nothing"):
        program.emit(tmp_path)


def test_a_device_is_given_only_its_own_buffers(monkeypatch):
    """Two programs of one model prepare the same weights, each on a device of its own."""
    from abacus import AbacusDevice

    owners, allocate, launch = {}, AbacusDevice.allocate, AbacusDevice.launch

    def recording(device, count):
        buffer = allocate(device, count)
        owners[id(buffer.obj)] = device, buffer
        return buffer

    def checking(device, kernel, buffers):
        assert {owners.get(id(each.obj), [device])[0] for each in buffers} == {device}
        launch(device, kernel, buffers)

    monkeypatch.setattr(AbacusDevice, "allocate", recording)
    monkeypatch.setattr(AbacusDevice, "launch", checking)
    w, x = randn(4), randn(4)
    for program in [tw.compile(lambda x: x * w.sin(), (x,), target="abacus") for _ in range(2)]:
        assert_close(program(x), x * w.sin())
