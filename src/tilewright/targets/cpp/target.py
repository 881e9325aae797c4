"""OpenMP and RAJA as targets."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from tilewright.errors import OptionError
from tilewright.options import Group, Kind, choice, option
from tilewright.runtime.limits import threads_for
from tilewright.runtime.saved import Saved
from tilewright.targets.cpu.target import Cpu, CpuOptions
from tilewright.targets.interface import Device

if TYPE_CHECKING:
    from tilewright.ir.passes import Pass, Stage


def _schedule(name: str, given: Any) -> str:
    text = "".join(given.lower().split()) if isinstance(given, str) else ""
    if not re.fullmatch(r"(static|dynamic|guided)(,[1-9][0-9]{0,8})?|auto|runtime", text):
        raise OptionError(
            f"{name} must be static, dynamic or guided, with a chunk as in dynamic,4; or auto or runtime. Not {given!r}"
        )
    return text


@attrs.frozen(kw_only=True, slots=False)
class CppOptions(CpuOptions):
    omp_schedule: str = option(
        Group.TARGET,
        Kind(
            "`static`, `dynamic` or `guided`, with a chunk as in `dynamic,4`; `auto`; or `runtime`",
            _schedule,
            from_flag=str,
        ),
        "guided",
        "How OpenMP shares a kernel's tasks among threads.",
    )
    device: str = option(
        Group.RUN,
        choice("native", "sim"),
        "native",
        "What runs a call: the C++, built by the system's compiler; or the same loops, compiled by Tilewright.",
        saved=False,
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.tune:
            raise OptionError(
                "C++ is too slow to build for a search: tune for the target cpu, whose results it uses too"
            )


class _Cpp(Cpu):
    options = CppOptions
    translations = emits = ("cpp",)
    is_timed = False

    def _artifact_type(self) -> Any:
        from tilewright.targets.cpp.artifact import CppArtifact

        return CppArtifact

    def pipeline(self, options: Any) -> "list[Stage]":
        from tilewright.targets.cpp.pipeline import CppRecipe
        from tilewright.targets.cpu.machine import machine_for

        return CppRecipe(machine_for(options.cpu), weight_dtype=options.weight_dtype, options=options).pipeline()

    def device(self, options: Any) -> Device:
        from tilewright.targets.cpp.executable import CppDevice

        return super().device(options) if options.device == "sim" else CppDevice(threads_for(options.threads))

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        from tilewright.targets.cpp.emit import emit_source

        emit_source(artifact, source, path)


class OpenMP(_Cpp):
    title = "C++ with OpenMP"


class Raja(_Cpp):
    title = "C++ with RAJA"

    def passes(self, options: Any) -> "list[Pass]":
        from tilewright.targets.cpp.raja import FromRaja

        return [*super().passes(options), FromRaja()]
