"""A whole design, and what its ports carry."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.loops.expr import Storage
from tilewright.targets.verilog.logic.bits import Module

#: The names of the two halves of the port for weights.
REQUEST, RESPONSE = "weights_request", "weights_response"


class Channel(NamedTuple):
    """A word moves at each clock edge at which ``NAME_valid`` and ``NAME_ready`` are both high."""

    name: str
    #: The name and width of each data port.
    ports: Sequence[tuple[str, int]]
    #: Their elements, one after another, fill the ports of so many words for each item.
    tensors: Sequence[Storage]
    words: int


class Design(NamedTuple):
    top: Module
    inputs: Sequence[Channel]
    outputs: Sequence[Channel]
    #: With no stalls: from an item's first word in to its last word out, and from one item to the next.
    cycles: int
    interval: int
    #: The words of the memory behind the port for weights, and their width.
    weights: Sequence[int] = ()
    weight_bits: int = 0
    memory_bits: int = 0
