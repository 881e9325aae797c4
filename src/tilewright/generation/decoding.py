"""The loop that chooses tokens. `transformers` reads the keywords, and makes the processors and stopping criteria."""

from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput

from tilewright.errors import CallError, Error, OptionError, UnsupportedError
from tilewright.generation.steps import Session, Start

_LACKING: tuple[str, ...] = (
    "inputs_embeds",
    "past_key_values",
    "cache",
    "position_ids",
    "token_type_ids",
    "custom_generate",
)
_LACKING += ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_NOT_KEPT = ("output_attentions", "output_hidden_states")


class Decoder(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    """Stands in for the model during one call of ``generate``."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, start: Start, generation_config: Any, vocabulary: int, max_length: int) -> None:
        super().__init__(transformers.PreTrainedConfig(vocab_size=vocabulary, max_position_embeddings=max_length))
        self.generation_config, self._start, self._is_looping = generation_config, start, False

    def forward(self, input_ids: Any = None, attention_mask: Any = None, logits_to_keep: int = 1, **_: Any) -> NoReturn:
        raise UnsupportedError(
            "a generator decodes greedily or by sampling; it has no beam search, assistant or guidance"
        )

    def run(self, input_ids: Any, keywords: dict[str, Any]) -> Any:
        streamer = keywords.get("streamer")
        try:
            if given := [name for name in _LACKING if keywords.get(name) is not None]:
                raise UnsupportedError(f"a generator does not take {given[0]}")
            input_ids = keywords.pop("inputs", None) if input_ids is None else input_ids
            if input_ids is not None:
                input_ids = self._checked(input_ids)
            if (mask := keywords.get("attention_mask")) is not None:
                keywords["attention_mask"] = mask = torch.as_tensor(mask)
            if input_ids is not None:  # before `generate` words the refusal in terms of its own default length
                self._prompts(input_ids, mask, 0)
            return self.generate(input_ids, **keywords | {"use_cache": False})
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
            or not tokens.is_cpu
        ):
            found = (
                type(given).__name__ if tokens is None else f"{tokens.dtype} {list(tokens.shape)} on {tokens.device}"
            )
            raise CallError(f"input_ids must be integers on the CPU, [batch, length] and not empty; it is {found}")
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
        return prompts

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
        most_new = config.max_length - input_ids.shape[1]
        prompts = self._prompts(input_ids, given.get("attention_mask"), most_new)
        kept = {
            name: () if config.return_dict_in_generate and getattr(config, f"output_{name}") else None
            for name in ("scores", "logits")
        }
        is_plain = not (config.do_sample or logits_processor or any(each is not None for each in kept.values()))
        pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
        going, chosen, self._is_looping = torch.ones(len(prompts), dtype=torch.bool), None, True
        with self._start(prompts, most_new) as session:
            for _ in range(most_new):
                session.step(chosen)
                if is_plain:
                    tokens = torch.from_numpy(session.tokens())
                else:
                    tokens = self._chosen(session, input_ids, logits_processor, config, kept)
                tokens = torch.where(going, tokens, config._pad_token_tensor) if pads else tokens
                chosen = None if is_plain else tokens.clamp(0, self.config.vocab_size - 1).numpy()
                input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
                if streamer is not None:
                    streamer.put(tokens)
                going &= ~stopping_criteria(input_ids, kept["scores"])
                if not going.any():
                    break
        return GenerateDecoderOnlyOutput(sequences=input_ids, **kept) if config.return_dict_in_generate else input_ids

    def _chosen(self, session: Session, before: torch.Tensor, process: Any, config: Any, kept: dict[str, Any]) -> Any:
        logits = torch.from_numpy(session.logits())
        scores = process(before, logits)
        for name, value in ("scores", scores), ("logits", logits):
            kept[name] = None if kept[name] is None else (*kept[name], value)
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1) if config.do_sample else scores.argmax(-1)
