"""Calibrates the model of L1: real ttnn runs random small programs, with their tensors in random places.

    TTNN_PYTHON=... PYTHONPATH=tests python benchmarks/calibrate_l1.py [--board p150] [--seeds 0:50] [--show] [CASE ...]

It counts the ops whose addresses or scratch differ from `tenstorrent/demands`, and exits with 1 if any could make a
plan fail. ``--show`` prints each with both sides' kernels, which is what a row is corrected from.
"""

import argparse
from collections import Counter

from tenstorrent.calibration import compare
from tenstorrent.samples import CASES, compiled

from tilewright.ir.chips import BOARDS
from tilewright.targets.tenstorrent.mock.judge import Judge


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--board", choices=BOARDS, action="append")
    parser.add_argument("--seeds", default="0:50", type=lambda text: range(*map(int, text.split(":"))))
    parser.add_argument("--show", nargs="?", const="", metavar="OP", help="only ops whose names have this in them")
    given, faults = parser.parse_args(), 0
    for board in given.board or BOARDS:
        with Judge(BOARDS[board].architecture) as judge:
            for name in given.cases or CASES:
                counts = Counter()
                for seed in given.seeds:
                    comparison = compare(compiled(name, seed, board)._artifact, judge)
                    faults += len(comparison.faults)
                    counts["calls"] += len(comparison.measured.calls) if comparison.measured else 0
                    for finding in comparison.findings:
                        counts[f"{finding.kind} {finding.op}"] += 1
                        if given.show is not None and given.show in finding.op:
                            print(f"{board} {name} {seed}: {' '.join(finding)}", flush=True)
                print(f"{board} {name}: {', '.join(f'{count} {what}' for what, count in counts.items())}", flush=True)
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
