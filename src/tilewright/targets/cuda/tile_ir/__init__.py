"""The dialect ``cuda_tile``: its ops, its text and its bytecode, as NVIDIA defines them."""
