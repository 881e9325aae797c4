"""Convolutions and pools.

ttnn shards the image, gives each core a copy of the pixels that its windows reach (the halo), and works on that.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright.dtypes import divisors
from tilewright.ir import ttnn
from tilewright.ir.chips import PHASES, Chip
from tilewright.ir.definition import TableOp
from tilewright.ir.ttnn import BLOCK, DRAM, HEIGHT, ROW_MAJOR, TILE, TILE_SIDE, Held, Place
from tilewright.targets.tenstorrent import buffers
from tilewright.targets.tenstorrent.buffers import Buffer, DeviceLaunch, divide_up, in_tiles, l1_capacity, round_up
from tilewright.targets.tenstorrent.cost import estimate
from tilewright.targets.tenstorrent.demands.layouts import FACE_SIDE, cores_for
from tilewright.targets.tenstorrent.demands.products import partial_sum_bytes
from tilewright.targets.tenstorrent.demands.table import Refusal, Site, demands, require_dram, shards
from tilewright.targets.tenstorrent.heap import own_peak

_CHANNEL_ALIGNMENT = 8  # of an image that is not in tiles
_DIVISOR_BYTES = 6  # of an entry in an average's table, which may have one for each pixel
_MOST_HALO_PIXELS = 1 << 16  # the kernels' tables index them in 16 bits, and ttnn does not check that
_MOST_SLICES = 256
_RESHAPE_SCRATCH = 16384


class Sharing(NamedTuple):
    """How the cores share a convolution."""

    split: str
    #: The rows and columns of cores that it may use.
    grid: tuple[int, int]
    #: The tiles of pixels that a core computes at a time.
    block_height: int
    #: Above 1, the image stays in DRAM and comes to L1 in that many bands of rows.
    slices: int


class ImageWindows(NamedTuple):
    """Each pair is for the height and the width."""

    batch: int
    image: tuple[int, int]
    padded: tuple[int, int]
    #: With dilation.
    reach: tuple[int, int]
    stride: tuple[int, int]

    @property
    def result(self) -> tuple[int, ...]:
        return tuple((size - reach) // stride + 1 for size, reach, stride in zip(*self[2:], strict=True))

    @property
    def pixels(self) -> int:
        """Of the result."""
        return self.batch * self.result[0] * self.result[1]

    def halo(self, share: int) -> int:
        """The most padded pixels that a core reads, if each computes a run of ``share`` pixels."""
        (height, width), line = self.result, self.padded[1]

        def corner(pixel: int) -> int:
            image, (row, column) = pixel // (height * width), divmod(pixel % (height * width), width)
            return (image * self.padded[0] + row * self.stride[0]) * line + column * self.stride[1]

        spans = (corner(min(first + share, self.pixels) - 1) - corner(first) for first in range(0, self.pixels, share))
        return max(spans) + (self.reach[0] - 1) * line + self.reach[1]


def _window(batch: int, image: tuple[int, int], settings: dict[str, Any]) -> ImageWindows:
    top, bottom, left, right = settings["padding"]
    dilated = zip(settings["kernel_size"], settings.get("dilation", (1, 1)), strict=True)
    height, width = ((size - 1) * dilation + 1 for size, dilation in dilated)
    padded = image[0] + top + bottom, image[1] + left + right
    return ImageWindows(batch, image, padded, (height, width), settings["stride"])


def _table_bytes(window: ImageWindows, share: int) -> int:
    """An upper bound on the L1 that a kernel takes for its table of runs of pixels."""
    return 768 + share // 4 + 64 * divide_up(share, min(window.result[1], window.image[1]))


def _halo(x: Buffer, window: ImageWindows, share: int, chip: Chip) -> DeviceLaunch:
    """``x`` is sharded, and its shape includes the padding of its shards."""
    (_, width), rows = x.shard_shape, x.place.rows
    out = x.like("halo", (1, 1, rows * window.halo(share), x.shape[-1]), layout=ROW_MAJOR)
    untilized = 2 * 2 * in_tiles(width) * x.tile_bytes * (x.held.layout == TILE)
    scratch = untilized + 2 * width * x.element_bytes + _table_bytes(window, max(share, x.shard_shape[0]))
    scratch += max(out.shard_shape[0] - x.shard_shape[0], 0) // 4  # its table also lists padding, and what it sends
    if (pixels := out.shard_shape[0]) > _MOST_HALO_PIXELS:  # it counts as that much too large, so that it is split
        scratch += l1_capacity(chip) * pixels // _MOST_HALO_PIXELS
    return DeviceLaunch("halo", (x,), out, scratch, frees=(x,) * isinstance(x.name, str))


def _staging(x: Buffer, sharded: Buffer) -> int:
    """Rows are realigned on their way to a shard."""
    return 0 if x.held.layout == TILE else 4 * (round_up(sharded.shard_shape[1] * x.element_bytes, 64) + 64)


def conv_grid(settings: dict[str, Any], layout: str, pixels: int) -> tuple[int, int, int]:
    """The shards down the image, and those across its channels and across the result's."""
    rows, columns = settings["grid"]
    if settings["split"] == HEIGHT:
        return cores_for(in_tiles(pixels), rows * columns), 1, 1
    groups = divide_up(settings["in_channels"], TILE_SIDE if layout == TILE else _CHANNEL_ALIGNMENT)
    across = cores_for(groups, columns), cores_for(in_tiles(settings["out_channels"]), columns)
    return cores_for(in_tiles(pixels), rows), *across


def conv_window(settings: dict[str, Any]) -> ImageWindows:
    return _window(settings["batch_size"], (settings["input_height"], settings["input_width"]), settings)


def padded_out_channels(settings: dict[str, Any]) -> int:
    """The width of its prepared weights and bias, of which each column of cores has as many tiles."""
    *_, across = conv_grid(settings, TILE, conv_window(settings).pixels)
    return round_up(settings["out_channels"], across * TILE_SIDE)


def _convolve(site: Site, x: Buffer, window: ImageWindows, name: str) -> tuple[Buffer, list[DeviceLaunch]]:
    """The sharded image, and the kernels that make a sharded result of it."""
    (_, weight, bias), settings = site.operands, dict(site.settings)
    split, block, (taps_down, taps_across) = settings["split"], settings["block_height"], settings["kernel_size"]
    rows, across, out_across = conv_grid(settings, x.held.layout, window.pixels)
    channels = round_up(x.shape[-1], across * (TILE_SIDE if x.held.layout == TILE else _CHANNEL_ALIGNMENT))
    pixels = round_up(window.batch * window.image[0] * window.image[1], rows * TILE_SIDE)
    image = x.like("image", (1, 1, pixels, channels), place=Place(split, rows, across))
    if x.place.is_sharded:
        if x.place != image.place or x.shard_shape != image.shard_shape:
            raise Refusal("its cores do not read those shards")
        image = image._replace(name=x.name)
    out = site.out.like(name, (1, 1, window.pixels, site.out.shape[-1]), place=Place(split, rows, out_across))
    height, width = map(in_tiles, out.shard_shape)
    halo, depth = _halo(image, window, height * TILE_SIDE, site.chip), in_tiles(channels // across * taps_across)
    assert halo.writes is not None
    # With several blocks of pixels, a core that has all the channels keeps all the weights.
    kept = taps_down if split == HEIGHT and height > block else 1
    scratch = (kept * depth + bool(bias)) * width * weight.tile_bytes + 2 * block * depth * x.tile_bytes
    is_summed_in_l1 = taps_down * max(across, out_across) + bool(bias) > 2
    scratch += block * width * partial_sum_bytes(site) * is_summed_in_l1 + _table_bytes(window, height * TILE_SIDE)
    multiplies = height * width * depth * taps_down * across * PHASES[settings["math_fidelity"]]
    reads = (halo.writes, weight, *filter(None, [bias]))
    passes = (1, 1 if split == HEIGHT else height // block, 1)[: len(reads)]
    return image, [halo, DeviceLaunch("convolution", reads, out, scratch, multiplies=multiplies, passes=passes)]


def _conv_in_l1(site: Site, x: Buffer, window: ImageWindows) -> list[DeviceLaunch]:
    image, kernels = _convolve(site, x, window, site.out.name if site.out.place.is_sharded else "shards")
    out = kernels[-1].writes
    assert out is not None
    if site.out.place.is_sharded and site.out.place != out.place:
        raise Refusal("its cores do not compute those shards")
    before = [] if x.place.is_sharded else [DeviceLaunch("shard", (x,), image, _staging(x, image))]
    return before + kernels + ([] if site.out.place.is_sharded else [DeviceLaunch("shard", (out,), site.out)])


def _bands(window: ImageWindows, top: int, count: int) -> Iterator[ImageWindows]:
    """The result's rows are dealt evenly, and the first bands take those left over.

    Each is widened to whole tiles. The last also takes the rows that no window reads.
    """
    width = window.padded[1] + -window.result[1] % TILE_SIDE * window.stride[1]
    (each, extra), first = divmod(window.result[0], count), 0
    for number in range(count):
        rows = each + (number < extra)
        start, padded = first * window.stride[0] - top, (rows - 1) * window.stride[0] + window.reach[0]
        padded = window.padded[0] - first * window.stride[0] if number == count - 1 else padded
        real = min(start + padded, window.image[0]) - max(start, 0)
        yield window._replace(image=(real, window.image[1]), padded=(padded, width))
        first += rows


def _conv_in_slices(site: Site, x: Buffer, window: ImageWindows, settings: dict[str, Any]) -> list[DeviceLaunch]:
    require_dram("its image is too large for L1, and passes through it in slices", x, site.out)
    count, source = settings["slices"], x.like("unflattened", (window.batch, *window.image, x.shape[-1]))
    result = site.out.like("bands", (window.batch, *window.result, site.out.shape[-1]))
    kernels = [DeviceLaunch("reshape", (x,), source, _RESHAPE_SCRATCH)]
    for band in _bands(window, settings["padding"][0], count):
        image, (halo, conv) = _convolve(site, x.like("band", layout=ROW_MAJOR), band, "shards")
        assert halo.writes and conv.writes
        # A block of channels may straddle one more tile.
        tiles = (in_tiles(image.shard_shape[1]) + (settings["split"] == BLOCK)) * (x.held.layout == TILE)
        scratch = 8 * tiles * x.tile_bytes + _staging(image, image)
        raised = halo.writes._replace(name="raised")  # into the space that the band has left
        kernels += [
            DeviceLaunch("shard", (source,), image, scratch, passes=(1 / count,)),
            halo._replace(frees=(image, halo.writes)),
            DeviceLaunch("shard", (halo.writes,), raised),
            conv._replace(reads=(raised, *conv.reads[1:]), frees=(raised,)),
            DeviceLaunch("shard", (conv.writes,), result, frees=(conv.writes,)),
        ]
    return [*kernels, DeviceLaunch("reshape", (result,), site.out, _RESHAPE_SCRATCH)]


@shards(ttnn.Conv2d)
def result_shards(site: Site, x: Buffer, *_: Buffer | None, **settings: Any) -> Place | None:
    if settings["slices"] != 1:
        return None
    rows, _across, across = conv_grid(settings, x.held.layout, conv_window(settings).pixels)
    return None if settings["split"] == BLOCK and 1 in (rows, across) else Place(settings["split"], rows, across)


@demands(ttnn.Conv2d, judges_shards=True)
def convolution(site: Site, x: Buffer, weight: Buffer, bias: Buffer | None, **settings: Any) -> list[DeviceLaunch]:
    require_dram("ttnn reads a convolution's weights from DRAM", weight, bias)
    window = conv_window(settings)
    return _conv_in_l1(site, x, window) if settings["slices"] == 1 else _conv_in_slices(site, x, window, settings)


def _sharings(site: Site, slices: int) -> Iterator[Sharing]:
    settings, grid = dict(site.settings), (site.chip.rows, site.chip.columns)
    window = conv_window(settings)
    bands = set(_bands(window, settings["padding"][0], slices)) if slices > 1 else {window}
    for split in (HEIGHT, BLOCK):
        tried = settings | {"split": split, "grid": grid}
        heights = {divide_up(in_tiles(each.pixels), conv_grid(tried, TILE, each.pixels)[0]) for each in bands}
        blocks = [block for block in divisors(min(heights)) if all(height % block == 0 for height in heights)]
        yield from (Sharing(split, grid, block, slices) for block in blocks if block <= 32)


def _slice_counts(site: Site) -> Iterator[int]:
    """Each band must read some of the image and not all, since ttnn shards one that reads all in another way."""
    window, slices = conv_window(settings := dict(site.settings)), 2
    yield 1
    while slices <= min(window.result[0], _MOST_SLICES):
        if all(0 < band.image[0] < window.image[0] for band in _bands(window, settings["padding"][0], slices)):
            yield slices
        slices += 1 + slices // 2


@lru_cache(maxsize=1024)
def choose_sharing(site: Site, budget: int, limit: int) -> Sharing:
    """The fastest of those with the fewest slices that need at most ``limit`` of L1, or failing that all of it.

    Scratch above ``budget`` counts against one. If none fits, it is the smallest, and the report says so.
    """

    def rank(sharing: Sharing) -> tuple[int, int, float, int, Sharing]:
        kernels = site.with_settings(**sharing._asdict()).kernels()
        seconds = sum(estimate(kernel, site.chip).seconds for kernel in kernels)
        scratch = max(kernel.scratch for kernel in kernels)
        return max(own_peak(kernels, site.chip), limit), max(scratch, budget), seconds, -sharing.block_height, sharing

    ranked = []
    for slices in _slice_counts(site):
        ranked.append(min(map(rank, _sharings(site, slices))))
        if ranked[-1][0] <= limit:
            break
    (peak, *_, best), capacity = min(ranked), l1_capacity(site.chip)
    return choose_sharing(site, budget, capacity) if peak > limit and limit < capacity else best


@lru_cache(maxsize=4096)
def least_l1(site: Site) -> int:
    """The least L1 that a convolution or a pool needs. The search stops at the first amount that fits.

    Of the ways to share a convolution, it tries only those with no slices and those with the most.
    """
    if site.op is not ttnn.Conv2d:
        return own_peak(site.kernels(), site.chip)
    peaks = []
    for slices in sorted({1, max(_slice_counts(site))}):
        for sharing in _sharings(site, slices):
            peaks.append(own_peak(site.with_settings(**sharing._asdict()).kernels(), site.chip))
            if peaks[-1] <= l1_capacity(site.chip):
                return peaks[-1]
    return min(peaks)


def _pool_window(settings: dict[str, Any]) -> ImageWindows:
    window = _window(settings["batch_size"], (settings["input_h"], settings["input_w"]), settings)
    if not settings["ceil_mode"]:
        return window
    height, width = (
        whole if (whole := size + -(size - reach) % stride) - reach < image + before else size
        for image, size, reach, stride, before in zip(*window[1:], settings["padding"][::2], strict=True)
    )
    return window._replace(padded=(height, width))


@demands(ttnn.MaxPool2d, ttnn.AvgPool2d)
def pool(site: Site, x: Buffer, **settings: Any) -> list[DeviceLaunch]:
    window, channels = _pool_window(settings), round_up(settings["channels"], _CHANNEL_ALIGNMENT)
    place = Place(HEIGHT, cores_for(window.pixels, site.chip.cores), 1)
    image = x.like("image", (1, 1, round_up(x.pages, place.rows), channels), place=place)
    ends_in_a_face = channels <= FACE_SIDE or settings["channels"] % TILE_SIDE == FACE_SIDE
    width = round_up(channels, FACE_SIDE if ends_in_a_face else TILE_SIDE)
    out = site.out.like("shards", (1, 1, window.pixels, width), place=place)
    halo = _halo(image, window, out.shard_shape[0], site.chip)._replace(frees=(image,) * (x.place == DRAM))
    assert halo.writes is not None
    taps = settings["kernel_size"][0] * settings["kernel_size"][1]
    # Two readers each fill two blocks, of up to 32 taps of 256 channels. An average may need a divisor for each.
    block = in_tiles(min(in_tiles(channels), 8) * (taps if taps <= 16 else TILE_SIDE))
    scratch = (4 * block + (5 if site.op is ttnn.AvgPool2d else 3)) * x.tile_bytes
    scratch += _table_bytes(window, out.shard_shape[0])
    if site.op is ttnn.AvgPool2d and (settings["ceil_mode"] or not settings["count_include_pad"]):
        scratch += _DIVISOR_BYTES * out.shard_shape[0]
    return [
        DeviceLaunch("shard", (x,), image, _staging(x, image)),
        halo,
        DeviceLaunch("pool", (halo.writes,), out, scratch, passes=(taps * out.pages / halo.writes.pages,)),
        DeviceLaunch("shard", (out,), site.out),
    ]


def image_site(op: type[TableOp], settings: dict[str, Any], image: Held, has_bias: bool, chip: Chip) -> Site:
    """A convolution or a pool that is yet to be made, with its tensors in DRAM."""
    factors: tuple[Buffer | None, ...] = ()
    if op is ttnn.Conv2d:
        window, inputs, outputs = conv_window(settings), settings["in_channels"], settings["out_channels"]
        depth, held = math.prod(settings["kernel_size"]) * inputs, Held(settings["weights_dtype"])
        weight = Buffer(1, (depth // settings["groups"], outputs), held)
        factors = weight, Buffer(2, (1, outputs), held) if has_bias else None
    else:
        window, inputs, outputs = _pool_window(settings), settings["channels"], settings["channels"]
    x = Buffer(0, (1, 1, window.batch * math.prod(window.image), inputs), image)
    out = Buffer(buffers.RESULT, (1, 1, window.pixels, outputs), Held(image.format) if factors else image)
    return Site(op, (x, *factors), out, tuple(settings.items()), chip)
