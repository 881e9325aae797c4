"""NVIDIA GPUs, through CUDA Tile IR."""
