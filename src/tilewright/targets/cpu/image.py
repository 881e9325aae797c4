"""A compiled program apart from its weights: machine code, and how to call it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from tilewright.dtypes import BY_NAME, Spec
from tilewright.runtime.executable import Entries, Entry, Preparation
from tilewright.targets.timing import KernelFacts


def symbol(name: str) -> str:
    return f"tw.{name}"  # no function of the C library has a dot in its name


class Formulas(NamedTuple):
    """For code that takes its sizes at run time: what depends on them, as the texts of expressions."""

    #: In the order in which the code takes their values.
    parameters: list[str]
    #: What the code has taken for granted.
    conditions: list[str]
    #: The shapes. One that is fixed is left empty.
    arguments: list[list[str]]
    results: list[list[str]]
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
        from tilewright.ir.parameters.evaluator import Evaluator
        from tilewright.ir.parameters.expression import parse

        formulas = self.formulas
        assert formulas
        evaluate, main = Evaluator(sizes), self.main.symbol

        def value(text: str) -> int:
            return evaluate(parse(text, is_ours=True))  # type: ignore[no-any-return]

        def specs(old: list[Spec], shapes: list[list[str]]) -> list[Spec]:
            pairs = zip(old, shapes, strict=True)
            return [Spec(tuple(map(value, shape)), spec.dtype) if shape else spec for spec, shape in pairs]

        try:
            if not all(map(value, formulas.conditions)):
                return None
        except ValueError:
            return None
        results = specs(self.results, formulas.results)
        return replace(
            self,
            main=self.main._replace(result_bytes=[x.bytes for x in results], arena_bytes=value(formulas.arena_bytes)),
            arguments=specs(self.arguments, formulas.arguments),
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
        fields["formulas"] = fields["formulas"] and Formulas(*fields["formulas"])
        pieces = tuple(code[start:end] for start, end in pairwise(accumulate(fields["code"], initial=0)))
        return cls(**fields | {"code": pieces, "support": bytes.fromhex(fields["support"])})
