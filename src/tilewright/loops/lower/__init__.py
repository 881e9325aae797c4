"""TTIR ops as loop nests, one module for each family. Importing a module fills its rows of the table."""

from . import contractions, elementwise, indexing, movement, pooling, reductions, scans, scatters, sorts, sparse  # noqa: F401
