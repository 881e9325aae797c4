"""The table from TTNN ops to the kernels that ttnn runs for them.

A row takes a `Site`, the op's operands as buffers, and its settings by keyword. It raises `Refusal` if ttnn would
reject the places that the buffers have, or if what ttnn would then allocate is not known. It never refuses tensors
that are all in DRAM. `benchmarks/calibrate_l1.py` compares each row with the real library.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from xdsl.ir import SSAValue

from tilewright.dtypes import Shape
from tilewright.graph.rewrite import OpTable
from tilewright.ir import shapes
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp
from tilewright.ir.ttnn import DRAM, Place, held_of
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.buffers import RESULT, Buffer, DeviceLaunch, l1_capacity

_F = TypeVar("_F", bound=Callable[..., Any])
DEMANDS = OpTable[list[DeviceLaunch]]()
#: For the ops that can shard their results: the shards that suit them, or None. The arguments are a row's.
SHARDS = OpTable[Place | None]()
shards = SHARDS.on
_JUDGE_SHARDS: set[type[TableOp]] = set()
UNKNOWN = "unknown"


class Refusal(Exception):
    """Its text is the reason, which the report shows."""


class Site(NamedTuple):
    """An op, with a place for each tensor. A tensor that is absent or on the host is None."""

    op: type[TableOp]
    operands: tuple[Any, ...]
    out: Any
    settings: tuple[tuple[str, Any], ...]
    chip: Chip

    def kernels(self) -> list[DeviceLaunch]:
        if self.op not in _JUDGE_SHARDS:
            require_interleaved(*self.buffers)
        return DEMANDS[self.op](self, *self.operands, **dict(self.settings))

    def shards(self) -> Place | None:
        return SHARDS[self.op](self, *self.operands, **dict(self.settings)) if self.op in SHARDS else None

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each in (*self.operands, self.out) if each]

    def with_settings(self, **settings: Any) -> "Site":
        return self._replace(settings=tuple((dict(self.settings) | settings).items()))

    def placed(self, operands: Sequence[Place], out: Place) -> "Site":
        moved = tuple(each and each.at(place) for each, place in zip(self.operands, operands, strict=True))
        return self._replace(operands=moved, out=self.out and self.out.at(out))


def as_buffer(name: int | str, value: SSAValue | None) -> Buffer | None:
    held = None if value is None else held_of(value)
    return held and Buffer(name, spec_of(value).shape, held)  # type: ignore[arg-type]


def site_of(op: TableOp, chip: Chip) -> Site:
    operands = tuple(as_buffer(*each) for each in enumerate(op.arguments))
    return Site(type(op), operands, as_buffer(RESULT, op.results[0]), tuple(op.settings.items()), chip)


def demands(*ops: type[TableOp], judges_shards: bool = False) -> Callable[[_F], _F]:
    """Sharded tensors are refused before the row is asked, unless it ``judges_shards`` itself."""
    _JUDGE_SHARDS.update(ops if judges_shards else ())
    return DEMANDS.on(*ops)


def swapped(shape: Shape, first: int, second: int) -> tuple[int, ...]:
    return shapes.with_size(shapes.with_size(shape, first, shape[second]), second, shape[first])


def require_interleaved(*buffers: Buffer | None) -> None:
    if any(each and each.place.is_sharded for each in buffers):
        raise Refusal("it does not work on shards")


def require_dram(reason: str, *buffers: Buffer | None) -> None:
    if any(each and each.place != DRAM for each in buffers):
        raise Refusal(reason)


def unknown(site: Site) -> list[DeviceLaunch]:
    """For a call whose scratch cannot be predicted. It gets all of L1, and so runs as it would with no plan."""
    require_dram("what ttnn allocates for it cannot be predicted, so it has L1 to itself", *site.buffers)
    return [DeviceLaunch(UNKNOWN, tuple(filter(None, site.operands)), site.out, l1_capacity(site.chip))]
