"""Sorts, selections, scans and scatters, on each side of every size at which the method changes."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import randint, randn

import tilewright as tw


def with_ties(shape, dtype):
    x = (randn(shape) * 20).round() / 4
    if dtype.is_floating_point:
        for odd in float("nan"), float("inf"), -float("inf"), -0.0:
            x[torch.rand(shape) < 0.01] = odd
        return x.to(dtype)
    extremes = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    return torch.where(torch.rand(shape) < 0.05, extremes[randint(2, shape)], (x * 4).to(dtype))


def kernels(program):
    return " ".join(kernel.name for kernel in program._artifact.image.kernels)


TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_sorts_are_stable(dtype):
    def sorts(*rows):
        return [tuple(x.sort(dim=n % 2, descending=n % 3 == 0, stable=True)) for n, x in enumerate(rows)]

    shapes = (1, 3), (5, 17), (64, 2), (3, 128), (129, 2), (2, 5000)
    assert_matches_torch(sorts, *(with_ties(shape, dtype) for shape in shapes), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("shape", "dim", "count"), [((3, 20011), 1, 50), ((1024, 3), 0, 1), ((2, 300, 2), 1, 7)])
def test_the_first_places_are_those_of_a_stable_sort(dtype, shape, dim, count):
    x = with_ties(shape, dtype)
    for largest in True, False:
        expected = [each.narrow(dim, 0, count) for each in x.sort(dim=dim, descending=largest, stable=True)]
        program = tw.compile(lambda x, largest=largest: list(x.topk(count, dim, largest)), (x,))
        torch.testing.assert_close(program(x), expected, rtol=0, atol=0, equal_nan=True)
        assert "reduce" in kernels(program)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_one_rank_is_found_with_no_sort(dtype):
    x = with_ties((4, 1001), dtype)
    program = tw.compile(lambda x: (*x.kthvalue(700), x.nanmedian(1).values, x.median(0).values, x.median()), (x,))
    expected = *(each[:, 699] for each in x.sort(stable=True)), x.nanmedian(1).values, x.median(0).values, x.median()
    torch.testing.assert_close(program(x), expected, rtol=0, atol=0, equal_nan=True)
    assert "select" in kernels(program) and "sort" not in kernels(program)


@pytest.mark.parametrize("shape", [(1, 70_001, 1), (3, 16_400, 1), (7, 33, 1), (2, 9, 3), (1, 20, 1100), (3, 5, 37)])
def test_scans(shape):
    def scans(x, odd, whole):
        return x.cumsum(1), (1 + x / 500).cumprod(1), tuple(odd.cummax(1)), tuple(odd.cummin(1)), whole.cumsum(1)

    assert_matches_torch(scans, randn(shape), with_ties(shape, torch.float32), with_ties(shape, torch.int64))


@pytest.mark.parametrize("width", [1, 3, 40, 300])
def test_scatters_combine_in_order(width):
    def scatters(x, rows, places, values):
        slices = x.index_add(0, rows, values), x.index_put((rows[:1],), values[:1])
        return *slices, x.scatter_add(0, places, values), x.T.scatter_reduce(1, places.T, values.T, "amax")

    arguments = randn(50, width), randint(50, (900,)), randint(50, (900, width)), randn(900, width)
    assert_matches_torch(scatters, *arguments, rtol=0, atol=1e-5)


def test_a_lookup_within_a_scatter_is_still_checked():
    def bags(ids, table, offsets):
        return F.embedding_bag(ids, table, offsets, mode="sum")

    ids, rest = randint(90, (4000,)), (randn(90, 64), torch.tensor([0, 0, 7, 3000]))
    program = assert_matches_torch(bags, ids, *rest, rtol=0, atol=2e-4)
    assert program._artifact.image.main.arena_bytes < 4000 * 64
    ids[3500] = 90
    with pytest.raises(tw.Error, match="out of range"):
        program(ids, *rest)
