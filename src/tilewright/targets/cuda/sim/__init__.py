"""Runs Tile IR with no GPU, and reports what a GPU would let pass."""
