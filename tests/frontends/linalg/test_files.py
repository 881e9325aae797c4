"""What `mlir-runner` cannot judge: other tools' files, the ops that are reached, dynamic sizes, and failures."""

import numpy as np
import pytest
from commands import tilewright
from frontends.linalg.functions import Function, joined

import tilewright as tw

T = "tensor<4xf32>"
X = np.arange(4, dtype="f4")


def function(body, arguments=f"%x: {T}", result=T):
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


def generic(maps, body="linalg.yield %a : f32", ins=T):
    kinds = joined(['"parallel"'] * (maps[0].split("->")[0].count(",") + 1))
    return function(
        f"%r = linalg.generic {{indexing_maps = [{joined(f'affine_map<{each}>' for each in maps)}], "
        f"iterator_types = [{kinds}]}} ins(%y : {ins}) outs(%x : {T}) {{\n^bb0(%a: f32, %b: f32):\n{body}\n}} -> {T}",
        f"%x: {T}, %y: {ins}",
    )


SAME = ["(i) -> (i)"] * 2
TORCH_MLIR = """
#map = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module attributes {torch.debug_module_name = "Model"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%arg0: tensor<1x1x4xf32>) -> tensor<1x1x3xf32> {
    %cst = arith.constant dense_resource<weight> : tensor<1x1x2xf32>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %0 = tensor.empty() : tensor<1x1x3xf32>
    %1 = linalg.fill ins(%cst_0 : f32) outs(%0 : tensor<1x1x3xf32>) -> tensor<1x1x3xf32>
    %2 = linalg.conv_1d_ncw_fcw {dilations = dense<1> : vector<1xi64>, strides = dense<1> : vector<1xi64>}
      ins(%arg0, %cst : tensor<1x1x4xf32>, tensor<1x1x2xf32>) outs(%1 : tensor<1x1x3xf32>) -> tensor<1x1x3xf32>
    %3 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%2 : tensor<1x1x3xf32>) outs(%0 : tensor<1x1x3xf32>) {
    ^bb0(%in: f32, %out: f32):
      %4 = arith.cmpf ugt, %in, %cst_0 : f32
      %5 = arith.select %4, %in, %cst_0 : f32
      linalg.yield %5 : f32
    } -> tensor<1x1x3xf32>
    return %3 : tensor<1x1x3xf32>
  }
}
{-#
  dialect_resources: { builtin: { weight: "0x0400000000000040000080BF" } }
#-}
"""


def test_a_file_from_torch_mlir(tmp_path):
    (path := tmp_path / "model.mlir").write_text(TORCH_MLIR)
    assert tilewright(["run", str(path)]).status == 0
    tw.compile(path).save(tmp_path / "model.tw")
    program = tw.load(tmp_path / "model.tw")
    assert program(X.reshape(1, 1, 4)).tolist() == [[[0, 0, 1]]]
    assert "conv2d" in program.ir("torch")


def test_older_spellings():
    square, x = "tensor<2x2xf32>", X.reshape(2, 2)
    lines = f"""
    %a = linalg.matmul_transpose_a ins(%x, %x : {square}, {square}) outs(%x : {square}) -> {square}
    %b = linalg.matmul_transpose_b ins(%a, %x : {square}, {square}) outs(%x : {square}) -> {square}
    %c = linalg.map ins(%b : {square}) outs(%x : {square}) (%in: f32) {{
      %n = arith.negf %in : f32
      linalg.yield %n : f32
    }}
    %r = linalg.elemwise_binary {{fun = #linalg.binary_fn<sub>}} ins(%c, %x : {square}, {square}) outs(%x : {square})
      -> {square}"""
    text = function(lines, f"%x: {square}", square).replace("func.func", "util.func public")
    np.testing.assert_array_equal(tw.compile(text.replace("return", "util.return"))(x), -((x.T @ x + x) @ x.T + x) - x)


def test_ops_that_upstream_cannot_run():
    f, values = Function("main"), [1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 1e-40, 1e6, -np.inf, 3]
    x, halves, flags = f.argument("tensor<7xf32>", values), "tensor<7xf16>", "tensor<7xi1>"
    for mode in ("downward", "upward", "toward_zero", "to_nearest_away"):
        f.results += f.ops(f"arith.truncf {x} {mode} : {x.type} to {halves}", halves)
    f.results += [f.op(f"math.{name} {x} : {x.type}", flags) for name in ("isinf", "isnormal")]
    low, high = (f.op(f"arith.constant dense<{n}.0> : {x.type}", x.type) for n in (0, 1))
    f.results += f.ops(f"math.clampf {x} to [{low}, {high}] : {x.type}", x.type)
    f.results += f.ops(f"math.sincos {low} : {x.type}", x.type, x.type)
    up, inf = 1 + 2**-10, np.inf
    assert [each.tolist() for each in tw.compile(f.text())(*f.inputs)] == [
        [1, -up, 1, 0, 65504, -inf, 3],
        [up, -1, up, 2**-24, inf, -inf, 3],
        [1, -1, 1, 0, 65504, -inf, 3],
        [up, -up, 1, 0, inf, -inf, 3],
        [0, 0, 0, 0, 0, 1, 0],
        [1, 1, 1, 0, 1, 0, 1],
        [1, 0, 1, np.float32(1e-40), 1, 0, 1],
        [0] * 7,
        [1] * 7,
    ]


def product(loops, *operands, flags=""):
    f = Function("main")
    *ins, out = ((f.argument(type), indices) for type, indices in operands)

    def body(a, b, total):
        term = f.op(f"arith.mulf {b}, {a} : {a.type}", a.type)
        return f.ops(f"arith.addf {term}, {total} {flags} : {a.type}", a.type)

    f.results = f.generic(loops, ins, [out], body)
    return f.text()


HALVES = [("tensor<8x4xf16>", "mk"), ("tensor<4x8xf16>", "kn"), ("tensor<8x8xf16>", "mn")]
IMAGE = "tensor<2x16x17x17xf32>", ["n", "c", "h * 2 + y", "w * 2 + x"]
REACHED = {
    "matmul": product("kmbn", ("tensor<8x2x4xf32>", "mbk"), ("tensor<6x4x2xf32>", "nkb"), ("tensor<6x2x8xf32>", "nbm")),
    "matmul flat": product(
        "mnk", ("tensor<32xf32>", ["m * 4 + k"]), ("tensor<4x6xf32>", "kn"), ("tensor<8x6xf32>", "mn")
    ),
    "matmul of halves": product("mnk", *HALVES, flags="fastmath<reassoc>"),
    "conv2d": product("nhwfcyx", IMAGE, ("tensor<3x3x16x4xf32>", "yxcf"), ("tensor<2x8x8x4xf32>", "nhwf")),
    "conv2d depthwise": product("nhwcyx", IMAGE, ("tensor<16x3x3xf32>", "cyx"), ("tensor<2x16x8x8xf32>", "nchw")),
}


@pytest.mark.parametrize("name", REACHED)
def test_a_generic_reaches_its_op(name):
    text = tw.compile(REACHED[name]).ir("ttir")
    assert f"ttir.{name.split()[0]}" in text
    assert not any(other in text for other in ("ttir.gather", "ttir.multiply", "scf.while"))


def test_halves_round_at_each_step():
    assert "scf.while" in tw.compile(product("mnk", *HALVES)).ir("ttir")


def test_dynamic_sizes():
    any = "tensor<?x?xf32>"
    lines = f"""
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %one = arith.constant 1.0 : f32
    %m = tensor.dim %a, %c0 : {any}
    %n = tensor.dim %b, %c1 : {any}
    %e = tensor.empty(%m, %n) : {any}
    %f = linalg.fill ins(%one : f32) outs(%e : {any}) -> {any}
    %p = linalg.matmul ins(%a, %b : {any}, {any}) outs(%f : {any}) -> {any}
    %less = arith.subi %n, %c1 : index
    %r = tensor.extract_slice %p[0, 1] [%m, %less] [1, 1] : {any} to {any}"""
    program = tw.compile(function(lines, f"%a: {any}, %b: {any}", any))
    for m, k, n in ((2, 3, 4), (5, 1, 2)):
        a, b = np.arange(m * k, dtype="f4").reshape(m, k), np.arange(k * n, dtype="f4").reshape(k, n)
        np.testing.assert_array_equal(program(a, b), (a @ b + 1)[:, 1:])
    with pytest.raises(tw.Error):
        program(a, a)


SQUARE = "tensor<2x2xf32>"
IS_SMALL = '%two = arith.constant 2 : index\n%ok = arith.cmpi ult, %i, %two : index\ncf.assert %ok, "too far"'
BOUNDS = "%c0 = arith.constant 0 : index\n%c1 = arith.constant 1 : index\n"
FAILING = {
    "extract": f"%e = tensor.extract %x[%c0, %i] : {SQUARE}\n%r = tensor.splat %e : {SQUARE}",
    "insert": f"%e = arith.constant 1.0 : f32\n%r = tensor.insert %e into %x[%c0, %i] : {SQUARE}",
    "slice": f"%s = tensor.extract_slice %x[0, %i] [1, 1] [1, 1] : {SQUARE} to tensor<f32>\n"
    f"%r = linalg.broadcast ins(%s : tensor<f32>) outs(%x : {SQUARE}) dimensions = [0, 1]",
    "assertion in a branch": f"%c = arith.cmpi ne, %i, %c0 : index\nscf.if %c {{\n{IS_SMALL}\n}}\n"
    f"%r = arith.negf %x : {SQUARE}",
    "assertion in a loop": f"scf.for %k = %c0 to %i step %c1 {{\n{IS_SMALL}\n}}\n%r = arith.negf %x : {SQUARE}",
    "assertion in a body": f"%r = linalg.map outs(%x : {SQUARE}) (%a: f32) {{\n{IS_SMALL}\nlinalg.yield %a : f32\n}}",
}


@pytest.mark.parametrize("name", FAILING)
def test_a_call_fails_only_where_it_must(name):
    program = tw.compile(function(BOUNDS + FAILING[name], f"%x: {SQUARE}, %i: index", SQUARE))
    program(X.reshape(2, 2), np.array(1))
    with pytest.raises(tw.Error, match=r"too far|out of range"):
        program(X.reshape(2, 2), np.array(2))


REFUSED = [
    (function("%m = memref.alloc() : memref<4xf32>"), "2:1: error: memref.alloc is not an op that can be compiled"),
    (function('%r = "vector.step"() : () -> tensor<4xf32>'), "2:1: error: vector.step is not an op"),
    (function(f"%r = linalg.fill_rng_2d outs(%x : {T}) -> {T}"), "2:1: error: linalg.fill_rng_2d is not an op"),
    (function(f"%r = ml_program.global_load @seed : {T}"), "ml_program.global_load is not an op"),
    (generic(SAME, '%u = "my.op"() : () -> f32\nlinalg.yield %a : f32'), "4:1: error: my.op is not an op"),
    (function("", "%r: memref<4xf32>", "memref<4xf32>"), "the type memref<4xf32> is not supported"),
    (function("%r = tensor.empty(%n) : tensor<?xf32>", "%n: index", "tensor<?xf32>"), "does not follow from the"),
    (generic(SAME, ins="tensor<5xf32>"), "linalg.generic runs d0 over 5, but operand 1 has 4 there"),
    (generic(["(i) -> (i + 1)", SAME[0]]), "indexes a dimension of 4 in operand 0 from 1 to 4"),
    (generic(["(i) -> (2 - i)", SAME[0]]), "from -1 to 2"),
    (generic(["(i) -> ((i * 4) mod 6)", SAME[0]]), "from 0 to 4"),
    (generic(["(i) -> (i * i)", SAME[0]]), "multiplies two dimensions"),
    (generic(["(i) -> (i floordiv 0)", SAME[0]]), "needs a positive divisor"),
    (generic(["(i, j) -> (i + j)", "(i, j) -> (i)"]), "no operand whose shape gives the length of d1"),
    (generic(["(i) -> (i, i)", SAME[0]]), "gives 2 indices to operand 0, of rank 1"),
    (generic(SAME, ins="tensor<4xi32>"), "needs a body that takes (i32, f32), not (f32, f32)"),
    (generic(SAME, "%s = arith.addi %a, %b : f32\nlinalg.yield %s : f32"), "4:1: error: arith.addi does not take f32"),
    (generic(SAME, "%s = linalg.index 1 : index\nlinalg.yield %s : index"), "yields (f32), not (i64)"),
    (function(f"%r = tensor.extract_slice %x[1] [4] [1] : {T} to {T}"), "reaches from 1 to 4 in a dimension of 4"),
    (function(f"%r = tensor.insert_slice %x into %x[0] [2] [1] : {T} into {T}"), "cannot put [4] into a slice of [2]"),
    (function(f"%r = tensor.cast %x : {T} to tensor<3xf32>", result="tensor<3xf32>"), "cannot cast [4]"),
    (function(f"%r = arith.extf %x : {T} to tensor<4xf16>", result="tensor<4xf16>"), "cannot make f16 of f32"),
]


@pytest.mark.parametrize(("text", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_refusal_says_where_and_what(text, words):
    with pytest.raises(tw.Error, match=r"<text>:\d+:\d+: error") as caught:
        tw.compile(text)
    assert words in str(caught.value)
