"""Whether a result of the everyday sweep agrees with eager's. Each measure gives an error, of which 1 is the limit."""

import copy
import math

import torch
from torch.utils._pytree import tree_leaves

from tilewright.runtime.arrays import difference

#: As shares of a result's largest value. Integers and booleans must be equal.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def _scaled_difference(actual, expected):
    if expected.is_floating_point():
        return difference([actual], [expected]) / TOLERANCES[expected.dtype]
    return 0.0 if torch.equal(actual, expected) else math.inf


def _in_float64(case):
    run = copy.deepcopy(case.run).double() if isinstance(case.run, torch.nn.Module) else case.run
    return tree_leaves(run(*(x.double() if x.is_floating_point() else x for x in case.args)))


def value_error(case, actual, expected):
    """Eager rounds too, so a result also passes if it is at most twice as far from float64's as eager's is."""
    errors = list(map(_scaled_difference, actual, expected))
    if 1 < max(errors) < math.inf:
        for index, exact in enumerate(_in_float64(case)):
            if 0 < (eager_error := difference([expected[index]], [exact])) < math.inf:
                errors[index] = min(errors[index], difference([actual[index]], [exact]) / (2 * eager_error))
    return max(errors)


def selection_error(case, actual, expected):
    """The last result indexes the first argument's rows. Any of equal values may be chosen, but none twice."""
    x = case.args[0]
    ours, theirs = (each[-1].reshape(*x.shape[:-1], -1) for each in (actual, expected))
    if ours.min() < 0 or ours.max() >= x.shape[-1] or (ours.sort().values.diff() == 0).any():
        return math.inf
    pairs = zip([*actual[:-1], x.gather(-1, ours)], [*expected[:-1], x.gather(-1, theirs)], strict=True)
    return 0.0 if all(torch.equal(*pair) for pair in pairs) else math.inf


def distribution_error(case, actual, expected):
    """Random ops draw other numbers than eager's, so the first two moments must agree to six standard errors."""
    errors = []
    for power in (1, 2):
        ours, theirs = (each[0].double() ** power for each in (actual, expected))
        error = (ours.mean() - theirs.mean()).abs() / (6 * (2 * theirs.var() / theirs.numel()).sqrt())
        errors.append(error.nan_to_num(math.inf).item())
    return max(errors)


def find_fault(case, actual, expected):
    """What is wrong with a list of results, or None."""
    ours, theirs = ([(*x.shape, x.dtype) for x in each] for each in (actual, expected))
    if ours != theirs:
        return f"it gives {ours}, and eager gives {theirs}"
    error = case.function.error(case, actual, expected)
    if error == math.inf:
        return "its values differ from eager's"
    return None if error <= 1 else f"its error is {error:.3g} times the tolerance"
