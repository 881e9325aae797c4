"""The one generator that `tilewright.generate` keeps for a model."""

from typing import Any

from tilewright.api.generation.compiling import make_generator, require_causal
from tilewright.api.generation.generator import Generator
from tilewright.options import Options
from tilewright.runtime.locks import ForkSafeLock

_KEPT = "_tilewright_generator"
_keeping = ForkSafeLock()


class _Kept:
    """Lives in its model's attributes, so that the two are freed together. A copy of the model starts with none."""

    generator: Generator | None = None
    options: Options | None = None

    def __reduce__(self) -> Any:
        return dict, ()


def generator_for(model: Any, options: Options) -> Generator:
    """The attribute is set before the model is traced, so that it does not count as a change."""
    require_causal(model)
    with _keeping:
        if not isinstance(held := vars(model).get(_KEPT), _Kept):
            held = vars(model)[_KEPT] = _Kept()
        if held.generator is None or held.options != options:
            held.generator = None
            held.generator, held.options = make_generator(model, None, options), options
        return held.generator
