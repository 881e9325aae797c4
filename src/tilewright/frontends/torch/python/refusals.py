"""The calls that a program cannot repeat."""

import inspect
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import FrameType
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.python.origins import module_of, role_of

WAY_ROUND = '\n  hint: torch.compile(model, backend="tilewright") runs such Python at each call, and compiles the rest'
_DRAWS = "draws Python random numbers"
_CLOCKS = {value for name, value in vars(time).items() if name.startswith(("time", "perf_", "monotonic", "process_"))}
_FUNCTIONS = {
    inspect.unwrap(function).__code__: what
    for what, functions in {
        "seeds torch's random numbers or restores them": (torch.manual_seed, torch.seed, torch.set_rng_state),
        "runs code on another thread": (threading.Thread.start, ThreadPoolExecutor.submit),
    }.items()
    for function in functions
}


def refusal(what: str, frame: FrameType | None = None, *, hint: str = "") -> UnsupportedError:
    while frame and frame.f_back and role_of(frame) != "model":
        frame = frame.f_back
    where = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
    return UnsupportedError(f"the model {what}{where}, which a program cannot repeat{hint and f'; {hint}'}{WAY_ROUND}")


def check_function(frame: FrameType) -> None:
    """Refuses a Python function as it starts. Dynamo restores torch's random numbers around its own work."""
    code = frame.f_code
    if code in _FUNCTIONS and not (code.co_name == "set_rng_state" and module_of(frame.f_back).startswith("torch._")):
        raise refusal(_FUNCTIONS[code], frame.f_back)
    if code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
        raise refusal(_DRAWS, frame)


def check_builtin(frame: FrameType, function: Any, *, is_models: bool) -> None:
    """Refuses a built-in function that the frame calls. A library may read the clock for its own ends."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, SimpleQueue) and name.startswith(("put", "get")):
        raise refusal("uses a queue", frame)
    if isinstance(owner, torch.Generator) and name in ("manual_seed", "seed", "set_state"):
        raise refusal("seeds a generator", frame)
    if function is os.urandom and not module_of(frame.f_back).startswith("torch._"):  # Dynamo names its logs so
        raise refusal(_DRAWS, frame)
    if is_models and ((owner is time and function in _CLOCKS) or name in ("now", "utcnow", "today")):
        raise refusal("reads the clock", frame)
