"""A sparse tensor that the model holds is a weight for each of its parts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, call, methodcaller, ne
from typing import Any, NamedTuple, Self

import torch

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.sparse.stand_ins import Parts, from_parts, with_parts
from tilewright.runtime import sparse
from tilewright.runtime.arrays import as_torch, dense, is_torch
from tilewright.runtime.formats import NAMES, Format

_TYPE = attrgetter("shape", "dtype")


def _following(get: Callable[[Any], Any], cut: Callable[[Any], Any] = torch.Tensor.detach) -> Callable[[Any], Any]:
    """Torch makes a new view each time that it is asked. The same object shows quickly that a weight has not moved."""
    last: tuple[Any, Any] | None = None

    def part_of(whole: Any) -> Any:
        nonlocal last
        view, known = get(whole), last
        if known is None or not view.is_set_to(known[0]):
            last = known = view.detach(), cut(view)
        return known[1]

    return part_of


def _getter(whole: Any, form: Format, number: int, part: Any) -> Callable[[Any], Any]:
    """What gives that part of any such tensor with as many entries."""
    if form.name == "coo" and not number:
        return lambda _: part
    if not is_torch(whole):
        if form.name == "coo" and number <= whole.ndim:
            return lambda x: x.coords[number - 1]
        return attrgetter("data" if form.name == "coo" else ("indptr", "indices", "data")[number])
    if form.name != "coo":
        names = ("crow_indices", "col_indices") if form.name in ("csr", "bsr") else ("ccol_indices", "row_indices")
        return _following(methodcaller((*names, "values")[number]))
    if number > whole.sparse_dim():
        return _following(torch.Tensor._values)
    return _following(torch.Tensor._indices, lambda indices: indices[number - 1])


class Part(NamedTuple):
    whole: Any
    name: str
    #: As it is now.
    tensor: torch.Tensor
    get: Callable[[Any], Any]

    def finder(self, find_whole: Callable[[], Any]) -> Callable[[], Any]:
        get = self.get
        return lambda: get(find_whole())


class SparseWeight(NamedTuple):
    form: Format
    shape: Shape
    #: With no entries, its coordinates and values are constants with room for one.
    parts: Sequence[Part]
    is_empty: bool
    is_coalesced: bool

    @classmethod
    def of(cls, whole: Any) -> Self:
        if not is_torch(whole) and whole.format not in NAMES:
            raise UnsupportedError(f"the model holds a SciPy array in {whole.format.upper()} format; keep its tocsr()")
        form, parts = sparse.format_of(whole), list[Part]()
        found = sparse.reader(form.library, form.name)(whole)
        if len({len(x) for x in found[1:]}) > 1 or (not len(found[-1]) and found[0][-1]):
            raise UnsupportedError("the model holds a sparse tensor whose indices do not fit its number of values")
        for number, (name, x) in enumerate(zip(form.part_names(whole.ndim), found, strict=True)):
            get = _getter(whole, form, number, x)
            if not len(x):
                get = partial(lambda constant, _: constant, x := sparse.padded(x, 1))
            parts.append(Part(whole, name, x.detach() if is_torch(x) else as_torch(dense(x)), get))
        is_coalesced = is_torch(whole) and (form.name != "coo" or whole.is_coalesced())
        return cls(form, tuple(whole.shape), parts, not len(found[-1]), is_coalesced)

    def stand_in(self, parts: Sequence[torch.Tensor], recorder: Any) -> torch.Tensor:
        """``parts`` are the stand-ins of its own."""

        def as_torch_has_them() -> Sequence[torch.Tensor]:
            return [torch.stack([*parts[1:-1]]), parts[-1]] if self.form.name == "coo" else parts

        x = from_parts(self.form, self.shape, parts, recorder, is_weight=True)
        return x if self.is_empty else with_parts(x, Parts(as_torch_has_them, self.is_coalesced))


def _facts(x: Any) -> Any:
    """All that a trace depends on."""
    if not is_torch(x):
        return type(x), x.shape, *map(_TYPE, sparse.reader("", x.format)(x))
    if (layout := x.layout) is torch.sparse_coo:
        return layout, x.shape, x.is_coalesced(), _TYPE(x._values())
    positions = x.crow_indices() if layout in (torch.sparse_csr, torch.sparse_bsr) else x.ccol_indices()
    return layout, x.shape, positions.dtype, _TYPE(x.values())


class SparseGuard:
    """A sparse tensor may give way to another of its format, with as many entries. Names that were tied stay so."""

    def __init__(self, finders: Sequence[Sequence[tuple[Callable[[], Any], str]]]) -> None:
        """Each tensor has a finder for each of its names."""
        self._finders, self._names = [each[0][0] for each in finders], [each[0][1] for each in finders]
        self._ties = [(each[0][0], find, name) for each in finders for find, name in each[1:]]
        self._facts = self._read()

    def _read(self) -> list[Any]:
        return list(map(_facts, map(call, self._finders)))

    def change(self) -> str | None:
        if (now := self._read()) != self._facts:
            return next(compress(self._names, map(ne, now, self._facts)))
        return next((name for first, other, name in self._ties if first() is not other()), None) if self._ties else None
