"""Runs under ttnn's Python. The mock computes nothing, so this is about what is opened, uploaded, shared and closed."""

import dataclasses
import sys

import torch
import ttnn

import tilewright as tw
from tilewright.ir.chips import BOARDS, chip_for

board, opened, closed, uploads = sys.argv[1], [], [], []


def counted(name, calls):
    real = getattr(ttnn, name)
    setattr(ttnn, name, lambda *args, **kwargs: (calls.append(name), real(*args, **kwargs))[1])


device = ttnn.open_device(device_id=0)
assert dataclasses.replace(chip_for(device), name=board) == BOARDS[board], chip_for(device)
ttnn.close_device(device)
counted("open_device", opened), counted("close_device", closed), counted("to_device", uploads)


def product(rows):
    x, w = f"tensor<{rows}x64xf32>", "tensor<64x64xf32>"
    return f"""func.func @main(%x: {x},
        %w: {w} {{ttcore.argument_type = #ttcore.argument_type<parameter>}}) -> {x} {{
      %y = "ttir.matmul"(%x, %w) : ({x}, {w}) -> {x}
      return %y : {x} }}"""


weight = torch.ones(64, 64)
first, second = (tw.compile(product(rows), target=board, device="ttnn") for rows in (32, 1))
assert first(torch.ones(32, 64), weight).shape == (32, 64)
first(torch.ones(32, 64), weight), second(torch.ones(1, 64), weight)
assert (len(opened), len(uploads)) == (1, 1 + 3), (opened, uploads)
first(torch.ones(32, 64), weight.mul_(2))
assert len(uploads) == 2 + 4
assert [each.op for each in first._per_op(torch.ones(32, 64), weight)] == ["ttnn.linear"]
del second
assert not closed


def fails(*args, **kwargs):
    raise RuntimeError("on purpose")


ttnn.linear = ttnn.matmul = fails
try:
    first(torch.ones(32, 64), weight)
except tw.Error as error:
    assert "ttnn.linear at <text>:3" in str(error) and "on purpose" in str(error), error
assert len(closed) == 1

larger = BOARDS[board].to_json() | {"columns": 20}
try:
    tw.compile(product(32), target=larger, device="ttnn")(torch.ones(32, 64), weight)
except tw.Error as error:
    assert "needs 20 columns" in str(error), error
assert len(opened) == len(closed) == 2

# A traced program needs the card opened again, and gives its traces up when another runs or when it is dropped.
captured, released = [], []
ttnn.begin_trace_capture = lambda *args, **kwargs: captured.append(None)
ttnn.end_trace_capture = ttnn.execute_trace = lambda *args, **kwargs: None
ttnn.release_trace = lambda *args: released.append(None)
x, negate = torch.ones(32, 64), product(32).replace('matmul"(%x, %w)', 'neg"(%x)').replace(", tensor<64x64xf32>)", ")")
plain, traced = (tw.compile(negate, target=board, device="ttnn", trace=each) for each in (False, True))
plain(x, weight), traced(x, weight), traced(x, weight)
assert (len(opened), len(closed), len(captured), len(released)) == (4, 3, 1, 0)
plain(x, weight), traced(x, weight)
assert (len(opened), len(captured), len(released)) == (4, 2, 1)
del traced
assert len(released) == 2
