"""A call whose shapes the program is not for is refused, with the argument and the range."""

import pytest
from dynamic_programs import Function, reloaded
from torch import randn
from torch.export import Dim

import tilewright as tw

MODEL, EXAMPLE = Function(lambda x, y: x + y[::2]), (randn(4, 3), randn(8, 3))


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    rows = Dim("rows", min=3, max=10)
    program = tw.compile(MODEL, EXAMPLE, dynamic_shapes={"x": {0: rows}, "y": {0: 2 * rows}})
    return program, reloaded(program, tmp_path_factory.mktemp("saved")), tw.compile(program.ir())


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((11, 3), (22, 3), "dimension 0 of x is 11, but rows must be from 3 to 10"),
        ((2, 3), (4, 3), "dimension 0 of x is 2, but rows must be from 3 to 10"),
        ((5, 3), (8, 3), r"dimension 0 of y is 8, .* which is 10: rows, from 3 to 10, is set by dimension 0 of x"),
        ((5, 4), (10, 3), r"x must have the shape \[rows, 3\], not \[5, 4\]"),
        ((5, 3), (10,), r"y must have the shape \[rows \* 2, 3\], not \[10\]"),
    ],
)
def test_a_wrong_shape(programs, x, y, message):
    for program in programs:
        with pytest.raises(tw.Error, match=message):
            program(randn(x), randn(y))


def test_a_condition_of_the_trace_is_checked():
    model = Function(lambda x: x + 1 if x.shape[0] % 3 == 1 else x - 1)
    program = tw.compile(model, (randn(4),), dynamic_shapes=[{0: Dim.AUTO}])
    with pytest.raises(tw.Error, match=r"x_0 = 5 \(dimension 0 of x\): the model was traced on that condition"):
        program(randn(5))


def test_a_size_that_squeeze_would_drop_is_refused():
    program = tw.compile(lambda x: x.squeeze(), (randn(4, 1, 3),), dynamic_shapes=[{0: Dim.AUTO}])
    assert program(randn(2, 1, 3)).shape == (2, 3)
    with pytest.raises(tw.Error, match="squeeze would give a result of another rank"):
        program(randn(1, 1, 3))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"z": {0: Dim.AUTO}}, "an entry for each of"),
        ([{2: Dim.AUTO}, None], "dimension 2 of x, which has 2"),
        ([{0: "rows"}, None], "takes a torch.export.Dim for dimension 0 of x"),
        ([(Dim.AUTO,), None], "a tuple of 2"),
    ],
)
def test_wrong_dynamic_shapes(given, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(MODEL, EXAMPLE, dynamic_shapes=given)
