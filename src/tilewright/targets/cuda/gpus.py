"""The architectures, each by its best-known GPU. The figures are from NVIDIA's data sheets and programming guide."""

from typing import NamedTuple


class Architecture(NamedTuple):
    multiprocessors: int
    #: For one of them: its shared memory, and its dense operations on halves in a cycle.
    shared_bytes: int
    half_flops: int
    #: The most that share a product's tile.
    warps: int


GPUS = {
    "sm_80": Architecture(108, 164 << 10, 2048, 4),  # A100
    "sm_86": Architecture(84, 100 << 10, 1024, 4),  # A40
    "sm_89": Architecture(142, 100 << 10, 1024, 4),  # L40S
    "sm_90": Architecture(132, 228 << 10, 4096, 8),  # H100
    "sm_100": Architecture(148, 228 << 10, 8192, 8),  # B200
    "sm_103": Architecture(148, 228 << 10, 8192, 8),  # B300
    "sm_120": Architecture(188, 100 << 10, 1024, 4),  # RTX PRO 6000
    "sm_121": Architecture(48, 100 << 10, 1024, 4),  # GB10
}
USUAL = "sm_90"


def has_dependent_launch(arch: str) -> bool:
    """Whether a kernel may start before the last has ended. Each then waits for that itself."""
    return int(arch.removeprefix("sm_")) >= 90
