"""What only the real library can say: its rounding, its description of a chip, and our running a card in process."""

import subprocess
import textwrap
from pathlib import Path

import torch
from tenstorrent.real_ttnn import needs_ttnn
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Block

import tilewright as tw
from tilewright.dtypes import F32
from tilewright.ir.chips import BOARDS
from tilewright.ir.functions import make_function
from tilewright.ir.tensor import Tensor, building
from tilewright.ir.types import tensor_type
from tilewright.targets.cpu.host import on_host
from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment
from tilewright.targets.tenstorrent.rounding import rounded

pytestmark = needs_ttnn


def on_mock(board, script, folder):
    """ttnn's Python runs the script, with this checkout's Tilewright."""
    path = str(Path(tw.__file__).parent.parent)
    with mock_environment(BOARDS[board].architecture) as environment:
        command = [interpreter(), "-c", textwrap.dedent(script), board]
        done = subprocess.run(
            command, env=environment | {"PYTHONPATH": path}, cwd=folder, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr[-3000:]


def test_block_floats_round_as_ttnn_does(tmp_path):
    scales = torch.exp2(torch.randint(-12, 12, (512, 1000)) + torch.linspace(-130, 110, 512)[:, None].round())
    ties = torch.randint(-512, 512, (512, 1000)) / 256 * (torch.rand(512, 1000) < 0.9)
    torch.save(weights := torch.cat([torch.randn(512, 1000) * scales, ties]), tmp_path / "weights.pt")
    script = """
        import torch, ttnn
        weights = torch.load("weights.pt")
        for name, dtype in ("bfp8", ttnn.bfloat8_b), ("bfp4", ttnn.bfloat4_b):
            held = ttnn.to_torch(ttnn.from_torch(weights, dtype=dtype, layout=ttnn.TILE_LAYOUT))
            torch.save(held.as_subclass(torch.Tensor).float(), f"{name}.pt")
    """
    on_mock("n150", script, tmp_path)
    for name in ("bfp8", "bfp4"):
        (ours,) = rounded_by_us(weights, name)
        assert torch.equal(ours.view(torch.int32), torch.load(tmp_path / f"{name}.pt").view(torch.int32))


def rounded_by_us(weights, name):
    block = Block([end := func.ReturnOp()], arg_types=[tensor_type(tuple(weights.shape), F32)])
    with building(end, UNKNOWN_LOC):
        result = rounded(Tensor(block.args[0]), name).to(F32)
    end.detach()
    run = on_host(ModuleOp([make_function("main", block, [result.value], public=True)]), 1)
    return map(torch.from_numpy, run({0: weights.numpy()}, {}))


def test_a_card_in_process(board, tmp_path):
    on_mock(board, Path(__file__).with_name("in_process.py").read_text(), tmp_path)
