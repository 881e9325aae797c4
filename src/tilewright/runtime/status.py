"""Why compiled code may stop early, other than at one of its numbered checks."""

from enum import IntEnum

from tilewright.errors import ExecutionError


class Status(IntEnum):
    INTERRUPTED = -1
    #: A quick method, such as Winograd's, was not accurate for these values. The call must be made again without it.
    INEXACT = -2
    #: A sparse result has more entries than it has room for. The call must be made again with more.
    FULL = -3


class InexactError(ExecutionError):
    """Compiled code has stopped with `Status.INEXACT`."""


class FullError(ExecutionError):
    """Compiled code has stopped with `Status.FULL`."""
