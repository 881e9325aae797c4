"""``sparsify=True`` against eager."""

import pytest
import torch
from torch.nn.utils import prune

import tilewright as tw


def network(*amounts):
    layers = [torch.nn.Linear(256, 256) for _ in amounts]
    for layer, amount in zip(layers, amounts, strict=True):
        prune.random_unstructured(layer, "weight", amount)
    return torch.nn.Sequential(*(each for layer in layers for each in (layer, torch.nn.GELU()))).eval()


def sparse_products(program):
    return program.ir("optimized").count("sparse.kernel") // 2  # each has another that packs its weight


@pytest.mark.parametrize("shape", [(256,), (3, 256), (2, 37, 256)])
def test_only_weights_with_enough_zeros_are_sparse(shape):
    model, x = network(0.95, 0.5, 0.95), torch.randn(shape)
    program = tw.compile(model, (x,), sparsify=True)
    assert sparse_products(program) == 2
    torch.testing.assert_close(program(x), model(x).detach())


def test_a_zero_times_infinity_is_zero_only_if_asked():
    weight, x = torch.eye(256), torch.ones(20, 256)
    x[:, 0] = torch.inf
    assert tw.compile(lambda x: x @ weight, (x,))(x)[:, 1:].isnan().all()
    assert torch.equal(tw.compile(lambda x: x @ weight, (x,), sparsify=True)(x), x)


def test_a_weight_may_be_filled_in_and_the_program_saved(tmp_path):
    model, x = network(0.95), torch.randn(20, 256)
    program = tw.compile(model, (x,), sparsify=True, dynamic_shapes=({0: torch.export.Dim("rows")},))
    program.save(tmp_path / "pruned.tw")
    loaded, x = tw.load(tmp_path / "pruned.tw"), torch.randn(77, 256)
    assert "sparse_kernel" in loaded.ir("fused")
    torch.testing.assert_close(loaded(x), model(x).detach())
    model[0].weight_mask.fill_(1)
    torch.testing.assert_close(program(x), model(x).detach())
