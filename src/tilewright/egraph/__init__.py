"""Equality saturation: terms, rules, the search and extraction. It knows no tensors and no floats."""
