"""What must be exact is so on a card, and the rest stays in bf16. Inputs are any f32, and eager is the oracle."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tenstorrent.real_ttnn import needs_ttnn
from torch import nn, tensor

import tilewright as tw
from tilewright.targets.tenstorrent.mock.judge import Judge
from tilewright.targets.tenstorrent.summary import summary_of

torch.manual_seed(0)
LOWEST = torch.finfo(torch.float32).min
UNIT, WIDE, NORMAL = torch.rand(8, 40), torch.rand(8, 40) * 2000 - 1000, torch.randn(8, 40)
NEAR_ONE = 1 - torch.rand(8, 40) * 2e-3
CLOSE = 5 + torch.rand(8, 40) * 0.01
MASK = (torch.arange(700) < tensor([[515], [333], [699]])).float()
FREQUENCIES = 1e4 ** -(torch.arange(16) / 16)
TABLE, EDGES = torch.randn(1001, 8), torch.linspace(0, 1, 777)
BETAS, PROJECTION = torch.linspace(1e-4, 0.02, 1000), torch.randn(40, 16) * 30
IMAGE, THETA = torch.randn(1, 2, 320, 320), tensor([[[0.91, 0.13, 0.02], [-0.11, 0.87, 0.03]]])


def lerp_table(x):
    place = x * 999
    low = place.floor()
    return torch.lerp(TABLE[low.long()], TABLE[low.long() + 1], (place - low)[..., None])


def rotary(positions, x):
    angles = FREQUENCIES[:, None] @ positions[None]
    return x * angles.cos().T + x.flip(-1) * angles.sin().T


def unmasked_rows(mask):
    additive = (1 - mask) * LOWEST
    return additive == LOWEST, (additive + mask).softmax(-1)


def relative_bucket(positions):
    distance = (positions[:, None] - positions).abs().float().clamp(min=1)
    return (torch.log(distance / 8) / math.log(128 / 8) * 8.3).long()


def linear_bias(x, mask):
    return F.scaled_dot_product_attention(x[:, :, :4], x, x, (mask.cumsum(-1) - 1).expand(1, 1, 4, -1) / 2)


PROGRAMS = {
    "a cast to an integer": (lambda x: (x * 1000).long(), UNIT),
    "a cast to bytes": (lambda x: (x * 255 + 0.5).clamp(0, 255).to(torch.uint8), UNIT),
    "floor": (lambda x: x.floor().T, WIDE),
    "round": (lambda x: (x / 0.7).round(), WIDE),
    "floor division": (lambda x: x // 3, WIDE),
    "a remainder": (lambda x: (x * 3) % 7, WIDE),
    "fmod": (lambda x: x.fmod(1.5), WIDE),
    "a fraction": (lambda x: x.frac(), WIDE),
    "a wrapped phase": (lambda x: x - 2 * math.pi * (x / (2 * math.pi)).round(), WIDE),
    "fake quantization": (lambda x: (x / 0.013).round().clamp(-128, 127) * 0.013 - x, NORMAL),
    "a table between its rows": (lerp_table, UNIT),
    "a count of flags": (lambda m: (m > 0).float().sum(-1), MASK),
    "a length as an index": (lambda m: TABLE[m.sum(-1).long()], MASK),
    "a count by a product": (lambda m: (m @ m.T).long(), MASK),
    "a count by a pool": (lambda m: (F.avg_pool1d(m, 350) * 350 + 0.5).int(), MASK),
    "positions from a mask": (lambda m: TABLE[(m.cumsum(-1) * m).long()], MASK),
    "distances between positions": (lambda p: (p.float()[:, None] - p.float()).abs(), torch.arange(5000, 5040)),
    "buckets of distances": (relative_bucket, torch.arange(0, 400, 7)),
    "bucketize": (lambda x: torch.bucketize(x * 0.9, EDGES), UNIT),
    "searchsorted": (lambda w, u: torch.searchsorted((w / w.sum(-1, True)).cumsum(-1), u), UNIT, torch.rand(8, 99)),
    "a histogram": (lambda x: torch.histc(x * 2, 400, 0, 2), UNIT),
    "a large angle": (torch.sin, WIDE),
    "timesteps": (lambda t: torch.cat([(a := t[:, None] * 1000 * FREQUENCIES).sin(), a.cos()], -1), UNIT[0]),
    "angles from a mask": (lambda m: (m.cumsum(-1)[..., None] * FREQUENCIES).cos(), MASK),
    "rotary angles": (rotary, torch.arange(3000.0, 3008), NORMAL[:, :16]),
    "Fourier features": (lambda x: (2 * math.pi * x @ PROJECTION).sin(), UNIT),
    "an affine grid": (
        lambda x, t: F.grid_sample(x, F.affine_grid(t, [1, 2, 9, 9], False), align_corners=False),
        IMAGE,
        THETA,
    ),
    "the nearest pixel": (
        lambda x, g: F.grid_sample(x, g.tanh(), "nearest", align_corners=True),
        IMAGE,
        NORMAL.reshape(1, 8, 20, 2),
    ),
    "a threshold": (lambda x: x > 0.999, NEAR_ONE),
    "two inputs compared": (lambda x, y: x >= y, CLOSE, CLOSE.flip(0)),
    "equality": (lambda x: x == 301, torch.arange(290.0, 310)),
    "isclose": (lambda x, y: torch.isclose(x, y, 1e-3), CLOSE, CLOSE.flip(0)),
    "the sign of a difference": (lambda x: ((x - 5.005).sign(), (x - 5.005).tanh() * 2 > 0), CLOSE),
    "whether anything changed": (lambda x, y: (x - y).abs().sum(-1) > 0, CLOSE, CLOSE + 1e-4),
    "a confident sigmoid": (lambda x: (x + 7).sigmoid() > 0.999, NORMAL),
    "a mask from a length": (lambda n: torch.arange(700) < n[:, None], tensor([515.0, 333])),
    "the largest's place": (lambda x: x == x.amax(-1, True), CLOSE),
    "argmax": (lambda x: (x * 3 + 1).argmax(-1), CLOSE),
    "topk": (lambda x: x.log_softmax(-1).topk(5).indices, CLOSE),
    "the nearest point": (lambda x, y: torch.cdist(x, y).argmin(-1), CLOSE[:, :3], CLOSE.reshape(-1, 4)[:20, 1:]),
    "a clamped logarithm": (lambda p: (1 - p.clamp(max=1 - 1e-6)).log(), NEAR_ONE.round(decimals=3)),
    "log1p": (lambda p: (-p * (1 - 1e-5)).log1p(), NEAR_ONE),
    "a logarithm near one": (torch.log, NEAR_ONE),
    "logit": (lambda p: p.logit(1e-6), NEAR_ONE),
    "atanh": (lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6).atanh(), NORMAL),
    "acos": (lambda x: x.clamp(max=1 - 1e-7).acos(), NEAR_ONE),
    "acosh": (lambda x: (2 - x).acosh(), NEAR_ONE),
    "a sine from a cosine": (lambda x: (1 - x * x).sqrt(), NEAR_ONE),
    "odds": (lambda p: p / (1 - p + 1e-8), NEAR_ONE),
    "a margin that is scaled": (lambda p: (1 - p.clamp(max=1 - 1e-4)) * 1e4, UNIT + 1),
    "a squashed density": (lambda u: (1 - (u + 2).tanh() ** 2 + 1e-6).log(), NORMAL.clamp(-2, 2)),
    "cross entropy": (
        lambda z, y: F.binary_cross_entropy((z + 6).sigmoid(), y, reduction="none"),
        NORMAL,
        UNIT.round(),
    ),
    "a narrow range scaled to one": (lambda x: 1 / (x.amax(-1) - x.amin(-1) + 1e-8), CLOSE),
    "a noise schedule": (lambda t: (1 - (1 - BETAS).cumprod(0)[t]).sqrt(), torch.arange(4)),
    "a long product": (lambda b: (1 - b).cumprod(0)[:100], BETAS),
    "a decay to a power": (lambda x, t: 1 - x**t, NEAR_ONE, WIDE.abs() + 500),
    "what is left of one": (lambda x: (1 - (x / 30).cos(), (x / 999).exp() - 1), UNIT),
    "an epsilon taken back": (lambda x: (x + 1e-3) - x, UNIT),
    "the padding of a mask": (lambda m: 700 - m.sum(-1), MASK[2:]),
    "a soft edge": (lambda n: (torch.arange(700.0) - n[:, None]).clamp(0, 1), tensor([512.0, 384])),
    "the nearest of many": (lambda x, y: torch.cdist(x, y).argmin(-1), torch.randn(300, 16), torch.randn(200, 16)),
    "a bias by position": (linear_bias, torch.randn(1, 1, 700, 32), torch.ones(1, 700)),
    "the lowest float as a mask": (unmasked_rows, MASK),
    "two masks of the lowest float": (
        lambda x: x.masked_fill(x > 0, LOWEST).clamp(min=LOWEST).add(x).softmax(-1),
        NORMAL.abs(),
    ),
    "halves": (lambda x: (x * 3).long(), WIDE.half()),
    "bfloat16 itself": (lambda x: (x * 0.37 + 0.21).long(), WIDE.bfloat16()),
}
WHOLE = ("floor", "round", "floor division", "a count of flags", "a histogram", "distances between positions")


class Module(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)

    def forward(self, *args):
        return self.run(self, *args)


def compiled(model, *args, target="n150", **options):
    return tw.compile(model, args, target=target, device="sim", **options)


def assert_near(actual, expected, tolerance=0.02):
    """Floats are within a share of the largest, and the rest are equal."""
    for ours, theirs in zip(*(x if isinstance(x, tuple) else [x] for x in (actual, expected)), strict=True):
        atol = tolerance * theirs.abs().max().item() if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs.detach(), rtol=0, atol=atol)


def rows(program, **wanted):
    return [op for op in program.report().to_json()["ops"] if wanted.items() <= op.items()]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_what_eager_does(name):
    function, *args = PROGRAMS[name]
    program = compiled(function, *args)
    assert_near(program(*args), function(*args), 0 if name in WHOLE else 0.02)
    assert not summary_of(program._artifact.module).round_trips or args[0] is IMAGE  # which the host gathers from


@pytest.mark.parametrize("options", [{"target": "p150"}, {"const_eval": "device"}, {"const_eval": "off"}], ids=str)
@pytest.mark.parametrize("name", ["a noise schedule", "timesteps", "positions from a mask"])
def test_whatever_the_options(name, options):
    function, *args = PROGRAMS[name]
    assert_near(compiled(function, *args, **options)(*args), function(*args))


def test_a_margin_is_still_there_in_the_result():
    assert compiled(lambda p: p.clamp(1e-4, 1 - 1e-4).T, UNIT)(UNIT + 1).max() == tensor(1 - 1e-4)


def test_a_sink_within_a_loop():
    text = """func.func @main(%x: tensor<8xf32>, %which: tensor<i32>) -> tensor<8xf32> {
      %y = stablehlo.multiply %x, %x : tensor<8xf32>
      %z = "stablehlo.case"(%which) ({ stablehlo.return %x : tensor<8xf32> }, {
        %s = stablehlo.sine %y : tensor<8xf32>
        stablehlo.return %s : tensor<8xf32> }) : (tensor<i32>) -> tensor<8xf32>
      return %z : tensor<8xf32> }"""
    x = WIDE[0, :8] / 20
    assert_near(compiled(text)(x, tensor(1, dtype=torch.int32)), (x * x).sin())


def network(tail, width=40, bias=0.0):
    body = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, width))
    nn.init.constant_(body[2].bias, bias)
    body[2].weight.data /= 2
    return Module(lambda self, x: tail(self.body(x)), body=body, after=nn.Linear(40, 40))


GRID = torch.rand(1, 8, 20, 2) * 1.8 - 0.9
TAILS = {
    "cross entropy": (lambda z: F.binary_cross_entropy(z.sigmoid(), UNIT.round(), reduction="none"), 7.0),
    "a squashed density": (lambda u: (1 - u.tanh() ** 2 + 1e-6).log(), 4.0),
    "a flow": (lambda h: F.grid_sample(IMAGE, GRID + h.reshape(GRID.shape) / 100, align_corners=False), 0.0),
    "a phase": (lambda h: (WIDE + h).sin(), 0.0),
    "durations": (lambda h: (h / 4).round().clamp(min=1).flatten().cumsum(0).long(), 28.0),
    "a count by a product": (lambda h: ((h > 0).float().reshape(1, -1) @ (UNIT < 0.95).float().flatten()).long(), 7.0),
    "a hidden score": (lambda h: ((s := h.masked_fill(NORMAL > 0, LOWEST)).softmax(-1), (s == LOWEST).sum()), 0.0),
    "a running phase": (lambda h: (h / 9).flatten().cumsum(0).sin(), 1.0),
    "a small angle": (lambda h: F.cosine_similarity(h[:4], h[4:]).acos(), 0.7),
    "a small sine": (lambda h: (1 - F.cosine_similarity(h[:4], h[4:]) ** 2).sqrt(), 0.7),
    "a count": (lambda h: (h > 0).float().sum().long() - (h[:, :3] > 0).sum(), 7.0),
}


@pytest.mark.parametrize("name", TAILS)
def test_after_layers_that_stay_in_bf16(name):
    model = network(TAILS[name][0], bias=TAILS[name][1])
    program = compiled(model, NORMAL)
    assert_near(program(NORMAL), model(NORMAL))
    assert [op["format"] for op in rows(program, op="ttnn.linear")] == ["bf16"] * 2


@needs_ttnn
@pytest.mark.parametrize("name", TAILS)
def test_ttnn_accepts_the_mixed_formats(name):
    lowered = compiled(network(TAILS[name][0]), NORMAL)._artifact
    with Judge(lowered.chip.architecture) as judge:
        assert lowered.check(judge) is None


@pytest.mark.parametrize(
    "tail",
    [
        F.leaky_relu,
        F.elu,
        F.softplus,
        F.hardswish,
        F.normalize,
        lambda h: h.log_softmax(-1),
        lambda h: h.argmax(-1),
        lambda h: h / (h.std(-1, keepdim=True) + 1e-5),
        lambda h: (h * 16).round() / 16,
        lambda h: h.masked_fill(NORMAL > 0, LOWEST).softmax(-1),
    ],
)
def test_an_estimate_is_left_in_bf16(tail):
    program = compiled(network(tail), NORMAL)
    assert {op["format"] for op in rows(program, runs_on="card")} - {"float32", "int64"} == {"bf16"}
    assert {op["op"] for op in rows(program, runs_on="host")} <= {"ttir.argmax"}


def test_between_layers_it_stays_on_the_card_and_the_report_says_why():
    model = network(lambda z: (1 - z.sigmoid()).log(), bias=7.0)
    model = nn.Sequential(model, model.after)
    program = compiled(model, NORMAL)
    assert_near(program(NORMAL), model(NORMAL))
    assert not rows(program, runs_on="host")
    (sigmoid,) = rows(program, op="ttnn.sigmoid", format="f32")
    assert "pole" in sigmoid["why_f32"]
    assert sigmoid["why_f32"] in str(program.report()).partition("Kept in f32")[2]


def test_the_report_says_why_the_host_has_it():
    (product,) = rows(compiled(lambda t: (t * 1000).long(), UNIT), op="ttir.multiply", runs_on="host")
    assert "index" in product["why"]


def count(self, x):
    self.state += 1
    return self.layer(x)


def average(self, x):
    self.state.mul_(0.999).add_((y := self.layer(x)).mean(0), alpha=0.001)
    return y


def total(self, x):
    self.state = self.state + self.layer(x).abs().sum(0) / 8
    return x


def shift(self, x):
    self.state.copy_(torch.cat([self.state[1:], self.state[:1] + x.sum().sign()]))
    return x


@pytest.mark.parametrize("run", [count, average, total, shift])
def test_state_accumulates(run):
    ours = Module(run, state=torch.full((40,), 300.0), layer=nn.Linear(40, 40))
    theirs, program = copy.deepcopy(ours), compiled(ours, NORMAL)
    with torch.no_grad():
        for _ in range(50):
            program(NORMAL), theirs(NORMAL)
    assert_near(ours.state - 300, theirs.state - 300)
    assert run is shift or rows(program, op="ttnn.linear", format="bf16")


def test_state_in_an_argument():
    program, x = compiled(lambda x, step: x.add_(step), WIDE.clone(), UNIT), WIDE.clone()
    program(x, UNIT)
    assert x.equal(WIDE + UNIT)


def test_state_in_an_mlir_file():
    text = """func.func @main(%n: tensor<4xf32> {tilewright.in_place = 0 : i64}, %x: tensor<4xf32>) -> tensor<4xf32> {
      %m = "ttir.add"(%n, %x) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
      return %m : tensor<4xf32> }"""
    compiled(text)(n := torch.full((4,), 1000.0), torch.ones(4))
    assert n.tolist() == [1001] * 4


def test_a_counter_that_the_caller_passes_back():
    assert compiled(lambda n: n + 1, tensor(0.0))(tensor(1000.0)) == 1001


def test_a_step_keeps_running_statistics_and_a_confident_loss():
    ours = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8, momentum=1e-3), nn.Sigmoid())
    nn.init.constant_(ours[1].bias, 7.0), nn.init.constant_(ours[1].running_mean, 3.0)
    theirs, target = copy.deepcopy(ours), torch.zeros(8, 8)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (ours, theirs)]
    step = tw.compile_step(ours, nn.BCELoss(), optimizers[0], (NORMAL, target), target="n150", device="sim")
    for _ in range(20):
        optimizers[1].zero_grad()
        (loss := F.binary_cross_entropy(theirs(NORMAL), target)).backward()
        optimizers[1].step()
        assert_near(step(NORMAL, target), loss)
    step.sync()
    assert_near(ours[1].running_mean - 3, theirs[1].running_mean - 3)
    assert_near(ours[1].bias - 7, theirs[1].bias - 7)
    assert step.report().to_json()["round_trips"] == 0


def test_the_count_of_a_mean_loss_leaves_the_gradient_on_the_card():
    model = nn.Linear(40, 10)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), (NORMAL, torch.arange(8))
    step = tw.compile_step(model, nn.CrossEntropyLoss(), optimizer, batch, target="n150", device="sim")
    assert step.report().to_json()["round_trips"] == 0
