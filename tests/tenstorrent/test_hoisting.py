"""Which ops the host runs and why, how they merge, and where const-eval happens."""

import pytest
import torch
from tenstorrent.real_ttnn import needs_ttnn
from torch import nn

import tilewright as tw
from tilewright.runtime.comparing import correlation
from tilewright.targets.tenstorrent.summary import summary_of

X = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)).bfloat16().float()
LOOP = """
func.func @main(%x: tensor<32x64xf32>, %which: tensor<i32>) -> tensor<32x64xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %three = stablehlo.constant dense<3> : tensor<i32>
  %y = stablehlo.tanh %x : tensor<32x64xf32>
  %r:2 = stablehlo.while(%n = %zero, %sum = %y) : tensor<i32>, tensor<32x64xf32>
  cond {
    %more = stablehlo.compare LT, %n, %three : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %n, %one : tensor<i32>
    %added = stablehlo.add %sum, %y : tensor<32x64xf32>
    stablehlo.return %next, %added : tensor<i32>, tensor<32x64xf32>
  }
  %chosen = "stablehlo.case"(%which) ({ stablehlo.return %y : tensor<32x64xf32> }, {
    stablehlo.return %r#1 : tensor<32x64xf32> }) : (tensor<i32>) -> tensor<32x64xf32>
  %out = stablehlo.negate %chosen : tensor<32x64xf32>
  return %out : tensor<32x64xf32>
}
"""
TAGGED = """
func.func @main(%x: tensor<32x64xf32>) -> tensor<32x64xf32> {
  %y = "ttir.square"(%x) {ttir.should_hoist} : (tensor<32x64xf32>) -> tensor<32x64xf32>
  %z = "ttir.tanh"(%y) : (tensor<32x64xf32>) -> tensor<32x64xf32>
  return %z : tensor<32x64xf32>
}
"""


def compiled(model, *args, **options):
    return tw.compile(model, args, target="n150", device="sim", **options)


def placed(program):
    return summary_of(program._artifact.module)


def on_host(program):
    return {each.op.removeprefix("ttir."): each.reason for each in placed(program).host_ops}


def assert_near(actual, expected):
    assert correlation(actual.numpy(), expected.detach().numpy()) > 0.999


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.Softmax(-1), nn.Sequential(nn.Linear(96, 32), nn.Tanh()))


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x: x.sort()[0], "sort", "ties"),
        (lambda x: x.flip(0), "reverse", "no such op"),
        (lambda x: x.double().exp(), "exp", "64-bit"),
        (lambda x: (x * 100).to(torch.int8) + 100, "add", "integer types"),
        (lambda x: x.half(), "typecast", "f16"),
    ],
)
def test_a_hoisted_op_keeps_its_reason(function, op, reason):
    assert reason in on_host(compiled(function, X))[op]


def test_an_update_at_an_offset_that_is_data_is_hoisted():
    text = """func.func @main(%x: tensor<8xf32>, %y: tensor<2xf32>, %at: tensor<i32>) -> tensor<8xf32> {
      %z = stablehlo.dynamic_update_slice %x, %y, %at : (tensor<8xf32>, tensor<2xf32>, tensor<i32>) -> tensor<8xf32>
      return %z : tensor<8xf32> }"""
    program = compiled(text)
    assert "scatter" in on_host(program)
    assert program(torch.zeros(8), torch.ones(2), torch.tensor(9, dtype=torch.int32)).tolist() == [0] * 6 + [1] * 2


def test_a_tag_hoists_all_that_its_op_becomes():
    program = compiled(TAGGED)
    assert on_host(program) == {"multiply": "it is tagged ttir.should_hoist"}
    assert placed(program).device_ops == ["ttnn.tanh"]


@pytest.mark.parametrize(
    ("name", "ops"), [("softmax", "softmax"), ("ttir.tanh", "tanh"), ("2", "linear tanh"), ("*.0", "linear")]
)
def test_the_user_names_an_op_or_a_path(name, ops):
    program = compiled(model := mlp(), X, hoist=name)
    assert {op for op, reason in on_host(program).items() if "option hoist" in reason} == set(ops.split())
    assert_near(program(X), model(X))


def test_a_name_that_matches_nothing_suggests_others():
    with pytest.raises(tw.Error, match="'softmx', which matches no op; try softmax"):
        compiled(mlp(), X, hoist=["softmx"])


def test_what_lies_between_two_hoisted_ops_joins_them():
    program = compiled(lambda x: (x.exp().flip(0) * 2).relu().flip(1).exp(), X)
    assert placed(program).device_ops == ["ttnn.exp"] * 2
    assert placed(program).round_trips == 1


def test_the_cut_falls_where_the_tensors_are_small():
    program = compiled(lambda x: x.flip(0).sum(0).expand(32, 64).contiguous() + x, X)
    assert list(on_host(program)) == ["reverse", "sum"]


def test_a_product_between_hoisted_ops_stays_and_makes_no_cycle():
    def function(x):
        first = x.flip(0)
        return torch.cat([first, (first @ x.T @ x).flip(1)]).flip(0)

    program = compiled(function, X)
    assert placed(program).device_ops.count("ttnn.linear") == 2
    assert program.ir("hoisted").count("call @host_") == 2
    assert_near(program(X), function(X))


def test_control_flow_runs_on_the_host():
    program = compiled(LOOP)
    assert placed(program).device_ops == ["ttnn.tanh", "ttnn.neg"]
    assert_near(program(X, torch.tensor(1, dtype=torch.int32)), -4 * X.tanh())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(64, 32)), nn.Parameter(torch.rand(32))

    def forward(self, x):
        return x @ (self.weight * self.scale.flip(0).exp())


@pytest.mark.parametrize(("where", "each_call", "once"), [("host", 0, 0), ("device", 0, 1), ("off", 1, 0)])
def test_where_const_eval_runs(where, each_call, once):
    program = compiled(model := Scaled(), X, const_eval=where)
    assert placed(program).device_ops.count("ttnn.multiply") == each_call
    assert program.ir("ttnn").count("ttnn.multiply") == each_call + once
    assert_near(program(X), model(X))


def test_const_eval_on_the_host_has_full_precision():
    weight = torch.full((32, 64), 1000.25)
    assert compiled(lambda x: x * (weight - 1000), X)(X).equal(X / 4)


@needs_ttnn
@pytest.mark.parametrize("where", ["host", "device", "off"])
def test_an_emitted_program_prepares_a_changed_weight_again(where, board, on_ttnn):
    program = tw.compile(model := Scaled(), (X,), target=board, const_eval=where)
    before, changed = model(X), {"scale": torch.randn(32)}
    ((first,), _), ((second,), _) = on_ttnn.calls(program, [((X,), {}), ((X,), changed)])
    model.load_state_dict(changed, strict=False)
    assert_near(first, before)
    assert_near(second, model(X))


@needs_ttnn
def test_an_emitted_program_with_hoisted_ops(board, on_ttnn):
    (result,) = on_ttnn(tw.compile(LOOP, target=board), X, torch.tensor(1, dtype=torch.int32))
    assert_near(result, -4 * X.tanh())
    (result,) = on_ttnn(tw.compile(model := mlp(), (X,), target=board, hoist="softmax"), X)
    assert_near(result, model(X))


@needs_ttnn
def test_an_emitted_program_writes_its_arguments(board, on_ttnn):
    program = tw.compile(lambda x: x.mul_(2).sum(0), (X.clone(),), target=board)
    (((total,), (written,)),) = on_ttnn.calls(program, [((X.clone(),), {})])
    assert written.equal(X * 2)
    assert_near(total, X.sum(0) * 2)
