"""Recurrent layers, which are loops whatever their length."""

import copy
import re

import pytest
import torch
from oracle import assert_matches_torch, run_emitted
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7),
    "lstm_projected": lambda: nn.LSTM(5, 7, proj_size=3, batch_first=True, **DEEP),
    "lstm_projected_without_bias": lambda: nn.LSTM(5, 7, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 7, dropout=0.5, **DEEP),
    "gru_without_bias": lambda: nn.GRU(5, 7, bias=False, batch_first=True),
    "tanh": lambda: nn.RNN(5, 7, num_layers=3),
    "relu": lambda: nn.RNN(5, 1, nonlinearity="relu", bidirectional=True),
}


def state_for(model, *batch):
    count = model.num_layers * (1 + model.bidirectional)
    h, c = (randn(count, *batch, width) for width in (model.proj_size or model.hidden_size, model.hidden_size))
    return (h, c) if isinstance(model, nn.LSTM) else h


def eager(model, *args):
    with torch.no_grad():
        return model(*args)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    model = LAYERS[name]().eval()
    program = assert_matches_torch(model, randn(4, 3, 5), state_for(model, 4 if model.batch_first else 3))
    assert program.ir().count("scf.while") == model.num_layers


@pytest.mark.parametrize("shape", [(6, 5), (1, 5), (1, 1, 5), (3, 0, 5)])
def test_no_batch_one_step_and_an_empty_batch(shape):
    assert_matches_torch(nn.LSTM(5, 7, bidirectional=True), randn(shape))


def test_no_steps_are_refused_as_in_eager():
    with pytest.raises(tw.Error):
        tw.compile(nn.GRU(5, 7), (randn(0, 2, 5),))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_types(dtype):
    model, x = nn.LSTM(5, 7, **DEEP).to(dtype), randn(9, 2, 5).to(dtype)
    y, (h, c) = eager(copy.deepcopy(model).double(), x.double())
    assert_close(tw.compile(model, (x,))(x), (y.to(dtype), (h.to(dtype), c.to(dtype))))


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_autocast(kind):
    model, x = kind(5, 7), randn(4, 2, 5)
    with torch.autocast("cpu"), torch.backends.mkldnn.flags(enabled=False):
        assert_matches_torch(model, x, rtol=0, atol=0.03)


@pytest.mark.parametrize("weight_dtype", ["bf16", "int8"])
def test_narrow_weights(weight_dtype):
    model, x = nn.GRU(5, 7, bidirectional=True), randn(4, 2, 5)
    program = tw.compile(model, (x,), weight_dtype=weight_dtype)
    assert_close(program(x), eager(model, x), rtol=0, atol=0.02)
    assert re.search(r"func private @body.*x(bf16|i8)>", program.ir("fused"))


def test_the_ir_does_not_grow_with_the_length():
    model = nn.LSTM(5, 7, **DEEP)
    short, long = (tw.compile(model, (randn(length, 2, 5),)).ir() for length in (3, 3000))
    assert short.count("\n") == long.count("\n")


def test_a_step_neither_packs_weights_nor_copies_the_outputs():
    program = assert_matches_torch(model := nn.LSTM(5, 32, bidirectional=True), x := randn(50, 2, 5))
    body, main = (
        re.search(rf"func (private )?@{name}.*?\n  }}", program.ir("vector"), re.S)[0] for name in ("body", "main")
    )
    assert "@contract" in body
    assert "@pack" not in body + main
    assert not re.search(rf"memref.copy.*<{50 * 2 * 64 * 4}xi8>", body)
    model.weight_hh_l0_reverse.data.neg_()
    assert_close(program(x), eager(model, x))


@pytest.mark.parametrize(("kind", "batch_first"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_dynamic_length_and_batch(kind, batch_first, tmp_path):
    model, sizes = kind(5, 7, batch_first=batch_first, **DEEP), {0: Dim("rows", min=1), 1: Dim("columns", min=1)}
    program = tw.compile(model, (randn(4, 3, 5),), dynamic_shapes=[sizes])
    assert "param.assume" not in program.ir()
    program.save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    for x in randn(9, 2, 5), randn(1, 1, 5):
        assert_close(loaded(x), eager(model, x))


def test_max_iterations_is_not_for_these_loops():
    model, x = nn.GRU(5, 7), randn(9, 2, 5)
    assert_close(tw.compile(model, (x,), max_iterations=2)(x), eager(model, x))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_export():
    model, x = nn.LSTM(5, 7, **DEEP), randn(4, 3, 5)
    program = tw.compile(torch.export.export(model, (x,)))
    assert "scf.while" in program.ir()
    assert_close(program(x), eager(model, x))


@pytest.mark.filterwarnings("error:tilewright runs this eagerly")
def test_torch_compile():
    model = nn.LSTM(5, 7, batch_first=True, bidirectional=True)
    with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():
        compiled = torch.compile(lambda x: model(x), backend="tilewright", fullgraph=True)
        for x in randn(2, 4, 5), randn(2, 6, 5):
            assert_close(compiled(x), model(x), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_torch_form(dtype):
    model, x = nn.GRU(5, 7, bidirectional=True).to(dtype), randn(4, 3, 5).to(dtype)
    program, arrays = tw.compile(model, (x,)), [each.detach().numpy() for each in (x, *model.parameters())]
    assert_close(tuple(map(torch.from_numpy, run_emitted(program.ir("torch"), arrays))), program(x))


def test_dropout_in_training():
    program = assert_matches_torch(nn.GRU(5, 7, num_layers=2, dropout=1.0).train(), randn(3, 2, 5))
    assert program.ir().count("scf.while") == 2


def gradients(model, run, x, state):
    x, state = tree_map(lambda each: each.clone().requires_grad_(), (x, state))
    results = tree_leaves(run(x, state))
    loss = sum((each * torch.arange(each.numel()).cos().reshape(each.shape)).sum() for each in results)
    return results, torch.autograd.grad(loss, [x, *tree_leaves(state), *model.parameters()])


@pytest.mark.filterwarnings("error:tilewright runs this eagerly")
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_under_torch_compile(name):
    model = LAYERS[name]().eval().double()
    x, state = tree_map(torch.Tensor.double, (randn(4, 3, 5), state_for(model, 4 if model.batch_first else 3)))
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(lambda *args: model(*args), backend="tilewright", fullgraph=True)
        assert_close(gradients(model, compiled, x, state), gradients(model, model, x, state))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_step_serves_every_length(kind, monkeypatch):
    model = kind(5, 7, batch_first=True, **DEEP)
    twin, loss_fn = copy.deepcopy(model), lambda outputs, target: (outputs[0] - target).square().mean()
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    example, sizes = (randn(3, 6, 5), randn(3, 6, 14)), [{0: Dim("batch"), 1: Dim("length")}] * 2
    step = tw.compile_step(model, loss_fn, torch.optim.SGD(model.parameters(), 0.5), example, dynamic_shapes=sizes)
    monkeypatch.setattr("tilewright.targets.cpu.target.Cpu.build", None)
    for batch, length in (3, 6), (2, 9), (4, 40), (2, 2):
        x, target = randn(batch, length, 5), randn(batch, length, 14)
        optimizer.zero_grad()
        (loss := loss_fn(twin(x), target)).backward()
        optimizer.step()
        assert_close(step(x, target), loss.detach())
    assert_close(model.state_dict(), twin.state_dict())


def test_a_second_derivative():
    model = nn.GRU(2, 3)

    def curvature(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), x)[0]

    assert_matches_torch(curvature, randn(3, 1, 2))


@pytest.mark.parametrize("name", ["lstm", "lstm_projected", "gru"])
def test_a_card_runs_every_step_itself(name):
    model, x = LAYERS[name]().eval(), randn(3, 2, 5)
    program = tw.compile(model, (x,), target="n150", device="sim")
    assert "@host_" not in program.ir("hoisted")
    assert_close(program(x), eager(model, x), rtol=0, atol=0.03)


def test_a_card_with_a_dynamic_length_and_halves():
    model, x = nn.GRU(5, 7, batch_first=True).bfloat16(), randn(2, 4, 5).bfloat16()
    program = tw.compile(model, (x,), dynamic_shapes=[{1: Dim("length", min=1, max=8)}], target="n150", device="sim")
    assert_close(program(x[:, :1]), eager(model, x[:, :1]), rtol=0, atol=0.03)
