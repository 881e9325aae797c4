"""Functions of the everyday sweep as they are written in JAX, by name. Each takes the arguments of its torch twin."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax, nn

from tilewright.runtime.arrays import as_numpy, as_torch


def layer_norm(x, w, b):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def group_norm(x, w, b):
    groups = nn.standardize(x.reshape(len(x), 32, -1), epsilon=1e-5)
    return groups.reshape(x.shape) * w[:, None, None] + b[:, None, None]


def attend(q, k, v, **settings):
    return nn.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), **settings).swapaxes(1, 2)


TWINS = {
    "add": lambda x, y: x + y,
    "add_row": lambda x, b: x + b,
    "floor_divide": lambda x, y: x // y,
    "bit_mix": lambda x, y: (x ^ (y << 3)) & 255,
    "polynomial": lambda x: 3 * x**3 - 2 * x**2 + x - 1,
    "exp": jnp.exp,
    "exp_f64": jnp.exp,
    "log": jnp.log,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "erf": lax.erf,
    "lgamma": lax.lgamma,
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "tanh": jnp.tanh,
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "swiglu": lambda x, y: nn.silu(x) * y,
    "to_bfloat16": lambda x: x.astype(jnp.bfloat16),
    "greater": lambda x, y: x > y,
    "where": jnp.where,
    "sum_all": jnp.sum,
    "sum_first": lambda x: x.sum(0),
    "sum_middle": lambda x: x.sum(1),
    "sum_last": lambda x: x.sum(-1),
    "var_last": lambda x: x.var(-1, ddof=1),
    "amax_first": lambda x: x.max(0),
    "argmax_last": lambda x: x.argmax(-1),
    "any_last": lambda x: (x > 3).any(-1),
    "logsumexp_last": lambda x: nn.logsumexp(x, -1),
    "norm_last": lambda x: jnp.linalg.norm(x, axis=-1),
    "transpose": lambda x: x.T,
    "cat_last": lambda x, y: jnp.concatenate([x, y], -1),
    "roll": lambda x: jnp.roll(x, (3, -5), (0, 1)),
    "tril": jnp.tril,
    "pad_reflect": lambda x: jnp.pad(x, ((0, 0), (0, 0), (3, 3), (3, 3)), "reflect"),
    "gather": lambda x, i: jnp.take_along_axis(x, i, 1),
    "embedding": lambda w, i: w[i],
    "one_hot": lambda i: nn.one_hot(i, 100, dtype=i.dtype),
    "index_add": lambda x, i, y: x.at[i].add(y),
    "scatter_add_bins": lambda x, i, y: x.at[i].add(y),
    "index_put": lambda x, i, y: x.at[i].set(y),
    "cumsum_first": lambda x: x.cumsum(0),
    "cumsum_last": lambda x: x.cumsum(-1),
    "sort_vector": jnp.sort,
    "argsort": lambda x: jnp.argsort(x, descending=True),
    "topk_50": lambda x: lax.top_k(x, 50),
    "searchsorted": jnp.searchsorted,
    "squared_distances": lambda x, y: ((x[:, None] - y) ** 2).sum(-1),
    "rfft_any_length": lambda x: abs(jnp.fft.rfft(x)),
    "softmax_last": nn.softmax,
    "log_softmax": nn.log_softmax,
    "layer_norm": layer_norm,
    "rms_norm": lambda x, w: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
    "group_norm": group_norm,
    "cross_entropy": lambda x, y: -jnp.take_along_axis(nn.log_softmax(x), y[:, None], 1).mean(),
    "mse_loss": lambda x, y: ((x - y) ** 2).mean(),
    "mm": jnp.matmul,
    "gram_tall": lambda x: x.T @ x,
    "bmm": jnp.matmul,
    "mv": jnp.matmul,
    "einsum_scores": lambda q, k: jnp.einsum("bqhd,bkhd->bhqk", q, k),
    "conv1d": lambda x, w: lax.conv(x, w, (1,), "SAME"),
    "conv2d_3x3": lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
    "conv2d_depthwise": lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=len(w)),
    "max_pool2d": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
    "upsample_bilinear": lambda x: jax.image.resize(x, (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]), "bilinear"),
    "attention_causal": lambda q, k, v: attend(q, k, v, is_causal=True),
    "attention_by_hand": lambda q, k, v: nn.softmax(q @ k.mT / 8) @ v,
}


def jit_twin(case):
    """The jitted twin and its arguments. As in most JAX programs, indices have 32 bits unless the data have 64."""
    jax.config.update("jax_enable_x64", case.dtype in ("f64", "i64"))
    args = [jnp.array(as_numpy(x)) for x in case.args]
    return jax.jit(TWINS[case.function.name], keep_unused=True), jax.block_until_ready(args)


def as_tensor(array, expected):
    """Torch widens indices and sums of integers to 64 bits, and JAX does not."""
    tensor = as_torch(np.array(array))
    return tensor.long() if (tensor.dtype, expected.dtype) == (torch.int32, torch.int64) else tensor
