"""The back end for Tenstorrent's cards: TTIR to TTNN, its simulation, and Python for ``ttnn``."""
