"""Has NVIDIA's assembler make a cubin of bytecode, and reads from that whether the kernel fits its registers."""

import os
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

_PACKAGE = "nvidia-cuda-tileiras"
_SIZED, _FRAME_SIZE, _REGISTERS = 4, 0x11, 0x2F  # in the section .nv.info: a kind of record, and two attributes
#: The sine and cosine of a huge angle are found through a table on the stack, of at most this size.
_TABLE_BYTES = 40


class Usage(NamedTuple):
    """For each thread."""

    registers: int
    stack_bytes: int

    @property
    def spills(self) -> bool:
        return self.stack_bytes > _TABLE_BYTES


@cache
def tool(name: str) -> Path:
    try:
        files = metadata.files(_PACKAGE) or ()
    except metadata.PackageNotFoundError:
        raise OptionError(f"compiling for a GPU needs {_PACKAGE}: install the extra [cuda]") from None
    return next(Path(each.locate()) for each in files if each.stem == name)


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
        return f"{self._arch} {tool('tileiras').name} {metadata.version(_PACKAGE)} {bytecode.hex()}"

    def __call__(self, bytecodes: Iterable[bytes]) -> list[bytes]:
        wanted = list(bytecodes)
        found = {x: code_cache.KERNELS.fetch(self._identity(x)) for x in wanted if x not in self._cubins}
        missing = [bytecode for bytecode, cubin in found.items() if not cubin]
        with ThreadPoolExecutor(threads_for(None)) as workers:
            made = dict(zip(missing, workers.map(partial(_assemble, self._arch), missing), strict=True))
        code_cache.KERNELS.store({self._identity(bytecode): cubin for bytecode, cubin in made.items()})
        self._cubins |= {bytecode: cubin or made[bytecode] for bytecode, cubin in found.items()}
        return [self._cubins[each] for each in wanted]
