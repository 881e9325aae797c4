"""Solves Poisson's equation on a cube by conjugate gradients, and checks the solution against SciPy's.

One iteration is one compiled call. The matrix is a SciPy array that the function closes over, so it is a weight.
"""

import sys

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

import tilewright as tw

SIDE, TOLERANCE, MOST_ITERATIONS = 32, 1e-10, 1000


def laplacian(side):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(sp.kronsum(line, line), line, format="csr")


def solve(a, b):
    """Gives the solution, and the iterations that it took."""

    def iterate(x, residual, direction, squared):
        product = a @ direction
        step = squared / (direction @ product)
        residual = residual - step * product
        reached = residual @ residual
        return x + step * direction, residual, residual + reached / squared * direction, reached

    state = np.zeros_like(b), b, b, np.array(b @ b)
    program, goal = tw.compile(iterate, state, freeze=True), TOLERANCE**2 * (b @ b)
    for count in range(MOST_ITERATIONS):
        if state[-1] <= goal:
            return state[0], count
        state = program(*state)
    raise ArithmeticError("it has not converged")


def main():
    a = laplacian(SIDE)
    b = np.random.default_rng(0).standard_normal(a.shape[0])
    x, count = solve(a, b)
    expected, _ = scipy.sparse.linalg.cg(a, b, rtol=TOLERANCE)
    error = np.abs(x - expected).max() / np.abs(expected).max()
    print(f"matrix:     {a.shape[0]:,} rows, {a.nnz:,} entries")
    print(f"residual:   {np.linalg.norm(b - a @ x) / np.linalg.norm(b):.1e} after {count} iterations")
    print(f"difference: {error:.1e} from SciPy's solution")
    return 0 if error <= 1e-8 else "the solutions differ"


if __name__ == "__main__":
    sys.exit(main())
