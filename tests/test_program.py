"""`tw.compile` and `Program`, as a user meets them: what they take, what they give, and how they refuse."""

import collections
import ctypes
import dataclasses
import inspect
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches_torch
from stages import STAGES
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    label: str


def place(function, offset):
    """A line of this file, counted from the function's first."""
    return f"test_program.py:{inspect.getsourcelines(function)[1] + offset}"


def refusal(function, *args, **kwargs):
    with pytest.raises(tw.Error) as caught:
        function(*args, **kwargs)
    return str(caught.value)


@pytest.fixture(scope="module")
def scaled():
    return tw.compile(lambda x, y, *, scale: (x - y) * scale, (randn(2, 3), randn(3)), {"scale": 2})


def test_inputs_have_names_shapes_and_numpy_types():
    example = {"ids": torch.zeros(2, 3, dtype=torch.int32), "more": [randn(()), randn(3).bfloat16()]}
    program = tw.compile(lambda ids, more: ids + more[0] + more[1], (), example)
    assert [(each.name, each.shape, each.dtype) for each in program.inputs] == [
        ("ids", (2, 3), np.int32),
        ("more.0", (), np.float32),
        ("more.1", (3,), ml_dtypes.bfloat16),
    ]


def test_results_keep_the_models_structure():
    def model(x):
        return {"pair": Pair(x - 1, [x + 1, None, 3]), "scores": Scores(x.amax(), "top"), "sorted": x.sort()}

    x = randn(5)
    result = tw.compile(model, (x,))(x)
    assert list(result) == ["pair", "scores", "sorted"]
    assert_close((result["pair"].low, result["pair"].high), (x - 1, [x + 1, None, 3]))
    assert result["scores"] == Scores(x.amax(), "top")
    assert_close(result["sorted"].indices, x.argsort())


def test_arguments_may_be_given_by_keyword_in_any_order(scaled):
    x, y = randn(2, 3), randn(3)
    assert_close(scaled(scale=2, y=y, x=x), (x - y) * 2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8, np.bool_])
def test_numpy_in_gives_numpy_out(dtype):
    x = np.array([[1, 0, 3]], dtype)
    result = tw.compile(lambda x: x.T * x, (x,))(x)
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, x.T * x, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        torch.arange(6.0).view(3, 2).T,
        torch.arange(40.0).view(4, 10)[1::2, 1::3],
        torch.arange(3.0).expand(2, 3),
        torch.arange(6.0).view(2, 3).requires_grad_(),
        torch.arange(6.0).view(2, 3)._neg_view(),
        np.arange(6, dtype=np.float32).reshape(2, 3)[::-1, ::-1],
        np.arange(6, dtype=">f4").reshape(2, 3),
        np.frombuffer(b"\0" + np.arange(6, dtype=np.float32).tobytes(), np.float32, offset=1).reshape(2, 3),
    ],
    ids=["transposed", "strided", "expanded", "requires grad", "negated", "reversed", "big-endian", "unaligned"],
)
def test_any_layout_of_an_argument(scaled, x):
    assert scaled(x, torch.ones(3), scale=2).tolist() == [[(each - 1) * 2 for each in row] for row in x.tolist()]


def test_the_examples_strides_are_not_assumed():
    program, x = tw.compile(lambda x: x.flatten(), (randn(3, 2).T,)), randn(2, 3)
    assert_close(program(x), x.flatten())


def test_zero_dimensional_arguments():
    program = assert_matches_torch(lambda x, n: (x * n, x.sum(), x.softmax(0)), randn(()), torch.tensor(3))
    assert program(np.float32(2), np.array(3))[0] == 6


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: x.sum(0),
        lambda x: x.mean(0),
        lambda x: x.T @ x,
        lambda x: torch.cat([x, torch.ones(2, 3)]),
        lambda x: F.pad(x, (0, 0, 1, 1), value=2),
        lambda x: x.add_(1),
        nn.Linear(3, 4),
    ],
)
def test_empty_arguments(function):
    assert_matches_torch(function, randn(0, 3))


def test_a_model_with_no_results_still_writes():
    def model(x):
        x.mul_(2)

    assert_matches_torch(model, randn(5))


def test_a_write_reaches_a_strided_argument():
    x = torch.zeros(3, 4)
    tw.compile(lambda column: column.add_(1), (randn(3),))(x[:, 1])
    assert x.tolist() == [[0, 1, 0, 0]] * 3


def test_a_write_is_seen_by_autograd():
    x, weight = randn(3), randn(3, requires_grad=True)
    loss = (x * weight).sum()
    tw.compile(lambda x: x.add_(1), (x,))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("x", [torch.zeros(1).expand(3), np.frombuffer(bytes(12), np.float32)])
def test_an_argument_that_cannot_be_written(x):
    assert "writes total" in refusal(tw.compile(lambda total: total.add_(1), (randn(3),)), x)


def test_a_failed_call_writes_nothing():
    total, index = torch.zeros(3), torch.tensor([3])
    assert "out of range" in refusal(tw.compile(lambda x, i: x.add_(1)[i], (total, index)), total, index)
    assert total.tolist() == [0, 0, 0]


def test_compiling_leaves_the_model_and_the_examples_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(2)), -torch.ones(3, 2)
    tw.compile(model, (x,))
    assert model.training
    assert (x.unique().item(), model[1].num_batches_tracked.item(), model[1].running_var.tolist()) == (-1, 0, [1, 1])


def test_training_batch_norm_updates_its_statistics():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), randn(5, 3)
    program = tw.compile(ours, (x,))
    for _ in range(2):
        assert_close(program(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_weight_that_changed_its_type_is_refused():
    model, x = nn.Linear(32, 48), randn(5, 32)
    program = tw.compile(model, (x,))
    model.half()
    assert "float16" in refusal(program, x)
    model.float()
    assert_close(program(x), model(x))


def test_inference_mode():
    with torch.inference_mode():
        assert_matches_torch(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 4)), randn(2, 3))


def test_an_exported_program():
    model, x, mask = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), randn(1, 5, 8), randn(5, 5)
    program = tw.compile(torch.export.export(model, (x,), {"src_mask": mask}))
    assert [each.name for each in program.inputs] == ["src", "src_mask"]
    assert_close(program(x, src_mask=mask), model(x, src_mask=mask))


def test_an_export_with_dynamic_shapes_takes_other_sizes():
    exported = torch.export.export(nn.ReLU(), (randn(4, 3),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(tw.compile(exported)(x := randn(7, 3)), x.relu())


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((randn(3, 2), randn(3)), {"scale": 2}, r"x must be .*2.*3.*\[3, 2\]"),
        ((randn(2, 3), randn(3).double()), {"scale": 2}, "y must be .*float64"),
        ((randn(2, 3), np.array(["a", "b", "c"])), {"scale": 2}, "y must be"),
        ((randn(2, 3), [1.0, 2, 3]), {"scale": 2}, "y must be a tensor, not list"),
        ((randn(2, 3), None), {"scale": 2}, "y must be a tensor"),
        ((randn(2, 3).to_sparse(), randn(3)), {"scale": 2}, "x must be a dense tensor"),
        ((randn(2, 3, device="meta"), randn(3)), {"scale": 2}, "x must be .* on the CPU"),
        ((randn(2, 3),), {"scale": 2}, "did not get y"),
        ((randn(2, 3), randn(3), 2), {}, "got 3 by position"),
        ((randn(2, 3), randn(3)), {"scale": 2, "x": randn(2, 3)}, "x twice"),
        ((randn(2, 3), randn(3)), {"scale": 2, "bias": 1}, "bias"),
        ((randn(2, 3), randn(3)), {"scale": 3}, "scale was 2"),
        ((randn(2, 3), randn(3)), {"scale": 2.0}, "scale was 2"),
    ],
)
def test_a_wrong_call_raises_before_native_code_runs(scaled, monkeypatch, args, kwargs, words):
    monkeypatch.setattr(scaled, "_executable", None)
    with pytest.raises(tw.Error, match=words):
        scaled(*args, **kwargs)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"target": "gpu"}, "gpu.*cpu"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"entry": "main"}, "entry"),
        ({"model": 3}, "cannot compile a"),
        ({"args": {"x": randn(2)}}, "tuple"),
        ({"args": (randn(2, dtype=torch.complex64),)}, "argument x.*complex"),
        ({"args": (randn(2), randn(2))}, "argument"),
        ({"kwargs": {"x": randn(2)}}, "x both by position and by keyword"),
        ({"model": "absent.mlir"}, r"absent\.mlir"),
    ],
)
def test_a_wrong_request(arguments, words):
    with pytest.raises(tw.Error, match=words):
        tw.compile(**{"model": lambda x: -x, "args": (randn(2),)} | arguments)


@torch.library.custom_op("test_program::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)


class Opaque(nn.Module):
    def forward(self, x):
        return opaque(x)


class Determinant(nn.Module):
    def forward(self, x):
        return torch.linalg.det(x)


def test_all_missing_ops_are_listed_with_module_and_line():
    model = nn.Sequential(collections.OrderedDict(stem=nn.Sequential(nn.ReLU(), Opaque()), head=Determinant()))
    heading, first, second, hint = refusal(tw.compile, model, (randn(5, 5),)).splitlines()
    assert "2 ops" in heading
    assert all(words in first for words in ("opaque", "stem.1", place(Opaque.forward, 1)))
    assert all(words in second for words in ("linalg_det", "head", place(Determinant.forward, 1)))
    assert "torch.compile" in hint


def branches(x):
    y = x + 1
    return y if y.sum() > 0 else -y


def selects(x):
    y = x + 1
    return y[y > 0]


def counts(x):
    y = x + 1
    return torch.zeros(int(y.sum()))


@pytest.mark.parametrize("model", [branches, selects, counts])
def test_a_model_that_depends_on_values(model, capfd):
    message = refusal(tw.compile, model, (randn(3),))
    assert place(model, 2) in message
    assert "torch.compile" in message
    assert "values" in message
    assert capfd.readouterr() == ("", "")


def test_a_models_own_error_keeps_its_line():
    def model(x):
        return x @ x

    assert place(model, 1) in refusal(tw.compile, model, (randn(2, 3),))


@pytest.mark.parametrize("index", [5, -6, 2**40])
@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.scatter(0, i, 1.0),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_put((i,), x[:2]),
        lambda x, i: F.cross_entropy(x.expand(2, 5), i),
    ],
    ids=["index", "gather", "index_select", "scatter", "index_add", "index_put", "cross_entropy"],
)
def test_an_index_out_of_range_names_its_line(read, index):
    x, indices = randn(5), torch.tensor([0, index])
    assert place(read, 0) in refusal(tw.compile(read, (x, indices)), x, indices)


def test_a_result_larger_than_any_memory():
    x = randn(1 << 22)
    with pytest.raises(tw.Error, match=r"needs 65,536\.0 GiB of memory"):
        tw.compile(lambda x: x[:, None] * x, (x,))(x)


def test_a_containers_memory_limit(monkeypatch, tmp_path):
    x = randn(1 << 13)
    program = tw.compile(lambda x: x[:, None] * x, (x,))
    (tmp_path / "memory.max").write_text(f"{1 << 27}\n")
    monkeypatch.setattr("tilewright.runtime.limits._ROOT", tmp_path)
    message = refusal(program, x)
    assert "needs 256 MiB" in message
    assert "only -" not in message


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("flush", [False, True])
def test_the_callers_floating_point_mode_is_kept(flush, threads):
    model, x = nn.Linear(256, 256), randn(256, 256)
    program, tiny = tw.compile(model, (x,), threads=threads), torch.full((1 << 18,), 1e-30)

    def mode():
        return int((tiny * 1e-10).view(torch.int32).count_nonzero()), ctypes.CDLL(None).fegetround()

    mode()  # torch's threads inherit the mode in which they start
    try:
        torch.set_flush_denormal(flush)
        before = mode()
        program(x)
        assert mode() == before
    finally:
        torch.set_flush_denormal(False)


@pytest.fixture(scope="module")
def network():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
            self.positions = nn.Embedding(7, 8)
            self.block = nn.TransformerEncoderLayer(8, 2, 20, activation="gelu", batch_first=True)

        def forward(self, image, places):
            tokens = self.block(self.stem(image).flatten(2).mT + self.positions(places))
            return tokens.cumsum(1), tokens.argmax(-1), tokens[0, 0].sort().values

    return assert_matches_torch(Network().eval(), randn(1, 3, 6, 10), torch.arange(15) % 7, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("stage", "words"),
    list(
        zip(
            STAGES,
            ["ttir.conv2d", "ttir.", "linalg.", "linalg.", "schedule.", "vector.", "define ", "ret", "F.conv2d"],
            strict=True,
        )
    ),
)
def test_every_stage_can_be_read(network, stage, words):
    assert words in network.ir(stage)


def test_an_unknown_stage(network):
    assert ", ".join(STAGES) in refusal(network.ir, "ttnn")


@pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-opt-22")
@pytest.mark.parametrize("stage", ["linalg", "fused", "vector"])
def test_upstream_mlir_verifies_the_stage(network, stage):
    checked = subprocess.run(["mlir-opt-22"], input=network.ir(stage), capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr[:2000]


@pytest.mark.parametrize("stage", ["ttir", "optimized"])
def test_printed_ttir_compiles_back(stage, tmp_path):
    def model(x, kernel, weight):
        y = F.max_pool2d(F.conv2d(x, kernel, padding=1), 2).flatten(2) @ weight
        return F.layer_norm(y, [5]).softmax(-1), y.argmax(1), y.masked_fill(y > 0, -torch.inf) + torch.arange(5)

    args = randn(1, 3, 6, 6), randn(4, 3, 3, 3), randn(9, 5)
    (path := tmp_path / "model.mlir").write_text(text := tw.compile(model, args).ir(stage))
    for source in (text, path, str(path)):
        assert_close(tw.compile(source)(*args), model(*args), rtol=1e-4, atol=1e-4)


TWO_FUNCTIONS = """
func.func @negated(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = "ttir.neg"(%x) : (tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
func.func @constant() -> tensor<2xi32> {
  %0 = "ttir.constant"() <{value = dense<[4, 5]> : tensor<2xi32>}> : () -> tensor<2xi32>
  return %0 : tensor<2xi32>
}
"""


def test_the_entry_of_a_module():
    assert tw.compile(TWO_FUNCTIONS, entry="negated")(torch.ones(2)).tolist() == [-1, -1]
    result = tw.compile(TWO_FUNCTIONS.replace("@constant", "@forward"))()
    np.testing.assert_array_equal(result, np.array([4, 5], np.int32), strict=True)
    assert isinstance(result, np.ndarray)
    assert "negated, constant" in refusal(tw.compile, TWO_FUNCTIONS)
    assert "no function other" in refusal(tw.compile, TWO_FUNCTIONS, entry="other")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("ttir.neg", "ttir.novel", "ttir.novel"),
        ("-> tensor<2xf32>", "-> tensor<9xf32>", "9xf32"),
        ("(%x) :", "(%y) :", "y"),
        ("2xf32", "*xf32", "known rank"),
        ("2xf32", "2xcomplex<f32>", "complex"),
        ("}\nfunc", "\nfunc", "<text>:7"),
    ],
)
def test_wrong_ttir(old, new, words):
    assert words in refusal(tw.compile, TWO_FUNCTIONS.replace(old, new), entry="negated")


def test_ttir_whose_result_type_is_wrong_is_refused():
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<900xf32> {
      %0 = "ttir.neg"(%x) : (tensor<2xf32>) -> tensor<900xf32>
      return %0 : tensor<900xf32>
    }"""
    assert "ttir.neg" in refusal(tw.compile, text)
