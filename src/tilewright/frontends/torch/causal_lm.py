"""One step of a Hugging Face causal language model, as a function of tensors that export can take."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers import cache_utils

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.torch.ops import generation
from tilewright.runtime.arrays import difference

_TRIED_TOKENS, _TRIED_CAPACITY = 5, 1024
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-3}  # halves get `_LOOSE`
_LOOSE = 0.1
HINT = "\n  hint: tilewright.compile with dynamic_shapes takes the model's forward pass, with no cache"


class _Layer(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    is_sliding = False

    def __init__(self, held: Sequence[torch.Tensor], positions: torch.Tensor, capacity: int) -> None:
        """With nothing ``held``, it starts from zeros."""
        super().__init__()
        self.held, self._positions, self._capacity, self.is_initialized = list(held), positions, capacity, True

    def lazy_initialization(self, *_: Any) -> None:
        """It needs none."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        held = self.held or [x.new_zeros(*x.shape[:2], self._capacity, x.shape[3]) for x in (keys, values)]
        self.held = [generation.write_cache(*pair, self._positions) for pair in zip(held, (keys, values), strict=True)]
        return tuple(self.held)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> int:
        """Each user has a length of its own, which the model gets as ``position_ids``."""
        return 0

    def get_max_length(self) -> int:
        return self._capacity

    get_max_cache_shape = get_max_length


def _from_tables(
    forward: Any, capacity: int, x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kw: Any
) -> Any:
    tables = forward(x, torch.arange(capacity)[None], *args, **kw)
    return tuple(functional.embedding(position_ids, table[0]) for table in tables)


@contextmanager
def _tabulated(model: torch.nn.Module, capacity: int) -> Iterator[None]:
    """Rotary angles are computed for all positions, which const-eval does once, and a step looks its own up."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and "forward" not in vars(module):
                module.forward = partial(_from_tables, module.forward, capacity)
                stack.callback(vars(module).pop, "forward", None)
        yield


def _masks(model: Any, positions: torch.Tensor, position_ids: torch.Tensor, capacity: int, longest: int) -> Any:
    config, full = model.config.get_text_config(), generation.visible(positions, position_ids.shape[1], capacity)
    is_declared = "sliding_window" in inspect.signature(type(config).__init__).parameters  # or the model ignores it
    window, kinds = is_declared and config.sliding_window, set(getattr(config, "layer_types", None) or ())
    if unknown := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"the model has layers of the kind {min(unknown)}, which a generator lacks{HINT}")
    masks = {"full_attention": full, "sliding_attention": full}
    if window and window < longest:
        masks["sliding_attention"] = full & (torch.arange(capacity) > position_ids[:, None, :, None] - window)
    if config._attn_implementation != "sdpa":
        lowest = torch.finfo(model.dtype).min
        masks = {kind: torch.where(mask, 0, lowest).to(model.dtype) for kind, mask in masks.items()}
    return masks if len(kinds) > 1 else masks[min(kinds, default="sliding_attention")]


def step(model: Any, longest: int, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Feeds tokens to the model, and gives the new value of each part of the state. See `generation.state`."""
    tokens, position_ids, positions, _, *caches = state
    capacity, count = caches[0].shape[2] if caches else min(longest, _TRIED_CAPACITY), tokens.shape[1]
    layers = [
        _Layer(caches[2 * number : 2 * number + 2], positions, capacity)
        for number in range(model.config.get_text_config().num_hidden_layers)
    ]
    takes = inspect.signature(model.forward).parameters
    given = {"cache" if "cache" in takes else "past_key_values": cache_utils.Cache(layers=layers), "use_cache": True}
    given |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    mask = _masks(model, positions, position_ids, capacity, longest)
    with _tabulated(model, capacity):
        output = model(input_ids=tokens, position_ids=position_ids, attention_mask=mask, return_dict=True, **given)
    logits = output.logits[:, -1].float()
    moved = (generation.advance(each, count) for each in (position_ids, positions))
    return generation.greedy(logits).expand_as(tokens), *moved, logits, *(x for layer in layers for x in layer.held)


@torch.no_grad()
def tried_state(model: Any, longest: int) -> list[torch.Tensor]:
    """The state after two eager steps. They must agree with the model's own forward pass, which knows no cache."""
    count, vocabulary = min(_TRIED_TOKENS, longest), model.get_input_embeddings().num_embeddings
    tokens, places = (torch.arange(count)[None].int() * 7 + 3) % vocabulary, torch.arange(count)[None].int()
    state: Sequence[torch.Tensor] = [tokens] * 4
    try:
        for part in (slice(0, -1), slice(-1, None)):
            state = step(model, longest, tokens[:, part], places[:, part], places[0, part][:1], *state[3:])
        expected = model(input_ids=tokens.long(), use_cache=False, return_dict=True).logits[:, -1]
    except Error:
        raise
    except Exception as error:  # the model's code
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UnsupportedError(f"{type(model).__name__} cannot use a cache of fixed size ({reason}){HINT}") from error
    if len(state) == 4 or difference([state[3]], [expected]) > _TOLERANCES.get(model.dtype, _LOOSE):
        raise UnsupportedError(
            f"{type(model).__name__} gives other logits from a cache of fixed size: it has state or a notion of "
            f"position of its own{HINT}"
        )
    return list(state)
