"""TTIR as Python that stands alone."""
