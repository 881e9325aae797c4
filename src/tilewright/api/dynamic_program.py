"""A program for shapes that vary: parametric TTIR, and the few programs for fixed shapes that were used last."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.api.assembly import build_program, source_of
from tilewright.api.program import Example, Program
from tilewright.api.specializations import Specializations
from tilewright.dtypes import Shape
from tilewright.errors import CallError, InvalidIRError, UnsupportedError, warn
from tilewright.frontends.buckets import Padded, bucketed, lengths_of
from tilewright.frontends.imported import Imported
from tilewright.frontends.specializing import Parametric, Sizes
from tilewright.ir.passes import Compilation
from tilewright.ir.spelling import printed
from tilewright.options import Options, specializing
from tilewright.runtime import saved
from tilewright.runtime.signature import Input
from tilewright.runtime.weights import Weight
from tilewright.targets import Device, Target, target_for

_MOST_SHAPES = 256


@dataclass(frozen=True)
class Variants:
    """Makes a program for any sizes."""

    source: saved.Saved
    options: Options
    module: ModuleOp
    again: Callable[[Mapping[str, int]], Imported] | None
    from_torch: bool

    @property
    def target(self) -> Target:
        return target_for(self.options.target)

    @cached_property
    def _device(self) -> Device:
        return self.target.device(self.options)

    @cached_property
    def imported(self) -> Parametric:
        return Parametric(self.module, self.source.signature, self.source.weights)

    @cached_property
    def sizes_for(self) -> Callable[[tuple[Shape, ...]], Sizes]:
        return lru_cache(maxsize=_MOST_SHAPES)(self.imported.sizes_for)

    @cached_property
    def optimized(self) -> Parametric:
        """After the passes that need no sizes. What those take for granted joins its assumptions."""
        if not (passes := self.target.passes_for_any_shape()):
            return self.imported
        try:
            return replace(self.imported, module=Compilation(self.module.clone()).run(*passes).module)
        except InvalidIRError:  # a rewrite needs a size itself, and will run once that is known
            return self.imported

    def at(self, sizes: Sizes) -> Imported:
        for parametric in self.optimized, self.imported:
            if not (broken := parametric.broken_assumption(sizes)):
                with suppress(InvalidIRError) if self.again else nullcontext():
                    return parametric.at(sizes)
        if self.again is None:
            hint = "compile the model itself, which is then imported again for such sizes"
            raise CallError(f"the program's TTIR is only for sizes where {broken}\n  hint: {hint}")
        own = {weight.name: weight for weight in self.source.weights}
        imported = self.again(dict(sizes))
        return replace(imported, weights=tuple(own.get(weight.name, weight) for weight in imported.weights))

    def warn_if_saving_narrows(self) -> None:
        if limits := self.imported.narrowing():
            warn(f"the saved program will serve only the sizes where {limits}")

    def program(self, imported: Imported, *, is_first: bool = False, example: Example | None = None) -> Program:
        how: dict[str, Any] = {"from_torch": self.from_torch, "example": example, "device": self._device}
        with specializing(self.options, is_first=is_first) as options:
            return build_program(source_of(imported), options, lambda: imported.module, **how)


def _callers(variants: Variants, first: Program, own: Sizes) -> Callable[..., Callable[..., Any]]:
    """From the inputs' shapes to what takes their tensors. It does not hold the program, so that has no cycle."""
    lengths = lengths_of(variants.imported) if variants.target.pads_lengths else []
    kept = Specializations[Program | None]()

    def make(sizes: Sizes, padded: bool) -> Program | None:
        try:
            imported = bucketed(variants.imported, lengths, sizes) if padded else variants.at(sizes)
        except (UnsupportedError, InvalidIRError):
            if not padded:
                raise
            return None
        program = variants.program(imported)
        program._turn, program._passed = first._turn, first._passed
        return program

    def variant(*key: Any) -> Program | None:
        return kept.get(key, lambda: make(*key))

    def caller(*shapes: tuple[int, ...]) -> Any:
        sizes = variants.sizes_for(shapes)
        padding = Padded(variants.imported, lengths, sizes) if lengths else None
        if padding and padding.is_sound and (program := variant(padding.bucket, True)):
            return padding.around(program)
        return first if sizes == own else variant(sizes, False)

    return caller


class DynamicProgram(Program):
    """Whatever is about one shape, such as `emit` and `report`, is about the example's."""

    def __init__(self, variants: Variants, example: Example | None = None, first: Program | None = None) -> None:
        self._variants, self._sizes = variants, variants.imported.example(can_import_again=bool(variants.again))
        first = first or variants.program(variants.at(self._sizes), is_first=True, example=example)
        super().__init__(first._source, first._executable, first._device, from_torch=variants.from_torch)
        self._turn, self._first, self._caller = first._turn, first, _callers(variants, first, self._sizes)
        self._passed = first._passed

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._variants.source.signature.declared

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors(args, kwargs)
        return self._caller(*(tuple(x.shape) for x in tensors))(*args, **kwargs)

    def _serves(self, shapes: Sequence[Shape]) -> bool:
        with suppress(CallError):
            return bool(self._variants.sizes_for(tuple(shapes)))
        return False

    def _with_weights(self, weights: Sequence[Weight]) -> "DynamicProgram":
        own = {weight.name: weight for weight in weights}
        variants = replace(self._variants, source=self._variants.source._replace(weights=weights))
        first = self._first._with_weights([own.get(each.name, each) for each in self._first._source.weights])
        return DynamicProgram(variants, first=first)

    def ir(self, stage: str = "ttir") -> str:
        """``"ttir"`` is parametric, and for some targets so is ``"optimized"``. The others are for the example."""
        if stage == "ttir" or (stage == "optimized" and self._variants.target.passes_for_any_shape()):
            return printed((self._variants.imported if stage == "ttir" else self._variants.optimized).module.clone())
        return super().ir(stage)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._variants.warn_if_saving_narrows()
        self._save(path, self._variants.source)
