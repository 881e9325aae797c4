"""Every optimizer of torch's under ``torch.compile``, and what a step does about hooks."""

import copy
import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim, randn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close
from training.tasks import Twins, mlp

import tilewright as tw

EVERY = [each for each in vars(optim).values() if isinstance(each, type) and issubclass(each, optim.Optimizer)]
MAKERS = {each.__name__: each for each in EVERY if each is not optim.Optimizer} | {
    "foreach": functools.partial(optim.AdamW, foreach=True),
    "fused": functools.partial(optim.Adam, fused=True),
    "momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
}
N150 = {"target": "n150", "device": "sim"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.sample("Adam-scheduled", "RMSprop-steady", "momentum-scheduled", "foreach-steady")
@pytest.mark.parametrize("scheduled", [False, True], ids=["steady", "scheduled"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_compiled_step_of_an_optimizer(name, scheduled):
    def backward(model):
        model.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    torch.compiler.reset()
    ours = nn.Sequential(
        nn.Embedding(6, 4, sparse=name == "SparseAdam"), *[nn.Linear(4, 4, False)] * (name != "SparseAdam")
    )
    theirs, x, y = copy.deepcopy(ours), torch.arange(5), randn(5, 4)
    optimizers = [MAKERS[name](model.parameters(), lr=0.01) for model in (ours, theirs)]
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers if scheduled]
    steps = torch.compile(lambda *closure: optimizers[0].step(*closure), backend="tilewright"), optimizers[1].step
    for _ in range(3):
        for model, step in zip((ours, theirs), steps, strict=True):
            backward(model)
            step(*[functools.partial(backward, model)] * (name == "LBFGS"))
            assert torch.is_grad_enabled()
        for scheduler in schedulers:
            scheduler.step()
        assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-4 if name == "Muon" else 1e-5, rtol=1e-4)


def wrap(optimizer):
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda optimizer: optimizer.register_step_pre_hook(print), "hooks"),
        (lambda optimizer: register_optimizer_step_pre_hook(print), "hooks"),
        (wrap, "wrapped"),
        (lambda optimizer: (optim.lr_scheduler.StepLR(optimizer, 1), wrap(optimizer))[1], "wrapped"),
        (lambda optimizer: (listed := optimizer.param_groups[0]["params"]).append(listed[0]), "twice"),
    ],
)
def test_what_is_added_to_an_optimizer_later_is_refused(change, words):
    twins = Twins(mlp()).train(1)
    handle = change(twins.optimizers[0])
    try:
        with pytest.raises(tw.Error, match=words):
            twins.step(*twins.task.batch())
    finally:
        handle and handle.remove()


def test_a_step_follows_a_closure_and_a_replaced_parameter():
    settings = {"weight": 1.0}
    twins = Twins(mlp()._replace(loss=lambda y, target: settings["weight"] * F.cross_entropy(y, target))).train(1)
    settings["weight"] = 3.0
    twins.train(1)
    for model in twins.models:
        model[0].bias = nn.Parameter(torch.ones(64))  # which the optimizer does not have
    twins.train(2).assert_alike()


def test_the_model_sees_each_step_on_a_card():
    twins = Twins(mlp(), **N150).train(2, atol=0.02)
    x, _ = twins.task.batch()
    assert_close(twins.model(x), twins.theirs(x), atol=0.01, rtol=0)
    assert_close(*(each.state_dict()["state"] for each in twins.optimizers), atol=0.01, rtol=0)


@pytest.mark.parametrize("end", ["sync", "drop"])
def test_a_frozen_step_leaves_its_state_on_the_card(end):
    twins = Twins(mlp(), **N150, freeze=True)
    before = copy.deepcopy(twins.model.state_dict())
    twins.train(3, atol=0.02)
    assert_close(twins.model.state_dict(), before, atol=0, rtol=0)
    twins.step.sync() if end == "sync" else delattr(twins, "step")
    gc.collect()
    assert_close(twins.model.state_dict(), twins.theirs.state_dict(), atol=2e-3, rtol=0)
    assert not torch.equal(twins.model[2].bias, before["2.bias"])
