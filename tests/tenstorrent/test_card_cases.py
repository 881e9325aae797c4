"""The cases that other compilers got wrong, on a card. Floats are judged on inputs rounded to bf16."""

from functools import partial

import pytest
import test_cases as on_cpu
import torch
import torch.nn.functional as F
from tenstorrent.real_ttnn import needs_ttnn
from test_cases import (  # noqa: F401 (these hold as they are, and the fixture below gives them a card)
    test_a_returned_weight_does_not_expose_its_prepared_copy,
    test_a_write_over_its_own_source,
    test_a_written_buffer_is_not_evaluated_once,
    test_an_input_returned_and_a_result_kept,
    test_changed_weights_are_prepared_again,
    test_inputs_that_overlap_only_at_call_time,
    test_integer_division_does_not_trap,
    test_one_example_passed_twice,
    test_one_value_returned_twice,
    test_repeated_indices_add_up,
    test_the_gradient_of_take_along_axis,
    test_two_empty_destinations_stay_two,
)
from torch import nn, tensor

import tilewright as tw

torch.manual_seed(0)
HIDDEN_ROW = torch.ones(3, 40, dtype=torch.bool).index_fill(0, tensor(1), False)
CASES = {name: (function, x) for name, (function, x, _) in on_cpu.EXACT.items()} | {
    "ceil mode": (lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), torch.randn(1, 2, 80, 200)),
    "ceil mode with padding": (lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True), torch.randn(1, 2, 5, 5)),
    "ceil mode with dilation": (lambda x: F.max_pool2d(x, 3, 1, dilation=2, ceil_mode=True), torch.randn(1, 2, 32, 32)),
    "the divisor at an edge": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), torch.ones(1, 1, 4, 4)),
    "a broadcast that is reshaped": (lambda x: x[:, None].expand(400, 6, 1, 2).reshape(2400, 2), torch.randn(6, 2)),
    "a broadcast that is returned": (lambda x: x.expand(400, 6, 2), torch.randn(6, 2)),
    "layer norm far from zero": (lambda x: F.layer_norm(x, [3]), tensor([9984.0, 10048, 10112])),
    "a look-alike of layer norm": (on_cpu.spelled_out_without_keepdim, tensor([[1.0, 3], [5, 11]])),
    "a fully masked row": (
        lambda k: F.scaled_dot_product_attention(k[:, :, :3], k, k, HIDDEN_ROW),
        torch.randn(1, 2, 40, 8),
    ),
    "a view that outlives its source": (lambda x: ((y := x + 1).reshape(2, 32, 32), y * 2)[::-1], torch.randn(64, 32)),
    "positions beyond bf16": (lambda x: (x.float() * 0.5).sin(), torch.arange(4000, 4032)),
    "the lowest f32 as a mask": (lambda x: ((x > 0) * torch.finfo(x.dtype).min).softmax(0), tensor([-1.0, 1, -1])),
}
# A card turns NaN into infinity, and a product with zero into zero. Our simulator keeps to IEEE there.
NEED_NAN = ("times zero", "powers")


@pytest.fixture(autouse=True)
def for_a_card(board, monkeypatch):
    monkeypatch.setattr(tw, "compile", partial(tw.compile, target=board, device="sim"))


def assert_holds(case, run):
    function, x = CASES[case]
    x = x.bfloat16().to(x.dtype) if x.is_floating_point() else x
    actual, expected = run(tw.compile(function, (x,)), x), function(x)
    for ours, theirs in zip(*(each if isinstance(each, tuple) else [each] for each in (actual, expected)), strict=True):
        tolerance = 0.02 if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert case != "a fully masked row" or not ours[:, :, 1].any()


@pytest.mark.parametrize("case", CASES)
def test_simulated(case):
    assert_holds(case, lambda program, x: program(x))


@needs_ttnn
@pytest.mark.parametrize("case", [case for case in CASES if case not in NEED_NAN])
def test_through_ttnn(case, on_ttnn):
    assert_holds(case, on_ttnn)


@pytest.mark.parametrize("index", [4, -1, 2**32, -(2**63)])
def test_an_index_out_of_range_names_the_op(index):
    with pytest.raises(tw.Error, match="embedding"):
        tw.compile(nn.Embedding(4, 3), (tensor([0, 1]),))(tensor([0, index]))


@needs_ttnn
def test_an_emitted_program_checks_its_indices(on_ttnn):
    with pytest.raises(AssertionError, match="embedding: an index is out of range"):
        on_ttnn(tw.compile(nn.Embedding(4, 3), (tensor([0, 1]),)), tensor([0, 2**32]))


def test_prefill_and_decode_share_one_prepared_copy():
    model = nn.Sequential(nn.Linear(64, 130), nn.GELU(), nn.Linear(130, 64))
    programs = [tw.compile(model, (torch.ones(1, tokens, 64),)) for tokens in (47, 1)]
    for program in programs:
        program(torch.ones(program.inputs[0].shape))
    prefill, decode = (
        {id(each) for each in program._executable._runner._binder._held.values()} for program in programs
    )
    assert prefill and prefill == decode
