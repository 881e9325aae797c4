"""The registry and the runner of passes."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import tilewright
from torch import nn, randn

import tilewright as tw
from tilewright.cli.passes import every_pass
from tilewright.dtypes import F32, U8
from tilewright.ir.passes import PASSES, Compilation, Pass
from tilewright.ir.text import parse_ttir, to_text
from tilewright.loops.affine import variables
from tilewright.loops.expr import constant, loads
from tilewright.loops.flow_op import flow_of
from tilewright.loops.fuse import Fuse
from tilewright.loops.kernel import kernel_of
from tilewright.loops.nest import Flow, Nest, contraction, new_array
from tilewright.loops.verify import verify
from tilewright.runtime.memory import collecting, uncollected
from tilewright.targets import options_from, target_for

MODEL = Path(__file__).parents[1] / "examples" / "model.mlir"
LINALG = """
#each = affine_map<(i, j) -> (i, j)>
func.func @main(%x: tensor<3x4xf32>, %start: tensor<3xf32>) -> (tensor<3xf32>, tensor<4x3xf32>) {
  %s = linalg.generic {indexing_maps = [#each, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x4xf32>) outs(%start : tensor<3xf32>) {
  ^bb0(%term: f32, %total: f32):
    %0 = arith.addf %total, %term : f32
    linalg.yield %0 : f32
  } -> tensor<3xf32>
  %empty = tensor.empty() : tensor<4x3xf32>
  %t = linalg.generic {indexing_maps = [#each, affine_map<(i, j) -> (j, i)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<3x4xf32>) outs(%empty : tensor<4x3xf32>) {
  ^bb0(%value: f32, %unused: f32):
    %0 = arith.negf %value : f32
    linalg.yield %0 : f32
  } -> tensor<4x3xf32>
  return %s, %t : tensor<3xf32>, tensor<4x3xf32>
}
"""


def opt(line, stdin=""):
    status, out, err = tilewright(f"opt {line}", stdin)
    assert status == 0, err
    return out


def compilation(model, *args, **keywords):
    options = options_from(keywords)
    return Compilation(parse_ttir(tw.compile(model, args)._source.ttir), target_for(options.target).pipeline(options))


def test_a_cards_passes_one_at_a_time_give_what_its_pipeline_does():
    stages = target_for("n150").pipeline(options_from({"target": "n150"}))[:-1]
    text = MODEL.read_text()
    for name in (each.name for stage in stages for each in stage.passes if each.enabled):
        text = opt(f"--target n150 --{name} --mlir-print-op-generic", text)
    assert "ttnn.deallocate" in text
    assert opt("", text) == opt(f"{MODEL} --ttir-to-ttnn-backend-pipeline")
    assert "ttnn." not in opt("--simulate", text)


def test_a_pass_takes_its_parameters_and_its_targets_options():
    before = f"{MODEL} --legalize-for-ttnn --hoist"
    assert "bfp8" in opt(f"{before} --ttir-to-ttnn=weight-dtype=bfp8") and "bfp8" not in opt(f"{before} --ttir-to-ttnn")
    assert "xbf16>" in opt(f"{MODEL} --pass-pipeline 'narrow-weights{{weight-dtype=bf16}}'")
    convolution = tw.compile(nn.Conv2d(64, 64, 3), (randn(1, 64, 30, 30),)).ir()
    for setting, is_winograd in ("", False), ("=winograd", True), ("=winograd=false", False):
        assert ("tilewright.status" in opt(f"--decompose --ttir-to-linalg{setting}", convolution)) is is_winograd


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--ttir-to-linalg=winograd=7", "winograd must be true or false"),
        ("--plan-memory=policy=best", "policy must be one of"),
        ("--plan-memory=l1-cap=half", "l1_cap must be a number"),
        ("--fuse=policy=dram", "policy is for a card"),
        ("--fuse=size=3", "there is no option size"),
        ("--target cpu --plan-memory", "not in this target's pipeline"),
    ],
)
def test_a_wrong_parameter_is_bad_usage(flag, words):
    status, _, err = tilewright(f"opt {MODEL} {flag}")
    assert status == 2 and words in " ".join(err.split())


def test_help_lists_every_pass():
    shown = opt("--help")
    assert {"fuse", "plan-memory", "ttkernel-split"} <= {name for name in every_pass() if f"--{name}" in shown}


@pytest.mark.parametrize("passes", ["--fuse", "--decompose --ttir-to-linalg --fuse"])
def test_linalg_that_is_not_in_the_form_of_nests_keeps_its_meaning(passes):
    """A reduction starts from an argument, and a result is written transposed."""
    x, start = np.arange(12, dtype="f4").reshape(3, 4), np.array([10, 20, 30], "f4")
    sums, negated = tw.compile(opt(passes, LINALG))(x, start)
    np.testing.assert_array_equal(sums, start + x.sum(1))
    np.testing.assert_array_equal(negated, -x.T)


def generic(kind, body, *, sums=False, name="main"):
    """Of four elements, in the form that nests are printed in."""
    x, y = f"tensor<4x{kind}>", f"tensor<{'' if sums else '4x'}{kind}>"
    maps = f"affine_map<(i) -> (i)>, affine_map<(i) -> ({'' if sums else 'i'})>"
    return f"""func.func @{name}(%x: {x}) -> {y} {{
      %empty = tensor.empty() : {y}
      {f"%zero = arith.constant 0.0 : {kind}" * sums}
      {f"%start = linalg.fill ins(%zero : {kind}) outs(%empty : {y}) -> {y}" * sums}
      %y = linalg.generic {{indexing_maps = [{maps}], iterator_types = ["{"reduction" if sums else "parallel"}"]}}
          ins(%x : {x}) outs({"%start" if sums else "%empty"} : {y}) {{
        ^bb0(%a: {kind}, %out: {kind}):
          {body}
          linalg.yield %b : {kind}
      }} -> {y}
      return %y : {y}
    }}"""


def test_an_assertion_is_kept_though_nothing_uses_what_it_guards():
    body = """%zero = arith.constant 0 : i32
        %holds = arith.cmpi sgt, %a, %zero : i32
        cf.assert %holds, "not positive"
        %unused = arith.select %holds, %a, %zero : i32
        %b = arith.addi %a, %a : i32"""
    assert "cf.assert" in (fused := opt("--fuse", generic("i32", body))) and "not positive" in fused


def test_a_sum_of_halves_is_not_reordered():
    x = np.array([2048, 1, 1, 1], "f2")
    fused = opt("--fuse", generic("f16", "%b = arith.addf %out, %a : f16", sums=True))
    assert (
        '"reduction"' not in fused
        and tw.compile(generic("f16", "%b = arith.addf %out, %a : f16", sums=True))(x) == 2048
    )


@pytest.mark.parametrize("around", ["{}", "module {{ module @inner {{ {} }} }}"])
def test_a_kernel_does_not_take_the_name_of_a_function(around):
    fused = opt("--fuse", around.format(generic("f32", "%b = arith.negf %a : f32", name="map_0")))
    assert tw.compile(fused)(np.ones(4, "f4")).tolist() == [-1] * 4


def test_the_collector_is_on_again_however_threads_overlap():
    steps = threading.Barrier(2, timeout=60)

    def compile_then_end():
        with uncollected():
            steps.wait(), steps.wait()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(compile_then_end)
        steps.wait()
        with uncollected():
            with collecting(True):
                steps.wait(), other.result()
                assert gc.isenabled()
            assert not gc.isenabled()
    assert gc.isenabled()


def test_a_kernel_that_is_not_in_the_form_of_nests_is_refused():
    fused = opt("--fuse", LINALG)
    wrong = re.sub(r"arith.constant 0.0\S* : f32", "arith.constant 1.0 : f32", fused)
    status, _, err = tilewright("opt --choose-schedules", wrong)
    assert status == 1 and "must start from the identity" in err and opt("--choose-schedules", fused)


def test_the_runner_refuses_what_a_pass_should_not_have_left(monkeypatch):
    monkeypatch.setattr("tilewright.ir.passes.PASSES", dict(PASSES))

    class Idle(Pass):
        name, gives = "idle", Fuse.takes

        def apply(self, module):
            pass

    with pytest.raises(tw.Error, match=r"the pass idle has left ttir\.neg"):
        compilation(torch.neg, randn(3)).run(Idle())


@pytest.mark.parametrize("stage", ["ttir", "linalg", "fused", "schedule"])
def test_a_clone_goes_its_own_way(stage):
    first = compilation(nn.Sequential(nn.Linear(20, 30), nn.Softmax(1)), randn(9, 20)).run_to(stage)
    before, second = to_text(first.module), first.clone().run_to("vector")
    assert to_text(first.module) == before != to_text(second.module)
    assert to_text(first.run_to("vector").module) == to_text(second.module)
    assert set(first.seconds) == set(second.seconds) >= {"simplify", "fuse", "bufferize"}


def test_two_compiles_run_at_once(monkeypatch):
    """Each waits within a pass until the other is there too."""
    meeting, apply = threading.Barrier(2, timeout=60), Fuse.apply
    monkeypatch.setattr(Fuse, "apply", lambda *args: (meeting.wait(), apply(*args)))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(tw.compile, [MODEL] * 2))
    inputs = [np.random.default_rng(0).random(each.shape, each.dtype) for each in programs[0].inputs]
    assert programs[0]._artifact.image.code == programs[1]._artifact.image.code
    np.testing.assert_array_equal(*(program(*inputs) for program in programs))


def test_a_kernels_loads_keep_their_dimensions_and_a_product_its_types():
    module = compilation(nn.Linear(24, 40), randn(12, 24), weight_dtype="bf16").run_to("fused").module
    products = (
        found for each in module.ops if (kernel := kernel_of(each)) and (found := contraction(kernel.stages[0]))
    )
    (found,) = products
    assert (found.left.data.array.shape, found.left.data.strides) == ((12, 24), (24, 1))
    assert [str(each) for each in (found.left.dtype, found.right.dtype, found.sum_type)] == ["f32", "bf16", "f32"]


def test_fusion_runs_once_whatever_width_a_schedule_asks_for(monkeypatch):
    model, x, calls = nn.Linear(24, 200), randn(12, 24), []
    schedule = re.sub(r'"vectors", value = \d+', '"vectors", value = 1', tw.compile(model, (x,)).ir("schedule"))
    from tilewright.loops.fuse import group

    monkeypatch.setattr("tilewright.loops.fuse.group", lambda *args, **how: calls.append(None) or group(*args, **how))
    torch.testing.assert_close(tw.compile(model, (x,), schedule=schedule)(x), model(x).detach())
    assert len(calls) == 1


def flows():
    x, other, (i, j) = new_array((4, 6), F32), new_array((4, 6), F32), variables((4, 6))
    copy = Nest(new_array((4, 6), F32), x.at(i, j))
    yield None, copy
    yield "would read outside", replace(copy, body=x.at(i, j + 1))
    yield "would read outside", replace(copy, body=x.at(j, i))
    yield "not one of its loops", replace(copy, body=x.at(i, variables((4, 5))[1]))
    yield "does not fit its body", replace(copy, body=x.at(i, j) > 0)
    yield "cannot fold", replace(copy, reduction=(3,), combiner="arith.subf")
    yield "nothing has defined", replace(copy, body=other.at(i, j))
    yield "a second time", replace(copy, result=x)
    yield "unsigned", replace(copy, body=x.at(i, j) + constant(1, U8).to(F32))


def test_the_verifier_of_nests():
    (_, right), *wrong = flows()
    argument = loads(right.body)[0].data.array
    verify(Flow([argument], [right], [right.result]))
    for words, nest in wrong:
        with pytest.raises(tw.Error, match=words):
            verify(Flow([argument], [nest], [nest.result]))


def test_nests_go_from_pass_to_pass_as_they_are():
    done = compilation(torch.exp, randn(5)).run_to("linalg")
    assert flow_of(done.module.body.block.first_op) is flow_of(done.clone().module.body.block.first_op)
    assert "linalg.generic" in to_text(done.module) and not any("linalg" in op.name for op in done.module.walk())
