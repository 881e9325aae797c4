"""Portable C++: the CPU's loops, printed for OpenMP or for RAJA."""
