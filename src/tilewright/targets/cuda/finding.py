"""Finds the GPU that the option ``device`` names, and what torch has set for it."""

import sys
from typing import Any

from tilewright.errors import DeviceError, needing
from tilewright.targets.cuda.gpus import GPUS
from tilewright.targets.gpu.replay import DriverError

_NO_GPU = 'with no GPU, device="sim" runs the kernels, and emit() writes them out'


def torch_cuda() -> Any:
    """``torch.cuda``, if the caller is using it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def torch_has_cuda() -> bool:
    return bool(sys.modules["torch"].cuda.is_available())


def allows_tf32() -> bool:
    """It follows ``torch.set_float32_matmul_precision`` and ``allow_tf32``."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.backends.cuda.matmul.fp32_precision == "tf32"


def find_gpu(device: str | None) -> Any:
    with needing("cuda", "running on a GPU"):
        from tilewright.targets.cuda.driver import open_gpu

    index = (device or "").partition(":")[2] or (cuda.current_device() if (cuda := torch_cuda()) else 0)
    try:
        gpu = open_gpu(int(index))
    except DriverError as error:
        raise DeviceError(f"{error}; {_NO_GPU}") from None
    if gpu.arch not in GPUS:
        raise DeviceError(f"the GPU is an {gpu.arch}, and the architectures are {', '.join(GPUS)}\n  hint: {_NO_GPU}")
    return gpu
