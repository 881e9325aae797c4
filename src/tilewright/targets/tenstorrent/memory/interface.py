"""What a policy takes and gives. These are public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

DRAM, L1, SHARDED = "dram", "l1", "sharded"


@dataclass(frozen=True)
class PolicyOp:
    """An op has at most one result on the card, which goes by the op's number. A view is no op."""

    name: str
    path: str
    inputs: tuple[int, ...]
    users: tuple[int, ...]
    #: For each place that its result may have, the bytes that it takes of a core's L1.
    places: Mapping[str, int]
    #: What it needs of a core's L1 for its scratch and temporaries, with its tensors in DRAM.
    scratch_bytes: int


@dataclass(frozen=True)
class PolicyGraph:
    #: In the program's order, which puts each after its inputs.
    ops: tuple[PolicyOp, ...]
    #: What a plan may use of one core's L1.
    l1_bytes: int


@dataclass(frozen=True)
class Plan:
    """What a policy asks for. Whatever of it does not fit goes to DRAM.

    Attributes:
        order: The number of each op, after those of its inputs.
        places: For ops by number, ``"l1"`` or ``"sharded"``. The results of the others are in DRAM.
        spills: For ops by number, the op before which the result is copied from L1 to DRAM.
    """

    order: Sequence[int]
    places: Mapping[int, str] = field(default_factory=dict)
    spills: Mapping[int, int] = field(default_factory=dict)
