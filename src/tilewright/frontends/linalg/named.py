"""The named ops. Each is a generic whose maps and body follow from its name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap

from tilewright.errors import require
from tilewright.frontends.linalg.forms import element_of
from tilewright.frontends.linalg.generic import structured
from tilewright.frontends.linalg.payloads import UNARY, Payload
from tilewright.frontends.linalg.sizes import require_shape
from tilewright.frontends.mlir.attributes import FLOATS, dimension, require_dimensions, require_kind
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor, apply

# The indices of the two ins and of the out. The loops are those of the out, then the others of the second in.
# A capital is a window: H is h * stride + y * dilation, and so are D with z, and W with x.
_TAPS = {"D": "z", "H": "y", "W": "x"}
_PRODUCTS = {
    "dot": "k k ",
    "matvec": "mk k m",
    "vecmat": "k kn n",
    "matmul": "mk kn mn",
    "matmul_transpose_a": "km kn mn",
    "matmul_transpose_b": "mk nk mn",
    "mmt4d": "mkac nkbc mnab",
    "batch_matvec": "bmk bk bm",
    "batch_vecmat": "bk bkn bn",
    "batch_matmul": "bmk bkn bmn",
    "batch_matmul_transpose_a": "bkm bkn bmn",
    "batch_matmul_transpose_b": "bmk bnk bmn",
    "batch_mmt4d": "gmkac gnkbc gmnab",
    "batch_reduce_matmul": "bmk bkn mn",
    "conv_1d": "W x w",
    "conv_2d": "HW yx hw",
    "conv_3d": "DHW zyx dhw",
    "conv_1d_nwc_wcf": "nWc xcf nwf",
    "conv_1d_ncw_fcw": "ncW fcx nfw",
    "conv_2d_nhwc_hwcf": "nHWc yxcf nhwf",
    "conv_2d_nhwc_fhwc": "nHWc fyxc nhwf",
    "conv_2d_nchw_fchw": "ncHW fcyx nfhw",
    "conv_2d_ngchw_fgchw": "ngcHW fgcyx ngfhw",
    "conv_2d_ngchw_gfchw": "ngcHW gfcyx ngfhw",
    "conv_2d_nhwgc_gfhwc": "nHWgc gfyxc nhwgf",
    "conv_3d_ndhwc_dhwcf": "nDHWc zyxcf ndhwf",
    "conv_3d_ncdhw_fcdhw": "ncDHW fczyx nfdhw",
    "depthwise_conv_1d_nwc_wc": "nWc xc nwc",
    "depthwise_conv_1d_ncw_cw": "ncW cx ncw",
    "depthwise_conv_1d_nwc_wcm": "nWc xcm nwcm",
    "depthwise_conv_2d_nhwc_hwc": "nHWc yxc nhwc",
    "depthwise_conv_2d_nchw_chw": "ncHW cyx nchw",
    "depthwise_conv_2d_nhwc_hwcm": "nHWc yxcm nhwcm",
    "depthwise_conv_3d_ndhwc_dhwc": "nDHWc zyxc ndhwc",
    "depthwise_conv_3d_ncdhw_cdhw": "ncDHW czyx ncdhw",
    "depthwise_conv_3d_ndhwc_dhwcm": "nDHWc zyxcm ndhwcm",
}
# These take a zero point for each in.
_QUANTIZED = {
    **{f"quantized_{name}": name for name in ("matmul", "batch_matmul")},
    **{f"conv_2d_{layout}_q": f"conv_2d_{layout}" for layout in ("nhwc_hwcf", "nhwc_fhwc", "nchw_fchw")},
    **{f"conv_2d_{layout}_q": f"conv_2d_{layout}" for layout in ("ngchw_gfchw", "nhwgc_gfhwc")},
    **{f"{name}_q": name for name in ("conv_3d_ndhwc_dhwcf", "depthwise_conv_2d_nhwc_hwc")},
    "depthwise_conv_2d_nhwc_hwcm_q": "depthwise_conv_2d_nhwc_hwcm",
}
_POOLS = {
    "nwc": ("nWc x nwc", "sum max min max_unsigned min_unsigned"),
    "ncw": ("ncW x ncw", "sum max"),
    "nhwc": ("nHWc yx nhwc", "sum max min max_unsigned min_unsigned"),
    "nchw": ("ncHW yx nchw", "sum max"),
    "ndhwc": ("nDHWc zyx ndhwc", "sum max min"),
}
# Where an op's name is not that of its function.
_FUNCTIONS = {"sum": "add", "max": "max_signed", "min": "min_signed"}
_ELEMENTWISE = (*UNARY, "add", "sub", "mul", "div", "div_unsigned", "max", "min", "powf", "select")


def _steps(source: Source, key: str, count: int) -> Sequence[int]:
    value = source.settings.get(key, (1,) * count)
    if isinstance(value, Literal):  # it may be a vector
        value = replace(value, type=TensorType(value.type.element_type, value.type.get_shape())).tolist()
    fits = isinstance(value, list | tuple) and len(value) == count and all(isinstance(n, int) and n > 0 for n in value)
    require(fits, f"needs {count} positive {key}")
    return list(value)


def _maps(source: Source, layout: str) -> list[AffineMap]:
    first, second, out = layout.split(" ")
    loops = list(dict.fromkeys(out + second))
    index = {letter: AffineExpr.dimension(number) for number, letter in enumerate(loops)}
    windows = [letter for letter in first if letter in _TAPS]
    strides, dilations = (_steps(source, key, len(windows)) for key in ("strides", "dilations"))
    for letter, stride, dilation in zip(windows, strides, dilations, strict=True):
        index[letter] = index[letter.lower()] * stride + index[_TAPS[letter]] * dilation
    return [AffineMap(len(loops), 0, tuple(index[letter] for letter in each)) for each in (first, second, out)]


def _projection(rank: int, dims: Sequence[int]) -> AffineMap:
    return AffineMap(rank, 0, tuple(map(AffineExpr.dimension, dims)))


def _named(
    source: Source,
    operands: Sequence[Tensor],
    maps: Sequence[AffineMap],
    result: Callable[[Payload], SSAValue],
    unsigned: bool = False,
) -> list[Tensor]:
    """The generic form spells the body out, and then that body counts."""
    if source.op.regions:
        region = source.op.regions[0]
    else:
        region = (payload := Payload(source, unsigned)).giving(result(payload))
    return structured(source, operands, source.settings.get("indexing_maps") or maps, len(operands) - 1, region)


def _multiply_add(p: Payload) -> SSAValue:
    a, b, *zeros = map(p.cast, p.inputs)
    if zeros:
        a, b = p.call("sub", a, zeros[0]), p.call("sub", b, zeros[1])
    return p.call("add", p.out, p.call("mul", a, b))


def _product(layout: str, source: Source, a: Tensor, b: Tensor, out: Tensor) -> list[Tensor]:
    return _named(source, (a, b, out), _maps(source, layout), _multiply_add)


def _quantized(
    layout: str, source: Source, a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor, out: Tensor
) -> list[Tensor]:
    *ins, last = _maps(source, layout)
    scalar = _projection(last.num_dims, ())
    return _named(source, (a, b, a_zero, b_zero, out), [*ins, scalar, scalar, last], _multiply_add)


def _pool(layout: str, kind: str, source: Source, x: Tensor, window: Tensor, out: Tensor) -> list[Tensor]:
    def result(p: Payload) -> SSAValue:
        return p.call(_FUNCTIONS.get(kind, kind), p.out, p.cast(p.inputs[0]))

    return _named(source, (x, window, out), _maps(source, layout), result, kind.endswith("unsigned"))


for _name, _layout in _PRODUCTS.items():
    reads(f"linalg.{_name}")(partial(_product, _layout))
for _name, _plain in _QUANTIZED.items():
    reads(f"linalg.{_name}")(partial(_quantized, _PRODUCTS[_plain]))
for _name, (_layout, _kinds) in _POOLS.items():
    for _kind in _kinds.split():
        reads(f"linalg.pooling_{_name}_{_kind}")(partial(_pool, _layout, _kind))


@reads("linalg.contract")
def contract(source: Source, a: Tensor, b: Tensor, out: Tensor) -> list[Tensor]:
    return _named(source, (a, b, out), source.settings["indexing_maps"], _multiply_add)


def _identities(operands: Sequence[Tensor]) -> list[AffineMap]:
    """A scalar is the same at each point."""
    rank = operands[-1].rank
    return [_projection(rank, range(rank if x.rank else 0)) for x in operands]


@reads("linalg.fill", "linalg.copy")
def copy(source: Source, x: Tensor, out: Tensor) -> list[Tensor]:
    require(source.name == "linalg.copy" or not x.rank, "needs a scalar")
    return _named(source, (x, out), _identities((x, out)), lambda p: p.cast(p.inputs[0]))


@reads("linalg.elementwise", *(f"linalg.{name}" for name in _ELEMENTWISE))
def elementwise(source: Source, x: Tensor, *others: Tensor) -> list[Tensor]:
    name = source.name.removeprefix("linalg.")
    function = str(source.settings["kind"]) if name == "elementwise" else _FUNCTIONS.get(name, name)
    return _named(source, (x, *others), _identities((x, *others)), lambda p: p.call(function, *p.inputs))


@reads("linalg.elemwise_unary", "linalg.elemwise_binary")
def older_elementwise(source: Source, x: Tensor, *others: Tensor) -> list[Tensor]:
    function = str(source.settings.get("fun", "exp" if source.name.endswith("unary") else "add"))
    return _named(source, (x, *others), _identities((x, *others)), lambda p: p.call(function, *map(p.cast, p.inputs)))


@reads("linalg.transpose")
def transpose(source: Source, x: Tensor, out: Tensor) -> list[Tensor]:
    order = source.integers("permutation")
    require(sorted(order) == list(range(x.rank)), f"needs a permutation of {x.rank} dimensions, not {list(order)}")
    maps = [_projection(x.rank, [order.index(dim) for dim in range(x.rank)]), _projection(x.rank, range(x.rank))]
    return _named(source, (x, out), maps, lambda p: p.inputs[0])


def _without_dimensions(source: Source, rank: int) -> AffineMap:
    require_dimensions(dims := source.integers("dimensions"), rank, "dimensions")
    return _projection(rank, [dim for dim in range(rank) if dim not in dims])


@reads("linalg.broadcast")
def broadcast(source: Source, x: Tensor, out: Tensor) -> list[Tensor]:
    maps = [_without_dimensions(source, out.rank), _projection(out.rank, range(out.rank))]
    return _named(source, (x, out), maps, lambda p: p.inputs[0])


@reads("linalg.reduce")
def reduce(source: Source, x: Tensor, *others: Tensor) -> list[Tensor]:
    require(len(others) % 2 and len(source.op.regions) == 1, "needs an out for each in, and a body")
    count = (len(others) + 1) // 2
    maps = [_projection(x.rank, range(x.rank))] * count + [_without_dimensions(source, x.rank)] * count
    return structured(source, (x, *others), maps, count, source.op.regions[0])


@reads("linalg.map")
def map_elements(source: Source, first: Tensor, *others: Tensor) -> list[Tensor]:
    require(len(source.op.regions) == 1, "needs a body")
    operands, block = (first, *others), source.op.regions[0].block
    if len(block.args) == len(others):  # before LLVM 22, the body had no argument for the out
        block.insert_arg(element_of(source.op.operands[-1].type), len(others))
    maps = [_projection(operands[-1].rank, range(operands[-1].rank))] * len(operands)
    return structured(source, operands, maps, len(others), source.op.regions[0])


@reads("linalg.softmax")
def softmax(source: Source, x: Tensor, out: Tensor) -> Tensor:
    require_kind(FLOATS, x, out)
    require_shape(x.shape, out.shape, f"cannot put {list(x.shape)} into {list(out.shape)}")
    dim = dimension(source, "dimension", x.rank)
    return apply(ttir.Softmax, x, dimension=dim, numericStable=True) if x.size else x
