"""Finds which values of a dense formula are sparse, and moves the work on them into kernels."""
