"""Saved programs that hold, take and give sparse tensors."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_a_saved_program_holds_its_weights_and_grows_its_room(tmp_path):
    row = torch.ones(1, 80).to_sparse_csr()
    column = torch.eye(80, 1).to_sparse_csr()
    tw.compile(lambda a: a @ row, (column,)).save(tmp_path / "outer.tw")
    row.values().zero_()
    result = tw.load(tmp_path / "outer.tw")(torch.ones(80, 1).to_sparse_csr())
    assert result.layout == torch.sparse_csr
    assert result.to_dense().equal(torch.ones(80, 80))


def test_a_program_with_no_arguments_grows_its_room(tmp_path):
    column = torch.ones(80, 1).to_sparse()
    tw.compile(lambda: column @ column.t()).save(tmp_path / "outer.tw")
    assert tw.load(tmp_path / "outer.tw")().to_dense().equal(torch.ones(80, 80))


def test_the_sample_with_sparse_tensors_still_loads():
    a = sp.csr_array(np.array([[0, 2, 0], [1, 0, 3]], np.float32))
    result = tw.load(Path(__file__).parents[1] / "runtime/formats/v5.tw")(a)
    assert isinstance(result, sp.csr_array)
    assert result.toarray().tolist() == [[0, 4], [10, 0]]
