"""The TTNN dialect: calls of Tenstorrent's ``ttnn`` library, with operands and settings under its own keywords.

A tensor keeps the element type that the model gives it. Its encoding says how the card holds it; one with no encoding
is a torch tensor on the host.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Data, Dialect, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from tilewright.dtypes import BF16, F32, F64, I32, I64, U32, DType, Shape
from tilewright.ir import ttir
from tilewright.ir.definition import FLAG, INT64, INT64_ARRAY, TEXT, Setting, TableOp, define
from tilewright.ir.passes import GRAPH, Level
from tilewright.ir.types import element_type, scalar_attribute, spec_of

TILE_SIDE = 32
TILE, ROW_MAJOR = "tile", "row_major"
HEIGHT, WIDTH, BLOCK = "height_sharded", "width_sharded", "block_sharded"
FIDELITIES = {"lofi": "LoFi", "hifi2": "HiFi2", "hifi3": "HiFi3", "hifi4": "HiFi4"}


class Format(NamedTuple):
    """A number format of the card."""

    python: str
    tile_bytes: int
    #: A type that holds each of its values exactly.
    within: DType
    #: For a block float: the bits of a magnitude, below the exponent that 16 neighbours in a row share.
    block_bits: int = 0


FORMATS = {
    "f32": Format("float32", 4096, F32),
    "bf16": Format("bfloat16", 2048, BF16),
    "bfp8": Format("bfloat8_b", 1088, BF16, 7),
    "bfp4": Format("bfloat4_b", 576, BF16, 3),
    "i32": Format("int32", 4096, I32),
    "u32": Format("uint32", 4096, U32),
}


class Place(NamedTuple):
    """DRAM, L1 with the pages dealt round all the cores, or L1 with a rectangle of the tensor on each of some cores."""

    kind: str
    #: How many shards there are down the flattened tensor, and across it.
    rows: int = 0
    columns: int = 0

    @property
    def is_sharded(self) -> bool:
        return self.rows > 0

    def __str__(self) -> str:
        grid = f"{self.rows}x{self.columns}" if self.kind == BLOCK else self.rows * self.columns
        return f"{self.kind}:{grid}" if self.is_sharded else self.kind


DRAM, L1 = Place("dram"), Place("l1")


class Held(NamedTuple):
    format: str
    layout: str = TILE
    place: Place = DRAM
    #: The banks of DRAM that each hold some of its columns. With none, its pages are dealt round them all.
    banks: int = 0

    def bytes(self, shape: Shape) -> int:
        if self.layout == TILE:
            units = TILE_SIDE, TILE_SIDE * (self.banks or 1)
            shape = (*shape[:-2], *(-(-size // unit) * unit for size, unit in zip(shape[-2:], units, strict=False)))
        return math.prod(shape) * FORMATS[self.format].tile_bytes // TILE_SIDE**2


@irdl_attr_definition
class HeldAttr(Data[Held]):
    name = "ttnn.held"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Held:
        def part() -> Any:
            return parser.parse_optional_identifier() or parser.parse_integer()

        format, layout, *place = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, part)
        return Held(format, layout, DRAM, *place[1:]) if place[0] == DRAM.kind else Held(format, layout, Place(*place))

    def print_parameter(self, printer: Printer) -> None:
        format, layout, place, banks = self.data
        printer.print_string(f"<{', '.join(str(part) for part in (format, layout, *place, banks) if part)}>")


@lru_cache(maxsize=4096)
def card_type(shape: Shape, dtype: DType, held: Held) -> TensorType[Any]:
    return TensorType(element_type(dtype), shape, HeldAttr(held))


def held_of(value: SSAValue) -> Held | None:
    encoding = getattr(value.type, "encoding", None)
    return encoding.data if isinstance(encoding, HeldAttr) else None


def bytes_on_card(value: SSAValue) -> int:
    held = held_of(value)
    return held.bytes(spec_of(value).shape) if held else 0


_OPS: list[type[TableOp]] = []


def _op(name: str, operands: str, results: int = 1, **settings: Setting) -> type[TableOp]:
    _OPS.append(define(f"ttnn.{name}", operands, None, results, **settings))
    return _OPS[-1]


_NUMBER = Setting(lambda value: scalar_attribute(value, F64 if isinstance(value, float) else I64))
_PRECISION: dict[str, Any] = {"math_fidelity": TEXT, "fp32_dest_acc_en": FLAG}

# The type of the result says what these convert to.
ToDevice = _op("to_device", "tensor")
FromDevice = _op("from_device", "tensor")
ToLayout = _op("to_layout", "tensor")
Typecast = _op("typecast", "tensor")
ToMemoryConfig = _op("to_memory_config", "tensor")
Deallocate = _op("deallocate", "tensor", 0)
Full = _op("full", "", fill_value=_NUMBER)

_UNARY = (
    "abs acos asin asinh atan cbrt ceil cos erf erfc exp expm1 floor gelu hardsigmoid isfinite log log1p logical_not "
    "mish neg reciprocal relu relu6 rsqrt sigmoid sign silu sin softsign sqrt tan tanh trunc"
)
_BINARY = (
    "add atan2 bitwise_and bitwise_or bitwise_xor div eq ge gt le logical_and logical_or logical_xor lt maximum "
    "minimum multiply ne pow remainder subtract"
)
#: For each TTIR op that ttnn has under the same name and with the same meaning, that op.
UNARY = {ttir.BY_NAME[name]: _op(name, "input") for name in _UNARY.split()}
BINARY = {ttir.BY_NAME[name]: _op(name, "lhs rhs?", scalar=_NUMBER(None)) for name in _BINARY.split()}
REDUCTIONS = {
    ttir.BY_NAME[name]: _op(name, "input", dim=INT64_ARRAY, keepdim=FLAG, **_PRECISION)
    for name in ("sum", "mean", "max", "min")
}
SCANS = {ttir.BY_NAME[name]: _op(name, "input", dim=INT64) for name in ("cumsum", "cumprod")}
LeakyRelu = _op("leaky_relu", "input", negative_slope=_NUMBER)
Where = _op("where", "predicate true_value? false_value?", true_scalar=_NUMBER(None), false_scalar=_NUMBER(None))

Reshape = _op("reshape", "input")
Permute = _op("permute", "input", dims=INT64_ARRAY)
Repeat = _op("repeat", "input", repeats=INT64_ARRAY)
Concat = _op("concat", "tensors*", dim=INT64)
Slice = _op("slice", "input", starts=INT64_ARRAY, ends=INT64_ARRAY, steps=INT64_ARRAY)
Pad = _op("pad", "input", padding=INT64_ARRAY, value=_NUMBER)
Embedding = _op("embedding", "input weight")
Gather = _op("gather", "input index", dim=INT64)

# How the cores share a product: see `tenstorrent.demands.products.Tiling`.
_TILING: dict[str, Any] = {"split": TEXT} | dict.fromkeys(("grid", "per_core", "block"), INT64_ARRAY)
# A product of one row of tiles, in a step of generation. It takes as long as reading its weight does.
_TILING["streams"] = FLAG(False)
_TRANSPOSES: dict[str, Any] = dict.fromkeys(("transpose_a", "transpose_b"), FLAG(False))
Linear = _op("linear", "a b bias?", **_TRANSPOSES, activation=TEXT(None), **_PRECISION, **_TILING)
Softmax = _op("softmax", "input", dim=INT64, **_PRECISION)
LayerNorm = _op("layer_norm", "input weight? bias?", epsilon=_NUMBER, **_PRECISION)
RMSNorm = _op("rms_norm", "input weight? bias?", epsilon=_NUMBER, **_PRECISION)
Attention = _op("scaled_dot_product_attention", "q k v attn_mask?", is_causal=FLAG, scale=_NUMBER, **_PRECISION)
RotaryEmbedding = _op("rotary_embedding", "input cos sin", **_PRECISION)
# A step of text generation. Queries and a token's keys or values are (1, users, heads, head size).
UpdateCache = _op("paged_update_cache", "cache input positions")
FillCache = _op("fill_cache", "cache input", batch_idx=INT64)
# How the cores share it: see `tenstorrent.demands.decoding.Flash`.
_FLASH: dict[str, Any] = {"grid": INT64_ARRAY, "cores_per_head": INT64, "chunk": INT64}
DecodeAttention = _op("scaled_dot_product_attention_decode", "q k v positions", scale=_NUMBER, **_PRECISION, **_FLASH)
PlusOne = _op("plus_one", "input")
Argmax = _op("argmax", "input", dim=INT64, keepdim=FLAG)
Copy = _op("copy", "target input")
# On the host: a tensor to a list of each chip's part, and back. Each axis of the mesh shares one of ``dims``, or none.
Shard = _op("shard", "tensor", dims=INT64_ARRAY, mesh=INT64_ARRAY)
Unshard = _op("unshard", "tensor", dims=INT64_ARRAY, mesh=INT64_ARRAY)
_CLUSTER: dict[str, Any] = {"cluster_axis": INT64, "mesh": INT64_ARRAY}
AllGather = _op("all_gather", "input", dim=INT64, **_CLUSTER)
AllReduce = _op("all_reduce", "input", **_CLUSTER)
ReduceScatter = _op("reduce_scatter", "input", dim=INT64, **_CLUSTER)
MeshPartition = _op("mesh_partition", "input", dim=INT64, **_CLUSTER)
#: A tile kernel, as TTKernel text, and what it computes.
GenericOp = _op("generic_op", "tensors*", program=TEXT, meaning=TEXT)

# An image is flattened to 1×1×NHW×C. Padding is top, bottom, left, right.
_WINDOW: dict[str, Any] = dict.fromkeys(("kernel_size", "stride", "padding"), INT64_ARRAY)
_CONV: dict[str, Any] = _WINDOW | _PRECISION
_CONV |= {"dilation": INT64_ARRAY, "weights_dtype": TEXT, "activation": TEXT(None)}
_CONV |= dict.fromkeys(("in_channels", "out_channels", "batch_size", "input_height", "input_width", "groups"), INT64)
# How the cores share an image: see `tenstorrent.demands.images.Sharing`.
_CONV |= {"split": TEXT, "grid": INT64_ARRAY, "block_height": INT64, "slices": INT64}
_POOL: dict[str, Any] = _WINDOW | dict.fromkeys(("batch_size", "input_h", "input_w", "channels"), INT64)
# Prepared weights have a row for each tap and input channel. Their type hides padding, and zeros between groups.
PrepareConvWeights = _op("prepare_conv_weights", "weight", has_bias=FLAG, input_dtype=TEXT, input_layout=TEXT, **_CONV)
PrepareConvBias = _op("prepare_conv_bias", "bias", input_dtype=TEXT, input_layout=TEXT, **_CONV)
Conv2d = _op("conv2d", "input_tensor weight_tensor bias_tensor?", **_CONV)
MaxPool2d = _op("max_pool2d", "input", **_POOL, dilation=INT64_ARRAY, ceil_mode=FLAG)
AvgPool2d = _op("avg_pool2d", "input", **_POOL, ceil_mode=FLAG, count_include_pad=FLAG, **_PRECISION)
Upsample = _op("upsample", "input", scale_factor=INT64_ARRAY)

#: On an op: why its result is not in L1, or is copied out of it.
WHY_DRAM = "tilewright.why_dram"
#: On an op: the place that the user gave its result.
PINNED = "tilewright.pinned"
#: On an op: its result goes into or out of a trace, and so is never freed.
PERSISTENT = "tilewright.persistent"

ON_HOST = (Shard, Unshard)
UPLOADS = (ToDevice, Full, PrepareConvWeights, PrepareConvBias)
#: These overwrite an argument that others may read, so they run after all the rest. Only the caller sees the results.
COMMITS = (PlusOne, Copy)
#: The result of each is its first operand's buffer, which is a resident argument's.
IN_PLACE = (UpdateCache, FillCache, *COMMITS)

TTNN = Dialect("ttnn", list(_OPS), [HeldAttr])
TTNN_CALLS = Level("TTNN", f"ttnn {GRAPH.dialects}", is_verbatim=True)
