"""The ops that come before TTNN, beyond TTIR's own."""

from xdsl.ir import Dialect, Operation
from xdsl.irdl import traits_def

from tilewright.ir import shapes
from tilewright.ir.definition import FLAG, FLOAT32, INT32_ARRAY, INT64, TEXT, define

#: The indices as int32. A card reads wherever an index points, so the host fails the call if one is out of range.
CheckedIndices = define("host.checked_indices", "indices", lambda shape, **_: shape, 1, size=INT64, user=TEXT)
#: Fails the call unless a boolean scalar is true. Its result says nothing, and it runs whether that is used or not.
Assert = define("host.assert", "condition", shapes.scalar, 1, message=TEXT)
Assert.traits = traits_def()  # it is not pure
#: A user's kernel: what it computes (see `meaning`), and its TTKernel for each architecture that can run it.
TileKernel = define(
    "host.tile_kernel", "tensors*", version=INT64, meaning=TEXT, wormhole_b0=TEXT(None), blackhole=TEXT(None)
)
#: Of the TTKernel text, which a saved program holds.
KERNEL_VERSION = 1

# The steps of text generation. A cache is (users, heads, positions, head size), and each user has a position in it.
#: The cache, with each user's values written from its position on.
WriteCache = define("host.write_cache", "cache values positions", shapes.write_cache)
#: A mask of (users, 1, tokens, positions): a token sees the cache up to where it is written itself.
Visible = define("host.visible", "positions", shapes.visible, 1, shape=INT32_ARRAY)
#: Positions, so many further on.
Advance = define("host.advance", "positions", shapes.broadcast_together, 1, by=INT64)
#: A column with the index of each row's largest logit. On a card, a tie or a NaN may give another index than torch's.
Greedy = define("host.greedy", "logits", shapes.greedy)
#: For a card: queries of (1, users, heads, head size), each over its user's cache up to the position.
DecodeAttention = define(
    "host.decode_attention", "query key value positions", lambda query, *_, **__: query, 1, scale=FLOAT32
)
GENERATION = (WriteCache, Visible, Advance, Greedy)

#: The gradient of a convolution's weights, as (rows, columns, inputs of a group, outputs). The image is already padded.
WeightGradient = define(
    "host.conv2d_weight_gradient",
    "image grad",
    shapes.weight_gradient,
    1,
    kernel=INT32_ARRAY,
    stride=INT32_ARRAY,
    dilation=INT32_ARRAY,
    groups=INT64,
)

#: For each place along a dimension, that of the last maximum or NaN so far.
RunningArgmax = define("host.running_argmax", "input", shapes.along, 1, dim=INT64)
#: The input up to each row's end, and ``fill`` from there on. A sum of products may leave out the filled terms.
Within = define("host.within", "input ends", shapes.broadcast_together, 1, fill=FLOAT32)
# Parts of the two results of a stable ``ttir.sort``: its first places, or one given place in each row.
FirstSorted = define(
    "host.first_sorted",
    "input",
    lambda shape, *, dim, count, **_: shapes.with_size(shape, dim, count),
    2,
    dim=INT64,
    descending=FLAG,
    count=INT64,
)
AtRank = define("host.at_rank", "input ranks", shapes.gather, 2, dim=INT64, descending=FLAG)

Host = Dialect(
    "host", [Assert, Within, RunningArgmax, FirstSorted, AtRank, TileKernel, WeightGradient, *GENERATION], []
)

#: On a TTIR op: its author wants it on the host.
SHOULD_HOIST = "ttir.should_hoist"
#: On an op: a card computes it in f32 whatever its activations are, as it must for a small update to a weight to count.
IN_F32 = "tilewright.in_f32"
#: On an op that a card runs in f32 though its activations may be bf16: why.
WHY_F32 = "tilewright.why_f32"
#: On a hoisted op: why.
REASON = "tilewright.reason"
#: On a call: its callee holds an `Assert`.
ASSERTS = "tilewright.asserts"


def must_run(op: Operation) -> bool:
    """Whether it runs at every call, even if nothing uses its results and its operands never change."""
    return isinstance(op, Assert) or ASSERTS in op.attributes
