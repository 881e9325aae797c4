"""The matrices of the sparse benchmark: a folder's, and large generated ones. All are f32 CSR with int32 indices."""

from functools import partial

import numpy as np
import scipy.io
import scipy.sparse as sp


def laplacian(random, entries):
    """The pattern of the seven-point stencil on a cube."""
    side = round((entries / 7) ** (1 / 3))
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(sp.kronsum(line, line), line)


def _graph(ends, nodes):
    return sp.coo_array((np.ones(ends.shape[1]), tuple(ends)), (nodes, nodes))


def power_law(random, entries):
    """Chung and Lu's graph, with an exponent of 2.5. Its hubs come first, so equal runs of rows are unequal work."""
    nodes = entries // 16
    return _graph((nodes * random.random((2, entries)) ** 3).astype(np.int32), nodes)


def uniform(random, entries):
    nodes = entries // 16
    return _graph(random.integers(nodes, size=(2, entries)), nodes)


#: Each with its entries, and with fewer for a product of two, which then has 10 to 20 million.
GENERATED = {
    "laplacian": (laplacian, 4_000_000, 3_000_000),
    "power-law": (power_law, 4_000_000, 120_000),
    "uniform": (uniform, 4_000_000, 1_000_000),
}


def with_seeded_values(pattern, random):
    """A file's own values may be subnormal in f32, and those would time the processor's slow path."""
    a = sp.csr_array(pattern)
    a.sum_duplicates()
    values = random.random(a.nnz, np.float32) + 0.5
    return sp.csr_array((values, a.indices.astype(np.int32), a.indptr.astype(np.int32)), a.shape)


def generated(name, seed, is_squared=False):
    (make, *entries), random = GENERATED[name], np.random.default_rng(seed)
    return with_seeded_values(make(random, entries[is_squared]), random)


def _read(path, seed, is_squared=False):
    return with_seeded_values(scipy.io.mmread(path, spmatrix=False), np.random.default_rng(seed))


def sources(folder, seed):
    """By name, a function that gives each matrix. It is told whether the matrix is to be squared."""
    files = {path.stem: partial(_read, path, seed) for path in sorted(folder.glob("*.mtx"))} if folder else {}
    return files | {name: partial(generated, name, seed) for name in GENERATED}
