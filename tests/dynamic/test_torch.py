"""A PyTorch model is imported once, and its saved program is right at every size in range."""

import math

import pytest
import torch
import torch.nn.functional as F
from dynamic_programs import Function, assert_agrees, reloaded
from torch import nn, randn
from torch.export import Dim

import tilewright as tw

AUTO, DYNAMIC = Dim.AUTO, Dim.DYNAMIC


def assigned(x):
    y = x.clone()
    y[:, 0] = 1
    y[:, -1] += x[:, 0]
    return y


def every_other(x):
    y = x.clone()
    y[:, ::2] = 3
    return y


def causal(x):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)


#: Of a tensor of (batch, length, 4).
SEQUENCES = {
    "reductions": lambda x: (x.mean(1), x.softmax(1), x.amax((0, 1)), x.argmax(1), x.logsumexp(1), x.norm(dim=1)),
    "variance": lambda x: (x.var(1), x.std((0, 1), correction=0), x.var(1, correction=0.5)),
    "scans": lambda x: (x.cumsum(1), x.cumprod(0), x.sort(1).values, x.median(1).values),
    "scans by doubling": lambda x: (*x.cummax(1), x.logcumsumexp(1)),
    "sizes as numbers": lambda x: (x / x.shape[1] + x.shape[0], x * math.prod(x.shape) ** 2, x / x.shape[1] ** 0.5),
    "sizes as results": lambda x: (x + 1, x.shape[1] * 2, x.numel()),
    "ranges": lambda x: (torch.arange(n := x.shape[1], 3 * n), torch.arange(5, 2 * n + 5, 2), torch.arange(0, n, 0.5)),
    "matrices": lambda x: ((x @ x.mT).tril(), torch.eye(x.shape[1]), (x @ x.mT).diagonal(0, 1, 2)),
    "joins": lambda x: (torch.cat([x, x * 2], 1), torch.stack([x, x], 1), x.repeat(2, 3, 1), *x.split(2, -1)),
    "slices": lambda x: (x[:, -1], x[0], x[:, -1:], x.flip(1), x.flatten(0, 1)),
    "strided slices": lambda x: (x[:, ::2], x[:, 1:], x[:, :-1], x[:, x.shape[1] // 3 :]),
    "roll": lambda x: (x.roll(1, 1), x.roll(-2, 0), x.roll(3)),
    "assignment": assigned,
    "strided assignment": every_other,
    "indexing": lambda x: (x[torch.arange(x.shape[0]), x[..., 0].argmax(1)], x.gather(1, x.argsort(1))),
    "scatter": lambda x: torch.zeros_like(x).scatter_add(1, x.argsort(1), x),
    "pads": lambda x: (F.pad(x, (0, 0, 2, 1)), F.pad(x.mT, (1, 2), "replicate"), F.pad(x, (0, 0, 0, x.shape[0]))),
    "norms": lambda x: (F.layer_norm(x, [4]), F.group_norm(x.mT, 2), F.normalize(x, dim=1)),
    "attention": causal,
    "cosines": lambda x: F.cosine_similarity(x, x[:1].flip(1), 1),
    "einsum": lambda x: torch.einsum("bik,bjk->bij", x, x),
    "interleave": lambda x: x.repeat_interleave(2, 1),
    "search": lambda x: torch.searchsorted(x.mT.sort().values.contiguous(), x.mT.contiguous()),
    "halves": lambda x: (x.bfloat16() * x.shape[1]).float(),
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.argmin(-1).flatten()),
}
KERNEL = torch.linspace(-1, 1, 36).reshape(2, 2, 3, 3)
#: Of a tensor of (batch, 2, height, width).
IMAGES = {
    "convolutions": lambda x: (F.conv2d(x, KERNEL, None, 2, 1), F.conv_transpose2d(x, KERNEL, None, 2, 1, 1)),
    "pools": lambda x: (*F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 2)),
    "ceil mode": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "adaptive pools": lambda x: (F.adaptive_avg_pool2d(x, (3, 5)), *F.adaptive_max_pool2d(x, 3, True)),
    "nearest": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 9), mode="nearest-exact")),
    "bilinear": lambda x: (
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, (6, 1), mode="bilinear", align_corners=True),
    ),
    "bicubic": lambda x: F.interpolate(KERNEL, x.shape[2:], mode="bicubic"),
    "skip connection": lambda x: torch.cat([x, F.interpolate(F.avg_pool2d(x, 2), x.shape[2:])], 1),
    "reflection": lambda x: F.pad(x, (2, 1, 1, 2), "reflect"),
    "patches": lambda x: (F.unfold(x, 3), F.pixel_shuffle(torch.cat([x, x], 1), 2)),
    "grid": lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False),
}
SAMPLE = {"variance", "sizes as numbers", "ranges", "assignment", "nearest", "bert"}


def check(model, make, dims, example, others, folder, request):
    program = tw.compile(model, make(*example), dynamic_shapes=dims)
    for stage in ("ttir", "optimized") if request.config.getoption("--whole") else ():
        assert not tw.compile(program.ir(stage))._variants.imported.narrowing()
    loaded = reloaded(program, folder)
    for sizes in others:
        assert_agrees(loaded, model, *make(*sizes))
    assert loaded._callers.general and not loaded._callers._compiled.kept, "a call compiled"


@pytest.mark.sample(*SAMPLE)
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(name, request, tmp_path):
    dims = [{0: DYNAMIC, 1: Dim.DYNAMIC(max=40)}]
    model = Function(SEQUENCES[name])  # torch's trace of a slice holds only where that is longer than 1
    check(
        model,
        lambda *sizes: (randn(*sizes, 4),),
        dims,
        (3, 6),
        [(1, 3 if "strided" in name else 1), (7, 7)],
        tmp_path,
        request,
    )


@pytest.mark.sample(*SAMPLE)
@pytest.mark.parametrize("name", IMAGES)
def test_images(name, request, tmp_path):
    dims, model = [{0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC}], Function(IMAGES[name])
    check(model, lambda b, h, w: (randn(b, 2, h, w),), dims, (2, 10, 12), [(1, 7, 7), (3, 16, 9)], tmp_path, request)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = {"vocab_size": 50, "use_cache": False}


class Hidden(nn.Module):
    def __init__(self, name, *inputs, **settings):
        import transformers

        super().__init__()
        config = getattr(transformers, f"{name}Config")(**settings)
        self.model, self.inputs = getattr(transformers, f"{name}Model")(config), inputs

    def forward(self, *tensors):
        return self.model(**dict(zip(self.inputs, tensors, strict=True))).last_hidden_state


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 + 1 :] = 0
    return torch.randint(50, (batch, length)), mask


def text_model(name, **settings):
    dims = {0: Dim("batch"), 1: Dim("length", max=64)}
    model = Hidden(name, "input_ids", "attention_mask", **TEXT, **settings)
    return model, tokens, [dims, dims], (2, 6), [(1, 1), (5, 5)]


def t5():
    model = Hidden(
        "T5", "input_ids", "decoder_input_ids", **TEXT, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    batch = Dim("batch")
    dims = [{0: batch, 1: Dim("source", max=64)}, {0: batch, 1: Dim("target", max=64)}]
    return model, lambda b, *ns: tuple(tokens(b, n)[0] for n in ns), dims, (2, 6, 4), [(1, 1, 1), (3, 3, 3), (1, 2, 9)]


def image_model(name, others, dims, **settings):
    model = Hidden(name, "pixel_values", **settings)
    return model, lambda b, h, w: (randn(b, 3, h, w),), [dict.fromkeys(dims, DYNAMIC)], (2, 64, 64), others


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    model = Hidden("Wav2Vec2", "input_values", **SMALL, **convolutions, num_conv_pos_embeddings=4)
    return model, lambda *sizes: (randn(sizes),), [{0: DYNAMIC, 1: DYNAMIC}], (2, 100), [(1, 47), (3, 211)]


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    return model, lambda *sizes: (randn(*sizes, 8),), [{0: Dim("batch"), 1: Dim("length")}], (2, 6), [(1, 1), (3, 3)]


MODELS = {
    "bert": lambda: text_model("Bert", **SMALL),
    "eager bert": lambda: text_model("Bert", **SMALL, attn_implementation="eager"),
    "gpt2": lambda: text_model("GPT2", n_embd=16, n_layer=1, n_head=2),
    "llama": lambda: text_model("Llama", **SMALL, num_key_value_heads=1),
    "t5": t5,
    "vit": lambda: image_model("ViT", [(1, 64, 64), (5, 64, 64)], [0], **SMALL, image_size=64),
    "resnet": lambda: image_model(
        "ResNet", [(1, 17, 45), (3, 64, 33)], [0, 2, 3], embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "wav2vec2": wav2vec2,
    "encoder": encoder,
    "lstm": lambda: (nn.LSTM(4, 3, batch_first=True), lambda b: (randn(b, 3, 4),), [{0: DYNAMIC}], (2,), [(1,), (5,)]),
}


@pytest.mark.sample(*SAMPLE)
@pytest.mark.parametrize("name", MODELS)
def test_models(name, request, tmp_path):
    model, *rest = MODELS[name]()
    check(model.eval(), *rest, tmp_path, request)


def test_derived_dims_keywords_and_containers(tmp_path):
    model, n = (
        Function(lambda pair, *, extra: {"y": pair[0].repeat(2) + pair[1], "z": extra["x"][1:] * pair[0]}),
        Dim("n"),
    )
    dims = {"pair": [{0: n}, {0: 2 * n}], "extra": {"x": {0: n + 1}}}
    program = tw.compile(model, ([randn(3), randn(6)],), {"extra": {"x": randn(4)}}, dynamic_shapes=dims)
    loaded = reloaded(program, tmp_path)
    for size in 2, 5:
        assert_agrees(loaded, model, [randn(size), randn(2 * size)], extra={"x": randn(size + 1)})


@pytest.mark.parametrize("dims", [[({0: AUTO}, None)], {"xs": ({0: AUTO}, None)}, [{0: AUTO}, None]])
def test_starred_arguments(dims):
    program = tw.compile(lambda *xs: xs[0] * xs[1], (randn(3, 2), randn(2)), dynamic_shapes=dims)
    assert [each.shape for each in program.inputs] == [("arg0_0", 2), (2,)]


def test_a_pt2_file(tmp_path):
    model = nn.Linear(4, 3)
    torch.export.save(torch.export.export(model, (randn(2, 4),), dynamic_shapes=[{0: AUTO}]), tmp_path / "model.pt2")
    assert_agrees(tw.compile(torch.export.load(tmp_path / "model.pt2")), model, randn(1, 4))


def test_a_pinned_size_is_imported_again_but_not_once_saved(tmp_path):
    model = Function(lambda x: F.interpolate(x, (3, 3), mode="bilinear", antialias=True))
    program = tw.compile(model, (randn(2, 1, 8, 8),), dynamic_shapes=[{0: DYNAMIC, 2: DYNAMIC}])
    assert_agrees(program, model, randn(1, 1, 11, 8))
    with pytest.warns(UserWarning, match="x_2 == 8"):
        program.save(tmp_path / "program.tw")
    assert_agrees(loaded := tw.load(tmp_path / "program.tw"), model, randn(3, 1, 8, 8))
    with pytest.raises(tw.Error, match="only for sizes where x_2 == 8"):
        loaded(randn(1, 1, 11, 8))


def test_an_empty_batch():
    model = nn.Linear(4, 3)
    assert_agrees(tw.compile(model, (randn(2, 4),), dynamic_shapes=[{0: Dim("batch")}]), model, randn(0, 4))
