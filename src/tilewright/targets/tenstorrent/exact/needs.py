"""The reasons why a value must be more exact than bf16, and how far back each one reaches."""

from enum import IntEnum
from typing import NamedTuple


class Depth(IntEnum):
    """The matrix products and convolutions on the way to a value."""

    NONE = 0
    #: One, of inputs alone, as for the distances between two sets of points.
    INPUTS = 1
    #: One, with a weight.
    LAYER = 2
    #: More, or something else that the host should not take from the card.
    DEEP = 3


class Need(NamedTuple):
    #: Whether every bit counts. If not, the sign and the rough size do, which rounding keeps and cancellation loses.
    every_bit: bool
    #: How many layers it may take to the host. Behind those, values are estimates in whatever format they are held.
    reach: Depth
    reason: str
    #: Whether it goes on through estimates, to the layers themselves. A cosine of estimates is still at most 1.
    is_thorough: bool = False


INDEX = Need(True, Depth.LAYER, "an index or a whole number depends on it, and bf16 cannot count past 256")
ANGLE = Need(True, Depth.LAYER, "an angle depends on it, and bf16 would lose the phase")
COUNT = Need(True, Depth.NONE, "its floats are whole numbers, which bf16 would round")
COMPARISON = Need(True, Depth.INPUTS, "a comparison depends on it, which bf16 could turn the other way")
RANKING = Need(True, Depth.INPUTS, "a ranking depends on it, in which bf16 would make ties")
_ONTO_POLE = "a logarithm, a root or a quotient depends on it, and bf16 could round it onto the pole"
POLE = Need(True, Depth.NONE, _ONTO_POLE, is_thorough=True)
ARC = ANGLE._replace(is_thorough=True)
POWER = Need(True, Depth.NONE, "a power or a long product depends on it, which would multiply bf16's error")
MARGIN = Need(True, Depth.NONE, "it keeps a small margin, as below 1, which bf16 would round away")
BIAS = Need(True, Depth.NONE, "its scores have a bias that grows with position, beside which bf16 would lose them")
BITS = Need(True, Depth.NONE, "its bits are read as another type")
BRANCH = Need(True, Depth.NONE, "a loop or a branch needs it exactly")
STATE = Need(True, Depth.NONE, "it goes into state, where a step too small for bf16 must still count")

SIGN = COMPARISON._replace(every_bit=False, reach=Depth.NONE)
MAGNITUDE = POLE._replace(every_bit=False)


def joined(first: Need, second: Need) -> Need:
    """What meets both. A sign looks further back than a magnitude does."""
    stronger = max(first, second, key=lambda need: (need.every_bit, need.reach, need == SIGN))
    is_thorough = any(need.every_bit and need.is_thorough for need in (first, second))
    return stronger._replace(is_thorough=True) if is_thorough else stronger
