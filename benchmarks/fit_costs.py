"""Fits the cost model to Tenstorrent's timings of real cards, and gives its error on each profile left out of the fit.

    python benchmarks/fit_costs.py FOLDER [--write]

FOLDER has the profiles of tenstorrent/tt-perf-report, and exp.csv of tenstorrent/ttnn-op-runtime-predictor, gzipped.
A case is a distinct kernel, at the median of its repeats. Kernels that our programs never launch are left out.
"""

import argparse
import csv
import gzip
import json
import math
import random
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from printing import header, row
from scipy.optimize import least_squares

from tilewright.errors import FileError
from tilewright.ir.chips import BOARDS, PHASES, SPEEDS
from tilewright.ir.ttnn import DRAM, HEIGHT, L1, ROW_MAJOR, TILE, Held, Place
from tilewright.targets.tenstorrent import cost
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, divide_up, in_tiles
from tilewright.targets.tenstorrent.cost import Work, cycles_of, form_of, parts_of, work_of
from tilewright.targets.tenstorrent.profile import read_profile

FORMATS = {"FLOAT32": "f32", "UINT32": "u32", "INT32": "i32", "BFLOAT8_B": "bfp8", "BFLOAT4_B": "bfp4"}
#: Where the shared rates start.
START = Work(1000, 0.2, 60, 10, 0.2, 0.5, 60, 0.5, 60)
#: How hard a family's rates are pulled towards the shared ones. Kernels differ in their compute, and share the memory.
PULL = Work(0.12, 0.12, 0.05, 0.3, 0.3, 0.3, 0.15, 0.3, 0.15)
#: Nothing beats the peak of the multiplier, of DRAM or of a link.
FLOOR = np.array(Work(0, 1, 0, 0, 1, 1, 0, 1, 0))
EXP_CASES = 60  # so that one op's sweep does not outweigh whole models


class Case(NamedTuple):
    profile: str
    form: str
    work: Work
    cycles: float

    @property
    def family(self):
        return self.form.partition(",")[0]


def buffer(timing, name, cores):
    shape, memory = timing.shape(name), timing.cell(f"{name}_MEMORY")
    if not shape or not memory:
        return None
    place = DRAM if "DRAM" in memory else Place(HEIGHT, cores, 1) if "SHARDED" in memory else L1
    layout = TILE if timing.cell(f"{name}_LAYOUT") == "TILE" else ROW_MAJOR
    return Buffer(name, shape, Held(FORMATS.get(timing.cell(f"{name}_DATATYPE"), "bf16"), layout, place))


def kernel_of(timing):
    """As `tenstorrent/demands` would describe it."""
    family, cores, attributes = timing.family, int(timing.cell("CORE COUNT")), timing.cell("ATTRIBUTES")
    out, reads = buffer(timing, "OUTPUT_0", cores), [buffer(timing, f"INPUT_{n}", cores) for n in range(4)]
    reads = [each for each in reads if each][: 1 if family in ("shard", "unary", "copy") else None]
    passes, multiplies = [1] * len(reads), 0
    if family in ("product", "convolution"):
        phases = PHASES[timing.cell("MATH FIDELITY").lower()]
        multiplies = divide_up(math.prod(out.tile_grid), cores) * in_tiles(reads[1].shape[-2]) * phases
    elif family == "unary" and set(re.findall(r"UnaryOpType::(\w+)", attributes)) - {"RELU", "ABS", "NEG"}:
        family = "transcendental"
    elif family in ("slice", "embedding") or timing.code.startswith(("PaddedSlice", "InterleavedToShardedPartial")):
        passes[-1] = min(math.prod(out.shape) / math.prod(reads[-1].shape), 1)
    elif family == "pool":
        taps = math.prod(map(int, re.search(r"window_hw=[({](\d+); ?(\d+)", attributes).groups()))
        passes = [taps * math.prod(out.shape) / math.prod(reads[0].shape)]
    if family in ("norm", "softmax"):  # the profiler counts cores that are given no row
        cores = min(cores, out.tile_grid[0])
        passes[1:] = [cores if family == "norm" else 1] * len(passes[1:])  # each core reads all the weights
    return DeviceLaunch(family, tuple(reads), out, cores=cores, multiplies=multiplies, passes=tuple(passes))


def profile_cases(path, timings):
    first = timings[0]  # one file does not name its chip, but its cycles and nanoseconds give the clock
    cycles = float(first.cell("DEVICE FW END CYCLE")) - float(first.cell("DEVICE FW START CYCLE"))
    chip = BOARDS["p150" if cycles / float(first.cell("DEVICE FW DURATION [NS]")) > 1.2 else "n150"]
    repeats = defaultdict(list)
    for timing in (each for each in timings if each.family):
        repeats[kernel_of(timing)].append(timing.seconds * SPEEDS[chip.architecture].hertz)
    return [Case(path.name, form_of(each), work_of(each, chip), statistics.median(repeats[each])) for each in repeats]


def exp_cases(path):
    """The file does not name its chip, which is taken to be Wormhole."""
    with gzip.open(path, "rt") as file:
        lines = [line for line in csv.DictReader(file) if line["bfloat16"] == "1" and int(line["input_shape_2"])]
    for line in random.Random(0).sample(lines, EXP_CASES):
        shape = tuple(filter(None, (int(line[f"input_shape_{n}"]) for n in range(1, 5))))
        x = Buffer(0, shape, Held("bf16", TILE, L1 if line["input_L1"] == "1" else DRAM))
        work = work_of(DeviceLaunch("transcendental", (x,), x), BOARDS["n150"])
        yield Case(path.name, "transcendental", work, float(line["kernel_duration"]))


def fit(cases):
    """Rates for each form, each family and, under "", all. The loss is robust, on the log of the time."""
    names = sorted({name for case in cases for name in (case.form, case.family, "")})
    inherits = np.array([[other in (name, name.partition(",")[0], "") for other in names] for name in names])
    index = np.array([names.index(case.form) for case in cases])
    work, cycles = Work(*np.array([case.work for case in cases]).T), np.array([case.cycles for case in cases])

    def rates(flat):
        return FLOOR + np.exp(inherits @ flat.reshape(len(names), -1)) * START

    def residuals(flat):
        errors = np.log(cycles_of(parts_of(work, Work(*rates(flat)[index].T))) / cycles)
        return np.concatenate([errors / (1 + (errors / 0.2) ** 2) ** 0.25, np.tile(PULL, len(names)) * flat])

    found = rates(least_squares(residuals, np.zeros(len(START) * len(names)), tr_solver="lsmr", max_nfev=60).x)
    return {name: Work(*each) for name, each in zip(names, found, strict=True)}


def error(rates, case):
    own = rates.get(case.form, rates.get(case.family, rates[""]))
    return abs(cycles_of(parts_of(case.work, own)) / case.cycles - 1)


def show(heading, cases, errors, key):
    print()
    header(heading, "Cases", "Profiles", "Median error")
    for name in (*sorted(set(map(key, cases))), "All"):
        chosen = [case for case in cases if name in (key(case), "All")]
        median = statistics.median(errors[case] for case in chosen)
        row(name, str(len(chosen)), str(len({case.profile for case in chosen})), f"{median:.1%}")


def gaps(profiles):
    """Between kernels: the least median of a profile, which is a trace's, and the next, of a host that keeps up."""
    column = "OP TO OP LATENCY [NS]"
    medians = sorted(statistics.median(float(each.cell(column) or 0) for each in timings) for timings in profiles)
    print("Median gaps, ns:", *(f"{each:.0f}" for each in medians))
    return {"traced": round(medians[0] * 1e-9, 9), "dispatched": round(statistics.median(medians) * 1e-9, 9)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="replace cost.json")
    given, profiles = parser.parse_args(), {}
    for path in sorted(given.folder.glob("*.csv.gz")):
        try:
            profiles[path] = read_profile(path)
        except FileError:
            continue
    cases = [case for path, timings in profiles.items() for case in profile_cases(path, timings)]
    cases += exp_cases(given.folder / "exp.csv.gz")
    errors = {}
    for profile in {case.profile for case in cases}:
        rates = fit([case for case in cases if case.profile != profile])
        errors |= {case: error(rates, case) for case in cases if case.profile == profile}
    show("Profile left out", cases, errors, lambda case: case.profile)
    show("Family", cases, errors, lambda case: case.family)
    rates = fit(cases)
    print(f"\nWithin the fit: {statistics.median(error(rates, case) for case in cases):.0%}")
    rounded = (f'  "{name}": {json.dumps([float(f"{x:.3g}") for x in each])}' for name, each in rates.items())
    head = json.dumps({"gap_seconds": gaps(profiles.values()), "terms": Work._fields})[:-1]
    if given.write:
        Path(cost.__file__).with_suffix(".json").write_text(head + ',\n "rates": {\n' + ",\n".join(rounded) + "\n}}\n")


if __name__ == "__main__":
    main()
