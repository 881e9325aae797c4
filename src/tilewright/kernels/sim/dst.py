"""The Dst register, which math fills and hands to the packer, a part at a time."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from tilewright.ir import ttkernel
from tilewright.ir.ttkernel import MATH, PACK
from tilewright.kernels.sim.actors import Actor, Stamp, Waiting
from tilewright.kernels.sim.formulas import to_bf16
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.memory import LINE, History
from tilewright.runtime.arrays import Array

_CLOSERS = {MATH: "tile_regs_commit", PACK: "tile_regs_release"}


class Tile(NamedTuple):
    values: Array
    #: The dimension, if it is the result of a reduction.
    reduced: str | None = None


class DstSection(History):
    """The tiles of Dst that one ``tile_regs_acquire`` gives to math."""

    def __init__(self) -> None:
        super().__init__("a tile of Dst")
        self.tiles: dict[int, Tile] = {}
        #: A block call's tiles, which pass through Dst a few at a time.
        self.block: Array | None = None
        self.committed: Stamp | None = None


class Dst:
    def __init__(self, thread: ttkernel.Op) -> None:
        self.size, self.is_wide = ttkernel.dst_tiles(thread), thread["fp32_dest_acc"]
        self.in_turn = 1 if thread["dst_full_sync"] else 2
        self.commits = self.releases = 0
        #: By the number of commits before it.
        self.parts: defaultdict[int, DstSection] = defaultdict(DstSection)
        self.released: dict[int, Stamp] = {}
        #: The calls by which math and pack hold their parts, and math's last commit.
        self.held: dict[str, Operation] = {}
        self.last_commit: Operation = thread

    def part(self, t: Actor, role: str) -> DstSection:
        if role not in self.held:
            opener = "tile_regs_acquire" if role == MATH else "tile_regs_wait"
            raise t.fault(Hazard.DST_MISUSE, f"calls {t.op.word()} without holding Dst", hint=f"call {opener} first")
        return self.parts[self.commits if role == MATH else self.releases]

    def find(self, t: Actor, part: DstSection, index: int, writes: bool = False) -> Tile | None:
        if not 0 <= index < self.size:
            hint = "Dst has 16 tiles; fp32_dest_acc halves that, and so does leaving dst_full_sync off"
            raise t.fault(Hazard.DST_OVERFLOW, f"uses tile {index} of Dst, which gives {self.size} at once", hint=hint)
        part.touch(t, index * LINE, (index + 1) * LINE, writes)
        return part.tiles.get(index)

    def read(self, t: Actor, part: DstSection, index: int) -> Tile:
        if (tile := self.find(t, part, index)) is None:
            raise t.fault(Hazard.UNINITIALIZED_READ, f"reads tile {index} of Dst, which nothing has written yet")
        return tile

    def write(self, t: Actor, part: DstSection, index: int, values: Array, reduced: str | None = None) -> None:
        self.find(t, part, index, writes=True)
        part.tiles[index] = Tile(values if self.is_wide or values.dtype == np.int32 else to_bf16(values), reduced)

    def _require_not_held(self, t: Actor, role: str) -> None:
        if (earlier := self.held.get(role)) is not None:
            what = f"calls {t.op.word()} while it holds Dst"
            raise t.fault(Hazard.DST_MISUSE, what, (earlier, "it took Dst here"), hint=f"call {_CLOSERS[role]} first")

    def until_released(self, t: Actor) -> Waiting | None:
        self._require_not_held(t, MATH)
        return Waiting("the packer to release Dst", [PACK]) if self.commits - self.releases == self.in_turn else None

    def until_committed(self, t: Actor) -> Waiting | None:
        self._require_not_held(t, PACK)
        return Waiting("math to commit Dst", [MATH]) if self.commits == self.releases else None

    def acquire(self, t: Actor) -> None:
        t.acquire(self.released.pop(self.commits - self.in_turn, None))
        self.held[MATH] = t.op

    def commit(self, t: Actor) -> None:
        self.part(t, MATH).committed = t.release()
        self.commits, self.last_commit = self.commits + 1, t.op
        del self.held[MATH]

    def wait(self, t: Actor) -> None:
        self.held[PACK] = t.op
        t.acquire(self.part(t, PACK).committed)

    def release(self, t: Actor) -> None:
        self.part(t, PACK)
        del self.parts[self.releases], self.held[PACK]
        self.released[self.releases], self.releases = t.release(), self.releases + 1

    def check_at_exit(self) -> None:
        for role, op in self.held.items():
            raise Hazard.DST_MISUSE.at(op, "the kernel ends while this holds Dst", hint=f"call {_CLOSERS[role]}")
        if self.commits > self.releases:
            hint = "call tile_regs_wait and tile_regs_release"
            raise Hazard.DST_MISUSE.at(self.last_commit, "the packer never takes what this commits", hint=hint)
