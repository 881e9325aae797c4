"""SciPy's sparse arrays as arguments, weights and results, against SciPy running the same function."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import tilewright as tw
from tilewright.errors import CallError, UnsupportedError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sparse(rng, kind, *shape, dtype=np.float64, density=0.3):
    values = (rng.integers(-9, 9, shape) * (rng.random(shape) < density)).astype(dtype)
    return getattr(sp, kind)(values, **{"blocksize": (2, 2)} if kind.startswith("bsr") else {})


def assert_same(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
        return
    if sp.issparse(expected):
        assert type(actual) is type(expected)
        actual, expected = actual.toarray(), expected.toarray()
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


# Each takes two sparse matrices of 6×8 and a dense one.
FUNCTIONS = {
    "products": lambda a, b, x: (a @ x[0], a.dot(x.T), x @ b.T, x[:, 0] @ a),
    "sparse product": lambda a, b, x: a @ b.T,
    "elementwise": lambda a, b, x: (a + b, a - 2 * b, a.multiply(b), a.maximum(b)),
    "with dense": lambda a, b, x: (a * x, a.multiply(x[0]), a + x, x - b, a / (1 + x * x)),
    "unary": lambda a, b, x: (abs(a), -a, a.power(2), a**3, a / 2, a.sin(), a.astype(np.float32), a > 1),
    "reductions": lambda a, b, x: (a.sum(), a.sum(axis=0), a.mean(axis=1), a.max(), a.min(axis=1)),
    "formats": lambda a, b, x: (a.T, a.tocoo(), a.tocsc(), a.toarray(), x * a.shape[0] * sp.issparse(a)),
}


@pytest.mark.sample("products-csr_array", "sparse product-csc_array", "reductions-coo_array", "with dense-csr_array")
@pytest.mark.parametrize("kind", ["csr_array", "csc_array", "coo_array", "bsr_array"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_op_matches_scipy(rng, kind, name):
    call = sparse(rng, kind, 6, 8), sparse(rng, kind, 6, 8), rng.random((6, 8))
    program = tw.compile(FUNCTIONS[name], call)
    for _ in range(2):
        assert_same(program(*call), FUNCTIONS[name](*call))


@pytest.mark.sample("int32-float32")
@pytest.mark.parametrize(
    "types",
    ["float32-float64", "int32-float32", "int64-int32", "float32-float32", "bool-int8", "bool-bool", "uint8-int8"],
)
def test_types_are_promoted_as_by_scipy(rng, types):
    def function(a, x):
        return a @ x, a.multiply(x), a * 2.5, a / 2, a.sum(axis=1), a.mean()

    first, second = types.split("-")
    call = sparse(rng, "csr_array", 6, 8, dtype=first), rng.integers(9, size=8).astype(second)
    assert_same(tw.compile(function, call)(*call), function(*call))


@pytest.mark.sample("0x4")
@pytest.mark.parametrize("shape", ["0x4", "1x1", "1x4"])
def test_a_matrix_may_be_empty_or_thin(shape):
    def function(a):
        return a.sum(axis=0), a.T @ a, a + a

    a = sp.csr_array(np.ones([int(size) for size in shape.split("x")]))
    assert_same(tw.compile(function, a)(a), function(a))


def test_a_huge_coo_array_stays_coo():
    a = sp.coo_array(([1.0, 2.0], ([5, 10**9 - 1], [3, 4])), shape=(10**9, 10**9))
    result = tw.compile(lambda a: a + a.T, a)(a)
    result.sum_duplicates()
    assert (result.format, result.row.tolist(), result.data.tolist()) == ("coo", [3, 4, 5, 10**9 - 1], [1, 2, 1, 2])


def test_a_matrix_class_multiplies_as_a_matrix(rng):
    def function(a, x):
        return a * x, x * a, 2 * a, a**2

    call = sparse(rng, "csr_matrix", 5, 5), rng.random((5, 5))
    assert_same(tw.compile(function, call)(*call), function(*call))
    with pytest.raises(UnsupportedError, match=r"numpy\.matrix"):
        tw.compile(lambda a: a.sum(axis=1), call[0])


def test_torch_functions_and_numpy_constants_are_taken(rng):
    a, x = sparse(rng, "coo_array", 3, 4, 5), rng.random(5)
    program = tw.compile(lambda a, x: torch.einsum("ijk,k->i", a, x).tanh(), (a, x))
    assert_same(program(a, x), np.tanh(np.einsum("ijk,k->i", a.toarray(), x)))
    b = sparse(rng, "csr_array", 5, 5)
    assert_same(tw.compile(lambda b: (b @ x, x @ b), b)(b), (b @ x, x @ b))


def test_other_forms_of_an_argument_are_converted(rng):
    a, x = sparse(rng, "csr_array", 6, 8), rng.random(8)
    program = tw.compile(lambda a, x: a @ x, (a, x))
    wide = sp.csr_array((a.data, a.indices.astype(np.int64), a.indptr.astype(np.int64)), a.shape)
    loose = sp.csr_array(([1.0, 2.0, 3.0], [5, 1, 5], [0, 3, 3, 3, 3, 3, 3]), a.shape)
    others = [a.asformat(name) for name in ("coo", "csc", "bsr", "lil", "dok", "dia")]
    for each in a, a, wide, loose, sp.csr_matrix(a), sp.csr_array(a.shape), *others:
        assert_same(program(each, x), each @ x)
    assert_same(program(torch.tensor(a.toarray()).to_sparse(), x).numpy(), a @ x)
    wide.indices[0] += 2**32
    (broken := a.tocsc()).indptr[2] = 10**6
    for each, words in (wide, "out of range"), (broken, "positions"), (a.T, "shape"):
        with pytest.raises(CallError, match=words):
            program(each, x)


@pytest.mark.sample("csr_array")
@pytest.mark.parametrize("kind", ["csr_array", "coo_array", "csc_matrix"])
def test_a_held_array_is_a_weight(rng, kind):
    a, x = sparse(rng, kind, 6, 8), rng.random(8)

    def function(x):
        return a.T @ (a @ x)

    program = tw.compile(function, (x,))
    assert_same(program(x), function(x))
    a.data *= 2
    assert_same(program(x), function(x))
    a = -a
    assert_same(program(x), function(x))
    assert len(program._programs.kept) == 1
    a = sparse(rng, kind, 6, 8, density=0.8)
    assert_same(program(x), function(x))


def test_what_scipy_computes_of_held_arrays_is_followed(rng):
    a, x = abs(sparse(rng, "csr_array", 5, 5, density=0.8)), rng.random(5)

    def function(x):
        return sp.diags_array(1 / np.sqrt(1 + a.sum(axis=1))) @ ((a @ a) @ x)

    program = tw.compile(function, (x,))
    for _ in range(2):
        assert_same(program(x), function(x))
        a.data += 1


def test_a_program_with_a_sparse_result_is_tuned(rng):
    a = sparse(rng, "csr_array", 120, 120, density=0.1)
    assert_same(tw.compile(lambda a: a @ a, a, tune=0.2)(a), a @ a)


REFUSED = {
    "nnz": lambda a: a.nnz,
    "data": lambda a: a.data,
    "indexing": lambda a: a[0],
    "writing": lambda a: a.__imul__(2),
    "nonzero": lambda a: a.nonzero(),
    "would not keep": lambda a: a < 1,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_supported_is_refused(rng, words):
    with pytest.raises(UnsupportedError, match=words):
        tw.compile(REFUSED[words], sparse(rng, "csr_array", 4, 4))


def test_numpy_arrays_meet_traced_ones(rng):
    a, x, scale = sparse(rng, "csr_array", 5, 5, density=0.8), rng.random(5, np.float32), rng.random(5)

    def function(x):
        return a.sum(axis=0) * x - (a @ x) / scale

    program = tw.compile(function, (x,))
    for _ in range(2):
        assert_same(program(x), function(x))
        scale += 1
