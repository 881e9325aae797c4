"""Loads machine code into the process."""

import ctypes
import ctypes.util
import sys
from functools import cache

import llvmlite.binding as llvm

from tilewright.runtime.locks import at_fork

# A fork waits for another thread's call of LLVM to end. Else the child would find llvmlite's lock held for ever.
_lock = llvm.ffi.lib._lock
at_fork(before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__)

#: The functions of the .ll files that a program calls, with the types of their results and arguments.
SUPPORT = {
    "tw_run": ("void", "ptr, ptr, ptr, i64, i64"),
    "tw_copy": ("void", "ptr, ptr, ptr, i64"),
    "tw_fail": ("void", "ptr, i64"),
    "tw_failed": ("i1", "ptr"),
    "tw_set_mode": ("void", "i64"),
    "tw_flush_denormals": ("i64", ""),
}


@cache
def start_llvm() -> None:
    """Readies LLVM for this machine, and tells it where the system functions that the code calls are."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform == "win32":
        llvm.load_library_permanently("ucrtbase.dll")
        functions = ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep
    else:
        system = ctypes.CDLL(None)
        functions = system.sched_yield, system.usleep
        if not hasattr(system, "erfc"):
            llvm.load_library_permanently(ctypes.util.find_library("m"))
    for name, function in zip(("tw_yield", "tw_nap"), functions, strict=True):
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


class Library:
    """The code stays mapped for as long as this lives."""

    def __init__(self, *objects: bytes) -> None:
        start_llvm()
        target = llvm.Target.from_default_triple().create_target_machine(jit=True)
        # The code reaches its constants by short offsets, and llvmlite's memory manager maps them side by side.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target, use_lmm=True)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))


_loaded: dict[bytes, Library] = {}


def load_support(code: bytes) -> Library:
    """It stays for good, and the libraries that are loaded after it can call it."""
    library = _loaded.get(code) or _loaded.setdefault(code, Library(code))  # of two that race, both take the first
    for name in SUPPORT:
        llvm.add_symbol(name, library.address(name))
    return library
