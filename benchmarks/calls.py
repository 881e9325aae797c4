"""What a call of a tiny function costs, in microseconds: the median of interleaved turns."""

import statistics
import timeit
from functools import partial

import torch
from printing import header, row
from torch import nn, randn

import tilewright as tw

CALLS, TURNS = 2000, 9


@torch.no_grad()
def main():
    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    cases = {
        "`x * y + 1`": (lambda x, y: x * y + 1, (randn(8), randn(8))),
        "Two linear layers": (network, (randn(2, 8),)),
    }
    header(
        "Function",
        "Eager",
        "`tw.compile`",
        "With `freeze=True`",
        "With NumPy",
        "With a dynamic size",
        "The back end",
        "Inductor",
    )
    for label, (model, args) in cases.items():
        program, dims = tw.compile(model, args), [{0: torch.export.Dim.DYNAMIC}] * len(args)
        runs = [partial(each, *args) for each in (model, program, tw.compile(model, args, freeze=True))]
        runs += [partial(tw.compile(model, args), *(x.numpy() for x in args))]
        runs += [partial(tw.compile(model, args, dynamic_shapes=dims), *args)]
        runs += [partial(torch.compile(model, backend=name), *args) for name in ("tilewright", "inductor")]
        turns = [[timeit.timeit(run, number=CALLS) / CALLS * 1e6 for run in runs] for _ in range(TURNS)]
        row(label, *(f"{statistics.median(times):.1f}" for times in zip(*turns, strict=True)))


if __name__ == "__main__":
    main()
