"""Emitted folders, built and called as a user would."""

import copy
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import tilewright
from cpp.compilers import CLANG, GCC, SANITIZED, build, call, needs_raja, raja_flags, run, tool
from gpu.six import MODELS, load
from torch import nn, randint, randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tilewright as tw

POLICIES = ("sequential", "openmp")
FORMS = {
    "g++": ("openmp", GCC, str),
    "clang": ("openmp", CLANG, str),
    **{
        f"raja-{x}-{y}": ("raja", z, lambda x=x: f"-DTW_POLICY_{x.upper()} {raja_flags()}")
        for x in POLICIES
        for y, z in (("g++", GCC), ("clang", CLANG))
    },
}
EACH_FORM = [pytest.param(name, marks=[needs_raja] * name.startswith("raja")) for name in FORMS]


@pytest.mark.parametrize("form", EACH_FORM)
@pytest.mark.parametrize("name", MODELS)
def test_the_six_build_with_no_warning_and_match_eager(name, form, request, tmp_path):
    (model, keywords), (target, compiler, flags) = load(request, name, "f32"), FORMS[form]
    with torch.no_grad():
        inputs, expected = [x for x in keywords.values() if torch.is_tensor(x)], tree_leaves(model(**keywords))
    tw.compile(model, (), keywords, target=target).emit(tmp_path)
    build(
        tmp_path,
        tensors := [*inputs, *map(torch.zeros_like, expected)],
        compiler,
        f"-O2 -march=native -fopenmp {flags()}",
    )
    for ours, eagers in zip(call(tmp_path, tensors)[len(inputs) :], expected, strict=True):
        assert (ours - eagers).abs().max() <= 1e-4 * eagers.abs().max()
    (tmp_path / "model.weights").unlink()


class Small(nn.Module):
    """It has state, a lookup, Winograd's method, a sort, and sizes that fill no vector."""

    def __init__(self):
        super().__init__()
        self.table, self.conv, self.linear = nn.Embedding(11, 13), nn.Conv2d(64, 64, 3, padding=1), nn.Linear(29, 13)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, ids, image):
        self.calls += 1
        mixed = self.linear(self.conv(image).relu()).mean((0, 1))[:7] + self.table(ids) * self.calls
        return mixed.softmax(-1), mixed.sort().indices


@pytest.mark.parametrize("form", EACH_FORM)
def test_a_small_model_is_clean_under_the_sanitizers(form, tmp_path):
    model, ids, image, (target, compiler, flags) = Small(), randint(11, (7,)), randn(1, 64, 28, 29), FORMS[form]
    tw.compile(model, (ids, image), target=target).emit(tmp_path)
    assert "forward_direct" in (tmp_path / "model.cpp").read_text()
    build(
        tmp_path,
        [ids, image, *(outputs := copy.deepcopy(model)(ids, image))],
        compiler,
        f"{SANITIZED} -fopenmp {flags()}",
    )
    spiked = image.index_fill(3, torch.tensor([28]), 1e30).index_fill(2, torch.arange(20), 1)  # too hard for Winograd
    for threads, x in (1, image), (3, image), (2, spiked):
        expected = [(eager := copy.deepcopy(model))(ids, x), eager(ids, x)][1]
        assert_close(call(tmp_path, [ids, x, *outputs], threads)[2], expected[0].detach(), rtol=1e-3, atol=1e-4)
    for wrong in 11, -1, torch.iinfo(torch.int64).max, torch.iinfo(torch.int64).min:
        assert re.search("at table .* out of range", call(tmp_path, [torch.full_like(ids, wrong), image, *outputs]))


def test_sizes_at_run_time_with_no_openmp(tmp_path):
    model = nn.TransformerEncoderLayer(32, 2, 40, batch_first=True).eval()
    length = torch.export.Dim("length", max=90)
    tw.compile(
        model, randn(2, 20, 32), dynamic_shapes=({0: torch.export.Dim("new"), 1: length},), target="openmp"
    ).emit(tmp_path)
    build(tmp_path, [x := randn(3, 37, 32), x], CLANG, f"{SANITIZED} -march=native", (3, 37))
    assert_close(call(tmp_path, [x, x])[1], model(x).detach(), rtol=1e-4, atol=1e-4)
    build(tmp_path, [x, x], GCC, "-O0", (1, 91))
    assert "length must be" in call(tmp_path, [x, x])


def test_a_bad_file_of_weights_is_refused_and_new_weights_need_no_new_build(tmp_path):
    model, x, path = nn.Linear(8, 8), randn(2, 8), tmp_path / "model.weights"
    (program := tw.compile(model, x, target="openmp")).emit(tmp_path)
    build(tmp_path, [x, x], flags="-O0")
    tw.compile(nn.Linear(8, 9), x, target="openmp").emit(tmp_path / "other")
    whole, other = path.read_bytes(), (tmp_path / "other/model.weights").read_bytes()
    flipped = whole[:99] + bytes([whole[99] ^ 128]) + whole[100:]
    for data, words in (
        (whole[:-1], "cut"),
        (whole + b"\0", "damaged"),
        (flipped, "damaged"),
        (other, "not written"),
        (b"", "not written"),
    ):
        path.write_bytes(data)
        assert words in call(tmp_path, [x, x])
    path.unlink()
    assert "cannot be opened" in call(tmp_path, [x, x])
    model.weight.data.neg_()
    program.emit(tmp_path)
    assert_close(call(tmp_path, [x, x])[1], model(x).detach())
    assert "threads must be" in call(tmp_path, [x, x], threads=0)


class Named(nn.Module):
    NAMES = "class", 'a"b', "*/ x", "back\\", "line\nint", "??/", "é", "errno", "load", "forward_", "team", "0"

    def __init__(self):
        super().__init__()
        self.all = nn.ModuleDict({name: nn.Embedding(5, 3 + number) for number, name in enumerate(self.NAMES)})

    def forward(self, int, weights):
        return {name: layer(int + weights) for name, layer in self.all.items()}


def test_any_name_stays_text(tmp_path):
    model, ids = Named(), randint(2, (4,))
    tw.compile(model, (ids, ids), target="openmp").emit(tmp_path)
    build(tmp_path, tensors := [ids, ids, *(expected := [*model(ids, ids).values()])], flags="-O0")
    assert_close(call(tmp_path, tensors)[2:], [each.detach() for each in expected])
    assert (
        "all_errno_weight" in (text := (tmp_path / "model.cpp").read_text()) and str(Path(__file__).parent) not in text
    )


def test_layers_share_kernels_and_an_edited_file_is_kept(tmp_path):
    program = tw.compile(nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))), randn(8, 32), target="openmp")
    assert len(re.findall(r"^void \w+\(Team", text := program.ir("cpp"), re.M)) == 2
    assert text.count("#pragma omp parallel") == 1 and "constexpr Index columns = 32;" in text
    program.emit(tmp_path)
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(tw.Error, match="has been edited"):
        program.emit(tmp_path)
    for name in "class", "gamma", "EOF", "all":
        with pytest.raises(tw.Error, match="namespace"):
            program.emit(tmp_path / f"{name}.cpp")
    program.emit(tmp_path / "both/first.cpp")
    with pytest.raises(tw.Error, match="for another model"):
        program.emit(tmp_path / "both/second.cpp")


def test_an_input_of_any_size_is_written_in_place(tmp_path):
    tw.compile(lambda x: x.mul_(2).sum(), randn(9), dynamic_shapes=({0: torch.export.Dim("n")},), target="openmp").emit(
        tmp_path
    )
    build(tmp_path, tensors := [x := randn(21), torch.zeros(())], flags="-O0", sizes=[21])
    assert_close(call(tmp_path, tensors), [x * 4, x.sum() * 4])


@pytest.mark.parametrize("target", ["openmp", pytest.param("raja", marks=needs_raja)])
def test_the_example_calls_a_network_from_each_cell_of_a_parallel_loop(target, tmp_path):
    example = shutil.copytree(Path(__file__).parents[2] / "examples/surrogate", tmp_path / "example")
    run([sys.executable, "train.py", target], example)
    run([tool("cmake"), "-B", "build"], example)
    run(["cmake", "--build", "build"], example)
    error = re.search(r"largest difference: (\S+)", run([example / "build/heat"], example))[1]
    assert 0 < float(error) < 0.01


@pytest.mark.skipif("RAJA_CUDA_DIR" not in os.environ, reason="needs RAJA_CUDA_DIR, a RAJA with CUDA, and nvcc")
@pytest.mark.parametrize("name", ["small", *MODELS])
def test_nvcc_builds_the_cuda_policy(name, request, tmp_path):
    small = Small(), {"ids": randint(11, (7,)), "image": randn(1, 64, 28, 29)}
    model, keywords = small if name == "small" else load(request, name, "f32")
    tw.compile(model, (), keywords, target="raja").emit(tmp_path)
    run(
        [
            "cmake",
            ".",
            "-DMODEL_POLICY=cuda",
            f"-DRAJA_DIR={os.environ['RAJA_CUDA_DIR']}",
            "-DCMAKE_CUDA_ARCHITECTURES=80",
        ],
        tmp_path,
    )
    assert "warning" not in run(["cmake", "--build", "."], tmp_path)
    (tmp_path / "model.weights").unlink()


@pytest.mark.parametrize("schedule", ["static", "dynamic,4", "guided", "runtime"])
def test_upstream_verifies_the_omp_stage(schedule):
    model = nn.ModuleList([Small(), nn.LSTM(13, 8)])
    arguments = randint(11, (7,)), randn(1, 64, 28, 29)
    text = tw.compile(
        lambda *x: model[1](model[0](*x)[0].repeat(6, 1)), arguments, target="openmp", omp_schedule=schedule
    ).ir("omp")
    done = subprocess.run([tool("mlir-opt-22"), "-"], input=text, capture_output=True, text=True)
    assert not done.returncode, done.stderr[:2000]
    main = re.search(r"func\.func @main.*?\n  }\n", done.stdout, re.S)[0]
    assert main.count("omp.parallel") == 1 and f"omp.wsloop schedule({schedule.partition(',')[0]}" in done.stdout


def test_the_raja_stage_is_read_back_and_lowered(tmp_path):
    text = tw.compile(Small(), (randint(11, (7,)), randn(1, 64, 28, 29)), target="raja").ir("raja")
    assert {*re.findall(r'"raja\.(\w+)', text)} == {
        "range",
        "layout",
        "view",
        "forall",
        "kernel",
        "yield",
        "reducer",
        "reduce",
        "get",
    }
    status, lowered, said = tilewright("opt --convert-raja-to-scf", text)
    assert not status and "raja." not in lowered, said
    assert not subprocess.run([tool("mlir-opt-22"), "-o", os.devnull, "-"], input=lowered, text=True).returncode


def test_the_command_writes_a_folder_and_a_saved_program_keeps_its_target(tmp_path):
    tw.compile(nn.Linear(3, 4), randn(2, 3), target="openmp", omp_schedule="static, 2").save(tmp_path / "m.tw")
    assert not tilewright(f"compile {tmp_path}/m.tw --emit cpp -o {tmp_path}/out/net.cpp").status
    assert "schedule(static, 2)" in (tmp_path / "out/net.cpp").read_text() and (tmp_path / "out/net.weights").exists()
    with pytest.raises(tw.Error, match="omp_schedule must be"):
        tw.compile(torch.relu, randn(3), target="openmp", omp_schedule="auto,3")
