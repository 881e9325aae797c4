"""Places in the user's source: where each op of a trace came from, and where a trace failed."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.fx import Node
from xdsl.dialects.builtin import LocationAttr

from tilewright.errors import ExportError
from tilewright.ir.locations import located

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_SOURCE = torch.__file__.removesuffix("__init__.py")
_OWN_SOURCE = f"{Path(__file__).parents[2]}{os.sep}"
_CONTEXTS = os.path.join(sysconfig.get_path("stdlib"), "contextlib.py")


def is_users_source(file: str) -> bool:
    return not file.startswith((_TORCH_SOURCE, _OWN_SOURCE, _CONTEXTS, "<eval_with_key>"))


def place_in(module: str, outermost: CodeType) -> dict[str, Any]:
    """The metadata of an op that the module with that path is running now, within a call of that code."""
    frame: Any = sys._getframe()
    while frame and (not is_users_source(frame.f_code.co_filename) or frame.f_globals.get("__name__") is None):
        frame = None if frame.f_code is outermost else frame.f_back
    line = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}' if frame else ""
    return {"nn_module_stack": {"": (module,)}, "stack_trace": line}


def line_of(place: dict[str, Any]) -> str:
    """To end a message with."""
    found = _FRAME.search(place.get("stack_trace") or "")
    return f"\n  at {found[1]}:{found[2]}: {linecache.getline(found[1], int(found[2])).strip()}" if found else ""


def location_of(node: Node) -> LocationAttr:
    """The innermost module and the innermost line outside torch that made the node."""
    path = next(reversed((node.meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if is_users_source(frame[0])]
    return located(path, frames[-1][0], int(frames[-1][1])) if frames else located(path)


def explain_failure(error: Exception, inputs: Sequence[str]) -> ExportError:
    """Says why a model could not be traced, and where."""
    if "Constraints violated" in str(error) or "ConstraintViolation" in type(error).__name__:
        said = re.sub(r"! For more information.*|\n\nThe error above occurred(.|\n)*", "", str(error)).strip()
        said = re.sub(r"L\['\w+'\](\[0\])?\[(\d+)\]", lambda found: inputs[int(found[2])], said)
        return ExportError(f"the model does not allow these dynamic_shapes: {said}")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_source(frame.filename)]
    frames = [frame for frame in frames if (frame.filename, frame.name) != ("<string>", "<lambda>")]  # make_fx's own
    where = ""
    if frames:
        file, line = frames[-1].filename, frames[-1].lineno or 0
        where = f"\n  at {file}:{line}: {linecache.getline(file, line).strip()}"
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        reason = "a branch or a shape depends on a tensor's values"
    return ExportError(
        f"the model does not export as one graph: {reason}{where}\n"
        '  hint: torch.compile(model, backend="tilewright") compiles the parts around it and runs the rest eagerly'
    )
