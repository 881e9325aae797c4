"""A call raises on the values that eager raises on, wherever the program runs."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import run_emitted
from tenstorrent.real_ttnn import Runner, needs_ttnn
from torch import distributions, nn, tensor
from torch.export import Dim

import tilewright as tw
from tilewright.targets.tenstorrent.summary import summary_of

CARD = {"target": "n150", "device": "sim"}
TABLE = torch.arange(12.0).reshape(4, 3)
COUNTS, WITH_ZERO, NEGATIVE, TOO_LARGE = tensor([1, 2, 3]), tensor([1, 0, 3]), tensor([1, -2, 3]), tensor([1, 2, 4])
CHANCES = tensor([0.25, 0.5, 0.75])
BELOW_ZERO, ABOVE_ONE, NAN, INF = (tensor([0.25, x, 0.75]) for x in (-0.5, 1.5, math.nan, math.inf))


def unused_quotient(n):
    _ = 7 // n
    return n + 1


def positive(x):
    torch._assert_async((x > 0).all(), 'it\'s "not"\npositive')
    return x + 1


def checking(check):
    def checked(x):
        check(x)
        return x + 1

    return checked


def size_from_values(n):
    total = n.sum().item()
    torch._check(total == 6)  # from here on, torch spells it as 6
    return torch.ones(total)


#: A function, an argument that eager takes, and those that it refuses.
CASES = {
    "floor_divide": (lambda n: 7 // n, COUNTS, WITH_ZERO),
    "remainder": (lambda n: 7 % n, COUNTS, WITH_ZERO),
    "fmod": (lambda n: torch.fmod(n + 1, n), COUNTS, WITH_ZERO),
    "truncating": (lambda n: torch.div(n + 1, n, rounding_mode="trunc"), COUNTS, WITH_ZERO),
    "in place": (lambda n: (n + 5).floor_divide_(n), COUNTS, WITH_ZERO),
    "by an item": (lambda n: n // n[1].item(), COUNTS, WITH_ZERO),
    "unused": (unused_quotient, COUNTS, WITH_ZERO),
    "power": (lambda n: n ** n[1].item(), COUNTS, NEGATIVE),
    "assert_async": (positive, CHANCES, BELOW_ZERO, NAN),
    "check": (checking(lambda x: torch._check(x[1].item() * 2 > 0.5)), CHANCES, BELOW_ZERO),
    "check_tensor_all": (checking(lambda x: torch._check_tensor_all(x < 1)), CHANCES, ABOVE_ONE),
    "range": (checking(lambda n: torch.sym_constrain_range(n[2].item(), min=0, max=3)), COUNTS, TOO_LARGE),
    "checked size": (size_from_values, COUNTS, WITH_ZERO),
    "multinomial": (lambda p: torch.multinomial(p, 2) < 3, CHANCES, BELOW_ZERO, NAN, INF, torch.zeros(3)),
    "bernoulli": (lambda p: torch.bernoulli(p) < 2, CHANCES, BELOW_ZERO, ABOVE_ONE, NAN),
    "normal": (lambda p: torch.normal(0.0, p) < 100, CHANCES, BELOW_ZERO, NAN),
    "cross entropy's input": (lambda p: F.binary_cross_entropy(p, CHANCES), CHANCES, ABOVE_ONE, NAN),
    "cross entropy's target": (lambda p: F.binary_cross_entropy(CHANCES, p), CHANCES, BELOW_ZERO),
    "labels": (lambda n: F.cross_entropy(TABLE.T, n), COUNTS, NEGATIVE, TOO_LARGE),
    "one_hot": (lambda n: F.one_hot(n, 4), COUNTS, NEGATIVE, TOO_LARGE),
    "part of a lookup": (lambda n: F.embedding(n, TABLE)[0], COUNTS, NEGATIVE, TOO_LARGE),
    "quantile": (lambda q: torch.quantile(TABLE, q), CHANCES, BELOW_ZERO, ABOVE_ONE),
    "histc": (lambda x: torch.histc(x, 2), CHANCES, NAN, INF),
    "repeats": (lambda n: CHANCES.repeat_interleave(n, output_size=6), COUNTS, WITH_ZERO, tensor([4, -1, 3])),
    "mask": (lambda n: CHANCES.index_put((n > 1,), CHANCES[:2]), COUNTS, WITH_ZERO),
    "overflow": (lambda x: COUNTS.masked_fill(COUNTS > 1, x[1]), CHANCES, NAN, INF),
    "distribution": (lambda p: distributions.Normal(p, p, validate_args=True).log_prob(p), CHANCES, BELOW_ZERO),
    "support": (lambda p: distributions.Exponential(CHANCES, validate_args=True).log_prob(p), CHANCES, BELOW_ZERO),
}
ALWAYS_REFUSED = {
    "by zero": lambda n: n % 0,
    "negative power": lambda n: n**-1,
    "probability": lambda n: torch.bernoulli(n.float(), 1.5),
    "interval": lambda n: n.float().uniform_(2, 1),
    "half's range": lambda n: n.half().masked_fill(n > 1, -1e9),
}


def assert_raises_as_eager(program, function, *args):
    with pytest.raises(Exception) as eager:  # noqa: B017, RUF100
        function(*args)
    with pytest.raises(eager.type) as ours:
        program(*args)
    assert isinstance(ours.value, tw.Error)


@pytest.mark.parametrize("name", CASES)
def test_values_that_eager_refuses(name):
    function, good, *bad = CASES[name]
    program = tw.compile(function, (good,))
    for each in bad:
        assert_raises_as_eager(program, function, each)
    torch.testing.assert_close(program(good), function(good))


@pytest.mark.parametrize("name", ALWAYS_REFUSED)
def test_numbers_that_eager_refuses(name):
    assert_raises_as_eager(tw.compile(ALWAYS_REFUSED[name], (COUNTS,)), ALWAYS_REFUSED[name], COUNTS)


def reloaded(function, example, folder):
    tw.compile(function, (example,)).save(folder / "saved.tw")
    return tw.load(folder / "saved.tw")


def from_its_text(function, example, folder):
    program = tw.compile(tw.compile(function, (example,)).ir())
    return lambda x: program(x)[0] if isinstance(program(x), tuple | list) else program(x)


WAYS = {
    "saved": reloaded,
    "text": from_its_text,
    "card": lambda function, example, _: tw.compile(function, (example,), **CARD),
    "traced card": lambda function, example, _: tw.compile(function, (example,), trace=True, **CARD),
    "dynamic": lambda function, example, _: tw.compile(function, (example.repeat(2),), dynamic_shapes=({0: Dim.AUTO},)),
    "torch.compile": lambda function, *_: torch.compile(function, backend="tilewright"),
}


@pytest.mark.parametrize("name", ["floor_divide", "unused", "assert_async"])
@pytest.mark.parametrize("way", WAYS)
def test_wherever_it_runs(way, name, tmp_path):
    function, good, bad, *_ = CASES[name]
    program = WAYS[way](function, good, tmp_path)
    torch.testing.assert_close(program(good), function(good))
    assert_raises_as_eager(program, function, bad)


def test_the_message_has_the_users_words_and_line():
    line = inspect.getsourcelines(positive)[1] + 1
    with pytest.raises(tw.Error, match=f'"not"\npositive at {__file__}:{line}'):
        tw.compile(positive, (CHANCES,))(NAN)


def test_the_torch_form_raises_too():
    source = tw.compile(positive, (CHANCES,)).ir("torch")
    assert run_emitted(source, [CHANCES.numpy()])[0].tolist() == (CHANCES + 1).tolist()
    with pytest.raises(RuntimeError, match=r"positive at .*test_assertions.py"):
        run_emitted(source, [NAN.numpy()])


def test_a_known_divisor_costs_nothing():
    program = tw.compile(lambda n: n // 2 + n % torch.arange(1, 4), (COUNTS,), **CARD)
    assert "host.assert" not in program.ir("optimized")
    assert "host.assert" in tw.compile(lambda n: n % torch.arange(3), (COUNTS,), **CARD).ir("optimized")


def test_a_card_reports_why_the_host_asserts():
    hoisted = summary_of(tw.compile(positive, (CHANCES,), **CARD)._artifact.module).host_ops
    assert "only the host can fail a call" in [each.reason for each in hoisted]


def test_padding_to_a_bucket_is_not_checked():
    length = Dim("length", min=2, max=64)
    program = tw.compile(lambda n: 7 // n, (COUNTS,), dynamic_shapes=({0: length},), **CARD)
    assert program(COUNTS).tolist() == (7 // COUNTS).tolist()
    assert_raises_as_eager(program, lambda n: 7 // n, WITH_ZERO)


def test_each_chips_share_is_checked():
    program = tw.compile(positive, (torch.ones(4, 32),), target="n300", device="sim", shard="batch")
    assert_raises_as_eager(program, positive, torch.ones(4, 32).index_fill(0, tensor(3), -1))


class Divided(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("divisors", WITH_ZERO.clone())

    def forward(self, n):
        return n // self.divisors


@pytest.mark.parametrize("keywords", [{}, CARD], ids=["cpu", "card"])
def test_a_weight_is_checked_at_each_call(keywords):
    program = tw.compile(model := Divided(), (COUNTS,), **keywords)
    for _ in range(2):
        assert_raises_as_eager(program, model, COUNTS)
    model.divisors.add_(1)
    assert program(COUNTS).tolist() == model(COUNTS).tolist()


class Guarded(nn.Linear):
    def forward(self, x):
        torch._assert_async(x.isfinite().all())
        return super().forward(x).tanh().sin() * 2 + x


def test_in_layers_that_are_compiled_once():
    model, x = nn.Sequential(*(Guarded(4, 4) for _ in range(4))).requires_grad_(False), torch.randn(3, 4)
    program = tw.compile(model, (x,), dynamic_shapes=({0: Dim.AUTO},))
    torch.testing.assert_close(program(x), model(x))
    model[2].bias.fill_(math.nan)
    assert_raises_as_eager(program, model, x)


@pytest.mark.parametrize("keywords", [{}, {"memory_budget": 1 << 20}, CARD], ids=["cpu", "budget", "card"])
def test_a_failed_step_changes_nothing(keywords):
    model, x, target = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid()), torch.randn(2, 4), CHANCES.repeat(2, 1)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.5)
    step = tw.compile_step(model, F.binary_cross_entropy, optimizer, (x, target), **keywords)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        step(x, ABOVE_ONE.repeat(2, 1))
    step.sync()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(step(x, target), F.binary_cross_entropy(twin(x), target), rtol=0.02, atol=0)


@needs_ttnn
@pytest.mark.parametrize("trace", [False, True])
def test_an_emitted_program_raises(trace):
    def function(x):
        return positive(x.tanh()).exp()

    program = tw.compile(function, (x := torch.ones(32, 32),), trace=trace, **CARD)
    with Runner("n150") as on_ttnn:
        torch.testing.assert_close(on_ttnn(program, x)[0], function(x), rtol=0.05, atol=0)
        with pytest.raises(AssertionError, match="positive at"):
            on_ttnn(program, -x)


def test_under_torch_compile_with_gradients():
    def loss(x):
        return F.binary_cross_entropy(x * 1, CHANCES)

    compiled = torch.compile(loss, backend="tilewright")
    torch.testing.assert_close(compiled(CHANCES.clone().requires_grad_()), loss(CHANCES))
    assert_raises_as_eager(compiled, loss, ABOVE_ONE.clone().requires_grad_())


@pytest.mark.parametrize("keywords", [{}, CARD], ids=["cpu", "card"])
def test_a_function_that_only_asserts(keywords):
    def function(x):
        torch._assert_async(x.isfinite().all())

    program = tw.compile(function, (CHANCES,), **keywords)
    assert program(CHANCES) is None
    assert_raises_as_eager(program, function, NAN)


def test_a_mask_whose_count_is_asserted_is_not_read_as_indices():
    def function(x):
        torch._check((kept := x[x > 0]).shape[0] == 3)
        return kept

    with pytest.raises(tw.Error, match="depends on"):
        tw.compile(function, (CHANCES,))
