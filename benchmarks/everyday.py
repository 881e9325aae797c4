"""Races everyday functions, small and large and in several types, against eager, Inductor and XLA.

By default each function runs once, through ``tw.compile`` against eager, at a size and a type drawn from the seed. That
takes a few minutes. A ratio is the peer's median time over Tilewright's, so above 1 Tilewright is faster. Every result
is checked against eager's, and the exit status is 1 if any is wrong or refused.
"""

import argparse
import itertools
import json
import random
import re
import statistics
import sys
import time
import warnings
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from everyday_cases import DTYPES, SIZES, draw_case
from everyday_checks import find_fault
from everyday_functions import FUNCTIONS
from printing import header, row
from torch.utils._pytree import tree_leaves

import tilewright as tw

WAYS = ("compile", "backend", "stablehlo")
PEERS = ("eager", "inductor", "xla")
NEED_TWINS = {"stablehlo", "xla"}
LARGE_SHARE, USUAL_TYPE_SHARE = 0.8, 0.7
TURN_SECONDS, FEWEST_TURNS = 0.008, 3
SETTLE_SECONDS = 0.02  # XLA's threads and torch's are different ones, and each spin for a while after a turn
#: A gap is a function that takes eager over 50 µs, and runs at under 0.9 of a peer's speed.
GAP_MICROSECONDS, GAP_RATIO = 50, 0.9


@dataclass
class Result:
    name: str
    size: str
    dtype: str
    shapes: list[list[int]]
    #: The median of each runtime that gave the right values.
    microseconds: dict[str, float] = field(default_factory=dict)
    #: For each other runtime, "wrong", "refused" or "failed", and the reason.
    faults: dict[str, tuple[str, str]] = field(default_factory=dict)

    def labels(self):
        return self.name, self.size, self.dtype, "×".join(map(str, self.shapes[0]))

    def ratio(self, way, peer):
        times = self.microseconds
        return times[peer] / times[way] if way in times and peer in times else None


def twins():
    return import_module("everyday_twins")  # it imports JAX


def through_dynamo(case, **settings):
    return partial(torch.compile(case.run, fullgraph=True, dynamic=False, **settings), *case.args)


def through_stablehlo(case):
    twin, args = twins().jit_twin(case)
    return partial(tw.compile(twin.lower(*args).as_text(), tune=False), *map(np.asarray, args))


def through_xla(case):
    twin, args = twins().jit_twin(case)
    wait = twins().jax.block_until_ready
    return lambda: wait(twin(*args))


#: Each makes a call that takes no arguments.
RUNTIMES = {
    "compile": lambda case: partial(tw.compile(case.run, case.args, tune=False), *case.args),
    "backend": partial(through_dynamo, backend="tilewright", options={"tune": False}),
    "stablehlo": through_stablehlo,
    "eager": lambda case: partial(case.run, *case.args),
    "inductor": partial(through_dynamo, backend="inductor"),
    "xla": through_xla,
}


def prepare_call(runtime, case, expected):
    """A call that gives eager's results, and no fault; or no call, and the fault."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "tilewright runs this eagerly")
            call = RUNTIMES[runtime](case)
            actual = tree_leaves(call())
    except Exception as error:
        verdict = "refused" if isinstance(error, tw.Error | UserWarning) else "failed"
        return None, (verdict, f"{type(error).__name__}: {error}")
    if runtime in NEED_TWINS:
        actual = list(map(twins().as_tensor, actual, itertools.cycle(expected)))
    reason = find_fault(case, actual, expected)
    return (None, ("wrong", reason)) if reason else (call, None)


def time_turn(call):
    call()  # refills the caches that the last turn emptied
    seconds, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or not seconds:
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def time_in_turns(calls, seconds_each):
    """The median of each call, in microseconds."""
    seconds, turns = {name: [] for name in calls}, 0
    end = time.perf_counter() + seconds_each * len(calls)
    while turns < FEWEST_TURNS or time.perf_counter() < end:
        turns += 1
        for name, call in calls.items():
            if "xla" in calls:
                time.sleep(SETTLE_SECONDS)
            seconds[name] += time_turn(call)
    return {name: 1e6 * statistics.median(each) for name, each in seconds.items()}


def race(case, runtimes, seconds_each):
    result = Result(case.function.name, case.size, case.dtype, [list(x.shape) for x in case.args])
    if {"backend", "inductor"} & set(runtimes):
        torch.compiler.reset()  # Dynamo limits how often it compiles one function
    try:
        expected, calls = tree_leaves(case.run(*case.args)), {}
    except RuntimeError as error:
        result.faults["eager"] = "failed", str(error)
        return result
    for runtime in runtimes:
        call, fault = prepare_call(runtime, case, expected)
        if fault:
            result.faults[runtime] = fault
        else:
            calls[runtime] = call
    result.microseconds = time_in_turns(calls, seconds_each)
    return result


def runtimes_for(function, flags):
    """Eager always runs, since the gaps are chosen by its time."""
    names = dict.fromkeys([*flags.ways, *flags.peers, "eager"])
    return [name for name in names if name not in NEED_TWINS or function.name in twins().TWINS]


def choose_functions(flags):
    chosen = [each for each in FUNCTIONS if re.search(flags.names, each.name)]
    chosen = [each for each in chosen if set(flags.ways) & set(runtimes_for(each, flags))]
    chosen = [each for each in chosen if set(flags.dtype or DTYPES) & set(each.dtypes)]
    count = min(len(chosen), max(1, round(flags.share * len(chosen))))
    return [chosen[index] for index in sorted(random.Random(flags.seed).sample(range(len(chosen)), count))]


def choose_variants(function, flags):
    """Pairs of a size and a type: those that the flags name, or else drawn ones."""
    chance, (usual, *others) = random.Random(f"{flags.seed} {function.name}"), function.dtypes
    size = "large" if chance.random() < LARGE_SHARE else "small"
    dtype = usual if chance.random() < USUAL_TYPE_SHARE or not others else chance.choice(others)
    return itertools.product(flags.size or [size], [each for each in flags.dtype or [dtype] if each in function.dtypes])


def print_result(result, runtimes, pairs):
    cells = {name: f"{each:,.1f}" for name, each in result.microseconds.items()}
    cells |= {name: f"**{verdict}**" for name, (verdict, _) in result.faults.items()}
    ratios = (f"{ratio:.2f}×" if (ratio := result.ratio(*pair)) else "" for pair in pairs)
    row(*result.labels(), *(cells.get(name, "") for name in runtimes), *ratios)


def print_means(results, pairs):
    groups = {"All": results}
    groups |= {size: [each for each in results if each.size == size] for size in SIZES}
    groups |= {dtype: [each for each in results if each.dtype == dtype] for dtype in DTYPES}
    print("\nGeometric means, each with its number of cases:\n")
    header("Cases", *(f"{way} against {peer}" for way, peer in pairs))
    for name, group in groups.items():
        columns = [[ratio for each in group if (ratio := each.ratio(*pair))] for pair in pairs]
        if any(columns):
            row(name, *(f"{statistics.geometric_mean(each):.2f}× ({len(each)})" if each else "" for each in columns))


def print_gaps(results, way, peer):
    timed = [each for each in results if each.ratio(way, peer) and each.microseconds["eager"] > GAP_MICROSECONDS]
    gaps = sorted((each for each in timed if each.ratio(way, peer) < GAP_RATIO), key=lambda each: each.ratio(way, peer))
    print(f"\n{way}: {len(gaps)} under {GAP_RATIO}× {peer}, of {len(timed)} over {GAP_MICROSECONDS} µs in eager.")
    if gaps:
        print()
        header("Function", "Size", "Type", "First argument", f"{way}, µs", f"{peer}, µs", "Ratio")
    for each in gaps:
        print_result(each, (way, peer), [(way, peer)])


def print_faults(results):
    print("\nThese are left out of the means:\n")
    header("Function", "Size", "Type", "First argument", "Runtime", "Fault", "Reason")
    for result in results:
        for runtime, (verdict, reason) in result.faults.items():
            row(*result.labels(), runtime, verdict, " ".join(reason.replace("|", "/").split())[:200])


def parse_flags():
    parser = argparse.ArgumentParser(description=__doc__)

    def add_list(flag, choices, default=None):
        def parse(text):
            if unknown := set(text.split(",")) - {*choices, "all"}:
                raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(choices)} or all")
            return [each for each in choices if {each, "all"} & set(text.split(","))]

        summary = f"any of {','.join(choices)}, or all (default: {default or 'drawn for each function'})"
        parser.add_argument(flag, type=parse, default=default, help=summary)

    parser.add_argument("names", nargs="?", default="", help="a regular expression to search for in the names")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes, types, shapes, values and share")
    add_list("--size", SIZES)
    add_list("--dtype", DTYPES)
    add_list("--ways", WAYS, "compile")
    add_list("--peers", PEERS, "eager")
    parser.add_argument("--share", type=float, default=1, help="take this share of the functions, such as 0.25")
    parser.add_argument("--seconds", type=float, default=0.075, help="how long to time each runtime on each case")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every case's shapes, times and faults")
    return parser.parse_args()


@torch.no_grad()
def main():
    flags, results = parse_flags(), []
    if not (functions := choose_functions(flags)):
        sys.exit("No function has such a name, type and way.")
    import_module("torch._dynamo").config.allow_rnn = True  # otherwise torch.compile leaves LSTM and GRU to eager
    runtimes = list(dict.fromkeys([*flags.ways, *flags.peers, "eager"]))
    pairs = list(itertools.product(flags.ways, flags.peers))
    times, ratios = (f"{name}, µs" for name in runtimes), (f"{way} against {peer}" for way, peer in pairs)
    header("Function", "Size", "Type", "First argument", *times, *ratios)
    for function in functions:
        for size, dtype in choose_variants(function, flags):
            case = draw_case(function, size, dtype, flags.seed)
            results.append(race(case, runtimes_for(function, flags), flags.seconds))
            print_result(results[-1], runtimes, pairs)
            if flags.json:  # after each case, so that a sweep that is stopped keeps its results
                flags.json.write_text(json.dumps({"seed": flags.seed, "cases": list(map(asdict, results))}))
    print_means(results, pairs)
    for pair in pairs:
        print_gaps(results, *pair)
    if has_faults := any(each.faults for each in results):
        print_faults(results)
    return int(has_faults)


if __name__ == "__main__":
    sys.exit(main())
