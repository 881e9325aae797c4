"""What each thread did and when, for Perfetto."""

import os

from tilewright.ir.locations import describe
from tilewright.kernels.sim.machine import Machine
from tilewright.runtime.perfetto import Slice, write_slices


def write_trace(machine: Machine, path: str | os.PathLike[str]) -> None:
    """A process for each core, and a track for each thread."""
    slices, hertz = [], machine.speeds.hertz
    for core, track, op, start, cycles in machine.slices or []:
        name, details = op.name.removeprefix("ttkernel."), {"cycles": round(cycles), "source": describe(op.location)}
        slices.append(Slice(f"core {core}", track, name, start / hertz, cycles / hertz, details))
    write_slices(path, slices)
