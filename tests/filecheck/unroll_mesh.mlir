// RUN: tilewright opt %s --unroll-mesh | filecheck %s

// Each chip negates its half, and the two rows of chips, whose values are the same, share their ops.
// CHECK-COUNT-2: ttir.slice_static
// CHECK-COUNT-2: ttir.neg
// CHECK-NEXT: ttir.concat
// CHECK-NEXT: return
module attributes {ttcore.meshes = #ttcore.meshes<[<"mesh" = 2x2>]>} {
  func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
    %0 = "ttir.mesh_partition"(%x) <{dim = 0 : si32, cluster_axis = 1 : ui32}> : (tensor<8xf32>) -> tensor<4xf32>
    %1 = "ttir.neg"(%0) : (tensor<4xf32>) -> tensor<4xf32>
    %2 = "ttir.mesh_shard"(%1) <{shard_dims = array<i64: -1, 0>, shard_shape = array<i64: 2>, shard_direction = #ttcore.shard_direction<shard_to_full>, shard_type = #ttcore.shard_type<devices>}> : (tensor<4xf32>) -> tensor<8xf32>
    return %2 : tensor<8xf32>
  }
}
