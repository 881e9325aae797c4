"""Each way to change a weight is noticed, once the quick check has taken over from the stamps."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw


def rebuilt_container(model):
    del model[2]
    model.append(nn.Linear(24, 24))


def same_address(model):
    (array := model[0].weight.detach().numpy())[5, 3] += 1
    model[0].weight.data = torch.from_numpy(array)


def fused_step(model):
    model[0].weight.grad = torch.zeros(24, 24)
    model[0].weight.grad[5, 3] = 1
    torch.optim.SGD([model[0].weight], 1.0, fused=True).step()


CHANGES = {
    "one element": lambda model: model[0].weight[5, 3].add_(1),
    "all through data": lambda model: model[0].weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].weight, "data", randn(24, 24)),
    "a view of the same data": lambda model: setattr(model[0].weight, "data", model[0].weight.data.t()),
    "a new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(randn(24, 24))),
    "a new module": lambda model: model.__setitem__(2, nn.Linear(24, 24)),
    "a rebuilt container": rebuilt_container,
    "another module's attributes": lambda model: setattr(model[0], "__dict__", vars(nn.Linear(24, 24))),
    "new storage at the same address": same_address,
    "a fused optimizer": fused_step,
}


@pytest.fixture
def watched():
    model, x = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24)), randn(9, 24)
    program = tw.compile(model, x)
    program(x)
    assert program._executable._code._bound.watch.unchanged()
    return model, x, program


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_is_noticed(watched, change):
    model, x, program = watched
    before = model(x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_close([program(x) for _ in range(3)], [model(x)] * 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0].weight, "data", model[0].weight.data[:9]),
        lambda model: model.to("meta"),
        lambda model: delattr(model[0], "weight"),
    ],
)
def test_a_weight_that_no_longer_fits_is_refused(watched, change):
    model, x, program = watched
    change(model)
    with pytest.raises(tw.Error, match="weight"):
        program(x)
