"""Core ATen is covered, and the Core ops that OpInfo does not call directly match eager."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from torch import randn
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright.frontends.torch import ops  # noqa: F401 (fills the table)
from tilewright.frontends.torch.complex_ops import COMPLEX_LOWERINGS
from tilewright.frontends.torch.table import LOWERINGS

aten = torch.ops.aten

OUT_OF_SCOPE = {
    "the shape depends on values": {"nonzero"},
    "a fixed shape is a constant, so no graph asks": {
        "sym_is_contiguous",
        "sym_numel",
        "sym_size.int",
        "sym_storage_offset",
        "sym_stride.int",
    },
}


def core_ops():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    parts = {name: name.partition(".") for name in names}
    found = {
        name: getattr(getattr(aten, packet), overload or "default") for name, (packet, _, overload) in parts.items()
    }
    return {name: op for name, op in found.items() if torch.Tag.core in op.tags}


def out_atan2(x):
    return torch.atan2(x, x + 1, out=torch.empty(3))


def resized(x):
    return (x + 1).resize_(2)


def group_norm_gradients(x):
    image, sizes = torch.outer(x, x).reshape(1, 3, 3), (1, 3, 3, 1)
    statistics = aten.native_group_norm(image, x, x, *sizes, 0.1)[1:]
    return aten.native_group_norm_backward(image.sin(), image, *statistics, x, *sizes, [True] * 3)


def updated_statistics(x):
    mean, variance = x.clone(), x.abs()
    return *aten._native_batch_norm_legit(torch.outer(x, x), x, x, mean, variance, True, 0.1, 1e-5), mean, variance


# These have no row in the table: torch rewrites them as ops that do.
REWRITTEN = {
    "atan2.out": out_atan2,
    "resize_": resized,
    "native_group_norm_backward": group_norm_gradients,
    "_native_batch_norm_legit": updated_statistics,
}


def test_every_core_op_is_in_the_table_or_rewritten():
    absent = {name for name, op in core_ops().items() if op not in LOWERINGS and op not in COMPLEX_LOWERINGS}
    assert absent == set(REWRITTEN).union(*OUT_OF_SCOPE.values())


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten_op(name):
    assert_matches_torch(REWRITTEN[name], randn(3))


GRADIENTS = {
    "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 1), (2, 3, 10), (4, 3, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 3), (1, 2), (2, 1), 2), (2, 4, 9, 8), (6, 2, 3, 2), (6,)),
    "conv3d": (lambda x, w: F.conv3d(x, w, None, 2, 1, (1, 2, 1)), (1, 2, 5, 6, 4), (3, 2, 2, 2, 3)),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, 2), (2, 4, 4, 5), (4, 3, 3, 2)),
    "conv_transpose3d": (lambda x, w: F.conv_transpose3d(x, w, None, 2, 1, 1), (1, 2, 3, 3, 2), (2, 3, 2, 3, 2)),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), (2, 3, 6, 7)),
    "avg_pool2d with a divisor": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, divisor_override=5), (3, 6, 7)),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 3, 2, 1, True), (1, 2, 4, 5, 6)),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, (3, 9)), (2, 3, 7, 5)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 1, 1), (2, 3, 6, 7)),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, 1, 1, 2), (2, 4, 5, 4)),
    "embedding": (lambda w: F.embedding(torch.arange(9) % 4, w, 1, scale_grad_by_freq=True), (5, 3)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (4, 5), w, b), (3, 4, 5), (4, 5), (4, 5)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 5), (4,), (4,)),
    "bicubic": (lambda x: F.interpolate(x, (7, 3), mode="bicubic"), (1, 2, 4, 5)),
    "replicate": (lambda x: F.pad(x, (2, -1, 0, 3), "replicate"), (2, 4, 5)),
    "take_along_dim": (lambda x: x.take_along_dim(torch.arange(6).reshape(2, 3) // 3, 1), (2, 3)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name):
    function, *shapes = GRADIENTS[name]

    def gradients(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs)

    inputs = [randn(shape, dtype=torch.float64) for shape in shapes]
    graph = make_fx(gradients)(*inputs)
    assert_matches_torch(lambda *inputs: graph(*inputs), *inputs)


def test_a_program_that_its_user_decomposed_to_core_aten():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Conv1d(5, 5, 3, padding=1), torch.nn.BatchNorm1d(5), layer).eval()
    x = randn(2, 5, 8)
    exported = torch.export.export(model, (x,)).run_decompositions(core_aten_decompositions())
    torch.testing.assert_close(tw.compile(exported)(x), model(x))
