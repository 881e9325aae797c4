"""A weight is never stale, however it is written and whichever way the system has to see that."""

import ctypes
import gc
import multiprocessing
import os
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.runtime import pages, regions

SIDE = 256  # a weight of many pages, and the element that is written lies in the middle of them
pytestmark = pytest.mark.filterwarnings("ignore:each call reads weights")


def fused_step(model):
    model[0].weight.grad = torch.zeros(SIDE, SIDE)
    model[0].weight.grad[100, 3] = 1
    torch.optim.SGD([model[0].weight], 1.0, fused=True).step()


def read_into(model):
    """The kernel writes it, and no instruction of this process does."""
    reader, writer = os.pipe()
    os.write(writer, np.float32(5).tobytes())
    os.readv(reader, [(ctypes.c_char * 4).from_address(model[0].weight[100, 3].data_ptr())])
    os.close(reader), os.close(writer)


def rebuilt_container(model):
    del model[2]
    model.append(nn.Linear(SIDE, SIDE))


CHANGES = {
    "one element": lambda model: model[0].weight[100, 3].add_(1),
    "data": lambda model: model[0].weight.data[100, 3].add_(1),
    "the first element": lambda model: model[0].weight.data[0, 0].add_(1),
    "the last element": lambda model: model[0].weight.data[-1, -1].add_(1),
    "a bias": lambda model: model[0].bias.data[9].add_(1),
    "numpy": lambda model: np.copyto(model[0].weight.detach().numpy()[100], 0),
    "dlpack": lambda model: torch.from_dlpack(model[0].weight.detach())[100].zero_(),
    "a system call": read_into,
    "a fused optimizer": fused_step,
    "new data": lambda model: setattr(model[0].weight, "data", randn(SIDE, SIDE)),
    "a view of the same data": lambda model: setattr(model[0].weight, "data", model[0].weight.data.t()),
    "a new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(randn(SIDE, SIDE))),
    "a new module": lambda model: model.__setitem__(2, nn.Linear(SIDE, SIDE)),
    "a rebuilt container": rebuilt_container,
    "another module's attributes": lambda model: setattr(model[0], "__dict__", vars(nn.Linear(SIDE, SIDE))),
}


def perceptron():
    return nn.Sequential(nn.Linear(SIDE, SIDE), nn.Tanh(), nn.Linear(SIDE, SIDE)).requires_grad_(False)


def assert_follows(program, model, x):
    assert_close([program(x) for _ in range(3)], [model(x)] * 3, atol=1e-4, rtol=1e-4)


@pytest.fixture(params=["as it is", "no userfaultfd", "no page map"])
def system(request, monkeypatch):
    for name in {"no userfaultfd": ["_protector"], "no page map": ["_protector", "_pagemap"]}.get(request.param, ()):
        monkeypatch.setattr(pages, name, lambda _: None)
    return request.param


@pytest.mark.parametrize("mapped", [False, True], ids=["allocated", "mapped"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.usefixtures("system")
def test_a_change_is_noticed(change, mapped, tmp_path):
    model, x = perceptron(), randn(9, SIDE)
    if mapped:
        save_file(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    program, before = tw.compile(model, x), model(x)
    assert_follows(program, model, x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before, atol=1e-3)
    assert_follows(program, model, x)


def test_an_unchanged_weight_is_not_prepared_again(system):
    model, x = perceptron(), randn(9, SIDE)
    program = tw.compile(model, x)
    held = dict(program._executable._code._binder._held)
    model[2].weight.data[100] = 0
    assert_follows(program, model, x)
    assert sum(key in held for key in program._executable._code._binder._held) == len(held) - 1 > 0


def test_each_program_sees_a_write_that_another_has_seen(system):
    model, x = perceptron(), randn(9, SIDE)
    programs = [(tw.compile(model, x[:rows]), x[:rows]) for rows in (9, 2)]
    for row in range(40, 46):
        model[0].weight.data[row] = row
        for program, rows in programs[:: 1 if row % 2 else -1]:
            assert_follows(program, model, rows)


def test_a_weight_that_changes_at_each_call_and_then_once_more():
    model, x = perceptron(), randn(9, SIDE)
    program = tw.compile(model, x)
    for _ in range(6):
        model[0].weight.data.mul_(0.9)
        assert_close(program(x), model(x))
    for row in (100, 101):
        model[0].weight.data[row] = 1
        assert_close(program(x), model(x))


def test_weights_that_overlap():
    table, x = randn(2 * SIDE, SIDE), randn(9, SIDE)
    first, second = table[:400], table[200:]
    programs = [(tw.compile(lambda x, w=w: x @ w.T, x), w) for w in (first, second)]
    for row in (250, 300):
        table.data[row] = 1
        for program, weight in programs:
            assert_follows(program, lambda x, w=weight: x @ w.T, x)


def test_inference_mode():
    with torch.inference_mode():
        model, x = perceptron(), randn(9, SIDE)
        program = tw.compile(model, x)
        model[0].weight[100] = 0
        assert_follows(program, model, x)


def test_another_process_writes_shared_memory():
    model, x = perceptron().share_memory(), randn(9, SIDE)
    with pytest.warns(UserWarning, match="freeze=True") as said:
        program = tw.compile(model, x)
        child = multiprocessing.get_context("fork").Process(target=CHANGES["numpy"], args=(model,))
        child.start(), child.join()
        assert not model[0].weight[100].any()
        assert_follows(program, model, x)
    assert sum("freeze=True" in str(each.message) for each in said) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_forked_child(when):
    model, x = perceptron(), randn(9, SIDE)
    program, weights = tw.compile(model, x, threads=1), [each.numpy() for each in model.parameters()]

    def check():
        if when == "after":
            weights[0][100] = 1
        expected = np.tanh(x.numpy() @ weights[0].T + weights[1]) @ weights[2].T + weights[3]
        np.testing.assert_allclose(program(x.numpy()), expected, atol=1e-4)

    if when == "before":
        weights[0][100] = 1
    (child := multiprocessing.get_context("fork").Process(target=check)).start()
    child.join()
    assert child.exitcode == 0
    assert_follows(program, model, x)


PRODUCT = f"""
func.func @main(%x: tensor<9x{SIDE}xf32>, %w: tensor<{SIDE}x{SIDE}xf32>
    {{ttcore.argument_type = #ttcore.argument_type<parameter>}}) -> tensor<9x{SIDE}xf32> {{
  %0 = "ttir.matmul"(%x, %w) : (tensor<9x{SIDE}xf32>, tensor<{SIDE}x{SIDE}xf32>) -> tensor<9x{SIDE}xf32>
  return %0 : tensor<9x{SIDE}xf32>
}}"""


@pytest.mark.parametrize("freeze", [False, True])
def test_an_argument_of_mlir(freeze):
    x, weight = randn(9, SIDE).numpy(), randn(SIDE, SIDE).numpy()
    program = tw.compile(PRODUCT, freeze=freeze)
    before = program(x, weight)
    weight[100] = 0
    np.testing.assert_allclose(program(x, weight), before if freeze else x @ weight, atol=1e-4)
    program.refresh()
    np.testing.assert_allclose(program(x, weight), x @ weight, atol=1e-4)


@pytest.mark.parametrize("dynamic", [None, [{0: torch.export.Dim("rows")}]])
def test_freeze_holds_all_until_refresh(dynamic, monkeypatch):
    model, x = nn.Sequential(nn.Linear(SIDE, SIDE), nn.LeakyReLU(0.5)).requires_grad_(False), randn(9, SIDE)
    program, before = tw.compile(model, x, freeze=True, dynamic_shapes=dynamic), model(x)
    model[0].weight[100], model[0].bias[3], model[1].negative_slope = 0, 7, 0.1
    with monkeypatch.context() as patch:
        patch.setattr(regions, "digest", None)
        patch.setattr(pages, "Scan", None)
        rows = 4 if dynamic else 9  # a new shape prepares its weights now, and must take the frozen ones
        assert_close(program(x[:rows]), before[:rows], atol=1e-4, rtol=1e-4)
    program.refresh()
    assert_follows(program, model, x)
    model[0].bias[3] = 9
    program.refresh()
    assert_follows(program, model, x)


def test_freeze_leaves_state_in_the_model():
    model, x = nn.BatchNorm1d(3), randn(5, 3)
    program = tw.compile(model, x, freeze=True)
    program(x), program(x)
    assert model.num_batches_tracked == 2


@pytest.mark.parametrize("freeze", [False, True])
def test_the_back_end(freeze):
    torch.compiler.reset()
    model, x = perceptron(), randn(9, SIDE)
    compiled, before = torch.compile(model, backend="tilewright", options={"freeze": freeze}), model(x)
    compiled(x)
    model[0].weight.data[100] = 1
    assert_close(compiled(x), before if freeze else model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim"}], ids=["cpu", "card"])
def test_a_step_sees_a_write_to_what_it_trains(keywords):
    model, x = nn.Linear(SIDE, SIDE, bias=False), torch.eye(SIDE)
    step = tw.compile_step(model, F.mse_loss, torch.optim.SGD(model.parameters(), 0.1), (x, x), **keywords)
    for row in (100, 101):
        step(x, x)
        model.weight.data[row] = 30
        assert_close(step(x, x), (model.weight.detach() ** 2).mean(), atol=0, rtol=0.03)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0].weight, "data", model[0].weight.data[:9]),
        lambda model: model.to("meta"),
        lambda model: delattr(model[0], "weight"),
        lambda model: model[0].weight.untyped_storage().resize_(0),
    ],
)
def test_a_weight_that_no_longer_fits_is_refused(change):
    model, x = perceptron(), randn(9, SIDE)
    program = tw.compile(model, x)
    change(model)
    with pytest.raises(tw.Error):
        program(x)


@pytest.mark.skipif(pages._protector(os.getpid()) is None, reason="this system does not track pages")
def test_tracked_weights_are_not_read_and_are_let_go():
    gc.collect()
    count = len(regions._regions)
    with warnings.catch_warnings(action="error"):
        program = tw.compile(perceptron(), randn(9, SIDE))
    watched = program._executable._code._binder._watch._regions
    assert watched._unchanged() and sum(map(len, watched._pieces)) < 6 * pages.PAGE
    del program, watched
    gc.collect()
    assert len(regions._regions) == count


def test_a_weight_that_torch_has_yet_to_negate():
    whole, x = torch.full((1 << 16,), 1 + 1j), torch.ones(1 << 16)
    weight = whole.conj().imag
    program = tw.compile(lambda x: x * weight, x)
    whole[30000] = 5j
    assert_close(program(x), weight.clone())


def test_a_file_that_is_rewritten_under_its_mapping(tmp_path):
    np.ones((256, 256), np.float32).tofile(path := tmp_path / "weight")
    os.utime(path, (0, 0))
    weight, x = torch.from_file(str(path), size=256 * 256).view(256, 256), torch.ones(1, 256)
    (program := tw.compile(lambda x: x @ weight, x))(x)
    with path.open("r+b") as file:
        file.seek(1 << 17)
        file.write(np.float32(9).tobytes())
    assert_close(program(x), x @ weight)
    assert program(x).max() == 264


def test_all_traces_of_a_frozen_program_are_of_one_model():
    def forward(x):
        return x.contiguous().add_(1) * weight * gain

    weight, gain = torch.ones(2, 2), 2.0
    program = tw.compile(forward, torch.ones(2, 2), freeze=True)
    weight *= 10
    assert program(torch.ones(2, 2).t()).eq(4).all()
    gain = 3.0
    with pytest.raises(tw.Error, match=r"gain has changed.*refresh"):
        program(torch.ones(2, 4)[:, ::2])
    program.refresh()
    assert program(torch.ones(2, 2).t()).eq(60).all()
