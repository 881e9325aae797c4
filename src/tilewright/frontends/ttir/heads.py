"""The ops that arrange heads for attention."""

from tilewright.frontends.mlir.attributes import require
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import Maybe, as_float, shape_of, spells
from tilewright.ir import shapes
from tilewright.ir.tensor import Tensor, concat


@spells("concatenate_heads")
def concatenate_heads(source: Source, input: Tensor) -> Tensor:
    shapes.require_rank(4, input=input.shape)
    batch, heads, length, size = input.shape
    return input.transpose(1, 2).reshape(batch, length, heads * size)


@spells("split_query_key_value_and_split_heads")
def split_heads(
    source: Source,
    input_tensor: Tensor,
    kv_input_tensor: Maybe = None,
    *,
    num_heads: int,
    transpose_key: bool,
    num_kv_heads: int | None = None,
) -> list[Tensor]:
    shapes.require_rank(3, input=input_tensor.shape, kv_input=shape_of(kv_input_tensor))
    shared = num_kv_heads or num_heads
    require(min(num_heads, shared) > 0, "needs a positive number of heads")

    def heads(x: Tensor, count: int) -> Tensor:
        require(x.shape[2] % count == 0, f"cannot share {x.shape[2]} features among {count} heads")
        return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(1, 2)

    query = heads(input_tensor, num_heads + 2 * shared * (kv_input_tensor is None))
    others = heads(kv_input_tensor, 2 * shared) if kv_input_tensor else query.slice(1, num_heads, None)
    key = others.slice(1, 0, shared)
    return [query.slice(1, 0, num_heads), key.transpose() if transpose_key else key, others.slice(1, shared, None)]


@spells("rotary_embedding", older=True)
def rotary_embedding(source: Source, input: Tensor, cos_cache: Tensor, sin_cache: Tensor) -> Tensor:
    x, half = as_float(input), input.shape[-1] // 2
    turned = concat([-x.slice(-1, half, None), x.slice(-1, 0, half)], -1)
    cos, sin = (each.to(x.dtype).slice(-2, 0, x.shape[-2]) for each in (cos_cache, sin_cache))
    return (x * cos + turned * sin).to(source.dtype)
