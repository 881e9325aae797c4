"""Calls a program's C++ from Python. The library is built when it is first needed, unless the cache has it."""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime import cache as code_cache
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array, address_of
from tilewright.runtime.locks import ForkSafeLock, process
from tilewright.runtime.places import without_folders
from tilewright.targets.cpp.artifact import CppArtifact
from tilewright.targets.cpp.build import Toolchain, entry_of
from tilewright.targets.cpu.executable import CpuDevice, CpuExecutable
from tilewright.targets.cpu.machine import host
from tilewright.targets.cpu.runner import LoadedImage
from tilewright.targets.cpu.team import Job, is_forked

_building = ForkSafeLock()


def _build_library(artifact: CppArtifact, tools: Toolchain) -> bytes:
    """A line of JSON, the constants, and the library."""
    source, checks = artifact.source("model"), list(map(without_folders, artifact.image.checks))
    constants = [each.constant for each in source.routines.fields.values() if each.constant is not None]
    facts = [[checks.index(without_folders(each)) for each in source.messages], list(map(len, constants))]
    return b"".join([json.dumps(facts).encode(), b"\n", *constants, tools.build(source.for_python())])


class _Library(NamedTuple):
    entry: Any
    #: For each of its messages, the position among the image's checks.
    checks: list[int]
    constants: Sequence[Array]
    addresses: bytes

    @classmethod
    def of(cls, artifact: CppArtifact) -> "_Library":
        tools, signature, kernels = Toolchain(artifact.options.target), artifact.signature, artifact.image.fingerprints
        tuned = {key: each for key, each in artifact.schedules.tuned.items() if key in kernels}
        call = len(signature.inputs), signature.writes, signature.seeded, artifact.options.omp_schedule
        key = f"{tools.identity}\n{host()}\n{call}\n{artifact.cache_key(tuned)}"
        with _building:
            if not (data := code_cache.PROGRAMS.fetch(key)):
                code_cache.PROGRAMS.store({key: (data := _build_library(artifact, tools))})
        line, _, data = data.partition(b"\n")
        (checks, counts), constants = json.loads(line), []
        for count in counts:
            constants.append(memory.allocate(count))
            constants[-1][:], data = np.frombuffer(data, np.uint8, count), data[count:]
        return cls(entry_of(data), checks, constants, struct.pack(f"{len(counts)}P", *map(address_of, constants)))


def _call(library: Callable[[], _Library], job: Job, scratch: int, buffers: bytes) -> int:
    entry, checks, _, addresses = library()
    threads = 1 if is_forked(process()) else job.threads  # GNU OpenMP hangs in a forked child
    status: int = entry(buffers + addresses, job.sizes, threads, scratch, job.scratch_bytes)
    return checks[status - 1] + 1 if status > 0 else status


class _LoadedLibrary(LoadedImage):
    """The image's own code only prepares the weights."""

    def __init__(self, artifact: CppArtifact, threads: int, workspace: memory.Workspace | None) -> None:
        super().__init__(artifact.image, threads, workspace)
        self.library = cache(partial(_Library.of, artifact))
        self._run_main = partial(_call, self.library)

    def _watch_main(self, job: Job, scratch: int, buffers: bytes, *_: Any) -> int:
        return self._run_main(job, scratch, buffers)


class CppExecutable(CpuExecutable):
    def _load(self, artifact: Any, workspace: memory.Workspace | None) -> LoadedImage:
        return _LoadedLibrary(artifact, self.threads, workspace)

    def warm_up(self) -> None:
        self._runnable().library()  # type: ignore[attr-defined]


@dataclass(frozen=True)
class CppDevice(CpuDevice):
    def load(self, artifact: Any) -> CpuExecutable:
        return CppExecutable(artifact, self)
