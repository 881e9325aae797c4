"""What is particular to Vulkan: its modules, its limits and its runtime."""

import ctypes.util
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import report
from gpu.cases import Gated
from lavapipe import HOME, needs_lavapipe, validate
from threads import grammar
from threads.judges import assert_right, kernels_of
from torch import nn, randint, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw
from tilewright.targets.vulkan import artifact
from tilewright.targets.vulkan.features import Features

pytestmark = needs_lavapipe
VULKAN = {"target": "vulkan"}


def gpu():
    return artifact.VulkanDevice(None).find()


@pytest.fixture
def pretend(monkeypatch):
    def change(**fields):
        monkeypatch.setattr(artifact, "features_for", lambda _: (gpu().features._replace(**fields), "pretended"))

    return change


def disassembled(binary):
    return subprocess.run([HOME / "bin/spirv-dis", "-"], input=binary, capture_output=True, check=True).stdout.decode()


def capabilities(program):
    return {x for each in kernels_of(program) for x in re.findall(r"OpCapability (\w+)", disassembled(each.binary))}


def python(script, *arguments, **environment):
    """In a process that finds lavapipe as a user's would."""
    environment = os.environ | {"LD_LIBRARY_PATH": str(HOME / "lib")} | environment
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert not done.returncode, done.stderr
    return done.stdout


def test_the_numbers_are_the_grammars():
    assert json.loads(grammar.NUMBERS.read_text()) == grammar.numbers(), "run python tests/threads/grammar.py"


def test_both_judges_can_object(capfd):
    from tilewright.targets.vulkan.physical import vk

    (kernel,) = kernels_of(tw.compile(torch.neg, (randn(4),), **VULKAN))
    with pytest.raises(AssertionError):
        validate(kernel.binary[:-4])
    vk.vkDestroySampler(gpu().device, vk.vkCreateSampler(gpu().device, vk.VkSamplerCreateInfo(minLod=2.0), None), None)
    ctypes.CDLL(None).fflush(None)
    assert "Validation" in "".join(capfd.readouterr())


def test_it_uses_what_the_device_has_and_nothing_else(pretend):
    def function(a, b, index):
        return (a @ a).softmax(1), b + 1, a[0].float().index_add(0, index, a[1].float())

    args, loose = (randn(64, 64).half() / 8, randint(9, (7,)).char(), randint(64, (64,))), {"rtol": 1e-2, "atol": 1e-3}
    assert capabilities(assert_right(VULKAN | {"arch": "portable"}, function, *args, **loose)) == {
        "Shader",
        "SignedZeroInfNanPreserve",
    }
    pretend(is_cpu=False)
    wanted = {
        "CooperativeMatrixKHR",
        "Float16",
        "GroupNonUniformShuffle",
        "StorageBuffer8BitAccess",
        "AtomicFloat32AddEXT",
    }
    assert wanted <= capabilities(assert_right(VULKAN, function, *args, **loose))


@pytest.mark.parametrize("alignment", [16, 256])
def test_a_tensor_that_exceeds_a_binding_is_split(alignment, pretend):
    pretend(binding_bytes=4096, alignment=alignment)
    model = nn.Sequential(nn.Embedding(100, 36), nn.Linear(36, 90))
    program = assert_right(VULKAN, model, torch.arange(100).flip(0)[None])
    assert max(count for each in kernels_of(program) for count in each.facts["pieces"]) > 4
    program = tw.compile(model, (randint(100, (2, 3)),), dynamic_shapes=({1: Dim("length")},), **VULKAN)
    for length in 3, 40, 2:
        assert_close(program(ids := randint(100, (2, length))), model(ids).detach())


def test_a_grid_may_be_longer_than_one_dispatch():
    assert_right(VULKAN, lambda x: x + 1, torch.arange(9e6))


def test_a_program_for_a_better_device_is_refused(pretend):
    pretend(subgroup=64, shared_bytes=1 << 20)
    with pytest.raises(tw.Error, match=r"falls short of the program in shared_bytes, subgroup\n.*portable"):
        tw.compile(torch.neg, (x := randn(4),), **VULKAN)(x)
    assert not gpu().features.lacks(Features())


def test_upstream_mlir_reads_the_dialect(pretend):
    pretend(is_cpu=False)
    text = tw.compile(lambda a: (a @ a).float().softmax(1), (randn(70, 70).half(),), **VULKAN).ir("spirv")
    done = subprocess.run(["mlir-opt-22"], input=text, text=True, capture_output=True, check=False)
    assert not done.returncode, done.stderr[:2000]
    assert "spirv.module Logical Vulkan" in done.stdout


def test_an_emitted_folder_runs_its_combined_module_alone(tmp_path):
    model, x = nn.Sequential(Gated(), nn.LayerNorm(72), nn.Linear(72, 5)), randn(3, 40)
    (program := tw.compile(model, (x,), **VULKAN)).emit(tmp_path)
    validate(whole := next(tmp_path.glob("model_*.spv")).read_bytes())
    text, parts = disassembled(whole), [path.read_bytes() for path in tmp_path.glob("kernels/*.spv")]
    assert text.count("OpEntryPoint") == len(parts) == len(kernels_of(program)) > 1
    assert text.count("BuiltIn WorkgroupId") == text.count("OpTypeFloat 32") == 1
    np.save(tmp_path / "x.npy", x)
    script = (
        "import os, sys, numpy as np; os.chdir(sys.argv[1]); sys.modules['tilewright'] = None; from model import Model"
    )
    assert not python(f"{script}; np.save('y.npy', Model()(np.load('x.npy'))[0])", tmp_path)
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x).detach())


def test_the_combiner_keeps_one_of_two_equal_functions_and_renames_a_different_one():
    from tilewright.targets.vulkan.spirv.binary import binary
    from tilewright.targets.vulkan.spirv.combine import combine

    def module(function):
        made = tw.compile(function, (torch.ones(9),), **VULKAN)._artifact
        return made.recipe.combined(made.module())[0]

    whole, names = combine(map(module, (torch.neg, torch.exp, torch.neg)))
    assert [each["map_0"] for each in names] == ["map_0", "map_0_1", "map_0"]
    validate(binary(whole))


def test_bench_and_tune():
    profile = report("bench examples/model.mlir --target vulkan --profile --rounds 2")
    assert profile["runtimes"]["tilewright"]["median_ms"] > 0
    assert_right(VULKAN | {"tune": 2}, nn.Linear(40, 72), randn(24, 40))


def test_a_lost_device_says_what_to_do(monkeypatch):
    from tilewright.targets.vulkan.physical import vk

    def lose(*_):
        raise vk.VkErrorDeviceLost

    program = tw.compile(torch.neg, (x := randn(4),), **VULKAN)
    monkeypatch.setattr(gpu(), "_is_lost", False)
    monkeypatch.setattr(vk, "vkQueueSubmit", lose)
    for _ in range(2):
        with pytest.raises(tw.Error, match=r"device is lost\n  hint: start the process again"):
            program(x)


CALL = """
import sys, numpy as np, tilewright as tw
exec(sys.argv[1])
source = "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {"
source += "%y = stablehlo.abs %x : tensor<4xf32>\\nreturn %y : tensor<4xf32>}"
program = tw.compile(source, target="vulkan", device=sys.argv[2])
assert "spirv.module" in program.ir("spirv")
try:
    program(np.ones(4, np.float32))
except tw.Error as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("setup", "device", "environment", "words"),
    [
        ("sys.modules['vulkan'] = None", "vulkan", {}, r"\[vulkan\]"),
        ("", "vulkan", {"LD_LIBRARY_PATH": ""}, "no Vulkan loader.*\n.*libvulkan1"),
        ("", "vulkan", {"VK_DRIVER_FILES": "absent.json"}, "no Vulkan driver.*\n.*lavapipe"),
        ("", "vulkan:3", {}, "no Vulkan device 3: 0 is llvmpipe"),
    ],
)
def test_with_nothing_to_run_on_it_compiles_and_a_call_says_what_to_do(setup, device, environment, words):
    if "loader" in words and ctypes.util.find_library("vulkan"):
        pytest.skip("the system has a loader")
    assert re.search(words, python(CALL, setup, device, **environment))
