"""How a sparse tensor is stored, as MLIR's ``#sparse_tensor.encoding`` spells it.

Its *parts* are flat arrays: the positions and coordinates of each level that has them, in order, and then the values.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

from tilewright.dtypes import BY_NAME, I32, I64, DType, Shape, Size, Spec
from tilewright.errors import UnsupportedError, require

DENSE, COMPRESSED, SINGLETON = "dense", "compressed", "singleton"
POSITIONS, COORDINATES, VALUES = "positions", "coordinates", "values"
_INDEX_TYPES = {0: I64, 8: BY_NAME["ui8"], 16: BY_NAME["ui16"], 32: I32, 64: I64}
_MAP = re.compile(r"map\s*=\s*\(([\w\s,]*)\)\s*->\s*\(((?:[^()]|\([^()]*\))*)\)((?:\s*,\s*\w+\s*=\s*[^,]+)*)")
_LEVEL = re.compile(r"(\w+)(?:\s+(floordiv|mod)\s+(\d+))?\s*:\s*(\w+)\s*(?:\(([\w\s,]*)\)|\[[\d\s,]*\])?")


class Level(NamedTuple):
    dim: int
    kind: str
    #: If the dimension is cut into blocks: their size, and whether this counts within one rather than counts them.
    block: int = 0
    is_within: bool = False
    #: Whether a coordinate comes only once under its parent, and whether those there rise.
    is_unique: bool = True
    is_ordered: bool = True

    def size(self, shape: Shape) -> int:
        return self.block if self.is_within else shape[self.dim] // self.block if self.block else shape[self.dim]

    def __str__(self) -> str:
        index = f"d{self.dim}" + f" {'mod' if self.is_within else 'floordiv'} {self.block}" * bool(self.block)
        lacks = ", ".join(["nonunique"] * (not self.is_unique) + ["nonordered"] * (not self.is_ordered))
        return f"{index} : {self.kind}" + f"({lacks})" * bool(lacks)


def _level(text: str, dims: Sequence[str]) -> Level:
    if not (found := _LEVEL.fullmatch(text.strip())) or found[1] not in dims:
        raise UnsupportedError(f"the level `{text.strip()}` must be a dimension, or one with floordiv or mod")
    name, cut, block, kind, properties = found.groups()
    if kind not in (DENSE, COMPRESSED, SINGLETON):
        raise UnsupportedError(f"a level may be dense, compressed or singleton, and not {kind}")
    lacks = set(re.findall(r"\w+", properties or ""))
    require(lacks <= {"nonunique", "nonordered", "soa"}, f"has a level with the unknown properties {properties}")
    require(not cut or int(block), "has blocks of size 0")
    is_full = kind == DENSE
    flags = is_full or "nonunique" not in lacks, is_full or "nonordered" not in lacks
    return Level(dims.index(name), kind, int(block or 0), cut == "mod", *flags)


@dataclass(frozen=True)
class Encoding:
    levels: tuple[Level, ...]
    #: 0 is the machine's own width.
    position_bits: int = 0
    coordinate_bits: int = 0

    def __post_init__(self) -> None:
        for bits in self.position_bits, self.coordinate_bits:
            require(bits in _INDEX_TYPES, f"needs indices of 8, 16, 32 or 64 bits, not {bits}")
        for dim in range(self.rank):
            cuts = sorted((each.block, each.is_within) for each in self.levels if each.dim == dim)
            is_whole = bool(cuts) and cuts in ([(0, False)], [(cuts[0][0], False), (cuts[0][0], True)])
            require(is_whole, f"needs one level for d{dim}, or a floordiv and a mod by one number")
        for above, level in pairwise((Level(0, DENSE), *self.levels)):
            is_fit = level.kind == DENSE or (level.kind == SINGLETON) != above.is_unique
            require(is_fit, "needs a nonunique level above each singleton level, and above no compressed one")
        require(
            all(x.is_unique or self.levels[n + 1].kind == SINGLETON for n, x in enumerate(self.levels[: self.last])),
            "needs a singleton level below each nonunique one",
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        """What stands between ``#sparse_tensor.encoding<{`` and ``}>``."""
        if not (found := _MAP.fullmatch(text.strip())):
            raise UnsupportedError("an encoding must be of the form `map = (i, j) -> (i : dense, j : compressed)`")
        dims, settings = re.findall(r"\w+", found[1]), dict(re.findall(r"(\w+)\s*=\s*([^,]+)", found[3]))
        widths = [int(settings.pop(name, "0")) for name in ("posWidth", "crdWidth")]
        if settings:
            raise UnsupportedError(f"an encoding's {', '.join(settings)} is not supported")
        made = cls(tuple(_level(each, dims) for each in re.split(r",(?![^(\[]*[)\]])", found[2])), *widths)
        require(made.rank == len(dims), f"needs a level for {dims[-1]}")
        return made

    def __str__(self) -> str:
        dims, widths = ", ".join(f"d{dim}" for dim in range(self.rank)), (self.position_bits, self.coordinate_bits)
        given = (f", {name} = {bits}" for name, bits in zip(("posWidth", "crdWidth"), widths, strict=True) if bits)
        return f"map = ({dims}) -> ({', '.join(map(str, self.levels))}){''.join(given)}"

    @classmethod
    def compressed(cls, order: Sequence[int], bits: int = 0) -> Self:
        """CSR for the order ``(0, 1)``, and CSC for ``(1, 0)``."""
        return cls((*(Level(dim, DENSE) for dim in order[:-1]), Level(order[-1], COMPRESSED)), bits, bits)

    @classmethod
    def coordinates(cls, order: Sequence[int], bits: int = 0) -> Self:
        """COO, sorted in that order of the dimensions."""
        kinds = COMPRESSED, *[SINGLETON] * (len(order) - 1)
        levels = (Level(dim, kind, is_unique=dim == order[-1]) for dim, kind in zip(order, kinds, strict=True))
        return cls(tuple(levels), bits, bits)

    @classmethod
    def narrowest(cls, levels: tuple[Level, ...], shape: Shape) -> Self:
        """With coordinates of 16 bits if they will do, and otherwise 32."""
        return cls(levels, 32, 16 if all(x.kind == DENSE or x.size(shape) <= 1 << 16 for x in levels) else 32)

    @property
    def rank(self) -> int:
        return max(each.dim for each in self.levels) + 1

    @property
    def last(self) -> int:
        """The number of the last level that is not dense, or -1."""
        return max((number for number, each in enumerate(self.levels) if each.kind != DENSE), default=-1)

    def _with_order(self, holds: bool) -> Self:
        levels = (
            x if x.kind == DENSE else x._replace(is_ordered=holds, is_unique=holds if n == self.last else x.is_unique)
            for n, x in enumerate(self.levels)
        )
        return replace(self, levels=tuple(levels))

    @property
    def canonical(self) -> Self:
        """With its entries sorted, and each only once."""
        return self._with_order(True)

    @property
    def loose(self) -> Self:
        """With its entries in any order. Those that repeat add up."""
        return self._with_order(False)

    def permuted(self, permutation: Sequence[int]) -> Self:
        """For the same parts, seen as the tensor whose dimensions are those."""
        return replace(self, levels=tuple(each._replace(dim=permutation.index(each.dim)) for each in self.levels))

    def require_fit(self, shape: Shape) -> None:
        require(len(shape) == self.rank, f"has an encoding of rank {self.rank} for the shape {list(shape)}")
        for level in self.levels:
            is_whole = not level.block or shape[level.dim] % level.block == 0
            require(is_whole, f"has blocks of {level.block}, which do not divide {shape[level.dim]}")
            most = self.index_type(COORDINATES).highest
            is_narrow = level.kind != DENSE and self.coordinate_bits in (8, 16) and level.size(shape) - 1 > most
            require(not is_narrow, f"has coordinates of {self.coordinate_bits} bits for a size of {level.size(shape)}")

    def index_type(self, role: str) -> DType:
        return _INDEX_TYPES[self.position_bits if role == POSITIONS else self.coordinate_bits]

    @property
    def roles(self) -> list[tuple[str, int]]:
        """What each part holds, and for which level. The values count as a level of their own."""
        kinds = {DENSE: (), COMPRESSED: (POSITIONS, COORDINATES), SINGLETON: (COORDINATES,)}
        found = [(role, number) for number, level in enumerate(self.levels) for role in kinds[level.kind]]
        return [*found, (VALUES, len(self.levels))]

    def entry_size(self, shape: Shape) -> int:
        """How many values the dense levels at the end hold for each entry, as in a block."""
        return math.prod(each.size(shape) for each in self.levels[self.last + 1 :])

    def parts(self, shape: Shape, dtype: DType, entries: Size) -> Iterator[Spec]:
        """Their types, with room for so many entries."""
        parents: Size = 1
        for level in self.levels:
            if level.kind == COMPRESSED:
                yield Spec((parents + 1,), self.index_type(POSITIONS))
            if level.kind != DENSE:
                yield Spec((entries,), self.index_type(COORDINATES))
            parents = parents * level.size(shape) if level.kind == DENSE else entries
        yield Spec((parents,), dtype)
