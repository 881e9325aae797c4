"""Simulates a program from start to end, and checks what it leaves behind."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir import ttkernel
from tilewright.ir.chips import Chip
from tilewright.kernels.sim import scheduler
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.machine import Machine
from tilewright.kernels.sim.signals import check_mail_at_exit
from tilewright.kernels.tensors import from_pages
from tilewright.runtime.arrays import Array
from tilewright.runtime.perfetto import write_slices

STEP_LIMIT = 2_000_000


@dataclass(frozen=True)
class Outcome:
    #: As f32, or as int32.
    results: list[Array]
    cycles: int
    seconds: float


def _finish(machine: Machine, seed: int, step_limit: int) -> list[Array]:
    with np.errstate(all="ignore"):
        scheduler.run(machine, seed, step_limit)
    for core in machine.cores:
        core.dst.check_at_exit()
        check_mail_at_exit(core)
        for cb in core.buffers.values():
            cb.check_at_exit()
    results = []
    for x in machine.tensors.values():
        if x.result is None:
            continue
        if len(missing := np.flatnonzero(~x.result.is_written.reshape(x.pages, -1).all(1))):
            message = f"{len(missing):,} of the {x.pages:,} pages of {x.name} are not written whole, from {missing[0]}"
            raise Hazard.UNWRITTEN_RESULT.at(x.op, message)
        with np.errstate(all="ignore"):
            results.append(from_pages(x.paged, x.data.reshape(x.pages, -1)))
    return results


def simulate(
    program: ttkernel.Op,
    chip: Chip,
    inputs: Sequence[Array],
    *,
    seed: int = 0,
    step_limit: int = STEP_LIMIT,
    trace: str | os.PathLike[str] | None = None,
    say: Callable[[str], None] = print,
) -> Outcome:
    """Raises a `KernelError` at the first hazard."""
    machine = Machine(program, chip, inputs, say, traced=trace is not None)
    try:
        results = _finish(machine, seed, step_limit)
    finally:
        if trace is not None:
            write_slices(trace, machine.slices or [])
    if not all(np.isfinite(each).all() for each in results):
        # Poison reads as NaN. If a run without it gives other results, then they depend on what no one wrote.
        clean = _finish(Machine(program, chip, inputs, lambda _: None, poisoned=False), seed, step_limit)
        outputs = [x for x in machine.tensors.values() if x.result]
        for x, with_poison, without in zip(outputs, results, clean, strict=True):
            if not np.array_equal(with_poison, without, equal_nan=True):
                what = "this reduction takes in" if machine.suspect else f"{x.name} depends on"
                hint = "fill it first: fill_padding does that for a tile at a tensor's edge, and fill_page for a page"
                hint += "; a page that was popped counts as unwritten"
                message = f"{what} padding, or other values that nothing has written"
                raise Hazard.PADDING_LEAK.at(machine.suspect or x.op, message, hint=hint)
    cycles = round(max(t.cycle for core in machine.cores for t in core.threads))
    return Outcome(results, cycles, cycles / machine.speeds.hertz)
