"""A Hugging Face causal language model as one step over a cache of fixed size."""
