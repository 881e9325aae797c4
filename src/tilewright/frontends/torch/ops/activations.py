"""Activation functions, computed in f32 or wider."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.dtypes import Number
from tilewright.frontends.torch.table import Call, aten, lowers, lowers_each
from tilewright.ir import ttir
from tilewright.ir.formulas import clamp, exp, expm1, log, log1p, sigmoid, tanh
from tilewright.ir.tensor import Tensor, apply, minimum, where


def _elu(x: Tensor, alpha: Number, scale: Number, input_scale: Number) -> Tensor:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


ACTIVATIONS: dict[Any, Callable[..., Tensor]] = {
    aten.elu: _elu,
    aten.celu: lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    aten.hardsigmoid: lambda x: clamp(x + 3, 0, 6) / 6,
    aten.hardswish: lambda x: x * clamp(x + 3, 0, 6) / 6,
    aten.leaky_relu: lambda x, slope: where(x > 0, x, x * slope),
    aten.log_sigmoid: lambda x: minimum(x, 0) - log1p(exp(-abs(x))),
    aten.mish: lambda x: x * tanh(log1p(exp(x))),
    aten.relu6: lambda x: clamp(x, 0, 6),
    aten.softplus: lambda x, beta, threshold: where(x * beta > threshold, x, log1p(exp(x * beta)) / beta),
}


lowers_each(ACTIVATIONS, lambda function, call, x, *settings: function(x.widen(), *settings))


@lowers(aten.gelu)
def gelu(call: Call, x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "none":
        return apply(ttir.Gelu, x)
    x = x.widen()
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


@lowers(aten.glu)
def glu(call: Call, x: Tensor, dim: int) -> Tensor:
    half = call.shape[dim]
    return x.slice(dim, 0, half).widen() * sigmoid(x.slice(dim, half, None).widen())


def softmax_of(x: Tensor, dim: int) -> Tensor:
    ranked = x.with_rank(max(x.rank, 1))
    return apply(ttir.Softmax, ranked, dimension=dim % ranked.rank, numericStable=True).reshape(*x.shape)


def safe_softmax_of(x: Tensor, dim: int) -> Tensor:
    """Zeros for a row that is all minus infinity."""
    return where((x.max(dim, keep=True) if x.rank else x).eq(-math.inf), 0, softmax_of(x, dim))


def log_softmax_of(x: Tensor, dim: int) -> Tensor:
    dims = [dim] if x.rank else []
    shifted = x.widen() - x.max(dims, keep=True).widen()
    return shifted - log(exp(shifted).sum(dims, keep=True))


SOFTMAXES = {
    (aten.softmax.int, aten._softmax): softmax_of,
    aten._safe_softmax: safe_softmax_of,
    (aten.log_softmax.int, aten._log_softmax): log_softmax_of,
}
lowers_each(SOFTMAXES, lambda function, call, x, dim, _type: function(x.to(call.dtype), dim))
