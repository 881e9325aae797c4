"""Objects for each model of CPU, linked from C: run here where this CPU can, and under QEMU for Arm."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from commands import tilewright
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.targets.cpu.machine import host, lacking, machine_for

# It reads each tensor from the file of that number, and writes it back after two calls.
DRIVER = r"""
#include "net.h"
static void *tensor(int number, size_t bytes, void *data) {
    char name[16];
    sprintf(name, "%d", number);
    FILE *file = fopen(name, data ? "wb" : "rb");
    if (data) fwrite(data, 1, bytes, file);
    else if (fread(data = malloc(bytes + 1), 1, bytes, file) != bytes) abort();
    fclose(file);
    return data;
}
int main(void) {
    size_t sizes[] = {SIZES};
    void *t[sizeof sizes / sizeof *sizes];
    int count = sizeof sizes / sizeof *sizes;
    net_instance net;
    for (int n = 0; n < count; n++) t[n] = tensor(n, sizes[n], NULL);
    int status = net_open(&net, "net.weights", 3);
    for (int call = 0; call < 2 && !status; call++) status = net_run(&net, ARGUMENTS);
    net_close(&net);
    for (int n = 0; n < count; n++) tensor(n, sizes[n], t[n]);
    return status ? puts(net_error(status)), 1 : 0;
}
"""
QEMU = {"neon": "cortex-a72", "sve": "max,sve256=on", "sve512": "max,sve512=on"}


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def run_from_c(folder, tensors, emulated=None, extra=(), sizes=()):
    """The tensors afterwards, or the error's text."""
    arguments = ", ".join([*(f"t[{n}]" for n in range(len(tensors))), *extra])
    source = DRIVER.replace("SIZES", ", ".join(str(each.nbytes) for each in tensors)).replace("ARGUMENTS", arguments)
    source = source.replace("net_run(&net,", f"net_run_sized(&net, {', '.join(map(str, sizes))},") if sizes else source
    (folder / "main.c").write_text(source)
    for number, each in enumerate(tensors):
        each.numpy().tofile(folder / str(number))
    compiler = [tool("aarch64-linux-gnu-gcc"), "-static"] if emulated else [tool("cc")]
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pthread", "-lm"]
    subprocess.run([*compiler, "main.c", "net.o", *flags], cwd=folder, check=True)
    emulator = [tool("qemu-aarch64"), "-cpu", emulated] if emulated else []
    ended = subprocess.run([*emulator, "./a.out"], cwd=folder, capture_output=True, text=True, check=False)
    assert ended.returncode in (0, 1), ended.stderr
    read = (np.fromfile(folder / str(n), each.numpy().dtype).reshape(each.shape) for n, each in enumerate(tensors))
    return ended.stdout.strip() or list(map(torch.from_numpy, read))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3, 4, groups=64))
        self.words, self.layer = nn.Embedding(9, 64), nn.TransformerEncoderLayer(64, 2, 70, activation="gelu")

    def forward(self, image, ids):
        patches = self.convolutions(image).flatten(2).permute(2, 0, 1)
        return self.layer(torch.cat([patches, self.words(ids)])).sin()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    torch.manual_seed(0)
    model, args = Mixed().eval(), (randn(1, 3, 28, 28), torch.randint(9, (5, 1)))
    tw.compile(model, args).save(path := tmp_path_factory.mktemp("mixed") / "mixed.tw")
    return path, args, model(*args).detach()


@pytest.mark.sample("x86-64", "avx512", "neon", "sve")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("x86-64", r"mulps.*%xmm"),
        ("avx2", r"vfmadd\d+ps.*%ymm"),
        ("avx512", r"vfmadd\d+ps.*%zmm"),
        ("neon", r"fmla\s+v\d+\.4s"),
        ("sve", r"fmla\s+z\d+\.s"),
        ("sve512", r"fmla\s+z\d+\.s"),
    ],
)
def test_each_cpu_gets_vector_code_and_the_right_values(mixed, tmp_path, cpu, instruction):
    path, args, expected = mixed
    assert len(re.findall(instruction, tilewright(f"compile {path} --cpu {cpu} --emit asm").out)) > 100
    if host().architecture != "x86_64" or (cpu not in QEMU and lacking(machine_for(cpu))):
        pytest.skip("only the assembly was checked")
    assert tilewright(f"compile {path} --cpu {cpu} --emit object -o {tmp_path}/net.o").status == 0
    tensors = [*args, torch.zeros_like(expected)]
    assert_close(run_from_c(tmp_path, tensors, QEMU.get(cpu))[-1], expected, rtol=0, atol=2e-5)
    for other in {"sve": ["cortex-a72", "max,sve512=on"]}.get(cpu, []):
        assert run_from_c(tmp_path, tensors, other) == "this CPU cannot run code for sve"


@pytest.mark.parametrize("cpu", ["native", "neon"])
def test_an_object_takes_its_sizes_at_run_time(tmp_path, cpu):
    model = nn.TransformerEncoderLayer(32, 2, 40, batch_first=True).eval().requires_grad_(False)
    dims = {0: torch.export.Dim("batch", min=1, max=4), 1: torch.export.Dim("length", min=1)}
    tw.compile(model, (randn(1, 5, 32),), dynamic_shapes=(dims,), cpu=cpu).emit(tmp_path / "net.o", "object")
    for shape, sizes in ((1, 5), ()), ((3, 301), (3, 301)), ((4, 1), (4, 1)):
        x = randn(*shape, 32)
        assert_close(run_from_c(tmp_path, [x, x * 0], QEMU.get(cpu), sizes=sizes)[1], model(x), rtol=0, atol=2e-5)
    assert "outside its range" in run_from_c(tmp_path, [x, x * 0], QEMU.get(cpu), sizes=(5, 1))


def test_an_object_refuses_sizes_whose_product_would_wrap(tmp_path):
    dims = {0: torch.export.Dim.DYNAMIC}
    program = tw.compile(
        lambda x, y: (x[:, None] * y).cumsum(0).sum(1), (randn(5), randn(6)), dynamic_shapes=(dims, dims)
    )
    program.emit(tmp_path / "net.o", "object")
    assert run_from_c(tmp_path, [randn(5), randn(6), randn(5)], sizes=(2**31 - 1,) * 2) == "there is not enough memory"


def test_code_for_another_cpu_is_refused_before_it_runs():
    cpu = "neon" if host().architecture == "x86_64" else "avx2"
    program = tw.compile(torch.exp, randn(9), cpu=cpu)
    with pytest.raises(tw.Error, match="instruction set, which this one lacks"):
        program(randn(9))


def test_missing_features_are_named(monkeypatch):
    narrow, wide = machine_for("avx2"), machine_for("avx512")
    monkeypatch.setattr("tilewright.targets.cpu.machine.host", lambda: narrow)
    assert "avx512f" in lacking(wide)
    assert lacking(narrow) is None


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        x *= 2
        return {"a */ b": x + self.calls, "a?b": x > 0, "int": torch.rand(3)}


def test_state_writes_seeds_and_awkward_names(tmp_path):
    x = randn(3)
    tw.compile(Stateful(), x.clone()).emit(tmp_path / "net.o", "object")
    after, total, positive, noise = run_from_c(tmp_path, [x, x, x > 0, -x.abs()], extra=["7"])
    assert_close((after, total, positive), (x * 4, x * 4 + 2, x > 0))
    assert ((noise >= 0) & (noise < 1)).all()


def test_an_mlir_functions_parameters_are_inputs(tmp_path):
    text = """func.func @main(%x: tensor<9x4xf32>,
      %w: tensor<4x5xf32> {ttcore.argument_type = #ttcore.argument_type<parameter>}) -> tensor<9x5xf32> {
      %0 = "ttir.matmul"(%x, %w) : (tensor<9x4xf32>, tensor<4x5xf32>) -> tensor<9x5xf32>
      return %0 : tensor<9x5xf32> }"""
    tw.compile(text).emit(tmp_path / "net.o", "object")
    x, w, y = run_from_c(tmp_path, [randn(9, 4), randn(4, 5), randn(9, 5)])
    assert_close(y, x @ w)


def test_failures_come_back_as_a_status(tmp_path):
    tw.compile(nn.Embedding(9, 4), torch.tensor([1])).emit(tmp_path / "net.o", "object")
    assert "out of range" in run_from_c(tmp_path, [torch.tensor([9]), randn(1, 4)])
    (weights := tmp_path / "net.weights").write_bytes(weights.read_bytes()[:-1])
    assert "weights cannot be read" in run_from_c(tmp_path, [torch.tensor([1]), randn(1, 4)])


@pytest.mark.parametrize("name", ["model.o", "model.h", "model.weights"])
def test_only_its_own_files_are_replaced(tmp_path, name):
    program = tw.compile(torch.exp, randn(9))
    program.emit(tmp_path, "object")
    program.emit(tmp_path, "object")
    (tmp_path / name).write_text("mine")
    with pytest.raises(tw.Error, match=name):
        program.emit(tmp_path, "object")
    assert (tmp_path / name).read_text() == "mine"


def test_a_name_that_does_not_suit_c_is_refused(tmp_path):
    with pytest.raises(tw.Error, match="must suit C"):
        tw.compile(torch.exp, randn(9)).emit(tmp_path / "3d-net.o", "object")


def test_winograds_method_gives_way_to_direct_sums(tmp_path):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 8, 1)).requires_grad_(False)
    x, index = randn(1, 64, 28, 28), torch.tensor([0])
    tw.compile(lambda x, index: model(x)[index], (x, index)).emit(tmp_path / "net.o", "object")
    for value in (1.0, 1e8, torch.nan):
        x[0, :, 9, 9] = value
        actual = run_from_c(tmp_path, [x, index, torch.empty(1, 8, 28, 28)])[-1]
        assert_close(actual, model(x), rtol=1e-3, atol=1e-4, equal_nan=True)
    assert "out of range" in run_from_c(tmp_path, [x, index + 1, torch.empty(1, 8, 28, 28)])
