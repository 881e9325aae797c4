"""Races sparse formulas against SciPy, Eigen, torch and MKL, and prints Markdown tables.

``race`` takes each case on the .mtx files of a folder and on large generated matrices. ``threads`` compares two
threads with one on the power-law graph. ``pruned`` compares BERT's pruned weights with and without ``sparsify``.
A ratio above 1 means that Tilewright is faster.
"""

import argparse
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import threadpoolctl
import torch
from printing import header, row
from six import MODELS
from sparse_matrices import GENERATED, generated, sources
from sparse_peers import PEERS, Foreign, MissingError, aligned, to_torch

import tilewright as tw
from tilewright.api.hub import load_pretrained

WIDTH, TOLERANCE = 64, 1e-3
BURST_SECONDS, REST_SECONDS = 0.005, 0.01
WAYS = ("Frozen", "Live", "Argument")


class Case(NamedTuple):
    title: str
    #: As `tw.compile` gets it. Its first operand is the sparse matrix.
    formula: Callable
    #: The shapes of the dense operands, given the matrix's. With None, the other operand is sparse.
    shapes: Callable | None
    #: For SciPy, where the formula will not do.
    oracle: Callable | None = None


def product(a, x):
    return a @ x


def cg_iteration(a, x, r, p, rr):
    q = a @ p
    alpha = rr / (p @ q)
    r = r - alpha * q
    reached = r @ r
    return x + alpha * p, r, r + reached / rr * p, reached


def _sampled_by_columns(s, u, v):
    rows = s.tocoo().row
    sums = sum(left[rows] * right[s.indices] for left, right in zip(u.T.copy(), v.T.copy(), strict=True))
    return sp.csr_array((s.data * sums, s.indices, s.indptr), s.shape)


CASES = {
    "spmv": Case("Matrix by vector", product, lambda m, n: [(n,)]),
    "spmm": Case("Matrix by dense", product, lambda m, n: [(n, WIDTH)]),
    "spgemm": Case("Sparse by sparse", product, None),
    "sampled": Case(
        "Sampled product", lambda s, u, v: s * (u @ v.T), lambda m, n: [(m, WIDTH), (n, WIDTH)], _sampled_by_columns
    ),
    "layer": Case(
        "Graph layer",
        lambda a, x, w, b: torch.relu(a @ (x @ w) + b),
        lambda m, n: [(n, WIDTH), (WIDTH, WIDTH), (WIDTH,)],
        lambda a, x, w, b: np.maximum(a @ (x @ w) + b, 0),
    ),
    "cg": Case("Iteration of conjugate gradients", cg_iteration, lambda m, n: [(n,), (n,), (n,), ()]),
}
FUSED = ("sampled", "layer", "cg")


def operands_for(name, a, seed):
    random, (m, n) = np.random.default_rng(seed), a.shape
    if name == "spgemm":
        return a, a.copy() if m == n else a.T.tocsr()
    dense = [random.random(shape, np.float32) for shape in CASES[name].shapes(m, n)]
    if name == "cg":  # its vectors are positive, so that no sum cancels
        return a, *map(aligned, (*dense[:3], dense[1] @ dense[1]))
    return a, *(aligned(x - 0.5) for x in dense)


def compiled(name, operands, way, threads):
    """Only the first matrix is ever a weight, or a product of two would be computed once."""
    formula, (a, *rest) = CASES[name].formula, operands if name == "spgemm" else map(to_torch, operands)
    if way == "Argument":
        return partial(tw.compile(formula, (a, *rest), threads=threads, tune=False), a, *rest)
    program = tw.compile(lambda *xs: formula(a, *xs), tuple(rest), threads=threads, tune=False, freeze=way == "Frozen")
    return partial(program, *rest)


def _for_scipy(x):
    if isinstance(x, torch.Tensor) and x.layout == torch.sparse_csr:
        return sp.csr_array((x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape)
    return x.tocsr() if isinstance(x, Foreign) or sp.issparse(x) else np.asarray(x)


def require_close(who, actual, expected):
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        ours, theirs = _for_scipy(ours), _for_scipy(theirs)
        if not (error := _largest(ours - theirs) / _largest(theirs)) <= TOLERANCE:
            sys.exit(f"{who} is wrong by {error:.1e} of the largest value")


def _largest(x):
    return np.abs(x.data if sp.issparse(x) else x).max(initial=0)


def check(name, operands, calls):
    """Against SciPy in f64."""
    expected = (CASES[name].oracle or CASES[name].formula)(*(x.astype(np.float64) for x in operands))
    for who, call in calls.items():
        require_close(f"{who}, in {name},", call(), expected)


def _burst(call):
    """The median seconds of a call. The rest lets the last contender's threads stop spinning."""
    time.sleep(REST_SECONDS)
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < BURST_SECONDS or (len(marks) < 4 and marks[-1] - marks[0] < 10 * BURST_SECONDS):
        call()
        marks.append(time.perf_counter())
    return np.median(np.diff(marks))


def median_seconds(calls, rounds):
    """They take turns, so that noise hits each alike."""
    times = [[_burst(call) for call in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, np.median(times, axis=0), strict=True))


def _microseconds(seconds):
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}" if seconds else ""


def _installed(names, threads):
    peers = {}
    for name in names:
        try:
            peers[name] = PEERS[name](threads)
        except MissingError as error:
            print(f"{name} is skipped: {error}.")
    return peers


def race_case(name, matrices, peers, given):
    """Gives, for each matrix, the best peer's time over each of ours."""
    print(f"\n{CASES[name].title}, in µs, with {given.threads} thread{'s' * (given.threads > 1)}:\n")
    header("Matrix", "Entries", *peers, *given.ways, *(f"{way}, ratio" for way in given.ways))
    ratios, able = {}, {who: getattr(peer, name) for who, peer in peers.items() if hasattr(peer, name)}
    for label, source in matrices.items() if able else ():
        a = source(name == "spgemm")
        if name == "cg" and a.shape[0] != a.shape[1]:
            continue
        operands = operands_for(name, a, given.seed)
        calls = {who: prepare(*operands) for who, prepare in able.items()}
        calls |= {way: compiled(name, operands, way, given.threads) for way in given.ways}
        check(name, operands, calls)
        times = median_seconds(calls, given.rounds)
        ratios[label] = [min(map(times.get, able)) / times[way] for way in given.ways]
        cells = (_microseconds(times.get(who)) for who in (*peers, *given.ways))
        row(label, f"{a.nnz:,}", *cells, *(f"{ratio:.2f}×" for ratio in ratios[label]))
    return ratios


def race(given):
    matrices = sources(given.folder, given.seed)
    if unknown := set(given.matrices or ()) - set(matrices):
        sys.exit(f"there is no matrix {min(unknown)}; there are {', '.join(matrices)}")
    matrices = {label: matrices[label] for label in given.matrices or matrices}
    peers = _installed(given.peers, given.threads)
    found = {name: [*race_case(name, matrices, peers, given).items()] for name in given.cases}
    groups = {CASES[name].title: ratios for name, ratios in found.items()}
    if set(FUSED) <= set(found):
        groups["The three fused formulas"] = [each for name in FUSED for each in found[name]]
    print("\nGeometric means, against the best peer on each matrix:\n")
    header("Case", "Matrices", *given.ways)
    for title, ratios in groups.items():
        for part, kinds in {"corpus": [False], "generated": [True], "all": [False, True]}.items():
            if chosen := [each for label, each in ratios if (label in GENERATED) in kinds]:
                row(title, part, *(f"{statistics.geometric_mean(way):.2f}×" for way in zip(*chosen, strict=True)))


def threads(given):
    header("Case", "The matrix", "1 thread, µs", "2 threads, µs", "Ratio")
    for name in given.cases:
        operands = operands_for(name, generated("power-law", given.seed, name == "spgemm"), given.seed)
        for way in given.ways:
            calls = {f"{way} on {count}": compiled(name, operands, way, count) for count in (1, 2)}
            check(name, operands, calls)
            one, two = median_seconds(calls, given.rounds).values()
            row(CASES[name].title, way, _microseconds(one), _microseconds(two), f"{one / two:.2f}×")


def prune(model, density):
    """Each linear layer keeps that share of its weights, the largest."""
    for weight in (layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)):
        if dropped := round(weight.numel() * (1 - density)):
            weight.mul_(weight.abs() > weight.abs().flatten().kthvalue(dropped).values)


def pruned(given):
    model, inputs = load_pretrained(MODELS["BERT-base"])
    header("Density", "Dense, ms", "`sparsify=True`, ms", "Ratio")
    for density in sorted(given.densities, reverse=True):
        prune(model, density)
        build = partial(tw.compile, model, (), inputs, threads=given.threads, tune=False)
        calls = {"dense": partial(build(), **inputs), "sparsify": partial(build(sparsify=True), **inputs)}
        expected = model(**inputs)[0]
        for who, call in calls.items():
            require_close(who, call()[0], expected)
        dense, sparse = median_seconds(calls, given.rounds).values()
        row(f"{density:.0%}", f"{dense * 1e3:.1f}", f"{sparse * 1e3:.1f}", f"{dense / sparse:.2f}×")


MODES = {"race": race, "threads": threads, "pruned": pruned}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("folder", nargs="?", type=Path, help="of .mtx files")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--matrices", nargs="+", help=f"the stems of files, or {', '.join(GENERATED)}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[*PEERS])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="how our program gets the matrix")
    parser.add_argument("--densities", nargs="+", type=float, default=[1, 0.5, 0.3, 0.2, 0.1, 0.05])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.folder and not any(given.folder.glob("*.mtx")):
        parser.error(f"there is no .mtx file in {given.folder}")
    warnings.filterwarnings("ignore", "Sparse")
    threadpoolctl.threadpool_limits(1, "blas")  # NumPy's idle threads would spin through the next contender's turn
    torch.set_num_threads(given.threads)
    MODES[given.mode](given)


if __name__ == "__main__":
    main()
