"""Compile-time expressions: the sizes of dynamic shapes, the formulas of schedules, and tile kernels' arguments.

A `ValueError` from here carries a reason that follows an op's name.
"""
