"""Torch's optimizers as formulas. Only their form is compiled in: a number that a scheduler may change is not."""

from collections.abc import Callable, Mapping, Sequence
from inspect import unwrap
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tilewright.dtypes import F64
from tilewright.errors import OptionError, UnsupportedError
from tilewright.frontends.torch.places import is_users_source
from tilewright.ir import ttir
from tilewright.ir.formulas import clamp, rsqrt, sqrt
from tilewright.ir.tensor import Tensor, elementwise, maximum, minimum

Named = Mapping[str, Tensor]
#: A parameter's count of its steps. It is a scalar, and the rest of its state is shaped as it is.
STEP = "step"
#: A number that is 0 until the parameter has state. A step leaves it 1.
STARTED = "started"
_WAY_ROUND = 'torch.compile(model, backend="tilewright") compiles both passes, and works with any optimizer'


class Rule(NamedTuple):
    #: Given a parameter group: which branches of the formula it takes.
    form: Callable[[Mapping[str, Any]], dict[str, bool]]
    #: Given a group and its form: the numbers that the formula takes.
    numbers: Callable[[Mapping[str, Any], Mapping[str, bool]], dict[str, Any]]
    #: Given a form: the names of a parameter's state.
    state: Callable[[Mapping[str, bool]], list[str]]
    #: Given a form, its numbers in f64, a parameter, its gradient and its state: the new parameter and state.
    update: Callable[[Mapping[str, bool], Named, Tensor, Tensor, Named], tuple[Tensor, dict[str, Tensor]]]


def _sgd_form(group: Mapping[str, Any]) -> dict[str, bool]:
    form = {name: bool(group.get(name)) for name in ("momentum", "weight_decay", "nesterov", "maximize")}
    return form | {"dampening": form["momentum"] and bool(group["dampening"])}


def _sgd_numbers(group: Mapping[str, Any], form: Mapping[str, bool]) -> dict[str, Any]:
    used = ("lr", *(name for name in ("momentum", "weight_decay", "dampening") if form[name]))
    return {name: group[name] for name in used}


def _sgd(form: Mapping[str, bool], numbers: Named, weight: Tensor, grad: Tensor, state: Named) -> Any:
    def number(name: str) -> Tensor:
        return numbers[name].to(weight.dtype)

    grad = grad + weight * number("weight_decay") if form["weight_decay"] else grad
    if not form["momentum"]:
        return weight - grad * number("lr"), {}
    added = grad * (1 - numbers["dampening"] * numbers[STARTED]).to(weight.dtype) if form["dampening"] else grad
    velocity = state["momentum_buffer"] * number("momentum") + added
    direction = grad + velocity * number("momentum") if form["nesterov"] else velocity
    return weight - direction * number("lr"), {"momentum_buffer": velocity}


def _adam_form(group: Mapping[str, Any]) -> dict[str, bool]:
    return {name: bool(group.get(name)) for name in ("weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")}


def _adam_numbers(group: Mapping[str, Any], form: Mapping[str, bool]) -> dict[str, Any]:
    used = ("lr", "eps", *["weight_decay"] * form["weight_decay"])
    return {name: group[name] for name in used} | dict(zip(("beta1", "beta2"), group["betas"], strict=True))


def _adam(form: Mapping[str, bool], numbers: Named, weight: Tensor, grad: Tensor, state: Named) -> Any:
    def number(x: Tensor) -> Tensor:
        return x.to(weight.dtype)

    rate, beta1, beta2, count = numbers["lr"], numbers["beta1"], numbers["beta2"], state[STEP].to(F64) + 1
    if form["weight_decay"] and form["decoupled_weight_decay"]:
        weight = weight * number(1 - rate * numbers["weight_decay"])
    elif form["weight_decay"]:
        grad = grad + weight * number(numbers["weight_decay"])
    mean = state["exp_avg"] + (grad - state["exp_avg"]) * number(1 - beta1)
    square = state["exp_avg_sq"] * number(beta2) + grad * grad * number(1 - beta2)
    new = {STEP: count, "exp_avg": mean, "exp_avg_sq": square}
    if form["amsgrad"]:
        square = new["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
    bias1, bias2 = (1 - elementwise(ttir.Pow, beta, count) for beta in (beta1, beta2))
    spread = sqrt(square) * number(rsqrt(bias2)) + number(numbers["eps"])
    return weight - mean / spread * number(rate / bias1), new


_SGD = Rule(_sgd_form, _sgd_numbers, lambda form: ["momentum_buffer"] * form["momentum"], _sgd)
_ADAM = Rule(
    _adam_form,
    _adam_numbers,
    lambda form: [STEP, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * form["amsgrad"]],
    _adam,
)
_RULES: dict[Any, Rule] = {torch.optim.SGD: _SGD, torch.optim.AdamW: _ADAM, torch.optim.Adam: _ADAM}


def _own_step(optimizer: torch.optim.Optimizer) -> Any:
    """The function behind its ``step``, if only torch has wrapped that, as a scheduler does."""
    step: Any = getattr(optimizer.step, "__func__", optimizer.step)
    while not is_users_source(getattr(getattr(step, "__code__", None), "co_filename", "")):
        if not hasattr(step, "__wrapped__"):
            return step
        step = step.__wrapped__
    return None


def rule_for(optimizer: Any) -> Rule:
    """A subclass counts as its base unless it has a step of its own. Hooks may come at any time, so each call asks."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise OptionError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if (step := _own_step(optimizer)) is None and "step" in vars(optimizer):
        raise UnsupportedError(
            f"the optimizer's step is wrapped, and a program would not call that\n  hint: {_WAY_ROUND}"
        )
    alike = (each for each in _RULES if isinstance(optimizer, each) and step is unwrap(each.step))
    if (rule := next(map(_RULES.__getitem__, alike), None)) is None:
        known = ", ".join(sorted(each.__name__ for each in _RULES))
        raise UnsupportedError(
            f"the optimizer {type(optimizer).__name__} cannot be compiled; a step takes {known}\n  hint: {_WAY_ROUND}"
        )
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any((*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)):
        raise UnsupportedError(
            f"the optimizer has hooks on its step, which a program would not call\n  hint: {_WAY_ROUND}"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UnsupportedError(f"a differentiable optimizer needs a second derivative\n  hint: {_WAY_ROUND}")
    return rule


def clipped(gradients: Sequence[Tensor], norm: float | None, value: float | None) -> list[Tensor]:
    """As ``clip_grad_value_`` and then ``clip_grad_norm_`` do."""
    gradients = [x if value is None else clamp(x, -value, value) for x in gradients]
    if norm is None:
        return gradients
    widest = max((x.dtype for x in gradients), key=lambda dtype: dtype.bits)
    first, *rest = ((x * x).sum().to(widest) for x in gradients)
    factor = minimum(norm / (sqrt(sum(rest, first)) + 1e-6), 1)
    return [x * factor.to(x.dtype) for x in gradients]
