"""The Python state around a model's tensors: what a trace reads of it, what it writes, and whether it has changed."""
