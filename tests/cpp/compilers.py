"""The compilers and flags that the C++ must satisfy, and a driver that calls emitted code."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

STRICT = "-Wall -Wextra -Werror"
GCC, CLANG = "g++", "clang++-22"
SANITIZED = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
needs_raja = pytest.mark.skipif("RAJA_DIR" not in os.environ, reason="needs RAJA_DIR")
# It reads each array from the file of that number, into memory of just its size, and writes it back after two calls.
DRIVER = r"""
#include "model.hpp"
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>
struct Array {
    std::vector<char> bytes;
    template <class T> operator T*() { return reinterpret_cast<T*>(bytes.data()); }
};
int main(int, char** words) {
    std::vector<Array> t;
    for (std::size_t size : std::vector<std::size_t>{SIZES}) {
        std::FILE* file = std::fopen(std::to_string(t.size()).c_str(), "rb");
        t.push_back({std::vector<char>(size)});
        if (std::fread(t.back().bytes.data(), 1, size, file) != size) std::abort();
        std::fclose(file);
    }
    const int threads = std::atoi(words[1]);
    model::Weights weights;
    model::Status status = weights.load("model.weights");
    std::vector<char> workspace(model::workspace_bytes(threads SHAPE) + 1);
    for (int call = 0; call < 2 && status.ok(); ++call)
        status = model::run(weights, workspace.data() + 1, workspace.size() - 1, ARGUMENTS, threads SHAPE);
    for (std::size_t n = 0; n < t.size(); ++n) {
        std::FILE* file = std::fopen(std::to_string(n).c_str(), "wb");
        std::fwrite(t[n].bytes.data(), 1, t[n].bytes.size(), file);
        std::fclose(file);
    }
    return status.ok() ? 0 : (std::puts(status.message()), 3);
}
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not done.returncode, (done.stdout + done.stderr)[:4000]
    return done.stdout


def raja_flags():
    folder = Path(os.environ["RAJA_DIR"])
    return f"-isystem {folder}/include -L{folder}/lib -lRAJA -lcamp -ldl"


def build(folder, tensors, compiler=GCC, flags="-O2 -march=native -fopenmp", sizes=()):
    """``tensors`` are like the inputs and then the outputs."""
    source = DRIVER.replace("SIZES", ", ".join(str(each.nbytes) for each in tensors))
    source = source.replace("ARGUMENTS", ", ".join(f"t[{n}]" for n in range(len(tensors))))
    (folder / "main.cpp").write_text(source.replace("SHAPE", f", {{{', '.join(map(str, sizes))}}}" * bool(sizes)))
    run([tool(compiler), "-std=c++17", "main.cpp", "model.cpp", *f"{STRICT} {flags}".split()], folder)


def call(folder, tensors, threads=2):
    """The tensors afterwards, or the error's text."""
    for number, each in enumerate(tensors):
        each.detach().contiguous().view(-1).view(torch.uint8).numpy().tofile(folder / str(number))
    done = subprocess.run([folder / "a.out", str(threads)], cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 3) and not done.stderr, done.stderr[:4000]
    read = (torch.from_numpy(np.fromfile(folder / str(number), np.uint8)) for number in range(len(tensors)))
    return done.stdout.strip() or [raw.view(x.dtype).view(x.shape) for raw, x in zip(read, tensors, strict=True)]
