"""Cases of attention in each of its forms. Where users differ in length, torch attends for one at a time."""

from functools import partial

import torch
import torch.nn.functional as F
from frontends.ttir.programs import Raw, case, ints, randn

attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
Q, K, V, MASK, SINK = randn(2, 4, 9, 8), randn(2, 2, 9, 8), randn(2, 2, 9, 8), randn(1, 1, 9, 9), randn(1, 4, 1, 1)
ALL = torch.ones(9, 9, dtype=torch.bool)


def _with_sink(q, k, v, mask, sink):
    """A sink is a key and a value of zeros, whose score comes from the mask."""
    scores = (*q.shape[:3], -1)
    mask = torch.cat([mask.expand(scores), sink.expand(scores)], -1)
    return attend(q, F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1)), mask)


_SDPA = partial(case, "scaled_dot_product_attention")
PREFILL = [
    _SDPA(partial(attend, is_causal=True), Q, K, V),
    _SDPA(partial(attend, scale=0.5), Q[:, :, :3], K, V, is_causal=False, scale=0.5),
    _SDPA(attend, Q, K, V, MASK, is_causal=False),
    _SDPA(attend, Q, K, V, (MASK > 0) | ALL.tril().triu(), is_causal=False),
    _SDPA(_with_sink, Q, K, V, MASK, SINK, is_causal=False),
    _SDPA(lambda q, k, v, _, sink: _with_sink(q, k, v, ALL.tril().log(), sink), Q, K, V, None, SINK),
    _SDPA(lambda *qkv: attend(*qkv, ALL.tril().triu(-2)), Q, K, V, sliding_window_size=3),
    _SDPA(lambda q, k, v, mask: attend(q, k, v, mask + ALL.tril(2).triu(-2).log()), Q, K, V, MASK, is_causal=False,
          sliding_window_size=4),
]  # fmt: skip

TOKENS, AT, DECODE_MASK, DECODE_SINK = randn(1, 2, 4, 8), ints([2, 8]), randn(2, 1, 4, 9), randn(4, 32)
BLOCKS, VALUES, PAGES, PAGED_AT = randn(5, 2, 32, 8), randn(5, 2, 32, 8), ints([[3, 1], [4, -1]]), ints([40, 6])


def _decode(q, k, v, at, window=1000, attend=attend):
    seen = [slice(max(end + 1 - window, 0), end + 1) for end in at.tolist()]
    users = [attend(q[:, n, :, None], k[n][None, :, part], v[n][None, :, part]) for n, part in enumerate(seen)]
    return torch.cat(users).squeeze(2)[None]


def _scaled_last(q, k, v, mask=0, sink=None, scale=8**-0.5):
    """As tt-metal's decode kernel goes: it adds the mask, appends the sink, and scales inside the exponential."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT + mask
    scores = scores if sink is None else torch.cat([scores, sink[:, :1, None].expand(*q.shape[:3], 1)], -1)
    return (scores * scale).softmax(-1)[..., : k.shape[2]] @ v


def _masked(q, k, v, mask, **others):
    return _scaled_last(q.permute(1, 2, 0, 3), k, v, mask.transpose(1, 2), **others).permute(2, 0, 1, 3)


_sunk = partial(_scaled_last, sink=DECODE_SINK)


def _unpaged(blocks):
    return torch.stack([torch.cat([blocks[page] for page in row], 1) for row in PAGES.tolist()])


def _chunk(q, k, v, pages, start, _):
    return attend(F.pad(q, (0, 0, 20, 0)), _unpaged(k)[:, :, :29], _unpaged(v)[:, :, :29], is_causal=True)[:, :, 20:]


_DECODE = partial(case, "scaled_dot_product_attention_decode")
_PAGED = partial(case, "paged_scaled_dot_product_attention_decode")
_LATENT = partial(case, "paged_flash_multi_latent_attention_decode")
_PAGED_OPERANDS, _WHOLE = (TOKENS, BLOCKS, VALUES, PAGES, TOKENS), (TOKENS, _unpaged(BLOCKS), _unpaged(VALUES))
DECODE = [
    _DECODE(lambda *_: _decode(TOKENS, K, V, AT), TOKENS, K, V, None, AT, None),
    _DECODE(lambda *_: _masked(TOKENS, K, V, DECODE_MASK), TOKENS, K, V, DECODE_MASK, AT, None, is_causal=False),
    _DECODE(lambda *_: _decode(TOKENS, K, V, AT, attend=_sunk), TOKENS, K, V, None, AT, DECODE_SINK),
    _DECODE(lambda *_: _masked(TOKENS, K, V, DECODE_MASK, sink=DECODE_SINK, scale=2.0), TOKENS, K, V, DECODE_MASK, AT,
            DECODE_SINK, is_causal=False, scale=2.0),
    _PAGED(lambda *_: _decode(*_WHOLE, PAGED_AT, attend=_sunk), *_PAGED_OPERANDS, None, PAGED_AT, DECODE_SINK),
    _PAGED(lambda *x: _masked(TOKENS, *(each[:, :, -12:] for each in _WHOLE[1:]), x[5][..., -12:]), TOKENS, BLOCKS,
           VALUES, PAGES % 5, TOKENS, randn(2, 1, 4, 64), PAGED_AT, None, is_causal=False, sliding_window_size=12),
    _PAGED(lambda *_: _decode(*_WHOLE, PAGED_AT), *_PAGED_OPERANDS, None, PAGED_AT, None),
    _PAGED(lambda *_: _decode(*_WHOLE, PAGED_AT, 12), *_PAGED_OPERANDS, None, PAGED_AT, None, sliding_window_size=12),
    _PAGED(lambda *x: _masked(TOKENS, *(_unpaged(each)[:1].expand(2, -1, -1, -1) for each in x[1:3]), x[5]), TOKENS,
           BLOCKS, VALUES, PAGES[[0, 0]], TOKENS, randn(2, 1, 1, 64), None, None, is_causal=False),
    _LATENT(lambda q, k, *_: _decode(q, _unpaged(k), _unpaged(k)[..., :5], PAGED_AT), TOKENS, BLOCKS[:, :1], None,
            PAGES, None, PAGED_AT, None, head_dim_v=5),
    _LATENT(lambda q, k, v, *_: _decode(q, _unpaged(k), _unpaged(v), PAGED_AT), TOKENS, BLOCKS[:, :1],
            VALUES[:, :1, :, :6], PAGES, None, PAGED_AT, None, head_dim_v=6),
    case("chunked_scaled_dot_product_attention", _chunk, Q, BLOCKS, VALUES, PAGES, ints([20]), Q),
]  # fmt: skip

NARROW, GRAD = randn(2, 2, 9, 6), randn(2, 4, 9, 6)


def _forward(q, k, v, mask):
    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5 + mask
    return attend(q, k, v, mask), scores.logsumexp(-1, True).expand(-1, -1, -1, 32)


def _training(kind, mask, *given):
    written, (result, totals) = Raw(f"#ttcore.attention_mask_type<{kind}>"), _forward(Q, K, NARROW, mask)
    gradients = torch.autograd.functional.vjp(lambda *qkv: attend(*qkv, mask), (Q, K, NARROW), GRAD)[1]
    yield case(
        "sdpa_fw", lambda *_: (result, totals), Q, K, NARROW, *given, mask_type=written, return_intermediates=True
    )
    yield case("sdpa_bw", lambda *_: gradients, GRAD, result, Q, K, NARROW, totals, *given, mask_type=written)


TRAINING = [
    *_training("causal", ALL.tril().log()),
    *_training("none", ALL.log()),
    *_training("arbitrary", MASK, MASK),
    case("sdpa_fw", partial(F.scaled_dot_product_attention, is_causal=True), Q[0, 0], K[0, 0], V[0, 0]),
]


def _heads(*parts):
    return [part.unflatten(2, (-1, 3)).transpose(1, 2) for part in parts]


def _transposed_key(x, kv):
    query, key, value = _heads(x, *kv.chunk(2, 2))
    return query, key.mT, value


_SPLIT = partial(case, "split_query_key_value_and_split_heads")
HEADS = [
    case("concatenate_heads", lambda x: torch.cat(x.unbind(1), -1), Q),
    _SPLIT(lambda x: _heads(*x.chunk(3, 2)), randn(2, 5, 18), num_heads=2, transpose_key=False),
    _SPLIT(lambda x: _heads(*x.split([12, 6, 6], 2)), randn(2, 5, 24), num_heads=4, num_kv_heads=2,
           transpose_key=False),
    _SPLIT(_transposed_key, randn(2, 5, 12), randn(2, 5, 12), num_heads=4, num_kv_heads=2, transpose_key=True),
]  # fmt: skip

ANGLES = randn(1, 1, 12, 4)


def _rotated(x, *_):
    turned = torch.complex(*x.chunk(2, -1)) * (1j * ANGLES[:, :, :9]).exp()
    return torch.cat([turned.real, turned.imag], -1)


OLDER_ATTENTION = [case("rotary_embedding", _rotated, Q, ANGLES.cos().tile(2), ANGLES.sin().tile(2))]
