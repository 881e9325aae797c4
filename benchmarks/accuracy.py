"""Improves each core of some FPCore files, and has MPFR judge the results at fresh points. It prints a Markdown table.

Each argument is a folder, which gets one row. ``--each`` gives every core a row too.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from printing import header, row

from tilewright.accuracy.formula import BITS, UNIFORM
from tilewright.accuracy.fpcore import Problem, read_cores
from tilewright.accuracy.sampling import Sampler

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from algebra.mpfr import cores_in, mean_errors

FRESH_SEED = 10**9


def judged(path, points):
    """For each core: its name, its seconds, and for each way to draw points its errors. None if it was refused."""
    command = [sys.executable, "-m", "tilewright", "improve", str(path), "--json"]
    records, text = json.loads(subprocess.run(command, capture_output=True, check=False).stdout), path.read_text()
    for record, ours, theirs in zip(records, read_cores(text), cores_in(text), strict=True):
        if isinstance(ours, Problem) or "problem" in record:
            yield None
            continue
        sampler, errors = Sampler(ours.formula, FRESH_SEED), {}
        for way in BITS, UNIFORM:
            drawn = sampler.draw(way, points).points
            rows = (
                [dict(zip(drawn, each, strict=True)) for each in zip(*drawn.values(), strict=True)] if drawn else [{}]
            )
            before, after, count = mean_errors(theirs, next(cores_in(record["text"])), rows)
            errors |= {way: (before, after)} if count else {}
        yield (record["name"], record["seconds"], errors) if BITS in errors else None


def show(name, results):
    done = list(filter(None, results))
    errors = {way: [each[way] for _, _, each in done if way in each] for way in (BITS, UNIFORM)}
    means = [" → ".join(f"{statistics.mean(x):.2f}" for x in zip(*each, strict=True)) for each in errors.values()]
    loss = max(after - before for each in errors.values() for before, after in each)
    good, slowest = sum(after < 1 for _, after in errors[BITS]), max(seconds for _, seconds, _ in done)
    row(name, f"{len(done)} of {len(results)}", *means, str(good), f"{max(loss, 0):.2f}", f"{slowest:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--points", type=int, default=256)
    parser.add_argument("--each", action="store_true")
    given = parser.parse_args()
    header("Folder", "Cores judged", "Bit patterns", "Uniform", "Under 1 bit", "Largest loss", "Slowest, s")
    for folder in given.folders:
        results = [each for path in sorted(folder.rglob("*.fpcore")) for each in judged(path, given.points)]
        for each in filter(None, results) if given.each else ():
            show(each[0], [each])
        show(folder.name, results)


if __name__ == "__main__":
    main()
