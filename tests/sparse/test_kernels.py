"""Matrices that are large enough to be shared among threads, laid out anew and sorted, against SciPy."""

import re

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.errors import InvalidIRError, UnsupportedError
from tilewright.runtime.encoding import Encoding


def whole_numbers(rng, *shape):
    """Sums of these are exact in any order."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def uneven(rng, rows, columns, entries):
    """A band, a few very long rows, and many empty ones."""
    scattered = (rng.random(entries) ** 6 * rows).astype(np.int32), rng.integers(columns, size=entries, dtype=np.int32)
    band = sp.eye_array(rows, columns, k=1, dtype=np.float32).multiply(np.arange(rows)[:, None] > rows // 2)
    return sp.csr_array(sp.coo_array((whole_numbers(rng, entries), scattered), (rows, columns)) + band).astype(
        np.float32
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(5003, 6000), (70_001, 70_001)])
def test_a_weight_times_a_vector(rng, shape):
    a, x = uneven(rng, *shape, 40_000), whole_numbers(rng, shape[1])
    assert_array_equal(tw.compile(lambda x: torch.relu(a @ x), (x,), threads=2)(x), np.maximum(a @ x, 0))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_product_with_long_rows_comes_sorted(rng, threads):
    a = uneven(rng, 2000, 2000, 9000)
    given = torch.sparse_csr_tensor(
        *map(torch.from_numpy, (a.indptr, a.indices, a.data)), a.shape, check_invariants=True
    )
    product = tw.compile(lambda a: a @ a, (given,), threads=threads)(given)
    parts = product.crow_indices(), product.col_indices(), product.values()
    assert_array_equal(torch.sparse_csr_tensor(*parts, a.shape, check_invariants=True).to_dense(), (a @ a).toarray())


def test_a_long_sum_stays_accurate():
    a = sp.csr_array(np.full((2000, 2000), 0.1, np.float32))
    assert tw.compile(lambda a: a.sum(), (a,))(a) == pytest.approx(4e5, rel=1e-6)


@pytest.mark.parametrize(
    ("columns", "knob", "value"),
    [
        ((), "row_lanes", 1),
        ((), "row_lanes", 16),
        ((), "entry_lanes", 4),
        ((100,), "parallel", 0),
        ((100,), "parallel", 1),
        ((100,), "parallel", 2),
        ((100,), "vectors", 3),
        ((100,), "prefetch", 4),
        ((5,), "unroll", 2),
    ],
)
def test_a_knob_changes_the_code_and_not_the_values(rng, columns, knob, value):
    a, x = uneven(rng, 3000, 500, 20_000), whole_numbers(rng, 500, *columns)
    default = tw.compile(lambda x: a @ x, (x,), threads=2)
    text, count = re.subn(rf'(name = "{knob}", value = )\d+', rf"\g<1>{value}", default.ir("schedule"))
    changed = tw.compile(lambda x: a @ x, (x,), threads=2, schedule=text)
    assert count and changed.ir("llvm") != default.ir("llvm")
    assert_array_equal(changed(x), a @ x)


def test_a_knob_takes_only_its_choices(rng):
    a, x = uneven(rng, 30, 50, 200), whole_numbers(rng, 50)
    text = re.sub(r'(name = "row_lanes", value = )\d+', r"\g<1>3", tw.compile(lambda x: a @ x, (x,)).ir("schedule"))
    with pytest.raises(InvalidIRError, match=r"takes one of \[1, 4, 8, 16\] for the knob row_lanes, not 3"):
        tw.compile(lambda x: a @ x, (x,), schedule=text)


def test_layers_that_differ_only_in_their_sparse_formulas_stay_apart():
    class Layer(torch.nn.Module):
        def __init__(self, squash):
            super().__init__()
            self.squash, self.linears = squash, torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))

        def forward(self, a, x):
            return self.squash(a @ self.linears(x))

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(map(Layer, [torch.sin, torch.cos] * 4))

        def forward(self, a, x):
            for layer in self.layers:
                x = layer(a, x)
            return x

    model, example = Network().eval(), (torch.randn(6, 6).relu().to_sparse_csr(), torch.randn(6, 8))
    torch.testing.assert_close(tw.compile(model, example)(*example), model(*example).detach())


@pytest.mark.parametrize(
    ("levels", "words"),
    [
        ("i : dense", "needs a level for j"),
        ("i : dense, j : singleton", "needs a nonunique level above each singleton"),
        ("i : compressed(nonunique), j : compressed", "and above no compressed one"),
        ("i floordiv 2 : dense, j : compressed, i mod 3 : dense", "a floordiv and a mod by one number"),
        ("i : dense, j : loose_compressed", "and not loose_compressed"),
        ("i + j : dense, j : compressed", "must be a dimension"),
    ],
)
def test_a_bad_encoding_is_refused(levels, words):
    with pytest.raises((ValueError, UnsupportedError), match=words):
        Encoding.parse(f"map = (i, j) -> ({levels})")


@pytest.mark.parametrize("k", [0, 2, -3, 9])
def test_a_diagonal(rng, k):
    def formula(a):
        return a.diagonal(k), a.trace(k), a.count_nonzero(), (a - sp.eye_array(7, 9)).toarray()

    a = uneven(rng, 7, 9, 60)
    for ours, theirs in zip(tw.compile(formula, (a,))(a), formula(a), strict=True):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize("how", ["mean", "amax", "amin"])
def test_a_product_may_reduce_otherwise(how):
    example = (torch.randn(30, 20) - 1.5).relu().to_sparse_csr(), torch.randn(20, 11)
    program = tw.compile(lambda a, x: torch.sparse.mm(a, x, how), example)
    torch.testing.assert_close(program(*example), torch.sparse.mm(*example, how))


def test_repeated_entries_are_cast_and_masked_one_by_one():
    def formula(a, x):
        return (
            a.long().to_dense(),
            a.coalesce().long().to_dense(),
            a.to_sparse_csr().long().to_dense(),
            x.sparse_mask(a).to_dense(),
        )

    example = torch.sparse_coo_tensor([[0, 0], [1, 1]], [0.6, 0.6], (2, 2), check_invariants=True), torch.randn(2, 2)
    torch.testing.assert_close(tw.compile(formula, example)(*example), formula(*example))


def test_unsorted_values_may_also_be_a_dense_operand():
    def formula(w):
        return torch.sparse_csr_tensor(torch.tensor([0, 3, 3, 3]), torch.tensor([2, 0, 1]), w, (3, 3)).abs() @ w

    w = torch.tensor([1.0, -2.0, 5.0])
    assert tw.compile(formula, (w,))(w).tolist() == [2 * 1 + 5 * -2 + 1 * 5, 0, 0]


def test_an_outer_product_of_two_matrices():
    a, b = torch.randn(3, 4).relu(), torch.randn(2, 5).relu()
    program = tw.compile(lambda a, b: torch.einsum("ij,kl->ikjl", a, b), example := (a.to_sparse_csr(), b.to_sparse()))
    torch.testing.assert_close(program(*example).to_dense(), torch.einsum("ij,kl->ikjl", a, b))


def test_the_rows_of_a_huge_matrix_are_reduced_sparsely():
    places, shape = ([5, 5, 10**9 - 1], [7, 8, 9]), (10**9, 10**9)
    a = sp.coo_array(([1.0, 4.0, -2.0], places), shape)
    most = tw.compile(lambda a: a.max(axis=1), (a,))(a)
    assert dict(zip(*most.coords, most.data, strict=True)) == {5: 4, 10**9 - 1: 0}
    given = torch.sparse_coo_tensor(places, a.data, shape, check_invariants=True)
    logs = tw.compile(lambda a: torch.sparse.log_softmax(a, 1), (given,))(given).values()
    torch.testing.assert_close(logs, torch.cat([torch.tensor([1.0, 4.0]).log_softmax(0), torch.zeros(1)]).double())


def test_slices_with_only_two_lanes(rng):
    a, x = uneven(rng, 51, 40, 300).astype(np.float64), rng.integers(9, size=40).astype(np.float64)
    assert_array_equal(tw.compile(lambda x: a @ x, (x,), cpu="x86-64")(x), a @ x)


def test_a_long_reduction_may_follow_another():
    def formula(a, x):
        return (a @ x) / (1 + abs(a).sum(axis=1))

    size = 5_000_000
    a, x = sp.coo_array((np.float32([1, -3]), ([7, size - 1], [9, 2])), (size, size)), np.arange(size, dtype=np.float32)
    assert_array_equal(tw.compile(formula, (a, x))(a, x), formula(a, x))


def test_a_nearly_empty_example_does_not_choose_a_quadratic_order():
    """That would take 4 × 10¹⁰ steps."""
    size = 200_000
    a = sp.csr_array(([2.0], ([3], [5])), (size, size))
    b = sp.eye_array(size, format="csc")
    assert (tw.compile(lambda b: a @ b, (b,))(b) != a).nnz == 0


SAMPLED = {
    "residual": lambda s, u, v: (u @ v.T - s) * (s != 0),
    "heads": lambda s, u, v: s.unsqueeze(2) * (u[:, None, :2] + v[None, :, :2]),
    "distances": lambda s, u, v: s * ((u[:, None] - v[None]) ** 2).sum(-1),
}


@pytest.mark.parametrize("name", SAMPLED)
def test_what_is_sampled_is_never_formed(name):
    s, u, v = (torch.randn(600, 600) - 3).relu(), torch.randn(600, 8), torch.randn(600, 8)
    program = tw.compile(SAMPLED[name], example := (s.to_sparse(), u, v))
    torch.testing.assert_close(program(*example).to_dense(), SAMPLED[name](s, u, v))
    assert program._artifact.image.main.arena_bytes < s.numel()
