"""Each way in which threads are lowered. A complaint from Vulkan's validation layer fails the test."""

import ctypes

import pytest
from lavapipe import needs_lavapipe

from tilewright.targets.vulkan import artifact

VULKAN = {"target": "vulkan"}
SETUPS = {
    "lavapipe": VULKAN | {"arch": "native"},
    "as-a-gpu": VULKAN | {"arch": "native"},
    "portable": VULKAN | {"arch": "portable"},
    **{arch: {"target": "amdgpu", "arch": arch, "device": "sim"} for arch in ("gfx942", "gfx1100")},
}


@pytest.fixture(params=[pytest.param(x, marks=[] if x.startswith("gfx") else needs_lavapipe) for x in SETUPS])
def options(request, monkeypatch):
    if request.param == "as-a-gpu":
        features = artifact.features_for
        monkeypatch.setattr(artifact, "features_for", lambda x: (features(x)[0]._replace(is_cpu=False), "as a GPU"))
    return SETUPS[request.param]


@pytest.fixture(autouse=True)
def silent(capfd):
    yield
    ctypes.CDLL(None).fflush(None)
    assert "Validation" not in (said := "".join(capfd.readouterr())), said[:3000]
