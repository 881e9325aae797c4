"""Each op that spans a mesh, against torch on a stack of the chips' tensors."""

import pytest
import torch
from frontends.ttir.mesh_cases import FAMILIES, dense, program_on_mesh
from frontends.ttir.programs import assert_close, both_ways, case, randn
from tenstorrent.real_ttnn import needs_ttnn

import tilewright as tw
from tilewright.frontends.ttir.experts import LEFT_OUT

MESHES = {"1x2": (1, 2), "2x2": (2, 2), "2x4": (2, 4)}
each_mesh, each_family = pytest.mark.parametrize("mesh", MESHES), pytest.mark.parametrize("family", FAMILIES)


def assert_rounded(results, expected):
    """A card holds floats as bf16. Integers and bools must be exact."""
    for actual, (each, wanted) in zip(results, expected, strict=True):
        tolerance = 0.03 if wanted.is_floating_point() else 0
        label = f"{each.op} {each.attributes}"
        torch.testing.assert_close(
            torch.as_tensor(actual),
            wanted,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, label=label: f"{label}\n{text}",
        )


@pytest.mark.sample("floats-2x2", "experts-1x2", "layers-1x2")
@each_mesh
@each_family
def test_on_the_cpu(family, mesh):
    text, inputs, expected = program_on_mesh(FAMILIES[family](MESHES[mesh]))
    for results, _ in both_ways(tw.compile(text, mesh=mesh), inputs):
        for actual, (each, wanted) in zip(results, expected, strict=True):
            assert_close(actual, wanted, f"{each.op} {each.attributes}")


@pytest.mark.sample("bools-1x2", "integers-1x2", "norms-1x2")
@each_mesh
@each_family
def test_in_the_simulator(family, mesh):
    text, inputs, expected = program_on_mesh(FAMILIES[family](MESHES[mesh]))
    assert_rounded(tw.compile(text, target="n300", mesh=mesh, device="sim")(*inputs), expected)


@needs_ttnn
@pytest.mark.sample("experts")
@each_family
def test_ttnn_accepts_them(family, n300):
    program = tw.compile(program_on_mesh(FAMILIES[family]((1, 2)))[0], target="n300")
    assert (rejection := program._artifact.check(n300)) is None, str(rejection)


@needs_ttnn
@pytest.mark.sample("norms-1x2")
@pytest.mark.parametrize("mesh", ["1x2", "2x2"])
@each_family
def test_the_emitted_python(family, mesh, chip_by_chip):
    text, inputs, expected = program_on_mesh(FAMILIES[family](MESHES[mesh]))
    assert_rounded(chip_by_chip(tw.compile(text, target="n300", mesh=mesh), *inputs), expected)


@pytest.mark.parametrize(
    ("op", "attributes", "reason"),
    [
        ("collective_permute", {"source_target_pairs": dense([[0, 2]])}, "names chip 2, and the mesh has 2"),
        ("collective_permute", {"source_target_pairs": dense([[0, 1, 0]])}, "needs two chips in each"),
        ("collective_permute", {"source_target_pairs": dense([[0, 1], [1, 1]])}, "repeats a source or a target"),
        ("collective_broadcast", {"replica_groups": dense([[0, 1, 2, 3]])}, "has 4 chips in .* the mesh has 2"),
        ("collective_broadcast", {"replica_groups": dense([[0, 0]])}, "repeats a chip"),
        ("mesh_partition", {"dim": 0, "cluster_axis": 1}, r"cannot share dimension 0 of \[3, 4\] among 2 chips"),
        ("all_gather", {"all_gather_dim": 0, "cluster_axis": 2}, "needs the cluster axis 0 or 1, not 2"),
        ("distributed_rms_norm", {"cluster_axis": 2}, "needs the cluster axis 0 or 1, not 2"),
        ("distributed_rms_norm", {"cluster_axis": 1, "epsilon": 0.0}, "needs a positive epsilon"),
        *(
            ("all_to_all", {"split_dim": 0, "concat_dim": 0, "split_count": n, "replica_groups": dense([[0, 1]])}, why)
            for n, why in ((2, "cannot share dimension 0"), (3, "split_count of 3 for groups of 2"))
        ),
        *((name.removeprefix("ttir."), {}, reason) for name, reason in LEFT_OUT.items()),
    ],
)
def test_a_refusal_gives_its_reason(op, attributes, reason):
    text = program_on_mesh([case(op, lambda x: x, randn(2, 3, 4), **attributes)])[0]
    with pytest.raises(tw.Error, match=f"ttir.{op} .*{reason}"):
        tw.compile(text, mesh="1x2")
