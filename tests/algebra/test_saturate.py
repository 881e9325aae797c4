"""``saturate=True``: the same values from less work, on each target and through each interface."""

import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import nn, randn
from torch.export import Dim

import tilewright as tw
from tilewright.errors import OptionError

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


class Formula(nn.Module):
    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part / part.shape[0] ** 0.5))
        self.eval()

    def forward(self, *args):
        return self.formula(self, *args)


def norm(channels):
    made = nn.BatchNorm2d(channels)
    for each in made.weight, made.bias, made.running_mean, made.running_var:
        each.data.uniform_(0.5, 1.5)
    return made


def adapted():
    parts = {"base": nn.Linear(128, 128), "down": randn(128, 32), "up": randn(32, 128)}
    return Formula(lambda m, x: m.base(x) + x @ m.down @ m.up * 0.5, **parts), randn(2, 32, 128)


def branches():
    parts = {"a": nn.Conv2d(16, 16, 3, 1, 1), "b": nn.Conv2d(16, 16, 1), "p": norm(16), "q": norm(16), "r": norm(16)}
    return Formula(lambda m, x: (m.p(m.a(x)) + m.q(m.b(x)) + m.r(x)).relu(), **parts), randn(1, 16, 12, 12)


def linear_attention(q, k, v):
    scores = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
    return scores / scores.sum(-1, keepdim=True) @ v


def flops(program):
    return program._executable.flops


CASES = {
    "a chain of products": lambda: (lambda a, b, c: a @ b @ c, randn(96, 96), randn(96, 96), randn(96, 1)),
    "a common factor": lambda: (lambda a, b, c: a @ b + a @ c, randn(64, 64), randn(64, 64), randn(64, 64)),
    "an adapter": adapted,
    "branches": branches,
    "two layers": lambda: (nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64)).eval(), randn(48, 64)),
    "a sum of a product": lambda: (lambda a, b: (a @ b).sum(0), randn(64, 64), randn(64, 64)),
    "a mean of a layer": lambda: (Formula(lambda m, x: m.a(x).mean(1), a=nn.Linear(64, 64)), randn(2, 50, 64)),
    "a row of a layer": lambda: (Formula(lambda m, x: m.a(x).tanh()[:, -1], a=nn.Linear(64, 64)), randn(2, 50, 64)),
    "linear attention": lambda: (linear_attention, *randn(3, 2, 256, 16)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_values_take_fewer_multiplications(case):
    model, *args = CASES[case]()
    program = assert_matches_torch(model, *args, options={"saturate": True}, **CLOSE)
    assert flops(program) <= 0.92 * flops(tw.compile(model, tuple(args)))
    assert "test_saturate.py:" in "".join(program.changes()) or isinstance(model, nn.Sequential)
    assert any("the search stopped" in each for each in program.changes())


def test_a_scale_and_a_norms_factors_go_into_the_weights():
    parts = {"first": nn.Conv2d(8, 8, 1), "norm": norm(8), "a": nn.Conv2d(8, 8, 1)}
    parts |= {"b": nn.Linear(16, 8), "scale": randn(16)}
    model = Formula(lambda m, x, y: (m.a(m.norm(m.first(x).relu())), m.b(y * m.scale)), **parts)
    args = randn(1, 8, 32, 32), randn(512, 16)
    text = assert_matches_torch(model, *args, options={"saturate": True}, **CLOSE).ir("optimized")
    on_activations = re.compile(r"ttir.(multiply|batch_norm\w*).*-> tensor<(512x|1x32x32x|1x8x32x)")
    assert on_activations.search(tw.compile(model, args).ir("optimized")) and not on_activations.search(text)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.a(x - m.mean),
        lambda m, x: m.a((x - m.mean) / m.deviation),
        lambda m, x: m.conv((x - m.mean).T.reshape(1, 16, 32, 16)),
        lambda m, x: (x - m.mean).mean(0),
        lambda m, x: (x - m.mean).sum(0),
    ],
)
def test_an_exact_difference_is_not_taken_apart(formula):
    parts = {"a": nn.Linear(16, 4), "conv": nn.Conv2d(16, 2, 1), "deviation": torch.rand(16) + 4}
    model = Formula(formula, mean=torch.full((16,), 4e5), **parts)
    assert_matches_torch(model, randn(512, 16) + 1e5, options={"saturate": True}, rtol=1e-4, atol=1e-4)


def test_what_only_drops_ops_is_reported_too():
    def function(a, b):
        return (a @ b).exp().log()

    changes = tw.compile(function, (randn(256, 256),) * 2, saturate=True, rules="log(exp(a)) == a").changes()
    assert "test_saturate.py:" in changes[-2] and "times as fast" in changes[-1]


def test_a_condition_on_shapes_may_do_arithmetic():
    def count(columns):
        rule, args = "exp(a) * exp(b) == exp(a + b) if rows(a) * 2 < columns(a) + 1", tuple(randn(2, 20, columns))
        program = tw.compile(lambda a, b: a.exp() * b.exp(), args, saturate=True, rules=rule)
        return program.ir("optimized").count("ttir.exp")

    assert (count(40), count(39)) == (1, 2)


def test_the_original_stays_where_nothing_is_faster():
    model, x = nn.Sequential(nn.Linear(256, 8), nn.Linear(8, 256)).eval(), randn(64, 256)
    program = tw.compile(model, (x,), saturate=True)
    assert torch.equal(program(x), tw.compile(model, (x,))(x)) and "as it was" in program.changes()[-1]


def test_merged_weights_follow_the_model():
    model, x = adapted()
    program = assert_matches_torch(model, x, options={"saturate": True}, **CLOSE)
    model.up.data.mul_(3)
    torch.testing.assert_close(program(x), model(x), **CLOSE)


def test_a_saved_program_is_saturated_too(tmp_path):
    model, x = adapted()
    (program := tw.compile(model, (x,), saturate=True)).save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    assert torch.equal(torch.as_tensor(loaded(x)), program(x)) and loaded.changes()[-1] == program.changes()[-1]


def test_one_program_serves_every_length():
    args, length = tuple(randn(3, 2, 256, 16)), {1: Dim("length")}
    program = tw.compile(linear_attention, args, saturate=True, dynamic_shapes=(length,) * 3)
    for size in 256, 16, 3, 1, 40:
        given = randn(3, 2, size, 16)
        torch.testing.assert_close(program(*given), linear_attention(*given), **CLOSE)
    assert "times as fast" in program.changes()[-1]


def test_sizes_that_are_equal_only_in_the_example_are_not_taken_as_equal():
    def function(a, b):
        return (a @ b).flatten().view(32, a.shape[0]) + 1

    shapes = ({0: Dim("rows")}, None)
    program = tw.compile(function, (randn(32, 64), randn(64, 32)), saturate=True, dynamic_shapes=shapes)
    torch.testing.assert_close(program(*(given := (randn(5, 64), randn(64, 32)))), function(*given), **CLOSE)


def test_torch_compile_takes_the_option():
    args = randn(64, 64), randn(64, 64), randn(64, 1)
    compiled = torch.compile(lambda a, b, c: a @ b @ c, backend="tilewright", options={"saturate": True})
    assert torch.equal(compiled(*args), tw.compile(lambda a, b, c: a @ (b @ c), args)(*args))


@pytest.mark.parametrize(
    "options", [{"target": "n150", "device": "sim"}, {"target": "cuda", "device": "sim"}], ids=["card", "gpu"]
)
def test_another_target_merges_an_adapter_too(options):
    model, x = adapted()
    program = tw.compile(model, (x,), saturate=True, **options)
    assert F.cosine_similarity(program(x).flatten(), model(x).flatten(), 0) > 0.999
    assert "times as fast" in program.changes()[-1]


def test_a_step_of_training_is_the_same():
    (model, x), labels = adapted(), randn(2, 32, 128)
    twin, _ = adapted()
    twin.load_state_dict(model.state_dict())
    step = tw.compile_step(
        model.train(), F.mse_loss, torch.optim.SGD(model.parameters(), 0.5), (x, labels), saturate=True
    )
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(3):
        step(x, labels)
        optimizer.zero_grad(), F.mse_loss(twin(x), labels).backward(), optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **CLOSE)


def test_a_check_that_may_fail_is_kept():
    def function(a, b, c, rows):
        return (a @ b @ c)[rows]

    args = randn(64, 64), randn(64, 64), randn(64, 1)
    program = assert_matches_torch(function, *args, torch.tensor([3]), options={"saturate": True}, **CLOSE)
    with pytest.raises(IndexError):
        program(*args, torch.tensor([64]))


def test_a_users_rule_is_used(tmp_path):
    (path := tmp_path / "rules.txt").write_text("# Fewer calls of exp.\r\nexp(a) * exp(b) == exp(a + b)\r\n")
    for rules in path, "exp(a) * exp(b) == exp(a + b)":
        options = {"saturate": True, "rules": rules}
        program = assert_matches_torch(lambda a, b: a.exp() * b.exp(), randn(999), randn(999), options=options, **CLOSE)
        assert program.ir("optimized").count("ttir.exp") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"saturate": True, "rules": "a + b == a * b"}, "the rule `a \\+ b == a \\* b` is unsound"),
        ({"saturate": True, "rules": "absent.txt"}, "cannot read absent.txt"),
        ({"rules": "a + b == b + a"}, "neither is asked for"),
    ],
)
def test_bad_rules_are_refused(options, words):
    with pytest.raises(OptionError, match=words):
        tw.compile(lambda a, b: a + b, (randn(3), randn(3)), **options)
