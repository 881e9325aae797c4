"""Replays a finished program, and refuses one that would not run.

It shares only the table of what ops demand with the planner. It reads the IR and not the plan, and has its own
allocator, in real addresses. What it sees on the way is what the report shows.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import gt
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.errors import InvalidIRError
from tilewright.ir import ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp
from tilewright.ir.locations import at
from tilewright.ir.passes import Pass
from tilewright.ir.ttnn import DRAM, TTNN_CALLS, held_of
from tilewright.targets.tenstorrent.buffers import RESULT, Buffer, DeviceLaunch, l1_capacity, most_shards
from tilewright.targets.tenstorrent.choices import l1_limit
from tilewright.targets.tenstorrent.demands import Refusal, site_of
from tilewright.targets.tenstorrent.memory.lifetimes import is_transient, is_view
from tilewright.targets.tenstorrent.options import CardOptions


@dataclass(order=True)
class Allocation:
    """Addresses count from the bottom of what the firmware leaves."""

    address: int
    size: int
    #: The launches that it lasts from, and up to.
    start: int
    end: int = field(compare=False)
    op: Operation = field(compare=False)
    buffer: Buffer = field(compare=False)


class Launch(NamedTuple):
    op: Operation
    #: None for a call of the host's.
    kernel: DeviceLaunch | None
    #: The bytes of a core's L1 that tensors hold meanwhile.
    held: int

    @property
    def l1_bytes(self) -> int:
        return self.held + (self.kernel.scratch if self.kernel else 0)


class Replay:
    def __init__(self, function: func.FuncOp, chip: Chip, limit: int) -> None:
        self.launches: list[Launch] = []
        self.allocations: list[Allocation] = []
        #: The most at one time, counting a kernel's scratch until the next launch as ttnn's graph capture does.
        self.peak = self._scratch = 0
        self._chip, self._top, self._spare = chip, l1_capacity(chip), l1_capacity(chip) - limit
        self._in_l1: list[Allocation] = []
        self._held = 0
        #: For each value so far, the one that owns its buffer.
        self._owners: dict[SSAValue, SSAValue] = {argument: argument for argument in function.args}
        self._live: dict[SSAValue, Allocation | None] = dict.fromkeys(function.args)
        self._overwritten: set[SSAValue] = set()
        for op in function.body.block.ops:
            self._replay(op)

    def _fail(self, op: Operation, problem: str) -> InvalidIRError:
        return InvalidIRError(f"the memory plan is wrong: {op.name}{at(op.location)} {problem}")

    def _replay(self, op: Operation) -> None:
        for value in op.operands:
            if value not in self._owners:
                raise self._fail(op, "comes before its operand")
            if self._owners[value] in self._overwritten:
                raise self._fail(op, "uses a tensor that has been overwritten")
            if self._owners[value] not in self._live:
                raise self._fail(op, "uses a tensor that has been freed")
        self._owners |= {result: result for result in op.results}
        if isinstance(op, ttnn.Deallocate):
            if not is_transient(owner := self._owners[op.operands[0]]):
                raise self._fail(op, "frees a tensor that the next call needs")
            self._free(self._live.pop(owner))
        elif is_view(op):
            if held_of(op.results[0]) != held_of(op.operands[0]):
                raise self._fail(op, "is a view, and is not held as its operand is")
            self._owners[op.results[0]] = self._owners[op.operands[0]]
        elif isinstance(op, ttnn.ON_HOST):
            self._live[op.results[0]] = None
        elif isinstance(op, TableOp):
            self._live[op.results[0]] = self._call(op)
            if isinstance(op, ttnn.IN_PLACE):
                self._overwritten.add(self._owners[op.operands[0]])
        elif isinstance(op, func.ReturnOp):
            kept = {self._owners[value] for value in op.operands}
            for value in self._live:
                if is_transient(value) and held_of(value) and value not in kept:
                    assert isinstance(value.owner, Operation)
                    raise self._fail(value.owner, "makes a tensor that is never freed")
        else:
            self._live |= dict.fromkeys(op.results)
            self.launches.append(Launch(op, None, self._held))

    def _call(self, op: TableOp) -> Allocation | None:
        site, own = site_of(op, self._chip), dict[int | str, Allocation]()
        if site.out and any(map(gt, site.out.place[1:], most_shards(site.out.place.kind, self._chip))):
            raise self._fail(op, f"has its result in {site.out.place}, which {self._chip.name} lacks the cores for")
        try:
            kernels = site.kernels()
        except Refusal as refusal:
            raise self._fail(op, f"cannot have its tensors where they are: {refusal}") from None
        # Alone, an op may need more than the user's cap.
        spare = 0 if not self._in_l1 and (not site.out or site.out.place == DRAM) else self._spare
        for kernel in kernels:
            self._require_free(op, kernel.headroom, spare)
            if (out := kernel.writes) and out.place != DRAM and out.name not in own and isinstance(out.name, str):
                own[out.name] = self._allocate(op, out)
            self._require_free(op, kernel.scratch, spare)
            self.launches.append(Launch(op, kernel, self._held))
            self.peak = max(self.peak, self._held + max(self._scratch, kernel.scratch))
            self._scratch = self._scratch if kernel.is_transfer else kernel.scratch
            for each in kernel.frees:
                self._free(own.pop(each.name, None))
        result = own.pop(RESULT, None)
        for temporary in own.values():
            self._free(temporary)
        return result

    def _require_free(self, op: Operation, size: int, spare: int) -> None:
        if self._in_l1 and size > (free := self._in_l1[0].address - spare):
            raise self._fail(op, f"needs {size:,} bytes of scratch, and {max(free, 0):,} are free below the tensors")

    def _allocate(self, op: Operation, buffer: Buffer) -> Allocation:
        size, ceiling = buffer.l1_bytes(self._chip), self._top
        for each in reversed(self._in_l1):
            if ceiling - (each.address + each.size) >= size:
                break
            ceiling = each.address
        if ceiling < size:
            raise self._fail(op, f"needs {size:,} bytes of L1 in one piece, and no free space is so large")
        self.allocations.append(Allocation(ceiling - size, size, len(self.launches), -1, op, buffer))
        insort(self._in_l1, self.allocations[-1])
        self._held += size
        return self.allocations[-1]

    def _free(self, allocation: Allocation | None) -> None:
        if allocation:
            self._in_l1 = [each for each in self._in_l1 if each is not allocation]
            allocation.end, self._held = len(self.launches), self._held - allocation.size


def replay(function: func.FuncOp, options: CardOptions) -> Replay:
    return Replay(function, options.chip, l1_limit(options))


class CheckPlan(Pass):
    """Replays the allocator, and fails if the plan does not fit."""

    name = "check-plan"
    takes = TTNN_CALLS
    options: CardOptions

    def apply_to(self, function: func.FuncOp) -> None:
        replay(function, self.options)
