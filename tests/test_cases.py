"""Cases that other compilers got wrong, each with its right answer written out."""

import gc
import weakref
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import nn, tensor

import tilewright as tw


def run(function, *args):
    return tw.compile(function, args)(*args)


def assert_is(actual, expected, atol=0):
    torch.testing.assert_close(actual, tensor(expected, dtype=actual.dtype), rtol=0, atol=atol, equal_nan=True)


def int32(values):
    return tensor(values, dtype=torch.int32)


def spelled_out_without_keepdim(x):
    centred = x - x.mean(-1)
    return centred / (centred.pow(2).mean(-1) + 1e-5).sqrt()


EXACT = {
    "64-bit clamp": (lambda x: x.clamp(1, 2**63 - 1), tensor([0, 5, 2**40]), [1, 5, 2**40]),
    "integer argmax": (lambda x: x.argmax(), int32([16777216, 16777217]), 1),
    "integer cumsum": (lambda x: x.cumsum(0), int32([16777216, 1, 1]), [16777216, 16777217, 16777218]),
    "argmax of a tie": (lambda x: x.argmax(), tensor([3.0, 1, 3]), 0),
    "argmax of NaN": (lambda x: x.argmax(), tensor([1, nan, 3]), 1),
    "remainder": (lambda x: x.remainder(-94.5), tensor(95.0), -94),
    "fmod": (lambda x: x.fmod(-94.5), tensor(95.0), 0.5),
    "floor division": (lambda x: x // 2, tensor(-7), -4),
    "softmax of large values": (lambda x: x.softmax(0), tensor([1000, 1000, -inf]), [0.5, 0.5, 0]),
    "nearest interpolation": (lambda x: F.interpolate(x, scale_factor=1.4), tensor([[[[5.0, 7]]]]), [[[[5, 7]]]]),
    "spare lanes in amax": (lambda x: x.amax(), torch.arange(-19, 0, dtype=torch.int8), -1),
    "spare lanes in argmax": (lambda x: x.argmax(), torch.arange(-19, 0, dtype=torch.int8), 18),
    "a cast there and back": (lambda x: x.half().float() - x, tensor([2049, 7e4]), [-1, inf]),
    "a product before softmax": (lambda x: (x * 1e10).softmax(0), tensor([1.1, 0.3]), [1, 0]),
    "times zero": (lambda x: x * 0, tensor([inf, nan, 1]), [nan, nan, 0]),
    "powers": (lambda x: x ** tensor([3, 0, 0.5]), tensor([-2.0, 0, -2]), [-8, 1, nan]),
    "signed overflow": (lambda x: x + 1 > x, int32(2**31 - 1), False),
    "a scalar takes the tensor's type": (lambda x: x == 0.1, tensor([0.1], dtype=torch.bfloat16), [True]),
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.parametrize("folded", [False, True], ids=["argument", "constant"])
def test_exact_answer(case, folded):
    function, x, expected = EXACT[case]
    values = x.tolist()
    actual = run(lambda: function(tensor(values, dtype=x.dtype))) if folded else run(function, x)
    assert actual.dtype == function(x).dtype
    assert_is(actual, expected)


@pytest.mark.parametrize(
    ("size", "window", "expected"),
    [
        ((80, 200), {"kernel_size": 3, "stride": 2}, (40, 100)),
        ((5, 5), {"kernel_size": 2, "stride": 2, "padding": 1}, (3, 3)),
        ((32, 32), {"kernel_size": 3, "stride": 1, "dilation": 2}, (28, 28)),
    ],
)
def test_ceil_mode(size, window, expected):
    x = torch.randn(1, 2, *size)
    program = assert_matches_torch(lambda x: F.max_pool2d(x, **window, ceil_mode=True), x, rtol=0, atol=0)
    assert program(x).shape[2:] == expected


def test_the_divisor_at_an_edge():
    pooled = run(lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True), torch.ones(1, 1, 4, 4))
    assert_is(pooled[0, 0, 0], [4 / 9, 2 / 3, 1 / 3], atol=1e-7)


def test_a_broadcast_that_is_reshaped():
    x = torch.randn(6, 2)
    assert_is(run(lambda x: x[:, None].expand(400, 6, 1, 2).reshape(2400, 2), x), x.tolist() * 400)


def test_a_broadcast_that_is_returned():
    x = torch.randn(6, 2)
    assert_is(run(lambda x: x.expand(400, 6, 2), x), [x.tolist()] * 400)


def test_layer_norm_far_from_zero():
    assert_is(run(lambda x: F.layer_norm(x, [3]), tensor([10000.0, 10001, 10002])), [-1.2247, 0, 1.2247], atol=5e-5)


def test_a_look_alike_of_layer_norm():
    actual = run(spelled_out_without_keepdim, tensor([[1.0, 3], [5, 11]]))
    assert_is(actual, [[-0.2774, -1.6667], [0.8321, 1]], atol=1e-4)


@pytest.mark.parametrize("keys", [3, 1030])
def test_a_fully_masked_row(keys):
    query, key, mask = torch.randn(1, 2, 3, 8), torch.randn(1, 2, keys, 8), torch.ones(3, keys, dtype=torch.bool)
    mask[1] = False
    program = assert_matches_torch(lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask), query, key, mask)
    assert_is(program(query, key, mask)[0, :, 1], [[0] * 8] * 2)


def test_a_written_buffer_is_not_evaluated_once():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(2))

        def forward(self, x):
            doubled = self.cache * 2  # depends on no argument
            self.cache.add_(x)
            return doubled

    model, x = Cache(), tensor([1.0, 2])
    program = tw.compile(model, (x,))
    assert [program(x).tolist() for _ in range(3)] == [[0, 0], [2, 4], [4, 8]]
    assert model.cache.tolist() == [3, 6]


@pytest.mark.parametrize(
    "double",
    [
        lambda model: model.weight.mul_(2),
        lambda model: model.load_state_dict({"weight": model.weight * 2}),
        lambda model: model.load_state_dict({"weight": model.weight * 2}, assign=True),
        lambda model: setattr(model.weight, "data", model.weight * 2),
    ],
    ids=["mul_", "load_state_dict", "assign", "new storage"],
)
def test_changed_weights_are_prepared_again(double):
    model, x = nn.Linear(32, 48, bias=False), torch.ones(5, 32)
    nn.init.ones_(model.weight)
    program = tw.compile(model, (x,))
    assert program(x).unique().tolist() == [32]
    with torch.no_grad():
        double(model)
    assert program(x).unique().tolist() == [64]


def prepared(program):
    return [array for arrays in program._executable._code._binder._held.values() for array in arrays]


@pytest.mark.parametrize("length", [1, 7])
def test_prefill_and_decode_share_one_prepared_copy(length):
    model = nn.Sequential(nn.Linear(64, 130), nn.GELU(), nn.Linear(130, 64))
    prefill, decode = (assert_matches_torch(model, torch.randn(1, tokens, 64)) for tokens in (47, length))
    assert len(prepared(prefill)) >= 2
    assert set(map(id, prepared(decode))) == set(map(id, prepared(prefill)))
    copies = list(map(weakref.ref, prepared(prefill)))
    del prefill, decode
    gc.collect()
    assert all(copy() is None for copy in copies)


def test_one_value_returned_twice():
    first, second = run(lambda x: (x + 1,) * 2, tensor([1, 2]))
    assert first.tolist() == [2, 3]
    del first
    gc.collect()
    assert second.tolist() == [2, 3]


def test_an_input_returned_and_a_result_kept():
    program = tw.compile(lambda x: (x, (x + 1).cumsum(0)), (tensor([1, 2]),))
    kept = program(tensor([1, 2]))
    later = program(tensor([7, 8]))
    del program
    gc.collect()
    assert [each.tolist() for each in (*kept, *later)] == [[1, 2], [2, 5], [7, 8], [8, 17]]


def test_a_returned_weight_does_not_expose_its_prepared_copy():
    weight = tensor([1.0, 2])
    program = tw.compile(lambda: weight * 2)
    program().zero_()
    assert program().tolist() == [2, 4]


def test_two_empty_destinations_stay_two():
    def fill(x):
        first, second = torch.empty(2), torch.empty(2)
        first.copy_(x)
        second.copy_(-x)
        return first, second

    assert [each.tolist() for each in run(fill, tensor([1.0, 2]))] == [[1, 2], [-1, -2]]


def test_the_gradient_of_take_along_axis():
    def gradient(x, index, seed):
        return torch.ops.aten.gather_backward(seed, x, 1, index, False)

    index, seed = tensor([[0, 0, 2], [1, 1, 1]]), tensor([[1.0, 2, 3], [4, 5, 6]])
    assert_is(run(gradient, torch.zeros(2, 3), index, seed), [[3, 0, 3], [0, 15, 0]])


def test_repeated_indices_add_up():
    assert_is(run(lambda i, x: torch.zeros(3).scatter_add(0, i, x), tensor([2, 0, 2]), tensor([1.0, 2, 4])), [2, 0, 5])


@pytest.mark.parametrize("index", [4, -1, 2**32, 2**63 - 1, -(2**63)])
def test_an_embedding_index_out_of_range(index):
    model = nn.Embedding(4, 3)
    program = tw.compile(model, (tensor([0, 1]),))
    with pytest.raises(tw.Error, match="embedding"):
        program(tensor([0, index]))
    assert torch.equal(program(tensor([0, 3])), model.weight[[0, 3]])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_division_does_not_trap(dtype):
    lowest = torch.iinfo(dtype).min
    a, b = tensor([7, lowest], dtype=dtype), tensor([2, -1], dtype=dtype)
    quotient, rest = run(lambda a, b: (a.div(b, rounding_mode="trunc"), a.fmod(b)), a, b)
    assert (quotient.tolist(), rest.tolist()) == ([3, lowest], [1, 0])


def test_one_example_passed_twice():
    t = torch.zeros(2)
    assert_is(tw.compile(lambda a, b: a - b, (t, t))(tensor([5.0, 5]), tensor([1.0, 2])), [4, 3])


def test_a_write_over_its_own_source():
    x = torch.arange(5)
    run(lambda x: x[1:].copy_(x[:-1].clone()), x)
    assert x.tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("arange", [torch.arange, np.arange])
def test_inputs_that_overlap_only_at_call_time(arange):
    program, t = tw.compile(lambda left, right: left.add_(10) + right, (torch.arange(3), torch.arange(3))), arange(4)
    with pytest.raises(tw.Error, match=r"left.*right"):
        program(t[:3], t[1:])
    assert t.tolist() == [0, 1, 2, 3]
