"""Builds C++ with the system's compiler, as a library for this process."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.errors import DeviceError

_OTHERWISE = 'or pass device="sim", which runs the same loops with no C++'
_MOST_LINES = 60


def _program(command: str, what: str, hint: str) -> list[str]:
    words = shlex.split(command)
    if not words or not (found := shutil.which(words[0])):
        raise DeviceError(f"{what}, and {command} was not found\n  hint: {hint}; {_OTHERWISE}")
    return [found, *words[1:]]


def _run(command: Sequence[str], folder: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        said = "\n".join(done.stdout.splitlines()[:_MOST_LINES])
        raise DeviceError(f"the C++ could not be built. {shlex.join(command)} said:\n{said}")
    return done.stdout


@cache
def _version(*compiler: str) -> str:
    return _run([*compiler, "--version"])


class Toolchain:
    """As the environment has it now."""

    def __init__(self, target: str) -> None:
        hint = "install g++ or clang++ (as with `apt install g++`), or name a compiler in CXX"
        self._compiler = _program(os.environ.get("CXX") or "c++", "a call builds the program's C++", hint)
        self._flags, self._raja = os.environ.get("CXXFLAGS", ""), ""
        if target == "raja":
            if not (folder := os.environ.get("RAJA_DIR")) or not os.path.isdir(folder):
                hint = "build it from github.com/LLNL/RAJA, and set RAJA_DIR to where it is installed"
                problem = f"RAJA_DIR is {folder}, which is not a folder" if folder else "RAJA_DIR is not set"
                raise DeviceError(f"a call needs RAJA, and {problem}\n  hint: {hint}; {_OTHERWISE}")
            self._raja = os.path.abspath(folder)
            self._cmake = _program("cmake", "RAJA is found through CMake", "install it (as with `pip install cmake`)")

    @property
    def identity(self) -> str:
        configs = sorted(Path(self._raja).glob("**/[rR][aA][jJ][aA]*onfig*.cmake")) if self._raja else []
        return repr((self._compiler, _version(*self._compiler), self._flags, [(x, x.stat().st_mtime) for x in configs]))

    def _commands(self) -> list[list[str]]:
        if not self._raja:
            flags = "-std=c++17 -O2 -march=native -fopenmp -shared -fPIC model.cpp -o libmodel.so"
            return [[*self._compiler, *flags.split(), *shlex.split(self._flags)]]
        settings = {"RAJA_DIR": self._raja, "CMAKE_PREFIX_PATH": self._raja, "BUILD_SHARED_LIBS": "ON"}
        settings |= {"CMAKE_CXX_COMPILER": ";".join(self._compiler), "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG"}
        return [[*self._cmake, ".", *(f"-D{key}={x}" for key, x in settings.items())], [*self._cmake, "--build", "."]]

    def build(self, files: Mapping[str, str]) -> bytes:
        with tempfile.TemporaryDirectory() as name:
            for file, text in files.items():
                Path(name, file).write_text(text + "\n")
            for command in self._commands():
                _run(command, Path(name))
            return next(each for each in Path(name).glob("libmodel.*")).read_bytes()


@cache
def entry_of(library: bytes) -> Any:
    """A library that OpenMP's threads have run is never unloaded."""
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "libmodel.so")).write_bytes(library)
        try:
            entry = ctypes.CDLL(str(path)).tw_call
        except OSError as error:
            raise DeviceError(f"the C++ was built, and cannot be loaded: {error}") from None
    entry.argtypes = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_int64
    return entry
