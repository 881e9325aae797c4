"""BERT, compiled once for batch 1-8 and length 2-512: what a new shape costs, its speed after that, and memory."""

import os
import random
import statistics
import time

import psutil
import torch
from printing import header, row
from six import MODELS
from threads import speeds
from torch.export import Dim

import tilewright as tw
from tilewright.cli.hub import load_pretrained
from tilewright.runtime.arrays import difference

SHAPES = ((1, 2), (1, 77), (1, 128), (3, 200), (8, 33), (1, 512), (8, 512))
LENGTHS = 200


def example(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


def extra_seconds(program, inputs):
    times = [time.perf_counter()]
    for _ in range(2):
        program(**inputs)
        times.append(time.perf_counter())
    return 2 * times[1] - times[0] - times[2]


@torch.no_grad()
def main():
    os.environ["TILEWRIGHT_CACHE_MB"] = "0"
    torch.manual_seed(0)
    model = load_pretrained(MODELS["BERT-base"])[0].bert
    sizes = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=2, max=512)}
    start = time.perf_counter()
    program = tw.compile(model, (), example(2, 16), dynamic_shapes=(sizes, sizes), tune=False)
    print(f"The compile takes {time.perf_counter() - start:.1f} s.\n")
    header("Shape", "First call's extra, s", "Static compile, s", "Speed against static", "Error")
    for shape in SHAPES:
        extra, start = extra_seconds(program, inputs := example(*shape)), time.perf_counter()
        static = tw.compile(model, (), inputs, tune=False)
        seconds, speed = time.perf_counter() - start, speeds([static, program], inputs, turns=15)[1]
        error = difference([program(**inputs)[0]], [model(**inputs)[0]])
        row("{}×{}".format(*shape), f"{extra:.2f}", f"{seconds:.1f}", f"{speed:.2f}×", f"{error:.0e}")
    del static
    extras, memory = [], []
    for length in random.Random(0).sample(range(3, 512), LENGTHS):
        extras.append(extra_seconds(program, example(1, length)))
        memory.append(psutil.Process().memory_info().rss >> 20)
    print(f"\nOver {LENGTHS} lengths the extra is {statistics.median(extras):.2f} s, and at most {max(extras):.2f} s.")
    print("Resident MiB after each 25:", *memory[24::25])


if __name__ == "__main__":
    main()
