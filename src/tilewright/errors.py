"""The errors that a user can cause, and warnings."""

import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """The base of every error that Tilewright raises for its user."""

    #: For an error at an op: what is wrong, without the place. If the op is in MLIR text, also its line.
    reason: str | None = None
    line: int | None = None


class OptionError(Error, ValueError):
    """An argument of the compiler is not valid."""


class UnmatchedScheduleError(OptionError):
    """A schedule is for a kernel that the program does not have."""


class ExportError(Error):
    """PyTorch could not trace the model into one graph."""


class UnsupportedError(Error):
    """The model needs an op, a type or a form that the compiler lacks."""


class UnknownShapeError(UnsupportedError):
    """A function's type leaves the shapes of some sparse arguments open, so that only a call can give them."""

    #: The names of all its arguments, and of those.
    parameters: Sequence[str] = ()
    unknown: Sequence[str] = ()


class InvalidIRError(Error):
    """A module breaks the rules of its stage."""


class CallError(Error, TypeError, ValueError):
    """A call's arguments are not what the program was compiled for."""


class ExecutionError(Error, IndexError, RuntimeError, ValueError):
    """A call stopped at a failed check, such as an index out of range. It is each kind that eager raises for those."""


class CheckError(Error):
    """One of a program's own ``check`` ops does not hold."""


class KernelError(Error):
    """A tile kernel breaks a rule of the language, or the simulator has found a hazard in it."""

    #: The kind of hazard, such as ``"deadlock"``. None for an error that is found while compiling.
    hazard: str | None = None


class DeviceError(Error):
    """ttnn is missing, or a card has failed."""


class FileError(Error):
    """A file cannot be read or written."""


class ResourceError(Error, MemoryError):
    """The machine lacks the memory that the program needs."""


class TooLargeError(ResourceError):
    """A device lacks the memory. The artifact's report can still say where it would go."""

    def __init__(self, reason: str, artifact: Any = None) -> None:
        super().__init__(reason)
        self.artifact = artifact

    def __reduce__(self) -> Any:
        return TooLargeError, self.args


class SmallSizeError(CallError):
    """At a size of 1, the model takes another branch than it was traced on."""

    REASON = "the model branches on that size"


def broken_condition(what: str, reason: str) -> CallError:
    return (SmallSizeError if reason == SmallSizeError.REASON else CallError)(": ".join(filter(None, [what, reason])))


def require(condition: object, reason: str) -> None:
    """For an op or a transform. Whoever is reading it adds its name and its place to the reason."""
    if not condition:
        raise ValueError(reason)


@contextmanager
def needing(extra: str, what: str, kind: type[Error] = OptionError) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise kind(f"{what} needs {error.name}: install the extra [{extra}]") from None


def warn(message: str) -> None:
    """Points to the line that called into the package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    depth = max(depth for depth, name in enumerate(modules) if name.partition(".")[0] == __package__)
    warnings.warn(message, stacklevel=depth + 2)
