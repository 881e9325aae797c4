"""The backward ops against autograd's, through a step of plain SGD and through ``torch.compile``."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from training.tasks import TASKS, mlp

import tilewright as tw


class Of(nn.Module):
    """A layer whose input is trained too."""

    def __init__(self, layer, *inputs):
        super().__init__()
        self.layer, self.inputs = layer, nn.ParameterList(inputs)

    def forward(self, _):
        return self.layer(*self.inputs)


class First(nn.Module):
    def forward(self, results):
        return results[0]


def attention(**settings):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **settings)


def bags(mode, **settings):
    indices, offsets = torch.tensor([0, 2, 2, 1, 4, 2]), torch.tensor([0, 2, 2, 6])
    return lambda table, weights=None: F.embedding_bag(
        indices, table, offsets, mode=mode, per_sample_weights=weights, **settings
    )


def sampled(mode, padding):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners=False)


class CausalEncoder(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 1)

    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


def image(channels=4):
    return randn(2, channels, 9, 8)


def heads(shared=4):
    return randn(2, 4, 6, 8), randn(2, shared, 6, 8), randn(2, shared, 6, 8)


LAYERS = {
    "conv": lambda: Of(nn.Conv2d(4, 5, 3, padding=1), image()),
    "conv, strided and dilated": lambda: Of(nn.Conv2d(4, 5, (3, 2), (2, 3), (2, 0), (2, 1)), image()),
    "conv, past its last window": lambda: Of(nn.Conv2d(4, 3, 1, 2), image()),
    "conv, grouped": lambda: Of(nn.Conv2d(4, 6, 3, 2, groups=2), image()),
    "conv, depthwise": lambda: Of(nn.Conv2d(4, 4, 3, padding=1, groups=4), image()),
    "conv, many channels": lambda: Of(nn.Conv2d(40, 70, 3, padding="same"), image(40)),
    "conv, transposed": lambda: Of(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), image()),
    "conv1d": lambda: Of(nn.Conv1d(3, 4, 3, 2, 1), randn(2, 3, 11)),
    "conv3d": lambda: Of(nn.Conv3d(2, 3, 2, (1, 2, 1)), randn(2, 2, 3, 5, 4)),
    "max pool, with ties": lambda: Of(nn.MaxPool2d(3, 2, 1), image().round()),
    "max pool, ceil and dilated": lambda: Of(nn.MaxPool2d((2, 3), (3, 2), (0, 1), (2, 1), ceil_mode=True), image()[0]),
    "max pool, 1-D": lambda: Of(nn.MaxPool1d(2), randn(2, 3, 7)),
    "max pool, large": lambda: Of(nn.MaxPool2d((9, 8)), image()),
    "average pool": lambda: Of(nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), image()),
    "average pool, 3-D": lambda: Of(nn.AvgPool3d(2, (1, 2, 3), divisor_override=3), randn(2, 2, 3, 5, 6)),
    "adaptive pool": lambda: Of(nn.AdaptiveAvgPool2d((3, 3)), image()),
    "batch norm": lambda: Of(nn.BatchNorm2d(4), image()),
    "batch norm, in eval": lambda: Of(nn.BatchNorm1d(4, affine=False).eval(), randn(5, 4)),
    "layer norm": lambda: Of(nn.LayerNorm((9, 8)), image()),
    "layer norm, of one row": lambda: Of(nn.LayerNorm(7), randn(7)),
    "group norm": lambda: Of(nn.GroupNorm(2, 4), image()),
    "rms norm": lambda: Of(nn.RMSNorm(8), image()),
    "attention, causal": lambda: Of(attention(is_causal=True, scale=0.3), *heads()),
    "attention, shared heads": lambda: Of(attention(enable_gqa=True), *heads(2)),
    "attention, a row masked": lambda: Of(attention(attn_mask=torch.ones(6, 6).tril(-1).bool()), *heads()),
    "silu and mish": lambda: Of(nn.Sequential(nn.SiLU(), nn.Mish()), randn(3, 5)),
    "weight norm": lambda: Of(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2)), randn(2, 3, 5)),
    "lstm": lambda: Of(nn.Sequential(nn.LSTM(3, 4), First()), randn(2, 2, 3)),
    "embedding": lambda: Of(lambda table: F.embedding(torch.tensor([[0, 2, 2], [1, 4, 2]]), table, 1), randn(5, 3)),
    "bags, weighted": lambda: Of(bags("sum", padding_idx=1), randn(5, 3), randn(6)),
    "bags, averaged": lambda: Of(bags("mean", padding_idx=1, include_last_offset=True), randn(5, 3)),
    "bags, largest": lambda: Of(bags("max"), randn(5, 3)),
    "grid sample": lambda: Of(sampled("bilinear", "reflection"), image(), randn(2, 3, 2, 2)),
    "grid sample, bicubic": lambda: Of(sampled("bicubic", "border"), image(), randn(2, 3, 2, 2)),
    "grid sample, 3-D": lambda: Of(sampled("bilinear", "zeros"), randn(1, 2, 3, 4, 5), randn(1, 2, 2, 3, 3) / 2),
    "bilinear": lambda: Of(nn.Bilinear(3, 4, 5), randn(6, 3), randn(6, 4)),
    "batch norm, averaging": lambda: Of(nn.Sequential(*[nn.BatchNorm2d(4, momentum=None)] * 2), image()),
    "new constants": lambda: Of(lambda x: x * torch.Tensor([1, 2]) * torch.from_numpy(np.float32([3, 4])), randn(2)),
    "labels as bytes": lambda: Of(lambda x: F.cross_entropy(x, torch.tensor([2, 0], dtype=torch.uint8)), randn(2, 3)),
    "transformer, masked": lambda: Of(CausalEncoder(), randn(2, 4, 8)),
}
ON_A_CARD = {"target": "n150", "device": "sim", "activation_dtype": "f32"}


@pytest.mark.sample(*(f"{name}-cpu" for name in LAYERS), "conv, transposed-card", "conv, strided and dilated-card")
@pytest.mark.parametrize("keywords", [{}, ON_A_CARD], ids=["cpu", "card"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_gradients(name, keywords):
    ours, x = LAYERS[name](), torch.zeros(1)
    theirs = copy.deepcopy(ours)
    seed = torch.randn_like(copy.deepcopy(ours)(x))
    step = tw.compile_step(
        ours, lambda y, seed: (y * seed).sum(), torch.optim.SGD(ours.parameters(), 1), (x, seed), **keywords
    )
    step(x, seed)
    step.sync()
    theirs(x).backward(seed)
    torch.optim.SGD(theirs.parameters(), 1).step()
    assert_close(
        ours.state_dict(), theirs.state_dict(), atol=0.05 if keywords else 1e-4, rtol=1e-2 if keywords else 1e-4
    )


@pytest.fixture
def compiled():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tilewright runs this eagerly")
        yield lambda model, **options: torch.compile(model, backend="tilewright", options=options)


@pytest.mark.sample("mlp")
@pytest.mark.parametrize("task", TASKS)
def test_both_passes_compile_under_torch_compile(task, compiled):
    ours, batch, loss = TASKS[task]()
    theirs = copy.deepcopy(ours)
    forwards = compiled(ours), theirs
    for size in None, 3:
        x, y = (each[:size] for each in batch())
        for forward in forwards:
            loss(forward(x), y).backward()
        assert_close(*([[each.grad for each in model.parameters()], model.state_dict()] for model in (ours, theirs)))


def test_running_statistics_a_kept_graph_and_a_second_derivative(compiled):
    def derivatives(model, forward):
        (loss := forward(x).square().mean()).backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        return [each.grad for each in model.parameters()], model.state_dict()

    ours, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh()), randn(4, 2, 5, 5, requires_grad=True)
    theirs = copy.deepcopy(ours)
    with pytest.warns(UserWarning, match="a second derivative is not compiled"):
        assert_close(derivatives(ours, compiled(ours)), derivatives(theirs, theirs))


def test_dropout_is_seeded_and_refuses_a_second_derivative(compiled):
    def dropped(seed):
        torch.manual_seed(seed)
        return forward(x)

    forward, x = compiled(lambda x: F.dropout(x, 0.5) * x), torch.ones(200, requires_grad=True)
    assert torch.equal(dropped(1), dropped(1)) and not torch.equal(dropped(1), dropped(2))
    assert_close(torch.autograd.grad(dropped(1).sum(), x)[0], 2 * dropped(1))
    with pytest.raises(tw.Error, match=r"(?s)second derivative.*force_eager"):
        torch.autograd.grad(dropped(1).sum(), x, create_graph=True)
    with torch.compiler.set_stance("force_eager"):
        assert torch.autograd.grad(dropped(1).sum(), x, create_graph=True)[0].requires_grad


@pytest.mark.parametrize("function", [lambda x: x.T + 1, lambda x: x.T.sigmoid()], ids=["transposed", "saved"])
def test_a_result_may_be_written(function, compiled):
    def gradient(function):
        return torch.autograd.grad(function(x).mul_(x.T).sum(), x)

    x = randn(3, 4, requires_grad=True)
    assert_close(gradient(compiled(function)), gradient(lambda x: function(x).clone()))


def test_a_backward_op_that_is_lacking_runs_eagerly(compiled):
    def filled(x):
        return (x * 2).index_fill(0, torch.tensor([1, 1]), x[0] * 3).square().sum()

    x = randn(4, requires_grad=True)
    with pytest.warns(UserWarning, match="_unique"):
        assert_close(torch.autograd.grad(compiled(filled)(x), x), torch.autograd.grad(filled(x), x))


def test_a_random_slope_is_the_same_in_both_passes(compiled):
    y = compiled(lambda x: F.rrelu(x, 0.1, 0.4, training=True))(x := randn(200, requires_grad=True))
    (slopes,) = torch.autograd.grad(y.sum(), x)
    assert_close(slopes * x, y)
    assert (slopes[x > 0] == 1).all() and 0.1 <= slopes[x < 0].min() < 0.2 < 0.3 < slopes[x < 0].max() <= 0.4


def test_both_passes_for_a_card(compiled):
    model, batch, loss = mlp()
    (x, y), forward = batch(), compiled(model, target="n150", device="sim")
    ours, theirs = (torch.autograd.grad(loss(each(x), y), [*model.parameters()]) for each in (forward, model))
    assert_close(ours, theirs, atol=2e-3, rtol=0.02)


def test_a_result_that_is_not_used_gives_no_gradient(compiled):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.spare = nn.Linear(3, 4, bias=False), nn.Linear(4, 2)

        def forward(self, x):
            return (y := self.body(x)).tanh(), self.spare(y), y.square().sum(1).sqrt()

    ours, x = Heads(), randn(5, 3) * torch.arange(5)[:, None]  # the last result has no finite slope at the first row
    theirs = copy.deepcopy(ours)
    forwards = compiled(ours), theirs
    for used in 1, 2:
        for forward in forwards:
            sum(each.sum() for each in forward(x)[:used]).backward()
        assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)))


def _penalty(forward, x):
    mean, spread = forward(x)
    (slope,) = torch.autograd.grad((mean * spread).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def _checkpointed(forward, x):
    (y := forward(x)).sum().backward()
    return x.grad - y


PARTLY_EAGER = {
    "a second derivative of views": (lambda x: x.sin().chunk(2), _penalty),
    "an op with no derivative": (lambda x: torch.special.zeta(x.exp() + 1, 2) * 2, lambda forward, x: forward(x)),
    "a batched backward pass": (
        lambda x: x.sin() * 2,
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ),
    "a checkpoint with dropout": (lambda x: checkpoint(F.dropout, x, use_reentrant=False), _checkpointed),
}


@pytest.mark.parametrize("name", PARTLY_EAGER)
def test_what_cannot_be_compiled_still_works(name, compiled):
    function, use = PARTLY_EAGER[name]
    with pytest.warns(UserWarning, match="runs this eagerly"):
        ours = use(compiled(function), torch.ones(40, requires_grad=True))
    assert_close(ours, use(function, torch.ones(40, requires_grad=True)))


def test_a_model_of_several_buckets_compiles_under_ddp(compiled, tmp_path, monkeypatch):
    calls, call = [], tw.Program.__call__
    monkeypatch.setattr(tw.Program, "__call__", lambda *args: calls.append(None) or call(*args))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ours, x = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600)), randn(4, 6)
    theirs = copy.deepcopy(ours)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(compiled(ours), bucket_cap_mb=1)(x).mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    theirs(x).mean().backward()
    assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)))
    assert len(calls) > 2
