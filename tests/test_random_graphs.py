"""Random graphs of odd shapes against eager PyTorch: on this CPU, on narrower ones, and between unreadable pages."""

import os
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_matches_torch
from processes import run_python
from random_graphs import Graph

import tilewright as tw
from tilewright.targets.cpu.machine import lacking, machine_for


def graphs(exact):
    """A failure shrinks to the shortest graph that shows it."""
    return st.builds(lambda seed, length: Graph(Random(seed), length, exact=exact), st.integers(0), st.integers(2, 8))


def assert_compiles_correctly(graph, cpu=None):
    graph.assert_matches(tw.compile(graph.model, graph.inputs, cpu=cpu)(*graph.inputs))


def needs(cpu):
    if missing := lacking(machine_for(cpu)):
        pytest.skip(f"this CPU lacks {missing}")


def lacks_float16(graph):
    return all(value.dtype != torch.float16 for value in graph.values.values())


@given(graphs(exact=True))
def test_exact_graphs_equal_eager(graph):
    assert_compiles_correctly(graph)


@given(graphs(exact=False))
def test_rounded_graphs_are_as_accurate_as_eager(graph):
    assert_compiles_correctly(graph)


@pytest.mark.parametrize("cpu", ["avx2", "x86-64"])
def test_narrower_machines(cpu):
    needs(cpu)

    @settings(max_examples=settings().max_examples // 2)
    @given(st.booleans().flatmap(graphs).filter(lambda graph: cpu == "avx2" or lacks_float16(graph)))
    def check(graph):
        assert_compiles_correctly(graph, cpu)

    check()


def test_float16_is_refused_where_the_cpu_cannot_convert_it():
    needs("x86-64")
    with pytest.raises(tw.Error, match="float16"):
        tw.compile(lambda x: x.half(), (torch.randn(5),), cpu="x86-64")


@pytest.mark.parametrize("exact", [True, False])
def test_the_comparison_notices_one_wrong_element(exact):
    graph = Graph(Random(1), 3, exact=exact)
    results = [result.clone() for result in graph.model(*graph.inputs)]
    graph.assert_matches(results)
    results[-1][(-1,) * results[-1].ndim] += 1
    with pytest.raises(AssertionError):
        graph.assert_matches(results)


GUARDED = """
import ctypes, mmap, resource
import numpy as np

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def guarded(count, at_end):
    '''Bytes that touch an unreadable page, at their end or at their start.'''
    inner = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    fence = 16 * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * fence), np.uint8)
    for offset in (0, fence + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), ctypes.c_size_t(fence), 0) == 0
    return pages[fence + (inner - count) * at_end :][:count]
"""

GUARDED_GRAPHS = """
import sys, torch
from random import Random
import tilewright as tw
from random_graphs import Graph
from tilewright.runtime import memory

def moved(tensor):
    return torch.from_numpy(guarded(tensor.nbytes, at_end)).view(tensor.dtype).view(tensor.shape).copy_(tensor)

# Results, arenas and prepared weights are guarded too. Native code may rely on their alignment.
memory.allocate = lambda count, lasting=True: guarded(-(-count // 64) * 64, at_end)[:count]
for seed in range(int(sys.argv[1])):
    graph = Graph(Random(seed), 1 + seed % 3, exact=seed % 2 == 0)
    print(graph, file=sys.stderr)
    for at_end in (False, True):
        graph.model._apply(moved)
        graph.assert_matches(tw.compile(graph.model, graph.inputs)(*map(moved, graph.inputs)))
print("in bounds")
"""

needs_mprotect = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


@needs_mprotect
def test_nothing_is_touched_out_of_bounds():
    assert run_python(GUARDED + GUARDED_GRAPHS, settings().max_examples) == "in bounds"


@needs_mprotect
@pytest.mark.parametrize(("at_end", "offset"), [(False, -1), (True, 100)])
def test_the_guard_pages_stop_a_stray_read(at_end, offset):
    stray = f"kept = guarded(100, {at_end}); ctypes.string_at(kept.ctypes.data + {offset}, 1)"
    with pytest.raises(AssertionError, match=r"SIGSEGV|SIGBUS"):
        run_python(GUARDED + stray)


@pytest.mark.parametrize("shape", [(1, 1), (0, 3), (1, 5)])
def test_simplifying_a_transpose_that_moves_nothing_ends(shape):
    assert_matches_torch(lambda x: x.T.exp(), torch.randn(shape))


@pytest.mark.parametrize("spacing", ["dilation", "stride"])
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_nan_reaches_only_the_windows_that_hold_it(rank, kind, spacing):
    convolve, x = getattr(torch, f"{kind}{rank}d"), torch.ones(1, 1, *[7] * rank)
    x[(0, 0, *[3] * rank)] = torch.nan
    assert_matches_torch(lambda x, weight: convolve(x, weight, **{spacing: 2}), x, torch.ones(1, 1, *[3] * rank))
