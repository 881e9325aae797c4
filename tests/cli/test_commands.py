"""The command line: each command, each kind of source, and each exit status."""

import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from commands import report, tilewright
from stages import STAGES

import tilewright as tw

MODELS = """
import torch

class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(6.0).view(3, 2))

    def forward(self, x, bias):
        return x @ self.weight + bias

def affine():
    print("a model may print")
    return Affine(), (torch.ones(4, 3),), {"bias": torch.ones(2)}

def several():
    return lambda x: {"half": x.bfloat16().T, "log": x.log()}, (torch.tensor([[-1.0, 1], [2, 3]]),)

def two_faced():
    return lambda x: x + torch.compiler.is_exporting(), (torch.ones(3),)

def unsupported():
    return lambda x: torch.linalg.det(x), (torch.ones(5, 5),)

def broken():
    raise KeyError("no such layer")

def bare():
    return Affine()
"""
SUBTRACT = """
func.func @subtract(%a: tensor<2xf32>, %b: tensor<2xf32>) -> tensor<2xf32> {
  %0 = "ttir.subtract"(%a, %b) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}
"""
AFFINE = {"name": "result", "shape": [4, 2], "dtype": "float32", "min": 7, "mean": 8.5, "max": 10}


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "subtract.mlir").write_text(SUBTRACT)


def test_results_go_to_stdout_and_progress_to_stderr():
    status, out, err = tilewright("run models.py:affine --check")
    assert status == 0
    assert out.splitlines()[1].split() == ["result", "float32[4,", "2]", "7", "8.5", "10"]
    assert "agrees with eager" in out
    assert "compiling" in err
    assert "a model may print" in err


def test_run_a_function():
    assert report("run models.py:affine --check --threads 1") == {"results": [AFFINE], "error": 0, "agrees": True}


def test_run_an_export():
    names = {}
    exec(MODELS, names)
    torch.export.save(torch.export.export(*names["affine"]()), "affine.pt2")
    assert report("run affine.pt2 --check") == {"results": [AFFINE], "error": 0, "agrees": True}


def test_compile_then_run_the_saved_program():
    facts = report("compile models.py:affine -o affine.tw")
    assert [(each["name"], each["shape"]) for each in facts["inputs"]] == [("x", [4, 3]), ("bias", [2])]
    assert (facts["weight_bytes"], facts["flops"], facts["output"]) == (24, 48, "affine.tw")
    np.savez("inputs.npz", bias=np.ones(2, np.float32), x=np.ones((4, 3), np.float32))
    assert report("run affine.tw -i inputs.npz") == {"results": [AFFINE]}
    assert report("run affine.tw") == report("run affine.tw")  # seeded inputs


def test_run_mlir_on_files_in_order():
    np.save("first.npy", np.array([5, 5], np.float32))
    np.save("second.npy", np.array([1, 2], np.float32))
    assert tilewright("run subtract.mlir --entry subtract -i first.npy -i second.npy -o out.npy").status == 0
    assert np.load("out.npy").tolist() == [4, 3]


@pytest.mark.parametrize(("file", "read"), [("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)])
def test_several_results_with_nan_and_bfloat16(file, read):
    found = report(f"run models.py:several --check -o {file}")
    assert [(each["name"], each["max"]) for each in found["results"]] == [("half", 3), ("log", None)]
    assert dict(read(file))["half"].tolist() == [[-1, 2], [1, 3]]


def test_run_a_text_model_from_a_directory():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained("tiny")
    for flags, shape in (("", [1, 128, 50]), ("--shape 2x5", [2, 5, 50])):
        (logits,) = report(f"run hf:tiny --check {flags}")["results"]
        assert (logits["name"], logits["shape"], logits["dtype"]) == ("logits", shape, "float32")


def test_an_image_model_takes_its_configs_size():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained("tiny")
    assert report("compile hf:tiny")["inputs"] == [
        {"name": "pixel_values", "shape": [1, 3, 32, 32], "dtype": "float32"}
    ]
    assert "1x3x32x32" in tilewright("compile hf:tiny --shape 1x5").err


@pytest.mark.parametrize("stage", STAGES)
def test_emit(tmp_path, stage):
    expected = tw.compile("subtract.mlir").ir(stage)
    assert tilewright(f"compile subtract.mlir --emit {stage}")[:2] == (0, expected)
    assert report(f"compile subtract.mlir --emit {stage} -o stage.txt")["text"] == expected
    assert (tmp_path / "stage.txt").read_text() == expected


def test_bench():
    found = report("bench models.py:affine --peers eager --rounds 1 --threads 1")
    assert (found["agrees"], found["flops"], found["threads"], found["skipped"]) == (True, 48, 1, {})
    assert list(found["runtimes"]) == ["tilewright", "eager"]
    assert found["runtimes"]["tilewright"]["error"] == 0
    assert all(each["share_of_peak"] > 0 for each in found["runtimes"].values())


def test_bench_says_which_peers_it_skipped():
    status, out, _ = tilewright("bench subtract.mlir --peers eager --rounds 1 --threads 1")
    assert status == 0
    assert "FMA peak" in out
    assert "skipped eager: it needs a PyTorch model" in out


@pytest.mark.parametrize(
    "line", ["run models.py:two_faced --check", "bench models.py:two_faced --peers eager --rounds 1"]
)
def test_results_that_differ_fail_the_check(line):
    assert report(line, status=1)["agrees"] is False


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run absent.mlir", "no file absent.mlir"),
        ("run models.py", "file.py:function"),
        ("run models.py:absent", "no function absent"),
        ("run models.py:broken", "no such layer"),
        ("run models.py:bare", "must return (model, args)"),
        ("compile models.py:unsupported", "linalg_det"),
        ("run junk.tw", "junk.tw"),
        ("run junk.pt2", "junk.pt2"),
        ("run junk.mlir", "junk.mlir:1:1: error: there is no op named"),
        ("run hf:.", "cannot load hf:."),
        ("run subtract.mlir --entry other", "no function other"),
        ("run subtract.mlir --check", "not a PyTorch model"),
        ("run subtract.mlir --shape 3", "--shape"),
        ("run subtract.mlir -i junk.npy", "cannot read junk.npy"),
        ("run subtract.mlir -i three.npy", "takes 2 tensors"),
        ("run subtract.mlir -i three.npy -i three.npy", "[3]"),
        ("run subtract.mlir -o absent/out.npy", "absent"),
        ("run models.py:several -o out.npy", "2 results"),
        ("compile subtract.mlir -o absent/out.tw", "absent"),
        ("compile subtract.mlir --emit ttir -o absent/out.mlir", "absent"),
    ],
)
def test_bad_input_exits_with_1(tmp_path, line, words):
    for suffix in ("tw", "pt2", "mlir", "npy"):
        (tmp_path / f"junk.{suffix}").write_text("this is something else")
    np.save("three.npy", np.ones(3, np.float32))
    status, out, err = tilewright(line)
    assert (status, out) == (1, "")
    assert words in err[err.rfind("\n", 0, err.index("error: ")) + 1 :]
    assert "Traceback" not in err


@pytest.mark.parametrize(
    "line",
    [
        "",
        "fly",
        "run",
        "run subtract.mlir --colour",
        "run subtract.mlir --threads 0",
        "run subtract.mlir --target gpu",
        "run subtract.mlir --shape 1x",
        "run subtract.mlir -o out.txt",
        "run subtract.mlir --max-iterations 0",
        "compile subtract.mlir --emit binary",
        "bench subtract.mlir --peers nobody",
        "bench subtract.mlir --rounds 0",
    ],
)
def test_bad_usage_exits_with_2(line):
    status, out, err = tilewright(line)
    assert (status, out) == (2, "")
    assert "Usage:" in err


def test_the_package_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "tilewright", "--version"], text=True)
    assert printed == f"tilewright {metadata.version('tilewright')}\n"
