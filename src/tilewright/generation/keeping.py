"""The one generator that `tilewright.generate` keeps for a model."""

from typing import Any

from tilewright.generation.compiling import compiled, require_causal
from tilewright.generation.generator import Generator
from tilewright.options import Options
from tilewright.runtime.locks import ForkSafeLock

_KEPT = "_tilewright_generator"
_keeping = ForkSafeLock()


class _Kept:
    """Lives in its model's attributes, so that the two are freed together. A copy of the model starts with none."""

    def __init__(self, generator: Generator, key: Any) -> None:
        self.generator, self.key = generator, key

    def __reduce__(self) -> Any:
        return dict, ()


def _structure(model: Any) -> Any:
    """What a trace depends on, as far as that can be seen. New values of the weights need no new trace."""
    modules = [
        (each, vars(each).get("forward"), *each._forward_pre_hooks, *each._forward_hooks) for each in model.modules()
    ]
    shapes = [(x.shape, x.dtype) for x in model.parameters()]
    return modules, shapes, model.config.to_dict(), model.config._attn_implementation


def kept(model: Any, options: Options) -> Generator:
    require_causal(model)
    with _keeping:
        if not isinstance(held := vars(model).get(_KEPT), _Kept) or held.key != (options, _structure(model)):
            vars(model).pop(_KEPT, None)
            held = vars(model)[_KEPT] = _Kept(compiled(model, None, options), (options, _structure(model)))
    return held.generator
