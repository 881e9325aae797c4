"""Writes a program for a CPU as an object file, a C header and its prepared weights, which need no Python."""

import hashlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tilewright.errors import FileError, OptionError, UnmatchedScheduleError, warn
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.loops.arena import aligned
from tilewright.runtime.arrays import bounds
from tilewright.runtime.files import replacing
from tilewright.runtime.places import without_folders
from tilewright.runtime.saved import Saved
from tilewright.runtime.signed import require_replaceable, signed
from tilewright.targets.cpu.artifact import CpuArtifact
from tilewright.targets.cpu.codegen import linkable_object
from tilewright.targets.cpu.header import MainFunction, header, identifier
from tilewright.targets.cpu.image import symbol
from tilewright.targets.cpu.machine import host, nearest_model
from tilewright.targets.cpu.standalone import example_of, prepare_variants, with_plain_inputs
from tilewright.targets.cpu.support import support_text

_MAGIC = "tilewright weights "
_SYSTEM = {"tw_yield": "sched_yield", "tw_nap": "usleep"}


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b"tw_writable" in file.read() if path.suffix == ".o" else file.read(len(_MAGIC)) == _MAGIC.encode()


def emit_object(build: CpuArtifact, source: Saved, path: Path) -> None:
    """``path`` is the object's own, or a folder for ``model.o``."""
    path = path if path.suffix == ".o" else path / "model.o"
    if (name := identifier(path.stem)) != path.stem or not name[:1].isalpha():
        raise OptionError(
            f"the object's name starts each name in its header, so it must suit C: {path.stem!r} does not"
        )
    build = replace(build, ttir=without_folders(build.ttir))
    build, signature = with_plain_inputs(build, source.signature), source.signature
    machine = nearest_model() if build.machine == host() else build.machine
    # The weights are prepared here, by the same kernels in this machine's instructions.
    here = replace(build, machine=machine.with_instructions_of(host()))
    try:
        build.schedules.require_kernels(here.image.fingerprints)
    except UnmatchedScheduleError as error:
        warn(f"the object takes parameters as inputs, which changes its kernels: {error.reason}")
    prepared = list(prepare_variants(here, source))
    texts = [replace(build, machine=machine, winograd=each.winograd).text("llvm") for each in prepared]
    support = f'target triple = "{machine.triple}"\n{support_text(machine)}'
    digest = hashlib.sha256("".join([support, *texts]).encode()).hexdigest()[:12]
    arrays = {bounds(array): array for each in prepared for _, array in sorted(each.arrays.items())}
    offsets, end = {}, aligned(len(stamp := _MAGIC + digest))
    for key, array in arrays.items():
        offsets[key], end = end, end + aligned(array.nbytes)
    variants = [
        MainFunction(f"{name}_{label}_{digest}", each.image, {n: offsets[bounds(x)] for n, x in each.arrays.items()})
        for label, each in zip(("main", "direct"), prepared, strict=False)
    ]
    programs = {variant.symbol: text for variant, text in zip(variants, texts, strict=True)}
    exports = {f"tw_{each}": f"{name}_{each}_{digest}" for each in ("lead", "join")} | _SYSTEM
    code = linkable_object(support, programs, symbol(variants[0].image.main.symbol), machine, exports)
    example = example_of(build, signature)
    with assuming((assumptions_of(build.module()) if example else Assumptions({})).make_formal()):
        text = header(name, digest, stamp, machine, variants, signature, end, example)
    paths = path, path.with_suffix(".weights"), path.with_suffix(".h")
    try:
        for each in paths:
            require_replaceable(each) if each.suffix == ".h" else require_replaceable(each, _is_ours)
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            new_object, new_weights, new_header = (stack.enter_context(replacing(each)) for each in paths)
            new_object.write_bytes(code)
            new_header.write_text(signed(paths[2], text))
            with new_weights.open("wb") as file:
                file.write(stamp.encode())
                for key, offset in offsets.items():
                    file.seek(offset)
                    file.write(arrays[key].reshape(-1).view("u1").data)
                file.truncate(end)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
