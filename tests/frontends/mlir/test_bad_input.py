"""What the reader makes of files that are odd, wrong or too large."""

import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import tilewright
from frontends.mlir.mutations import SEEDS

import tilewright as tw
from tilewright.cli.tensors import seeded
from tilewright.frontends.mlir.limits import DEEPEST_NESTING
from tilewright.frontends.mlir.program import mlir_importer

T = "tensor<2xf32>"


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def function(body="", type=T, result="%x", name="main"):
    return f"func.func @{name}(%x: {type}, %i: tensor<i32>) -> {type} {{\n{body}\n  return {result} : {type}\n}}\n"


def branch(name, body, result):
    return f'{name} = "stablehlo.case"(%i) ({{{body}\nstablehlo.return {result} : {T} }}) : (tensor<i32>) -> {T}\n'


def nested(depth):
    body = f"%r0 = stablehlo.negate %x : {T}"
    for level in range(depth):
        body = branch(f"%r{level + 1}", body, f"%r{level}")
    return function(body, result=f"%r{depth}")


def calls(depth, width):
    def body(level):
        return "".join(f"%{n} = call @f{level + 1}(%x, %i) : ({T}, tensor<i32>) -> {T}\n" for n in range(width))

    levels = [function(body(level), name=f"f{level}" if level else "main") for level in range(depth)]
    return "".join([*levels, function(name=f"f{depth}")])


def refusal(data):
    Path("model.mlir").write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(tw.Error) as raised:
        tw.compile("model.mlir")
    return str(raised.value)


SPELLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16, as PowerShell redirects": lambda text: text.encode("utf-16"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "comments": lambda text: text.replace("\n", ' // a "quote, a } and a > in loc(\n').encode(),
    "comments within lists": lambda text: text.replace(", ", ", // offset_dims = [9] >\n").encode(),
    "a comment in Latin-1": lambda text: f"{text}// café".encode("latin-1"),
}


@pytest.mark.parametrize("name", ["ttir_mlp", "ttir_constants", "hlo_gather", "hlo_reduce", "hlo_products"])
def test_the_spelling_of_a_file_changes_nothing(name):
    text = re.sub("//.*", "", SEEDS[name])
    expected = tilewright("opt", text).out
    for spelling, spell in SPELLINGS.items():
        Path("model.mlir").write_bytes(spell(text))
        assert tilewright("opt model.mlir") == (0, expected, ""), spelling


@pytest.mark.parametrize("spelling", ["crlf", "byte-order mark", "tabs"])
def test_a_diagnostic_gives_the_place_and_the_line(spelling):
    text = function(f'  %0 = "ttir.abs"(%y) : ({T}) -> {T}')
    assert refusal(SPELLINGS[spelling](text)).splitlines() == [
        "model.mlir:2:19: error: %y is not defined before this use",
        f'  %0 = "ttir.abs"(%y) : ({T}) -> {T}',
        "                  ^",
    ]


def test_a_diagnostic_in_any_part_has_its_line():
    line = f'  %0 = "ttir.fly"(%x) : ({T}) -> {T}'
    message = refusal("// -----\n".join([function(name="a"), function(line), function(name="b")]))
    assert message.splitlines()[:2] == ["model.mlir:7:3: error: ttir.fly is not an op that can be compiled", line]


def test_a_file_that_is_cut_anywhere():
    text = SEEDS["ttir_elementwise"].rstrip()
    for end in range(text.index("{") + 1, len(text), 7):
        assert re.match(r"model\.mlir:\d+:\d+: error: .*\n.*\n *\^$", refusal(text[:end]))
    assert "the text ends too soon: expected an op" in refusal(text[:-1])


def test_names_that_are_not_ascii():
    """MLIR prints them as escaped bytes, and so do we."""
    text = function(f'%0 = stablehlo.negate %x : {T} loc("\\C3\\A9"("/jos\\C3\\A9/a.py":1:2))', result="%0")
    Path("modèle.mlir").write_text(text.replace(f"%x: {T}", f'%x: {T} {{ttir.name = "\\C3\\A9//"}}'), "utf-8")
    tw.compile("modèle.mlir").save("model.tw")
    program = tw.load("model.tw")
    assert program.inputs[0].name == "é//"
    assert "ttir.neg" in program.ir("ttir")
    assert len(seeded(program)) == 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty; it should hold a module with a func.func"),
        ("\ufeff \n// a comment\n// -----\n", "is empty"),
        ("module {}", "defines no function; it should hold a func.func"),
        (b"ML\xefR\x0dMLIR22.1.8\x00", "is MLIR bytecode; turn it into text with"),
        (f"\x1b[32m{function()}", "U+001B (a terminal's colour code); remove it"),
        (function("\u200b"), "2:1: error: unexpected character U+200B (zero width space)"),
        (function(f"%0 = stablehlo.abs %x : ({T}) -> tensor<2xcomplex<f32>>"), "operands to be complex"),
        (SEEDS["hlo_gather"].replace("dim = 1>, unique", "dim = a>, unique"), "an index_vector_dim within their rank"),
        (bytes(range(256)), "model.mlir:1:1: error"),
        (function(f"%0 = stablehlo.constant dense_resource<__elided__> : {T}"), "hint: print the module again"),
        (function(f'%0 = "ttir.constant"() {{value = opaque<"elided", "0xDEAD"> : {T}}} : () -> {T}'), "left out"),
        (function(type="tensor<2xf8E4M3FN>"), "f8E4M3FN is not supported; convert it to one of f64, f32"),
        (function(type="tensor<2xi4>"), "i4 is not supported; convert it"),
        (function('%0 = "ttir.empty"() : () -> tensor<?xf32>'), "does not follow from the arguments' shapes"),
        (function(type="tensor<*xf32>"), "must be tensors of a known rank"),
        (function(type="tensor<2xcomplex<f32>>"), "pass their real and imaginary parts"),
        (function("%0 = stablehlo.constant dense<1.0> : f32"), "a constant needs a tensor type, not f32"),
        (function(f"%0 = stablehlo.reduce_precision %x, format = 5 : {T}"), "a format such as e5m10"),
    ],
)
def test_a_message_says_what_to_do(text, words):
    assert words in refusal(text)


@pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs Debian's mlir-22-tools")
def test_real_bytecode():
    subprocess.run(["mlir-opt-22", "--emit-bytecode", "-o", "model.mlirbc"], input=function(), text=True, check=True)
    for line in ("run model.mlirbc", "opt model.mlirbc", "opt"):
        status, _, err = tilewright(line, Path("model.mlirbc").read_bytes())
        assert status == 1
        assert "is MLIR bytecode" in err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nested(DEEPEST_NESTING), "beyond the limit of 64 levels"),
        ("#a = " + "[" * 100_000, "beyond the limit of 64 levels"),
        ("!a = " + "tuple<" * 100_000, "beyond the limit of 64 levels"),
        ("#a = loc(" + "callsite(" * 100_000, "beyond the limit of 64 levels"),
        ("#a = affine_map<(d0) -> " + "(" * 100_000, "nested too deeply"),
        ("#a0 = 1\n" + "".join(f"#a{n + 1} = [#a{n}]\n" for n in range(5000)), "65:1: error: the aliases"),
        ("#a0 = 1\n" + "".join(f"#a{n + 1} = [#a{n}, #a{n}]\n" for n in range(60)), "16,777,216 characters"),
        (calls(100, 1), "nest beyond the limit of 64"),
        (calls(40, 2), "beyond the limit of 500,000 ops"),
        (function(type=f"tensor<{'1x' * 25}f32>"), "a rank of 25 is beyond the limit of 24"),
        (function(type="tensor<2147483648xf32>"), "2,147,483,647 for a dimension"),
        (function("%0 = stablehlo.constant dense<1> : tensor<1000000x1000000xi8>"), "68,719,476,736 elements"),
        (function("%0 = stablehlo.iota dim = 0 : tensor<0x1000000x1000000xi8>"), "68,719,476,736 elements"),
    ],
    ids=range(13),
)
def test_limits(text, words):
    assert words in refusal(text)


def test_nesting_within_the_limit_runs():
    x = np.array([1, 2], np.float32)
    assert tw.compile(nested(DEEPEST_NESTING - 6))(x, np.int32(0)).tolist() == [-1, -2]


@pytest.mark.parametrize(("value", "element"), [("0.1", "f64"), ('"0x0000803F"', "f32"), ("true", "i1")])
def test_a_splat_is_never_expanded(value, element):
    huge, small = f"tensor<200000x200000x{element}>", f"tensor<1x2x{element}>"
    body = f"%0 = stablehlo.constant dense<{value}> : {huge}\n%1 = stablehlo.slice %0 [5:6, 0:2] : ({huge}) -> {small}"
    tracemalloc.start()
    try:
        printed = tilewright("opt", function(body, small, "%1")).out
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 26
    assert "200000x200000" in printed
    program = tw.compile(function(body, small, "%1"))
    assert program(*seeded(program)).tolist() == [[0.1 if element == "f64" else 1] * 2]


def test_index_elements_are_int64():
    program = tw.compile(function("%0 = stablehlo.add %x, %x : tensor<2xindex>", "tensor<2xindex>", "%0"))
    assert program(np.array([1, 1 << 40]), np.int32(0)).tolist() == [2, 1 << 41]


def python_calls(text):
    """A measure of work that does not depend on the machine."""
    count = 0

    def tick(*_):
        nonlocal count
        count += 1

    sys.setprofile(tick)
    try:
        mlir_importer(text, None, 1)({})
    finally:
        sys.setprofile(None)
    return count


GROWING = {
    "regions": lambda n: function("".join(branch(f"%{k}", "", "%x") for k in range(n))),
    "parts": lambda n: "// -----\n".join([function()] * n),
    "functions": lambda n: "".join(function(name=f"f{k}") for k in range(n)) + function(),
    "elements": lambda n: function(f"%0 = stablehlo.constant dense<{[1] * 20 * n}> : tensor<{20 * n}xi32>"),
    "locations": lambda n: (
        "#l0 = loc(unknown)\n" + "".join(f"#l{k + 1} = loc(callsite(#l{k} at #l{k}))\n" for k in range(n)) + function()
    ),
}


@pytest.mark.parametrize("kind", GROWING)
def test_reading_is_linear(kind):
    python_calls(GROWING[kind](1))
    assert python_calls(GROWING[kind](200)) < 4.4 * python_calls(GROWING[kind](50))


@pytest.mark.parametrize("run", [" ", "a", '\\"', "a = [", "/"])
def test_a_long_run_of_one_character_does_not_make_a_pattern_backtrack(run):
    """In quadratic time, these would take an hour."""
    filler = run * 400_000
    inside = f'"{filler}"' if run in ('\\"', "a = [", "/") else filler
    text = function(f"%0 = stablehlo.negate %x {{a = #my.thing<{inside} b = 1>}} : {T}") + f"{{-# {inside} #-}}"
    assert [each.name for each in mlir_importer(text, None, 1)({}).signature.inputs] == ["x", "i"]
