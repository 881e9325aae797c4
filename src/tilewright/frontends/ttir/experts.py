"""The ops that route tokens to a mixture of experts, whose experts lie on different chips."""

import math

from tilewright.dtypes import I32, I64
from tilewright.errors import require
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.ttir.table import Maybe, as_declared, as_float, require_indices, shape_of, spells
from tilewright.ir import mesh, shapes, ttir
from tilewright.ir.tensor import Tensor, apply, arange, matmul, maximum, minimum, where
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.options import Mesh

#: The ops that are not read, each with its reason.
LEFT_OUT = {
    "ttir.moe_gpt": "its weights and its results are laid out for one kernel's cores and DRAM banks",
    "ttir.selective_reduce_combine": "its operands are the records that moe_gpt's kernel leaves in L1",
}


def _require_rank_4(**operands: Tensor) -> None:
    shapes.require_rank(4, **{name: x.shape for name, x in operands.items()})


def _cluster(source: Source, num_devices: int, cluster_axis: int) -> Mesh:
    require(num_devices > 0, f"needs a positive num_devices, not {num_devices}")
    require(cluster_axis in (0, 1), f"needs the cluster axis 0 or 1, not {cluster_axis}")
    chips = source.walker.mesh()
    require(chips[cluster_axis] == num_devices, f"is for {num_devices} chips, and its axis has {chips[cluster_axis]}")
    return chips


def _any(x: Tensor, dim: int) -> Tensor:
    return x.reduce(ttir.ReduceOr, dim)


def _own_experts(mapping: Tensor, chips: Mesh, count: int) -> Tensor:
    """The numbers of a chip's first so many experts, with -1 for any that it lacks."""
    experts, total = mapping.shape[2], math.prod(chips)
    wanted = f"needs its expert mapping to be [1, 1, experts, {total} chips], not {list(mapping.shape)}"
    require(mapping.shape == (1, 1, experts, total), wanted)
    is_own = mesh.sharded(mapping, (3, 3), chips).reshape(experts, 1).ne(0)
    is_slot = is_own & apply(ttir.Cumsum, is_own.to(I64), dim=0).eq(arange(count, 1))
    return where(is_slot, arange(experts).unsqueeze(1), -1).max(0)


def _chooses_own(indices: Tensor, expert_mapping: Tensor, chips: Mesh) -> Tensor:
    """For each index, whether its expert is on this chip. The mapping's first row names each expert's chip."""
    experts = expert_mapping.shape[-1]
    is_own = expert_mapping.reshape(expert_mapping.size).narrow(0, 0, experts).to(I32).eq(mesh.chip_number(chips))
    return _any(indices.to(I64).unsqueeze(-1).eq(arange(experts)) & is_own, -1)


@spells("all_to_all_dispatch", operands="input expert_indices expert_mapping")
def dispatch(source: Source, *operands: Tensor, num_devices: int, cluster_axis: int) -> list[Tensor]:
    """Every chip gets every token, since a row that none of its experts wants may hold anything."""
    input, expert_indices, expert_mapping = operands
    _require_rank_4(input=input, expert_indices=expert_indices, expert_mapping=expert_mapping)
    chips = _cluster(source, num_devices, cluster_axis)
    dim = 2 if source.shape[1:2] == input.shape[:1] else 1
    tokens = (x.reshape(1, x.shape[0], x.shape[1] * x.shape[2], x.shape[3]) for x in (input, expert_indices))
    return as_declared(source, *(mesh.all_gather(x, dim, cluster_axis, chips) for x in tokens))


@spells("all_to_all_dispatch_metadata", operands="input expert_indices expert_scores expert_mapping")
def dispatch_metadata(source: Source, *operands: Tensor, num_devices: int, cluster_axis: int) -> list[Tensor]:
    """The mapping's first row names each expert's chip. A token that none of a chip's experts wants is zeros there."""
    *routed, expert_mapping = operands
    _require_rank_4(input=routed[0], expert_indices=routed[1], expert_scores=routed[2], expert_mapping=expert_mapping)
    chips = _cluster(source, num_devices, cluster_axis)
    rows = (x.reshape(1, math.prod(x.shape[:3]), x.shape[3]) for x in routed)
    tokens, indices, scores = (mesh.all_gather(x, 1, cluster_axis, chips) for x in rows)
    is_wanted = _any(_chooses_own(indices, expert_mapping, chips), 2)
    return as_declared(source, where(is_wanted.unsqueeze(2), tokens, 0), indices, scores)


@spells("all_to_all_combine")
def combine(
    source: Source,
    input: Tensor,
    expert_metadata: Tensor,
    expert_mapping: Tensor,
    *,
    num_devices: int,
    cluster_axis: int,
    num_experts_per_tok: int,
) -> Tensor:
    """The result's shape says which dimension the chips share. An expert off the chip's axis gives zeros."""
    _require_rank_4(input=input, expert_metadata=expert_metadata, expert_mapping=expert_mapping)
    require(num_experts_per_tok > 0, f"needs a positive num_experts_per_tok, not {num_experts_per_tok}")
    chips, (count, batch, length, _) = _cluster(source, num_devices, cluster_axis), input.shape
    shapes.require_shape((1, batch, length, num_experts_per_tok), expert_metadata=expert_metadata.shape)
    chosen, own = expert_metadata.to(I64).permute(3, 1, 2, 0), _own_experts(expert_mapping, chips, count)
    is_chosen = chosen.unsqueeze(0).eq(own.along(0, 5))
    outputs = where(is_chosen, input.unsqueeze(1), 0).sum(0)
    return mesh.reduce_scatter(outputs, "sum", 2 if source.shape[1:2] == (batch,) else 1, cluster_axis, chips)


@spells("moe_expert_token_remap")
def token_remap(
    source: Source, topk: Tensor, expert_mapping: Tensor, expert_metadata: Tensor, *, reduction_size: int
) -> list[Tensor]:
    """The scores of a chip's own experts where they are chosen, and whether any token of each run chose them."""
    _require_rank_4(topk=topk, expert_mapping=expert_mapping, expert_metadata=expert_metadata)
    require(reduction_size > 0, f"needs a positive reduction_size, not {reduction_size}")
    chips, experts, tokens = source.walker.mesh(), topk.shape[3], math.prod(topk.shape[:3])
    count, runs = experts // math.prod(chips), -(-tokens // reduction_size)
    own = _own_experts(expert_mapping, chips, count)
    require(expert_mapping.shape[2] == experts, f"has scores for {experts} experts, and maps {expert_mapping.shape[2]}")
    is_chosen = _any(expert_metadata.to(I64).unsqueeze(4).eq(own), 3)
    scores = where(arange(experts).unsqueeze(1).eq(own), topk.unsqueeze(4), 0).sum(3)
    in_runs = is_chosen.reshape(tokens, count).pad({0: (0, runs * reduction_size - tokens)})
    return as_declared(source, where(is_chosen, scores, 0), _any(in_runs.reshape(1, 1, runs, reduction_size, count), 3))


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """As GPT-OSS has it."""
    gate, up = minimum(gate, 7.0), minimum(maximum(up, -7.0), 7.0)
    return gate * apply(ttir.Sigmoid, gate * 1.702) * (up + 1.0)


_GATINGS = {"silu": lambda gate, up: apply(ttir.Silu, gate) * up, "swiglu": _clamped_swiglu}


@spells("moe_compute")
def compute(
    source: Source,
    input: Tensor,
    expert_indices: Tensor,
    _expert_scores: Tensor,
    expert_mapping: Tensor,
    w0: Tensor,
    w1: Tensor,
    w2: Tensor,
    bias_0: Maybe = None,
    bias_1: Maybe = None,
    bias_2: Maybe = None,
    *,
    layer_id: int,
    output_height_shard_dim: int,
    intermediate_size: int,
    activation_function: str = "silu",
    cluster_axis: int,
) -> Tensor:
    """Each chosen expert's output, not yet weighted. Of n experts on a chip, expert e has the weights at e mod n."""
    require(input.rank >= 2 and expert_indices.rank >= 2, "needs its input and its indices to have rank 2 or more")
    require(expert_mapping.rank and expert_mapping.size, "needs a mapping that has experts")
    width, tokens, choices = input.shape[-1], math.prod(input.shape[:-1]), expert_indices.shape[-1]
    for name, size in (("intermediate_size", intermediate_size), ("hidden size", width)):
        require(size > 0 and size % TILE_SIDE == 0, f"needs its {name} to be a positive multiple of {TILE_SIDE}")
    require(output_height_shard_dim > 0, "needs a positive output_height_shard_dim")
    require(activation_function in _GATINGS, f"needs the activation {' or '.join(_GATINGS)}, not {activation_function}")
    require(bool(bias_0) == bool(bias_1) == bool(bias_2), "needs all three biases, or none")
    require_indices(expert_indices=expert_indices, expert_mapping=expert_mapping)
    require(expert_indices.size == tokens * choices, f"needs indices for each of its {tokens} tokens")
    _require_rank_4(w0=w0)
    layers, count = w0.shape[:2]
    require(0 <= layer_id < layers and count, f"has no weights for layer {layer_id}")
    shapes.require_shape((layers, count, width, intermediate_size), w0=w0.shape, w1=w1.shape)
    shapes.require_shape((layers, count, intermediate_size, width), w2=w2.shape)
    shapes.require_shape((layers, count, intermediate_size), bias_0=shape_of(bias_0), bias_1=shape_of(bias_1))
    shapes.require_shape((layers, count, width), bias_2=shape_of(bias_2))

    def projected(x: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
        x = matmul(x, weight.narrow(0, layer_id, 1).reshape(*weight.shape[1:]).to(x.dtype))
        return x + bias.narrow(0, layer_id, 1).reshape(count, 1, x.shape[2]).to(x.dtype) if bias else x

    chips, x = source.walker.mesh(), as_float(input).reshape(1, tokens, width)
    outputs = projected(_GATINGS[activation_function](projected(x, w0, bias_0), projected(x, w1, bias_1)), w2, bias_2)
    chosen = expert_indices.to(I64).reshape(tokens, choices).transpose().unsqueeze(2)
    is_chosen = _chooses_own(chosen, expert_mapping, chips) & (chosen % count).eq(arange(count).along(0, 4))
    outputs = where(is_chosen, outputs.unsqueeze(1), 0).sum(0).to(source.dtype)
    return mesh.reduce_scatter(outputs, "sum", 1, cluster_axis, chips)
