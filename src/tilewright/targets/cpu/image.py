"""A compiled program apart from its weights: machine code, and how to call it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from tilewright.dtypes import BY_NAME, Spec
from tilewright.runtime.executable import Entries, Entry, Preparation
from tilewright.targets.timing import KernelFacts


def symbol(name: str) -> str:
    return f"tw.{name}"  # no function of the C library has a dot in its name


@dataclass(frozen=True)
class Image(Entries):
    #: Objects, which are loaded together.
    code: tuple[bytes, ...]
    #: The object that holds the functions which the code calls.
    support: bytes
    #: For each entry, the most tasks in any of its kernels.
    tasks: dict[str, int]
    #: Each result that is written over an argument, with that argument's position.
    updates: list[list[int]]
    scratch_bytes: int
    #: The message of each check. A failure's status is its position, counted from 1.
    checks: list[str]
    #: As for `Timed`.
    kernels: list[KernelFacts]
    calls: list[tuple[int, str]]
    flops: int
    #: Whether the time of a call may depend on its values.
    has_loops: bool
    #: Whether a call may stop with `Status.INEXACT`.
    may_be_inexact: bool

    @property
    def fingerprints(self) -> set[str]:
        return {kernel.fingerprint for kernel in self.kernels}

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
        fields["kernels"] = [KernelFacts(*each) for each in fields["kernels"]]
        fields["calls"] = [tuple(each) for each in fields["calls"]]
        pieces = tuple(code[start:end] for start, end in pairwise(accumulate(fields["code"], initial=0)))
        return cls(**fields | {"code": pieces, "support": bytes.fromhex(fields["support"])})
