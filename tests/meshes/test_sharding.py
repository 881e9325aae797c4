"""The option ``shard``, against eager PyTorch."""

import re
from random import Random

import pytest
import torch
import transformers
from commands import report
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import run_emitted
from random_graphs import Graph
from tenstorrent.real_ttnn import SIMULATED, needs_ttnn
from torch import nn

import tilewright as tw
from tilewright.runtime.comparing import correlation

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 256}


def tokens():
    mask = torch.arange(32) < torch.tensor([[32], [20], [9], [30]])
    return torch.randint(256, (4, 32)), mask.long()


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def bert():
    return Text(transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=256))), tokens()


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=256, num_key_value_heads=2, use_cache=False)
    return Text(transformers.LlamaForCausalLM(config)), tokens()


def gpt2():
    return Text(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, use_cache=False))), tokens()


def phi3():
    """Its queries, keys and values are packed in unequal parts."""
    config = transformers.Phi3Config(**SIZES, intermediate_size=256, num_key_value_heads=2, pad_token_id=0)
    config.use_cache = False
    return Text(transformers.Phi3ForCausalLM(config)), tokens()


def encoder():
    """torch's attention merges the batch with the positions, and with the heads."""
    return nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), (torch.randn(4, 8, 64),)


def cnn():
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10)), (torch.randn(4, 3, 16, 16),)


def mlp(width=128, batch=64):
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 64)), (torch.randn(batch, 64),)


MODELS = {each.__name__: each for each in (bert, llama, gpt2, phi3, encoder, cnn, mlp)}
each_model, each_way = pytest.mark.parametrize("name", MODELS), pytest.mark.parametrize("shard", ["batch", "tensor"])


def on_n300(model, inputs, **options):
    return tw.compile(model.eval(), inputs, target="n300", device="sim", **options)


def assert_correlates(actual, model, inputs):
    with torch.no_grad():
        expected = model(*inputs)
    assert actual.shape == expected.shape
    assert correlation(torch.as_tensor(actual).numpy(), expected.numpy()) > 0.999


@pytest.mark.sample("bert-batch", "bert-tensor", "encoder-tensor")
@each_way
@each_model
def test_models(name, shard, request):
    model, inputs = MODELS[name]()
    program = on_n300(model, inputs, shard=shard)
    assert_correlates(program(*inputs), model, inputs)
    facts = program.report().to_json()
    assert facts["collectives"] == (0 if shard == "batch" else 1 if name in ("cnn", "mlp") else 2)
    assert facts["round_trips"] <= on_n300(model, inputs).report().to_json()["round_trips"]
    if not needs_ttnn.args[0]:
        assert (rejection := program._artifact.check(request.getfixturevalue("n300"))) is None, str(rejection)


@needs_ttnn
@pytest.mark.sample("mlp")
@each_way
@each_model
def test_the_emitted_python(name, shard, chip_by_chip):
    model, inputs = MODELS[name]()
    assert_correlates(chip_by_chip(on_n300(model, inputs, shard=shard), *inputs)[0], model, inputs)


@pytest.mark.sample("mlp-both")
@pytest.mark.parametrize("shard", ["batch", "tensor", pytest.param(("batch", "tensor"), id="both")])
@each_model
def test_two_axes(name, shard):
    model, inputs = MODELS[name]()
    assert_correlates(on_n300(model, inputs, shard=shard, mesh="2x2")(*inputs), model, inputs)


@pytest.mark.sample("phi3")
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_fewer_heads_of_keys_than_chips(name):
    model, inputs = MODELS[name]()
    program = on_n300(model, inputs, shard="tensor", mesh=4)
    assert_correlates(program(*inputs), model, inputs)
    assert program.report().to_json()["collectives"] == 2


def assert_shared_exactly(model, x, **options):
    """The shared TTIR runs on the CPU, where nothing rounds as a card does. Gives its collectives."""
    text = on_n300(model, (x,), **options).ir("optimized")
    program, weights = tw.compile(text), model.state_dict()
    torch.testing.assert_close(program(x, *(weights[each.name] for each in program.inputs[1:])), model(x))
    return re.findall(r"ttir\.(all_\w+)", text)


class Then(nn.Linear):
    def __init__(self, rest):
        super().__init__(8, 24)
        self.rest = rest

    def forward(self, x):
        return self.rest(super().forward(x))


@pytest.mark.sample("rows")
@pytest.mark.parametrize(
    "shard", ["batch", "tensor", ("batch", "tensor"), ("tensor", "batch")], ids=["batch", "tensor", "rows", "columns"]
)
def test_a_split_dimension_that_merges_with_the_one_before_it(shard):
    def rest(y):
        merged = y.transpose(0, 1).reshape(12, 24).tanh()
        return merged.softmax(0).flatten() + merged.flatten() * torch.arange(288) / 288

    assert_shared_exactly(Then(rest), torch.randn(4, 3, 8), shard=shard, mesh="2x2")


@pytest.mark.parametrize(
    ("parts", "collectives"),
    [
        (lambda y: y.chunk(2, -1), []),
        (lambda y: y.unflatten(-1, (2, 4, 3)).permute(1, 0, 3, 2).unbind(), []),
        (lambda y: (y[:, :5], y[:, -5:]), ["all_gather"]),
    ],
    ids=["halves", "rearranged", "odd"],
)
def test_a_packed_layer(parts, collectives):
    model = Then(lambda y: torch.mul(*parts(y)))
    assert assert_shared_exactly(model, torch.randn(4, 8), shard="tensor") == collectives


@pytest.mark.sample("rows")
@pytest.mark.parametrize("shard", [("batch", "tensor"), ("tensor", "batch")], ids=["rows", "columns"])
def test_a_batch_and_heads_that_are_split_in_one_dimension(shard):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    assert assert_shared_exactly(layer, torch.randn(4, 3, 16), shard=shard, mesh="2x2") == ["all_reduce"] * 2


def test_an_input_with_no_batch():
    assert assert_shared_exactly(mlp()[0], torch.randn(64), shard="tensor") == ["all_reduce"]


def test_positions_that_come_first_gather_only_the_keys_and_values():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    assert assert_shared_exactly(layer, torch.randn(6, 3, 16), shard="batch") == ["all_gather"] * 2


@each_way
def test_stablehlo_whose_weights_are_arguments(shard):
    a, b, x = torch.randn(32, 64) / 8, torch.randn(64, 32), torch.randn(6, 32)
    text = """func.func @main(%a: A, %b: B, %x: X) -> X {
      %0 = stablehlo.dot_general %x, %a, contracting_dims = [1] x [0] : (X, A) -> H
      %1 = stablehlo.tanh %0 : H
      %2 = stablehlo.dot_general %1, %b, contracting_dims = [1] x [0] : (H, B) -> X
      return %2 : X }"""
    sizes = {"A": "32x64", "B": "64x32", "X": "6x32", "H": "6x64"}
    text = re.sub("[ABXH]", lambda name: f"tensor<{sizes[name[0]]}xf32>", text)
    program = tw.compile(text, target="n300", device="sim", shard=shard)
    assert_correlates(program(a, b, x), lambda: (x @ a).tanh() @ b, ())
    facts = program.report().to_json()
    assert (facts["collectives"], facts["notes"]) == (shard == "tensor", [])


def test_the_report_says_when_nothing_could_be_split():
    notes = on_n300(nn.ReLU(), mlp()[1], shard="tensor").report().to_json()["notes"]
    assert any("shard found no batch, linear layer or attention" in note for note in notes)


@each_way
def test_layouts(shard):
    model, inputs = mlp()
    assert_correlates(on_n300(model, inputs, shard=shard, layouts={"*": "l1"})(*inputs), model, inputs)


def test_a_pair_of_layers_costs_one_all_reduce_and_halves_the_weights():
    whole, shared = (on_n300(*mlp(), shard=shard).report().to_json() for shard in (None, "tensor"))
    assert (shared["collectives"], shared["collective_bytes"]) == (1, 64 * 64 * 2)
    assert whole["weight_bytes"] - shared["weight_bytes"] >= 64 * 128 * 2  # half of two matrices of bf16
    assert any("every chip does all the work" in note for note in whole["notes"])


def test_an_op_over_the_batch_is_combined():
    x = torch.randn(8, 32)
    model = lambda x: x - x.mean(0) + x.amax(0) + x.cumsum(0)  # noqa: E731
    assert_correlates(tw.compile(model, (x,), target="n300", device="sim", shard="batch")(x), model, (x,))


def test_writes_to_an_input_and_to_a_buffer():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(32))

        def forward(self, x):
            self.total += x.sum(0)
            return x.mul_(2) + 1

    ours, theirs, x = Counting(), Counting(), torch.randint(-4, 5, (8, 32)).float()
    program, y = on_n300(ours, (x,), shard="batch"), x.clone()
    torch.testing.assert_close((program(x), x, ours.total), (theirs(y), y, theirs.total), rtol=0, atol=0)


@each_way
def test_the_torch_form_and_a_saved_program(shard, tmp_path):
    model, inputs = mlp()
    program = on_n300(model, inputs, shard=shard)
    program.save(tmp_path / "mlp.tw")
    loaded = tw.load(tmp_path / "mlp.tw")
    assert loaded.ir("python") == program.ir("python")
    assert torch.equal(torch.as_tensor(loaded(*inputs)), program(*inputs))
    arrays = [each.detach().numpy() for each in (*inputs, *model.parameters())]
    torch.testing.assert_close(torch.as_tensor(run_emitted(program.ir("torch"), arrays)[0]), model(*inputs))


@needs_ttnn
@pytest.mark.sample("trace-tensor")
@each_way
@pytest.mark.parametrize("option", ["trace", "fuse_kernels"])
def test_other_options(option, shard, n300):
    model, inputs = mlp()
    model[1].forward = lambda x: (x * x + x).tanh() * x
    program = on_n300(model, inputs, shard=shard, **{option: True})
    assert {"trace": "traces.run(", "fuse_kernels": "generic_op"}[option] in program.ir("python")
    assert (rejection := program._artifact.check(n300)) is None, str(rejection)
    assert_correlates(program(*inputs), model, inputs)


@needs_ttnn
@pytest.mark.sample()
@pytest.mark.skipif(SIMULATED is not None, reason="Tenstorrent's simulator has no traces")
def test_a_replayed_trace_takes_each_chips_new_part(chip_by_chip):
    model, inputs = mlp()
    calls = [((torch.randn(64, 64),), {}) for _ in range(3)]
    for results, given_inputs in chip_by_chip.calls(on_n300(model, inputs, shard="batch", trace=True), calls):
        assert_correlates(results[0], model, given_inputs)


@each_way
def test_dynamic_shapes(shard):
    model, sizes = mlp()[0], {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=64)}
    program = on_n300(model, (torch.randn(2, 5, 64),), shard=shard, dynamic_shapes=[sizes])
    assert_correlates(program(x := torch.randn(6, 9, 64)), model, (x,))
    if shard == "batch":
        with pytest.raises(tw.Error, match="2 chips cannot share dimension 0 of the input"):
            program(torch.randn(3, 9, 64))


def test_torch_compile():
    model, inputs = mlp()
    options = {"target": "n300", "device": "sim", "shard": "tensor"}
    with torch.no_grad():
        actual = torch.compile(model.eval(), backend="tilewright", options=options)(*inputs)
    assert torch.equal(actual, tw.compile(model, inputs, **options)(*inputs))


def test_a_saved_program_is_reported_as_it_was_compiled(tmp_path):
    on_n300(*mlp(), shard="tensor").save(file := tmp_path / "mlp.tw")
    reports = [report(f"report {file} {flags}") for flags in ("", "--shard batch", "--target p150")]
    assert [(each["mesh"], each["collectives"]) for each in reports] == [([1, 2], 1), ([1, 2], 0), ([1, 1], 0)]


def test_the_flag_takes_a_pair_with_globs(tmp_path):
    torch.export.save(torch.export.export(*mlp(width=33)), file := tmp_path / "mlp.pt2")
    facts = report(f"report {file} --target n300 --mesh 2x2 --shard batch,tensor --shard 0=none")
    assert (facts["mesh"], facts["notes"]) == ([2, 2], [])


def test_a_dimension_that_the_mesh_does_not_divide_names_its_tensor():
    with pytest.raises(
        tw.Error, match=r"2 chips cannot share dimension 0 of the input input, whose shape is \[3, 64\]"
    ):
        on_n300(*mlp(batch=3), shard="batch")
    model, inputs = mlp(width=33)
    with pytest.raises(tw.Error, match=r"2 chips cannot share dimension \d of 0\.weight.*\n.*.0.: .none."):
        on_n300(model, inputs, shard="tensor")
    assert_correlates(on_n300(model, inputs, shard={"*": "tensor", "0": "none"})(*inputs), model, inputs)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": "n150", "shard": "batch"}, "shard needs several chips"),
        ({"shard": "batch"}, "shard is for a card"),
        ({"mesh": 2}, "mesh is for an MLIR module"),
        ({"target": "n300", "shard": "heads"}, "batch, tensor"),
        ({"target": "n300", "shard": ["batch"] * 3}, "shard takes one way"),
        ({"target": "n300", "shard": {"absent": "tensor"}}, "absent"),
        *(({"target": "n300", "mesh": mesh}, "mesh must be") for mesh in (0, "2x", (1, 2, 3), True, (1.0, 2))),
        ({"target": "n300", "mesh": "9x8"}, "beyond the limit of 64 chips"),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(tw.Error, match=reason):
        tw.compile(*mlp(), **options)


class EvenGraph(Graph):
    """Most of its sizes can be shared by four chips."""

    def size(self, most=1030):
        return self.pick([size for size in (1, 3, 4, 4, 8, 8, 12, 16, 24) if size <= max(most, 1)])


@settings(max_examples=settings().max_examples // 6)
@given(
    st.builds(
        lambda seed, n, exact: EvenGraph(Random(seed), n, exact=exact), st.integers(0), st.integers(2, 8), st.booleans()
    ),
    st.sampled_from(
        [("batch", "1x2"), ("tensor", "1x2"), ("batch", "2x2"), ("tensor", "2x2"), (("batch", "tensor"), "2x2")]
    ),
)
def test_sharing_a_random_graph_keeps_its_values(graph, choice):
    """The shared TTIR runs on the CPU, where nothing rounds as a card does."""
    try:
        shared = tw.compile(graph.model, graph.inputs, target="n300", shard=choice[0], mesh=choice[1])
    except tw.Error as error:
        assert "chips cannot share dimension" in str(error)
        return
    program = tw.compile(shared.ir("optimized"))
    weights = dict(graph.model.named_buffers())
    results = program(*graph.inputs, *(weights[each.name] for each in program.inputs[len(graph.inputs) :]))
    graph.assert_matches([*results] if isinstance(results, tuple) else [results])
