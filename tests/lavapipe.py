"""The tests' Vulkan device, which `make vulkan` installs: Mesa's lavapipe, under Khronos's validation layer."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest

HOME = Path(__file__).parent.parent / ".vulkan"
IS_INSTALLED = (HOME / "installed").exists()
needs_lavapipe = pytest.mark.skipif(not IS_INSTALLED and not os.environ.get("CI"), reason="needs make vulkan")
ENVIRONMENT = {
    "VK_DRIVER_FILES": str(HOME / "share/vulkan/icd.d/lvp_icd.x86_64.json"),
    "VK_LAYER_PATH": str(HOME / "share/vulkan/explicit_layer.d"),
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_VALIDATION_VALIDATE_SYNC": "1",
}


def use():
    """Its C++ library is newer than the system's, and so must be loaded before torch is."""
    if IS_INSTALLED:
        os.environ.update(ENVIRONMENT)
        for name in "libstdc++.so.6", "libvulkan.so.1", "libVkLayer_khronos_validation.so":
            ctypes.CDLL(HOME / "lib" / name)


def validate(binary):
    command = [HOME / "bin/spirv-val", "--target-env", "vulkan1.1", "-"]
    done = subprocess.run(command, input=binary, capture_output=True, check=False)
    assert not done.returncode, done.stderr.decode()
