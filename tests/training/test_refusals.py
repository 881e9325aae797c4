"""What a step refuses, and that a step which fails or is interrupted changes everything or nothing."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from torch.optim import SGD, Adam
from training.tasks import Task, Twins, assert_same, mlp, snapshot

import tilewright as tw


class Wrapped(Adam):
    def step(self):
        return super().step()


def penalised(result, target):
    (slope,) = torch.autograd.grad(result.sum(), result, create_graph=True)
    return slope.square().sum()


def hooked(parameters):
    (optimizer := SGD(parameters, 0.1)).register_step_post_hook(print)
    return optimizer


REFUSED = [
    ({"optimizer": torch.optim.RMSprop}, r"(?s)RMSprop cannot be compiled.*torch\.compile"),
    ({"optimizer": Wrapped}, "Wrapped cannot be compiled"),
    ({"optimizer": hooked}, "hooks"),
    ({"optimizer": list}, "must be a torch.optim.Optimizer"),
    ({"optimizer": lambda _: SGD(nn.Linear(1, 1).parameters())}, "depends on none of the parameters"),
    ({"loss": penalised}, r"(?s)second derivative.*loss\.backward"),
    ({"loss": lambda result, _: result}, r"one float, not torch.float32 \[16, 10\]"),
    ({"loss": lambda result, _: result.sum() if result.sum() > 0 else -result.sum()}, "depends on a tensor's values"),
    ({"loss": lambda result, _: torch.linalg.svdvals(result).sum()}, r"(?s)svd.*test_refusals\.py"),
    ({"loss": "cross entropy"}, "loss_fn must be a function"),
    ({"clip_grad_norm": 0}, "clip_grad_norm must be a number above 0"),
    ({"memory_budget": "lots"}, "memory_budget must be a number of bytes"),
    ({"memory_budget": 100}, "do not fit the memory_budget of 100 bytes"),
    ({"target": "n300", "shard": "tensor"}, 'only by "batch"'),
    ({"target": "n300", "shard": "batch", "mesh": 3}, "3 chips cannot share dimension 0 of the input x"),
    ({"colour": 1}, "no option colour"),
]


@pytest.mark.parametrize(("given", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_it_is_refused_by_name(given, words):
    (model, batch, loss), given = mlp(), dict(given)
    optimizer, before = given.pop("optimizer", Adam)(model.parameters()), copy.deepcopy(model.state_dict())
    with pytest.raises(tw.Error, match=words):
        tw.compile_step(model, given.pop("loss", loss), optimizer, batch(), **given)
    assert_same(model.state_dict(), before)


def tokens():
    model = nn.Sequential(nn.Embedding(7, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    return Task(model, lambda: (randint(7, (6,)), randint(3, (6,))))


@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim"}], ids=["cpu", "card"])
def test_a_bad_batch_changes_nothing(keywords):
    twins = Twins(tokens(), Adam, **keywords)
    x, y = twins.task.batch()
    bad = [((x[:4], y[:4]), "drop_last"), ((x + 7, y), "out of range"), ((x, y + 3), "out of range"), ((x,), "get y")]
    for _ in range(2):  # with no state yet, and with some
        before = twins.states()[0]
        for batch, words in bad:
            with pytest.raises(tw.Error, match=words):
                twins.step(*batch)
            assert_same(twins.states()[0], before)
        twins.train(2, atol=0.05)


def test_a_check_that_nothing_else_waits_for_still_comes_first():
    class Logged(nn.Linear):
        def forward(self, x, index):
            self.picked.copy_(x.index_select(0, index))
            return super().forward(x)

    (model := Logged(4, 4)).register_buffer("picked", torch.zeros(1, 4))
    x, optimizer = randn(3, 4), SGD(model.parameters(), 0.1)
    step, before = tw.compile_step(model, F.mse_loss, optimizer, (x, torch.tensor([0]), x)), snapshot(model, optimizer)
    with pytest.raises(IndexError):
        step(x, torch.tensor([3]), x)
    assert_same(snapshot(model, optimizer), before)


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim"}], ids=["cpu", "card"])
def test_an_interrupt_waits_for_the_whole_update(keywords, monkeypatch):
    def interrupting(*arguments):
        signal.raise_signal(signal.SIGINT)
        return increment(*arguments)

    twins, increment = Twins(tokens(), lambda x: Adam(x, eps=1e-2), **keywords), torch.autograd.graph.increment_version
    batch = twins.task.batch()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.autograd.graph, "increment_version", interrupting)
        twins.step(*batch)
    twins.eager(*batch)
    twins.assert_alike(atol=0.01 if keywords else 1e-5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
