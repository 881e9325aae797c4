"""Each row of the lowering table against torch: on our simulator, and through real ttnn."""

import re

import pytest
import torch
from frontends.ttir.mesh_cases import FAMILIES, program_on_mesh
from tenstorrent.real_ttnn import needs_ttnn
from tenstorrent.rows import INTEGER_ROWS, ROWS, compiled
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.ir import ttnn
from tilewright.runtime.comparing import correlation, relative_error
from tilewright.targets.tenstorrent.summary import summary_of

ALL = ROWS | INTEGER_ROWS
MESH_OPS = (*ttnn.ON_HOST, ttnn.AllGather, ttnn.AllReduce, ttnn.ReduceScatter, ttnn.MeshPartition)


def assert_close(actual, case):
    """PCC is blind to a scale or an offset, so the error is bounded too."""
    with torch.no_grad():
        expected = tree_leaves(case.model(*case.args))
    for ours, theirs in zip(tree_leaves(actual), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not theirs.is_floating_point():
            assert torch.equal(ours, theirs)
        assert correlation(ours.numpy(), theirs.numpy()) >= 0.99
        assert relative_error(ours.numpy(), theirs.numpy()) <= (0.2 if "bfp4" in case.options.values() else 0.04)


@pytest.mark.parametrize("name", ALL)
def test_simulated(name):
    program = compiled(ALL[name], "p150")
    summary = summary_of(program._artifact.module)
    assert {f"ttnn.{op}" for op in ALL[name].ops.split()} <= set(summary.device_ops)
    assert {each.op for each in summary.host_ops} <= {"host.checked_indices"}
    assert_close(program(*ALL[name].args), ALL[name])


@needs_ttnn
@pytest.mark.parametrize("name", ALL)
def test_through_ttnn(name, board, on_ttnn):
    case = ALL[name]
    program = compiled(case, board, **({"activation_dtype": "bf16"} if board == "n150" else {}))
    assert_close(on_ttnn(program, *case.args), case)


def test_every_op_has_a_row():
    covered = {f"ttnn.{op}" for case in ALL.values() for op in case.ops.split()}
    conversions = ttnn.FromDevice, ttnn.ToLayout, ttnn.ToMemoryConfig, ttnn.Deallocate, *ttnn.UPLOADS
    covered.add(ttnn.GenericOp.name)  # it has no golden function, and its tests are in tests/tiles
    covered |= {op.name for op in (*ttnn.IN_PLACE, ttnn.DecodeAttention, ttnn.Argmax)}  # see test_decoding.py
    on_a_mesh = tw.compile(program_on_mesh(FAMILIES["floats"]((1, 2)))[0], target="n300")  # run in tests/meshes
    covered |= set(re.findall(r"ttnn\.\w+", on_a_mesh.ir("ttnn"))) & {op.name for op in MESH_OPS}
    assert covered == {op.name for op in ttnn.TTNN.operations if op not in conversions}
