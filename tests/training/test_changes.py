"""A step follows what its user changes between calls, as eager would, or refuses what it cannot follow."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint
from training.tasks import Task, Twins, mlp

import tilewright as tw

N150 = {"target": "n150", "device": "sim"}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = nn.Linear(300, 3), nn.Tanh()
        self.scale, self.mask, self.frozen = 1.0, torch.ones(3), nn.Linear(300, 300).requires_grad_(False)

    def forward(self, x):
        return self.activation(self.layer(self.frozen(x))) * self.scale * self.mask


CHANGES = {
    "a number": lambda model: setattr(model, "scale", 3.0),
    "a module": lambda model: setattr(model, "activation", nn.Sigmoid()),
    "a plain tensor": lambda model: setattr(model, "mask", torch.arange(3.0)),
    "a plain tensor, in place": lambda model: model.mask.mul_(2),
    "a module's hook": lambda model: model.layer.register_forward_hook(lambda *args: -args[2]),
    "a gradient's hook": lambda model: model.layer.bias.register_hook(torch.arange(3.0).mul),
    "a part of .data": lambda model: model.frozen.weight.data[5].fill_(1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name):
    twins = Twins(Task(Scaled(), lambda: (randn(4, 300), randn(4, 3)), F.mse_loss)).train(1)
    for model in twins.models:
        CHANGES[name](model)
    twins.train(2).assert_alike()


def test_a_teacher_that_the_loss_calls_stays_live():
    teacher, centre = nn.Linear(4, 3).requires_grad_(False), randn(3)

    def loss(result, x):
        return (teacher(x) * 2).sub_(result).square().mean() + F.cosine_similarity(result, centre).mean()

    twins = Twins(Task(nn.Linear(4, 3), lambda: (randn(5, 4),) * 2, loss)).train(1)
    teacher.weight.mul_(3)
    centre.add_(1)
    twins.train(2).assert_alike()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_has_one_mask_for_both_passes(reentrant):
    class Dropped(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda y: F.dropout(y) * y, super().forward(x), use_reentrant=reentrant)

    model, x = Dropped(1, 400, bias=False), torch.ones(1, 1)
    nn.init.ones_(model.weight)
    loss = tw.compile_step(model, lambda y, _: y.sum(), SGD(model.parameters(), 0.25), (x, x))(x, x)
    assert set(model.weight.unique().tolist()) == {0, 1} and loss == 2 * (model.weight == 0).sum()


def test_a_part_that_torch_compile_has_wrapped():
    model = nn.Sequential(torch.compile(nn.Linear(20, 10), backend="eager"))
    Twins(mlp()._replace(model=model)).train().assert_alike()


class Doing(nn.Linear):
    def __init__(self, action):
        super().__init__(3, 3)
        self.action, self.state, self.listed = action, torch.ones(3), [self.weight]

    def forward(self, x):
        self.action(self)
        return super().forward(x) * self.state


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: grad * 2)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda self: setattr(self, "state", self.state[:1] * 2), "reads state and then assigns it"),
        (lambda self: setattr(self.weight, "data", self.weight * 2), r"assigns a tensor's \.data"),
        (lambda self: self.weight.data.mul_(2), "writes weight, which is also trained"),
    ],
)
def test_what_a_step_cannot_repeat_is_refused(action, words):
    model, x = Doing(action), randn(3, 3)
    before = copy.deepcopy((model.state_dict(), model.state))
    with pytest.raises(tw.Error, match=words):
        tw.compile_step(model, F.mse_loss, SGD(model.parameters()), (x, x))
    torch.testing.assert_close((model.state_dict(), model.state), before, atol=0, rtol=0)
    assert type(model.weight) is nn.Parameter


def test_a_parameter_that_enters_a_function_from_a_list():
    class Listed(Doing):
        def forward(self, x):
            return super().forward(x) @ Doubled.apply(self.listed[0])

    Twins(Task(Listed(id), lambda: (randn(3, 3), randn(3, 3)), F.mse_loss)).train().assert_alike()


@pytest.mark.parametrize("halve", [lambda x: x.state.mul_(0.5), lambda x: setattr(x, "state", x.state / 2)])
def test_a_plain_tensor_that_the_model_changes_is_state(halve):
    twins = Twins(Task(Doing(halve), lambda: (randn(3, 3), randn(3, 3)), F.mse_loss)).train()
    assert twins.model.state.tolist() == [0.125] * 3


def test_two_steps_for_a_card_take_turns_with_one_model():
    twins = Twins(mlp(), lambda each: SGD(each, 0.5), **N150)
    x, y = twins.task.batch()
    smaller = tw.compile_step(twins.model, F.cross_entropy, twins.optimizers[0], (x[:4], y[:4]), **N150)
    for step, size in [(twins.step, 16), (smaller, 4)] * 3:
        torch.testing.assert_close(step(x[:size], y[:size]), twins.eager(x[:size], y[:size]), atol=0.03, rtol=0)


def test_a_change_to_part_of_the_model_loses_none_of_a_cards_training():
    twins = Twins(mlp(), **N150).train(2, atol=0.02)
    for model in twins.models:
        model[2].weight.data[3] = 0
    twins.train(2, atol=0.02).assert_alike(atol=0.01)
