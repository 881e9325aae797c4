"""Any legal schedule gives the same values, and an illegal one is refused."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import nn, randn

import tilewright as tw
from tilewright.ir import schedule
from tilewright.ir.keywords import with_settings as transform
from tilewright.loops.nest import contraction
from tilewright.targets.cpu import pipeline


@pytest.fixture(autouse=True)
def no_code_cache(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")


def random_schedule(rng, kernel):
    outer = {dim: rng.choice([2, 4, 6, 12]) for dim in rng.sample(range(kernel.shared), rng.randint(0, kernel.shared))}
    for dim, size in outer.items():
        yield transform(schedule.Tile, dim=dim, size=size)
    yield transform(schedule.Interchange, order=rng.sample(range(len(outer)), len(outer)))
    yield transform(schedule.Parallelize, loops=rng.randint(0, len(outer)))
    for number, stage in enumerate(kernel.stages):
        rank, depth = len(stage.shape), len(stage.extents)
        if depth:
            yield transform(
                schedule.Tile, stage=number, dim=(dim := rng.randrange(depth)), size=2 if dim in outer else 5
            )
            order = [*rng.sample(range(rank), rank), *rng.sample(range(rank, depth), depth - rank)]
            yield transform(schedule.Interchange, stage=number, order=order)
            yield transform(
                schedule.Vectorize, stage=number, dim=rng.randrange(max(rank - 1, 0), depth), width=rng.choice([3, 4])
            )
            yield transform(schedule.Unroll, stage=number, dim=rng.randrange(depth), factor=rng.choice([1, 2, 3]))
        if contraction(stage):
            yield transform(schedule.Prefetch, stage=number, right=rng.randrange(2), later=rng.randrange(2))


MODELS = {
    "linear": lambda: (nn.Sequential(nn.Linear(19, 23), nn.Tanh()), randn(13, 19)),
    "convolution": lambda: (nn.Conv2d(3, 7, 3, padding=1), randn(2, 3, 5, 6)),
    "depthwise": lambda: (nn.Conv2d(5, 5, 3, padding=1, groups=5), randn(2, 5, 5, 6)),
    "attention": lambda: (F.scaled_dot_product_attention, *randn(3, 1, 2, 13, 5)),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", MODELS)
def test_random_schedules_agree(monkeypatch, name, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(pipeline, "default_schedule", lambda kernel, machine: random_schedule(rng, kernel))
    assert_matches_torch(*MODELS[name]())


@pytest.mark.parametrize(
    ("transforms", "reason"),
    [
        ([(schedule.Tile, {"dim": 5, "size": 2})], "schedule.tile has no dimension 5"),
        ([(schedule.Tile, {"dim": 0, "size": 4}), (schedule.Tile, {"dim": 0, "size": 3})], "divides the tile"),
        ([(schedule.Unroll, {"stage": 3, "dim": 0, "factor": 2})], "has no stage 3"),
        ([(schedule.Unroll, {"stage": 0, "dim": 0, "factor": 0})], "positive"),
        ([(schedule.Parallelize, {"loops": 1})], "that many loops"),
        ([(schedule.Interchange, {"stage": 0, "order": [1, 0]})], "reductions inside"),
        ([(schedule.Prefetch, {"stage": 0})], "needs a contraction"),
        ([(schedule.FlushDenormals, {})], "needs a contraction of floats"),
        ([(schedule.Vectorize, {"stage": 0, "dim": 0, "width": 9999})], "at most 512"),
    ],
)
def test_an_illegal_schedule_is_refused(monkeypatch, transforms, reason):
    monkeypatch.setattr(pipeline, "default_schedule", lambda *_: [transform(op, **given) for op, given in transforms])
    with pytest.raises(tw.Error, match=reason):
        tw.compile(lambda x: x.sum(1), (torch.ones(9, 9),))
