"""Whole programs for a card: options, targets, emitted files, and the commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from stages import CARD_STAGES
from tenstorrent.real_ttnn import needs_ttnn
from torch import nn

import tilewright as tw
from tilewright.cli.main import main
from tilewright.ir.chips import BOARDS
from tilewright.runtime.comparing import correlation, relative_error
from tilewright.targets.tenstorrent import artifact
from tilewright.targets.tenstorrent.limits import LIMITS
from tilewright.targets.tenstorrent.summary import summary_of

X = torch.randn(32, 256, generator=torch.Generator().manual_seed(0))
MODELS = """
import torch

def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))), (torch.randn(32, 64),)

def cancelling():
    return lambda x: (x + 1000).relu() - 1000, (torch.randn(32, 64),)

def large():
    with torch.device("meta"):
        return torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.LayerNorm(2048)), (torch.empty(64, 2048),)
"""
PRODUCT = """
func.func @main(%x: tensor<32x64xf32>, %w: tensor<64x64xf32> {ttcore.argument_type = #ttcore.argument_type<parameter>})
    -> tensor<32x64xf32> {
  %e = "ttir.exp"(%w) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  %y = "ttir.matmul"(%x, %e) : (tensor<32x64xf32>, tensor<64x64xf32>) -> tensor<32x64xf32>
  return %y : tensor<32x64xf32>
}
"""


def mlp():
    return nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 64))


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=96, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), (torch.randint(96, (1, 32)),)


def bert():
    config = transformers.BertConfig(
        vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128
    )
    return transformers.BertModel(config, add_pooling_layer=False), (
        torch.randint(96, (2, 40)),
        (torch.arange(80).view(2, 40) < 70).long(),
    )


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=40)
    return transformers.ResNetForImageClassification(config), (torch.randn(1, 3, 32, 32),)


def error_of(model, **options):
    result = tw.compile(model, (X,), target="n150", device="sim", **options)(X)
    return relative_error(result.numpy(), model(X).detach().numpy())


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "product.mlir").write_text(PRODUCT)
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        with pytest.raises(SystemExit) as exit:
            main([*line.split(), *more])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("make", "fused"), [(llama, "rotary_embedding rms_norm"), (bert, "layer_norm"), (resnet, "conv2d")]
)
def test_a_model_is_simulated_with_its_body_on_the_card(make, fused):
    model, args = make()
    program = tw.compile(model.eval(), args, target="n150", device="sim")
    summary = summary_of(program._artifact.module)
    assert {f"ttnn.{op}" for op in fused.split()} <= set(summary.device_ops) and summary.round_trips == 0
    assert correlation(program(*args)[0].numpy(), model(*args)[0].detach().numpy()) > 0.999


@needs_ttnn
@pytest.mark.parametrize("make", [llama, bert, resnet])
def test_a_model_through_ttnn(make, board, on_ttnn):
    model, args = make()
    result = on_ttnn(tw.compile(model.eval(), args, target=board), *args)[0]
    assert correlation(result.numpy(), model(*args)[0].detach().numpy()) > 0.99


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("weight_dtype", ["bf16", "bfp8", "bfp4"]),
        ("math_fidelity", ["hifi4", "hifi2", "lofi"]),
        ("fp32_accumulation", [True, False]),
        ("activation_dtype", ["f32", "bf16"]),
    ],
)
def test_each_step_down_in_precision_costs_accuracy(option, values):
    model = mlp()
    errors = [error_of(model, **{option: value}) for value in values]
    assert errors == sorted(set(errors)) and errors[0] < 0.01


def test_a_glob_sets_the_precision_of_some_modules():
    text = tw.compile(mlp(), (X,), target="p150", weight_dtype={"*": "bfp4", "2": "bfp8"}).ir("ttnn")
    assert "256x128xf32, #ttnn.held<bfp4" in text and "128x64xf32, #ttnn.held<bfp8" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "n999"}, "the targets are: cpu, n150, p150"),
        ({"target": "n150", "weight_dtype": "int3"}, "one of bf16, bfp8, bfp4"),
        ({"target": "n150", "math_fidelity": {"decoder.*": "lofi"}}, "matches no op"),
        ({"target": "n150", "device": "gpu"}, "one of sim, ttnn"),
        ({"target": "n150", "device": "ttnn"}, "pip install ttnn"),
        ({"target": "n150", "hoist": [3]}, "as strings"),
        ({"target": "absent.json"}, "cannot read the chip description"),
        ({"target": {"name": "mine"}}, "needs a string for architecture"),
        ({"hoist": "gelu"}, "for a card"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(mlp(), (X,), **options)


def test_a_chip_from_a_file_and_weights_beyond_its_dram(tmp_path):
    small = BOARDS["n150"].to_json() | {"name": "small", "dram_banks": 1, "dram_bank_bytes": 80_000}
    (path := tmp_path / "chip.json").write_text("\ufeff" + json.dumps(small, indent=1).replace("\n", "\r\n"))
    with pytest.raises(tw.Error, match=r"needs 0\.09 MiB for its weights.*small has 0\.08 MiB"):
        tw.compile(mlp(), (X,), target=path)
    assert "bfloat4_b" in tw.compile(mlp(), (X,), target=path, weight_dtype="bfp4").ir("python")


def test_with_no_card_it_simulates_and_says_so_once(recwarn, monkeypatch):
    monkeypatch.setattr(artifact, "has_card", lambda: False)
    artifact._say_once_that_it_is_simulated.cache_clear()
    for _ in range(2):
        assert tw.compile(torch.relu, (X,), target="n150")(X.numpy()).dtype == np.float32
    assert ["simulator" in str(each.message) for each in recwarn].count(True) == 1


def test_saving_keeps_the_options(tmp_path):
    program = tw.compile(mlp(), (X,), target="p150", device="sim", weight_dtype={"0": "bfp4"}, hoist="gelu")
    program.save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")
    assert loaded(X).equal(program(X)) and loaded.ir("python") == program.ir("python")


def test_torch_compile_takes_a_target():
    model = mlp()
    with torch.no_grad():
        result = torch.compile(model, backend="tilewright", options={"target": "n150", "device": "sim"})(X)
        assert result.equal(result.bfloat16().float()) and correlation(result.numpy(), model(X).numpy()) > 0.999


def test_every_stage_prints():
    program = tw.compile(mlp(), (X,), target="n150")
    assert len({program.ir(stage) for stage in CARD_STAGES}) >= len(CARD_STAGES) - 1
    with pytest.raises(tw.Error, match="the stages are: ttir, optimized, hoisted"):
        program.ir("asm")


def hostile():
    name = 'x"\n"""); import os #\\'
    model = nn.ModuleDict({name: nn.Embedding(9, 8), "class": nn.Linear(8, 8), "ttnn": nn.Softmax(0)})
    return (lambda **given: model["ttnn"](model["class"](model[name](given["device"])).flip(0))), {
        "device": torch.arange(4)
    }


@pytest.mark.parametrize("make", [llama, bert, resnet, hostile])
def test_emitted_code_passes_ruff(make, tmp_path):
    model, given = make()
    args, kwargs = ((), given) if isinstance(given, dict) else (given, {})
    tw.compile(model.eval() if isinstance(model, nn.Module) else model, args, kwargs, target="n150").emit(tmp_path)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--line-length=120", "--select=E,F,W,I,B", tmp_path]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    assert not any(
        line.lstrip().startswith(("import os", '"""); ')) for line in (tmp_path / "model.py").read_text().split("\n")
    )


@pytest.mark.parametrize("name", ["model.py", "weights.safetensors"])
def test_emit_replaces_only_what_it_wrote(name, tmp_path):
    program = tw.compile(mlp(), (X,), target="n150")
    program.emit(tmp_path / "out")
    program.emit(tmp_path / "out")
    (edited := tmp_path / "out" / name).write_bytes(b"# mine\n" + edited.read_bytes())
    before = {path: path.read_bytes() for path in edited.parent.iterdir()}
    with pytest.raises(tw.Error, match=f"{name} was not written by emit"):
        tw.compile(torch.relu, (X,), target="n150").emit(tmp_path / "out")
    assert before == {path: path.read_bytes() for path in edited.parent.iterdir()}


def test_per_op_names_the_module_that_loses_accuracy(command):
    status, out, _ = command("run models.py:mlp --target n150 --device sim --weight-dtype 1=bfp4 --per-op --json")
    first, second, third = json.loads(out)["ops"]
    assert status == 0 and json.loads(out)["worst"][0]["path"] == "1"
    assert max(first["accumulated"], third["alone"]) < 0.01 < 0.05 < min(second["alone"], third["accumulated"])
    assert (
        "worst: ttnn.linear at 1,"
        in command("run models.py:mlp --target n150 --device sim --weight-dtype 1=bfp4 --per-op")[1]
    )


def test_run_checks_a_card_by_pcc(command):
    assert command("run models.py:mlp --target n150 --device sim --check")[0] == 0
    assert command("run models.py:cancelling --target n150 --device sim --check")[0] == 1


def test_compile_writes_a_folder(command, tmp_path):
    assert command("compile models.py:mlp --target p150 --emit python -o out")[0] == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["model.py", "weights.safetensors"]


@needs_ttnn
def test_check_needs_only_shapes(command):
    status, out, _ = command("check models.py:large --json")
    assert (status, json.loads(out)["accepted"]) == (0, True)


@needs_ttnn
def test_check_maps_a_rejection_to_its_op(command, monkeypatch):
    from tilewright.targets.tenstorrent.emit import functions

    spell, wrong = functions.call_for, 'residual_input_tensor=prepared["x0_weight"], '
    monkeypatch.setattr(functions, "call_for", lambda *args: spell(*args).replace("epsilon=", wrong + "epsilon="))
    status, out, _ = command("check models.py:large --target p150")
    assert status == 1 and out.startswith("ttnn rejects ttnn.layer_norm at 1")


def test_check_says_how_to_get_ttnn(command, monkeypatch):
    monkeypatch.setenv("TTNN_PYTHON", sys.executable)
    status, _, err = command("check models.py:mlp")
    assert status == 1 and "pip install ttnn" in err


def test_opt_takes_the_options_of_tt_mlir(command):
    options = (
        "experimental-weight-dtype=bfp_bf8 enable-cpu-hoisted-const-eval=false optimization-level=2 system-desc-path=x"
    )
    status, out, err = command("opt product.mlir", f"--ttir-to-ttnn-backend-pipeline={options}")
    assert status == 0 and "ttnn.exp" in out and "held<bfp8" in out
    assert (
        "tile, l1>" in out and err == "warning: system-desc-path is ignored: mock-system-desc-arch chooses the chip\n"
    )
    assert "tile, l1>" not in command("opt product.mlir --ttir-to-ttnn-backend-pipeline=optimization-level=0")[1]
    options = "override-output-layout=matmul=1x2:l1:width_sharded tensor-l1-usage-cap=0.5"
    assert "width_sharded, 1, 2>" in command("opt product.mlir", f"--ttir-to-ttnn-backend-pipeline={options}")[1]
    assert "ttir.exp" in command("opt product.mlir --ttir-to-ttnn-backend-pipeline")[1]
    assert command("opt product.mlir --ttir-to-ttnn-backend-pipeline=enable-const-eval=maybe")[0] == 2


def test_a_chip_description_of_version_1_opens():
    program = tw.compile(torch.relu, (X,), target=Path(__file__).with_name("formats") / "chip-v1.json")
    assert '"rows of cores": 7' in program.ir("python")


def test_the_manual_gives_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "tenstorrent.md").read_text()
    assert [each.reason for each in LIMITS if each.reason.lower() not in page.lower()] == []
