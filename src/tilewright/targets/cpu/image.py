"""A compiled program apart from its weights: machine code, and how to call it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from tilewright.dtypes import BY_NAME, Spec

#: The check that fails where only a convolution's direct sums would be accurate.
NEEDS_DIRECT_SUMS = "a convolution by Winograd's method met an infinity, a NaN or a value far above its neighbours"


class Entry(NamedTuple):
    """A native function of its arguments' buffers, its results' buffers and an arena."""

    symbol: str
    #: Equal for functions that compute the same bytes, in whichever program they are.
    fingerprint: str
    result_bytes: list[int]
    arena_bytes: int
    #: The most tasks in any of its kernels.
    tasks: int
    #: The multiplications and additions of its sums of products.
    flops: int


class Kernel(NamedTuple):
    name: str
    #: Equal for kernels that compute the same, however they are scheduled. A procedure has none.
    fingerprint: str
    #: What it works on, such as ``128x768 / 3072`` for a product that sums 3,072 terms.
    extents: str
    flops: int
    #: What one call must read and write.
    bytes: int


class Preparation(NamedTuple):
    """A call that turns some weights into arguments of the main function."""

    entry: Entry
    sources: list[int]
    #: For each such argument, its position and which result it is.
    targets: list[list[int]]


@dataclass(frozen=True)
class Image:
    #: Objects, which are loaded together.
    code: tuple[bytes, ...]
    #: The object that holds the functions which the code calls.
    support: bytes
    main: Entry
    #: Whether the main function reads each of its arguments.
    used: list[bool]
    #: The types of the TTIR function.
    arguments: list[Spec]
    results: list[Spec]
    #: Each result that is written over an argument, with that argument's position.
    updates: list[list[int]]
    preparations: list[Preparation]
    scratch_bytes: int
    checks: list[str]
    kernels: list[Kernel]
    #: For each call of a kernel in the program's text: the kernel's position, and the module that it came from.
    calls: list[tuple[int, str]]
    #: Each kernel's fingerprint, and those that they had before their schedules changed the packing.
    fingerprints: list[str]
    #: Whether the time of a call may depend on its values.
    has_loops: bool

    def with_places(self, respell: Callable[[str], str]) -> "Image":
        calls = [(kernel, respell(place)) for kernel, place in self.calls]
        return replace(self, checks=list(map(respell, self.checks)), calls=calls)

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"code": list(map(len, self.code)), "support": self.support.hex()}
        for key in ("arguments", "results"):
            fields[key] = [[spec.shape, spec.dtype.name] for spec in getattr(self, key)]
        return json.dumps(fields).encode() + b"\n" + b"".join(self.code)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Image":
        header, _, code = data.partition(b"\n")
        fields = json.loads(header)
        fields["main"] = Entry(*fields["main"])
        for key in ("arguments", "results"):
            fields[key] = [Spec(tuple(shape), BY_NAME[dtype]) for shape, dtype in fields[key]]
        fields["preparations"] = [Preparation(Entry(*entry), *rest) for entry, *rest in fields["preparations"]]
        fields["kernels"] = [Kernel(*each) for each in fields["kernels"]]
        fields["calls"] = [tuple(each) for each in fields["calls"]]
        pieces = tuple(code[start:end] for start, end in pairwise(accumulate(fields["code"], initial=0)))
        return cls(**fields | {"code": pieces, "support": bytes.fromhex(fields["support"])})
