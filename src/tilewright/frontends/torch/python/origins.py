"""Whose code is running: the model's, a library's, or that which runs and traces models."""

import sys
import sysconfig
from types import FrameType
from typing import Any, Literal

Role = Literal["model", "library", "machinery"]
_MACHINERY = {"torch", "tilewright", "sympy", "mpmath", "logging", "warnings", "sys", "builtins", "importlib", "typing"}
_LAYERS = ("torch.nn", "torch.ao", "torch.distributions", "torch.optim", "torch.amp.grad_scaler", "torch.utils.data")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")


def is_machinery(module: Any) -> bool:
    """Whether a module of that name runs or traces models. Its state is not a model's."""
    return isinstance(module, str) and module.partition(".")[0] in _MACHINERY and not module.startswith(_LAYERS)


def is_in_package(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_installed(file: str) -> bool:
    """Whether it is not the user's own."""
    return is_in_package(file) or file.startswith(_STANDARD_LIBRARY)


def module_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def role_of(frame: FrameType) -> Role:
    """The globals of a library's code are no model's state, but it may read a model's attributes."""
    module = module_of(frame)
    if is_machinery(module):
        return "library" if module.startswith("tilewright.frontends") else "machinery"
    if frame.f_code.co_qualname.endswith("__init__.<locals>.remove") and module == "weakref":
        return "machinery"  # it runs whenever torch drops a value, and its names are not the model's
    is_library = (
        module.partition(".")[0] in sys.stdlib_module_names or module == "scipy.sparse._sputils"
    )  # it has a memo
    return "library" if is_library else "model"
