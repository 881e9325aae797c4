"""What the compiler needs to know about a CPU: this one, as detected, or one of the models that have names."""

import ctypes
import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.dtypes import DType

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_UNITS = {"K": 1 << 10, "M": 1 << 20}
_PR_SVE_GET_VL = 51
_NEON_BYTES = 16


@dataclass(frozen=True)
class Machine:
    #: LLVM's names for the system, the processor and its features.
    triple: str
    name: str
    features: str
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    #: The one length of SVE's vectors that the code works with, or 0 if it needs none.
    sve_bytes: int = 0

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def enabled(self) -> list[str]:
        return [feature[1:] for feature in self.features.split(",") if feature.startswith("+")]

    @property
    def function_attributes(self) -> str:
        """Without these, LLVM would split the widest vectors."""
        bits, scale = self.vector_bytes * 8, self.sve_bytes // _NEON_BYTES
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return f"vscale_range({scale},{scale})" if scale else widths

    def key(self, threads: int) -> str:
        """Its name in the tuning file. How work is best shared depends on the threads, so they count as part of it."""
        sizes = f"{self.vector_bytes * 8}-bit L1={self.l1_bytes >> 10}K L2={self.l2_bytes >> 10}K"
        return f"{self.architecture} {self.name} {sizes} threads={threads}"

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.bytes

    def register_rows(self, vectors: int) -> int:
        """The rows of a register tile so many vectors wide. It leaves room for a row of one operand, and a scalar."""
        return min((self.vector_registers - vectors - 1) // vectors, 8)

    def panel_width(self, columns: int, dtype: DType) -> int:
        """The width of a contraction's register tile. It does not depend on the rows, so neither does packing."""
        lanes = self.lanes(dtype)
        needed = -(-columns // lanes)
        choices = (3, 4) if self.vector_registers >= 32 else (2,)
        return lanes * min(needed, next((each for each in choices if needed % each == 0), choices[0]))

    def with_instructions_of(self, other: "Machine") -> "Machine":
        """Programs for the two have the same schedules and the same layout of their weights."""
        return replace(self, triple=other.triple, name=other.name, features=other.features, sve_bytes=other.sve_bytes)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
#: Within an architecture, each is preferred to those before it. The caches are those of a common core of the kind.
_MODELS = {
    "x86-64": Machine(_X86, "x86-64", "", 16, 16, 32 << 10, 256 << 10),
    "avx2": Machine(_X86, "x86-64-v3", _AVX2, 32, 16, 32 << 10, 512 << 10),
    "avx512": Machine(_X86, "x86-64-v4", _AVX512, 64, 32, 32 << 10, 1 << 20),
    "neon": Machine(_ARM, "generic", "+neon", 16, 32, 64 << 10, 1 << 20),
    "sve": Machine(_ARM, "generic", "+neon,+sve", 32, 32, 64 << 10, 1 << 20, 32),
    "sve512": Machine(_ARM, "generic", "+neon,+sve", 64, 32, 64 << 10, 1 << 20, 64),
}


def _cache_bytes(level: int, default: int) -> int:
    try:
        for index in _CACHES.glob("index*"):
            found, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size[:-1]) * _UNITS[size[-1]] or default
    except (OSError, ValueError, KeyError):
        pass
    return default


def _vectors(enabled: list[str]) -> tuple[int, int]:
    """Their bytes, and how many registers hold them."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return (64, 32) if "+avx512bw" in enabled else (32, 16) if "+avx" in enabled else (16, 16)
    answer = ctypes.CDLL(None).prctl(_PR_SVE_GET_VL) if "+sve" in enabled and platform.system() == "Linux" else 0
    return max(answer, 0) & 0xFFFF or _NEON_BYTES, 32


@cache
def host() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then the name implies them
        features = ""
    # MCJIT reads ELF objects on Windows too.
    triple = llvm.get_process_triple() + ("-elf" if platform.system() == "Windows" else "")
    caches = _cache_bytes(1, 32 << 10), _cache_bytes(2, 512 << 10)
    width, registers = _vectors(features.split(","))
    scalable = "+sve" in features.split(",") and width > _NEON_BYTES  # at Neon's own width, LLVM uses Neon
    return Machine(triple, llvm.get_host_cpu_name(), features, width, registers, *caches, width * scalable)


def machine_for(cpu: str | None) -> Machine:
    """A model of this machine's architecture is for this machine's system, and any other is for Linux."""
    model = _MODELS.get(cpu or "", host())
    return replace(model, triple=host().triple) if model.architecture == host().architecture else model


def lacking(machine: Machine) -> str | None:
    """What this CPU lacks, of all that code for the machine needs."""
    if machine.architecture != host().architecture:
        return f"the {machine.architecture} instruction set"
    if missing := [each for each in machine.enabled if each not in (*host().enabled, "neon")]:
        return ", ".join(missing)
    return None if machine.sve_bytes in (0, host().sve_bytes) else f"SVE vectors of {machine.sve_bytes * 8} bits"


def nearest_model() -> Machine:
    """This machine with only a model's instructions, so that code which leaves it can say what it needs."""
    runnable = [model for model in map(machine_for, _MODELS) if not lacking(model)]
    return host().with_instructions_of(runnable[-1]) if runnable else host()


def model_name(machine: Machine) -> str:
    """That of the model whose instructions it has."""
    alike = (
        name
        for name, model in _MODELS.items()
        if replace(machine.with_instructions_of(model), triple=machine.triple) == machine
    )
    return next(alike, machine.name)
