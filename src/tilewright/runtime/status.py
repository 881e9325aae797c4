"""Why compiled code may stop early, other than at one of its numbered checks."""

from enum import IntEnum


class Status(IntEnum):
    INTERRUPTED = -1
    #: A quick method, such as Winograd's, was not accurate for these values. The call must be made again without it.
    INEXACT = -2


class InexactError(Exception):
    """Compiled code has stopped with `Status.INEXACT`."""
