"""Kernels inside models: a user's as a custom op, and those that fuse_kernels generates."""

import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from binary import binary
from matmul_multicast import matmul
from max_pool import max_pool
from mixed_formats import multiply_add
from rms_norm import rms_norm
from tenstorrent import test_programs as programs
from tenstorrent.real_ttnn import SIMULATED, Runner, needs_ttnn

import tilewright as tw
from tilewright import kernels as tk
from tilewright.errors import CallError, FileError, OptionError
from tilewright.ir import ttnn
from tilewright.ir.chips import BOARDS
from tilewright.ir.meaning import inlined, meaning_of
from tilewright.ir.types import spec_of
from tilewright.kernels.sim.outcome import simulate
from tilewright.runtime.comparing import relative_error
from tilewright.targets.tenstorrent.generic import generic
from tilewright.targets.tenstorrent.mock.judge import Judge
from tilewright.targets.tenstorrent.summary import summary_of

norm, product, pool = tk.custom_op(rms_norm, epsilon=1e-3), tk.custom_op(matmul), tk.custom_op(max_pool)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(70, 40)
        self.scale, self.weight = torch.nn.Parameter(torch.randn(40)), torch.nn.Parameter(torch.randn(40, 48))

    def forward(self, x):
        return pool(product(norm(self.linear(x), self.scale), self.weight).reshape(1, 6, 6, 48)).float() + 1

    def plain(self, x):
        y = F.rms_norm(self.linear(x), [40], self.scale, 1e-3) @ self.weight
        return F.max_pool2d(y.reshape(1, 6, 6, 48).movedim(3, 1), 2).movedim(1, 3) + 1


def assert_close(actual, expected, error=0.01):
    assert actual.shape == expected.shape
    assert relative_error(actual.detach().float().numpy(), expected.detach().float().numpy()) < error


def device_ops(program):
    return [name.removeprefix("ttnn.") for name in summary_of(program._artifact.module).device_ops]


@pytest.fixture
def block():
    return Block().requires_grad_(False), torch.randn(36, 70)


def test_a_custom_op_runs_eagerly_on_the_cpu_and_under_torch_compile(block):
    model, x = block
    for runner in model, tw.compile(model, (x,)), torch.compile(model, backend="tilewright", fullgraph=True):
        assert_close(runner(x), model.plain(x))
    assert "host." not in tw.compile(model, (x,)).ir("ttir")


@pytest.mark.parametrize("board", BOARDS)
def test_a_custom_op_is_launched_on_a_card(block, board, tmp_path):
    model, x = block
    program = tw.compile(model, (x,), target=board, device="sim")
    assert device_ops(program).count("generic_op") == 3
    assert_close(program(x), model.plain(x))
    program.save(tmp_path / "block.tw")
    assert tw.load(tmp_path / "block.tw").ir("python") == program.ir("python")


def test_a_kernel_that_the_card_cannot_be_given_runs_on_the_host():
    x, small = torch.randn(200, 200), BOARDS["n150"].to_json() | {"columns": 4}
    assert "needs more cores" in str(tw.compile(tk.custom_op(binary), (x, x), target=small).report())

    @tk.kernel(reference=lambda a, b, c: a * b + c)
    def narrow(a, b, c):
        return multiply_add.__wrapped__(a.held_as("lf8"), b, c)

    program = tw.compile(tk.custom_op(narrow), (x, x, x), target="n150", device="sim")
    assert "8-bit float" in str(program.report())
    assert_close(program(x, x, x), x * x + x)


def test_a_custom_op_needs_a_reference():
    with pytest.raises(OptionError, match="needs a reference"):
        tk.custom_op(tk.kernel(binary.__wrapped__))


def test_a_custom_op_pickles_and_refuses_what_is_not_a_tensor():
    x = torch.ones(3, 3)
    assert_close(pickle.loads(pickle.dumps(product))(x, x), 3 * x)
    with pytest.raises(CallError, match="only torch tensors"):
        product(x, 2)


STORED = Path(__file__).with_name("formats") / "kernel-v1.tw"


def test_a_stored_program_with_a_kernel_still_opens():
    """It is ``binary`` with op="mul", on two bf16 tensors of 5×40, for n150."""
    program, x = tw.load(STORED, device="sim"), torch.randn(5, 40).bfloat16()
    assert_close(program(x, x), x * x)
    (op,) = (op for op in program._artifact.module.walk() if isinstance(op, ttnn.GenericOp))
    (result,) = simulate(generic(op.settings["program"]).program, BOARDS["n150"], [x.float().numpy()] * 2).results
    assert_close(torch.from_numpy(result), x * x)
    assert "mul_tiles(" in program.ir("python")


def test_a_kernel_of_a_later_version_is_refused():
    from tilewright.ir.text import parse_ttir

    with pytest.raises(FileError, match="format version 2"):
        parse_ttir(tw.load(STORED)._source.ttir.replace("version = 1", "version = 2"))


def rotary(x, cos, sin):
    heads = x.reshape(2, 64, 3, 64).transpose(1, 2)
    return heads * cos + torch.cat([-heads[..., 32:], heads[..., :32]], -1) * sin


#: Each with its arguments' shapes, and the ops that are left.
CHAINS = {
    "gate": (lambda a, b: F.silu(a) * b + 1, [(70, 50)] * 2, ["generic_op"]),
    "numbers": (lambda a: ((a / 3 - 2) ** 2).clamp(max=5).sqrt(), [(3, 33, 5)], ["generic_op"]),
    "broadcasts": (lambda a, r, c, s: (a - r) * c + s, [(2, 40, 70), (70,), (2, 40, 1), (2, 1, 1)], ["generic_op"]),
    "a row late": (lambda a, r: (a.sigmoid() * a.tanh() + a) * r, [(40, 70), (70,)], ["generic_op"]),
    "fork": (lambda a: (b := a.tanh() * 2, b.exp() + b)[1], [(64, 64)], ["generic_op"] * 2),
    "slices": (lambda a: a[:, :64].sigmoid() * a[:, 64:], [(40, 128)], ["generic_op"]),
    "ragged slices": (lambda a: a[:, :40].sigmoid() * a[:, 40:], [(40, 80)], ["slice", "generic_op"]),
    "heads": (rotary, [(2, 64, 192), (1, 1, 64, 64), (1, 1, 64, 64)], ["generic_op"]),
    "transpose": (lambda a: (a.T * 2).abs(), [(64, 96)], ["generic_op", "permute"]),
    "one op": (lambda a, b: a @ (a + b), [(32, 32)] * 2, ["add", "linear"]),
}


def fused(name, board="n150"):
    function, shapes, _ = CHAINS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    return tw.compile(function, inputs, target=board, device="sim", fuse_kernels=True), inputs, function(*inputs)


def assert_kernels_do_what_they_mean(program):
    """The tile simulator runs each generated kernel, and the CPU back end its meaning."""
    from tilewright.dtypes import F32, Spec

    for op in (op for op in program._artifact.module.walk() if isinstance(op, ttnn.GenericOp)):
        specs = [Spec(spec_of(x).shape, F32) for x in op.operands]
        arrays = [torch.rand(each.shape).add(0.5).bfloat16().float().numpy() for each in specs]
        meaning = meaning_of(specs, lambda _, given, op=op: inlined(op.settings["meaning"], given))
        (result,) = simulate(generic(op.settings["program"]).program, program._artifact.chip, arrays).results
        np.testing.assert_allclose(result, tw.compile(meaning)(*arrays), rtol=0.005, atol=1e-4)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_becomes_one_kernel(name):
    program, inputs, expected = fused(name)
    assert device_ops(program) == CHAINS[name][2]
    assert_close(program(*inputs), expected)
    assert_kernels_do_what_they_mean(program)


def _random_chain(state):
    def move(x, chance):
        sizes, dim = list(x.shape), chance.randrange(x.ndim)
        kind, part = chance.choice(["split", "merge", "swap", "slice"]), chance.choice([2, 3, 32])
        if kind == "split" and x.ndim < 5 and not sizes[dim] % part:
            return x.unflatten(dim, chance.choice([(part, -1), (-1, part)]))
        if kind == "merge" and x.ndim > 2 and dim:
            return x.flatten(dim - 1, dim)
        if kind == "slice" and sizes[dim] > 1:
            return x.narrow(dim, chance.choice([0, sizes[dim] // 2]), sizes[dim] // 2)
        return x.transpose(dim, chance.randrange(x.ndim - 1))

    def chain(x, y):
        (chance := random.Random(0)).setstate(state)
        x = move(move(x * y, chance), chance).tanh()
        return move(move(x, chance), chance) + 1

    return chain


@pytest.mark.parametrize("seed", range(24))
def test_random_moves_are_followed_tile_by_tile(seed):
    chance = random.Random(seed)
    shape = [chance.choice(sizes) for sizes in ((1, 2, 6), (40, 64, 96), (64, 70, 192))]
    x, y = torch.randn(shape), torch.randn([chance.choice((size, 1)) for size in shape])
    chain = _random_chain(chance.getstate())
    program = tw.compile(chain, (x, y), target="n150", device="sim", fuse_kernels=True)
    assert_close(program(x, y), chain(x, y))
    assert_kernels_do_what_they_mean(program)


def test_a_long_chain_is_cut_and_f32_is_left_alone():
    def chain(x):
        for _ in range(30):
            x = x.tanh() + 1
        return x

    x = torch.randn(32, 32)
    assert device_ops(tw.compile(chain, (x,), target="n150", fuse_kernels=True)) == ["generic_op"] * 3
    assert "generic_op" not in device_ops(
        tw.compile(chain, (x,), target="n150", fuse_kernels=True, activation_dtype="f32")
    )


@pytest.mark.sample("p150")
@needs_ttnn
@pytest.mark.parametrize("board", BOARDS)
def test_ttnn_accepts_them_and_the_plan_counts_their_buffers(block, board):
    programs = [tw.compile(block[0], block[1:], target=board), *(fused(name, board)[0] for name in ("gate", "heads"))]
    with Judge(BOARDS[board].architecture) as judge:
        for program in programs:
            measured = judge.measure(program._artifact.module, program._artifact.source)
            assert 1 <= program.report().to_json()["l1_peak_bytes"] / measured.l1_peak_bytes <= 1.05


@pytest.mark.skipif(SIMULATED is None, reason="TT_METAL_SIMULATOR is not set")
def test_tenstorrents_simulator_gives_torchs_values(block, subtests):
    model, x = block[0].bfloat16(), block[1].bfloat16()  # for Wormhole it cannot run ttnn's cast from f32
    with Runner(SIMULATED) as run:
        with subtests.test("llama"), torch.no_grad():
            llama, (ids,) = programs.llama()
            program = tw.compile(llama.eval(), (ids,), target=SIMULATED, fuse_kernels=True)
            assert "generic_op" in device_ops(program)
            assert_close(run(program, ids)[0], llama(ids).logits, 0.02)
        for name in CHAINS:
            with subtests.test(name):
                program, inputs, expected = fused(name, SIMULATED)
                assert_close(run(program, *inputs)[0], expected)
        assert_close(run(tw.compile(model, (x,), target=SIMULATED), x)[0], model.plain(x), 0.02)


def test_its_files_name_no_folder(block, tmp_path):
    program = tw.compile(block[0], (block[1],), target="n150", device="sim")
    program.save(tmp_path / "model.tw"), program.emit(tmp_path)
    assert not [file for file in tmp_path.iterdir() if str(Path(__file__).parents[2]).encode() in file.read_bytes()]
    assert_close(tw.load(tmp_path / "model.tw")(block[1]), block[0].plain(block[1]), 0.05)
