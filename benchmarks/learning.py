"""Judges the learned policy on programs from families that it was not trained on.

search [EACH] [POLICY...]    the policies at 10 measurements, against random search at 50 and Optuna at 20,
                             on so many programs of each family
shapes                       tune="learned" against the defaults, on unusual shapes
six                          the same on the six models, with the time that it adds
iree                         the same programs as `search`, against iree-compile and iree-benchmark-module on PATH
"""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import optuna
import torch
from printing import header, row
from six import MODELS
from threads import speeds

import tilewright as tw
from tilewright.api.hub import load_pretrained
from tilewright.learn.environment import CompileEnv
from tilewright.learn.programs import HELD_OUT, TRAINING, generate
from tilewright.tune.learned.policy import SHIPPED, Policy

mean = statistics.geometric_mean
SEEDS, RACE_TURNS, CLIMBS = 5, 15, 30


def programs(families, each, seed):
    random = np.random.default_rng(seed)
    return [generate(random, family, is_round=False) for _ in range(each) for family in families]


def frozen(points):
    return tuple(tuple(sorted(each.items())) for each in points)


def legal_point(knobs, pick):
    """``pick`` takes a knob's name and the numbers of its legal choices."""
    settings = []
    for name in knobs.order:
        settings.append(knobs.choose(settings, int(pick(name, np.flatnonzero(knobs.options(settings)[1])))))
    return knobs.point(settings)


def nearest(knobs, wanted):
    return legal_point(knobs, lambda name, legal: legal[abs(legal - wanted[name]).argmin()])


def by_policy(policy):
    def candidates(kernels, measure, seed):
        tried = []

        def best(number):
            return dict(max(tried, key=measure)[number])

        proposals = [policy.propose(each, partial(best, n), seed) for n, each in enumerate(kernels)]
        while any(points := [next(each, None) for each in proposals]):
            tried.append(frozen(points := [each or best(n) for n, each in enumerate(points)]))
            yield points

    return candidates


def by_chance(kernels, measure, seed):
    random = np.random.default_rng(seed)
    while True:
        yield [legal_point(each, lambda name, legal: random.choice(legal)) for each in kernels]


def by_optuna(kernels, measure, seed):
    """A point that breaks a constraint is moved to the nearest that does not, so that no trial is wasted."""
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=6, seed=seed))
    while True:
        trial = study.ask()
        yield (
            points := [
                nearest(knobs, {x: trial.suggest_int(f"{n} {x}", 0, len(knobs.choices[x]) - 1) for x in knobs.order})
                for n, knobs in enumerate(kernels)
            ]
        )
        study.tell(trial, -math.log(max(measure(frozen(points)), 1e-3)))


def winner(candidates, measure, count):
    """Of so many distinct ones. A repeat is free."""
    seen = {}
    for points in map(frozen, islice(candidates, 3 * count)):
        seen[points] = measure(points)
        if len(seen) == count:
            break
    return max(seen, key=seen.get)


def climbed(kernels, best, measure):
    """A step or two of one knob at a time, for the best speed known."""
    random = np.random.default_rng(0)
    for _ in range(CLIMBS):
        points, knobs = list(map(dict, best)), kernels[number := random.integers(len(kernels))]
        wanted = {name: knobs.choices[name].index(value) for name, value in points[number].items()}
        wanted[random.choice(knobs.order)] += random.choice([-2, -1, 1, 2])
        points[number] = nearest(knobs, wanted)
        best = max(best, frozen(points), key=measure)
    return best


def contest(workload, methods, seeds):
    """For each method and seed, its winner's speed against the defaults in a new, longer race; and the best known."""
    form, kernels = workload.default, workload.default.kernels
    raced = cache(lambda points: workload.race(form, list(map(dict, points)), RACE_TURNS).speedup)

    def measure(points):
        return workload.measure(form, list(map(dict, points))).speedup

    winners = {
        name: [winner(method(kernels, measure, seed), measure, count) for seed in range(seeds)]
        for name, (method, count) in methods.items()
    }
    best = max((each for found in winners.values() for each in found), key=raced)
    best = max(best, climbed(kernels, best, measure), key=raced)
    known = workload.race(form, list(map(dict, best)), RACE_TURNS).speedup  # the best of many races is partly luck
    return {name: list(map(raced, found)) for name, found in winners.items()}, max(known, 1)


def search(each="5", *others):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    shipped = by_policy(Policy.load(SHIPPED))
    methods = {"The policy, 10": (shipped, 10), "The policy, 1": (shipped, 1)}
    methods |= {f"{Path(each).stem}, 10": (by_policy(Policy.load(each)), 10) for each in others}
    methods |= {"Random, 50": (by_chance, 50), "Optuna, 20": (by_optuna, 20)}
    results, families = [], defaultdict(list)
    with closing(CompileEnv()) as env:
        for program in programs(HELD_OUT, int(each), seed=2027):
            results.append(result := contest(env.workload(program), methods, SEEDS))
            families[program.name.split()[0]].append(result)
            print(program.name, json.dumps(result), file=sys.stderr)
    show(methods, results, families)


def show(methods, results, families):
    header("Method, measurements", "Of the defaults", "Over seeds", "Of the best known", "Over programs, 10% to 90%")
    for name in methods:
        by_seed = [mean(each) for each in zip(*(found[name] for found, _ in results), strict=True)]
        shares = [mean(found[name]) / best for found, best in results]
        low, *_, high = statistics.quantiles(shares, n=10)
        spreads = f"{min(by_seed):.3f} to {max(by_seed):.3f}", f"{low:.2f} to {high:.2f}"
        row(name, f"{mean(by_seed):.3f}×", spreads[0], f"{mean(shares):.3f}×", spreads[1])
    print()
    header("Family", *methods, "Best known")
    for family, group in families.items():
        cells = [mean(mean(found[name]) for found, _ in group) for name in methods] + [mean(x for _, x in group)]
        row(family, *(f"{each:.2f}×" for each in cells))


def tuned(*source, **keywords):
    """The default program, the learned one, and the seconds that it added. No earlier result is used."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_TUNING_FILE"] = f"{folder}/tuning.json"
        default, start = tw.compile(*source, tune=False, **keywords), time.perf_counter()
        return default, tw.compile(*source, tune="learned", **keywords), time.perf_counter() - start


def called(program):
    arguments = [torch.from_numpy(each) for each in program._seeded()]
    return lambda: program(*arguments)


def repeatedly(call, count=5):
    return lambda: [call() for _ in range(count)]


def shapes():
    header("Program", "Speed", "Added, s")
    found = []
    for program in programs([*TRAINING, *HELD_OUT], 2, seed=2028):
        *pair, seconds = tuned(program.text)
        found.append(speeds([repeatedly(called(each)) for each in pair], {}, 60)[1])
        row(program.name, f"{found[-1]:.2f}×", f"{seconds:.1f}")
    row(f"Geometric mean, from {min(found):.2f}× to {max(found):.2f}×", f"{mean(found):.2f}×", "")


def six():
    header("Model", "Speed", "Added, s")
    for name, hub_name in MODELS.items():
        model, inputs = load_pretrained(hub_name)
        *pair, seconds = tuned(model, (), inputs)
        row(name, f"{speeds(pair, inputs)[1]:.2f}×", f"{seconds:.0f}")


def iree_seconds(module, types):
    flags = ["--device=local-task", "--function=main", "--benchmark_min_time=0.1s", "--benchmark_format=json"]
    inputs = (f"--input={each}=0.5" for each in types)
    command = ["iree-benchmark-module", f"--module={module}", f"--task_topology_group_count={os.cpu_count()}"]
    (timed,) = json.loads(subprocess.check_output([*command, *flags, *inputs], stderr=subprocess.DEVNULL))["benchmarks"]
    return timed["real_time"] * {"ns": 1e-9, "us": 1e-6, "ms": 1e-3}[timed["time_unit"]]


def our_seconds(call):
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < 0.1:
        call()
        count += 1
    return (time.perf_counter() - start) / count


def iree():
    """Both get the same linalg text, in which the weights are arguments. Our times include the call from Python."""
    flags = "--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu --iree-opt-level=O3"
    families = defaultdict(list)
    for program in programs(HELD_OUT, 5, seed=2027):
        text = re.sub(r" \{ttcore\.argument_type[^}]*\}", "", tw.compile(program.text).ir("linalg"))
        types = re.findall(r"tensor<(\w+)>", re.search(r"@main\((.*?)\)", text)[1])
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "iree-compile",
                "-",
                "-o",
                module := f"{folder}/program.vmfb",
                "--iree-llvmcpu-target-cpu=host",
                *flags.split(),
            ]
            if subprocess.run(command, input=text.encode(), check=False, capture_output=True).returncode:
                print(f"IREE does not compile {program.name}", file=sys.stderr)
                continue
            calls = list(map(called, tuned(text)[:2]))
            turns = [[iree_seconds(module, types), *map(our_seconds, calls)] for _ in range(3)]
        families[program.name.split()[0]].append([statistics.median(x[0] / x[n] for x in turns) for n in (1, 2)])
    header("Family", "Programs", "The defaults, against IREE", "Learned, against IREE")
    for family, found in (families | {"All": [x for each in families.values() for x in each]}).items():
        row(family, str(len(found)), *(f"{mean(each):.2f}×" for each in zip(*found, strict=True)))


if __name__ == "__main__":
    {"search": search, "shapes": shapes, "six": six, "iree": iree}[sys.argv[1]](*sys.argv[2:])
