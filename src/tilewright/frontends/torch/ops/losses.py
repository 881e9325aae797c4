"""The gradients of losses, where torch's own decomposition would scatter."""

from typing import Any

from tilewright.frontends.torch.ops.indexing import take
from tilewright.frontends.torch.table import Call, aten, lowers
from tilewright.ir.tensor import Tensor, arange, where

_MEAN = 1


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def likelihood_backward(
    call: Call, grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *settings: Any
) -> Tensor:
    reduction, ignored, total_weight = settings
    classes = min(1, x.rank - 1)
    counted, grad = target.ne(ignored), grad.widen()
    grad = grad / total_weight.widen() if reduction == _MEAN else grad
    grad = grad * take(weight, 0, where(counted, target, 0)).widen() if weight else grad
    chosen = target.unsqueeze(classes).eq(arange(x.shape[classes], dtype=target.dtype).along(classes, x.rank))
    return where(chosen & counted.unsqueeze(classes), -(grad.unsqueeze(classes) if grad.rank else grad), 0)
