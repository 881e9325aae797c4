"""One code serves every size in range, and touches nothing outside its tensors."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dynamic_programs import assert_agrees
from torch import nn, randn
from torch.export import Dim
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.runtime import memory
from tilewright.targets.cpu.pipeline import Recipe

TABLE, WEIGHT = randn(11, 5), randn(19, 7)
KERNELS = randn(4, 3, 3, 3), randn(3, 1, 3, 3)
#: Of a matrix whose two sizes vary.
FUNCTIONS = {
    "map": lambda x: (x * 2 + 1).tanh(),
    "types": lambda x: (x.double().exp(), x > 0, (x * 9).to(torch.int8), x.half(), (x * 9).long() % 3),
    "reductions": lambda x: (x.sum(), x.amax(0), x.prod(1), x.softmax(1), x.argmin(1), (x > 2).any(1)),
    "products": lambda x: (x @ x.T, x.T @ x, x[:, :, None].expand(-1, -1, 19) @ WEIGHT),
    "moves": lambda x: (x.T.contiguous(), x.flip(1), torch.cat([x, x], 1), F.pad(x, (2, 1, 0, 3)), x.flatten() + 1),
    "lookups": lambda x: (TABLE[(x.abs() * 3).long() % 11], x.gather(1, x.argsort(dim=1, stable=True))),
    "scans": lambda x: (x.cumsum(0), x.cumsum(1), *x.cummax(1), x.flatten().cumsum(0)),
    "sorts": lambda x: (*x.sort(0), *x.topk(1), x.median(1).values),
    "scatters": lambda x: (x.scatter_add(1, x.argsort(1), x), x.index_add(0, x.argmax(0)[:1], x[:1])),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None, :, None] * WEIGHT[0]] * 3, is_causal=True),
    "images": lambda x: (
        F.conv2d(image := x.expand(1, 3, -1, -1), KERNELS[0], padding=1),
        F.conv2d(image, KERNELS[1], padding=1, groups=3),
        F.max_pool2d(image, 3, 1, 1),
    ),
}
MATRIX = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(Recipe, "compile", lambda *_, **__: pytest.fail("a call compiled"))
    monkeypatch.setattr("tilewright.runtime.cache.Shelf.fetch", lambda *_: pytest.fail("a call looked for other code"))


def fenced(count, at_end):
    """Bytes that touch a page which cannot be read or written."""
    page, inner = mmap.PAGESIZE, -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in 0, page + inner:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + start), page, 0)
    return whole[page + (inner - count) * at_end :][:count]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_tail_touches_memory_outside_its_tensor(name, monkeypatch):
    program = tw.compile(function := FUNCTIONS[name], (randn(5, 7),), dynamic_shapes=MATRIX)
    forbid_compiling(monkeypatch)
    sizes = [*((1 + n % 13, n) for n in range(1, 70)), *((n, 1 + n % 5) for n in range(1, 70)), (3, 300), (131, 129)]
    for at_end in True, False:
        monkeypatch.setattr(memory, "allocate", lambda count, at_end=at_end: fenced(count, at_end))
        for shape in sizes:
            program._callers.served.clear()
            program._callers.general.program._device.workspace.arenas.clear()
            x, array = randn(shape), fenced(4 * shape[0] * shape[1], at_end).view(np.float32).reshape(shape)
            array[:] = x
            actual = pytree.tree_map(torch.from_numpy, program(array))
            torch.testing.assert_close(*map(pytree.tree_leaves, (actual, function(x))), rtol=2e-3, atol=2e-4)


def test_a_huge_bound_costs_no_memory(monkeypatch):
    model, sizes = nn.TransformerEncoderLayer(16, 2, 20, batch_first=True).eval(), []
    allocate = memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda count: sizes.append(count) or allocate(count))
    dims = {0: Dim("batch", min=1, max=2**31 - 1), 1: Dim("length", min=1, max=2**31 - 1)}
    assert_agrees(tw.compile(model, (randn(2, 5, 16),), dynamic_shapes=(dims,)), model, randn(3, 9, 16))
    assert 0 < max(sizes) < 1 << 20


def test_sizes_that_no_memory_could_hold_are_refused():
    program = tw.compile(lambda x: (x[:, None] * x).cumsum(0)[-1], (randn(5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    with pytest.raises(MemoryError, match="GiB"):
        program(randn(1 << 22))


def test_work_that_depends_on_a_size_is_not_prepared_with_the_weights(monkeypatch):
    layer = nn.Linear(5, 5).requires_grad_(False)

    def model(x):
        n = x.shape[0]
        return x + layer(TABLE[:n]) + TABLE[:n].sum(0) + torch.arange(n).sum() + layer.bias * n + TABLE[n - 1]

    program = tw.compile(model, (randn(4, 5),), dynamic_shapes=({0: Dim("n", min=2, max=10)},))
    forbid_compiling(monkeypatch)
    for rows in 2, 9, 4:
        assert_agrees(program, model, randn(rows, 5))


def test_an_index_is_checked_against_the_calls_own_size():
    dims = {0: Dim.DYNAMIC}
    program = tw.compile(lambda x, i: x.gather(0, i), (randn(9), torch.arange(4)), dynamic_shapes=(dims, dims))
    assert program(x := randn(20), torch.tensor([19, 0, 3])).equal(x[[19, 0, 3]])
    with pytest.raises(tw.Error, match="out of range"):
        program(randn(5), torch.tensor([0, 1, 5]))


def test_a_long_sum_stays_accurate():
    program = tw.compile(lambda x: (x.sum(), x.sum(0), x.sum(1)), (randn(5, 7),), dynamic_shapes=MATRIX)
    for shape in (2, 3_000_001), (3_000_001, 2):
        x = torch.full(shape, 0.1)
        exact = [each.float() for each in (x.double().sum(), x.double().sum(0), x.double().sum(1))]
        torch.testing.assert_close(list(program(x)), exact, rtol=2e-5, atol=0)


def test_winograds_method_gives_way_at_any_size():
    model = nn.Conv2d(64, 64, 3, padding=1)
    program = tw.compile(model, (randn(2, 64, 20, 20),), dynamic_shapes=(dict.fromkeys((0, 2, 3), Dim.DYNAMIC),))
    assert program._callers.general.program._artifact.image.may_be_inexact
    (x := randn(1, 64, 13, 30))[0, 0, 4, 4] = 1e9
    with torch.no_grad():
        torch.testing.assert_close(program(x)[..., 7:], model(x)[..., 7:], rtol=1e-4, atol=1e-4)


def test_the_back_end_compiles_nothing_after_dynamos_own_traces(monkeypatch):
    model = nn.TransformerEncoderLayer(16, 2, 20, batch_first=True).eval()
    compiled = torch.compile(lambda x: model(x) * 2, backend="tilewright", dynamic=True)
    with torch.no_grad():
        compiled(randn(2, 5, 16))
        forbid_compiling(monkeypatch)
        for shape in (3, 40), (7, 2):
            torch.testing.assert_close(compiled(x := randn(*shape, 16)), model(x) * 2, rtol=1e-4, atol=1e-4)


def test_every_stage_prints_with_its_sizes():
    artifact = tw.compile(
        FUNCTIONS["products"], (randn(5, 7),), dynamic_shapes=MATRIX
    )._callers.general.program._artifact
    for stage, word in ("linalg", "?x"), ("fused", "param.value"), ("vector", "maskedstore"), ("llvm", "masked.load"):
        assert word in artifact.text(stage)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x[:, y.shape[0] - 1 :].sum(-1).flip(1) * 2,
        lambda x, y: x[:, y.shape[0] :].cumsum(2),
        lambda x, y: (part := x[:, 2 * y.shape[0] :]).scatter_add(0, (part > 0).long(), part * 2),
    ],
)
def test_a_difference_of_two_sizes(function, monkeypatch):
    """It is 1, or less, where both sizes are typical."""
    program = tw.compile(function, (randn(64, 40, 32), randn(4)), dynamic_shapes=({1: Dim.AUTO}, {0: Dim.AUTO}))
    forbid_compiling(monkeypatch)
    for args in (randn(64, 40, 32), randn(4)), (randn(64, 300, 32), randn(5)):
        torch.testing.assert_close(program(*args), function(*args), rtol=1e-4, atol=1e-4)


def test_a_sum_over_a_varying_size_and_a_long_fixed_one_is_accurate():
    x = torch.full((8, 2, 20000, 32), 0.1)
    program = tw.compile(lambda x: x.sum((0, 2)), x, dynamic_shapes=({0: Dim.AUTO},))
    torch.testing.assert_close(program(x), x.double().sum((0, 2)).float(), rtol=2e-5, atol=0)


def test_a_probe_for_an_attribute_compiles_nothing(monkeypatch):
    program = tw.compile(torch.sin, randn(5, 4), dynamic_shapes=MATRIX)
    forbid_compiling(monkeypatch)
    assert not hasattr(program, "shape") and not hasattr(program, "_repr_html_")


def test_a_product_of_sizes_keeps_to_the_limit_on_a_dimension():
    general = tw.compile(lambda x: x.flatten().argmax(), randn(5, 4), dynamic_shapes=MATRIX)._callers.general
    assert general.at(general.parametric.sizes_for([(2**15, 2**15)]))
    assert not general.at(general.parametric.sizes_for([(2**16, 2**15)]))


def test_a_computed_size_of_one_is_served():
    model, image = nn.Conv2d(3, 4, 3, 2, 1), {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    program, x = tw.compile(model, randn(2, 3, 16, 16), dynamic_shapes=(image,)), randn(2, 3, 2, 2)
    torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 8, 3, 1, 1),
        nn.Conv2d(4, 8, 3, 2, 1),
        nn.ConvTranspose2d(4, 3, 2, 2),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ],
    ids=str,
)
def test_one_backward_pass_serves_every_image(layer, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="tilewright", dynamic=True)
    for shape in (3, 4, 22, 26), (5, 4, 22, 26), (6, 4, 18, 30):
        wanted = (x := randn(shape, requires_grad=True)), *layer.parameters()
        found = (torch.autograd.grad(each(x).square().sum(), wanted) for each in (compiled, layer))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
        forbid_compiling(monkeypatch)
