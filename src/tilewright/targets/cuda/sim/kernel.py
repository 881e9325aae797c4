"""Runs one launch of a kernel. Many blocks go through each op together, as the first dimension of its arrays."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from tilewright.ir.definition import settings_of
from tilewright.runtime.arrays import Array
from tilewright.targets.cuda.gpus import has_dependent_launch
from tilewright.targets.cuda.sim.arithmetic import ATOMICS, ELEMENTWISE, to_tf32
from tilewright.targets.cuda.sim.memory import WAIT, Accesses, Buffer, Token
from tilewright.targets.cuda.tile_ir.ops import name_of
from tilewright.targets.cuda.tile_ir.text import from_bits, parse_entry
from tilewright.targets.cuda.tile_ir.types import Tile, dtype_named, type_of
from tilewright.targets.gpu.replay import Launch
from tilewright.targets.gpu.simulated import hazard

_ELEMENTS_AT_ONCE = 1 << 18
_WRITES = {"store_view_tko": 2, "store_ptr_tko": 1, "atomic_rmw_tko": 1}  # and which operand says where


class _Pointers(NamedTuple):
    buffer: Buffer
    offsets: Array


class _View(NamedTuple):
    base: _Pointers
    shape: list[int]
    strides: list[int]


class SimulatedKernel:
    def __init__(self, text: str) -> None:
        entry = parse_entry(text)
        self.body, self.symbol, self.arch = (
            entry.regions[0].block,
            *(settings_of(entry)[key] for key in ("symbol", "arch")),
        )
        ops = list(self.body.walk())
        self.settings = {op: settings_of(op) for op in ops}
        self.written = {_argument(op.operands[_WRITES[name_of(op)]]) for op in ops if name_of(op) in _WRITES}
        tiles = (type for op in ops for type in map(type_of, op.results) if isinstance(type, Tile))
        self._together = max(_ELEMENTS_AT_ONCE // max((math.prod(x.shape) for x in tiles), default=1), 1)

    def run(self, launch: Launch) -> None:
        pairs = enumerate(zip(launch.spans, self.body.args, strict=False))
        buffers = [Buffer(number, span, dtype_named(type_of(argument).element)) for number, (span, argument) in pairs]
        accesses = Accesses(
            self.symbol, buffers, [buffers[n] for n in self.written], must_wait=has_dependent_launch(self.arch)
        )
        arguments = [
            *(_Pointers(each, np.zeros(1, np.int64)) for each in buffers),
            *(np.array([n], np.int32) for n in launch.sizes),
        ]
        with np.errstate(all="ignore"):
            for first in range(0, launch.blocks, self._together):
                blocks = np.arange(first, min(first + self._together, launch.blocks), dtype=np.int32)
                _Blocks(self, accesses, blocks).run(self.body, arguments)
        accesses.finish()


def _argument(pointer: SSAValue) -> int:
    return pointer.index if isinstance(pointer, BlockArgument) else _argument(pointer.owner.operands[0])  # type: ignore[union-attr]


def _spread(x: Array, rank: int) -> Array:
    """A scalar for each block, to go with their tiles."""
    return x.reshape(-1, *[1] * rank)


class _Blocks:
    def __init__(self, kernel: SimulatedKernel, accesses: Accesses, numbers: Array) -> None:
        self._kernel, self._accesses, self._numbers, self._values = kernel, accesses, numbers, dict[SSAValue, Any]()
        #: Where a loop's count differs between the blocks: those that are still in it.
        self._active: Array = np.ones(1, bool)

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip(block.args, arguments, strict=True))
        *ops, end = block.ops
        for op in ops:
            name, operands, settings = name_of(op), [self._values[x] for x in op.operands], self._kernel.settings[op]
            type: Any = type_of(op.results[0]) if op.results else None
            if name in ELEMENTWISE:
                found = ELEMENTWISE[name](*operands, **settings)
                found = (
                    to_tf32(found)
                    if type.element == "tf32"
                    else found.astype(dtype_named(type.element).numpy, copy=False)
                )
            else:
                found = getattr(self, f"_{name}")(op, type, *operands, **settings)
            self._values.update(
                zip(op.results, found if type is None or len(op.results) > 1 or name == "for" else [found], strict=True)
            )
        return [self._values[each] for each in end.operands]

    def _constant(self, op: Operation, type: Tile, value: int) -> Array:
        return np.broadcast_to(from_bits(value, dtype_named(type.element)), (1, *type.shape))

    def _iota(self, op: Operation, type: Tile) -> Array:
        return np.arange(type.shape[0], dtype=dtype_named(type.element).numpy)[None]

    def _get_tile_block_id(self, op: Operation, type: Tile) -> list[Array]:
        return [self._numbers, *[np.zeros(1, np.int32)] * 2]

    def _moved(self, x: Any, move: Callable[[Array], Array]) -> Any:
        return x._replace(offsets=move(x.offsets)) if isinstance(x, _Pointers) else move(x)

    def _reshape(self, op: Operation, type: Tile, x: Any) -> Any:
        return self._moved(x, lambda array: array.reshape(len(array), *type.shape))

    def _broadcast(self, op: Operation, type: Tile, x: Any) -> Any:
        return self._moved(x, lambda array: np.broadcast_to(array, (len(array), *type.shape)))

    def _permute(self, op: Operation, type: Tile, x: Array, order: Sequence[int]) -> Array:
        return x.transpose(0, *(dim + 1 for dim in order))

    def _bitcast(self, op: Operation, type: Tile, x: Array) -> Array:
        return x.view(dtype_named(type.element).numpy)

    def _offset(self, op: Operation, type: Tile, pointers: _Pointers, offsets: Array) -> _Pointers:
        return pointers._replace(offsets=pointers.offsets + offsets)

    def _assume(self, op: Operation, type: Tile, x: Any, divisor: int) -> Any:
        values = x.buffer.address + x.offsets * x.buffer.elements.itemsize if isinstance(x, _Pointers) else x
        if ((values % divisor != 0) & _spread(self._active, len(type.shape))).any():
            raise hazard("false assumption", self._kernel.symbol, f"a value is no multiple of {divisor}")
        return x

    def _make_token(self, op: Operation, type: Any, *tokens: Token) -> Token:
        return frozenset().union(*tokens)

    _join_tokens = _gdc_launch_dependents_tko = _make_token

    def _gdc_wait_tko(self, op: Operation, type: Any, token: Token) -> Token:
        return token | {WAIT}

    def _reduce(self, op: Operation, type: Tile, x: Array, dim: int, identity: int) -> Array:
        x = np.moveaxis(x, dim + 1, -1)
        while (half := x.shape[-1] // 2) > 0:
            (x,) = self.run(op.regions[0].block, [x[..., :half], x[..., half:]])
        return self.run(op.regions[0].block, [x[..., 0], self._constant(op, type, identity)])[0]  # type: ignore[no-any-return]

    def _for(self, op: Operation, type: Any, low: Array, high: Array, step: Array, *carried: Any) -> Sequence[Any]:
        outer = self._active
        for counter in range(int(low[0]), int(high.max()), int(step[0])):
            active = self._active = outer & (counter < high)
            following = self.run(op.regions[0].block, [np.array([counter], np.int32), *carried])
            pairs = zip(following, carried, strict=True)
            carried = tuple(
                new if active.all() else np.where(_spread(active, new.ndim - 1), new, old) for new, old in pairs
            )
        self._active = outer
        return carried

    def _touch(self, token: Token, kind: str, pointers: _Pointers, mask: Array) -> tuple[Array, Array, Token]:
        """Which lanes take part, and their offsets. Blocks that would all read the same are left as one."""
        buffer, offsets = pointers
        mask, is_watched = mask & _spread(self._active, mask.ndim - 1), buffer in self._accesses.watched
        numbers = _spread(self._numbers if is_watched else self._numbers[:1], mask.ndim - 1)
        offsets, mask, numbers = np.broadcast_arrays(offsets, mask, numbers)
        if (chosen := offsets[mask]).size:
            self._accesses.require_within(buffer, kind, int(chosen.min()), int(chosen.max()))
        return mask, chosen, self._accesses.note(token, kind, buffer, chosen, numbers[mask] if is_watched else None)

    def _load_ptr_tko(
        self, op: Operation, type: Tile, token: Token, pointers: _Pointers, mask: Array, outside: Array
    ) -> Any:
        mask, offsets, token = self._touch(token, "read", pointers, mask)
        values = np.array(np.broadcast_to(outside, mask.shape))
        values[mask] = pointers.buffer.elements[offsets]
        return values, token

    def _store_ptr_tko(
        self, op: Operation, type: Any, token: Token, pointers: _Pointers, values: Array, mask: Array
    ) -> Token:
        mask, offsets, token = self._touch(token, "write", pointers, mask)
        pointers.buffer.elements[offsets] = np.broadcast_to(values, mask.shape)[mask]
        return token

    def _atomic_rmw_tko(
        self, op: Operation, type: Tile, token: Token, pointers: _Pointers, values: Array, mask: Array, mode: str
    ) -> Any:
        """No kernel reads what was there before."""
        mask, offsets, token = self._touch(token, "update", pointers, mask)
        kind = f"u{values.itemsize}" if mode.startswith("u") else values.dtype
        ATOMICS[mode].at(
            pointers.buffer.elements.view(kind), offsets, np.broadcast_to(values, mask.shape)[mask].view(kind)
        )
        return None, token

    def _make_tensor_view(self, op: Operation, type: Any, base: _Pointers, *sizes: Array) -> _View:
        given = (int(each[0]) for each in sizes)
        shape, strides = ([next(given) if n is None else n for n in each] for each in (type.shape, type.strides))
        return _View(base, shape, strides)

    def _make_partition_view(self, op: Operation, type: Any, view: _View) -> tuple[_View, tuple[int, ...]]:
        return view, type.tile

    def _lanes(self, view: _View, tile: Sequence[int], indices: Sequence[Array]) -> tuple[_Pointers, Array]:
        rank = len(tile)
        lanes = (
            np.arange(size).reshape([size if n == dim else 1 for n in range(rank)]) for dim, size in enumerate(tile)
        )
        places = [
            _spread(index.astype(np.int64), rank) * size + lane
            for index, size, lane in zip(indices, tile, lanes, strict=True)
        ]
        offsets = sum(
            (place * stride for place, stride in zip(places, view.strides, strict=True)),
            _spread(view.base.offsets, rank),
        )
        inside = reduce(
            np.logical_and, ((place >= 0) & (place < size) for place, size in zip(places, view.shape, strict=True))
        )
        return view.base._replace(offsets=offsets), inside

    def _whole_tiles(self, view: _View, tile: Sequence[int], indices: Sequence[Array]) -> Array | None:
        """A quick way to load, where no tile overhangs and nothing is watched."""
        (buffer, starts), sizes = view.base, list(zip(indices, tile, view.shape, view.strides, strict=True))
        if buffer in self._accesses.watched or any(
            index.min() < 0 or (index.max() + 1) * n > extent for index, n, extent, _ in sizes
        ):
            return None
        starts = sum((index.astype(np.int64) * n * stride for index, n, _, stride in sizes), starts)
        reach, elements = sum((n - 1) * stride for _, n, _, stride in sizes), buffer.elements
        if starts.min() < 0 or starts.max() + reach >= len(elements):
            return None
        raw, strides = elements.view(f"u{elements.itemsize}"), [each * elements.itemsize for each in (1, *view.strides)]
        return as_strided(raw, (len(raw) - reach, *tile), strides, writeable=False)[starts].view(elements.dtype)

    def _load_view_tko(self, op: Operation, type: Tile, token: Token, tiles: Any, *indices: Array, tma: str) -> Any:
        if (values := self._whole_tiles(tiles[0], tiles[1], indices)) is not None:
            return values, self._accesses.note(token, "read", tiles[0].base.buffer, None, None)
        outside = self._constant(op, type, 0 if type_of(op.operands[1]).is_padded else -1)
        return self._load_ptr_tko(op, type, token, *self._lanes(tiles[0], tiles[1], indices), outside)

    def _store_view_tko(
        self, op: Operation, type: Any, token: Token, values: Array, tiles: Any, *indices: Array, tma: str
    ) -> Token:
        pointers, inside = self._lanes(tiles[0], tiles[1], indices)
        return self._store_ptr_tko(op, type, token, pointers, values, inside)
