"""Sparse linalg gives the values and the entries that ``mlir-opt --sparsifier`` gives."""

import numpy as np
import pytest
from frontends.linalg.runner import FORMS, mlir_opt, needs_upstream, run_upstream
from sparse.linalg_cases import ALIASES, CASES

import tilewright as tw

pytestmark = needs_upstream
_SPARSIFIER = "--transform-interpreter --sparsifier"
_UPSTREAM_CANNOT = ("in_place", "on_tensors", "to_doubles", "empty", "least_selected")
_SAMPLE = "spmv_narrow spmv_dcsr spmv_coo spmm_bsr spgemm add multiply sddmm mttkrp union"


def _on_dense_tensors(case):
    """A main that converts each argument, and gives the result densely with its number of entries."""
    takes, gives = case.takes, case.gives
    lines = [f"%x{n} = sparse_tensor.convert %d{n} : {type.dense} to {type}" for n, type in enumerate(takes)]
    lines += [case.ops, f"%dense = sparse_tensor.convert %r : {gives} to {gives.dense}"]
    count = f"sparse_tensor.number_of_entries %r : {gives}" if gives.encoding else "arith.constant 0 : index"
    lines += [f"%count = {count}", f"return %dense, %count : {gives.dense}, index"]
    arguments = ", ".join(f"%d{n}: {type.dense}" for n, type in enumerate(takes))
    text = "\n".join([f"func.func @main({arguments}) -> ({gives.dense}, index) {{", *lines, "}\n"])
    for line in reversed(ALIASES.splitlines()):  # an alias cannot be defined within the driver's module
        name, _, encoding = line.partition(" = ")
        text = text.replace(f"{name}>", f"{encoding}>")
    return text


@pytest.mark.sample(*_SAMPLE.split())
@pytest.mark.parametrize("name", [name for name in CASES if name not in _UPSTREAM_CANNOT])
def test_agrees_with_the_sparsifier(name):
    case = CASES[name]
    arrays = case.inputs(seed=1)
    values, entries = run_upstream(_on_dense_tensors(case), arrays, _SPARSIFIER)
    ours = tw.compile(case.text)(*case.arguments(arrays))
    np.testing.assert_array_equal(values, case.expected(*arrays))
    np.testing.assert_array_equal(ours.toarray() if case.gives.encoding else ours, values)
    assert not case.gives.encoding or ours.nnz == entries


@pytest.mark.sample("printed-union", "generic-union")
@pytest.mark.parametrize("name", ["spmm_bsr", "union", "select", "unary_absent", "min_plus"])
@pytest.mark.parametrize("form", ["printed", "generic"])
def test_reads_what_upstream_prints(form, name):
    case = CASES[name]
    text, arrays = mlir_opt(_on_dense_tensors(case), *FORMS[form]), case.inputs()
    np.testing.assert_array_equal(tw.compile(text)(*arrays)[0], case.expected(*arrays))
