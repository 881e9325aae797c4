"""A call that fails or is interrupted writes nothing, and leaves the program as good as it was."""

import numpy as np
import pytest
from processes import run_python

import tilewright as tw

CACHE, ROW, INDEX = "tensor<1x1x4x2xf32>", "tensor<1x1x1x2xf32>", "tensor<1xi32>"
UPDATE = f'"ttir.update_cache"(%cache, %row, %{{}}) <{{{{batch_offset = 0 : i32}}}}> : ({CACHE}, {ROW}, {INDEX}) -> ()'
LATER = {
    "a second update": UPDATE.format("bad"),
    "a lookup in the new cache": f"""
        %table = "ttir.reshape"(%cache) <{{shape = [4 : i32, 2 : i32]}}> : ({CACHE}) -> tensor<4x2xf32>
        %found = "ttir.embedding"(%bad, %table) : ({INDEX}, tensor<4x2xf32>) -> tensor<1x2xf32>""",
    "a check": f'"check.expect_eq"(%bad, %good) : ({INDEX}, {INDEX}) -> ()',
}


@pytest.mark.parametrize("name", LATER)
def test_a_failed_call_leaves_a_cache_unwritten(name):
    result = ("%found", "tensor<1x2xf32>") if "%found" in LATER[name] else ("%row", ROW)
    program = tw.compile(f"""
    func.func @main(%cache: {CACHE}, %row: {ROW}, %good: {INDEX}, %bad: {INDEX}) -> {result[1]} {{
        {UPDATE.format("good")}
        {LATER[name]}
        return {result[0]} : {result[1]}
    }}""")
    cache, row, good = np.zeros((1, 1, 4, 2), "f"), np.ones((1, 1, 1, 2), "f"), np.int32([1])
    with pytest.raises(tw.Error):
        program(cache, row, good, np.int32([9]))
    assert not cache.any()
    program(cache, row, good, good)
    assert cache[0, 0, :, 0].tolist() == [0, 1, 0, 0]


INTERRUPTED = """
    import os, signal, threading, numpy, tilewright
    signal.signal(signal.SIGINT, signal.default_int_handler)
    {setup}
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        program(endless)
    except KeyboardInterrupt:
        print("interrupted", {after})
"""
LOOP = """import jax
    count = jax.jit(lambda n: jax.lax.while_loop(lambda x: x != n, lambda x: (x + 1) % 1000, 0))
    program, endless = tilewright.compile(count.lower(1).as_text(), max_iterations=10**15), numpy.int32(-1)"""
KERNEL = """import torch
    endless = torch.arange(3e6)
    program = tilewright.compile(lambda x: (x[:, None] - x).sin().amax(1), endless, threads=1)
    other = tilewright.compile(torch.neg, torch.ones(1))"""


@pytest.mark.parametrize(
    ("setup", "after", "result"),
    [(LOOP, "program(numpy.int32(7))", "7"), (KERNEL, "other(torch.ones(1)).item()", "-1.0")],
    ids=["a loop", "one kernel"],
)
def test_ctrl_c_stops_a_call_that_would_take_hours(setup, after, result):
    assert run_python(INTERRUPTED.format(setup=setup, after=after)) == f"interrupted {result}"
