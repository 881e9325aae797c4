"""Arguments that a file tags as presharded, against NumPy on each chip's shard."""

import numpy as np
import pytest
from commands import tilewright
from tenstorrent.real_ttnn import needs_ttnn

import tilewright as tw
from tilewright.errors import CallError

SHARD = "ttcore.shard_status = #ttcore.shard_status<presharded>"
WEIGHT = "ttcore.argument_type = #ttcore.argument_type<parameter>"
T, CACHE, ROW = "tensor<4x4xf32>", "tensor<1x1x4x4xf32>", "tensor<1x1x1x4xf32>"
PRODUCT = f"""module attributes {{ttcore.meshes = #ttcore.meshes<[<"mesh" = 1x2>]>}} {{
  func.func @main(%x: {T} {{{SHARD}}}, %w: {T} {{{SHARD}, {WEIGHT}}}, %b: {T}) -> ({T} {{{SHARD}}}, {T}) {{
    %own = "ttir.matmul"(%x, %w) : ({T}, {T}) -> {T}
    %sum = "ttir.all_reduce"(%own) <{{reduce_type = #ttcore.reduce_type<sum>, cluster_axis = 1 : ui32}}> : ({T}) -> {T}
    %y = "ttir.add"(%sum, %b) : ({T}, {T}) -> {T}
    return %own, %y : {T}, {T} }} }}"""
WRITE = f"""func.func @main(%cache: {CACHE} {{{SHARD}}}, %row: {ROW} {{{SHARD}}}, %at: tensor<1xi32>)
  -> ({ROW} {{{SHARD}}}) {{
    "ttir.update_cache"(%cache, %row, %at) <{{batch_offset = 0 : i32}}> : ({CACHE}, {ROW}, tensor<1xi32>) -> ()
    return %row : {ROW} }}"""
TARGETS = [{}, {"target": "n300", "device": "sim"}]


def small(count, *shape, seed=0):
    """bf16 holds these, and their products' sums, exactly."""
    return [*np.random.default_rng(seed).integers(-3, 4, (count, *shape)).astype("f4")]


XS, WS, (B,) = small(2, 4, 4), small(2, 4, 4, seed=1), small(1, 4, 4, seed=2)


def assert_product(program, xs, ws):
    own, y = program(xs, ws, b=B)
    expected = np.broadcast_to(np.array(xs) @ np.array(ws), (2, 4, 4))
    np.testing.assert_array_equal(own, expected)
    np.testing.assert_array_equal(y, expected.sum(0) + B)


@pytest.mark.parametrize("options", TARGETS)
def test_each_chip_takes_its_own_shard_and_gives_its_own(options):
    program = tw.compile(PRODUCT, **options)
    for xs, ws in ((XS, WS), (XS[0], WS), (XS, WS[1]), (XS, WS[::-1])):
        assert_product(program, xs, ws)
    np.testing.assert_array_equal(program(XS[0], WS[0], B)[1], 2 * XS[0] @ WS[0] + B)


def test_saving_and_printing_keep_the_tags(tmp_path):
    (program := tw.compile(PRODUCT)).save(tmp_path / "product.tw")
    program.per_chip().save(tmp_path / "lists.tw")
    for each in ("product.tw", "lists.tw"):
        assert_product(tw.load(tmp_path / each), XS, WS)
    assert_product(tw.compile(tilewright("opt -", PRODUCT).out), XS, WS)


@pytest.mark.parametrize("options", TARGETS)
def test_each_chip_writes_its_own_cache(options):
    program, caches, rows = tw.compile(WRITE, mesh="2x2", **options), small(4, 1, 1, 4, 4), small(4, 1, 1, 1, 4, seed=1)
    expected, at = np.array(caches), np.array([2], "i4")
    expected[:, :, :, 2:3] = rows
    np.testing.assert_array_equal(program(caches, rows, at), rows)
    np.testing.assert_array_equal(caches, expected)
    with pytest.raises(CallError, match="each chip writes its own cache"):
        program(caches[0], rows, at)


def test_frozen_shards_are_taken_again_by_refresh():
    program, ws = tw.compile(PRODUCT, freeze=True), small(2, 4, 4, seed=3)
    assert_product(program, XS, ws)
    ws[1] += 1
    program.refresh()
    assert_product(program, XS, ws)


def test_a_list_that_does_not_fit():
    program = tw.compile(PRODUCT)
    with pytest.raises(CallError, match="b is not presharded"):
        program(XS, WS, [B, B])
    with pytest.raises(CallError, match=r"x must hold the items \[0, 1\]"):
        program(XS * 2, WS, B)


@needs_ttnn
def test_ttnn_accepts_it(n300):
    program = tw.compile(PRODUCT, target="n300").per_chip()
    assert [each.name for each in program.inputs] == ["x.0", "x.1", "w.0", "w.1", "b"]
    assert program._artifact.check(n300) is None
