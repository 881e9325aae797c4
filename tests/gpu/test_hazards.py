"""Each report of the simulator, by breaking a kernel that is first shown to be good."""

import re

import pytest
import torch
from gpu.simulated import simulated

import tilewright as tw
from tilewright.errors import KernelError
from tilewright.targets.cuda.sim.kernel import SimulatedKernel


def plus_one(x):
    return x + 1


def looked_up(x):
    return x[(x.abs() * 1000).long().clamp(max=len(x) - 1)]


def run_edited(function, edits, monkeypatch):
    def edited(text):
        for pattern, replacement in edits:
            text, count = re.subn(pattern, replacement, text)
            assert count
        return SimulatedKernel(text)

    monkeypatch.setattr("tilewright.targets.cuda.sim.kernel.SimulatedKernel", edited)
    return simulated(function, (x := torch.randn(1000),))(x)


#: The kernel stores over its argument.
IN_PLACE = [("make_tensor_view %3", "make_tensor_view %2")]
ALL_STORE_ONE_TILE = r"(%\d+) = store_view_tko weak (%\d+), (%\d+)\[%\d+\]"
BREAKS = {
    "a view too long": (
        plus_one,
        [],
        "1000",
        "1001",
        "out of bounds",
        "read element 1,000 of argument 0, which has 1,000",
    ),
    "an index unchecked": (looked_up, [], r"<i64: (999|1000)>", "<i64: 99999>", "out of bounds", "would read element"),
    "one tile for all blocks": (
        plus_one,
        [],
        ALL_STORE_ONE_TILE,
        r"%90 = constant <i32: 0> : tile<i32>\n\1 = store_view_tko weak \2, \3[%90]",
        "race",
        r"block \d would write element 0 of argument 1, which block \d would write",
    ),
    "a read of another block's tile": (
        plus_one,
        IN_PLACE,
        r"(%\d+, %\d+ = load_view_tko weak %\d+)\[%\d+\]",
        r"%90 = constant <i32: 0> : tile<i32>\n\1[%90]",
        "race",
        "block 1 would read element 0 of argument 0, which block 0 would write",
    ),
    "a store that does not wait for its load": (
        plus_one,
        IN_PLACE,
        r"(?s)(load_view_tko .*? token = (%\d+).*store_view_tko .*? token = )%\d+",
        r"\1\2",
        "missing token",
        "in no order with a write of it",
    ),
    "no wait for the last kernel": (
        plus_one,
        [],
        r"gdc_wait_tko token = %\d+ -> token",
        "make_token : token",
        "missing token",
        "before the last kernel has ended",
    ),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_kernel_is_reported(name, monkeypatch):
    function, harmless, pattern, replacement, hazard, words = BREAKS[name]
    run_edited(function, harmless, monkeypatch)
    with pytest.raises(KernelError, match=words) as raised:
        run_edited(function, [*harmless, (pattern, replacement)], monkeypatch)
    assert raised.value.hazard == hazard and isinstance(raised.value, tw.Error)


def test_memory_that_was_never_written_is_nan(monkeypatch):
    result = run_edited(plus_one, [("1000", "990")], monkeypatch)
    assert result[990:].isnan().all() and not result[:990].isnan().any()
