"""``tilewright generate``."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.api.sources import open_generator
from tilewright.cli import flags
from tilewright.cli.terminal import show_json, step
from tilewright.errors import OptionError

_NEW_TOKENS = 256
_INTERRUPTED = 130


def _streamer(tokenizer: Any, *, quiet: bool) -> Any:
    import transformers

    class Timed(transformers.TextStreamer):  # type: ignore[misc]
        """Notes when each token comes. The first that it is given is the prompt."""

        def __init__(self) -> None:
            super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.times: list[float] = []

        def put(self, value: Any) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            if not quiet and self.times:
                print(text, flush=True, end="\n" * stream_end)

    return Timed()


def _tokens(tokenizer: Any, prompt: str, system: str | None, chat: bool) -> Any:
    if chat and tokenizer.chat_template:
        turns = [
            {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
        ]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    if system is not None:
        raise OptionError("--system needs a chat template")
    return tokenizer(prompt or tokenizer.bos_token or "", return_tensors="pt")


def _most_new(config: Any, length: int, context: int) -> int:
    """As many as the model's generation config allows, if it says, and as fit after a prompt of ``length``."""
    wanted: int = config.max_new_tokens or (config.max_length - length if config.max_length else _NEW_TOKENS)
    if wanted < 1:
        raise OptionError(
            f"the prompt has {length:,} tokens, and the model's generation config has a max_length of "
            f"{config.max_length:,}\n  hint: give --max-new-tokens"
        )
    return max(min(wanted, context - length), 1)


@flags.with_keywords
def generate(
    name: Annotated[str, typer.Argument(metavar="SOURCE", help="hf:NAME, or a .tw file of a generator.")],
    prompt: Annotated[str | None, typer.Argument(help="The text to go on from; - reads standard input.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"By default the model's own, or {_NEW_TOKENS}.")
    ] = None,
    max_length: Annotated[int | None, typer.Option(min=2, help="By default, the model's context.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Sample; 0 decodes greedily.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from so many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from so much probability.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop once this has been written.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    system: Annotated[str | None, typer.Option(help="The chat's system message.")] = None,
    tokenizer_name: Annotated[str | None, typer.Option("--tokenizer", help="By default, the model's own.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save a .tw file, or emit to a folder.")] = None,
    as_json: flags.Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Generate text with a causal language model."""
    if prompt is None and output is None:
        raise typer.BadParameter("give a prompt, or --output", param_hint="PROMPT")
    with step(f"loading and compiling {name}"):
        generator = open_generator(name, max_length, keywords)
    if output is not None:
        with step(f"writing {output}"):
            generator.save(output) if output.suffix.lower() == ".tw" else generator.emit(output)
    if prompt is None:
        return
    import torch

    from tilewright.api.hub import load_tokenizer

    tokenizer = load_tokenizer(tokenizer_name or generator._latest.settings.get("name"))
    encoded = _tokens(tokenizer, sys.stdin.read() if prompt == "-" else prompt, system, chat)
    length, streamer = encoded["input_ids"].shape[1], _streamer(tokenizer, quiet=as_json)
    chosen: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    chosen = {key: value for key, value in chosen.items() if value is not None}
    chosen = {"do_sample": False} if temperature == 0 else chosen | {"do_sample": True} if chosen else {}
    chosen |= {"stop_strings": stop} if stop else {}
    chosen |= {"tokenizer": tokenizer, "return_dict_in_generate": False, "num_return_sequences": 1}
    most = max_new_tokens or _most_new(generator._config, length, generator.max_length)
    torch.seed() if seed is None else torch.manual_seed(seed)
    try:
        given = {"attention_mask": encoded["attention_mask"], "max_new_tokens": most, "streamer": streamer}
        tokens = generator(encoded["input_ids"], **given, **chosen)[0, length:].tolist()
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    start, first, *rest = streamer.times
    rate = len(rest) / (rest[-1] - first) if rest else None
    if as_json:
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        facts = {"text": text, "tokens": tokens, "prompt_tokens": length}
        show_json(facts | {"first_token_seconds": first - start, "tokens_per_second": rate})
    else:
        speed = f", then {rate:,.1f} tokens a second" if rate else ""
        print(f"{len(tokens):,} tokens after {length:,}: the first in {first - start:.2f} s{speed}", file=sys.stderr)
