"""A program whose file says that some arguments come sharded: a call may pass a list with one tensor for each chip."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from tilewright.api.program import Program
from tilewright.api.specializations import Specializations
from tilewright.errors import CallError
from tilewright.runtime import saved
from tilewright.runtime.arrays import is_tensor
from tilewright.runtime.signature import Signature
from tilewright.runtime.structure import Structure

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.graph.mesh.presharded import Presharded

_MOST_VARIANTS = 4


def has_presharded(source: saved.Saved) -> bool:
    """It reads the text, so that a program whose code is in the cache still loads without the compiler."""
    return "tilewright.presharded" in source.ttir and not source.signature.shapes


def _signature(old: Signature, layout: "Presharded", lists: Collection[int]) -> Signature:
    chips, numbers = math.prod(layout.mesh), count()
    shards: Structure = ["list", "", list(range(chips)), [["tensor"]] * chips]

    def results(node: Structure) -> Structure:
        if node[0] != "tensor":
            return [*node[:3], [*map(results, node[3])]]
        return shards if next(numbers) in layout.results else node

    inputs = [
        (position, replace(each, name=each.name + suffix))
        for position, each in enumerate(old.inputs)
        for suffix in ([f".{chip}" for chip in range(chips)] if position in lists else [""])
    ]
    return replace(
        old,
        parameters={name: shards if n in lists else ["tensor"] for n, name in enumerate(old.parameters)},
        inputs=tuple(each for _, each in inputs),
        results=results(old.results),
        writes=tuple(new for new, (position, _) in enumerate(inputs) if position in old.writes),
        fixed=tuple(new for new, (position, _) in enumerate(inputs) if position in old.fixed),
    )


def _variant(source: saved.Saved, names: Collection[str]) -> "tuple[saved.Saved, ModuleOp]":
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.graph.mesh.presharded import presharded, with_argument_per_chip
    from tilewright.ir.functions import entries
    from tilewright.ir.text import parse_ttir, to_text

    function, signature = entries(parse_ttir(source.ttir))[0], source.signature
    if (layout := presharded(function)) is None:
        raise CallError("the program has no presharded argument, so each must be one tensor")
    tagged = {signature.inputs[position].name: position for position in layout.arguments}
    for name in names:
        if name not in tagged:
            raise CallError(f"{name} is not presharded, so it must be one tensor; these are: {', '.join(tagged)}")
    lists = {tagged[name] for name in names or tagged}
    for position in set(layout.arguments).intersection(signature.writes) - lists:
        raise CallError(f"each chip writes its own {signature.inputs[position].name}, so pass a list of those too")
    module = ModuleOp([with_argument_per_chip(function, layout, lists)])
    return source._replace(ttir=to_text(module, generic=True), signature=_signature(signature, layout, lists)), module


class PreshardedProgram(Program):
    """As it stands, it gives one tensor to every chip, so that what they all hold is held and prepared once."""

    def __init__(self, whole: Program, assemble: "Callable[[saved.Saved, ModuleOp], Program]") -> None:
        super().__init__(whole._source, whole._executable, whole._device, from_torch=whole._from_torch)
        self._assemble, self._variants, self._given_out = (
            assemble,
            Specializations[Program](_MOST_VARIANTS),
            WeakSet[Program](),
        )

    def per_chip(self, *names: str) -> Program:
        """The program that takes a list for each of these presharded arguments, or for all of them."""
        variant = self._variants.get({*names}, lambda: self._assemble(*_variant(self._source, sorted(names))))
        self._given_out.add(variant)
        return variant

    def refresh(self) -> None:
        super().refresh()
        for variant in self._given_out:
            variant.refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        lists = [
            name for name, value in given.items() if isinstance(value, list | tuple) and any(map(is_tensor, value))
        ]
        return self.per_chip(*lists)(*args, **kwargs) if lists else super().__call__(*args, **kwargs)
