"""What a device has, of all that a kernel might use. An emitted program has a copy of this file."""

from typing import NamedTuple


class Features(NamedTuple):
    """The defaults are those of ``portable``, which the drivers for desktops all exceed."""

    #: The threads in a subgroup, if that can be fixed and they can exchange values; or else 1.
    subgroup: int = 1
    most_threads: int = 128
    shared_bytes: int = 16 << 10
    #: The most bytes in a binding, what its start must be a multiple of, and the most that a kernel may have.
    binding_bytes: int = 128 << 20
    alignment: int = 256
    most_bindings: int = 24
    #: The widths in bits, below 32, that a buffer's elements may have.
    storage: tuple[int, ...] = ()
    has_halves: bool = False
    has_doubles: bool = False
    adds_floats_atomically: bool = False
    #: The widths of the floats whose denormals it can be told to keep, and that it can be told to round to the nearest.
    denormals: tuple[int, ...] = ()
    rounding: tuple[int, ...] = ()
    #: The rows, columns and terms of its cooperative product of f16, with f32 sums.
    matrix: tuple[int, ...] = ()
    #: Whether it is the CPU in disguise, whose shared memory is no quicker than any other.
    is_cpu: bool = False

    def lacks(self, wanted: "Features") -> list[str]:
        """The fields in which this falls short."""
        short = [x for x in _LIMITS if getattr(self, x) < getattr(wanted, x)]
        short += [
            x for x in ("storage", "denormals", "rounding") if not set(getattr(wanted, x)) <= set(getattr(self, x))
        ]
        short += [x for x in ("subgroup", "matrix") if getattr(wanted, x) not in (getattr(self, x), 1, ())]
        return short + ["alignment"] * (self.alignment > wanted.alignment)


_LIMITS = "most_threads", "shared_bytes", "binding_bytes", "has_halves", "has_doubles", "adds_floats_atomically"
