"""A program for shapes that vary. One code serves them all where the target can; any other shape is compiled."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from tilewright.api.program import Example, Program
from tilewright.api.shortcut import MISSED, parts_reader
from tilewright.api.specializations import Specializations
from tilewright.api.variants import MOST_SHAPES, General, Variants
from tilewright.dtypes import Shape
from tilewright.errors import CallError, InvalidIRError, ResourceError, UnsupportedError
from tilewright.frontends.buckets import Padded, bucketed, lengths_of
from tilewright.frontends.specializing import Sizes
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION
from tilewright.ir.sparse import ROOM, Kernel
from tilewright.ir.spelling import printed
from tilewright.options import is_scheduled
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input
from tilewright.runtime.status import FullError
from tilewright.runtime.weights import Weight

_GROWTH = 4  # each try runs the whole program, and room that is not used is not touched
_SHAPE = attrgetter("shape")


class _Callers:
    """From the inputs' shapes to what takes their tensors. It does not hold the program, so that has no cycle."""

    def __init__(self, variants: Variants, general: General | None) -> None:
        self.variants, self.general = variants, general
        self.sizes = variants.imported.example(can_import_again=bool(variants.again))
        is_padded = variants.target.pads_lengths and not any(isinstance(op, Kernel) for op in variants.module.walk())
        self._lengths = lengths_of(variants.imported) if is_padded else []
        self._compiled, self._turn = Specializations[Program | None](), ForkSafeLock()
        #: The program for the example's sizes, with kernels of its own.
        self.first: Program | None = None
        #: For the shapes that the general code has served lately.
        self.served: dict[tuple[Shape, ...], Program] = {}
        #: How many entries a sparse result with no bound may have. It only grows.
        self.room = dict(self.sizes)[ROOM] if variants.source.signature.has_room else 0

    def grow(self, full: int) -> None:
        """After a call has found that much room too little. Another thread may have grown it since."""
        with self._turn:
            if full == LARGEST_DIMENSION:
                raise ResourceError(f"a sparse result has more than {full:,} entries, which is the limit") from None
            self.room, self.served = max(self.room, min(_GROWTH * full, LARGEST_DIMENSION)), {}

    def on_example(self, action: Callable[[], Any]) -> Any:
        """For an action that runs the example, as tuning does. Its program then gets the room that it needs."""
        while True:
            try:
                return action()
            except FullError:
                if not self.room:
                    raise
                self.grow(dict(self.sizes)[ROOM])
                self.sizes, self.first = self._with_room(self.sizes, self.room), None

    @staticmethod
    def _with_room(sizes: Sizes, room: int) -> Sizes:
        return tuple((dict(sizes) | {ROOM: room}).items()) if room else sizes

    def _joined(self, program: Program) -> Program:
        if other := self.general.program if self.general else self.first:
            program._turn, program._passed = other._turn, other._passed
        return program

    def make_first(self, example: Example | None = None) -> Program:
        with self._turn:
            if self.first is None:
                program = self.variants.program(self.variants.at(self.sizes), is_first=True, example=example)
                self.first, self.served = self._joined(program), {}
            return self.first

    def _compile(self, sizes: Sizes, padded: bool) -> Program | None:
        try:
            imported = bucketed(self.variants.imported, self._lengths, sizes) if padded else self.variants.at(sizes)
        except (UnsupportedError, InvalidIRError):
            if not padded:
                raise
            return None
        return self._joined(self.variants.program(imported))

    def _variant(self, *key: Any) -> Program | None:
        return self._compiled.get(key, lambda: self._compile(*key))

    def __call__(self, shapes: tuple[Shape, ...]) -> Any:
        sizes = self._with_room(self.variants.sizes_for(shapes), room := self.room)
        padding = Padded(self.variants.imported, self._lengths, sizes) if self._lengths else None
        if padding and padding.is_sound and (program := self._variant(padding.bucket, True)):
            return padding.around(program)
        if self.first and sizes == self.sizes:
            return self.first
        if self.general and (program := self.general.at(sizes)):
            if room == self.room:
                self.served = (self.served if len(self.served) < MOST_SHAPES else {}) | {shapes: program}
            return program
        return self._variant(sizes, False)


class DynamicProgram(Program):
    """Whatever is about one shape, such as `report`, is about the example's.

    So its private attributes are those of a program for the example, which is compiled when first one is wanted.
    """

    def __init__(self, variants: Variants, example: Example | None = None, callers: _Callers | None = None) -> None:
        self._variants, self._callers = variants, callers or _Callers(variants, variants.general())
        general, self._options = self._callers.general, variants.options
        if not general or is_scheduled(variants.options) or general.program._executable.has_schedules:
            self._callers.on_example(lambda: self._callers.make_first(example))
        self._any = general.program if general else self._callers.make_first()
        self._signature = variants.imported.signature_at(self._callers.sizes)
        self._read_parts = parts_reader(self._signature)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") or name.endswith("_") or "_callers" not in vars(self):  # as a notebook probes
            raise AttributeError(name)
        return getattr(self._callers.make_first(), name)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self._variants.source.signature.declared

    def _for(self, shapes: tuple[Shape, ...]) -> Any:
        return self._callers.served.get(shapes) or self._callers(shapes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._read_parts and not kwargs and (parts := self._read_parts(args)):
            program = self._callers.served.get(tuple(map(_SHAPE, parts)))
            if program and program._shortcut and (result := program._shortcut(parts)) is not MISSED:
                return result
        while True:
            room = self._callers.room
            try:
                return self._call(args, kwargs)
            except FullError:
                if not room:
                    raise
                self._callers.grow(room)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) == self._any._flat_count and not kwargs:
            try:
                program = self._callers.served.get(tuple(map(_SHAPE, args)))
            except (AttributeError, TypeError):  # one is no tensor
                program = None
            if program:
                return program(*args)
        tensors = self._signature.tensors(args, kwargs)  # this may convert a sparse one, which is best done once
        caller = self._for(tuple([tuple(x.shape) for x in tensors]))
        if (shortcut := getattr(caller, "_shortcut", None)) and (result := shortcut(tensors)) is not MISSED:
            return result
        return caller(*args, **kwargs)

    def _serves(self, shapes: Sequence[Shape]) -> bool:
        with suppress(CallError):
            return bool(self._variants.sizes_for(tuple(shapes)))
        return False

    def _tune(self, *arguments: Any) -> Any:
        return self._callers.on_example(lambda: self._callers.make_first()._tune(*arguments))

    def _with_weights(self, weights: Sequence[Weight]) -> "DynamicProgram":
        def rebound(program: Program) -> Program:
            return program._with_weights([own.get(each.name, each) for each in program._source.weights])

        own, (general, first) = (
            {weight.name: weight for weight in weights},
            (self._callers.general, self._callers.first),
        )
        variants = replace(self._variants, source=self._variants.source._replace(weights=weights))
        callers = _Callers(variants, general and general._replace(program=rebound(general.program)))
        callers.first = first and callers._joined(rebound(first))
        return DynamicProgram(variants, callers=callers)

    def refresh(self) -> None:
        self._any.refresh()

    def ir(self, stage: str = "ttir") -> str:
        """``"ttir"`` is parametric, and for some targets so is ``"optimized"``. The others are for the example."""
        has_passes = self._variants.target.passes_for_any_shape() and not self._options.uses_algebra
        if stage == "ttir" or (stage == "optimized" and has_passes):
            return printed((self._variants.imported if stage == "ttir" else self._variants.optimized).module.clone())
        return super().ir(stage)

    def emit(self, folder: str | os.PathLike[str], kind: str | None = None) -> None:
        """Code that takes its sizes at run time is written as it is, unless there are schedules for the example."""
        general, source = self._callers.general, self._variants.source
        is_possible = general and self._variants.target.emits_any_sizes and general.at(self._callers.sizes)
        if general and is_possible and not is_scheduled(self._options):
            general.program._emit(folder, kind, source)
        else:
            self._callers.make_first().emit(folder, kind)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._variants.warn_if_saving_narrows()
        (self._callers.first or self._any)._save(path, self._variants.source)
