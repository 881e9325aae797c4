"""The largest error of each vector function, in ulp: math_error.py [COUNT [CPU [FUNCTION ...]]].

Each is tried on COUNT seeded arguments of each of several kinds, and on the edges of its type. The exact values come
from NumPy in the next wider type, or from mpmath, on fewer arguments, for the error functions in f64.
"""

import math
import sys

import mpmath
import numpy as np
import torch

import tilewright as tw

WIDER = {np.float32: np.float64, np.float64: np.longdouble}
EDGES = [0, 0.5, 0.625, 1, 2, 3, 4, 6, 10, 10.05, 27.2, 87.4, 88.72, 88.73, 103.9, 104, 709.78, 709.79, 745.1, 745.2]
EDGES += [2.0**power for power in (18, 23, 24, 40, 52, 53)] + [math.inf, math.nan]
_SLOWER = 50  # mpmath gets this many times fewer arguments


def _error_function(name):
    def exact(x):
        result = getattr(torch, name)(torch.from_numpy(x.astype(np.float64))).numpy().astype(x.dtype)
        if x.dtype == np.longdouble:
            inside = (abs(x) < (1 if name == "erfinv" else 30)) & (x != 0)
            with mpmath.workdps(25):
                result[inside] = [np.longdouble(str(getattr(mpmath, name)(float(each)))) for each in x[inside]]
        return result

    return exact


_SAME_NAME = "exp expm1 tanh log log1p asinh sin cos tan asin acos atan atan2 pow fmod exp2 log2 log10 sinh cosh"
_SAME_NAME += " acosh atanh hypot"
FUNCTIONS = {
    **{name: (getattr(torch, name), getattr(np, name)) for name in _SAME_NAME.split()},
    **{name: (getattr(torch, name), _error_function(name)) for name in ("erf", "erfc", "erfinv")},
    "cbrt": (torch.ops.prims.cbrt, np.cbrt),
}


def edges(dtype):
    info = np.finfo(dtype)
    sizes = np.array([*EDGES, info.smallest_subnormal, info.smallest_normal, info.eps, info.max], dtype)
    sizes = np.concatenate([sizes, np.nextafter(sizes, dtype(0)), np.nextafter(sizes, dtype(np.inf))])
    return np.concatenate([sizes, -sizes])


def arguments(name, dtype, count):
    random = np.random.default_rng(0)
    count //= _SLOWER if name.startswith("erf") and dtype is np.float64 else 1

    def draw():
        any_bits = np.frombuffer(random.bytes(count * dtype().itemsize), dtype)
        any_size = random.choice([-1, 1], count) * 2 ** random.uniform(-60, 60, count)
        quarter_turns = np.round(2 ** random.uniform(0, 42, count)) * (np.pi / 2)
        spread = [random.uniform(-limit, limit, count) for limit in (1, 2, 6, 30, 750)]
        return np.concatenate(
            [np.where(np.isnan(any_bits), 1, any_bits), any_size, quarter_turns, *spread], dtype=dtype
        )

    x, edge = draw(), edges(dtype)
    if getattr(FUNCTIONS[name][1], "nin", 1) == 1:
        return [np.concatenate([x, edge])]
    # The last draw gives powers of every size that the type holds, which are the hardest.
    reach = np.log(np.finfo(dtype).max) * random.uniform(-1.2, 1.05, len(x))
    firsts = [x, x, abs(x), np.repeat(edge, len(edge))]
    seconds = [draw(), np.round(random.permutation(x)), reach / np.log(abs(x)), np.tile(edge, len(edge))]
    return [np.concatenate(each, dtype=dtype) for each in (firsts, seconds)]


def errors(actual, exact):
    """In ulp. It is infinite for a wrong NaN or a zero of the wrong sign."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    ulp = np.ldexp(exact.dtype.type(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    special = ~np.isfinite(rounded) | (exact == 0)
    same = np.isnan(actual) & np.isnan(exact) | (actual == rounded) & (np.signbit(actual) == np.signbit(exact))
    return np.where(special, np.where(same, 0, np.inf), np.nan_to_num(abs(actual - exact) / ulp, nan=np.inf))


@np.errstate(all="ignore")
def largest_error(name, dtype, count, cpu="native"):
    """The error, and the arguments that give it."""
    (function, exact), args = FUNCTIONS[name], arguments(name, dtype, count)
    tensors = tuple(map(torch.from_numpy, args))
    actual = tw.compile(lambda *each: function(*each), tensors, cpu=cpu)(*tensors).numpy()
    found = errors(actual, exact(*(each.astype(WIDER[dtype]) for each in args)))
    return float(found.max()), [float(each[found.argmax()]) for each in args]


def main(count="200000", cpu="native", *names):
    for name in names or FUNCTIONS:
        found = (largest_error(name, dtype, int(count), cpu) for dtype in WIDER)
        print(f"{name:6}", *(f"{error:5.2f} at {where!s:50}" for error, where in found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
