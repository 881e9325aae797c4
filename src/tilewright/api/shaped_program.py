"""A program for MLIR whose sparse arguments have sizes that are not given. Each shape that comes is compiled."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilewright.api.program import Program
from tilewright.api.specializations import Specializations
from tilewright.dtypes import Shape
from tilewright.errors import CallError, UnknownShapeError


class ShapedProgram(Program):
    """All but a call is about the latest shapes, and before the first call it is refused."""

    def __init__(self, build: Callable[[Mapping[str, Shape]], Program], lack: UnknownShapeError) -> None:
        self._build, self._lack, self._programs = build, lack, Specializations[Program]()

    def _latest(self) -> Program:
        if not self._programs.kept:
            raise self._lack
        return self._programs.kept[0][1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._lack.parameters, args, strict=False)) | kwargs
        if absent := [name for name in self._lack.unknown if not hasattr(given.get(name), "shape")]:
            raise CallError(f"the program needs a sparse tensor for {', '.join(absent)}")
        shapes = {name: tuple(given[name].shape) for name in self._lack.unknown}
        return self._programs.get(shapes, partial(self._build, shapes))(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        is_own = name.startswith("__") or name in ("_build", "_lack", "_programs", "_latest")
        return object.__getattribute__(self, name) if is_own else getattr(self._latest(), name)

    def __repr__(self) -> str:
        return f"<tilewright.Program({', '.join(self._lack.parameters)})>"
