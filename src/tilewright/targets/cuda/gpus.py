"""The architectures, each by its best-known GPU. The figures are from NVIDIA's data sheets and programming guide."""

#: Multiprocessors; and for one of them, KiB of shared memory, dense operations on halves in a cycle, and the most warps
#: that share a product's tile.
GPUS = {
    "sm_80": (108, 164, 2048, 4),  # A100
    "sm_86": (84, 100, 1024, 4),  # A40
    "sm_89": (142, 100, 1024, 4),  # L40S
    "sm_90": (132, 228, 4096, 8),  # H100
    "sm_100": (148, 228, 8192, 8),  # B200
    "sm_103": (148, 228, 8192, 8),  # B300
    "sm_120": (188, 100, 1024, 4),  # RTX PRO 6000
    "sm_121": (48, 100, 1024, 4),  # GB10
}
USUAL = "sm_90"


def has_dependent_launch(arch: str) -> bool:
    return int(arch.removeprefix("sm_")) >= 90
