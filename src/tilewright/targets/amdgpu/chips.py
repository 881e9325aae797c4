"""The architectures. The figures are from AMD's ISA manuals for CDNA 3 and RDNA 3, and from LLVM's AMDGPU back end."""

from typing import NamedTuple


class Chip(NamedTuple):
    name: str
    is_cdna: bool
    wave: int
    compute_units: int
    #: By file: the registers that a wave can name.
    registers: dict[str, int]
    #: Of a SIMD: the vector registers for all its waves, the step in which they are given out, and the most waves.
    vector_file: int
    granule: int
    most_waves: int
    #: The shared memory of four SIMDs.
    shared_pool: int
    #: How many scalar registers and literals one vector instruction can read.
    constant_bus: int
    #: The cycles until the result of a plain vector instruction can be used, and until a scalar one's can.
    vector_latency: int
    scalar_latency: int
    #: The scalar registers that the runtime fills, after which comes the block's number. A gfx1100 needs 16 in all.
    user_registers: int

    @property
    def mask_registers(self) -> int:
        return self.wave // 32

    def alignment(self, file: str, count: int) -> int:
        """Of a range of registers."""
        return min(count, 4) if file == "s" else min(count, 2) if self.is_cdna else 1

    def occupancy(self, vector_registers: int, shared_bytes: int, threads: int) -> int:
        """The waves that a SIMD can hold."""
        by_registers = self.vector_file // (-(-max(vector_registers, 1) // self.granule) * self.granule)
        by_memory = self.shared_pool // max(shared_bytes, 1) * threads // self.wave // 4
        return max(min(self.most_waves, by_registers, by_memory), 1)


#: The most that a block may have.
SHARED_BYTES, MOST_THREADS = 64 << 10, 1024
CHIPS = {
    "gfx942": Chip("gfx942", True, 64, 304, {"v": 256, "a": 256, "s": 102}, 512, 8, 8, 64 << 10, 1, 1, 1, 2),  # MI300X
    "gfx1100": Chip(
        "gfx1100", False, 32, 96, {"v": 256, "a": 0, "s": 106}, 1536, 24, 16, 128 << 10, 2, 5, 2, 15
    ),  # RX 7900 XTX
}
USUAL = "gfx942"
