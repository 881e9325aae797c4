"""Makes programs from TTIR with parameters: one for any sizes, or one for given sizes."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from tilewright.api.assembly import build_program, source_of
from tilewright.api.program import Example, Program
from tilewright.dtypes import Shape
from tilewright.errors import CallError, InvalidIRError, UnsupportedError, warn
from tilewright.frontends.imported import Imported
from tilewright.frontends.specializing import Parametric, Sizes
from tilewright.ir.passes import Compilation
from tilewright.options import Options, specializing
from tilewright.runtime import saved
from tilewright.targets import Device, Target, target_for

MOST_SHAPES = 256


class General(NamedTuple):
    """Code that takes its sizes at run time."""

    parametric: Parametric
    program: Program
    #: The parameters that it has one value for.
    fixed: Sizes

    def at(self, sizes: Sizes) -> Program | None:
        if not {*self.fixed} <= {*sizes} or self.parametric.broken_assumption(sizes):
            return None
        return self.program._at(self.parametric.signature_at(sizes), dict(sizes))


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
        return lru_cache(maxsize=MOST_SHAPES)(self.imported.sizes_for)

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

    def general(self, fixed: Sizes = (), change: Callable[[ModuleOp], None] = lambda _: None) -> "General | None":
        """Code for any sizes but those that are ``fixed``, if the target can make it. ``change`` gets its TTIR."""
        if not self.target.takes_sizes:
            return None
        with suppress(UnsupportedError, InvalidIRError), specializing(self.options, is_first=False) as options:
            if (parametric := self.imported.fixing(fixed)) is None or not parametric.assumptions.ranges:
                return None
            change(parametric.module)
            example = tuple((name, each.example) for name, each in parametric.assumptions.ranges.items())
            source = source_of(Imported(parametric.module, parametric.signature_at(example), tuple(parametric.weights)))
            how: dict[str, Any] = {"from_torch": self.from_torch, "device": self._device}
            return General(self.imported, build_program(source, options, lambda: parametric.module, **how), fixed)
        return None  # some op needs a size itself; or there is a fault, which a compile for fixed sizes will explain

    def warn_if_saving_narrows(self) -> None:
        if limits := self.imported.narrowing():
            warn(f"the saved program will serve only the sizes where {limits}")

    def program(self, imported: Imported, *, is_first: bool = False, example: Example | None = None) -> Program:
        how: dict[str, Any] = {"from_torch": self.from_torch, "example": example, "device": self._device}
        with specializing(self.options, is_first=is_first) as options:
            return build_program(source_of(imported), options, lambda: imported.module, **how)
