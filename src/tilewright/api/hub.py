"""Hugging Face models by name, with seeded example inputs."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.dtypes import Shape
from tilewright.errors import Error, FileError, OptionError

_TOKENS = 128
_IMAGE_SIZE = 224
_AUDIO_SAMPLES = 16000
_DECODER_TOKENS = 16
_MOST_NAMED = 8
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def example_inputs(model: Any, shape: Shape | None = None) -> dict[str, torch.Tensor]:
    config, name, generator = model.config, model.main_input_name, torch.Generator().manual_seed(0)

    def tokens(*sizes: int) -> torch.Tensor:
        return torch.randint(config.get_text_config().vocab_size, sizes, generator=generator)

    size = getattr(config, "image_size", _IMAGE_SIZE)
    defaults = {
        "input_ids": (1, _TOKENS),
        "pixel_values": (
            1,
            getattr(config, "num_channels", 3),
            *(size if isinstance(size, list | tuple) else [size] * 2),
        ),
        "input_values": (1, _AUDIO_SAMPLES),
        "input_features": (1, getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 1500)),
    }
    if name not in defaults:
        raise OptionError(f"there is no example for the input {name}; give the model as file.py:function")
    if shape and len(shape) != len(defaults[name]):
        raise OptionError(f"--shape is that of {name}, such as {'x'.join(map(str, defaults[name]))}")
    shape = shape or defaults[name]
    inputs = {name: tokens(*shape) if name == "input_ids" else torch.randn(shape, generator=generator)}
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens(shape[0], _DECODER_TOKENS)
    return inputs


class _Notes(logging.Handler):
    """What `transformers` logs while it loads. Some of its errors only point to that."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(_COLOURS.sub("", record.getMessage()))


def _causes(error: BaseException | None) -> Iterator[str]:
    while error is not None:
        yield str(error).strip() or type(error).__name__
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


@contextmanager
def _loading(what: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_warning()
    notes = _Notes()
    try:
        with patch.object(transformers.logging.get_logger(), "handlers", [notes]):
            yield
    except Error:
        raise
    except Exception as error:  # the hub's client raises many kinds
        said = "\n".join(dict.fromkeys([*_causes(error), *notes.texts]))
        if "trust_remote_code" in said:
            said += "\nhint: tilewright never runs a repository's code; load it yourself, and give file.py:function"
        raise FileError(f"cannot load {what}: " + said.replace("\n", "\n  ")) from error
    finally:
        transformers.logging.set_verbosity_error()


def _from_checkpoint(architecture: Any, name: str, **settings: Any) -> tuple[Any, list[str]]:
    """The model, and the weights that the checkpoint lacks. `transformers` fills those with random numbers."""
    model, found = architecture.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **settings
    )
    return model.eval(), sorted(found["missing_keys"])


class _Reads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ids: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        return op(*args, **kwargs or {})


def _read_in_inference(model: Any, inputs: dict[str, torch.Tensor], names: list[str]) -> list[str]:
    """Some checkpoints leave out a weight that only training reads, such as wav2vec 2.0's embedding of a mask."""
    weights = model.state_dict(keep_vars=True)
    with torch.no_grad(), _Reads() as reads:
        model(**inputs)
    return [name for name in names if name not in weights or id(weights[name]) in reads.ids]


def _refuse_missing(name: str, model: Any, missing: list[str]) -> None:
    if missing:
        more = f" and {len(missing) - _MOST_NAMED:,} more" if len(missing) > _MOST_NAMED else ""
        raise FileError(
            f"cannot load hf:{name}: its checkpoint lacks weights that {type(model).__name__} needs: "
            f"{', '.join(missing[:_MOST_NAMED])}{more}"
        )


def _check_generation_config(name: str) -> None:
    """`transformers` takes one that it cannot parse for one that is absent."""
    try:
        transformers.GenerationConfig.from_pretrained(name)
    except OSError as error:
        if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
            raise


def load_causal(name: str) -> Any:
    with _loading(f"hf:{name}"):
        model, missing = _from_checkpoint(transformers.AutoModelForCausalLM, name)
        _check_generation_config(name)
    _refuse_missing(name, model, missing)
    return model


def load_tokenizer(name: str | None) -> Any:
    if not name:
        raise OptionError("the generator's model has no name; give --tokenizer")
    with _loading(f"the tokenizer of {name}"):
        return transformers.AutoTokenizer.from_pretrained(name.removeprefix("hf:"), trust_remote_code=False)


def _on_meta(architecture: Any, config: Any) -> Any:
    with torch.device("meta"):
        if hasattr(architecture, "from_config"):
            return architecture.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
        return architecture._from_config(config, dtype=torch.float32).eval()


def load_pretrained(
    name: str, shape: Shape | None = None, *, weights: bool = True
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The architecture that the model's config names, in f32 and with no cache. Without ``weights`` it is on meta."""
    with _loading(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if weights:
            model, missing = _from_checkpoint(architecture, name, config=config)
        else:
            model, missing = _on_meta(architecture, config), []
        inputs = {name: x.to(model.device) for name, x in example_inputs(model, shape).items()}
        _refuse_missing(name, model, missing and _read_in_inference(model, inputs, missing))
    return model, inputs
