"""Torch's sparse tensors as arguments, weights and results, against eager or else the dense formula."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.api import variants
from tilewright.errors import CallError, ExecutionError, OptionError, ResourceError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "hybrid": lambda x: x.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
}


def sparse(layout, *shape, density=0.3):
    return LAYOUTS[layout](torch.randn(*shape) * (torch.rand(*shape) < density))


def csr(positions, coordinates, values, shape):
    parts = map(torch.as_tensor, (positions, coordinates, values))
    return torch.sparse_csr_tensor(*parts, shape, check_invariants=False)


def assert_same(actual, expected):
    """In layout, type and values. A sparse result must also keep all of torch's invariants."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
        return
    assert (actual.layout, actual.dense_dim()) == (expected.layout, expected.dense_dim())
    if actual.is_sparse:
        torch.sparse_coo_tensor(
            actual.indices(), actual.values(), actual.shape, is_coalesced=True, check_invariants=True
        )
    elif actual.layout != torch.strided:
        is_by_rows = actual.layout in (torch.sparse_csr, torch.sparse_bsr)
        names = ("crow_indices", "col_indices") if is_by_rows else ("ccol_indices", "row_indices")
        parts = [getattr(actual, name)() for name in (*names, "values")]
        torch.sparse_compressed_tensor(*parts, actual.shape, layout=actual.layout, check_invariants=True)
        assert parts[0].dtype == getattr(expected, names[0])().dtype
    torch.testing.assert_close(actual.to_dense(), expected.to_dense(), atol=1e-5, rtol=1e-4)


@pytest.fixture
def compiles(monkeypatch):
    """Has an item for each time that a program for dynamic sizes is compiled."""
    made, build = [], variants.build_program
    monkeypatch.setattr(variants, "build_program", lambda *args, **kwargs: made.append(1) or build(*args, **kwargs))
    return made


# Each takes two sparse matrices of 6×8 and a dense one, and lists the layouts that eager has it for.
EAGER = {
    "products": ("coo csr csc", lambda a, b, x: (a @ x.T, x @ b.t(), torch.sparse.mm(a, x.T))),
    "vector": ("coo csr bsr", lambda a, b, x: (a @ x[0], torch.mv(b, x[1]))),
    "addmm": ("csr", lambda a, b, x: (torch.addmm(x[:, :6], a, x.T, beta=2, alpha=3), F.linear(x, b, x[0, :6]))),
    "sparse addmm": ("coo csr", lambda a, b, x: torch.sparse.addmm(x[:, :6], a, x.T)),
    "sparse product": ("coo csr csc", lambda a, b, x: a @ b.t()),
    "smm": ("coo", lambda a, b, x: (torch.smm(a, x.T), torch.hspmm(a, x.T), torch.spmm(a, x.T))),
    "sampled": ("csr", lambda a, b, x: torch.sparse.sampled_addmm(a, x[:, :6], x, beta=0.5, alpha=2)),
    "mask": ("coo csr hybrid", lambda a, b, x: x.sparse_mask(a)),
    "union": ("coo csr hybrid", lambda a, b, x: (a + b, torch.add(a, b, alpha=2), x + a)),
    "difference": ("coo", lambda a, b, x: (a - b, x - a, a / 2, a**2)),
    "intersection": ("coo csr", lambda a, b, x: (a * b, a * x, 2 * a)),
    "unary": ("coo csr csc bsr bsc", lambda a, b, x: (-a, a.abs().sqrt(), torch.relu(a), a.tanh(), a.double())),
    "transpose": ("coo csr csc bsr bsc", lambda a, b, x: (a.t(), a.transpose(0, 1).to_dense(), a.mT)),
    "sums": ("coo hybrid", lambda a, b, x: (a.sum(), a.sum(1), torch.sparse.sum(a, 1), torch.sparse.sum(a, (0, 1)))),
    "kept sums": ("coo csr", lambda a, b, x: (a.sum(0, keepdim=True), a.sum(1, keepdim=True).to_dense())),
    "softmax": ("coo hybrid", lambda a, b, x: (torch.sparse.softmax(a, 1), torch.sparse.log_softmax(a, 0))),
    "formats": ("coo csr csc", lambda a, b, x: (a.to_sparse(), a.to_sparse_csc(), a.to_sparse_bsr((2, 4)))),
    "from dense": ("coo", lambda a, b, x: (x.relu().to_sparse(), x.relu().to_sparse_csr(), x.to_sparse(1))),
    "questions": ("coo csr", lambda a, b, x: x * a.is_sparse + a.sparse_dim() + (a.layout == torch.sparse_csr)),
}
_CASES = [pytest.param(name, x, id=f"{name}-{x}") for name, (layouts, _) in EAGER.items() for x in layouts.split()]


@pytest.mark.sample(
    "products-csr", "sparse product-csr", "sampled-csr", "union-coo", "transpose-bsr", "softmax-coo", "sums-hybrid"
)
@pytest.mark.parametrize(("name", "layout"), _CASES)
def test_an_op_matches_eager(name, layout):
    function = EAGER[name][1]
    calls = [(sparse(layout, 6, 8, density=d), sparse(layout, 6, 8), torch.randn(6, 8)) for d in (0.3, 0.7, 0)]
    program = tw.compile(function, calls[0])
    for call in calls[: 2 if name in ("softmax", "smm") else 3] * 2:
        assert_same(program(*call), function(*call))


# Eager lacks these, or has them for few layouts.
DENSE = {
    "reductions": lambda a, x: (a.mean(1), a.amax(0), a.amin(), a.sum(-1)),
    "broadcast": lambda a, x: (a * x[0], a / (1 + x[:, :1].abs()), a > 0),
    "batch": lambda a, x: F.linear(torch.stack([x, -x]), a, x[0, :6]),
    "sampled einsum": lambda a, x: torch.einsum("ij,ik,kj->ij", a, x[:, :6], x),
    "chain einsum": lambda a, x: torch.einsum("ij,kj,kl->li", a, x, x),
    "short einsums": lambda a, x: (
        torch.einsum("ij,kj", a, a),
        torch.einsum("...j,j", a, x[0]),
        torch.einsum("ij->", a),
    ),
}


@pytest.mark.sample("reductions-csr", "chain einsum-coo")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DENSE)
def test_an_op_matches_its_dense_form(layout, name):
    a, x = sparse(layout, 6, 8), torch.randn(6, 8)
    actual, expected = tw.compile(DENSE[name], (a, x))(a, x), DENSE[name](a.to_dense(), x)
    actual = tuple(each.to_dense() for each in actual) if isinstance(actual, tuple) else actual.to_dense()
    assert_same(actual, expected)


def test_a_tensor_of_three_dimensions():
    def function(t, b, c):
        return torch.einsum("ijk,jr,kr->ir", t, b, c), t.permute(2, 0, 1).sum(1)

    t, b, c = sparse("coo", 4, 5, 6), torch.randn(5, 3), torch.randn(6, 3)
    factor, total = tw.compile(function, (t, b, c))(t, b, c)
    assert total.is_sparse
    assert_same((factor, total.to_dense()), function(t.to_dense(), b, c))


def test_one_compile_serves_any_entries_and_any_layout(compiles):
    x = torch.randn(8)
    program = tw.compile(lambda a, x: a @ x, (csr([0, 1, 1, 1, 1, 1, 1], [3], [2.0], (6, 8)), x))
    one = torch.sparse_coo_tensor([[2], [5]], [3.0], (6, 8), check_invariants=True)
    repeats = torch.sparse_coo_tensor([[4, 2, 4], [5, 1, 5]], [1.0, 2.0, 3.0], (6, 8), check_invariants=True)
    for a in [one, repeats, *(sparse(name, 6, 8, density=density) for name in LAYOUTS for density in (0, 0.2, 1))]:
        for _ in range(2):
            assert_same(program(a, x), a.to_dense() @ x)
    assert len(compiles) == 1


def test_entries_vary_beside_a_dynamic_size():
    a, shapes = sparse("csr", 6, 8), (None, {1: torch.export.Dim("n")})
    program = tw.compile(lambda a, x: a @ x, (a, torch.randn(8, 4)), dynamic_shapes=shapes)
    for n in (3, 1, 9):
        a, x = sparse("csr", 6, 8), torch.randn(8, n)
        assert_same(program(a, x), a @ x)
    with pytest.raises(OptionError, match="only its number of entries"):
        tw.compile(lambda a: a.sum(), (a,), dynamic_shapes=({0: torch.export.Dim("n")},))


def test_a_result_gets_more_room_and_keeps_it(compiles, monkeypatch):
    def cross(n):
        x = torch.zeros(100, 100)
        x[:n, 0] = x[0, :n] = 1
        return x.to_sparse_csr()

    program, calls = tw.compile(lambda a: a @ a, (cross(2),)), list(map(cross, (2, 60, 3, 70, 40, 1)))
    with ThreadPoolExecutor(3) as pool:
        for a, result in zip(calls, pool.map(program, calls), strict=True):
            assert_same(result, a @ a)
    assert len(compiles) == 1
    assert program(calls[0]).values().untyped_storage().nbytes() < 100
    monkeypatch.setattr("tilewright.api.dynamic_program.LARGEST_DIMENSION", 9000)
    program = tw.compile(lambda a: a @ a, (cross(2),))
    with pytest.raises(ResourceError, match="more than 9,000 entries"):
        program(cross(100))


def test_a_huge_matrix_costs_only_its_entries(monkeypatch):
    wanted = []
    indices, shape = torch.randint(10**9, (2, 1000)), (10**9, 10**9)
    a = torch.sparse_coo_tensor(indices, torch.randn(1000), shape, check_invariants=True)
    program = tw.compile(lambda a: (2 * a + a.t(), a.sum(), a @ a.t(), torch.sparse.softmax(a, 0)), (a,))
    monkeypatch.setattr("tilewright.runtime.memory.require", lambda count, _: wanted.append(count))
    both, total, square, shares = program(a)
    assert 0 < max(wanted) < 1 << 20
    assert_same((square.values(), shares.values()), (a.coalesce().values() ** 2, torch.ones(1000)))
    expected = (2 * a + a.t()).coalesce()
    assert both.indices().equal(expected.indices())
    assert_same((both.values(), total), (expected.values(), a._values().sum()))


def test_a_model_makes_sparse_tensors():
    def function(edges, weights, positions, x):
        a = torch.sparse_coo_tensor(edges, weights.exp(), (5, 5), check_invariants=False)
        b = torch.sparse_csr_tensor(positions, edges[1], weights, size=(2, 5), check_invariants=False)
        return a @ x, b @ x, a.coalesce(), b.values() * b._nnz()

    call = torch.tensor([[3, 0, 3], [1, 2, 4]]), torch.randn(3), torch.tensor([0, 1, 3]), torch.randn(5, 2)
    assert_same(tw.compile(function, call)(*call), function(*call))


def test_a_model_makes_a_graph_of_any_size():
    def function(edges, weights, x):
        return torch.sparse_coo_tensor(edges, weights, (x.shape[0],) * 2, check_invariants=False) @ x

    calls = [(torch.randint(n, (2, count)), torch.randn(count), torch.randn(n, 2)) for n, count in ((8, 5), (11, 9))]
    edges, nodes = torch.export.dims("edges", "nodes")
    program = tw.compile(function, calls[0], dynamic_shapes=({1: edges}, {0: edges}, {0: nodes}))
    for call in calls:
        assert_same(program(*call), function(*call))


def test_a_sum_with_a_dense_tensor_is_dense():
    def function(a):
        total = torch.ones(6, 8)
        total += a
        return total, torch.zeros(6, 8) + a

    a = sparse("coo", 6, 8)
    assert_same(tw.compile(function, a)(a), function(a))


def test_bad_arguments_are_refused():
    x, good = torch.randn(3), csr(torch.tensor([0, 1, 2]).int(), torch.tensor([0, 2]).int(), [1.0, 2.0], (2, 3))
    program = tw.compile(lambda a, x: a @ x, (good, x))
    for _ in range(2):
        program(good, x)
    bad = [
        (sparse("csr", 2, 4), CallError, r"shape \[2, 3\]"),
        (good.to_dense(), CallError, "must be sparse"),
        (good.double(), CallError, "a.values must be"),
        (csr([0, 1, 2], [0, 2**32], [1.0, 2.0], (2, 3)), CallError, "out of range"),
        (csr([0, 1, 2], [0], [1.0], (2, 3)), CallError, "positions"),
        (torch.sparse_coo_tensor([[7], [0]], [1.0], (2, 3), check_invariants=False), CallError, "out of range"),
        (csr(good.crow_indices(), torch.tensor([0, 3]).int(), [1.0, 2.0], (2, 3)), ExecutionError, "out of range"),
        (csr(torch.tensor([0, 2, 1]).int(), good.col_indices(), [1.0, 2.0], (2, 3)), ExecutionError, "decrease"),
    ]
    for a, kind, words in bad:
        with pytest.raises(kind, match=words):
            program(a, x)
    with pytest.raises(UnsupportedError, match="no derivative"):
        program(good.to_sparse().requires_grad_(), x).sum().backward()


HELD = sparse("csr", 4, 4, density=1)
VALUES = HELD.values()
REFUSED = {
    "in place": lambda a: a.mul_(2),
    "exp is not supported": lambda a: a.exp(),
    "torch.sparse.softmax": lambda a: a.softmax(1),
    "cannot be added": lambda a: a + 1,
    "divides by its zeros": lambda a: 1 / a,
    "known only of a sparse weight": lambda a: a.values(),
    "getitem": lambda a: a[0],
    "repeat a label": lambda a: torch.einsum("ii->i", a),
    "needs its size": lambda a: torch.sparse_coo_tensor([[0]], [1.0]),
    "batch": lambda a: torch.ones(2, 2, 2).to_sparse_csr(),
    "writes the indices or the values": lambda a: HELD.values().mul_(2),
    "memory that a sparse tensor shares": lambda a: HELD @ VALUES.mul_(2)[:4],
    "gradient": lambda a: torch.enable_grad()(torch.mm)(a, torch.ones(4, 4, requires_grad=True)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_supported_is_refused(words):
    with pytest.raises(UnsupportedError, match=words):
        tw.compile(REFUSED[words], (sparse("coo", 4, 4),))


class Layer(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.weight = torch.nn.Parameter(sparse(layout, 6, 8), requires_grad=False)
        self.register_buffer("graph", sparse("coo", 4, 4, density=0.6))

    def forward(self, x):
        return self.graph @ (x @ self.weight.t())


@pytest.mark.sample("csr")
@pytest.mark.parametrize("layout", ["csr", "coo", "csc"])
def test_weights_follow_the_model(layout):
    model, x = Layer(layout), torch.randn(4, 8)
    program = tw.compile(model, (x,))
    changes = [
        lambda: None,
        lambda: model.weight.values().mul_(2),
        lambda: model.graph._indices()[0].fill_(1),
        lambda: setattr(model, "weight", torch.nn.Parameter(-model.weight, requires_grad=False)),
    ]
    for change in changes:
        change()
        # The graph comes to repeat places while it is marked coalesced, and then the threads of `to_dense` race.
        graph = torch.zeros(model.graph.shape).index_put_(tuple(model.graph._indices()), model.graph._values(), True)
        assert_same(program(x), graph @ x @ model.weight.to_dense().T)
    assert len(program._programs.kept) == 1
    for graph in sparse("csr", 4, 4, density=0), torch.randn(4, 4), sparse("coo", 4, 4):
        model.graph = graph
        assert_same(program(x), model(x))


def test_frozen_weights_wait_for_a_refresh():
    model, x = Layer("csr"), torch.randn(4, 8)
    program = tw.compile(model, (x,), freeze=True)
    for change in lambda: model.weight.values().mul_(2), lambda: setattr(model, "graph", torch.eye(4).to_sparse()):
        before = model(x)
        change()
        assert_same(program(x), before)
        program.refresh()
        assert_same(program(x), model(x))


def test_the_parts_of_a_weight_are_read():
    a, x = sparse("coo", 5, 5), torch.randn(5)

    def function(x):
        scaled = a.values() * x[a.indices()[1]] / a._nnz()
        return torch.sparse_coo_tensor(a.indices(), scaled, a.shape, check_invariants=False) @ x, a

    assert_same(tw.compile(function, (x,))(x), function(x))


def test_the_torch_backend_stays_right():
    model, x, a = Layer("csr"), torch.randn(4, 8), sparse("coo", 4, 4)

    def function(a, x):
        return (a @ model(x.tanh())).relu(), x.relu().to_sparse()

    assert_same(torch.compile(function, backend="tilewright")(a, x), function(a, x))
