"""Sparse storage level by level, written from MLIR's description of it and with none of the compiler's code."""

import itertools
from functools import partial

import numpy as np

from tilewright.runtime.encoding import Encoding

MATRICES = {
    "csr": "i : dense, j : compressed",
    "csc": "j : dense, i : compressed",
    "dcsr": "i : compressed, j : compressed",
    "dcsc": "j : compressed, i : compressed",
    "coo": "i : compressed(nonunique), j : singleton",
    "coo by columns": "j : compressed(nonunique), i : singleton",
    "rows": "i : compressed, j : dense",
    "dense": "i : dense, j : dense",
    "bsr": "i floordiv 2 : dense, j floordiv 2 : compressed, i mod 2 : dense, j mod 2 : dense",
    "bsc": "j floordiv 3 : dense, i floordiv 2 : compressed, i mod 2 : dense, j mod 3 : dense",
    "sparse blocks": "i floordiv 2 : compressed, j floordiv 3 : compressed, j mod 3 : dense, i mod 2 : compressed",
}
VECTORS = {"compressed": "i : compressed", "blocks": "i floordiv 2 : compressed, i mod 2 : dense"}
TENSORS = {
    "csf": "i : compressed, j : compressed, k : compressed",
    "csf turned": "k : dense, i : compressed, j : compressed",
    "coo": "i : compressed(nonunique), j : singleton(nonunique), k : singleton",
    "csr of rows": "i : dense, j : compressed, k : dense",
    "stack": "i : dense, j : dense, k : compressed",
    "sandwich": "j : compressed, k : dense, i : compressed",
}


def encodings(shape):
    """Those whose blocks divide the shape."""
    table = {1: VECTORS, 2: MATRICES, 3: TENSORS}[len(shape)]
    found = (Encoding.parse(f"map = ({', '.join('ijk'[: len(shape)])}) -> ({text})") for text in table.values())
    return [x for x in found if all(not level.block or shape[level.dim] % level.block == 0 for level in x.levels)]


def _coordinate(level, point):
    return point[level.dim] % level.block if level.is_within else point[level.dim] // (level.block or 1)


def _prefix(length, entry):
    return entry[0][:length]


def pack(dense, encoding, random=None, index=np.int32):
    """The parts that hold its non-zeros. With a generator they are shuffled, and some are split in two."""
    entries = [
        (tuple(_coordinate(x, point) for x in encoding.levels), dense[point])
        for point in zip(*dense.nonzero(), strict=True)
    ]
    runs, parts, last = [entries], [], encoding.last
    for number, level in enumerate(encoding.levels):
        if level.kind == "dense":
            runs = [[x for x in run if x[0][number] == at] for run in runs for at in range(level.size(dense.shape))]
        elif level.kind == "singleton":
            parts.append(np.array([run[0][0][number] for run in runs], index))
        else:
            end = number + 1 if encoding.canonical.levels[number].is_unique else last + 1
            key = partial(_prefix, end)
            children = [[[*same] for _, same in itertools.groupby(sorted(run), key)] for run in runs]
            for own in children if random else ():
                if own and end == last + 1 and dense.dtype != bool:
                    own += [[(key, value * 0 + 1) for key, value in own[0]]]
                    own[0] = [(key, value - 1) for key, value in own[0]]
                random.shuffle(own)
            runs = [child for own in children for child in own]
            parts += [
                np.cumsum([0, *map(len, children)]).astype(index),
                np.array([x[0][0][number] for x in runs], index),
            ]
    return [*parts, np.array([run[0][1] if run else 0 for run in runs], dense.dtype)]


def unpack(parts, encoding, shape):
    """The dense tensor. It asserts that the entries are in order, if the encoding says so."""
    given, points = iter(parts), [()]
    for level in encoding.levels:
        if level.kind == "dense":
            points = [(*point, at) for point in points for at in range(level.size(shape))]
        elif level.kind == "singleton":
            points = [(*point, int(at)) for point, at in zip(points, next(given), strict=False)]
        else:
            positions, coordinates = next(given), next(given)
            assert positions[0] == 0
            points = [
                (*x, int(at)) for n, x in enumerate(points) for at in coordinates[positions[n] : positions[n + 1]]
            ]
    assert encoding != encoding.canonical or points == sorted(set(points))
    values = next(given)
    dense = np.zeros(shape, values.dtype)
    assert len(values) >= len(points)
    for point, value in zip(points, values, strict=False):
        place = [0] * len(shape)
        for level, at in zip(encoding.levels, point, strict=True):
            place[level.dim] += at * (level.block if level.block and not level.is_within else 1)
        dense[tuple(place)] += value
    return dense
