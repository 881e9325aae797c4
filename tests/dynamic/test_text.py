"""Parametric TTIR as text: what a program prints is read back, and so is what a person writes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dynamic_programs import Function, assert_agrees, reloaded
from torch import randn
from torch.export import Dim

import tilewright as tw
from tilewright.frontends.torch.ops import generation


def mixed(x):
    y = torch.cat([x, x.flip(0)]) / x.shape[0] + torch.arange(2 * x.shape[0])[:, None]
    return F.pad((y @ y.T).softmax(-1) @ y, (0, 0, 1, x.shape[0]))[::2]


@pytest.mark.parametrize("stage", ["ttir", "optimized"])
def test_what_is_printed_is_parametric_again(stage, tmp_path):
    program = tw.compile(Function(mixed), (randn(3, 4),), dynamic_shapes=[{0: Dim("rows", max=20)}])
    loaded = reloaded(tw.compile(program.ir(stage)), tmp_path)
    assert loaded.inputs[0].shape == ("rows", 4)
    assert_agrees(loaded, mixed, randn(1, 4))


def test_the_steps_of_generation_are_read_back(tmp_path):
    def step(cache, values, positions):
        tokens = values.shape[2]
        seen = generation.visible(positions, tokens, cache.shape[2])
        written = generation.write_cache(cache, values, positions)
        return written, seen, generation.advance(positions, tokens), generation.greedy(values[:, 0, -1])

    cache, positions = randn(2, 1, 8, 4), torch.tensor([1, 2], dtype=torch.int32)
    dims = [None, {2: Dim("tokens", max=6)}, None]
    program = tw.compile(Function(step), (cache, randn(2, 1, 3, 4), positions), dynamic_shapes=dims)
    loaded, values = reloaded(tw.compile(program.ir()), tmp_path), randn(2, 1, 5, 4)
    written, seen, advanced, chosen = loaded(cache, values, positions)
    assert torch.equal(written[1, :, 2:7], values[1])
    assert seen.sum(-1).flatten().tolist() == [2, 3, 4, 5, 6, 3, 4, 5, 6, 7]
    assert advanced.tolist() == [6, 7]
    assert torch.equal(chosen.flatten().long(), values[:, 0, -1].argmax(-1))


WRITTEN = """
"param.declare"() <{name = "n", least = 1 : i64, most = 100 : i64}> : () -> ()
"param.define"() <{name = "rounded", value = #param.expr<"lambda size: ceildiv(size, 8) * 8">}> : () -> ()
"param.require"() <{holds = #param.expr<"n != 13">, because = "it is unlucky"}> : () -> ()
!given = tensor<?xf32, #param.expr<"[n]">>
!padded = tensor<?xf32, #param.expr<"[@rounded(n)]">>
func.func @main(%x: !given) -> !padded {
  %0 = "ttir.pad"(%x) <{padding = #param.expr<"[0, @rounded(n) - n]">, value = 7.0 : f32}> : (!given) -> !padded
  return %0 : !padded
}
"""


def test_what_a_person_writes(tmp_path):
    program = reloaded(tw.compile(WRITTEN), tmp_path)
    for n in 8, 11:
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_array_equal(program(x), np.pad(x, (0, -n % 8), constant_values=7))
    with pytest.raises(tw.Error, match=r"n != 13 is broken by n = 13 .*it is unlucky"):
        program(np.zeros(13, np.float32))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"[n]"', '"[m]"', "uses m, which no param.declare declares"),
        ('"[n]"', '"[n, 2]"', "does not give its shape"),
        ("@rounded(n) - n", "1", "gives the shape"),
        ("least = 1", "least = 101", "least <= example <= most"),
        ("n != 13", "n != 2", "does not hold for the parameters' examples"),
    ],
)
def test_a_mistake_is_refused(old, new, reason):
    with pytest.raises(tw.Error, match=reason):
        tw.compile(WRITTEN.replace(old, new))


def test_each_open_size_is_a_parameter_of_its_own():
    program = tw.compile("""
    func.func @main(%x: tensor<?x2xf32>, %y: tensor<?x2xf32>) -> tensor<?x2xf32> {
      %0 = stablehlo.add %x, %y : tensor<?x2xf32>
      return %0 : tensor<?x2xf32>
    }""")
    x = np.ones((3, 2), np.float32)
    np.testing.assert_array_equal(program(x, x), x + x)
    with pytest.raises(tw.Error):
        program(x, x[:2])
