"""The sparse formats that torch and SciPy have, each as an `Encoding`."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from tilewright.dtypes import DType, Shape, Size, Spec
from tilewright.runtime.encoding import COMPRESSED, DENSE, Encoding, Level

TORCH, SCIPY, SCIPY_MATRIX = "torch", "scipy", "scipy.spmatrix"
_TRANSPOSES = {"csr": "csc", "csc": "csr", "bsr": "bsc", "bsc": "bsr", "coo": "coo"}
NAMES = tuple(_TRANSPOSES)


@dataclass(frozen=True)
class Format:
    #: One of `NAMES`.
    name: str
    #: The width of its indices: 32 or 64.
    bits: int = 64
    block: Shape = ()
    #: How many of the last dimensions each entry holds whole, as in torch's hybrid tensors.
    dense_dims: int = 0
    #: Which gives a result its class. With none, that is torch if the call passed torch tensors, and otherwise SciPy.
    library: str = ""
    #: Whether its entries are known to be sorted, and each there only once. An argument's are not.
    is_canonical: bool = False

    def encoding(self, rank: int) -> Encoding:
        order = list(range(rank - self.dense_dims))[:: -1 if self.name in ("csc", "bsc") else 1]
        levels = (Encoding.coordinates if self.name == "coo" else Encoding.compressed)(order).levels
        if self.block:
            within = (Level(dim, DENSE, size, is_within=True) for dim, size in enumerate(self.block))
            levels = *(each._replace(block=self.block[each.dim]) for each in levels), *within
        made = Encoding((*levels, *(Level(dim, DENSE) for dim in range(len(order), rank))), self.bits, self.bits)
        return made if self.is_canonical else made.loose

    def entry_shape(self, shape: Shape) -> Shape:
        return *self.block, *shape[len(shape) - self.dense_dims :]

    def part_names(self, rank: int) -> list[str]:
        several = [f"coordinates_{dim}" for dim in range(rank - self.dense_dims)]
        return ["positions", *(several if self.name == "coo" else ["coordinates"]), "values"]

    def part_specs(self, shape: Shape, dtype: DType, entries: Size) -> list[Spec]:
        """As a call passes them: unlike the encoding's, the values have a row for each entry."""
        *indices, _ = self.encoding(len(shape)).parts(shape, dtype, entries)
        return [*indices, Spec((entries, *self.entry_shape(shape)), dtype)]

    @property
    def transposed(self) -> Self:
        return replace(self, name=_TRANSPOSES[self.name], block=self.block[::-1])

    def structure(self, shape: Shape) -> list[Any]:
        """That of a container of its parts. Parametric sizes are formulas, as in any result."""
        header, names = asdict(self) | {"block": list(self.block), "shape": list(shape)}, self.part_names(len(shape))
        return ["sparse", header, names, [["tensor"] for _ in names]]

    @classmethod
    def from_structure(cls, structure: list[Any]) -> tuple[Self, Shape]:
        header = structure[1] | {"block": tuple(structure[1]["block"])}
        shape = tuple(header.pop("shape"))
        return cls(**header), shape


def nearest_format(encoding: Encoding) -> Format:
    """Of those that both libraries have. It is COO unless the encoding is CSR, CSC or BSR."""
    bits = 32 if {encoding.position_bits, encoding.coordinate_bits} <= {8, 16, 32} else 64
    kinds, first = [each.kind for each in encoding.levels], encoding.levels[0]
    block = tuple(each.block for each in sorted(encoding.levels) if each.is_within)
    if encoding.rank == 2 and kinds == [DENSE, COMPRESSED]:
        return Format("csc" if first.dim else "csr", bits)
    if encoding.rank == len(block) == 2 and kinds == [DENSE, COMPRESSED, DENSE, DENSE] and not first.dim:
        return Format("bsr", bits, block)
    return Format("coo", bits)
