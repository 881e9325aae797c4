"""Measures this machine's limits: f32 operations a second, with nothing but fused multiply-adds, and bytes read."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from tilewright.dtypes import F32
from tilewright.runtime import memory
from tilewright.targets.cpu.codegen import object_code
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.native import Library

_CHAINS = 12  # enough independent sums to fill two pipelines of any current core
_STEPS = 1 << 22
_ROUNDS = 12
_BEYOND_CACHES = 1 << 28


def _loop(machine: Machine, *, reads: bool) -> str:
    """``spin(data, steps)``. If it ``reads``, each chain takes a new vector of the data at each step."""
    vector, chains = f"<{machine.lanes(F32)} x float>", range(_CHAINS)
    fetches = (
        f"%at{n} = getelementptr [{_CHAINS} x {vector}], ptr %data, i64 %step, i64 {n}\n"
        f"%x{n} = load {vector}, ptr %at{n}, align 4"
        for n in chains
    )
    factors = [f"{vector} %x{n if reads else ''}" for n in chains]
    lines = [
        f"define void @spin(ptr %data, i64 %steps) {machine.function_attributes} {{",
        f"start:\n%x = load volatile {vector}, ptr %data, align 4",
        *(f"%first{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
        "br label %loop\nloop:\n%step = phi i64 [0, %start], [%next, %loop]",
        *(f"%sum{n} = phi {vector} [%first{n}, %start], [%more{n}, %loop]" for n in chains),
        *(fetches if reads else []),
        *(f"%more{n} = call {vector} @llvm.fmuladd({vector} %x, {factors[n]}, {vector} %sum{n})" for n in chains),
        "%next = add i64 %step, 1\n%done = icmp eq i64 %next, %steps\nbr i1 %done, label %end, label %loop\nend:",
        *(f"store volatile {vector} %more{n}, ptr %data, align 4" for n in chains),
        "ret void\n}",
    ]
    return "\n".join(lines)


def _steps_a_second(machine: Machine, threads: int, steps: int, *, reads: bool) -> float:
    library = Library(object_code(_loop(machine, reads=reads), machine))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("spin"))
    arrays = [memory.allocate((steps if reads else 1) * _CHAINS * machine.vector_bytes) for _ in range(threads)]
    for array in arrays:
        array.fill(0)  # pages that were never written are all one page
    fastest = float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            list(pool.map(lambda array: spin(array.ctypes.data, steps), arrays))
            fastest = min(fastest, time.perf_counter() - start)
    return threads * steps / fastest


def peak_flops(machine: Machine, threads: int) -> float:
    return 2 * machine.lanes(F32) * _CHAINS * _steps_a_second(machine, threads, _STEPS, reads=False)


def memory_speed(machine: Machine, threads: int) -> float:
    memory.require(_BEYOND_CACHES, "measuring the speed of memory")
    step = _CHAINS * machine.vector_bytes
    return step * _steps_a_second(machine, threads, _BEYOND_CACHES // threads // step, reads=True)
