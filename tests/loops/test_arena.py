"""The arena's plan."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.loops.arena import ALIGNMENT, Arena


@given(st.lists(st.integers(-8, 1000), max_size=60))
def test_live_buffers_never_overlap(steps):
    arena, live = Arena(), []
    for step in steps:
        if step > 0:
            start = arena.take(step)
            assert start % ALIGNMENT == 0 and start + step <= arena.size
            assert all(start + step <= other or other + size <= start for other, size in live)
            live.append((start, step))
        elif live:
            arena.give_back(*live.pop(step % len(live)))


def test_a_chain_of_layers_needs_two_buffers():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12)))
    x = torch.randn(32, 64)
    assert tw.compile(model, (x,))._artifact.image.main.arena_bytes == 2 * x.nbytes
