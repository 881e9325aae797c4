"""What is particular to AMD's GPUs: the passes on assembly, the simulator, kernels written by hand, and HIP."""

import ctypes
import inspect
import io
import re
import runpy
import struct
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import report, tilewright
from elftools.elf.elffile import ELFFile
from gpu.cases import Gated, attend
from threads.judges import kernels_of
from threads.llvm import additions, tool
from torch import randn
from torch.testing import assert_close

import tilewright as tw
from tilewright import amdgcn
from tilewright.errors import KernelError
from tilewright.targets.amdgpu import driver
from tilewright.targets.amdgpu.isa import INTERNAL, ROWS, Unit
from tilewright.targets.amdgpu.sim import kernel as simulator
from tilewright.targets.gpu.replay import Launch, Span

EXAMPLES = Path(__file__).parents[2] / "examples/amdgpu"
both_chips = pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
X = np.arange(256, dtype=np.float32)


def run(function, arch="gfx942", threads=64, **how):
    return amdgcn.kernel(threads=threads, **how)(function)(X, np.zeros_like(X), arch=arch, device="sim")


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if words in line)


@both_chips
@pytest.mark.parametrize("name", ["attention", "norm"])
def test_every_wait_no_op_and_barrier_is_needed(name, arch, monkeypatch):
    """The simulator reports each that is deleted, or else the values are the same and LLVM would not put it back."""
    function, args = {
        "attention": (attend, tuple(randn(3, 1, 1, 130, 16).half())),
        "norm": (lambda x: F.layer_norm(x, (1024,)).exp(), (randn(2, 1024),)),
    }[name]
    launches, whole = [], simulator.SimulatedKernel.run
    with monkeypatch.context() as patch:
        patch.setattr(simulator.SimulatedKernel, "run", lambda *given: launches.append(given[1]) or whole(*given))
        (program := tw.compile(function, args, target="amdgpu", arch=arch, device="sim"))(*args)
    (kernel,), (launch,), reported = kernels_of(program), launches, set()
    lines, result = kernel.text.split("\n"), launch.spans[-1]
    expected = ctypes.string_at(result.address, result.nbytes)
    for number in (n for n, line in enumerate(lines) if re.match(r" +(s_waitcnt|s_nop|v_nop|s_barrier)", line)):
        try:
            simulator.SimulatedKernel(text := "\n".join(lines[:number] + lines[number + 1 :])).run(launch)
        except KernelError as error:
            reported.add(error.hazard)
        else:
            assert ctypes.string_at(result.address, result.nbytes) == expected, lines[number]
            assert "s_barrier" in lines[number] or not additions(text), lines[number]
    assert {"missing wait", "race"} <= reported and ("hazard" in reported or name == "attention")


@both_chips
@pytest.mark.parametrize("skipped", ["waits", "hazards"])
def test_llvm_finds_what_a_pass_would_have_added(skipped, arch):
    def power(k, x, out):
        offset = k.v_lshlrev_b32(2, k.thread)
        k.global_store_dword(offset, k.v_add_f32(1, k.v_exp_f32(k.global_load_dword(offset, x))), out)

    assert additions(amdgcn.kernel(threads=64, skip=[skipped])(power).compile(arch=arch).text)
    assert not additions(amdgcn.kernel(threads=64)(power).compile(arch=arch).text)
    assert np.array_equal(run(power, arch)[:20], 2 ** X[:20] + 1)
    with pytest.raises(KernelError) as raised:
        run(power, arch, skip=[skipped])
    assert (raised.value.hazard, raised.value.line) == (
        {"waits": "missing wait"}.get(skipped, "hazard"),
        line_of(power, "v_exp"),
    )


@both_chips
def test_llvm_encodes_every_instruction_with_every_kind_of_operand(arch):
    def everything(k, x, out):
        for row in (x for x in ROWS.values() if x.operands and x.only in ("", arch) and x.name not in INTERNAL):
            if not re.search("accvgpr|dpp", row.name):
                for scalar in (k.block, 123456, 3, *[k.thread] * (row.name[0] != "s")):
                    pairs = {"q": x, "m": k.v_cmp_eq_u32(0, k.thread), "d": k.range(scalar, scalar)}
                    words = (pairs.get(c, k.range(*[scalar] * int(c)) if c.isdigit() else scalar) for c in row.operands)
                    getattr(k, row.name)(*words)

    assert not additions(amdgcn.kernel(threads=64)(everything).compile(arch=arch).text)


def racy(k, x, out):
    row, own = k.lds(1024), k.v_lshlrev_b32(2, k.thread)
    k.ds_write_b32(own, k.thread, lds=row)
    k.global_store_dword(own, k.ds_read_b32(k.v_sub_u32(1020, own), lds=row), out)


def overruns(k, x, out):
    k.global_store_dword(k.v_lshlrev_b32(2, k.thread), 0, out, offset=4)


def overruns_lds(k, x, out):
    k.ds_write_b32(k.v_lshlrev_b32(2, k.thread), 0, lds=k.lds(1000))


@both_chips
@pytest.mark.parametrize(
    ("function", "hazard", "words"),
    [
        (racy, "race", "ds_read"),
        (overruns, "out of bounds", "global_store"),
        (overruns_lds, "out of bounds", "ds_write"),
    ],
)
def test_the_simulator_names_the_line(function, hazard, words, arch):
    with pytest.raises(
        KernelError, match=f"{hazard} in the kernel {function.__name__}: `{words}.* at test_amdgpu.py"
    ) as raised:
        run(function, arch, 256)
    assert (raised.value.hazard, raised.value.line) == (hazard, line_of(function, words))


@both_chips
@pytest.mark.parametrize("skip", [[], ["coalesce"], ["schedule"]])
def test_values_that_change_places_in_a_loop_that_differs_among_waves(skip, arch):
    def rotate(k, x, out):
        offset = k.v_lshlrev_b32(4, k.thread)

        @k.loop(
            k.v_readfirstlane_b32(k.v_lshrrev_b32(5, k.thread)) if k.wave == 32 else 1, k.global_load_dwordx4(offset, x)
        )
        def turned(step, four):
            first, *rest = k.parts(four)
            return k.range(*rest, first)

        k.global_store_dwordx4(offset, turned, out)

    expected = np.roll(X.reshape(64, 4), -1, 1).ravel()
    assert np.array_equal(run(rotate, arch, skip=skip), np.where((arch == "gfx1100") & (X < 128), X, expected))


def test_pins_hold_and_waits_may_be_written_by_hand():
    def pinned(k, x, out):
        offset = k.v_lshlrev_b32(4, k.thread, pin="v9")
        four = k.global_load_dwordx4(offset, x, pin="v[20:23]")
        k.s_waitcnt(vmcnt=0)
        k.global_store_dwordx4(offset, four, out)

    assert np.array_equal(run(pinned, skip=["waits", "hazards", "schedule"]), X)
    assert "global_load_dwordx4 v[20:23], v9" in amdgcn.kernel(threads=64)(pinned).compile().text


def test_a_loop_may_start_from_the_threads_own_number():
    def count(k, x, out):
        starts = k.thread, k.parts(k.range(k.block, k.block))[0]
        a, b = k.loop(3, *starts)(lambda step, *both: [k.v_add_u32(each, k.thread) for each in both])
        k.global_store_dword(k.v_lshlrev_b32(2, k.thread), k.v_cvt_f32_u32(k.v_add_u32(a, b)), out)

    assert np.array_equal(run(count)[:64], 7 * X[:64])


def clashes(k, x, out):
    first = k.v_mov_b32(1, pin="v3")
    k.global_store_dword(k.v_mov_b32(4, pin="v3"), first, out)


def hoards(k, x, out):
    loaded = [k.global_load_dwordx4(k.thread, x) for _ in range(70)]
    for each in loaded:
        k.global_store_dwordx4(k.thread, each, out)


def leaks(k, x, out):
    inside = []
    k.loop(2)(lambda step: inside.append(step))
    k.v_mov_b32(*inside)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (clashes, "v3 is pinned here while it holds a value that is still needed"),
        (
            hoards,
            rf"(?s)more than the 256 vector registers.*2\d\d from global_load_dwordx4.*:{line_of(hoards, 'loaded =')}",
        ),
        (leaks, "takes a value of a loop that has ended"),
        (lambda k, x, out: k.global_load_dwordx2(0, x, pin="v[3:4]"), "start at a multiple of 2"),
        (lambda k, x, out: k.v_add_f32(x, 1), "takes 1 registers as its operand 1"),
        (lambda k, x, out: k.s_add_i32(k.thread, 1), "takes no vector register"),
        (lambda k, x, out: k.v_wmma_f32_16x16x16_f16(0, 0, 0), "not an instruction of gfx942"),
        (lambda k, x, out: 1 if k.block == 0 else 2, "Python cannot see what a register will hold"),
        (lambda k, x, out: k.v_mul_lo_u32(k.thread, 2.0), "takes an integer, not 2.0"),
        (lambda k, x, out: k.loop(8 / 2)(lambda step: None), "takes a whole count"),
        (lambda k, x, out: k.loop(3, 1)(lambda step, a: k.v_add_f32(a, a)), "mixes an integer with floats"),
        (lambda k, x, out: k.global_store_dword(0, 0, out, mask=1), "takes no number as lds or mask"),
        (lambda k, x, out: (k.global_store_dword(0, 5, out), k.s_load_dword(out)), "the scalar cache may not see"),
        (lambda k, x, out: k.v_frobnicate(1), "there is no instruction v_frobnicate"),
    ],
)
def test_a_mistake_is_shown_at_its_line(function, words):
    with pytest.raises(KernelError, match=words) as raised:
        run(function)
    assert raised.value.line and "test_amdgpu.py" in str(raised.value)


@pytest.mark.parametrize("name", ["s0", "größe", 'a"\n.end'])
def test_names_stay_text(name):
    namespace = {}
    exec(compile("def f(k, x, out):\n k.global_store_dword(0, 1.0, out)", f"{name};\ns_endpgm.py", "exec"), namespace)
    namespace["f"].__name__ = name
    assert run(namespace["f"])[0] == 1
    assert tool("llvm-mc", "gfx942", amdgcn.kernel(threads=64)(namespace["f"]).compile().text).count("\ts_endpgm") == 1


def test_the_command_checks_and_reports(tmp_path):
    (found,) = report(f"kernel {EXAMPLES}/matmul.py --emit {tmp_path}")["passed"]
    assert (found["agprs"], found["occupancy"]) == (4, 8) and found["cycles"] > 0 and found["error"] < 1e-3
    assert not additions((tmp_path / "matmul.s").read_text())
    assert "no hazard on gfx1100" in tilewright(f"kernel {EXAMPLES}/reverse.py --arch gfx1100").out
    (tmp_path / "wrong.py").write_text((EXAMPLES / "reverse.py").read_text().replace("k.s_barrier()", "pass"))
    assert report(f"kernel {tmp_path}/wrong.py", 1)["failure"]["hazard"] == "race"


class Hip:
    """Stands in for the library. It takes real code objects, and simulates the text that they were made of."""

    def __init__(self, texts):
        self._texts, self._memory, self.hipGetErrorString = texts, {}, SimpleNamespace()

    def __getattr__(self, name):
        return lambda *_: 0

    def hipGetDeviceCount(self, count):
        count._obj.value = 1

    def hipMalloc(self, handle, size):
        handle._obj.value = ctypes.addressof(data := ctypes.create_string_buffer(size.value))
        self._memory[handle._obj.value] = data

    def hipMemcpy(self, target, source, size, kind):
        inside = (target, source)[kind - 1].value
        assert any(0 <= inside - start <= len(data) - size.value for start, data in self._memory.items())
        ctypes.memmove(target, source, size.value)

    def hipModuleLoadData(self, handle, image):
        symbols = ELFFile(io.BytesIO(image)).get_section_by_name(".dynsym").iter_symbols()
        (self._loaded,) = (each.name.removesuffix(".kd") for each in symbols if each.name.endswith(".kd"))

    def hipModuleGetFunction(self, handle, module, name):
        assert name.decode() == self._loaded
        handle._obj.value = 1 + list(self._texts).index(self._loaded)

    def hipModuleLaunchKernel(self, function, blocks, *rest):
        text, extra = list(self._texts.values())[function.value - 1], rest[-1]
        size = ctypes.c_size_t.from_address(extra[3]).value
        assert (
            f"kernarg_size {size}\n" in text and f'workgroup_size": {rest[2]}' in text and list(extra)[::2] == [1, 2, 3]
        )
        addresses = struct.unpack(f"<{size // 8}Q", ctypes.string_at(extra[1], size))
        ends = [next(at + len(data) for at, data in self._memory.items() if 0 <= x - at < len(data)) for x in addresses]
        simulator.SimulatedKernel(text).run(
            Launch(None, blocks, [Span(x, end - x) for x, end in zip(addresses, ends, strict=True)], ())
        )


@both_chips
def test_a_program_and_its_folder_launch_through_hip(arch, tmp_path, monkeypatch):
    model, x = Gated(), randn(5, 40)
    tw.compile(model, (x,), target="amdgpu", arch=arch, device="sim").emit(tmp_path)
    hip, library = Hip({path.stem: path.read_text() for path in tmp_path.glob("kernels/*.s")}), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, **how: hip if "amdhip" in str(name) else library(name, **how))
    monkeypatch.setattr(driver, "open_gpu", driver.Gpu)
    program = tw.compile(model, (x,), target="amdgpu", arch=arch)
    for _ in range(3):
        assert_close(program(x), model(x).detach())
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict("sys.modules"):
        (result,) = runpy.run_path(tmp_path / "model.py")["Model"]()(x)
    assert_close(torch.from_numpy(result), model(x).detach())
    (edited := next(tmp_path.glob("kernels/*.s"))).write_text(f"; mine\n{edited.read_text()}")
    with pytest.raises(tw.Error, match="has been edited"):
        program.emit(tmp_path)


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="there is a runtime")
def test_with_no_gpu_a_call_says_what_to_do():
    with pytest.raises(tw.Error, match=r'no HIP runtime.*\n.*device="sim"'):
        tw.compile(torch.neg, (x := randn(4),), target="amdgpu")(x)


@both_chips
@pytest.mark.parametrize("seed", range(6))
def test_llvm_adds_nothing_to_random_instructions(seed, arch):
    """Each takes the latest values that suit it, so most neighbours depend on each other."""
    random, rows = Random(seed), [x for x in ROWS.values() if x.operands and x.only in ("", arch)]
    by_unit = [
        found for unit in Unit if (found := [x for x in rows if x.unit is unit and not re.search("acc|dpp", x.name)])
    ]

    def mixture(k, x, out):
        made = [k.thread, k.block, x, k.v_cmp_eq_u32(0, k.thread), *(k.range(*[k.thread] * n) for n in (2, 4, 8))]

        def operand(row, letter):
            count = int(letter) if letter.isdigit() else k.wave // 32 if letter == "m" else 1 + (letter in "dq")
            files = "s" if letter in "mq" or row.name[0] == "s" else "v" if letter.isdigit() else "vs"
            return random.choice([x for x in made if x.registers.count == count and x.registers.file in files][-2:])

        @k.loop(k.block)
        def _(step):
            for row in (random.choice(random.choice(by_unit)) for _ in range(150)):
                if (result := getattr(k, row.name)(*(operand(row, letter) for letter in row.operands))) is not None:
                    made.extend([*k.parts(result)[:1], result] if result.registers.file == "v" else [result])
                made.extend(
                    [k.v_mov_b32_dpp(operand(row, "1"), "row_ror:4")]
                    if row.name[0] == "v" and random.random() < 0.2
                    else []
                )

    assert not additions(amdgcn.kernel(threads=64, skip=["schedule"] * (seed % 2))(mixture).compile(arch=arch).text)
