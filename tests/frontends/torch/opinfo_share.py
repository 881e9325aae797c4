"""Runs PyTorch's own op samples (OpInfo) against eager. As a command, prints the share that passes."""

import argparse
import random
import sys
import tomllib
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool}
_LISTS = tomllib.loads(Path(__file__).with_name("opinfo.toml").read_text())
CLAIMED = _LISTS["claimed"].split()
UNINITIALISED = set(_LISTS["uninitialised"].split())
RANDOM = set(_LISTS["random"].split())
KNOWN_FAILURES = {case: known["reason"] for known in _LISTS["known"] for case in known["cases"].split()}
# How many times further from the f64 result than eager a result may be, where it is not close to eager's own.
ERROR_RATIO = 4


@cache
def operators():
    from torch.testing._internal import common_methods_invocations as table

    table.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # a program cannot seed torch
    return {op.full_name: op for op in table.op_db}


def dtypes_of(name):
    return [label for label, dtype in DTYPES.items() if dtype in operators()[name].supported_dtypes("cpu")]


class Randomness(TorchDispatchMode):
    """Notes whether eager draws a random number."""

    drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = op(*args, **kwargs or {})
        self.drawn |= not torch.equal(before, torch.get_rng_state())
        return result


class Sample:
    """One call of an op, as a function of its tensors."""

    def __init__(self, op, sample):
        self.op, self.description = op, sample.summary()
        arguments = ((sample.input, *sample.args), sample.kwargs)
        self.leaves, self.tree = pytree.tree_flatten(arguments, is_leaf=lambda each: isinstance(each, torch.Size))
        self.tensors = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def __call__(self, *tensors):
        rest = iter(tensors)
        leaves = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return pytree.tree_leaves(self.op(*args, **kwargs))

    def copies(self):
        return [tensor.clone() for tensor in self.tensors]

    def is_random(self):
        with Randomness() as randomness, warnings.catch_warnings(action="ignore"):
            self(*self.copies())
        return randomness.drawn

    def in_f64(self):
        return self(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in self.copies()))


def samples_of(name, dtype, limit=None, seed=0, requires_grad=False) -> Iterator[tuple[Sample, list]]:
    """The samples that eager accepts, with its results: all of them, or a seeded choice of at most ``limit``."""
    op = operators()[name]
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", DTYPES[dtype], requires_grad))
    if limit is not None:
        samples = random.Random(f"{name} {dtype} {seed}").sample(samples, min(limit, len(samples)))
    for sample in (Sample(op, each) for each in samples):
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = sample(*sample.copies())
        except Exception:  # there is then nothing to compare with
            continue
        yield sample, expected


def telling_samples(name, dtype, requires_grad=False) -> Iterator[tuple[Sample, list]]:
    """Those whose results have elements to compare, in a seeded order. Only the listed ops may draw them at random."""
    for sample, expected in samples_of(name, dtype, sys.maxsize, requires_grad=requires_grad):
        has_elements = any(not torch.is_tensor(each) or each.numel() for each in expected)
        if has_elements and (name in RANDOM or not sample.is_random()):
            yield sample, expected


def is_as_accurate(actual, expected, exact):
    """Whether the result errs about as little as eager's does. Sums in another order differ by that much."""
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return False
    ours, eagers = ((each.double() - exact)[finite].abs().max() for each in (actual, expected))
    return bool(ours <= ERROR_RATIO * eagers)


def check(name, sample, expected, **options):
    """Raises unless the compiled sample gives eager's results, within `assert_close`'s default tolerances."""
    results = tilewright.compile(sample, tuple(sample.copies()), **options)(*sample.copies())
    for position, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if not torch.is_tensor(wanted):
            assert actual == wanted
            continue
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        try:
            torch.testing.assert_close(actual, wanted, equal_nan=True)
        except AssertionError:
            if name in UNINITIALISED or sample.is_random():
                continue  # only the shape and the type are defined
            if not (wanted.is_floating_point() and is_as_accurate(actual, wanted, sample.in_f64()[position])):
                raise


def outcomes(name, samples, **options) -> Iterator[str | None]:
    """For each sample, why it fails, or None."""
    for sample, expected in samples:
        try:
            with warnings.catch_warnings(action="ignore"):
                check(name, sample, expected, **options)
        except Exception as error:
            yield f"{type(error).__name__}: {' '.join(str(error).split())[:300]} on {sample.description[:300]}"
        else:
            yield None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the ops to run (default: all of op_db)")
    parser.add_argument("--limit", type=int, help="the most samples for each op and type (default: all)")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    options = parser.parse_args()
    passed, tried = Counter(), Counter()
    for name in options.names or operators():
        for dtype in (dtype for dtype in dtypes_of(name) if dtype in options.dtypes):
            results = list(outcomes(name, samples_of(name, dtype, options.limit)))
            failures = [failure for failure in results if failure]
            if failures:
                print(f"{name}:{dtype} fails {len(failures)} of {len(results)}: {failures[0]}", flush=True)
            for scope in ["op_db", *["claimed"] * (name in CLAIMED)]:
                for key in (scope, dtype), (scope, "all types"):
                    passed[key] += len(results) - len(failures)
                    tried[key] += len(results)
    print(f"\n{len(CLAIMED)} of the {len(operators())} ops in op_db are claimed")
    for key in sorted(+tried):
        print(f"{key[0]:8} {key[1]:10} {passed[key]:6} of {tried[key]:6}  {passed[key] / tried[key]:.1%}")


if __name__ == "__main__":
    main()
