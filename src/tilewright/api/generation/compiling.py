"""From a Hugging Face model to a `Generator`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import transformers
from torch.export import Dim

from tilewright.api.assembly import source_of
from tilewright.api.generation.generator import CompiledModel, Generator
from tilewright.api.generation.steps import LEAST_CAPACITY, SIZES, in_place, state_names, whole_tiles
from tilewright.api.traces import Traces
from tilewright.errors import ExportError, OptionError, UnsupportedError
from tilewright.frontends.torch.causal_lm import step as causal_lm
from tilewright.frontends.torch.causal_lm.trial import HINT, try_model
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.examples import describe
from tilewright.frontends.torch.python.copies import Copies
from tilewright.frontends.torch.python.guards import Guards
from tilewright.frontends.torch.trace import Traced, trace
from tilewright.options import Options
from tilewright.targets.generation import CACHES, LOGITS, Lengths

_LONGEST = 1 << 20  # for a model that names no context
_MOST_TRACES = 4


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def require_causal(model: Any) -> None:
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        hint = "load it with transformers.AutoModelForCausalLM"
        raise UnsupportedError(f"{type(model).__name__} is not a causal language model\n  hint: {hint}")


def _longest(model: Any, max_length: int | None) -> int:
    context: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _LONGEST
    if max_length is None:
        return context
    if isinstance(max_length, bool) or not isinstance(max_length, int) or not 2 <= max_length <= context:
        raise OptionError(f"max_length must be from 2 to the model's context of {context:,}, not {max_length!r}")
    return max_length


def _twin(model: Any) -> Any:
    """One to run eagerly. It shares only the parameters and the configs."""
    twin = Copies()(model).eval()
    for module in twin.modules():
        for table in module._buffers, vars(module):
            table.update({name: x.clone() for name, x in table.items() if isinstance(x, torch.Tensor)})
    return twin


def _require_stateless(model: Any, traced: Traced) -> None:
    if traced.signature.writes or traced.signature.stores:
        raise UnsupportedError(f"{type(model).__name__} keeps state of its own, which a generator would not{HINT}")


def _require_harmless_hooks(model: Any) -> None:
    """The trial runs them for real, and the twin shares whatever they write."""

    def forward(tokens: torch.Tensor) -> Any:
        with _evaluating(model):
            return model(tokens, use_cache=False).logits

    tables = [torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks]
    tables += [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    hooks = (hook for table in tables for hook in table.values())
    if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
        with suppress(ExportError):  # a step may export where the plain forward pass does not
            example = describe({"tokens": torch.zeros(1, 2, dtype=torch.int64)}, 1, None)
            _require_stateless(model, trace(forward, example, owner=model))


def _trace_step(step: Callable[..., Any], example: dict[str, torch.Tensor], model: Any, longest: int) -> Traced:
    """Some models export only for a cache within their context, and others only for one with room beyond the prompt."""
    most, caches = max(whole_tiles(longest), 2 * LEAST_CAPACITY), len(example) - CACHES
    for most_capacity in most, None:
        bounds = zip(SIZES, (1, 1, LEAST_CAPACITY), (None, most, most_capacity), strict=True)
        batch, tokens, capacity = (Dim(name, min=low, max=high) for name, low, high in bounds)
        dims = [{0: batch, 1: tokens}] * 2 + [{0: batch}] * 2 + [{0: batch, 2: capacity}] * caches
        try:
            return trace(step, describe(example, 0, dims), owner=model)
        except ExportError as error:
            cause = error
    reason = f"{type(model).__name__} does not export as one step for any length of prompt and cache"
    raise ExportError(f"{reason}{HINT}") from cause


def _compile(
    model: Any, max_length: int | None, options: Options, traces: Traces[CompiledModel]
) -> tuple[Guards, CompiledModel]:
    longest = _longest(model, max_length)
    _require_harmless_hooks(model)
    trial = try_model(_twin(model), longest)
    layout, tried = trial.layout, [*[torch.zeros(0, dtype=torch.int32)] * LOGITS, trial.logits, *trial.caches]
    if max_length is not None and layout.longest < max_length:
        raise OptionError(f"max_length must be at most {layout.longest:,}, past which the model's cache drops keys")
    shapes = [(2, 3), (2, 3), (2,), (2, tried[LOGITS].shape[1])]
    shapes += [(2, x.shape[1], LEAST_CAPACITY, x.shape[3]) for x in tried[CACHES:]]
    example = {name: x.new_empty(shape) for name, x, shape in zip(state_names(len(tried)), tried, shapes, strict=True)}

    def step(**given: torch.Tensor) -> Any:
        with _evaluating(model):  # the trace gives this function a copy of the model
            return causal_lm.step(model, layout, *given.values())

    traced = _trace_step(step, example, model, longest)
    _require_stateless(model, traced)
    imported = in_place(traces.frozen(convert(traced)))
    lengths = Lengths(layout.longest, layout.tables.switches, trial.restarts, trial.window, trial.ignores_padding)
    source = source_of(imported)._replace(generator=asdict(lengths) | {"name": model.name_or_path})
    assert traced.guards is not None
    return traced.guards, CompiledModel(source, options, imported.module, imported.again)


def make_generator(model: Any, max_length: int | None, options: Options) -> Generator:
    require_causal(model)
    options.check_traced()
    options.check_generator()
    traces = Traces[CompiledModel](_MOST_TRACES, freeze=options.freeze)
    make = partial(_compile, model, max_length, options, traces)
    return Generator(partial(traces.current, make), partial(traces.refresh, make), model)
