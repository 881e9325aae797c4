"""PyTorch's op samples and random graphs, in the simulator."""

from random import Random

import pytest
from frontends.torch.opinfo_share import CLAIMED, KNOWN_FAILURES, dtypes_of, outcomes, telling_samples
from gpu.simulated import SIM, simulated
from hypothesis import given
from hypothesis import strategies as st
from random_graphs import Graph


@pytest.mark.sample(*Random(0).sample(sorted(CLAIMED), 80))
@pytest.mark.parametrize("name", CLAIMED)
def test_op(name):
    dtype = Random(name).choice([x for x in dtypes_of(name) if f"{name}:{x}" not in KNOWN_FAILURES] or dtypes_of(name))
    failures = outcomes(name, telling_samples(name, dtype), **SIM)
    first = next(failures, "no sample has anything to compare")
    assert first is None or (f"{name}:{dtype}" in KNOWN_FAILURES and None in failures), first


@given(st.integers(0), st.integers(2, 8), st.booleans())
def test_random_graphs(seed, length, exact):
    graph = Graph(Random(seed), length, exact=exact)
    graph.assert_matches(simulated(graph.model, graph.inputs)(*graph.inputs))
