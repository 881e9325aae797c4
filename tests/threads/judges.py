"""What outside tools say of a program's kernels."""

from lavapipe import validate
from oracle import assert_matches_torch
from threads.llvm import additions


def kernels_of(program):
    parts = getattr(program._artifact, "code", [program._artifact])
    return [kernel for each in parts if hasattr(each, "arch") for kernel in each.image.code]


def assert_accepted(program):
    for kernel in kernels_of(program):
        if kernel.binary:
            validate(kernel.binary)
        else:
            assert additions(kernel.text) == []


def assert_right(options, model, *args, **tolerances):
    assert_accepted(program := assert_matches_torch(model, *args, options=options, **tolerances))
    return program
