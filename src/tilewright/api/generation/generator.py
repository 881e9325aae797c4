"""A compiled language model: call it, inspect it, save it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.api.generation.decoding import Decoder
from tilewright.api.generation.saved_config import config_from_json, config_to_json
from tilewright.api.generation.steps import StepPrograms
from tilewright.api.variants import Variants
from tilewright.errors import OptionError
from tilewright.frontends.imported import Imported
from tilewright.ir.spelling import printed
from tilewright.options import Options
from tilewright.runtime import saved
from tilewright.runtime.files import as_path
from tilewright.runtime.saved import Saved
from tilewright.targets import target_for
from tilewright.targets.generation import Lengths


class CompiledModel:
    """One trace of a model's step, and what runs it."""

    def __init__(
        self, source: Saved, options: Options, module: ModuleOp, again: Callable[[Mapping[str, int]], Imported] | None
    ) -> None:
        options.check_generator()
        assert source.generator is not None
        self.source, self.options, self.settings = source, options, source.generator
        variants = Variants(source, options, module, again, from_torch=False)
        loop = target_for(options.target).generation_loop()
        self.steps = StepPrograms(variants, Lengths.from_settings(self.settings), loop.specialize)
        self.loop = loop(self.steps)


class Generator:
    """Made by `tilewright.compile_generator` and `tilewright.load`. It may be called from several threads at once."""

    def __init__(
        self, current: Callable[[], CompiledModel], refresh: Callable[[], None] = lambda: None, model: Any = None
    ) -> None:
        """``current`` gives what stands for the model as it is at the time."""
        self._current, self._refresh, self._model, self._latest = current, refresh, model, current()

    @property
    def _compiled(self) -> CompiledModel:
        self._latest = latest = self._current()
        return latest

    @property
    def _steps(self) -> StepPrograms:
        return self._compiled.steps

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its continuation together."""
        return self._latest.steps.lengths.max_length

    @property
    def _config(self) -> Any:
        if self._model is not None:
            return self._model.generation_config
        return config_from_json(self._latest.settings["config"])

    def __repr__(self) -> str:
        return f"<tilewright.Generator(max_length={self.max_length})>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Generator":
        return self  # as for a function

    def __reduce__(self) -> Any:
        raise OptionError("a generator cannot be pickled; write it with save(), and read it with tilewright.load()")

    def __call__(self, input_ids: Any = None, generation_config: Any = None, **keywords: Any) -> Any:
        """Takes and gives what the model's ``generate`` does, for greedy decoding and for sampling."""
        compiled = self._compiled
        return Decoder(compiled.loop, self._config, compiled.steps.vocabulary).run(
            input_ids, generation_config, keywords
        )

    def ir(self, stage: str = "ttir") -> str:
        """``"ttir"`` is the parametric step. The other stages are those of a decode step for one user."""
        return printed(self._steps.variants.module.clone()) if stage == "ttir" else self._steps.longest.ir(stage)

    def emit(self, folder: str | os.PathLike[str], *, batch: int = 1) -> None:
        """For a card: writes ``generate.py``, which is the loop, ``prefill.py``, ``decode.py`` and the weights."""
        if isinstance(batch, bool) or not isinstance(batch, int) or batch < 1:
            raise OptionError(f"batch must be a positive whole number, not {batch!r}")
        stops = self._config.eos_token_id
        self._compiled.loop.emit(as_path(folder), batch, [stops] if isinstance(stops, int) else stops or ())

    def report(self, profile: str | os.PathLike[str] | None = None) -> Any:
        """For a card: `Program.report` of one user's decode step, with a cache of ``max_length``."""
        return self._steps.longest.report(profile)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it, with the model's weights and generation config as they are now, for `tilewright.load`."""
        (compiled := self._compiled).steps.variants.warn_if_saving_narrows()
        settings = compiled.settings | {"config": config_to_json(self._config)}
        saved.save(as_path(path), compiled.source._replace(generator=settings, options=compiled.options.to_save()))

    def refresh(self) -> None:
        """As `Program.refresh`."""
        self._refresh()
        self._latest = self._current()
