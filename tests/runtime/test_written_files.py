"""What is written to disk names no folder of this machine, and a killed writer's leftovers go."""

import inspect
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from commands import tilewright

import tilewright as tw
from tilewright.runtime.files import replacing
from tilewright.runtime.places import without_folders

TABLE, INDICES = torch.arange(64.0).reshape(2, 32), torch.tensor([1, 1])
CHECKED = """
func.func @main(%x: tensor<4xf32>, %i: tensor<2xi32>) -> tensor<2xf32> {
  %y = "ttir.gather"(%x, %i) <{dim = 0 : i32}> : (tensor<4xf32>, tensor<2xi32>) -> tensor<2xf32>
  check.expect_eq %y, %y : tensor<2xf32>
  return %y : tensor<2xf32>
}
"""
KILLED = """
import os, signal, sys
from pathlib import Path
from tilewright.runtime.files import replacing

with replacing(Path(sys.argv[1])) as new:
    new.with_name(".tmp1234").write_text("as safetensors leaves")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def lookup(indices):
    return TABLE[1 // indices].tanh()


LINE = inspect.getsourcelines(lookup)[1] + 1


def assert_no_folders(folder):
    files = [each for each in folder.rglob("*") if each.is_file()]
    assert files
    for file in files:
        for root in (Path(__file__).parents[2], folder.parent, Path(torch.__file__).parents[1]):
            assert str(root).encode() not in file.read_bytes(), file


def test_nothing_written_names_a_folder(tmp_path):
    cpu, card = (tw.compile(lookup, (INDICES,), **each) for each in ({}, {"target": "n150", "device": "sim"}))
    cpu.save(tmp_path / "cpu.tw"), card.save(tmp_path / "card.tw")
    cpu.emit(tmp_path, "object"), card.emit(tmp_path / "card")
    (tmp_path / "report.html").write_text(card.report().to_html())
    (tmp_path / "module.py").write_text(cpu.ir("torch"))
    assert_no_folders(tmp_path)
    assert f"test_written_files.py:{LINE}" in (tmp_path / "model.h").read_text()


def test_nor_does_what_comes_from_an_mlir_file(tmp_path):
    (source := tmp_path / "my model.mlir").write_text(CHECKED)
    (out := tmp_path / "out").mkdir()
    tw.compile(source).save(out / "model.tw")
    tilewright(["compile", str(source), "--emit", "linalg", "-o", str(out / "model.mlir")])
    assert_no_folders(out)
    assert "at my model.mlir:3" in (out / "model.mlir").read_text()


def test_a_generator_finds_its_models_folder_without_naming_it(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    (out := tmp_path / "out").mkdir()
    tw.compile_generator(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "tiny")).save(out / "tiny.tw")
    assert_no_folders(out)
    assert b"transformers/models/gpt2/modeling_gpt2.py" in (out / "tiny.tw").read_bytes()
    assert tw.load(out / "tiny.tw")._latest.settings["name"] == str(tmp_path / "tiny")


def test_a_live_program_names_the_whole_path(tmp_path):
    for _ in ("compiled", "from the cache"):
        with pytest.raises(tw.Error, match=f"at {__file__}:{LINE}"):
            (program := tw.compile(lookup, (INDICES,)))(INDICES - 1)
    program.save(tmp_path / "model.tw")
    with pytest.raises(tw.Error, match=f"at test_written_files.py:{LINE}"):
        tw.load(tmp_path / "model.tw")(INDICES - 1)


def test_only_places_are_cut():
    for text in ("a / b:1", "x[a /2]", 'loc("/layer1/conv")', "// a/b.py:1", "/* b.py:1 */", "https://a.org:80"):
        assert without_folders(text) == text
    assert without_folders(r'"loc(\22/a b/c.py\22:1:2)" loc("/d/e":3:4)') == r'"loc(\22c.py\22:1:2)" loc("e":3:4)'


def test_a_killed_saves_leftovers_go_at_the_next(tmp_path):
    path = tmp_path / "model[1].tw"
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 1 and not path.exists()
    tw.compile(lookup, (INDICES,)).save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_under_way_is_left_alone(tmp_path):
    with replacing(path := tmp_path / "model.tw") as slow:
        slow.write_text("slow")
        with replacing(path) as quick:
            quick.write_text("quick")
    assert path.read_text() == "slow" and list(tmp_path.iterdir()) == [path]
