"""`tilewright opt`: its flags and its pipes. tests/filecheck has the tests of each pass."""

import re
import subprocess
import sys

import pytest
from commands import tilewright
from frontends.mlir.mutations import SEEDS
from stages import PASSES

SOFTMAX = """
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "ttir.softmax"(%x) <{dimension = 0 : si32}> : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
"""
BROKEN = SOFTMAX.replace("dimension = 0", "dimension = 1")


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "softmax.mlir").write_text(SOFTMAX)


def printed(line, stdin=""):
    status, out, err = tilewright(f"opt {line}", stdin)
    assert status == 0, err
    return out


@pytest.mark.parametrize(
    "line",
    [
        "--decompose --recognise --decompose softmax.mlir",
        "-decompose",
        "- --decompose -o -",
        "--pass-pipeline=decompose",
        "-pass-pipeline 'builtin.module(func.func(recognise), decompose)'",
    ],
)
def test_spellings_of_one_pipeline(line):
    assert printed(line, SOFTMAX) == printed("softmax.mlir --decompose") != printed("softmax.mlir")


def test_passes_run_in_the_order_of_their_flags():
    assert "ttir.softmax" not in printed("softmax.mlir --recognise --decompose")
    assert tilewright("opt softmax.mlir --decompose --ttir-to-linalg").status == 0
    assert tilewright("opt softmax.mlir --ttir-to-linalg --decompose").status == 1


@pytest.mark.parametrize(
    ("name", "form"),
    [("ttir_mlp", ""), ("ttir_cache", ""), ("hlo_checks", ""), ("hlo_control", "--mlir-print-op-generic")],
)
def test_each_pass_reads_what_the_last_one_printed(name, form):
    text = SEEDS[name]
    for each in PASSES:
        text = printed(f"--{each} {form * (each != 'bufferize')}", text)
    at_once = printed(f"--pass-pipeline {','.join(PASSES)}", SEEDS[name])
    place = re.compile(r"<stdin>:\d+:\d+")  # in the messages of checks
    assert place.sub("", text) == place.sub("", at_once)


def test_a_real_pipe():
    command = [sys.executable, "-m", "tilewright", "opt", "--decompose"]
    assert subprocess.check_output(command, input=SOFTMAX, text=True) == printed("--decompose", SOFTMAX)


def test_output_file_is_kept_whole_by_a_failure(tmp_path):
    assert printed("softmax.mlir -o out.mlir") == ""
    assert tilewright("opt -o out.mlir", BROKEN).status == 1
    assert (tmp_path / "out.mlir").read_text() == printed("softmax.mlir")


def test_print_after_all_and_timing_go_to_stderr():
    _, out, err = tilewright("opt softmax.mlir --simplify --decompose --mlir-print-ir-after-all --mlir-timing")
    assert out == printed("softmax.mlir --simplify --decompose")
    assert re.findall(r"IR Dump After (\S+)", err) == ["simplify", "decompose"]
    assert printed("softmax.mlir --simplify") in err
    assert out in err
    assert re.findall(r"%\)  (\S+)", err) == ["parse", "simplify", "decompose", "Total"]


def test_a_broken_part_does_not_stop_the_others():
    status, out, err = tilewright("opt --split-input-file", "// -----\n".join([SOFTMAX, BROKEN, SOFTMAX]))
    assert status == 1
    assert out.split("// -----\n") == [printed("softmax.mlir"), "", printed("softmax.mlir")]
    assert err.startswith("<stdin>:9:3: error: ttir.softmax")


def test_a_later_stage_is_verified():
    text = printed("softmax.mlir --decompose --ttir-to-linalg")
    wrong = text.replace("-> tensor<8xf32> {", "-> tensor<9xf32> {", 1)
    status, _, err = tilewright("opt --fuse", wrong)
    assert status == 1
    assert re.match(r"<stdin>:2:3: error: @main returns the shape \[8\], not \[9\]", err)


@pytest.mark.parametrize(
    ("line", "stdin", "words"),
    [
        ("absent.mlir", "", "cannot read absent.mlir"),
        ("softmax.mlir -o absent/out.mlir", "", "cannot write absent"),
        ("", "", "<stdin> is empty"),
        ("", "func.func private @f() { return }", "no public function"),
        ("--verify-diagnostics", SOFTMAX + "// expected-error-re {{a {{(}} b}}", "<stdin>:6: this is not a regular"),
        ("--verify-diagnostics", SOFTMAX + "// expected-error @next {{a}}", "<stdin>:6: write this as"),
    ],
)
def test_bad_input_exits_with_1(line, stdin, words):
    status, _, err = tilewright(f"opt {line}", stdin)
    assert status == 1
    assert words in err


@pytest.mark.parametrize(
    "line",
    ["--cse", "--pass-pipeline=cse", "--pass-pipeline=any(fuse", "--fuse --pass-pipeline=fuse", "second.mlir", "-o"],
)
def test_bad_usage_exits_with_2(line):
    assert tilewright(f"opt softmax.mlir {line}")[:2] == (2, "")
