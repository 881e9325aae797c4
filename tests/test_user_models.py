"""Models and habits that are common in users' code."""

import copy
import pickle
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from processes import run_python
from torch import nn, randn

import tilewright as tw


class Running(nn.Module):
    def __init__(self, as_buffer):
        super().__init__()
        self.register_buffer("total", torch.zeros(3)) if as_buffer else setattr(self, "total", torch.zeros(3))

    def forward(self, x):
        before, self.total = self.total, self.total + x
        return before


@pytest.mark.parametrize("as_buffer", [True, False])
def test_an_assigned_tensor_is_state(as_buffer):
    model, x = Running(as_buffer), torch.ones(3)
    program = tw.compile(model, (x,))
    assert [program(x)[0].item() for _ in range(3)] == [0, 1, 2] and model.total[0] == 3


def test_an_assigned_buffer_leaves_the_old_tensor_alone():
    model, x = Running(as_buffer=True), torch.ones(3)
    program, start = tw.compile(lambda x: model(x), (x,)), model.total
    program(x)
    assert (model.total.tolist(), start.tolist()) == ([1, 1, 1], [0, 0, 0])


class LazyTable(nn.Module):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.table = torch.arange(3.0).cos()
        return x * self.table


def test_tracing_leaves_nothing_in_the_model():
    assert_matches_torch(LazyTable(), randn(3))


def test_an_untied_weight_is_followed():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    program = assert_matches_torch(model, x := randn(3))
    model[1].weight = nn.Parameter(randn(3, 3))
    torch.testing.assert_close(program(x), model(x))


def test_a_copy_of_a_strided_argument_is_not_the_argument():
    assert_matches_torch(lambda x: x.contiguous().add_(1), randn(3, 4).t())


@pytest.mark.parametrize("transformed", [torch.vmap(torch.sum), torch.func.grad(lambda x: x.sin().sum())])
def test_torch_func_runs_eagerly(transformed):
    x = randn(3, 4)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="torch.func"):
        torch.testing.assert_close(
            torch.compile(lambda x: transformed(x) + 1, backend="tilewright")(x), transformed(x) + 1
        )


def fused_step(model, x):
    model(x).sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda model, x: (model.train()(x), model.eval()),
        lambda model, x: model[0].weight.data.mul_(2),
        lambda model, x: model.__setitem__(0, nn.Conv2d(3, 8, 3)),
    ],
)
def test_writes_that_torch_does_not_record(change):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval(), randn(2, 3, 5, 5)
    program = assert_matches_torch(model, x)
    change(model, x)
    torch.testing.assert_close(program(x), model(x))


def test_an_image_of_one_element():
    assert_matches_torch(nn.Sequential(nn.Conv2d(8, 1, 4), nn.Sigmoid()), randn(1, 8, 4, 4))


def test_a_view_that_needs_the_examples_strides():
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_matches_torch(lambda x: x.permute(0, 2, 3, 1).view(-1, 3) * 2, x)


def test_strides_survive_a_graph_break():
    def model(x):
        y = x.t() * 2
        torch._dynamo.graph_break()
        return y.t().view(-1)

    x = randn(3, 4)
    torch.testing.assert_close(torch.compile(model, backend="tilewright")(x), model(x))


def test_a_result_filled_row_by_row():
    def model(h):
        rows = h.new_zeros(60, 8)
        for i in range(60):
            rows[i] = h = h.tanh()
        return rows

    assert len(assert_matches_torch(model, randn(8)).ir("fused").splitlines()) < 5000


def test_a_long_chain_of_views():
    def model(x):
        for _ in range(1100):
            x = x[1:]
        return x * 2

    assert_matches_torch(model, randn(1200))


@pytest.mark.parametrize(("keys", "width"), [(5003, 16), (1024, 512)])
def test_long_or_wide_attention_holds_no_scores(keys, width):
    q, k = randn(1, 1, 1024, width), randn(1, 1, keys, width)
    image = assert_matches_torch(F.scaled_dot_product_attention, q, k, k, atol=1e-4, rtol=1e-4)._artifact.image
    assert image.main.arena_bytes < 2.1 * k.nbytes


def test_a_mapping_with_another_constructor():
    assert tw.compile(lambda x: defaultdict(list, a=x + 1), (torch.ones(1),))(torch.ones(1))["a"] == 2


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (pickle.dumps, "cannot be pickled"),
        (lambda program: program.save(None), "path"),
        (lambda program: tw.load(None), "path"),
        (lambda program: torch.vmap(program)(randn(2, 3)), "vmap"),
        (lambda program: tw.compile(torch.add, randn(3), randn(3)), "tuple"),
        (lambda program: tw.compile(torch.relu, (torch.zeros(1).expand(2**24, 2**24),)), "memory"),
    ],
)
def test_misuse_is_named(misuse, reason):
    program = tw.compile(torch.relu, (randn(3),))
    assert copy.deepcopy(program) is program
    with pytest.raises(tw.Error, match=reason):
        misuse(program)


def test_an_interrupt_during_threaded_calls():
    script = """
        import random, signal, numpy, tilewright
        T = "tensor<60000xf32>"
        text = f'func.func @main(%a: {T}) -> {T} {{ %0 = "ttir.exp"(%a) : ({T}) -> {T} return %0 : {T} }}'
        program = tilewright.compile(text, threads=2)
        x = numpy.zeros(60000, "f")
        program(x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
                for _ in range(200):
                    program(x.copy())
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        print(program(x).sum())
    """
    assert run_python(script) == "60000.0"
