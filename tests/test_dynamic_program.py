"""What the variants of a dynamic program share, and how many there are."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import tilewright
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw
from tilewright.api.specializations import Specializations
from tilewright.api.torch_backend import variant

SAVED = Path(__file__).with_name("runtime") / "formats" / "v2.tw"
ROWS = ({0: Dim("rows", min=1, max=64)},)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return (x + self.down(nn.functional.dropout(self.up(self.norm(x)), 0.1, False).relu())).t().t()


def test_sizes_that_need_code_of_their_own_share_weights_and_the_oldest_goes(monkeypatch):
    monkeypatch.setattr(Specializations.__init__, "__defaults__", (2,))
    layer = nn.Linear(8, 40)
    program = tw.compile(model := lambda x: layer(x) + torch.trace(x @ x.T), (torch.randn(2, 8),), dynamic_shapes=ROWS)
    variants = []
    for rows in (3, 9, 20):
        assert_close(program(x := torch.randn(rows, 8)), model(x))
        variants.append(weakref.ref(program._for(((rows, 8),))))
    gc.collect()
    assert [each() is not None for each in variants] == [False, True, True]
    programs = program._callers.general.program, variants[1](), variants[2]()
    first, *others = ([*each._executable._code._binder._held.values()] for each in programs)
    assert first and all(held[0] is first[0] for held in others)


def test_layers_that_are_alike_are_compiled_once_and_keep_their_own_weights_and_paths():
    model = nn.Sequential(*(Block() for _ in range(5)))
    program = tw.compile(model, (torch.randn(5, 16),), dynamic_shapes=ROWS)
    assert_close(program(x := torch.randn(11, 16)), model(x))
    assert program.ir("linalg").count("call @layer_0") == 3
    assert {f"{number}.up" for number in range(4)} <= {path for _, path in program._artifact.image.calls}


def test_a_size_that_breaks_an_assumption_is_imported_again(tmp_path, recwarn):
    def model(x):
        return torch.trace(x @ x.t())

    program = tw.compile(model, (torch.randn(5, 2),), dynamic_shapes=ROWS)
    assert_close(program(x := torch.randn(9, 2)), model(x))
    program.save(tmp_path / "model.tw")
    assert any("will serve only the sizes where rows == 5" in str(each.message) for each in recwarn)
    with pytest.raises(tw.Error, match="only for sizes where rows == 5"):
        tw.load(tmp_path / "model.tw")(x)


def test_torch_compile_exports_for_all_shapes_at_once(monkeypatch, recwarn):
    exports, export = [], variant._trace
    monkeypatch.setattr(variant, "_trace", lambda *args: exports.append(args) or export(*args))
    torch._dynamo.reset()
    compiled = torch.compile(model := Block(), backend="tilewright", dynamic=True)
    counts = []
    with torch.no_grad():
        for rows in (3, 7, 12):
            assert_close(compiled(x := torch.randn(rows, 16)), model(x))
            counts.append(len(exports))
    assert counts[0] == counts[-1] > 0 and not [each for each in recwarn if "eagerly" in str(each.message)]


def test_torch_compile_takes_a_number_that_is_no_size():
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, k: x + k, backend="tilewright")
    assert [compiled(torch.ones(3), k)[0] for k in (2, 3, 9, -5, 0)] == [3, 4, 10, -4, 1]


def test_the_command_runs_other_sizes(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((5, 2), np.float32), y=np.ones(10, np.float32))
    assert tilewright(["run", str(SAVED), "-i", f"{tmp_path}/in.npz", "-o", f"{tmp_path}/out.npy"]).status == 0
    assert np.load(tmp_path / "out.npy").tolist() == [[9, 11]] * 5


def test_version_2_still_loads():
    program = tw.load(SAVED)
    assert [each.shape for each in program.inputs] == [("rows", 2), ("rows * 2",)]
    for rows in (1, 3):
        x, y = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2), np.ones(2 * rows, np.float32)
        result, size = program(x, y)
        assert (result.tolist(), size) == ((x @ [[1, 2], [3, 4]] + rows).tolist(), 2 * rows)
