"""A compiled program apart from its weights: machine code, and how to call it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from tilewright.runtime.executable import Entries
from tilewright.targets.sizes import Shapes, evaluator
from tilewright.targets.timing import KernelFacts


def symbol(name: str) -> str:
    return f"tw.{name}"  # no function of the C library has a dot in its name


@dataclass(frozen=True)
class Formulas(Shapes):
    """All else that depends on sizes, as the texts of expressions."""

    arena_bytes: str
    flops: str
    #: Of the main function's kernels. The largest of each counts.
    tasks: list[str]
    scratch_bytes: list[str]


@dataclass(frozen=True)
class Image(Entries):
    """Its numbers are those for one set of sizes."""

    #: Objects, which are loaded together.
    code: tuple[bytes, ...]
    #: The object that holds the functions which the code calls.
    support: bytes
    #: For each entry: the most tasks in any of its kernels, and the scratch memory that each thread needs.
    tasks: dict[str, int]
    scratch_bytes: dict[str, int]
    #: Each result that is written over an argument, with that argument's position.
    updates: list[list[int]]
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
    formulas: Formulas | None = None
    #: The parameters' values.
    sizes: Sequence[int] = ()

    @property
    def fingerprints(self) -> set[str]:
        return {kernel.fingerprint for kernel in self.kernels}

    def at(self, sizes: Mapping[str, int]) -> "Image | None":
        """The same code for other sizes; or None if it has taken something for granted that they break."""
        formulas, value, main = self.formulas, evaluator(sizes), self.main.symbol
        assert formulas
        if (specs := formulas.specs_at(value, self)) is None:
            return None
        arguments, results = specs
        return replace(
            self,
            main=self.main._replace(result_bytes=[x.bytes for x in results], arena_bytes=value(formulas.arena_bytes)),
            arguments=arguments,
            results=results,
            tasks=self.tasks | {main: max(map(value, formulas.tasks), default=1)},
            scratch_bytes=self.scratch_bytes | {main: max(map(value, formulas.scratch_bytes), default=0)},
            flops=value(formulas.flops),
            sizes=[sizes[name] for name in formulas.parameters],
        )

    def with_places(self, respell: Callable[[str], str]) -> "Image":
        calls = [(kernel, respell(place)) for kernel, place in self.calls]
        return replace(self, checks=list(map(respell, self.checks)), calls=calls)

    def to_bytes(self) -> bytes:
        fields = self.to_json() | {"code": list(map(len, self.code)), "support": self.support.hex()}
        fields["formulas"] = self.formulas and vars(self.formulas)
        return json.dumps(fields).encode() + b"\n" + b"".join(self.code)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Image":
        header, _, code = data.partition(b"\n")
        fields = cls.read_fields(json.loads(header))
        fields["kernels"] = [KernelFacts(*each) for each in fields["kernels"]]
        fields["calls"] = [tuple(each) for each in fields["calls"]]
        fields["formulas"] = fields["formulas"] and Formulas(**fields["formulas"])
        pieces = tuple(code[start:end] for start, end in pairwise(accumulate(fields["code"], initial=0)))
        fields["code"], fields["support"] = pieces, bytes.fromhex(fields["support"])
        return cls(**fields)
