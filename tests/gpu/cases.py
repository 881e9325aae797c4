"""A small model for each kind of kernel."""

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

attend = F.scaled_dot_product_attention


def halves(*shape):
    return randn(shape, dtype=torch.bfloat16)


def scatters(x, index, source):
    reduced = (x.index_reduce(0, index, source, how) for how in ("amin", "prod"))
    return x.index_add(0, index, source), x.index_copy(0, index[:1], source[:1]), *reduced


def functions(x):
    single = x.expm1(), x.abs().log1p(), x.atan(), x.sin(), x.erfc(), x.trunc(), x.asinh(), x % 3, x.abs() ** x
    return *single, x.double().erf()


def masked(q, k, v):
    return attend(q, k, v, attn_mask=(q[..., :1] > -1) & (k[..., :1] > 0).mT)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(40, 72), nn.Linear(40, 72)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


#: For each: the most launches, and then a function that gives the model and its arguments.
CASES = {
    "map": (1, lambda: (lambda x, y: (x + y).relu(), randn(5, 70), randn(70))),
    "epilogue": (1, lambda: (lambda x, y: F.gelu(x @ y), randn(100, 72), randn(72, 40))),
    "halves": (1, lambda: (nn.Linear(200, 300).half(), randn(130, 200).half())),
    "gated": (1, lambda: (Gated(), randn(70, 40))),
    "split sum": (2, lambda: (torch.matmul, randn(4, 9000) / 100, randn(9000, 20))),
    "residual norm": (1, lambda: (lambda x, y: F.layer_norm(x + y, (768,)), *randn(2, 9, 768))),
    "long softmax": (3, lambda: (lambda x: x.softmax(-1), randn(7, 9000))),
    "attention": (1, lambda: (attend, *halves(3, 2, 3, 70, 64))),
    "causal": (1, lambda: (lambda *x: attend(*x, is_causal=True), *halves(3, 1, 2, 600, 64))),
    "masked": (2, lambda: (masked, *halves(3, 1, 2, 50, 80))),
    "grouped": (1, lambda: (lambda *x: attend(*x, enable_gqa=True), halves(1, 6, 33, 32), *halves(2, 1, 2, 40, 32))),
    "convolution": (3, lambda: (nn.Conv2d(32, 40, 3, padding=1), randn(2, 32, 9, 9))),
    "stem": (4, lambda: (nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.MaxPool2d(3, 2, 1)), randn(1, 3, 32, 32))),
    "embedding": (1, lambda: (nn.Embedding(10, 24), randint(10, (3, 5)))),
    "sort": (9, lambda: (lambda x: tuple(x.sort(stable=True)), randn(3, 300).round())),
    "scans": (12, lambda: (lambda x: (x.cumsum(1), x.cumprod(0)), randn(3, 1500))),
    "scatters": (12, lambda: (scatters, randn(7, 9), randint(7, (20,)), randn(20, 9))),
    "truth": (5, lambda: (lambda x: ((x > 0).any(1), (x > 0).all(), x.argmax(1), x.long().min()), randn(7, 90))),
    "functions": (12, lambda: (functions, randn(7, 90))),
    "loop": (20, lambda: (nn.LSTM(5, 7, bidirectional=True), randn(4, 3, 5))),
}
