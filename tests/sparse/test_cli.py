"""The command line reads, writes and compares sparse tensors, against SciPy."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from commands import report, tilewright
from numpy.testing import assert_array_equal
from sparse.linalg_cases import CASES

MODEL = """
import torch

def scaled():
    return lambda a, x: (a * 2, a @ x), (torch.eye(6, 8).to_sparse_csr(), torch.ones(8, 3))
"""
A, X = CASES["spmv_csr"].inputs()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spmv.mlir").write_text(CASES["spmv_csr32"].text)
    Path("negate.mlir").write_text(CASES["on_tensors"].text.replace("6x8", "3x3"))
    Path("model.py").write_text(MODEL)
    scipy.io.mmwrite("a.mtx", scipy.sparse.coo_array(A))
    np.save("x.npy", X)


def _run(line):
    outcome = tilewright(f"run {line}")
    assert outcome.status == 0, outcome.err
    return outcome


def _fails(line):
    outcome = tilewright(f"run {line}")
    assert outcome.status == 1, outcome
    return outcome.err


def test_each_kind_of_file_gives_the_same_product():
    Path("x0.mtx.gz").write_bytes(gzip.compress(Path("a.mtx").read_bytes()))
    scipy.io.mmwrite("x1.mtx", X[:, None])
    np.save("dense.npy", A)
    for format in "csr", "csc", "coo", "bsr", "dia":
        scipy.sparse.save_npz(f"{format}.npz", scipy.sparse.coo_array(A).asformat(format))
    for files in "x1.mtx -i x0.mtx.gz", *(f"{each} -i x.npy" for each in ("dense.npy", *Path().glob("*.npz"))):
        _run(f"spmv.mlir -i {files} -o y.npy")
        assert_array_equal(np.load("y.npy"), A @ X)


@pytest.mark.parametrize(
    ("kind", "lines", "matrix"),
    [
        ("coordinate real symmetric", "3 3 2;2 1 1.5;3 3 2", [[0, 1.5, 0], [1.5, 0, 0], [0, 0, 2]]),
        ("coordinate integer skew-symmetric", "3 3 1;2 1 4", [[0, -4, 0], [4, 0, 0], [0, 0, 0]]),
        ("coordinate pattern general", "3 3 3;1 3;3 1;1 3", [[0, 0, 2], [0, 0, 0], [1, 0, 0]]),
        ("coordinate real general", "3 3 0", [[0] * 3] * 3),
        ("array real general", "3 3;1;2;0;0;0;0;0;0;3", [[1, 0, 0], [2, 0, 0], [0, 0, 3]]),
    ],
)
def test_matrix_market_forms_and_sparse_outputs(kind, lines, matrix):
    Path("m.mtx").write_text(f"%%MatrixMarket matrix {kind};{lines};".replace(";", "\n"))
    assert f"{np.count_nonzero(matrix)} stored" in _run("negate.mlir -i m.mtx -o r.mtx").out
    assert report("run negate.mlir -i m.mtx -o r.npz")["results"][0]["entries"] == np.count_nonzero(matrix)
    for written in scipy.io.mmread("r.mtx"), scipy.sparse.load_npz("r.npz"):
        assert_array_equal(-written.toarray(), matrix)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 3 1;1 1 1", "cannot read m.mtx: "),
        ("%%MatrixMarket matrix coordinate real general;3 3 2;1 1 1", "cannot read m.mtx: "),
        ("%%MatrixMarket matrix coordinate real general;3 3 1;4 1 1", "cannot read m.mtx: Line 3"),
        ("%%MatrixMarket matrix coordinate real general;3 4 1;1 1 1", "but m.mtx is float64[3, 4]"),
        ("%%MatrixMarket matrix coordinate real general;3 3 1;1 1 1,5", "Line 3: '1 1 1,5' is not an entry"),
        ("%%MatrixMarket matrix coordinate integer general;3 3 1;1 1 2.5", "is not an entry of this integer matrix"),
        ("%%MatrixMarket matrix array real general;% note;1 1;1\0", "Line 4: "),
        ("%%MatrixMarket matrix coordinate complex general;3 3 1;1 1 1 2", "but m.mtx is complex128"),
        ("%%MatrixMarket matrix coordinate real general;3 3 1;1 1 1e300", "cannot hold the 1e+300"),
    ],
)
def test_bad_matrix_market_files(text, message):
    Path("m.mtx").write_text(text.replace(";", "\n") + "\n")
    assert message in _fails("negate.mlir -i m.mtx")


def test_an_npz_file_with_an_index_out_of_range():
    np.savez("m.npz", format="csr", shape=[3, 3], data=[1.0], indices=[7], indptr=[0, 1, 1, 1])
    assert "cannot read m.npz as a sparse matrix" in _fails("negate.mlir -i m.npz")


def test_without_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.io", None)
    assert "install the extra [sparse]" in _fails("spmv.mlir -i a.mtx -i x.npy")


def test_a_sparse_result_is_not_written_densely():
    assert "in a .npz or .mtx file" in _fails("negate.mlir -o r.npy")


def test_seeded_inputs_for_a_saved_program():
    assert tilewright("compile negate.mlir -o negate.tw").status == 0
    assert report("run negate.tw") == report("run negate.mlir")
    assert report("run negate.tw")["results"][0]["entries"] > 0


def test_a_python_model_is_checked_and_raced_on_a_file():
    np.save("x.npy", np.ones((8, 3), "f4"))
    ran = report("run model.py:scaled --check -i a.mtx -i x.npy")
    assert ran["agrees"] and ran["results"][0]["entries"] == np.count_nonzero(A)
    raced = report("bench model.py:scaled --peers eager --rounds 1 --profile -i a.mtx -i x.npy")
    assert raced["agrees"] and not raced["skipped"]
