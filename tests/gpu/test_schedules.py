"""Any legal schedule gives the same values, and none that spills is used."""

import re
from random import Random

import pytest
import torch
import torch.nn.functional as F
from gpu.simulated import kernels_of, simulated
from torch import randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.targets.cuda.assembler import Assembler, spills

KNOB = re.compile(r'(name = "(\w+)", value = )(\d+)(, choices = \[(.*)\])')


def with_knobs(text, **values):
    return KNOB.sub(lambda knob: f"{knob[1]}{values.get(knob[2], knob[3])}{knob[4]}", text)


def layer(x, weight):
    y = F.layer_norm(x @ weight, x.shape[-1:])
    return F.scaled_dot_product_attention(y, x, y, is_causal=True).sum(1)


@pytest.mark.parametrize("seed", range(4))
def test_any_choice_of_knobs(seed):
    args, random = (randn(2, 3, 70, 40), randn(40, 40)), Random(seed)
    default = simulated(layer, args)
    text = KNOB.sub(lambda knob: knob[1] + random.choice(knob[5].split(", ")) + knob[4], default.ir("schedule"))
    program = simulated(layer, args, schedule=re.sub(r".*schedule.constraint.*", "", text))
    assert program.ir("cuda_tile") != default.ir("cuda_tile")
    assert_close(program(*args), layer(*args), rtol=1e-4, atol=1e-4)


def test_a_schedule_that_spills_is_not_used():
    args = tuple(randn(2, 512, 512).half())
    text = with_knobs(simulated(torch.matmul, args).ir("schedule"), rows=128, columns=256, terms=16, warps=4, blocks=4)
    assert all(map(spills, Assembler("sm_90")(kernels_of(simulated(torch.matmul, args, schedule=text)))))
    with pytest.warns(UserWarning, match="spills registers"):
        assert not any(map(spills, kernels_of(tw.compile(torch.matmul, args, target="cuda", schedule=text))))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: with_knobs(text, rows=24), "powers of two"),
        (lambda text: re.sub("(schedule.parallelize.*)", r"\1\nschedule.flush_denormals", text), "for a CPU"),
    ],
)
def test_an_illegal_schedule_is_refused(change, words):
    args = tuple(randn(2, 100, 100))
    with pytest.raises(tw.Error, match=words):
        simulated(torch.matmul, args, schedule=change(simulated(torch.matmul, args).ir("schedule")))
