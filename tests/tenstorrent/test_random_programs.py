"""Random graphs of odd shapes, compiled for a card."""

from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st
from tenstorrent.real_ttnn import needs_ttnn
from test_random_graphs import graphs

import tilewright as tw
from tilewright.ir.chips import BOARDS
from tilewright.targets.tenstorrent import simulate
from tilewright.targets.tenstorrent.mock.judge import Judge
from tilewright.targets.tenstorrent.simulate import simulated

GRAPHS = st.booleans().flatmap(graphs)


def lacks_halves(graph):
    return all(value.dtype not in (torch.float16, torch.bfloat16) for value in graph.values.values())


def test_without_rounding_the_ttnn_stage_equals_eager(monkeypatch):
    monkeypatch.setattr(simulate, "simulated", partial(simulated, rounds=False))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")

    @given(GRAPHS.filter(lacks_halves))
    def check(graph):
        graph.assert_matches(tw.compile(graph.model, graph.inputs, target="p150", device="sim")(*graph.inputs))

    check()


@needs_ttnn
def test_ttnn_accepts_them(board):
    @given(GRAPHS)
    def check(graph):
        rejection = tw.compile(graph.model, graph.inputs, target=board)._artifact.check(judge)
        assert rejection is None, str(rejection)

    with Judge(BOARDS[board].architecture) as judge:
        check()
