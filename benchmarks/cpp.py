"""The C++ of the six models, against our own machine code. The programs take turns, call for call.

cpp.py [openmp] [raja] [MODEL...]    RAJA_DIR must be set for raja. CXX names the compiler.
"""

import os
import re
import sys
import tempfile
import time

from printing import header, row
from six import MODELS
from threads import speeds

import tilewright as tw
from tilewright.api.hub import load_pretrained

TARGETS = "openmp", "raja"


def unscheduled(schedules):
    """Each kernel's loops as they are written, with only its weights' layout kept, and tasks for the threads."""
    dropped = r"(?m)^\s*schedule\.(vectorize|unroll|prefetch|interchange|constraint|tile stage).*\n"
    return re.sub(dropped, "", schedules)


def built(model, inputs, **options):
    program, start = tw.compile(model, (), inputs, tune=False, **options), time.perf_counter()
    results = program(**inputs)
    return program, results, time.perf_counter() - start


def main(*words):
    targets = [each for each in TARGETS if each in words] or TARGETS[: 1 + ("RAJA_DIR" in os.environ)]
    header("Model", "Target", "Of native", "Of unscheduled", "Two threads", "Native's two", "Error", "Build, s")
    for name in [each for each in MODELS if each in words] or MODELS:
        model, inputs = load_pretrained(MODELS[name])
        (native, *_), (native_alone, *_) = built(model, inputs), built(model, inputs, threads=1)
        plain = built(model, inputs, target="openmp", schedule=unscheduled(native.ir("schedule")))[0]
        expected = model(**inputs)[0].detach()
        for target in targets:
            program, results, seconds = built(model, inputs, target=target)
            alone = built(model, inputs, target=target, threads=1)[0]
            _, ours, our_one, natives_one = speeds([native, program, alone, native_alone], inputs, 20)
            ratios = ours, speeds([plain, program], inputs, 1)[1], ours / our_one, 1 / natives_one
            error = (results[0] - expected).abs().max() / expected.abs().max()
            row(name, target, *(f"{each:.2f}×" for each in ratios), f"{error:.0e}", f"{seconds:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE_DIR"]:
        main(*sys.argv[1:])
