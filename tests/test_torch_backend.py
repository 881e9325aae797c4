"""``torch.compile(model, backend="tilewright")`` against eager PyTorch."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("error:tilewright runs this eagerly")


@pytest.fixture(autouse=True)
def native_calls(monkeypatch):
    """The program of each call, which shows that a result did not come from eager."""
    torch.compiler.reset()
    calls, call = [], tw.Program.__call__

    def counted(program, *args):
        calls.append(weakref.ref(program))
        return call(program, *args)

    monkeypatch.setattr(tw.Program, "__call__", counted)
    with torch.no_grad():
        yield calls


@pytest.fixture
def may_run_eagerly():
    warnings.filterwarnings("ignore", "tilewright runs this eagerly")


def compiled(model, **options):
    return torch.compile(model, backend="tilewright", **options)


def assert_matches_eager(model, *calls, **options):
    """Compares each call's results, and its arguments afterwards."""
    ours = compiled(copy.deepcopy(model), **options)
    for args in calls:
        copies = copy.deepcopy(args)
        assert_close(ours(*copies), model(*args))
        assert_close(copies, args)


def eager_warnings(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(each.message) for each in caught if "tilewright" in str(each.message)]


def perceptron():
    return nn.Sequential(nn.Linear(17, 49), nn.GELU(), nn.LayerNorm(49), nn.Linear(49, 5))


def test_a_module_is_one_native_call(native_calls):
    assert_matches_eager(perceptron(), [randn(3, 17)], [randn(3, 17)], fullgraph=True)
    assert len(native_calls) == 2
    assert len({id(program()) for program in native_calls}) == 1


def test_a_branch_on_values_breaks_the_graph(native_calls):
    def model(x):
        y = x.tanh()
        return y.exp() if y.sum() > 0 else y * 3

    assert_matches_eager(model, [torch.ones(5)], [-torch.ones(5)])
    assert len(native_calls) == 4


@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_that_change(dynamic, native_calls):
    def model(x):
        return x.reshape(x.shape[0] * 2, -1).softmax(-1) / x.shape[0], x.shape[0] + 1

    assert_matches_eager(model, *([randn(rows, 6)] for rows in (3, 5, 17, 1, 5)), dynamic=dynamic)
    assert len(native_calls) == 5


@pytest.mark.parametrize("dynamic", [None, True])
def test_numbers_that_change(dynamic, native_calls):
    calls = [[randn(5), count, scale] for count, scale in ((2, 0.5), (3, 1.5), (4, -2.25))]
    assert_matches_eager(lambda x, count, scale: x[:count] * scale, *calls, dynamic=dynamic)
    assert len(native_calls) == 3


def test_strides_and_types_that_change():
    inputs = randn(3, 4), randn(4, 3).T, randn(3, 8)[:, ::2], randn(3, 4).double()
    assert_matches_eager(lambda x: x.reshape(-1).cumsum(0), *([x] for x in inputs))


def test_a_missing_op_runs_eagerly_with_one_warning(native_calls):
    def model(x):
        return torch.linalg.det(x.tanh() + 1).exp() * 2

    (message,) = eager_warnings(lambda: assert_matches_eager(model, [randn(2, 3, 3)], [randn(2, 3, 3)]))
    assert "linalg_det" in message
    assert len(native_calls) == 4  # the parts before and after it


def test_one_warning_however_many_shapes():
    calls = [[randn(count, 3, 3)] for count in (2, 3, 4)]
    assert len(eager_warnings(lambda: assert_matches_eager(lambda x: torch.linalg.det(x + 1), *calls))) == 1


def test_a_complex_result_is_made_eagerly(native_calls):
    (message,) = eager_warnings(lambda: assert_matches_eager(lambda x: torch.fft.rfft(x * 2), [randn(8)]))
    assert "rfft" in message
    assert len(native_calls) == 1


@pytest.mark.usefixtures("may_run_eagerly")
def test_a_complex_op_that_does_not_compile_runs_eagerly(native_calls):
    assert_matches_eager(lambda x: torch.fft.rfft(x * 2).acos().abs() + 1, [randn(8)])
    assert len(native_calls) == 2


@pytest.mark.usefixtures("may_run_eagerly")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_shape_that_depends_on_values(fullgraph):
    calls = [torch.tensor([1.0, -2, 3])], [torch.tensor([-1.0, -2, 3])]
    assert_matches_eager(lambda x: (x * 2)[x > 0].exp(), *calls, fullgraph=fullgraph)


def test_writes_on_both_sides_of_an_eager_op():
    def model(x):
        row = x.mul_(2)[0]
        determinant = torch.linalg.det(x)
        row.add_(determinant)
        return x + 1

    assert len(eager_warnings(lambda: assert_matches_eager(model, [randn(3, 3)]))) == 1


def view_of_an_argument(x):
    row = x[1:, 1]
    torch._dynamo.graph_break()
    row.add_(10)
    return x * 2


def view_of_a_result(x):
    y = x + 1
    column = y.T[0]
    torch._dynamo.graph_break()
    column.zero_()
    return y


def one_value_under_two_names(x):
    y = x + 1
    same = y.contiguous()
    torch._dynamo.graph_break()
    same.neg_()
    torch._dynamo.graph_break()
    return y * 2


def a_written_argument_returned(x):
    y = x.add_(1)
    torch._dynamo.graph_break()
    y.mul_(3)
    return x - 1


def equal_values_stay_apart(x):
    y, z = x + 1, x + 1
    torch._dynamo.graph_break()
    y.zero_()
    return y, z


def a_view_that_needs_eagers_strides(x):
    y = x.T + 1
    torch._dynamo.graph_break()
    return y.T.view(-1)


def a_view_as_another_type(x):
    bits = x.view(torch.int32)
    torch._dynamo.graph_break()
    bits.zero_()
    return x + 1


@pytest.mark.usefixtures("may_run_eagerly")
@pytest.mark.parametrize(
    "model",
    [
        view_of_an_argument,
        view_of_a_result,
        one_value_under_two_names,
        a_written_argument_returned,
        equal_values_stay_apart,
        a_view_that_needs_eagers_strides,
        a_view_as_another_type,
    ],
)
def test_memory_is_shared_across_a_break_as_in_eager(model, native_calls):
    assert_matches_eager(model, [randn(3, 4)], [randn(5, 4)[2:]])
    assert native_calls


def test_results_have_eagers_strides():
    model, x = nn.Conv2d(3, 4, 1), randn(1, 3, 5, 5).to(memory_format=torch.channels_last)
    assert_close(compiled(model)(x), model(x), check_stride=True)


def test_overlapping_arguments_run_eagerly():
    function, t = compiled(lambda a, b: a.add_(10) + b), torch.arange(4)
    (message,) = eager_warnings(lambda: assert_close(function(t[:3], t[1:]), torch.tensor([21, 23, 15])))
    assert "overlaps" in message


def test_buffers_are_written_back():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), randn(5, 3)
    function = compiled(nn.Sequential(ours))
    for _ in range(2):
        assert_close(function(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_modules_of_one_kind_keep_their_own_weights():
    apply, models, x = compiled(lambda model, x: model(x)), [perceptron(), perceptron()], randn(3, 17)
    for model in models * 2:
        assert_close(apply(model, x), model(x))
        model[0].weight.mul_(2)


def test_a_dropped_model_is_freed():
    apply, model = compiled(lambda model, x: model(x)), perceptron()
    apply(model, randn(3, 17))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_autocast_around_the_call(native_calls):
    model, x = nn.Sequential(nn.Linear(17, 5)), randn(3, 17)
    function = compiled(model)
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert_close(function(x), model(x))
    assert len(native_calls) == 3


def test_gradients(native_calls):
    def gradients(function):
        with torch.enable_grad():
            return torch.autograd.grad(function(x).square().sum(), [x, *model.parameters()])

    model, x = perceptron().double(), randn(3, 17, dtype=torch.float64, requires_grad=True)
    assert_close(gradients(compiled(model)), gradients(model))
    assert len(native_calls) == 2


@pytest.mark.usefixtures("may_run_eagerly")
class TestTraining:
    def test_gradients_across_a_break_against_finite_differences(self):
        def model(x):
            y = x.sin()
            torch._dynamo.graph_break()
            return y * x, y.argmax()

        function, x = compiled(model), randn(3, dtype=torch.float64, requires_grad=True)
        with torch.enable_grad():
            assert torch.autograd.gradcheck(lambda x: function(x)[0], x)
            assert torch.autograd.gradgradcheck(lambda x: function(x)[0], x)

    @pytest.mark.parametrize("fused", [False, True])
    def test_an_optimizers_steps_are_seen(self, fused):
        def trained(model, function):
            optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
            for _ in range(3):
                with torch.enable_grad():
                    function(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            return model.state_dict()

        ours, x = perceptron(), randn(3, 17)
        theirs = copy.deepcopy(ours)
        assert_close(trained(ours, compiled(ours)), trained(theirs, theirs))

    def test_dropout_has_one_mask_in_both_passes(self):
        x = torch.ones(100, requires_grad=True)
        with torch.enable_grad():
            (y := compiled(lambda x: torch.dropout(x, 0.5, True))(x)).sum().backward()
        assert_close(x.grad, y)

    def test_a_result_may_be_written_before_the_backward_pass(self):
        x = torch.ones(3, requires_grad=True)
        with torch.enable_grad():
            compiled(lambda x: x * 2)(x).mul_(3).sum().backward()
        assert x.grad.tolist() == [6, 6, 6]


def test_an_index_out_of_range_is_an_index_error():
    with pytest.raises(IndexError, match="embedding"):
        compiled(nn.Sequential(nn.Embedding(4, 3)))(torch.tensor([4]))


def test_options_reach_the_program(native_calls):
    function = compiled(lambda x: x + 1, options={"threads": 1, "target": "cpu"})
    assert function(torch.zeros(2)).tolist() == [1, 1]
    assert native_calls[0]()._executable.threads == 1


@pytest.mark.parametrize(("options", "words"), [({"colour": 1}, "no option colour"), ({"target": "gpu"}, "no target")])
def test_wrong_options(options, words):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=words):
        compiled(lambda x: x + 1, options=options)(randn(2))


@pytest.mark.parametrize("is_on", [False, True])
def test_autocast_within_a_graph(is_on):
    def forward(x):
        with torch.autocast("cpu", enabled=not is_on):
            y = layer(x)
        return y, layer(x)

    layer, x = torch.nn.Linear(4, 4), torch.randn(3, 4)
    torch.compiler.reset()
    with torch.autocast("cpu", enabled=is_on):
        torch.testing.assert_close(torch.compile(forward, backend="tilewright")(x), forward(x), atol=0.02, rtol=0.02)


@torch.enable_grad()
def test_state_that_is_detached_between_steps():
    def gradient(prepare):
        torch.manual_seed(0)
        cell, state = torch.nn.GRUCell(4, 4), torch.zeros(3, 4)
        advance = prepare(lambda x, state: cell(x, state.detach()))
        for _ in range(3):
            (state := advance(torch.ones(3, 4), state)).sum().backward()
        return cell.weight_hh.grad

    torch.testing.assert_close(gradient(torch.compile(backend="tilewright")), gradient(lambda f: f))


def test_a_branch_on_values_is_refused_by_compile_and_runs_under_torch_compile():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)) + 1

    with pytest.raises(tw.Error, match=r"torch\.cond cannot be compiled"):
        tw.compile(function, (x := torch.ones(3),))
    compiled = torch.compile(function, backend="tilewright")
    with pytest.warns(UserWarning, match="cond"):
        torch.testing.assert_close([compiled(x), compiled(-x)], [x.sin() + 1, x.cos() + 1])
