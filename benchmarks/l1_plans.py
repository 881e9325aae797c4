"""Has real ttnn run the plans of each heuristic policy on its mock device, and compares its figures with the report's.

    TTNN_PYTHON=... PYTHONPATH=tests python benchmarks/l1_plans.py six | crowds | FILE.mlir ... [--board n150]

It prints a line for each program, and exits with 1 if a plan fails to allocate.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

from six import MODELS
from tenstorrent.calibration import compare
from tenstorrent.crowds import crowded

import tilewright as tw
from tilewright.api.hub import example_inputs, load_pretrained
from tilewright.ir.chips import BOARDS
from tilewright.targets.tenstorrent.memory.policies import HEURISTICS
from tilewright.targets.tenstorrent.mock.judge import Judge
from tilewright.targets.tenstorrent.pipeline import plan_memory

CROWDS = 500


def pretrained(name, batch, board):
    model, inputs = load_pretrained(name, weights=False)
    inputs = example_inputs(model, (batch, *next(iter(inputs.values())).shape[1:]))
    return tw.compile(model, (), {key: x.to("meta") for key, x in inputs.items()}, target=board)


def programs(source, board):
    if source == "six":
        return {
            f"{label} at batch {n}": partial(pretrained, name, n, board)
            for label, name in MODELS.items()
            for n in (1, 8)
        }
    if source == "crowds":  # each board has half of them
        seeds = range(list(BOARDS).index(board), CROWDS, len(BOARDS))
        return {f"crowd {seed}": partial(tw.compile, crowded(seed, board), target=board) for seed in seeds}
    return {Path(source).name: partial(tw.compile, source, target=board)}


def gap(ours, real):
    return abs(ours - real) / max(real, 1)


def judged(lowered, policies, judge):
    """For each policy: the error of its peak and of its DRAM traffic, or what went wrong."""
    report = lowered.report(None).to_json()["policies"]
    assert report["auto"]["estimated_seconds"] <= min(each["estimated_seconds"] for each in report.values()) + 1e-9
    for policy in policies:
        other = copy.copy(lowered)
        other.options = lowered.options.replace(policy=policy)
        other.module = lowered.module if policy == "auto" else plan_memory(lowered.unplanned.module, other.options)
        comparison, ours = compare(other, judge), report[policy]
        if (real := comparison.measured) is None:
            yield f"{policy} FAILS: {comparison.findings[0].details}", None
            continue
        errors = gap(ours["l1_peak_bytes"], real.l1_peak_bytes), gap(ours["dram_bytes"], real.dram_bytes)
        faults = "".join(f" [{' '.join(each)}]" for each in comparison.faults[:1])
        text = f"peak {ours['l1_peak_bytes']}/{real.l1_peak_bytes} DRAM {ours['dram_bytes']}/{real.dram_bytes}"
        yield f"{policy} {text}{faults}", errors


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--board", choices=BOARDS, action="append")
    parser.add_argument("--policy", choices=HEURISTICS, action="append")
    given, errors = parser.parse_args(), []
    for board in given.board or BOARDS:
        with Judge(BOARDS[board].architecture) as judge:
            for name, make in (each for source in given.sources for each in programs(source, board).items()):
                texts, found = zip(*judged(make()._artifact, given.policy or HEURISTICS, judge), strict=True)
                print(f"{board} {name}: {'; '.join(texts)}", flush=True)
                errors += found
    peaks, traffic = zip(*filter(None, errors), strict=True)
    print(f"{len(errors)} plans, of which {errors.count(None)} fail")
    for what, each in ("Peak", peaks), ("DRAM traffic", traffic):
        print(f"{what}: within 10% for {sum(x <= 0.1 for x in each)}, and at worst {max(each):.1%} off")
    raise SystemExit(None in errors)


if __name__ == "__main__":
    main()
