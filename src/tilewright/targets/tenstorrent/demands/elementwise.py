"""Elementwise ops. Each is one kernel, which streams a tensor through two tiles unless it can use a shard in place."""

from typing import Any

from tilewright.ir import ttir, ttkernel, ttnn
from tilewright.ir.ttnn import L1, Place
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, alignment, round_up
from tilewright.targets.tenstorrent.demands.table import Refusal, Site, demands, require_interleaved, shards
from tilewright.targets.tenstorrent.generic import generic

_UNARY = (*ttnn.UNARY.values(), ttnn.LeakyRelu)
_CHEAP = "abs ceil floor hardsigmoid isfinite leaky_relu logical_not maximum minimum neg relu relu6 sign trunc"
#: With a number for their right operand, these run a unary kernel.
_UNARY_WITH_A_NUMBER = {ttnn.BINARY[op] for op in (ttir.Maximum, ttir.Minimum, ttir.Pow)}
#: These first compare each operand with zero.
_LOGICAL = {ttnn.BINARY[op] for op in (ttir.LogicalAnd, ttir.LogicalOr, ttir.LogicalXor)}


def stream_bytes(*buffers: Buffer) -> int:
    """The scratch through which they pass: one tile of each is filled while the other is used."""
    return 2 * sum(each.tile_bytes for each in buffers)


def _is_even(x: Buffer) -> bool:
    """Whether it is sharded, and the last shards are as large as the first."""
    _, rows, columns = x.place
    return x.place.is_sharded and not x.tile_grid[0] % rows and not x.tile_grid[1] % columns


def _spread(x: Buffer, out: Buffer) -> tuple[bool, bool]:
    """Whether it is broadcast within a tile: its one row, and its one column."""
    return x.shape[-2] < out.shape[-2], x.shape[-1] < out.shape[-1]


def _stages(x: Buffer, y: Buffer, out: Buffer) -> int:
    """The scratch in which the compute unit spreads an operand over a tile."""
    return max((stream_bytes(each) for each in (x, y) if any(_spread(each, out))), default=0)


@shards(*_UNARY, *ttnn.BINARY.values())
def as_an_operand(site: Site, *operands: Buffer | None, **_: Any) -> Place | None:
    return next((x.place for x in operands if x and x.place.is_sharded and x.shape == site.out.shape), None)


@demands(*_UNARY, judges_shards=True)
def unary(site: Site, x: Buffer, **_: Any) -> list[DeviceLaunch]:
    family = "unary" if site.op.name.removeprefix("ttnn.") in _CHEAP.split() else "transcendental"
    is_in_place = x.place == site.out.place and _is_even(x)
    return [DeviceLaunch(family, (x,), site.out, 0 if is_in_place else stream_bytes(x, site.out))]


@demands(*ttnn.BINARY.values(), judges_shards=True)
def binary(site: Site, x: Buffer, y: Buffer | None, *, scalar: float | None) -> list[DeviceLaunch]:
    out = site.out
    if site.op is ttnn.BINARY[ttir.Pow] and scalar == 1:  # it is a copy
        require_interleaved(x, out)
        return [DeviceLaunch("copy", (x,), out, stream_bytes(x))]
    if y is None and site.op in _UNARY_WITH_A_NUMBER:
        return unary(site, x)
    if y is None:  # it streams as a unary kernel does, and the number fills one more tile
        return [DeviceLaunch("binary", (x,), out, unary(site, x)[0].scratch + x.tile_bytes)]
    if len({each.place for each in site.buffers if each.place.is_sharded}) > 1:
        raise Refusal("its tensors must be sharded alike")
    truths, is_alike = (x.tile_bytes + y.tile_bytes) * (site.op in _LOGICAL), x.shape == y.shape
    if is_alike and out.place.is_sharded and x.place == y.place == out.place:
        batch = 2 if out.held.format == "f32" else 8  # the tiles that it works on at a time
        return [DeviceLaunch("binary", (x, y), out, truths * batch)]
    writes_in_place = is_alike and x.place == y.place == L1 and _is_even(out)
    scratch = stream_bytes(x, y) + stream_bytes(out) * (not writes_in_place) + _stages(x, y, out)
    return [DeviceLaunch("binary", (x, y), out, scratch + truths)]


@demands(ttnn.Where)
def where(site: Site, *operands: Buffer | None, **_: Any) -> list[DeviceLaunch]:
    reads, out = tuple(filter(None, operands)), site.out
    scratch = stream_bytes(*reads, out)
    if len(reads) == 2:  # a binary kernel
        scratch += _stages(*reads, out)
    elif len(reads) == 3:  # its reader does the spreading, unless only rows are spread
        rows, columns = map(any, zip(*(_spread(each, out) for each in reads), strict=True))
        scratch += stream_bytes(*reads) * (rows and not columns)
    return [DeviceLaunch("binary" if reads[1:] else "unary", reads, out, scratch)]


@demands(ttnn.Typecast)
def typecast(site: Site, x: Buffer) -> list[DeviceLaunch]:
    return [DeviceLaunch("typecast", (x,), site.out, stream_bytes(x, site.out))]


@demands(ttnn.GenericOp)
def generic_op(site: Site, *tensors: Buffer, program: str, **_: Any) -> list[DeviceLaunch]:
    """No profile has such a kernel. It is taken to read a page of each operand for each that it writes."""
    found, passes = generic(program), tuple(max(site.out.pages / x.pages, 1) for x in tensors)
    cores = found.program["columns"] * found.program["rows"]
    buffers = ttkernel.declared(found.program, ttkernel.CircularBuffer)
    scratch = sum(round_up(op["pages"] * op["page_bytes"], alignment(site.chip)) for op in buffers)
    return [DeviceLaunch("generic", tensors, site.out, scratch, cores=cores, passes=passes)]


@demands(ttnn.RotaryEmbedding)
def rotary_embedding(site: Site, x: Buffer, cos: Buffer, sin: Buffer, **_: Any) -> list[DeviceLaunch]:
    """It streams whole rows of tiles, reads ``x`` both straight and turned, and has a tile for each of four steps."""
    (rows, width), heads = x.tile_grid, x.pages // cos.pages
    scratch = width * stream_bytes(x, x, cos, sin, site.out) + 4 * x.tile_bytes
    cores = min(rows, site.chip.cores)
    return [DeviceLaunch("rotary", (x, cos, sin), site.out, scratch, cores=cores, passes=(2, heads, heads))]
