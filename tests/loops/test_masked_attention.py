"""Long attention leaves out the keys at the end of each row that its mask hides, and stores no matrix of scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import randn

import tilewright as tw
from tilewright.ir.passes import Compilation
from tilewright.loops.ends import ends_in
from tilewright.loops.kernel import kernel_of

LENGTH = 301
ROW, COLUMN = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
MASKS = {
    "causal": None,
    "padding": torch.tensor([17, 290]).view(2, 1, 1, 1) > COLUMN,
    "window": (COLUMN <= ROW) & (COLUMN > ROW - 40),
    "empty rows": (COLUMN < 300 - 2 * ROW),
    "added": torch.where(COLUMN <= ROW, randn(LENGTH, LENGTH), -math.inf),
    "scattered": torch.rand(2, 4, LENGTH, LENGTH) < 0.02,
}


def attend(query, key, value, mask=None):
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)


@pytest.mark.parametrize(("name", "length"), [*((name, LENGTH) for name in MASKS), ("causal", 4247)])
def test_hidden_keys_are_left_out(name, length):
    operands = randn(2, 4, length, 24), randn(2, 2, length, 24), randn(2, 2, length, 24), MASKS[name]
    artifact = assert_matches_torch(attend, *operands, rtol=1e-4, atol=1e-5)._artifact
    fused = Compilation(artifact.module(), artifact.recipe.pipeline()).run_to("fused").module
    stopping = [len(ends.dims) for op in fused.ops if (kernel := kernel_of(op)) and (ends := ends_in(kernel))]
    assert max(stopping) >= 5  # both products, the maximum, the powers and their sum


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_hidden_value_that_is_not_finite_spoils_every_row(bad):
    query, key, value = randn(3, 2, 4, LENGTH, 24)
    value[0, 1, -1, 3] = bad
    assert_matches_torch(attend, query, key, value, MASKS["window"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_causal", [True, False])
def test_the_backward_pass_stores_no_scores(is_causal):
    length, mask = 1500, None if is_causal else torch.rand(1500) < 0.9

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.Parameter(randn(3, 1, 4, length, 8))

        def forward(self, x):
            return attend(
                self.parts[0] + x, self.parts[1, :, :2], self.parts[2, :, :2], mask if is_causal else mask[None]
            )

    model, batch = Model(), (randn(1, 4, length, 8), randn(1, 4, length, 8))
    (expected,) = torch.autograd.grad(F.mse_loss(model(batch[0]), batch[1], reduction="sum"), model.parts)
    before, optimizer = model.parts.detach().clone(), torch.optim.SGD(model.parameters(), 1)
    step = tw.compile_step(model, torch.nn.MSELoss(reduction="sum"), optimizer, batch)
    step(*batch)
    torch.testing.assert_close(before - model.parts, expected, rtol=1e-4, atol=1e-4)
    assert step._program._artifact.image.main.arena_bytes < length * length
