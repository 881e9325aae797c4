"""Compile-time expressions: the sizes of dynamic shapes, the formulas of schedules, and tile kernels' arguments.

The text of a `ValueError` from here is worded to follow an op's name, as in "ttir.pad divides by zero".
"""
