"""Runs emitted programs on zeros, one for each line of standard input. It runs in ttnn's Python, without Tilewright."""

import faulthandler
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType
from typing import Any

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # ttnn logs to standard output, even as it is imported
    import torch
    import ttnn

FILE = "model.py"


def _zeros(shape: list[int], dtype: str) -> Any:
    return torch.zeros((), dtype=getattr(torch, dtype)).expand(shape)


def _zero_results(results: list[Any], *_: Any) -> Any:
    made = tuple(_zeros(*spec) for spec in results)
    return made[0] if len(made) == 1 else made


def _allocate(x: Any, device: Any, dtype: Any, layout: Any, memory_config: Any = None) -> Any:
    x = x[0] if isinstance(x, list) else x  # a mesh's shards
    shape, place = [1] * (2 - x.ndim) + list(x.shape), memory_config or ttnn.DRAM_MEMORY_CONFIG
    return ttnn.empty(shape, dtype=dtype, layout=layout, device=device, memory_config=place)


def _mark(text: str) -> None:
    """Leaves a function of that name in the graph, if one is being captured."""
    if ttnn.graph.is_graph_capture_active():
        ttnn.graph.track_function_start(text)
        ttnn.graph.track_function_end()


def _read_back(x: Any, shape: list[int], dtype: Any) -> Any:
    if not x.is_allocated() or math.prod(x.shape) != math.prod(shape):
        raise ValueError(f"the result is freed, or has the shape {list(x.shape)} and not {list(shape)}")
    if x.memory_config().buffer_type.name == "DRAM":
        _mark(f"read {x.buffer_address()}")
    return _zeros(shape, str(dtype).removeprefix("torch."))


def _capture(run: Callable[[], object], mode: Any) -> Any:
    """ttnn's graph of one call, in which each line of ``forward`` is a function."""

    def mark(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != FILE or not frame.f_code.co_name.startswith(("forward", "trace_")):
            return None
        if event == "line":
            _mark(f"line {frame.f_lineno}")
        return mark

    ttnn.graph.begin_graph_capture(mode)
    sys.settrace(mark)
    try:
        run()
    finally:
        sys.settrace(None)
        graph = ttnn.graph.end_graph_capture()
    return graph


def _measure(run: Callable[[], object]) -> Any:
    """Only a capture that dispatches nothing shows scratch, and only one that does has addresses."""
    dry = _capture(run, ttnn.graph.RunMode.NO_DISPATCH)
    peak = ttnn.graph.extract_resource_usage_per_core(dry).peak_total
    real, keys = _capture(run, ttnn.graph.RunMode.NORMAL), ("node_type", "params", "connections", "input_tensors")
    dry, real = ([[node[key] for key in keys] for node in graph] for graph in (dry, real))
    return {"peak": peak, "dry": dry, "real": real}


def _load_module(text: str) -> Any:
    exec(compile(text, FILE, "exec"), vars(module := ModuleType("model")))
    return module


def _program(job: dict[str, Any], devices: list[Any]) -> tuple[Any, dict[str, Any]]:
    """Its module, and its arguments."""
    model = _load_module(job["text"])
    # The card never sees what the host computes, and on zeros a loop might not end.
    vars(model).update({name: partial(_zero_results, results) for name, results in job["host"].items()})
    model.upload, model.download = _allocate, _read_back  # converting gigabytes of zeros would show nothing
    if hasattr(model, "Traces"):  # a capture would crash the mock, so the ops run as in a first call
        model.Traces.capture = model.Traces.release
    if not devices:
        devices.append(model.open_device())
    return model, {name: _zeros(*spec) for name, spec in job["arguments"].items()}


def _generate(job: dict[str, Any], devices: list[Any]) -> None:
    """With a prompt that is too long for the prefill alone, if the cache has room for one."""
    loop = _load_module(job["loop"])
    (decode, arguments), (prefill, _) = (_program(job["programs"][name], devices) for name in ("decode", "prefill"))
    devices[0].clear_program_cache()
    weights = {name: x for name, x in arguments.items() if name not in decode.INPUTS}
    generator = loop.Generator(devices[0], weights, decode, prefill)
    (batch, tokens), steps = prefill.INPUTS["tokens"][0], min(3, loop.MAX_LENGTH - 1)
    generator([[0] * min(tokens + 2, loop.MAX_LENGTH - steps)] * batch, steps)
    generator.logits()


def _run(job: dict[str, Any], devices: list[Any]) -> Any:
    if "loop" in job:
        return _generate(job, devices)
    if "tensors" in job:  # a kernel on its own
        devices[:] = devices or [ttnn.open_device(device_id=0)]
        _load_module(job["text"]).run(devices[0], *(_zeros(*spec) for spec in job["tensors"]))
        return None
    model, arguments = _program(job, devices)
    kept = {name: how for name, how in getattr(model, "RESIDENT", {}).items() if name in model.INPUTS}
    on_card = {name: _allocate(arguments.pop(name), devices[0], *how) for name, how in kept.items()}
    devices[0].clear_program_cache()  # a cached program keeps its tables, and the scratch that it first had room for
    run = partial(model.Model(devices[0], arguments).run, arguments | on_card)
    if job["measure"]:
        return {"captures": _measure(run)}
    run()
    return None


def main() -> None:
    faulthandler.enable()
    devices: list[Any] = []
    try:
        for line in sys.stdin:
            try:
                answer = _run(json.loads(line), devices)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                answer = {"lines": [frame.lineno for frame in frames if frame.filename == FILE], "message": str(error)}
            print(json.dumps(answer), file=answers, flush=True)
    finally:
        for device in devices:
            ttnn.close_device(device)


if __name__ == "__main__":
    main()
