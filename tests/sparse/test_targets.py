"""Sparse programs for other targets, whose host runs the kernels. They are compared with eager."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright import targets
from tilewright.errors import ExecutionError, OptionError, UnsupportedError
from tilewright.targets.tenstorrent.card import imported

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

REASON = "only the host has kernels for sparse tensors"
TOLERANCES = {"n150": 2e-2, "p150": 2e-2, "cuda": 1e-5}
each_target = pytest.mark.parametrize("target", ["n150", "cuda"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def graph(density=0.1, nodes=96):
    return (torch.rand(nodes, nodes) * (torch.rand(nodes, nodes) < density)).to_sparse_csr()


def simulated(function, call, target, **options):
    return tw.compile(function, call, target=target, device="sim", **options)


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        assert ours.layout == theirs.layout
        ours, theirs = ours.to_dense(), theirs.to_dense()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 32), torch.nn.Linear(32, 8)

    def forward(self, a, x):
        return (a @ self.second((a @ self.first(x)).relu())).log_softmax(1)


@each_target
def test_a_network_takes_any_graph(target):
    model, x = Network(), torch.randn(96, 16)
    program = simulated(model, (graph(), x), target)
    for a in graph(), graph(0.02):
        assert_near(program(a, x), model(a, x), TOLERANCES[target])
    facts, words = program._artifact.summary(program._source)
    assert REASON in words
    if target == "cuda":
        assert facts == {"gpu_phases": 2, "host_phases": 2}
        assert program.ir("cuda_tile").count("// Phase") == 4
    else:
        assert facts["device_ops"] == 2
        assert REASON in program.report().to_html()


@each_target
def test_weights_are_followed_and_saved(target, tmp_path):
    model, a, x = Network(), graph(), torch.randn(96, 16)

    def function(x):
        return model(a, x / (1 + (a * a).sum(1, keepdim=True).to_dense() * (a + a).sum(1, keepdim=True).to_dense()))

    program = simulated(function, (x,), target)
    for change in lambda: None, lambda: a.values().mul_(2), lambda: model.second.weight.neg_():
        change()
        assert_near(program(x), function(x), TOLERANCES[target])
    program.save(tmp_path / "network.tw")
    assert_near(tw.load(tmp_path / "network.tw", device="sim")(x), function(x), TOLERANCES[target])
    with pytest.raises(UnsupportedError, match="sparse tensors cannot be emitted"):
        program.emit(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


@each_target
def test_a_sparse_result_follows_a_layer(target):
    layer, a, x = torch.nn.Linear(16, 16), graph(), torch.randn(96, 16)

    def function(a, x):
        return torch.sparse.sampled_addmm(a, layer(x), x.T)

    result = simulated(function, (a, x), target)(a, x)
    assert result.col_indices().equal(a.col_indices())
    assert_near(result, function(a, x), TOLERANCES[target])


@pytest.mark.sample("p150", "cuda")
@pytest.mark.parametrize("target", TOLERANCES)
def test_parts_are_never_rounded(target):
    def function(a, blocks, edges, values):
        made = torch.sparse_coo_tensor(edges, values.exp(), (300, 300), check_invariants=False)
        return a @ a, blocks.to_dense().T, made.coalesce()

    dense = torch.zeros(300, 300)
    dense[:40, 299] = dense[299, 260:] = torch.rand(40)  # its square needs more room than it first gets
    call = dense.to_sparse_csr(), dense.to_sparse_bsr((2, 2)), torch.randint(300, (2, 50)), torch.randn(50)
    assert_near(simulated(function, call, target)(*call), function(*call), 1e-6)


@each_target
def test_bad_indices_are_refused(target):
    model, a, x = Network(), graph(), torch.randn(96, 16)
    program = simulated(model, (a, x), target)
    a.col_indices()[5] = 96
    with pytest.raises(ExecutionError):
        program(a, x)


def test_a_gpu_has_loops_writes_and_repeated_results():
    layer, recurrent, a = torch.nn.Linear(16, 16), torch.nn.GRU(16, 16), graph(0.5, 12)

    def function(x, total):
        total += (z := layer(a @ recurrent(x)[0])).sum(0)
        return z, z.clone(), x.clone(), layer.bias * 2, torch.ones(3)

    x, totals = torch.randn(12, 16), torch.zeros(2, 16)
    results = simulated(function, (x, totals[0]), "cuda")(x, totals[0])
    assert_near((*results, totals[0]), (*function(x, totals[1]), totals[1]), 1e-5)
    assert len({each.data_ptr() for each in (*results, x)}) == 6


def test_a_gpus_options():
    model, call = Network(), (graph(), torch.randn(96, 16))
    narrow = simulated(model, call, "cuda", weight_dtype={"second": "bf16"})
    model.second.weight.copy_(model.second.weight.bfloat16())
    assert_near(narrow(*call), model(*call), 1e-5)
    assert "bf16" in narrow.ir("fused")
    for options in {"weight_dtype": {"third": "bf16"}}, {"tune": 1}:
        with pytest.raises(OptionError, match=r"matches no op|no tuning"):
            simulated(model, call, "cuda", **options)


def test_a_card_is_given_compiled_functions(monkeypatch):
    """This program leaves the card nothing to do, so ttnn need only be there."""
    a, x = graph(), torch.randn(96)
    source = simulated(lambda a, x: (a @ x, a.sum()), (a, x), "n150")._artifact.source
    monkeypatch.setitem(sys.modules, "ttnn", SimpleNamespace())
    results = imported(source).forward(None, {}, a.crow_indices(), a.col_indices(), a.values(), x)
    assert_near(results, (a @ x, a.sum()), 1e-5)


def test_a_target_from_outside_hoists_too(monkeypatch, tmp_path, request):
    (folder := tmp_path / "abacus-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: abacus\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text("[tilewright.targets]\nabacus = abacus:Abacus\n")
    for path in tmp_path, Path(__file__).parents[2] / "examples":
        monkeypatch.syspath_prepend(path)
    targets.every_option.cache_clear()
    request.addfinalizer(targets.every_option.cache_clear)
    model, call = Network(), (graph(), torch.randn(96, 16))
    program = tw.compile(model, call, target="abacus")
    assert_near(program(*call), model(*call), 1e-5)
    assert REASON in program.ir("hoisted")
