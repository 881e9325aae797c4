"""LLVM text to machine code.

Only the code generator runs. The kernels arrive vectorized, unrolled and hoisted, so the optimizer would add compile
time and no speed.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import UnsupportedError
from tilewright.runtime.locks import ForkSafeLock
from tilewright.targets.cpu.machine import Machine, host
from tilewright.targets.cpu.native import start_llvm

# The loader forgets to reserve room for the addresses of the outside functions that are called. Aligning adds a page.
_WRITABLE = "@tw_writable = internal global i64 1, align 4096"
_SWITCH_SECONDS = 2e-4
#: For each compile that is running, the interval to go back to.
_intervals, _switch_lock = list[float](), ForkSafeLock()


@cache
def _target(machine: Machine) -> Any:
    start_llvm()
    if machine.architecture != host().architecture:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    # In the JIT's own code model each constant needs its address built first, which doubles the cost of a polynomial.
    model = {"reloc": "pic", "codemodel": "small"}
    return target.create_target_machine(cpu=machine.name, features=machine.features, opt=2, **model)


def _parsed(text: str, context: Any = None) -> Any:
    module = llvm.parse_assembly(text, context or llvm.create_context())
    module.verify()
    return module


def assembly(text: str, machine: Machine) -> str:
    return str(_target(machine).emit_assembly(_parsed(text)))


def object_code(text: str, machine: Machine) -> bytes:
    return _linkable(_target(machine).emit_object(_parsed(f"{text}\n{_WRITABLE}")), machine)


@contextmanager
def switching_often() -> Iterator[None]:
    """LLVM's thread needs Python's lock for a moment between its calls, and would wait 5 ms for it each time."""
    with _switch_lock:
        _intervals.append(_intervals[0] if _intervals else sys.getswitchinterval())
        sys.setswitchinterval(min(_intervals[0], _SWITCH_SECONDS))
    try:
        yield
    finally:
        with _switch_lock:
            before = _intervals.pop()
            if not _intervals:
                sys.setswitchinterval(before + 5e-7)  # Python rounds it down to microseconds


def begin_object_code(text: str, machine: Machine, worker: ThreadPoolExecutor) -> Callable[[], bytes]:
    """LLVM works on that thread, and needs no lock of Python's. The function waits for it."""
    with suppress(RuntimeError):  # the system has no more threads, or Python is exiting
        return worker.submit(object_code, text, machine).result
    return partial(object_code, text, machine)


def _linkable(code: bytes, machine: Machine) -> bytes:
    # LLVM ends the process when it cannot link a symbol, and a CPU with no f16 conversions needs these from a library.
    for name in ("__extendhfsf2", "__truncsfhf2"):
        if name.encode() in code and not llvm.address_of_symbol(name):
            raise UnsupportedError(f"this CPU ({machine.name}) has no instructions to convert float16")
    return code


def _export(module: Any, names: Mapping[str, str]) -> None:
    for function in module.functions:
        if function.name in names:
            function.name = names[function.name]
        elif not function.is_declaration:
            function.linkage = "internal"


def linkable_object(
    support: str, programs: Mapping[str, str], main: str, machine: Machine, names: Mapping[str, str]
) -> bytes:
    """For a linker. Each program's function ``main`` is exported under its key, and ``names`` renames the support's.

    The other functions are hidden, or dropped if nothing calls them.
    """
    target, module = _target(machine), _parsed(support, context := llvm.create_context())
    for name, text in programs.items():
        _export(program := _parsed(text, context), {main: name})
        module.link_in(program)
    _export(module, {**names, **{name: name for name in programs}})
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return object_code(str(module), machine)
