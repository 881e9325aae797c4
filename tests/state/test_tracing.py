"""Tracing has no effect on the model, nor on the threads that are running it."""

import cProfile
import functools
import logging
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

TABLES = {}


@functools.cache
def cached_table(size):
    return torch.arange(size).cos()


class Caching(nn.Module):
    by_class = None

    def __init__(self):
        super().__init__()
        self.layer, self.length, self.table, self.by_size = nn.Linear(4, 4), 0, None, {}

    @functools.cached_property
    def ramp(self):
        return torch.arange(4.0)

    def forward(self, x):
        if x.shape[0] > self.length:
            self.length, self.table = x.shape[0], x.new_zeros(x.shape[0], 4)
            self.table[:, ::2] = torch.arange(x.shape[0])[:, None] * torch.tensor([1.0, 2.0])
        if Caching.by_class is None:
            Caching.by_class = torch.ones(4).type_as(x)
        tables = self.by_size.setdefault(4, torch.eye(4)), TABLES.setdefault(4, torch.eye(4))
        y = self.layer(x) @ tables[0] @ tables[1]
        return y + self.table[: x.shape[0]] + cached_table(4) + self.ramp + self.by_class + torch.tensor([1, 2, 3, 4])


def step_of(model, x):
    return tw.compile_step(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0), (x, x))


@pytest.fixture
def caching():
    yield Caching()
    TABLES.clear(), cached_table.cache_clear()
    Caching.by_class = None


@pytest.mark.parametrize("way", ["program", "dynamic", "step", "failure"])
def test_no_cache_keeps_a_traced_tensor(way, caching):
    x = randn(3, 4)
    if way == "failure":
        with pytest.raises(tw.Error):
            tw.compile(lambda x: caching(x) @ x, x)
    elif way == "step":
        result = step_of(caching, x)(x, x)
    else:
        dynamic = [{0: torch.export.Dim("rows")}] if way == "dynamic" else None
        program = tw.compile(caching, x, dynamic_shapes=dynamic)
        result = program(x := randn(7, 4) if dynamic else x)
    left = caching.length, caching.table, caching.by_size, TABLES, Caching.by_class, "ramp" in vars(caching)
    assert left == (0, None, {}, {}, None, False)
    expected = caching(x)
    assert type(expected) is torch.Tensor
    if way != "failure":
        assert_close(result, F.mse_loss(expected, x) if way == "step" else expected)


@pytest.mark.parametrize("fails", [False, True])
def test_no_real_tensor_is_written(fails):
    tensors = [torch.zeros(()), torch.zeros(3), torch.zeros(3)]

    def model(x):
        tensors[0].add_(1)
        tensors[1].data[1:].fill_(2)
        torch._foreach_add_([tensors[2]], 1)
        return x @ x.T.T if fails else x

    if fails:
        with pytest.raises(tw.Error):
            tw.compile(model, randn(2, 3))
    else:
        tw.compile(model, randn(2, 3))
    assert [(x.any().item(), x._version) for x in tensors] == [(False, 0)] * 3


@pytest.mark.parametrize("build", [tw.compile, step_of], ids=["program", "step"])
def test_another_thread_sees_nothing_of_a_trace(build, caplog):
    """The trace stops halfway, once it has filled its cache, and waits for the other thread."""

    class Waiting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm, self.table = nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), None

        def forward(self, x):
            self.table = torch.arange(4.0) if self.table is None else self.table
            torch.ops.test_tracing.pause(x)
            return self.norm(self.layer(x)) + self.table

    def look():
        with warnings.catch_warnings(record=True, action="always") as said:
            warnings.warn("heard", stacklevel=1)
        logging.getLogger("torch").error("heard")
        flags = torch.compiler.is_compiling(), torch.backends.mkldnn.enabled, len(said), max(3, 4)
        seen.append((model.table, type(model.layer.weight), flags, served(x), doubled(x)))

    def pause(_):
        if is_armed:
            (thread := threading.Thread(target=look)).start()
            thread.join()

    model, x, seen, is_armed = Waiting(), randn(3, 4), [], False
    with torch.library._scoped_library("test_tracing", "FRAGMENT") as library:
        library.define("pause(Tensor x) -> ()")
        library.impl("pause", pause, "CompositeImplicitAutograd")
        (doubled := torch.compile(lambda x: x * 2, backend="eager"))(x)  # its first use patches nn.Module
        served, is_armed = tw.compile(model.layer, x), True
        build(model, x)
    assert seen
    for table, kind, flags, result, twice in seen:
        assert (table, kind, flags) == (None, nn.Parameter, (False, True, 1, 4)) and flags[0] is False
        assert_close((result, twice), (model.layer(x).detach(), x * 2))


def test_a_model_that_knows_its_modules_by_identity():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), randn(3, 4)
    gains = {model[0]: 2, model[1]: 3}
    for module in model:
        module.register_forward_hook(lambda module, _, y: y * gains[module] + (module is model[0]))
    assert_close(tw.compile(model, x)(x), model(x).detach())


def test_a_profiler_goes_on():
    with cProfile.Profile() as profiler:
        tw.compile(torch.relu, randn(3))
        assert sys.getprofile() is profiler


def test_a_convolution_puts_no_condition_on_the_batch():
    model = nn.Conv2d(3, 4, 3)
    program = tw.compile(model, randn(2, 3, 5, 5), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(program(x := randn(40, 3, 5, 5)), model(x).detach())
