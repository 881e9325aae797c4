"""Small models to train, and eager PyTorch's way of training them."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

import tilewright as tw


class Task(NamedTuple):
    model: nn.Module
    #: Gives another batch.
    batch: Callable
    loss: Callable = F.cross_entropy


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()

        def normed(inputs, size, stride):
            return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

        self.body = nn.Sequential(*normed(inputs, 3, stride), nn.ReLU(inplace=True), *normed(outputs, 3, 1))
        self.shortcut = nn.Sequential(*normed(inputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def mlp():
    model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 10))
    return Task(model, lambda: (randn(16, 20), randint(10, (16,))))


def resnet():
    stem = nn.Conv2d(3, 8, 5, 2, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    model = nn.Sequential(*stem, Residual(8, 8, 1), Residual(8, 16, 2), *head)
    return Task(model, lambda: (randn(8, 3, 24, 24), randint(10, (8,))))


def transformer():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True), 2)
    model = nn.Sequential(nn.Embedding(50, 32), layers, nn.Linear(32, 50))
    return Task(model, lambda: (*randint(50, (2, 4, 12)),), lambda y, target: F.cross_entropy(y.mT, target))


TASKS = {"mlp": mlp, "resnet": resnet, "transformer": transformer}
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 1e-3),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-3, weight_decay=0.1),
}


class Twins:
    """A compiled step, and a copy of its model that eager trains."""

    def __init__(self, task, optimizer_for=OPTIMIZERS["sgd"], *, of_model=False, **keywords):
        self.task, self.model, self.theirs, self.keywords = task, task.model, copy.deepcopy(task.model), keywords
        self.optimizers = [optimizer_for(each if of_model else each.parameters()) for each in self.models]
        self.step = tw.compile_step(self.model, task.loss, self.optimizers[0], task.batch(), **keywords)

    @property
    def models(self):
        return self.model, self.theirs

    def eager(self, *batch):
        self.theirs.zero_grad()
        (loss := self.task.loss(self.theirs(*batch[:-1]), batch[-1])).backward()
        if "clip_grad_value" in self.keywords:
            nn.utils.clip_grad_value_(self.theirs.parameters(), self.keywords["clip_grad_value"])
        if "clip_grad_norm" in self.keywords:
            nn.utils.clip_grad_norm_(self.theirs.parameters(), self.keywords["clip_grad_norm"])
        self.optimizers[1].step()
        return loss.detach()

    def train(self, steps=3, atol=1e-5):
        for _ in range(steps):
            batch = self.task.batch()
            torch.testing.assert_close(self.step(*batch), self.eager(*batch), atol=atol, rtol=0)
        return self

    def states(self):
        self.step.sync()
        return [snapshot(*pair) for pair in zip(self.models, self.optimizers, strict=True)]

    def assert_alike(self, atol=1e-5):
        torch.testing.assert_close(*self.states(), atol=atol, rtol=1e-4)


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_same(these, those):
    torch.testing.assert_close(these, those, atol=0, rtol=0)
