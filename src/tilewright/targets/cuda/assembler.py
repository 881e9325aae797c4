"""Has NVIDIA's assembler make a cubin of bytecode, and reads from that whether the kernel fits its registers."""

import os
import platform
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import OptionError, UnsupportedError, needing
from tilewright.runtime import cache as code_cache
from tilewright.runtime.limits import threads_for
from tilewright.targets.gpu.image import Kernel

_PACKAGE = "nvidia-cuda-tileiras"
#: A cubin also holds code that the driver runs on the CPU.
HOST = f"{platform.system()} on {platform.machine()}"
_SIZED, _FRAME_SIZE, _REGISTERS = 4, 0x11, 0x2F  # in the section .nv.info: a kind of record, and two attributes
#: The sine, cosine and tangent of a huge angle are found through a table on the stack, of at most this size.
_TABLE_BYTES, _TRIGONOMETRY = 40, re.compile(r"= (sin|cos|tan) %")


class Usage(NamedTuple):
    """For each thread."""

    registers: int
    stack_bytes: int


@cache
def _distribution() -> metadata.Distribution:
    try:
        return metadata.distribution(_PACKAGE)
    except metadata.PackageNotFoundError:
        raise OptionError(f"compiling for a GPU needs {_PACKAGE}: install the extra [cuda]") from None


def toolchain() -> str:
    """What decides a cubin, besides its bytecode and its architecture."""
    return f"{_distribution().version} {HOST}"


@cache
def tool(name: str) -> Path:
    return next(Path(each.locate()) for each in _distribution().files or () if each.stem == name)


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(data):
        kind, attribute, size = struct.unpack_from("<BBH", data, start)
        start += 4 + size * (kind == _SIZED)
        yield attribute, data[start - 4 : start]


def usage_of(cubin: bytes) -> Usage:
    with needing("cuda", "compiling for a GPU"):
        from elftools.elf.elffile import ELFFile

    section: Any = ELFFile(BytesIO(cubin)).get_section_by_name(".nv.info")
    records = list(_records(section.data()))
    return Usage(
        *(
            max(int.from_bytes(value, "little") for key, value in records if key == wanted)
            for wanted in (_REGISTERS, _FRAME_SIZE)
        )
    )


def spills(kernel: Kernel) -> bool:
    return usage_of(kernel.binary).stack_bytes > _TABLE_BYTES * bool(_TRIGONOMETRY.search(kernel.text))


def _assemble(arch: str, bytecode: bytes) -> bytes:
    # With these set, it would take its back end from another toolkit than its own.
    environment = {key: value for key, value in os.environ.items() if key not in ("CUDA_HOME", "CUDA_PATH")}
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.tileirbc"), Path(folder, "kernel.cubin")
        source.write_bytes(bytecode)
        done = subprocess.run(
            [tool("tileiras"), "--gpu-name", arch, source, "-o", cubin], capture_output=True, env=environment
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip() or f"it ended with the status {done.returncode}"
            raise UnsupportedError(f"NVIDIA's assembler refuses a kernel for {arch}: {reason}")
        return cubin.read_bytes()


class Assembler:
    """It assembles each kernel once, and as many at a time as there are cores."""

    def __init__(self, arch: str) -> None:
        self._arch, self._cubins = arch, dict[bytes, bytes]()

    def _identity(self, bytecode: bytes) -> str:
        return f"{self._arch} {toolchain()} {bytecode.hex()}"

    def __call__(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """With their cubins."""
        wanted = list(kernels)
        new = dict.fromkeys(each.bytecode for each in wanted if each.bytecode not in self._cubins)
        found = {bytecode: code_cache.KERNELS.fetch(self._identity(bytecode)) for bytecode in new}
        missing = [bytecode for bytecode, cubin in found.items() if not cubin]
        with ThreadPoolExecutor(threads_for(None)) as workers:
            made = dict(zip(missing, workers.map(partial(_assemble, self._arch), missing), strict=True))
        code_cache.KERNELS.store({self._identity(bytecode): cubin for bytecode, cubin in made.items()})
        self._cubins |= {bytecode: cubin or made[bytecode] for bytecode, cubin in found.items()}
        return [each._replace(binary=self._cubins[each.bytecode]) for each in wanted]
