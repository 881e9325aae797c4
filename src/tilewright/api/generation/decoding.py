"""The loop that chooses tokens. `transformers` reads the keywords, and makes the processors and stopping criteria."""

from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput

from tilewright.errors import CallError, Error, OptionError, UnsupportedError
from tilewright.targets.generation import GenerationLoop, Session

_LACKING: tuple[str, ...] = ("inputs_embeds", "past_key_values", "cache", "position_ids", "token_type_ids")
_LACKING += ("custom_generate", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_OTHER_CACHES = ("quantized", "paged")  # the rest differ only in where and when they allocate
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_NOT_KEPT = ("output_attentions", "output_hidden_states")


class Decoder(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    """Stands in for the model during one call of ``generate``."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, loop: GenerationLoop, generation_config: Any, vocabulary: int) -> None:
        lengths = loop.steps.lengths
        config = transformers.PreTrainedConfig(vocab_size=vocabulary, max_position_embeddings=lengths.max_length)
        super().__init__(config)
        self._lengths, self._is_length_asked = lengths, True
        self.generation_config, self._start, self._is_looping = generation_config, loop.session, False

    def forward(self, input_ids: Any = None, attention_mask: Any = None, logits_to_keep: int = 1, **_: Any) -> NoReturn:
        raise UnsupportedError(
            "a generator decodes greedily or by sampling; it has no beam search, assistant or guidance"
        )

    def _prepare_cache_for_generation(self, *_: Any, **__: Any) -> None:
        """A session has its own."""

    def _check_settings(self, config: Any, keywords: dict[str, Any]) -> None:
        if config is not None and not isinstance(config, transformers.GenerationConfig):
            raise OptionError(f"generation_config must be a GenerationConfig, not a {type(config).__name__}")
        asked = {name: each for name, each in (vars(config) if config else {}).items() if each is not None} | keywords
        settings = vars(self.generation_config) | asked
        if given := [name for name in _LACKING if settings.get(name) is not None]:
            raise UnsupportedError(f"a generator does not take {given[0]}")
        if (cache := settings.get("cache_implementation")) in _OTHER_CACHES:
            raise UnsupportedError(f"a generator has no {cache} cache")
        if self._lengths.switches and settings.get("prefill_chunk_size"):
            raise UnsupportedError("a generator does not take prefill_chunk_size for rotary angles that switch")
        self._is_length_asked = any(asked.get(name) is not None for name in ("max_length", "max_new_tokens"))

    def run(self, input_ids: Any, config: Any, keywords: dict[str, Any]) -> Any:
        streamer = keywords.get("streamer")
        try:
            self._check_settings(config, keywords)
            input_ids = keywords.pop("inputs", None) if input_ids is None else input_ids
            if input_ids is not None:
                input_ids = self._checked(input_ids)
                self.device = input_ids.device  # tokens are chosen there
            if (mask := keywords.get("attention_mask")) is not None:
                keywords["attention_mask"] = mask = torch.as_tensor(mask, device=self.device)
            if input_ids is not None:  # before `generate` words the refusal in terms of its own default length
                self._prompts(input_ids, mask, 0)
            return self.generate(input_ids, config, **keywords)
        except (ValueError, TypeError) as error:
            if isinstance(error, Error) or self._is_looping:  # the user's own processors raise what they like
                raise
            raise OptionError(str(error)) from error
        finally:
            if streamer is not None and hasattr(streamer, "end"):  # or whoever reads it would wait for ever
                streamer.end()

    def _checked(self, given: Any) -> torch.Tensor:
        tokens = torch.as_tensor(given) if isinstance(given, torch.Tensor | np.ndarray | list) else None
        if (
            tokens is None
            or tokens.ndim != 2
            or not tokens.numel()
            or tokens.dtype not in _INTEGERS
            or not (tokens.is_cpu or tokens.is_cuda)
        ):
            found = (
                type(given).__name__ if tokens is None else f"{tokens.dtype} {list(tokens.shape)} on {tokens.device}"
            )
            raise CallError(
                f"input_ids must be integers on the CPU or a GPU, [batch, length] and not empty; it is {found}"
            )
        return tokens

    def _prompts(self, tokens: torch.Tensor, mask: torch.Tensor | None, most_new: int) -> list[list[int]]:
        """Without their padding."""
        mask = torch.ones_like(tokens) if mask is None else mask
        if mask.shape != tokens.shape:
            raise CallError(f"attention_mask has the shape {list(mask.shape)}, and input_ids {list(tokens.shape)}")
        if not mask[:, -1].all():
            raise CallError('a prompt ends in padding\n  hint: give the tokenizer padding_side="left"')
        prompts = [row[seen != 0].tolist() for row, seen in zip(tokens, mask, strict=True)]
        if strange := [each for row in prompts for each in row if not 0 <= each < self.config.vocab_size]:
            raise CallError(f"input_ids has the token {strange[0]}, and the vocabulary is {self.config.vocab_size:,}")
        if (longest := max(map(len, prompts))) >= (most := self.config.max_position_embeddings):
            raise CallError(f"the prompt has {longest:,} tokens, and the context is {most:,}, new tokens included")
        if longest + most_new > most:
            raise CallError(
                f"the prompt has {longest:,} tokens, so {most_new:,} more make {longest + most_new:,}, and the context "
                f"is {most:,}\n  hint: ask for at most {most - longest:,} new tokens"
            )
        self._check_padding(mask != 0, most_new)
        return prompts

    def _check_padding(self, seen: torch.Tensor, most_new: int) -> None:
        """Padding never enters our cache, so the model must not be one that would count it."""
        if not self._lengths.ignores_padding and not seen.all():
            raise CallError(
                "this model counts padding as positions, which a generator cannot\n"
                "  hint: batch prompts of one length, with an attention_mask of ones"
            )
        has_gaps, window = (seen[:, :-1] & ~seen[:, 1:]).any(), self._lengths.window
        if has_gaps and window is not None and seen.shape[1] + most_new - 1 > window:
            raise CallError(
                "a prompt has padding between its tokens, which this model's attention window would count\n"
                "  hint: pad only on the left, and give attention_mask if a prompt holds the pad token"
            )

    def _restarts(self, config: Any, padding: int) -> list[int]:
        """The widths of a batch at which the model computes all keys again. All its rows have so much ``padding``."""
        if config.use_cache is False:  # it then does so at each step, which matters only at a switch
            return [length + padding for length in self._lengths.switches]
        return list(self._lengths.restarts)

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **given: Any,
    ) -> Any:
        """What ``generate`` calls for greedy decoding too."""
        config, streamer = generation_config, given.get("streamer")
        if config.return_dict_in_generate and (wanted := [name for name in _NOT_KEPT if getattr(config, name)]):
            raise UnsupportedError(f"a generator does not take {wanted[0]}")
        width, mask = input_ids.shape[1], given.get("attention_mask")
        longest, wanted_new = max(map(len, self._prompts(input_ids, mask, 0))), config.max_length - width
        # A checkpoint's own limit is often far beyond where the model stops, so it need not fit.
        most_new = wanted_new if self._is_length_asked else min(wanted_new, self._lengths.max_length - longest)
        prompts, restarts = self._prompts(input_ids, mask, most_new), self._restarts(config, width - longest)
        kept = {
            name: () if config.return_dict_in_generate and getattr(config, f"output_{name}") else None
            for name in ("scores", "logits")
        }
        is_plain = not (config.do_sample or logits_processor or any(each is not None for each in kept.values()))
        pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
        going, chosen, self._is_looping = torch.ones(len(prompts), dtype=torch.bool, device=self.device), None, True
        with ExitStack() as stack:
            for done in range(most_new):
                if not done or width + done in restarts:
                    stack.close()
                    new = input_ids[:, width:].clamp(0, self.config.vocab_size - 1).tolist()
                    texts = [prompt + more for prompt, more in zip(prompts, new, strict=True)]
                    session = stack.enter_context(self._start(texts, most_new - done))
                session.step(chosen)
                if is_plain:
                    tokens = torch.as_tensor(session.tokens(), device=self.device)
                else:
                    tokens = self._chosen(session, input_ids, logits_processor, config, kept)
                tokens = torch.where(going, tokens, config._pad_token_tensor) if pads else tokens
                chosen = None if is_plain else tokens.clamp(0, self.config.vocab_size - 1).cpu().numpy()
                input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
                if streamer is not None:
                    streamer.put(tokens.cpu())
                going &= ~stopping_criteria(input_ids, kept["scores"])
                if not going.any():
                    break
        if going.any() and most_new < wanted_new:
            raise CallError(
                f"the context of {self._lengths.max_length:,} tokens is full, and the model's generation config asks "
                f"for {wanted_new - most_new:,} more\n  hint: give max_new_tokens, of at most {most_new:,}"
            )
        return GenerateDecoderOnlyOutput(sequences=input_ids, **kept) if config.return_dict_in_generate else input_ids

    def _chosen(self, session: Session, before: torch.Tensor, process: Any, config: Any, kept: dict[str, Any]) -> Any:
        logits = torch.as_tensor(session.logits(), device=self.device)
        scores = process(before, logits)
        for name, value in ("scores", scores), ("logits", logits):
            kept[name] = None if kept[name] is None else (*kept[name], value)
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1) if config.do_sample else scores.argmax(-1)
