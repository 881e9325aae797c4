"""A call that is like the last takes a short cut. Whatever differs must still be seen."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.api.program import Program


def warmed(model, *args, **options):
    program = tw.compile(model, args, **options)
    for _ in range(3):
        program(*args)
    return program


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("size", [3, 600])
def test_results_are_new_each_time(convert, size, monkeypatch):
    program = warmed(lambda x, y: {"sum": x + y, "pair": (x * y, 7)}, convert(randn(size, size)), convert(randn(size)))
    monkeypatch.setattr(Program, "_run", lambda *_: pytest.fail("it went the whole way"))
    pairs = [(convert(randn(size, size)), convert(randn(size))) for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda pair: program(pair[0], y=pair[1]), pairs))
    assert_close(results, [{"sum": x + y, "pair": (x * y, 7)} for x, y in pairs])


def test_a_tensor_of_another_kind_is_not_read_as_the_last_was():
    program = warmed(lambda x: x + 1, randn(4, 4))
    x = randn(4, 4)
    for other in x.T, randn(4).expand(4, 4), x._neg_view(), torch._efficientzerotensor(4, 4), randn(17)[1:].view(4, 4):
        assert_close(program(other), other + 1)
        assert_close(program(x), x + 1)
    assert program(x.clone().requires_grad_()).requires_grad
    with torch.inference_mode():
        assert program(x).is_inference()
    assert not program(x).is_inference()
    (freed := randn(17)[1:].view(4, 4)).untyped_storage().resize_(0)
    for wrong, words in (freed, "freed"), (x.double(), "float64"), (randn(4, 5), r"\[4, 5\]"), (3, "must be a tensor"):
        with pytest.raises(tw.Error, match=words):
            program(wrong)


def test_an_array_of_another_kind_is_not_read_as_the_last_was():
    program = warmed(lambda x: x + 1, x := randn(4, 4).numpy())
    for other in x.T, x[::-1], x.astype(">f4"), np.broadcast_to(x[0], (4, 4)):
        np.testing.assert_array_equal(program(other), other + 1)


@pytest.mark.parametrize("freeze", [False, True])
def test_new_weights_are_seen(freeze):
    model, x = nn.Linear(40, 40).requires_grad_(False), randn(9, 40)
    program, before = warmed(model, x, freeze=freeze), model(x)
    model.weight.numpy()[3, 5] = 8
    model.bias = nn.Parameter(randn(40), requires_grad=False)
    assert_close(program(x), before if freeze else model(x))
    program.refresh()
    assert_close(program(x), model(x))


def test_a_failure_is_still_explained():
    program = warmed(lambda x, i: x[i], x := randn(5), torch.tensor([1]))
    with pytest.raises(tw.Error, match="out of range"):
        program(x, torch.tensor([5]))
    assert program(x, torch.tensor([4])) == x[4]


@torch.no_grad()
def test_the_back_end_takes_the_short_cut(monkeypatch):
    compiled, x = torch.compile(lambda x: (x * 2, (x + 1).T), backend="tilewright"), randn(3, 4)
    for _ in range(3):
        compiled(x)
    monkeypatch.setattr(Program, "_run", lambda *_: pytest.fail("it went the whole way"))
    assert_close(compiled(x := randn(3, 4)), (x * 2, (x + 1).T), check_stride=True)
