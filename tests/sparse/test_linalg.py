"""Linalg text with sparse tensors, against NumPy on the same values held densely."""

import re

import numpy as np
import pytest
import scipy.sparse
import torch
from commands import tilewright
from numpy.testing import assert_array_equal
from sparse.linalg_cases import ALIASES, CASES, CONVERT, INFINITY, MULTIPLY, PLUS, binary, custom, generic, named, plain

import tilewright as tw
from tilewright.errors import ExecutionError, UnsupportedError

_SAMPLE = "spmv_onto spmv_to_sparse transpose in_place to_blocks select min_plus"


def _dense(result):
    return result.toarray() if scipy.sparse.issparse(result) else result


@pytest.mark.sample(*_SAMPLE.split())
@pytest.mark.parametrize("name", CASES)
def test_matches_numpy_for_any_number_of_entries(name):
    case = CASES[name]
    program = tw.compile(case.text)
    for density in 0.3, 0, 1:
        arrays = case.inputs(density=density)
        result = program(*case.arguments(arrays))
        assert scipy.sparse.issparse(result) == bool(case.gives.encoding)
        assert_array_equal(_dense(result), case.expected(*arrays))


def test_torch_tensors_give_a_torch_tensor():
    a, b = (case := CASES["spgemm"]).inputs()
    result = tw.compile(case.text)(torch.tensor(a).to_sparse_csr(), torch.tensor(b).to_sparse())
    assert result.layout == torch.sparse_csr
    assert_array_equal(result.to_dense(), a @ b)


def test_an_absent_entry_times_infinity_is_zero():
    a, _ = (case := CASES["spmv_csr"]).inputs()
    result = tw.compile(case.text)(scipy.sparse.csr_array(abs(a)), np.full(8, np.inf, "f4"))
    assert_array_equal(result, np.where(a.any(1), np.inf, 0))


def test_the_kernel_iterates_the_declared_encoding():
    for name, spelled in ("spmv_narrow", "posWidth = 16, crdWidth = 8"), ("spmv_dcsr", "d0 : compressed, d1 : compr"):
        last = tilewright("opt", CASES[name].text).out.rpartition('"sparse.kernel"')[2]
        assert spelled in last


def test_a_huge_matrix_takes_room_for_its_entries():
    text = CASES["on_tensors"].text.replace("6x8xf32, #CSR", f"{10**9}x{10**9}xf32, #DCSR")
    places = np.array([5, 10**9 - 1]), np.array([10**9 - 2, 0])
    result = tw.compile(text)(scipy.sparse.coo_array((np.array([1, 2], "f4"), places), shape=(10**9, 10**9)))
    assert_array_equal([*result.coords, result.data], [*places, [-1, -2]])


def test_a_dense_argument_may_have_a_dynamic_size():
    text = """func.func @main(%a: tensor<6x8xf32, #CSR>, %x: tensor<8x?xf32>, %y: tensor<6x?xf32>) -> tensor<6x?xf32> {
      %r = linalg.matmul ins(%a, %x : tensor<6x8xf32, #CSR>, tensor<8x?xf32>) outs(%y : tensor<6x?xf32>)
        -> tensor<6x?xf32>
      return %r : tensor<6x?xf32>
    }"""
    (a, x), program = CASES["spmm"].inputs(), tw.compile(ALIASES + text)
    for columns in 10, 3:
        y = np.ones((6, columns), "f4")
        assert_array_equal(program(scipy.sparse.csr_array(a), x[:, :columns], y), a @ x[:, :columns] + 1)


def test_a_loop_reads_a_sparse_tensor():
    text = """func.func @main(%a: tensor<6x6xf32, #CSR>, %x: tensor<6xf32>, %n: index) -> tensor<6xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%v = %x) -> tensor<6xf32> {
        %w = linalg.matvec ins(%a, %v : tensor<6x6xf32, #CSR>, tensor<6xf32>) outs(%v : tensor<6xf32>) -> tensor<6xf32>
        scf.yield %w : tensor<6xf32>
      }
      return %r : tensor<6xf32>
    }"""
    a, x = CASES["spmv_csr"].inputs()[0][:, :6], np.ones(6, "f4")
    result = tw.compile(ALIASES + text)(scipy.sparse.csr_array(a), x, np.array(3))
    assert_array_equal(result, np.linalg.matrix_power(a + np.eye(6), 3) @ x)


def test_constants_and_assembled_parts():
    text = """func.func @main(%crd: tensor<3x2xi32>) -> (tensor<2x3xf32>, tensor<2x3xf32, #CSR>, tensor<2x3xf32>) {
      %dense = arith.constant sparse<[[1, 2], [0, 1]], [5.0, 7.0]> : tensor<2x3xf32>
      %listed = arith.constant sparse<[[1, 2], [0, 1]], 4.0> : tensor<2x3xf32>
      %csr = sparse_tensor.convert %listed : tensor<2x3xf32> to tensor<2x3xf32, #CSR>
      %pos = arith.constant dense<[0, 3]> : tensor<2xi32>
      %values = arith.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
      %coo = sparse_tensor.assemble (%pos, %crd), %values
        : (tensor<2xi32>, tensor<3x2xi32>), tensor<3xf32> to tensor<2x3xf32, #COO>
      %whole = sparse_tensor.convert %coo : tensor<2x3xf32, #COO> to tensor<2x3xf32>
      return %dense, %csr, %whole : tensor<2x3xf32>, tensor<2x3xf32, #CSR>, tensor<2x3xf32>
    }"""
    program = tw.compile(ALIASES + text)
    results = program(np.array([[0, 0], [1, 0], [1, 2]], "i4"))
    assert_array_equal(
        [*map(_dense, results)], [[[0, 7, 0], [0, 0, 5]], [[0, 4, 0], [0, 0, 4]], [[1, 0, 0], [2, 0, 3]]]
    )
    with pytest.raises(ExecutionError):
        program(np.array([[0, 0], [1, 0], [1, 3]], "i4"))


def _parts(array):
    csr = scipy.sparse.csr_array(array)
    return [csr.indptr.astype("i8"), csr.indices.astype("i8"), csr.data]


def test_its_ttir_reads_back_and_takes_parts():
    a, b = (case := CASES["spgemm"]).inputs(density=0.5)
    program = tw.compile(case.text)
    again = tw.compile(tilewright("opt", program.ir("ttir")).out)
    positions, coordinates, values = again(*_parts(a), *_parts(b))
    assert_array_equal(scipy.sparse.csr_array((values, coordinates, positions), shape=(6, 10)).toarray(), a @ b)
    with pytest.raises(UnsupportedError, match="sparse tensors cannot be written as PyTorch"):
        program.ir("torch")


def test_text_that_says_its_indices_are_checked_is_not_believed():
    a, x = (case := CASES["spmv_csr"]).inputs()
    text, count = re.subn("checked = false", "checked = true", tilewright("opt", case.text).out)
    program, (positions, coordinates, values) = tw.compile(text), _parts(a)
    assert count
    assert_array_equal(program(positions, coordinates, values, x), a @ x)
    with pytest.raises(ExecutionError):
        program(positions, coordinates + 8, values, x)


def _with(name, old, new):
    assert old in CASES[name].text
    return CASES[name].text.replace(old, new)


def _constant(literal):
    return plain("i -> ij:CSR", f"%r = arith.constant sparse<{literal}> : {{1}}", None).text


_CSR = "(i : dense, j : compressed) }"
_SLICE = "%r = tensor.extract_slice %x0[0, 0] [6, 1] [1, 1] : {0} to {1}"
_ASSEMBLE = "%r = sparse_tensor.assemble (%x0, %x1), %x2 : ({0}, {1}), {2} to {3}"
REFUSED = {
    "and not loose_compressed": _with("spmv_csr", _CSR, _CSR.replace("comp", "loose_comp")),
    "has the rank 1, and its tensor 2": _with("on_tensors", "#CSR>", "#SV>"),
    "has blocks of 2, which do not divide 7": _with("to_dense", "6x8", "7x8"),
    "coordinates of 8 bits for a size of 300": _with("spmv_narrow", "8xf32", "300xf32"),
    "tensor.extract_slice: it does not take sparse tensors": plain("ij:CSR -> i", _SLICE, None).text,
    "sparse_tensor.print is not an op": plain("i:SV -> i", f"sparse_tensor.print %x0 : {{0}}\n{CONVERT}", None).text,
    "operand 0 needs a loop of its own": generic("ii:CSR i -> i", MULTIPLY, None).text,
    "a reduction must be by one arith.addf": generic("ij:CSR -> i", "%y = arith.mulf %o, %a : f32", None).text,
    "in f16 or bf16, fastmath<reassoc>": named("matvec", "ij:CSR:f16 j::f16 -> i::f16", None).text,
    "have a region of one arith.addf": generic("ij:CSR -> i:SV", custom("a", "mulf"), None, before=INFINITY).text,
    "dense and full of its identity": generic("ij:CSR -> i", custom("a", "minimumf"), None, before=INFINITY).text,
    "would form a dense result": generic(
        "ij:CSR jk:CSR -> ik:CSR", f"{binary(PLUS, name='t')}; {custom('t', 'minimumf')}", None, before=INFINITY
    ).text,
    "has an entry outside the shape [6, 8]": _constant("[[6, 0]], [1.0]"),
    "has two entries at one place": _constant("[[1, 0], [1, 0]], [1.0, 2.0]"),
    "needs 7 positions for level 1, not 6": plain("i::i32 j::i32 j -> ij:CSR", _ASSEMBLE, None).text,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(tw.Error, match=rf"<text>:\d+:\d+: error: .*{re.escape(message)}"):
        tw.compile(REFUSED[message])


def test_a_function_may_write_an_argument_and_give_a_sparse_result():
    text = """func.func @main(%a: !a, %y: tensor<3xf32> {tilewright.in_place = 1}) -> (!a, tensor<3xf32>) {
      %z = arith.addf %y, %y : tensor<3xf32>
      return %a, %z : !a, tensor<3xf32>
    }""".replace("!a", "tensor<6x8xf32, #CSR>")
    a, y = scipy.sparse.eye_array(6, 8, format="csr", dtype=np.float32), np.ones(3, np.float32)
    assert (tw.compile(ALIASES + text)(a, y) != a).nnz == 0 and y.tolist() == [2, 2, 2]


def test_a_sparse_argument_may_have_any_shape(tmp_path):
    text = """func.func @main(%a: tensor<?x?xf32, #CSR>, %x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
      %r = linalg.matvec ins(%a, %x : tensor<?x?xf32, #CSR>, tensor<?xf32>) outs(%y : tensor<?xf32>) -> tensor<?xf32>
      return %r : tensor<?xf32>
    }"""
    program = tw.compile(ALIASES + text)
    with pytest.raises(UnsupportedError, match="call the program first"):
        program.save(tmp_path / "early.tw")
    for rows, columns in (3, 5), (7, 2), (3, 5):
        a, x = scipy.sparse.eye_array(rows, columns, k=1, dtype=np.float32), np.arange(columns, dtype=np.float32)
        assert_array_equal(program(a, x, y=np.ones(rows, np.float32)), a @ x + 1)
    assert "sparse.kernel" in program.ir()
    with pytest.raises(tw.Error, match="5"):
        program(a, x[:4], np.ones(rows, np.float32))
    with pytest.raises(tw.Error, match=r"must have the shape \[\?, \?\]"):
        program(scipy.sparse.coo_array(x), x, x)
