"""The reasons why a value must be more exact than bf16, and how far back each one reaches."""

from typing import NamedTuple


class Need(NamedTuple):
    """Of two, the greater asks for more."""

    #: Whether every bit counts. If not, the sign and the rough size do, which rounding keeps and cancellation loses.
    every_bit: bool
    #: How many layers it may take to the host. Behind more, the values are estimates whatever holds them.
    layers: int
    reason: str


INDEX = Need(True, 1, "an index or a whole number depends on it, and bf16 cannot count past 256")
ANGLE = Need(True, 1, "an angle depends on it, and bf16 would lose the phase")
COUNT = Need(True, 0, "its floats are whole numbers, which bf16 would round")
COMPARISON = Need(True, 0, "a comparison depends on it, which bf16 could turn the other way")
RANKING = Need(True, 0, "a ranking depends on it, in which bf16 would make ties")
POLE = Need(True, 0, "a logarithm, a root or a quotient depends on it, and bf16 could round it onto the pole")
POWER = Need(True, 0, "a power or a long product depends on it, which would multiply bf16's error")
MARGIN = Need(True, 0, "it keeps a clamp's margin, which bf16 would round away")
BITS = Need(True, 0, "its bits are read as another type")
BRANCH = Need(True, 0, "a loop or a branch needs it exactly")
STATE = Need(True, 0, "it goes into state, where a step too small for bf16 must still count")

SIGN = COMPARISON._replace(every_bit=False)
MAGNITUDE = POLE._replace(every_bit=False)
