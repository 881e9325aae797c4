"""The TTIR dialect: tt-mlir's graph ops, under the same names and attributes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.ir import Data, Dialect, SpacedOpaqueSyntaxAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from tilewright.dtypes import Shape
from tilewright.ir import shapes, ttcore
from tilewright.ir.definition import (
    ELEMENTS,
    FLAG,
    FLOAT32,
    INT32,
    INT32_ARRAY,
    INT32_LIST,
    INT64,
    INT64_ARRAY,
    NUMBER32,
    SIGNED_WINDOW,
    SINT32,
    SINT64,
    TEXT,
    UINT32,
    WINDOW,
    Setting,
    TableOp,
    define,
)

_IMAGE_FIELDS = ("batch_size", "input_height", "input_width")


@irdl_attr_definition
class FlattenedCompatInfo(Data[Shape], SpacedOpaqueSyntaxAttribute):
    """The batch, height and width of an image that was flattened to 1×1×NHW×C."""

    name = "ttir.flattened_compat"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shape:
        sizes = []
        for field in _IMAGE_FIELDS:
            parser.parse_keyword(field)
            parser.parse_punctuation("=")
            sizes.append(parser.parse_integer())
            parser.parse_optional_punctuation(",")
        return tuple(sizes)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(", ".join(f"{key} = {size}" for key, size in zip(_IMAGE_FIELDS, self.data, strict=True)))


#: Every op, by its name without ``ttir.``.
BY_NAME: dict[str, type[TableOp]] = {}
ELEMENTWISE: set[type[TableOp]] = set()
REDUCTIONS: set[type[TableOp]] = set()
#: Ops that tt-mlir spells as writing their first operands, and here give those operands' new values as results.
WRITES: set[type[TableOp]] = set()


def _op(name: str, operands: str, rule: Callable[..., Shape] | None, results: int = 1, **kw: Setting) -> type[TableOp]:
    BY_NAME[name] = define(f"ttir.{name}", operands, rule, results, **kw)
    return BY_NAME[name]


def _elementwise(name: str, operands: str = "input", **settings: Setting) -> type[TableOp]:
    ELEMENTWISE.add(op := _op(name, operands, shapes.broadcast_together, 1, **settings))
    return op


def _unary(names: str) -> list[type[TableOp]]:
    return [_elementwise(name) for name in names.split()]


def _binary(names: str) -> list[type[TableOp]]:
    return [_elementwise(name, "lhs rhs") for name in names.split()]


def _write(name: str, operands: str, rule: Callable[..., Shape], **settings: Setting) -> type[TableOp]:
    WRITES.add(op := _op(name, operands, rule, 1, **settings))
    return op


def _reduction(name: str) -> type[TableOp]:
    REDUCTIONS.add(op := _op(name, "input", shapes.reduction, keep_dim=FLAG, dim_arg=INT32_LIST(None)))
    return op


Abs, Neg, Sign, Ceil, Floor, Trunc, Isfinite = _unary("abs neg sign ceil floor trunc isfinite")
Reciprocal, Sqrt, Rsqrt, Cbrt = _unary("reciprocal sqrt rsqrt cbrt")
Exp, Expm1, Log, Log1P, Erf, Erfc = _unary("exp expm1 log log1p erf erfc")
Sin, Cos, Tan, Asin, Acos, Atan, Tanh, Asinh = _unary("sin cos tan asin acos atan tanh asinh")
Gelu, Hardsigmoid, Mish, Relu, Relu6 = _unary("gelu hardsigmoid mish relu relu6")
Sigmoid, Silu, Softsign = _unary("sigmoid silu softsign")
BitwiseNot, LogicalNot, Typecast, BitcastConvert = _unary("bitwise_not logical_not typecast bitcast_convert")
LeakyRelu = _elementwise("leaky_relu", parameter=FLOAT32)
Selu = _elementwise("selu", scale=FLOAT32(1.0507009873390197), alpha=FLOAT32(1.6732635498046875))

Add, Subtract, Multiply, Div, Remainder = _binary("add subtract multiply div remainder")
Pow, Atan2, Maximum, Minimum = _binary("pow atan2 maximum minimum")
Eq, Ne, Lt, Le, Gt, Ge = _binary("eq ne lt le gt ge")
BitwiseAnd, BitwiseOr, BitwiseXor = _binary("bitwise_and bitwise_or bitwise_xor")
LogicalAnd, LogicalOr, LogicalXor = _binary("logical_and logical_or logical_xor")
LogicalLeftShift, LogicalRightShift, RightShift = _binary("logical_left_shift logical_right_shift right_shift")
Where = _elementwise("where", "first second third")

Sum, Mean, Prod, Max, Min, Argmax = map(_reduction, ("sum", "mean", "prod", "max", "min", "argmax"))
ReduceAnd, ReduceOr = map(_reduction, ("reduce_and", "reduce_or"))

Arange = _op("arange", "", None, start=SINT64, end=SINT64, step=SINT64, arange_dimension=INT64)
Constant = _op("constant", "", shapes.of_value, value=ELEMENTS)
Full = _op("full", "", shapes.given, shape=INT32_ARRAY, fill_value=NUMBER32)

Broadcast = _op("broadcast", "input", shapes.broadcast, broadcast_dimensions=INT64_ARRAY)
Concat = _op("concat", "inputs*", shapes.concat, dim=SINT32)
Pad = _op("pad", "input", shapes.pad, padding=INT32_ARRAY, value=FLOAT32)
Permute = _op("permute", "input", shapes.permute, permutation=INT64_ARRAY)
Reshape = _op("reshape", "input", shapes.reshape, shape=INT32_LIST)
Reverse = _op("reverse", "input", shapes.reverse, dimensions=INT64_ARRAY)
SliceStatic = _op("slice_static", "input", shapes.slice_static, begins=INT32_LIST, ends=INT32_LIST, step=INT32_LIST)

_REDUCE_TYPE = Setting(lambda kind: ttcore.ReduceTypeAttr(ttcore.ReduceType(kind)))
Cumprod = _op("cumprod", "input", shapes.along, dim=INT64)
Cumsum = _op("cumsum", "input", shapes.along, dim=INT64)
Embedding = _op("embedding", "input weight", shapes.embedding)
Gather = _op("gather", "input index", shapes.gather, dim=INT32)
Scatter = _op("scatter", "input index source", shapes.scatter, dim=INT32, scatter_reduce_type=_REDUCE_TYPE)
Sort = _op("sort", "input", shapes.along, 2, dim=SINT32(-1), descending=FLAG(False), stable=FLAG(False))

Linear = _op("linear", "a b bias?", shapes.matmul, transpose_a=FLAG(False), transpose_b=FLAG(False))
Matmul = _op("matmul", "a b", shapes.matmul, transpose_a=FLAG(False), transpose_b=FLAG(False))

# Images are channels-last. Convolution weights are (O, C/G, *kernel), and transposed ones (C, O/G, *kernel).
_FLATTENED = Setting(FlattenedCompatInfo)(None)
_CONV: dict[str, Any] = {"stride": WINDOW, "padding": WINDOW, "groups": INT32}
_POOL: dict[str, Any] = dict.fromkeys(("kernel", "stride", "dilation", "padding"), WINDOW)
_POOL |= {"ceil_mode": FLAG, "flattened_compat_info": _FLATTENED}
_IMAGE = "input weight bias?"
Conv2d = _op(
    "conv2d", _IMAGE, partial(shapes.convolution, rank=2), **_CONV, dilation=WINDOW, flattened_compat_info=_FLATTENED
)
Conv3d = _op("conv3d", _IMAGE, partial(shapes.convolution, rank=3), **_CONV)
ConvTranspose2d = _op(
    "conv_transpose2d", _IMAGE, shapes.transposed_convolution, **_CONV, output_padding=WINDOW, dilation=WINDOW
)
AvgPool2d = _op("avg_pool2d", "input", shapes.pool, **_POOL, count_include_pad=FLAG(True))
MaxPool2d = _op("max_pool2d", "input", shapes.pool, **_POOL)
MaxPool2dWithIndices = _op("max_pool2d_with_indices", "input", shapes.pool, 2, **_POOL)
Upsample2d = _op("upsample2d", "input", shapes.upsample, scale_factor=SIGNED_WINDOW, mode=TEXT("nearest"))

BatchNormInference = _op(
    "batch_norm_inference", "operand scale offset mean variance", shapes.batch_norm, epsilon=FLOAT32, dimension=INT32
)
_GROUPS: dict[str, Any] = {"num_groups": INT64, "epsilon": FLOAT32(1e-12), "channel_dim": INT64(3)}
GroupNorm = _op("group_norm", "input input_mask? weight? bias?", shapes.group_norm, **_GROUPS)
LayerNorm, RMSNorm = (
    _op(name, "input weight? bias?", shapes.trailing_norm, normalized_shape=INT64_ARRAY, epsilon=FLOAT32(1e-5))
    for name in ("layer_norm", "rms_norm")
)
Softmax = _op("softmax", "input", shapes.softmax, dimension=SINT32, numericStable=FLAG(False))
Attention = _op(
    "scaled_dot_product_attention",
    "query key value attention_mask? attention_sink?",
    shapes.attention,
    is_causal=FLAG(True),
    scale=FLOAT32(None),
)

# A cache is (users or blocks, heads, positions, head size).
FillCache = _write("fill_cache", "cache input", shapes.fill_cache, batch_offset=INT32)
UpdateCache = _write("update_cache", "cache input update_index", shapes.update_cache, batch_offset=INT32)
PagedFillCache = _write("paged_fill_cache", "cache input page_table batch_idx_tensor?", shapes.paged_fill_cache)
PagedUpdateCache = _write(
    "paged_update_cache", "cache input update_index page_table?", shapes.paged_update_cache, share_cache=FLAG(False)
)

# Every chip of a mesh runs the function, on values of its own. tt-mlir states the mesh once, on the module.
MeshShard = _op(
    "mesh_shard",
    "input",
    shapes.mesh_shard,
    shard_type=Setting(lambda kind: ttcore.ShardTypeAttr(ttcore.ShardType(kind))),
    shard_direction=Setting(lambda way: ttcore.ShardDirectionAttr(ttcore.ShardDirection(way))),
    shard_shape=INT64_ARRAY,
    shard_dims=INT64_ARRAY,
    mesh=INT64_ARRAY,
)
_CLUSTER: dict[str, Any] = {"cluster_axis": UINT32, "mesh": INT64_ARRAY}
AllGather = _op("all_gather", "input", shapes.all_gather, all_gather_dim=SINT32, **_CLUSTER)
AllReduce = _op("all_reduce", "input", shapes.all_reduce, reduce_type=_REDUCE_TYPE, **_CLUSTER)
ReduceScatter = _op(
    "reduce_scatter", "input", shapes.reduce_scatter, reduce_type=_REDUCE_TYPE, scatter_dim=SINT32, **_CLUSTER
)
MeshPartition = _op("mesh_partition", "input", shapes.mesh_partition, dim=SINT32, **_CLUSTER)
COLLECTIVES = (AllGather, AllReduce, ReduceScatter, MeshPartition)
MESH_OPS = (MeshShard, *COLLECTIVES)

PREDICATES = {Eq, Ge, Gt, Le, Lt, Ne, Isfinite, LogicalAnd, LogicalNot, LogicalOr, LogicalXor, ReduceAnd, ReduceOr}

TTIR = Dialect("ttir", list(BY_NAME.values()), [FlattenedCompatInfo])
