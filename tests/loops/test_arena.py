"""The arena's plan."""

from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ir.parameters.assumptions import Assumptions, Range, assuming
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import parameter
from tilewright.ir.parameters.sizes import expression_of, size_of
from tilewright.loops.arena import ALIGNMENT, Arena


@given(st.lists(st.tuples(st.integers(-8, 1000), st.integers(0, 3)), max_size=60), st.integers(1, 99))
def test_live_buffers_never_overlap(steps, length):
    n, value = size_of(parameter("n")), lambda size: Evaluator({"n": length})(expression_of(size))
    arena, live, together = Arena(), [], []
    with assuming(Assumptions({"n": Range(1, 99, 5)}).make_formal()):
        for step, kind in steps:
            if step > 0:
                live.append((arena.take(size := step * (1, n, n * n, n // 2 + 1)[kind]), size))
                together.append([*live])
            elif live:
                arena.give_back(live.pop(step % len(live))[0])
        for buffers in together:
            spans = sorted((value(arena.offset(place)), value(size)) for place, size in buffers)
            assert all(start % ALIGNMENT == 0 for start, _ in spans)
            assert all(
                start + size <= after for (start, size), (after, _) in pairwise([*spans, (value(arena.size), 0)])
            )


def test_a_chain_of_layers_needs_two_buffers():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12)))
    x = torch.randn(32, 64)
    assert tw.compile(model, (x,))._artifact.image.main.arena_bytes == 2 * x.nbytes
