"""Sparse tensors in a trace: each has a dense stand-in, and only the functions listed here may take one."""
