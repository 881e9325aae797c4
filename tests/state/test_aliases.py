"""What aliases what is as in eager."""

import pytest
import torch
from oracle import assert_matches_torch
from state.random_programs import WAYS, outcome
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

VIEWS = {
    "type_as": lambda x: x.type_as(x),
    "einsum": lambda x: torch.einsum("ij->ji", x),
    "a diagonal by einsum": lambda x: torch.einsum("ii->i", x),
    "unfold": lambda x: x.unfold(1, 2, 3),
    "one of several windows": lambda x: x.unfold(0, 3, 1)[1],
    "broadcast_tensors": lambda x: torch.broadcast_tensors(x[0], x)[1],
    "a row of an expansion": lambda x: x[0].expand(3, 6)[1],
    "meshgrid": lambda x: torch.meshgrid(x[0], x[1], indexing="ij")[1][0],
    "cartesian_prod": lambda x: torch.cartesian_prod(x[0]),
    "dropout": lambda x: nn.functional.dropout(x, training=False),
    "alpha dropout": lambda x: nn.functional.alpha_dropout(x),
    "data": lambda x: x.data[1:],
    "as_strided": lambda x: x.as_strided((2, 2), (7, 2), 3),
    "another type": lambda x: x.view(torch.int32).view(torch.float32)[2],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_through_a_view(name):
    def model(x):
        early, local = x[:, 1], x + 1
        for each in (x, x, local):  # torch's cache of results forgets that the second is a view
            VIEWS[name](each).mul_(3)
        return early + 1, local

    assert_matches_torch(model, randn(6, 6))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 5000, 32))
def test_random_programs(first, request):
    if first >= 128 and not request.config.getoption("--whole"):
        pytest.skip("needs --whole")
    outcomes = [outcome(seed) for seed in range(first, first + 32)]
    assert {way for way, result in outcomes if result == "same"} == set(WAYS), outcomes
    assert sum(result == "same" for _, result in outcomes) >= len(outcomes) / 2, outcomes


def test_a_buffer_and_a_part_of_it():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(2, 3))
            self.register_buffer("column", self.whole[:, 1])

        def forward(self, x):
            self.column += x
            return self.whole * 2

    ours, theirs, x = Shared(), Shared(), randn(2)
    program = tw.compile(ours, x)
    assert_close([program(x), program(x), ours.whole], [theirs(x), theirs(x), theirs.whole])
    for model in (ours, theirs):
        model.column = model.column.clone()
    assert_close([program(x), ours.column], [theirs(x), theirs.column])


def test_data_assigned_to_a_weight_is_state():
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data.clamp(-0.1, 0.1) / 2
            return super().forward(x)

    ours, theirs, x = Clamped(3, 3), Clamped(3, 3), randn(3)
    theirs.load_state_dict(ours.state_dict())
    program = tw.compile(ours, x)
    assert_close([program(x), program(x), ours.weight.data], [theirs(x).data, theirs(x).data, theirs.weight.data])


@pytest.mark.parametrize("choose", [torch.Tensor.contiguous, torch.flatten, lambda x: (x + 0).reshape(-1)])
def test_strides_decide_between_a_view_and_a_copy(choose, tmp_path):
    def model(x):
        return choose(x).mul_(2) + 1, x + 0

    program = tw.compile(model, randn(3, 4))
    for make in (lambda: torch.arange(12.0).view(4, 3).t(), lambda: torch.arange(12.0).view(3, 4)):
        ours, theirs = make(), make()
        assert_close((program(ours), ours), (model(theirs), theirs))
    program.save(tmp_path / "model.tw")
    with pytest.raises(tw.Error, match="strides"):
        tw.load(tmp_path / "model.tw")(randn(4, 3).t())


def test_a_write_that_strides_do_not_decide_takes_any(tmp_path):
    tw.compile(lambda x: (x.float() + 1).relu_()[1:].mul_(2), randn(3, 4)).save(tmp_path / "model.tw")
    assert_close(tw.load(tmp_path / "model.tw")(x := randn(4, 3).t()), (x + 1).relu()[1:] * 2)


def test_a_shift_towards_the_start():
    assert_matches_torch(lambda x: x[:, :-1].copy_(x[:, 1:]), randn(3, 40))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: x[:, 1:].copy_(x[:, :-1]), "also reads"),
        (lambda x: x.add_(x.t()), "also reads"),
        (lambda x: x.unfold(0, 3, 1).mul_(2), "share one place"),
        (lambda x: x.t_(), "shape or the strides of an argument"),
        (lambda x: torch.add(x[0] * 2, 1, out=x), "resizes"),
        (lambda x: x.set_(x + 1), "other memory"),
        (lambda x: setattr(x, "data", x + 1), "an argument's data"),
    ],
)
def test_a_write_that_a_program_cannot_make(model, words):
    with pytest.raises(tw.Error, match=words):
        tw.compile(model, randn(4, 4))


def test_out_grows_the_models_own_tensor():
    assert_matches_torch(lambda x: torch.add(x, 1, out=x.new_empty(0))[1:].mul_(2), randn(4))


def test_a_written_argument_that_is_a_weight():
    model = nn.Linear(3, 3).requires_grad_(False)
    with pytest.raises(tw.Error, match=r"overlaps model\.bias"):
        tw.compile(lambda x: model(x.add_(1)), randn(3))(model.bias)


def test_subclasses():
    class Tagged(torch.Tensor):
        tag = "harmless"

    class Rounding(torch.Tensor):
        def __add__(self, other):
            return super().__add__(other).round()

    program = tw.compile(lambda x: x + 0.5, x := randn(3))
    assert_close(program(x.as_subclass(Tagged)), x + 0.5)
    odd = x.as_subclass(Rounding)
    for misuse in (lambda: program(odd), lambda: tw.compile(torch.neg, odd), lambda: tw.compile(lambda x: odd + x, x)):
        with pytest.raises(tw.Error, match="Rounding"):
            misuse()


@pytest.mark.parametrize("size", [3, 1 << 17])
def test_results_and_arguments_can_be_resized(size):
    program, x = tw.compile(lambda x: x + 1, torch.zeros(size)), torch.zeros(size)
    for _ in range(3):
        assert program(x).resize_(2 * size)[:size].eq(1).all()
    x.resize_(2 * size)


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[5:], torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_a_result_that_is_still_held_is_not_used_again(keep):
    program = tw.compile(lambda x: x + 1, x := torch.zeros(1 << 17))
    kept = keep(program(x))
    for _ in range(3):
        program(x + 5)
    held = torch.empty(0).set_(kept) if isinstance(kept, torch.UntypedStorage) else torch.as_tensor(kept)
    assert held.eq(1).all()


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.total, self.gain = torch.zeros(3), torch.zeros(3), nn.Parameter(torch.ones(3))

    def forward(self, x):
        self.total, self.last = self.total + (x - self.last) * self.gain, x
        self.gain = nn.Parameter(self.gain * 2)
        return self.total


@torch.no_grad()
def test_state_that_is_an_argument_or_a_result():
    def run(function):
        x = torch.ones(3)
        return [function(x.add_(step)).mul_(3).clone() for step in range(3)]

    model = Streaming()
    assert_close(run(tw.compile(model, randn(3))), run(Streaming()))
    assert type(model.gain) is nn.Parameter


def test_a_step_leaves_the_old_tensor_of_what_it_assigns():
    class Averaging(nn.Linear):
        def forward(self, x):
            self.mean = self.mean + x.mean(0)
            return super().forward(x)

    model, x = Averaging(3, 3), torch.ones(2, 3)
    old = model.mean = torch.zeros(3)
    tw.compile_step(model, nn.MSELoss(), torch.optim.SGD(model.parameters()), (x, x))(x, x)
    assert_close([old, model.mean], [torch.zeros(3), torch.ones(3)])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.frames = nn.LSTM(3, 3), [torch.zeros(1, 3), torch.ones(1, 3)]
        self.reset()

    def reset(self):
        self.h = torch.zeros(1, 3), torch.zeros(1, 3)

    def forward(self, x):
        y, self.h = self.lstm(x + self.frames[0], self.h)
        self.frames = [self.frames[1], y]
        return y * 2


@torch.no_grad()
def test_state_in_a_tuple_and_a_list(tmp_path):
    ours, theirs, x = Recurrent(), Recurrent(), randn(1, 3)
    program = tw.compile(ours, x)
    for number in range(6):
        if number == 3:
            ours.reset(), theirs.reset()
        assert_close((program(x), ours.h, ours.frames), (theirs(x), theirs.h, theirs.frames))
    assert len(program._programs.kept) == 1
    program.save(tmp_path / "model.tw")
    saved = tw.load(tmp_path / "model.tw")
    assert_close([saved(x) for _ in range(3)], [theirs(x) for _ in range(3)])


def test_a_write_after_a_change_of_view():
    def forward(x):
        y = x + 1
        y.t_().mT.relu_()
        y.unsqueeze_(0)[0, 1].neg_()
        return y * 1

    x = randn(4, 4)
    assert_close(tw.compile(forward, x)(x), forward(x))


def test_a_resize_under_a_view():
    def forward(x):
        part = (y := x[0] + 1)[:2]
        torch.add(x, 2, out=y)
        return part * 1

    with pytest.raises(tw.Error, match="resizes a tensor that has views"):
        tw.compile(forward, randn(4, 4))


def test_state_whose_data_is_assigned_before_it_is_replaced():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total.data = self.total + 1
            self.total = self.total + x
            return self.total * 1

    program = tw.compile(Both(), x := torch.full((3,), 10.0))
    assert [program(x)[0] for _ in range(2)] == [11, 22]
