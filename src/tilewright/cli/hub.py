"""Hugging Face models by name, with seeded example inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from tilewright.dtypes import Shape
from tilewright.errors import FileError, OptionError

_TOKENS = 128
_IMAGE_SIZE = 224
_AUDIO_SAMPLES = 16000
_DECODER_TOKENS = 16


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


@contextmanager
def _loading(what: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub's client raises many kinds
        raise FileError(f"cannot load {what}: {str(error).partition(chr(10))[0]}") from error


def load_causal(name: str) -> Any:
    with _loading(f"hf:{name}"):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def load_tokenizer(name: str | None) -> Any:
    if not name:
        raise OptionError("the generator's model has no name; give --tokenizer")
    with _loading(f"the tokenizer of {name}"):
        return transformers.AutoTokenizer.from_pretrained(name.removeprefix("hf:"))


def load_pretrained(
    name: str, shape: Shape | None = None, *, weights: bool = True
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The architecture that the model's config names, in f32 and with no cache. Without ``weights`` it is on meta."""
    with _loading(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name)
        config.use_cache = False
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if weights:
            model = architecture.from_pretrained(name, config=config, dtype=torch.float32).eval()
        else:
            with torch.device("meta"):
                build = getattr(architecture, "from_config", None) or architecture._from_config
                model = build(config, dtype=torch.float32).eval()
    return model, {name: x.to(model.device) for name, x in example_inputs(model, shape).items()}
