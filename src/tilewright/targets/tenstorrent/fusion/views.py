"""Reshapes, permutes, slices and broadcasts as a map from a result's tiles to those of its source.

A position in a tensor's flat order is a number in a mixed radix. Each digit of it steps along one axis of the source,
so a reshape changes nothing, a permute reorders digits, and a broadcast adds one that goes nowhere.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import Shape
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.targets.tenstorrent.buffers import in_tiles

BATCH, ROW, COLUMN = range(3)


class NotByTiles(Exception):
    """The elements of one tile would come from several, or from other places in one."""


class Digit(NamedTuple):
    size: int
    axis: int
    step: int


class TileMap(NamedTuple):
    """Tile ``n`` comes from page ``first + sum(n // divisor % size * stride)``."""

    first: int
    terms: tuple[tuple[int, int, int], ...]
    #: The part of that page which is repeated, as `unary_bcast` names it. None for the whole.
    spread: str | None


class View(NamedTuple):
    source: Shape
    shape: Shape
    #: The slowest first.
    digits: tuple[Digit, ...]
    #: On each axis of the source.
    origin: tuple[int, ...] = (0, 0, 0)

    @staticmethod
    def of(shape: Shape) -> "View":
        sizes = math.prod(shape[:-2]), *shape[-2:]
        return View(shape, shape, tuple(Digit(size, axis, 1) for axis, size in enumerate(sizes) if size > 1))

    def _by_dimension(self) -> list[list[Digit]]:
        left, groups = list(self.digits), []
        for size in self.shape:
            groups.append(group := list[Digit]())
            while size > 1:
                digit = left.pop(0)
                if digit.size > size and not digit.size % size:
                    left.insert(0, digit._replace(size=digit.size // size))
                    digit = Digit(size, digit.axis, digit.step * left[0].size)
                if size % digit.size:
                    raise NotByTiles
                group.append(digit)
                size //= digit.size
        return groups

    def _with(self, groups: Sequence[Sequence[Digit]]) -> "View":
        digits = tuple(digit for group in groups for digit in group if digit.size > 1)
        return self._replace(shape=tuple(math.prod(digit.size for digit in group) for group in groups), digits=digits)

    def reshaped(self, shape: Shape) -> "View":
        return self._replace(shape=shape)

    def permuted(self, order: Sequence[int]) -> "View":
        groups = self._by_dimension()
        return self._with([groups[each] for each in order])

    def expanded(self, shape: Shape) -> "View":
        groups = self.reshaped((1,) * (len(shape) - len(self.shape)) + self.shape)._by_dimension()
        return self._with([group or [Digit(size, BATCH, 0)] for group, size in zip(groups, shape, strict=True)])

    def sliced(self, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> "View":
        groups, origin = self._by_dimension(), list(self.origin)
        for group, start, step, size, whole in zip(groups, starts, steps, shape, self.shape, strict=True):
            if (start, step, size) == (0, 1, whole) or not group:
                continue
            if group[1:]:
                raise NotByTiles
            origin[group[0].axis] += start * group[0].step
            group[0] = Digit(size, group[0].axis, group[0].step * step)
        return self._with(groups)._replace(origin=tuple(origin))

    def with_halves_swapped(self) -> "View":
        """Along the last dimension."""
        groups = self.reshaped((*self.shape[:-1], 2, self.shape[-1] // 2))._by_dimension()
        (half,), origin = groups[-2], list(self.origin)
        origin[half.axis] += half.step
        groups[-2] = [half._replace(step=-half.step)]
        return self._with(groups)._replace(shape=self.shape, origin=tuple(origin))

    def tile_map(self) -> TileMap:
        groups, repeated = self._by_dimension(), []
        for axis, group in (ROW, groups[-2]), (COLUMN, groups[-1]):
            if not group:
                continue
            lane = group.pop()
            if (lane.step and (lane.axis, lane.step) != (axis, 1)) or (group and lane.size % TILE_SIDE):
                raise NotByTiles
            group.append(Digit(in_tiles(lane.size), lane.axis, lane.step * TILE_SIDE))
            repeated += [axis] * (not lane.step)
        tile_rows, tile_columns = map(in_tiles, self.source[-2:])
        per_tile = {ROW: tile_columns, COLUMN: 1}

        def pages(axis: int, step: int) -> int:
            if axis != BATCH and step % TILE_SIDE:
                raise NotByTiles
            return step * tile_rows * tile_columns if axis == BATCH else step // TILE_SIDE * per_tile[axis]

        terms, divisor = list[tuple[int, int, int]](), 1
        for size, axis, step in reversed([digit for group in groups for digit in group if digit.size > 1]):
            stride = pages(axis, step)
            if terms and terms[-1][0] * terms[-1][1] == divisor and terms[-1][1] * terms[-1][2] == stride:
                terms[-1] = terms[-1][0], terms[-1][1] * size, terms[-1][2]
            elif stride:
                terms.append((divisor, size, stride))
            divisor *= size
        spread = {(ROW,): "row", (COLUMN,): "column", (ROW, COLUMN): "scalar"}.get(tuple(repeated))
        return TileMap(sum(pages(axis, start) for axis, start in enumerate(self.origin)), tuple(terms), spread)
