"""A step with dynamic shapes trains on each batch as eager does."""

import warnings

import pytest
import torch
from torch import randint, randn
from torch.export import Dim
from training.tasks import OPTIMIZERS, Twins, assert_same, mlp, resnet, transformer

import tilewright as tw

BATCH = {0: Dim("batch", max=64)}


def train(twins, batches, atol=1e-5):
    for batch in batches:
        torch.testing.assert_close(twins.step(*batch), twins.eager(*batch), atol=atol, rtol=0)
    twins.assert_alike(atol=atol)


def rows(*counts):
    return [(randn(count, 20), randint(10, (count,))) for count in counts]


@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim"}], ids=["cpu", "card"])
def test_a_loaders_last_batch(keywords):
    twins = Twins(mlp(), lambda x: torch.optim.Adam(x, eps=1e-2), dynamic_shapes=(BATCH, BATCH), **keywords)
    assert [each.shape for each in twins.step.inputs] == [("batch", 20), ("batch",)]
    train(twins, rows(16, 16, 1, 16, 1), atol=0.02 if keywords else 1e-5)
    assert len(twins.step._variants.kept) == (2 if keywords else 1)
    assert "tensor<16x20xf32>" in twins.step.ir()


@pytest.mark.sample()
def test_running_statistics_go_on_across_shapes():
    twins = Twins(task := resnet(), dynamic_shapes={"x": BATCH, "y": BATCH})
    train(twins, [[each[:count] for each in task.batch()] for count in (8, 3, 8)], atol=1e-4)


def test_lengths():
    sizes = {0: Dim.AUTO, 1: Dim("length")}
    twins = Twins(transformer(), OPTIMIZERS["sgd"], dynamic_shapes=(sizes, sizes))
    train(twins, [(*randint(50, (2, *shape)),) for shape in ((4, 12), (3, 7), (4, 12))], atol=1e-4)
    assert len(twins.step._variants.kept) == 1


@pytest.mark.sample()
def test_many_shapes_are_no_cause_for_a_warning():
    twins = Twins(mlp(), dynamic_shapes=(BATCH, BATCH))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(twins, rows(*range(1, 20), 1))


def test_a_shape_that_was_not_declared_changes_nothing():
    twins = Twins(mlp(), dynamic_shapes=(BATCH, BATCH)).train(1)
    before, ((x, y),) = twins.states()[0], rows(65)
    bad = {
        "batch must be from 0 to 64": (x, y),
        "dimension 0 of y is 4, but it must be batch, which is 5": (x[:5], y[:4]),
        r"x must have the shape \[batch, 20\]": (x[:5, :3], y[:5]),
        r"x must be .*not float64": (x[:5].double(), y[:5]),
    }
    for words, batch in bad.items():
        with pytest.raises(tw.Error, match=words):
            twins.step(*batch)
    assert_same(twins.states()[0], before)
    assert len(twins.step._variants.kept) == 1
