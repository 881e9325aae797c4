"""The policies side by side on graphs that crowd L1, and the time that planning takes.

    PYTHONPATH=tests python benchmarks/policies.py [--graphs 10] [--only quality|speed]

A plan's figure is its kernels' estimated time over that of the plan from `optimal`. It leaves out transfers, which
are the same in every plan and would hide the differences. `bound` is what the solver proved that no plan can beat.
"""

import argparse
import statistics
import time

from printing import header, row
from tenstorrent.crowds import SHAPES, crowded

import tilewright as tw
from tilewright.ir.functions import entries
from tilewright.targets.tenstorrent.memory.optimal import solve
from tilewright.targets.tenstorrent.memory.policies import HEURISTICS, run_policy
from tilewright.targets.tenstorrent.memory.read import graph_of
from tilewright.targets.tenstorrent.pipeline import plan_memory

SOLVER_SECONDS = 10


def lowered(text):
    return tw.compile(text, target="n150", policy="dram")._artifact


def ratios(seed, shape):
    card = lowered(crowded(seed, ops=22, shape=shape))
    graph = graph_of(entries(card.unplanned.module)[0], card.options)
    ends = (n for n, op in enumerate(graph.ops) if op.name in ("ttnn.to_device", "ttnn.from_device"))
    transfers = sum(graph.step(n, ("dram",) * (len(graph.ops[n].inputs) + 1)).seconds for n in ends)
    best, bound = solve(graph, SOLVER_SECONDS)
    times = {name: run_policy(graph, name, 0).seconds for name in HEURISTICS} | {"bound": bound}
    return {name: (seconds - transfers) / (best.seconds - transfers) for name, seconds in times.items()}, len(graph.ops)


def quality(count):
    header("Graphs", "Ops", *HEURISTICS, "auto at worst", "bound")
    for shape in SHAPES:
        found, sizes = zip(*(ratios(seed, shape) for seed in range(count)), strict=True)
        *means, bound = (f"{statistics.mean(each[name] for each in found):.3f}" for name in (*HEURISTICS, "bound"))
        row(shape, f"{min(sizes)}–{max(sizes)}", *means, f"{max(each['auto'] for each in found):.3f}", bound)


def speed():
    """All of the last stage: the graph, `auto`, the rewrite and the checker."""
    header("Ops", "Planning, s")
    for ops in (1000, 10_000):
        card = lowered(crowded(0, ops=ops))
        options, start = card.options.replace(policy="auto"), time.perf_counter()
        plan_memory(card.unplanned.module, options)
        row(f"{len(entries(card.unplanned.module)[0].body.block.ops):,}", f"{time.perf_counter() - start:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=10)
    parser.add_argument("--only", choices=("quality", "speed"))
    given = parser.parse_args()
    if given.only != "speed":
        quality(given.graphs)
    if given.only != "quality":
        speed()
