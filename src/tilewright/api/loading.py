"""`load`. The compiler is imported only when the code cache cannot serve."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tilewright.api.assembly import build_program
from tilewright.api.program import Program
from tilewright.errors import FileError, InvalidIRError, UnmatchedScheduleError, needing, warn
from tilewright.options import Options, ScheduleOptions
from tilewright.runtime import saved
from tilewright.runtime.files import as_path
from tilewright.targets import options_from, target_for

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.api.generation.generator import Generator


def _program(source: saved.Saved, options: Options) -> "Program | Generator":
    def module() -> "ModuleOp":
        from tilewright.ir.text import parse_ttir

        return parse_ttir(source.ttir)

    if not source.signature.is_parametric:
        return build_program(source, options, module, from_torch=False)
    from tilewright.api.dynamic_program import DynamicProgram
    from tilewright.api.variants import Variants

    if source.generator is None:
        return DynamicProgram(Variants(source, options, module(), None, from_torch=False))
    with needing("hf", "a generator"):
        from tilewright.api.generation.generator import CompiledModel, Generator

    compiled = CompiledModel(source, options, module(), None)
    return Generator(lambda: compiled)


def load_with(path: str | os.PathLike[str], keywords: Mapping[str, Any]) -> "Program | Generator":
    """With a ``target``, the keywords replace all the stored options. Otherwise they change those that they name."""
    source, given = saved.load(as_path(path)), {name: value for name, value in keywords.items() if value is not None}
    stored = {name: value for name, value in source.options.items() if name != "schedule"}
    if (
        "target" not in given
        and not stored.keys() <= target_for(stored.get("target", "cpu")).options.declarations().keys()
    ):
        raise FileError(f"{path} is damaged: it has options that this release does not know")
    options = options_from(given if "target" in given else stored | given)
    try:
        if "schedule" in source.options and isinstance(options, ScheduleOptions) and options.schedule is None:
            try:  # with a line's end, it cannot be taken for a path
                return _program(source, options.replace(schedule=f"{source.options['schedule']}\n"))
            except UnmatchedScheduleError:
                warn(f"the schedules in {path} are for other kernels, so the defaults are used")
        return _program(source, options)
    except InvalidIRError as error:
        if "schedule" in given:
            raise
        raise FileError(f"{path} is damaged: {error}") from error


def load(path: str | os.PathLike[str], *, threads: int | None = None, device: str | None = None) -> Any:
    """Reads the `Program` or the `Generator` that ``save`` wrote, and compiles it unless the code cache has it."""
    return load_with(path, {"threads": threads, "device": device})
