"""The functions of the everyday sweep that networks are made of. Weights are arguments, except in modules."""

import torch
import torch.nn.functional as F
from everyday_cases import SINGLE, WIDE, Function, Operands
from torch import nn

ROWS = Operands("m n", m=(12, 2000), n=(50, 1000))
PAIR = ROWS("m n, m n")
LABELLED = ROWS("m n, below n: m")
SCORES = Operands("m n, m n", m=(12, 800), n=(50, 1000))
FEATURES = Operands("b 32*g h w, 32*g, 32*g", b=(1, 2), g=(1, 8), h=(6, 64), w=(6, 64))
PRODUCT = Operands("m k, k n", m=(20, 500), k=(30, 600), n=(24, 700))
BATCHES = Operands("b m k, b k n", b=(3, 40), m=(10, 120), k=(12, 70), n=(10, 130))
WEIGHTS = Operands("m n, n", m=(30, 2600), n=(50, 2200))
TALL = Operands("m 24", m=(60, 200_000))
MAPS = Operands("b 8*c h w", b=(1, 4), c=(1, 8), h=(10, 56), w=(10, 56))
PHOTOS = Operands("b 3 h w", b=(1, 4), h=(14, 230), w=(14, 230))
VOLUMES = Operands("1 4*c d h w", c=(1, 4), d=(5, 14), h=(6, 36), w=(6, 36))
SEQUENCES = Operands("b 8*c t", b=(1, 8), c=(1, 10), t=(30, 1200))
HEADS = Operands("b 4*h t 64, b 4*h t 64, b 4*h t 64", b=(1, 2), h=(1, 3), t=(10, 300))
STEPS = Operands("b t 64", b=(1, 32), t=(3, 24))
attend = F.scaled_dot_product_attention

SOFTMAX = [
    Function("softmax_last", lambda x: x.softmax(-1), ROWS),
    Function("softmax_first", lambda x: x.softmax(0), ROWS),
    Function("softmax_short_rows", lambda x: x.softmax(-1), TALL("m 10")),
    Function("softmax_channels", lambda x: x.softmax(1), MAPS),
    Function("log_softmax", lambda x: x.log_softmax(-1), ROWS),
    Function("masked_softmax", lambda x, m: x.masked_fill(~m, -torch.inf).softmax(-1), ROWS("m n, mask: n")),
]
NORMS = [
    Function("layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b), ROWS("m n, n, n")),
    Function("add_layer_norm", lambda x, y, w, b: F.layer_norm(x + y, w.shape, w, b), ROWS("m n, m n, n, n")),
    Function("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), ROWS("m n, n")),
    Function("rms_norm_by_hand", lambda x, w: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt() * w, ROWS("m n, n")),
    Function("group_norm", lambda x, w, b: F.group_norm(x, 32, w, b), FEATURES),
    Function("group_norm_silu", lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), FEATURES),
    Function("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), FEATURES),
    Function("batch_norm", lambda x, m, v: F.batch_norm(x, m, v), FEATURES("2*b 32*g h w, 32*g, positive: 32*g")),
    Function("batch_norm_training", lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), FEATURES),
    Function("normalize", lambda x: F.normalize(x), ROWS),
]
LOSSES = [
    Function("cross_entropy", lambda x, y: F.cross_entropy(x, y), LABELLED),
    Function("cross_entropy_smoothed", lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), LABELLED),
    Function("mse_loss", lambda x, y: F.mse_loss(x, y), PAIR),
    Function("l1_loss", lambda x, y: F.l1_loss(x, y), PAIR),
    Function("huber_loss", lambda x, y: F.huber_loss(x, y), PAIR),
    Function("bce_with_logits", lambda x, p: F.binary_cross_entropy_with_logits(x, p), ROWS("m n, probability: m n")),
    Function("kl_div", lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"), SCORES),
]
PRODUCTS = [
    Function("mm", lambda x, y: x @ y, PRODUCT),
    Function("mm_transposed", lambda x, y: x @ y.T, PRODUCT("m k, n k"), WIDE),
    Function("mm_few_rows", lambda x, y: x @ y, WEIGHTS("4 m, m n")),
    Function("mm_tall", lambda x, y: x @ y, TALL("m 24, 24 10"), WIDE),
    Function("gram_tall", lambda x: x.T @ x, TALL, WIDE),
    Function("linear_gelu", lambda x, w, b: F.gelu(F.linear(x, w, b)), PRODUCT("m k, weight: n k, n")),
    Function("bmm", lambda x, y: torch.bmm(x, y), BATCHES),
    Function("bmm_tiny", lambda x, y: x @ y, TALL("m 3 3, m 3 3"), WIDE),
    Function("mv", lambda x, v: x @ v, WEIGHTS),
    Function("vm", lambda v, x: v @ x, WEIGHTS("m, m n")),
    Function("dot", lambda x, y: x @ y, Operands("n, n", n=(1000, 4_000_000)), WIDE),
    Function("outer", lambda x, y: torch.outer(x, y), WEIGHTS("m, n")),
    Function(
        "einsum_scores", lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k), HEADS("b t 4*h 64, b t 4*h 64"), WIDE
    ),
    Function("einsum_rows", lambda x, y: torch.einsum("ij,ij->i", x, y), PAIR, WIDE),
    Function("einsum_bilinear", lambda x, w, y: torch.einsum("bi,ij,bj->b", x, w, y), PRODUCT("m k, k n, m n"), WIDE),
    Function("mlp", nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)), Operands("m 64", m=(8, 5000))),
]
CONVOLUTIONS = [
    Function("conv1d", lambda x, w: F.conv1d(x, w, padding=2), SEQUENCES("b 8*c t, weight: 8*c 8*c 5"), WIDE),
    Function("conv1d_dilated", lambda x, w: F.conv1d(x, w, dilation=4), SEQUENCES("b 8*c t, weight: 8*c 8*c 3"), WIDE),
    Function("conv1d_filter", lambda x, w: F.conv1d(x, w), Operands("1 1 t, weight: 1 1 31", t=(200, 100_000)), WIDE),
    Function("conv2d_3x3", lambda x, w: F.conv2d(x, w, padding=1), MAPS("b 8*c h w, weight: 8*c 8*c 3 3")),
    Function("conv2d_1x1", lambda x, w: F.conv2d(x, w), MAPS("b 8*c h w, weight: 16*c 8*c 1 1")),
    Function("conv2d_strided", lambda x, w: F.conv2d(x, w, None, 2, 1), MAPS("b 8*c h w, weight: 16*c 8*c 3 3"), WIDE),
    Function("conv2d_stem", lambda x, w: F.conv2d(x, w, None, 2, 3), PHOTOS("b 3 h w, weight: 32 3 7 7"), WIDE),
    Function("conv2d_3_channels", lambda x, w: F.conv2d(x, w, padding=1), PHOTOS("b 3 h w, weight: 3 3 3 3"), WIDE),
    Function("conv2d_1_channel", lambda x, w: F.conv2d(x, w, padding=2), PHOTOS("b 1 h w, weight: 1 1 5 5"), WIDE),
    Function("conv2d_depthwise", lambda x, w: F.conv2d(x, w, padding=1, groups=len(w)), MAPS("b 8*c h w, 8*c 1 3 3")),
    Function("conv2d_grouped", lambda x, w: F.conv2d(x, w, groups=4), MAPS("b 8*c h w, weight: 8*c 2*c 3 3"), WIDE),
    Function(
        "conv_transpose2d", lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), MAPS("b 4*c h w, 4*c 4*c 4 4"), WIDE
    ),
    Function("conv3d", lambda x, w: F.conv3d(x, w, padding=1), VOLUMES("1 4*c d h w, weight: 4*c 4*c 3 3 3"), WIDE),
    Function(
        "conv_norm_relu", nn.Sequential(nn.Conv2d(32, 48, 3), nn.BatchNorm2d(48), nn.ReLU()), MAPS("b 32 h w"), WIDE
    ),
]
POOLS = [
    Function("max_pool1d", lambda x: F.max_pool1d(x, 2), SEQUENCES("b 32*c t")),
    Function("max_pool2d", lambda x: F.max_pool2d(x, 2), MAPS),
    Function("max_pool2d_3x3", lambda x: F.max_pool2d(x, 3, 2, 1), MAPS),
    Function("max_pool3d", lambda x: F.max_pool3d(x, 2), VOLUMES),
    Function("avg_pool2d", lambda x: F.avg_pool2d(x, 2), MAPS),
    Function("avg_pool2d_3x3", lambda x: F.avg_pool2d(x, 3, 1, 1), MAPS),
    Function("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 7), MAPS),
    Function("global_avg_pool", lambda x: F.adaptive_avg_pool2d(x, 1), MAPS("2*b 32*c h w")),
]
RESAMPLING = [
    Function("upsample_nearest", lambda x: F.interpolate(x, scale_factor=2), MAPS),
    Function("upsample_bilinear", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), MAPS),
    Function("resize_bicubic", lambda x: F.interpolate(x, scale_factor=1.3, mode="bicubic"), PHOTOS, WIDE),
    Function(
        "resize_antialiased",
        lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
        PHOTOS,
        WIDE,
    ),
    Function(
        "grid_sample",
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        PHOTOS("b 3 h w, signed_unit: b h w 2"),
        WIDE,
    ),
]


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


ATTENTION = [
    Function("attention", lambda q, k, v: attend(q, k, v), HEADS),
    Function("attention_masked", lambda q, k, v, m: attend(q, k, v, m), HEADS(f"{HEADS.tensors}, mask: b 1 t t")),
    Function(
        "attention_grouped", lambda q, k, v: attend(q, k, v, enable_gqa=True), HEADS("b 4*h t 64, b h t 64, b h t 64")
    ),
    # The one large size that takes eager over 20 ms.
    Function(
        "attention_causal",
        lambda q, k, v: attend(q, k, v, is_causal=True),
        Operands("1 4 t 64, 1 4 t 64, 1 4 t 64", t=(12, 4096)),
        SINGLE,
    ),
    Function("attention_decode", lambda q, k, v: attend(q, k, v), HEADS("b 4*h 1 64, b 4*h 6*t 64, b 4*h 6*t 64")),
    Function("attention_by_hand", lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, HEADS, WIDE),
    Function("rotary_embedding", rotate, HEADS("2*b 4*h t 128, t 128, t 128")),
]
RECURRENT = [
    Function("lstm", nn.LSTM(64, 128, batch_first=True), STEPS, WIDE),
    Function("gru", nn.GRU(64, 128, batch_first=True), STEPS, WIDE),
]
LAYERS = [*SOFTMAX, *NORMS, *LOSSES, *PRODUCTS, *CONVOLUTIONS, *POOLS, *RESAMPLING, *ATTENTION, *RECURRENT]
