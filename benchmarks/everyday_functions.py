"""The functions of the everyday sweep. A large size takes eager 0.3 to 20 ms in the usual type."""

import torch
import torch.nn.functional as F
from everyday_cases import INTEGERS, NUMBERS, SINGLE, WIDE, Function, Operands
from everyday_checks import distribution_error, selection_error
from everyday_layers import LAYERS

# The less an op costs for each element, the larger its matrix.
HUGE = Operands("m n", m=(24, 2100), n=(50, 2600))
MATRIX = Operands("m n", m=(24, 1400), n=(50, 1800))
MODEST = Operands("m n", m=(12, 600), n=(40, 900))
SORTABLE = Operands("m n", m=(4, 150), n=(40, 900))
PAIR = MATRIX("m n, m n")
CUBE = Operands("b m n", b=(4, 50), m=(12, 300), n=(20, 400))
TALL = Operands("m 24", m=(50, 200_000))
IMAGES = Operands("b c h w", b=(1, 8), c=(4, 60), h=(12, 75), w=(12, 75))
TABLE = Operands("m n, below m: k", m=(50, 20_000), n=(16, 300), k=(20, 8000))
SEGMENTS = Operands("m n, below m: k, k n", m=(10, 3000), n=(16, 70), k=(40, 30_000))
ROW_UPDATES = MODEST("m n, below n: m n, m n")
BINS = Operands("m, below m: k, k", m=(20, 1000), k=(300, 900_000))
TOKENS = Operands("b t 768", b=(1, 8), t=(5, 500))
VECTOR = Operands("n", n=(500, 2_000_000))
POINTS = Operands("m d, n d", m=(10, 900), n=(12, 1100), d=(8, 50))

ELEMENTWISE = [
    Function("add", lambda x, y: x + y, PAIR, NUMBERS),
    Function("add_row", lambda x, b: x + b, HUGE("m n, n"), NUMBERS),
    Function("scale_columns", lambda x, s: x * s, HUGE("m n, m 1"), NUMBERS),
    Function("add_transposed", lambda x, y: x + y.T, MATRIX("m n, n m"), NUMBERS),
    Function("axpy", lambda x, y: 2 * x + y, PAIR, NUMBERS),
    Function("divide", lambda x, y: x / y, MATRIX("m n, positive: m n")),
    Function("floor_divide", lambda x, y: x // y, MODEST("m n, positive: m n"), INTEGERS),
    Function("remainder", lambda x: x % 7, MODEST, (*INTEGERS, *WIDE)),
    Function("bit_mix", lambda x, y: (x ^ (y << 3)) & 255, PAIR, INTEGERS),
    Function("polynomial", lambda x: 3 * x**3 - 2 * x**2 + x - 1, MATRIX, NUMBERS),
    Function("lerp", lambda x, y: torch.lerp(x, y, 0.3), PAIR),
    Function("clamp", lambda x: x.clamp(-1, 1), HUGE, NUMBERS),
    Function("round", lambda x: (x * 10).round(), MATRIX, WIDE),
    Function("adam_update", lambda w, m, v: w - 0.1 * m / (v.sqrt() + 1e-8), MATRIX("m n, m n, positive: m n")),
]
SPECIAL = [
    Function("exp", lambda x: x.exp(), MATRIX),
    Function("exp_f64", lambda x: x.exp(), MODEST, ("f64",)),
    Function("log", lambda x: x.log(), MATRIX("positive: m n")),
    Function("log1p", lambda x: x.log1p(), MODEST("positive: m n")),
    Function("expm1", lambda x: x.expm1(), MODEST),
    Function("sqrt", lambda x: x.sqrt(), MATRIX("positive: m n")),
    Function("rsqrt", lambda x: x.rsqrt(), MATRIX("positive: m n")),
    Function("pow", lambda x: x**2.2, MODEST("positive: m n")),
    Function("sin", lambda x: x.sin(), MATRIX),
    Function("cos", lambda x: x.cos(), MATRIX),
    Function("tan", lambda x: x.tan(), MATRIX("signed_unit: m n")),
    Function("acos", lambda x: x.acos(), MATRIX("signed_unit: m n")),
    Function("atan2", lambda y, x: torch.atan2(y, x), MODEST("m n, m n")),
    Function("erf", lambda x: x.erf(), MATRIX),
    Function("erfinv", lambda x: x.erfinv(), MODEST("signed_unit: m n")),
    Function("lgamma", lambda x: x.lgamma(), MODEST("positive: m n")),
    Function("digamma", lambda x: x.digamma(), MODEST("positive: m n")),
    Function("i0", lambda x: x.i0(), SORTABLE),
    Function("logaddexp", lambda x, y: torch.logaddexp(x, y), MODEST("m n, m n")),
    Function("gaussian", lambda x: torch.exp(-0.5 * x * x), MATRIX),
    Function("sinusoids", lambda t, f: torch.cat([(t * f).sin(), (t * f).cos()], -1), MODEST("m 1, n")),
]
ACTIVATIONS = [
    Function("relu", lambda x: F.relu(x), HUGE),
    Function("leaky_relu", lambda x: F.leaky_relu(x, 0.2), HUGE),
    Function("sigmoid", lambda x: x.sigmoid(), MATRIX),
    Function("tanh", lambda x: x.tanh(), MATRIX),
    Function("gelu", lambda x: F.gelu(x), MATRIX),
    Function("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), MATRIX),
    Function("silu", lambda x: F.silu(x), MATRIX),
    Function("elu", lambda x: F.elu(x), MATRIX),
    Function("softplus", lambda x: F.softplus(x), MODEST),
    Function("mish", lambda x: F.mish(x), MODEST),
    Function("hardswish", lambda x: F.hardswish(x), HUGE),
    Function("swiglu", lambda x, y: F.silu(x) * y, PAIR),
]
CASTS = [
    Function("to_bfloat16", lambda x: x.bfloat16(), HUGE, WIDE),
    Function("to_half", lambda x: x.half(), HUGE, SINGLE),
    Function("to_float", lambda x: x.float(), HUGE, ("bf16", "f64", *INTEGERS)),
    Function("to_long", lambda x: x.long(), MATRIX, (*WIDE, "i32")),
    Function("quantize", lambda x: (x * 40).round().clamp(-128, 127).to(torch.int8), MATRIX, WIDE),
    Function("normalize_bytes", lambda x: (x.float() / 255 - 0.45) / 0.22, MATRIX("byte: m n"), SINGLE),
]
COMPARISONS = [
    Function("greater", lambda x, y: x > y, PAIR, NUMBERS),
    Function("between", lambda x: (x > 0) & (x < 2), MATRIX, NUMBERS),
    Function("maximum", lambda x, y: torch.maximum(x, y), PAIR, NUMBERS),
    Function("where", lambda c, x, y: torch.where(c, x, y), MATRIX("mask: m n, m n, m n"), NUMBERS),
    Function("where_positive", lambda x: torch.where(x > 0, x, 0.1 * x), MATRIX),
    Function("isclose", lambda x, y: torch.isclose(x, y, atol=0.5), MODEST("m n, m n"), WIDE),
    Function("nan_to_num", lambda x: x.log().nan_to_num(0, 0, 0), MODEST),
]
REDUCTIONS = [
    Function("sum_all", lambda x: x.sum(), HUGE, NUMBERS),
    Function("sum_first", lambda x: x.sum(0), HUGE, NUMBERS),
    Function("sum_middle", lambda x: x.sum(1), CUBE, NUMBERS),
    Function("sum_last", lambda x: x.sum(-1), HUGE, NUMBERS),
    Function("sum_short_rows", lambda x: x.sum(-1), Operands("m 3", m=(300, 500_000)), NUMBERS),
    Function("mean_first_tall", lambda x: x.mean(0), TALL),
    Function("mean_last", lambda x: x.mean(-1), HUGE),
    Function("mean_channels", lambda x: x.mean((0, 2)), CUBE),
    Function("masked_mean", lambda x, m: (x * m).sum(1) / m.sum(1).clamp(min=1), CUBE("b m n, mask: b m 1")),
    Function("var_all", lambda x: x.var(), MATRIX),
    Function("var_last", lambda x: x.var(-1), MATRIX),
    Function("std_first", lambda x: x.std(0), MODEST),
    Function("standardize", lambda x: (x - x.mean(0)) / x.std(0), MODEST),
    Function("amax_all", lambda x: x.amax(), HUGE, NUMBERS),
    Function("amax_first", lambda x: x.amax(0), HUGE, NUMBERS),
    Function("amax_middle", lambda x: x.amax(1), CUBE, NUMBERS),
    Function("amin_last", lambda x: x.amin(-1), HUGE, NUMBERS),
    Function("max_with_indices", lambda x: x.max(-1), MATRIX, NUMBERS),
    Function("argmax_all", lambda x: x.argmax(), MATRIX, NUMBERS),
    Function("argmax_first", lambda x: x.argmax(0), MODEST, NUMBERS),
    Function("argmax_last", lambda x: x.argmax(-1), MATRIX, NUMBERS),
    Function("any_last", lambda x: (x > 3).any(-1), MATRIX, NUMBERS),
    Function("all_finite", lambda x: x.isfinite().all(), MODEST),
    Function("count_equal", lambda x, y: (x == y).sum(), PAIR, INTEGERS),
    Function("prod_last", lambda x: x.prod(-1), HUGE("near_one: m n"), WIDE),
    Function("logsumexp_first", lambda x: x.logsumexp(0), MATRIX),
    Function("logsumexp_last", lambda x: x.logsumexp(-1), MATRIX),
    Function("norm_all", lambda x: x.norm(), HUGE),
    Function("norm_last", lambda x: x.norm(dim=-1), HUGE),
    Function("norm_l1_first", lambda x: x.norm(p=1, dim=0), MATRIX),
    Function("histc", lambda x: x.histc(64, -4, 4), MODEST, WIDE),
]
LAYOUT = [
    Function("transpose", lambda x: x.T.contiguous(), MATRIX, NUMBERS),
    Function("to_channels_last", lambda x: x.permute(0, 2, 3, 1).contiguous(), IMAGES),
    Function("split_heads", lambda x: x.unflatten(-1, (12, 64)).transpose(1, 2).contiguous(), TOKENS),
    Function("strided_slice", lambda x: x[::2, ::2].contiguous(), HUGE, NUMBERS),
    Function("cat_first", lambda x, y: torch.cat([x, y]), PAIR, NUMBERS),
    Function("cat_last", lambda x, y: torch.cat([x, y], -1), PAIR, NUMBERS),
    Function("stack_last", lambda x, y: torch.stack([x, y], -1), PAIR, NUMBERS),
    Function("flip", lambda x: x.flip(-1), HUGE, NUMBERS),
    Function("roll", lambda x: x.roll((3, -5), (0, 1)), MATRIX, NUMBERS),
    Function("repeat", lambda x: x.repeat(3, 4), MODEST, NUMBERS),
    Function("repeat_interleave", lambda x: x.repeat_interleave(4, -1), MODEST, NUMBERS),
    Function("tril", lambda x: x.tril(), MATRIX, NUMBERS),
    Function("diff", lambda x: x.diff(), HUGE, NUMBERS),
    Function("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), IMAGES("2 4*c h w")),
    Function("unfold", lambda x: F.unfold(x, 3, padding=1), IMAGES("1 c h w")),
    Function("pad_constant", lambda x: F.pad(x, (1, 2, 1, 2)), IMAGES, NUMBERS),
    Function("pad_reflect", lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), IMAGES),
    Function("pad_replicate", lambda x: F.pad(x, (2, 2, 2, 2), "replicate"), IMAGES),
    Function("pad_circular", lambda x: F.pad(x, (1, 1, 1, 1), "circular"), IMAGES),
]
INDEXING = [
    Function("gather", lambda x, i: x.gather(1, i), MATRIX("m n, below n: m n"), NUMBERS),
    Function("index_select_rows", lambda x, i: x.index_select(0, i), TABLE, NUMBERS),
    Function("index_select_columns", lambda x, i: x.index_select(1, i), MATRIX("m n, below n: n"), NUMBERS),
    Function("index_pairs", lambda x, i, j: x[i, j], TABLE("m n, below m: 20*k, below n: 20*k"), NUMBERS),
    Function("embedding", lambda w, i: F.embedding(i, w), TABLE("m n, below m: 2 k")),
    Function("embedding_bag", lambda w, i: F.embedding_bag(i, w, mode="mean"), TABLE("m 64, below m: k 20")),
    Function("one_hot", lambda i: F.one_hot(i, 100), Operands("below 100: k", k=(20, 30_000)), ("i64",)),
    Function("masked_fill", lambda x, m: x.masked_fill(m, 0), MATRIX("m n, mask: m n"), NUMBERS),
]
SCATTERS = [
    Function("index_add", lambda x, i, y: x.index_add(0, i, y), SEGMENTS, NUMBERS),
    Function("scatter_add", lambda x, i, y: x.scatter_add(1, i, y), ROW_UPDATES, NUMBERS),
    Function("scatter_add_bins", lambda x, i, y: x.scatter_add(0, i, y), BINS, (*WIDE, *INTEGERS)),
    Function("scatter_amax", lambda x, i, y: x.scatter_reduce(1, i, y, "amax"), ROW_UPDATES, NUMBERS),
    Function("scatter_mean", lambda x, i, y: x.scatter_reduce(0, i, y, "mean"), BINS, WIDE),
    Function("scatter_value", lambda x, i: x.scatter(1, i, 1), HUGE("m n, below n: m 5"), NUMBERS),
    Function("index_put", lambda x, i, y: x.index_put((i,), y), TABLE("m n, distinct_below m: k, k n"), NUMBERS),
    Function("index_put_accumulate", lambda x, i, y: x.index_put((i,), y, accumulate=True), SEGMENTS, WIDE),
]
SCANS = [
    Function("cumsum_first", lambda x: x.cumsum(0), MODEST, NUMBERS),
    Function("cumsum_last", lambda x: x.cumsum(-1), MATRIX, NUMBERS),
    Function("cumsum_vector", lambda x: x.cumsum(0), VECTOR, (*WIDE, *INTEGERS)),
    Function("cumprod", lambda x: x.cumprod(-1), MATRIX("near_one: m n"), WIDE),
    Function("cummax", lambda x: x.cummax(-1), MODEST, NUMBERS),
    Function("logcumsumexp", lambda x: x.logcumsumexp(-1), SORTABLE),
]
SORTING = [
    Function("sort", lambda x: x.sort(), SORTABLE, NUMBERS, selection_error),
    Function("sort_first", lambda x: x.sort(0).values, SORTABLE, NUMBERS),
    Function("sort_vector", lambda x: x.sort().values, Operands("n", n=(200, 80_000)), NUMBERS),
    Function("argsort", lambda x: x.argsort(descending=True), SORTABLE, NUMBERS, selection_error),
    Function("topk_50", lambda x: x.topk(50), Operands("m n", m=(2, 8), n=(300, 150_000)), NUMBERS, selection_error),
    Function("topk_2", lambda x: x.topk(2), Operands("m 64", m=(12, 8000)), NUMBERS, selection_error),
    Function("median_all", lambda x: x.median(), MODEST, NUMBERS),
    Function("median_last", lambda x: x.median(-1), MODEST, NUMBERS, selection_error),
    Function("kthvalue", lambda x: x.kthvalue(10), MODEST, NUMBERS, selection_error),
    Function("quantile", lambda x: x.quantile(0.9, -1), SORTABLE, WIDE),
    Function("mode", lambda x: x.mode(), SORTABLE, INTEGERS, selection_error),
    Function("searchsorted", lambda s, x: torch.searchsorted(s, x), SORTABLE("sorted: 10*n, m n"), NUMBERS),
    Function("bucketize", lambda x, edges: torch.bucketize(x, edges), MODEST("m n, sorted: 15"), NUMBERS),
]
DISTANCES = [
    Function("cdist", lambda x, y: torch.cdist(x, y), POINTS, WIDE),
    Function("cdist_l1", lambda x, y: torch.cdist(x, y, p=1), POINTS("m 8, n 8"), WIDE),
    Function("squared_distances", lambda x, y: ((x[:, None] - y) ** 2).sum(-1), POINTS("m 3, n 3")),
    Function("cosine_similarity", lambda x, y: F.cosine_similarity(x, y), PAIR),
    Function("pairwise_distance", lambda x, y: F.pairwise_distance(x, y), PAIR),
    Function("cosine_matrix", lambda x, y: F.normalize(x) @ F.normalize(y).T, POINTS, WIDE),
]
SIGNALS = Operands("m 1024", m=(2, 900))
FOURIER = [
    Function("rfft", lambda x: torch.view_as_real(torch.fft.rfft(x)), SIGNALS, WIDE),
    Function("rfft_any_length", lambda x: torch.fft.rfft(x).abs(), SORTABLE, WIDE),
    Function("fft2", lambda x: torch.fft.fft2(x).abs(), Operands("b 32 32", b=(1, 300)), WIDE),
    Function(
        "fft_convolve",
        lambda x, y: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y)),
        SIGNALS("m 1024, 1024"),
        WIDE,
    ),
    Function(
        "stft",
        lambda x, w: torch.stft(x, 400, 160, window=w, return_complex=True).abs(),
        Operands("n, positive: 400", n=(800, 160_000)),
        WIDE,
    ),
]
RANDOM = [
    Function("dropout", lambda x: F.dropout(x, 0.1), MODEST, error=distribution_error),
    Function("add_noise", lambda x: x + torch.randn_like(x), MODEST, error=distribution_error),
    Function("bernoulli", lambda p: torch.bernoulli(p), MODEST("probability: m n"), error=distribution_error),
    Function(
        "multinomial", lambda p: torch.multinomial(p, 1), SORTABLE("probability: 2*m n"), WIDE, distribution_error
    ),
]
FUNCTIONS = [
    *ELEMENTWISE,
    *SPECIAL,
    *ACTIVATIONS,
    *CASTS,
    *COMPARISONS,
    *REDUCTIONS,
    *LAYOUT,
    *INDEXING,
    *SCATTERS,
    *SCANS,
    *SORTING,
    *DISTANCES,
    *FOURIER,
    *RANDOM,
    *LAYERS,
]
