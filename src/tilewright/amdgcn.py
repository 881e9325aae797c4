"""Kernels for AMD's GPUs, written instruction by instruction."""

from tilewright.targets.amdgpu.authored import Kernel, kernel

__all__ = ["Kernel", "kernel"]
