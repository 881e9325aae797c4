"""Rewrites a floating-point formula so that it loses fewer bits, as Herbie does."""
