"""The ``torch.compile`` back end. Torch finds it by its entry point, under the name ``tilewright``."""

from collections.abc import Callable, Mapping
from typing import Any

from torch._guards import CompileContext
from torch.fx import GraphModule

from tilewright.api.torch_backend.gradients import differentiable, needs_gradients
from tilewright.api.torch_backend.graphs import CompiledGraph, device_types
from tilewright.errors import warn
from tilewright.targets import options_from


class _OneWarning:
    def __init__(self) -> None:
        self._given = False

    def __call__(self, what: str) -> None:
        if not self._given:
            self._given = True
            warn(f"tilewright runs this eagerly: {what}")


_warnings: dict[int | None, _OneWarning] = {}


def _warning_for_this_frame() -> _OneWarning:
    """Dynamo compiles a frame again for new shapes, which is no news to the user."""
    compile_id = CompileContext.current_compile_id()
    frame = compile_id.frame_id if compile_id else None
    if not (compile_id and compile_id.frame_compile_id and frame in _warnings):
        _warnings[frame] = _OneWarning()
    return _warnings[frame]


def backend(
    graph: GraphModule, example_inputs: list[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """``options`` takes the keywords of `tilewright.compile`. ``mode`` is Inductor's, and has no effect."""
    usual = {"target": "cuda"} if "cuda" in device_types(graph) else {}
    chosen, warn = options_from({**usual, **(options or {})}), _warning_for_this_frame()
    chosen.check_traced()
    if needs_gradients(graph, example_inputs):
        return differentiable(graph, example_inputs, chosen, warn)
    compiled = CompiledGraph(graph, chosen, warn)
    return lambda *args: compiled.forward(*args)
