"""Programs that are written for a mesh: their mesh, the host's work, their text, their traffic and their commands."""

import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from commands import report, tilewright
from frontends.ttir.mesh_cases import mesh_shard, program_on_mesh
from frontends.ttir.programs import Raw, case, function_text, op_text
from tenstorrent.real_ttnn import needs_ttnn
from torch import randn

import tilewright as tw
from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment

SUM = {"reduce_type": Raw("#ttcore.reduce_type<sum>"), "cluster_axis": 1}
# bf16 holds these, and their sums, exactly.
X = torch.randint(-4, 5, (64, 64), generator=torch.Generator().manual_seed(0)).float()
HALF = X[:32]


def chain(first, *steps):
    """A step has an op or a direction of mesh_shard, a tensor like its result, and its attributes."""
    lines, last = [], ("%x", first)
    for number, (op, like, settings) in enumerate(steps):
        made = f"%v{number}", like
        is_shard = "_to_" in op
        lines.append(mesh_shard(last, made, op, (-1, 0)) if is_shard else op_text(op, [last], [made], settings))
        last = made
    return function_text([("%x", first)], lines, [last])


def as_weight(text):
    return re.sub(r"(%x: tensor<\w+>)", r"\1 {ttcore.argument_type = #ttcore.argument_type<parameter>}", text)


DEAL, JOIN = ("full_to_shard", HALF, {}), ("shard_to_full", X, {})
TOTAL = chain(X, DEAL, ("all_reduce", HALF, SUM))
UNSIZED = chain(X, ("all_reduce", X, SUM))
HOISTED = chain(X, DEAL, ("cumsum", HALF, {"dim": 0, "ttir.should_hoist": Raw("unit")}), JOIN)
HOISTED = re.sub(r", ttir.should_hoist = unit}>", "}> {ttir.should_hoist}", HOISTED)
AROUND = as_weight(chain(X, DEAL, ("abs", HALF, {}), ("all_reduce", HALF, SUM), ("cumsum", HALF, {"dim": 1}), JOIN))


def on_n300(text, **options):
    return tw.compile(text, target="n300", device="sim", **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=0, atol=0)


def test_an_argument_is_the_same_on_every_chip():
    assert_equal(tw.compile(UNSIZED, mesh=(2, 4))(X), 4 * X)


def test_a_result_is_the_first_chips():
    assert_equal(tw.compile(chain(X, DEAL))(X), HALF)


def declaring(text, mesh):
    return f'module attributes {{ttcore.meshes = #ttcore.meshes<[<"mesh" = {mesh}>]>}} {{\n{text}\n}}'


@pytest.mark.parametrize(
    ("text", "options", "mesh"),
    [
        (UNSIZED, {}, [1, 2]),
        (UNSIZED, {"mesh": "2x4"}, [2, 4]),
        (declaring(UNSIZED, "1x8"), {}, [1, 8]),
        (chain(X, ("full_to_shard", X[:16], {})), {}, [1, 4]),
        (chain(HALF, ("all_gather", X, {"all_gather_dim": 0, "cluster_axis": 0})), {}, [2, 1]),
    ],
    ids=["the board's", "the option's", "the module's", "the types'", "a column"],
)
def test_the_choice_of_mesh(text, options, mesh):
    assert on_n300(text, **options).report().to_json()["mesh"] == mesh


def test_a_mesh_that_is_unknown_or_contradicted():
    with pytest.raises(tw.Error, match="give it with the option mesh"):
        tw.compile(UNSIZED)
    with pytest.raises(tw.Error, match="a mesh of 1×8, which the option mesh contradicts"):
        tw.compile(declaring(UNSIZED, "1x8"), mesh=2)


def test_a_hoisted_function_runs_once_a_shard():
    program = on_n300(HOISTED)
    assert "once_a_shard(host_0" in program.ir("python")
    assert_equal(program(X), torch.cat([half.cumsum(0) for half in X.chunk(2)]))


@pytest.mark.parametrize("const_eval", ["host", "device", "off"])
def test_const_eval_is_split_around_a_collective(const_eval):
    program = on_n300(AROUND, const_eval=const_eval)
    before, _, forward = program.ir("python").partition("def forward(")
    assert ("ttnn.all_reduce(" in before, "ttnn.all_reduce(" in forward) == (const_eval != "off", const_eval == "off")
    assert before.count("once_a_shard(constant_") == 2 * (const_eval == "host")
    expected = sum(X.abs().chunk(2)).cumsum(1).repeat(2, 1)
    torch.testing.assert_close(torch.as_tensor(program(X)), expected, rtol=0.01, atol=0)


@needs_ttnn
def test_the_emitted_python_runs_the_hosts_work_for_each_shard(chip_by_chip):
    assert_equal(chip_by_chip(on_n300(HOISTED), X)[0], torch.cat([half.cumsum(0) for half in X.chunk(2)]))
    assert_equal(chip_by_chip(on_n300(AROUND), X)[0], sum(X.abs().chunk(2)).cumsum(1).repeat(2, 1))


def _convolved(images, weights):
    return torch.stack([F.conv2d(x.movedim(3, 1), w).movedim(1, 3) for x, w in zip(images, weights, strict=True)])


WINDOW = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def test_a_convolution_whose_weights_differ_by_chip_runs_on_the_host():
    each = case("conv2d", _convolved, randn(2, 1, 6, 6, 16), randn(2, 16, 16, 3, 3), **WINDOW)
    text, inputs, [(_, expected)] = program_on_mesh([each])
    tag = r"\1 {ttcore.argument_type = #ttcore.argument_type<parameter>}"
    program = on_n300(re.sub(r"(%x0_1_whole: tensor<\w+>)", tag, text))
    assert "its weights differ by chip" in program.ir("hoisted")
    torch.testing.assert_close(torch.as_tensor(program(*inputs)), expected, rtol=0.02, atol=0.25)


@needs_ttnn
@pytest.mark.sample()
def test_a_convolutions_weights_may_come_back_from_the_chips(chip_by_chip):
    weight, x = randn(16, 16, 3, 3), randn(2, 16, 6, 6)
    model = torch.nn.Conv2d(16, 16, 3)
    model.forward = lambda x: F.conv2d(x, weight.relu(), model.bias.relu())
    program = tw.compile(model, (x,), target="n300", shard="batch", const_eval="device")
    assert "prepare_conv_weights(first(" in re.sub(r"\s", "", program.ir("python"))
    torch.testing.assert_close(chip_by_chip(program, x)[0], model(x), rtol=0.05, atol=0.2)


@pytest.mark.parametrize("stage", ["ttir", "optimized", "simulated"])
def test_printed_ttir_says_its_own_mesh(stage):
    assert_equal(tw.compile(on_n300(UNSIZED, mesh="2x4").ir(stage))(X), 4 * X)


@pytest.mark.parametrize("options", [{}, {"target": "n300", "device": "sim"}], ids=["cpu", "n300"])
def test_a_saved_program_keeps_its_mesh(options, tmp_path):
    tw.compile(UNSIZED, mesh="1x4", **options).save(tmp_path / "total.tw")
    assert_equal(tw.load(tmp_path / "total.tw")(X), 4 * X)


@pytest.mark.parametrize(
    ("op", "like", "settings", "share"),
    [
        ("all_gather", X.repeat(4, 1), {"all_gather_dim": 0, "cluster_axis": 1}, 3),
        ("all_reduce", X, SUM, 3 / 2),
        ("reduce_scatter", X[:16], SUM | {"scatter_dim": 0}, 3 / 4),
        ("mesh_partition", X[:16], {"dim": 0, "cluster_axis": 1}, 0),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_traffic_is_that_of_a_ring(op, like, settings, share):
    made = on_n300(chain(X, (op, like, settings)), mesh="2x4").report()
    facts = made.to_json()
    assert (facts["collectives"], facts["collective_bytes"]) == (int(share > 0), share * X.numel() * 2)
    assert re.search(r"Mesh +2×4 chips.*each sends", str(made))


def test_the_commands_take_the_mesh(tmp_path):
    (file := tmp_path / "total.mlir").write_text(UNSIZED)
    assert "give it with the option mesh" in tilewright(f"run {file}").err
    assert tilewright(f"run {file} --mesh 1x4").status == 0
    assert report(f"report {file} --target n300 --mesh 2x4")["mesh"] == [2, 4]
    for line in (
        "opt --mesh 1x4",
        "opt --ttir-to-ttnn-backend-pipeline=mesh-shape=1,4",
        "compile --mesh 1x4 --emit ttir",
    ):
        assert re.search("1x4|array<i64: 1, 4>", tilewright(f"{line} {file}").out), line
    both = tilewright(f"opt --mesh 1x2 --ttir-to-ttnn-backend-pipeline=mesh-shape=1,4 {file}")
    assert both.status == 2 and "--mesh differs" in both.err


@needs_ttnn
@pytest.mark.sample()
def test_check_has_a_mock_of_two_chips_only(tmp_path):
    (file := tmp_path / "total.mlir").write_text(UNSIZED)
    assert report(f"check {file} --target n300")["accepted"]
    (column := tmp_path / "column.mlir").write_text(chain(X, ("all_reduce", X, SUM | {"cluster_axis": 0})))
    facts = report(f"check {column} --target n300 --mesh 2x1")
    assert facts["accepted"], facts
    assert "there is no mock of 2×4" in tilewright(f"check {file} --target n300 --mesh 2x4").err


@needs_ttnn
def test_real_ttnn_takes_the_uploads_and_downloads(tmp_path):
    """`check` stands in for those. The mock reads back zeros."""
    on_n300(chain(X, DEAL, ("all_reduce", HALF, SUM), JOIN)).emit(tmp_path)
    script = (
        "import model, torch, ttnn; device = model.open_device()\n"
        "print('gave', *model.Model(device)(torch.ones(64, 64))[0].shape); ttnn.close_device(device)"
    )
    with mock_environment("wormhole_b0", (1, 2)) as environment:
        done = subprocess.run(
            [interpreter(), "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert "gave 64 64" in done.stdout, done.stderr[-1000:]
