"""Puts a shared layer's kernels back in the function that called it, where const-eval and the arena see them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir.locations import located, main_path, module_path
from tilewright.loops.expr import Storage, Window
from tilewright.loops.nest import Call, Flow, Step


class Layer(NamedTuple):
    #: The module path that its own start with.
    pattern: str
    flow: Flow


def _steps(call: Call, layer: Layer) -> Iterator[Step]:
    flow = layer.flow
    renamed = {array.storage: operand for array, operand in zip(flow.arguments, call.operands, strict=True)}
    renamed |= {array.storage: new.whole for array, new in zip(flow.results, call.results, strict=True)}
    renamed |= {storage: storage.whole for storage in flow.constants}

    def window(old: Window) -> Window:
        if old.storage not in renamed:
            renamed[old.storage] = Storage(old.storage.size, old.storage.dtype).whole
        return Window(renamed[old.storage].storage, renamed[old.storage].start + old.start, old.size)

    for step in flow.steps:
        assert isinstance(step, Call)
        results = tuple(window(storage.whole).storage for storage in step.results)
        path = main_path(step.location).replace(layer.pattern, module_path(call.location), 1)
        yield Call(step.callee, tuple(map(window, step.operands)), results, located(path))


def spliced(flow: Flow, layers: Mapping[str, Layer]) -> Flow:
    steps, constants = list[Step](), dict(flow.constants)
    for step in flow.steps:
        if isinstance(step, Call) and step.callee in layers:
            steps += _steps(step, layers[step.callee])
            constants |= layers[step.callee].flow.constants
        else:
            steps.append(step)
    return replace(flow, steps=steps, constants=constants)
