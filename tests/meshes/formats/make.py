"""Writes a sample of a saved program with collectives. The sample of a released version is never written again."""

from pathlib import Path

import tilewright as tw
from tilewright.runtime.saved import FORMAT_VERSION

ALONG = "cluster_axis = 1 : ui32"
SUM = f"reduce_type = #ttcore.reduce_type<sum>, {ALONG}"
TEXT = f"""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
  %0 = "ttir.mesh_partition"(%x) <{{dim = 0 : si32, {ALONG}}}> : (tensor<4xf32>) -> tensor<2xf32>
  %1 = "ttir.all_reduce"(%0) <{{{SUM}}}> : (tensor<2xf32>) -> tensor<2xf32>
  %2 = "ttir.reduce_scatter"(%1) <{{scatter_dim = 0 : si32, {SUM}}}> : (tensor<2xf32>) -> tensor<1xf32>
  %3 = "ttir.all_gather"(%2) <{{all_gather_dim = 0 : si32, {ALONG}}}> : (tensor<1xf32>) -> tensor<2xf32>
  %4 = "ttir.mesh_shard"(%3) <{{shard_dims = array<i64: -1, 0>, shard_shape = array<i64: 2>,
    shard_direction = #ttcore.shard_direction<shard_to_full>, shard_type = #ttcore.shard_type<devices>}}>
    : (tensor<2xf32>) -> tensor<4xf32>
  return %4 : tensor<4xf32>
}}"""

if __name__ == "__main__":
    tw.compile(TEXT, mesh="1x2").save(Path(__file__).with_name(f"mesh-v{FORMAT_VERSION}.tw"))
