"""The calls of a generation step. Each takes the op's site and the configs, and then its operands' Python."""

from collections.abc import Callable

from tilewright.ir import ttnn
from tilewright.ir.definition import TableOp
from tilewright.targets.tenstorrent.demands import Site
from tilewright.targets.tenstorrent.demands.decoding import by_user
from tilewright.targets.tenstorrent.emit.configs import Configs, call


def _update_cache(site: Site, configs: Configs, cache: str, rows: str, positions: str) -> str:
    """ttnn counts the positions along their first dimension."""
    users, shards = site.out.shape[0], call("ttnn.to_memory_config", rows, configs.memory(by_user(site.operands[1])))
    flat = call("ttnn.reshape", positions, str((users,))) if users > 1 else positions
    return call("ttnn.experimental.paged_update_cache", cache, shards, update_idxs_tensor=flat)


def _attention(site: Site, configs: Configs, query: str, keys: str, values: str, positions: str) -> str:
    settings = dict(site.settings)
    config = call(
        "ttnn.SDPAProgramConfig",
        compute_with_storage_grid_size=settings["grid"][::-1],
        q_chunk_size=ttnn.TILE_SIDE,
        k_chunk_size=settings["chunk"],
        exp_approx_mode=False,
        max_cores_per_head_batch=settings["cores_per_head"],
    )
    return call(
        "ttnn.transformer.scaled_dot_product_attention_decode",
        query,
        keys,
        values,
        cur_pos_tensor=positions,
        scale=settings["scale"],
        program_config=configs.constant("ATTENTION", config),
        compute_kernel_config=configs.compute(settings),
    )


DECODING_CALLS: dict[type[TableOp], Callable[..., str]] = {
    ttnn.UpdateCache: _update_cache,
    ttnn.DecodeAttention: _attention,
    ttnn.Copy: lambda _, __, target, x: call("ttnn.copy", x, target),
}
