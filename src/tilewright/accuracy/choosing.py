"""Extracts accurate formulas from an e-graph.

Every node is evaluated in floats at a few points, with a running bound on its error, and each class takes the node
with the least bound. That needs no true values, so it can judge thousands of nodes at once. The bounds only propose:
each formula that comes out is then measured.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from tilewright.accuracy.formula import Floats, Points
from tilewright.accuracy.operators import OPERATORS, count_of, float_of, in_floats, limits_of, rounded
from tilewright.dtypes import F64, DType
from tilewright.egraph.graph import EGraph, Node
from tilewright.egraph.terms import NAME, NUMBER, Term, make

#: The bits of error that are worth one more addition.
_BITS_A_COST = 0.04
#: In the place of the logarithm of an error: for a value that overflows, and for one that is of no use.
_OVERFLOWED, _USELESS = 1100.0, 1200.0
#: A formula may be so much deeper than the shallowest.
_MORE_DEPTH = 10
_EXACT = {"neg", "fabs", "copysign", "fmax", "fmin", "if"}
#: These are right for an argument that has overflowed.
_TAKE_OVERFLOW = {"add", "sub", "neg", "fabs", "exp", "expm1", "sinh", "cosh", "tanh", "atan", "erf", "erfc", "if"}
#: These need their first argument's leading digits, however small it is.
_SINGULAR_AT_ZERO = {"sqrt", "cbrt", "log", "log2", "log10", "pow"}


def _passed_on(op: str, x: Sequence[Floats], e: Sequence[Floats], y: Floats, dtype: DType) -> Any:
    """The error that the arguments' errors cause, or NaN for any. All are in units of the relative rounding error."""
    unit, _, greatest = limits_of(dtype)
    if op in ("mul", "fma"):
        error = e[0] * abs(x[1]) + e[1] * abs(x[0]) + e[0] * unit * e[1] + sum(e[2:])
        return np.where(np.isinf(x[0] + x[1]), np.where(np.minimum(abs(x[0]), abs(x[1])) < 1, np.nan, 0), error)
    if op == "div":
        error = np.where(2 * e[1] * unit < abs(x[1]), e[0] / abs(x[1]) + abs(y) * (e[1] / abs(x[1])), np.nan)
        return np.where(np.isinf(x[0]), np.nan, np.where(np.isinf(x[1]), abs(x[0]) / greatest / unit, error))
    if slope := OPERATORS[op].slope:
        values = {"x": x[0].ravel(), "y": y.ravel()}
        error = np.where(e[0] == 0, 0, abs(in_floats(slope, values, F64)).reshape(y.shape) * e[0])
        error = np.where(np.isinf(x[0]), 0, error + (e[0] * unit > 0.1) * (error > 0) * abs(y) / unit)
    elif op == "pow":
        error = abs(y) * (abs(x[1]) * (e[0] / abs(x[0])) + abs(np.log(abs(x[0]))) * e[1])
        error = np.where((e[0] + e[1] == 0) | ((y == 0) & (4 * e[0] * unit < abs(1 - abs(x[0])))), 0, error)
    elif op == "atan2":
        length = np.hypot(*x)
        error = (e[0] * (abs(x[1]) / length) + e[1] * (abs(x[0]) / length)) / length
    else:
        error = np.where(x[0], e[1], e[2]) if op == "if" else e[0] if op == "copysign" else sum(e, np.zeros_like(y))
    is_lost = (2 * e[0] * unit > abs(x[0])) if op in _SINGULAR_AT_ZERO else False
    return np.where(is_lost | (op not in _TAKE_OVERFLOW and np.isinf(x).any(0)), np.nan, error)


class _Chooser:
    def __init__(self, graph: EGraph, points: Points, dtype: DType, lacking: Collection[str]) -> None:
        found = ((n, x) for n, nodes in enumerate(graph.classes) for x in nodes if x.op not in lacking)
        pairs = sorted(found, key=lambda pair: pair[1].op)
        self._nodes, self._owners = [node for _, node in pairs], np.array([owner for owner, _ in pairs])
        self._points, self._dtype, self._shape = points, dtype, (len(graph.classes), count_of(points))
        numbered = groupby(enumerate(self._nodes), key=lambda pair: pair[1].op)
        groups = ((op, *zip(*group, strict=True)) for op, group in numbered)
        #: For each operator: its nodes' numbers, and their arguments.
        self._groups = [(op, np.array(rows), np.array([x.args for x in nodes], int)) for op, rows, nodes in groups]

    def _leaf(self, node: Node) -> tuple[Any, Any]:
        if node.op == NAME:
            return self._points[node.value], 0
        value = float(rounded(float_of(node.value) if node.op == NUMBER else OPERATORS[node.op].compute(), self._dtype))
        return value, 0 if value == node.value else max(abs(value) / 2, limits_of(self._dtype)[1])

    def _update(self, of_nodes: Floats, of_classes: Floats, improved: Any) -> Any:
        """Each array has values, errors and costs. Evaluates the nodes that use those classes, and gives them."""
        is_new, changed = np.isin(np.arange(self._shape[0]), improved), [np.empty(0, int)]
        for op, rows, args in (group for group in self._groups if group[2].size):
            if not (due := is_new[args].any(1) & (of_classes[2, args, 0] < np.inf).all(1)).any():
                continue
            x, e, costs = (list(each) for each in of_classes[:, args[due].T])
            y = rounded(OPERATORS[op].compute(*x), self._dtype)
            own = 0 if op in _EXACT else abs(y) / 2 + limits_of(self._dtype)[1] * (op not in ("add", "sub"))
            error = _passed_on(op, x, e, y, self._dtype)
            y = np.where(np.isnan(error), np.nan, y)
            error = np.where(np.isfinite(y), error + own, 0)
            of_nodes[:, rows[due]] = y, error, sum(costs) + OPERATORS[op].cost
            changed.append(rows[due])
        return np.concatenate(changed)

    def _least(self, scores: Floats, among: Any) -> tuple[Any, Any]:
        """The classes of those nodes; and for each class and column of scores, the first of them with the least."""
        rows = among[np.argsort(self._owners[among], kind="stable")]
        owners, starts, counts = np.unique(self._owners[rows], return_index=True, return_counts=True)
        is_least = (ordered := scores[rows]) == np.repeat(np.minimum.reduceat(ordered, starts), counts, 0)
        return owners, np.minimum.reduceat(np.where(is_least, rows[:, None], len(scores)), starts)

    def _logarithms(self, values: Floats, errors: Floats) -> Floats:
        logs = np.log2(errors + abs(values) / 4 + limits_of(self._dtype)[1] / 4)
        return np.where(np.isfinite(logs), logs, np.where(np.isinf(values), _OVERFLOWED, _USELESS))

    def choose(self, root: int, best: Floats | None) -> tuple[list[Term], Floats]:
        """Gives a formula for each point, and the logarithms of the classes' errors. Given those, one for all."""
        of_nodes, of_classes = (np.full((3, n, self._shape[1]), np.nan) for n in (len(self._nodes), self._shape[0]))
        of_nodes[2] = of_classes[2] = np.inf
        for row, node in ((row, node) for row, node in enumerate(self._nodes) if not node.args):
            of_nodes[0, row], of_nodes[1, row], of_nodes[2, row] = *self._leaf(node), 0
        #: The choices among the formulas of each depth, which cannot go round in a circle.
        layers, spare = [np.zeros(self._shape, int)], _MORE_DEPTH
        scores, columns = np.full((len(self._nodes), 1 if best is not None else self._shape[1]), np.inf), self._shape[1]
        least, changed = np.full((self._shape[0], scores.shape[1]), np.inf), np.flatnonzero(of_nodes[2, :, 0] == 0)
        while spare and changed.size:
            logs = self._logarithms(*of_nodes[:2, changed])
            if best is not None:
                logs = np.minimum(logs - best[self._owners[changed]], self._dtype.bits).mean(1, keepdims=True)
            scores[changed] = logs + _BITS_A_COST * of_nodes[2, changed, : logs.shape[1]]
            owners, chosen = self._least(scores, changed)
            found = np.take_along_axis(scores, chosen, 0)
            is_better = found < least[owners] - _BITS_A_COST / 4
            least[owners] = np.where(is_better, found, least[owners])
            layers.append(layers[-1].copy())
            layers[-1][owners] = np.where(is_better, chosen, layers[-1][owners])
            of_classes[:, owners] = np.where(is_better, of_nodes[:, chosen, np.arange(columns)], of_classes[:, owners])
            changed = self._update(of_nodes, of_classes, owners[is_better.any(1)])
            spare -= bool((least[root] < np.inf).all())

        @cache
        def term(number: int, depth: int, point: int) -> Term:
            node = self._nodes[layers[depth][number, point]]
            return make(node.op, tuple(term(each, depth - 1, point) for each in node.args), node.value)

        reached = np.flatnonzero(of_classes[2, root] < np.inf)[: None if best is None else 1]
        return [term(root, len(layers) - 1, point) for point in reached], self._logarithms(*of_classes[:2])


def accurate_forms(graph: EGraph, root: int, points: Points, dtype: DType, lacking: Collection[str]) -> Iterator[Term]:
    """The form that suits each point, and then one for them all."""
    with np.errstate(all="ignore"):
        chooser = _Chooser(graph, points, dtype, lacking)
        forms, best = chooser.choose(root, None)
        forms += chooser.choose(root, best)[0]
    yield from dict.fromkeys(forms)
