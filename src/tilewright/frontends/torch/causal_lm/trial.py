"""Runs a few tokens through a model, to find how to step it, and to refuse one that a step would get wrong."""

import copy
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import cache_utils

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.torch.causal_lm import rotary
from tilewright.frontends.torch.causal_lm.step import Caches, Feed, StepLayout, cache_keyword, forward
from tilewright.runtime.arrays import difference

HINT = "\n  hint: tilewright.compile with dynamic_shapes takes the model's forward pass, with no cache"
_PROMPT, _NEW_TOKENS, _CAPACITY = 28, 2, 32
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-3}  # halves get `_LOOSE`
_LOOSE = 0.1
_KEYS_AND_VALUES = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


@dataclass(frozen=True)
class Trial:
    layout: StepLayout
    #: Examples of those parts of the state.
    logits: torch.Tensor
    caches: list[torch.Tensor]
    #: The lengths at which the model's ``generate`` drops its cache, and feeds the whole text again.
    restarts: tuple[int, ...]
    #: The length up to which all masks are only causal; None if they always are.
    window: int | None
    #: Whether a prompt gives the same logits with padding as without.
    ignores_padding: bool


class _StableTopK(TorchFunctionMode):
    """Of equal values, compiled code takes the first, and torch any. A router of zeros gives nothing but ties."""

    def __init__(self) -> None:
        super().__init__()
        self.chose_others = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return found
        given = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | (kwargs or {})
        dim = given.get("dim", -1)
        ordered = given["input"].sort(dim=dim, descending=given.get("largest", True), stable=True)
        values, indices = (x.narrow(dim, 0, given["k"]) for x in ordered)
        self.chose_others |= not torch.equal(indices.sort(dim).values, found.indices.sort(dim).values)
        return type(found)((values.contiguous(), indices.contiguous()))


def _refusal(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{type(model).__name__} cannot use a cache of fixed size: {reason}{HINT}")


def _own_cache(model: Any) -> Any:
    cache = cache_utils.DynamicCache(config=model.config)
    if others := {type(layer).__name__ for layer in cache.layers} - set(_KEYS_AND_VALUES):
        raise _refusal(model, f"its {min(others)} holds more than keys and values")
    return cache


def _prompts(model: Any, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two prompts and their mask. The second is padded, if there is room. Tokens repeat, so that ties show."""
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = (torch.arange(2 * length).view(2, length) ** 2 % 13 * 7 + 3) % vocabulary
    return tokens, (torch.arange(length) >= torch.tensor([[0], [length // 2]])).long()


def _generate(model: Any, tables: rotary.Tables, tokens: torch.Tensor, mask: torch.Tensor, count: int) -> Any:
    """What the model's own ``generate`` gives, without the settings that its checkpoint came with."""
    plain = copy.copy(model)
    plain.generation_config = transformers.GenerationConfig(
        max_new_tokens=count, pad_token_id=0, return_dict_in_generate=True, output_logits=True
    )
    with tables.left_unchanged(model):
        return plain.generate(tokens, plain.generation_config, attention_mask=mask)


def _feed(layout: StepLayout, tokens: torch.Tensor, start: int) -> Feed:
    users, count = tokens.shape
    places = (torch.arange(count) + start).int().expand(users, count)
    return Feed(tokens.int(), places, places, places[:, 0], torch.tensor(start) if layout.reads_length else 0)


def _run_steps(model: Any, layout: StepLayout, text: torch.Tensor, count: int) -> tuple[torch.Tensor, Caches, set[int]]:
    """The logits that choose the last ``count`` tokens of one user's text, the caches, and the masks' windows."""
    found, prompt = [], len(text) - count
    caches: Caches = {}
    for start, end in zip([0, *range(prompt, len(text))], range(prompt, len(text)), strict=False):
        logits, caches, masks = forward(model, layout, _feed(layout, text[None, start:end], start), caches, _CAPACITY)
        if any((own & ~causal).any() for own, causal in masks.evaluated):
            raise _refusal(model, "its mask lets a token see those after it")
        found.append(logits[0])
    return torch.stack(found), caches, masks.windows


def _last_logits(model: Any, layout: StepLayout, feed: Feed) -> torch.Tensor | None:
    """The first user's; None if the model cannot take such a feed."""
    with suppress(Exception):  # the model's code
        return forward(model, layout, feed, {}, _CAPACITY)[0][0]
    return None


def _reads_length(model: Any, layout: StepLayout, tokens: torch.Tensor) -> bool:
    feed, far = _feed(layout, tokens[:1], 0), torch.tensor(max(layout.longest - tokens.shape[1], 1))
    first, last = (_last_logits(model, layout, feed._replace(length=each)) for each in (0, far))
    return first is None or last is None or not torch.equal(first, last)


def _couples_users(model: Any, layout: StepLayout, tokens: torch.Tensor) -> bool:
    """Whether something other than a rotary table changes with the longest position in a batch."""
    feed = _feed(layout, tokens, 0)
    far = feed.position_ids + torch.tensor([[0], [layout.longest - 1 - tokens.shape[1]]]).int()
    alone, beside = (_last_logits(model, layout, each) for each in (feed, feed._replace(position_ids=far)))
    return alone is not None and beside is not None and not _agree(model, beside, alone)


def _sees_dropped_keys(model: Any, layout: StepLayout, caches: Caches, window: int, layers: list[int]) -> bool:
    """Whether the masks of these layers show position 0 to the first token for which the model's own cache drops it."""
    feed, found = _feed(layout, torch.zeros(1, 1), window), []
    for value in (0, 100):
        marked = {n: [x.new_zeros(1, x.shape[1], window + 1, x.shape[3]) for x in pair] for n, pair in caches.items()}
        for number in marked.keys() & layers:
            marked[number][1][:, :, 0] = value
        found.append(forward(model, layout, feed, marked, window + 1)[0])
    return not torch.equal(*found)


def _longest_alike(model: Any, layout: StepLayout, caches: Caches, own: Any) -> int:
    """Past a window that only the cache has, ``generate`` gives neither the forward pass's logits nor a step's."""
    windows: dict[int, list[int]] = {}
    for number, layer in enumerate(own.layers):
        if getattr(layer, "is_sliding", False) and layer.sliding_window < layout.longest - 1:
            windows.setdefault(layer.sliding_window, []).append(number)
    unmasked = [each for each, layers in windows.items() if _sees_dropped_keys(model, layout, caches, each, layers)]
    return min(unmasked) + 1 if unmasked else layout.longest


def _restarts(model: Any, longest: int) -> tuple[int, ...]:
    def drops_cache(held: int, length: int) -> bool:
        cache, keys = cache_utils.DynamicCache(), torch.zeros(1, 1, held, 1)
        cache.update(keys, keys, 0)
        given = model.prepare_inputs_for_generation(torch.zeros(1, length).long(), **{cache_keyword(model): cache})
        return not any(each is cache for each in given.values())

    lengths = range(2, longest)
    first = lengths[bisect_left(lengths, True, key=lambda length: drops_cache(1, length)) :][:1]
    return tuple(length for length in first if drops_cache(length - 1, length))


def _agree(model: Any, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return difference([ours], [theirs]) <= _TOLERANCES.get(model.dtype, _LOOSE)


def _find_layout(model: Any, longest: int) -> StepLayout:
    own, (tokens, _) = _own_cache(model), _prompts(model, 3)
    tables = rotary.find_tables(model, longest, lambda ids: model(tokens[:1], position_ids=ids, use_cache=False))
    layout, tokens = StepLayout(longest, len(own.layers), tables), tokens[:, :2]
    _, caches, _ = forward(model, layout, _feed(layout, tokens[:1], 0), {}, _CAPACITY)
    if not caches:
        raise _refusal(model, "it keeps no keys and values")
    layout = replace(layout, cached=tuple(caches), reads_length=_reads_length(model, layout, tokens))
    if _couples_users(model, layout, tokens):
        raise _refusal(model, "its logits change with the length of the longest sequence")
    return replace(layout, longest=_longest_alike(model, layout, caches, own))


def _try(model: Any, longest: int) -> Trial:
    layout = _find_layout(model, longest)
    room = min([layout.longest, *layout.tables.switches])
    tokens, mask = _prompts(model, max(min(_PROMPT, room - _NEW_TOKENS), 1))
    count = min(_NEW_TOKENS, room - tokens.shape[1])
    expected = _generate(model, layout.tables, tokens, mask, count)
    texts = [text[int((seen == 0).sum()) :] for text, seen in zip(expected.sequences, mask, strict=True)]
    with _StableTopK() as top_k:
        (logits, caches, windows), (padded, _, _) = (_run_steps(model, layout, text, count) for text in texts)
    wanted = torch.stack(expected.logits, 1)
    agrees, agrees_padded = _agree(model, logits, wanted[0]), _agree(model, padded, wanted[1])
    if top_k.chose_others and not (agrees and agrees_padded):
        raise UnsupportedError(
            f"the logits of {type(model).__name__} depend on which of several equal values topk takes, which torch "
            "does not define\n  hint: if that is an untrained router of zeros, give it other weights"
        )
    if not agrees:
        raise _refusal(model, "it gives other logits, so it has state or a notion of position of its own")
    held = [x for pair in caches.values() for x in pair]
    restarts = _restarts(model, longest) if layout.tables.switches else ()
    return Trial(layout, logits, held, restarts, min(windows, default=None), agrees_padded and not layout.reads_length)


@torch.no_grad()
def try_model(model: Any, longest: int) -> Trial:
    """Eager steps must agree with the model's own ``generate``. The layout's ``longest`` may come out smaller."""
    try:
        return _try(model, longest)
    except Error:
        raise
    except Exception as error:  # the model's code
        raise _refusal(model, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}") from error
