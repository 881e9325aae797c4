"""PyTorch's op samples, random graphs and the six models."""

from random import Random

import pytest
from frontends.torch.opinfo_share import CLAIMED, KNOWN_FAILURES, dtypes_of, outcomes, telling_samples
from gpu.six import MODELS, TYPES, assert_matches_eager, load
from lavapipe import needs_lavapipe
from random_graphs import Graph
from threads.conftest import SETUPS
from threads.judges import assert_accepted, kernels_of

import tilewright as tw


def dealt(names):
    """Each goes to one of the setups."""
    pairs = [(name, Random(name).choice(list(SETUPS))) for name in names]
    return [pytest.param(*x, id=str(x[0]), marks=[] if x[1].startswith("gfx") else needs_lavapipe) for x in pairs]


@pytest.mark.sample(*Random(1).sample(sorted(CLAIMED), 80))
@pytest.mark.parametrize(("name", "options"), dealt(CLAIMED), indirect=["options"])
def test_op(name, options):
    dtype = Random(name).choice([x for x in dtypes_of(name) if f"{name}:{x}" not in KNOWN_FAILURES] or dtypes_of(name))
    failures = outcomes(name, telling_samples(name, dtype), **options)
    first = next(failures, "no sample has anything to compare")
    assert first is None or (f"{name}:{dtype}" in KNOWN_FAILURES and None in failures), first


@pytest.mark.sample(*map(str, range(50)))
@pytest.mark.parametrize(("seed", "options"), dealt(range(600)), indirect=["options"])
def test_random_graphs(seed, options):
    graph = Graph(Random(seed), 2 + seed % 7, exact=bool(seed % 2))
    graph.assert_matches((program := tw.compile(graph.model, graph.inputs, **options))(*graph.inputs))
    assert_accepted(program)


@needs_lavapipe
@pytest.mark.sample("minilm", "gpt2")
@pytest.mark.parametrize("name", MODELS)
def test_the_six_match_eager_on_lavapipe(name, request):
    model, keywords = load(request, name, "f32")
    assert_matches_eager(program := tw.compile(model, (), keywords, target="vulkan"), model, keywords)
    assert_accepted(program)


@pytest.mark.sample("resnet-f16-gfx942", "smollm2-bf16-gfx1100", "minilm-f32-gfx942")
@pytest.mark.parametrize(
    ("name", "dtype", "arch"), [(x, y, z) for x in MODELS for y in TYPES for z in ("gfx942", "gfx1100")]
)
def test_llvm_takes_every_kernel_of_the_six_and_adds_nothing(name, dtype, arch, request):
    model, keywords = load(request, name, dtype)
    assert_accepted(program := tw.compile(model, (), keywords, target="amdgpu", arch=arch))
    text = "".join(each.text for each in kernels_of(program))
    assert "scratch" not in text and (
        ("v_mfma" if arch == "gfx942" else "v_wmma") in text or (dtype, arch) == ("f32", "gfx1100")
    )
